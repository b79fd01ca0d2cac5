"""Sums over risk sets, weighted by `weights * exp(eta)`."""

import math
from functools import reduce
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.indexing import AnyArray
from jaxcox.core.ranges import Track, by_point, middle_layers
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import drifts, lowest_shift, running_max, running_sum

type Rows = Float[Array, " rows"]
type Points = Float[Array, " points"]

# While |eta + log(weight)| is below this, float64 holds the sums and their cubes without shifts.
# Risk sets that are `bounded` use that, which saves up to half the work, and give NaN beyond it.
BOUND = 150.0

_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


class Sums(NamedTuple):
    """The sums `value * exp(shift)`. The shift is a constant to autodiff."""

    shift: Float[Array, " n"]
    value: Float[Array, " n"]


def take(x: AnyArray, index: Int[AnyArray, "*shape"]) -> Array:
    return jnp.asarray(x).at[index].get(**_IN_BOUNDS)


def add_at(total: Array, index: Int[AnyArray, " n"], x: Array) -> Array:
    def add(total: Array, x: Array) -> Array:
        return total.at[index].add(x, **_IN_BOUNDS)

    if drifts(x):  # add up only the differences from each cell's mean
        zeros = jnp.zeros_like(total)
        counts = jnp.maximum(add(zeros, jnp.ones_like(x)), 1)
        means = add(zeros, lax.stop_gradient(x)) / counts
        return total + counts * (means + add(zeros, x - take(means, index)) / counts)
    return add(total, x)


def sum_by(x: Array, index: Int[AnyArray, " n"], size: int) -> Array:
    return add_at(lax.full_like(x, 0, shape=(size, *x.shape[1:])), index, x)


class TrackSums(NamedTuple):
    """The running sums along one track, with the two factors of their recurrence."""

    sums: Sums
    risks: Float[Array, " entries"]  # each entry's risk, relative to its cell's shift
    decay: Float[Array, " cells"]  # 0 where an entry counts in its own cell alone


def _shifts(eta: Float[Array, " entries"], track: Track, risk: RiskSets) -> tuple[Array, Array]:
    """Each cell's shift, and the decay from the cell before."""
    size = risk.points + 1 if track.restart is None else len(track.restart)
    zeros = lax.full_like(eta, 0, shape=(size,))
    if risk.bounded:
        return zeros, zeros if track.restart is None else jnp.where(track.restart, zeros, 1)
    shift = zeros + lowest_shift(eta)
    for cells in track.cells:
        shift = shift.at[cells].max(lax.stop_gradient(eta), **_IN_BOUNDS)
    if track.restart is None:
        return shift, zeros
    return running_max(shift, jnp.asarray(track.restart))


def _track_sums(eta: Rows, weights: Rows, track: Track, risk: RiskSets) -> TrackSums:
    if track.rows is not None:
        eta, weights = take(eta, track.rows), take(weights, track.rows)
    shift, decay = _shifts(eta, track, risk)
    value = jnp.zeros_like(shift)
    for cells in track.cells:
        risks = weights if risk.bounded else weights * jnp.exp(eta - take(shift, cells))
        value = add_at(value, cells, risks)
    value = value if track.restart is None else running_sum(value, decay)
    return TrackSums(Sums(shift, value), risks, decay)


def _add(shifts: tuple[Array, ...], values: tuple[Array, ...]) -> Sums:
    top = reduce(jnp.maximum, shifts)
    terms = (value * jnp.exp(shift - top) for shift, value in zip(shifts, values, strict=True))
    return Sums(top, reduce(jnp.add, terms))


def _join(tracks: list[Sums], risk: RiskSets) -> Sums:
    """Add the four tracks of (start, stop] rows at each point."""
    heads, tails, middles, singles = tracks
    shift, value = (middle_layers(part, risk.points, risk.block) for part in middles)
    top = shift.max(axis=0)
    blocks = Sums(top, jnp.sum(value * jnp.exp(shift - top[None, :]), axis=0))
    shifts, values = (
        by_point(*parts, risk.block) for parts in zip(heads, tails, blocks, singles, strict=True)
    )
    return _add(shifts, values)


def risk_sums(eta: Rows, risk: RiskSets, weights: Rows) -> tuple[Sums, TrackSums]:
    """The sum of `weights * exp(eta)` over each point's risk set, and its first track."""
    eta = jnp.where(weights > 0, eta, 0 if risk.bounded else lowest_shift(eta))
    if risk.bounded:  # each row then has one risk for all its cells
        risks = weights * jnp.exp(eta)
        most = min(math.exp(BOUND), float(jnp.finfo(eta.dtype).max) ** 0.25)
        within = (weights == 0) | (1 / most <= risks) & (risks <= most)
        weights = risks + jnp.where(within, jnp.zeros_like(risks), jnp.nan)
    tracks = [_track_sums(eta, weights, track, risk) for track in risk.tracks]
    sums = [track.sums for track in tracks]
    total = sums[0] if len(sums) == 1 else _join(sums, risk)
    if (carried := risk.carried) is not None:
        if risk.bounded:
            weights *= jnp.exp(carried.row)
        forwards = _track_sums(eta + carried.row, weights, carried.track, risk).sums
        shift, value = (part[:-1][::-1] for part in forwards)
        total = _add((total.shift, shift + carried.point), (total.value, value))
    return total, tracks[0]
