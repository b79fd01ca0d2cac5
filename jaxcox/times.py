"""Concrete times as ranks, with round-off tied."""

from typing import overload

import numpy as np
from jaxtyping import Bool, Int32, Real
from numpy.typing import ArrayLike

from jaxcox.ordering import ranks

Ranks = Int32[np.ndarray, " rows"]

# A duration inherits the rounding error of the ages or dates that it was computed from, which
# can be far more than its own last bit. Such a gap is small beside the time itself, and also
# small either outright or beside the range of the times; a real gap is rarely both.
_GAP_PER_TIME = 1e-9
_GAP_OUTRIGHT = 2e-11
_GAP_PER_RANGE = 2e-13


def _differs(ordered: Real[np.ndarray, " n"]) -> Bool[np.ndarray, " n-1"]:
    """Whether each sorted time differs from the next by more than round-off."""
    earlier, later = ordered[:-1], ordered[1:]
    differs = earlier != later
    if ordered.dtype.kind != "f":
        return differs
    finite = ordered[np.searchsorted(ordered, -np.inf, "right") : np.searchsorted(ordered, np.inf)]
    if len(finite) == 0:
        return differs
    low, high = float(finite[0]), float(finite[-1])
    last_bits = 2 * np.spacing(max(abs(low), abs(high)))
    widest = max(_GAP_OUTRIGHT, _GAP_PER_RANGE * (high - low), last_bits)
    with np.errstate(invalid="ignore"):  # inf - inf
        close = np.flatnonzero(differs & (later - earlier <= widest))
    a, b = earlier[close].astype(float), later[close].astype(float)
    size = np.maximum(np.abs(a), np.abs(b))
    whole = (a == np.rint(a)) & (b == np.rint(b))
    # 0.1 + 0.2 - 0.3 is zero, though no gap is small beside zero.
    rounded_zero = (a * b <= 0) & (size <= _GAP_OUTRIGHT) & (size <= _GAP_PER_RANGE * (high - low))
    if rounded_zero.any():
        beyond = np.abs(finite[np.abs(finite) > _GAP_OUTRIGHT])
        rounded_zero &= size <= 1e-6 * beyond.min(initial=np.inf)
    differs[close] = whole | ((b - a > _GAP_PER_TIME * size) & ~rounded_zero)
    return differs


@overload
def rank_times(time: ArrayLike, start: None = None) -> Ranks: ...
@overload
def rank_times(time: ArrayLike, start: ArrayLike) -> tuple[Ranks, Ranks]: ...


def rank_times(time: ArrayLike, start: ArrayLike | None = None) -> Ranks | tuple[Ranks, Ranks]:
    """Turn concrete times of any size into int32 ranks, which survive `jax.jit` without x64.

    Times that differ only by round-off share a rank. The partial likelihood depends on the order
    of the times alone, so ranks give the same loss.

    Returns:
        The ranks of `time`; with `start`, the pair `(time_ranks, start_ranks)` on one scale.
    """
    parts = [np.asarray(part) for part in (time, start) if part is not None]
    pooled = parts[0].ravel() if start is None else np.concatenate(parts, axis=None)
    if pooled.dtype.kind not in "biufmM":
        raise TypeError(f"Times must be numbers, dates or durations, not {pooled.dtype}.")
    if np.isnan(pooled).any():
        raise ValueError("A missing time has no rank. Drop those rows, or fill them with any time.")
    found = ranks(pooled, _differs)
    time_ranks = found[: parts[0].size].reshape(parts[0].shape)
    if start is None:
        return time_ranks
    return time_ranks, found[parts[0].size :].reshape(parts[1].shape)
