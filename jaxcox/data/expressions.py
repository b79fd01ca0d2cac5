"""One Python expression of a formula, evaluated with the state that it learned in training."""

import ast
import copy
import keyword
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.data.columns import Table, no_such_column
from jaxcox.data.transforms import CONSTANTS, FUNCTIONS
from jaxcox.data.values import check_not_numbers, check_spelling

_TOKEN = re.compile(
    r"""Q\((?P<quote>["'])(?P<quoted>.*?)(?P=quote)\)|"[^"]*"|'[^']*'|`(?P<ticked>[^`]*)`"""
    r"""|(?<![\w.)\]])(?P<name>[^\W\d][\w.]*)(?P<call>\s*\(|\s*=(?!=))?"""
)
_ESCAPED = re.compile(r"_x([0-9a-f]*)_x")
_NOT_HERE = {
    "frailty": "for rows that are not independent, use `cluster()`",
    "tt": "for an effect that changes with time, use `tv()`",
    "ridge": "pass `penalty=jaxcox.Ridge(strength)`",
    "tv": "it must stand alone as a term",
    "const": "it must stand alone as a term",
    "cluster": "it must stand alone as a term",
    "offset": "it must stand alone as a term",
}


def _escape(name: str) -> str:
    return f"_x{name.encode().hex()}_x"


def _name(identifier: str) -> str:
    found = _ESCAPED.fullmatch(identifier)
    return bytes.fromhex(found[1]).decode() if found else identifier


def escape_names(text: str, names: Collection[str]) -> str:
    """Make identifiers of column names that Python cannot parse: `ph.ecog`, `class`, backticks."""

    def rewrite(token: re.Match[str]) -> str:
        if (quoted := token["quoted"] or token["ticked"]) is not None:
            return _escape(quoted)
        name, call = token["name"], token["call"] or ""
        if name is None or "=" in call:
            return token[0]
        if call and name in FUNCTIONS:
            return _escape(name) + call if "." in name else token[0]
        parts = name.split(".")
        for length in range(len(parts) - bool(call), 0, -1):
            column = ".".join(parts[:length])
            if column in names:
                plain = length == 1 and column.isascii() and not keyword.iskeyword(column)
                return token[0] if plain else _escape(column) + name[len(column) :] + call
        if call and parts[0] in ("as", "is"):
            return _escape(name) + call
        return token[0]

    return _TOKEN.sub(rewrite, text)


def readable(source: str) -> str:
    """Undo `escape_names`, for labels and messages."""
    if _ESCAPED.fullmatch(source):
        return _name(source)

    def restore(found: re.Match[str]) -> str:
        name = _name(found[0])
        return name if name.replace(".", "_").isidentifier() else f"`{name}`"

    return _ESCAPED.sub(restore, source)


def parse(source: str) -> ast.expr:
    """Parse an expression, refusing what Python would read differently from R."""
    label = readable(source)
    try:
        tree = ast.parse(source.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(
            f"Cannot read `{label}`. Inside a call, a formula is Python: write `~` for R's `!` "
            "and `x.isin([1, 2])` for `%in%`, and put odd column names in backticks."
        ) from None
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ValueError(f"In `{label}`, Python reads `^` as XOR. Write `**` for a power.")
        if isinstance(node, ast.Compare) and any(
            isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr)
            for side in (node.left, *node.comparators)
        ):
            raise ValueError(
                f"In `{label}`, Python applies `&` and `|` before comparing. "
                "Put each comparison in brackets, as in `(a > 1) & (b < 2)`."
            )
    return tree


class _Instrument(ast.NodeTransformer):
    """Route calls through `_call`, which keeps state, and arithmetic through `_number`."""

    def __init__(self) -> None:
        self.calls = 0

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        self.calls += 1
        function = (
            ast.Constant(_name(node.func.id)) if isinstance(node.func, ast.Name) else node.func
        )
        arguments = [ast.Constant(self.calls), function, *node.args]
        return ast.Call(ast.Name("_call", ast.Load()), arguments, node.keywords)

    def visit_BinOp(self, node: ast.BinOp) -> ast.BinOp:
        self.generic_visit(node)
        if not isinstance(node.op, ast.BitAnd | ast.BitOr):
            node.left, node.right = (
                ast.Call(ast.Name("_number", ast.Load()), [side], [])
                for side in (node.left, node.right)
            )
        return node


@lru_cache(maxsize=1024)
def _compile(source: str) -> CodeType:
    tree = ast.Expression(_Instrument().visit(parse(source)))
    return compile(ast.fix_missing_locations(tree), "<formula>", "eval")


