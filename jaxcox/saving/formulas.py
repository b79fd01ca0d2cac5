"""What a file may hold of a formula: no unknown code, and no unbounded work."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from jaxcox.data.expressions import Expression
from jaxcox.data.limits import BASES, MAX_COLUMNS, TooLarge, basis_width
from jaxcox.data.programs import numbered_calls
from jaxcox.data.rowwise import Options, Rows, holds_objects
from jaxcox.data.syntax import parse, unescape
from jaxcox.data.transforms import CONSTANTS, FUNCTIONS
from jaxcox.saving.text import TextWork

_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Subscript, ast.Slice, ast.Call, ast.keyword),
)
# Nothing here takes the name of a method or a file, as `apply` and `to_csv` do.
_ATTRIBUTES = {
    *(name for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    *"""
    pi e inf nan where clip round array asarray digitize select interp column_stack isin
    mean median std var min max sum quantile percentile cut Timedelta Timestamp to_datetime
    nanmean nanmedian nanstd float64 int64 add sub mul div truediv floordiv
    to_numeric between astype map replace eq ne lt le gt ge values to_numpy
    dt days total_seconds year month day quarter hour dayofweek weekday cat codes
    str lower upper strip startswith endswith contains len
    treatment helmert poly diff SAS custom
    """.split(),  # noqa: SIM905
}
_GROWING = {"mul", "multiply", "pow", "power", "lshift", "left_shift", "mod", "remainder"}


def outside(node: ast.AST, calls: Collection[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of a tree, but for those of the given calls."""
    if node not in calls:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from outside(child, calls)


def _evaluated(expression: Expression) -> list[ast.AST]:
    """The nodes that new rows reach. A summary of the training rows is read, not computed."""
    if expression.source is None:
        return []
    calls = numbered_calls(tree := parse(expression.source))
    summaries = [call for key, call in enumerate(calls, 1) if key in expression.summaries]
    return list(outside(tree, summaries))


def is_own(value: Any) -> bool:
    """Whether it is the caller's code, which `load` must be given."""
    return callable(value) or isinstance(value, ModuleType | SimpleNamespace)


def essentials(expression: Expression) -> Expression:
    """Just what new rows need. What a summary was computed from may be a training column."""
    if expression.source is None:
        return expression
    if expression.obstacle:
        return Expression(expression.label, expression.columns, obstacle=expression.obstacle)
    used = {unescape(node.id) for node in _evaluated(expression) if isinstance(node, ast.Name)}
    return replace(
        expression,
        context={name: value for name, value in expression.context.items() if name in used},
        state={key: value for key, value in expression.state.items() if key in expression.reached},
    )


def _unknown_part(expression: Expression) -> str | None:
    nodes = _evaluated(expression)
    called = {node.func for node in nodes if isinstance(node, ast.Call)}
    for node in nodes:
        if isinstance(node, ast.Name):
            name = unescape(node.id) if node in called else node.id
            known = FUNCTIONS if node in called else {*expression.columns, *CONSTANTS}
            if name not in known and name not in expression.context:
                return f"`{name}`"
        elif isinstance(node, ast.Attribute):
            if node.attr not in _ATTRIBUTES:
                return f"`.{node.attr}`"
        elif not isinstance(node, _SYNTAX):
            return f"Python's {type(node).__name__}"
    return None


def _new_axes(expression: Expression) -> int:
    slices = [node.slice for node in _evaluated(expression) if isinstance(node, ast.Subscript)]
    return sum(getattr(part, "value", 0) is None for own in slices for part in ast.walk(own))


def _is_plain_dtype(value: Any) -> bool:
    """Not "U1000000000" or "(1000, 1000)f8"."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-zA-Z]+\d{0,2}(\[\w+\])?", value))
    return isinstance(value, type | bool)


def _check_bounded(text: TextWork, name: str, args: Sequence[Any], options: Options) -> None:
    """Refuse a step whose work depends on the values of its arguments, and not their sizes."""
    given = [*args, *options.values()]
    numbers: list[Any] = [
        abs(value) for value in given[1:] if isinstance(value, int | float | np.number)
    ]
    if name in BASES:
        basis_width(name, args[1:], options)
    elif "pow" in name and any(isinstance(x, int) and x > MAX_COLUMNS for x in numbers):
        raise TooLarge("it raises to a huge power.")
    elif name in _GROWING:
        plain = name in ("mul", "pow", "lshift", "mod")  # these bound Python's integers themselves
        operands = [value for value in given if not (plain and isinstance(value, int))]
        repeats = plain and not any(isinstance(x, Rows) for x in given)
        if holds_objects(operands) or (repeats and any(isinstance(x, list | tuple) for x in given)):
            raise TooLarge("it multiplies text, a list or numbers of any size.")
    elif name in ("cut", "pd.cut", "round") and max(numbers, default=0) > MAX_COLUMNS:
        raise TooLarge(f"it asks `{name}` for {max(numbers):,} bins or digits.")
    elif name not in ("C", "custom", "matmul") and any(
        isinstance(value, np.ndarray) and value.ndim > 1 for value in given
    ):
        raise TooLarge("it broadcasts a matrix.")
    dtypes = [*args[1:2]] if name in ("astype", "array", "asarray", "to_numpy") else []
    if not all(map(_is_plain_dtype, [*dtypes, options.get("dtype", float)])):
        raise TooLarge("it asks for a dtype of any size.")
    text.check(name, args, options)


def forbidden_part(expression: Expression) -> str | None:
    """What in the expression a file may not hold, if anything."""
    if part := _unknown_part(expression):
        return part
    try:
        for state in expression.state.values():
            if isinstance(state, dict):
                basis_width("ns", (), {"knots": state.get("knots")})
        obstacle = expression.find_obstacle(watch=partial(_check_bounded, TextWork()))
        # Broadcasting multiplies the sizes of arrays. One new axis may give a row several columns.
        if _new_axes(expression) > (0 if obstacle else 1):
            return "a new axis"
    except TooLarge as error:
        return f"an unbounded computation ({str(error).partition('. ')[0].rstrip('.')})"
    return None
