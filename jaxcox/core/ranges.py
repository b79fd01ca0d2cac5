"""Ranges of points, cut so that sums over them need additions alone.

Adding a (start, stop] row to a running sum when it enters and subtracting it when it leaves
cancels: one large risk wipes out the others. Instead a row's range is cut into pieces that run to
the edge of an aligned block, so that each piece is a cell of a running sum that restarts with the
block. There are four tracks of cells:

- heads: from a row's first point to the end of that block;
- tails: from its last point back to the start of that block;
- middles: the whole blocks between, cut at their highest power-of-two boundary into two pieces
  that run towards it, with a layer of cells for each level of boundary;
- singles: each point of a range that lies within one block.
"""

from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.indexing import AnyArray, Index, cumsum, namespace, owners, padded_size

# Large blocks leave few middles but many singles, whose number only concrete data can tell.
_SMALL_BLOCK = 4
_LARGE_BLOCK = 32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Track:
    """Cells that rows are added to. A row then counts in each cell up to the next restart."""

    cells: tuple[Int[AnyArray, " entries"], ...]  # the last cell takes the entries not in use
    restart: Bool[AnyArray, " cells"] | None  # None: an entry counts in its own cell alone
    rows: Int[AnyArray, " entries"] | None = None  # None: an entry for each row


class Room(NamedTuple):
    """Sizes that compact risk sets keep where they can, so that several share a compilation."""

    points: int = 0
    steps: int = 0
    block: int = _LARGE_BLOCK
    singles: int = 0


def _middle_shape(points: int, block: int) -> tuple[int, int]:
    levels = (-(-points // block) - 1).bit_length()
    return levels + 1, 1 << levels


def _middle_cell(level: Index, position: Index, width: int) -> Index:
    """Pieces right of a boundary run leftwards, so their half of the layer is stored reversed."""
    half = (1 << level) >> 1
    return level * width + (position ^ namespace(position).where(position & half > 0, half - 1, 0))


def _middles(low: Index, high: Index, points: int, block: int) -> Track:
    xp = namespace(low, high)
    levels, width = _middle_shape(points, block)
    # The exponent of a float32 is the bit length, once the bit that could round it up is cleared.
    differing = low ^ high
    level = xp.frexp((differing & ~(differing >> 1)).astype(xp.float32))[1]
    cells = (
        xp.where(low <= high, _middle_cell(level, low, width), levels * width),
        xp.where(low < high, _middle_cell(level, high, width), levels * width),
    )
    run = xp.maximum((1 << xp.arange(levels, dtype=xp.int32)) >> 1, 1)
    restart = xp.arange(width, dtype=xp.int32)[None, :] & (run[:, None] - 1) == 0
    return Track(cells, xp.append(restart.ravel(), xp.ones(1, bool)))


def _singles(first: Index, lengths: Index, points: int, capacity: int) -> Track:
    xp = namespace(first, lengths)
    ends = cumsum(lengths)
    rows, entry = owners(ends, capacity), xp.arange(capacity, dtype=xp.int32)
    cells = first[rows] + lengths[rows] + entry - ends[rows]
    return Track((xp.where(entry < ends[-1], cells, points),), None, rows)


def cut_ranges(
    first: Index, last: Index, points: int, room: Room | None
) -> tuple[tuple[Track, ...], int]:
    """The tracks for ranges first..last (empty where last < first), and their block size."""
    xp = namespace(first, last)
    for block in (room.block, _SMALL_BLOCK) if room else (_SMALL_BLOCK,):
        low, high = first // block + 1, last // block - 1
        spans = high - low >= -1
        lengths = xp.where(spans, 0, last - first + 1).clip(0)
        capacity = block * len(first)
        if room:
            capacity = padded_size(int(lengths.sum(dtype=np.int64)), len(first) // 32)
            capacity = max(capacity, room.singles)
            if capacity <= 2 * len(first):
                break
    restart = xp.arange(points + 1, dtype=xp.int32) % block == 0
    restart |= xp.arange(points + 1, dtype=xp.int32) == points
    heads = Track((xp.where(spans, first, points),), restart)
    tails = Track((xp.where(spans, points - 1 - last, points),), restart[::-1])
    tracks = heads, tails, _middles(low, high, points, block)
    return (*tracks, _singles(first, lengths, points, capacity)), block


def middle_layers(cells: Float[Array, " cells"], points: int, block: int) -> Array:
    """The middles' cells as levels x blocks."""
    levels, width = _middle_shape(points, block)
    level, position = jnp.indices((levels, -(-points // block)), jnp.int32)
    return cells[_middle_cell(level, position, width)]


def by_point(
    heads: Array, tails: Array, blocks: Array, singles: Array, block: int
) -> tuple[Float[Array, " points"], ...]:
    """Line up the tracks, once the middles' layers have been reduced to a value a block."""
    points = len(heads) - 1
    return heads[:-1], tails[:-1][::-1], jnp.repeat(blocks, block)[:points], singles[:-1]
