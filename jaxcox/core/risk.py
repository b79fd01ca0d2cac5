"""Who is at risk when: the part of the likelihood that does not depend on the predictor.

Time runs backwards along an axis of *points*, one stratum after another. Each event time is a
point. Under Efron's method a tied time has one more just before it, whose risk set lacks the tied
events. A row is at risk on a range of points, so a risk sum is a running sum along the axis.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Int, Real
from numpy.typing import ArrayLike

from jaxcox.core.indexing import (
    AnyArray,
    Index,
    as_column,
    codes,
    count,
    cumsum,
    dense_ranks,
    namespace,
    owners,
    padded_size,
)
from jaxcox.core.meshes import on_any_mesh
from jaxcox.core.ranges import Room, Track, cut_ranges
from jaxcox.core.ranks import check_same_scale
from jaxcox.core.undefined import traced_floats
from jaxcox.times import tied_ranks


def check_ties(ties: str) -> None:
    if ties not in ("efron", "breslow"):
        raise ValueError(f"`ties` must be 'efron' or 'breslow', not {ties!r}.")


class Carried(NamedTuple):
    """Rows that stay in later risk sets after a competing event, as in Fine and Gray's model.

    A row's weight at a later point is multiplied by `exp(row + point)`.
    """

    track: Track  # along the points in reverse, which is forwards in time
    row: Real[AnyArray, " rows"]
    point: Real[AnyArray, " points"]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class RiskSets:
    """The risk sets of a sample, as a pytree. Build it with `risk_sets`."""

    event: Bool[AnyArray, " rows"]
    invalid: Bool[AnyArray, " rows"]  # a NaN time or stratum, a bad status, or start > stop
    point: Int[AnyArray, " rows"]  # the first point of a row's range; an event's own time
    last: Int[AnyArray, " rows"] | None  # its last point, or -1; None: the end of its stratum
    time: Real[AnyArray, " rows"] | None  # as given, for the baseline; None for dates
    stratum: Int[AnyArray, " rows"] | None  # codes in the order of the labels, perhaps with gaps
    tracks: tuple[Track, ...]  # one, if every row is at risk to the end of its stratum
    step_point: Int[AnyArray, " steps"]  # Efron has a further step for each further tied event,
    step_rank: Int[AnyArray, " steps"]  # numbered from 1 within its point
    points: int = field(metadata={"static": True})
    block: int = field(metadata={"static": True})  # of the tracks of (start, stop] rows
    ordered: bool = field(metadata={"static": True})  # one track, and rows in its order
    carried: Carried | None = None
    bounded: bool = field(default=False, metadata={"static": True})  # see `sums.BOUND`
    traced: tuple[Real[AnyArray, " rows"], ...] = ()  # the status and starts, if traced floats

    @property
    def outcome(self) -> Any:
        """What a caller might differentiate in. Only its order counts, so nothing has a slope."""
        return self.time, self.traced

    @property
    def rows(self) -> int:
        return self.event.shape[-1]

    @property
    def room(self) -> Room:
        singles = 0 if self.last is None else len(self.tracks[-1].cells[0])
        return Room(self.points, len(self.step_point), self.block or Room().block, singles)


def _pool(times: list[AnyArray]) -> tuple[Real[AnyArray, " n"], Bool[AnyArray, " rows"]]:
    """Stops and then starts, with NaN replaced; also the rows that had one.

    Concrete times become ranks here, before JAX can round them to 32 bits.
    """
    xp = namespace(times)
    pooled = xp.concatenate([xp.asarray(part) for part in times])
    unknown = pooled != pooled
    if pooled.dtype.kind not in "biu":
        pooled = xp.where(unknown, xp.zeros_like(pooled), pooled)
    if xp is np:
        pooled = codes(pooled) if pooled.dtype.kind in "iu" else tied_ranks(pooled)
    return pooled, unknown.reshape(len(times), -1).any(axis=0)


def _keys(
    times: Real[AnyArray, " n"], strata: Index | None
) -> tuple[Index, Int[AnyArray, " runs"]]:
    """Rank times by stratum and then backwards in time; also give each stratum's last rank."""
    xp, n = namespace(times, strata), len(times)
    if xp is np:
        keys = times.max() - times
        keys = keys if strata is None else dense_ranks(strata, keys)
    else:
        # Bitwise inversion reverses the order of unsigned integers too.
        backwards = ~times if times.dtype.kind in "biu" else -times
        keys = dense_ranks(backwards) if strata is None else dense_ranks(strata, backwards)
    if strata is None:
        return keys, keys.max(keepdims=True)
    if xp is np:
        last = np.full(int(strata.max()) + 1, -1, np.int32)
        np.maximum.at(last, strata, keys)
    else:
        last = xp.full(n, -1, xp.int32).at[strata].max(keys)
    return keys, xp.where(last < 0, n, last)


