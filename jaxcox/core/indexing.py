"""Index arithmetic written once for NumPy (concrete inputs) and JAX (traced inputs).

NumPy sorts several times faster than XLA on a CPU, compiles nothing and keeps 64-bit values when
JAX's x64 mode is off, so concrete inputs stay on the host.
"""

from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, Int, Shaped

from jaxcox.core.sorting import running_count, sorted_order

AnyArray = Array | np.ndarray
Index = Int[AnyArray, " _"]


def namespace(*inputs: Any) -> ModuleType:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs))
    return jnp if traced else np


def _whole(x: Array) -> Array:
    """A risk set spans the whole batch, so each device gets all of a column that is sharded."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding  # it shows explicit axes; the compiler sees to the others
        return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
    if x.is_fully_replicated or not isinstance(x.sharding, NamedSharding):
        return x
    return jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))


def as_column(values: Any, name: str, rows: int | None = None) -> Shaped[AnyArray, " rows"]:
    """One value a row. Shape (n, 1) is flattened; nothing is broadcast."""
    if isinstance(values, jax.Array):
        values = _whole(values)
    else:
        values = (namespace(values) if isinstance(values, list | tuple) else np).asarray(values)
    if values.ndim == 2 and values.shape[1] == 1:
        values = values[:, 0]
    if values.ndim != 1 or rows not in (None, len(values)):
        expected = "n" if rows is None else rows
        raise ValueError(
            f"`{name}` must have one value a row, shape ({expected},), not shape {values.shape}."
        )
    return values


def padded_size(size: int, smallest: int) -> int:
    """The next of a few multiples of 8, so that new data rarely compiles again.

    Sizes double up to eight times `smallest`; beyond that there are eight to a doubling.
    """
    smallest = 1 << (max(smallest, 8) - 1).bit_length()
    if size <= 8 * smallest:
        return max(smallest, 1 << (size - 1).bit_length())
    step = 1 << (size.bit_length() - 4)
    return -(-size // step) * step


def count(index: Index, length: int) -> Index:
    """How often each of 0 .. length - 1 occurs. Larger indices are left out."""
    if namespace(index) is np:
        return np.bincount(index, minlength=length)[:length].astype(np.int32)
    # A spare cell takes the larger indices: dropping them is a branch that is hard to predict.
    return jnp.zeros(length + 1, jnp.int32).at[index].add(1, mode="clip")[:length]


def cumsum(counts: Shaped[AnyArray, " n"]) -> Index:
    if namespace(counts) is np:
        return np.cumsum(counts, dtype=np.int32)
    return running_count(jnp.asarray(counts, jnp.int32))


def owners(ends: Index, length: int) -> Index:
    """For each of `length` positions, its run, given where runs end. The last takes any surplus."""
    return cumsum(count(ends[:-1], length))


def argsort(key: Shaped[AnyArray, " n"]) -> Index:
    """The order of `key`, with ties in any order."""
    if isinstance(key, np.ndarray) and key.dtype.kind == "i":
        bits = len(key).bit_length()
        if key.min() >= 0 and int(key.max()).bit_length() + bits < 64:
            # One sort of keys packed with their positions is three times as fast.
            packed = np.left_shift(key, bits, dtype=np.int64)
            packed |= np.arange(len(key), dtype=np.int32)
            packed.sort()
            packed &= (1 << bits) - 1
            return packed
    return np.argsort(key) if namespace(key) is np else sorted_order(key)


def dense_ranks(*keys: Shaped[AnyArray, " n"]) -> Index:
    """Ranks without gaps under the first key, then the next. Equal rows share a rank."""
    xp = namespace(keys)
    if xp is jnp:
        order: Index = sorted_order(*keys)
    else:
        order = argsort(keys[0]) if len(keys) == 1 else np.lexsort(keys[::-1])
    differs = xp.zeros(len(order), bool)
    for key in keys:
        ordered = xp.asarray(key)[order]
        differs |= ordered != xp.concatenate([ordered[:1], ordered[:-1]])
    steps = cumsum(differs)
    if xp is jnp:
        return jnp.zeros_like(steps).at[order].set(steps, unique_indices=True)
    ranks = np.empty_like(steps)
    ranks[order] = steps
    return ranks


def codes(labels: Shaped[AnyArray, " n"]) -> Index:
    """Order-preserving codes from 0 to below n, for labels of any type."""
    if namespace(labels) is jnp:
        return dense_ranks(labels)
    labels = np.asarray(labels)
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < len(labels):
        return labels.astype(np.int32, copy=False)
    return dense_ranks(labels)
