"""A formula's text, sorted into outcome, terms and special terms."""

import ast
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcox.data.columns import check_named
from jaxcox.data.expressions import Expression, expression, setting
from jaxcox.data.limits import MAX_COLUMNS
from jaxcox.data.syntax import column_identifier, escape_names, parse, readable
from jaxcox.data.terms import DOT, check_term_count, expand

_SIDES = re.compile(r"\s*(?:jaxcox\.)?(Surv\s*\(.*?\))\s*~(.*)", re.DOTALL)
_DOT = re.compile(r"""\"[^"]*"|'[^']*'|(?<![\w.)\]])(\.)(?![\w.])""")
_SPECIAL = re.compile(r"(strata|cluster|offset)\(")
_MARK = re.compile(r"(tv|const|pspline)\(")
_SERVED_BY = {"tv": "`fit`", "const": "`fit_cumulative`", "pspline": "`fit`"}
_SURV_ARGUMENTS = {"time": 0, "start": 0, "time2": 1, "stop": 1, "event": 2}


@dataclass(frozen=True)
class Needs:
    """What a model asks of its design, beyond what a plain Cox fit does."""

    wide: bool = False  # it is penalised, so it may have more columns than rows
    specials: Collection[str] = ()  # those of `tv`, `const` and `pspline` that it serves
    censored: Any = None  # the event column holds labels, of which this one means no event
    events: bool = True  # whether data without events is an error
    dense: bool = False  # it factorises a matrix of columns by columns, even if it is wide

    @property
    def most_columns(self) -> int | None:
        return MAX_COLUMNS if self.dense or not self.wide else None


@dataclass(frozen=True)
class Special:
    """The mark on a term such as `tv(x, df=5)`."""

    kind: str
    options: Mapping[str, Any]


@dataclass
class Specification:
    """What to fit, before any value has been read."""

    description: str
    time: Expression
    event: Expression | None  # None: every row ends in an event
    start: Expression | None = None
    outcome_columns: set[str] = field(default_factory=set)  # those that no covariate may use
    terms: list[tuple[Expression, ...]] = field(default_factory=list)
    strata: list[Expression] = field(default_factory=list)
    offsets: list[Expression] = field(default_factory=list)
    cluster: Expression | None = None
    id: Expression | None = None
    weights: Expression | None = None
    counts: Expression | None = None
    groups: dict[str, Expression] = field(default_factory=dict)  # a model's own keywords
    specials: dict[int, Special] = field(default_factory=dict)  # by position in `terms`
    needs: Needs = Needs()

    def predictors(self) -> list[Expression]:
        parts = *(part for term in self.terms for part in term), *self.strata, *self.offsets
        return list({id(part): part for part in parts}.values())  # interactions share theirs

    def expressions(self) -> list[Expression]:
        single = [
            self.start,
            self.time,
            self.event,
            self.weights,
            self.counts,
            self.cluster,
            self.id,
            *self.groups.values(),
        ]
        return [part for part in single if part is not None] + self.predictors()


def has_dot(terms: str) -> bool:
    return any(found[1] for found in _DOT.finditer(terms))


def with_terms(outcome: str) -> str:
    """A formula from text that may hold the outcome alone."""
    return outcome if re.search(r"\)\s*~", outcome) else f"{outcome} ~ 1"


def special_name(source: str) -> str | None:
    found = _SPECIAL.match(source)
    return found[1] if found else None


def _surv_arguments(source: str) -> list[ast.expr]:
    call = parse(source)
    usage = "The outcome must be `Surv(time, event)` or `Surv(start, stop, event)`"
    if not isinstance(call, ast.Call):
        raise ValueError(f"{usage}.")
    named = {}
    for option in call.keywords:
        if option.arg in _SURV_ARGUMENTS:
            named[_SURV_ARGUMENTS[option.arg]] = option.value
        elif option.arg != "type" or ast.unparse(option.value) not in ("'right'", "'counting'"):
            raise ValueError(f"{usage}; `{readable(ast.unparse(option))}` is not supported.")
    positional = iter(call.args)
    slots = [named.get(slot) or next(positional, None) for slot in range(3)]
    if slots[0] is None or next(positional, None):
        raise ValueError(f"{usage}.")
    return [argument for argument in slots if argument is not None]


