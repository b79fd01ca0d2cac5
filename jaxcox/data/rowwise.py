"""Whether a term gives each row a value from that row alone, decided by what it calls.

The term is traced, as JAX traces a function: each column is a `Rows`, which holds no data and knows
only the operations listed here. That reaches into the caller's own functions too.
"""

import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial, partialmethod
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from jaxcox.data.callers import answer_that_passes, library_call
from jaxcox.data.snapshots import STAND_IN, Uncopied, Vectorized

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
_REDUCTIONS = _words("sum prod mean median std var min max any all average norm reduce")
_STACKS = _words("column_stack stack pd.concat pd.DataFrame")
_ARRANGEMENTS = _words("dot reshape ravel flatten")
_CHOICES = _words("select choose case_when piecewise")  # these take lists of columns
_CONDITIONS = _COMPARISONS | _words("isin between isna notna isnan isfinite")
_LOGIC = _words("and or xor invert logical_and logical_or logical_not")
# Libraries' classes whose objects take each row alone, by a call or by `.transform`.
_CURVES = _words("PPoly BSpline UnivariateSpline interp1d poly1d")
_SCALERS = _words("StandardScaler MinMaxScaler MaxAbsScaler RobustScaler PowerTransformer")

# Any argument of these may have a value a row. Formula functions, NumPy's and methods share names.
_ELEMENTWISE = {
    *(name for name, f in vars(np).items() if isinstance(f, np.ufunc) and f.signature is None),
    *(_COMPARISONS | _OPERATORS | _SERIES_OPERATORS | _STACKS | _CHOICES),
    *(f"r{name}" for name in _SERIES_OPERATORS),
    *_words("neg pos ufunc ceiling round around clip where mask ifelse pmin pmax between fix real"),
    *_words("isclose nan_to_num sinc fillna isna notna pd.isna pd.notna cdf sf pdf logpdf ppf"),
    *_words("scale center standardize strata interaction as.numeric as.integer"),
}
# Only the first argument of these may; the others are settings, such as breaks or a dict.
_WITH_SETTINGS = _SPLINES | _words(
    """
    C factor as.factor relevel cut stateful isin map apply replace interp digitize
    astype array asarray asanyarray to_numpy copy rename zeros_like ones_like full_like
    atleast_1d to_frame boxcox yeojohnson scaler.transform cat.rename_categories
    pd.Series pd.Categorical pd.cut pd.to_numeric pd.to_datetime pd.to_timedelta pd.DatetimeIndex
    """
)
_SETTINGS_FIRST = _words("searchsorted take polyval")
_ACCESSOR_MIXES = _words("str.get_dummies str.extractall dt.freq")
_GIVE_NUMBERS = {
    *(_COMPARISONS | _SPLINES),
    *_words("isin between isna notna as.numeric as.integer stateful pd.to_numeric pd.to_datetime"),
    *_words("pd.to_timedelta str.len str.contains str.startswith str.endswith"),
}
_CONTAINERS = pd.Series, pd.DataFrame, pd.Categorical, pd.DatetimeIndex
_CHOICE = "a choice of rows with `[]`"
_CASTS = _words("astype array asarray asanyarray to_numpy")
_WORD_OPTIONS = _words("axis side mode na_action errors inclusive name")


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
        else leaf is str
        or (
            isinstance(leaf, str | bytes | int | np.ndarray | pd.Series | pd.Index)
            and np.asarray(leaf).dtype.kind in "OSUT"
        )
        for leaf in _leaves(value)
    )


def _setting(name: str, args: Sequence[Any], options: Options) -> Any:
    """The argument after the column, by position or by name."""
    return args[1] if len(args) > 1 else options.get(name)


def _gives_objects(name: str, args: Sequence[Any], options: Options) -> bool:
    if name in _GIVE_NUMBERS:
        return False
    dtype = _setting("dtype", args if name in _CASTS else (), options)
    if dtype is not None:
        return pd.api.types.pandas_dtype(dtype).kind not in "biufcmM"
    values = args[1:] if name in ("map", "apply", "replace") else args
    return holds_objects([values, [options[key] for key in options.keys() - _WORD_OPTIONS]])


