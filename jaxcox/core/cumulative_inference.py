"""Variances of the cumulative coefficients, and their resampled tests.

The error of B(t) is a sum of independent paths, one for each unit: a row, a subject or a cluster.
A replicate multiplies each unit's path by a standard normal draw. Paths are made a block of times
at once and reduced at once, so that no array is as large as units x times.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.cumulative import (
    Cohort,
    Grid,
    Path,
    Sweep,
    checked_inverse,
    event_sums,
    intensity,
)
from jaxcox.core.indexing import AnyArray
from jaxcox.core.products import dot
from jaxcox.core.sums import sum_by

BLOCK_TIMES = 32
KEPT_PATHS = 30


class Units(NamedTuple):
    of_row: Int[AnyArray, " rows"] | None  # None: each row is its own
    scale: Float[AnyArray, " rows"]  # a row's weight, over the root of its unit's copies
    # Single precision halves the main cost, and its error is far below that of resampling.
    draws: Float[AnyArray, "units resamples"]


class Inference(NamedTuple):
    cumulative: Path
    slopes: Path
    coef: Float[Array, " q"]
    variance: Path
    robust_variance: Path
    band_shape: Path
    cov: Float[Array, "q q"]  # zeros if singular
    robust_cov: Float[Array, "q q"]
    statistics: Float[Array, "3 p"]  # no effect, Kolmogorov-Smirnov, Cramér-von Mises
    replicates: Float[Array, "3 p resamples"]
    departures: Float[Array, "times p kept"]  # of some replicates, from their straight lines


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
        rates = intensity(_block(sweep.slopes, block), sweep.coef, _block(position, block), cohort)
        return total - dot(_block(expected, block).T, rates)

    observed = jnp.where(cohort.event[None], maps.reshape(len(maps), -1)[cohort.last].T, 0)
    total = lax.fori_loop(0, -(-grid.size // BLOCK_TIMES), add, observed)
    return jnp.sum(total.reshape(*maps.shape[1:], -1) * cohort.columns[None], axis=1)


def _statistics(
    paths: Float[Array, "times p n"], ends: Array, share: Array, gaps: Array, band_shape: Path
) -> tuple[Float[Array, "3 p n"], Array]:
    """The three statistics over some times, and the departures from the lines to `ends`."""
    share, gaps, band_shape = (x.astype(paths.dtype) for x in (share, gaps, band_shape))
    departures = paths - share[:, None, None] * ends[None]
    no_effect = jnp.max(jnp.abs(paths) / band_shape[:, :, None], axis=0)
    squares = jnp.sum(departures**2 * gaps[:, None, None], axis=0)
    return jnp.stack([no_effect, jnp.abs(departures).max(axis=0), squares]), departures


def _coef_cov(sweep: Sweep, cohort: Cohort) -> Float[Array, "q q"]:
    fitted = jnp.sum(sweep.projection[cohort.last] * cohort.x.T[:, :, None], axis=1)
    left = cohort.z.T - fitted
    weights = jnp.where(cohort.event & sweep.regular[cohort.last], cohort.weights, 0)
    return checked_inverse(dot(left.T * weights[None], left))[0]


@jax.jit
def infer_cumulative(
    sweep: Sweep,
    cohort: Cohort,
    grid: Grid,
    units: Units,
    centre: Float[Array, " width"],
    level: Float[Array, ""],
) -> Inference:
    """Inference for the columns before `centre` was taken from them, with 0 for the intercept's.

    `level` is a known constant to add to the log baseline.
    """
    (p, _), q, times, gaps = cohort.x.shape, len(cohort.z), len(grid.time), grid.gaps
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

    # For gamma, the gap in which the events were expected replaces the much noisier real one.
    expected_gaps = jnp.where(sweep.regular, event_sums(cohort, grid)[:, 0] / sweep.total, 0)
    bread = checked_inverse(jnp.sum(expected_gaps[:, None, None] * sweep.spread, axis=0))[0]
    own = jnp.where(sweep.regular[:, None, None], jnp.eye(q, dtype=gaps.dtype)[None], 0)
    maps = jnp.block([[lift, jnp.zeros_like(carry)], [-sweep.projection.mT, own]])
    both_gaps = jnp.stack([gaps] * p + [expected_gaps] * q, axis=1)
    totals = _by_unit(_integrals(maps, both_gaps, sweep, cohort, grid), units)
    on_coef = dot(bread, totals[p:])
    draws = jnp.asarray(units.draws)
    ends = dot((totals[:p] - dot(carry[-1], on_coef)).astype(draws.dtype), draws)
    share = grid.time / grid.time[-1]

    def step(errors: Array, k: Array) -> tuple[Array, tuple[Array, Array]]:
        rates = intensity(sweep.slopes[k][None], sweep.coef, k[None], cohort)
        jumps = (cohort.event & (cohort.last == k)).astype(gaps.dtype)
        residuals = jnp.where(sweep.regular[k], jumps[None] - rates * gaps[k], 0)
        errors += _by_unit(dot(lift[k], jnp.asarray(cohort.x)) * residuals, units)
        net = errors - dot(carry[k], on_coef)
        return errors, (net.astype(draws.dtype), jnp.sum(net**2, axis=1))

    def resample(block: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        errors, replicates, robust, kept = state
        position = _block(jnp.arange(times, dtype=cohort.last.dtype), block)
        errors, (net, squares) = lax.scan(step, errors, position)
        paths = dot(net.reshape(BLOCK_TIMES * p, -1), draws).reshape(BLOCK_TIMES, p, -1)
        some = (_block(x, block) for x in (share, gaps, band_shape))
        found, departures = _statistics(paths, ends, *some)
        replicates = jnp.concatenate(
            [jnp.maximum(replicates[:2], found[:2]), replicates[2:] + found[2:]]
        )
        kept = kept.at[block].set(departures[:, :, :KEPT_PATHS])
        return errors, replicates, robust.at[block].set(squares), kept

    shape = times // BLOCK_TIMES, BLOCK_TIMES, p
    state = (
        jnp.zeros_like(totals[:p]),
        jnp.zeros((3, *ends.shape), draws.dtype),
        jnp.zeros(shape, gaps.dtype),
        jnp.zeros((*shape, ends[:, :KEPT_PATHS].shape[1]), draws.dtype),
    )
    _, replicates, robust, kept = lax.fori_loop(0, -(-grid.size // BLOCK_TIMES), resample, state)
    path = cumulative[:, :, None]
    return Inference(
        cumulative,
        dot(sweep.slopes, uncentre.T) + drift[None],
        coef,
        variance,
        robust.reshape(times, p),
        band_shape,
        cov,
        dot(on_coef, on_coef.T),
        _statistics(path, path[-1], share, gaps, band_shape)[0][:, :, 0],
        replicates,
        kept.reshape(times, p, -1),
    )
