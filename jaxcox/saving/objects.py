"""Results to JSON and arrays, and back."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from functools import cache
from importlib import import_module
from typing import Any, NoReturn

import numpy as np

from jaxcox.data.design import Design
from jaxcox.data.encoding import Strata
from jaxcox.data.expressions import Expression
from jaxcox.data.snapshots import snapshot
from jaxcox.errors import LoadError
from jaxcox.saving import WITHOUT_ROWS, Savable
from jaxcox.saving.formulas import essentials, forbidden_part, is_own
from jaxcox.saving.kinds import KINDS, Kind
from jaxcox.saving.subjects import (
    check_holds_no_rows,
    has_rows,
    strata_name_subjects,
    without_labels,
)
from jaxcox.saving.values import FORMS

_TAGS = {f"jaxcox.{kind.path}": tag for tag, kind in KINDS.items()}
_ROW_LABELS = re.compile(r" \(index .*\)(?=[.,;:])", re.DOTALL)  # as notes quote them


class Withheld:
    """Stands for rows that a file does not hold. Any use of it says so."""

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(WITHOUT_ROWS)

    __array__ = __bool__ = __getitem__ = __index__ = __iter__ = __len__ = _refuse
    __add__ = __sub__ = __mul__ = __mod__ = __matmul__ = __invert__ = __lt__ = __gt__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):  # pickle and copy look for these
            raise AttributeError(name)
        self._refuse()


class _WithheldCodes(Withheld):
    """The strata of new rows, which a prediction may select from without reading them."""

    def __getitem__(self, rows: Any) -> Withheld:  # type: ignore[override]
        return self


def _field_names(kind: Any) -> list[str]:
    if not dataclasses.is_dataclass(kind):
        return list(kind._fields)
    return [field.name for field in dataclasses.fields(kind)]


class Writer:
    def __init__(self, include_data: bool) -> None:
        self.include_data = include_data
        self.arrays: list[np.ndarray] = []
        self._numbers: dict[int, int] = {}  # an array that several objects share is written once
        self._private: Design | None = None  # the rows that the file must not give away

    def plain(self, value: Any) -> Any:
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, Withheld):
            if self.include_data:
                value._refuse()
            return ["withheld"]
        if isinstance(value, np.ndarray) and value.dtype != object:
            if self._numbers.setdefault(id(value), len(self.arrays)) == len(self.arrays):
                self.arrays.append(value)
            return ["array", self._numbers[id(value)]]
        if tag := _TAGS.get(f"{type(value).__module__}.{type(value).__name__}"):
            return [tag, self._fields(value, KINDS[tag])]
        for tag, form in FORMS.items():
            if isinstance(value, form.kind):
                return [tag, *map(self.plain, form.split(value))]
        raise ValueError(
            f"A saved model cannot hold a {type(value).__name__}. Use numbers, text or dates for "
            "labels and for a formula's settings."
        )

    def _without_subjects(self, value: Any) -> Any:
        # A result's design is known before any of its encoders is written.
        design = getattr(value, "_design", value)
        if isinstance(design, Design) and has_rows(design):
            self._private = design
        if self._private is not None:
            if isinstance(value, Expression):
                check_holds_no_rows(value, self._private)
                return dataclasses.replace(value, distinct={})
            if isinstance(value, Strata) and strata_name_subjects(self._private):
                return without_labels(value, Withheld())
        return value

    def _fields(self, value: Any, kind: Kind) -> dict[str, Any]:
        if isinstance(value, Expression):
            value = essentials(value)
        if not self.include_data:
            value = self._without_subjects(value)
        found = {name: getattr(value, name) for name in _field_names(type(value))}
        if isinstance(value, Savable):
            found |= value._packed()
        if not self.include_data and kind.kept is not None:
            found = {name: None if own is None else Withheld() for name, own in found.items()} | {
                name: found[name] if name in found else getattr(value, name)
                for name in kind.kept.split()
            }
            found |= dict.fromkeys(kind.emptied.split())
        found |= dict.fromkeys(kind.unused.split())
        for name in () if self.include_data else found.keys() & {"notes", "dropped", "absent"}:
            found[name] = type(found[name])(_ROW_LABELS.sub("", note) for note in found[name])
        if isinstance(value, Expression):
            if part := forbidden_part(value):
                raise ValueError(
                    f"`{value.label}` cannot be saved, since a file may not hold {part}. Compute "
                    "the column beforehand, or in a function of your own that you pass to `load`."
                )
            own = [k for k, v in value.context.items() if is_own(v)]
            found["context"] = {**value.context, **dict.fromkeys(own)}  # None: passed to `load`
        return {name: self.plain(part) for name, part in found.items()}


class Reader:
    def __init__(
        self,
        array: Callable[[int], np.ndarray],
        functions: Mapping[str, Any],
        given: dict[str, Any],
    ) -> None:
        self._array, self._functions, self._given = cache(array), functions, given

    def value(self, plain: Any) -> Any:
        if not isinstance(plain, list):
            return plain
        tag, *parts = plain
        if tag == "array":
            return self._array(*parts)
        if tag == "withheld":
            return Withheld()
        if tag in FORMS:
            return FORMS[tag].join(*map(self.value, parts))
        return self._object(KINDS[tag], {k: self.value(part) for k, part in parts[0].items()})

    def _context(self, label: str, context: Mapping[str, Any]) -> dict[str, Any]:
        own = [name for name, value in context.items() if value is None]
        for name in own:
            if name not in self._functions:
                raise LoadError(
                    f"`{label}` uses your own `{name}`, which a file cannot hold. Pass it, as in "
                    f"`load(path, functions={{{name!r}: {name}}})`."
                )
        return {
            **context,
            **{name: snapshot(self._functions[name], re.findall(r"\w+", label)) for name in own},
        }

    def _object(self, kind: Kind, found: dict[str, Any]) -> Any:
        module, _, name = kind.path.rpartition(".")
        own = getattr(import_module(f"jaxcox.{module}"), name)
        if issubclass(own, Savable):
            found |= own._unpacked(found, self._given)
        if own is Expression:
            found["context"] = self._context(found["label"], found["context"])
        if own is Strata and found.get("withheld") is not None:
            found["withheld"] = _WithheldCodes()
        # A field that a file lacks has its default.
        value = own(**{name: found.pop(name) for name in _field_names(own) if name in found})
        for name in found.keys() & f"{kind.kept} {kind.emptied}".split():
            vars(value)[name] = found[name]  # a cached property
        if own is Expression:
            if part := forbidden_part(value):
                raise LoadError(f"Its formula uses {part}, which is not allowed in a file.")
            value.obstacle = value.find_obstacle()  # of the functions given, or of an older file
        return value
