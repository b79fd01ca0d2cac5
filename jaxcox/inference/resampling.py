"""The weights of bootstrap replicates. Those of replicate i depend on the seed and on i alone."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import counted
from jaxcox.data.columns import read_column
from jaxcox.data.design import Design
from jaxcox.data.units import Units, divided, subjects, whole_units
from jaxcox.data.values import as_codes
from jaxcox.devices import Positions
from jaxcox.inference.bands import FewClusters, few_clusters

type Weights = Float[np.ndarray, "chunk rows"]
type Codes = Int[np.ndarray, " _"]


@dataclass(frozen=True)
class Resampler:
    """What is drawn whole is a unit. Those are numbered so that each stratum's lie together."""

    description: str
    seed: int
    bayesian: bool
    unit: Codes  # of each row
    sizes: Codes  # the number of units in each stratum
    copies: Codes | None  # how many identical units each stands for
    own: Float[np.ndarray, " rows"] | None  # the fit's weights
    few: FewClusters | None = None

    def _single(self, first: int, count: int) -> Float[np.ndarray, "count units"]:
        """A replicate takes one number a unit from a single stream, so any can be jumped to."""
        units = int(self.sizes.sum())
        stream = np.random.PCG64(self.seed).advance(first * units)
        draws = np.random.Generator(stream).random((count, units))
        if self.bayesian:
            return -np.log1p(-draws)
        draws *= np.repeat(self.sizes, self.sizes).astype(float)
        picks = draws.astype(np.intp)
        picks += np.repeat(self.sizes.cumsum() - self.sizes, self.sizes)
        picks += units * np.arange(count)[:, None]
        return np.bincount(picks.ravel(), minlength=picks.size).reshape(count, units).astype(float)

    def _counted(self, number: int, copies: Codes) -> Float[np.ndarray, " units"]:
        """The total that a unit's copies draw, at a cost that does not grow with their number."""
        random = np.random.default_rng([self.seed, number])
        if self.bayesian:
            return random.standard_gamma(copies)
        strata = np.split(copies, self.sizes.cumsum()[:-1])
        totals = [random.multinomial(part.sum(), part / part.sum()) for part in strata]
        return np.concatenate(totals, dtype=float)

    def weights(self, numbers: Positions) -> Weights:
        """For replicates that are consecutive, but for repeats: a weight for each row in use."""
        first, count = int(numbers[0]), int(numbers[-1] - numbers[0]) + 1
        copies = self.copies
        if copies is None:
            drawn = self._single(first, count)
        else:
            drawn = np.stack([self._counted(first + i, copies) for i in range(count)])
        if self.bayesian:
            begins = self.sizes.cumsum() - self.sizes
            totals = self.sizes if copies is None else np.add.reduceat(copies, begins)
            drawn *= np.repeat(totals / np.add.reduceat(drawn, begins, axis=1), self.sizes, axis=1)
        if copies is not None:
            drawn /= copies
        weights = (drawn if count == len(numbers) else drawn[numbers - first]).take(self.unit, 1)
        return weights if self.own is None else weights * self.own


def _strata(design: Design, units: Units, strata: Any) -> Codes:
    """For each row in use, the group that it is resampled within."""
    if strata is None or strata is False:
        return np.zeros(len(design.follow_up.event), np.intp)
    if strata is True:
        if design.strata is None:
            raise ValueError("`strata=True` needs a model with strata. Or pass a label a row.")
        # A matched set is a stratum too, so the sets are drawn from among each other.
        return np.unique(np.where(units.matched, -1, design.strata), return_inverse=True)[1]
    if isinstance(strata, str):
        raise ValueError(f"A fit does not keep its frame. Pass `strata=data[{strata!r}]`.")
    column = read_column(strata, "strata")
    if len(column.values) != len(design.index):
        raise ValueError(
            f"`strata` has {len(column.values):,} values, but the data has "
            f"{len(design.index):,} rows."
        )
    if isinstance(strata, pd.Series) and not strata.index.equals(design.index):
        raise ValueError(
            "The index of `strata` differs from that of the data. Align it with `.loc[]`, or go "
            "by position with `.to_numpy()`."
        )
    if (column := column[design.kept]).missing is not None:
        raise ValueError("`strata` is missing in rows that the fit uses. Give each a label.")
    return as_codes(column, ordered=False)[0]


def resampler(design: Design, seed: int, strata: Any, bayesian: bool) -> Resampler:
    if design.units is None and design.follow_up.start is not None:
        raise ValueError(
            "A bootstrap of (start, stop] rows needs to know which rows belong together. Fit with "
            "`id=` or `cluster=`; if each row is its own subject, `id=range(len(data))`."
        )
    units = whole_units(design)
    by_row, stratum = _strata(design, units, strata), np.zeros(units.size, np.intp)
    if torn := divided(design, by_row):
        raise ValueError(
            f"The rows of {torn} lie in several strata, so they cannot be resampled together "
            "within one. Leave `strata` out."
        )
    stratum[units.codes] = by_row
    order, sizes = np.argsort(stratum, kind="stable"), np.bincount(stratum)
    count = units.size if units.copies is None else int(units.copies.sum())
    joined = " (rows joined by a cluster, a subject or a matched set)" * (units.noun == "group")
    if count == len(sizes):
        alone = "there is" if count == 1 else "each stratum has"
        raise ValueError(f"Nothing can be resampled: {alone} one {units.noun}{joined}.")
    groups = {"cluster": design.cluster, "subject": design.id}.get(units.noun)
    description = counted(count, units.noun) + (f" of {groups.name}" if groups else joined)
    description += f" within {len(sizes):,} strata" if len(sizes) > 1 else ""
    description += ", by exponential weights" if bayesian else ", drawn with replacement"
    few = None
    if design.cluster is not None or units.matched.any():
        few = few_clusters(design, units.codes, units.copies, len(sizes), bayesian)
    return Resampler(
        f"{description}; seed {seed}",
        seed,
        bayesian,
        np.argsort(order, kind="stable")[units.codes],
        sizes,
        None if units.copies is None else units.copies[order],
        design.weights,
        few,
    )


def baseline_weights(design: Design, draw: Resampler) -> Callable[[Positions], Weights]:
    """The replicates' weights for their baseline hazards.

    A stratum that lies within one unit has the same baseline whenever it is drawn, and one that is
    not drawn has none. In those, each subject gets an exponential weight instead.
    """
    if (strata := design.strata) is None:
        return draw.weights
    subject = subjects(design)
    copies = None
    if design.counts is not None:
        copies = np.zeros(subject.max() + 1, np.int64)
        copies[subject] = design.counts
    within = Resampler("", draw.seed + 1, True, subject, subject.max()[None] + 1, copies, draw.own)
    one = np.zeros(strata.max() + 1, np.intp)
    one[strata] = draw.unit
    enclosed = np.bincount(strata, one[strata] != draw.unit) == 0

    def weights(numbers: Positions) -> Weights:
        drawn = draw.weights(numbers)
        fixed = enclosed | np.array([np.bincount(strata, own) == 0 for own in drawn])
        return np.where(fixed[:, strata], within.weights(numbers), drawn) if fixed.any() else drawn

    return weights
