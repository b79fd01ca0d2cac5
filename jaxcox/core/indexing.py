"""Index arithmetic written once for NumPy (concrete inputs) and JAX (traced inputs).

NumPy sorts several times faster than XLA on a CPU, compiles nothing and keeps 64-bit values when
JAX's x64 mode is off, so concrete inputs stay on the host.
"""

from functools import reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Shaped

from jaxcox.core.meshes import whole
from jaxcox.core.sorting import running_count, sorted_order
from jaxcox.ordering import ranks

type AnyArray = Array | np.ndarray
type Index = Int[AnyArray, " _"]


def namespace(*inputs: Any) -> ModuleType:
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(inputs))
    return jnp if traced else np


def as_column(values: Any, name: str, rows: int | None = None) -> Shaped[AnyArray, " rows"]:
    """One value a row. Shape (n, 1) is flattened; nothing is broadcast."""
    if isinstance(values, jax.Array):
        values = whole(values)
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


def inverse(order: Index) -> Index:
    """Where each position stands in `order`."""
    xp = namespace(order)
    found, positions = xp.empty_like(order), xp.arange(len(order), dtype=order.dtype)
    if xp is jnp:
        return found.at[order].set(positions, unique_indices=True)
    found[order] = positions
    return found


def dense_ranks(*keys: Shaped[AnyArray, " n"]) -> Index:
    """Ranks without gaps under the first key, then the next. Equal rows share a rank.

    Where several keys are concrete, they must be codes from 0 to below n.
    """
    if namespace(keys) is np:
        return ranks(
            np.asarray(reduce(lambda high, low: high * np.int64(int(low.max()) + 1) + low, keys))
        )
    order = sorted_order(*keys)
    differs = jnp.zeros(len(order), bool)
    for key in keys:
        ordered = jnp.asarray(key)[order]
        differs |= ordered != jnp.concatenate([ordered[:1], ordered[:-1]])
    return jnp.zeros_like(order).at[order].set(cumsum(differs), unique_indices=True)


def codes(labels: Shaped[AnyArray, " n"]) -> Index:
    """Order-preserving codes from 0 to below n, for labels of any type."""
    if namespace(labels) is jnp:
        return dense_ranks(labels)
    labels = np.asarray(labels)
    if labels.dtype.kind in "iu" and labels.min() >= 0 and labels.max() < len(labels):
        return labels.astype(np.int32, copy=False)
    return dense_ranks(labels)
