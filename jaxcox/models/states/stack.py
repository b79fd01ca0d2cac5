"""A multi-state design as a stratified one: each row once for each transition open to it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import check_memory, counted, listing
from jaxcox.core.blocks import Blocks
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design, FollowUp, Groups
from jaxcox.data.encoder import Encoder
from jaxcox.data.encoding import Block
from jaxcox.data.histories import Histories
from jaxcox.models.sample import Sample, arrange
from jaxcox.models.states.blocks import find_blocks

type Pair = tuple[Any, Any]


class Covariates(NamedTuple):
    """The columns that one formula makes."""

    encoder: Encoder
    blocks: Sequence[Block]
    known: Mask  # the rows of the design that `blocks` hold

    @property
    def columns(self) -> list[np.ndarray]:
        return [column for block in self.blocks for column in block.T]


@dataclass(frozen=True)
class Layout:
    """The transitions, and which coefficient each of their columns has."""

    states: pd.Index
    moves: Int[np.ndarray, "transitions 2"]  # the codes of the two states
    encoders: Sequence[Encoder]
    places: Sequence[Int[np.ndarray, " columns"]]
    names: pd.MultiIndex  # from, to, column
    terms: Mapping[tuple, Sequence[int]]  # by from, to, term

    @property
    def transitions(self) -> pd.MultiIndex:
        return pd.MultiIndex([self.states] * 2, list(self.moves.T), names=["from", "to"])


class Stack(NamedTuple):
    """Stratum s of transition t is stratum `t * strata + s` of `design`."""

    design: Design
    rows: Int[np.ndarray, " stacked"]  # of the design that was stacked
    transition: Int[np.ndarray, " stacked"]
    sample: Sample  # column j holds each transition's own column j
    blocks: Blocks
    centres: Sequence[Float[np.ndarray, " columns"]]  # of each transition's columns


def label(key: Sequence[Any]) -> str:
    """A transition, or one of its columns, in words."""
    return ": ".join([f"{key[0]} -> {key[1]}", *key[2:]])


def observed_moves(histories: Histories) -> Int[np.ndarray, "transitions 2"]:
    size, moved = len(histories.states), histories.target >= 0
    found = np.unique(histories.source[moved] * size + histories.target[moved])
    return np.column_stack(np.divmod(found, size))


def pairs_of(states: pd.Index, moves: np.ndarray) -> list[Pair]:
    labels = states.tolist()
    return [(labels[source], labels[target]) for source, target in moves]


def find_transition(pairs: Sequence[Pair], pair: Any, keyword: str) -> int:
    if not isinstance(pair, tuple | list) or tuple(pair) not in pairs:
        raise ValueError(
            f"`{keyword}` names {pair!r}, which is not an observed transition. Those are "
            f"{listing(pairs, 12)}."
        )
    return pairs.index(tuple(pair))


def _sharing(
    shared: Any, pairs: Sequence[Pair], encoders: Sequence[Encoder]
) -> dict[tuple[int, str], list[int]]:
    """For a transition and a column, all the transitions that have the same coefficient."""
    if not isinstance(shared, Mapping):
        names = () if shared is None else [shared] if np.ndim(shared) == 0 else shared
        shared = dict.fromkeys(names, "all")
    found: dict[tuple[int, str], list[int]] = {}
    for name, chosen in shared.items():
        columns = [
            [e.names[j] for j in e.positions.get(name, [])] or [n for n in e.names if n == name]
            for e in encoders
        ]
        having = [t for t, own in enumerate(columns) if own]
        if not having:
            known = dict.fromkeys(term for e in encoders for term in e.positions)
            raise ValueError(f"`shared` names {name!r}, but the terms are {listing(known, 12)}.")
        if chosen == "all":
            groups = [having]
        elif isinstance(chosen, list | tuple) and len(chosen):
            nested = all(isinstance(part, list | tuple) and np.ndim(part) == 2 for part in chosen)
            groups = [
                sorted({find_transition(pairs, pair, "shared") for pair in group})
                for group in (chosen if nested else [chosen])
            ]
        else:
            raise ValueError(
                f"`shared[{name!r}]` must be 'all', a list of (from, to) transitions, or several "
                f"such lists, not {chosen!r}."
            )
        for group in groups:
            for t in group:
                if not columns[t] or columns[t] != columns[group[0]]:
                    raise ValueError(
                        f"{label(pairs[t])} cannot share {name!r}: it lacks that term."
                    )
                if any((t, column) in found for column in columns[t]):
                    raise ValueError(f"`shared` lists {name!r} of {label(pairs[t])} twice.")
                found |= {(t, column): group for column in columns[t]}
    return found


def lay_out(
    states: pd.Index, moves: np.ndarray, encoders: Sequence[Encoder], shared: Any
) -> Layout:
    pairs = pairs_of(states, moves)
    sharing = _sharing(shared, pairs, encoders)

    def joined(ends: Sequence[Any]) -> Any:
        return ends[0] if len(set(ends)) == 1 else ", ".join(map(str, ends))

    columns: dict[Pair, list[tuple[str, str]]] = {}
    keys: list[list[tuple]] = []
    for t, encoder in enumerate(encoders):
        keys.append([])
        term_of = {name: term.label for term in encoder.terms for name in term.names}
        for name in encoder.names:
            group = sharing.get((t, name), [t])
            ends: Any = tuple(map(joined, zip(*(pairs[member] for member in group), strict=True)))
            ends = ("all", "all") if len(group) == len(pairs) > 1 else ends
            keys[t].append((*ends, name))
            if t == group[0]:
                columns.setdefault(ends, []).append((name, term_of[name]))

    # Codes that are in order let pandas select by `from`, or by `from` and `to`.
    levels = [list(dict.fromkeys([*states, *(ends[i] for ends in columns)])) for i in (0, 1)]
    order = sorted(columns, key=lambda ends: (levels[0].index(ends[0]), levels[1].index(ends[1])))
    listed = [(*ends, *column) for ends in order for column in columns[ends]]
    levels.append(list(dict.fromkeys(key[2] for key in listed)))
    codes = [[level.index(key[i]) for key in listed] for i, level in enumerate(levels)]
    names = pd.MultiIndex(levels, codes, names=["from", "to", "column"])
    place, terms = {key[:3]: j for j, key in enumerate(listed)}, {}  # type: ignore[var-annotated]
    for j, (source, target, _, term) in enumerate(listed):
        terms.setdefault((source, target, term), []).append(j)
    places = [np.array([place[key] for key in own], np.intp) for own in keys]
    return Layout(states, moves, encoders, places, names, terms)


def check_shared_columns(layout: Layout, covariates: Sequence[Covariates]) -> None:
    """A transform such as `scale(x)` learns from the complete rows of its own formula."""
    first: dict[int, tuple[Covariates, np.ndarray]] = {}
    for own, place in zip(covariates, layout.places, strict=True):
        for j, column in zip(place, own.columns, strict=True):
            other, theirs = first.setdefault(j, (own, column))
            if other is not own:
                ours, theirs = column[other.known[own.known]], theirs[own.known[other.known]]
                if len(ours) and np.ptp(1.0 * ours - theirs) > 1e-9 * np.ptp(1.0 * ours):
                    raise ValueError(
                        f"`{layout.names[j][2]}` cannot be shared: its formulas miss values in "
                        "different rows, so they transform it differently. Make it a column first."
                    )


def stack(
    design: Design,
    histories: Histories,
    layout: Layout,
    covariates: Sequence[Covariates],
    ties: str,
) -> Stack:
    pairs, chosen, notes = pairs_of(layout.states, layout.moves), [], list(design.dropped)
    for pair, (source, target), own in zip(pairs, layout.moves, covariates, strict=True):
        open_to = histories.source == source
        chosen.append(np.flatnonzero(open_to & own.known))
        if not np.any(histories.target[chosen[-1]] == target):
            raise ValueError(f"Every event of {label(pair)} misses a value that its formula uses.")
        if lost := int(open_to.sum()) - len(chosen[-1]):
            notes.append(f"{counted(lost, 'row')} dropped from {label(pair)} for missing values.")
    sizes, width = [len(rows) for rows in chosen], max(map(len, layout.places))
    remedy = "Merge states, or use fewer columns."
    check_memory(sum(sizes) * (2.0 * width + 40), f"{len(pairs):,} transitions", remedy)
    rows, transition = np.concatenate(chosen), np.repeat(np.arange(len(pairs)), sizes)

    values, centres = np.zeros((len(rows), width), order="F"), []
    parts = np.split(values, np.cumsum(sizes)[:-1])
    for part, used, own in zip(parts, chosen, covariates, strict=True):
        used = used if own.known.all() else np.cumsum(own.known)[used] - 1
        # A median is exact for a constant column, which then becomes 0.
        some = used[:: -(-len(used) // 63)]
        centres.append(np.array([np.sort(x[some])[len(some) // 2] for x in own.columns], float))
        for j, column in enumerate(own.columns):
            np.subtract(column[used], centres[-1][j], out=part[:, j])

    def pick(values: np.ndarray | None) -> Any:
        return None if values is None else values.take(rows)

    old = design.follow_up
    event = histories.target[rows] == layout.moves[transition, 1]
    times = (pick(part) for part in (old.time, old.start, old.time_rank, old.start_rank))
    subject = design.id or Groups("row", np.arange(len(old.event)), design.index[design.kept])
    strata = transition
    if design.strata is not None:
        strata = transition * (design.strata.max() + 1) + pick(design.strata)
    stacked = replace(
        design,
        encoder=replace(design.encoder, names=list(map(label, layout.names)), factors={}, terms=[]),
        index=pd.RangeIndex(len(rows)),
        kept=np.ones(len(rows), bool),
        follow_up=FollowUp(*times, event, old.in_days, old.precision),  # type: ignore[call-arg]
        weights=pick(design.weights),
        counts=pick(design.counts),
        offset=pick(design.offset),
        strata=strata,
        cluster=design.cluster and replace(design.cluster, codes=pick(design.cluster.codes)),
        id=replace(subject, codes=pick(subject.codes)),
        groups={},
        dropped=notes,
    )
    widest = max(layout.encoders, key=lambda encoder: len(encoder.names))
    sample = arrange(replace(stacked, encoder=widest), [values], ties)
    centres = [centre + sample.centre[: len(centre)] for centre in centres]
    blocks = find_blocks(sample, transition, layout.places, len(layout.names))
    return Stack(stacked, rows, transition, sample, blocks, centres)
