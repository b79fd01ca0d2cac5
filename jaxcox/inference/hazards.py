"""Curves of a proportional-hazards model, from its baseline and its rows' predictors."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcox.inference.influence import ByEntry, Gradient, Martingale, Noise, cumsum_by, variance
from jaxcox.inference.steps import (
    ByCurve,
    Chosen,
    Steps,
    Table,
    Times,
    members,
    overlap,
    shares_up_to,
)

type Values = Float[np.ndarray, " rows"]

_GRADIENT_CELLS = 1 << 21
_MANY_TIMES = 32  # from here, running sums along a curve cost less than a gradient for each time


class Increments(NamedTuple):
    """The hazard at each event time of a row at the centre."""

    log: ByEntry
    variance: ByEntry  # of the log, for known coefficients
    means: Float[np.ndarray, "entries p"]  # minus the log's derivative in the coefficients


@dataclass(frozen=True)
class Baseline:
    """The cumulative hazard at the centre of the covariates, by stratum and event time.

    Covariates are whitened by the coefficients' covariance, so that a squared length is a variance:
    that of a row's log cumulative hazard is `variance + |x - means|^2`. The arrays of values end
    with an extra entry, for the time before a stratum's first event.
    """

    times: Times
    bounds: Int[np.ndarray, " strata+1"]  # where each stratum's entries begin
    ends: Float[np.ndarray, " strata"]  # of follow-up
    log_hazard: Float[np.ndarray, " entries"]
    variance: Float[np.ndarray, " entries"]
    means: Float[np.ndarray, "entries p"] | None  # None: the model has no covariance

    @cached_property
    def strata(self) -> Int[np.ndarray, " entries"]:
        return np.repeat(np.arange(len(self.ends)), np.diff(self.bounds))

    def window(self, stratum: int) -> slice:
        return slice(self.bounds[stratum], self.bounds[stratum + 1])

    def grid(self, stratum: int) -> Times:
        return self.times[self.window(stratum)]

    def steps(self, strata: Sequence[int] | Chosen) -> Times:
        return np.unique(np.concatenate([*map(self.grid, strata), self.ends[strata]]))

    def entry(self, strata: Chosen, times: Table) -> Int[np.ndarray, "#rows times"]:
        """The last event at or before each time, in each row's stratum."""

        def within(stratum: int, times: Table) -> np.ndarray:
            taken = np.searchsorted(self.grid(stratum), times, "right")
            return np.where(taken > 0, self.bounds[stratum] + taken - 1, -1)

        if np.all(strata == strata[0]):
            return within(strata[0], times)
        times = np.broadcast_to(times, (len(strata), times.shape[1]))
        found = np.empty(times.shape, np.intp)
        for stratum, rows in members(strata):
            found[rows] = within(stratum, times[rows])
        return found

    @cached_property
    def _previous(self) -> Int[np.ndarray, " entries"]:
        return np.where(np.diff(self.strata, prepend=-1) > 0, -1, np.arange(len(self.times)) - 1)

    @cached_property
    def _fresh(self) -> ByEntry:
        """Each increment's share of the cumulative hazard; 0 where that is 0 or infinite."""
        logs = self.log_hazard[:-1]
        with np.errstate(invalid="ignore"):
            return np.where(np.isfinite(logs), -np.expm1(self.log_hazard[self._previous] - logs), 0)

    @cached_property
    def log_increments(self) -> ByEntry:
        with np.errstate(divide="ignore", invalid="ignore"):
            logs = self.log_hazard[:-1] + np.log(self._fresh.clip(0))
        return np.where(self._fresh > 0, logs, -np.inf)

    @cached_property
    def increments(self) -> Increments:
        assert self.means is not None
        known, before, old = self._fresh > 0, self._previous, 1 - self._fresh
        fresh = np.where(known, self._fresh, np.inf)
        spread = np.where(known, self.variance[:-1] - old**2 * self.variance[before], 0)
        means = (self.means[:-1] - old[:, None] * self.means[before]) / fresh[:, None]
        return Increments(self.log_increments, spread.clip(0) / fresh**2, means)

    def under(self, noise: Noise) -> Baseline:
        """With the variances that follow from `noise`, by completing the square in x."""
        assert self.means is not None
        logs = self.log_hazard[:-1]
        top = np.full(len(self.ends), -np.inf)
        np.maximum.at(top, self.strata, np.where(np.isfinite(logs), logs, -np.inf))
        with np.errstate(invalid="ignore", divide="ignore"):
            steps = np.nan_to_num(np.exp(self.log_increments - top[self.strata]))
            sums = np.exp(logs - top[self.strata])
            spread, shift = noise.running(steps) / sums**2, np.zeros_like(self.means)
            if noise.crossing is not None:
                shift[:-1] = cumsum_by(steps[:, None] * noise.crossing, self.strata) / sums[:, None]
        spread = np.append(spread, 0) - np.sum(shift**2, axis=1)
        return replace(self, variance=spread.clip(0), means=self.means - shift)


