"""Counts at risk, the Kaplan-Meier estimate with its variance, and the log-rank test."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcox.data.design import Design
from jaxcox.inference.curves import Chosen, Steps, Table, Times, steps_taken

type ByTime = Float[np.ndarray, " times"]
type Place = Int[np.ndarray, " rows"]


class Spans(NamedTuple):
    """Rows on an axis of event times. A row is at risk at times `enter` to `leave - 1`."""

    enter: Place
    leave: Place
    event: Bool[np.ndarray, " rows"]  # at time `leave - 1`
    axis: Int[np.ndarray, " times"]  # the rank of each event time

    def at_risk(self, weights: Float[np.ndarray, " rows"]) -> ByTime:
        size = len(self.axis) + 1
        change = np.bincount(self.leave, weights, size) - np.bincount(self.enter, weights, size)
        return np.cumsum(change[::-1])[-2::-1]

    def events(self, weights: Float[np.ndarray, " rows"]) -> ByTime:
        return np.bincount(self.leave, weights * self.event, len(self.axis) + 1)[1:]

    def log_survival(self, weights: Float[np.ndarray, " rows"]) -> ByTime:
        """The log of the Kaplan-Meier estimate, just after each event time."""
        with np.errstate(divide="ignore"):
            return np.cumsum(np.log(self.survivors(weights) / self.at_risk(weights)))

    def survivors(self, weights: Float[np.ndarray, " rows"]) -> ByTime:
        """Exactly 0 where every row at risk has the event, whatever the weights round to."""
        rows = (weights > 0).astype(float)
        remain = self.at_risk(rows) > self.events(rows)
        return np.where(remain, self.at_risk(weights) - self.events(weights), 0)


def spans(time: Place, start: Place | None, event: Bool[np.ndarray, " rows"]) -> Spans:
    """From the ranks of the rows' times."""
    axis = np.unique(time[event])
    if time.max() > 4 * len(time):  # a table over such sparse ranks would cost more than a search
        enter = np.zeros_like(time) if start is None else np.searchsorted(axis, start, "right")
        return Spans(enter, np.searchsorted(axis, time, "right"), event, axis)
    taken = np.cumsum(np.bincount(axis, minlength=time.max() + 1))
    return Spans(np.zeros_like(time) if start is None else taken[start], taken[time], event, axis)


def _jackknife_variance(
    rows: Spans, weights: np.ndarray, cluster: Place, copies: np.ndarray
) -> ByTime:
    """The robust variance of the log estimate, where cluster k stands for `copies[k]` equal ones.

    A cluster's influence is A - R G(t), where G is Greenwood's sum, and A and R change only when
    one of its rows enters or leaves. So the sum of squares needs no table of clusters x times.
    """
    survivors = rows.survivors(weights)
    inverse = np.append(0, 1 / np.where(survivors > 0, survivors, np.inf))
    greenwood = np.cumsum(inverse * np.append(0, rows.events(weights) / rows.at_risk(weights)))
    when, owner = np.concatenate([rows.enter, rows.leave]), np.tile(cluster, 2)
    leaving = rows.event * inverse[rows.leave] - greenwood[rows.leave]
    moves = np.array([np.append(greenwood[rows.enter], leaving), np.repeat([1, -1], len(cluster))])
    order = np.lexsort((when, owner))
    moves, owner = (moves * np.tile(weights, 2))[:, order], owner[order]
    before = np.cumsum(moves, axis=1) - moves
    before -= before[:, np.searchsorted(owner, owner)]
    (a, r), (da, dr) = before, moves
    changes = da * (2 * a + da), a * dr + da * (r + dr), dr * (2 * r + dr)
    aa, ar, rr = (
        np.cumsum(np.bincount(when[order], change / copies[owner], len(greenwood)))
        for change in changes
    )
    return (aa - 2 * greenwood * ar + greenwood**2 * rr)[1:].clip(0)


def _greenwood_variance(rows: Spans, weights: np.ndarray) -> ByTime:
    with np.errstate(divide="ignore"):
        return np.cumsum(rows.events(weights) / (rows.at_risk(weights) * rows.survivors(weights)))


def log_rank(rows: Spans, weights: np.ndarray, groups: Sequence[Chosen]) -> tuple[np.ndarray, ...]:
    """Each group's observed and expected events, and the covariance of their differences."""
    at_risk = np.array(
        [
            rows._replace(enter=rows.enter[g], leave=rows.leave[g]).at_risk(weights[g])
            for g in groups
        ]
    )
    total, events = at_risk.sum(axis=0), rows.events(weights)
    shares = at_risk / total
    spread = shares * (events * (total - events) / np.maximum(total - 1, 1))
    observed = np.array([weights[g] @ rows.event[g] for g in groups])
    return observed, shares @ events, np.diag(spread.sum(axis=1)) - spread @ shares.T


class StepCurve(NamedTuple):
    times: Times  # of its events, and then the end of follow-up
    hazard: ByTime  # minus the log of survival: before the first event, and after each
    error: ByTime


@dataclass(frozen=True)
class StepCurves:
    curves: Sequence[StepCurve]

    def steps(self) -> Iterator[Steps]:
        return (Steps(np.array([i]), curve.times) for i, curve in enumerate(self.curves))

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table]:
        curve = self.curves[curves[0]]
        taken = steps_taken(curve.times[:-1], times)
        return curve.hazard[taken], curve.error[taken]


def product_limit(design: Design, rows: Chosen, robust: bool) -> StepCurve:
    """The Kaplan-Meier curve of some rows."""
    follow_up, groups = design.follow_up, design.units
    start = None if follow_up.start_rank is None else follow_up.start_rank[rows]
    own = spans(follow_up.time_rank[rows], start, follow_up.event[rows])
    counts = design.repeats[rows]
    weights = counts if design.weights is None else counts * design.weights[rows]
    if robust:
        cluster = np.arange(len(rows)) if groups is None else pd.factorize(groups.codes[rows])[0]
        copies = np.ones(len(rows))
        copies[cluster] = 1 if design.cluster else counts
        variance = _jackknife_variance(own, weights, cluster, copies)
    else:
        variance = _greenwood_variance(own, weights)
    hazard = -own.log_survival(weights)
    error = np.where(np.isfinite(hazard), np.sqrt(variance), np.nan)
    steps = follow_up.values[np.append(own.axis, follow_up.time_rank[rows].max())]
    return StepCurve(steps, np.append(0, hazard), np.append(0, error))