def _gives_frame(name: str, args: Sequence[Any], options: Options) -> bool:
    if name == "str.extract":
        return options.get("expand", True) or re.compile(_setting("pat", args, options)).groups > 1
    return name in ("pd.DataFrame", "pd.concat", "to_frame", "dt.isocalendar")


def _settings_mix_rows(name: str, args: Sequence[Any], options: Options) -> bool:
    """The uses of a listed function that look at other rows after all."""
    second = args[1] if len(args) > 1 else None
    match name:
        case "where":  # alone, a condition gives positions
            return len(args) + len(options) == 1
        case "pd.cut":  # a number of bins divides the range of the rows at hand
            return np.ndim(options.get("bins", second)) == 0
        case "pd.to_datetime":  # the first row's format is taken for all
            return args[0].objects and options.get("format") is None
        case "boxcox" | "yeojohnson":  # the power is estimated from the rows at hand
            return _setting("lmbda", args, options) is None
        case "str.cat":  # alone, it joins the rows
            return not isinstance(_setting("others", args, options), Rows)
        case "cat.rename_categories":  # a list goes by the categories of the rows at hand
            return not (args[0].coded or isinstance(second, dict))
        case "str.extract":
            return False
        case "apply":  # to a table's columns, or of a method by its name
            return args[0].table or isinstance(second, str | list | dict) or "by_row" in options
        case "stack" | "pd.concat":
            return options.get("axis", second) not in (1, -1, "columns")
    return any(options.get(key) for key in ("ndmin", "shape", "limit", "expand"))


