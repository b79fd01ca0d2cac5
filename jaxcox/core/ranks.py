"""Ranks that a user passes in place of times. Their dtype marks them, since it outlasts `jit`."""

from typing import overload

import numpy as np
from jaxtyping import UInt32
from numpy.typing import ArrayLike

from jaxcox.core.indexing import AnyArray
from jaxcox.times import tied_ranks

type Ranks = UInt32[np.ndarray, " rows"]


@overload
def rank_times(time: ArrayLike, start: None = None) -> Ranks: ...
@overload
def rank_times(time: ArrayLike, start: ArrayLike) -> tuple[Ranks, Ranks]: ...


def rank_times(time: ArrayLike, start: ArrayLike | None = None) -> Ranks | tuple[Ranks, Ranks]:
    """Turn concrete times of any size into ranks, which survive `jax.jit` without x64.

    Times that differ only by round-off share a rank. The partial likelihood depends on the order
    of the times alone, so ranks give the same loss. They are uint32, by which the functions that
    need real times know them.

    Returns:
        The ranks of `time`; with `start`, the pair `(time_ranks, start_ranks)` on one scale.
    """
    if start is None:
        return tied_ranks(time).view(np.uint32)
    time_ranks, start_ranks = tied_ranks(time, start)
    return time_ranks.view(np.uint32), start_ranks.view(np.uint32)


def are_ranks(values: AnyArray) -> bool:
    return values.dtype == np.uint32


def check_same_scale(own: AnyArray, other: AnyArray, name: str) -> None:
    """Refuse to compare ranks with times. `other` is the argument `name`."""
    if are_ranks(own) != are_ranks(other):
        ranks, real = ("`time`", f"`{name}`") if are_ranks(own) else (f"`{name}`", "`time`")
        raise TypeError(
            f"{ranks} holds ranks (uint32, as from `rank_times`) but {real} does not, so they "
            f"cannot be compared. Pass real times for both, in another dtype, or rank them "
            f"together: `time, {name} = rank_times(time, {name})`."
        )
