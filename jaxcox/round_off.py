"""When two times are the same but for round-off: within the data, and with a time asked for."""

import numpy as np
from jaxtyping import Bool, Float, Real
from numpy.typing import ArrayLike, DTypeLike

# A duration inherits the rounding error of the ages or dates that it was computed from, which
# can be far more than its own last bit. Such a gap is small beside the time itself, and also
# small either outright or beside the range of the times; a real gap is rarely both.
_GAP_PER_TIME = 1e-9
_GAP_OUTRIGHT = 2e-11
_GAP_PER_RANGE = 2e-13


def _finite(ordered: Real[np.ndarray, " n"]) -> Real[np.ndarray, " finite"]:
    return ordered[np.searchsorted(ordered, -np.inf, "right") : np.searchsorted(ordered, np.inf)]


def _tied(
    earlier: Real[np.ndarray, " n"], later: Real[np.ndarray, " n"], scale: Real[np.ndarray, " m"]
) -> Bool[np.ndarray, " n"]:
    """Whether each pair is equal but for round-off, among the sorted, finite times of `scale`."""
    tied = earlier == later
    if len(scale) == 0:
        return tied
    low, high = float(scale[0]), float(scale[-1])
    last_bits = 2 * np.spacing(max(abs(low), abs(high)))
    widest = max(_GAP_OUTRIGHT, _GAP_PER_RANGE * (high - low), last_bits)
    with np.errstate(invalid="ignore"):  # inf - inf
        close = np.flatnonzero(~tied & (later - earlier <= widest))
    a, b = earlier[close].astype(float), later[close].astype(float)
    size = np.maximum(np.abs(a), np.abs(b))
    whole = (a == np.rint(a)) & (b == np.rint(b))
    # 0.1 + 0.2 - 0.3 is zero, though no gap is small beside zero.
    rounded_zero = (a * b <= 0) & (size <= _GAP_OUTRIGHT) & (size <= _GAP_PER_RANGE * (high - low))
    if rounded_zero.any():
        beyond = np.abs(scale[np.abs(scale) > _GAP_OUTRIGHT])
        rounded_zero &= size <= 1e-6 * beyond.min(initial=np.inf)
    tied[close] = ~whole & ((b - a <= _GAP_PER_TIME * size) | rounded_zero)
    return tied


def differs(ordered: Real[np.ndarray, " n"]) -> Bool[np.ndarray, " n-1"]:
    """Whether each sorted time differs from the next by more than round-off."""
    if ordered.dtype.kind != "f":
        return np.asarray(ordered[:-1] != ordered[1:])
    return ~_tied(ordered[:-1], ordered[1:], _finite(ordered))


def same_time(
    a: np.ndarray, b: np.ndarray, grid: Real[np.ndarray, " n"], precision: DTypeLike = np.float64
) -> Bool[np.ndarray, "*shape"]:
    """Whether `a` is the data's time `b`, but for round-off among the sorted times of `grid`.

    `precision` is the dtype in which the data's times were given: float32 holds 0.1 as
    0.10000000149, and 0.1 is that time.
    """
    low, high = np.minimum(a, b), np.maximum(a, b)
    same = _tied(low.ravel(), high.ravel(), _finite(grid)).reshape(low.shape)
    if np.dtype(precision) in (np.float16, np.float32):
        with np.errstate(invalid="ignore", over="ignore"):
            # A whole last bit, since `given + time` holds the rounding errors of two times.
            same |= high - low < np.spacing(np.abs(b).astype(precision))
    return same


def snap(
    times: ArrayLike, grid: Real[np.ndarray, " n"], precision: DTypeLike = np.float64
) -> Float[np.ndarray, "*shape"]:
    """`times`, each moved onto the nearest time of the sorted `grid` if that is the `same_time`.

    Plain comparisons with the grid are then right.
    """
    asked, grid = np.asarray(times, float), _finite(np.asarray(grid, float))
    if len(grid) == 0:
        return asked
    flat = asked.ravel()
    after = np.searchsorted(grid, flat)
    below, above = grid[(after - 1).clip(0)], grid[after.clip(max=len(grid) - 1)]
    nearest = np.where(flat - below <= above - flat, below, above)
    return np.where(same_time(flat, nearest, grid, precision), nearest, flat).reshape(asked.shape)


def coarsest(precision: str, *times: ArrayLike | None) -> str:
    """The coarser of the data's `precision` and the dtypes of some times that were asked for."""
    found = {precision, *(np.asarray(part).dtype.name for part in times)}
    return min(found & {"float16", "float32"}, default="float64")
