"""The coefficients and covariance of a discrete-time regression."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcox.checks import check_memory, counted
from jaxcox.core.compiled import aligned, run, run_search
from jaxcox.core.discrete_solver import (
    Blocks,
    Regression,
    discrete_sandwich,
    expected_covariance,
    solve_discrete,
)
from jaxcox.core.indexing import padded_size
from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block, joined
from jaxcox.data.intervals import Intervals
from jaxcox.models.penalties import Ridge, ridge_strengths

_BLOCK_ROWS = 256


class Estimated(NamedTuple):
    solution: Solution  # of beta, with alpha profiled out
    null: Solution  # likewise, at beta = 0
    centre: Float[np.ndarray, " p"]
    alpha: Float[np.ndarray, " intervals"]  # at the centre
    cov: Float[np.ndarray, "intervals+p intervals+p"]  # robust, if that was asked for


def _stacked(values: np.ndarray, fill: Any = 0) -> Any:
    size = padded_size(-(-len(values) // _BLOCK_ROWS), 8) * _BLOCK_ROWS
    stacked = aligned(size, dtype=values.dtype)
    stacked[: len(values)], stacked[len(values) :] = values, fill
    return stacked.reshape(-1, _BLOCK_ROWS)


def _scaled_columns(
    blocks: Sequence[Block], present: np.ndarray, size: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Columns within -1 and 1, with their centre and scale. Other rows than `present` are 0."""
    p, rows = sum(block.shape[1] for block in blocks), len(present)
    x = aligned(size, max(8, -(-p // 4) * 4), allocate=np.zeros)
    own = x[:rows, :p]
    np.concatenate([np.empty((rows, 0)), *blocks], axis=1, out=own)
    some = np.flatnonzero(present)
    centre = np.median(own[some[:: -(-len(some) // 63)]], axis=0)
    own -= centre
    own[~present] = 0
    scale = np.maximum(own.max(axis=0), -own.min(axis=0))
    scale[scale == 0] = 1
    own /= scale
    return x, centre, scale


def _robust(model: Regression, design: Design, coef: np.ndarray, cov: Any, cells: int) -> Any:
    if (groups := design.units) is None:
        copies = _stacked(design.repeats, 1)
        return run(discrete_sandwich, model, coef, cov, None, copies, cells=cells)
    check_memory(
        3.0 * len(groups.labels) * len(coef),
        f"The scores of {counted(len(groups.labels), 'cluster')}",
        "Use fewer `cuts`, or `robust=False`.",
    )
    copies = design.unit_copies(padded_size(groups.size, 2048))
    cluster = _stacked(groups.codes.astype(np.int32))
    return run(discrete_sandwich, model, coef, cov, cluster, copies, cells=cells)


def estimate_discrete(
    design: Design,
    blocks: Sequence[Block],
    intervals: Intervals,
    link: str,
    robust: bool,
    penalty: Ridge | None,
    max_steps: int,
) -> Estimated:
    k, p, weights = len(intervals.cuts) - 1, len(design.encoder.names), design.case_weights
    check_memory(12.0 * (k + p) ** 2, f"A fit of {counted(k, 'interval')}", "Use fewer `cuts`.")
    at_risk, events = intervals.totals(None)
    used, width = (events > 0) & (events < at_risk), -(-k // 8) * 8
    passed = np.append(0, np.cumsum(used))
    present = passed[intervals.stop] > passed[intervals.start]

    offset = np.zeros(len(weights)) if design.offset is None else design.offset
    shift = float(np.median(offset[present]))
    by_row = weights, intervals.start, intervals.stop, intervals.event, intervals.share
    parts = [_stacked(values) for values in (offset - shift, *by_row)]
    x, centre, scale = _scaled_columns(blocks, present, parts[0].size)
    rows = Blocks(x.reshape(-1, _BLOCK_ROWS, x.shape[1]), *parts)
    model = Regression(rows, np.pad(used, (0, width - k)), link)
    cells, beta = rows.weights.size * width // 2, slice(width, width + p)

    ridge, init = np.zeros((2, width + x.shape[1]))
    if penalty is not None:
        columns = joined(blocks, len(weights)).T
        ridge[beta] = ridge_strengths(penalty, design, columns, design.repeats) / scale**2
    exposed, failed = (total[used] for total in intervals.totals(weights))
    hazard = (failed / exposed.clip(failed)).clip(max=1 - 1e-12)
    init[:k][used] = np.log(hazard / (1 - hazard) if link == "logit" else -np.log1p(-hazard))
    search = partial(run_search, solve_discrete, cells=cells, width=p)
    if design.offset is not None:
        bare = replace(model, blocks=rows._replace(x=np.zeros_like(rows.x)))
        init = search(bare, ridge, init, max_steps=MAX_STEPS).coef

    def solve(steps: int) -> tuple[Solution, Any, Any]:
        found: Any = search(model, ridge, init, max_steps=steps)
        coef, cov = found.coef if steps else init, found.inverse
        if link != "logit":  # where observed and expected information differ
            free = np.diag(cov) > 0
            cov = run(expected_covariance, model, ridge, coef, free, cells=cells)
        own, scales = cov[beta, beta], np.outer(scale, scale)
        information = np.linalg.pinv(own, hermitian=True) - np.diag(ridge[beta])
        solution = Solution(
            coef[beta] / scale,
            information * scales,
            own / scales,
            -found.gradient[beta] * scale,
            np.sum(ridge * coef**2) / 2 - found.value,
            found.steps,
            found.converged,
            found.aliased[beta],
            found.diverged[beta],
        )
        return solution, coef, cov

    solution, coef, cov = solve(max_steps)
    if robust:
        cov = _robust(model, design, coef, cov, cells)
    chosen, units = np.r_[:k, beta], np.append(np.ones(k), scale)
    limits = np.select([at_risk == 0, events == 0], [np.nan, -np.inf], np.inf)
    alpha = np.where(used, coef[:k] - shift, limits)
    cov = cov[np.ix_(chosen, chosen)] / np.outer(units, units)
    return Estimated(solution, solve(0)[0], centre, alpha, cov)
