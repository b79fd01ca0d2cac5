"""Fine and Gray's risk sets, in which a competing event leaves a row at risk with falling weight.

That weight is the chance of being under observation now, over the chance at the competing event.
The chance is G(t-) H(t-): Kaplan-Meier curves of censoring, and of entry in reversed time.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcox.core.ranges import Track
from jaxcox.core.risk import Carried
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.inference.product_limit import Spans, spans
from jaxcox.models.sample import Sample

type Places = Int[np.ndarray, " _"]


def _log_factors(rows: Spans, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The log of a product limit after 0, 1, ... steps, without its factors of 0; their number."""
    survivors = rows.survivors(weights)
    zero = survivors <= 0
    logs = np.log(np.where(zero, 1, survivors) / np.where(zero, 1, rows.at_risk(weights)))
    return np.append(0, np.cumsum(logs)), np.append(0, np.cumsum(zero))


@dataclass(frozen=True)
class Carrying:
    """All about the carried rows that does not depend on the weights."""

    censoring: Spans
    entry: Spans | None
    counts: Int[np.ndarray, " rows"] | None
    track: Track
    rows: Places  # the design's row for each row of the sample
    points: Places  # a row of the design with the event of each point

    def log_chance(self, weights: np.ndarray | None) -> tuple[Float[np.ndarray, " rows"], Places]:
        """Just before each row ends. Also a number that changes wherever nobody is observed."""
        weights = np.ones(len(self.censoring.leave)) if weights is None else weights
        weights = weights if self.counts is None else weights * self.counts
        logs = _log_factors(self.censoring, weights)[0][self.censoring.leave]
        if self.entry is None:
            return logs, np.zeros(len(logs), int)
        entered, gaps = _log_factors(self.entry, weights)
        return logs + entered[self.entry.enter], gaps[self.entry.enter]

    def attach(self, sample: Sample, logs: Float[np.ndarray, " rows"]) -> Sample:
        carried: Any = Carried(self.track, -logs[self.rows], logs[self.points])
        return replace(sample, risk=replace(sample.risk, carried=carried))


def carrying(design: Design, sample: Sample, competing: Mask, first: Mask, last: Mask) -> Carrying:
    """`first` and `last` mark those rows of each subject; the events of `design` are one cause."""
    follow_up, risk = design.follow_up, sample.risk
    ended = follow_up.event | competing
    # Strata lie one after another on one axis, so each has its own curves.
    length = np.int64(follow_up.time_rank.max() + 2)
    base = np.zeros(len(ended), np.int64) if design.strata is None else design.strata * length
    stop = base + follow_up.time_rank + 1
    start = base if follow_up.start_rank is None else base + follow_up.start_rank + 1
    # An event comes just before a censoring at the same time.
    censoring = spans(2 * stop - ended, 2 * start, last & ~ended)
    entry = None
    if follow_up.start_rank is not None:
        entry = spans(stop.max() - start, stop.max() - stop, first)

    # Forwards in time, each cell is a point; the last takes the rows that are not carried.
    events = np.full(risk.points, -1)
    events[risk.point[risk.event]] = sample.order[risk.event]
    points = np.flatnonzero(events >= 0)
    owner = events[
        points[np.searchsorted(points, np.arange(risk.points)).clip(max=len(points) - 1)]
    ]
    restart = np.append(np.diff(base[owner][::-1], prepend=-1) != 0, True)
    restart[risk.points - 1 - points[-1]] = True
    points = points[np.argsort(stop[events[points]], kind="stable")]
    rows = np.flatnonzero(competing[sample.order])
    rows = rows[rows >= sample.padding]
    own = sample.order[rows]
    later = points[
        np.searchsorted(stop[events[points]], stop[own], "right").clip(max=len(points) - 1)
    ]
    due = (stop[events[later]] > stop[own]) & (base[events[later]] == base[own])
    cells = np.full(len(sample.order), risk.points, np.int32)
    cells[rows[due]] = risk.points - 1 - later[due]
    return Carrying(censoring, entry, design.counts, Track((cells,), restart), sample.order, owner)
