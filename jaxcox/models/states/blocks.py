"""Coefficients and covariances of a sample in blocks."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
from jaxtyping import Float, Int

from jaxcox.checks import check_memory
from jaxcox.core.blocks import Blocks, block_sandwich, solve_blocks
from jaxcox.core.compiled import aligned, run
from jaxcox.core.indexing import AnyArray
from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.models.estimation import clusters
from jaxcox.models.sample import SMALLEST_ROWS, Sample

_REMEDY = "Merge states, or use fewer columns."


def find_blocks(
    sample: Sample, block: Int[np.ndarray, " rows"], places: Sequence[np.ndarray], p: int
) -> Blocks:
    """`block` follows the order of the design's rows and strata, and each has an event."""
    columns, risk = sample.problem.columns, sample.risk
    # Small models are padded to share a compilation.
    count = len(places) + (-len(places) % 4 if len(sample.order) <= 2 * SMALLEST_ROWS else 0)
    p = max(-(-p // 8) * 8, 16)
    check_memory(20.0 * p * p, f"{p:,} coefficients", _REMEDY)
    of_row = block.astype(np.int32)[sample.order]
    rows = np.searchsorted(of_row, np.arange(count + 1))
    points, reach = np.zeros(count + 1, int), np.zeros(p)
    table = np.full((count, len(columns)), p)
    for number, place in enumerate(places):
        own = slice(rows[number], rows[number + 1])
        points[number + 1 :] = risk.point[own][risk.event[own]].max() + 1
        table[number, : len(place)] = place
        values = columns[: len(place), own]
        reach[place] = np.max([reach[place], values.max(axis=1), -values.min(axis=1)], axis=0)
    return Blocks(of_row, rows, points, table, reach)


def estimate_blocks(sample: Sample, blocks: Blocks, max_steps: int) -> Solution:
    """The fit; with no steps, the likelihood and its derivatives at zero."""
    inverting = len(blocks.reach) ** 3 // 64
    return sample.search(solve_blocks, blocks, max_steps=max_steps, cells=inverting)


def robust_block_covariance(
    solution: Solution, sample: Sample, blocks: Blocks, design: Design
) -> Float[AnyArray, "p p"]:
    cluster, copies = clusters(sample, design)
    size = blocks.places.size
    check_memory(2.0 * size * (len(copies) + size), "The robust variance", _REMEDY)
    arguments = solution, sample.problem, sample.risk, blocks, cluster, copies
    return run(block_sandwich, *arguments, cells=sample.cells)


def spread_out(sample: Sample, blocks: Blocks) -> Sample:
    """The same likelihood as a plain sample, with a column for each coefficient."""
    p, rows = len(blocks.reach), len(sample.order)
    check_memory(4.0 * p * rows, f"A table of {p:,} coefficients by {rows:,} rows", _REMEDY)
    columns = aligned(p + 1, rows, allocate=np.zeros)
    for place, (begin, end) in zip(blocks.places, pairwise(blocks.rows), strict=True):
        columns[place, begin:end] = sample.problem.columns[:, begin:end]
    return replace(
        sample.changed(columns=columns[:p], penalty=np.zeros((p, p))), centre=np.zeros(p)
    )
