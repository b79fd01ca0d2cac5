"""Curves of a model that has a hazard for each interval of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcox.inference.steps import ByCurve, Chosen, Steps, Table, Times, overlap, shares_up_to

type ByInterval = Float[np.ndarray, "curves intervals"]
type Matrix = Float[np.ndarray, "n m"]

_CHUNK_CELLS = 1 << 19


class Uncertainty(NamedTuple):
    """For the delta method, where a drop depends on alpha[k] + x'beta."""

    slopes: ByInterval  # of the drops
    rows: Int[np.ndarray, "curves intervals"]  # whose x holds there
    x: Float[np.ndarray, "rows p"]
    cov: Float[np.ndarray, "intervals+p intervals+p"]

    def variance(self, curves: Chosen) -> ByInterval:
        """Of the running sums of the drops."""
        slopes, k = self.slopes[curves], self.slopes.shape[1]
        own, cross, beta = self.cov[:k, :k], self.cov[:k, k:], self.cov[k:, k:]
        by_alpha = np.cumsum(slopes * (slopes @ (np.triu(own) + np.triu(own, 1))), axis=1)
        along = np.cumsum(slopes[..., None] * self.x[self.rows[curves]], axis=1)
        pull = 2 * np.cumsum(slopes[..., None] * cross, axis=1) + along @ beta
        return by_alpha + np.sum(pull * along, axis=2)

    def gradient(self, curve: int, shares: Float[np.ndarray, "sums intervals"]) -> Matrix:
        """Of weighted sums of one curve's drops, in alpha and beta."""
        by_alpha = shares * self.slopes[curve]
        return np.hstack([by_alpha, by_alpha @ self.x[self.rows[curve]]])


class IntervalTail(NamedTuple):
    """Past follow-up, a row holds on (start, stop] with the hazard `drops @ weights`."""

    weights: Float[np.ndarray, " intervals"]
    drops: Float[np.ndarray, "rows intervals"]
    uncertainty: Uncertainty | None
    bounds: Int[np.ndarray, " curves+1"]  # where each curve's rows begin
    start: Float[np.ndarray, " rows"]
    stop: Float[np.ndarray, " rows"]

    def lengths(self, curve: int, times: Times, end: float) -> tuple[slice, Matrix]:
        """A curve's rows, and how long each has held past `end` by each time."""
        rows = slice(self.bounds[curve], self.bounds[curve + 1])
        return rows, overlap(self.start[rows, None], np.minimum(times, self.stop[rows, None]), end)


@dataclass(frozen=True)
class IntervalCurves:
    """Each curve drops at the end of each interval."""

    cuts: Times  # the last is the end of follow-up
    drops: ByInterval  # in log survival
    stops: ByCurve | None
    origin: ByCurve | None
    uncertainty: Uncertainty | None
    tail: IntervalTail | None

    def steps(self) -> Iterator[Steps]:
        if count := len(self.drops):
            yield Steps(np.arange(count), np.unique(self.cuts[1:]), self.origin, stops=self.stops)

    def _variance(self, curve: int, times: Times, weights: Times, summed: bool) -> Times:
        assert self.uncertainty is not None
        shares = shares_up_to(self.cuts[1:], -np.inf, times, weights, summed)
        gradient = self.uncertainty.gradient(curve, shares)
        if self.tail is not None and (own := self.tail.uncertainty) is not None:
            rows, lengths = self.tail.lengths(curve, times, self.cuts[-1])
            rates = [
                own.gradient(row, self.tail.weights[None]) for row in range(rows.start, rows.stop)
            ]
            past = (lengths * weights).T @ np.vstack(rates)
            gradient += past.sum(axis=0) if summed else past
        return np.asarray(np.sum(gradient @ self.uncertainty.cov * gradient, axis=1).clip(0))

    def sum_variance(self, curves: Chosen, times: Table, weights: Table) -> ByCurve | None:
        if self.uncertainty is None:
            return None
        rows = zip(curves, np.broadcast_to(times, weights.shape), weights, strict=True)
        return np.concatenate([self._variance(*row, True) for row in rows])

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        times = np.broadcast_to(times, (len(curves), times.shape[1]))
        taken = np.searchsorted(self.cuts[1:], times, "right")

        def read(sums: ByInterval, taken: np.ndarray) -> Table:
            return np.take_along_axis(np.pad(sums, ((0, 0), (1, 0))), taken, axis=1)

        hazard = read(np.cumsum(self.drops[curves], axis=1), taken)
        late = np.flatnonzero((times > self.cuts[-1]).any(axis=1) & (self.tail is not None))
        for i in late:
            assert self.tail is not None
            rows, lengths = self.tail.lengths(curves[i], times[i], self.cuts[-1])
            rates = self.tail.drops[rows] @ self.tail.weights
            hazard[i] += np.where(lengths > 0, lengths * rates[:, None], 0).sum(axis=0)
        if not errors or self.uncertainty is None:
            return hazard, None
        cells = len(curves) * self.drops.shape[1] * (self.uncertainty.x.shape[1] + 1)
        chunks = np.array_split(np.arange(len(curves)), 1 + cells // _CHUNK_CELLS)
        variance = np.vstack([read(self.uncertainty.variance(curves[c]), taken[c]) for c in chunks])
        for i in late:
            variance[i] = self._variance(curves[i], times[i], np.ones(times.shape[1]), False)
        return hazard, np.where(np.isnan(hazard), np.nan, np.sqrt(variance.clip(0)))
