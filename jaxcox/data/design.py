"""One checked design from whatever the caller gave, and the same columns for new rows."""

import sys
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Real
from numpy.typing import ArrayLike

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Mask, Table, precision_of
from jaxcox.data.encoder import Encoder
from jaxcox.data.encoding import (
    Block,
    Codes,
    Factor,
    Term,
    check_width,
    evaluate_column,
    learn_offsets,
    learn_strata,
    learn_terms,
)
from jaxcox.data.expressions import Expression, column_expression
from jaxcox.data.formula import Needs, Specification
from jaxcox.data.inputs import Inputs, gather
from jaxcox.data.outcome import Surv, as_events, check_no_overlap
from jaxcox.data.rows import select_rows
from jaxcox.data.spreadsheets import (
    check_no_totals,
    doubtful_times,
    naming_shifted_columns,
    repeated_headers,
    shifted_columns,
)
from jaxcox.data.values import as_codes, as_numbers, check_spelling
from jaxcox.round_off import snap
from jaxcox.times import Ranks, tied_ranks

_PLAIN = Needs()


@dataclass(frozen=True)
class Groups:
    name: str
    codes: Codes
    labels: pd.Index

    @cached_property
    def size(self) -> int:
        return len(self.labels)

    def divided(self, values: np.ndarray) -> pd.Index:
        """The labels of the groups whose rows differ in `values`."""
        own = np.empty(self.size, values.dtype)
        own[self.codes] = values
        return self.labels[np.unique(self.codes[own[self.codes] != values])]


@dataclass(frozen=True)
class FollowUp:
    time: Real[np.ndarray, " rows"]
    start: Real[np.ndarray, " rows"] | None
    time_rank: Ranks
    start_rank: Ranks | None
    event: Mask
    in_days: bool  # whether the times came as durations
    precision: str = "float64"  # the coarsest dtype in which they came

    @cached_property
    def values(self) -> Float[np.ndarray, " ranks"]:
        """The time that each rank stands for: the smallest of those tied through round-off."""
        smallest = np.full(self.time_rank.max() + 1, np.inf)
        for ranks, times in (self.time_rank, self.time), (self.start_rank, self.start):
            if ranks is not None and times is not None:
                np.minimum.at(smallest, ranks, times.astype(float))
        return smallest

    def snap(self, times: ArrayLike) -> Float[np.ndarray, "*shape"]:
        """Times that a user asks for, ready to be compared exactly with `values`."""
        return snap(times, self.values[np.isfinite(self.values)], self.precision)


@dataclass(frozen=True)
class Design:
    """All about the rows in use but their covariates. It shares no memory with the caller."""

    description: str
    encoder: Encoder
    index: pd.Index  # of all the caller's rows
    kept: Mask  # which of them are in use
    follow_up: FollowUp
    span: tuple[Expression | None, Expression]  # where a row's start and end came from
    weights: Float[np.ndarray, " rows"] | None
    counts: Int[np.ndarray, " rows"] | None
    offset: Float[np.ndarray, " rows"] | None
    strata: Codes | None
    cluster: Groups | None
    id: Groups | None
    groups: Mapping[str, Groups]  # a model's own keywords; also "event", if that holds labels
    dropped: Sequence[str]
    absent: Sequence[str]  # notes that deserve no warning, such as rows of weight 0

    @property
    def units(self) -> Groups | None:
        """What is independent: clusters, or else subjects. None stands for the rows themselves."""
        return self.cluster or self.id

    @cached_property
    def repeats(self) -> Float[np.ndarray, " rows"]:
        """Each row's count, which is 1 by default."""
        return np.ones(len(self.follow_up.event)) * (1 if self.counts is None else self.counts)

    @property
    def case_weights(self) -> Float[np.ndarray, " rows"]:
        """Each row's weight times its count."""
        return self.repeats * (1 if self.weights is None else self.weights)

    def unit_copies(self, size: int = 0) -> Float[np.ndarray, " units"]:
        """How many identical ones each unit stands for, filled up to `size` with ones."""
        units, rows = self.units, len(self.follow_up.event)
        copies = np.ones(max(rows if units is None else units.size, size))
        # A row with a count is that many members of its cluster, but one subject of its id.
        if self.counts is not None and self.cluster is None:
            copies[slice(rows) if units is None else units.codes] = self.counts
        return copies

    def total(self, rows: Mask) -> int:
        """How many of the given rows there are, with counts repeated."""
        return int(np.count_nonzero(rows) if self.counts is None else self.counts[rows].sum())

    @cached_property
    def n(self) -> int:
        return self.total(np.ones_like(self.follow_up.event))

    @cached_property
    def n_events(self) -> int:
        return self.total(self.follow_up.event)


def _numbers(part: Expression, table: Table, dtype: Any = None) -> np.ndarray:
    return np.array(as_numbers(part.label, evaluate_column(part, table)), dtype)


