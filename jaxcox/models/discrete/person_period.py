"""`person_period`: survival data as a table for binary regression."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_memory, counted, listing
from jaxcox.data.design import build_design, caller_scope, row_keywords
from jaxcox.data.formula import Needs
from jaxcox.data.intervals import Intervals, Partial, cut_follow_up
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn

_WORKING_COLUMNS = 3  # the indices that a table is made from


def check_table(intervals: Intervals, columns: int) -> None:
    check_memory(
        float(intervals.size) * (columns + _WORKING_COLUMNS),
        f"A person-period table of {counted(intervals.size, 'row')} and {columns:,} columns",
        "Use fewer `cuts`, or `fit_discrete` without a classifier, which needs no table.",
    )


def person_period(
    outcome: str | Surv,
    data: Any = None,
    *,
    cuts: Any = None,
    dummies: bool = False,
    partial: Partial = "share",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
) -> pd.DataFrame:
    """A row for each subject and each interval in which it is at risk.

    Args:
        outcome, data, cuts, partial: As in `fit_discrete`.
        dummies: Add the 0/1 columns `interval_1`, `interval_2` and so on.
        id: The subject of each row, which joins (start, stop] rows into one history.
        weights, counts, strata, cluster, offset: A column name or an array, to carry along.

    Returns:
        The columns `id` (by default the row's label in `data`, or its position if labels repeat),
        `interval` (numbered from 1), its `start` and `stop`, `event`, and the model's columns at
        the start of the interval; then `weights`, which is the row's share of the interval times
        any weight given; and `counts`, `offset`, `stratum` and `cluster`, where they were given.
        `attrs["notes"]` says what was left out.
    """
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    needs = Needs(wide=True, events=False)
    design, blocks = build_design(outcome, data, keywords, caller_scope(), needs)
    intervals = cut_follow_up(design, cuts, partial)
    ends, encoder = intervals.cuts, design.encoder

    carried: dict[str, Any] = {"weights": design.weights, "counts": design.counts}
    if partial == "share" and design.weights is None:
        carried["weights"] = np.ones(len(intervals.stop))
    carried["offset"] = design.offset
    if encoder.strata:
        carried["stratum"] = encoder.strata.labels.to_flat_index().take(design.strata)
    if design.cluster:
        carried["cluster"] = design.cluster.labels.take(design.cluster.codes)
    carried = {name: values for name, values in carried.items() if values is not None}
    flags = [f"interval_{k}" for k in range(1, len(ends))] if dummies else []
    names = ["id", "interval", "start", "stop", "event", *encoder.names, *carried, *flags]
    if twice := [name for name, uses in Counter(names).items() if uses > 1]:
        raise ValueError(f"The table has a column {listing(twice)} of its own. Rename yours.")
    check_table(intervals, len(names))
    for note in (*design.dropped, *intervals.doubts):
        warn(DataWarning(note))

    row, number, event = intervals.expand()
    # Labels that repeat would join different subjects.
    labels = design.index if design.index.is_unique else pd.RangeIndex(len(design.index))
    subjects = labels[design.kept].to_flat_index()
    if design.id:
        subjects = design.id.labels.take(design.id.codes)
        order = np.lexsort((number, design.id.codes[row]))
        row, number, event = row[order], number[order], event[order]
    columns = [subjects.take(row), number, ends[number - 1], ends[number], event]
    columns += [column.astype(float).take(row) for block in blocks for column in block.T]
    carried = {name: values.take(row) for name, values in carried.items()}
    if partial == "share":
        carried["weights"] *= intervals.shares(row, number)
    columns += carried.values()
    columns += [(number == k + 1).astype(np.int8) for k in range(len(flags))]
    table = pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    table.attrs["notes"] = (*design.absent, *design.dropped, *intervals.notes, *intervals.doubts)
    return table
