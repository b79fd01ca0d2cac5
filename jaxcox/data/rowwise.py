"""Whether a term gives each row a value from that row alone, decided by what it calls.

The term is traced, as JAX traces a function: each column is a `Rows`, which holds no data and knows
only the operations listed here. That reaches into the caller's own functions too.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxcox.data.snapshots import OwnFunction, Vectorized

type Options = Mapping[str, Any]
type Watcher = Callable[[str, Sequence[Any], Options], None]


def _words(text: str) -> set[str]:
    return set(text.split())


_COMPARISONS = _words("eq ne lt le gt ge")
_OPERATORS = _words("add sub mul truediv floordiv mod pow and or xor lshift rshift")
_SERIES_OPERATORS = _words("add sub mul div truediv floordiv mod pow")
_SPLINES = _words("ns bs cr poly pspline")
# In a formula these keep what they learned. A library's function of the same name does not.
_STATEFUL = _SPLINES | _words("scale center standardize cut factor")
_REDUCTIONS = _words("sum prod mean median std var min max any all")
_STACKS = _words("column_stack stack pd.concat pd.DataFrame")

# Any argument of these may have a value a row. Formula functions, NumPy's and methods share names.
_ELEMENTWISE = {
    *(name for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.signature is None),
    *(_COMPARISONS | _OPERATORS | _SERIES_OPERATORS | _STACKS),
    *(f"r{name}" for name in _SERIES_OPERATORS),
    *_words("neg pos ufunc ceiling round around clip where mask ifelse select pmin pmax between"),
    *_words("isclose nan_to_num sinc fillna isna notna pd.isna pd.notna cdf sf pdf logpdf ppf"),
    *_words("scale center standardize strata interaction as.numeric as.integer"),
}
# Only the first argument of these may; the others are settings, such as breaks or a dict.
_WITH_SETTINGS = _SPLINES | _words(
    """
    C factor as.factor relevel cut stateful isin map apply replace interp digitize
    astype array asarray asanyarray to_numpy copy rename zeros_like ones_like full_like
    pd.Series pd.Categorical pd.cut pd.to_numeric pd.to_datetime pd.to_timedelta
    """
)
_SETTINGS_FIRST = _words("searchsorted take polyval")
_ACCESSOR_MIXES = _words("str.cat str.get_dummies str.extractall dt.freq")
_GIVE_NUMBERS = {
    *(_COMPARISONS | _SPLINES),
    *_words("isin between isna notna as.numeric as.integer stateful pd.to_numeric pd.to_datetime"),
    *_words("pd.to_timedelta str.len str.contains str.startswith str.endswith"),
}
_TEXT_TYPES = str, object, "str", "string", "object", "category"


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, FunctionType):
        value = [cell.cell_contents for cell in value.__closure__ or ()]
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _leaves(part)
    else:
        yield value


def _rows_in(value: Any) -> list[Rows]:
    return [leaf for leaf in _leaves(value) if isinstance(leaf, Rows)]


def holds_objects(value: Any) -> bool:
    """Whether there may be text in it, or other Python objects that arithmetic can make grow."""
    return any(
        leaf.objects
        if isinstance(leaf, Rows)
        else isinstance(leaf, str | bytes | int | np.ndarray | pd.Series | pd.Index)
        and np.asarray(leaf).dtype.kind in "OSUT"
        for leaf in _leaves(value)
    )


def _gives_objects(name: str, args: Sequence[Any], options: Options) -> bool:
    if name in _GIVE_NUMBERS:
        return False
    if name == "astype":
        dtype = [*args[1:], *options.values()][0]
        return isinstance(dtype, type | str) and dtype in _TEXT_TYPES
    return holds_objects(args[1:] if name in ("map", "apply", "replace") else args)


def _settings_mix_rows(name: str, args: Sequence[Any], options: Options) -> bool:
    """The uses of a listed function that look at other rows after all."""
    second = args[1] if len(args) > 1 else None
    match name:
        case "where":  # alone, a condition gives positions
            return len(args) + len(options) == 1
        case "pd.cut":  # a number of bins divides the range of the rows at hand
            return np.ndim(options.get("bins", second)) == 0
        case "pd.to_datetime":  # the first row's format is taken for all
            return args[0].objects and "format" not in options
        case "apply":  # to a table's columns, or of a method by its name
            return args[0].table or isinstance(second, str | list | dict) or "by_row" in options
        case "stack" | "pd.concat":
            return options.get("axis", second) not in (1, -1, "columns")
    return bool(options.keys() & {"ndmin", "shape", "limit", "expand"})


class Trace:
    """One run of a term without data. `obstacle` names the first thing in it that mixes rows."""

    def __init__(self, length: int = -1, watch: Watcher | None = None) -> None:
        self.length, self.watch = length, watch or (lambda *_: None)
        self.obstacle: str | None = None

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        watch, self.watch = self.watch, lambda *_: None
        try:
            yield
        finally:
            self.watch = watch

    def refuse(self, obstacle: str) -> Rows:
        self.obstacle = self.obstacle or obstacle
        return Rows(self)

    def _goes_by_position(self, value: Any) -> bool:
        """Whether a fixed operand pairs its values with the training rows, as `x * array` does."""
        if isinstance(value, list | tuple | dict) and _rows_in(value):
            return any(map(self._goes_by_position, _leaves(value)))
        if isinstance(value, np.ndarray):
            return self.length in value.shape
        if isinstance(value, Rows | str):
            return False
        labelled = isinstance(value, pd.Series | pd.DataFrame | _Index)
        return labelled or (isinstance(value, Sized) and len(value) == self.length)

    def _within_rows(self, name: str, args: Sequence[Any], options: Options) -> Rows | None:
        """Operations that combine or arrange the columns of each row, in the forms that do."""
        match args:
            case [Rows(table=True)] if name in _REDUCTIONS and options.get("axis") in (1, -1):
                return Rows(self)
            case [[Rows(table=False), *_] as columns] if name in _REDUCTIONS:
                across = options == {"axis": 0} and len(_rows_in(columns)) == len(columns)
                return Rows(self) if across else None
            case [Rows(table=True), np.ndarray() as fixed] if name in ("matmul", "dot"):
                return Rows(self, table=fixed.ndim > 1)
            case [Rows(table=False) as column, *shape] if name == "reshape":
                return replace(column, table=True) if list(_leaves(shape)) == [-1, 1] else None
        return None

    def apply(self, name: str, /, *args: Any, **options: Any) -> Rows:
        """The result of a named operation, some of whose arguments have a value a row."""
        self.watch(name, args, options)
        if isinstance(options.get("index"), _Index):
            del options["index"]
        if name in _SETTINGS_FIRST and len(args) > 1:
            args = args[1], args[0], *args[2:]
        given = [*args, *options.values()]
        rows = _rows_in(given)
        if (within := self._within_rows(name, args, options)) is not None:
            return within
        if name in _ELEMENTWISE:
            if any(map(self._goes_by_position, given)):
                return self.refuse("an array that is matched with the rows by position")
            # A list of columns is a matrix on its side, and a table less a column broadcasts.
            listed = not all(isinstance(part, Rows) or not _rows_in(part) for part in given)
            crossed = listed or len({part.table for part in rows}) > 1
            known = name in _STACKS or name == "select" or not crossed
        else:
            listed = name in _WITH_SETTINGS | _SETTINGS_FIRST or name.startswith(("str.", "dt."))
            alone = isinstance(given[0], Rows) and len(rows) == 1
            known = listed and alone and name not in _ACCESSOR_MIXES
        if not known or _settings_mix_rows(name, args, options):
            return self.refuse(f"`{name}`")
        declared = name == "pd.Categorical" and (len(args) > 1 or "categories" in options)
        return Rows(
            self,
            objects=_gives_objects(name, args, options),
            table=name in _STACKS | _SPLINES or any(part.table for part in rows),
            coded=declared or name in ("cut", "pd.cut"),
        )

    def call(self, name: str, function: Any, /, *args: Any, **options: Any) -> Any:
        """A library's function is run only on fixed values."""
        if _rows_in([args, options]):
            return self.apply(name, *args, **options)
        self.watch(name, args, options)
        return function(*args, **options)

    def call_in_formula(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """A call that stands in the formula itself, and so can keep a state."""
        if getattr(function, "__is_stateful_transform__", False):
            return self.call("stateful", function, *args, **options)
        if isinstance(function, type) and issubclass(function, np.number):
            return self.call("asarray", function, *args)
        if isinstance(function, _Library) and function._target is pd.to_datetime and args:
            options = {"format": None} | options  # it keeps the one that it found in training
        elif isinstance(function, BuiltinMethodType | MethodType):
            prefix = "str." if isinstance(function.__self__, str | bytes) else ""
            self.watch(prefix + function.__name__, (function.__self__, *args), options)
        return function(*args, **options)

    def stand_in(self, value: Any) -> Any:
        """What traced code sees in place of a module, a function or an array."""
        if isinstance(value, OwnFunction):
            return lambda *args, **options: value.bound(self.stand_in)(*args, **options)
        if isinstance(value, partial):
            return partial(self.stand_in(value.func), *value.args, **value.keywords)
        if isinstance(value, np.ndarray):
            return value.view(_Lookup)
        if (
            isinstance(value, ModuleType | SimpleNamespace)
            or value is np.c_
            or _library_name(value)
        ):
            return _Library(self, value)
        return value

    def finish(self, result: Any) -> None:
        """The term's value must be a column, a table or a dict of columns."""
        columns = result.values() if isinstance(result, dict) else [result]
        if not all(isinstance(column, Rows) for column in columns):
            self.refuse("a value that is not computed row by row")


def _library_name(function: Any) -> str | None:
    """The name by which the lists above would know a library's function."""
    if isinstance(function, Vectorized):
        return "ufunc"
    if isinstance(function, np.ufunc | np.vectorize) and function.signature is None:
        name = getattr(function, "__name__", "")
        return name if name in _ELEMENTWISE else "ufunc"
    if isinstance(function, type) and function not in (pd.Series, pd.DataFrame, pd.Categorical):
        return None
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    prefix = {"numpy": "", "jax": "", "scipy": "", "pandas": "pd."}.get(library)
    name = getattr(function, "__name__", "scipy" if library == "scipy" else None)  # `stats.norm`
    if prefix is None or name is None:
        return None
    return f"{prefix or 'np.'}{name}" if name in _STATEFUL else prefix + name


class _Library:
    """A module, a library's function or `np.c_`, whose uses are traced."""

    def __init__(self, trace: Trace, target: Any) -> None:
        self._trace, self._target = trace, target

    def __getattr__(self, name: str) -> Any:
        return self._trace.stand_in(getattr(self._target, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._trace.call(str(_library_name(self._target)), self._target, *args, **options)

    def __getitem__(self, columns: Any) -> Any:
        return self._trace.call("column_stack", self._target.__getitem__, columns)

    def __instancecheck__(self, value: Any) -> bool:
        return issubclass(pd.Series if isinstance(value, Rows) else type(value), self._target)


class _Lookup(np.ndarray):
    """A fixed array, which a column may index."""

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Rows) and len(self) != key.trace.length:
            return key.trace.apply("take", self, key)
        return super().__getitem__(key)


class _Index:
    """The rows' own index, which may only label a new Series."""


@dataclass(frozen=True)
class _Accessor:
    """`x.str`, `x.dt` or `x.cat`."""

    rows: Rows
    kind: str

    def __getattr__(self, name: str) -> Any:
        trace = self.rows.trace
        if self.kind == "cat":
            return self.rows.codes if name == "codes" else trace.refuse(f"`cat.{name}`")
        method = partial(trace.apply, f"{self.kind}.{name}", self.rows)
        return method if callable(getattr(getattr(pd.Series, self.kind), name, None)) else method()

    def __getitem__(self, key: Any) -> Rows:
        return self.rows.trace.apply("str.slice", self.rows, key)


@dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """Stands for a value a row."""

    trace: Trace
    objects: bool = False  # it may hold text
    table: bool = False  # it has several columns
    coded: bool = False  # its categories are fixed, and so are their codes

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("str", "dt", "cat"):
            return _Accessor(self, name)
        if name == "values":
            return self
        if name in ("index", "name"):
            return _Index() if name == "index" else None
        if name == "codes" and self.coded:
            return Rows(self.trace)
        if name in _ELEMENTWISE | _WITH_SETTINGS | _REDUCTIONS | {"dot", "reshape"}:
            return partial(self.trace.apply, name, self)
        return self.trace.refuse(f"`{name}`")

    def __call__(self, *args: Any, **options: Any) -> Rows:
        return self  # a method that was refused; the rest of the term is still traced

    def __getitem__(self, key: Any) -> Rows:
        match key:
            case (slice(start=None, stop=None, step=None), columns) if not _rows_in(columns):
                if self.table != (columns is None):
                    return replace(self, table=not isinstance(columns, int))
        return self.trace.refuse("a choice of rows with `[]`")

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, Rows) or not pd.api.types.is_scalar(value):
            self.trace.refuse("a choice of rows with `[]`")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Rows:
        name = str(_library_name(ufunc)) if method == "__call__" else method
        return self.trace.apply(name, *args, **options)

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Rows:
        return self.trace.apply(str(_library_name(function)), *args, **options)

    def _operate(self, name: str, *others: Any) -> Rows:
        return self.trace.apply(name, self, *others)

    def _read(self, obstacle: str, *args: Any, **options: Any) -> NoReturn:
        self.trace.refuse(obstacle)
        raise TypeError(obstacle)

    __array__ = partialmethod(_read, "a function that takes the whole column")
    __iter__ = partialmethod(_read, "a loop over the rows")
    __len__ = partialmethod(_read, "the number of rows")
    __bool__ = partialmethod(_read, "an `if` on the whole column")


for _name in _COMPARISONS | _OPERATORS | _words("neg pos abs invert round"):
    setattr(Rows, f"__{_name}__", partialmethod(Rows._operate, _name))
for _name in _OPERATORS:
    setattr(Rows, f"__r{_name}__", partialmethod(Rows._operate, _name))
