"""The result of `fit`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block
from jaxcox.inference.hazards import Values
from jaxcox.inference.hypotheses import (
    chi_squared_table,
    covariance_root,
)
from jaxcox.inference.report import Report
from jaxcox.models.account import facts
from jaxcox.models.estimates import Estimates
from jaxcox.models.estimation import estimate
from jaxcox.models.prediction import RiskModel, linear_score
from jaxcox.models.sample import Sample


@dataclass(frozen=True, eq=False, repr=False)
class CoxFit(Estimates, RiskModel):
    """A fitted Cox model. It is immutable: every table that it gives is a fresh copy."""

    ties: str
    robust: bool  # whether `se` and `cov` are the sandwich estimates
    notes: tuple[str, ...]  # rows left out, and columns without an estimate
    _variance: str
    _design: Design
    _sample: Sample
    _solution: Solution
    _cov: Any

    @property
    def _names(self) -> pd.Index:
        return pd.Index(self._design.encoder.names, dtype=object)

    @property
    def _estimated(self) -> Bool[np.ndarray, " p"]:
        return ~np.asarray(self._solution.aliased)[: len(self._design.encoder.names)]

    @property
    def _coef(self) -> Float[np.ndarray, " p"]:
        """With 0 for an aliased column."""
        return np.asarray(self._solution.coef)[: len(self._design.encoder.names)]

    @property
    def _terms(self) -> Mapping[Any, Sequence[int]]:
        return self._design.encoder.positions

    @property
    def _eta(self) -> Values:
        problem = self._sample.problem
        return np.asarray(self._solution.coef @ problem.columns + problem.offset)

    @property
    def _origin(self) -> float:
        return float(self._sample.centre @ self._coef)

    def _score(self, blocks: Sequence[Block]) -> Values:
        return linear_score(blocks, self._coef)

    @cached_property
    def _root(self) -> Float[np.ndarray, "p p"]:
        p = len(self._coef)
        return covariance_root(self._cov[:p, :p])

    @cached_property
    def _null(self) -> Solution:
        return estimate(self._sample, self._design, max_steps=0)

    @property
    def naive_cov(self) -> pd.DataFrame:
        """The inverse information, whether or not the fit is robust."""
        return self._square(self._solution.cov)

    @property
    def loglik(self) -> float:
        return float(self._solution.loglik)

    @property
    def loglik_null(self) -> float:
        """The log partial likelihood with every coefficient at 0."""
        return float(self._null.loglik)

    @property
    def df(self) -> int:
        """The number of coefficients estimated."""
        return int(self._estimated.sum())

    @property
    def aic(self) -> float:
        return 2 * self.df - 2 * self.loglik

    @property
    def n(self) -> int:
        """The number of rows in use, each as often as its count."""
        return self._design.total()

    @property
    def n_events(self) -> int:
        return self._design.total(self._design.follow_up.event)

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
            "wald": self._wald(range(len(self._coef)))[0],
            "score": float(null.score @ null.cov @ null.score),
        }
        return chi_squared_table({name: (value, self.df) for name, value in statistics.items()})

    def _report(self) -> Report:
        design = self._design
        parts: list[str | pd.DataFrame] = [facts(design, self.ties), *self.notes]
        fitness = f"Log partial likelihood {self.loglik:.3f}"
        if not design.encoder.names:
            return Report(f"Cox model: {design.description}", [*parts, fitness])
        parts += [
            self.summary(),
            f"Standard errors: {self._variance}. Limits are 95% for the hazard ratio.",
            f"{fitness} (null {self.loglik_null:.3f}), AIC {self.aic:.2f}",
            self.tests(),
        ]
        if self.robust:
            parts.append("Of these tests only Wald's uses the robust variance.")
        return Report(f"Cox model: {design.description}", parts)
