"""One Python expression of a formula, evaluated with the state that it learned in training."""

import ast
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_memory, counted
from jaxcox.data.columns import Column, Mask, Table, no_such_column
from jaxcox.data.integers import call_without_overflow
from jaxcox.data.limits import BASES, TooLarge, basis_width, check_bins
from jaxcox.data.programs import Arithmetic, Program, as_code, operate, program
from jaxcox.data.rowwise import Rows, Trace, Watcher
from jaxcox.data.snapshots import snapshot
from jaxcox.data.syntax import parse, readable, unescape
from jaxcox.data.transforms import CONSTANTS, FUNCTIONS, to_datetime
from jaxcox.data.values import as_numbers, check_comparable, check_not_numbers, match_levels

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


def _is_summary(result: Any, rows: int) -> bool:
    """Whether a call gave a value for the training rows as a whole, as `x.mean()` does."""
    if isinstance(result, list | tuple):
        return len(result) < rows and all(map(pd.api.types.is_scalar, result))
    if isinstance(result, np.ndarray | pd.Series):
        return result.size < rows
    return bool(pd.api.types.is_scalar(result))


def _type_of(values: pd.Series, coded: bool) -> pd.Index:
    """An empty index of the column's dtype. Categories are kept only where they matter."""
    if isinstance(values.dtype, pd.CategoricalDtype) and not (coded or values.dtype.ordered):
        return pd.Index([], values.dtype.categories.dtype)
    return pd.Index([], values.dtype)


def _fits(numbers: np.ndarray, like: pd.Index) -> Mask:
    """Which numbers the type of the training column can hold."""
    with np.errstate(invalid="ignore"):
        return np.asarray(numbers.astype(like.dtype) == numbers)


def _as_in_training(name: str, column: Column, like: pd.Index | None) -> pd.Series:
    """New values in the type that the column had, which other rows or libraries may change."""
    if like is None:  # from a file of release 0.1.0, which read all dates in UTC
        return replace(column, zone=None).series()
    if isinstance(like, pd.CategoricalIndex):
        codes = match_levels(name, column, like.categories, "level")
        return pd.Series(pd.Categorical.from_codes(codes, dtype=like.dtype))
    if like.dtype.kind in "biuf" and column.levels is not None:
        column = Column(as_numbers(name, column))
    values = replace(column, declared=False).series()
    kinds = {values.dtype.kind, like.dtype.kind}
    if kinds == {"M"} and (column.zone is None) != (like.tz is None):
        raise ValueError(
            f"`{name}` had {f'the time zone {like.tz}' if like.tz else 'no time zone'} in the fit, "
            f"but has {column.zone or 'none'} in the new rows. Use `.dt.tz_localize()`."
        )
    if kinds in ({"M"}, {"m"}):
        return values.astype(like.dtype)
    if kinds <= set("biuf"):
        return values.astype(like.dtype) if _fits(values.to_numpy(), like).all() else values
    return values


