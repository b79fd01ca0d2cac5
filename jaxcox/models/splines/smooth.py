"""`fit` with `pspline()` terms: effects that are smooth curves in a covariate."""

import ast
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcox.checks import listing
from jaxcox.core.splines import CONSTANT, Layout, Matrix, Scale, Vector
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block, Term
from jaxcox.data.syntax import parse, readable
from jaxcox.data.transforms import penalised_spline
from jaxcox.inference.bootstrap import Bootstrap
from jaxcox.inference.curves import read_times
from jaxcox.inference.few_clusters import Allowance, allowance
from jaxcox.inference.reml import Smooth, penalty_matrix
from jaxcox.inference.report import Report
from jaxcox.inference.smoothing import optimise
from jaxcox.models.account import announce, findings, is_robust, variance_note
from jaxcox.models.requests import event_times
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import arrange
from jaxcox.models.splines.effects import GRID, Effects, smoothed_sandwich
from jaxcox.models.splines.interpolation import Interpolated, Refining, interpolated

_LOWEST = -18.0  # second differences carry far more information than the splines themselves


class _Curve(NamedTuple):
    covariate: str
    span: tuple[float, float]
    mean: Vector  # of the term's columns

    def basis(self, values: Vector) -> Matrix:
        state = {"range": self.span}
        columns = penalised_spline(values, size=len(self.mean) + 1, _state=state)
        return np.column_stack(list(columns.values()))


@dataclass(frozen=True, eq=False, repr=False)
class SmoothFit(CoxFit, Effects):
    """A fitted Cox model with `pspline()` terms. It is a `CoxFit` under the chosen penalties."""

    _curves: Mapping[str, _Curve] = field(kw_only=True)  # by term
    _smooths: dict[str, Smooth] = field(kw_only=True)
    _strengths: Vector = field(kw_only=True)
    _likelihood: Interpolated = field(kw_only=True)

    @cached_property
    def _allowance(self) -> Allowance:
        """Each smooth counts as its straight line. Unpenalised, its tails would hang on one row."""
        x, line = self._sample.covariates(len(self._names)), np.arange(len(self._names))
        for term in self._curves:
            first, *bends = self._terms[term]
            x[:, bends], line[bends] = 0, first
        found = allowance(self._design, x, self._eta[self._sample.position])
        return found._replace(coefficients=found.coefficients.select(line))

    def _term(self, name: str) -> str:
        known = {curve.covariate: term for term, curve in self._curves.items()}
        known |= {f"pspline({covariate})": term for covariate, term in known.items()}
        if name not in self._curves and name not in known:
            names = listing(curve.covariate for curve in self._curves.values())
            raise ValueError(f"The model has no smooth of {name!r}. It has those of {names}.")
        return name if name in self._curves else known[name]

    def effect(
        self,
        name: str,
        values: Any = None,
        *,
        reference: float | None = None,
        level: float = 0.95,
        bootstrap: Bootstrap | None = None,
    ) -> pd.DataFrame:
        """The log hazard ratio at each value of a smooth's covariate.

        Args:
            name: The covariate, or its term.
            values: By default, 100 over its range. Beyond that the curve is a straight line.
            reference: The value to compare with. By default the curve has mean 0 over the rows.
            level: Of the intervals and the band.
            bootstrap: From this fit's `bootstrap()`, to take the errors from its replicates.

        Returns:
            `estimate` and `se`; `lower` and `upper` for each value alone; `band_lower` and
            `band_upper` for the whole range at once.
        """
        curve = self._curves[term := self._term(name)]
        grid, zero = np.linspace(*curve.span, GRID), curve.mean
        values = grid if values is None else read_times(values, "values")
        if reference is not None:
            if np.ndim(reference):
                raise ValueError(f"`reference` must be one value, not {reference!r}.")
            zero = curve.basis(read_times(reference, "reference"))[0]
        bases = curve.basis(values) - zero, curve.basis(grid) - zero
        table = self._curve(list(self._terms[term]), *bases, level, bootstrap)
        return pd.DataFrame(table, pd.Index(values, name=curve.covariate))

    def plot_effect(
        self, name: str | None = None, values: Any = None, ax: Any = None, **options: Any
    ) -> Any:
        """Draw `effect`. Several smooths, by default all, give an array of axes."""
        from jaxcox.plots.effects import draw_effects

        terms = self._curves if name is None else [self._term(name)]
        tables = {term: self.effect(term, values, **options) for term in terms}
        return draw_effects(tables, options.get("level", 0.95), False, ax)

    def plot(self, ax: Any = None, *, level: float = 0.95) -> Any:
        """Each smooth, against its covariate."""
        return self.plot_effect(ax=ax, level=level)

    def _departures(self, term: str) -> tuple[Matrix, np.ndarray]:
        penalty = self._smooths[term].matrix
        return np.eye(len(penalty)), np.diag(penalty) > 0

    def test_linearity(self) -> pd.DataFrame:
        """For each smooth, a score test that it is a straight line: `statistic` and `p`.

        It does not depend on that term's smoothing, and is robust where the fit is.
        """
        return self._tests.copy()

    def _report(self) -> Report:
        chosen = ["REML" if s.df is None else "given df" for s in self._smooths.values()]
        terms = list(self._smooths)
        table = {"smoothing": chosen, "strength": self.smoothing, "edf": self.edf[terms]}
        plain = np.ones(len(self._names), bool)
        plain[[j for term in terms for j in self._terms[term]]] = False
        tables = [self.summary()[plain], pd.DataFrame(table)]
        return self._smooth_report("smooth terms", tables, "test_linearity")


