"""A running sum over the earlier entries that have a higher key, in O(n log n)."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxcox.core.meshes import alike
from jaxcox.core.scans import Vector, running_sum
from jaxcox.core.sums import sum_by, take

type Keys = Int[Array, " n"]  # each of 0 .. n - 1 once

_BITS = 4
_RADIX = 1 << _BITS
_CACHED_BITS = 16  # a cell for each of so many keys stays in cache
_FORWARD = {"allow_negative_indices": False}


def _by_digit(x: Vector, key: Array, size: int, bits: int) -> Vector:
    """Compare keys that differ in their last `bits` alone. Each adds to its digit's lower cells."""
    digits = jnp.arange(_RADIX, dtype=key.dtype)

    def add(cells: Vector, entry: tuple[Array, Array]) -> tuple[Vector, Array]:
        value, cell = entry
        digit = cell & (_RADIX - 1)
        siblings = lax.dynamic_slice_in_dim(cells, cell - digit, _RADIX, **_FORWARD)
        siblings += jnp.where(digits < digit, value, 0)
        cells = lax.dynamic_update_slice_in_dim(cells, siblings, cell - digit, 0, **_FORWARD)
        # Read after the update, or XLA copies all the cells in every step.
        return cells, take(cells, cell)

    def level(total: Vector, shift: Array) -> tuple[Vector, None]:
        cells = lax.full_like(x, 0, shape=(size + _RADIX,))
        return total + lax.scan(add, cells, (x, key >> shift))[1], None

    shifts = jnp.arange(0, bits, _BITS, dtype=key.dtype)
    return lax.scan(level, jnp.zeros_like(x), shifts)[0]


def sequential_sum_above(x: Vector, key: Keys) -> Vector:
    """One entry at a time. Many entries are first dealt into piles that each stay in cache."""
    n, bits = len(x), (len(x) - 1).bit_length()
    if bits <= _CACHED_BITS + 1:
        return _by_digit(x, key, n, bits)

    def deal(ends: Array, pile: Array) -> tuple[Array, Array]:
        ends = lax.dynamic_update_index_in_dim(ends, take(ends, pile) + 1, pile, 0, **_FORWARD)
        return ends, take(ends, pile) - 1

    pile, begins = key >> _CACHED_BITS, jnp.arange(0, n, 1 << _CACHED_BITS, dtype=key.dtype)
    to = lax.scan(deal, *alike((begins, pile)))[1]
    within = _by_digit(sum_by(x, to, n), sum_by(key, to, n), n, _CACHED_BITS)
    return take(within, to) + _by_digit(x, pile, len(begins), bits - _CACHED_BITS)


def parallel_sum_above(x: Vector, key: Keys) -> Vector:
    """A radix sort from the highest bit, in which each entry collects those that it overtakes."""
    index = jnp.arange(len(x), dtype=key.dtype)

    def level(state: tuple[Array, ...], shift: Array) -> tuple[tuple[Array, ...], None]:
        x, key, total = state
        high, begin = key >> shift & 1, index >> (shift + 1) << (shift + 1)
        passed = running_sum(jnp.where(high == 1, x, 0), (index > begin).astype(x.dtype))
        highs = jnp.cumsum(high, dtype=key.dtype) - begin // 2
        to = jnp.where(high == 1, (key >> shift << shift) + highs - 1, index - highs)
        state = x, key, total + jnp.where(high == 1, 0, passed)
        return tuple(sum_by(part, to, len(x)) for part in state), None

    shifts = jnp.arange(len(x).bit_length(), dtype=key.dtype)
    first: tuple[Array, ...] = x, key, jnp.zeros_like(x)
    return take(lax.scan(level, first, shifts, reverse=True)[0][2], key)


@jax.custom_vjp
def sum_above(x: Vector, key: Keys) -> Vector:
    """y[i] = the sum of x[j] over j < i with key[j] > key[i]."""
    return lax.platform_dependent(x, key, cpu=sequential_sum_above, default=parallel_sum_above)


def _transposed(key: Keys, y: Vector) -> tuple[Vector, None]:
    """The same sum over later entries with a lower key."""
    return sum_above(y[::-1], len(key) - 1 - key[::-1])[::-1], None


sum_above.defvjp(lambda x, key: (sum_above(x, key), key), _transposed)
