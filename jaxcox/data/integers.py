"""A formula's calls on columns of integers, which NumPy lets overflow or truncate in silence.

Floats alone will not do: they cannot index, and they merge 64-bit ids. So a call is made with
both, and where the two differ, Python's unbounded integers say which is right.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.data.frames import EXACT_IN_FLOATS

_NO_ARITHMETIC = "astype", "isin"
_FAILED = object()


def _integer_columns(value: Any, rows: int) -> dict[int, Any]:
    """Those among the arguments, by `id`."""
    if isinstance(value, list | tuple):
        return {k: x for part in value for k, x in _integer_columns(part, rows).items()}
    is_column = isinstance(value, pd.Series | np.ndarray) and value.shape[:1] == (rows,)
    return {id(value): value} if is_column and value.dtype.kind in "iu" else {}


def _converted(value: Any, dtypes: Mapping[int, Any]) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_converted(part, dtypes) for part in value)
    return value.astype(dtypes[id(value)]) if id(value) in dtypes else value


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        first, second = list(first.values()), list(second.values())
    if first is _FAILED or second is _FAILED:
        return False
    try:
        left, right = np.asarray(first, float), np.asarray(second, float)
    except TypeError, ValueError, OverflowError:
        return np.array_equal(np.asarray(first, str), np.asarray(second, str))
    return left.shape == right.shape and np.allclose(left, right, 1e-12, 0, equal_nan=True)


def _is_value(result: Any) -> bool:
    """Not a `groupby` or the like, which has nothing to compare."""
    return hasattr(type(result), "__array__") or isinstance(result, int | float | list | dict)


def _is_infinite(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return bool(np.isinf(np.asarray(value, float)).any())
    return False


def _call_method(name: str, owner: Any, /, *args: Any, **options: Any) -> Any:
    return getattr(owner, name)(*args, **options)


def call_without_overflow(
    function: Callable[..., Any], args: Sequence[Any], options: Mapping[str, Any], rows: int
) -> Any:
    """The call's value as a matter of arithmetic, whatever type its columns are stored in."""
    if isinstance(owner := getattr(function, "__self__", None), pd.Series | np.ndarray):
        if function.__name__ in _NO_ARITHMETIC:
            return function(*args, **options)
        function, args = partial(_call_method, function.__name__), [owner, *args]
    given = [list(args), list(options.values())]
    if not (columns := _integer_columns(given, rows)):
        return function(*args, **options)

    def run(chosen: Collection[int] = (), dtype: type = float) -> Any:
        # Each run gets copies, since a function may write to its argument.
        dtypes = {key: dtype if key in chosen else x.dtype for key, x in columns.items()}
        positional, named = _converted(given, dtypes)
        return function(*positional, **dict(zip(options, named, strict=True)))

    def attempt(chosen: Collection[int] = (), dtype: type = float) -> Any:
        with suppress(Exception):
            return run(chosen, dtype)
        return _FAILED

    whole = attempt()
    if whole is not _FAILED and not _is_value(whole):
        return whole
    for chosen in tuple(columns), *combinations(columns, max(len(columns) - 1, 1)):
        if (real := attempt(chosen)) is not _FAILED:  # one of the columns may be an index
            break
    if real is _FAILED or _agree(whole, real):
        return run() if whole is _FAILED else whole
    exact = _FAILED if _is_infinite(real) else attempt(chosen, object)
    if exact is _FAILED:
        are_ids = any(np.abs(columns[key]).max() > EXACT_IN_FLOATS for key in chosen)
        return whole if are_ids and whole is not _FAILED and not _is_infinite(real) else real
    if _agree(whole, exact):
        return whole
    if _agree(real, exact) or whole is _FAILED:
        return real
    if not _agree(whole, attempt()):  # it draws random numbers
        return whole
    raise ValueError("its integers grow beyond 64 bits. Compute the column beforehand")
