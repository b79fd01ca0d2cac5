"""The result of `fit` with `tv()` terms."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd

from jaxcox.checks import listing
from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.core.splines import Layout, Matrix, Spline, Steps, Vector
from jaxcox.data.encoder import NewRows
from jaxcox.data.values import as_numbers
from jaxcox.inference.bootstrap import Bootstrap, Draws
from jaxcox.inference.curves import read_times
from jaxcox.inference.few_clusters import Allowance, allowance
from jaxcox.inference.hazards import Baseline, Rows
from jaxcox.inference.hypotheses import NORMAL, Reference, covariance_root
from jaxcox.inference.influence import ByEntry, Sandwich
from jaxcox.inference.reml import Smooth
from jaxcox.inference.report import Report
from jaxcox.inference.resampling import Weights
from jaxcox.inference.smoothing import optimise
from jaxcox.inference.varying_hazards import VaryingPaths
from jaxcox.models.bootstrap import Resampling
from jaxcox.models.influence import varying_sandwich
from jaxcox.models.prediction import SurvivalModel, on_index
from jaxcox.models.refit import reweighted
from jaxcox.models.requests import PathRows, whole_paths
from jaxcox.models.splines.effects import GRID, Effects
from jaxcox.models.splines.interpolation import Interpolated, Refining


def _refused(name: str, remedy: str) -> Callable[..., NoReturn]:
    def method(self: Any, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(f"A fit with `tv()` terms has no `{name}`: {remedy}")

    return method


@dataclass(frozen=True, eq=False, repr=False)
class VaryingFit(Effects, SurvivalModel, Resampling):
    """A fitted Cox model in which some effects change with time. It is immutable."""

    _labels: tuple[str, ...]  # of the coefficients
    _layout: Layout
    _centre: Vector
    _smooths: dict[str, Smooth]
    _strengths: Vector
    _likelihood: Interpolated

    residuals = plot_residuals = _refused(
        "residuals", "a row has no one predictor. Take them from the fit without `tv()`."
    )
    check_ph = _refused(
        "check_ph", "its hazards are not proportional. Use `tv()` and `test_constancy()` on a term."
    )
    concordance = _refused(
        "concordance",
        "the order of the rows changes with time. Score `predict(new, time=t)` or `survival` with "
        "`jaxcox.metrics`.",
    )
    profile_interval = _refused("profile_interval", "use `effect`, or `bootstrap()`.")
    standardise = _refused("standardise", "average `survival(population, times).estimate`.")

    @cached_property
    def _names(self) -> pd.Index:
        return pd.Index(self._labels, dtype=object)

    @cached_property
    def _terms(self) -> Mapping[Any, Sequence[int]]:
        positions, owner = self._design.encoder.positions, self._layout.owner
        return {term: np.flatnonzero(np.isin(owner, j)).tolist() for term, j in positions.items()}

    @cached_property
    def _allowance(self) -> Allowance:  # type: ignore[override]
        """By column of the design."""
        return allowance(self._design, self._likelihood.sample.covariates(len(self._centre)))

    @cached_property
    def _reference(self) -> Reference:
        return (
            self._allowance.coefficients.select(self._layout.owner) if self._clustered else NORMAL
        )

    def _fixed(self) -> list[Smooth]:
        pairs = zip(self._smooths.values(), self._strengths, strict=True)
        return [smooth._replace(strength=strength) for smooth, strength in pairs]

    @cached_property
    def _null(self) -> Solution:
        return optimise(Refining(self._likelihood), 0 * self._coef, self._fixed(), 0).solution

    @property
    def _penalised(self) -> bool:
        return bool(self._strengths.any())

    def _covariates(self, name: str) -> list[int]:
        """The columns of the design that a term or a column's name stands for."""
        encoder = self._design.encoder
        known = {column: [j] for j, column in enumerate(encoder.names)} | encoder.positions
        known |= {f"tv({term})": known[term] for term in self._smooths}
        if name not in known:
            names = dict.fromkeys([*encoder.positions, *encoder.names])
            raise ValueError(f"The model has no term or column {name!r}. It has {listing(names)}.")
        return known[name]

    def _grid(self) -> Vector:
        """Times from the first event to the last, with both sides of each cut."""
        cuts = [cut for s in self._layout.shapes if isinstance(s, Steps) for cut in s.cuts]
        beyond_round_off = max(2e-9, 2 * float(np.finfo(self._design.follow_up.precision).eps))
        sides = np.array(cuts) + np.abs(cuts) * beyond_round_off + 1e-300
        return np.unique(np.concatenate([self._layout.scale.grid(GRID), cuts, sides]))

    def effect(
        self,
        name: str,
        times: Any = None,
        *,
        level: float = 0.95,
        bootstrap: Bootstrap | None = None,
    ) -> pd.DataFrame:
        """The log hazard ratio of a column at each time. Beyond the events it stays level.

        Args:
            name: A column, or a term; one with several columns gives an index of (column, time).
            times: By default, 100 from the first event to the last.
            level: Of the intervals and the band.
            bootstrap: From this fit's `bootstrap()`, to take the errors from its replicates.

        Returns:
            `estimate` and `se`; `lower` and `upper` for each time alone; `band_lower` and
            `band_upper` for all of follow-up at once.
        """
        layout, tables = self._layout, {}
        index = pd.Index(self._grid() if times is None else read_times(times), name="time")
        for j in self._covariates(name):
            alone = replace(layout, shapes=[layout.shapes[j]])
            bases = alone.values(index.to_numpy()), alone.values(self._grid())
            table = self._curve(
                np.flatnonzero(layout.owner == j).tolist(), *bases, level, bootstrap
            )
            tables[self._design.encoder.names[j]] = pd.DataFrame(table, index)
        return tables.popitem()[1] if len(tables) == 1 else pd.concat(tables, names=["column"])

    def plot_effect(
        self, name: str | None = None, times: Any = None, ax: Any = None, **options: Any
    ) -> Any:
        """Draw `effect`. Several columns, by default all that vary, give an array of axes."""
        from jaxcox.plots.effects import draw_effects

        scale = self._layout.scale
        if times is None:
            times = np.union1d(self._grid(), np.linspace(scale.times[0], scale.times[-1], 4 * GRID))
        terms = self._smooths if name is None else [name]
        columns = [self._design.encoder.names[j] for term in terms for j in self._covariates(term)]
        tables = {column: self.effect(column, times, **options) for column in columns}
        return draw_effects(tables, options.get("level", 0.95), scale.kind == "log", ax)

    def plot(self, ax: Any = None, *, level: float = 0.95) -> Any:
        """Each effect that varies, against time."""
        return self.plot_effect(ax=ax, level=level)

    def _departures(self, term: str) -> tuple[Matrix, np.ndarray]:
        owner, members = self._layout.owner, self._smooths[term].members
        together = (owner[:, None] == owner[None, :]) & members
        directions = np.maximum(np.tril(together), np.eye(len(owner)))
        return directions, members & (np.diff(owner, prepend=-1) == 0)

    def test_constancy(self) -> pd.DataFrame:
        """For each `tv()` term, a score test that its effect is constant: `statistic` and `p`.

        It does not depend on that term's smoothing, and is robust where the fit is.
        """
        return self._tests.copy()

    def predict(self, new: Any = None, *, time: Any = None, offset: Any = None) -> pd.Series:
        """The predictor x'coef(time) + offset, not centred, on the index of `new`.

        Args:
            new: Rows in the form that the model was given.
            time: One number, a column name or an array.
            offset: The new rows' offset, if the model was given its own as an array.
        """
        if new is None or time is None:
            raise ValueError(
                "With `tv()` terms the predictor changes with time. Pass rows and a time, as in "
                "`predict(new, time=30)`, or use `survival(new, times)`."
            )
        by_row = isinstance(time, str) or np.ndim(time) > 0
        rows = self._design.encoder.encode(new, offset=offset, **{"time": time} if by_row else {})
        times = as_numbers("time", rows.extras["time"]) if by_row else read_times(time, "time")
        effects = self._layout.effects(self._coef, times.astype(float))
        eta = np.sum(np.column_stack(rows.blocks) * effects, axis=1) + rows.offset
        return on_index(eta, rows.kept, rows.index, "linear_predictor")

    def _increments(self, likelihood: Interpolated, coef: Vector) -> Baseline:
        table, events = likelihood.increments(coef), likelihood.parts.events
        means = table[2 : 2 + len(self._centre)].T
        return Baseline(events.times, events.bounds, events.ends, table[0], np.exp(table[1]), means)

    @cached_property
    def _baseline(self) -> Baseline:
        return self._increments(self._likelihood, self._coef)

    @cached_property
    def _sandwich(self) -> Sandwich:
        sample = self._likelihood.sample
        # Rows that a count was repeated into have equal scores.
        scores = self._likelihood.scores(self._coef).T[sample.position]
        scores *= (self._design.case_weights / sample.problem.weights[sample.position])[:, None]
        dfbeta = scores @ (self._whitening @ self._solution.cov).T
        x = sample.covariates(len(self._centre))
        effects = self._layout, self._likelihood.runs, self._coef
        return varying_sandwich(self._design, x, *effects, self._baseline, dfbeta)

    def _paths(
        self, rows: Rows, paths: PathRows | None, tail: ByEntry | None = None
    ) -> VaryingPaths:
        paths = (paths or whole_paths(len(rows.eta))).since_origin()
        rows = Rows(*(part[paths.order] for part in rows))
        model = self._layout, self._coef, covariance_root(self._cov)
        sandwich = partial(getattr, self, "_sandwich") if self.robust else None
        return VaryingPaths(self._baseline, rows, *paths[1:], *model, tail=tail, sandwich=sandwich)

    def baseline(self) -> pd.DataFrame:
        """The cumulative hazard at each event time of a row with x = 0, and its `se`."""
        base, count = self._baseline, len(self._baseline.ends)
        zeros = Rows(np.zeros(count), np.tile(-self._centre, (count, 1)), np.arange(count))
        source, strata = self._paths(zeros, None), np.flatnonzero(np.diff(base.bounds)).tolist()
        with np.errstate(over="ignore", invalid="ignore"):  # x = 0 may be far from the data
            parts = [source.at(np.array([s]), base.grid(s)[None, :], True) for s in strata]
        table = {"time": base.times, "cumulative_hazard": np.hstack([part[0] for part in parts])[0]}
        if base.means is not None:
            table["se"] = np.hstack([np.asarray(part[1]) for part in parts])[0]
        if labels := self._design.encoder.strata:
            table["stratum"] = labels.labels.to_flat_index().repeat(np.diff(base.bounds))
        return pd.DataFrame(table)

    @property
    def _drop_times(self) -> Vector:
        return self._layout.scale.times.copy()

    @property
    def _data_times(self) -> Vector:
        return np.union1d(self._baseline.times, self._baseline.ends)

    @property
    def _column_centre(self) -> Vector:
        return self._centre

    def _source(self, new: NewRows, paths: PathRows | None, tail: ByEntry | None) -> VaryingPaths:
        strata = np.zeros(len(new.offset), np.intp) if new.strata is None else new.strata
        centred = np.column_stack(new.blocks) - self._centre
        return self._paths(Rows(new.offset, centred, strata), paths, tail)

    def _reweighted(self, weights: Vector) -> Interpolated:
        return replace(self._likelihood, sample=reweighted(self._likelihood.sample, weights))

    def _refitter(self) -> Callable[[Weights], Any]:
        def one(weights: Vector) -> Any:
            if not weights[self._design.follow_up.event].any():
                return self._solution  # the bootstrap counts a replicate without events as failed
            likelihood = Refining(self._reweighted(weights))
            return optimise(likelihood, self._coef, self._fixed(), MAX_STEPS).solution

        return lambda weights: jax.tree.map(lambda *parts: np.stack(parts), *map(one, weights))

    def _resampled_curves(self, new: Any, times: Any, **options: Any) -> Any:
        own = self.survival(new, times, **options)
        source: Any = own.source

        def curve(coef: Vector, weights: Vector) -> np.ndarray:
            baseline = self._increments(self._reweighted(weights), coef)
            moved = replace(source, baseline=baseline, coef=coef)
            return replace(own, source=moved).estimate.to_numpy()

        def curves(draws: Draws, weights: Weights) -> np.ndarray:
            return np.stack(list(map(curve, draws, weights, strict=True)))

        return own.estimate, curves

    def _describe(self, term: str) -> list[Any]:
        shape = self._layout.shapes[self._covariates(term)[0]]
        basis = f"{shape.size} steps"
        if isinstance(shape, Spline):
            basis = f"{shape.size} splines in {self._layout.scale.kind} time"
        strength = self._smooths[term].strength
        chosen = "REML" if strength is None else "given" if strength else "none"
        return [basis, chosen, self.smoothing[term], self.edf[term]]

    def _report(self) -> Report:
        design, layout = self._design, self._layout
        stepped = np.array([isinstance(shape, Steps) for shape in layout.shapes])[layout.owner]
        parts: list[str | pd.DataFrame] = [self.summary()[stepped]]
        rows = {f"tv({term})": self._describe(term) for term in self._smooths}
        parts.append(
            pd.DataFrame(rows.values(), list(rows), ["basis", "smoothing", "strength", "edf"])
        )
        times = layout.scale.times[np.linspace(0, len(layout.places) - 1, 11).astype(int)[1::2]]
        times, varying = np.unique(times), [not isinstance(s, Steps) for s in layout.shapes]
        if any(varying):
            effects = layout.effects(self.coef.to_numpy(), times).T[varying]
            names, labels = np.array(design.encoder.names)[varying], [f"t={t:.4g}" for t in times]
            parts += ["Log hazard ratios over time:", pd.DataFrame(effects, names, labels)]
        return self._smooth_report("time-varying effects", parts, "test_constancy")
