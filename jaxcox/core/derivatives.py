"""Score, information and score residuals, assembled from autodiff passes over the likelihood.

Covariates are stored as `columns`, shape (p, n), so that a pass reads one column at a time.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.likelihood import (
    Scalar,
    Weighted,
    carried,
    denominators,
    event_sum,
    log_risk_sums,
    weighted_likelihood,
)
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import following, previous, running_sum
from jaxcox.core.sums import Points, Rows, Sums, TrackSums, risk_sums, sum_by

Columns = Float[Array, "p rows"]
Coef = Float[Array, " p"]
Square = Float[Array, "p p"]

_BLOCK_ROWS = 4096
_TABLE_CELLS = 1 << 19  # a table of points x columns this size stays in cache


class Evaluation(NamedTuple):
    """An objective at one point. `curvature` costs more, so it runs only on request.

    It returns the Hessian, and the size of the sums whose difference gave each diagonal entry,
    which says how much of that entry is rounding error.
    """

    value: Scalar
    gradient: Coef
    curvature: Callable[[], tuple[Square, Coef]]


def dot(a: Array, b: Array) -> Array:
    """A product at full precision; a GPU's float32 default is TF32."""
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _window(x: Array, begin: Array, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, begin, size, x.ndim - 1, allow_negative_indices=False)


def _block(i: Array, weights: Rows, size: int) -> tuple[Array, Array]:
    """Where block i begins, and its weights. The last overlaps its neighbour, at weight 0."""
    begin = jnp.minimum(i * size, len(weights) - size)
    fresh = begin + jnp.arange(size, dtype=begin.dtype) >= i * size
    return begin, jnp.where(fresh, _window(weights, begin, size), 0)


