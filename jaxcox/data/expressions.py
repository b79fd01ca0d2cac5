"""One Python expression of a formula, evaluated with the state that it learned in training."""

import ast
import copy
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_memory, counted
from jaxcox.data.columns import Table, no_such_column
from jaxcox.data.syntax import parse, readable, unescape
from jaxcox.data.transforms import CONSTANTS, FUNCTIONS
from jaxcox.data.values import check_comparable, check_not_numbers

_NOT_HERE = {
    "frailty": "for rows that are not independent, use `cluster()`",
    "rcs": "for a restricted cubic spline, use `ns(x, df=4)`",
    "tt": "for an effect that changes with time, use `tv()`",
    "ridge": "pass `penalty=jaxcox.Ridge(strength)`",
    "tv": "it must stand alone as a term",
    "const": "it must stand alone as a term",
    "cluster": "it must stand alone as a term",
    "offset": "it must stand alone as a term",
}


class _Instrument(ast.NodeTransformer):
    """Route calls through `_call`, which keeps state, and arithmetic through `_number`."""

    def __init__(self) -> None:
        self.calls = 0

    def visit_Call(self, node: ast.Call) -> ast.Call:
        self.generic_visit(node)
        self.calls += 1
        function = (
            ast.Constant(unescape(node.func.id)) if isinstance(node.func, ast.Name) else node.func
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
                function = FUNCTIONS.get(function) or self.context[function]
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
            raise ValueError(
                f"Cannot compute `{self.label}`: {error}{self._kinds(table)}"
            ) from error

    def _kinds(self, table: Table) -> str:
        """What each column holds, unless all hold numbers."""
        nouns = {"M": "dates", "m": "durations", "O": "text"}
        dtypes = {name: table[name].series().dtype for name in self.inputs}
        kinds = {name: nouns.get(dtype.kind, "numbers") for name, dtype in dtypes.items()}
        told = ", ".join(f"`{name}` holds {kind}" for name, kind in kinds.items())
        return "" if set(kinds.values()) == {"numbers"} else f" ({told})."

    def learn_repeated(self, table: Table, counts: np.ndarray) -> None:
        """Take knots, means and the like from the rows repeated by their counts."""
        self.evaluate(table, training=True)
        if self.state:
            self.state.clear()
            what = f"Computing `{self.label}` for {counted(int(counts.sum()), 'counted row')}"
            check_memory(32.0 * counts.sum(), what, "Compute its columns beforehand.")
            rows = np.repeat(np.arange(len(counts)), counts)
            self.evaluate({name: table[name][rows] for name in self.inputs}, training=True)

    def check_comparisons(self, table: Table) -> list[str]:
        """Refuse comparisons that would silently fail, such as `status == "Dead"` for "dead".

        Returns:
            A note for each word that its column never holds, which may be a slip.
        """
        notes = []
        for node in ast.walk(parse(self.source)) if self.source else ():
            sides = [node.left, *node.comparators] if isinstance(node, ast.Compare) else []
            match node:
                case ast.Call(ast.Attribute(owner, "isin" | "eq" | "ne"), arguments):
                    sides = [owner, *arguments]
            parts = [part for side in sides for part in _written_values(side)]
            constants = [part.value for part in parts if isinstance(part, ast.Constant)]
            for side in sides:
                if isinstance(side, ast.Name) and side.id in self.columns:
                    name = self.columns[side.id]
                    check_comparable(name, table[name], constants)
                    levels, ranked = table[name].levels, _is_ordering(node)
                    notes += [
                        f"`{self.label}` looks for {word!r}, which `{name}` never holds."
                        for word in constants
                        if not (ranked or levels is None or word in levels.tolist())
                    ]
        return notes


def _is_ordering(node: ast.AST) -> bool:
    signs = node.ops if isinstance(node, ast.Compare) else []
    return any(isinstance(sign, ast.Lt | ast.LtE | ast.Gt | ast.GtE) for sign in signs)


def _written_values(node: ast.expr) -> list[ast.expr]:
    match node:
        case (
            ast.List(values) | ast.Tuple(values) | ast.Set(values) | ast.Call(ast.Name("c"), values)
        ):
            return values
    return [node]


def column_expression(name: str) -> Expression:
    return Expression(name, {name: name})


def _is_setting(value: Any) -> bool:
    """Whether a caller's variable may be used: a cut-off or knots, but no second table."""
    return pd.api.types.is_scalar(value) or isinstance(value, list | tuple | dict | np.ndarray)


def expression(source: str, names: Collection[str], scope: Mapping[str, Any]) -> Expression:
    """Resolve each name in `source`: a column, or else the caller's setting, or else ours."""
    if source.isidentifier():
        return column_expression(unescape(source))
    label, nodes = readable(source), list(ast.walk(parse(source)))
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    owners = {node.value: node.attr for node in nodes if isinstance(node, ast.Attribute)}
    columns, context = {}, {}
    for node in nodes:
        if not isinstance(node, ast.Name):
            continue
        name, own = unescape(node.id), scope.get(node.id)
        if node in called:
            if name in FUNCTIONS:
                continue
            if (family := name.partition(".")[0]) in _NOT_HERE or not callable(own):
                remedy = _NOT_HERE.get(family, "define it, or compute the column beforehand")
                raise ValueError(f"`{name}()` in `{label}` is not available: {remedy}.")
            context[name] = own
        elif name in names:
            columns[node.id] = name
        elif own is not None and _is_setting(own):
            context[name] = copy.copy(own)
        elif name not in CONSTANTS:
            if not isinstance(own, ModuleType) or node not in owners:
                raise ValueError(
                    no_such_column(f"{name}.{owners[node]}" if node in owners else name, names)
                )
            context[name] = own
    if not columns:
        raise ValueError(f"`{label}` uses no column of the data. Add its values to the frame.")
    return Expression(label, columns, source, context)


def setting(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """The value of a term's option, which may use the caller's names but no column."""
    code = compile(ast.Expression(node), "<formula>", "eval")
    try:
        return copy.copy(eval(code, {**CONSTANTS, **scope, "c": FUNCTIONS["c"]}))
    except Exception as error:
        raise ValueError(f"Cannot compute `{readable(ast.unparse(node))}`: {error}") from error
