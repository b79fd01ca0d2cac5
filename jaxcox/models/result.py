"""The result of `fit`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special

from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.data.encoding import Block
from jaxcox.data.inputs import frame_inputs
from jaxcox.data.values import as_numbers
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
from jaxcox.models.influence import sandwich
from jaxcox.models.likelihood_fit import LikelihoodFit
from jaxcox.models.penalties import Firth, Penalty, firth_optimum, firth_refitter
from jaxcox.models.prediction import RiskModel, linear_score
from jaxcox.models.profiles import profile_limit, restricted_loglik
from jaxcox.models.refit import refitter, resampled_curves
from jaxcox.models.sample import Sample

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
        return allowance(self._design, x, self._eta[self._sample.position])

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
            return firth_refitter(self._sample, self._solution)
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
            residuals = residuals[known[design.kept]]
        return draw_residuals(x.astype(float), residuals, (name, "Martingale residual"), ax)

    def check_ph(self, transform: str = "km") -> ProportionalityCheck:
        """Test each term, and all together, for an effect that drifts with time, as R's `cox.zph`.

        Args:
            transform: The scale on which the drift is a straight line: "km" (one minus the
                Kaplan-Meier estimate), "rank", "log" or "identity".
        """
        return self._diagnostics.check_ph(transform, self.robust)

    def concordance(self, method: str = "harrell", max_time: Any = None) -> Concordance:
        """How well the predictor orders the training rows; see `jaxcox.metrics.concordance`."""
        score = self._eta[self._sample.position]
        return design_concordance(self._design, score, method=method, max_time=max_time)

    def _profile(self, j: int, value: float) -> float:
        if isinstance(self.penalty, Firth):
            return float(firth_optimum(self._sample, self._solution, {j: value}, MAX_STEPS).loglik)
        return restricted_loglik(self._sample, {j: value})

    def profile_interval(self, *terms: str, level: float = 0.95) -> pd.DataFrame:
        """Profile-likelihood intervals for the named terms or columns; by default, for all.

        Returns:
            A row a column: `coef` with limits `coef_lower` and `coef_upper`, the likelihood-ratio
            `p`, and `hazard_ratio` with its `lower` and `upper` limit. The likelihood includes any
            penalty. A limit that the data do not bound is infinite.
        """
        if self.robust:
            raise ValueError(
                "Profile intervals cannot use a robust variance. Use `summary()` or `bootstrap()`."
            )
        columns = [j for term in terms for j in self._columns(term)] or range(len(self._names))
        z, se, rows = critical_value(level), self.se.to_numpy(), []
        for j in columns:
            if not self._estimated[j]:
                rows.append([np.nan] * 4)
                continue
            coef, loglik = float(self._coef[j]), partial(self._profile, j)
            best, reach = loglik(coef), float(np.ptp(self._sample.problem.columns[j])) or 1.0
            limits = [
                side * np.inf
                if self._solution.diverged[j] == side
                else profile_limit(loglik, best, coef, side * 1.05 * z * se[j], reach, z)
                for side in (-1, 1)
            ]
            rows.append([coef, *limits, special.chdtrc(1, max(2 * (best - loglik(0)), 0))])
        table = pd.DataFrame(rows, self._names[columns], ["coef", "coef_lower", "coef_upper", "p"])
        with np.errstate(over="ignore"):
            table[["hazard_ratio", "lower", "upper"]] = np.exp(table.to_numpy()[:, :3])
        return table

    @cached_property
    def _shown_profile(self) -> Float[np.ndarray, "p 4"] | None:
        """What a printed Firth fit adds, if that is quick. Wald's limits mislead where it helps."""
        if not isinstance(self.penalty, Firth) or self.robust or self._names.empty:
            return None
        if not self.converged or len(self._sample.order) * len(self._names) ** 2 > _QUICK_PROFILE:
            return None
        return self.profile_interval()[_PROFILED].to_numpy()

    def _report(self) -> Report:
        parts = [facts(self._design, self.ties), *self.notes, *self._results(self.penalty)]
        firth = isinstance(self.penalty, Firth) and len(self._names) and not self.robust
        if firth and self._shown_profile is not None:
            parts.append("By the profile likelihood, which is to be preferred to Wald's above:")
            parts.append(pd.DataFrame(self._shown_profile, self._names, _PROFILED))
        elif firth:
            parts.append("Where events are few, prefer the limits and p of `profile_interval()`.")
        return Report(f"Cox model: {self._design.description}", parts)
