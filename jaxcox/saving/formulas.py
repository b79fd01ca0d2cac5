"""A formula is code, so a file may hold only the parts that are known to do nothing but compute."""

import ast

import numpy as np

from jaxcox.data.expressions import Expression
from jaxcox.data.syntax import parse, unescape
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
    dt days total_seconds year month day quarter hour dayofweek weekday
    str lower upper strip startswith endswith contains len
    treatment helmert poly diff SAS custom
    """.split(),  # noqa: SIM905
}


def unknown_part(expression: Expression) -> str | None:
    """What in the expression is not on the list, if anything."""
    if expression.source is None:
        return None
    nodes = list(ast.walk(parse(expression.source)))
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
