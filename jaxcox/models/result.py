"""The result of `fit`."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.core.solver import Solution
from jaxcox.data.columns import Mask, counted
from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import chi_squared_table, coefficient_table, wald_statistic
from jaxcox.inference.report import Report
from jaxcox.models.estimation import estimate
from jaxcox.models.sample import Sample


def on_index(
    values: Float[np.ndarray, " rows"], kept: Mask, index: pd.Index, name: str
) -> pd.Series:
    """Values of the rows in use, on the caller's index, with NaN for the others."""
    full = np.full(len(kept), np.nan)
    full[kept] = values
    return pd.Series(full, index=index, name=name)


@dataclass(frozen=True, eq=False, repr=False)
class CoxFit:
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

    def _square(self, cov: Any) -> pd.DataFrame:
        known, names = self._estimated, self._names
        values = np.where(np.outer(known, known), cov[: len(names), : len(names)], np.nan)
        return pd.DataFrame(values, index=names, columns=names)

    @cached_property
    def _null(self) -> Solution:
        return estimate(self._sample, self._design, max_steps=0)

    @property
    def coef(self) -> pd.Series:
        """Log hazard ratios; NaN for an aliased column."""
        return pd.Series(np.where(self._estimated, self._coef, np.nan), self._names, name="coef")

    @property
    def se(self) -> pd.Series:
        variance = np.diag(self._cov)[: len(self._estimated)].clip(0)
        lost = (variance == 0) & (np.asarray(self._solution.diverged)[: len(variance)] != 0)
        se = np.select([~self._estimated, lost], [np.nan, np.inf], np.sqrt(variance))
        return pd.Series(se, self._names, name="se")

    @property
    def cov(self) -> pd.DataFrame:
        return self._square(self._cov)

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

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a column: coef, se, z, p, and hazard_ratio with its lower and upper limit."""
        return coefficient_table(self.coef, self.se, level)

    def tests(self) -> pd.DataFrame:
        """The likelihood-ratio, Wald and score tests that every coefficient is 0.

        As in R, only the Wald test uses a robust variance.
        """
        known, null = np.flatnonzero(self._estimated), self._null
        statistics = {
            "likelihood_ratio": 2 * (self.loglik - self.loglik_null),
            "wald": wald_statistic(self._coef[known], self._cov[np.ix_(known, known)]),
            "score": float(null.score @ null.cov @ null.score),
        }
        return chi_squared_table({name: (value, self.df) for name, value in statistics.items()})

    def predict(self, new: Any = None, *, offset: Any = None) -> pd.Series:
        """The linear predictor x'coef + offset, not centred, on the index of `new`.

        Args:
            new: Rows in the form that `fit` was given; by default, the training rows. A row that
                misses a value gets NaN.
            offset: The new rows' offset, if `fit` was given its own as an array.
        """
        if new is not None:
            rows = self._design.encoder.encode(new, offset=offset)
            eta, first = rows.offset, 0
            for block in rows.blocks:
                eta = eta + block @ self._coef[first : first + block.shape[1]]
                first += block.shape[1]
            return on_index(eta, rows.kept, rows.index, "linear_predictor")
        if offset is not None:
            raise ValueError("`offset=` is for new rows. Pass those too.")
        design, sample = self._design, self._sample
        arranged = self._solution.coef @ sample.problem.columns + sample.problem.offset
        eta = np.empty(len(design.follow_up.event))
        eta[sample.order[sample.padding :]] = (
            arranged[sample.padding :] + sample.centre @ self._coef
        )
        return on_index(eta, design.kept, design.index, "linear_predictor")

    def _report(self) -> Report:
        design = self._design
        size = f"{counted(self.n, 'row')}, {counted(self.n_events, 'event')}"
        if design.id:
            size += f", {counted(len(design.id.labels), 'subject')}"
        if strata := design.encoder.strata:
            by = ", ".join(factor.expression.label for factor in strata.factors)
            size += f", {len(strata.levels):,} strata of {by}"
        facts = [size, f"{self.ties.capitalize()} ties"]
        for fact, applies in (
            ("weighted", design.weights is not None),
            ("rows repeated by their counts", design.counts is not None),
            ("with an offset", design.offset is not None),
            ("durations read as days", design.follow_up.in_days),
        ):
            facts += [fact] if applies else []
        parts: list[str | pd.DataFrame] = ["; ".join(facts), *self.notes]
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

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()
