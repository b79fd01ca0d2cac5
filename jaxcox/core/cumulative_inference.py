"""Variances of the cumulative coefficients, and their resampled tests.

The error of B(t) is a sum of independent paths, one for each unit: a row, a subject or a cluster.
A replicate multiplies each unit's path by a standard normal draw. Paths are made a block of times
at once and reduced at once, so that no array is as large as units x times.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.compiled import run
from jaxcox.core.cumulative import (
    TILE_ROWS,
    Cohort,
    Grid,
    Path,
    Sweep,
    checked_inverse,
    event_sums,
    exposed,
)
from jaxcox.core.indexing import AnyArray
from jaxcox.core.products import dot
from jaxcox.core.sums import sum_by

BLOCK_TIMES = 32
KEPT_PATHS = 30
_WORK_A_CALL = 5 * 10**10  # multiplications between returns to Python, where Ctrl-C is heard


class Units(NamedTuple):
    of_row: Int[AnyArray, " rows"] | None  # None: each row is its own
    last: Int[AnyArray, " units"]  # the last position of the grid at which it is at risk, falling
    scale: Float[AnyArray, " rows"]  # a row's weight, over the root of its unit's copies
    dispersion: Float[AnyArray, ""]  # the mean sampling weight of an event, itself weighted
    # Single precision halves the main cost, and its error is far below that of resampling.
    draws: Float[AnyArray, "units resamples"]


class Inference(NamedTuple):
    cumulative: Path
    slopes: Path
    coef: Float[Array, " q"]
    variance: Path
    band_shape: Path
    cov: Float[Array, "q q"]  # zeros if singular
    robust_cov: Float[Array, "q q"]
    statistics: Float[Array, "3 p"]  # no effect, Kolmogorov-Smirnov, Cramér-von Mises


class Resampled(NamedTuple):
    robust_variance: Float[AnyArray, "times p"]
    replicates: Float[AnyArray, "3 p resamples"]  # of the statistics
    departures: Float[AnyArray, "times p kept"]  # of some replicates, from their straight lines


class _Influence(NamedTuple):
    """A unit's path is the running sum of lift @ x * residual, less carry @ on_coef."""

    lift: Float[Array, "times p p"]
    carry: Float[Array, "times p q"]
    on_coef: Float[Array, "q units"]
    coef_errors: Float[Array, "q resamples"]
    ends: Float[Array, "p resamples"]  # of the replicates' paths
    band_shape: Path


class _Progress(NamedTuple):
    sums: Float[AnyArray, "p units"]  # those running sums
    drawn: Float[AnyArray, "p resamples"]  # and their products with the draws
    found: Resampled


def _by_unit(values: Float[Array, "k rows"], units: Units) -> Float[Array, "k units"]:
    values = values * units.scale[None]
    return values if units.of_row is None else sum_by(values.T, units.of_row, len(units.draws)).T


def _block(values: AnyArray, block: Array) -> Array:
    return lax.dynamic_slice_in_dim(values, block * BLOCK_TIMES, BLOCK_TIMES)


