"""Cumulative coefficients: Newton sweeps on the full likelihood, with smoothing between them.

The intensity of a row is exp(x'beta(t) + z'gamma), where x begins with a 1. Time runs from 0 to 1
along a grid: the origin, then each event time. Each row meets each time of the grid, so the work is
their product; it is done in tiles, which keeps memory linear.

Tied events leave the risk set one after another, as in Efron's method, so their rows are at risk
for only a part of their last interval.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import digamma
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.compiled import run
from jaxcox.core.indexing import AnyArray
from jaxcox.core.products import dot
from jaxcox.core.scans import previous
from jaxcox.core.sums import sum_by

type Path = Float[Array, "times p"]

TILE_ROWS = 512
TILE_TIMES = 64
FEWEST_NEIGHBOURS = 4
_TOLERANCE = 1e-8
_SINGULAR = 1e-7
_LONGEST_STEP = 1.0  # from too low a rate, Newton's step on a log rate overshoots exponentially


class Cohort(NamedTuple):
    """Rows, in a multiple of `TILE_ROWS`. The last axis of every field runs over them."""

    x: Float[AnyArray, "p rows"]
    z: Float[AnyArray, "q rows"]
    offset: Float[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"]
    first: Int[AnyArray, " rows"]  # at risk from this position of the grid
    last: Int[AnyArray, " rows"]  # to this one
    event: Bool[AnyArray, " rows"]  # at `last`

    @property
    def columns(self) -> Float[Array, "width rows"]:
        return jnp.concatenate([self.x, self.z])


class Grid(NamedTuple):
    time: Float[AnyArray, " times"]  # the last is repeated up to a multiple of `TILE_TIMES`
    tied: Float[AnyArray, " times"]  # how many events each has, with counts repeated
    size: Int[AnyArray, ""]  # without those repeats
    bandwidth: Float[AnyArray, ""]

    @property
    def gaps(self) -> Float[Array, " times"]:
        return jnp.asarray(self.time) - previous(jnp.asarray(self.time))


class Sweep(NamedTuple):
    """One Newton step from `slopes` and `coef`. A singular time has zeros in every matrix."""

    slopes: Path  # beta
    coef: Float[Array, " q"]  # gamma
    cumulative: Path  # B, after the step
    coef_step: Float[Array, " q"]
    exposure: Float[Array, " times"]  # the part of its interval for which a failing row is at risk
    regular: Bool[Array, " times"]
    total: Float[Array, " times"]  # the sum of the intensities
    inverse: Float[Array, "times p p"]  # of the sum of intensity x x'
    projection: Float[Array, "times p q"]  # the regression of z on x in the risk set
    spread: Float[Array, "times q q"]  # the squares that this regression leaves


class Estimate(NamedTuple):
    sweep: Sweep
    sweeps: int
    converged: bool
    smoothed: Bool[Array, " times"]  # elsewhere the slopes stayed at their start


def intensity(slopes: Path, coef: Array, position: Int[Array, " times"], cohort: Cohort) -> Array:
    """Times x rows, unweighted; 0 where a row is not at risk."""
    at_risk = (cohort.first[None] <= position[:, None]) & (position[:, None] <= cohort.last[None])
    fixed = dot(coef, jnp.asarray(cohort.z)) + cohort.offset
    return jnp.where(at_risk, jnp.exp(dot(slopes, jnp.asarray(cohort.x)) + fixed[None]), 0)


def exposed(sweep: Sweep, position: Int[Array, " times"], cohort: Cohort) -> Array:
    """`intensity`, times the part of each interval for which the row is at risk."""
    failing = cohort.event[None] & (position[:, None] == cohort.last[None])
    rates = intensity(sweep.slopes[position], sweep.coef, position, cohort)
    return rates * jnp.where(failing, sweep.exposure[position][:, None], 1)


def _exposure(share: Float[Array, " times"], tied: AnyArray) -> Float[Array, " times"]:
    """Efron's, for d `tied` events whose rows hold that `share` of the risk set's intensity.

    Before event j = 0 .. d - 1 a part u = j / d of them has left, and the wait for that event is in
    proportion to 1 / (1 - share u). The exposure is the mean of 1 - u over those waits.
    """
    d = jnp.maximum(tied, 1)
    waits = (digamma(d / share + 1) - digamma(d / share + 1 - d)) / share  # their mean
    series = (d - 1) / (2 * d) + share * (d**2 - 1) / (12 * d**2)  # where that would cancel
    return 1 - jnp.where((share > 1e-3) & (d > 1), (1 - 1 / waits) / share, series)


def checked_inverse(matrix: Float[Array, "*n p p"]) -> tuple[Array, Bool[Array, "*n"]]:
    """The inverse, or zeros where the matrix is singular once scaled to a unit diagonal."""

    def norm(a: Array) -> Array:
        return jnp.abs(a).sum(axis=-1).max(axis=-1, initial=0)

    root = jnp.sqrt(jnp.diagonal(matrix, axis1=-2, axis2=-1))
    scale = root[..., :, None] * root[..., None, :]
    inverse = jnp.linalg.inv(matrix / scale)
    regular = norm(matrix / scale) * norm(inverse) < 1 / _SINGULAR
    regular &= jnp.isfinite(inverse).all(axis=(-2, -1))  # a compiled maximum may skip NaN
    return jnp.where(regular[..., None, None], inverse / scale, 0), regular


def _moments(slopes: Path, coef: Array, cohort: Cohort) -> Float[Array, "times width width"]:
    """Each risk set's sum of weight * intensity * v v', where v is x and then z."""
    width = len(cohort.x) + len(cohort.z)
    left, right = np.triu_indices(width)
    pair = np.zeros((width, width), np.int32)
    pair[left, right] = pair[right, left] = np.arange(len(left))

    def add_rows(tile: Array, table: Array) -> Array:
        rows = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, tile * TILE_ROWS, TILE_ROWS, -1), cohort
        )
        products = (rows.columns[left] * rows.columns[right] * rows.weights[None]).T

        def add_times(block: Array, table: Array) -> Array:
            position = block * TILE_TIMES + jnp.arange(TILE_TIMES, dtype=block.dtype)
            some = lax.dynamic_slice_in_dim(slopes, position[0], TILE_TIMES)
            return table.at[block].add(dot(intensity(some, coef, position, rows), products))

        blocks = rows.first.min() // TILE_TIMES, rows.last.max() // TILE_TIMES + 1
        return lax.fori_loop(*blocks, add_times, table)

    table = jnp.zeros((len(slopes) // TILE_TIMES, TILE_TIMES, len(left)), slopes.dtype)
    table = lax.fori_loop(0, len(cohort.last) // TILE_ROWS, add_rows, table)
    return table.reshape(len(slopes), -1)[:, pair]


def event_sums(cohort: Cohort, grid: Grid) -> Float[Array, "times width"]:
    """The weighted sum of x and then z over the events of each time."""
    weights = jnp.where(cohort.event, cohort.weights, 0)
    return sum_by(cohort.columns.T * weights[:, None], cohort.last, len(grid.time))


def _failing_moments(slopes: Path, coef: Array, cohort: Cohort) -> Array:
    """The part of `_moments` that comes from the rows that fail at each time."""
    eta = jnp.sum(slopes[cohort.last].T * cohort.x, axis=0) + dot(coef, jnp.asarray(cohort.z))
    rates = jnp.where(cohort.event, cohort.weights * jnp.exp(eta + cohort.offset), 0)
    columns, width = cohort.columns, len(cohort.x) + len(cohort.z)
    products = (columns[:, None] * (columns * rates[None])[None]).reshape(width**2, -1)
    return sum_by(products.T, cohort.last, len(slopes)).reshape(-1, width, width)


def _sweep(slopes: Path, coef: Array, cohort: Cohort, grid: Grid) -> Sweep:
    p, gaps, events = len(cohort.x), grid.gaps, event_sums(cohort, grid)
    moments, failing = _moments(slopes, coef, cohort), _failing_moments(slopes, coef, cohort)
    share = jnp.where(grid.tied > 0, failing[:, 0, 0] / moments[:, 0, 0], 0)
    exposure = _exposure(jnp.minimum(share, 1), grid.tied)
    moments -= (1 - exposure)[:, None, None] * failing
    inverse, regular = checked_inverse(moments[:, :p, :p])
    moments = jnp.where(regular[:, None, None], moments, 0)
    score = jnp.where(regular[:, None], events, 0) - gaps[:, None] * moments[:, 0]
    projection = dot(inverse, moments[:, :p, p:])
    spread = moments[:, p:, p:] - dot(moments[:, p:, :p], projection)
    coef_score = jnp.sum(score[:, p:] - jnp.sum(projection * score[:, :p, None], axis=1), axis=0)
    coef_step = dot(checked_inverse(jnp.sum(gaps[:, None, None] * spread, axis=0))[0], coef_score)
    step = jnp.sum(inverse * score[:, None, :p], axis=2)
    cumulative = jnp.cumsum(step + gaps[:, None] * (slopes - dot(projection, coef_step)), axis=0)
    risk_sets = exposure, regular, moments[:, 0, 0], inverse, projection, spread
    return Sweep(slopes, coef, cumulative, coef_step, *risk_sets)


def smoother(grid: Grid) -> tuple[Callable[[Path], Path], Bool[Array, " times"]]:
    """The slope of a local line through a path, and the times that have enough neighbours for it.

    The weights 1 + cos(a - b) are 1 + cos a cos b + sin a sin b, so running sums apply them.
    """
    time = jnp.asarray(grid.time)
    low = jnp.searchsorted(time, time - grid.bandwidth, side="right")
    high = jnp.minimum(jnp.searchsorted(time, time + grid.bandwidth), grid.size)
    angle = jnp.pi * time / grid.bandwidth
    waves = jnp.stack([jnp.ones_like(time), jnp.cos(angle), jnp.sin(angle)], axis=1)[:, :, None]
    time = time[:, None]

    def local_means(values: Array) -> list[Array]:
        """Of the values, and of the values times the time."""
        values = jnp.concatenate([jnp.ones_like(time), values, values * time], axis=1)
        running = jnp.pad(jnp.cumsum(waves * values[:, None], axis=0), ((1, 0), (0, 0), (0, 0)))
        sums = jnp.sum(waves * (running[high] - running[low]), axis=1)
        return jnp.split(sums[:, 1:] / sums[:, :1], 2, axis=1)

    centre, square = local_means(time)
    variance = square - centre**2

    def slope(path: Path) -> Path:
        mean, product = local_means(path)
        return (product - centre * mean) / variance

    return slope, (high - low >= FEWEST_NEIGHBOURS) & (variance > 1e-10 * square)[:, 0]


@jax.jit
def advance(
    slopes: Path, coef: Array, cumulative: Path, coef_step: Array, cohort: Cohort, grid: Grid
) -> tuple[Sweep, Float[Array, ""], Bool[Array, " times"]]:
    """From the head of one sweep: the next, how far it moved, and the times that were smoothed."""
    slope, smoothed = smoother(grid)
    step = jnp.where(smoothed[:, None], slope(cumulative) - slopes, 0)
    longest = jnp.maximum(jnp.abs(step).max(), jnp.abs(coef_step).max(initial=0))
    share = jnp.minimum(1, _LONGEST_STEP / longest)
    new = _sweep(slopes + share * step, coef + share * coef_step, cohort, grid)
    return new, jnp.abs(jnp.append(new.cumulative - cumulative, new.coef_step)).max(), smoothed


def solve_cumulative(
    cohort: Cohort, grid: Grid, start: Float[np.ndarray, " width"], max_sweeps: int
) -> Estimate:
    """Sweep from constant effects until B and gamma settle. Columns should have unit scale.

    The loop is in Python, so that a long fit can be interrupted.
    """
    p, cells = len(cohort.x), len(cohort.last) * len(grid.time)
    slopes = np.tile(start[:p], (len(grid.time), 1))
    head: Any = slopes, start[p:], slopes * grid.time[:, None], np.zeros_like(start[p:])
    sweeps, change = 0, np.inf
    while sweeps < max_sweeps and change >= _TOLERANCE:
        sweep, moved, smoothed = run(advance, *head, cohort, grid, cells=cells)
        head, sweeps, change = sweep[:4], sweeps + 1, float(moved)
    return Estimate(sweep, sweeps, change < _TOLERANCE, smoothed)
