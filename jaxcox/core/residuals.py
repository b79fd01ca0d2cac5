"""Residuals and time-weighted derivatives, each a derivative of the likelihood."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.derivatives import (
    Coef,
    along_columns,
    passes,
    risk_set_mean,
    score_residuals,
)
from jaxcox.core.likelihood import weigh, weighted_likelihood
from jaxcox.core.products import Columns, Square
from jaxcox.core.risk import RiskSets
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
def score_by_time(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows, multipliers: Points
) -> Columns:
    """Score residuals, with each event time's part multiplied."""
    return score_residuals(eta, columns, risk, weights, lambda column: column, multipliers)


@jax.jit
def weighted_by_time(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows, multipliers: Points
) -> tuple[Coef, Square]:
    """The score and the information, with each event time's part multiplied."""
    at = along_columns(passes(eta, risk, weigh(risk, weights, multipliers)), columns, risk)
    return -at.gradient, at.curvature()[0]