class Trace:
    """One run of a term without data. `obstacle` names the first thing in it that mixes rows."""

    def __init__(self, length: int = -1, watch: Watcher | None = None) -> None:
        self.length, self.watch = length, watch or (lambda *_: None)
        self.obstacle: str | None = None
        self.pending: list[Rows] = []  # values that mix rows, but may yet be put to a harmless use
        self.writes = 0  # a condition means other rows after any assignment
        self._operands: list[Any] = []  # kept, so that their ids stay theirs

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        watch, self.watch = self.watch, lambda *_: None
        try:
            yield
        finally:
            self.watch = watch

    def refuse(self, obstacle: str) -> Rows:
        self.obstacle = self.obstacle or (self.pending[0].mixes if self.pending else obstacle)
        return Rows(self)

    def _defer(self, name: str, *, sideways: bool = False) -> Rows:
        self.pending.append(Rows(self, mixes=f"`{name}`", sideways=sideways))
        return self.pending[-1]

    def excuse(self, value: Rows) -> None:
        self.pending = [other for other in self.pending if other is not value]

    def _condition(self, name: str, given: Sequence[Any]) -> Hashable:
        """Equal for booleans that are computed alike, as in `y[x > 3] = x[x > 3]`."""
        logic = name in _LOGIC and all(isinstance(x, Rows) and x.condition for x in given)
        if not (logic or name in _CONDITIONS):
            return None
        self._operands.append(given)
        keys = [
            x if isinstance(x, int | float | str) else (x.condition if logic else (id(x),))
            for x in given
        ]
        return name, self.writes, *keys

    def _goes_by_position(self, value: Any) -> bool:
        """Whether a fixed operand pairs its values with the training rows, as `x * array` does."""
        if isinstance(value, list | tuple | dict):
            one_a_row = len(value) == self.length and not _rows_in(value)
            return one_a_row or any(map(self._goes_by_position, _leaves(value)))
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
                return None if _rows_in(options) else Rows(self)
            case [Rows()] if name in _REDUCTIONS and not options:
                return self._defer(name)  # it may only check the input
            case [[Rows(table=False), *_] as columns] if name in ("array", "vstack", "stack"):
                alike = all(isinstance(x, Rows) and not x.table for x in columns)
                if alike and not options:
                    return self._defer(name, sideways=True)
            case [Rows() as values] if name in ("ravel", "flatten"):
                return Rows(self, values.objects)  # of several columns, too many values for a fit
            case [[Rows(table=False), *_] as columns] if name in _REDUCTIONS:
                across = options == {"axis": 0} and len(_rows_in(columns)) == len(columns)
                return Rows(self) if across else None
            case [Rows(table=True), np.ndarray() as fixed] if name in ("matmul", "dot"):
                return Rows(self, table=fixed.ndim > 1)
            case [Rows(table=False) as column, *shape] if name == "reshape":
                return replace(column, table=True) if list(_leaves(shape)) == [-1, 1] else None
        return None

    def apply(self, name: str, /, *args: Any, **options: Any) -> Any:
        """The result of a named operation, some of whose arguments have a value a row."""
        self.watch(name, args, options)
        if isinstance(options.get("index"), _Index):
            del options["index"]
        if name in _SETTINGS_FIRST and len(args) > 1:
            args = args[1], args[0], *args[2:]
        given = [*args, *options.values()]
        rows = _rows_in(given)
        if mixed := [part for part in rows if part.mixes]:
            tested = name in _COMPARISONS | {"invert"} and len(rows) == 1 and not rows[0].sideways
            return rows[0] if tested else self.refuse(str(mixed[0].mixes))
        if len({part.chosen for part in rows}) > 1:
            return self.refuse(_CHOICE)
        if name in ("isscalar", "ndim"):
            return name == "ndim" and 1 + rows[0].table
        if name == "piecewise":
            pieces = [piece(args[0], *args[3:]) if callable(piece) else piece for piece in args[2]]
            rows = _rows_in(given := [*args[:2], pieces])
            if any(part.mixes or part.chosen for part in rows):
                return self.refuse("`piecewise`")
        if not rows[0].chosen and (within := self._within_rows(name, args, options)) is not None:
            return within
        if name in _ELEMENTWISE or name == "str.cat":
            if any(map(self._goes_by_position, given)):
                return self.refuse("an array that is matched with the rows by position")
            # A list of columns is a matrix on its side, and a table less a column broadcasts.
            listed = not all(isinstance(part, Rows) or not _rows_in(part) for part in given)
            crossed = listed or len({part.table for part in rows}) > 1
            known = name in _STACKS | _CHOICES or not crossed
        else:
            listed = name in _WITH_SETTINGS | _SETTINGS_FIRST or name.startswith(("str.", "dt."))
            alone = isinstance(given[0], Rows) and len(rows) == 1
            known = listed and alone and name not in _ACCESSOR_MIXES
        if not known or _settings_mix_rows(name, args, options):
            return self.refuse(f"`{name}`")
        if name == "pd.DatetimeIndex":
            return _Accessor(rows[0], "dt")
        declared = name == "pd.Categorical" and _setting("categories", args, options) is not None
        frame = _gives_frame(name, args, options)
        return Rows(
            self,
            objects=_gives_objects(name, args, options),
            table=frame or name in _STACKS | _SPLINES or any(part.table for part in rows),
            frame=frame,
            coded=declared or name in ("cut", "pd.cut"),
            condition=self._condition(name, [*given, *options]),
            chosen=rows[0].chosen,
        )

    def call(self, name: str, function: Any, /, *args: Any, **options: Any) -> Any:
        """A library's function is run only on fixed values."""
        if _rows_in([args, options]):
            return self.apply(name, *args, **options)
        self.watch(name, args, options)
        if isinstance(options.get("index"), _Index) and all(map(pd.api.types.is_scalar, args)):
            frame = name == "pd.DataFrame"
            if (frame or name == "pd.Series") and "data" not in options:
                return Rows(self, holds_objects(args), table=frame, frame=frame)
        return function(*args, **options)

    def call_in_formula(self, function: Any, /, *args: Any, **options: Any) -> Any:
        """A call that stands in the formula itself, and so can keep a state."""
        if getattr(function, "__is_stateful_transform__", False):
            return self.call("stateful", function, *args, **options)
        if isinstance(function, type) and issubclass(function, np.number):
            return self.call("asarray", function, *args)
        if isinstance(function, _Library) and function._target is pd.to_datetime and args:
            options = {"format": "kept"} | options  # it keeps the one that it found in training
        elif isinstance(function, BuiltinMethodType | MethodType):
            prefix = "str." if isinstance(function.__self__, str | bytes) else ""
            self.watch(prefix + function.__name__, (function.__self__, *args), options)
        context = copy_context()
        context.run(STAND_IN.set, self.stand_in)
        return context.run(function, *args, **options)

    def stand_in(self, value: Any) -> Any:
        """What traced code sees in place of a module, a function or an array."""
        if isinstance(value, Uncopied):
            return self.refuse(f"`{value.part}`, which cannot be copied and so may change")
        if _is_of(value, "sklearn", _SCALERS):
            return _Scaler(self, value)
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
        if self.pending or not all(isinstance(column, Rows) for column in columns):
            self.refuse("a value that is not computed row by row")
        elif mixed := [column for column in columns if column.mixes or column.chosen]:
            self.refuse(mixed[0].mixes or _CHOICE)


