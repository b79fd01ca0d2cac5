"""Grambsch and Therneau's score test of proportional hazards."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.checks import listing
from jaxcox.data.design import Design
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


def score_test(score: np.ndarray, information: Matrix, size: np.ndarray) -> tuple[float, int]:
    """The statistic and its rank. `size` says how large each diagonal entry's rounding error is."""
    scale = np.sqrt(np.where(size > 0, size, np.inf))
    values, vectors = np.linalg.eigh(information / np.outer(scale, scale))
    informed = values > 1e-10
    parts = (vectors.T @ (score / scale))[informed] ** 2 / values[informed]
    return float(parts.sum()) if informed.any() else np.nan, int(informed.sum())


@dataclass(frozen=True)
class Trend:
    """Scaled Schoenfeld residuals: noisy estimates of one effect at each event time."""

    times: Float[np.ndarray, " events"]
    scale: Float[np.ndarray, " events"]  # the transformed times
    values: Float[np.ndarray, " events"]
    variance: float  # of one value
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
