"""Sums of outer products over many rows, in blocks that stay in cache.

A fresh rows x columns temporary costs more than the arithmetic done on it, so none is made.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.indexing import Index
from jaxcox.core.scans import previous, running_sum
from jaxcox.core.sums import Points, Rows, TrackSums, add_at, sum_by, take

type Columns = Float[Array, "p rows"]
type Square = Float[Array, "p p"]
type Window = Callable[..., Array]

_BLOCK_ROWS = 4096
TABLE_CELLS = 1 << 17  # a table of points x columns this size stays in cache


def dot(a: Array, b: Array) -> Array:
    """A product at full precision; a GPU's float32 default is TF32."""
    # float64 has no lower precision to fall to, and asking anyway picks a slower CPU kernel.
    return jnp.matmul(a, b, precision=None if a.dtype == jnp.float64 else lax.Precision.HIGHEST)


def _window(x: Any, begin: Array | int, size: int) -> Array:
    return lax.dynamic_slice_in_dim(x, begin, size, x.ndim - 1, allow_negative_indices=False)


def _fold[State](
    step: Callable[[State, Window, Window], State], state: State, rows: int, size: int
) -> State:
    """Pass `state` through `step(state, block, fresh)` for each block of rows.

    Both functions slice an array's last axis. The last block overlaps its neighbour, and `fresh`
    gives 0 for the rows that it repeats.
    """
    if rows <= size:
        return step(state, lambda x: x, lambda x: x)

    def visit(i: Array, state: State) -> State:
        begin = jnp.minimum(i * size, rows - size)
        new = begin + jnp.arange(size, dtype=begin.dtype) >= i * size
        return step(
            state,
            lambda x: _window(x, begin, size),
            lambda x: jnp.where(new, _window(x, begin, size), 0),
        )

    return lax.fori_loop(0, -(-rows // size), visit, state)


def gram(columns: Columns, weights: Rows) -> Square:
    """The sum of weights[i] x[i] x[i]'."""

    def step(total: Square, block: Window, fresh: Window) -> Square:
        return total + dot(block(columns) * fresh(weights)[None, :], block(columns).T)

    p, rows = columns.shape
    return _fold(step, lax.full_like(weights, 0, shape=(p, p)), rows, _BLOCK_ROWS)


def positive_gram(columns: Columns, weights: Rows) -> Square:
    """`gram` for many columns and weights of 0 or more. It skips a quarter, by symmetry."""
    (p, rows), roots = columns.shape, jnp.sqrt(jnp.maximum(weights, 0))
    half = p // 2

    def step(totals: list[Array], block: Window, fresh: Window) -> list[Array]:
        top, low = (part * fresh(roots)[None, :] for part in jnp.split(block(columns), [half]))
        pairs = (top, top), (top, low), (low, low)
        return [total + dot(a, b.T) for total, (a, b) in zip(totals, pairs, strict=True)]

    shapes = (half, half), (half, p - half), (p - half, p - half)
    zeros = [lax.full_like(weights, 0, shape=shape) for shape in shapes]
    top, across, low = _fold(step, zeros, rows, 1288)  # no power of two, which the cache dislikes
    return jnp.block([[top, across], [across.T, low]])


def ranged_products(
    left: Columns, weights: Rows, right: Columns, bounds: Index
) -> Float[Array, "ranges p p"]:
    """The sum of weights[i] left[i] right[i]' over each range from one of `bounds` to the next."""
    rows = len(weights)
    size = min(rows, _BLOCK_ROWS)

    def over(ends: tuple[Array, Array]) -> Square:
        def visit(i: Array, total: Square) -> Square:
            first = ends[0] + i * size
            begin = jnp.minimum(first, rows - size)
            position = begin + jnp.arange(size, dtype=begin.dtype)
            inside = (position >= first) & (position < ends[1])
            own = jnp.where(inside, _window(weights, begin, size), 0)[None, :]
            return total + dot(_window(left, begin, size) * own, _window(right, begin, size).T)

        zeros = lax.full_like(weights, 0, shape=(len(left), len(right)))
        return lax.fori_loop(0, -((ends[0] - ends[1]) // size), visit, zeros)

    return lax.map(over, (bounds[:-1], bounds[1:]))


def table_gram(table: Float[Array, "points p"], diagonal: Points, lagged: Points) -> Square:
    return dot((table * diagonal[:, None] + previous(table) * lagged[:, None]).T, table)


def banded_gram(columns: Columns, diagonal: Points, lagged: Points) -> Square:
    """The sum of (diagonal[k] x[k] + lagged[k] x[k - 1]) x[k]'."""
    p, points = columns.shape

    def step(total: Square, block: Window, fresh: Window) -> Square:
        begin = block(jnp.arange(points))[0]
        before = _window(columns, jnp.maximum(begin - 1, 0), 1)
        earlier = jnp.concatenate([before, block(columns)[:, :-1]], axis=1)
        scaled = block(columns) * fresh(diagonal)[None, :] + earlier * fresh(lagged)[None, :]
        return total + dot(scaled, block(columns).T)

    return _fold(step, lax.full_like(diagonal, 0, shape=(p, p)), points, _BLOCK_ROWS)


def tabled_gram(
    columns: Columns, point: Index, track: TrackSums, diagonal: Points, lagged: Points
) -> Square:
    """`banded_gram` of one track's forward derivatives, for all columns at once.

    Those derivatives follow the sums' own recurrence, with each risk multiplied by its row of X.
    """

    def step(table: Array, block: Window, fresh: Window) -> Array:
        return add_at(table, block(point), block(columns).T * fresh(track.risks)[:, None])

    p, rows = columns.shape
    table = _fold(
        step, lax.full_like(diagonal, 0, shape=(len(diagonal), p)), rows, _BLOCK_ROWS // 2
    )
    return table_gram(running_sum(table, track.decay), diagonal, lagged)


def streamed_gram(
    columns: Columns, point: Index, track: TrackSums, diagonal: Points, lagged: Points
) -> Square:
    """`tabled_gram` for rows in the order of their points, a window of the table at a time.

    The recurrence resumes from the last two points reached, of which the second may lack rows yet.
    """
    p, rows = columns.shape
    size = min(max(TABLE_CELLS // p, 1024), rows)
    width = min(size + 4, len(diagonal) + 1)
    position = jnp.arange(width, dtype=point.dtype)

    def step(
        state: tuple[Array, Array, Square], block: Window, fresh: Window
    ) -> tuple[Array, Array, Square]:
        reached, resumed, total = state
        cells = jnp.maximum(block(point) - reached + 1, 0)
        table = sum_by(block(columns).T * fresh(track.risks)[:, None], cells, width)
        table = table.at[:2].add(resumed)
        points = jnp.clip(reached - 1 + position, 0, len(diagonal) - 1)
        table = running_sum(table, jnp.where(position < 2, 0, take(track.decay, points)))
        complete = (position > 0) & (position < cells[-1])
        bands = (jnp.where(complete, take(x, points), 0) for x in (diagonal, lagged))
        resumed = lax.dynamic_slice_in_dim(table, cells[-1] - 1, 2)
        return reached + cells[-1] - 1, resumed, total + table_gram(table, *bands)

    zeros = lax.full_like(diagonal, 0, shape=(2, p)), lax.full_like(diagonal, 0, shape=(p, p))
    reached, (before, last), total = _fold(step, (point[0], *zeros), rows, size)
    return total + jnp.outer(diagonal[reached] * last + lagged[reached] * before, last)
