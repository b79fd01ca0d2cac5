"""The caller's settings and code as they are at the fit, whatever becomes of them later."""

import builtins
import copyreg
import inspect
import io
import os
import pickle
import site
import sys
import sysconfig
from abc import ABCMeta
from collections.abc import Callable, Collection
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from pathlib import Path
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

_INSTALLED = (
    *(sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()),
    *(f"{Path(__file__).parents[1]}{os.sep}", "<frozen"),
)
_PLAIN = {type(None), bool, int, float, str, bytes, tuple, list, dict, set, frozenset}

# While a term is traced, this gives what the caller's functions see in place of each value.
STAND_IN: ContextVar[Callable[[Any], Any] | None] = ContextVar("stand_in", default=None)


def is_own_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(_INSTALLED)


def _is_own_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ in sys.builtin_module_names:
        return False
    package = sys.modules.get(module.__name__.partition(".")[0], module)  # a C module has no file
    return not str(vars(package).get("__file__")).startswith(_INSTALLED)


def _is_own_class(kind: type) -> bool:
    return _is_own_module(sys.modules.get(kind.__module__))


def _is_own_function(value: Any) -> bool:
    """Also if a library's decorator is around it."""
    return isinstance(value, FunctionType) and any(
        isinstance(layer, FunctionType) and is_own_code(layer.__code__)
        for layer in (value, inspect.unwrap(value))
    )


def _names(code: CodeType) -> set[str]:
    """The globals and attributes that the code mentions, in its inner functions too."""
    inner = (_names(part) for part in code.co_consts if isinstance(part, CodeType))
    return set(code.co_names).union(*inner)


class OwnFunction:
    """The caller's function, with copies of the values that it reads."""

    def __init__(self, original: Any) -> None:
        self._original = original  # with its `functools.cache`, which is how pickle finds it
        self._globals: dict[str, Any] = {}
        self._closure: list[Any] = []
        self._defaults: list[Any] = []
        self._keyword_defaults: dict[str, Any] = {}
        self._imported: dict[str, Any] = {}
        self._results: dict[Any, Any] = {}
        self.__name__, self.__qualname__ = original.__name__, original.__qualname__

    @property
    def _function(self) -> Any:
        cached = not isinstance(self._original, FunctionType)
        return self._original.__wrapped__ if cached else self._original

    def _import(self, *args: Any, **options: Any) -> Any:
        """A module of the caller's own stays as the function first saw it."""
        module = builtins.__import__(*args, **options)
        if _is_own_module(module):
            if module.__name__ not in self._imported:
                self._imported[module.__name__] = snapshot(module, _names(self._function.__code__))
            module = self._imported[module.__name__]
        return stand_in(module) if (stand_in := STAND_IN.get()) else module

    def _bound(self) -> FunctionType:
        """A plain function that sees those values."""
        code, convert = self._function.__code__, STAND_IN.get() or (lambda value: value)
        seen = self._function.__globals__ | self._globals
        seen |= {name: convert(seen[name]) for name in _names(code) & seen.keys()}
        seen["__builtins__"] = vars(builtins) | {"__import__": self._import}
        return FunctionType(
            code,
            seen,
            argdefs=tuple(map(convert, self._defaults)),
            closure=tuple(CellType(convert(value)) for value in self._closure),
            kwdefaults={name: convert(value) for name, value in self._keyword_defaults.items()},
        )

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        if self._function is self._original or STAND_IN.get():
            return self._bound()(*args, **options)
        key = tuple((value, type(value)) for value in args), tuple(options.items())
        if key not in self._results:
            self._results[key] = self._bound()(*args, **options)
        return self._results[key]

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else MethodType(self, instance)


class _OwnClass(ABCMeta):
    """The type of a copy of one of the caller's classes."""

    _copy_of: type
    _copied: dict[str, Any]


def _class_like(original: type, bases: tuple[type, ...]) -> _OwnClass:
    members = {
        name: member
        for name, member in vars(original).items()
        if name not in ("__dict__", "__weakref__") and not isinstance(member, MemberDescriptorType)
    }
    return _OwnClass(original.__name__, bases, members | {"_copy_of": original, "_copied": {}})


def _set_members(own: _OwnClass, members: dict[str, Any]) -> None:
    for name, member in (members | {"_copied": members}).items():
        setattr(own, name, member)


def _reduce_class(own: _OwnClass) -> Any:
    return _class_like, (own._copy_of, own.__bases__), own._copied, None, None, _set_members


copyreg.pickle(_OwnClass, _reduce_class)


@dataclass(frozen=True)
class Vectorized:
    """`np.vectorize`, but with the dtype of all the results. NumPy takes that of the first row."""

    function: Callable[..., Any]
    excluded: set[Any]

    def __call__(self, *args: Any, **options: Any) -> np.ndarray:
        each = np.vectorize(self.function, "O", excluded=self.excluded)
        return np.array(each(*args, **options).tolist())


@dataclass(frozen=True)
class Uncopied:
    """A function or module that may change after the fit, because it uses `part`."""

    code: Any
    part: str

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.code(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.code, name)