def _ranks(times: Real[np.ndarray, " n"]) -> Ranks:
    """`tied_ranks`. Where times repeat often, finding the distinct ones by hashing is faster."""
    if len(times) < 32_768:
        return tied_ranks(times)
    repeats = np.unique(times[:: len(times) // 1024], return_counts=True)[1]
    if len(repeats) > 100 and np.count_nonzero(repeats > 1) < 24:
        return tied_ranks(times)
    codes, distinct = pd.factorize(times, size_hint=1024)
    return tied_ranks(distinct).take(codes)


def _follow_up(spec: Specification, table: Table) -> FollowUp:
    parts = [part for part in (spec.time, spec.start) if part is not None]
    columns = [evaluate_column(part, table) for part in parts]
    times = [np.array(as_numbers(p.label, c)) for p, c in zip(parts, columns, strict=True)]
    if spec.event is None:
        event = np.ones(len(times[0]), bool)
    else:
        event = as_events(spec.event.label, evaluate_column(spec.event, table), spec.needs.censored)
    if times[0].dtype == bool:
        raise ValueError(
            f"The time `{spec.time.label}` is boolean. The order is `Surv(time, event)`."
        )
    in_days = any(column.values.dtype.kind == "m" for column in columns)
    # `stop - start` is computed in float64, but is only as precise as its columns.
    precision = precision_of(*columns, *(table[n] for part in parts for n in part.inputs)).name
    if spec.start is None:
        return FollowUp(times[0], None, _ranks(times[0]), None, event, in_days, precision)
    time_rank, start_rank = np.split(_ranks(np.concatenate(times)), 2)
    return FollowUp(times[0], times[1], time_rank, start_rank, event, in_days, precision)


def _empty_rows(spec: Specification, follow_up: FollowUp, index: pd.Index) -> Mask | None:
    if spec.start is None or follow_up.start_rank is None:
        return None
    if (backwards := follow_up.start_rank > follow_up.time_rank).any():
        raise ValueError(
            f"`{spec.start.label}` is later than `{spec.time.label}` in "
            f"{counted(int(backwards.sum()), 'row')} (index {listing(index[backwards][:3])}). "
            "Correct or drop them; the order is `Surv(start, stop, event)`."
        )
    empty = follow_up.start_rank == follow_up.time_rank
    if empty.all():
        raise ValueError(f"`{spec.start.label}` equals `{spec.time.label}` in every row.")
    return empty if empty.any() else None


def _outcome_as_covariate(name: str) -> ValueError:
    return ValueError(
        f"`{name}` is the outcome's time, so it cannot be a covariate: it would predict the event "
        "from the future. Leave it out. For an effect of x that changes with time, write `tv(x)`."
    )


def _check_outcome_unused(spec: Specification, inputs: Inputs, arrays: bool) -> None:
    used = [name for part in spec.predictors() for name in part.inputs]
    for name in used:
        if name in spec.outcome_columns:
            raise _outcome_as_covariate(name)
        if spec.event is not None and [name] == spec.event.inputs:
            raise ValueError(
                f"`{name}` is the outcome's event, so it cannot be a covariate. Leave it out."
            )
    if arrays:
        columns = {term[0].label: inputs.table[term[0].label].values for term in spec.terms}
        if inputs.matrix is not None:
            columns = dict(zip(inputs.names, inputs.matrix.T, strict=True))
        time = inputs.table[spec.time.label].values
        for name, values in columns.items():
            kinds = values.dtype.kind + time.dtype.kind
            comparable = values.dtype == time.dtype or kinds in ("ff", "fi", "fu")
            if comparable and values[0] == time[0] and np.array_equal(values, time):
                raise _outcome_as_covariate(name)


def _groups(part: Expression, table: Table, ordered: bool = False) -> Groups:
    column = evaluate_column(part, table)
    check_spelling(part.label, column, "", case=ordered and part.source is None)
    return Groups(part.label, *as_codes(column, ordered=ordered))


def _subjects(
    part: Expression, table: Table, follow_up: FollowUp, counts: np.ndarray | None
) -> Groups:
    subject = _groups(part, table)
    check_no_overlap(
        subject.name, subject.labels, subject.codes, follow_up.start_rank, follow_up.time_rank
    )
    if counts is not None and len(varying := subject.divided(counts)):
        raise ValueError(
            f"The count changes between the rows of `{subject.name}` "
            f"{listing(varying)}, but says how many subjects share one "
            "history. Give each history its own id, or use `cluster`."
        )
    return subject


@lru_cache(maxsize=2)  # for thousands of columns these take a tenth of a whole lasso path
def _matrix_terms(names: tuple[str, ...]) -> tuple[dict[str, Factor], list[Term]]:
    factors = {name: Factor(column_expression(name)) for name in names}
    return factors, [Term(name, [name], {name: None}) for name in factors]


def row_keywords(
    weights: Any, counts: Any, strata: Any, cluster: Any, offset: Any, id: Any
) -> dict[str, Any]:
    """The keywords that every model takes, as `build_design` wants them."""
    keywords = {"weights": weights, "counts": counts, "strata": strata}
    return keywords | {"cluster": cluster, "offset": offset, "id": id}


def caller_scope() -> Mapping[str, Any]:
    """The names in sight where the function that calls this was itself called."""
    frame = sys._getframe(2)
    return ChainMap(frame.f_locals, frame.f_globals)


def build_design(
    outcome: str | Surv,
    data: Any,
    keywords: Mapping[str, Any],
    scope: Mapping[str, Any],
    needs: Needs = _PLAIN,
) -> tuple[Design, list[Block]]:
    """The design, and its covariates as blocks of columns, which may view the caller's data."""
    with naming_shifted_columns(data):
        return _build(outcome, data, keywords, scope, needs)


def _build(
    outcome: str | Surv,
    data: Any,
    keywords: Mapping[str, Any],
    scope: Mapping[str, Any],
    needs: Needs,
) -> tuple[Design, list[Block]]:
    spec, given = gather(outcome, data, keywords, scope, needs)
    selection = select_rows(spec, given)
    check_no_totals(spec, given, selection.keep)
    inputs = given.select(selection.keep)
    _check_outcome_unused(spec, inputs, isinstance(outcome, Surv))
    for part in spec.expressions():
        selection.dropped += part.check_comparisons(inputs.table)
    selection.dropped += repeated_headers(given) + shifted_columns(data)

    follow_up = _follow_up(spec, inputs.table)
    if (empty := _empty_rows(spec, follow_up, inputs.index)) is not None:
        selection.dropped.append(
            f"{counted(int(empty.sum()), 'row')} dropped for ending at the time they start, "
            f"losing {counted(int(follow_up.event[empty].sum()), 'event')}."
        )
        selection.keep[selection.keep] = ~empty
        inputs = inputs.select(~empty)
        follow_up = _follow_up(spec, inputs.table)
    selection.dropped += doubtful_times(spec, inputs, follow_up.time, follow_up.in_days)
    if needs.events and not follow_up.event.any():
        raise ValueError(
            f"There are no events: `{spec.event and spec.event.label}` marks all "
            f"{counted(len(follow_up.event), 'row')} in use as censored. A Cox model needs events; "
            "check how they are coded."
        )

    table, rows = inputs.table, len(inputs.index)
    counts = _numbers(spec.counts, table, np.int64) if spec.counts else None
    subjects = rows if counts is None else int(counts.sum())
    if counts is not None:
        for part in spec.predictors():
            part.learn_repeated(table, counts)
    if inputs.matrix is None:
        factors, terms, blocks = learn_terms(spec, table, subjects)
    else:
        check_width(dict.fromkeys(inputs.names, 1), rows, subjects, needs)
        factors, terms = _matrix_terms(tuple(inputs.names))
        factors, terms, blocks = dict(factors), list(terms), [inputs.matrix]
    names = [name for term in terms for name in term.names]
    if len(set(names)) < len(names):
        twice = pd.Index(names)[pd.Index(names).duplicated()]
        remedy = "A marked term holds the plain one; drop that" if spec.specials else "Rename one"
        raise ValueError(f"Two columns of the model are named {listing(twice)}. {remedy}.")

    for part in spec.strata:
        if part.source is None:
            remedy = f", or write `strata(C({part.label}))` if they really differ"
            check_spelling(part.label, table[part.label], remedy)
    strata, strata_codes = learn_strata(spec.strata, table) if spec.strata else (None, None)
    subject = _subjects(spec.id, table, follow_up, counts) if spec.id else None
    offsets, offset = learn_offsets(spec.offsets, table)
    durations = [f"`{label}` is read as days." for label, f in factors.items() if f.in_days]

    groups = dict(spec.groups)
    if needs.censored is not None and spec.event is not None:
        groups["event"] = spec.event
    encoder = Encoder(
        names,
        factors,
        terms,
        offsets,
        strata,
        frozenset(inputs.arguments),
        positional=isinstance(outcome, Surv),
        unnamed=inputs.matrix is not None,
    )
    design = Design(
        description=spec.description,
        encoder=encoder,
        index=given.index,
        kept=selection.keep,
        follow_up=follow_up,
        span=(spec.start, spec.time),
        weights=_numbers(spec.weights, table, float) if spec.weights else None,
        counts=counts,
        offset=offset,
        strata=strata_codes,
        cluster=_groups(spec.cluster, table) if spec.cluster else None,
        id=subject,
        groups={role: _groups(part, table, True) for role, part in groups.items()},
        dropped=selection.dropped,
        absent=[*selection.absent, *durations],
    )
    return design, blocks
