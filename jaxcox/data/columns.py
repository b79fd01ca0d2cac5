"""Columns of any frame or array type, reduced to plain NumPy."""

import datetime
import difflib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Shaped

from jaxcox.checks import listing
from jaxcox.data.frames import EXACT_IN_FLOATS, as_frame, typed

type Mask = Bool[np.ndarray, " rows"]

_MARKS_OF_ORDER = "\ufeff", "ï»¿"  # the second is the first, read as Latin-1


@dataclass(frozen=True)
class Column:
    """Numbers, booleans, dates or durations; or, with `levels`, codes for anything else."""

    values: Shaped[np.ndarray, " rows"]
    missing: Mask | None = None
    levels: pd.Index | None = None
    declared: bool = False  # the caller made it categorical, and chose the order of the levels
    finite: bool = True
    ordered: bool = False  # that order also says which level is greater
    zone: datetime.tzinfo | None = None  # of dates, whose values are then in UTC

    def __getitem__(self, rows: np.ndarray | slice) -> Column:
        missing = None if self.missing is None else _any(self.missing[rows])
        return replace(self, values=self.values[rows], missing=missing)

    def series(self) -> pd.Series:
        """The values as a formula sees them; narrow types are widened so that none overflows."""
        if self.levels is not None:
            labels = pd.Categorical.from_codes(self.values, self.levels, self.ordered)
            return pd.Series(labels if self.declared else np.asarray(labels))
        if self.zone is not None:
            return pd.Series(self.values).dt.tz_localize("UTC").dt.tz_convert(self.zone)
        kind = self.values.dtype.kind
        if kind == "u" and self.values.max(initial=0) >= 2**63:
            return pd.Series(self.values)
        wide = {"f": np.float64, "i": np.int64, "u": np.int64}.get(kind, self.values.dtype)
        return pd.Series(self.values.astype(wide))

    @property
    def known(self) -> Mask:
        return np.ones(len(self.values), bool) if self.missing is None else ~self.missing

    def present_levels(self) -> pd.Index:
        assert self.levels is not None
        return self.levels[np.bincount(self.values, minlength=len(self.levels)) > 0]


type Table = Mapping[str, Column]


def _any(mask: Mask) -> Mask | None:
    return mask if mask.any() else None


def precision_of(*columns: Column) -> np.dtype:
    """The coarsest type of float among the columns."""
    floats = [column.values.dtype for column in columns if column.values.dtype.kind == "f"]
    return min([np.dtype(float), *floats], key=lambda dtype: dtype.itemsize)


def all_finite(values: np.ndarray) -> bool:
    with np.errstate(over="ignore", invalid="ignore"):
        return bool(np.isfinite(values.sum()) or np.isfinite(values).all())


def _from_array(values: np.ndarray) -> Column:
    if values.dtype.kind in "mM":
        return Column(values, _any(np.isnat(values)))
    if values.dtype.kind != "f" or all_finite(values):
        return Column(values)
    return Column(values, _any(np.isnan(values)), finite=False)


def _from_labels(codes: np.ndarray, levels: pd.Index, declared: bool) -> Column:
    if levels.inferred_type in ("string", "mixed", "mixed-integer"):
        blank = [isinstance(level, str) and not level.strip() for level in levels.tolist()]
        if any(blank):
            codes = np.where(np.array([*blank, True])[codes], -1, codes)
    return Column(codes, _any(codes < 0), levels, declared)


def _common_zone(dates: list[pd.Timestamp], name: str) -> datetime.tzinfo | None:
    zones = {str(date.tz): date.tz for date in dates}
    if len(zones) > 1 and None in zones.values():
        raise ValueError(f"`{name}` has a time zone in only some rows. Give it to all or none.")
    return datetime.UTC if len(zones) > 1 else dates[0].tz


def _are_long_integers(decimals: np.ndarray) -> bool:
    """Whether they are ids, as databases store them, which floats would merge."""
    whole = all(x.is_finite() and x == int(x) for x in decimals)
    return whole and any(abs(x) > EXACT_IN_FLOATS for x in decimals)


