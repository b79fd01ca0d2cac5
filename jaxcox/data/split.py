"""`split`: cut follow-up into bands of time, or of time since an event."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import check_memory, counted
from jaxcox.data.columns import Column, precision_of, read_column
from jaxcox.data.tables import (
    Times,
    as_table,
    censor,
    column_of,
    in_precision,
    is_missing,
    no_event,
    with_gaps,
)
from jaxcox.round_off import snap
from jaxcox.times import tied_ranks

type Cuts = Float[np.ndarray, " cuts"]
type Bands = Int[np.ndarray, " rows"]


def _cuts(column: Column, since: str | None) -> Cuts:
    points = with_gaps("cuts", column)
    if np.isnan(points).any():
        raise ValueError("`cuts` has a missing value. Remove it.")
    if since is not None:
        if (points < 0).any():
            raise ValueError(
                f"A negative cut would mark the time before `{since}`, which is not known until "
                "later. Use cuts of 0 or more."
            )
        points = np.append(points, 0.0)
    if not len(points):
        raise ValueError("`cuts` is empty. Give at least one time.")
    points = np.sort(points)
    return points[np.diff(tied_ranks(points), prepend=-1) > 0]


def _labels(cuts: Cuts, since: str | None) -> Sequence[str]:
    shown = [f"{cut:.6g}" if abs(cut) < 1e5 else f"{cut:.15g}" for cut in cuts]
    if len(set(shown)) < len(shown):
        shown = [repr(cut) for cut in cuts.tolist()]
    inner = [f"{low} to {high}" for low, high in pairwise(shown)]
    return [f"up to {shown[0]}" if since is None else "before", *inner, f"over {shown[-1]}"]


def _bands(
    begin: Times, end: Times, origin: Times, cuts: Cuts, meet: Callable[[Times], Times]
) -> tuple[Bands, Bands]:
    """The first and the last band of each row. Band k ends at cut k."""
    known = ~np.isnan(begin + end + origin)
    first = np.searchsorted(cuts, begin - origin, "right") * known
    last = np.searchsorted(cuts, end - origin, "left") * known
    # A cut within round-off of a row's own start or stop would leave a row of no length.
    cut = np.flatnonzero(first < last)
    edges = (meet(origin[cut] + cuts[band]) for band in (first[cut], last[cut] - 1))
    ranks = tied_ranks(np.array([begin[cut], *edges, end[cut]]))
    first[cut] += ranks[1] <= ranks[0]
    last[cut] -= ranks[2] >= ranks[3]
    return np.minimum(first, last), last


def split(
    rows: Any,
    cuts: Any,
    since: str | None = None,
    *,
    start: str | float = "start",
    stop: str = "stop",
    event: str = "event",
    censored: Any = None,
    name: str | None = None,
) -> pd.DataFrame:
    """Cut (start, stop] rows at given times, and add a categorical column with each piece's band.

    Args:
        rows: A table of (start, stop] rows, such as `episodes` gives.
        cuts: The times to cut at.
        since: A column of times on the rows' own clock, such as `claim_time`. The cuts then count
            from its value. Until that time, or where it is missing, the band is "before".
        start: The column of start times; or one time, such as 0, to add a column `start`.
        stop: The column of stop times.
        event: The column of outcomes. Only a row's last piece keeps its value.
        censored: The outcome of the other pieces; by default 0 or False, if the column has that.
        name: Of the new column: by default `band`, or `claim_band` for `since="claim_time"`.
    """
    table = as_table(rows, "rows")
    if not isinstance(start, str):
        if "start" in table.columns:
            raise ValueError("The rows have a column `start`, so `start=` cannot be one time.")
        table, start = table.assign(start=start or 0), "start"
    for role, label in (("stop", stop), ("event", event), ("start", start)):
        if label == role and label not in table.columns:
            zero = ", or pass `start=0` if follow-up begins at 0" if role == "start" else ""
            raise ValueError(f"The rows have no column `{role}`. Name it with `{role}=`{zero}.")
    times = {label: read_column(column_of(table, label), label) for label in (start, stop)}
    begin, end = (with_gaps(label, times[label]) for label in (start, stop))
    censored = no_event(column_of(table, event), censored)
    if backwards := int(np.sum(begin > end)):
        raise ValueError(
            f"`{start}` is later than `{stop}` in {counted(backwards, 'row')}. Correct them."
        )
    if since is not None and {since, f"{since}_count", f"{since}_time"} <= set(table.columns):
        since = f"{since}_time"  # the name of an event stands for the time of the latest one
    name = name or ("band" if since is None else f"{str(since).removesuffix('_time')}_band")
    if name in table.columns:
        raise ValueError(f"The rows have a column `{name}` already. Choose another with `name=`.")

    given = read_column([cuts] if pd.api.types.is_scalar(cuts) else cuts, "cuts")
    points, origin = _cuts(given, since), np.zeros(len(table))
    if since is not None:
        times[since] = read_column(column_of(table, since), since)
        origin = with_gaps(since, times[since])
    precision, grid = precision_of(times[start], times[stop]), np.union1d(begin, end)
    coarsest = precision_of(given, *times.values())

    def meet(edges: Times) -> Times:
        """Every row is cut at the very time at which others end, if that is the cut's."""
        met = snap(edges, grid, coarsest)
        return np.where(np.isin(met, grid), met, met.astype(precision))

    first, last = _bands(begin, end, origin, points, meet)
    pieces = last - first + 1
    total = int(pieces.sum())
    check_memory(total * (table.shape[1] + 8), counted(total, "row"), "Use fewer cuts.")
    row = np.repeat(np.arange(len(table)), pieces)
    band = np.arange(total) - (np.cumsum(pieces) - pieces - first)[row]
    is_first, is_last = band == first[row], band == last[row]
    stops = end[row]
    stops[~is_last] = meet(origin[row[~is_last]] + points[band[~is_last]])
    starts = np.where(is_first, begin[row], np.roll(stops, 1))

    result = table.take(row).copy(deep=False)
    result.index = pd.RangeIndex(total)
    result[start], result[stop] = in_precision(starts, stops, precision)
    # An unknown outcome stays unknown in every piece, so that a fit drops the row whole.
    result[event] = censor(result[event], ~is_last & ~is_missing(table[event])[row], censored)
    band[np.isnan(begin + end)[row]] = -1
    result[name] = pd.Categorical.from_codes(band, _labels(points, since))
    return result
