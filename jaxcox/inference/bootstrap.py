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
from jaxcox.inference.bands import Bands, Replicates, percentiles, resampled_bands, standard_errors
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.resampling import Resampler, Weights, baseline_weights

type Draws = Float[np.ndarray, "replicates p"]


class Refits(NamedTuple):
    """A batch of fits. Columns of padding are ignored."""

    coef: Draws  # 0 for an aliased column, and far out for one that diverged
    converged: Bool[np.ndarray, " replicates"]
    aliased: Bool[np.ndarray, "replicates p"]
    diverged: Int[np.ndarray, "replicates p"]
    slack: Draws | None = None  # a change of `coef` that the replicate's rows cannot tell


def with_slack(fits: Any, estimated: Bool[np.ndarray, " p"], scale: np.ndarray) -> Refits:
    """From a batch of `Solution`s, given which columns the fit estimated, and their errors.

    The solver sets an aliased coefficient to 0, and that changes what others mean: if no row of
    a factor's reference level is drawn, its other levels are compared with the last.
    """
    p = len(scale)
    coef, aliased, diverged = (x[:, :p] for x in (fits.coef, fits.aliased, fits.diverged))
    # Unequal steps, so that those of several lost columns cannot cancel.
    step = np.where(aliased & estimated, scale * np.sqrt(np.linspace(1, 2, p)), 0)
    cov, information = fits.cov[:, :p, :p], fits.information[:, :p, :p]
    slack = step - np.matvec(cov, np.matvec(np.where(step[:, None] != 0, information, 0), step))
    slack = np.where(np.abs(slack) > 1e-6 * scale, slack, 0)
    return Refits(coef, fits.converged, aliased, diverged, slack)