class Rows(NamedTuple):
    """New rows, centred and whitened like the baseline."""

    eta: Values
    x: Float[np.ndarray, "rows p"]
    strata: Chosen


class Stay(NamedTuple):
    """A row that holds on (start, stop], with its hazard at each event time of its stratum."""

    stratum: int
    start: float
    stop: float
    hazard: Float[np.ndarray, " times"]
    slopes: Float[np.ndarray, "times q"]  # of its log, in the whitened coefficients


@dataclass(frozen=True)
class Hazards:
    """What curves from a baseline share: the tail, and variances by way of a `Gradient`."""

    baseline: Baseline
    tail: ByEntry | None = field(default=None, kw_only=True)  # from `tail_weights`; None: level
    # For a robust fit. Both cost a pass over the rows, so they wait until errors are wanted.
    sandwich: Callable[[], Noise] | None = field(default=None, kw_only=True)
    robust_baseline: Callable[[], Baseline] | None = field(default=None, kw_only=True)

    @property
    def _increments(self) -> Increments:
        return self.baseline.increments

    @cached_property
    def _noise(self) -> Noise:
        if self.sandwich:
            return self.sandwich()
        return Martingale(self._increments.variance, self.baseline.strata)

    @cached_property
    def _log_rates(self) -> Float[np.ndarray, " strata"]:
        """Past the end of follow-up, of a row at the centre."""
        base, rates = self.baseline, np.full(len(self.baseline.ends), -np.inf)
        assert self.tail is not None
        np.logaddexp.at(rates, base.strata, np.log(self.tail) + base.log_increments)
        return rates

    def _log_cumulative(self, strata: Chosen, times: Table) -> Table:
        """Of a row at the centre."""
        logs = self.baseline.log_hazard[self.baseline.entry(strata, times)]
        if self.tail is None:
            return logs
        past = (times - self.baseline.ends[strata, None]).clip(0)
        more = np.where(past > 0, self._log_rates[strata, None] + np.log(past), -np.inf)
        return np.asarray(np.logaddexp(logs, more))

    def _stay(self, rows: Rows, row: int, start: float, stop: float) -> Stay:
        steps, window = self._increments, self.baseline.window(rows.strata[row])
        hazard = np.exp(rows.eta[row] + steps.log[window])
        return Stay(rows.strata[row], start, stop, hazard, rows.x[row] - steps.means[window])

    def _stays_gradient(
        self, stays: Sequence[Stay], times: Times, weights: Table, summed: bool
    ) -> Gradient:
        """Of weight x cumulative hazard at each time, or their sum. Each stay has its weights."""
        base, count = self.baseline, 1 if summed else len(times)
        increments = np.zeros((count, len(base.times)))
        coef = np.zeros((count, stays[0].slopes.shape[1]))
        for stay, own in zip(
            stays, np.broadcast_to(weights, (len(stays), len(times))), strict=True
        ):
            window, until = base.window(stay.stratum), np.minimum(times, stay.stop)
            shares = shares_up_to(base.times[window], stay.start, until, own, summed)
            if self.tail is not None:
                past = own * overlap(np.asarray(stay.start), until, base.ends[stay.stratum])
                shares += np.outer(past.sum() if summed else past, self.tail[window])
            shares *= stay.hazard
            increments[:, window] += shares
            coef += shares @ stay.slopes
        return Gradient(increments, coef)

    def _stays(self, curve: int) -> list[Stay]:
        raise NotImplementedError

    def _gradient(self, curve: int, times: Times, weights: Times, summed: bool) -> Gradient:
        return self._stays_gradient(self._stays(curve), times, weights[None, :], summed)

    def _variances(self, gradients: Iterator[Gradient], each: int) -> Float[np.ndarray, " n"]:
        """Several `gradients` at once, each of which has about so many estimates."""
        size = max(_GRADIENT_CELLS // (max(len(self.baseline.times), 1) * each), 1)
        stacks = (zip(*some, strict=True) for some in batched(gradients, size, strict=False))
        return np.hstack([variance(self._noise, Gradient(*map(np.vstack, s))) for s in stacks])

    def sum_variance(self, curves: Chosen, times: Table, weights: Table) -> ByCurve | None:
        if self.baseline.means is None:
            return None
        rows = zip(curves, np.broadcast_to(times, weights.shape), weights, strict=True)
        return self._variances((self._gradient(*row, True) for row in rows), 1)

    def _running_variance(self, stays: Sequence[Stay], times: Times) -> Times:
        """For a curve within one stratum and its follow-up."""
        base, noise, stratum = self.baseline, self._noise, stays[0].stratum
        window, grid = base.window(stratum), base.grid(stratum)
        steps, slopes = np.zeros(len(base.times)), np.zeros_like(stays[0].slopes)
        for stay in stays:
            own = np.where((grid > stay.start) & (grid <= stay.stop), stay.hazard, 0)
            steps[window] += own
            slopes += own[:, None] * stay.slopes
        slopes = shifted = np.cumsum(slopes, axis=0)
        if noise.crossing is not None:
            shifted = slopes + 2 * np.cumsum(steps[window, None] * noise.crossing[window], axis=0)
        total = noise.running(steps)[window] + np.sum(slopes * shifted, axis=1)
        return np.append(0, total.clip(0))[np.searchsorted(grid, times, "right")]

    def _with_variances(
        self, known: Table, curves: Chosen, times: Table, wanted: Bool[np.ndarray, "curves times"]
    ) -> Table:
        """`known` variances, with the `wanted` ones computed from gradients."""
        times, wanted = (np.broadcast_to(part, known.shape) for part in (times, wanted))
        if not wanted.any():
            return known
        most = max(_GRADIENT_CELLS // max(len(self.baseline.times), 1), 1)
        gradients = (
            self._gradient(curve, some, np.ones(len(some)), False)
            for curve, own, cells in zip(curves, times, wanted, strict=True)
            if cells.any()
            for some in np.split(own[cells], range(most, cells.sum(), most))
        )
        known[wanted] = self._variances(gradients, min(most, known.shape[1]))
        return known


@dataclass(frozen=True)
class FixedRows(Hazards):
    """A curve for each row, whose covariates hold from the beginning."""

    rows: Rows

    def steps(self) -> Iterator[Steps]:
        return (Steps(rows, self.baseline.steps([s])) for s, rows in members(self.rows.strata))

    def _stays(self, curve: int) -> list[Stay]:
        return [self._stay(self.rows, curve, -np.inf, np.inf)]

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        base, (eta, x, strata) = self.baseline, (part[curves] for part in self.rows)
        hazard = np.exp(eta[:, None] + self._log_cumulative(strata[:1], times))
        if not errors or base.means is None:
            return hazard, None
        base = self.robust_baseline() if self.robust_baseline else base
        assert base.means is not None
        # Expanding |x - mean|^2 avoids an array of rows x times x columns.
        entry = base.entry(strata, times)
        means = base.means[entry]
        cross = x @ means[0].T if len(entry) == 1 else np.einsum("rp,rtp->rt", x, means)
        lengths = np.sum(x * x, axis=1)[:, None] + np.einsum("rtp,rtp->rt", means, means)
        spread = hazard**2 * (base.variance[entry] + (lengths - 2 * cross).clip(0))
        if self.tail is not None:
            past = (times > base.ends[strata[0]]) & np.isfinite(hazard)
            spread = self._with_variances(spread, curves, times, past)
        return hazard, np.sqrt(spread)


@dataclass(frozen=True)
class Paths(Hazards):
    """A curve for each run of rows, each of which holds on its own (start, stop]."""

    rows: Rows
    bounds: Int[np.ndarray, " curves+1"]  # where each curve's rows begin
    start: Values  # none is before its curve's origin
    stop: Values
    origin: ByCurve | None

    def steps(self) -> Iterator[Steps]:
        strata, firsts = self.rows.strata, self.bounds[:-1]
        own = self.baseline.ends[strata]
        outlasting = (self.stop > own) & (self.stop > self.start)
        ends = np.minimum.reduceat(
            np.where(outlasting, np.maximum(self.start, own), np.inf), firsts
        )
        low, high = (pick.reduceat(strata, firsts) for pick in (np.minimum, np.maximum))
        whole = Steps(
            np.arange(len(firsts)), own, self.origin, ends, self.stop[self.bounds[1:] - 1]
        )
        for stratum, curves in members(np.where(low == high, low, -1)):
            times = self.baseline.steps(np.unique(strata) if stratum < 0 else [stratum])
            yield whole.select(curves)._replace(times=times)

    def _stays(self, curve: int) -> list[Stay]:
        rows = range(self.bounds[curve], self.bounds[curve + 1])
        return [self._stay(self.rows, row, self.start[row], self.stop[row]) for row in rows]

    def _row_rates(self, rows: Chosen) -> Values:
        """Each row's hazard past the end of follow-up."""
        return np.asarray(np.exp(self.rows.eta[rows] + self._log_rates[self.rows.strata[rows]]))

    def _positions(self, curves: Chosen) -> Iterator[tuple[Chosen, Chosen]]:
        """For each place along a path, the curves that have a row there, and those rows."""
        lengths = np.diff(self.bounds)[curves]
        for position in range(lengths.max()):
            going = np.flatnonzero(lengths > position)
            yield going, self.bounds[curves[going]] + position

    def _within(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table]:
        """The hazard within follow-up, and with `errors` its model-based variance."""
        base, (hazard, spread) = self.baseline, np.zeros((2, *times.shape))
        means = base.means if errors else None
        slope = np.zeros((*times.shape, 0 if means is None else means.shape[1]))
        for going, rows in self._positions(curves):
            eta, x, strata = (part[rows] for part in self.rows)
            start = self.start[rows, None]
            stop = np.maximum(np.minimum(times[going], self.stop[rows, None]), start)
            first, last = base.entry(strata, start), base.entry(strata, stop)
            whole = np.where(last == first, 0, np.exp(eta[:, None] + base.log_hazard[last]))
            share = np.where(first < 0, 0, np.exp(base.log_hazard[first] - base.log_hazard[last]))
            hazard[going] += whole * (1 - share)
            if means is not None:
                spread[going] += whole**2 * (base.variance[last] - share**2 * base.variance[first])
                before = share[..., None] * (x[:, None] - means[first])
                slope[going] += whole[..., None] * (x[:, None] - means[last] - before)
        return hazard, spread.clip(0) + np.sum(slope**2, axis=2)

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        errors = errors and self.baseline.means is not None
        times = np.broadcast_to(times, (len(curves), times.shape[1]))
        hazard, spread = self._within(curves, times, errors and not self.sandwich)
        past = np.zeros(times.shape, bool)
        for going, rows in self._positions(curves) if self.tail is not None else ():
            until = np.minimum(times[going], self.stop[rows, None])
            end = self.baseline.ends[self.rows.strata[rows], None]
            length = overlap(self.start[rows, None], until, end)
            hazard[going] += np.where(length > 0, length * self._row_rates(rows)[:, None], 0)
            past[going] |= length > 0
        if not errors:
            return hazard, None
        wanted = past | bool(self.sandwich)
        for i, curve in enumerate(curves if self.sandwich and times.shape[1] > _MANY_TIMES else ()):
            stays = self._stays(curve)
            if len({stay.stratum for stay in stays}) == 1:
                spread[i], wanted[i] = self._running_variance(stays, times[i]), past[i]
        return hazard, np.sqrt(self._with_variances(spread, curves, times, wanted))
