"""Standardised curves: the mean of the curves of a population's rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse

from jaxcox.inference.few_clusters import summing
from jaxcox.inference.hazards import Hazards, Rows, Values
from jaxcox.inference.influence import Gradient
from jaxcox.inference.steps import ByCurve, Chosen, Steps, Table, Times

_CHUNK_CELLS = 1 << 19


class Population(NamedTuple):
    rows: Rows
    shares: Values  # they add up to 1
    by_unit: sparse.csc_array | None  # sums shares by independent unit; None if it is no sample


class _Sums(NamedTuple):
    """Over a population's rows. H is minus the log of the mean survival."""

    survival: Times
    pull: Float[np.ndarray, "strata times"]  # H's derivative in each stratum's log baseline
    slope: Float[np.ndarray, "times p"]  # in the coefficients, at a fixed baseline
    sampling: Times  # H's variance from the sampling of the population
    summed_sampling: float  # that of the weighted sum of H


@dataclass(frozen=True)
class Averages(Hazards):
    """A curve for each version of one population.

    Its sampling adds a variance. That is uncorrelated with the model's error even if the model was
    fitted to these rows, since the model's influence has mean 0 whatever the covariates.
    """

    versions: Sequence[Population]

    def steps(self) -> Iterator[Steps]:
        for curve, (rows, shares, _) in enumerate(self.versions):
            strata = np.unique(rows.strata[shares > 0])
            end = self.baseline.ends[strata].min(keepdims=True)
            yield Steps(np.array([curve]), self.baseline.steps(strata), ends=end)

    def _sums(self, curve: int, times: Times, weights: Times | None) -> _Sums:
        """Without `weights`, only the survival."""
        (eta, x, strata), shares, by_unit = self.versions[curve]
        used, place = np.unique_inverse(strata)
        logs = self._log_cumulative(used, times[None, :])
        logs, by_stratum = (
            np.broadcast_to(logs, (len(used), len(times))),
            summing(place, shares, len(used)),
        )
        survival, sampling = np.zeros((2, len(times)))
        pull, slope = np.zeros(logs.shape), np.zeros((len(times), x.shape[1]))
        summed = np.zeros(0 if by_unit is None else by_unit.shape[0])
        size = max(_CHUNK_CELLS // len(eta), 4)
        for some in (slice(begin, begin + size) for begin in range(0, len(times), size)):
            own = logs[:, some] if len(used) == 1 else logs[place, some]
            hazard = np.exp(np.minimum(eta[:, None] + own, 700))
            alive = np.exp(-hazard)
            survival[some] = mean = shares @ alive
            if weights is None:
                continue
            alive /= np.where(mean > 0, mean, 1)
            hazard *= alive
            pull[:, some], slope[some] = by_stratum @ hazard, hazard.T @ (shares[:, None] * x)
            if by_unit is not None:
                influence = by_unit @ (alive - 1)
                sampling[some] = np.einsum("ut,ut->t", influence, influence)
                summed += influence @ weights[some]
        return _Sums(survival, pull, slope, sampling, float(summed @ summed))

    def _gradient(self, curve: int, times: Times, weights: Times, summed: bool) -> Gradient:
        rows, sums = self.versions[curve].rows, self._sums(curve, times, weights)
        # A row at x = 0 in each stratum stands for its baseline.
        used, first = np.unique(rows.strata, return_index=True)
        centres = Rows(rows.eta[first], np.zeros_like(rows.x[first]), used)
        stays = [self._stay(centres, i, -np.inf, np.inf) for i in range(len(used))]
        hazard = np.exp(centres.eta[:, None] + self._log_cumulative(used, times[None, :]))
        own = weights * sums.pull / np.where(hazard > 0, hazard, 1)
        increments, coef = self._stays_gradient(stays, times, own, summed)
        direct = weights[:, None] * sums.slope
        return Gradient(increments, coef + (direct.sum(axis=0) if summed else direct))

    def sum_variance(self, curves: Chosen, times: Table, weights: Table) -> ByCurve | None:
        found = super().sum_variance(curves, times, weights)
        if found is None:
            return None
        return found + self._sums(curves[0], times[0], weights[0]).summed_sampling

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        base, errors = self.baseline, errors and self.baseline.means is not None
        sums = self._sums(curves[0], times[0], np.zeros(times.shape[1]) if errors else None)
        hazard = -np.log(sums.survival.clip(max=1))[None, :]
        if not errors:
            return hazard, None
        used = np.unique(self.versions[curves[0]].rows.strata)
        # A unit may have rows in several strata, whose baselines are then correlated.
        correlated = bool(self.sandwich) and len(used) > 1
        base = self.robust_baseline() if self.robust_baseline and not correlated else base
        assert base.means is not None
        entry = np.broadcast_to(base.entry(used, times), sums.pull.shape)
        slope = sums.slope - np.einsum("st,stp->tp", sums.pull, base.means[entry])
        spread = np.sum(sums.pull**2 * base.variance[entry], axis=0) + np.sum(slope**2, axis=1)
        wanted = correlated | (self.tail is not None) & (times > base.ends[used].min())
        spread = self._with_variances(spread[None, :], curves, times, wanted)
        return hazard, np.sqrt(spread + sums.sampling)