@dataclass
class Expression:
    label: str
    columns: Mapping[str, str]  # the column behind each identifier
    source: str | None = None  # None for a bare column
    context: Mapping[str, Any] = field(default_factory=dict)  # copies of the caller's names in use
    # The rest is learned in training.
    state: dict[int, Any] = field(default_factory=dict)  # by call: a summary, or a transform's dict
    types: Mapping[str, pd.Index] = field(default_factory=dict)  # by column
    obstacle: str | None = None  # what keeps it from being computed for new rows
    # By column, where it keeps a collection: `save` looks for these values in that.
    distinct: Mapping[str, pd.Index] = field(default_factory=dict)

    @property
    def inputs(self) -> list[str]:
        return list(self.columns.values())

    @property
    def summaries(self) -> frozenset[int]:
        return frozenset(key for key, value in self.state.items() if not isinstance(value, dict))

    def _program(self) -> Program:
        return program(str(self.source), self.summaries)

    @property
    def reached(self) -> frozenset[int]:
        """The keys of the calls whose state new rows need."""
        return self._program().keys

    def _run(self, names: Mapping[str, Any], call: Callable[..., Any], operate: Any) -> Any:
        hooks = {"_call": call, "_operate": operate, "_state": self.state}
        with np.errstate(all="ignore"):
            return eval(self._program().code, {**names, **hooks})

    def not_for_new_rows(self) -> ValueError:
        return ValueError(
            f"`{self.label}` depends on the other rows of the data, or may"
            f"{f', through {self.obstacle}' if self.obstacle else ''}, so it has no value for new "
            "rows. Compute it as a column before fitting, or apply a function of one value with "
            "`x.map(function)`."
        )

    def rows_by_type(self, table: Table) -> list[Mask]:
        """New rows in groups to evaluate apart, so that a 2.5 does not make its neighbour 1.0."""
        groups = [np.ones(len(table[self.inputs[0]].values), bool)]
        for name, like in self.types.items():
            column = table[name]
            held = column.values if column.levels is None else column.levels
            if like.dtype.kind in "biu" and held.dtype.kind in "iuf":
                fits = _fits(as_numbers(name, table[name]), like)
                groups = [part for rows in groups for part in (rows & fits, rows & ~fits)]
                groups = [rows for rows in groups if rows.any()]
        return groups

    def evaluate(self, table: Table, *, training: bool) -> Any:
        if self.obstacle and not training:
            raise self.not_for_new_rows()
        if self.source is None:
            return table[self.inputs[0]]
        rows, learning = len(table[self.inputs[0]].values), training and not self._program().loops

        def call(key: int, function: Any, /, *args: Any, **options: Any) -> Any:
            name = function if isinstance(function, str) else None
            if name in BASES:
                basis_width(name, args[1:], options)
            if name == "cut" or function is pd.cut:
                check_bins(args[1:], options)
            if name is not None:
                function = FUNCTIONS.get(name) or self.context[name]
            elif function is pd.to_datetime and args and np.shape(args[0]) == (rows,):
                function = to_datetime
            if getattr(function, "__is_stateful_transform__", False):
                result = function(*args, **options, _state=(state := self.state.get(key, {})))
                if learning and state:
                    self.state[key] = state
                return result
            if name in FUNCTIONS:
                result = function(*args, **options)
            else:
                result = call_without_overflow(function, args, options, rows)
            if learning and name != "c" and _is_summary(result, rows):
                self.state[key] = result
            return result

        if training:
            values = {name: table[name].series() for name in self.inputs}
            coded = ".cat." in self.source
            self.types = {name: _type_of(column, coded) for name, column in values.items()}
        else:
            values = {n: _as_in_training(n, table[n], self.types.get(n)) for n in self.inputs}
        names = {identifier: values[name] for identifier, name in self.columns.items()}
        try:
            result = self._run({**CONSTANTS, **self.context, **names}, call, operate)
        except Exception as error:
            for name in self.inputs:
                check_not_numbers(name, table[name])
            raise ValueError(
                f"Cannot compute `{self.label}`: {error}{self._kinds(table)}"
            ) from error
        if training:
            self.obstacle = self.find_obstacle(rows)
            kept = [*self.context.values(), *(self.state[key] for key in self.summaries)]
            if any(map(pd.api.types.is_list_like, kept)):
                self.distinct = {
                    n: pd.Index(np.asarray(table[n].series().unique())) for n in values
                }
        return result

    def find_obstacle(self, rows: int = -1, watch: Watcher | None = None) -> str | None:
        """Trace the expression without data, for anything that makes a row depend on others.

        `watch` sees each step before it is taken, but for those in the caller's own functions.
        """
        if self.source is None:
            return self.obstacle
        if self._program().loops:
            return "a lambda or a loop"
        trace = Trace(rows, watch)
        names = {k: trace.stand_in(value) for k, value in {**CONSTANTS, **self.context}.items()}
        columns = {}
        for identifier, name in self.columns.items():
            like = self.types.get(name, pd.Index([], float))
            coded = isinstance(like, pd.CategoricalIndex)
            columns[identifier] = Rows(trace, objects=like.dtype.kind == "O", coded=coded)

        def call(key: int, function: Any, /, *args: Any, **options: Any) -> Any:
            if isinstance(function, str):
                if function in FUNCTIONS and function not in ("I", "c"):
                    return trace.call(function, FUNCTIONS[function], *args, **options)
                if function not in FUNCTIONS:
                    with trace.unwatched():
                        return trace.call_in_formula(names[function], *args, **options)
                function = FUNCTIONS[function]
            return trace.call_in_formula(function, *args, **options)

        def traced(name: str, left: Any, right: Any) -> Any:
            return trace.call(name, partial(operate, name), left, right)

        try:
            trace.finish(self._run(names | columns, call, traced))
        except TooLarge:
            raise
        except Exception as error:
            trace.refuse(f"code that needs the data itself ({type(error).__name__})")
        return trace.obstacle

    def declared_width(self) -> int | None:
        """At least how many columns it makes, if it is a spline or a polynomial."""
        match _unwrapped(parse(self.source)) if self.source else None:
            case ast.Call(ast.Name("ns" | "bs" | "cr" | "poly" as name), args, keywords):
                nodes = dict(zip(BASES[name], args[1:], strict=False))
                nodes |= {str(option.arg): option.value for option in keywords}
                with suppress(ValueError):  # evaluating it will say what is wrong
                    sizes = nodes.keys() & {"df", "degree"}
                    given = {k: setting(nodes[k], self.context) for k in sizes}
                    with suppress(KeyError, ValueError):  # none, or some that come from the data
                        given["knots"] = setting(nodes["knots"], self.context)
                    return basis_width(name, (), given)
        return None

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


def _unwrapped(node: ast.expr) -> ast.expr:
    """Without `I()` and arithmetic around a call, which leave it as wide as it is."""
    match node:
        case ast.Call(ast.Name("I"), [inner]) | ast.UnaryOp(_, inner):
            return _unwrapped(inner)
        case ast.BinOp(left, ast.Add() | ast.Sub() | ast.Mult() | ast.Div(), right):
            return _unwrapped(right if isinstance(left, ast.Constant) else left)
    return node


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
    mapped = {
        argument
        for node in nodes
        if isinstance(node, ast.Call)
        and getattr(node.func, "attr", None) in ("map", "apply", "pipe")
        for argument in node.args
    }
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
        elif (own is not None and _is_setting(own)) or (node in mapped and callable(own)):
            context[name] = own
        elif name not in CONSTANTS:
            if not isinstance(own, ModuleType) or node not in owners:
                raise ValueError(
                    no_such_column(f"{name}.{owners[node]}" if node in owners else name, names)
                )
            context[name] = own
    if not columns:
        raise ValueError(f"`{label}` uses no column of the data. Add its values to the frame.")
    context = {name: snapshot(own, owners.values()) for name, own in context.items()}
    return Expression(label, columns, source, context)


def setting(node: ast.expr, scope: Mapping[str, Any]) -> Any:
    """The value of a term's option, which may use the caller's names but no column."""
    label, code = readable(ast.unparse(node)), as_code(Arithmetic().visit(node))
    try:
        return snapshot(
            eval(code, {**CONSTANTS, **scope, "c": FUNCTIONS["c"], "_operate": operate})
        )
    except Exception as error:
        raise ValueError(f"Cannot compute `{label}`: {error}") from error
