"""Sorting and ranking concrete arrays, several times as fast as `numpy.argsort` does it."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Bool, Float, Int, Int32, Shaped

type Order = Int[np.ndarray, " n"]
type Values = Shaped[np.ndarray, " n"]

_FEW = 1024
_NEAR = 8
_CACHED = 1 << 19  # up to here a radix sort stays in cache


def _by_key(key: Int[np.ndarray, " n"], bits: int) -> Order:
    """The stable order of keys from 0 to below 2 ** bits."""
    if bits <= 16 or len(key) <= _CACHED:  # NumPy has a radix sort for 16 bits alone
        order = np.argsort(key.astype(np.uint16), kind="stable")
        for shift in range(16, bits, 16):
            digit = (key >> shift).astype(np.uint16)
            order = order.take(np.argsort(digit.take(order), kind="stable"))
        return order
    spare = len(key).bit_length()
    packed = np.left_shift(key, spare, dtype=np.int64)
    packed |= np.arange(len(key), dtype=np.int32)
    packed.sort()
    packed &= (1 << spare) - 1
    return packed


def _sort_floats(values: Float[np.ndarray, " n"]) -> tuple[Order, Float[np.ndarray, " n"]]:
    """Sort by the leading bits, which is nearly right, and then mend the rest."""
    bits = 32 if len(values) <= _CACHED else 63 - len(values).bit_length()
    with np.errstate(invalid="ignore", over="ignore"):
        key = (values - values.min()).view(np.int64)
    key >>= 63 - bits
    key &= (1 << bits) - 1
    order = _by_key(key, bits)
    ordered = values.take(order)
    if np.all(ordered[:-1] <= ordered[1:]):
        return order, ordered
    again = np.argsort(ordered, kind="stable")
    return order.take(again), ordered.take(again)


def argsort(values: Values) -> Order:
    """The order of the values, which keeps equal ones in turn."""
    if len(values) > _FEW and values.dtype == np.float64:
        return _sort_floats(values)[0]
    # NumPy's merge sort is the faster where each value is close to its place, as in matched sets.
    if len(values) > _FEW and values.dtype.kind == "i" and np.any(values[:-_NEAR] > values[_NEAR:]):
        bits = int(values.max()).bit_length()
        if values.min() >= 0 and bits + len(values).bit_length() < 64:
            return _by_key(values, bits)
    return np.argsort(values, kind="stable")


def _whole_steps(values: Values) -> Int[np.ndarray, " n"] | None:
    """Each value's distance from the least, if all are whole numbers that lie close together."""
    if values.dtype.kind not in "if" or len(values) <= _FEW:
        return None
    with np.errstate(invalid="ignore"):
        if np.any(values[:: len(values) // 16] % 1):
            return None
    low, high = values.min().item(), values.max().item()
    if not (high - low < 2 * len(values) and abs(low) < 2**53):
        return None
    whole = values.astype(np.intp)
    if values.dtype.kind == "f" and not np.array_equal(whole, values):
        return None
    whole -= int(low)
    return whole


def _unequal(ordered: Values) -> Bool[np.ndarray, " n-1"]:
    return np.asarray(ordered[:-1] != ordered[1:])


def ranks(
    values: Values, differs: Callable[[Values], Bool[np.ndarray, " n-1"]] = _unequal
) -> Int32[np.ndarray, " n"]:
    """Ranks without gaps. `differs` says which sorted neighbours do; whole numbers always do."""
    if (steps := _whole_steps(values)) is not None:
        seen = np.zeros(steps.max() + 1, np.int32)
        seen[steps], seen[0] = 1, 0
        return np.cumsum(seen, out=seen).take(steps)
    in_order = np.zeros(len(values), np.int32)
    if np.all(values[:-1] <= values[1:]):
        np.cumsum(differs(values), dtype=np.int32, out=in_order[1:])
        return in_order
    if len(values) > _FEW and values.dtype == np.float64:
        order, ordered = _sort_floats(values)
    else:
        ordered = values.take(order := argsort(values))
    found = np.empty_like(in_order)
    np.cumsum(differs(ordered), dtype=np.int32, out=in_order[1:])
    found[order] = in_order
    return found
