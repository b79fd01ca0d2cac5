"""Sorting and counting traced arrays. On a CPU, XLA's own are many times slower than a scan."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped, UInt

from jaxcox.core.scans import following

type Positions = Int[Array, " n"]

_FEW_ROWS = 128  # up to here the comparison sort is as fast, and compiles sooner
_IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


def _sequential_cumsum(x: Positions) -> Positions:
    return lax.scan(lambda total, x: (total + x,) * 2, lax.full_like(x, 0, shape=()), x)[1]


def running_count(x: Positions) -> Positions:
    return lax.platform_dependent(x, cpu=_sequential_cumsum, default=lax.cumsum)


def _unsigned(key: Shaped[Array, " n"]) -> UInt[Array, " n"]:
    """Integers from 0 in the order of `key`."""
    wide = key.dtype.itemsize == 8
    signed, unsigned = (jnp.int64, jnp.uint64) if wide else (jnp.int32, jnp.uint32)
    if jnp.issubdtype(key.dtype, jnp.floating):
        key = lax.stop_gradient(key if wide else key.astype(jnp.float32))
        size = lax.bitcast_convert_type(jnp.abs(key), signed)
        key = jnp.where(key == 0, 0, jnp.where(key < 0, -size, size))
    return key.astype(unsigned) - key.min().astype(unsigned)


def _by_digit(digit: Positions, order: Positions, base: int) -> Positions:
    """`order`, stably sorted by its `digit`."""
    options: dict[str, Any] = {"allow_negative_indices": False}

    def count(state: tuple[Array, Array], digits: tuple[Array, Array]) -> tuple[Any, Array]:
        # Each step reads the next one's count, since XLA copies a table that is read and then set.
        counts, seen = state
        counts = lax.dynamic_update_index_in_dim(counts, seen + 1, digits[0], 0, **options)
        return (counts, lax.dynamic_index_in_dim(counts, digits[1], 0, False, **options)), seen

    zeros = lax.full_like(digit, 0, shape=(base,)), lax.full_like(digit, 0, shape=())
    (counts, _), earlier = lax.scan(count, zeros, (digit, following(digit)))
    place = (_sequential_cumsum(counts) - counts).at[digit].get(**_IN_BOUNDS) + earlier
    return jnp.zeros_like(order).at[place].set(order, unique_indices=True, **_IN_BOUNDS)


def _radix_order(*keys: Shaped[Array, " n"]) -> Positions:
    n = len(keys[0])
    width = 8 if n <= 1024 else 11 if n <= 32768 else 16
    # Under `shard_map` a loop's state must vary by device from the start, as the keys do.
    order = sum((lax.full_like(key, 0, jnp.int32) for key in keys), jnp.arange(n, dtype=jnp.int32))

    def step(state: tuple[Array, Positions]) -> tuple[Array, Positions]:
        key, order = state
        digit = (key.at[order].get(**_IN_BOUNDS) & (1 << width) - 1).astype(jnp.int32)
        return key >> width, _by_digit(digit, order, 1 << width)

    for key in reversed(keys):
        order = lax.while_loop(lambda state: state[0].max() > 0, step, (_unsigned(key), order))[1]
    return order


def _compared_order(*keys: Shaped[Array, " n"]) -> Positions:
    rows = jnp.arange(len(keys[0]), dtype=jnp.int32)
    return lax.sort((*keys, rows), num_keys=len(keys), is_stable=False)[-1]


@jax.jit
def sorted_order(*keys: Shaped[Array, " n"]) -> Positions:
    """The order under the first key, then the next, with ties in any order."""
    if len(keys[0]) <= _FEW_ROWS:
        return _compared_order(*keys)
    return lax.platform_dependent(*keys, cpu=_radix_order, default=_compared_order)
