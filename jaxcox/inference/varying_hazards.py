"""Curves of a model whose effects change with time: sums over the event times of each row."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Float

from jaxcox.core.splines import Layout, Matrix, Vector
from jaxcox.inference.hazards import Increments, Paths, Rows, Stay, Values
from jaxcox.inference.steps import Chosen, Table, members

_CHUNK_CELLS = 1 << 17


@dataclass(frozen=True)
class VaryingPaths(Paths):
    """The `baseline` holds each event time's own increment, and nothing is whitened.

    The rows' `eta` is their offset.
    """

    layout: Layout
    coef: Vector
    root: Float[np.ndarray, "q q"]  # of the covariance

    @cached_property
    def _effects(self) -> Float[np.ndarray, "entries p"]:
        return self.layout.effects(self.coef, self.baseline.times)

    @cached_property
    def _values(self) -> Float[np.ndarray, "q entries"]:
        return np.ascontiguousarray(self.layout.values(self.baseline.times).T)

    def _hazards(self, rows: Chosen, first: Chosen, window: slice) -> Matrix:
        """The hazard of each row at the entries of `window`, and 0 before its `first`."""
        eta = self.rows.x[rows] @ self._effects[window].T + self.baseline.log_hazard[window]
        eta += self.rows.eta[rows, None]
        eta[np.arange(window.start, window.stop) < first[:, None]] = -np.inf
        return np.exp(eta, out=eta)

    def _terms(self, rows: Chosen, hazard: Matrix, window: slice) -> Iterator[Matrix]:
        """What each increment adds to the variance, and to the slope in each coefficient."""
        means = self.baseline.means
        assert means is not None
        yield hazard**2 * self.baseline.variance[window]
        for j in range(means.shape[1]):
            slope = hazard * (self.rows.x[rows, j, None] - means[window, j])
            yield from (slope * values for values in self._values[self.layout.owner == j, window])

    @property
    def _increments(self) -> Increments:
        assert self.baseline.means is not None
        return Increments(self.baseline.log_hazard, self.baseline.variance, self.baseline.means)

    def _stay(self, rows: Rows, row: int, start: float, stop: float) -> Stay:
        window, x = self.baseline.window(rows.strata[row]), rows.x[row]
        hazard = self._hazards(np.array([row]), np.array([0]), window)[0]
        slopes = (x - self._increments.means[window])[:, self.layout.owner] * self._values.T[window]
        return Stay(rows.strata[row], start, stop, hazard, slopes @ self.root)

    def _row_rates(self, rows: Chosen) -> Values:
        assert self.tail is not None
        rates = np.zeros(len(rows))
        for stratum, own in members(self.rows.strata[rows]):
            window = self.baseline.window(stratum)
            window = slice(window.stop - np.count_nonzero(self.tail[window]), window.stop)
            for some in np.array_split(own, 1 + len(own) * len(self.tail[window]) // _CHUNK_CELLS):
                rates[some] = self._hazards(rows[some], 0 * some, window) @ self.tail[window]
        return rates

    def _within(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table]:
        base, lengths = self.baseline, np.diff(self.bounds)[curves]
        owner = np.repeat(np.arange(len(curves)), lengths)
        every = np.arange(len(owner)) + (self.bounds[curves] + lengths - lengths.cumsum())[owner]
        start = self.start[every]
        totals = np.zeros((2 + len(self.coef) if errors else 1, *times.shape))
        for stratum, own in members(self.rows.strata[every]):
            # Rows that begin together share a short window of event times.
            own = own[np.argsort(start[own], kind="stable")]
            size = max(_CHUNK_CELLS // max(len(base.grid(stratum)), times.shape[1], 1), 1)
            for some in np.split(own, range(size, len(own), size)):
                rows, begin = every[some], start[some, None]
                stop = times[owner[some]].clip(max=self.stop[rows, None]).clip(min=begin)
                first, last = (
                    np.maximum(base.entry(self.rows.strata[rows], x) + 1, base.bounds[stratum])
                    for x in (begin, stop)
                )
                window = slice(first.min(), last.max(initial=first.min()))
                hazard = self._hazards(rows, first[:, 0], window)
                sums = np.zeros((len(rows), hazard.shape[1] + 1))
                terms = self._terms(rows, hazard, window)
                for k, total in enumerate(totals):
                    np.cumsum(next(terms) if k else hazard, axis=1, out=sums[:, 1:])
                    np.add.at(total, owner[some], np.take_along_axis(sums, last - window.start, 1))
        if not errors:
            return totals[0], np.zeros(times.shape)
        slopes = np.tensordot(self.root, totals[2:], (0, 0))
        return totals[0], totals[1] + np.sum(slopes**2, axis=0)
