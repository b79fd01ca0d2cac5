"""The result of `fit_path`, and one fit from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcox.checks import counted, listing
from jaxcox.core.path import PathSolution
from jaxcox.data.design import Design
from jaxcox.data.encoding import MAX_COLUMNS, Block
from jaxcox.errors import ConvergenceWarning, warn
from jaxcox.inference.hazards import Values
from jaxcox.inference.report import Printed, Report
from jaxcox.metrics.ranking import Concordance, design_concordance
from jaxcox.models.account import Fitted, facts
from jaxcox.models.estimation import estimate_columns
from jaxcox.models.path.fitter import Numbers, PathFitter, Settings, predictor
from jaxcox.models.path.folds import Folds, Validation
from jaxcox.models.prediction import RiskModel, linear_score, on_index
from jaxcox.models.sample import Sample
from jaxcox.saving import Savable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SHOWN_LAMBDAS = 12
_SHOWN_COLUMNS = 40
_UNVALIDATED = "This path was not cross-validated. Pass `cv=10` to `fit_path`."


def _method(l1_ratio: float) -> str:
    return {0.0: "ridge", 1.0: "lasso"}.get(l1_ratio, f"elastic net (l1_ratio {l1_ratio:g})")


@dataclass(frozen=True, eq=False, repr=False)
class PathFit(RiskModel, Printed, Savable):
    """One fit of a path. It has no standard errors or p-values, which selection makes invalid."""

    lam: float  # the strength that selected the columns
    l1_ratio: float
    penalised: bool  # False for a refit
    loglik: float  # without the penalty
    ties: str
    notes: Sequence[str]
    _coef: Numbers
    _design: Design
    _sample: Sample

    @property
    def coef(self) -> pd.Series:
        return pd.Series(self._coef, self._design.encoder.names, name="coef", copy=True)

    @property
    def selected(self) -> list[str]:
        """The columns whose coefficient is not 0."""
        return [self._design.encoder.names[j] for j in np.flatnonzero(self._coef).tolist()]

    @cached_property
    def _eta(self) -> Values:
        return predictor(self._sample, self._coef)

    @cached_property
    def _origin(self) -> float:  # type: ignore[override]
        return float(self._sample.centre @ self._coef)

    def _score(self, blocks: Sequence[Block]) -> Values:
        return linear_score(blocks, self._coef)

    def summary(self) -> pd.DataFrame:
        """A row for each selected column: `coef` and `hazard_ratio`."""
        coef = self.coef[self._coef != 0]
        with np.errstate(over="ignore"):
            return pd.DataFrame({"coef": coef, "hazard_ratio": np.exp(coef)})

    def concordance(self, method: str = "harrell", max_time: Any = None) -> Concordance:
        """On the training rows, and so too hopeful; `measure="concordance"` holds rows out."""
        score = self._eta[self._sample.position]
        return design_concordance(self._design, score, method=method, max_time=max_time)

    def refit(self) -> PathFit:
        """The selected columns, fitted without a penalty."""
        chosen = np.zeros(len(self._sample.problem.columns), bool)
        chosen[np.flatnonzero(self._coef)] = True
        if chosen.sum() >= min(self.n, MAX_COLUMNS):
            raise ValueError(
                f"An unpenalised fit of {counted(self.n, 'row')} cannot carry the "
                f"{chosen.sum():,} selected columns. Choose a larger lambda or `l1_ratio`."
            )
        found = estimate_columns(self._sample, chosen)
        names, notes = pd.Index(self._design.encoder.names), list(self.notes)
        if found.aliased.any():
            notes.append(f"Aliased, so 0: {listing(names[np.flatnonzero(found.aliased)])}.")
        if not found.converged:
            which = listing(names[np.flatnonzero(found.diverged)]) or "the selected columns"
            notes.append(
                f"Without the penalty there is no finite estimate for {which}. Keep the penalised "
                "fit, or choose a larger lambda."
            )
            warn(ConvergenceWarning(notes[-1]))
        coef, loglik = np.asarray(found.coef)[: len(names)], float(found.loglik)
        return replace(self, penalised=False, loglik=loglik, notes=tuple(notes), _coef=coef)

    def _report(self) -> Report:
        method = f"the {_method(self.l1_ratio)} at lambda = {self.lam:.4g}"
        how = (
            f"Penalised by {method}" if self.penalised else f"Unpenalised, as selected by {method}"
        )
        table = self.summary()
        parts: list[str | pd.DataFrame] = [facts(self._design, self.ties), *self.notes]
        parts.append(f"{how}: {len(table):,} of {counted(len(self._coef), 'column')}.")
        parts += [table.head(_SHOWN_COLUMNS)] if len(table) else []
        if len(table) > _SHOWN_COLUMNS:
            parts.append(f"`summary()` has the other {len(table) - _SHOWN_COLUMNS:,}.")
        parts.append(f"Log partial likelihood {self.loglik:.3f}")
        parts.append(
            "No standard errors or tests: these rows chose the model, so they would mislead."
        )
        return Report(f"Cox model: {self._design.description}", parts)


@dataclass(frozen=True, eq=False, repr=False)
class CoxPath(Fitted, Printed, Savable):
    """Penalised Cox fits, from the strongest penalty to the weakest."""

    ties: str
    notes: Sequence[str]
    _lambdas: Numbers
    _solution: PathSolution
    _sd: Numbers
    _settings: Settings
    _validation: Validation | None
    _folds: Folds | None
    _design: Design
    _sample: Sample

    @property
    def lambdas(self) -> Numbers:
        return self._lambdas.copy()

    @property
    def l1_ratio(self) -> float:
        return self._settings.l1_ratio

    @property
    def _index(self) -> pd.Index:
        return pd.Index(self.lambdas, name="lambda")

    @property
    def coef(self) -> pd.DataFrame:
        """A row a lambda, in the columns' original units."""
        names = pd.Index(self._design.encoder.names, dtype=object)
        return pd.DataFrame(np.array(self._solution.coef), self._index, names)

    @property
    def saturated(self) -> bool:
        """Whether the path ended early because the fit became all but perfect."""
        return bool(self._solution.saturated)

    @property
    def _validated(self) -> Validation:
        if self._validation is None:
            raise ValueError(_UNVALIDATED)
        return self._validation

    @property
    def cv(self) -> pd.DataFrame:
        """A row a lambda: the measure's mean over folds, and its `se`."""
        found = self._validated
        return pd.DataFrame({found.measure: found.mean, "se": found.se}, self._index, copy=True)

    @property
    def folds(self) -> pd.Series:
        """The fold of each of the caller's rows, from 0; NaN for a row that was left out."""
        if self._folds is None:
            raise ValueError(_UNVALIDATED)
        return on_index(self._folds.copy(), self._design.kept, self._design.index, "fold")

    @property
    def best_lambda(self) -> float:
        return float(self._lambdas[self._validated.choices[0]])

    @property
    def one_se_lambda(self) -> float:
        """The largest lambda that comes within one standard error of the best."""
        return float(self._lambdas[self._validated.choices[1]])

    def summary(self) -> pd.DataFrame:
        """A row a lambda: `nonzero`, `loglik`, the share of deviance `explained`, and `cv`."""
        found = self._solution
        table = {"nonzero": np.count_nonzero(found.coef, axis=1), "loglik": found.loglik}
        explained = np.where(table["nonzero"] > 0, found.explained, 0)
        frame = pd.DataFrame({**table, "explained": explained}, self._index, copy=True)
        return frame if self._validation is None else frame.join(self.cv.add_prefix("cv_"))

    def at(self, lam: float | str) -> PathFit:
        """The fit at "best", "one_se" or a number. One that is not on the grid is solved anew."""
        if isinstance(lam, str) and lam in ("best", "one_se"):
            lam = self.best_lambda if lam == "best" else self.one_se_lambda
        if not isinstance(lam, Real) or not 0 <= float(lam) < np.inf:
            raise ValueError(f"`lam` must be 'best', 'one_se' or a number, 0 or more, not {lam!r}.")
        return self._best if self._best and lam == self.best_lambda else self._fit(float(lam))

    @cached_property
    def _best(self) -> PathFit | None:
        """A file without rows holds this one baseline: several would give subjects away."""
        return None if self._validation is None else self._fit(self.best_lambda)

    def _fit(self, lam: float) -> PathFit:
        found = self._solution
        if len(matches := np.flatnonzero(np.isclose(self._lambdas, lam, rtol=1e-12, atol=0))):
            row = int(matches[0])
        else:
            fitter = PathFitter(self._design, self._sample, self._settings)
            way = np.append(self._lambdas[self._lambdas > lam][::4], lam)
            found, row = fitter.solve(way, lambda done: None), len(way) - 1
            if len(found.coef) < len(way) or (lam == 0 and not fitter.has_plain_optimum):
                raise ValueError(
                    f"The fit saturates before lambda = {lam:.3g}. Choose a larger one."
                )
        coef = np.array(found.coef[row, : len(self._sd)])
        fixed = float(found.loglik[row]), self.ties, self.notes
        return PathFit(lam, self.l1_ratio, True, *fixed, coef, self._design, self._sample)

    @property
    def _marks(self) -> dict[str, float]:
        if self._validation is None:
            return {}
        return {"best": self.best_lambda, "one SE": self.one_se_lambda}

    def plot(self, ax: "Axes | None" = None, *, standardise: bool = True) -> "Axes":
        """Each coefficient against lambda; with `standardise`, times its column's deviation."""
        from jaxcox.plots.path import draw_path

        label = "Coefficient per standard deviation" if standardise else "Coefficient"
        return draw_path(self.coef * (self._sd if standardise else 1), label, self._marks, ax)

    def plot_cv(self, ax: "Axes | None" = None) -> "Axes":
        """The cross-validated measure against lambda, with a band of one standard error."""
        from jaxcox.plots.path import draw_validation

        return draw_validation(self.cv, self.summary()["nonzero"], self._marks, ax)

    def _report(self) -> Report:
        table, found = self.summary(), self._validation
        rows = np.linspace(0, len(table) - 1, _SHOWN_LAMBDAS).round().astype(int)
        shown = table.iloc[np.unique([*rows, *(found.choices if found else ())])]
        scale = "standardised " if self._settings.standardise else ""
        parts: list[str | pd.DataFrame] = [
            facts(self._design, self.ties),
            *self.notes,
            f"The {_method(self.l1_ratio)} on {counted(len(self._sd), f'{scale}column')}, at "
            f"{counted(len(table), 'lambda')}"
            + ("; `summary()` has them all." if len(shown) < len(table) else "."),
            shown.rename(index="{:.4g}".format),
        ]
        if found:
            best, sparse = (
                f"{table.index[row]:.4g} ({counted(int(table['nonzero'].iloc[row]), 'column')})"
                for row in found.choices
            )
            parts.append(
                f"By the {found.measure} of {found.folds} folds, the best lambda is {best}, and "
                f"the largest within one standard error is {sparse}."
            )
            if unscored := int(np.isnan(found.mean).sum()):
                parts.append(f"A fold's path ended before the last {counted(unscored, 'lambda')}.")
        return Report(f"Cox path: {self._design.description}", parts)
