"""Predictions in any form, lined up with the outcome's rows and with the times asked for."""

from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Frame, Mask, read_column
from jaxcox.data.design import Design
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.bands import Bands
from jaxcox.inference.curves import Curves, read_times
from jaxcox.inference.incidence import Incidence
from jaxcox.inference.states import ByState
from jaxcox.inference.steps import Times
from jaxcox.metrics.inputs import Outcome, precision_of
from jaxcox.round_off import snap

type Values = Float[np.ndarray, "rows columns"]


@dataclass(frozen=True)
class Table:
    """Predictions as they were given."""

    name: str
    values: Values
    index: pd.Index | None
    columns: pd.Index | None  # None where they are only numbered
    is_survival: bool = False  # whether they came as curves, and so are known to be
    present: Mask | None = None  # the rows that curves have a curve for, even if it is all NaN
    is_series: bool = False  # whether `columns` is only a series' name


def _numbers(name: str, values: Any) -> Float[np.ndarray, " rows"]:
    column = read_column(values, name)
    if column.levels is not None or column.values.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` must hold numbers.")
    return np.where(False if column.missing is None else column.missing, np.nan, column.values)


def _column_labels(columns: Any) -> pd.Index | None:
    """A frame from polars or from a file has its times as text."""
    labels = pd.Index(columns)
    if labels.inferred_type in ("string", "mixed-integer-float", "integer", "floating"):
        numbers = pd.to_numeric(labels, errors="coerce")
        labels = labels if numbers.hasnans else numbers
    numbered = labels.dtype.kind == "i" and np.array_equal(labels, np.arange(len(labels)))
    return None if numbered and labels.name != "time" else labels


def _time_in_name(series: Any) -> pd.Index | None:
    """A column taken from a frame keeps its label. A small integer may be a mere position."""
    if not nw.dependencies.is_into_series(series):
        return None
    labels = _column_labels([getattr(series, "name", None)])
    if labels is None or labels.dtype.kind not in "iufm":
        return None
    return None if labels.dtype.kind in "iu" and labels[0] < 10 else labels


def _read(given: Any, name: str, data: Frame | None) -> Table:
    if isinstance(given, Incidence) or (isinstance(given, Bands) and given.of_incidence):
        raise TypeError(
            f"`{name}` holds one cause's incidences, not survival curves, and the metrics would "
            "count competing events as censored. Score a model of the time to any event."
        )
    if isinstance(given, ByState):
        raise TypeError(
            f"`{name}` holds the probabilities of several states, but the metrics judge the time "
            "to one event. For the time to any, pass the probability of the first state, "
            "`.estimate[:, :, 0]`, with its `times`."
        )
    if isinstance(given, Curves | Bands):
        table = replace(_read(given.estimate, name, data), is_survival=True)
        if isinstance(given, Curves):
            kept = np.ones(len(given.index), bool) if given.kept is None else given.kept
            table = replace(table, present=kept)
        return table
    if isinstance(given, str) and data is not None:
        return Table(given, _numbers(given, data.read(given).series())[:, None], None, None)

    index = given.index if isinstance(given, pd.Series | pd.DataFrame) else None
    columns = None
    if isinstance(given, pd.DataFrame):
        columns, parts = _column_labels(given.columns), [part for _, part in given.items()]
    elif nw.dependencies.is_into_dataframe(given):
        frame = nw.from_native(given, eager_only=True)
        columns = _column_labels(frame.columns)
        parts = [part.to_native() for part in frame.iter_columns()]
    elif np.ndim(given) in (1, 2):
        parts = [given] if np.ndim(given) == 1 else list(np.asanyarray(given).T)
    else:
        found = f"{np.ndim(given)} axes" if np.ndim(given) else f"a {type(given).__name__}"
        raise ValueError(
            f"`{name}` must hold predictions, a row for each row of the outcome, not {found}."
        )
    if not parts:
        raise ValueError(f"`{name}` has no columns.")
    values = np.array([_numbers(name, part) for part in parts], float).T
    if (label := _time_in_name(given)) is not None:
        return Table(name, values, index, label, is_series=True)
    return Table(name, values, index, columns)


def read_table(given: Any, name: str, outcome: Outcome, times: Any = None) -> Table:
    """One that has a row a time is refused here, since every later check would mislead about it."""
    table = _read(given, name, outcome.frame)
    (height, width), rows = table.values.shape, len(outcome.design.index)
    labelled = table.index is not None and table.index.name == "time"
    by_times = height != rows and (times is None or height == np.size(times))
    if (labelled and height != rows) or ((labelled or by_times) and width == rows > 1):
        raise ValueError(
            f"`{table.name}` has a row for each time ({height:,} x {width:,}), but needs a row for "
            f"each of the outcome's {rows:,} rows and a column for each time. Transpose it: `.T`."
        )
    return table


def own_times(table: Table) -> Times | None:
    """The times that the columns are labelled with."""
    if table.columns is None or table.columns.dtype.kind not in "iufm":
        return None
    return read_times(table.columns, "the predictions' columns")


def choose_times(
    table: Table, times: Any, name: str, constant: bool = False
) -> tuple[Times, Int[np.ndarray, " columns"]]:
    """The times to score at, and the column of each. Labelled columns are found by label.

    With `constant`, one column without a time, or a series, may serve for all.
    """
    own, width = own_times(table), table.values.shape[1]
    if times is None:
        if own is None:
            labels = "" if table.columns is None else f" Its labels are {listing(table.columns)}."
            raise TypeError(
                f"Pass `{name}`: the time that each column of `{table.name}` is for.{labels}"
            )
        return own, np.arange(width)
    if len(asked := read_times(times, name)) == 0:
        raise ValueError(f"`{name}` is empty.")
    if own is None or (constant and table.is_series):
        if width != len(asked) and not (constant and width == 1):
            raise ValueError(
                f"`{table.name}` must have a column for each of the {len(asked):,} `{name}`, but "
                f"has {width:,}."
            )
        return asked, np.arange(width)
    met = snap(asked, np.sort(own), precision_of(times, table.columns))
    if len(unknown := asked[~np.isin(met, own)]):
        raise ValueError(
            f"The predictions have no column for time {unknown[0]:g}. Predict at the same "
            "`times`, or go by position with `.to_numpy()`."
        )
    return asked, np.argmax(own == met[:, None], axis=1)


def _by_subject(table: Table, outcome: Outcome) -> Int[np.ndarray, " rows"] | None:
    """Where the prediction of each row's subject is, if they are on an index of subjects."""
    index, design = table.index, outcome.design
    if index is None or index.name is None or not index.is_unique:
        return None
    if index.name == design.index.name and index.equals(design.index):
        return None
    if (labels := outcome.labels(index.name)) is None:
        return None
    if ((found := index.get_indexer(labels)) < 0).any():
        absent = listing(labels[found < 0].unique())
        raise ValueError(f"`{table.name}` has no prediction for `{labels.name}` {absent}.")
    return found


def _by_row(table: Table, outcome: Outcome) -> Int[np.ndarray, " rows"]:
    """By label if both sides have labels, and else by position."""
    index, design = table.index, outcome.design
    height, rows = len(table.values), len(design.index)
    if index is None or not outcome.labelled or index.equals(design.index):
        if height != rows:
            raise ValueError(
                f"`{table.name}` has {height:,} values, but the data has {rows:,} rows."
            )
        return np.flatnonzero(design.kept)
    used = design.index[design.kept]
    if not (index.is_unique and design.index.is_unique):
        trouble = "labels repeat"
    elif index.nlevels != used.nlevels or ((found := index.get_indexer(used)) < 0).any():
        trouble = f"it lacks {listing(used.difference(index, sort=False))}"
    elif isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(rows)):
        trouble = "its labels may be mere positions"  # as predictions for a matrix have
    else:
        return found
    raise ValueError(
        f"The index of `{table.name}` differs from that of the outcome, and {trouble}. Align it "
        "with `.loc[]`, or go by position with `.to_numpy()`."
    )


def _ended(table: Table) -> Bool[np.ndarray, "rows columns"]:
    """Where a curve has stopped: NaN from some time on, as past the end of a fit's follow-up."""
    own, gaps = own_times(table), np.isnan(table.values)
    order = np.arange(gaps.shape[1]) if own is None else own.argsort()
    ended = np.empty_like(gaps)
    ended[:, order[::-1]] = np.logical_and.accumulate(gaps[:, order[::-1]], axis=1)
    return ended & (~gaps.all(axis=1) if table.present is None else table.present)[:, None]


def line_up(table: Table, outcome: Outcome, columns: Any) -> tuple[Design, Values]:
    """The `columns` for the rows in use. A row that misses one gets weight 0 in the design.

    Where curves have stopped NaN stays, since scoring only the others would be biased.
    """
    design, rows = outcome.design, _by_subject(table, outcome)
    ended = _ended(table)[:, columns]
    if rows is None:
        rows = _by_row(table, outcome)
    elif table.index is not None:
        reached = (~np.isnan(table.values[rows][:, columns])).any(axis=0)
        if (short := np.unique(rows[(ended[rows] & reached).any(axis=1)])).size:
            raise ValueError(
                f"`{table.name}` has no value at some times for `{table.index.name}` "
                f"{listing(table.index[short])}. A path's curve ends with its last row, or with "
                "the follow-up of its stratum: extend that row's stop, or choose earlier `times`."
            )
    values = table.values[rows][:, columns]
    if (missing := (np.isnan(values) & ~ended[rows]).any(axis=1)).any():
        if missing.all():
            raise ValueError(
                f"`{table.name}` misses a value in every row. Past the end of a fit's follow-up, "
                "curves need `tail=`."
            )
        lost = counted(int(missing.sum()), "row")
        warn(DataWarning(f"{lost} dropped for missing values ({table.name})."))
        weights = np.where(missing, 0.0, 1 if design.weights is None else design.weights)
        design, values[missing] = replace(design, weights=weights), 0
    return design, values
