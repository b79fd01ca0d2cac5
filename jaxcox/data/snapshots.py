"""The caller's settings and functions as they are at the fit, whatever becomes of them later."""

import copy
import site
import sys
import sysconfig
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

_INSTALLED = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()


def _is_installed(path: str | None) -> bool:
    return str(path).startswith((*_INSTALLED, "<frozen"))


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that the code mentions, in its inner functions too."""
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


@dataclass(eq=False)
class OwnFunction:
    """The caller's function, with copies of the values that it reads."""

    original: FunctionType
    globals: dict[str, Any] = field(default_factory=dict)
    closure: list[Any] = field(default_factory=list)
    defaults: list[Any] = field(default_factory=list)
    keyword_defaults: dict[str, Any] = field(default_factory=dict)

    def bound(self, convert: Callable[[Any], Any] = lambda value: value) -> FunctionType:
        """A plain function that sees those values, each converted."""
        code = self.original.__code__
        seen = self.original.__globals__ | self.globals
        return FunctionType(
            code,
            seen | {name: convert(seen[name]) for name in _names(code) & seen.keys()},
            argdefs=tuple(map(convert, self.defaults)),
            closure=tuple(CellType(convert(value)) for value in self.closure),
            kwdefaults={name: convert(value) for name, value in self.keyword_defaults.items()},
        )

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.bound()(*args, **options)


@dataclass(frozen=True)
class Vectorized:
    """`np.vectorize`, but with the dtype of all the results. NumPy takes that of the first row."""

    function: Callable[..., Any]
    excluded: set[Any]

    def __call__(self, *args: Any, **options: Any) -> np.ndarray:
        each = np.vectorize(self.function, "O", excluded=self.excluded)
        return np.array(each(*args, **options).tolist())


def _own_function(function: FunctionType, memo: dict[int, Any]) -> OwnFunction:
    own = memo[id(function)] = OwnFunction(function)  # before its values, which may include itself
    names = _names(function.__code__)
    keep = partial(snapshot, attributes=names, memo=memo)
    kept = {name: keep(function.__globals__[name]) for name in names & function.__globals__.keys()}
    # A library's module needs no copy, and would keep the fit from being pickled.
    own.globals = {name: value for name, value in kept.items() if not isinstance(value, ModuleType)}
    own.closure = [keep(cell.cell_contents) for cell in function.__closure__ or ()]
    own.defaults = list(map(keep, function.__defaults__ or ()))
    own.keyword_defaults = {k: keep(value) for k, value in (function.__kwdefaults__ or {}).items()}
    return own


def snapshot(
    value: Any, attributes: Collection[str] = (), memo: dict[int, Any] | None = None
) -> Any:
    """A deep copy. Of one of the caller's own modules, it holds just the given attributes."""
    memo = {} if memo is None else memo
    if isinstance(value, ModuleType):
        if value.__name__ in sys.builtin_module_names or _is_installed(vars(value).get("__file__")):
            return value
        found = vars(value).keys() & attributes
        rest = set(attributes) - found  # so that modules which import each other come to an end
        return SimpleNamespace({name: snapshot(vars(value)[name], rest, memo) for name in found})
    if isinstance(value, FunctionType) and not _is_installed(value.__code__.co_filename):
        return memo.get(id(value)) or _own_function(value, memo)
    if isinstance(value, partial):
        args, options = snapshot((value.args, value.keywords))
        return partial(snapshot(value.func, memo=memo), *args, **options)
    if isinstance(value, np.vectorize) and value.signature is None:
        function = snapshot(value.pyfunc, memo=memo)
        if value.otypes:
            return np.vectorize(function, value.otypes, excluded=value.excluded)
        return Vectorized(function, value.excluded)
    try:
        return copy.deepcopy(value, memo)
    except TypeError:  # a lock, a file or a connection
        return value
