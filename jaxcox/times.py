"""Concrete times as ranks, with round-off tied."""

from typing import overload

import numpy as np
from jaxtyping import Int32
from numpy.typing import ArrayLike

from jaxcox.ordering import ranks
from jaxcox.round_off import differs

type Ranks = Int32[np.ndarray, " rows"]


@overload
def tied_ranks(time: ArrayLike, start: None = None) -> Ranks: ...
@overload
def tied_ranks(time: ArrayLike, start: ArrayLike) -> tuple[Ranks, Ranks]: ...


def tied_ranks(time: ArrayLike, start: ArrayLike | None = None) -> Ranks | tuple[Ranks, Ranks]:
    """Turn concrete times of any size into int32 ranks, for the library's own arithmetic.

    Times that differ only by round-off share a rank. Users get theirs from `core/ranks.py`.

    Returns:
        The ranks of `time`; with `start`, the pair `(time_ranks, start_ranks)` on one scale.
    """
    parts = [np.asarray(part) for part in (time, start) if part is not None]
    pooled = parts[0].ravel() if start is None else np.concatenate(parts, axis=None)
    if pooled.dtype.kind not in "biufmM":
        raise TypeError(f"Times must be numbers, dates or durations, not {pooled.dtype}.")
    if np.isnan(pooled).any():
        raise ValueError("A missing time has no rank. Drop those rows, or fill them with any time.")
    found = ranks(pooled, differs)
    time_ranks = found[: parts[0].size].reshape(parts[0].shape)
    if start is None:
        return time_ranks
    return time_ranks, found[parts[0].size :].reshape(parts[1].shape)
