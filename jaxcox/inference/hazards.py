"""Curves of a proportional-hazards model, from its baseline and its rows' predictors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcox.inference.curves import Chosen, Steps, Table, Times, members, steps_taken

type Values = Float[np.ndarray, " rows"]

_CHUNK_CELLS = 1 << 19


@dataclass(frozen=True)
class Baseline:
    """The cumulative hazard at the centre of the covariates, by stratum and event time.

    Covariates are whitened by the coefficients' covariance, so that a squared length is a variance.
    The arrays of values end with an extra entry, for the time before a stratum's first event.
    """

    times: Times
    bounds: Int[np.ndarray, " strata+1"]  # where each stratum's entries begin
    ends: Float[np.ndarray, " strata"]  # of follow-up
    log_hazard: Float[np.ndarray, " entries"]
    variance: Float[np.ndarray, " entries"]  # of the log, for known coefficients
    means: Float[np.ndarray, "entries p"] | None  # None: the model has no covariance

    def grid(self, stratum: int) -> Times:
        return self.times[self.bounds[stratum] : self.bounds[stratum + 1]]

    def steps(self, strata: Sequence[int] | Chosen) -> Times:
        return np.unique(
            np.concatenate([*map(self.grid, strata), self.ends[strata].max(keepdims=True)])
        )

    def entry(self, strata: Chosen, times: Table) -> Int[np.ndarray, "#rows times"]:
        """The last event at or before each time, in each row's stratum."""

        def within(stratum: int, times: Table) -> np.ndarray:
            taken = steps_taken(self.grid(stratum), times)
            return np.where(taken > 0, self.bounds[stratum] + taken - 1, -1)

        if np.all(strata == strata[0]):
            return within(strata[0], times)
        times = np.broadcast_to(times, (len(strata), times.shape[1]))
        found = np.empty(times.shape, np.intp)
        for stratum, rows in members(strata):
            found[rows] = within(stratum, times[rows])
        return found


class Rows(NamedTuple):
    """New rows, centred and whitened like the baseline."""

    eta: Values
    x: Float[np.ndarray, "rows p"]
    strata: Chosen


@dataclass(frozen=True)
class FixedRows:
    """A curve for each row, whose covariates hold from the beginning."""

    baseline: Baseline
    rows: Rows

    def steps(self) -> Iterator[Steps]:
        return (Steps(rows, self.baseline.steps([s])) for s, rows in members(self.rows.strata))

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        base, (eta, x, strata) = self.baseline, (part[curves] for part in self.rows)
        entry = base.entry(strata, times)
        hazard = np.exp(eta[:, None] + base.log_hazard[entry])
        if not errors or base.means is None:
            return hazard, None
        # Expanding |x - mean|^2 avoids an array of rows x times x columns.
        means = base.means[entry]
        cross = x @ means[0].T if len(entry) == 1 else np.einsum("rp,rtp->rt", x, means)
        lengths = np.sum(x * x, axis=1)[:, None] + np.einsum("rtp,rtp->rt", means, means)
        return hazard, hazard * np.sqrt(base.variance[entry] + (lengths - 2 * cross).clip(0))


@dataclass(frozen=True)
class Paths:
    """A curve for each run of rows, each of which holds on its own (start, stop]."""

    baseline: Baseline
    rows: Rows
    bounds: Int[np.ndarray, " curves+1"]  # where each curve's rows begin
    start: Values
    stop: Values
    origin: (
        Float[np.ndarray, " curves"] | None
    )  # survival to here is given, and time counts from it

    def steps(self) -> Iterator[Steps]:
        strata, firsts = self.rows.strata, self.bounds[:-1]
        low, high = (pick.reduceat(strata, firsts) for pick in (np.minimum, np.maximum))
        for stratum, curves in members(np.where(low == high, low, -1)):
            times = self.baseline.steps(np.unique(strata) if stratum < 0 else [stratum])
            yield Steps(curves, times, None if self.origin is None else self.origin[curves])

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        base, lengths = self.baseline, np.diff(self.bounds)[curves]
        means = base.means if errors else None
        origin = np.full(len(curves), -np.inf) if self.origin is None else self.origin[curves]
        times = times + (np.zeros(len(curves)) if self.origin is None else origin)[:, None]
        hazard, variance = np.zeros(times.shape), np.zeros(times.shape)
        slope = np.zeros((*times.shape, 0 if means is None else means.shape[1]))
        for position in range(lengths.max()):
            going = np.flatnonzero(lengths > position)
            rows = self.bounds[curves[going]] + position
            eta, x, strata = (part[rows] for part in self.rows)
            start = np.maximum(self.start[rows], origin[going])[:, None]
            stop = np.maximum(np.minimum(times[going], self.stop[rows, None]), start)
            first, last = base.entry(strata, start), base.entry(strata, stop)
            whole = np.where(last == first, 0, np.exp(eta[:, None] + base.log_hazard[last]))
            share = np.where(first < 0, 0, np.exp(base.log_hazard[first] - base.log_hazard[last]))
            hazard[going] += whole * (1 - share)
            if means is not None:
                variance[going] += whole**2 * (
                    base.variance[last] - share**2 * base.variance[first]
                )
                before = share[..., None] * (x[:, None] - means[first])
                slope[going] += whole[..., None] * (x[:, None] - means[last] - before)
        end = self.stop[self.bounds[curves + 1] - 1, None]
        hazard[times > end + np.abs(end) * 2.0**-50] = np.nan
        if means is None:
            return hazard, None
        return hazard, np.sqrt(variance.clip(0) + np.sum(slope**2, axis=2)) + 0 * hazard


@dataclass(frozen=True)
class Averages:
    """A curve for each version of one population: the mean of its rows' curves."""

    baseline: Baseline
    versions: Sequence[Rows]
    shares: Sequence[Values]

    def steps(self) -> Iterator[Steps]:
        for curve, rows in enumerate(self.versions):
            yield Steps(np.array([curve]), self.baseline.steps(np.unique(rows.strata)))

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        base, (eta, x, strata), shares = (
            self.baseline,
            self.versions[curves[0]],
            self.shares[curves[0]],
        )
        means = base.means if errors else None
        survival, variance = np.zeros((2, times.shape[1]))
        slope = np.zeros((times.shape[1], x.shape[1]))
        for stratum, rows in members(strata):
            entry, pull = base.entry(np.array([stratum]), times)[0], np.zeros(times.shape[1])
            for chunk in np.array_split(rows, 1 + len(rows) * len(entry) // _CHUNK_CELLS):
                hazard = np.exp(np.minimum(eta[chunk, None] + base.log_hazard[entry], 700))
                alive = np.exp(-hazard)
                survival += shares[chunk] @ alive
                if means is not None:
                    falling = shares[chunk, None] * alive * hazard
                    pull += falling.sum(axis=0)
                    slope += falling.T @ x[chunk]
            if means is not None:
                variance += pull**2 * base.variance[entry]
                slope -= pull[:, None] * means[entry]
        error = np.sqrt(variance + np.sum(slope**2, axis=1)) / survival
        return -np.log(survival.clip(max=1))[None, :], None if means is None else error[None, :]
