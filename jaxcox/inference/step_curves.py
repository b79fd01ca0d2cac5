"""Kaplan-Meier curves, as a baseline hazard with a stratum for each group."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcox.data.design import Design
from jaxcox.inference.curves import Curves
from jaxcox.inference.few_clusters import allowance
from jaxcox.inference.hazards import Baseline, FixedRows, Rows
from jaxcox.inference.hypotheses import NORMAL, Reference
from jaxcox.inference.influence import ByEntry, Exposure, Sandwich, cumsum_by
from jaxcox.inference.product_limit import ByTime
from jaxcox.inference.risk_table import RiskTable, risk_table, tail_weights
from jaxcox.inference.steps import Times


class StepCurve(NamedTuple):
    times: Times  # of its events, and then the end of follow-up
    hazard: ByTime  # minus the log of survival: before the first event, and after each
    error: ByTime


@dataclass(frozen=True)
class StepCurves:
    curves: Sequence[StepCurve]

    @cached_property
    def baseline(self) -> Baseline:
        times = [curve.times[:-1] for curve in self.curves]
        hazard = np.concatenate([curve.hazard[1:] for curve in self.curves])
        error = np.concatenate([curve.error[1:] for curve in self.curves])
        return Baseline(
            np.concatenate(times),
            np.cumsum([0, *map(len, times)]),
            np.array([curve.times[-1] for curve in self.curves]),
            np.append(np.log(hazard), -np.inf),
            np.append((error / hazard) ** 2, 0),
            np.zeros((len(hazard) + 1, 0)),
        )

    def source(
        self, tail: ByEntry | None = None, sandwich: Callable[[], Sandwich] | None = None
    ) -> FixedRows:
        count = len(self.curves)
        rows = Rows(np.zeros(count), np.zeros((count, 0)), np.arange(count))
        return FixedRows(self.baseline, rows, tail=tail, sandwich=sandwich)


@dataclass(frozen=True)
class ProductLimit:
    """The estimate within each `group` of the design's rows. Groups are numbered without gaps."""

    rows: Design
    group: Int[np.ndarray, " rows"]
    robust: bool

    @cached_property
    def _design(self) -> Design:
        follow_up = self.rows.follow_up
        follow_up = replace(follow_up, event=follow_up.event & (self.rows.case_weights > 0))
        return replace(self.rows, strata=self.group, follow_up=follow_up)

    @cached_property
    def _table(self) -> RiskTable:
        return risk_table(self._design)

    @cached_property
    def _increments(self) -> tuple[ByEntry, ByEntry]:
        """-log(1 - d / n), and Greenwood's d / (n (n - d))."""
        rows, weights = self._table.rows, self._design.case_weights
        events, survivors = rows.events(weights), rows.survivors(weights)
        with np.errstate(divide="ignore"):
            return np.log1p(events / survivors), events / (survivors * (events + survivors))

    def sandwich(self) -> Sandwich:
        table, (steps, greenwood) = self._table, self._increments
        slopes = np.divide(greenwood, steps, out=np.zeros(len(steps)), where=np.isfinite(steps))
        rows, risks = np.arange(len(self.group)), self._design.case_weights[:, None]
        exposure = Exposure(rows, self.group, *table.rows[:3], risks, slopes[:, None])
        return Sandwich(self._design, self.group, table.bounds, exposure, risks[:, :0])

    def tail(self) -> ByEntry:
        return tail_weights(self._design)

    def reference(self) -> Reference:
        if not (self.robust and self.rows.cluster):
            return NORMAL
        return allowance(self._design, np.zeros((len(self.group), 0))).baselines

    def curves(self) -> StepCurves:
        table, (steps, greenwood) = self._table, self._increments
        strata, dead = table.entry_strata, ~np.isfinite(steps)
        steps, greenwood = (np.where(dead, 0, part) for part in (steps, greenwood))
        variance = self.sandwich().running(steps) if self.robust else cumsum_by(greenwood, strata)
        dead = cumsum_by(dead.astype(float), strata) > 0
        hazard = np.where(dead, np.inf, cumsum_by(steps, strata))
        error, follow_up = np.where(dead, np.nan, np.sqrt(variance)), self.rows.follow_up
        last = np.zeros(len(table.bounds) - 1, follow_up.time_rank.dtype)
        np.maximum.at(last, self.group, follow_up.time_rank * (self.rows.case_weights > 0))
        parts = (np.split(part, table.bounds[1:-1]) for part in (table.times, hazard, error))
        return StepCurves(
            [
                StepCurve(np.append(times, end), np.append(0, own), np.append(0, se))
                for times, own, se, end in zip(*parts, follow_up.values[last], strict=True)
            ]
        )

    def tabulated(self, index: pd.Index, times: Times, level: float, interval: str) -> Curves:
        options: Any = {"precision": self.rows.follow_up.precision, "references": self.reference}
        return Curves(self.curves().source(), index, times, None, level, interval, **options)
