"""Grambsch and Therneau's score test of proportional hazards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from jaxcox.checks import listing
from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import inverse_root
from jaxcox.inference.product_limit import spans
from jaxcox.inference.report import Printed, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Matrix = Float[np.ndarray, "p p"]

TRANSFORMS = ("km", "rank", "log", "identity")
_LEVEL = 0.05


def transformed_times(design: Design, transform: str) -> Float[np.ndarray, " events"]:
    """The time scale of the test, at each event. As in R it pools strata and ignores weights."""
    follow_up = design.follow_up
    rank, event = follow_up.time_rank, follow_up.event
    counts = design.repeats
    if transform == "km":
        rows = spans(rank, follow_up.start_rank, event)
        return -np.expm1(np.append(0, rows.log_survival(counts)))[rows.leave[event] - 1]
    if transform == "rank":
        tied = np.bincount(rank, counts)
        return (np.cumsum(tied) - (tied - 1) / 2)[rank[event]]
    if transform not in TRANSFORMS:
        raise ValueError(f"`transform` must be one of {listing(TRANSFORMS)}, not {transform!r}.")
    times = follow_up.time[event].astype(float)
    if transform == "log" and times.min() <= 0:
        raise ValueError("`transform='log'` needs event times above 0. Use 'km' or 'rank'.")
    return np.log(times) if transform == "log" else times


class Drift(NamedTuple):
    """The score for adding x * g(t) to a model, once its own coefficients are allowed for."""

    score: Float[np.ndarray, " p"]
    information: Matrix
    size: Matrix  # the information before that allowance, which bounds its rounding error
    influence: Float[np.ndarray, "units p"] | None  # on the score, for a robust test
    unseen: Matrix  # a further variance, where events are too few to show it
    few_clusters: bool

    def _informed(self, directions: Matrix) -> Matrix:
        """A basis of the `directions` that have information, in which that is the identity."""
        basis = np.linalg.qr(directions)[0]
        size = np.diag(basis.T @ self.size @ basis)
        basis /= np.sqrt(np.where(size > 1e-14 * np.trace(self.size), size, np.inf))
        values, vectors = np.linalg.eigh(basis.T @ self.information @ basis)
        informed = values > 1e-10
        return np.asarray(basis @ vectors[:, informed] / np.sqrt(values[informed]))

    def design_effect(self, direction: Float[np.ndarray, "p 1"]) -> float:
        """The score's variance over its information."""
        basis = self._informed(direction)
        if self.influence is None or not basis.size:
            return 1.0
        return float(np.sum((self.influence @ basis) ** 2))

    def test(self, directions: Float[np.ndarray, "p k"]) -> tuple[float, int, float]:
        """The statistic, its degrees of freedom and p."""
        basis = self._informed(directions)
        score, k = self.score @ basis, basis.shape[1]
        if k == 0:
            return np.nan, 0, np.nan
        if self.influence is None:
            return score @ score, k, special.chdtrc(k, score @ score)
        parts = self.influence @ basis
        half = inverse_root(parts.T @ parts + basis.T @ self.unseen @ basis)
        if len(parts) <= k or not half.any(axis=1).all():
            return np.nan, k, np.nan
        statistic = float(np.sum((half @ score) ** 2))
        if not self.few_clusters or np.trace(half @ parts.T @ parts @ half.T) < k - 0.25:
            return statistic, k, special.chdtrc(k, statistic)
        # The score is the sum of the same influences that give its variance, so the statistic is
        # G times a beta variable. G is chosen to give the variance that flipping their signs does.
        leverage = np.sum((parts @ half.T) ** 2, axis=1)
        clusters = max(k * (k + 2) / np.sum(leverage**2) - 2, np.sqrt(leverage).sum() ** 2 / k)
        left = max(clusters - k - 1, 1e-9)  # the baseline takes a degree of freedom too
        p = special.betaincc(k / 2, left / 2, min(statistic / clusters, 1))
        return statistic, k, max(p, 2.0 ** (1 - len(parts)))


@dataclass(frozen=True)
class Trend:
    """Scaled Schoenfeld residuals: noisy estimates of one effect at each event time."""

    times: Float[np.ndarray, " events"]
    scale: Float[np.ndarray, " events"]  # the transformed times
    values: Float[np.ndarray, " events"]
    weights: Float[np.ndarray, " events"]  # with mean 1
    variance: float  # of one value, if they were independent and weighed the same
    constant: float  # the fitted effect
    label: str


@dataclass(frozen=True, eq=False, repr=False)
class ProportionalityCheck(Printed):
    """The result of `check_ph`."""

    transform: str
    _table: pd.DataFrame
    _remedies: Mapping[Any, str]
    _trend: Callable[[Any], Trend]
    _notes: Sequence[str] = ()

    @property
    def table(self) -> pd.DataFrame:
        """A row a term, and "global": statistic, df, p."""
        return self._table.copy()

    def plot(self, term: Any = None, ax: "Axes | None" = None) -> "Axes":
        """Scaled Schoenfeld residuals of a term or column, with a smooth and its band.

        By default it shows the term with the smallest p-value.
        """
        from jaxcox.plots.residuals import draw_trend

        trend = self._trend(self._table.p[:-1].fillna(1).idxmin() if term is None else term)
        return draw_trend(trend, self.transform, ax)

    def _report(self) -> Report:
        p = self._table.p
        verdicts = [
            f"The effect of {term} changes with time (p = {value:.2g}). {self._remedies[term]}"
            for term, value in p[:-1].items()
            if value < _LEVEL
        ]
        if not verdicts:
            verdicts = [f"No term fails the check at the {_LEVEL:.0%} level."]
            if p.iloc[-1] < _LEVEL:
                verdicts.append(
                    "Together they do: look at `plot(term)`, and try `tv()` on a trend."
                )
        title = f"Check of proportional hazards, on the {self.transform} time scale"
        return Report(title, [self._table, *verdicts, *self._notes])
