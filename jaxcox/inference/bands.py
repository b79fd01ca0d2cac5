"""Pointwise limits and simultaneous bands for curves of probabilities, from their replicates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.report import Printed, Report


def percentiles(draws: Float[np.ndarray, "replicates *shape"], level: float) -> np.ndarray:
    """The lower and upper limit, at rank (replicates + 1) x tail as in R's `boot`."""
    critical_value(level)  # refuses a level outside (0, 1)
    return np.quantile(draws, [(1 - level) / 2, (1 + level) / 2], axis=0, method="weibull")


def _table(name: str, meaning: str) -> Any:
    return property(lambda self: self._tables[name].copy(), doc=meaning)


@dataclass(frozen=True, eq=False, repr=False)
class Bands(Printed):
    """Curves with bootstrap limits. Each table is rows x times."""

    level: float
    notes: tuple[str, ...]
    _tables: Mapping[str, pd.DataFrame]
    of_incidence: bool = False  # whether they are one cause's incidence, not survival

    estimate = _table("estimate", "The curves of the fit itself.")
    se = _table("se", "The standard deviation of the replicates.")
    lower = _table("lower", "The lower percentile at each time.")
    upper = _table("upper", "The upper percentile at each time.")
    band_lower = _table("band_lower", "The lower limit for all times of a row at once.")
    band_upper = _table("band_upper", "The upper limit for all times of a row at once.")

    def plot(self, ax: Any = None) -> Any:
        """Each curve, with its pointwise limits in a darker shade inside its band."""
        from jaxcox.plots.bands import plot_bands

        return plot_bands(self._tables, self.level, ax)

    def _report(self) -> Report:
        estimate = self._tables["estimate"]
        index = pd.MultiIndex.from_product(
            [estimate.index.to_flat_index(), estimate.columns], names=["row", "time"]
        )
        table = pd.DataFrame({k: t.to_numpy().ravel() for k, t in self._tables.items()}, index)
        rest = [f"The first 20 of {len(table):,} lines are shown."] if len(table) > 20 else []
        kind = "Cumulative incidence" if self.of_incidence else "Curves"
        title = f"{kind} with {100 * self.level:g}% bootstrap limits and bands"
        return Report(title, [*self.notes, table.head(20), *rest])


def resampled_bands(
    estimate: pd.DataFrame,
    draws: Float[np.ndarray, "replicates rows times"],
    level: float,
    notes: tuple[str, ...],
) -> Bands:
    """The band is as many standard errors wide at every time, on the scale of arcsin(sqrt(S)).

    That scale evens out the variance, and stays finite where a replicate has had no event yet.
    """
    lower, upper = percentiles(draws, level)
    centre, angles = (np.arcsin(np.sqrt(x.clip(0, 1))) for x in (estimate.to_numpy(), draws))
    spread = angles.std(axis=0)
    distances = np.abs(angles - centre) / np.where(spread > 0, spread, np.inf)
    furthest = np.fmax.reduce(distances, axis=2, initial=0)
    margin = np.quantile(furthest, level, axis=0, method="weibull")[:, None] * spread
    below, above = (np.sin((centre + sign * margin).clip(0, np.pi / 2)) ** 2 for sign in (-1, 1))
    arrays = {"se": draws.std(axis=0, ddof=1), "lower": lower, "upper": upper}
    arrays |= {"band_lower": np.minimum(below, lower), "band_upper": np.maximum(above, upper)}
    tables = {name: pd.DataFrame(x, estimate.index, estimate.columns) for name, x in arrays.items()}
    return Bands(level, notes, {"estimate": estimate, **tables})
