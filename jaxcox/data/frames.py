"""Tables and columns of any library, in pandas and with their types.

The libraries' own conversions make floats of integers beside a null, which merges 64-bit ids. Those
through NumPy also lose time zones and the order of categories.
"""

from collections.abc import Mapping
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from jaxcox.checks import listing

EXACT_IN_FLOATS = 2**53


def _from_narwhals(series: nw.Series[Any]) -> Any:
    dtype = series.dtype
    if dtype in (nw.Int128, nw.UInt128):
        return pd.array(series.to_list(), object)
    if dtype.is_integer() and series.null_count():
        return pd.arrays.IntegerArray(series.fill_null(0).to_numpy(), series.is_null().to_numpy())
    if not series.implementation.is_polars():
        return series.to_arrow().to_pandas().array
    # polars' own `to_pandas` needs pyarrow.
    if isinstance(dtype, nw.Enum):
        return pd.Categorical(series.to_numpy(), dtype.categories, ordered=True)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return pd.array(series.to_numpy()).tz_localize("UTC").tz_convert(dtype.time_zone)
    return series.to_numpy()


def typed(values: Any) -> Any:
    """A column in a form that pandas takes without loss. Anything else stays as it is."""
    if isinstance(values, pd.Series):
        if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.kind not in "biuf":
            return pd.Series(values.array.__arrow_array__().to_pandas().array, values.index)
        return values
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(values, arrow.Array):
        values = arrow.chunked_array([values])
    if nw.dependencies.is_into_series(values):
        return _from_narwhals(nw.from_native(values, series_only=True))
    if isinstance(values, np.ma.MaskedArray) and values.ndim == 1 and values.dtype.kind in "iu":
        return pd.arrays.IntegerArray(values.data, np.ma.getmaskarray(values))
    if isinstance(values, list | tuple) and pd.api.types.infer_dtype(values) == "integer":
        return pd.array(values) if pd.isna(list(values)).any() else values
    return values


def _wrapped(data: Any) -> Any:
    """In narwhals, if it is a table of a library that narwhals knows."""
    if (arrow := nw.dependencies.get_pyarrow()) and isinstance(data, arrow.RecordBatch):
        data = arrow.table(data)
    return nw.from_native(data, pass_through=True)


def _has_fields(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.names is not None


def is_table(data: Any) -> bool:
    return (
        isinstance(data, Mapping | pd.Series | pd.DataFrame)
        or _has_fields(data)
        or isinstance(_wrapped(data), nw.DataFrame | nw.LazyFrame)
    )


def as_frame(data: Any, name: str = "The data") -> pd.DataFrame | nw.DataFrame[Any]:
    """A pandas frame; a polars one is only wrapped, so that its columns are read on request."""
    if isinstance(data, pd.DataFrame):
        return data
    if isinstance(data, pd.Series):
        return data.to_frame("x0" if data.name is None else data.name)
    if isinstance(data, Mapping):
        if any(isinstance(part, pd.DataFrame) for part in data.values()):
            raise TypeError(f"{name} holds several tables: {listing(data)}. Pass one of them.")
        return pd.DataFrame({label: typed(values) for label, values in data.items()})
    if _has_fields(data):
        return pd.DataFrame(data)
    frame = _wrapped(data)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame. Compute it first, as with `.collect()`.")
    if not isinstance(frame, nw.DataFrame):
        raise TypeError(
            f"{name} must be a data frame, not {type(data).__name__}. "
            "Read a file with pandas first; give a matrix with `Surv(time, event)`."
        )
    if frame.implementation.is_polars():
        return frame
    table = frame.to_pandas()  # whole, since an Arrow table may hold a pandas index
    for label in table.select_dtypes(float):
        if str(label) in frame.columns and frame[str(label)].dtype.is_integer():
            table[label] = _from_narwhals(frame[str(label)])
    return table


def as_pandas(data: Any, name: str = "The data") -> pd.DataFrame:
    frame = as_frame(data, name)
    if isinstance(frame, pd.DataFrame):
        return frame
    return pd.DataFrame({column.name: typed(column) for column in frame.iter_columns()})
