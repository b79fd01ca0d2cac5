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
from jaxcox.inference.hypotheses import chi_squared_table
from jaxcox.models.account import Fitted
from jaxcox.models.estimates import Estimates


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

        As in R, only the Wald test uses a robust variance.
        """
        null = self._null
        statistics = {
            "likelihood_ratio": 2 * (self.loglik - self.loglik_null),
            "wald": self._wald(range(len(self._names)))[0],
            "score": float(null.score @ null.cov @ null.score),
        }
        return chi_squared_table({name: (value, self.df) for name, value in statistics.items()})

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
            self.summary(),
            f"Standard errors: {self._variance}. Limits are 95% for the {ratio} ratio.",
            f"{fitness} ({null} {self.loglik_null:.3f}), AIC {self.aic:.2f}",
            self.tests(),
            *(["Of these tests only Wald's uses the robust variance."] if self.robust else []),
        ]
