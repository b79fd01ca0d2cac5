"""Counts at risk, the product limit, and the log-rank test."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcox.inference.steps import Chosen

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