def _is_of(value: Any, library: str | tuple[str, ...], classes: set[str]) -> bool:
    """Whether it is of one of a library's classes, without importing that library."""
    kinds = type(value).__mro__
    return kinds[0].__module__.startswith(library) and any(k.__name__ in classes for k in kinds)


def _library_name(function: Any) -> str | None:
    """The name by which the lists above would know a library's function."""
    if isinstance(function, Vectorized):
        return "ufunc"
    if isinstance(function, np.ufunc | np.vectorize) and function.signature is None:
        name = getattr(function, "__name__", "")
        return name if name in _ELEMENTWISE else "ufunc"
    if _is_of(function, ("scipy.", "numpy"), _CURVES):
        return "interp"
    if isinstance(function, type) and function not in _CONTAINERS:
        return None
    library = str(getattr(function, "__module__", "")).partition(".")[0]
    prefix = {"numpy": "", "jax": "", "scipy": "", "pandas": "pd."}.get(library)
    kind = type(function).__name__ if library == "scipy" else None  # as `stats.norm` has no name
    name = getattr(function, "__name__", kind)
    if prefix is None or name is None:
        return None
    return f"{prefix or 'np.'}{name}" if name in _STATEFUL else prefix + name


class _Library:
    """A module, a library's function or `np.c_`, whose uses are traced."""

    def __init__(self, trace: Trace, target: Any) -> None:
        self._trace, self._target = trace, target

    def __getattr__(self, name: str) -> Any:
        if name == "reduce" and isinstance(self._target, np.ufunc):
            return partial(self._trace.call, "reduce", self._target.reduce, axis=0)
        return self._trace.stand_in(getattr(self._target, name))

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._trace.call(str(_library_name(self._target)), self._target, *args, **options)

    def __getitem__(self, columns: Any) -> Any:
        return self._trace.call("column_stack", self._target.__getitem__, columns)

    def __instancecheck__(self, value: Any) -> bool:
        return issubclass(pd.Series if isinstance(value, Rows) else type(value), self._target)


class _Scaler(_Library):
    """One of scikit-learn's fitted scalers."""

    def __getattr__(self, name: str) -> Any:
        if name == "transform":
            return partial(self._trace.call, "scaler.transform", self._target.transform)
        return super().__getattr__(name)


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
        if (self.kind, name) == ("cat", "codes"):
            return self.rows.codes
        if not hasattr(getattr(pd.Series, self.kind), name):  # an index of dates has others too
            return trace.refuse(f"`{name}`")
        method = partial(trace.apply, f"{self.kind}.{name}", self.rows)
        return method if callable(getattr(getattr(pd.Series, self.kind), name, None)) else method()

    def __getitem__(self, key: Any) -> Rows:
        return self.rows.trace.apply("str.slice", self.rows, key)


