"""The mix of states from which state probabilities start."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import listing
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design


def _strata(design: Design) -> Int[np.ndarray, " rows"]:
    return (
        np.zeros(len(design.follow_up.event), np.intp) if design.strata is None else design.strata
    )


def opening_rows(design: Design, first: Mask) -> Mask:
    """The rows that show each stratum's mix of states before any transition.

    They are the subjects' `first` rows, if those all begin together. Otherwise, as in R, they are
    the rows at risk at the stratum's first transition.
    """
    follow_up, strata = design.follow_up, _strata(design)
    start, stop = follow_up.start_rank, follow_up.time_rank
    if start is None:
        return first

    def earliest(ranks: np.ndarray, rows: Mask) -> np.ndarray:
        least = np.full(strata.max() + 1, stop.max() + 1)
        np.minimum.at(least, strata[rows], ranks[rows])
        return np.asarray(least[strata])

    opening = start == earliest(start, np.ones_like(first))
    moved = earliest(stop, follow_up.event)
    staggered = (np.bincount(strata, first != opening) > 0)[strata] & (moved <= stop.max())
    return np.where(staggered, (start < moved) & (moved <= stop), opening)


def rows_at(design: Design, time: float) -> Mask:
    """The rows at risk just after `time`."""
    follow_up = design.follow_up
    time, values = float(follow_up.snap(time)), follow_up.values
    begun = True if follow_up.start_rank is None else values[follow_up.start_rank] <= time
    return np.asarray(begun & (values[follow_up.time_rank] > time))


def state_shares(
    design: Design,
    states: Int[np.ndarray, " rows"],
    count: int,
    rows: Mask,
    weights: Float[np.ndarray, " rows"],
) -> Float[np.ndarray, "strata states"]:
    """The share of each of `count` states among the `rows` of a stratum; NaN if it has none."""
    strata, rows = _strata(design), rows & (states >= 0)
    cells = strata[rows] * count + states[rows]
    totals = np.bincount(cells, weights[rows], (strata.max() + 1) * count).reshape(-1, count)
    with np.errstate(invalid="ignore"):
        return np.asarray(totals / totals.sum(axis=1, keepdims=True))


def given_mix(initial: Any, states: pd.Index) -> Float[np.ndarray, " states"]:
    labels = states.tolist()
    if isinstance(initial, Mapping | pd.Series) or np.ndim(initial) == 0:
        given = dict(initial) if isinstance(initial, Mapping | pd.Series) else {initial: 1}
        if unknown := [state for state in given if state not in labels]:
            raise ValueError(f"There is no state {listing(unknown)}, only {listing(labels, 12)}.")
        initial = [given.get(state, 0) for state in labels]
    shares = np.asarray(initial)
    proper = shares.shape == (len(labels),) and shares.dtype.kind in "iuf"
    if not (proper and np.all(shares >= 0) and abs(shares.sum() - 1) < 1e-6):
        raise ValueError(
            "`initial` must be a state, the name of a column of states, or probabilities that sum "
            f"to 1, by state or in the order {listing(labels, 12)}."
        )
    return np.asarray(shares / shares.sum(), float)


def given_by_row(new: Any, start: Any, initial: Any, states: pd.Index) -> dict[str, Any]:
    """Those of `start` and `initial` that have a value for each new row."""
    extras = {"start": start} if isinstance(start, str) or np.ndim(start) > 0 else {}
    columns = list(new if isinstance(new, Mapping) else getattr(new, "columns", ()))
    if isinstance(initial, str) and initial not in states.tolist() and initial in columns:
        extras["initial"] = initial
    return extras
