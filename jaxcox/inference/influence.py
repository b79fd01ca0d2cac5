"""The variance of anything that is computed from hazard increments and coefficients.

An estimate's influence function is its derivative in the log of each row's weight. By the chain
rule that is its `Gradient` times the influences on the log increments and on the coefficients.
The robust variance sums influences by independent unit and adds up their squares.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from scipy import sparse

from jaxcox.data.design import Design
from jaxcox.inference.few_clusters import summing
from jaxcox.ordering import argsort

type ByEntry = Float[np.ndarray, " entries"]
type Places = Int[np.ndarray, " spans"]

_CHUNK_CELLS = 1 << 21


def cumsum_by(values: np.ndarray, segment: Int[np.ndarray, " n"]) -> np.ndarray:
    """Running sums that start afresh in each segment, so that no segment's size swamps another."""
    if len(segment) == 0 or segment[0] == segment[-1]:
        return np.cumsum(values, axis=0)
    table = pd.DataFrame(values, copy=False).groupby(segment, sort=False).cumsum(skipna=False)
    return np.array(table).reshape(values.shape)


def _later(values: np.ndarray, segment: Int[np.ndarray, " n"]) -> np.ndarray:
    """The sum of the values after each one in its segment. Risk sums do not cancel this way."""
    sums = np.zeros_like(values)
    sums[:-1] = cumsum_by(values[::-1], segment[::-1])[-2::-1]
    sums[np.append(segment[1:] != segment[:-1], True)] = 0
    return sums


class Gradient(NamedTuple):
    """The derivatives of some estimates. Whitened coefficients have the identity as covariance."""

    increments: Float[np.ndarray, "estimates entries"]  # in the log of each hazard increment
    coef: Float[np.ndarray, "estimates q"]  # in the whitened coefficients, through those too


class Noise(Protocol):
    """The covariance of the log increments at fixed coefficients, and with the coefficients."""

    @property
    def crossing(self) -> Float[np.ndarray, "entries q"] | None:
        """The covariance with the whitened coefficients; None if it is 0."""

    def squares(self, weights: Float[np.ndarray, "sums entries"]) -> Float[np.ndarray, " sums"]:
        """The variance of each weighted sum of the log increments."""

    def running(self, weights: ByEntry) -> ByEntry:
        """The variance of their weighted sum up to each entry, within its stratum."""


def variance(noise: Noise, gradient: Gradient) -> Float[np.ndarray, " estimates"]:
    total = noise.squares(gradient.increments) + np.sum(gradient.coef**2, axis=1)
    if noise.crossing is not None:
        total += 2 * np.sum(gradient.increments @ noise.crossing * gradient.coef, axis=1)
    return np.asarray(total.clip(0))


@dataclass(frozen=True)
class Martingale:
    """Under the model, the increments are uncorrelated with each other and the coefficients."""

    variances: ByEntry
    strata: Int[np.ndarray, " entries"]
    crossing = None

    def squares(self, weights: Float[np.ndarray, "sums entries"]) -> Float[np.ndarray, " sums"]:
        return np.asarray(weights**2 @ self.variances)

    def running(self, weights: ByEntry) -> ByEntry:
        return cumsum_by(weights**2 * self.variances, self.strata)


class Exposure(NamedTuple):
    """Rows' spans at risk: entries `enter` to `leave - 1`, with any event at the last.

    A row's weighted risk at entry k, over the risk sum there, is `risks[span] @ slopes[k]`. One
    component serves a proportional hazard; more let the risk change with time.
    """

    row: Places
    stratum: Places
    enter: Places
    leave: Places
    event: Bool[np.ndarray, " spans"]
    risks: Float[np.ndarray, "spans components"]
    slopes: Float[np.ndarray, "entries components"]


def _units(design: Design, strata: Places) -> tuple[Places, Float[np.ndarray, " units"], Places]:
    """Each row's unit, how many identical ones each stands for, and the rows with finer units.

    The influences on a stratum's baseline add up to 0, so one that lies within a single cluster
    would seem to be known exactly. There the subjects, or else the rows, are the units.
    """
    rows, copies = np.arange(len(strata)), design.unit_copies()
    unit = rows if design.units is None else design.units.codes
    if design.cluster is None:
        return unit, copies, rows[:0]
    some = np.empty(strata.max() + 1, unit.dtype)
    some[strata] = unit
    lone = np.flatnonzero(np.bincount(strata, some[strata] != unit)[strata] == 0)
    unit = unit.astype(np.intp)
    unit[lone] = len(copies) + np.unique_inverse((design.id.codes if design.id else rows)[lone])[1]
    copies = np.append(copies, np.ones(unit.max() + 1 - len(copies) if len(lone) else 0))
    copies[unit[lone]] = design.repeats[lone]
    return unit, copies, lone


