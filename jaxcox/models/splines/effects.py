"""What fits with smooth terms share: curves of effects, their figures, and the test's refit."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.core.nodes import Expansion
from jaxcox.core.solver import MAX_STEPS
from jaxcox.core.splines import Matrix, Vector
from jaxcox.data.design import Design
from jaxcox.inference.bootstrap import Bootstrap
from jaxcox.inference.effects import effect_table, score_test
from jaxcox.inference.hypotheses import covariance_root
from jaxcox.inference.reml import Smooth, penalty_matrix, strength_doubt
from jaxcox.inference.report import Report
from jaxcox.inference.smoothing import optimise
from jaxcox.models.account import facts
from jaxcox.models.estimation import clusters
from jaxcox.models.likelihood_fit import LikelihoodFit
from jaxcox.models.splines.interpolation import Interpolated, Refining

GRID = 100  # points, over which a band holds


def score_variance(likelihood: Interpolated, coef: Vector, design: Design) -> Matrix:
    """The spread of the score between clusters, or else subjects, or else rows."""
    cluster, copies = clusters(likelihood.sample, design)
    parts = likelihood.scores(coef)
    if cluster is not None:
        parts = np.stack([np.bincount(cluster, part, len(copies)) for part in parts])
    parts /= np.sqrt(copies)
    return np.asarray(parts @ parts.T)


def _inflation(design: Design, fitted_df: float) -> float:
    """Makes up for fitted residuals, which are too small as in any regression.

    Beside the coefficients, the means of the risk sets use 1/m + ... + 1/1, about log m, degrees of
    freedom of m events. Under weights m is Kish's effective number.
    """
    event = design.follow_up.event
    weights, repeats = design.case_weights[event], design.repeats[event]
    events = weights.sum() ** 2 / np.sum(weights**2 / repeats)
    factor = events / max(events - fitted_df - np.log(events), 1)
    return float(factor * (1 + 1 / (design.cluster.size - 1) if design.cluster else 1))


def smoothed_sandwich(
    likelihood: Interpolated, solution: Any, penalty: Matrix, design: Design
) -> Matrix:
    """Like the model-based covariance, it counts the penalty as a prior, which allows for bias."""
    variance = score_variance(likelihood, solution.coef, design) + likelihood.dispersion * penalty
    cov = solution.cov @ variance @ solution.cov
    return np.asarray(cov + cov.T) / 2


class _Restricted(Refining):
    """The likelihood of the coefficients `directions @ coef`, with the `fixed` ones at 0."""

    def __init__(self, start: Interpolated, directions: Matrix, fixed: np.ndarray) -> None:
        super().__init__(start)
        self.directions, self.reach = directions, start.reach * ~fixed

    def expand(self, coef: Vector) -> Expansion:
        at, d = super().expand(self.directions @ coef), self.directions
        return Expansion(at.value, at.gradient @ d, d.T @ at.hessian @ d, at.magnitude @ d)

    def refine(self, cov: Matrix) -> None:
        """The pieces that served the whole fit serve a smoother one."""


class Effects(LikelihoodFit):
    """A subclass supplies the three attributes."""

    _likelihood: Interpolated
    _smooths: dict[str, Smooth]  # by term
    _strengths: Vector

    @property
    def edf(self) -> pd.Series:
        """The effective degrees of freedom of each term."""
        shares = self._column_df
        return pd.Series({term: shares[j].sum() for term, j in self._terms.items()}, name="edf")

    @property
    def smoothing(self) -> pd.Series:
        """The strength of each smooth term's penalty."""
        return pd.Series(self._strengths, list(self._smooths), name="smoothing", copy=True)

    def _wald(self, columns: Sequence[int]) -> tuple[float, Any]:
        """A smoothed term that is tested whole counts with its effective degrees of freedom."""
        statistic, df = super()._wald(columns)
        for term, strength in zip(self._smooths, self._strengths, strict=True):
            if strength and set(own := list(self._terms[term])) <= set(columns):
                df += self.edf[term] - self._estimated[own].sum()
        return statistic, df

    def _biases(self, bootstrap: Bootstrap) -> Matrix:
        """For each replicate, a draw of the bias that the penalty causes if it is the prior.

        Replicates share the fit's bias, so their own spread does not allow for it as `cov` does.
        """
        cov = np.asarray(self._solution.cov)
        penalty = penalty_matrix(list(self._smooths.values()), self._strengths, len(cov))
        root = cov @ covariance_root(self._likelihood.dispersion * penalty)
        random = np.random.default_rng(bootstrap._resampler.seed).spawn(1)[0]
        return random.standard_normal((bootstrap.n, len(cov))) @ root[: len(self._names)].T

    @cached_property
    def _doubt(self) -> Matrix:
        """The covariance of the error that comes from letting REML choose the strengths."""
        solution: Any = self._solution
        doubt, dispersion = np.zeros_like(solution.cov), self._likelihood.dispersion
        sound = (np.diag(solution.cov) > 0) & (solution.diverged == 0)
        for smooth, strength in zip(self._smooths.values(), self._strengths, strict=True):
            if smooth.strength is None and smooth.df is None and sound[smooth.members].all():
                own = np.ix_(smooth.members, smooth.members)
                parts = (
                    solution.coef[smooth.members],
                    solution.cov[own],
                    strength * smooth.matrix[own],
                )
                variance, bias = strength_doubt(*parts, dispersion)
                doubt[own] = variance * (dispersion if self.robust else 1) + bias
        return doubt

    def _curve(
        self, columns: Sequence[int], basis: Matrix, grid: Matrix, level: float, bootstrap: Any
    ) -> dict[str, Vector]:
        """NaN wherever the curve depends on a coefficient without an estimate."""
        coef, draws, few = self._coef[columns], None, None
        unknown = ~self._estimated[columns] | (self._solution.diverged[columns] != 0)
        if bootstrap is not None:
            if not isinstance(bootstrap, Bootstrap) or not bootstrap._estimate.equals(self.coef):
                raise ValueError("`bootstrap` must be the result of this fit's own `bootstrap()`.")
            draws = np.where(self._estimated, bootstrap._draws, 0) + self._biases(bootstrap)
            draws, few = draws[:, columns], bootstrap._resampler.few
            draws = draws[~np.isnan(draws).any(axis=1)]
        grid, cov = grid[~grid[:, unknown].any(axis=1)], self._cov[np.ix_(columns, columns)]
        doubt = self._doubt[np.ix_(columns, columns)]
        reference = self._mixed_reference(basis @ np.eye(len(self._names))[columns])
        table = effect_table(basis, grid, coef, cov, doubt, level, draws, reference, few)
        lost = (np.abs(basis[:, unknown]) > 1e-12).any(axis=1)
        return {name: np.where(lost, np.nan, values) for name, values in table.items()}

    def _departures(self, term: str) -> tuple[Matrix, np.ndarray]:
        """Directions for all coefficients, and a mask of those in which `term` is not simple."""
        raise NotImplementedError

    def _test(self, term: str) -> tuple[float, float]:
        directions, tested = self._departures(term)
        whole, size = self._likelihood, len(tested)
        strengths = np.where([own == term for own in self._smooths], 0, self._strengths)
        penalty = penalty_matrix(list(self._smooths.values()), strengths, size)
        penalty = directions.T @ penalty @ directions
        restricted = _Restricted(whole, directions, tested)
        init = np.asarray(self._solution.coef) * ~self._smooths[term].members * self.converged
        found: Any = optimise(restricted, init, [Smooth(penalty, tested, 1.0)], MAX_STEPS).solution
        variance = found.information
        if self.robust:
            variance = score_variance(whole, directions @ found.coef, self._design)
            variance *= _inflation(self._design, np.sum(found.cov * found.information))
            variance = directions.T @ variance @ directions + (whole.dispersion - 1) * penalty
        score, others = found.score - penalty @ found.coef, np.diag(found.cov) > 0
        tested = np.flatnonzero(tested & (whole.reach > 0))
        return score_test(score, found.information + penalty, variance + penalty, tested, others)

    @cached_property
    def _tests(self) -> pd.DataFrame:
        tests = [self._test(term) for term in self._smooths]
        return pd.DataFrame(tests, list(self._smooths), ["statistic", "p"])

    def _smooth_report(self, kind: str, tables: Sequence[str | pd.DataFrame], test: str) -> Report:
        parts = [
            facts(self._design, self.ties),
            *self.notes,
            *filter(len, tables),
            self._variance_text,
            f"Log partial likelihood {self.loglik:.3f} on {self.df:.4g} degrees of freedom, "
            f"AIC {self.aic:.2f}",
            f"See `effect()`, `plot()` and `{test}()`.",
        ]
        return Report(f"Cox model with {kind}: {self._design.description}", parts)