@dataclass(eq=False, repr=False)
class Rows:
    """Stands for a value a row."""

    trace: Trace
    objects: bool = False  # it may hold text
    table: bool = False  # it has several columns
    coded: bool = False  # its categories are fixed, and so are their codes
    frame: bool = False  # it is a table in which `[]` picks a column
    condition: Hashable = None  # how it was computed, if it is boolean
    chosen: Hashable = None  # the condition that picked its rows, if it has only some
    mixes: str | None = None  # the call that made it a summary, or a matrix on its side
    sideways: bool = False

    __array_priority__ = pd.Series.__array_priority__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("str", "dt", "cat"):
            return _Accessor(self, name)
        if name == "T" and self.sideways:
            self.trace.excuse(self)
            return Rows(self.trace, table=True)
        if self.mixes:
            return self.trace.refuse(self.mixes)
        if name in ("values", "array"):
            return self
        if name == "loc":
            return replace(self, frame=False)
        if name == "ndim":
            return 1 + self.table
        if name == "pipe":
            return lambda function, *args, **options: function(self, *args, **options)
        if name in ("year", "week", "day") and self.frame:  # of `isocalendar`
            return self[name]
        if name in ("index", "name") and not self.chosen:
            return _Index() if name == "index" else None
        if name == "codes" and self.coded:
            return Rows(self.trace, chosen=self.chosen)
        if name in _ELEMENTWISE | _WITH_SETTINGS | _REDUCTIONS | _ARRANGEMENTS:
            return partial(self.trace.apply, name, self)
        return self.trace.refuse(library_call() or f"`{name}`")

    def __call__(self, *args: Any, **options: Any) -> Rows:
        return self  # a method that was refused; the rest of the term is still traced

    def __getitem__(self, key: Any) -> Rows:
        match key:
            case (slice(start=None, stop=None, step=None), columns) if not _rows_in(columns):
                if self.table != (columns is None):
                    return replace(self, table=not isinstance(columns, int), condition=None)
            case str() | int() if self.frame:
                return replace(self, table=False, frame=False)
            case Rows(table=False, chosen=None) if key.condition and not self.chosen:
                return replace(self, chosen=key.condition, condition=None)
        return self.trace.refuse(_CHOICE)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.trace.writes += 1
        match key, value:
            case Rows(mixes=None, chosen=None), Rows(mixes=None, table=False):
                by_row = bool(key.condition) and value.chosen == key.condition
            case str(), Rows(mixes=None, chosen=None):
                by_row = self.frame
            case Rows(mixes=None, chosen=None), _:
                by_row = pd.api.types.is_scalar(value)
            case _:
                by_row = self.frame and isinstance(key, str) and pd.api.types.is_scalar(value)
        if not by_row or self.chosen:
            self.trace.refuse(_CHOICE)
        elif self.condition:
            self.condition = "assigned", self.trace.writes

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

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        self._read(f"{library_call() or 'a function'}, which takes the whole column")

    def __bool__(self) -> bool:
        """An `if` or `assert` that can only raise an error changes no row's value."""
        if self.mixes and (answer := answer_that_passes()) is not None:
            self.trace.excuse(self)
            return answer
        self._read("an `if` on the whole column")

    __iter__ = partialmethod(_read, "a loop over the rows")
    __len__ = partialmethod(_read, "the number of rows")


for _name in _COMPARISONS | _OPERATORS | _words("neg pos abs invert round"):
    setattr(Rows, f"__{_name}__", partialmethod(Rows._operate, _name))
for _name in _OPERATORS:
    setattr(Rows, f"__r{_name}__", partialmethod(Rows._operate, _name))
