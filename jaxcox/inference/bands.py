"""Pointwise limits and simultaneous bands for curves of probabilities, from their replicates."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import special

from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.report import Printed, Report

type Replicates = Float[np.ndarray, "replicates *shape"]  # NaN where one has no value


class FewClusters(NamedTuple):
    """Replicates of few clusters spread too little, and their spread is itself uncertain."""

    effective: float  # how many equal clusters would tell as much
    df: float
    scale: float  # undoes the bootstrap's division by G rather than G - 1

    def widen(self, z: Any) -> Any:
        """From a normal critical value to Student's, as in Hesterberg's expanded percentiles."""
        return -self.scale * special.stdtrit(self.df, special.ndtr(-z))

    def __str__(self) -> str:
        return (
            f"widened by Student's t with {self.df:.1f} degrees of freedom, as the clusters "
            f"count as {self.effective:.1f} with equal events"
        )


def few_clusters(
    design: Design,
    cluster: Int[np.ndarray, " rows"],
    copies: Int[np.ndarray, " clusters"] | None = None,
    strata: int = 1,
    bayesian: bool = False,
) -> FewClusters:
    """Unequal clusters count as fewer equal ones, by Kish's formula on their events."""
    events = np.bincount(cluster, design.case_weights * design.follow_up.event)
    number = np.ones(len(events)) if copies is None else copies
    effective = float(1 / np.sum((events / events.sum()) ** 2 / number))
    fixed = strata / float(number.sum())  # the share of the variation that the strata's means take
    shortfall = (1 - fixed) / (1 + fixed * bayesian)
    return FewClusters(effective, max(effective * (1 - fixed), 1.0), shortfall**-0.5)


def _quantile(ordered: Replicates, share: Any) -> np.ndarray:
    """At rank (replicates + 1) x share as in R's `boot`, among sorted values with NaN last."""
    count = np.sum(ordered == ordered, axis=0)
    rank = np.clip((count + 1) * share - 1, 0, (count - 1).clip(0))
    below, above = (
        np.take_along_axis(ordered, side(rank).astype(np.intp)[None], 0)[0]
        for side in (np.floor, np.ceil)
    )
    return np.where(count > 1, below + rank % 1 * (above - below), np.nan)


def percentiles(draws: Replicates, level: float, few: FewClusters | None = None) -> np.ndarray:
    """The lower and upper limit."""
    z, ordered = critical_value(level), np.sort(draws, axis=0)
    wanted = z if few is None else few.widen(z)
    limits = np.stack([_quantile(ordered, special.ndtr(side * wanted)) for side in (-1, 1)])
    # Where the widened tails lie beyond the last replicates, those are moved out in proportion.
    reached = np.maximum(-special.ndtri(1 / (np.sum(draws == draws, axis=0) + 1)), z)
    return limits + (limits - _quantile(ordered, 0.5)) * np.maximum(wanted / reached - 1, 0)


def standard_errors(draws: Replicates) -> np.ndarray:
    """The standard deviation of the replicates that have a value."""
    return np.ma.masked_invalid(draws).std(axis=0, ddof=1).filled(np.nan)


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
    few: FewClusters | None,
) -> Bands:
    """The band is as many standard errors wide at every time, on the scale of arcsin(sqrt(S)).

    That scale evens out the variance, and stays finite where a replicate has had no event yet.
    """
    draws = np.where(estimate.isna(), np.nan, draws)
    lower, upper = percentiles(draws, level, few).clip(0, 1)
    centre, angles = (np.arcsin(np.sqrt(x.clip(0, 1))) for x in (estimate.to_numpy(), draws))
    spread = standard_errors(angles)
    distances = np.abs(angles - centre) / np.where(spread > 0, spread, np.inf)
    furthest = np.fmax.reduce(distances, axis=2, initial=np.nan)
    wide = _quantile(np.sort(furthest, axis=0), level)
    margin = (wide if few is None else few.widen(wide))[:, None] * spread
    below, above = (np.sin((centre + sign * margin).clip(0, np.pi / 2)) ** 2 for sign in (-1, 1))
    arrays = {"se": standard_errors(draws), "lower": lower, "upper": upper}
    arrays |= {"band_lower": np.minimum(below, lower), "band_upper": np.maximum(above, upper)}
    tables = {name: pd.DataFrame(x, estimate.index, estimate.columns) for name, x in arrays.items()}
    notes += () if few is None else (f"Limits and bands are {few}.",)
    return Bands(level, notes, {"estimate": estimate, **tables})
