"""What would give subjects away in a file without rows: their labels, or a column's values."""

import ast
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.data.design import Design
from jaxcox.data.encoding import Factor, Strata
from jaxcox.data.expressions import Expression
from jaxcox.data.programs import numbered_calls
from jaxcox.data.syntax import parse, readable, unescape
from jaxcox.data.transforms import FUNCTIONS
from jaxcox.data.units import in_matched_sets
from jaxcox.saving.formulas import outside

_STATISTIC = re.compile(r"(nan)?(mean|median|sd|std|var|min|max|sum|quantile|percentile)")
_LOOKUP = re.compile(r"\.(isin|map|replace)\(")
_FEW = 20  # so many values may be knots or breaks, and so few subjects do not hide in a group
_FEW_CODES = 5  # so many numbers may be marks such as 9999


def _members(value: Any) -> list[Any]:
    """Every value in a collection, with its keys or its index."""
    if isinstance(value, Mapping | pd.Series):
        return _members(list(value.items()))
    if isinstance(value, np.ndarray | pd.Index):
        return list(np.ravel(value))
    if isinstance(value, list | tuple):
        return [member for part in value for member in _members(part)]
    return [value]


def _subject_count(design: Design) -> int:
    return design.id.size if design.id and design.counts is None else design.n


def _follows_subjects(value: Any, expression: Expression, design: Design) -> bool:
    """Whether a collection copies, or could copy, a column that tells subjects apart."""
    if not isinstance(value, Mapping | list | tuple | np.ndarray | pd.Series):
        return False
    size = value.size if isinstance(value, np.ndarray) else len(value)
    subjects, rows = _subject_count(design), len(design.follow_up.event)
    if size > _FEW and size in (len(design.kept), rows, subjects):
        return True
    members = pd.Index(_members(value), object, tupleize_cols=False)
    for name, distinct in expression.distinct.items():
        count = len(distinct)
        is_id = bool(design.id and design.id.name == name)
        is_cluster = bool(design.cluster and design.cluster.name == name)
        nearly_unique = count == subjects or (count > _FEW and 2 * count >= subjects)
        if is_id or nearly_unique or (is_cluster and count > max(_FEW, subjects / _FEW)):
            by_chance = _FEW_CODES if _LOOKUP.search(str(expression.source)) else _FEW
            labels = is_id or is_cluster or distinct.dtype.kind == "O"
            shared = distinct.astype(object).isin(members).sum()
            if shared > (0 if labels else by_chance) or size > max(_FEW, count / 2):
                return True
    return False


def _rows_held(expression: Expression, design: Design) -> str | None:
    """The part of an expression that keeps values of single rows or subjects, if any."""
    for name, value in expression.context.items():
        if _follows_subjects(value, expression, design):
            return name
    calls = numbered_calls(parse(expression.source)) if expression.source else []
    names = {call: ast.unparse(call.func).rpartition(".")[2] for call in calls}
    statistics = [call for call, name in names.items() if _STATISTIC.fullmatch(name)]
    for key, call in enumerate(calls, 1):
        if key in expression.summaries and (size := np.size(summary := expression.state[key])) > 1:
            own = isinstance(call.func, ast.Name) and unescape(call.func.id) not in FUNCTIONS
            used = {node.id for node in outside(call, statistics) if isinstance(node, ast.Name)}
            raw = used & expression.columns.keys() and not (own and size <= _FEW)
            by_small_groups = isinstance(summary, pd.Series) and size > max(
                _FEW, _subject_count(design) / _FEW
            )
            if raw or by_small_groups or _follows_subjects(summary, expression, design):
                return readable(ast.unparse(call))
    return None


def has_rows(design: Design) -> bool:
    """Not if it was loaded without them, when nothing is left to take out."""
    return isinstance(design.kept, np.ndarray)


def check_holds_no_rows(expression: Expression, design: Design) -> None:
    if held := _rows_held(expression, design):
        raise ValueError(
            f"`{expression.label}` needs `{held}` for new rows, which holds values of single rows "
            "or subjects. Compute the column beforehand, or save with `include_data=True`."
        )


def strata_name_subjects(design: Design) -> bool:
    """Whether most strata are matched sets, or one of their columns is the id or the cluster."""
    if design.strata is None or (strata := design.encoder.strata) is None:
        return False
    for groups in filter(None, (design.id, design.cluster)):
        for codes in strata.levels.T:
            if codes.max() + 1 == groups.size and groups.divided(codes[design.strata]).empty:
                return True
    matched = np.unique(design.strata[in_matched_sets(design)])
    return 2 * len(matched) > len(strata.levels)


def without_labels(strata: Strata, withheld: Any) -> Strata:
    """Their number, and the names of their columns."""
    parts = [factor.expression for factor in strata.factors]
    factors = [Factor(Expression(part.label, part.columns)) for part in parts]
    return replace(strata, factors=factors, withheld=withheld)
