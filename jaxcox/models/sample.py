"""A design laid out for the core: sorted, centred and padded to one of a few shapes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from jaxcox.checks import check_memory
from jaxcox.core.compiled import aligned, aligned_copy, run_search
from jaxcox.core.indexing import padded_size
from jaxcox.core.risk import RiskSets, risk_sets
from jaxcox.core.solver import Problem, Solution
from jaxcox.core.threads import Workers
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block, joined
from jaxcox.ordering import argsort

type Order = Int[np.ndarray, " padded"]

SMALLEST_ROWS = 2048
_FEW_ROWS = 8192  # up to here, sharing a compilation matters more than the work on padding
_COPY_CELLS = 1 << 16
_ROUND_OFF = 2.0**-48


@dataclass(frozen=True)
class Sample:
    """Row i stands for row `order[i]` of the design. The first `padding` rows have weight 0."""

    problem: Problem
    risk: RiskSets
    ties: str
    order: Order
    padding: int
    centre: Float[np.ndarray, " p"]
    copies: Float[np.ndarray, " padded"] | None  # how many identical subjects a row stands for

    @property
    def cells(self) -> int:
        """A measure of the work. The passes over the rows cost as much as some columns."""
        return max(len(self.problem.columns), 8) * len(self.order)

    @property
    def subjects(self) -> Float[np.ndarray, " padded"]:
        """`copies`, with 1 by default and 0 for padding."""
        present = np.arange(len(self.order)) >= self.padding
        return present * (1.0 if self.copies is None else self.copies)

    @cached_property
    def position(self) -> Int[np.ndarray, " rows"]:
        """For each row of the design, a row here that stands for it."""
        position = np.empty(self.order.max() + 1, np.int32)
        position[self.order[self.padding :]] = np.arange(self.padding, len(self.order))
        return position

    def covariates(self, p: int) -> Float[np.ndarray, "rows p"]:
        """The first `p` columns, centred, for the rows of the design."""
        return np.asarray(self.problem.columns[:p]).T[self.position]

    def changed(self, **parts: Any) -> Sample:
        """With other `columns`, `weights`, `offset` or `penalty`."""
        return replace(self, problem=self.problem._replace(**parts))

    def search(
        self, solver: Callable[..., Solution], *more: Any, max_steps: int, cells: int = 0
    ) -> Solution:
        """`solver(problem, risk, *more, max_steps)`, which may work on more `cells` than these.

        Nearly every predictor is small enough for `bounded` risk sets, so those are tried first.
        """
        cells, width = max(cells, self.cells), len(self.problem.columns)
        call = partial(run_search, solver, max_steps=max_steps, cells=cells, width=width)
        found = call(self.problem, replace(self.risk, bounded=True), *more)
        if found.converged or (not max_steps and math.isfinite(found.loglik)):
            return found
        return call(self.problem, self.risk, *more)


def _order(design: Design) -> Order:
    """Rows in the order of the risk sets' points, so that passes over them stream."""
    rank, event = design.follow_up.time_rank, design.follow_up.event
    times = int(rank.max()) + 1
    strata = 1 if design.strata is None else int(design.strata.max()) + 1
    points = min(times * strata, design.n_events)
    if len(rank) <= SMALLEST_ROWS or points * 64 <= min(len(rank), 1 << 18):
        return np.arange(len(rank))  # the sums by point fit in cache, whatever the order
    key = times - 1 - rank
    if design.strata is not None:
        key = design.strata * np.int64(times) + key
    key = 2 * key + event
    if strata > 1 or times < 0.9 * len(rank):
        return argsort(key)
    # Nearly every row has a key of its own, and can be put in its place without a sort.
    places = np.full(2 * times, -1, np.int32)
    places[key] = np.arange(len(key), dtype=np.int32)
    taken = np.flatnonzero(places >= 0)
    order = places.take(taken).astype(np.intp)
    if len(order) == len(key):
        return order
    displaced = np.ones(len(key), bool)
    displaced[order] = False
    rest = np.flatnonzero(displaced)
    rest = rest[argsort(key[rest])]
    return np.insert(order, np.searchsorted(taken, key[rest]), rest)