@dataclass(frozen=True)
class Sandwich:
    """The robust covariance. A span's influence on the log increment at entry k is

    own * [k is its event] - [it is at risk at k] * risks @ slopes[k].

    A *slot* is a place between the entries of a stratum, so each has one more than its entries.
    """

    design: Design
    strata: Places  # of the design's rows
    bounds: Int[np.ndarray, " strata+1"]  # where each stratum's entries begin
    exposure: Exposure
    dfbeta: Float[np.ndarray, "rows q"]  # the rows' influences on the whitened coefficients

    @cached_property
    def _grouping(self) -> tuple[Places, Float[np.ndarray, " units"], Places]:
        return _units(self.design, self.strata)

    @cached_property
    def _slot_strata(self) -> Int[np.ndarray, " slots"]:
        return np.repeat(np.arange(len(self.bounds) - 1), np.diff(self.bounds) + 1)

    @cached_property
    def _after(self) -> Int[np.ndarray, " entries"]:
        """The slot just after each entry."""
        return np.flatnonzero(np.diff(self._slot_strata, prepend=-1) == 0)

    @cached_property
    def _ends(self) -> tuple[Places, Places]:
        spans = self.exposure
        return spans.enter + spans.stratum, spans.leave + spans.stratum

    def _at_risk(self, values: Float[np.ndarray, "spans m"]) -> Float[np.ndarray, "entries m"]:
        """For each entry, the sum over the spans at risk of their risks times `values`."""
        (enter, leave), slots = self._ends, len(self._slot_strata)
        total = np.zeros((len(self._after), values.shape[1]))
        for risks, slopes in zip(self.exposure.risks.T, self.exposure.slopes.T, strict=True):
            change = summing(leave, risks, slots) @ values - summing(enter, risks, slots) @ values
            total += slopes[:, None] * _later(change, self._slot_strata)[self._after - 1]
        return total

    @cached_property
    def _own(self) -> Float[np.ndarray, " spans"]:
        """An event's share of the weight of those tied with it.

        Efron's later steps give tied events back some of their risk: as much, in all, as makes the
        influences add up to 0, since scaling every weight changes nothing.
        """
        spans, entries = self.exposure, len(self._after)
        events = np.flatnonzero(spans.event)
        entry, own = spans.leave[events] - 1, np.zeros(len(spans.row))
        weights = self.design.case_weights[spans.row[events]]
        risks = np.sum(spans.risks[events] * spans.slopes[entry], axis=1)
        shares = (x / np.bincount(entry, x, entries)[entry].clip(1e-300) for x in (weights, risks))
        excess = self._at_risk(np.ones((len(own), 1)))[entry, 0] - 1
        own[events] = next(shares) + next(shares) * excess
        return own

    def _by_slot(self, values: np.ndarray) -> np.ndarray:
        """From values by entry, with 0 in each stratum's first slot."""
        table = np.zeros((len(self._slot_strata), *values.shape[1:]))
        table[self._after] = values
        return table

    @cached_property
    def crossing(self) -> Float[np.ndarray, "entries q"] | None:
        if self.dfbeta.shape[1] == 0:
            return None
        (unit, copies, lone), spans = self._grouping, self.exposure
        coarse = unit if self.design.units is None else self.design.units.codes
        by_unit = summing(coarse, 1 / copies[coarse], len(copies)) @ self.dfbeta
        by_unit[unit[lone]] = 0
        values = by_unit[unit[spans.row]]
        own = summing(self._ends[1], self._own, len(self._slot_strata)) @ values
        return np.asarray(own[self._after] - self._at_risk(values))

    @cached_property
    def _from_slots(self) -> list[sparse.csr_array]:
        """Units x slots: the events' own terms; then, by component, entering less leaving."""
        (unit, copies, _), spans, (enter, leave) = self._grouping, self.exposure, self._ends
        owner, shape = unit[spans.row], (len(copies), len(self._slot_strata))

        def table(values: np.ndarray, slots: Places) -> sparse.csr_array:
            return sparse.csr_array((values / np.sqrt(copies[owner]), (owner, slots)), shape)

        changes = (table(risks, enter) - table(risks, leave) for risks in spans.risks.T)
        return [table(self._own, leave), *changes]

    def squares(self, weights: Float[np.ndarray, "sums entries"]) -> Float[np.ndarray, " sums"]:
        (own, *changes), found = self._from_slots, []
        for some in np.array_split(weights, 1 + len(weights) * own.shape[0] // _CHUNK_CELLS):
            total = own @ self._by_slot(some.T)
            for change, slopes in zip(changes, self.exposure.slopes.T, strict=True):
                total += change @ cumsum_by(self._by_slot((some * slopes).T), self._slot_strata)
            found.append(np.einsum("um,um->m", total, total))
        return np.concatenate(found)

    @cached_property
    def _moves(self) -> tuple[Places, Places, Places]:
        """Each span's entering and leaving, by unit and slot: their order, units and slots."""
        owner = np.tile(self._grouping[0][self.exposure.row], 2)
        slot = np.concatenate(self._ends)
        order = argsort(owner * np.int64(len(self._slot_strata)) + slot)
        return order, owner[order], slot[order]

    def running(self, weights: ByEntry) -> ByEntry:
        """A unit's influence up to a slot is A - R @ G, where G sums the weighted slopes.

        A and R change only when one of its spans enters or leaves, so the sums of their products
        over units need no table of units x times.
        """
        spans, (enter, leave), strata = self.exposure, self._ends, self._slot_strata
        order, owner, slot = self._moves
        group = np.cumsum(
            (np.diff(owner, prepend=-1) != 0) | (np.diff(strata[slot], prepend=-1) != 0)
        )
        g = cumsum_by(self._by_slot(weights[:, None] * spans.slopes), strata)
        entering, leaving = (np.sum(spans.risks * g[at], axis=1) for at in (enter, leave))
        leaving -= self._own * self._by_slot(weights)[leave]
        a = cumsum_by(np.append(entering, -leaving)[order], group)
        r = _later(np.vstack([-spans.risks, spans.risks])[order], group)
        states, factors = [a, *r.T], [np.ones(len(g)), *-g.T]
        first, share = np.diff(group, prepend=0) > 0, 1 / self._grouping[1][owner]
        total = np.zeros(len(g))
        for i, j in combinations_with_replacement(range(len(states)), 2):
            after = states[i] * states[j] * share
            change = np.bincount(slot, after - np.where(first, 0, np.roll(after, 1)), len(g))
            # R ends at 0, so its products are summed from the end.
            sums = -_later(change, strata) if j else cumsum_by(change, strata)
            total += (1 + (i != j)) * factors[i] * factors[j] * sums
        return np.asarray(total[self._after].clip(0))
