"""The Cox fit where each block of strata puts its own coefficients on the same few columns.

It equals the fit to a column for each coefficient, 0 outside its blocks. But passes over the rows
are made once for each of the few columns, and the zeros are never stored.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.derivatives import Coef, Evaluation, passes, score_residuals
from jaxcox.core.hazard import hazard_increments
from jaxcox.core.indexing import AnyArray
from jaxcox.core.likelihood import Weighted, weigh
from jaxcox.core.products import Square, dot, gram, ranged_products
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Problem, Solution, solve_penalised
from jaxcox.core.stopping import StepLimit
from jaxcox.core.sums import Points, Rows, sum_by, take


class Blocks(NamedTuple):
    """A block's rows lie together, and so do its points."""

    of_row: Int[AnyArray, " rows"]
    rows: Int[AnyArray, " blocks+1"]  # where each block begins
    points: Int[AnyArray, " blocks+1"]
    places: Int[AnyArray, "blocks width"]  # each column's coefficient; p where it has none
    reach: Float[AnyArray, " p"]  # how far each coefficient can move eta


def predictor(coef: Coef, problem: Problem, blocks: Blocks) -> Rows:
    table = take(jnp.pad(coef, (0, 1)), blocks.places.T)

    def add(eta: Rows, parts: tuple[Array, Rows]) -> tuple[Rows, None]:
        return eta + take(parts[0], blocks.of_row) * parts[1], None

    return lax.scan(add, problem.offset, (table, problem.columns))[0]


def _gathered(parts: Array, places: Int[AnyArray, "blocks width"], p: int) -> Square:
    """Add square matrices, one for each row of `places`, at the coefficients that it names."""
    total = jnp.zeros((p + 1, p + 1), parts.dtype)
    return total.at[places[:, :, None], places[:, None, :]].add(parts)[:p, :p]


def evaluate_blocks(
    coef: Coef, problem: Problem, risk: RiskSets, weighted: Weighted, blocks: Blocks
) -> Evaluation:
    """`evaluate`, with each sum of products taken block by block."""
    columns, p = problem.columns, len(coef)
    at = passes(predictor(coef, problem, blocks), risk, weighted)

    def curvature() -> tuple[Square, Coef]:
        moments = ranged_products(columns, at.expected, columns, blocks.rows)
        means, (diagonal, lagged) = lax.map(at.push, columns), at.bands()
        parts = moments - ranged_products(means, diagonal, means, blocks.points)
        if risk.step_point.size:
            parts -= ranged_products(jnp.roll(means, 1, axis=1), lagged, means, blocks.points)
        hessian = _gathered(parts, blocks.places, p)
        return (hessian + hessian.T) / 2, jnp.diagonal(_gathered(moments, blocks.places, p))

    slopes = ranged_products(jnp.ones_like(columns[:1]), at.gradient, columns, blocks.rows)
    gradient = sum_by(slopes.ravel(), blocks.places.ravel(), p + 1)[:p]
    return Evaluation(at.value, gradient, curvature)


@jax.jit
def solve_blocks(
    problem: Problem, risk: RiskSets, blocks: Blocks, max_steps: StepLimit
) -> Solution:
    weighted, reach = weigh(risk, problem.weights), jnp.asarray(blocks.reach)
    zeros = jnp.zeros((len(reach), len(reach)), reach.dtype)

    def likelihood(coef: Coef) -> Evaluation:
        return evaluate_blocks(coef, problem, risk, weighted, blocks)

    return solve_penalised(likelihood, zeros, reach, weighted, zeros[0], zeros, max_steps)


@jax.jit
def block_sandwich(
    solution: Solution,
    problem: Problem,
    risk: RiskSets,
    blocks: Blocks,
    cluster: Int[Array, " rows"],
    copies: Float[Array, " clusters"],
) -> Square:
    """`sandwich` for `solve_blocks`. A cluster may have rows in several blocks."""
    eta, weights = predictor(solution.coef, problem, blocks), problem.weights
    cells, size = blocks.of_row * len(copies) + cluster, len(blocks.places) * len(copies)
    scores = score_residuals(
        eta, problem.columns, risk, weights, lambda own: sum_by(own * weights, cells, size)
    )
    meat = gram(scores.reshape(-1, len(copies)), 1 / copies)
    meat = _gathered(meat[None], blocks.places.T.reshape(1, -1), len(solution.coef))
    cov = dot(dot(solution.cov, meat), solution.cov)
    return (cov + cov.T) / 2


@jax.jit
def log_jumps(coef: Coef, problem: Problem, risk: RiskSets, blocks: Blocks) -> Points:
    """The log of the baseline hazard's jump at each point."""
    steps = hazard_increments(predictor(coef, problem, blocks), risk, problem.weights)
    return steps.shift + jnp.log(steps.hazard)