def _number(x: Any) -> Any:
    """Arithmetic as in R: True + True is 2, and integers do not overflow."""
    countable = isinstance(x, pd.Series | np.ndarray) and x.dtype.kind in "biu"
    return x.astype(float) if countable else x


@dataclass(frozen=True)
class Expression:
    label: str
    columns: Mapping[str, str]  # the column behind each identifier
    source: str | None = None  # None for a bare column
    context: Mapping[str, Any] = field(default_factory=dict)  # what it uses of the caller's names
    state: dict[int, Any] = field(default_factory=dict)  # by call; filled once, in training

    @property
    def inputs(self) -> list[str]:
        return list(self.columns.values())

    def evaluate(self, table: Table, *, training: bool) -> Any:
        if self.source is None:
            return table[self.inputs[0]]
        rows = len(table[self.inputs[0]].values)

        def call(key: int, function: Any, /, *args: Any, **options: Any) -> Any:
            if isinstance(function, str):
                function = self.context.get(function) or FUNCTIONS[function]
            if getattr(function, "__is_stateful_transform__", False):
                return function(*args, **options, _state=self.state.setdefault(key, {}))
            if key in self.state:
                return self.state[key]
            result = function(*args, **options)
            # A summary of the training rows, such as `x.mean()`, must not be taken anew.
            summary = isinstance(result, np.ndarray | pd.Series) and result.size < rows
            if training and (summary or pd.api.types.is_scalar(result)):
                self.state[key] = result
            return result

        names = {identifier: table[name].series() for identifier, name in self.columns.items()}
        scope = {**CONSTANTS, **self.context, **names, "_call": call, "_number": _number}
        try:
            with np.errstate(all="ignore"):
                return eval(_compile(self.source), scope)
        except Exception as error:
            for name in self.inputs:
                check_not_numbers(name, table[name])
            raise ValueError(f"Cannot compute `{self.label}`: {error}") from error

    def check_text(self, table: Table) -> None:
        """Refuse comparisons that untidy text would silently fail, such as `status == "dead"`."""
        if self.source is None or all(table[name].levels is None for name in self.inputs):
            return
        for node in ast.walk(parse(self.source)):
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            if isinstance(node, ast.Attribute) and node.attr in ("isin", "eq", "ne"):
                sides = [node.value]
            constants = [side.value for side in sides if isinstance(side, ast.Constant)]
            for side in sides:
                if isinstance(side, ast.Name) and side.id in self.columns:
                    name = self.columns[side.id]
                    check_spelling(name, table[name], "")
                    if any(not isinstance(constant, str) for constant in constants):
                        check_not_numbers(name, table[name])


def column_expression(name: str) -> Expression:
    return Expression(name, {name: name})


def _is_setting(value: Any) -> bool:
    """Whether a caller's variable may be used: a cut-off or knots, but no second table."""
    return pd.api.types.is_scalar(value) or isinstance(value, list | tuple | dict | np.ndarray)


def expression(source: str, names: Collection[str], scope: Mapping[str, Any]) -> Expression:
    """Resolve each name in `source`: a column first, then one of ours, then the caller's own."""
    if source.isidentifier():
        return column_expression(_name(source))
    label, nodes = readable(source), list(ast.walk(parse(source)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    owners = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    columns, context = {}, {}
    for node in nodes:
        if not isinstance(node, ast.Name):
            continue
        name, own = _name(node.id), scope.get(node.id)
        if node in called:
            if name in FUNCTIONS:
                continue
            if name in _NOT_HERE or not callable(own):
                remedy = _NOT_HERE.get(name, "define it, or compute the column beforehand")
                raise ValueError(f"`{name}()` in `{label}` is not available: {remedy}.")
            context[name] = own
        elif name in names:
            columns[node.id] = name
        elif name not in CONSTANTS:
            module = isinstance(own, ModuleType) and node in owners
            if not module and (own is None or not _is_setting(own)):
                raise ValueError(
                    no_such_column(f"{name}.{owners[node]}" if node in owners else name, names)
                )
            context[name] = own if module else copy.copy(own)
    if not columns:
        raise ValueError(f"`{label}` uses no column of the data. Add its values to the frame.")
    return Expression(label, columns, source, context)


def setting(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """The value of a term's option, which may use the caller's names but no column."""
    code = compile(ast.Expression(node), "<formula>", "eval")
    try:
        return copy.copy(eval(code, {**scope, "c": FUNCTIONS["c"], **CONSTANTS}))
    except Exception as error:
        raise ValueError(f"Cannot compute `{readable(ast.unparse(node))}`: {error}") from error
