"""The result of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.data.encoding import Block
from jaxcox.data.inputs import frame_inputs
from jaxcox.data.values import as_numbers
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.few_clusters import Allowance, allowance
from jaxcox.inference.hazards import Values
from jaxcox.inference.hypotheses import covariance_root, critical_value
from jaxcox.inference.influence import Sandwich
from jaxcox.inference.proportionality import ProportionalityCheck
from jaxcox.inference.report import Report
from jaxcox.metrics.ranking import Concordance, design_concordance
from jaxcox.models.account import facts
from jaxcox.models.bootstrap import Resampling
from jaxcox.models.diagnostics import Diagnostics
from jaxcox.models.estimation import estimate
from jaxcox.models.exact import refuse_exact
from jaxcox.models.firth import firth_optimum, firth_refitter, in_subjects, weight_unit
from jaxcox.models.influence import sandwich
from jaxcox.models.likelihood_fit import LikelihoodFit
from jaxcox.models.penalties import Firth, Penalty
from jaxcox.models.prediction import RiskModel, linear_score
from jaxcox.models.profiles import along, profile_limit, restricted_loglik
from jaxcox.models.refit import refitter, resampled_curves
from jaxcox.models.sample import Sample
from jaxcox.saving import WITHOUT_ROWS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_PROFILED = ["p", "hazard_ratio", "lower", "upper"]
_QUICK_PROFILE = 200_000  # rows x columns^2


@dataclass(frozen=True, eq=False, repr=False)
class CoxFit(LikelihoodFit, RiskModel, Resampling):
    """A fitted Cox model. It is immutable: every table that it gives is a fresh copy."""

    _sample: Sample
    penalty: Penalty | None = None

    @cached_property
    def _null(self) -> Solution:
        return estimate(self._sample, max_steps=0)

    @cached_property
    def _eta(self) -> Values:
        problem = self._sample.problem
        return np.asarray(self._solution.coef @ problem.columns + problem.offset)

    @cached_property
    def _origin(self) -> float:  # type: ignore[override]
        return float(self._sample.centre @ self._coef)

    def _score(self, blocks: Sequence[Block]) -> Values:
        return linear_score(blocks, self._coef)

    @cached_property
    def _root(self) -> Float[np.ndarray, "p p"]:
        p = len(self._names)
        return covariance_root(self._cov[:p, :p])

    @cached_property
    def _sandwich(self) -> Sandwich | None:  # type: ignore[override]
        if not self.robust:
            return None
        dfbeta = np.nan_to_num(self._diagnostics.influence()) @ self._whitening.T
        return sandwich(self._design, self._sample, self._eta, self._baseline, dfbeta)

    @cached_property
    def _allowance(self) -> Allowance:  # type: ignore[override]
        x = self._sample.covariates(len(self._names))
        penalty = np.asarray(self._sample.problem.penalty)
        return allowance(self._design, x, self._eta[self._sample.position], penalty)

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        parts = self._design, self._sample, self._solution, self._eta
        return Diagnostics(*parts, self._names, self._terms)

    def _resampled_curves(self, new: Any, times: Any, **options: Any) -> Any:
        return resampled_curves(self, self._coef, new, times, **options)

    def _refitter(self) -> Any:
        if self.ties == "exact":
            raise refuse_exact("the bootstrap")
        if isinstance(self.penalty, Firth):
            return firth_refitter(
                self._sample, self._solution, weight_unit(self._design, self.robust)
            )
        return refitter(self._sample, self._design, self._solution)

    @property
    def _penalised(self) -> bool:
        return bool(self._sample.problem.penalty.any())

    def residuals(
        self, kind: str = "martingale", *, by_subject: bool = False, weighted: bool | None = None
    ) -> Any:
        """Residuals on the caller's index, with NaN in the rows that were left out.

        Args:
            kind: "martingale" or "deviance", which give a series; or, with a column for each
                coefficient, "score", "dfbeta", "dfbetas", "schoenfeld" or "scaled_schoenfeld". The
                last two have the event rows alone, by stratum and then time.
            by_subject: Sum over the rows of each `id`, or else of each `cluster`.
            weighted: Multiply by the weights. By default, as in R, only for "dfbeta" and "dfbetas".
        """
        return self._diagnostics.residuals(kind, by_subject, weighted)

    def plot_residuals(self, against: Any = None, ax: "Axes | None" = None) -> "Axes":
        """Martingale residuals with a smooth, whose bends suggest a transform.

        Args:
            against: A numeric column of the model, or a value for each of the caller's rows. By
                default, the linear predictor.
            ax: Where to draw.
        """
        from jaxcox.plots.residuals import draw_residuals

        design, sample = self._design, self._sample
        residuals = self.residuals()[design.kept].to_numpy()
        weights = design.case_weights
        if against is None:
            name, x = "Linear predictor", self.predict()[design.kept].to_numpy()
        elif isinstance(against, str):
            name, (j, *more) = against, self._columns(against)
            if more:
                raise ValueError(f"`{against}` has several columns. Pass its values instead.")
            x = sample.problem.columns[j][sample.position] + sample.centre[j]
        else:
            inputs = frame_inputs(pd.DataFrame(index=design.index))
            column = inputs.table[inputs.add("against", against).label]
            known = design.kept if column.missing is None else design.kept & ~column.missing
            name, x = getattr(against, "name", None) or "", as_numbers("against", column[known])
            residuals, weights = residuals[known[design.kept]], weights[known[design.kept]]
        return draw_residuals(
            x.astype(float), residuals, weights, (name, "Martingale residual"), ax
        )

    def check_ph(self, transform: str = "km") -> ProportionalityCheck:
        """Test each term, and all together, for an effect that drifts with time, as R's `cox.zph`.

        The tests of a robust fit are robust.

        Args:
            transform: The scale on which the drift is a straight line: "km" (one minus the
                Kaplan-Meier estimate), "rank", "log" or "identity".
        """
        return self._diagnostics.check_ph(transform, self.robust)

    def concordance(self, method: str = "harrell", max_time: Any = None) -> Concordance:
        """How well the predictor orders the training rows; see `jaxcox.metrics.concordance`."""
        score = self._eta[self._sample.position]
        return design_concordance(self._design, score, method=method, max_time=max_time)

    def _profile(self, weights: Float[np.ndarray, " p"], level: float) -> list[float]:
        """`weights @ coef`, its limits and p.

        In a robust fit the deviance is divided by the design effect, the ratio of the variances.
        """
        if not weights.any() or weights[~self._estimated].any():
            return [np.nan] * 4
        unit, p = weight_unit(self._design, self.robust), len(weights)
        sample, start, j = along(in_subjects(self._sample, unit), self._solution, weights)

        def loglik(value: float) -> float:
            if isinstance(self.penalty, Firth):
                return float(firth_optimum(sample, start, {j: value}, MAX_STEPS).loglik)
            return restricted_loglik(sample, {j: value})

        naive, own = (weights @ cov[:p, :p] @ weights for cov in (start.cov, self._cov))
        spread = np.sqrt(own / naive / unit) if self.robust else 1.0
        reference, coef = self._mixed_reference(weights), float(start.coef[j])
        best, reach = loglik(coef), float(np.ptp(sample.problem.columns[j])) or 1.0
        z = float(reference.critical(level)) * spread
        if not np.isfinite(z):
            return [coef, np.nan, np.nan, np.nan]
        step = 1.05 * z * np.sqrt(naive * unit) if naive > 0 else np.inf
        limits = [
            side * np.inf
            if start.diverged[j] == side
            else profile_limit(loglik, best, coef, side * step, reach, z)
            for side in (-1, 1)
        ]
        return [coef, *limits, float(reference.p(np.sqrt(max(2 * (best - loglik(0)), 0)) / spread))]

    def _profiles(self, matrix: np.ndarray, labels: pd.Index, level: float) -> pd.DataFrame:
        critical_value(level)
        rows = [self._profile(weights, level) for weights in matrix]
        table = pd.DataFrame(rows, labels, ["coef", "coef_lower", "coef_upper", "p"], float)
        with np.errstate(over="ignore"):
            table[["hazard_ratio", "lower", "upper"]] = np.exp(table.to_numpy()[:, :3])
        return table

    def profile_interval(self, *terms: str, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for the named terms or columns; by default, for all.

        Returns:
            A row a column: `coef` with limits `coef_lower` and `coef_upper`, the likelihood-ratio
            `p`, and `hazard_ratio` with its `lower` and `upper` limit. The likelihood includes any
            penalty. A limit that the data do not bound is infinite.
        """
        if self.robust and not isinstance(self.penalty, Firth):
            raise ValueError(
                "Profile intervals cannot use a robust variance. Use `summary()` or `bootstrap()`."
            )
        columns = [j for term in terms for j in self._columns(term)] or range(len(self._names))
        return self._profiles(np.eye(len(self._names))[columns], self._names[columns], level)

    def _firth_limits(self, matrix: np.ndarray, level: float) -> Float[np.ndarray, "sums 4"]:
        if not isinstance(self._sample.order, np.ndarray):
            warn(DataWarning(f"Profile limits and p-values are NaN. {WITHOUT_ROWS}"))
            return np.full((len(matrix), 4), np.nan)
        return self._profiles(matrix, pd.RangeIndex(len(matrix)), level)[_PROFILED].to_numpy()

    @cached_property
    def _shown_profile(self) -> Float[np.ndarray, "p 4"] | None:
        """What a printed Firth fit shows, and a file keeps: its 95% limits, if they are quick."""
        if not isinstance(self.penalty, Firth) or self._names.empty or not self.converged:
            return None
        quick = len(self._sample.order) * len(self._names) ** 2 <= _QUICK_PROFILE
        return self._firth_limits(np.eye(len(self._names)), 0.95) if quick else None

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a column: coef, se, z, p, and hazard_ratio with its lower and upper limit.

        In a Firth fit, p and the limits come from the profile likelihood.
        """
        table = super().summary(level)
        if isinstance(self.penalty, Firth) and len(table):
            limits = self._shown_profile if level == 0.95 else None
            limits = self._firth_limits(np.eye(len(table)), level) if limits is None else limits
            table[["p", "lower", "upper"]] = limits[:, [0, 2, 3]]
        return table

    def contrast(self, weights: Any, level: float = 0.95) -> pd.DataFrame:
        table = super().contrast(weights, level)
        if isinstance(self.penalty, Firth):
            limits = self._firth_limits(self._combinations(weights)[1], level)
            table[["p", "lower", "upper"]] = limits[:, [0, 2, 3]]
        return table

    def _shown_summary(self) -> list[str | pd.DataFrame]:
        if not isinstance(self.penalty, Firth):
            return super()._shown_summary()
        if self._shown_profile is None:
            advice = "`summary()` adds p and limits by the profile likelihood, which takes longer."
            return [pd.concat([self.coef, self.se], axis=1), advice]
        return [self.summary(), "Limits and p are by the profile likelihood."]

    def _report(self) -> Report:
        parts = [facts(self._design, self.ties), *self.notes, *self._results(self.penalty)]
        return Report(f"Cox model: {self._design.description}", parts)
