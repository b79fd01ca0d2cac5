"""A Cox fit under other weights, from the fit under its own."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.derivatives import Coef, score_residuals
from jaxcox.core.hazard import hazard_table
from jaxcox.core.inverse import invert
from jaxcox.core.likelihood import Scalar, weigh
from jaxcox.core.newton import Flag, apply
from jaxcox.core.products import Columns, Square, dot, gram
from jaxcox.core.refine import FAR, likelihood_near, refine
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import lowest_shift
from jaxcox.core.solver import Problem
from jaxcox.core.sums import Rows, take

_KEPT = 1e-3  # the least share of the witnesses' spread that a replicate has in any direction


class Witnesses(NamedTuple):
    """Pairs of an event and a row at risk at its time.

    The information is singular only along a direction in which no such pair differs. So a few
    pairs whose differences span the columns prove that a replicate has lost none, at no Hessian.
    They also show where it has lost nearly all, as by dropping an outlier: the fit's curvature is
    then no guide, and any gradient would seem small.
    """

    rows: Int[Array, "2 pairs"]
    differences: Float[Array, "p pairs"]


class Anchor(NamedTuple):
    """What all replicates share."""

    problem: Problem
    risk: RiskSets
    coef: Coef
    cov: Square  # zero for an aliased column
    matrix: Float[Array, "rows p"]  # the columns again: sums over rows are faster this way round
    residuals: Float[Array, "rows p"]  # the derivative of the score in the weights
    witnesses: Witnesses
    tolerance: Scalar


@jax.jit
def sensitivity(problem: Problem, risk: RiskSets, coef: Coef) -> Columns:
    eta = dot(coef, problem.columns) + problem.offset
    return score_residuals(eta, problem.columns, risk, problem.weights, lambda residuals: residuals)


def _informed(anchor: Anchor, weights: Rows) -> Bool[Array, " p"]:
    rows, differences = anchor.witnesses
    present = jnp.all(take(weights, rows) > 0, axis=0)
    whole = gram(differences, jnp.ones(len(present), weights.dtype)) + anchor.problem.penalty
    spanned = gram(differences, present.astype(weights.dtype)) + anchor.problem.penalty
    floor = jnp.where(jnp.diagonal(anchor.cov) > 0, 1e-7 * jnp.diagonal(spanned), jnp.inf)
    spanned -= _KEPT * whole
    return jnp.diagonal(invert(spanned, floor)) > 0


def replicate(anchor: Anchor, weights: Rows) -> tuple[Coef, Flag]:
    """The coefficients under `weights`, and whether they are sure to be a finite, only optimum."""
    columns, own, offset, penalty = anchor.problem
    weighted = weigh(anchor.risk, weights)
    likelihood = likelihood_near(dot(anchor.coef, columns) + offset, anchor.risk, own)

    def gradient(coef: Coef) -> Coef:
        slope = jax.grad(likelihood)(dot(coef - anchor.coef, columns), weighted)
        return dot(slope, anchor.matrix) + apply(penalty, coef)

    first = dot(own - weights, anchor.residuals)
    coef, settled = refine(gradient, anchor.coef, first, anchor.cov, anchor.tolerance)
    near = jnp.all(jnp.abs(dot(coef - anchor.coef, anchor.witnesses.differences)) < FAR)
    whole = jnp.all(_informed(anchor, weights) == (jnp.diagonal(anchor.cov) > 0))
    return coef, settled & near & whole & jnp.any(weighted.event > 0)


def log_hazard(shared: tuple, replicate: tuple[Coef, Rows]) -> Float[Array, " times"]:
    """The log cumulative hazard, finite throughout, for a change of coefficients and weights."""
    (columns, eta, risk, points, restart), (change, weights) = shared, replicate
    table = hazard_table(eta + dot(change, columns), columns[:0], risk, weights, points, restart)
    return jnp.maximum(table.log_hazard, lowest_shift(eta))