def _integrals(
    maps: Float[Array, "times k width"], gaps: Array, sweep: Sweep, cohort: Cohort, grid: Grid
) -> Float[Array, "k rows"]:
    """Each row's sum over time of maps @ (x, z) * (event - intensity * gaps[k])."""
    position = jnp.arange(len(maps), dtype=cohort.last.dtype)
    expected = (maps * gaps[:, :, None]).reshape(len(maps), -1)

    def add(block: Array, total: Array) -> Array:
        rates = exposed(sweep, _block(position, block), cohort)
        return total - dot(_block(expected, block).T, rates)

    observed = jnp.where(cohort.event[None], maps.reshape(len(maps), -1)[cohort.last].T, 0)
    total = lax.fori_loop(0, -(-grid.size // BLOCK_TIMES), add, observed)
    return jnp.sum(total.reshape(*maps.shape[1:], -1) * cohort.columns[None], axis=1)


def _statistics(
    paths: Float[Array, "times p n"], ends: Array, share: AnyArray, gaps: Array, band_shape: Path
) -> tuple[Float[Array, "3 p n"], Array]:
    """The three statistics over some times, and the departures from the lines to `ends`."""
    share, gaps, band_shape = (jnp.asarray(x, paths.dtype) for x in (share, gaps, band_shape))
    departures = paths - share[:, None, None] * ends[None]
    no_effect = jnp.max(jnp.abs(paths) / band_shape[:, :, None], axis=0)
    squares = jnp.sum(departures**2 * gaps[:, None, None], axis=0)
    return jnp.stack([no_effect, jnp.abs(departures).max(axis=0), squares]), departures


def _coef_cov(sweep: Sweep, cohort: Cohort) -> Float[Array, "q q"]:
    fitted = jnp.sum(sweep.projection[cohort.last] * cohort.x.T[:, :, None], axis=1)
    left = jnp.asarray(cohort.z).T - fitted
    weights = jnp.where(cohort.event & sweep.regular[cohort.last], cohort.weights, 0)
    return checked_inverse(dot(left.T * weights[None], left))[0]


@jax.jit
def _infer(
    sweep: Sweep, cohort: Cohort, grid: Grid, units: Units, centre: Array, level: Array
) -> tuple[Inference, _Influence]:
    p, q, gaps = len(cohort.x), len(cohort.z), grid.gaps
    intercept = jnp.eye(p, dtype=gaps.dtype)[0]
    uncentre = jnp.eye(p, dtype=gaps.dtype) - jnp.outer(intercept, centre[:p])
    coef = sweep.coef + sweep.coef_step
    drift = (level - dot(centre[p:], coef)) * intercept
    cumulative = dot(sweep.cumulative, uncentre.T) + jnp.outer(grid.time, drift)
    lift = dot(uncentre[None], sweep.inverse)
    # How an error in gamma carries over to B.
    carry = dot(uncentre[None], sweep.projection) + jnp.outer(intercept, centre[p:])[None]
    carry = jnp.cumsum(carry * gaps[:, None, None], axis=0)

    cov = _coef_cov(sweep, cohort)
    variance = jnp.cumsum(jnp.sum(lift * uncentre[None], axis=2) * gaps[:, None], axis=0)
    variance += jnp.sum(dot(carry, cov[None]) * carry, axis=2)
    band_shape = (variance[-1:] + variance) / jnp.sqrt(variance[-1:])  # Hall and Wellner's
    # The martingale variance takes weights for counts. This undoes their scale.
    band_shape *= jnp.sqrt(units.dispersion)

    # For gamma, the gap in which the events were expected replaces the much noisier real one.
    expected_gaps = jnp.where(sweep.regular, event_sums(cohort, grid)[:, 0] / sweep.total, 0)
    bread = checked_inverse(jnp.sum(expected_gaps[:, None, None] * sweep.spread, axis=0))[0]
    own = jnp.where(sweep.regular[:, None, None], jnp.eye(q, dtype=gaps.dtype)[None], 0)
    maps = jnp.block([[lift, jnp.zeros_like(carry)], [-sweep.projection.mT, own]])
    both_gaps = jnp.stack([gaps] * p + [expected_gaps] * q, axis=1)
    totals = _by_unit(_integrals(maps, both_gaps, sweep, cohort, grid), units)
    on_coef = dot(bread, totals[p:])
    final = jnp.concatenate([totals[:p] - dot(carry[-1], on_coef), on_coef])
    drawn = dot(final.astype(units.draws.dtype), jnp.asarray(units.draws))

    path, share = cumulative[:, :, None], grid.time / grid.time[-1]
    statistics = _statistics(path, path[-1], share, gaps, band_shape)[0][:, :, 0]
    slopes, robust_cov = dot(sweep.slopes, uncentre.T) + drift[None], dot(on_coef, on_coef.T)
    return (
        Inference(cumulative, slopes, coef, variance, band_shape, cov, robust_cov, statistics),
        _Influence(lift, carry, on_coef, drawn[p:], drawn[:p], band_shape),
    )


def _times_draws(values: Float[Array, "k units"], draws: Array, leading: Array) -> Array:
    """values @ draws, where only so many leading units have values other than 0."""

    def add(tile: Array, total: Array) -> Array:
        some = lax.dynamic_slice_in_dim(values, tile * TILE_ROWS, TILE_ROWS, 1)
        return total + dot(some, lax.dynamic_slice_in_dim(draws, tile * TILE_ROWS, TILE_ROWS))

    total = jnp.zeros((len(values), draws.shape[1]), draws.dtype)
    return lax.fori_loop(0, -(-leading // TILE_ROWS), add, total)


@jax.jit
def _resample(
    progress: _Progress,
    blocks: tuple[int, int],
    influence: _Influence,
    sweep: Sweep,
    cohort: Cohort,
    grid: Grid,
    units: Units,
) -> _Progress:
    """Carry the paths through a range of blocks of times."""
    lift, carry, on_coef, coef_errors, ends, band_shape = influence
    draws, gaps, share = jnp.asarray(units.draws), grid.gaps, grid.time / grid.time[-1]

    def visit(block: Array, progress: _Progress) -> _Progress:
        def step(sums: Array, k: Array) -> tuple[Array, Any]:
            rates = exposed(sweep, k[None], cohort)
            jumps = (cohort.event & (cohort.last == k)).astype(gaps.dtype)
            residuals = jnp.where(sweep.regular[k], jumps[None] - rates * gaps[k], 0)
            sums += _by_unit(dot(lift[k], jnp.asarray(cohort.x)) * residuals, units)
            squares = jnp.sum((sums - dot(carry[k], on_coef)) ** 2, axis=1)
            return sums, ((sums - progress.sums).astype(draws.dtype), squares)

        position = _block(jnp.arange(len(gaps), dtype=cohort.last.dtype), block)
        sums, (gains, squares) = lax.scan(step, jnp.asarray(progress.sums), position)
        staying = jnp.sum(units.last >= position[0])
        drawn = _times_draws(gains.reshape(-1, len(draws)), draws, staying)
        drawn = drawn.reshape(BLOCK_TIMES, *ends.shape) + progress.drawn[None]
        paths = drawn - dot(_block(carry, block).astype(draws.dtype), coef_errors[None])
        some = (_block(x, block) for x in (share, gaps, band_shape))
        new, departures = _statistics(paths, ends, *some)
        robust, old, kept = progress.found
        found = Resampled(
            lax.dynamic_update_slice_in_dim(robust, squares, position[0], 0),
            jnp.concatenate([jnp.maximum(old[:2], new[:2]), old[2:] + new[2:]]),
            lax.dynamic_update_slice_in_dim(kept, departures[:, :, :KEPT_PATHS], position[0], 0),
        )
        return _Progress(sums, drawn[-1], found)

    return lax.fori_loop(*blocks, visit, progress)


def infer_cumulative(
    sweep: Sweep,
    cohort: Cohort,
    grid: Grid,
    units: Units,
    centre: Float[np.ndarray, " width"],
    level: Float[np.ndarray, ""],
) -> tuple[Inference, Resampled]:
    """Inference for the columns before `centre` was taken from them, with 0 for the intercept's.

    `level` is a known constant to add to the log baseline.
    """
    (times, p), (count, resamples) = sweep.slopes.shape, units.draws.shape
    cells, data = len(cohort.last) * times, (sweep, cohort, grid, units)
    inference, influence = run(_infer, *data, centre, level, cells=cells)
    found = Resampled(
        np.zeros((times, p)),
        np.zeros((3, p, resamples), np.float32),
        np.zeros((times, p, min(resamples, KEPT_PATHS)), np.float32),
    )
    progress = _Progress(np.zeros((p, count)), np.zeros((p, resamples), np.float32), found)
    work = BLOCK_TIMES * p * (count * resamples + 500 * len(cohort.last))
    blocks, stride = -(-int(grid.size) // BLOCK_TIMES), max(_WORK_A_CALL // work, 1)
    for begin in range(0, blocks, stride):
        some = begin, min(begin + stride, blocks)
        progress = run(_resample, progress, some, influence, *data, cells=cells)
    return inference, progress.found
