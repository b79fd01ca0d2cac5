"""The result of `fit_cumulative`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.checks import counted, listing
from jaxcox.core.cumulative_inference import Inference, Resampled
from jaxcox.inference.hypotheses import NORMAL, Reference
from jaxcox.inference.report import Report
from jaxcox.models.account import few_clusters_note
from jaxcox.models.estimates import Estimates

INTERCEPT = "Intercept"


@dataclass(frozen=True, eq=False, repr=False)
class CumulativeFit(Estimates):
    """Cumulative coefficients B(t). `coef`, `se`, `cov` and `summary` are for `const()` terms."""

    n: int  # rows in use, each as often as its count
    n_events: int  # between `min_time` and `max_time`
    max_time: float
    robust: bool  # whether standard errors come from the robust or the martingale variance
    converged: bool
    sweeps: int
    bandwidth: float
    notes: tuple[str, ...]
    _variance: str
    _heading: tuple[str, str]  # the model, and the size of the data
    _column_names: tuple[str, ...]
    _constant_terms: Mapping[str, tuple[str, ...]]
    _grid: Float[np.ndarray, " times"]  # `min_time`, then the event times
    _constant: Bool[np.ndarray, " columns"]
    _known: Bool[np.ndarray, " columns"]  # not aliased
    _scale: Float[np.ndarray, " width"]  # of the core's columns: the intercept, varying, constant
    _inference: Inference  # in standard units
    _resampled: Resampled
    _references: Reference = NORMAL  # of the intercept, then of each column

    def _among(self, kind: Bool[np.ndarray, " columns"]) -> list[str]:
        return [self._column_names[j] for j in np.flatnonzero(kind)]

    @property
    def _names(self) -> pd.Index:
        return pd.Index(self._among(self._constant), dtype=object)

    @property
    def _estimated(self) -> Bool[np.ndarray, " q"]:
        return self._known[self._constant]

    @property
    def _terms(self) -> Mapping[str, Sequence[int]]:
        place = list(self._names).index
        return {label: list(map(place, names)) for label, names in self._constant_terms.items()}

    @property
    def _reference(self) -> Reference:
        return self._references.select(np.append(False, self._constant))

    @property
    def _to_constants(self) -> Float[np.ndarray, "q known"]:
        """From the core's constant effects to the caller's."""
        scale = self._scale[len(self._paths) :]
        return np.eye(len(self._estimated))[:, self._estimated] / scale

    @property
    def _coef(self) -> Float[np.ndarray, " q"]:
        return self._to_constants @ self._inference.coef

    def _rescaled(self, cov: Any) -> Float[np.ndarray, "q q"]:
        return self._to_constants @ cov @ self._to_constants.T

    @property
    def _cov(self) -> Float[np.ndarray, "q q"]:  # type: ignore[override]
        return self._rescaled(self._inference.robust_cov if self.robust else self._inference.cov)

    @property
    def naive_cov(self) -> pd.DataFrame:
        """The martingale covariance of the constant effects."""
        return self._square(self._rescaled(self._inference.cov))

    @property
    def robust_cov(self) -> pd.DataFrame:
        return self._square(self._rescaled(self._inference.robust_cov))

    @property
    def steps(self) -> int:
        """Newton's steps, each of which is a sweep through time."""
        return self.sweeps

    @property
    def min_time(self) -> float:
        return float(self._grid[0])

    @property
    def _span(self) -> float:
        return self.max_time - self.min_time

    @property
    def _paths(self) -> list[str]:
        """The core's time-varying columns."""
        return [INTERCEPT, *self._among(~self._constant & self._known)]

    @property
    def _labels(self) -> pd.Index:
        """The same with the aliased ones."""
        return pd.Index([INTERCEPT, *self._among(~self._constant)], dtype=object)

    @property
    def _unit(self) -> Float[np.ndarray, " p"]:
        """One standard unit of each B(t)."""
        return self._span / self._scale[: len(self._paths)]

    @property
    def _times(self) -> pd.Index:
        return pd.Index(self._grid.copy(), name="time")

    def _frame(self, path: Any, power: int = 1) -> pd.DataFrame:
        values = path[: len(self._grid)] * self._unit**power
        return pd.DataFrame(values, self._times, self._paths).reindex(columns=self._labels)

    @property
    def cumulative(self) -> pd.DataFrame:
        """B(t), at `min_time` and at each event time. Its slope is the log hazard ratio."""
        return self._frame(self._inference.cumulative)

    @property
    def slopes(self) -> pd.DataFrame:
        """beta(t), as the smoother finds it in B(t)."""
        return self._frame(self._inference.slopes) / self._span

    @property
    def variance(self) -> pd.DataFrame:
        """The martingale variance of B(t)."""
        return self._frame(self._inference.variance, 2)

    @property
    def robust_variance(self) -> pd.DataFrame:
        return self._frame(self._resampled.robust_variance, 2)

    def _position(self, name: str) -> int:
        if name not in self._paths:
            raise ValueError(
                f"The model has no time-varying effect of {name!r}. It has "
                f"{listing(self._paths, 12)}."
            )
        return self._paths.index(name)

    def bands(self, name: str, level: float = 0.95) -> pd.DataFrame:
        """One column's B(t) by time: estimate, se, pointwise limits and a simultaneous band."""
        replicates = np.sort(self._resampled.replicates[0, self._position(name)])
        estimate = self.cumulative[name]
        se = np.sqrt((self.robust_variance if self.robust else self.variance)[name])
        reference = self._references.select([INTERCEPT, *self._column_names].index(name))
        margin = reference.critical(level) * se
        critical = float(replicates[min(round(level * len(replicates)), len(replicates) - 1)])
        width = np.maximum(critical * self._frame(self._inference.band_shape)[name], margin)
        table = {"estimate": estimate, "se": se}
        table |= {"lower": estimate - margin, "upper": estimate + margin}
        return pd.DataFrame(
            table | {"band_lower": estimate - width, "band_upper": estimate + width}
        )

    def tests(self) -> pd.DataFrame:
        """Resampled tests, a row a time-varying column.

        `no_effect` tests B(t) = 0. Kolmogorov-Smirnov's `ks` and Cramér-von Mises' `cvm` test that
        the effect is constant, so that B(t) is a straight line.
        """
        statistics, replicates = self._inference.statistics, self._resampled.replicates
        p = (1 + np.sum(replicates > statistics[:, :, None], axis=2)) / (1 + replicates.shape[2])
        p[np.isnan(np.asarray(replicates)[:, :, 0])] = np.nan
        units = {"no_effect": 1, "ks": self._unit, "cvm": self._unit**2 * self._span}
        table: dict[str, Any] = {}
        for k, (name, unit) in enumerate(units.items()):
            table |= {name: statistics[k] * unit, f"{name}_p": p[k]}
        return pd.DataFrame(table, self._paths).reindex(self._labels)

    def plot(self, name: str | None = None, ax: Any = None, *, level: float = 0.95) -> Any:  # type: ignore[override]
        """B(t) with its pointwise limits and band; without `name`, a panel for each."""
        from jaxcox.plots.cumulative import draw_cumulative, draw_each

        def draw(name: str, ax: Any) -> Any:
            return draw_cumulative(self.bands(name, level), name, level, ax)

        return draw_each(draw, self._paths, ax) if name is None else draw(name, ax)

    def plot_constancy(self, name: str | None = None, ax: Any = None) -> Any:
        """How far B(t) strays from a straight line, among replicates of a constant effect."""
        from jaxcox.plots.cumulative import draw_constancy, draw_each

        def draw(name: str, ax: Any) -> Any:
            j, times = self._position(name), self._grid
            path = self.cumulative[name]
            line = np.interp(times, times[[0, -1]], path.iloc[[0, -1]])
            replicates = self._resampled.departures[: len(times), j] * self._unit[j]
            return draw_constancy(path - line, replicates, name, self.tests()["ks_p"][name], ax)

        return draw_each(draw, self._paths, ax) if name is None else draw(name, ax)

    def _report(self) -> Report:
        (title, facts), times = self._heading, self._grid
        parts: list[str | pd.DataFrame] = [
            facts,
            f"Uses the {counted(self.n_events, 'event')} between {self.min_time:g} and "
            f"{self.max_time:g}; bandwidth {self.bandwidth:g}",
            *self.notes,
        ]
        mean = (self.cumulative.iloc[-1] / (times[-1] - times[0])).rename("mean_effect")
        parts += [
            pd.concat([mean, self.tests().filter(like="_p").map("{:.3g}".format)], axis=1),
            f"p-values from {counted(self._resampled.replicates.shape[2], 'resample')}. ks and "
            "cvm test that an effect is constant. The intercept is the log baseline hazard.",
        ]
        if len(self._names):
            parts += ["Constant effects:", self.summary()]
        parts.append(f"Standard errors: {self._variance}.{few_clusters_note(self._references.df)}")
        return Report(title, parts)
