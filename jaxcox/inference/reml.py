"""How strongly to smooth, given a likelihood to second order: by REML, or to a set df."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcox.core.splines import Matrix, Vector

HIGHEST = 12.0  # at this log ratio of penalty to information a smooth is as good as straight


class Smooth(NamedTuple):
    """The penalty of one term. With neither `strength` nor `df`, REML chooses."""

    matrix: Float[np.ndarray, "q q"]  # at a strength of 1
    members: np.ndarray  # a mask of the term's coefficients
    strength: float | None = None
    df: float | None = None
    lowest: float = -8.0  # log ratio of penalty to information


def penalty_matrix(smooths: Sequence[Smooth], strengths: Vector, size: int) -> Matrix:
    parts = (strength * smooth.matrix for smooth, strength in zip(smooths, strengths, strict=True))
    return sum(parts, np.zeros((size, size)))


class Region(NamedTuple):
    """Where a `Criterion` is trusted, and the curvature that it was found to lack there."""

    lowest: Vector
    highest: Vector
    curvature: Vector


@dataclass(frozen=True)
class Criterion:
    """Minus the log restricted likelihood, as a function of the log ratios of the penalties.

    The likelihood is taken as quadratic about `coef`, and log det(H + S) as changing by `tilt`
    with the coefficients. Where `coef` is the optimum itself, the slope is exactly REML's.
    """

    coef: Vector
    gradient: Vector
    hessian: Matrix
    tilt: Vector
    penalties: Float[np.ndarray, "smooths q q"]  # at a log ratio of 0
    smooths: Sequence[Smooth]

    @cached_property
    def _ranks(self) -> Vector:
        return np.asarray(np.linalg.matrix_rank(self.penalties, hermitian=True))

    def _parts(self, ratios: Vector) -> tuple[np.ndarray, Matrix]:
        parts = np.exp(ratios)[:, None, None] * self.penalties
        return parts, parts.sum(axis=0)

    def value(self, ratios: Vector) -> float:
        penalty = self._parts(ratios)[1]
        pull, total = penalty @ self.coef, self.hessian + penalty
        step = -np.linalg.solve(total, self.gradient + pull)
        fit = self.coef @ pull + step @ (self.gradient + pull + self.tilt)
        return float(fit + np.linalg.slogdet(total)[1] - self._ranks @ ratios) / 2

    def derivatives(self, ratios: Vector) -> tuple[Vector, Matrix]:
        parts, penalty = self._parts(ratios)
        cov = np.linalg.inv(self.hessian + penalty)
        coef = self.coef - cov @ (self.gradient + penalty @ self.coef)
        shares, pulls, lean = cov @ parts, parts @ coef, cov @ self.tilt
        own = pulls @ (coef - lean) + np.trace(shares, axis1=1, axis2=2)
        cross = (parts @ lean - pulls) @ cov @ pulls.T
        curvature = np.diag(own) + cross + cross.T - np.einsum("jab,kba->jk", shares, shares)
        return (own - self._ranks) / 2, curvature / 2

    def _search(self, ratios: Vector, j: int) -> Vector:
        """The best of a grid along one axis, since the criterion may have two minima."""
        trials = np.tile(ratios, (12, 1))
        trials[1:, j] = np.linspace(self.smooths[j].lowest, HIGHEST, 11)
        return min(trials, key=self.value)

    def descend(self, start: Vector, chosen: np.ndarray, region: Region) -> Vector:
        """The nearest minimum along the `chosen` axes."""
        (lowest, highest, extra), ratios, value = region, start, self.value(start)
        for _ in range(50 * chosen.any()):
            slope, curvature = self.derivatives(ratios)
            slope, curvature = slope + extra * (ratios - start), curvature + np.diag(extra)
            moving = chosen & np.where(slope > 0, ratios > lowest, ratios < highest)
            sizes, axes = np.linalg.eigh(curvature[np.ix_(moving, moving)])
            step = np.zeros_like(ratios)
            step[moving] = -axes @ (slope[moving] @ axes / np.abs(sizes).clip(1e-10)).clip(-3, 3)
            while np.abs(step).max() > 1e-7:
                trial = np.where(moving, (ratios + step).clip(lowest, highest), ratios)
                found = self.value(trial) + extra @ (trial - start) ** 2 / 2
                if found <= value + 1e-8:
                    break
                step /= 4
            else:
                break
            ratios, value = trial, found
            if np.abs(step).max() < 1e-4:
                break
        return ratios

    def _excess_df(self, ratios: Vector, smooth: Smooth) -> float:
        shares = np.linalg.solve(self.hessian + self._parts(ratios)[1], self.hessian)
        return float(np.diag(shares)[smooth.members].sum() - smooth.df)

    def _match(self, ratios: Vector, j: int) -> Vector:
        """Bisect for the ratio at which term j has its df."""
        smooth, ratios = self.smooths[j], ratios.copy()
        low, high = smooth.lowest, HIGHEST
        while high - low > 1e-9:
            ratios[j] = (low + high) / 2
            rough = self._excess_df(ratios, smooth) > 0
            low, high = (ratios[j], high) if rough else (low, ratios[j])
        return ratios

    def matched(self, ratios: Vector, tolerance: float = 0) -> Vector:
        """With new ratios for the terms that miss their set df."""
        for j, smooth in enumerate(self.smooths):
            if smooth.df is not None and abs(self._excess_df(ratios, smooth)) > tolerance:
                ratios = self._match(ratios, j)
        return ratios

    def searched(self, ratios: Vector, chosen: np.ndarray) -> Vector:
        for j in np.flatnonzero(chosen):
            ratios = self._search(ratios, int(j))
        return ratios


def strength_doubt(
    coef: Vector, cov: Matrix, penalty: Matrix, dispersion: float
) -> tuple[Matrix, Matrix]:
    """How much more variance, and how much squared bias, one term has if its strength is unknown.

    REML often takes a curve for a line. So fits under other strengths are averaged, with the
    restricted likelihood as their weight, and a prior of exp(-2 df) on their degrees of freedom.
    """
    scale = np.sqrt(np.diag(cov))
    root = scale[:, None] * np.linalg.cholesky(
        cov / np.outer(scale, scale) + 1e-14 * np.eye(len(cov))
    )
    # On these axes the coefficients are independent. The penalty has a share of each precision.
    shares, axes = np.linalg.eigh(root.T @ penalty @ root)
    axes, shares = root @ axes, np.where(shares > 1e-9, shares.clip(max=1 - 1e-13), 0)
    own, ratios = np.linalg.solve(axes, coef), np.exp(np.linspace(-30, 15, 181))
    variances = 1 / (1 - shares + np.outer(ratios, shares))
    fitness = variances @ own**2 / dispersion + np.log(variances).sum(axis=1)
    fitness += np.count_nonzero(shares) * np.log(ratios)
    df = variances @ (1 - shares)
    weights = np.exp((fitness - fitness.max()) / 2 - 2 * df) * np.abs(np.gradient(df))
    weights /= weights.sum() or 1
    moves = (variances - 1) * own @ axes.T
    return axes * (weights @ variances - 1).clip(0) @ axes.T, moves.T * weights @ moves
