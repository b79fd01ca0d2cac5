"""What a file may hold of a formula: no unknown code, no unbounded work, and no training rows."""

import ast
import re
from collections.abc import Collection, Iterator, Sequence, Sized
from dataclasses import replace
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from jaxcox.data.design import Design
from jaxcox.data.expressions import Expression
from jaxcox.data.limits import BASES, MAX_COLUMNS, TooLarge, basis_width
from jaxcox.data.programs import numbered_calls
from jaxcox.data.rowwise import Options, holds_objects
from jaxcox.data.syntax import parse, readable, unescape
from jaxcox.data.transforms import CONSTANTS, FUNCTIONS

_SYNTAX = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.Compare, ast.operator, ast.unaryop, ast.cmpop),
    *(ast.Subscript, ast.Slice, ast.Call, ast.keyword),
)
# Nothing here takes the name of a method or a file, as `apply` and `to_csv` do.
_ATTRIBUTES = {
    *(name for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    *"""
    pi e inf where clip round array asarray digitize select interp column_stack isin
    mean median std var min max sum quantile percentile cut Timedelta Timestamp to_datetime
    nanmean nanmedian nanstd float64 int64 add sub mul div truediv floordiv
    to_numeric between astype map replace eq ne lt le gt ge values to_numpy
    dt days total_seconds year month day quarter hour dayofweek weekday cat codes
    str lower upper strip startswith endswith contains len
    treatment helmert poly diff SAS custom
    """.split(),  # noqa: SIM905
}
_GROWING = {"mul", "multiply", "pow", "power", "lshift", "left_shift", "mod", "remainder"}
_STATISTIC = re.compile(r"(nan)?(mean|median|sd|std|var|min|max|sum|quantile|percentile)")
_FEW = 20  # so many values may be knots or breaks


def _outside(node: ast.AST, calls: Collection[ast.AST]) -> Iterator[ast.AST]:
    """The nodes of a tree, but for those of the given calls."""
    if node not in calls:
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _outside(child, calls)


def _evaluated(expression: Expression) -> list[ast.AST]:
    """The nodes that new rows reach. A summary of the training rows is read, not computed."""
    if expression.source is None:
        return []
    calls = numbered_calls(tree := parse(expression.source))
    summaries = [call for key, call in enumerate(calls, 1) if key in expression.summaries]
    return list(_outside(tree, summaries))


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
        elif isinstance(node, ast.Subscript) and any(
            isinstance(part, ast.Constant) and part.value is None for part in ast.walk(node.slice)
        ):
            return "a new axis"  # broadcasting multiplies the sizes of arrays
    return None


def _check_text(name: str, words: Sequence[str], options: Options) -> None:
    if (name == "str.contains" and options.get("regex", True)) or options.get("regex"):
        for pattern in words:
            if re.search(r"\)[*+{]", pattern) or len(re.findall(r"[*+?{]", pattern)) > 3:
                raise TooLarge("its pattern can take any time to match.")
    within = name == "str.replace" or options.get("regex")
    if within and len(words) > 1 and len(words[1]) > len(words[0]):
        raise TooLarge("it makes text longer.")


def _is_plain_dtype(value: Any) -> bool:
    """Not "U1000000000" or "(1000, 1000)f8"."""
    if isinstance(value, str):
        return bool(re.fullmatch(r"[a-zA-Z]+\d{0,2}(\[\w+\])?", value))
    return isinstance(value, type | bool)


def _check_bounded(name: str, args: Sequence[Any], options: Options) -> None:
    """Refuse a step whose work depends on the values of its arguments, and not their sizes."""
    given = [*args, *options.values()]
    numbers: list[Any] = [
        abs(value) for value in given[1:] if isinstance(value, int | float | np.number)
    ]
    words = [value for value in given[1:] if isinstance(value, str)]
    if name in BASES:
        basis_width(name, args[1:], options)
    elif name in _GROWING:
        plain = name in ("mul", "pow", "lshift", "mod")  # these bound Python's integers themselves
        operands = [value for value in given if not (plain and isinstance(value, int))]
        if holds_objects(operands) or (plain and any(isinstance(x, list | tuple) for x in given)):
            raise TooLarge("it multiplies text, a list or numbers of any size.")
    elif name in ("cut", "pd.cut", "round") and max(numbers, default=0) > MAX_COLUMNS:
        raise TooLarge(f"it asks `{name}` for {max(numbers):,} bins or digits.")
    elif name not in ("C", "custom", "matmul") and any(
        isinstance(value, np.ndarray) and value.ndim > 1 for value in given
    ):
        raise TooLarge("it broadcasts a matrix.")
    casts = "dtype" in options or name in ("astype", "array", "asarray", "to_numpy")
    if casts and not all(map(_is_plain_dtype, given[1:])):
        raise TooLarge("it asks for a dtype of any size.")
    _check_text(name, words, options)


def forbidden_part(expression: Expression) -> str | None:
    """What in the expression a file may not hold, if anything."""
    if part := _unknown_part(expression):
        return part
    try:
        for state in expression.state.values():
            if isinstance(state, dict):
                basis_width("ns", (), {"knots": state.get("knots")})
        expression.find_obstacle(watch=_check_bounded)
    except TooLarge as error:
        return f"an unbounded computation ({str(error).partition('. ')[0].rstrip('.')})"
    return None


def _rows_held(expression: Expression, lengths: Collection[int]) -> str | None:
    """The part of an expression that keeps values of single rows or subjects, if any."""
    for name, value in expression.context.items():
        if isinstance(value, Sized) and np.iterable(value) and len(value) in lengths:
            return name
    calls = numbered_calls(parse(expression.source)) if expression.source else []
    names = {call: ast.unparse(call.func).rpartition(".")[2] for call in calls}
    statistics = [call for call, name in names.items() if _STATISTIC.fullmatch(name)]
    for key, call in enumerate(calls, 1):
        if key in expression.summaries and (size := np.size(expression.state[key])) > 1:
            own = isinstance(call.func, ast.Name) and unescape(call.func.id) not in FUNCTIONS
            raw = {node.id for node in _outside(call, statistics) if isinstance(node, ast.Name)}
            if size in lengths or (raw & expression.columns.keys() and not (own and size <= _FEW)):
                return readable(ast.unparse(call))
    return None


def check_holds_no_rows(design: Design) -> None:
    encoder = design.encoder
    factors = [*encoder.factors.values(), *encoder.offsets]
    factors += encoder.strata.factors if encoder.strata else []
    lengths = []
    if isinstance(design.kept, np.ndarray):  # not if it was loaded without them
        lengths = [len(design.kept), design.kept.sum(), *(g.size for g in [design.id] if g)]
    for part in filter(None, [*(factor.expression for factor in factors), *design.span]):
        if held := _rows_held(essentials(part), [n for n in lengths if n > _FEW]):
            raise ValueError(
                f"`{part.label}` needs `{held}` for new rows, which holds values of single rows or "
                "subjects. Compute the column beforehand, or save with `include_data=True`."
            )
