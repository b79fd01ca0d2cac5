"""What every maximised partial likelihood offers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import chi_squared_table
from jaxcox.models.estimates import Estimates


@dataclass(frozen=True, eq=False, repr=False)
class LikelihoodFit(Estimates):
    """A subclass supplies `_names`, `_null` and `_report`."""

    ties: str
    robust: bool  # whether `se` and `cov` are the sandwich estimates
    notes: tuple[str, ...]  # rows left out, and columns without an estimate
    _variance: str
    _design: Design
    _solution: Solution
    _cov: Any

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
        return float(self._column_df.sum())

    @property
    def aic(self) -> float:
        return 2 * self.df - 2 * self.loglik

    @property
    def n(self) -> int:
        """The number of rows in use, each as often as its count."""
        return self._design.n

    @property
    def n_events(self) -> int:
        return self._design.n_events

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
