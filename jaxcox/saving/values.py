"""Python's and pandas' values as JSON: one of its own scalars, or `[tag, *parts]`."""

import datetime
import decimal
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class Form(NamedTuple):
    kind: Any  # what `isinstance` tests
    split: Callable[[Any], Any]  # into simpler values
    join: Callable[..., Any]


def _collection(kind: Any) -> Form:
    return Form(kind, list, lambda *members: kind(members))


def _text(kind: Any, read: Callable[[str], Any]) -> Form:
    return Form(kind, lambda value: [str(value)], read)


def _zone(value: Any) -> str | int | None:
    """By name, or else in seconds east of Greenwich."""
    if value.tz is None or isinstance(value.tz, zoneinfo.ZoneInfo):
        return None if value.tz is None else value.tz.key
    if (offset := value.tz.utcoffset(None)) is not None:
        return int(offset.total_seconds())
    if str(value.tz) not in zoneinfo.available_timezones():
        raise ValueError(f"A saved model cannot hold the zone {value.tz}. Use one of `zoneinfo`.")
    return str(value.tz)


def _in_zone(utc: Any, zone: str | int | None) -> Any:
    if isinstance(zone, int):
        return utc.tz_localize("UTC").tz_convert(
            datetime.timezone(datetime.timedelta(seconds=zone))
        )
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(zone)


def _index_parts(index: pd.Index) -> list[Any]:
    numeric = isinstance(index.dtype, np.dtype) and index.dtype != object
    return [index.to_numpy() if numeric else index.tolist(), str(index.dtype), index.name]


def _objects(shape: tuple[int, ...], members: list[Any]) -> np.ndarray:
    return np.fromiter(members, object, len(members)).reshape(shape)


def _frame(index: pd.Index, columns: pd.Index, *values: Any) -> pd.DataFrame:
    return pd.DataFrame(dict(enumerate(values)), index).set_axis(columns, axis=1)


# A subclass stands before its base. Arrays of numbers have entries of their own, and no form.
FORMS = {
    "scalar": Form(np.generic, lambda value: [np.asarray(value)], lambda array: array[()]),
    "objects": Form(np.ndarray, lambda array: [array.shape, list(array.flat)], _objects),
    "list": _collection(list),
    "tuple": _collection(tuple),
    "set": _collection(set),
    "frozenset": _collection(frozenset),
    "dict": Form(dict, lambda value: list(value.items()), lambda *items: dict(items)),
    "range": Form(range, lambda value: [value.start, value.stop, value.step], range),
    "slice": Form(slice, lambda value: [value.start, value.stop, value.step], slice),
    "bytes": Form(bytes, lambda value: [value.hex()], bytes.fromhex),
    "na": Form(type(pd.NA), lambda _: [], lambda: pd.NA),
    "nat": Form(type(pd.NaT), lambda _: [], lambda: pd.NaT),
    "timestamp": Form(
        datetime.datetime,
        lambda value: [pd.Timestamp(value).to_datetime64(), _zone(pd.Timestamp(value))],
        lambda utc, zone: _in_zone(pd.Timestamp(utc), zone),
    ),
    "timedelta": Form(
        datetime.timedelta, lambda value: [pd.Timedelta(value).to_timedelta64()], pd.Timedelta
    ),
    "date": _text(datetime.date, datetime.date.fromisoformat),
    "time": _text(datetime.time, datetime.time.fromisoformat),
    "decimal": _text(decimal.Decimal, decimal.Decimal),
    "uuid": _text(uuid.UUID, uuid.UUID),
    "interval": Form(pd.Interval, lambda v: [v.left, v.right, v.closed], pd.Interval),
    "period": Form(
        pd.Period,
        lambda value: [value.ordinal, value.freqstr],
        lambda ordinal, freq: pd.Period(ordinal=ordinal, freq=freq),
    ),
    "range_index": Form(
        pd.RangeIndex,
        lambda index: [range(index.start, index.stop, index.step), index.name],
        lambda values, name: pd.RangeIndex(values, name=name),
    ),
    "multi_index": Form(
        pd.MultiIndex,
        lambda index: [list(index.levels), list(index.codes), list(index.names)],
        lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    ),
    "categorical_index": Form(
        pd.CategoricalIndex,
        lambda index: [index.codes, index.categories, index.ordered, index.name],
        lambda *parts: pd.CategoricalIndex(pd.Categorical.from_codes(*parts[:3]), name=parts[3]),
    ),
    "datetime_index": Form(
        pd.DatetimeIndex,
        lambda index: [np.asarray(index, f"M8[{index.unit}]"), _zone(index), index.name],
        lambda utc, zone, name: _in_zone(pd.DatetimeIndex(utc, name=name), zone),
    ),
    "index": Form(
        pd.Index,
        _index_parts,
        lambda values, dtype, name: pd.Index(values, dtype, name=name, tupleize_cols=False),
    ),
    "series": Form(
        pd.Series,
        lambda series: [series.to_numpy(), series.index, series.name],
        lambda values, index, name: pd.Series(values, index, name=name),
    ),
    "frame": Form(
        pd.DataFrame,
        lambda frame: [frame.index, frame.columns, *(c.to_numpy() for _, c in frame.items())],
        _frame,
    ),
}
