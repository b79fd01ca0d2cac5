"""The states that subjects pass through, and whether their rows tell one story."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcox.checks import listing
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design, build_design
from jaxcox.data.encoding import Block, Codes
from jaxcox.data.formula import Needs
from jaxcox.data.outcome import Surv

ENTRY = "entry"  # the state in which subjects begin, where no column names it

_MOST_LABELS = 100
_LEFT_SIDE = re.compile(r".*?\)\s*~", re.DOTALL)


@dataclass(frozen=True)
class Histories:
    states: pd.Index  # those that rows are spent in come first
    source: Codes
    target: Codes  # -1 where a row is censored


def with_terms(formula: str, terms: str) -> str:
    """The same outcome with another right-hand side."""
    return f"{_LEFT_SIDE.findall(formula)[0]} {terms}"


def labelled_design(
    outcome: str | Surv,
    data: Any,
    keywords: Mapping[str, Any],
    scope: Mapping[str, Any],
    censored: Any,
) -> tuple[Design, list[Block], Design]:
    """A design whose events have labels; also one of all the rows whose outcome is known.

    A row that lacks a covariate or has weight 0 is still part of its subject's history.
    """
    if censored is None or np.ndim(censored):
        raise ValueError(
            f"`censored` must be the one label that means no event, not {censored!r}. If such "
            "rows have no label, fill one in first."
        )
    needs = Needs(censored=censored)
    design, blocks = build_design(outcome, data, keywords, scope, needs)
    if "event" not in design.groups:
        raise ValueError("Say how each row ends: `Surv(time, cause)` or `Surv(start, stop, to)`.")
    for column in design.groups.values():
        if len(column.labels) > _MOST_LABELS:
            raise ValueError(
                f"`{column.name}` has {len(column.labels):,} values ({listing(column.labels, 3)}), "
                f"but a model can have {_MOST_LABELS} states or causes. The order is "
                "`Surv(time, cause)` or `Surv(start, stop, to)`."
            )
    if design.follow_up.event.all():
        name, labels = design.groups["event"].name, design.groups["event"].labels
        found = f"`{name}` holds {listing(labels)}, but not `censored={censored!r}`"
        remedy = "Pass the label that means no event as `censored=`"
        if isinstance(censored, str) != any(isinstance(label, str) for label in labels):
            raise ValueError(f"{found}. {remedy}; if there is none, any unused label of that type.")
        note = f"No row is censored: {found}. {remedy}, if there is one."
        design = replace(design, dropped=[*design.dropped, note])
    if design.kept.all() or design.id is None or design.follow_up.start is None:
        return design, blocks, design
    roles = {role: keywords.get(role) for role in ("id", "from_column")}
    if isinstance(outcome, str):
        outcome = with_terms(outcome, "1")
    else:
        data = {name: data[name] for name in roles.values() if isinstance(name, str)} or None
    return design, blocks, build_design(outcome, data, roles, scope, needs)[0]


def previous_rows(design: Design) -> Int[np.ndarray, " rows"]:
    """The row of the same subject that comes before each row, or -1."""
    rank = design.follow_up.time_rank
    previous = np.full(len(rank), -1)
    if design.id is not None and len(design.id.labels) < len(rank):
        order = np.argsort(design.id.codes * np.int64(rank.max() + 1) + rank)
        subject = design.id.codes[order]
        previous[order[1:]] = np.where(subject[1:] == subject[:-1], order[:-1], -1)
    return previous


def check_subjects_known(design: Design) -> None:
    """Without `id` each row is a subject, which cannot be assumed if one may continue another."""
    start, stop = design.follow_up.start_rank, design.follow_up.time_rank
    if design.id is not None or start is None:
        return
    base = 0 if design.cluster is None else design.cluster.codes * np.int64(stop.max() + 1)
    if np.isin(base + start, base + stop).any():
        raise ValueError(
            "Some rows begin when others end, so they may belong to one subject. Say which do, "
            "with `id=`; if each row is its own subject, `id=range(len(data))`."
        )


def subjects_of(design: Design, rows: Mask) -> str:
    assert design.id is not None
    return f"`{design.id.name}` {listing(design.id.labels[pd.unique(design.id.codes[rows])])}"


def _derived_sources(design: Design, target: Codes) -> Codes:
    """The state that each subject's latest transition led to, or 0 before the first."""
    check_subjects_known(design)
    previous = previous_rows(design)
    if design.dropped and (previous >= 0).any():
        raise ValueError(
            f"{' '.join(design.dropped)} The states of later rows depend on them. Correct those "
            "rows, or name each row's state with `from_column=`."
        )
    while (censored := (previous >= 0) & (target[previous] < 0)).any():
        previous[censored] = previous[previous[censored]]
    return np.where(previous >= 0, target[previous], 0)


def _check_no_jumps(design: Design, histories: Histories) -> None:
    previous, source, target = previous_rows(design), histories.source, histories.target
    reached = np.where(target >= 0, target, source)[previous]
    if (jumps := (previous >= 0) & (reached != source)).any():
        row = jumps.argmax()
        left, found = histories.states[[reached[row], source[row]]].tolist()
        raise ValueError(
            f"The state changes without a transition, for {subjects_of(design, jumps)}. The first "
            f"is in {left!r} at the end of one row, but in {found!r} from time "
            f"{np.asarray(design.follow_up.start)[row]:g}. End a row with that transition; a stay "
            f"must have a length above 0. {' '.join(design.dropped)}".strip()
        )


def read_histories(design: Design, whole: Design) -> Histories:
    """The states of the rows of `design`, checked on those of `whole`."""
    ends, event, given = (
        whole.groups["event"],
        whole.follow_up.event,
        whole.groups.get("from_column"),
    )
    reached = np.unique(ends.codes[event])
    targets = ends.labels[reached].tolist()
    if given is None and ENTRY in targets:
        raise ValueError(
            f"`{ends.name}` holds {ENTRY!r}, which is the name for the state in which subjects "
            "begin. Name each row's state with `from_column=`."
        )
    sources = [ENTRY] if given is None else given.labels.tolist()
    labels = list(dict.fromkeys([*sources, *targets]))
    codes = np.full(len(ends.labels), -1)
    codes[reached] = [labels.index(label) for label in targets]
    target = codes[ends.codes]
    source = _derived_sources(whole, target) if given is None else given.codes
    histories = Histories(pd.Index(labels, name="state", tupleize_cols=False), source, target)
    _check_no_jumps(whole, histories)
    used = design.kept[whole.kept]
    return replace(histories, source=source[used], target=target[used])