@dataclass
class _Copier:
    # By id. The original is kept too, so that its id is not used again.
    copies: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    uncopied: list[str] = field(default_factory=list)

    def _remember[T](self, value: Any, copy: T) -> T:
        """Code is remembered before what it reads is copied, since that may include itself."""
        self.copies[id(value)] = value, copy
        return copy

    def copy(self, value: Any, attributes: Collection[str] | None = None) -> Any:
        if id(value) in self.copies:
            return self.copies[id(value)][1]
        if isinstance(value, ModuleType):
            return self._module(value, attributes) if _is_own_module(value) else value
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, MethodType):
            return MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, property):
            return property(*map(self.copy, (value.fget, value.fset, value.fdel)))
        if isinstance(value, staticmethod | classmethod):
            return type(value)(self.copy(value.__func__))
        if isinstance(value, np.vectorize) and value.signature is None:
            function = self.copy(value.pyfunc)
            if value.otypes:
                return np.vectorize(function, value.otypes, excluded=value.excluded)
            return Vectorized(function, value.excluded)
        if _is_own_function(value.__wrapped__ if _is_cached(value) else value):
            return self._function(value)
        wraps = callable(value) and _is_own_function(getattr(value, "__wrapped__", None))
        if wraps and not _is_own_class(type(value)):  # `jax.jit` keeps the function out of sight
            self.uncopied.append(value.__name__)
            return value
        return value if _is_shared(value) else self._remember(value, self._data(value))

    def _data(self, value: Any) -> Any:
        """`copy.deepcopy` would pass over the functions and classes inside. Pickle asks."""
        parts: list[Any] = []

        def set_aside(part: Any) -> str | None:
            if type(part) in _PLAIN or part is value or not _is_code_or_shared(part):
                return None
            parts.append(self.copy(part))
            return str(len(parts) - 1)

        writer: Any = pickle.Pickler(file := io.BytesIO(), protocol=4)
        writer.persistent_id = set_aside
        writer.dump(value)
        reader: Any = pickle.Unpickler(io.BytesIO(file.getvalue()))
        reader.persistent_load = lambda place: parts[int(place)]
        return reader.load()

    def _module(self, module: ModuleType, attributes: Collection[str] | None) -> SimpleNamespace:
        if attributes is None:
            own = self._remember(module, SimpleNamespace())
            names = [name for name in vars(module) if not name.startswith("__")]
            vars(own).update({name: self.copy(vars(module)[name]) for name in names})
            return own
        found = vars(module).keys() & attributes
        rest = set(attributes) - found  # so that modules which import each other come to an end
        return SimpleNamespace({name: self.copy(vars(module)[name], rest) for name in found})

    def _function(self, original: Any) -> Any:
        if not _is_cached(original) and original.__code__.co_qualname.startswith("singledispatch."):
            if len(original.registry) == 1:  # as inside formulaic's stateful transforms
                return self.copy(original.__wrapped__)
            self.uncopied.append(original.__name__)
            return original
        own = self._remember(original, OwnFunction(original))
        function, names = own._function, _names(own._function.__code__)

        def copied(values: dict[str, Any]) -> dict[str, Any]:
            return {name: self.copy(value, names) for name, value in values.items()}

        kept = copied({k: value for k, value in function.__globals__.items() if k in names})
        # A library's module needs no copy, and would keep the fit from being pickled.
        own._globals = {k: value for k, value in kept.items() if not isinstance(value, ModuleType)}
        own._closure = [self.copy(cell.cell_contents, names) for cell in function.__closure__ or ()]
        own._defaults = [self.copy(value, names) for value in function.__defaults__ or ()]
        own._keyword_defaults = copied(function.__kwdefaults__ or {})
        vars(own).update(copied({k: v for k, v in vars(function).items() if k != "__wrapped__"}))
        return own

    def _class(self, original: type) -> type:
        if not _is_own_class(original) or isinstance(original, _OwnClass):
            return original
        if issubclass(original, Enum) and not any(map(_has_own_code, vars(original).values())):
            return original  # constants
        if type(original) not in (type, ABCMeta):  # a metaclass may do anything with a new class
            self.uncopied.append(original.__name__)
            return original
        bases = tuple(map(self.copy, original.__bases__))
        if id(original) in self.copies:  # a method of a base names it
            return self.copy(original)
        own = self._remember(original, _class_like(original, bases))
        members = {k: self.copy(v) for k, v in vars(original).items() if _is_written(k, v)}
        _set_members(own, members)
        return own


def _has_own_code(member: Any) -> bool:
    return _is_own_function(getattr(member, "__func__", getattr(member, "fget", member)))


def _is_written(name: str, member: Any) -> bool:
    """Whether the caller wrote a member of a class, and not Python, `dataclass` or `NamedTuple`."""
    if isinstance(member, staticmethod | classmethod):
        return name != "__new__" and _is_own_function(member.__func__)
    if isinstance(member, FunctionType):
        if not _is_own_function(member) or "__annotate" in name:
            return False
        code = getattr(inspect.unwrap(member), "__code__", member.__code__)
        return not code.co_qualname.startswith("__create_fn__")
    if isinstance(member, property | cached_property) or callable(member):
        return True
    return not (name.startswith(("__", "_abc_")) or inspect.isdatadescriptor(member))


def _is_cached(value: Any) -> bool:
    return hasattr(type(value), "cache_info")


def _is_shared(value: Any) -> bool:
    """Whether it is a library's function or constant, a sentinel, a lock or a connection."""
    try:
        parts = value.__reduce_ex__(4)
    except TypeError, ValueError, RuntimeError, pickle.PicklingError:
        return True
    match parts:
        case (_, (type() as kind,), None, None, None):  # it has no state
            return not _is_own_class(kind)
    return isinstance(parts, str)


def _is_code_or_shared(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # reducing one copies it
        return False
    return isinstance(value, type | MethodType | np.vectorize) or _is_shared(value)


def snapshot(value: Any, attributes: Collection[str] = ()) -> Any:
    """A deep copy. Of one of the caller's own modules, it holds just the given attributes."""
    copier = _Copier()
    copy = copier.copy(value, attributes)
    is_code = callable(copy) or isinstance(value, ModuleType)
    return Uncopied(copy, copier.uncopied[0]) if copier.uncopied and is_code else copy
