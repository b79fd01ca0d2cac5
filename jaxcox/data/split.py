"""`split`: cut follow-up into bands of time, or of time since an event."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import check_memory, counted, listing
from jaxcox.data.columns import read_column
from jaxcox.data.tables import Times, as_table, column_of, with_gaps
from jaxcox.times import rank_times

type Cuts = Float[np.ndarray, " cuts"]
type Bands = Int[np.ndarray, " rows"]


def _times(table: pd.DataFrame, name: str) -> Times:
    return with_gaps(name, read_column(column_of(table, name), name))


def _cuts(cuts: Any, since: str | None) -> Cuts:
    points = with_gaps(
        "cuts", read_column([cuts] if pd.api.types.is_scalar(cuts) else cuts, "cuts")
    )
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
    return points[np.diff(rank_times(points), prepend=-1) > 0]


def _labels(cuts: Cuts, since: str | None) -> Sequence[str]:
    shown = [f"{cut:.6g}" if abs(cut) < 1e5 else f"{cut:.15g}" for cut in cuts]
    if len(set(shown)) < len(shown):
        shown = [repr(cut) for cut in cuts.tolist()]
    inner = [f"{low} to {high}" for low, high in pairwise(shown)]
    return [f"up to {shown[0]}" if since is None else "before", *inner, f"over {shown[-1]}"]


def _bands(begin: Times, end: Times, origin: Times, cuts: Cuts) -> tuple[Bands, Bands]:
    """The first and the last band of each row. Band k ends at cut k."""
    known = ~np.isnan(begin + end + origin)
    first = np.searchsorted(cuts, begin - origin, "right") * known
    last = np.searchsorted(cuts, end - origin, "left") * known
    # A cut within round-off of a row's own start or stop would leave a row of no length.
    cut = np.flatnonzero(first < last)
    edges = origin[cut] + cuts[first[cut]], origin[cut] + cuts[last[cut] - 1]
    ranks = rank_times(np.array([begin[cut], *edges, end[cut]]))
    first[cut] += ranks[1] <= ranks[0]
    last[cut] -= ranks[2] >= ranks[3]
    return np.minimum(first, last), last


def _censor(status: pd.Series, last: np.ndarray, censored: Any) -> pd.Series:
    if censored is None:
        if read_column(status, str(status.name)).levels is not None and not status.isin([0]).any():
            raise ValueError(
                f"`{status.name}` holds labels ({listing(status.dropna().unique())}). Name the one "
                "that means no event, as in `censored='none'`."
            )
        censored = False if pd.api.types.infer_dtype(status) == "boolean" else 0
    if isinstance(status.dtype, pd.CategoricalDtype) and censored not in status.cat.categories:
        status = status.cat.add_categories([censored])
    # An unknown outcome stays unknown in every piece, so that a fit drops the row whole.
    return status.where(last | status.isna().to_numpy(), censored)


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
        censored: The outcome of the other pieces; by default 0 or False.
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
    begin, end, status = _times(table, start), _times(table, stop), column_of(table, event)
    if backwards := int(np.sum(begin > end)):
        raise ValueError(
            f"`{start}` is later than `{stop}` in {counted(backwards, 'row')}. Correct them."
        )
    if since is not None and {since, f"{since}_count", f"{since}_time"} <= set(table.columns):
        since = f"{since}_time"  # the name of an event stands for the time of the latest one
    name = name or ("band" if since is None else f"{str(since).removesuffix('_time')}_band")
    if name in table.columns:
        raise ValueError(f"The rows have a column `{name}` already. Choose another with `name=`.")

    points = _cuts(cuts, since)
    origin = np.zeros(len(table)) if since is None else _times(table, since)
    first, last = _bands(begin, end, origin, points)
    pieces = last - first + 1
    total = int(pieces.sum())
    check_memory(total * (table.shape[1] + 8), counted(total, "row"), "Use fewer cuts.")
    row = np.repeat(np.arange(len(table)), pieces)
    band = np.arange(total) - (np.cumsum(pieces) - pieces - first)[row]
    is_first, is_last = band == first[row], band == last[row]
    stops = np.where(is_last, end[row], origin[row] + points.take(band, mode="clip"))

    result = table.take(row).copy(deep=False)
    result.index = pd.RangeIndex(total)
    result[start], result[stop] = np.where(is_first, begin[row], np.roll(stops, 1)), stops
    result[event] = _censor(result[status.name], is_last, censored)
    band[np.isnan(begin + end)[row]] = -1
    result[name] = pd.Categorical.from_codes(band, _labels(points, since))
    return result
