"""Business tables: their dates as numbers on one clock, and their dated records by subject."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import listing
from jaxcox.data.columns import Column, Frame, no_such_column, read_column
from jaxcox.data.spreadsheets import check_not_packed_dates
from jaxcox.data.values import as_numbers

type Times = Float[np.ndarray, " rows"]  # NaN where missing

_MICROSECONDS_A_DAY = 86_400e6
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def as_table(data: Any, name: str) -> pd.DataFrame:
    """Any table in pandas, with its rows numbered from 0."""
    if isinstance(data, Mapping):
        data = pd.DataFrame(data)
    elif hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if not isinstance(data, pd.DataFrame):
        raise TypeError(f"`{name}` must be a data frame, not {type(data).__name__}.")
    if data.columns.has_duplicates:
        twice = listing(data.columns[data.columns.duplicated()])
        raise ValueError(f"`{name}` has several columns named {twice}. Rename or drop all but one.")
    table = data.copy(deep=False)
    table.index = pd.RangeIndex(len(table))
    return table


def column_of(table: pd.DataFrame, name: Any, holder: str = "The data") -> pd.Series:
    if not isinstance(name, str | int):
        raise TypeError(f"Expected the name of a column, not {type(name).__name__}.")
    if name not in table.columns:
        raise ValueError(no_such_column(str(name), Frame(table).names).replace("The data", holder))
    return table[name]


def with_gaps(name: str, column: Column) -> Times:
    """A column's numbers, with durations in days and NaN for missing values."""
    known = np.ones(len(column.values), bool) if column.missing is None else ~column.missing
    numbers = np.full(len(known), np.nan)
    if known.any():
        numbers[known] = as_numbers(name, column[known])
    return numbers


def _timestamp(value: Any) -> Any:
    """Text is read only as year-month-day, since 01/02/2024 could be either of two days."""
    text = str(value).strip()
    try:
        return pd.Timestamp(text) if _ISO_DATE.match(text) else pd.NaT
    except ValueError:
        return pd.NaT


def _looks_dated(values: pd.Series) -> bool:
    first = values.dropna().iloc[:1]
    return values.dtype.kind == "M" or any(_timestamp(value) is not pd.NaT for value in first)


class Clock:
    """Reads the times of one study, which are all dates or all numbers."""

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}  # a column of each kind met so far

    @property
    def unit(self) -> float:
        """Dates are read as whole microseconds, which subtract exactly; this gives days."""
        return 1.0 if "numbers" in self._examples else _MICROSECONDS_A_DAY

    def read(self, name: str, values: pd.Series) -> Times:
        column = read_column(values, name)
        missing = np.zeros(len(values), bool) if column.missing is None else column.missing
        if missing.all():
            return np.full(len(values), np.nan)
        dates = column.values
        if column.levels is not None and column.levels.dtype.kind not in "biuf":
            levels = [_timestamp(level).to_datetime64() for level in column.levels]
            dates = np.array(levels, "datetime64[us]")[column.values]
            if (unread := np.isnat(dates) & ~missing).any():
                raise ValueError(
                    f"`{name}` holds text that is no year-month-day date: "
                    f"{listing(values[unread].unique(), 3)}. Convert it with `pandas.to_datetime`, "
                    "giving its `format=`, or with `pandas.to_numeric`; leave a missing date empty."
                )
        if dates.dtype.kind == "M":
            zoned = _timestamp(values.iloc[int(missing.argmin())]).tz is not None
            kind = "dates with a time zone" if zoned else "dates"
            times = np.where(missing, np.nan, dates.astype("datetime64[us]").astype(np.int64))
        else:
            kind, times = "numbers", with_gaps(name, column)
            check_not_packed_dates(name, times[~missing])
        self._examples.setdefault(kind, name)
        if len(self._examples) > 1:
            kinds = " and ".join(f"`{n}` holds {k}" for k, n in self._examples.items())
            raise ValueError(f"{kinds}. All times must be of one kind; convert one of them.")
        return times

    def read_argument(self, role: str, given: Any, table: pd.DataFrame) -> Times:
        """The times of a named column, or one time for every row."""
        if not pd.api.types.is_scalar(given):
            raise TypeError(f"`{role}` must be a column's name or one time, not a sequence.")
        if isinstance(given, str) and (given in table.columns or not given[:1].isdigit()):
            return self.read(given, column_of(table, given, "`subjects`"))
        return np.repeat(self.read(role, pd.Series([given])), len(table))


@dataclass(frozen=True)
class Records:
    """One table of events or measurements, without its id and date columns."""

    name: str
    date: str
    subject: Int[np.ndarray, " rows"]  # the row in the table of subjects, or -1
    time: Times
    columns: pd.DataFrame


def _date_column(name: str, table: pd.DataFrame, id: str, dates: Sequence[str]) -> str:
    others = [label for label in table.columns if label != id]
    found = [label for label in others if label in dates]
    found = found or [label for label in others if _looks_dated(table[label])] or others
    if len(found) != 1:
        raise ValueError(
            f"Cannot tell which column dates the rows of `{name}`, among {listing(found)}. "
            "Name it with `date=`."
        )
    return found[0]


def read_records(
    name: str, data: Any, ids: pd.Series, dates: Sequence[str], clock: Clock
) -> Records:
    table, id = as_table(data, name), ids.name
    own = column_of(table, id, f"`{name}`")
    known, own = pd.Index(ids.to_numpy()), own.to_numpy()
    kinds = [pd.api.types.infer_dtype(part) for part in (known, own)]
    if kinds.count("string") == 1 and not pd.isna(own).all():
        raise ValueError(
            f"`{id}` is text in only one of `subjects` and `{name}`, so no row would match. "
            "Give both the same type."
        )
    date = _date_column(name, table, id, dates)
    time = clock.read(str(date), table[date])
    return Records(name, date, known.get_indexer(own), time, table.drop(columns=[id, date]))
