"""Curves of a model that has a hazard for each interval of time."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcox.inference.curves import Chosen, Steps, Table, Times, steps_taken

type ByInterval = Float[np.ndarray, "curves intervals"]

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


@dataclass(frozen=True)
class IntervalCurves:
    """Each curve drops at the end of each interval, and is unknown after its `end`."""

    cuts: Times
    drops: ByInterval  # in log survival
    end: Float[np.ndarray, " curves"]
    origin: Float[np.ndarray, " curves"] | None  # time counts from here
    uncertainty: Uncertainty | None

    def steps(self) -> Iterator[Steps]:
        if len(self.drops):
            yield Steps(np.arange(len(self.drops)), self.cuts[1:], self.origin)

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        origin = np.zeros(len(curves)) if self.origin is None else self.origin[curves]
        times, end = times + origin[:, None], self.end[curves, None]
        taken = steps_taken(self.cuts[1:], times)

        def read(sums: ByInterval, taken: np.ndarray) -> Table:
            return np.take_along_axis(np.pad(sums, ((0, 0), (1, 0))), taken, axis=1)

        hazard = read(np.cumsum(self.drops[curves], axis=1), taken)
        hazard[times > end + np.abs(end) * 2.0**-50] = np.nan
        if not errors or self.uncertainty is None:
            return hazard, None
        cells = len(curves) * self.drops.shape[1] * (self.uncertainty.x.shape[1] + 1)
        chunks = np.array_split(np.arange(len(curves)), 1 + cells // _CHUNK_CELLS)
        variance = [read(self.uncertainty.variance(curves[c]), taken[c]) for c in chunks]
        return hazard, np.where(np.isnan(hazard), np.nan, np.sqrt(np.vstack(variance).clip(0)))
