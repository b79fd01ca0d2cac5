"""The penalties that `fit` takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

from jaxcox.checks import listing
from jaxcox.data.design import Design
from jaxcox.models.sample import Sample


@dataclass(frozen=True)
class Ridge:
    """Adds `strength * sum(coef**2) / 2` to the negative log partial likelihood, which is a sum.

    Args:
        strength: 0 or more.
        terms: The terms to penalise; by default, all.
        standardise: Penalise each coefficient times its column's standard deviation.
    """

    strength: float
    terms: Sequence[str] | None = None
    standardise: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.strength, Real) or not 0 <= float(self.strength) < np.inf:
            raise ValueError(f"`strength` must be a number, 0 or more, not {self.strength!r}.")
        if self.terms is not None:
            terms = (self.terms,) if isinstance(self.terms, str) else tuple(self.terms)
            object.__setattr__(self, "terms", terms)

    def __str__(self) -> str:
        scale = ", on standardised columns" if self.standardise else ""
        terms = "" if self.terms is None else f" for {', '.join(self.terms)}"
        return f"ridge of strength {self.strength:g}{terms}{scale}"


@dataclass(frozen=True)
class Firth:
    """Adds half the log determinant of the information to the log partial likelihood.

    Estimates are then finite even where a column separates the events.
    """

    def __str__(self) -> str:
        return "Firth's"


Penalty = Ridge | Firth


def ridge_strengths(
    ridge: Ridge, design: Design, columns: np.ndarray, copies: np.ndarray
) -> np.ndarray:
    """The strength for each of `columns`, whose rows stand for `copies` subjects each."""
    positions = design.encoder.positions
    if unknown := [term for term in ridge.terms or () if term not in positions]:
        raise ValueError(f"The model has no term {listing(unknown)}. It has {listing(positions)}.")
    diagonal = np.zeros(len(columns))
    for term in positions if ridge.terms is None else ridge.terms:
        diagonal[positions[term]] = ridge.strength
    if ridge.standardise:
        total = copies.sum()
        squares = [copies @ (column - copies @ column / total) ** 2 for column in columns]
        diagonal *= np.array(squares) / (total - 1)
    return diagonal


def with_ridge(sample: Sample, design: Design, ridge: Ridge) -> Sample:
    diagonal = ridge_strengths(ridge, design, np.asarray(sample.problem.columns), sample.subjects)
    return sample.changed(penalty=np.diag(diagonal))


def check_penalty(penalty: Penalty | None, design: Design, ties: str) -> None:
    if penalty is not None and not isinstance(penalty, Penalty):
        raise TypeError(
            f"`penalty` must be `jaxcox.Ridge(strength)` or `jaxcox.Firth()`, not {penalty!r}. "
            "For the lasso, use `jaxcox.fit_path`."
        )
    kinds = {term.special.kind for term in design.encoder.terms if term.special}
    if len(kinds) > 1:
        raise ValueError("`tv()` and `pspline()` cannot share a model. Use `ns()` for the curve.")
    if kinds and (penalty or ties == "exact"):
        other = "`penalty=`, as it has its own" if penalty else "exact ties; use `ties='efron'`"
        raise ValueError(f"A model with `{kinds.pop()}()` terms cannot take {other}.")
    if isinstance(penalty, Firth) and ties == "exact":
        raise ValueError("Firth's penalty cannot be combined with exact ties; use `ties='efron'`.")