def _efron_steps(events: Index, ends: Index, rows: int, room: Room | None) -> tuple[Index, Index]:
    """The point and rank of each later step, from the events and the end of each key's points."""
    xp = namespace(events)
    if room:
        tied = np.append(np.flatnonzero(events > 1), np.intp(0))
        events, ends = np.append(events[tied[:-1]], np.int32(0)), ends[tied]
    further = xp.maximum(events - 1, 0)
    step_ends = cumsum(further)
    steps = max(padded_size(int(step_ends[-1]), rows // 256), room.steps) if room else rows - 1
    key = owners(step_ends, steps)
    rank = xp.arange(1, steps + 1, dtype=xp.int32) - (step_ends - further)[key]
    # Padding gets a rank that no number of ties can reach.
    point, rank = xp.maximum(ends[key] - 1, 1), xp.where(rank <= further[key], rank, rows)
    if room:
        # Adding to one cell again and again stalls a processor, so ties are dealt out in turn.
        point, rank = (x.reshape(8, -1).T.ravel() for x in (point, rank))
    else:  # so is padding, which may be nearly all of the steps
        point = xp.where(rank < rows, point, xp.arange(1, rows, dtype=xp.int32))
    return point, rank


@on_any_mesh
def risk_sets(
    time: ArrayLike,
    event: ArrayLike,
    *,
    start: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    ties: str = "efron",
    compact: bool = False,
) -> RiskSets:
    """Index the risk sets of a sample, for the likelihood and the solver.

    A row is at risk at t if `start < t <= time`. Concrete times are tied as by `rank_times`;
    traced times tie by exact equality. A NaN time, an event other than 0 or 1, or `start > time`
    makes the likelihood NaN, unless that row has weight 0.

    Args:
        time: When each row ends. Rows may come in any order.
        event: 1 where the row ends in an event, 0 where it is censored.
        start: When each row enters; by default, before every event.
        strata: A label for each row. Each stratum has its own risk sets.
        ties: "efron" or "breslow".
        compact: Size the result by the number of events, which is faster on large samples and
            needs concrete inputs. By default its shapes depend on the number of rows alone, so
            that equal batches share one compilation and can be stacked.
    """
    check_ties(ties)
    if compact and namespace(time, event, start, strata) is not np:
        raise ValueError("`compact=True` needs concrete times, events and strata.")
    return index_risk_sets(time, event, start, strata, ties, Room() if compact else None)


def index_risk_sets(
    time: Any, event: Any, start: Any, strata: Any, ties: str, room: Room | None
) -> RiskSets:
    """`risk_sets`, which with `room` are compact."""
    xp = namespace(time, event, start, strata)
    time = as_column(time, "time")
    n = len(time)
    if n == 0:
        raise ValueError("`time` is empty; risk sets need at least one row.")
    if time.dtype == bool:
        raise TypeError("`time` is boolean. The order of the arguments is `time, event`.")
    given = as_column(event, "event", n)
    status = xp.asarray(given)
    event = status == xp.ones((), status.dtype)
    invalid = status != event.astype(status.dtype)

    times = [time] if start is None else [time, as_column(start, "start", n)]
    check_same_scale(time, times[-1], "start")
    traced = tuple(traced_floats((given, times[1:])))
    pooled, unknown = _pool(times)
    invalid |= unknown
    stratum = None
    if strata is not None:
        strata = as_column(strata, "strata", n)
        invalid |= xp.asarray(strata != strata)
        stratum = codes(strata)
        strata = xp.tile(stratum, len(times))

    keys, last_keys = _keys(pooled, strata)
    key = keys[:n]
    if start is not None:
        invalid |= keys[n:] < key
        event &= keys[n:] > key

    # Rows censored before a stratum's first event need a point to fall on, out of the next one.
    length = int(keys.max()) + 1 if room else len(keys)
    events = count(xp.where(event, key, length), length)
    width = xp.minimum(events, 2 if ties == "efron" else 1)
    if start is None:
        width = xp.maximum(width, count(last_keys, length))
    ends = cumsum(width)
    begins = ends - width
    points = max(padded_size(int(ends[-1]), n // 256), room.points) if room else n
    point = begins[key] + (event & (width[key] == 2)).astype(xp.int32)

    tracks: tuple[Track, ...]
    if start is None:
        stratum_ends = xp.where(last_keys < length, ends[xp.minimum(last_keys, length - 1)], points)
        tracks, block = (Track((point,), count(stratum_ends, points) > 0),), 0
        last = None
    else:
        last = begins[keys[n:]] - 1
        tracks, block = cut_ranges(point, last, points, room)
        last = xp.where(last < point, -1, last)
        point = xp.minimum(point, points - 1)

    steps: tuple[Index, Index] = np.zeros(0, np.int32), np.zeros(0, np.int32)
    if ties == "efron" and points > 1:
        steps = _efron_steps(events, ends, n, room)
    ordered = room is not None and start is None and bool(np.all(point[1:] >= point[:-1]))
    time = None if time.dtype.kind in "mM" else time
    parts = event, invalid, point, last, time, stratum, tracks, *steps, points, block, ordered
    return RiskSets(*parts, traced=traced)
