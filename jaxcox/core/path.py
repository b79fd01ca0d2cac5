"""Lasso and elastic-net paths on arrays."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxcox.core import path_stages as stages
from jaxcox.core.derivatives import Coef
from jaxcox.core.likelihood import Scalar, likelihood
from jaxcox.core.meshes import alike, jitted
from jaxcox.core.path_stages import PathProblem, Point, Progress, Tier
from jaxcox.core.products import Columns, dot
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import centred_columns, row_arguments
from jaxcox.core.sums import Rows
from jaxcox.core.undefined import nan_derivatives

MAX_STEPS = 1000
_LARGEST_MATRIX = 2048


class PathSolution(NamedTuple):
    """What `solve_path` found. From the first lambda that was not solved, numbers are NaN."""

    coef: Float[Array, "lambdas p"]
    loglik: Float[Array, " lambdas"]  # without the penalty
    explained: Float[Array, " lambdas"]  # the share of the deviance
    steps: Int[Array, " lambdas"]
    converged: Bool[Array, " lambdas"]
    saturated: Bool[Array, ""]  # whether the path ended because the fit became all but perfect


class Units(NamedTuple):
    """What turns the scaled problem's answers into the caller's."""

    scale: Coef  # the factor on each column; 0 for one that is left out
    events: Scalar
    null: Scalar
    perfect: Scalar


def plan(rows: int, p: int, smallest: int = 128, large_risk_sets: bool = False) -> list[Tier]:
    """Working sets double in size while a matrix is worth having. The last holds every column."""
    largest = min(_LARGEST_MATRIX, max(512, 2 * rows))
    sizes = [size for size in (128, 256, 512, 1024, 2048) if smallest <= size <= largest]
    sizes = [size for size in sizes if 2 * size <= p or p > largest]
    rough = rows // 8 if large_risk_sets else 0
    return [
        Tier(size, "memory" if size > largest else "rough" if size <= rough else "exact")
        for size in (*sizes, p)
    ]


@jax.jit
def deviations(columns: Columns, weights: Rows) -> Coef:
    """Weighted standard deviations, without a correction; 0 for a constant column."""
    shares = weights / jnp.sum(weights)

    def deviation(column: Rows) -> Scalar:
        mean = dot(column, shares)
        found = jnp.sqrt(dot((column - mean) ** 2, shares))
        return jnp.where(found <= 1024 * jnp.finfo(found.dtype).eps * jnp.abs(mean), 0, found)

    # A few columns at a time stay in cache.
    return lax.map(deviation, columns, batch_size=8 if len(shares) < 4096 else None)


@jax.jit
def penalty_weights(
    factors: Coef, l1_ratio: Any, scale: Coef, sd: Coef, standardise: Any
) -> tuple[Coef, Coef]:
    """The lasso's and the ridge's weight on the coefficients of columns multiplied by `scale`."""
    unit = scale * jnp.where(standardise, sd, 1)
    used = (scale > 0) & (sd > 0)
    l1, l2 = factors * l1_ratio * unit, factors * (1 - l1_ratio) * unit**2
    return jnp.where(used, l1, 1), jnp.where(used, l2, 0)


@jax.jit
def rescaled(factors: Coef) -> Coef:
    """As in glmnet, factors sum to the number of columns, with an infinite one counted as 1."""
    factors = jnp.where(jnp.isposinf(factors), 1, factors)
    total = jnp.sum(factors)
    return jnp.where(factors >= 0, factors * len(factors) / jnp.where(total > 0, total, 1), jnp.nan)


@jax.jit
def set_up(
    columns: Columns,
    risk: RiskSets,
    weights: Rows,
    offset: Rows,
    scale: Coef,
    penalty: tuple[Coef, Coef],
    lambdas: Float[Array, " lambdas"],
    limits: tuple[Any, Any],
) -> tuple[PathProblem, Progress, Units]:
    """The problem, without the `columns` that are already multiplied by `scale`, and its start."""
    events = jnp.sum(jnp.where(risk.event, weights, 0))
    weighted = stages.per_event(risk, weights)
    null, slope = jax.value_and_grad(likelihood)(offset, risk, weighted)
    perfect = stages.saturated_value(risk, weighted)
    zero, count = jnp.zeros_like(scale), len(lambdas)
    gradient = dot(columns, slope.astype(columns.dtype)).astype(zero.dtype)
    valid = jnp.isfinite(null + jnp.sum(gradient + sum(penalty))) & (jnp.min(sum(penalty)) >= 0)
    problem = PathProblem(
        columns[:0],
        risk,
        weighted,
        *penalty,
        jnp.where(lambdas >= 0, lambdas * jnp.sum(weights) / events, jnp.nan),
        jnp.where(null > perfect + 1e-6, null - stages.SATURATION * (null - perfect), -jnp.inf),
        jnp.asarray(limits[0], zero.dtype),
        jnp.asarray(limits[1], jnp.int32),
    )
    progress = Progress(
        at=Point(zero, gradient, null, offset, slope),
        trends=jnp.zeros((2, 2, len(zero)), zero.dtype),
        done=jnp.int32(0),
        status=jnp.where(valid, stages.COMPLETE, stages.STUCK).astype(jnp.int32),
        coef=jnp.zeros((count, len(zero)), zero.dtype),
        values=jnp.zeros(count, zero.dtype),
        steps=jnp.zeros(count, jnp.int32),
    )
    return problem, progress, Units(scale, events, null, perfect)


@jax.jit
def conclude(progress: Progress, units: Units) -> PathSolution:
    solved = jnp.arange(len(progress.values), dtype=jnp.int32) < progress.done
    values = jnp.where(solved, progress.values, jnp.nan)
    deviance = units.null - units.perfect
    return PathSolution(
        coef=jnp.where(solved[:, None], progress.coef * units.scale[None, :], jnp.nan),
        loglik=-units.events * (values + jnp.log(units.events)),
        explained=(units.null - values) / jnp.where(deviance > 0, deviance, 1),
        steps=progress.steps,
        converged=solved,
        saturated=progress.status == stages.SATURATED,
    )


def _follow(problem: PathProblem, progress: Progress, tiers: list[Tier]) -> Progress:
    def stage(tier: Tier, progress: Progress) -> Progress:
        begun = alike(stages.begin(problem, progress, tier))
        return stages.advance(problem, *begun, progress, jnp.int32(len(problem.lambdas)))[1]

    def continues(tier: Tier, progress: Progress) -> Bool[Array, ""]:
        return stages.running(progress) & stages.fits(progress.at.coef, problem.l1, tier.size)

    for tier in tiers:
        progress = lax.while_loop(partial(continues, tier), partial(stage, tier), progress)
    return progress


@jitted
def solve_path(
    X: ArrayLike,
    risk: RiskSets,
    lambdas: ArrayLike,
    *,
    l1_ratio: ArrayLike = 1.0,
    penalty_factor: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    standardise: ArrayLike = True,
    tolerance: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> PathSolution:
    """Minimise glmnet's objective at each of `lambdas`, which should decrease.

    The objective is `neg_log_partial_likelihood / sum(weights)` plus
    `lambda * sum(factor * (l1_ratio * |b| + (1 - l1_ratio) * b^2 / 2))`. The solution works under
    `jit` and `vmap`, and its derivatives are NaN.

    Args:
        X: Covariates, a row for each row of `risk`. There may be more columns than rows.
        risk: From `risk_sets`.
        lambdas: The strengths of the penalty, 0 or more.
        l1_ratio: From 0 for a ridge to 1 for the lasso.
        penalty_factor: One for each column, rescaled to sum to their number. 0 leaves a column
            free, and infinity leaves it out.
        weights: Case weights. A row of weight 0 is absent.
        offset: A known part of the predictor.
        standardise: Whether b is a coefficient times its column's standard deviation.
        tolerance: On the last step and on the optimality conditions, for standardised columns.
            By default 1e-8 in float64 and 1e-5 in float32.
        max_steps: The limit on steps for one lambda.
    """
    inputs = X, lambdas, l1_ratio, penalty_factor, weights, offset, risk.outcome
    risk = replace(risk, time=None, traced=())
    X, weights, offset = lax.stop_gradient(row_arguments(X, risk, weights, offset))
    rows, p = X.shape
    lambdas, l1_ratio, factors = (
        lax.stop_gradient(jnp.asarray(x, X.dtype))
        for x in (lambdas, l1_ratio, jnp.ones(p) if penalty_factor is None else penalty_factor)
    )
    if lambdas.ndim != 1 or not lambdas.size:
        raise ValueError(f"`lambdas` must have shape (values,), not {lambdas.shape}.")
    if factors.shape != (p,) or not p:
        raise ValueError(
            f"`X` needs columns, and `penalty_factor` must have shape ({p},), not {factors.shape}."
        )
    if l1_ratio.ndim:
        raise ValueError(f"`l1_ratio` must be one number, not of shape {l1_ratio.shape}.")
    if tolerance is None:
        tolerance = 1e-8 if X.dtype == jnp.float64 else 1e-5
    columns = centred_columns(X, risk, weights)
    sd = deviations(columns, weights)
    scale = jnp.where((sd == 0) | jnp.isposinf(factors), 0, 1 / sd)
    columns *= scale[:, None]
    l1_ratio = jnp.where((l1_ratio >= 0) & (l1_ratio <= 1), l1_ratio, jnp.nan)
    penalty = penalty_weights(rescaled(factors), l1_ratio, scale, sd, standardise)
    arguments = risk, weights, offset, scale, penalty, lambdas, (tolerance, max_steps)
    problem, progress, units = alike(set_up(columns, *arguments))
    tiers = plan(rows, p, smallest=512)
    found = conclude(_follow(problem._replace(columns=columns), progress, tiers), units)
    return PathSolution(*(nan_derivatives(x, inputs) for x in found[:3]), *found[3:])
