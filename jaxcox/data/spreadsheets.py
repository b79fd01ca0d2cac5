"""What a spreadsheet leaves in a table that looks like data: totals, and dates as numbers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Column, Mask
from jaxcox.data.formula import Specification
from jaxcox.data.inputs import Inputs

_EVIDENCE = 10  # in fewer rows, any of these patterns may be chance
_SERIAL_DATES = 29_221, 51_136  # 1980 to 2040, as Excel counts days


def _numbers(column: Column) -> np.ndarray | None:
    if column.levels is not None or column.values.dtype.kind not in "iuf":
        return None
    return column.values if column.missing is None else np.where(column.missing, 0, column.values)


def _summarises(column: Column, row: int, others: slice) -> str | None:
    """Whether a row holds the "sum" or the "mean" of the others."""
    values = _numbers(column)
    if values is None:
        return None
    rest, own = values[others], float(values[row])
    count = len(rest) - (0 if column.missing is None else int(column.missing[others].sum()))
    with np.errstate(all="ignore"):
        total = float(rest.sum(dtype=float))
    for kind, parts in (("sum", 1), ("mean", count)):
        if count >= _EVIDENCE and abs(own * parts - total) < 1e-9 * abs(total):
            # A lone 1 is the sum of another, and a constant is its own mean.
            return None if own in (rest.min(), rest.max()) else kind
    return None


def check_no_totals(spec: Specification, inputs: Inputs, keep: Mask) -> None:
    """Refuse a first or late row whose time and other values sum up the rest of the table."""
    if inputs.frame is None or not keep.any():
        return
    time, rows = inputs.table[spec.time.inputs[0]], np.flatnonzero(keep)
    candidates = [(row, slice(row)) for row in rows[-3:]] + [(rows[0], slice(rows[0] + 1, None))]
    for row, others in candidates:
        if kind := _summarises(time, row, others):
            names = [n for n, c in inputs.table.items() if _summarises(c, row, others) == kind]
            # Round values may be a mean by symmetry, but an event column cannot.
            needed = spec.event.inputs if spec.event and kind == "mean" else []
            if len(names) > 1 and set(needed) <= set(names):
                raise ValueError(
                    f"The row at index {listing(inputs.index[[row]])} holds the {kind} of the "
                    f"other rows in {listing(names)}, like a spreadsheet's line of totals. Drop it."
                )


def repeated_headers(inputs: Inputs) -> list[str]:
    """Warnings about a column in use whose header stood twice; pandas calls the second `x.1`."""
    if inputs.frame is None:
        return []
    unused = (name for name in inputs.names if name not in inputs.table)
    twins = {name.removesuffix(".1").strip(): name for name in unused}
    return [
        f"The model uses `{name}`, not {twins[name]!r}, which may have had the same header in the "
        "file. Check that it is the right one, and drop or rename the other."
        for name in inputs.table
        if name in twins and name not in inputs.arguments
    ]


def shifted_columns(data: Any) -> list[str]:
    """A warning about what a comma at the end of each line, but not of the header, leaves."""
    if not isinstance(data, pd.DataFrame) or 0 in data.shape or any(data.index.names):
        return []
    if not pd.isna(data.iloc[:1, -1]).all() or not data.iloc[:, -1].isna().all():
        return []
    if data.index.equals(pd.RangeIndex(len(data))):
        return []
    return [
        f"The last column, `{data.columns[-1]}`, is empty. If the file's lines end in a comma that "
        "its header lacks, pandas took the first column as the index and moved the others one to "
        "the left: read it with `index_col=False`. Otherwise drop the empty column."
    ]


@contextmanager
def naming_shifted_columns(data: Any) -> Iterator[None]:
    """Moved columns can fail any check, so their cause is added to whatever is raised."""
    try:
        yield
    except ValueError as error:
        if notes := shifted_columns(data):
            raise ValueError(f"{error} {notes[0]}") from None
        raise


def _are_packed_dates(values: np.ndarray) -> bool:
    if not 1900_01_01 <= values[0] <= 2100_12_31:
        return False
    year, month, day = values // 10_000, values // 100 % 100, values % 100
    fits = np.isin(year, range(1900, 2101)) & np.isin(month, range(1, 13))
    return bool(np.all(fits & np.isin(day, range(1, 32))) and len(np.unique(values)) >= _EVIDENCE)


def check_not_packed_dates(name: str, values: np.ndarray, more: str = "") -> None:
    if _are_packed_dates(values):
        raise ValueError(
            f"`{name}` holds dates written as numbers, such as {values[0]:.0f}. Convert it with "
            f"`pandas.to_datetime(..., format='%Y%m%d')`{more}."
        )


def doubtful_times(spec: Specification, inputs: Inputs, time: np.ndarray, days: bool) -> list[str]:
    """Warnings about times that look like dates, or like the difference of wrong ones."""
    part, notes = spec.time, []
    if spec.start is not None and part.source is None:
        return []  # a calendar is a proper time scale for rows that say when they enter
    for name in part.inputs:
        if (values := _numbers(inputs.table[name])) is not None:
            check_not_packed_dates(name, values, ", and subtract a date from it")
    if spec.start is not None:
        return []
    low, high = _SERIAL_DATES
    if len(time) >= _EVIDENCE and low <= time[0] <= high and low <= time.min() < time.max() <= high:
        notes.append(
            f"`{part.label}` runs from {time.min():g} to {time.max():g}, as a spreadsheet's serial "
            "dates do. If it holds dates, subtract the one on which each row's clock starts."
        )
    if (days or len(part.inputs) > 1) and (negative := int(np.count_nonzero(time < 0))):
        notes.append(
            f"`{part.label}` is negative in {counted(negative, 'row')} (index "
            f"{listing(inputs.index[time < 0][:3])}). Check for placeholders or swapped dates."
        )
    return notes