def _from_objects(series: pd.Series, name: str) -> Column:
    """Python objects that are all numbers, booleans, durations or dates are read as such."""
    try:
        codes, found = pd.factorize(series)
    except TypeError, NotImplementedError:
        raise ValueError(f"`{name}` must have one value a row, not lists or the like.") from None
    uniques = found.to_numpy(object)
    labels = _from_labels(codes, pd.Index(uniques, dtype=object, tupleize_cols=False), False)
    known = labels.values >= 0
    in_use = np.bincount(labels.values[known], minlength=len(uniques)) > 0  # blanks are not
    present = uniques[in_use]
    kind, zone = pd.api.types.infer_dtype(present), None
    if kind == "decimal" and _are_long_integers(present):
        present, kind = np.array([int(x) for x in present], object), "integer"
    if kind in ("integer", "boolean", "floating", "mixed-integer-float", "decimal", "empty"):
        plain = np.array(present.tolist(), dtype=None if kind in ("integer", "boolean") else float)
    elif kind in ("timedelta", "timedelta64"):
        plain = pd.to_timedelta(present).to_numpy()
    elif kind in ("date", "datetime", "datetime64"):  # in microseconds, which reach 9999-12-31
        dates = [pd.Timestamp(x) for x in present]
        plain = np.array([date.to_datetime64() for date in dates], "datetime64[us]")
        zone = _common_zone(dates, name)
    else:
        return labels
    if kind == "integer" and plain.dtype.kind not in "iu":  # beyond 64 bits they are only labels
        return labels
    values = np.zeros(len(codes), plain.dtype)
    values[known] = plain[np.cumsum(in_use)[codes[known]] - 1]
    return replace(_from_array(values), missing=labels.missing, zone=zone)


def read_column(values: Any, name: str) -> Column:
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    values = typed(values)
    if isinstance(values, np.ma.MaskedArray | list | tuple) and np.ndim(values) == 1:
        values = pd.Series(values)
    if isinstance(values, pd.Index | pd.api.extensions.ExtensionArray):
        values = pd.Series(values)
    if not isinstance(values, pd.Series):
        values = np.asarray(values)
        values = values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values
        if values.ndim != 1:
            raise ValueError(f"`{name}` must have one value a row, not shape {values.shape}.")
    elif isinstance(values.dtype, pd.SparseDtype):
        values = values.sparse.to_dense()
    dtype = values.dtype
    if dtype.kind == "c":
        raise ValueError(f"`{name}` holds complex numbers. Pass their real part or their size.")
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return _from_array(np.ascontiguousarray(values, dtype.newbyteorder("=")))
    series = pd.Series(values)
    if isinstance(dtype, pd.CategoricalDtype):
        labels = _from_labels(series.cat.codes.to_numpy(), dtype.categories, True)
        return replace(labels, ordered=dtype.ordered)
    if isinstance(dtype, pd.DatetimeTZDtype):
        return replace(_from_array(series.dt.tz_convert(None).to_numpy()), zone=dtype.tz)
    if dtype.kind == "f":
        return _from_array(series.to_numpy(dtype.numpy_dtype, na_value=np.nan))
    if dtype.kind in "biu":
        plain = dtype.numpy_dtype
        return Column(
            series.to_numpy(plain, na_value=plain.type(0)), _any(series.isna().to_numpy())
        )
    return _from_objects(series, name)


class Frame:
    """The caller's table. Columns are read on request and never written to."""

    def __init__(self, data: Any) -> None:
        self._data = as_frame(data)
        self._labels = list(self._data.columns)
        self.names = [str(label) for label in self._labels]
        index = self._data.index if isinstance(self._data, pd.DataFrame) else None
        self.labelled = index is not None
        self.index = pd.RangeIndex(len(self._data)) if index is None else index

    def read(self, name: str) -> Column:
        found = self.names.count(name)
        if found == 0 and name in self.index.names:
            raise ValueError(f"`{name}` is the data's index. Make it a column: `.reset_index()`.")
        if found == 0:
            raise ValueError(no_such_column(name, self.names))
        if found > 1:
            raise ValueError(f"{found} columns are named `{name}`. Rename or drop all but one.")
        return read_column(self._data[self._labels[self.names.index(name)]], name)


def no_such_column(name: str, names: Iterable[str]) -> str:
    names = list(names)
    for other in names:
        if other.startswith(_MARKS_OF_ORDER) and other[1:].lstrip("»¿").strip('"') == name:
            return (
                f"The data has no column `{name}`, but has {other!r}, which begins with a "
                "byte-order mark. Read the file with `encoding='utf-8-sig'`."
            )
    tidy = {other.strip().casefold(): other for other in names}
    close = difflib.get_close_matches(name.casefold(), tidy, n=1, cutoff=0.75)
    hint = f"Did you mean {tidy[close[0]]!r}?" if close else f"The columns are {listing(names)}."
    if len(names) == 1 and any(mark in names[0] for mark in ";\t|,"):
        hint += " The file may have been read with the wrong separator (`sep=`)."
    elif not close and any(other.startswith("Unnamed: ") for other in names):
        hint += " The file may have rows above its header (`skiprows=`)."
    return f"The data has no column `{name}`. {hint}"


def check_named(names: Iterable[str]) -> None:
    """For columns that enter a model without the caller naming them."""
    for name in names:
        if name.startswith("Unnamed: "):
            raise ValueError(
                f"`{name}` had no header in the file, so it is probably row numbers or empty, but "
                "it would become a covariate. Drop or rename it, or read with `index_col=0`."
            )
