"""Business tables: their dates as numbers on one clock, and their dated records by subject."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import listing
from jaxcox.data.columns import Column, Frame, Mask, no_such_column, precision_of, read_column
from jaxcox.data.frames import EXACT_IN_FLOATS, as_pandas
from jaxcox.data.spreadsheets import check_not_packed_dates
from jaxcox.data.values import as_numbers, is_written_date
from jaxcox.round_off import snap

type Times = Float[np.ndarray, " rows"]  # NaN where missing

_MICROSECONDS_A_DAY = 86_400e6
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


def as_table(data: Any, name: str) -> pd.DataFrame:
    """Any table in pandas, with its rows numbered from 0."""
    data = as_pandas(data, f"`{name}`")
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
    known = column.known
    numbers = np.full(len(known), np.nan)
    if known.any():
        numbers[known] = as_numbers(name, column[known])
    return numbers


def is_missing(values: pd.Series) -> Mask:
    """As in a fit, blank text is missing. Unlike there, the values may be of any type."""
    if values.dtype.kind != "O":
        return values.isna().to_numpy()
    return (values.isna() | values.astype(str).str.strip().eq("")).to_numpy()


def no_event(status: pd.Series, censored: Any) -> Any:
    """The outcome of a row that ends without an event. It is 0 only where that is no guess."""
    found = status[~is_missing(status)].drop_duplicates().tolist()
    if censored is not None:
        if found and {isinstance(value, str) for value in found} != {isinstance(censored, str)}:
            raise ValueError(
                f"`{status.name}` holds {listing(found)}, so `censored={censored!r}` is of "
                "another type. Write it as the column does."
            )
        return censored
    if 0 not in found and any(value != 1 for value in found):
        raise ValueError(
            f"`{status.name}` must be 0/1, or have 0 beside its causes, but holds "
            f"{listing(found)}. Name the value that means no event with `censored=`: 1 for R's "
            "coding of 1 and 2, or an unused value if no row is censored."
        )
    return False if pd.api.types.infer_dtype(found) == "boolean" else 0


def censor(status: pd.Series, rows: Mask, censored: Any) -> pd.Series:
    """The outcomes with `censored` in the given rows."""
    if isinstance(status.dtype, pd.CategoricalDtype) and censored not in status.cat.categories:
        status = status.cat.add_categories([censored])
    return status.mask(rows, censored)


def in_precision(start: Times, stop: Times, precision: np.dtype) -> tuple[Times, Times]:
    """Times that came as float32 stay so, since that tells a fit how large their round-off is."""
    with np.errstate(over="ignore"):
        narrow = start.astype(precision), stop.astype(precision)
    return narrow if np.array_equal(narrow, (start, stop), equal_nan=True) else (start, stop)


def _timestamp(value: Any) -> Any:
    """Text is read only as year-month-day, since 01/02/2024 could be either of two days."""
    text = str(value).strip()
    try:
        return pd.Timestamp(text) if _ISO_DATE.match(text) else pd.NaT
    except ValueError:
        return pd.NaT


def _looks_dated(values: pd.Series) -> bool:
    return values.dtype.kind == "M" or any(
        _timestamp(value) is not pd.NaT or is_written_date(str(value))
        for value in values[~is_missing(values)].iloc[:1]
    )


class Clock:
    """Reads the times of one study, which are all dates or all numbers."""

    def __init__(self) -> None:
        self._examples: dict[str, str] = {}  # a column of each kind met so far
        self.precision = np.dtype(float)  # the coarsest met so far
        self._coarse = np.zeros(0)  # the times that came in less than float64

    @property
    def unit(self) -> float:
        """Dates are read as whole microseconds, which subtract exactly; this gives days."""
        return 1.0 if "numbers" in self._examples else _MICROSECONDS_A_DAY

    def read(self, name: str, values: pd.Series) -> Times:
        column = read_column(values, name)
        missing = ~column.known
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
            if (precision := precision_of(column)).itemsize < 8:
                self.precision = min(self.precision, precision, key=lambda dtype: dtype.itemsize)
                self._coarse = np.union1d(self._coarse, times[~missing])
        self._examples.setdefault(kind, name)
        if len(self._examples) > 1:
            kinds = " and ".join(f"`{n}` holds {k}" for k, n in self._examples.items())
            raise ValueError(f"{kinds}. All times must be of one kind; convert one of them.")
        return times

    def snap(self, times: Times) -> Times:
        """Once all times are read: 0.1 becomes the 0.10000000149 of a float32 column."""
        return snap(times, self._coarse, self.precision)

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
    known, named = pd.Index(ids.to_numpy()), ~is_missing(own)
    own = pd.Index(own[named].to_numpy())
    kinds = [pd.api.types.infer_dtype(part) for part in (known, own)]
    if kinds.count("string") == 1 and len(own):
        raise ValueError(
            f"`{id}` is text in only one of `subjects` and `{name}`, so no row would match. "
            "Give both the same type."
        )
    if (
        set(kinds) == {"integer", "floating"}
        and np.abs(own.to_numpy(float)).max(initial=0) >= EXACT_IN_FLOATS
    ):
        raise ValueError(
            f"`{id}` holds floats in one of `subjects` and `{name}`, and they have lost the last "
            "digits of ids this large. Read it with `dtype='Int64'`."
        )
    subject = np.full(len(table), -1)
    subject[named] = known.get_indexer(own)
    date = _date_column(name, table, id, dates)
    time = clock.read(str(date), table[date])
    return Records(name, date, subject, time, table.drop(columns=[id, date]))
