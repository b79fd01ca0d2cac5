"""Residuals and time-weighted derivatives, each a derivative of the likelihood."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.derivatives import Coef, evaluate, score_residuals
from jaxcox.core.hazard import by_point
from jaxcox.core.likelihood import log_risk_sums, weigh, weighted_likelihood
from jaxcox.core.products import Columns, Square
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Problem
from jaxcox.core.sums import Points, Rows, risk_sums, take

Chosen = Int[Array, " chosen"]


@jax.jit
def martingale(eta: Rows, risk: RiskSets, weights: Rows) -> Rows:
    return -jax.grad(weighted_likelihood)(eta, risk, weights) / jnp.where(weights > 0, weights, 1)


@jax.jit
def score(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows, rows: Chosen
) -> Float[Array, "p chosen"]:
    return score_residuals(eta, columns, risk, weights, lambda column: take(column, rows))


@jax.jit
def schoenfeld(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows, rows: Chosen
) -> Float[Array, "p chosen"]:
    """The covariates of the chosen events less the means of their risk sets."""
    weighted, points = weigh(risk, weights), take(risk.point, rows)

    def log_sums(eta: Rows) -> Points:
        logs = log_risk_sums(risk_sums(eta, risk, weighted.row)[0], risk, weighted)
        return by_point(jax.tree.map(jnp.multiply, weighted.term, logs), risk)

    push, events = jax.linearize(log_sums, eta)[1], take(by_point(weighted.term, risk), points)
    return lax.map(lambda x: take(x, rows) - take(push(x), points) / events, columns)


@jax.jit
def weighted_by_time(
    coef: Coef, problem: Problem, risk: RiskSets, multipliers: Points
) -> tuple[Coef, Square]:
    """The score and the information, with each event time's part multiplied."""
    weighted = weigh(risk, problem.weights, multipliers)
    at = evaluate(coef, problem.columns, problem.offset, risk, weighted)
    return -at.gradient, at.curvature()[0]
