"""What every maximised partial likelihood offers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.inference.few_clusters import Allowance
from jaxcox.inference.hypotheses import NORMAL, Reference, chi_squared_table, inverse_root
from jaxcox.models.account import Fitted, few_clusters_note
from jaxcox.models.estimates import Estimates

_ROBUST_TESTS = "Only Wald's statistic uses the robust variance, but every p-value allows for it."


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodFit(Estimates, Fitted):
    """A subclass supplies `_null` and `_report`."""

    ties: str
    robust: bool  # whether `se` and `cov` are the sandwich estimates
    notes: tuple[str, ...]  # rows left out, and columns without an estimate
    _variance: str
    _design: Design
    _solution: Solution
    _cov: Any

    @cached_property
    def _names(self) -> pd.Index:
        return pd.Index(self._design.encoder.names, dtype=object)

    @cached_property
    def _terms(self) -> Mapping[Any, Sequence[int]]:
        return self._design.encoder.positions

    @property
    def _penalised(self) -> bool:
        """Whether a quadratic penalty takes degrees of freedom away."""
        return False

    @property
    def _null(self) -> Solution:
        """The likelihood and its derivatives at zero."""
        raise NotImplementedError

    @property
    def _whitening(self) -> Float[np.ndarray, "p p"]:
        return inverse_root(self._cov[: len(self._names), : len(self._names)])

    @property
    def _clustered(self) -> bool:
        return self.robust and self._design.cluster is not None

    @property
    def _allowance(self) -> Allowance:
        """For few or unequal clusters."""
        raise NotImplementedError

    @cached_property
    def _reference(self) -> Reference:  # type: ignore[override]
        return self._allowance.coefficients if self._clustered else NORMAL

    @property
    def _variance_text(self) -> str:
        return f"Standard errors: {self._variance}.{few_clusters_note(self._reference.df)}"

    @property
    def _estimated(self) -> Bool[np.ndarray, " p"]:
        return ~np.asarray(self._solution.aliased)[: len(self._names)]

    @property
    def _coef(self) -> Float[np.ndarray, " p"]:
        return np.asarray(self._solution.coef)[: len(self._names)]

    @property
    def _column_df(self) -> Float[np.ndarray, " p"]:
        """Each column's effective degrees of freedom, which is 1 if nothing is penalised."""
        shares = np.einsum("ij,ji->i", self._solution.cov, self._solution.information)
        return shares[: len(self._names)]

    @property
    def naive_cov(self) -> pd.DataFrame:
        """The inverse of the information plus any penalty, whether or not the fit is robust."""
        return self._square(self._solution.cov)

    @property
    def loglik(self) -> float:
        """The log partial likelihood, without any penalty."""
        return float(self._solution.loglik)

    @property
    def loglik_null(self) -> float:
        """The log partial likelihood with every coefficient at 0."""
        return float(self._null.loglik)

    @property
    def df(self) -> float:
        """The number of coefficients estimated; under a quadratic penalty, the effective number."""
        return float(self._column_df.sum()) if self._penalised else int(self._estimated.sum())

    @property
    def aic(self) -> float:
        return 2 * self.df - 2 * self.loglik

    @property
    def converged(self) -> bool:
        """Whether a finite optimum was reached."""
        return bool(self._solution.converged)

    @property
    def steps(self) -> int:
        return int(self._solution.steps)

    def tests(self) -> pd.DataFrame:
        """The likelihood-ratio, Wald and score tests that every coefficient is 0.

        The statistics are R's, of which only Wald's uses a robust variance. The other two are then
        not chi-squared, and their p-values have Rao and Scott's correction.
        """
        null, columns = self._null, range(len(self._names))
        statistics = {
            "likelihood_ratio": 2 * (self.loglik - self.loglik_null),
            "wald": self._wald(columns)[0],
            "score": float(null.score @ null.cov @ null.score),
        }
        table = chi_squared_table({name: (value, self.df) for name, value in statistics.items()})
        if self.robust and self.df > 0:
            reference, p = self._joint_reference(columns), len(columns)
            half = inverse_root(np.asarray(self._solution.cov)[:p, :p])
            effects = half @ self._cov[:p, :p] @ half.T  # its eigenvalues are the design effects
            mean = np.trace(effects) / self._estimated.sum()
            share = np.trace(effects) * mean / np.sum(effects**2)
            table["p"] = [
                reference.joint_p(value, self.df)
                if name == "wald"
                else reference.joint_p(share * value / mean, share * self.df)
                for name, value in table["statistic"].items()
            ]
        return table

    def _shown_summary(self) -> list[str | pd.DataFrame]:
        return [self.summary()]

    def _results(
        self,
        penalty: Any = None,
        ratio: str = "hazard",
        likelihood: str = "Log partial likelihood",
        null: str = "null",
    ) -> list[str | pd.DataFrame]:
        """The end of a report: the coefficients, the likelihood and its tests."""
        fitness = f"{likelihood} {self.loglik:.3f}"
        if self._names.empty:
            return [fitness]
        return [
            *([f"Penalty: {penalty}; {self.df:.3g} degrees of freedom."] if penalty else []),
            *self._shown_summary(),
            f"{self._variance_text} Limits are 95% for the {ratio} ratio.",
            f"{fitness} ({null} {self.loglik_null:.3f}), AIC {self.aic:.2f}",
            self.tests(),
            *([_ROBUST_TESTS] if self.robust else []),
        ]
