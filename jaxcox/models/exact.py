"""`ties="exact"`: the tied risk sets of an arranged sample, and what they cannot serve."""

import numpy as np

from jaxcox.checks import check_memory
from jaxcox.core.exact import TiedSets, solve_exact
from jaxcox.core.indexing import AnyArray, Index, owners, padded_size
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Solution, solve_centred
from jaxcox.data.design import Design
from jaxcox.models.sample import SMALLEST_ROWS, Sample
from jaxcox.ordering import argsort

_CELLS_PER_TERM = 4  # the recursion keeps its sums, with their derivatives, for the way back
_CELLS_PER_ENTRY = 24


def refuse_exact(what: str) -> ValueError:
    return ValueError(f"`ties='exact'` cannot serve {what}. Use `ties='efron'`.")


def check_exact(design: Design, robust: bool) -> None:
    if design.weights is not None and np.any(design.weights != 1):
        raise refuse_exact("`weights` other than 0 and 1 (frequencies can go in `counts`)")
    if robust:
        raise refuse_exact(
            "a robust variance, which `cluster`, an `id` with several events or `robust=True` "
            "asks for (`robust=False` gives the model-based one)"
        )


def _check_size(entries: float, most: float) -> None:
    check_memory(
        entries * (_CELLS_PER_TERM * most + _CELLS_PER_ENTRY),
        f"`ties='exact'` for up to {most:,.0f} tied events among {entries:,.0f} rows at risk",
        "Use `ties='efron'`, or `fit_discrete` if time really comes in periods.",
    )


def _entries(
    risk: RiskSets, counts: np.ndarray, tied: Index, most: float
) -> tuple[Index, Index, Index]:
    """The rows that tied sets need, in order, with the first set and the run that each is in."""
    point = np.asarray(risk.point)
    first = np.searchsorted(tied, point)
    if risk.last is None:
        # A stratum's risk sets are nested, so one run serves them all.
        stratum = np.cumsum(np.asarray(risk.tracks[0].restart))
        run_of_set = np.append(stratum[tied], -1)
        sets = run_of_set[first] == stratum[point]
    else:
        run_of_set = np.arange(len(tied))
        sets = (np.searchsorted(tied, risk.last, "right") - first).clip(0)
    _check_size(float(np.sum(counts * sets)), most)
    sizes = (counts * sets).astype(np.int64)
    ends = np.cumsum(sizes)
    rows = owners(ends, int(ends[-1]))
    own = first[rows] + (ends[rows] - 1 - np.arange(len(rows))) % sets[rows]
    order = argsort(own)
    return rows[order], own[order], run_of_set[own[order]]


def tied_sets(risk: RiskSets, counts: np.ndarray) -> TiedSets | None:
    """None if no events tie."""
    events = np.bincount(risk.point, counts * risk.event, risk.points)
    tied, most = np.flatnonzero(events > 1), events.max()
    if len(tied) == 0:
        return None
    rows, own, runs = _entries(risk, counts, tied, most)
    entries, sets = padded_size(len(rows), SMALLEST_ROWS), padded_size(len(tied), 256)
    levels = padded_size(int(most), 8) if entries <= 4 * SMALLEST_ROWS else int(most)

    def padded(values: AnyArray, size: int) -> Index:
        return np.pad(values, (0, size - len(values))).astype(np.int32)

    return TiedSets(
        padded(rows, entries),
        padded(np.diff(runs, prepend=-1), entries) > 0,
        padded(np.cumsum(np.bincount(own)) - 1, sets),
        padded(events[tied], sets),
        np.arange(1, levels + 1, dtype=np.int32),
        events <= 1,
    )


def solve_with_exact_ties(
    sample: Sample, init: AnyArray, cov: AnyArray, max_steps: int
) -> Solution:
    """The sample has Breslow's risk sets, and counts as its weights."""
    sets = tied_sets(sample.risk, np.asarray(sample.problem.weights))
    if sets is None:  # all methods agree, as in matched sets with one case
        return sample.search(solve_centred, init, cov, max_steps=max_steps)
    cells = len(sets.rows) * len(sets.levels)
    return sample.search(solve_exact, sets, init, cov, max_steps=max_steps, cells=cells)
