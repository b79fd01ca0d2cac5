"""Firth's penalty: half the log determinant of the information, added to the log-likelihood."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool

from jaxcox.core.derivatives import Coef, Evaluation, evaluate
from jaxcox.core.likelihood import Scalar, weigh
from jaxcox.core.products import Square
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Problem, Solution, reach_of, solve_penalised
from jaxcox.core.stopping import StepLimit


@jax.jit
def solve_firth(
    problem: Problem,
    risk: RiskSets,
    known: Bool[Array, " p"],
    free: Bool[Array, " p"],
    init: Coef,
    max_steps: StepLimit,
) -> Solution:
    """Maximise over the `free` coefficients; the others stay at `init`.

    `known` marks the columns that are not aliased. In the solution `loglik` holds the penalty, and
    the matrices are only those that the search used.
    """
    columns, weights, offset, penalty = problem
    weighted = weigh(risk, weights)
    both, identity = known[:, None] & known[None, :], jnp.eye(len(init), dtype=init.dtype)
    # The penalty curves about as much as one more event for each column would.
    inflation = 1 + jnp.sum(known, dtype=init.dtype) / jnp.sum(weighted.event)

    def objective(coef: Coef) -> tuple[Scalar, tuple[Square, Coef]]:
        at = evaluate(jnp.where(free, coef, init), columns, offset, risk, weighted)
        hessian, magnitude = at.curvature()
        root = jnp.linalg.cholesky(jnp.where(both, hessian, identity))
        return at.value - jnp.sum(jnp.log(jnp.diagonal(root))), (hessian * inflation, magnitude)

    def likelihood(coef: Coef) -> Evaluation:
        (value, curvature), gradient = jax.value_and_grad(objective, has_aux=True)(coef)
        return Evaluation(value, gradient, lambda: curvature)

    reach = jnp.where(free, reach_of(columns), 0)
    start = jnp.where(free, init, 0), jnp.zeros_like(penalty)
    found = solve_penalised(likelihood, penalty, reach, weighted, *start, max_steps)
    return found._replace(coef=jnp.where(free, found.coef, init))
