"""An expression's source as code that reports each call and each step of arithmetic."""

import ast
import operator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxcox.data.limits import TooLarge
from jaxcox.data.syntax import parse, unescape

_OPERATORS = {"Mult": "mul", "Div": "truediv", "MatMult": "matmul"}
_MOST_BITS = 4096


def _magnitude(x: Any) -> float:
    """The largest size among whole numbers; NaN for anything else."""
    if isinstance(x, pd.Series | np.ndarray) and x.dtype.kind == "i":
        return float(np.abs(np.asarray(x, float)).max(initial=0))
    return float(min(abs(int(x)), 2**63)) if isinstance(x, int | np.signedinteger) else np.nan


def operate(name: str, left: Any, right: Any) -> Any:
    """Arithmetic as in R: True + True is 2, integers do not overflow, and text is not repeated."""
    if isinstance(left, int) and isinstance(right, int):
        bits = {"pow": right * (left.bit_length() - 1), "lshift": right}.get(name, 0)
        if bits > _MOST_BITS:
            raise TooLarge("it makes a number with thousands of digits.")
    # A remainder stays exact, as one of a 64-bit id must.
    to_float = {"mod": "b", "floordiv": "b", "mul": "biuO", "pow": "biuO"}.get(name, "biu")
    if name in ("add", "sub") and 2**53 < _magnitude(left) + _magnitude(right) < 2**63:
        to_float = "b"  # and so does a sum that floats would round
    left, right = (
        x.astype(float) if isinstance(x, pd.Series | np.ndarray) and x.dtype.kind in to_float else x
        for x in (left, right)
    )
    return getattr(operator, name)(left, right)


class Arithmetic(ast.NodeTransformer):
    """Routes arithmetic through `_operate`."""

    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.op, ast.BitAnd | ast.BitOr):
            return node
        kind = type(node.op).__name__
        name = ast.Constant(_OPERATORS.get(kind, kind.lower()))
        return ast.Call(ast.Name("_operate"), [name, node.left, node.right])


def numbered_calls(tree: ast.AST) -> list[ast.Call]:
    """Inner calls first. A call's key in a saved state is its place here, counted from 1."""
    inner = [call for child in ast.iter_child_nodes(tree) for call in numbered_calls(child)]
    return [*inner, tree] if isinstance(tree, ast.Call) else inner


class _Calls(Arithmetic):
    """Routes calls through `_call`, and reads those that are summaries from `_state`."""

    def __init__(self, tree: ast.expr, summaries: frozenset[int]) -> None:
        self.keys = {call: key for key, call in enumerate(numbered_calls(tree), 1)}
        self.summaries = summaries
        self.live: set[int] = set()

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.live.add(key := self.keys[node])
        if key in self.summaries:
            return ast.Subscript(ast.Name("_state"), ast.Constant(key))
        self.generic_visit(node)
        function = (
            ast.Constant(unescape(node.func.id)) if isinstance(node.func, ast.Name) else node.func
        )
        return ast.Call(ast.Name("_call"), [ast.Constant(key), function, *node.args], node.keywords)


class Program(NamedTuple):
    code: CodeType
    keys: frozenset[int]  # of the calls that are reached, which those inside a summary are not
    loops: bool  # whether it has a lambda or a comprehension, whose calls are made many times


def as_code(node: ast.expr) -> CodeType:
    return compile(ast.fix_missing_locations(ast.Expression(node)), "<formula>", "eval")


@lru_cache(maxsize=1024)
def program(source: str, summaries: frozenset[int]) -> Program:
    tree = parse(source)
    loops = any(isinstance(node, ast.Lambda | ast.comprehension) for node in ast.walk(tree))
    calls = _Calls(tree, summaries)
    code = as_code(calls.visit(tree))
    return Program(code, frozenset(calls.live), loops)
