"""What a caller asks curves for, and the event times at which those can drop."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import listing
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.data.encoder import NewRows
from jaxcox.data.outcome import check_no_overlap
from jaxcox.data.values import as_codes, as_numbers
from jaxcox.inference.curves import read_times
from jaxcox.inference.steps import Times
from jaxcox.models.sample import Sample
from jaxcox.round_off import snap
from jaxcox.times import tied_ranks


class EventTimes(NamedTuple):
    """The distinct event times, by stratum and then forwards in time."""

    times: Times
    points: Int[np.ndarray, " times"]  # in the sample's risk sets
    bounds: Int[np.ndarray, " strata+1"]  # where each stratum's begin
    ends: Float[np.ndarray, " strata"]  # of follow-up


class PathRows(NamedTuple):
    """In this `order`, the rows from one of `bounds` to the next make one curve."""

    order: Int[np.ndarray, " rows"]
    bounds: Int[np.ndarray, " curves+1"]
    start: Float[np.ndarray, " rows"]
    stop: Float[np.ndarray, " rows"]
    origin: Float[np.ndarray, " curves"] | None

    def on_grid(self, grid: Times, precision: str) -> PathRows:
        """With its times on the data's own."""
        start, stop = (snap(times, grid, precision) for times in (self.start, self.stop))
        origin = None if self.origin is None else snap(self.origin, grid, precision)
        return self._replace(start=start, stop=stop, origin=origin)

    def since_origin(self) -> PathRows:
        """With no row starting before its curve's origin."""
        if self.origin is None:
            return self
        return self._replace(start=np.maximum(self.start, self.origin.repeat(np.diff(self.bounds))))


def whole_paths(count: int, origin: Times | None = None) -> PathRows:
    """A curve for each row, which always holds."""
    forever = np.full(count, np.inf)
    return PathRows(np.arange(count), np.arange(count + 1), -forever, forever, origin)


class Request(NamedTuple):
    rows: NewRows
    index: pd.Index  # of the curves
    kept: Mask | None
    paths: PathRows | None  # None: a curve a row, from the beginning


def event_times(design: Design, sample: Sample) -> EventTimes:
    follow_up = design.follow_up
    strata = np.zeros(len(follow_up.time), np.intp) if design.strata is None else design.strata
    ends = np.full(strata.max() + 1, -np.inf)
    np.maximum.at(ends, strata, follow_up.time.astype(float))
    row = np.full(sample.risk.points, -1)
    row[sample.risk.point[sample.risk.event]] = sample.order[sample.risk.event]
    points = np.flatnonzero(row >= 0)[::-1]
    own = strata[row[points]]
    order = np.argsort(own, kind="stable")
    points, bounds = points[order], np.searchsorted(own[order], np.arange(len(ends) + 1))
    ranks = follow_up.time_rank[row[points]]
    return EventTimes(follow_up.values[ranks], points, bounds, ends)


def encode_with_strata(design: Design, new: Any, **keywords: Any) -> NewRows:
    rows, strata = design.encoder.encode(new, **keywords), design.encoder.strata
    if strata and rows.strata is None:
        names = [name for factor in strata.factors for name in factor.expression.inputs]
        remedy = "Pass `strata=`" if design.encoder.arguments & set(names) else "Add it to them"
        raise ValueError(f"Curves need the stratum of the new rows, {listing(names)}. {remedy}.")
    return rows


def each_stratum(design: Design) -> NewRows:
    encoder = design.encoder
    if encoder.names or encoder.offsets:
        raise ValueError("Pass the rows that you want curves for, as in `survival(new, times)`.")
    index = encoder.strata.labels if encoder.strata else pd.Index(["all"])
    count = len(index)
    return NewRows(index, np.ones(count, bool), [], np.zeros(count), np.arange(count), {})


def _subjects(rows: NewRows, origin: np.ndarray | None) -> Request:
    if not rows.kept.all():
        raise ValueError(
            f"A path cannot skip rows, but those at index {listing(rows.index[~rows.kept][:3])} "
            "miss a value. Fill them, or drop their subjects."
        )
    start, stop = (as_numbers(name, rows.extras[name]).astype(float) for name in ("start", "stop"))
    if np.any(start > stop):
        raise ValueError(
            f"Rows end before they start, at index {listing(rows.index[start > stop])}."
        )
    subject, labels = as_codes(rows.extras["id"], ordered=False)
    stop_rank, start_rank = tied_ranks(stop, start)
    check_no_overlap("id", labels, subject, start_rank, stop_rank)
    order = np.lexsort((stop, subject))
    bounds = np.searchsorted(subject[order], np.arange(len(labels) + 1))
    if origin is not None:
        firsts = origin[order[bounds[:-1]]]
        if np.any(differs := origin != firsts[subject]):
            found = listing(labels[np.unique(subject[differs])])
            raise ValueError(
                f"`given` must be the same in all of a subject's rows, unlike {found}."
            )
        origin = firsts
    paths = PathRows(order, bounds, start[order], stop[order], origin)
    return Request(rows, labels.rename("id"), None, paths)


def curve_request(
    design: Design, new: Any, *, given: Any, id: Any, start: Any, stop: Any, **arrays: Any
) -> Request:
    """Read the arguments of `survival`. `arrays` are its `offset` and `strata`."""
    extras = {}
    by_row = isinstance(given, str) or np.ndim(given) > 0
    if by_row:
        extras["given"] = given
    if id is not None:
        own = design.span[0] is not None and not design.encoder.positional
        spans = zip(("start", "stop"), (start, stop), design.span, strict=True)
        extras |= {name: (part if own else name) if x is None else x for name, x, part in spans}
        extras["id"] = id
    elif start is not None or stop is not None:
        raise ValueError("`start=` and `stop=` describe a subject's path, and need `id=`.")
    if new is None and (extras or any(values is not None for values in arrays.values())):
        raise ValueError("These keywords describe new rows. Pass those too.")
    rows = (
        each_stratum(design) if new is None else encode_with_strata(design, new, **arrays, **extras)
    )

    count, origin = len(rows.offset), None
    if by_row:
        origin = as_numbers("given", rows.extras["given"]).astype(float)
    elif given is not None:
        origin = np.repeat(read_times(given, "given"), count)
    if id is not None:
        return _subjects(rows, origin)
    paths = whole_paths(count, origin) if origin is not None and count else None
    return Request(rows, rows.index, rows.kept, paths)
