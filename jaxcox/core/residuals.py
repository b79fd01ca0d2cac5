"""Residuals and time-weighted derivatives, each a derivative of the likelihood."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.derivatives import Coef, evaluate, passes, risk_set_mean, score_residuals
from jaxcox.core.likelihood import weigh, weighted_likelihood
from jaxcox.core.products import Columns, Square
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Problem
from jaxcox.core.sums import Points, Rows


@jax.jit
def martingale(eta: Rows, risk: RiskSets, weights: Rows) -> Rows:
    return -jax.grad(weighted_likelihood)(eta, risk, weights) / jnp.where(weights > 0, weights, 1)


@jax.jit
def score(eta: Rows, columns: Columns, risk: RiskSets, weights: Rows) -> Columns:
    return score_residuals(eta, columns, risk, weights, lambda column: column)


@jax.jit
def risk_set_means(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows
) -> Float[Array, "p points"]:
    weighted = weigh(risk, weights)
    at = passes(eta, risk, weighted)
    mean = risk_set_mean(at.sums, risk, weighted)
    return lax.map(lambda column: mean(at.push(column)), columns)


@jax.jit
def weighted_by_time(
    coef: Coef, problem: Problem, risk: RiskSets, multipliers: Points
) -> tuple[Coef, Square]:
    """The score and the information, with each event time's part multiplied."""
    weighted = weigh(risk, problem.weights, multipliers)
    at = evaluate(coef, problem.columns, problem.offset, risk, weighted)
    return -at.gradient, at.curvature()[0]
