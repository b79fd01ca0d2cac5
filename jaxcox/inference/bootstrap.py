"""Bootstrap replicates of any model, and what follows from them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcox.checks import check_count, check_memory, counted
from jaxcox.data.design import Design
from jaxcox.devices import Positions, chunk_size, in_chunks
from jaxcox.errors import ConvergenceWarning, warn
from jaxcox.inference.bands import Bands, percentiles, resampled_bands
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.resampling import Resampler, Weights

type Draws = Float[np.ndarray, "replicates p"]


class Refits(NamedTuple):
    """A batch of fits. A batch of `Solution`s serves too; columns of padding are ignored."""

    coef: Draws
    converged: Bool[np.ndarray, " replicates"]
    aliased: Bool[np.ndarray, "replicates p"]
    diverged: Int[np.ndarray, "replicates p"]


# From the arguments of `survival`: the fit's own curves, and a function for those of replicates.
type CurveMaker = Callable[..., tuple[pd.DataFrame, Callable[[Draws, Weights], np.ndarray]]]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Printed):
    """Bootstrap replicates. One that failed is NaN in `coef` and listed in `failures`."""

    notes: tuple[str, ...]
    _estimate: pd.Series
    _draws: Draws
    _failures: pd.DataFrame
    _design: Design
    _resampler: Resampler
    _curves: CurveMaker | None

    @property
    def n(self) -> int:
        """The number of replicates, failed ones included."""
        return len(self._draws)

    @property
    def n_failed(self) -> int:
        return len(self._failures)

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each replicate without an estimate: the reason, and the columns concerned."""
        return self._failures.copy()

    @property
    def _sound(self) -> Positions:
        return np.setdiff1d(np.arange(self.n), self._failures.index)

    @property
    def coef(self) -> pd.DataFrame:
        """Replicates x columns."""
        index = pd.RangeIndex(self.n, name="replicate")
        return pd.DataFrame(self._draws, index, self._estimate.index, copy=True)

    @property
    def se(self) -> pd.Series:
        return self.coef.iloc[self._sound].std(skipna=False).rename("se")

    @property
    def cov(self) -> pd.DataFrame:
        return self.coef.cov()

    def interval(self, level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals: a row a column, with `lower` and `upper`."""
        lower, upper = percentiles(self._draws[self._sound], level)
        return pd.DataFrame({"lower": lower, "upper": upper}, self._estimate.index)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """The fit's own estimate, with the bootstrap's standard error and percentile interval."""
        return self.interval(level).assign(estimate=self._estimate.to_numpy(), se=self.se.array)[
            ["estimate", "se", "lower", "upper"]
        ]

    def weights(self, i: int) -> pd.Series:
        """The weights that give replicate `i`, the fit's own included; 0 for a row not in use."""
        check_count("i", i, 0)
        if i >= self.n:
            raise IndexError(f"There is no replicate {i}; they run from 0 to {self.n - 1}.")
        weights = np.zeros(len(self._design.index))
        weights[self._design.kept] = self._resampler.weights(np.array([i]))[0]
        return pd.Series(weights, self._design.index, name="weights")

    def apply(self, function: Callable[[pd.Series], Any]) -> "Bootstrap":
        """The same replicates of `function(coef)`: a number, an array, a dict or a Series."""

        def evaluate(coef: np.ndarray) -> pd.Series:
            value = function(pd.Series(coef, self._estimate.index, name="coef", copy=True))
            if not isinstance(value, Mapping | pd.Series):
                value = {"value": value} if np.ndim(value) == 0 else np.asarray(value)
            return pd.Series(value, dtype=float)

        estimate = evaluate(self._estimate.to_numpy())
        draws = np.full((self.n, len(estimate)), np.nan)
        for i in self._sound:
            if not (value := evaluate(self._draws[i])).index.equals(estimate.index):
                raise ValueError(f"`function` gives other entries for replicate {i} than the fit.")
            draws[i] = value
        broken = ~np.isfinite(draws) & np.isfinite(estimate.to_numpy())
        broken[self._failures.index] = False
        failures = _failures({"the function is not finite": broken}, estimate.index)
        draws[failures.index] = np.nan
        return replace(
            self,
            notes=self.notes + _announce(failures, self.n),
            _estimate=estimate,
            _draws=draws,
            _failures=pd.concat([self._failures, failures]).sort_index(),
            _curves=None,
        )

    def survival(
        self,
        new: Any = None,
        times: Any = None,
        *,
        level: float = 0.95,
        progress: bool | None = None,
        **options: Any,
    ) -> Bands:
        """The fit's survival curves, with pointwise limits and a band over all of `times`.

        Each replicate has its own coefficients and its own baseline hazard. `new`, `times` and
        `options` are as for the fit's `survival`.
        """
        if self._curves is None:
            raise ValueError("These replicates have no survival curves.")
        if "interval" in options:
            raise ValueError("`interval` does not apply: the bootstrap's limits are percentiles.")
        estimate, curves = self._curves(new, times, **options)
        sound = self._sound
        remedy = "Ask for fewer rows or times."
        check_memory(4.0 * self.n * estimate.size, "The curves of every replicate", remedy)
        draws = np.nan_to_num(self._draws)

        def work(numbers: Positions) -> np.ndarray:
            return curves(draws[numbers], self._resampler.weights(numbers))

        size = chunk_size(None, len(self._resampler.unit) + estimate.size)
        found = in_chunks(work, self.n, size, progress=progress, label="curves", share=False)
        return resampled_bands(estimate, found[sound], level, self.notes)

    def _report(self) -> Report:
        size = f"{counted(self.n, 'replicate')} of {self._resampler.description}"
        parts: list[str | pd.DataFrame] = [size, *self.notes, self.summary()]
        return Report(
            f"Bootstrap: {self._design.description}", [*parts, "Limits are 95% percentiles."]
        )


def _failures(causes: Mapping[str, np.ndarray], names: pd.Index) -> pd.DataFrame:
    """The first cause that applies to each replicate. A cause flags replicates, or columns."""
    found: dict[int, tuple[str, str]] = {}
    for reason, flags in causes.items():
        for i in np.flatnonzero(flags if flags.ndim == 1 else flags.any(axis=1)):
            columns = "" if flags.ndim == 1 else ", ".join(map(str, names[flags[i]]))
            found.setdefault(int(i), (reason, columns))
    index = pd.Index(sorted(found), dtype=np.int64, name="replicate")
    return pd.DataFrame([found[i] for i in index], index, ["reason", "columns"], dtype=object)


def _announce(failures: pd.DataFrame, n: int) -> tuple[str, ...]:
    if failures.empty:
        return ()
    causes = [
        f"{reason}{f' (`{columns}`)' if columns else ''} in {count:,}"
        for (reason, columns), count in failures.value_counts().items()
    ]
    account = "; ".join(causes[:5]) + ("; and more" if len(causes) > 5 else "")
    if len(failures) == n:
        raise ValueError(f"Every replicate failed: {account}. Use fewer columns, or a penalty.")
    note = (
        f"{len(failures):,} of {n:,} replicates failed: {account}. They are NaN in `coef`, listed "
        "in `failures` and left out of standard errors and limits, which may then be too narrow. "
        "With `bayesian=True` no row drops out of a replicate."
    )
    warn(ConvergenceWarning(note))
    return (note,)


def collect(
    fits: Refits,
    eventful: Bool[np.ndarray, " replicates"],
    estimate: pd.Series,
    design: Design,
    draw: Resampler,
    curves: CurveMaker,
) -> Bootstrap:
    """Account for the replicates that failed. `estimate` is NaN for the fit's aliased columns."""
    known = estimate.notna().to_numpy()
    causes = {
        "no events": ~eventful,
        "a coefficient diverged": fits.diverged != 0,
        "a column was lost": fits.aliased & known,
        "no convergence": ~fits.converged,
    }
    failures = _failures(causes, estimate.index)
    draws = np.where(known, fits.coef, np.nan)
    draws[failures.index] = np.nan
    notes = _announce(failures, len(draws))
    return Bootstrap(notes, estimate.copy(), draws, failures, design, draw, curves)