def _padded_shape(rows: int, p: int, wide: bool) -> tuple[int, int]:
    if wide:
        return padded_size(max(rows, 256), 64) + 8, max(16, -(-p // 8) * 8)
    if rows <= _FEW_ROWS:
        return padded_size(rows, SMALLEST_ROWS), max(8, -(-p // 4) * 4)
    # Columns a power of two apart in memory would evict each other from the cache.
    return padded_size(rows, _FEW_ROWS // 8) + 72, max(p, 1)


def _copy(blocks: Sequence[Block], centre: np.ndarray, order: Order, columns: np.ndarray) -> None:
    """columns = (blocks[order] - centre).T, in pieces that stay in cache."""
    unmoved = len(order) > 0 and bool(np.all(np.diff(order) == 1))
    first = 0
    for block in blocks:
        by_column = block.flags.f_contiguous and not block.flags.c_contiguous
        for part in block.T[:, :, None] if by_column else [block]:
            width = part.shape[1]
            into, shift = columns[first : first + width], centre[first : first + width, None]
            step = max(_COPY_CELLS // max(width, 1), 256)
            for begin in range(0, len(order), step):
                rows = order[begin : begin + step]
                if unmoved:
                    chosen = part[rows[0] : rows[-1] + 1]
                else:  # `take` is the faster, but would first copy an array with gaps whole
                    chosen = part.take(rows, axis=0) if part.flags.c_contiguous else part[rows]
                np.subtract(chosen.T, shift, out=into[:, begin : begin + step])
            first += width


def _arranged(values: np.ndarray | None, order: Order, default: float) -> Any:
    arranged = aligned(len(order), allocate=np.zeros)  # zeros take no memory until written
    if values is not None or default:
        arranged[:] = default if values is None else values.take(order)
    return arranged


def arranged_risk(design: Design, order: Order, padding: int, ties: str) -> RiskSets:
    def pick(values: np.ndarray | None) -> Any:
        return None if values is None else values.take(order)

    follow_up = design.follow_up
    event = pick(follow_up.event)
    event[:padding] = False
    start = pick(follow_up.start_rank)
    time = pick(follow_up.time_rank)
    if start is not None:
        start[:padding] = time[:padding]
    compact = len(order) > 2 * SMALLEST_ROWS
    strata = pick(design.strata)
    ties = "breslow" if ties == "exact" else ties  # as in R, for curves and residuals too
    risk = risk_sets(time, event, start=start, strata=strata, ties=ties, compact=compact)
    return replace(risk, time=None, stratum=None)  # the design has them


def arrange(design: Design, blocks: Sequence[Block], ties: str, wide: bool = False) -> Sample:
    """A `wide` sample has little padding among its rows, and no matrix for a penalty."""
    order, p = _order(design), len(design.encoder.names)
    weights, copies = design.weights, None
    if design.counts is not None:
        # Efron's terms depend on the number of tied events; elsewhere a count acts as a weight.
        repeats = np.where(design.follow_up.event & (ties == "efron"), design.counts, 1)
        check_memory(
            float(repeats.sum(dtype=float)) * (p + 24),
            f"Efron's method for {design.n_events:,} counted events",
            "Use `ties='breslow'`, which needs no row for each event.",
        )
        order, copies = np.repeat(order, repeats[order]), design.counts / repeats
        weights = copies if weights is None else weights * copies

    rows, width = _padded_shape(len(order), p, wide)
    padding = rows - len(order)
    order = np.concatenate([np.full(padding, order[0]), order])

    # The median of some events is near the risk sets' means, and exact for a constant column.
    events = np.flatnonzero(design.follow_up.event)
    events = events[:: -(-len(events) // 63)]
    some = joined((block[events] for block in blocks), len(events))
    centre = np.sort(some, axis=0)[len(events) // 2]
    columns = aligned(width, rows)
    columns[p:], columns[:, :padding] = 0, 0
    copy = partial(_copy, blocks, centre)
    if rows <= 32_768 and columns.size < 1_000_000:
        copy(order[padding:], columns[:, padding:])
        risk = arranged_risk(design, order, padding, ties)
    else:
        halves = np.array_split(order[padding:], 2), np.array_split(columns[:, padding:], 2, axis=1)
        with Workers(2) as pool:
            copied = pool.map(copy, *halves)
            risk = aligned_copy(arranged_risk(design, order, padding, ties))
            list(copied)
    # A column that varies only by round-off, as a sum of shares does, is constant.
    noise = _ROUND_OFF * np.abs(centre)
    for j in np.flatnonzero((np.ptp(some, axis=0) <= noise) & (noise > 0)):
        if np.ptp(columns[j]) <= noise[j]:
            columns[j] = 0

    weights = _arranged(weights, order, 1)
    weights[:padding] = 0
    penalty = aligned(*(0, 0) if wide else (width, width), allocate=np.zeros)
    problem = Problem(columns, weights, _arranged(design.offset, order, 0), penalty)
    return Sample(
        problem, risk, ties, order, padding, centre, None if copies is None else copies[order]
    )