def gram(columns: Columns, weights: Rows, lagged: Rows | None = None) -> Square:
    """The sum of x[i] (weights[i] x[i] + lagged[i] x[i - 1])', in blocks that stay in cache."""
    p, n = columns.shape
    if n <= _BLOCK_ROWS:
        scaled = columns * weights[None, :]
        if lagged is not None:
            scaled += previous(columns.T).T * lagged[None, :]
        return dot(scaled, columns.T)

    def add_block(i: Array, total: Square) -> Square:
        begin, weight = _block(i, weights[1:], _BLOCK_ROWS)
        block = _window(columns, begin + 1, _BLOCK_ROWS)
        scaled = block * weight[None, :]
        if lagged is not None:
            lag = _block(i, lagged[1:], _BLOCK_ROWS)[1]
            scaled += _window(columns, begin, _BLOCK_ROWS) * lag[None, :]
        return total + dot(scaled, block.T)

    first = weights[0] * jnp.outer(columns[:, 0], columns[:, 0])
    return lax.fori_loop(0, -(-(n - 1) // _BLOCK_ROWS), add_block, first)


def _bands(sums: Sums, risk: RiskSets, weighted: Weighted) -> tuple[Points, Points | None]:
    """Minus the likelihood's Hessian in the risk sums: its diagonal and twice the band below.

    Summing Efron's terms by point here keeps them out of every pass over the columns.
    """
    scale = weighted.term / denominators(sums, risk, weighted).value ** 2
    if weighted.removed is None or risk.term_point is None:
        return scale, None
    kept, removed, carry = 1 - weighted.removed, weighted.removed, carried(sums.shift)
    products = jnp.stack([kept * kept, 2 * kept * removed, removed * removed], axis=1)
    own, cross, before = sum_by(scale[:, None] * products, risk.term_point, risk.points).T
    return own + following(before * carry**2), cross * carry


def _streamed_gram(
    columns: Columns, point: Array, track: TrackSums, diagonal: Points, lagged: Points | None
) -> Square:
    """`gram` of the risk sums' forward derivatives, without storing those for every point.

    The rows are in the order of their points, so a block of rows fills a window of points. The
    derivatives follow the sums' own recurrence, which resumes from the last two points reached.
    """
    p, n = columns.shape
    size = min(max(_TABLE_CELLS // p, 1024), n)
    width = min(size + 4, len(diagonal) + 1)
    position = jnp.arange(width, dtype=point.dtype)
    bands = [diagonal, jnp.zeros_like(diagonal) if lagged is None else lagged]
    decay, diagonal, lagged = (jnp.pad(x, (1, width)) for x in (track.decay, *bands))
    blocks = -(-n // size)

    def add_block(i: Array, state: tuple[Array, Array, Square]) -> tuple[Array, Array, Square]:
        reached, resumed, total = state
        begin, risks = _block(i, track.risks, size)
        cells = jnp.maximum(_window(point, begin, size) - reached + 1, 0)
        table = sum_by(_window(columns, begin, size).T * risks[:, None], cells, width)
        table = table.at[:2].add(resumed)
        table = running_sum(table, jnp.where(position < 2, 0, _window(decay, reached, width)))
        # The block's last point may have more rows in the next block.
        complete = (position > 0) & (
            (position < cells[-1]) | (i == blocks - 1) & (position == cells[-1])
        )
        own, lag = (jnp.where(complete, _window(x, reached, width), 0) for x in (diagonal, lagged))
        total += dot((table * own[:, None] + previous(table) * lag[:, None]).T, table)
        return reached + cells[-1] - 1, lax.dynamic_slice_in_dim(table, cells[-1] - 1, 2), total

    zeros = lax.full_like(diagonal, 0, shape=(2, p)), lax.full_like(diagonal, 0, shape=(p, p))
    return lax.fori_loop(0, blocks, add_block, (point[0], *zeros))[2]


def evaluate(
    coef: Coef, columns: Columns, offset: Rows, risk: RiskSets, weighted: Weighted
) -> Evaluation:
    """The negative log partial likelihood at `coef`, with its derivatives.

    The Hessian is X' diag(expected) X - sum(w mu mu'). `expected` is the gradient in eta through
    the risk sums, and the risk-set means mu come from those sums' forward derivatives along X.
    """

    def first_piece(eta: Rows) -> tuple[Points, tuple[Points, TrackSums]]:
        sums, track = risk_sums(eta, risk, weighted.row)
        return sums.value, (sums.shift, track)

    def second_piece(eta: Rows, value: Points) -> Scalar:
        return event_sum(eta, log_risk_sums(Sums(shift, value), risk, weighted), weighted)

    eta = dot(coef, columns) + offset
    sums, push, (shift, track) = jax.linearize(first_piece, eta, has_aux=True)
    value, (direct, by_point) = jax.value_and_grad(second_piece, (0, 1))(eta, sums)
    (expected,) = jax.linear_transpose(push, eta)(by_point)

    def curvature() -> tuple[Square, Coef]:
        moments = gram(columns, expected)
        bands = _bands(Sums(shift, sums), risk, weighted)
        if len(risk.tracks) == 1 and risk.points * len(coef) <= _TABLE_CELLS:
            table = sum_by(columns.T * track.risks[:, None], risk.point, risk.points)
            means = gram(running_sum(table, track.decay).T, *bands)
        elif risk.ordered:
            means = _streamed_gram(columns, risk.point, track, *bands)
        else:
            means = gram(lax.map(push, columns), *bands)
        hessian = moments - means
        return (hessian + hessian.T) / 2, jnp.diagonal(moments)

    return Evaluation(value, dot(columns, expected + direct), curvature)


def score_residuals(
    eta: Rows, columns: Columns, risk: RiskSets, weights: Rows, reduce: Callable[[Rows], Array]
) -> Float[Array, "p _"]:
    """The derivative of the score in each row's weight, passed through `reduce` by column."""

    def by_weight(eta: Rows) -> Array:
        return reduce(-jax.grad(weighted_likelihood, argnums=2)(eta, risk, weights))

    return lax.map(jax.linearize(by_weight, eta)[1], columns)
