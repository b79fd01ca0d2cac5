"""Who is at risk at each event time, for counts that are taken on the host."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcox.data.design import Design
from jaxcox.inference.product_limit import ByTime, Spans, spans

_TAIL_SHARE = 0.2


class RiskTable(NamedTuple):
    """An entry for each distinct event time, by stratum and then forwards in time."""

    rows: Spans
    strata: Int[np.ndarray, " rows"]
    times: ByTime
    bounds: Int[np.ndarray, " strata+1"]  # where each stratum's entries begin

    @property
    def entry_strata(self) -> Int[np.ndarray, " times"]:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds))


def risk_table(design: Design) -> RiskTable:
    follow_up = design.follow_up
    strata = np.zeros(len(follow_up.event), np.intp) if design.strata is None else design.strata
    length = np.int64(follow_up.time_rank.max() + 2)
    base = strata * length
    start = base if follow_up.start_rank is None else base + 1 + follow_up.start_rank
    rows = spans(base + 1 + follow_up.time_rank, start, follow_up.event)
    bounds = np.searchsorted(rows.axis, np.arange(strata.max() + 2) * length)
    return RiskTable(rows, strata, follow_up.values[rows.axis % length - 1], bounds)


def last_events(events: ByTime, stratum: Int[np.ndarray, " times"]) -> np.ndarray:
    """Which times hold the last fifth of their stratum's events."""
    totals = np.bincount(stratum, events)
    later = np.cumsum(totals)[stratum] - np.cumsum(events)
    return np.asarray((events > 0) & (later < _TAIL_SHARE * totals[stratum]))


def tail_weights(design: Design) -> Float[np.ndarray, " times"]:
    """Weights that turn a stratum's hazard increments into the rate of its last fifth of events.

    The rate is sum(n dH) / sum(n dt), with n the number at risk: events over exposure.
    """
    table, follow_up = risk_table(design), design.follow_up
    stratum, count, times = table.entry_strata, len(table.bounds) - 1, table.times
    start = np.full(len(table.strata), min(float(follow_up.time.min()), 0.0))
    start = start if follow_up.start is None else follow_up.start
    opening = np.full(count, np.inf)
    np.minimum.at(opening, table.strata, start.astype(float))
    first = np.diff(stratum, prepend=-1) > 0
    gaps = times - np.where(first, opening[stratum], np.roll(times, 1))

    used = last_events(table.rows.events(design.repeats), stratum)
    at_risk = table.rows.at_risk(design.repeats) * used
    exposure = np.bincount(stratum, at_risk * gaps, count)
    # Time after the last event counts only once the next is overdue, as a renewal date is not.
    usual = np.bincount(stratum, gaps * used, count) / np.bincount(stratum, used, count).clip(1)
    due = np.append(times, np.inf)[table.bounds[1:] - 1] + usual
    quiet = (follow_up.time - np.maximum(start, due[table.strata])).clip(0)
    exposure = exposure + np.bincount(table.strata, design.repeats * quiet, count)
    return np.asarray(at_risk / np.where(exposure > 0, exposure, np.nan)[stratum])
