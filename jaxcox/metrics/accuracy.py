"""The Brier score and the time-dependent AUC."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.data.design import caller_scope
from jaxcox.data.outcome import Surv
from jaxcox.inference.curves import Curves
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.steps import Times
from jaxcox.metrics.direction import check_risk, check_survival
from jaxcox.metrics.horizons import statuses, warn_of_unscored
from jaxcox.metrics.inputs import precision_of, read_outcome, read_training
from jaxcox.metrics.predictions import choose_times, line_up, read_table
from jaxcox.times import tied_ranks


@dataclass(frozen=True, eq=False, repr=False)
class _ByTime(Printed):
    _times: Times
    _values: Float[np.ndarray, " times"]

    def _series(self, values: np.ndarray, name: str) -> pd.Series:
        return pd.Series(
            values, pd.Index(self._times, name="time", copy=True), name=name, copy=True
        )

    @property
    def estimate(self) -> pd.Series:
        return self._series(self._values, "estimate")


@dataclass(frozen=True, eq=False, repr=False)
class Brier(_ByTime):
    """The mean squared error of predicted survival at each time. Lower is better."""

    _null: Float[np.ndarray, " times"]

    @property
    def null(self) -> pd.Series:
        """The score of the best prediction that is the same for everyone."""
        return self._series(self._null, "null")

    @property
    def explained(self) -> pd.Series:
        """1 - estimate / null."""
        return (1 - self.estimate / self.null).rename("explained")

    @property
    def integrated(self) -> float:
        """The mean from the first time to the last, by the trapezoid rule."""
        times, first = np.unique(self._times, return_index=True)
        if len(times) < 2:
            raise ValueError("The integrated Brier score needs at least two `times`.")
        return float(np.trapezoid(self._values[first], times) / np.ptp(times))

    def summary(self) -> pd.DataFrame:
        return pd.concat([self.estimate, self.null, self.explained], axis=1)

    def _report(self) -> Report:
        whole = [f"Integrated: {self.integrated:.4f}"] if np.ptp(self._times) else []
        return Report("Brier score", [self.summary(), *whole])


@dataclass(frozen=True, eq=False, repr=False)
class AUC(_ByTime):
    """How often a row that failed by each time has a higher score than one that survived it."""

    _incidence: Float[np.ndarray, " times"]

    @property
    def mean(self) -> float:
        """Over the times that have an estimate, each weighted by the events since the last."""
        known = self._times.argsort()
        known = known[~np.isnan(self._values[known])]
        events = np.diff(self._incidence[known], prepend=0)
        return float(self._values[known] @ events / events.sum()) if len(known) else np.nan

    def summary(self) -> pd.DataFrame:
        return self.estimate.to_frame()

    def _report(self) -> Report:
        return Report("Time-dependent AUC", [self.summary(), f"Mean: {self.mean:.4f}"])


def brier(
    outcome: str | Surv,
    survival: Any,
    times: Any = None,
    *,
    data: Any = None,
    train: Surv | None = None,
    weights: Any = None,
    counts: Any = None,
    id: Any = None,
) -> Brier:
    """The Brier score at each time, and its integral, with weights that undo censoring.

    Args:
        outcome: `Surv(time, event)` or `Surv(start, stop, event)`; or that as a formula.
        survival: Predicted survival, rows x times: curves, a frame or an array.
        times: Those of the columns. Curves and frames have their own, of which this picks some.
        data: The frame for a formula.
        train: The outcome from which to estimate censoring; by default, `outcome`.
        weights: Sampling weights.
        counts: How many identical subjects each row stands for.
        id: The subject of each row, to check that none overlaps itself or has several events.
            `survival` may then have a curve a subject, on an index named "id" or as that column.
    """
    keywords = {"weights": weights, "counts": counts, "id": id}
    known = read_outcome(outcome, data, keywords, caller_scope())
    table = read_table(survival, "survival", known, times)
    own, columns = choose_times(table, times, "times")
    design, survival = line_up(table, known, columns)
    check_survival(table, survival, own, design)
    training, precision = read_training(train, design), precision_of(design, times, table.columns)
    errors, failed, surviving = np.full((3, len(own)), np.nan)
    for k, status in enumerate(statuses(design, own, training, precision)):
        if status is not None:
            errors[k] = status.failed @ survival[:, k] ** 2
            errors[k] += status.surviving @ (1 - survival[:, k]) ** 2
            failed[k], surviving[k] = status.failed.sum(), status.surviving.sum()
    warn_of_unscored(own, np.isnan(failed), np.isnan(errors))
    return Brier(own, errors, failed * surviving / (failed + surviving))


def auc(
    outcome: str | Surv,
    score: Any,
    times: Any = None,
    *,
    data: Any = None,
    train: Surv | None = None,
    weights: Any = None,
    counts: Any = None,
    id: Any = None,
) -> AUC:
    """The cumulative/dynamic area under the ROC curve; NaN where none has failed, or all have.

    `score` has a value for each row, or a column for each time; a higher one means an earlier
    event. Curves count by their risk, so pass `1 - survival` for a table of survival. The other
    arguments are those of `brier`.
    """
    keywords = {"weights": weights, "counts": counts, "id": id}
    known = read_outcome(outcome, data, keywords, caller_scope())
    table = read_table(score, "score", known, times)
    if table.is_survival:  # the hazard still orders curves that have rounded to 0 or 1
        risk = score.cumulative_hazard.to_numpy() if isinstance(score, Curves) else -table.values
        table = replace(table, values=risk)
    own, columns = choose_times(table, times, "times", constant=True)
    design, score = line_up(table, known, columns)
    check_risk(table, score, own, design)
    training, precision = read_training(train, design), precision_of(design, times, table.columns)
    areas, incidence = np.full((2, len(own)), np.nan)
    unobserved = np.zeros(len(own), bool)
    unpredicted = np.resize(np.isnan(score).any(axis=0), len(own))
    for k, status in enumerate(statuses(design, own, training, precision)):
        unobserved[k] = status is None
        if k < score.shape[1] and not unpredicted[k]:
            rank = tied_ranks(score[:, k])
        if status and not unpredicted[k] and status.failed.any() and status.surviving.any():
            failed, surviving = (np.bincount(rank, shares) for shares in status[:2])
            incidence[k], lower = status.incidence, np.cumsum(surviving) - surviving / 2
            areas[k] = failed @ lower / (failed.sum() * surviving.sum())
    warn_of_unscored(own, unobserved, unpredicted)
    return AUC(own, areas, incidence)
