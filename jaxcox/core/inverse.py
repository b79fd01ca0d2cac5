"""The inverse of a symmetric matrix, by sweeps that pass over columns without information."""

from functools import partial

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.derivatives import Coef
from jaxcox.core.products import Square, dot

type Panel = Float[Array, "rows p"]

_PANEL = 32
_entry = partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)


def _sweep(panel: Panel, first: Array | int, floor: Coef) -> tuple[Panel, tuple[Panel, Array]]:
    """Sweep the matrix's rows from `first` on their own pivots; also give each sweep's update."""
    size, index = len(panel), jnp.arange(len(floor))

    def one(a: Panel, j: Array) -> tuple[Panel, tuple[Coef, Array]]:
        row, own = _entry(a, j), index == first + j
        pivot, least = _entry(row, first + j), _entry(floor, first + j)
        row, factor = jnp.where(own, -1, row), jnp.where(pivot > least, 1 / pivot, 0)
        rest = jnp.where((jnp.arange(size) == j)[:, None] | own[None, :], 0, a)
        column = lax.dynamic_slice_in_dim(row, first, size)
        return rest - column[:, None] * row[None, :] * factor, (row, factor)

    return lax.scan(one, panel, jnp.arange(size))


def invert(matrix: Square, floor: Coef) -> Square:
    """Invert in column order, leaving zeros for each column whose pivot is not above `floor`."""
    p = len(floor)
    if p <= 4 * _PANEL:
        return -_sweep(matrix, 0, floor)[0] if p else matrix
    floor = jnp.pad(floor, (0, -p % _PANEL))

    # A large matrix gets a panel's updates in one product, and so is read once for each panel.
    def block(a: Square, first: Array) -> tuple[Square, None]:
        panel, (rows, factors) = _sweep(lax.dynamic_slice_in_dim(a, first, _PANEL), first, floor)
        a -= dot(rows.T, rows * factors[:, None])
        a = lax.dynamic_update_slice_in_dim(a, panel, first, 0)
        return lax.dynamic_update_slice_in_dim(a, panel.T, first, 1), None

    return -lax.scan(block, jnp.pad(matrix, (0, -p % _PANEL)), jnp.arange(0, p, _PANEL))[0][:p, :p]