def _smooth(term: Term, columns: Sequence[int], width: int) -> Smooth:
    assert term.special is not None
    df, members = term.special.options.get("df"), np.isin(np.arange(width), columns)
    if df is not None and not (isinstance(df, Real) and 1 < float(df) < len(columns)):
        raise ValueError(
            f"The `df` of `{term.label}` must lie between 1, a straight line, and {len(columns)}, "
            f"its `size` less 1, not {df!r}. Without `df`, REML chooses."
        )
    bends = np.isin(np.arange(width), columns[1:])
    return Smooth(
        np.diag(bends.astype(float)), members, df=None if df is None else float(df), lowest=_LOWEST
    )


def fit_smooth(
    design: Design, blocks: Sequence[Block], *, ties: str, robust: bool | None, max_steps: int
) -> SmoothFit:
    """Fit a checked design."""
    robust, encoder = is_robust(design, robust), design.encoder
    sample = arrange(design, blocks, ties)
    scale = Scale("rank", np.unique(event_times(design, sample).times))
    likelihood = interpolated(
        sample, design, Layout(scale, [CONSTANT] * len(sample.problem.columns))
    )
    width, smooths, curves = len(likelihood.reach), {}, {}
    for term, block in zip(encoder.terms, blocks, strict=True):
        if term.special:
            smooths[term.label] = _smooth(term, encoder.positions[term.label], width)
            call: Any = parse(str(encoder.factors[term.label].expression.source))
            span = float(block[:, 0].min()), float(block[:, 0].max())
            mean = np.average(block, axis=0, weights=design.counts)
            curves[term.label] = _Curve(readable(ast.unparse(call.args[0])), span, mean)
    solution, strengths = optimise(
        Refining(likelihood), np.zeros(width), list(smooths.values()), max_steps
    )
    found = findings(solution, design, remedy="use `ns()` with `penalty=jaxcox.Firth()`")
    penalty: Any = penalty_matrix(list(smooths.values()), strengths, width)
    cov: Any = solution.cov
    if robust:
        cov = smoothed_sandwich(likelihood, solution, penalty, design)
    result = SmoothFit(
        *(ties, robust, (), variance_note(design, robust)),
        *(design, solution, cov, sample.changed(penalty=penalty)),
        _curves=curves,
        _smooths=smooths,
        _strengths=strengths,
        _likelihood=likelihood,
    )
    for label, smooth in smooths.items():
        if smooth.df and result.converged and abs(result.edf[label] - smooth.df) > 0.01:
            raise ValueError(
                f"The data give `{label}` {result.edf[label]:.2f} degrees of freedom at most. "
                "Lower its `df`, or leave that to REML."
            )
    return replace(result, notes=announce(design, found))
