"""Calibration: predicted risks beside observed ones."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_count, listing
from jaxcox.data.design import caller_scope
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.step_curves import ProductLimit
from jaxcox.metrics.censoring import check_one_event
from jaxcox.metrics.direction import check_survival
from jaxcox.metrics.horizons import warn_of_unscored
from jaxcox.metrics.inputs import precision_of, read_outcome
from jaxcox.metrics.predictions import choose_times, line_up, read_table
from jaxcox.round_off import snap

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Calibration(Printed):
    """The risk of an event by `time`, in groups of rows with similar predictions."""

    time: float
    level: float
    _table: pd.DataFrame

    def summary(self) -> pd.DataFrame:
        """A row a group: n, the mean `predicted` risk, and the `observed` one with its limits."""
        return self._table.copy()

    def plot(self, ax: "Axes | None" = None, *, label: str | None = None) -> "Axes":
        """Observed against predicted risk. Models drawn on one `ax` are told apart by `label`."""
        from jaxcox.plots.calibration import draw_calibration

        return draw_calibration(self._table, self.time, label, ax)

    def _report(self) -> Report:
        method = f"Observed risks are Kaplan-Meier's, with {self.level:.0%} limits."
        return Report(f"Calibration of the risk by time {self.time:g}", [self._table, method])


def calibration(
    outcome: str | Surv,
    survival: Any,
    time: Any = None,
    *,
    data: Any = None,
    groups: int = 10,
    weights: Any = None,
    counts: Any = None,
    cluster: Any = None,
    id: Any = None,
    level: float = 0.95,
) -> Calibration:
    """Compare predicted with observed risk at one time, in `groups` of equal size.

    Equal predictions share a group, so there may be fewer. A group whose follow-up ends before
    `time` with survivors left gets NaN. The other arguments are those of `brier` and `fit`.
    """
    check_count("groups", groups, 1)
    keywords = {"weights": weights, "counts": counts, "cluster": cluster, "id": id}
    given = read_outcome(outcome, data, keywords, caller_scope())
    check_one_event(given.design)
    predicted = read_table(survival, "survival", given, time)
    times, columns = choose_times(predicted, time, "time")
    if len(times) != 1:
        raise ValueError(f"Calibration is at one time, not {len(times):,}. Pass one as `time`.")
    design, survival = line_up(predicted, given, columns)
    if np.isnan(survival).any():
        warn_of_unscored(times, np.array([False]), np.array([True]))
        unknown = dict.fromkeys(("predicted", "observed", "lower", "upper"), np.nan)
        table = pd.DataFrame({"n": design.n, **unknown}, pd.RangeIndex(1, 2, name="group"))
        return Calibration(float(times[0]), level, table)
    check_survival(predicted, survival, times, design)
    met = snap(times, design.follow_up.values, precision_of(design, time, predicted.columns))

    risk, share = 1 - survival[:, 0], design.case_weights
    known = share > 0
    levels = np.arange(1, groups) / groups - 1e-12  # so the weights' rounding moves no edge
    edges = np.quantile(risk[known], levels, weights=share[known], method="inverted_cdf")
    # Rows without a prediction make a last group, which is not shown.
    group = np.unique_inverse(np.where(known, np.searchsorted(edges, risk), groups))[1]
    shown = int(group[known].max()) + 1
    weights = np.where(known, 1 if design.weights is None else design.weights, 1.0)
    robust = bool(np.any(weights != 1)) or design.cluster is not None
    estimator = ProductLimit(replace(design, weights=weights), group, robust)
    index = pd.RangeIndex(1, group.max() + 2, name="group")
    curves = estimator.tabulated(index, met, level, "log-log")

    def total(values: np.ndarray) -> np.ndarray:
        return np.bincount(group, values)[:shown]

    table = 1 - pd.concat([curves.estimate, curves.upper, curves.lower], axis=1).iloc[:shown]
    table.columns = pd.Index(["observed", "lower", "upper"])
    if len(short := table.index[table["observed"].isna()]):
        warn(
            DataWarning(
                f"The observed risk is NaN in group {listing(short)}, whose follow-up ends before "
                f"time {times[0]:g}. Choose an earlier `time`, or fewer `groups`."
            )
        )
    table.insert(0, "predicted", total(share * risk) / total(share))
    table.insert(0, "n", total(design.repeats).astype(int))
    return Calibration(float(times[0]), level, table)
