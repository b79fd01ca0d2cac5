"""Score, information and score residuals, assembled from autodiff passes over the likelihood.

Covariates are stored as `columns`, shape (p, n), so that a pass reads one column at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core import products
from jaxcox.core.likelihood import (
    Scalar,
    Weighted,
    denominators,
    efron_mixture,
    event_sum,
    log_risk_sums,
    weigh,
)
from jaxcox.core.products import Columns, Square, dot, gram
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import following, previous
from jaxcox.core.sums import Points, Rows, Sums, TrackSums, add_at, risk_sums, sum_by, take

type Coef = Float[Array, " p"]

_TOGETHER_CELLS = 1 << 22  # up to here, all columns go through the risk sums at once


class Evaluation(NamedTuple):
    """An objective at one point. `curvature` costs more, so it runs only on request.

    It returns the Hessian, and the size of the sums whose difference gave each diagonal entry,
    which says how much of that entry is rounding error.
    """

    value: Scalar
    gradient: Coef
    curvature: Callable[[], tuple[Square, Coef]]


def _bands(sums: Sums, risk: RiskSets, weighted: Weighted) -> tuple[Points, Points]:
    """Minus the likelihood's Hessian in the risk sums: its diagonal and twice the band below.

    Summing Efron's steps by point here keeps them out of every pass over the columns.
    """
    values = denominators(sums, risk, weighted)
    first, later = (w / value**2 for w, value in zip(weighted.term, values, strict=True))
    own, before = efron_mixture(sums.shift, risk, weighted)
    diagonal = add_at(first, risk.step_point, later * own**2)
    diagonal = add_at(diagonal, risk.step_point - 1, later * before**2)
    return diagonal, sum_by(2 * later * own * before, risk.step_point, risk.points)


def risk_set_mean(sums: Sums, risk: RiskSets, weighted: Weighted) -> Callable[[Points], Points]:
    """From the risk sums' derivative along a column to its means, averaged over Efron's steps."""
    values = denominators(sums, risk, weighted)
    first, later = (w / value for w, value in zip(weighted.term, values, strict=True))
    own, before = efron_mixture(sums.shift, risk, weighted)
    events = add_at(weighted.term.first, risk.step_point, weighted.term.later)
    events = jnp.where(events != 0, events, 1)
    own = add_at(first, risk.step_point, later * own) / events
    before = sum_by(later * before, risk.step_point, risk.points) / events
    return lambda moved: own * moved + before * previous(moved)


class Passes(NamedTuple):
    """The likelihood and its derivatives in eta, from which those in the coefficients follow."""

    value: Scalar
    gradient: Rows
    expected: Rows  # the part of the gradient that comes through the risk sums
    push: Callable[[Rows], Points]  # the risk sums' forward derivative
    bands: Callable[[], tuple[Points, Points]]
    track: TrackSums
    sums: Sums


def passes(eta: Rows, risk: RiskSets, weighted: Weighted) -> Passes:
    def first_piece(eta: Rows) -> tuple[Points, tuple[Points, TrackSums]]:
        sums, track = risk_sums(eta, risk, weighted.row)
        return sums.value, (sums.shift, track)

    def second_piece(eta: Rows, value: Points) -> Scalar:
        return event_sum(eta, log_risk_sums(Sums(shift, value), risk, weighted), weighted)

    sums, push, (shift, track) = jax.linearize(first_piece, eta, has_aux=True)
    value, (direct, by_point) = jax.value_and_grad(second_piece, (0, 1))(eta, sums)
    (expected,) = jax.linear_transpose(push, eta)(by_point)
    bands = partial(_bands, Sums(shift, sums), risk, weighted)
    return Passes(value, expected + direct, expected, push, bands, track, Sums(shift, sums))


def evaluate(
    coef: Coef, columns: Columns, offset: Rows, risk: RiskSets, weighted: Weighted
) -> Evaluation:
    """The negative log partial likelihood at `coef`, with its derivatives.

    The Hessian is X' diag(expected) X - sum(w mu mu'). `expected` is the gradient in eta through
    the risk sums, and the risk-set means mu come from those sums' forward derivatives along X.
    """
    return along_columns(passes(dot(coef, columns) + offset, risk, weighted), columns, risk)


def along_columns(at: Passes, columns: Columns, risk: RiskSets) -> Evaluation:
    def curvature() -> tuple[Square, Coef]:
        moments, bands = gram(columns, at.expected), at.bands()
        alone = len(risk.tracks) == 1 and risk.carried is None
        cached = risk.points <= max(products.TABLE_CELLS // max(len(columns), 1), 1024)
        if alone and cached:
            means = products.tabled_gram(columns, risk.point, at.track, *bands)
        elif alone and risk.ordered and len(columns) > 2:
            means = products.streamed_gram(columns, risk.point, at.track, *bands)
        elif cached and risk.bounded and columns.size <= _TOGETHER_CELLS:
            means = products.table_gram(jax.vmap(at.push, 0, 1)(columns), *bands)
        else:
            means = products.banded_gram(lax.map(at.push, columns), *bands)
        hessian = moments - means
        return (hessian + hessian.T) / 2, jnp.diagonal(moments)

    return Evaluation(at.value, dot(columns, at.gradient), curvature)


def score_residuals(
    eta: Rows,
    columns: Columns,
    risk: RiskSets,
    weights: Rows,
    reduce: Callable[[Rows], Array],
    multipliers: Points | None = None,
) -> Float[Array, "p _"]:
    """The derivative of the score in each row's weight, passed through `reduce` by column.

    It is assembled from the same passes as the Hessian, so that a column costs few operations.
    """
    weighted = weigh(risk, weights, multipliers)
    at = passes(eta, risk, weighted)
    (diagonal, lagged), pull = at.bands(), jax.linear_transpose(at.push, eta)
    below, above = lagged / 2, following(lagged) / 2
    mean = risk_set_mean(at.sums, risk, weighted)
    per_weight = weighted.poison * jnp.where(weights > 0, 1 / jnp.where(weights > 0, weights, 1), 0)
    martingale, factor = -at.gradient * per_weight, weighted.event * per_weight

    def residuals(column: Rows) -> Array:
        moved = at.push(column)
        means = take(mean(moved), risk.point)
        (spread,) = pull(diagonal * moved + below * previous(moved) + above * following(moved))
        return reduce(column * martingale - factor * means + spread * per_weight)

    return lax.map(residuals, columns)
