"""Which rows each piece of time sees one by one, and which in blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxcox.core.compiled import aligned_copy
from jaxcox.core.indexing import Index, padded_size
from jaxcox.core.nodes import Part
from jaxcox.core.ranges import Room
from jaxcox.core.risk import index_risk_sets
from jaxcox.data.design import Design
from jaxcox.models.requests import EventTimes, event_times
from jaxcox.models.sample import Sample
from jaxcox.ordering import argsort

_FEW_ROWS = 1024  # up to here nothing is pooled, so that shapes depend on the rows' number alone
_MANY_ROWS = 16_384


class Placed(NamedTuple):
    """A part, and its events."""

    part: Part
    entries: Int[np.ndarray, " entries"]  # among the event times by stratum
    times: Int[np.ndarray, " entries"]  # among the distinct event times
    points: Int[np.ndarray, " entries"]  # in the part's risk sets


def _padded(size: int) -> int:
    if size > _MANY_ROWS:
        return padded_size(size, 8) + 8
    return max(1 << (size - 1).bit_length(), 256)


@dataclass(frozen=True)
class Parts:
    """Makes parts of one shape, for runs of event times that lie within one of `runs`."""

    sample: Sample
    design: Design
    runs: Sequence[slice]

    def __reduce__(self) -> tuple[Any, ...]:
        return Parts, (self.sample, self.design, self.runs)

    @cached_property
    def _made(self) -> dict[tuple[int, int], Placed]:
        return {}

    @cached_property
    def events(self) -> EventTimes:
        return event_times(self.design, self.sample)

    @cached_property
    def _rows(self) -> tuple[Any, Any, Any, Any, Any]:
        """The sample's rows in the order of their points, with their stratum and event.

        Last come the first and the last distinct event time at which each is at risk.
        """
        sample, follow_up, strata = self.sample, self.design.follow_up, self.design.strata
        rows = sample.padding + argsort(np.asarray(sample.risk.point)[sample.padding :])
        own, rank = sample.order[rows], follow_up.time_rank
        reached = np.cumsum(np.bincount(rank[follow_up.event], minlength=rank.max() + 1) > 0)
        first = 0 * own if follow_up.start_rank is None else reached[follow_up.start_rank[own]]
        stratum = 0 * own if strata is None else strata[own]
        return rows.astype(np.int32), stratum, follow_up.event[own], first, reached[rank[own]] - 1

    @cached_property
    def _entry(self) -> Int[np.ndarray, " points"]:
        """The entry of each of the sample's points."""
        entry = np.zeros(self.sample.risk.points, np.int32)
        entry[self.events.points] = np.arange(len(self.events.points))
        return entry

    @cached_property
    def _block(self) -> int:
        """Rows to a block: few beside a stratum's, and enough to outweigh their p x p moments."""
        rows, stratum = self._rows[:2]
        size = min(_padded(len(rows)) // (32 * (int(stratum.max()) + 1)), 2048)
        return 1 << max(size, 32, len(self.sample.problem.columns) ** 2 // 4).bit_length() - 1

    def _divide(self, run: slice, most: int) -> tuple[Index, Int[np.ndarray, "blocks size"]]:
        """The rows that stand alone, and at `most` so many full blocks, each of one stratum."""
        _, stratum, event, first, last = self._rows
        alone = (first < run.stop) & (last >= np.maximum(first, run.start))
        through = np.flatnonzero((first <= run.start) & (last - event >= run.stop - 1))
        counts = np.bincount(stratum[through])
        kept = np.cumsum(counts) - counts % self._block
        through = through[np.arange(len(through)) < kept[stratum[through]]][: most * self._block]
        alone[through] = False
        return np.flatnonzero(alone), through.reshape(-1, self._block)

    @cached_property
    def shape(self) -> tuple[int, int]:
        """The rows of a part's risk sets, and how many of them stand for blocks."""
        count = len(self._rows[0])
        if count > _FEW_ROWS:
            blocks = _padded(count) // self._block
            rows = _padded(max(len(self._divide(run, blocks)[0]) for run in self.runs) + blocks)
            rows = max(rows, min(_padded(count) // 4, 4096))  # so that new data keeps the shape
            if rows <= 0.75 * _padded(count):
                return rows, blocks
        return _padded(count), 0

    @cached_property
    def _ties(self) -> str:
        untied = len(self.events.times) == np.count_nonzero(self.sample.risk.event)
        return "breslow" if untied else self.sample.ties  # which spares Efron's later steps

    @cached_property
    def _room(self) -> Room | None:
        """Large parts are compact, with the sizes of the largest."""
        if self.shape[0] <= _MANY_ROWS:
            return None
        rooms = [self._make(run, Room()).part.risk.room for run in self.runs]
        points, steps, blocks, singles = zip(*rooms, strict=True)
        return Room(max(points), max(steps), min(blocks), max(singles))

    def _make(self, run: slice, room: Room | None) -> Placed:
        (size, slots), (rows, stratum, event, first, last) = self.shape, self._rows
        alone, blocks = self._divide(run, slots)
        # A block is at risk as its first row is. Padding takes the place of the first of all.
        chosen = np.concatenate([blocks[:, 0], alone])
        spare = size - len(chosen)
        chosen = np.concatenate([np.full(spare, chosen.min()), chosen])
        order = np.argsort(chosen, kind="stable")
        chosen, single = chosen[order], order >= spare + len(blocks)
        failed = event[chosen] & single & (last[chosen] < run.stop)
        late = self.design.follow_up.start is not None
        stop = np.minimum(last[chosen], run.stop) - run.start + 1
        start = np.maximum(first[chosen] - run.start, 0) if late else None
        strata = None if self.design.strata is None else stratum[chosen]
        risk = index_risk_sets(stop, failed, start, strata, self._ties, room)
        risk = replace(risk, time=None, stratum=None)
        places = np.flatnonzero(~single)[np.argsort(order[~single])][::-1][:slots]
        pooled = np.full((slots, self._block), -1, np.int32)
        pooled[: len(blocks)] = rows[blocks[::-1]]
        part = Part(risk, np.where(single, rows[chosen], -1), places.astype(np.int32), pooled)
        points, some = np.unique(risk.point[failed], return_index=True)
        events = chosen[failed][some]
        entries = self._entry[self.sample.risk.point[rows[events]]]
        return Placed(aligned_copy(part), entries, last[events], points)

    def __getitem__(self, run: slice) -> Placed:
        if (key := (run.start, run.stop)) not in self._made:
            self._made[key] = self._make(run, self._room)
        return self._made[key]
