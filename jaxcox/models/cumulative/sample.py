"""A design laid out for the cumulative estimator: a window of time, standardised and padded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcox.checks import check_memory, counted, listing
from jaxcox.core.compiled import aligned
from jaxcox.core.cumulative import FEWEST_NEIGHBOURS, TILE_ROWS, Cohort, Grid
from jaxcox.core.cumulative_inference import Units
from jaxcox.core.indexing import padded_size
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block

ROWS_PER_EFFECT = 10
MAX_PAIRS = 10**10
_FEWEST_TIMES = 512
_LONGEST_GAP = 0.01  # with nobody at risk, as a share of the window


@dataclass(frozen=True)
class Window:
    """The stretch of time in use, and the rows that are at risk at an event time within it."""

    times: Float[np.ndarray, " times"]  # its start, then the event times
    end: float
    rows: Int[np.ndarray, " used"]  # of the design, from the last to leave to the first
    first: Int[np.ndarray, " used"]  # positions in `times`
    last: Int[np.ndarray, " used"]
    event: Bool[np.ndarray, " used"]

    @property
    def span(self) -> float:
        return self.end - float(self.times[0])

    @property
    def description(self) -> str:
        return f"between {self.times[0]:g} and {self.end:g}"


class Standard(NamedTuple):
    """The way back from standard units, which make the fit the same whatever the units given."""

    scale: Float[np.ndarray, " width"]
    centre: Float[np.ndarray, " width"]  # over the scale
    level: Float[np.ndarray, ""]  # what the offset and the unit of time took from the log baseline


def _well_observed(design: Design, effects: int) -> tuple[float, float] | None:
    """The first and last time with enough rows at risk for so many effects."""
    follow_up, counts = design.follow_up, design.repeats
    ranks = int(follow_up.time_rank.max()) + 1
    leaving, times = np.bincount(follow_up.time_rank, counts), follow_up.values
    if follow_up.start_rank is None:
        staying = counts.sum() - np.cumsum(leaving)
    else:
        staying = np.cumsum(np.bincount(follow_up.start_rank, counts, ranks) - leaving)
    enough = np.append(counts.sum() * (follow_up.start is None), staying)
    found = np.flatnonzero(enough >= ROWS_PER_EFFECT * effects)
    return (np.append(0, times)[found[0]], times[found[-1]]) if len(found) else None


def _limits(
    design: Design, effects: int, min_time: float | None, max_time: float | None
) -> tuple[float, float]:
    follow_up, observed = design.follow_up, _well_observed(design, effects)
    if max_time is None:
        if observed is None:
            raise ValueError(
                f"There are never {ROWS_PER_EFFECT * effects} rows at risk, {ROWS_PER_EFFECT} for "
                "each time-varying effect, the intercept among them. Put some terms in `const()`, "
                "or choose `max_time=` yourself."
            )
        max_time = observed[1]
    if min_time is None:
        earliest = 0 if follow_up.start is None else follow_up.start.min()
        entry = observed[0] if observed else earliest
        from_zero = 0 <= entry <= max_time / 10 and earliest <= _LONGEST_GAP * max_time
        min_time = 0 if from_zero else entry
        early = design.total(
            follow_up.event & (follow_up.values[follow_up.time_rank] <= follow_up.snap(0))
        )
        if early and follow_up.start is None:
            raise ValueError(
                f"{counted(early, 'event')} came at or before time 0, after no time at risk, and "
                "this model estimates a rate. Add half a unit to the times, or pass `min_time=`: "
                "the time at which follow-up began, or 0 to leave those events out."
            )
    return float(min_time), float(min(max_time, follow_up.values[-1]))


def _check_no_gap(design: Design, begin: float, end: float) -> None:
    """The estimator takes all the time between two events as time at risk."""
    if (start := design.follow_up.start) is None:
        return
    order = np.argsort(start)
    left = np.maximum.accumulate(np.append(begin, design.follow_up.time[order][:-1]))
    left, entered = left.clip(begin, end), start[order].clip(begin, end)
    if len(gaps := np.flatnonzero(entered - left > _LONGEST_GAP * (end - begin))):
        raise ValueError(
            f"Nobody is at risk between {left[gaps[0]]:g} and {entered[gaps[0]]:g}, so effects "
            "cannot accumulate across that time. Keep to one side with `min_time=` or "
            "`max_time=`, or use `tv()` terms in `fit`."
        )


def choose_window(
    design: Design, effects: int, min_time: float | None, max_time: float | None
) -> Window:
    follow_up = design.follow_up
    begin, end = _limits(design, effects, min_time, max_time)
    ranks = np.unique(follow_up.time_rank[follow_up.event])
    times, (low, high) = follow_up.values[ranks], follow_up.snap([begin, end])
    inside = (times > low) & (times <= high)
    ranks, times = ranks[inside], times[inside]
    if len(times) < FEWEST_NEIGHBOURS:
        raise ValueError(
            f"Between {begin:g} and {end:g} there are {counted(len(times), 'distinct event time')}"
            f", and smoothing needs {FEWEST_NEIGHBOURS}. Widen the window with `min_time=` and "
            "`max_time=`, put some terms in `const()`, or use `fit_discrete`."
        )
    _check_no_gap(design, begin, times[-1])
    last = np.searchsorted(ranks, follow_up.time_rank, "right")
    first = np.ones_like(last)
    if follow_up.start_rank is not None:
        first += np.searchsorted(ranks, follow_up.start_rank, "right")
    rows = np.argsort(-follow_up.time_rank, kind="stable")
    rows = rows[(first <= last)[rows]]
    if len(rows) * len(times) > MAX_PAIRS:
        raise ValueError(
            f"{len(rows):,} rows at {len(times):,} distinct event times are too many: the work "
            f"grows with their product, which is limited to {MAX_PAIRS:.0e}. Round the times, or "
            "use `tv()` terms in `fit`, whose work grows with the rows alone."
        )
    event = follow_up.event & (follow_up.time_rank <= ranks[-1])
    return Window(np.append(begin, times), end, rows, first[rows], last[rows], event[rows])


def _row_weights(design: Design, window: Window) -> Float[np.ndarray, " used"]:
    return design.case_weights[window.rows]


def _padded(values: np.ndarray, fill: float = 0) -> np.ndarray:
    rows = values.shape[-1]
    padded = np.full((*values.shape[:-1], padded_size(rows, TILE_ROWS)), fill, values.dtype)
    padded[..., :rows] = values
    return padded


def make_grid(design: Design, window: Window, bandwidth: float) -> Grid:
    size = len(window.times)
    time = (window.times - window.times[0]) / window.span
    padding = padded_size(size, _FEWEST_TIMES) - size
    tied = np.bincount(window.last, design.repeats[window.rows] * window.event, size + padding)
    time = np.pad(time, (0, padding), "edge")
    return Grid(time, tied, np.array(size, np.int32), np.array(float(bandwidth)))


def make_cohort(
    design: Design,
    blocks: Sequence[Block],
    cox: np.ndarray,
    used: np.ndarray,
    varying: int,
    window: Window,
) -> tuple[Cohort, Standard]:
    """An intercept and the `used` columns. The first `varying` of all have time-varying effects."""
    weights = _row_weights(design, window)
    matrix = np.column_stack([np.ones(len(design.follow_up.event)), *blocks])
    columns = matrix[window.rows][:, np.append(0, used + 1)].T
    if flat := [design.encoder.names[j] for j in used[np.ptp(columns[1:], axis=1) == 0]]:
        raise ValueError(
            f"{listing(flat)} has one value among the rows at risk {window.description}. Remove "
            "it, or widen the window with `min_time` and `max_time`."
        )
    # Rows with next to no risk say nothing, so an outlier among them must not set the units.
    eta = cox[used] @ columns[1:]
    say = weights * np.exp(np.minimum(eta - np.median(eta), 0))
    centre = np.append(0, np.average(columns[1:], axis=1, weights=say))
    columns = columns - centre[:, None]
    scale = np.sqrt(np.average(columns**2, axis=1, weights=say))
    columns /= scale[:, None]
    offset = np.zeros(len(weights)) if design.offset is None else design.offset[window.rows]
    mean_offset = np.average(offset, weights=weights)
    cohort = Cohort(
        _padded(columns[:varying]),
        _padded(columns[varying:]),
        _padded(offset - mean_offset),
        _padded(weights),
        _padded(window.first.astype(np.int32), len(window.times)),  # padding is never at risk
        _padded(window.last.astype(np.int32)),
        _padded(window.event),
    )
    return cohort, Standard(scale, centre / scale, np.array(-mean_offset - np.log(window.span)))


def make_units(design: Design, window: Window, columns: int, resamples: int, seed: int) -> Units:
    groups, counts = design.units, design.repeats[window.rows]
    of_row, leading = None, np.arange(len(counts))  # the last row of each unit
    if groups is not None:
        # Numbered in the order of leaving, as rows are, so that neither their labels nor the
        # cutting of follow-up into rows changes a unit's draws.
        _, where, of_row = np.unique(
            groups.codes[window.rows], return_index=True, return_inverse=True
        )
        of_row = _padded(np.argsort(np.argsort(where))[of_row].astype(np.int32))
        leading = np.sort(where)
    units, copies = len(leading), np.ones_like(counts) if design.cluster else counts
    check_memory(
        units * resamples / 2,
        f"{resamples:,} resamples of {units:,} independent units",
        "Lower `resamples`.",
    )
    independent, events = int(copies[leading].sum()), int(counts @ window.event)
    if (freedom := min(independent, events)) <= columns:
        raise ValueError(
            f"{counted(columns, 'effect')}, the intercept among them, are too many for "
            f"{counted(events, 'event')} in {counted(independent, 'independent unit')} (rows, "
            "subjects or clusters). Use fewer terms."
        )
    draws = aligned(padded_size(units, TILE_ROWS), resamples, dtype=np.float32, allocate=np.zeros)
    np.random.default_rng(seed).standard_normal(dtype=np.float32, out=draws[:units])
    # Fitted residuals are a little too small, as in any regression. Left so, they make the tests
    # reject a true null 6 to 7% of the time with 60 events. Clusters have their own allowance.
    if design.cluster is None:
        draws *= np.float32(np.sqrt(freedom / (freedom - columns)))
    scale = _padded(_row_weights(design, window) / np.sqrt(copies))
    failed = _row_weights(design, window) * window.event
    dispersion = np.array(np.sum(failed**2 / counts) / failed.sum())
    last = _padded(window.last[leading].astype(np.int32), -1)
    return Units(of_row, last, scale, dispersion, draws)