def _add_special(spec: Specification, source: str, arguments: Sequence[Expression]) -> None:
    kind = special_name(source)
    if kind == "strata":
        spec.strata += [part for part in arguments if part not in spec.strata]
    elif len(arguments) != 1:
        raise ValueError(f"`{readable(source)}` takes one column.")
    elif kind == "offset":
        spec.offsets += arguments
    elif spec.cluster is not None:
        raise ValueError("A model can have one `cluster()`. Keep the coarsest grouping.")
    else:
        spec.cluster = arguments[0]


def _unmark(source: str, scope: Mapping[str, Any], needs: Needs) -> tuple[str, Special | None]:
    """Take `tv(x, df=5)` apart into `x` and its mark. A `pspline` call makes columns, and stays."""
    call = parse(source) if _MARK.match(source) else None
    # Anywhere else `pspline` would make its columns, and lose its penalty.
    if "pspline(" in source[1:] and any(
        isinstance(node, ast.Call) and ast.unparse(node.func) == "pspline"
        for node in list(ast.walk(parse(source)))[1:]
    ):
        raise ValueError(
            f"`{readable(source)}` puts `pspline()` inside another call, but it must be a term of "
            "its own. Use `ns()` there."
        )
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        return source, None
    kind, label = call.func.id, readable(source)
    if kind not in needs.specials:
        raise ValueError(f"This model cannot take `{label}`: it is a term of {_SERVED_BY[kind]}.")
    if len(call.args) != 1:
        raise ValueError(f"`{label}` takes one column, and its options by name, as in `df=5`.")
    options = {str(option.arg): setting(option.value, scope) for option in call.keywords}
    return source if kind == "pspline" else ast.unparse(call.args[0]), Special(kind, options)


def read_formula(
    text: str,
    names: Sequence[str],
    scope: Mapping[str, Any],
    reserved: Collection[str],
    needs: Needs,
) -> Specification:
    """Parse `text`. A `.` stands for the columns that have no other role and are not `reserved`."""
    known = dict.fromkeys(names)
    sides = _SIDES.fullmatch(escape_names(text, known))
    if sides is None or not sides[2].strip():
        raise ValueError(
            f"A formula looks like 'Surv(time, event) ~ age + sex', not {text!r}. "
            "For no covariates, write `~ 1`."
        )
    resolved: dict[str, Expression] = {}

    def resolve(source: str | ast.expr) -> Expression:
        source = source if isinstance(source, str) else ast.unparse(source)
        if source not in resolved:
            resolved[source] = expression(source, known, scope)
        return resolved[source]

    arguments = _surv_arguments(" ".join(sides[1].splitlines()))
    start = resolve(arguments.pop(0)) if len(arguments) == 3 else None
    event = resolve(arguments[1]) if len(arguments) == 2 else None
    spec = Specification(text.strip(), resolve(arguments[0]), event, start)
    # In `exit - entry`, the entry is known from the outset and may well be a covariate.
    origins = [
        node.right
        for node in ast.walk(arguments[0])
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)
    ]
    early = {
        node.id for origin in origins for node in ast.walk(origin) if isinstance(node, ast.Name)
    }
    late = {name for identifier, name in spec.time.columns.items() if identifier not in early}
    spec.outcome_columns = late - set(start.inputs if start else ())

    right, most = (
        _DOT.sub(lambda found: DOT if found[1] else found[0], sides[2]),
        needs.most_columns,
    )
    for source in dict.fromkeys(part for term in expand(right, [DOT], most) for part in term):
        if special_name(source) and isinstance(call := parse(source), ast.Call):
            if call.keywords or not call.args:
                raise ValueError(f"`{readable(source)}` takes columns and no options.")
            _add_special(spec, source, [resolve(argument) for argument in call.args])

    taken = {name for part in spec.expressions() for name in part.inputs}.union(reserved)
    if has_dot(sides[2]):
        check_named(name for name in names if name not in taken and name not in text)
    terms = expand(right, [column_identifier(name) for name in names if name not in taken], most)
    check_term_count(sum(len(term) > 1 or not special_name(term[0]) for term in terms), most)
    for term in terms:
        if len(term) > 1 or special_name(term[0]) is None:
            sources, found = zip(*(_unmark(part, scope, needs) for part in term), strict=True)
            if marks := [mark for mark in found if mark is not None]:
                if len(term) > 1 and {mark.kind for mark in marks} != {"const"}:
                    raise ValueError(
                        f"`{readable(':'.join(term))}` puts `{marks[0].kind}()` in an interaction. "
                        f"Make the product a column, as in `{marks[0].kind}(a * b)`."
                    )
                spec.specials[len(spec.terms)] = marks[0]
            spec.terms.append(tuple(map(resolve, sources)))
    return spec