# From the arguments of `survival`: the fit's own curves, and a function for those of replicates.
type CurveMaker = Callable[..., tuple[pd.DataFrame, Callable[[Draws, Weights], np.ndarray]]]


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Printed):
    """Bootstrap replicates. A coefficient that one lacks is NaN in `coef`; `failures` says why."""

    notes: tuple[str, ...]
    _estimate: pd.Series
    _draws: Draws
    _failures: pd.DataFrame
    _design: Design
    _resampler: Resampler
    _curves: CurveMaker | None
    _fits: Refits

    @property
    def n(self) -> int:
        """The number of replicates, failed ones included."""
        return len(self._draws)

    @property
    def n_failed(self) -> int:
        """The number of replicates that lack some estimate, or all."""
        return len(self._failures)

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each replicate that lacks an estimate: why, and the columns (blank for all)."""
        return self._failures.copy()

    @property
    def _sound(self) -> Positions:
        """The replicates that have every estimate, and so serve any curve."""
        return np.setdiff1d(np.arange(self.n), self._failures.index)

    @property
    def coef(self) -> pd.DataFrame:
        """Replicates x columns."""
        index = pd.RangeIndex(self.n, name="replicate")
        return pd.DataFrame(self._draws, index, self._estimate.index, copy=True)

    @property
    def se(self) -> pd.Series:
        return pd.Series(standard_errors(self._draws), self._estimate.index, name="se")

    @property
    def cov(self) -> pd.DataFrame:
        """Each entry comes from the replicates that have both of its coefficients."""
        return self.coef.cov()

    def interval(self, level: float = 0.95) -> pd.DataFrame:
        """Percentile intervals: a row a column, with `lower` and `upper`."""
        lower, upper = percentiles(self._draws, level, self._resampler.few)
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

    def apply(self, function: Callable[[pd.Series], Any]) -> Bootstrap:
        """The same replicates of `function(coef)`: a number, an array, a dict or a Series."""

        def evaluate(coef: np.ndarray) -> pd.Series:
            value = function(pd.Series(coef, self._estimate.index, name="coef", copy=True))
            if not isinstance(value, Mapping | pd.Series):
                value = {"value": value} if np.ndim(value) == 0 else np.asarray(value)
            return pd.Series(value, dtype=float)

        estimate = evaluate(self._estimate.to_numpy())

        def entries(i: int, filling: np.ndarray) -> np.ndarray:
            value = evaluate(np.where(np.isnan(self._draws[i]), filling, self._draws[i]))
            if not value.index.equals(estimate.index):
                raise ValueError(f"`function` gives other entries for replicate {i} than the fit.")
            return value.to_numpy()

        # NaN would not pass through `sum`, `max` or a comparison. So an entry counts as lost if it
        # changes as the missing coefficients go from their least value to their greatest.
        seen = np.vstack([self._estimate, self._draws])
        low, high = np.fmin.reduce(seen), np.fmax.reduce(seen)
        low = np.where(low < high, low, np.nan)
        draws = np.full((self.n, len(estimate)), np.nan)
        lost = np.ones(draws.shape, bool)
        for i in np.flatnonzero(self._fits.converged).tolist():
            draws[i] = entries(i, high)
            lost[i] = i in self._failures.index and draws[i] != entries(i, low)
        known = np.isfinite(estimate.to_numpy())
        lost &= known
        broken = ~np.isfinite(draws) & known & ~lost
        draws[lost | broken] = np.nan
        reasons = self._failures["reason"].reindex(range(self.n))
        causes = {why: lost & np.c_[reasons == why] for why in reasons.dropna().unique()}
        failures = _failures(causes | {"the function is not finite": broken}, estimate.index)
        notes = _account(failures, draws)
        if broken.any():
            warn(ConvergenceWarning(*notes))
        changed = {"_estimate": estimate, "_draws": draws, "_failures": failures, "_curves": None}
        return replace(self, notes=notes, **changed)

    def _resampled(
        self, curves: Callable[[Draws, Weights], np.ndarray], size: int, progress: bool | None
    ) -> Replicates:
        """`curves` of every replicate, `size` at a time; NaN where they need a lost coefficient.

        With a coefficient that diverges a curve has a limit, which counts.
        """
        fits, weights = self._fits, baseline_weights(self._design, self._resampler)

        def work(numbers: Positions) -> np.ndarray:
            coef, own = fits.coef[numbers], weights(numbers)
            found = np.array(curves(coef, own))
            if fits.slack is not None and fits.slack[numbers].any():
                found[~np.isclose(found, curves(coef + fits.slack[numbers], own), 1e-6)] = np.nan
            found[~fits.converged[numbers]] = np.nan
            return found

        return in_chunks(work, self.n, size, progress=progress, label="curves", share=False)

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
        remedy = "Ask for fewer rows or times."
        check_memory(4.0 * self.n * estimate.size, "The curves of every replicate", remedy)
        size = chunk_size(None, len(self._resampler.unit) + estimate.size)
        found = self._resampled(curves, size, progress)
        return resampled_bands(estimate, found, level, self.notes, self._resampler.few)

    def _report(self) -> Report:
        size = f"{counted(self.n, 'replicate')} of {self._resampler.description}"
        few = self._resampler.few
        limits = f"Limits are 95% percentiles{f', {few}' if few else ''}."
        parts: list[str | pd.DataFrame] = [size, *self.notes, self.summary(), limits]
        return Report(f"Bootstrap: {self._design.description}", parts)


def _failures(causes: Mapping[str, np.ndarray], names: pd.Index) -> pd.DataFrame:
    """The causes that apply to each replicate. A cause flags whole replicates, or columns."""
    found: dict[int, tuple[list[str], list[Any]]] = {}
    for reason, flags in causes.items():
        for i in np.flatnonzero(flags if flags.ndim == 1 else flags.any(axis=1)):
            reasons, columns = found.setdefault(int(i), ([], []))
            reasons.append(reason)
            columns += [] if flags.ndim == 1 else map(str, names[flags[i]])
    index = pd.Index(sorted(found), dtype=np.int64, name="replicate")
    rows = [(" and ".join(found[i][0]), ", ".join(found[i][1])) for i in index]
    return pd.DataFrame(rows, index, ["reason", "columns"], dtype=object)


def _account(failures: pd.DataFrame, draws: Draws) -> tuple[str, ...]:
    if failures.empty:
        return ()
    causes = [
        f"{reason}{f' (`{columns}`)' if columns else ''} in {count:,}"
        for (reason, columns), count in failures.value_counts().items()
    ]
    account = "; ".join(causes[:5]) + ("; and more" if len(causes) > 5 else "")
    if len(failures) == len(draws) and np.isnan(draws).all():
        raise ValueError(f"Every replicate failed: {account}. Use fewer columns, or a penalty.")
    return (
        f"{len(failures):,} of {len(draws):,} replicates failed, wholly or in the columns named: "
        f"{account}. What they lack is NaN in `coef`, listed in `failures` and left out of its "
        "standard error and limits, which may then be too narrow. With `bayesian=True` no row "
        "drops out of a replicate.",
    )


def collect(
    fits: Refits,
    eventful: Bool[np.ndarray, " replicates"],
    estimate: pd.Series,
    design: Design,
    draw: Resampler,
    curves: CurveMaker,
) -> Bootstrap:
    """Account for what each replicate lacks. `estimate` is NaN for the fit's aliased columns."""
    known, diverged = estimate.notna().to_numpy(), fits.diverged != 0
    lost = fits.aliased if fits.slack is None else fits.aliased | (fits.slack != 0)
    # The solver stops on a divergence only once the other coefficients have reached their limits.
    ended = (fits.converged | diverged.any(axis=1)) & np.isfinite(fits.coef).all(axis=1)
    usable = (ended & eventful)[:, None]
    causes = {
        "no events": ~eventful,
        "no convergence": eventful & ~ended,
        "a coefficient diverged": usable & known & diverged,
        "a column was lost": usable & known & lost & ~diverged,
    }
    failures = _failures(causes, estimate.index)
    draws = np.where(usable & known & ~lost & ~diverged, fits.coef, np.nan)
    for note in (notes := _account(failures, draws)):
        warn(ConvergenceWarning(note))
    fits = fits._replace(coef=np.where(usable, fits.coef, 0), converged=usable[:, 0])
    return Bootstrap(notes, estimate.copy(), draws, failures, design, draw, curves, fits)
