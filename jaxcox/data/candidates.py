"""The candidate columns of a screen, as one matrix of numbers."""

from collections import Counter
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Real
from scipy.sparse import issparse

from jaxcox.checks import listing
from jaxcox.data.columns import Frame, all_finite
from jaxcox.data.design import Design
from jaxcox.data.frames import as_frame, is_table

type Matrix = Real[np.ndarray, "rows candidates"]


def _named(candidates: Any) -> list[str] | None:
    """The names, if the candidates are given as columns of the data."""
    if isinstance(candidates, str):
        return [candidates]
    listed = isinstance(candidates, list | tuple | pd.Index | np.ndarray)
    listed |= isinstance(candidates, pd.Series) and candidates.is_unique
    if listed and all(isinstance(name, str) for name in candidates):
        return list(map(str, candidates))
    return None


def without_candidates(data: Any, candidates: Any) -> Any:
    """A frame of covariates, less the columns that are named as candidates."""
    if not is_table(data) or not (named := set(_named(candidates) or ())):
        return data
    data = as_frame(data)
    return data[[label for label in data.columns if str(label) not in named]]


def _numbers(frame: Frame, name: str) -> np.ndarray:
    column = frame.read(name)
    if column.levels is not None or column.values.dtype.kind not in "biuf":
        raise ValueError(
            f"The candidate `{name}` does not hold numbers. Code it as one column of numbers; "
            "to test a factor, compare two fits with `jaxcox.anova`."
        )
    return (
        column.values if column.missing is None else np.where(column.missing, np.nan, column.values)
    )


def _from_table(table: Any, names: list[str] | None) -> tuple[list[str], Matrix]:
    frame = Frame(table)
    names = frame.names if names is None else names
    if twice := [name for name, times in Counter(names).items() if times > 1]:
        raise ValueError(f"Two candidates are named {listing(twice)}. Rename or drop one.")
    if isinstance(table, pd.DataFrame) and len(set(frame.names)) == len(frame.names):
        # Thousands of plain columns are read much faster together.
        places = pd.Index(frame.names).get_indexer(names)
        if np.all(places >= 0):
            chosen = table if names == frame.names else table.iloc[:, places]
            if all(isinstance(t, np.dtype) and t.kind in "biuf" for t in set(chosen.dtypes)):
                return names, chosen.to_numpy(np.result_type(bool, *set(chosen.dtypes)))
    return names, np.array([_numbers(frame, name) for name in names]).T


def read_candidates(candidates: Any, data: Any, design: Design) -> tuple[pd.Index, Matrix]:
    """Their names and values, in all of the caller's rows. The matrix may view the caller's."""
    if issparse(candidates):
        raise TypeError("The candidates are a sparse matrix. Pass `candidates.toarray()`.")
    if (names := _named(candidates)) is not None:
        if names and not is_table(data):
            raise ValueError("`candidates` names columns, but the data has none. Pass the values.")
        names, matrix = _from_table(data, names) if names else ([], np.empty(0))
    elif is_table(candidates):
        names, matrix = _from_table(candidates, None)
    else:
        matrix = np.asanyarray(candidates)
        matrix = matrix[:, None] if matrix.ndim == 1 else matrix
        if matrix.ndim != 2:
            raise ValueError(f"`candidates` must have shape (rows, columns), not {matrix.shape}.")
        names = [f"x{j}" for j in range(matrix.shape[1])]
        if matrix.dtype.kind not in "biuf" or np.ma.is_masked(matrix):
            names, matrix = _from_table(pd.DataFrame(matrix, columns=names), None)
    if not names:
        raise ValueError("There are no candidates. Pass column names, a frame or a matrix.")
    if len(matrix) != len(design.index):
        raise ValueError(
            f"The candidates have {len(matrix):,} rows, but the data has {len(design.index):,}. "
            "Each candidate is a column."
        )
    labelled = isinstance(data, pd.DataFrame) or not isinstance(design.index, pd.RangeIndex)
    indexed = isinstance(candidates, pd.DataFrame | pd.Series) and _named(candidates) is None
    if labelled and indexed and not candidates.index.equals(design.index):
        raise ValueError(
            "The index of `candidates` differs from that of the data, so their rows may not "
            "match. Align it with `.loc[]`, or go by position with `.to_numpy()`."
        )
    index, matrix = pd.Index(names, dtype=object), np.asarray(matrix)
    if not all_finite(matrix):
        infinite = np.any(np.isinf(matrix), axis=0, where=design.kept[:, None])
        if infinite.any():
            raise ValueError(
                f"Infinite values in the candidates {listing(index[infinite])}. Correct them, or "
                "make them NaN."
            )
    time = design.follow_up.time
    for j in np.flatnonzero(np.all(time[:8] == matrix[np.flatnonzero(design.kept)[:8]].T, axis=1)):
        if np.array_equal(matrix[design.kept, j], time):
            raise ValueError(f"The candidate `{index[j]}` is the outcome's time. Leave it out.")
    return index, matrix
