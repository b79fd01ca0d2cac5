"""Penalised estimates and the strengths of their penalties, found together.

An expansion of the likelihood is costly and small matrices are not, so this runs on the host: each
expansion gives new strengths and then a Newton step under them.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxcox.core.nodes import Expansion
from jaxcox.core.solver import Solution
from jaxcox.core.splines import Matrix, Vector
from jaxcox.inference.reml import Criterion, Smooth, penalty_matrix

_SMALL = 1e-6  # a step that moves no predictor by more than this is the last
_STALE = 1e-4  # standard errors and df moved, over the root of the events, that renew the tilt
_NEAR = 0.3  # standard errors from the optimum
_SINGULAR = 1e-10


class Likelihood(Protocol):
    reach: Vector  # how far each coefficient can move the predictor; 0 for one that is to stay 0
    dispersion: float  # the score's variance over the information, which sampling weights inflate
    events: int
    accurate: bool  # whether `refine` last reached its tolerance

    def refine(self, cov: Matrix) -> Expansion | None:
        """If the latest expansion's error matters beside `cov`, lower it and expand again."""

    def expand(self, coef: Vector) -> Expansion: ...

    def tilt(self, coef: Vector, cov: Matrix) -> Vector:
        """The gradient of trace(cov x Hessian)."""


class Optimum(NamedTuple):
    solution: Solution
    strengths: Vector


def independent(matrix: Matrix, floor: Vector) -> np.ndarray:
    """Which columns have a pivot above `floor`, given those before them that have."""
    rest, kept = matrix.copy(), np.zeros(len(matrix), bool)
    for j in range(len(matrix)):
        if rest[j, j] > floor[j]:
            kept[j] = True
            rest[j:, j:] -= np.outer(rest[j, j:], rest[j, j:] / rest[j, j])
    return kept


def inverse_within(matrix: Matrix, kept: np.ndarray) -> Matrix:
    """The inverse of some rows and columns, with zeros for the others."""
    block, inverse = np.ix_(kept, kept), np.zeros_like(matrix)
    scales = np.outer(*[np.diag(matrix)[kept] ** -0.5] * 2)
    inverse[block] = np.linalg.inv(matrix[block] * scales) * scales
    return (inverse + inverse.T) / 2


class _Strengths:
    """The search for the strengths, from one expansion to the next."""

    def __init__(self, likelihood: Likelihood, smooths: Sequence[Smooth]) -> None:
        self.likelihood, self.smooths, self.searches = likelihood, smooths, 2
        self.fixed = np.array([smooth.strength is not None for smooth in smooths], bool)
        self.values = np.array([smooth.strength or 0.0 for smooth in smooths])
        self.tilt, self.edf = np.zeros((2, len(likelihood.reach)))
        self.by_reml = any(smooth.strength is None and smooth.df is None for smooth in smooths)
        self.moved = np.inf if self.by_reml else 0.0  # since the tilt was found
        self.change, self.limit = np.zeros(len(smooths)), np.full(len(smooths), np.inf)

    @property
    def stale(self) -> bool:
        return bool(self.moved > _STALE * np.sqrt(self.likelihood.events))

    def balanced(self, at: Expansion) -> Vector:
        """The strengths at which each penalty is as large as the information that it meets.

        Given strengths stay, but for one so large that rounding would lose that information.
        """
        diagonals = [np.diag(smooth.matrix) for smooth in self.smooths]
        traces = [np.diag(at.hessian) @ (d > 0) / d.sum() if d.any() else 0 for d in diagonals]
        sizes = np.maximum(traces, 1e-300)
        return np.where(self.fixed, np.minimum(self.values, 1e8 * sizes), sizes)

    def update(self, coef: Vector, at: Expansion, free: np.ndarray) -> None:
        if self.fixed.all() or not free.any():
            return
        base, dispersion = self.balanced(at), self.likelihood.dispersion
        block, scale = np.ix_(free, free), np.sqrt(at.magnitude[free].clip(0) / dispersion)
        scale = np.maximum(scale, 1e-3 * self.likelihood.reach[free])
        scales = np.outer(scale, scale) * dispersion
        # Rounding and interpolation can leave the information slightly negative.
        sizes, axes = np.linalg.eigh(at.hessian[block] / scales)
        penalties = np.stack([s.matrix[block] for s in self.smooths]) * base[:, None, None] / scales
        criterion = Criterion(
            coef[free] * scale,
            at.gradient[free] / scale / dispersion,
            axes * sizes.clip(1e-14) @ axes.T,
            self.tilt[free] / scale,
            penalties,
            [smooth._replace(members=smooth.members[free]) for smooth in self.smooths],
        )
        old = np.log(np.divide(self.values, base, np.ones_like(base), where=self.values > 0))
        change = criterion.best(old, self.searches > 0) - old
        # With few events the strengths can swing to and fro, so each full swing halves the next.
        swung = (change * self.change < 0) & (np.abs(change) > np.abs(self.change) / 2)
        if self.searches < -4:
            self.limit = np.where(swung, np.abs(self.change) / 2, 1.2 * self.limit)
        self.change, self.searches = change.clip(-self.limit, self.limit), self.searches - 1
        self.values = base * np.exp(old + self.change)

    def renew_tilt(self, coef: Vector, at: Expansion, cov: Matrix, distance: float) -> bool:
        """Find the tilt if it is stale and the step ahead, of length `distance`, is short."""
        edf = np.sum(cov * at.hessian, axis=1)
        self.moved += float(np.abs(edf - self.edf).sum()) * self.by_reml
        self.edf = edf
        if renewed := self.stale and distance < _NEAR:
            self.tilt, self.moved = self.likelihood.tilt(coef, cov), 0.0
        return renewed


def _apart(move: Vector, coef: Vector, reach: Vector, share: float) -> np.ndarray:
    return np.abs(move) * reach > share * (1 + np.abs(coef) * reach)


def optimise(
    likelihood: Likelihood, init: Vector, smooths: Sequence[Smooth], max_steps: int
) -> Optimum:
    """Minimise the likelihood plus the penalties, from `init`."""
    reach, dispersion = likelihood.reach, likelihood.dispersion
    search, size = _Strengths(likelihood, smooths), len(init)

    def informed(at: Expansion, penalty: Matrix, among: np.ndarray) -> np.ndarray:
        floor = _SINGULAR * at.magnitude + 1e-14 * np.diag(penalty)
        return independent(at.hessian + penalty, np.where(among, floor.clip(0), np.inf))

    def newton(coef: Vector, at: Expansion) -> tuple[Matrix, Matrix, Vector, float]:
        search.update(coef, at, free)
        penalty = penalty_matrix(smooths, search.values, size)
        cov = inverse_within(at.hessian + penalty, informed(at, penalty, free))
        step = -cov @ (slope := at.gradient + penalty @ coef)
        return penalty, cov, step, float(np.sqrt(abs(step @ slope) / dispersion))

    at = likelihood.expand(coef := np.where(reach > 0, init, 0))
    search.values = search.balanced(at)
    free = informed(at, penalty_matrix(smooths, search.values, size), reach > 0)
    if coef[~free].any():
        at = likelihood.expand(coef := coef * free)
    steps, before, settled, lost = 0, np.inf, False, np.zeros(size, bool)
    cov, step, start, checked = np.zeros((size, size)), np.zeros(size), (coef, at.value), None
    while np.isfinite(at.value):
        penalty, cov, step, distance = newton(coef, at)
        lost = free & (np.diag(cov) <= 0)
        due = distance < _NEAR or lost.any() or steps % 8 == 7
        if due and (checked is None or _apart(coef - checked, coef, reach, 0.1).any()):
            checked = coef
            if (finer := likelihood.refine(cov)) is not None:
                # Steps can be lured far away by the error itself.
                lured = not finer.value <= start[1] + dispersion * (10 + size)
                at = likelihood.expand(coef := start[0]) if lured else finer
                continue
        if lost.any():
            break
        if search.renew_tilt(coef, at, cov, distance):
            penalty, cov, step, distance = newton(coef, at)
        search.moved += distance * search.by_reml
        # On the way to infinity the steps gain nothing, and yet do not shrink.
        stalled = before / 3 < distance < 2e-5
        settled = not search.stale and (stalled or max(np.abs(step) * reach) <= _SMALL)
        if settled or steps >= max_steps:
            break
        value = at.value + coef @ penalty @ coef / 2
        slack = 1e-12 * (abs(value) + np.abs(coef) @ np.abs(penalty) @ np.abs(coef))
        move = step / np.max(np.abs(step) * reach / (5 + np.abs(coef) * reach), initial=1)
        while steps < max_steps:
            trial, steps, move = coef + move, steps + 1, move / 4
            there = likelihood.expand(trial)
            if there.value + trial @ penalty @ trial / 2 <= value + slack:
                coef, at, before = trial, there, distance
                break

    running = lost | settled & _apart(step, coef, reach, 1e-3)
    converged = bool(settled and likelihood.accurate and not running.any())
    last = step * converged
    gradient = at.gradient + at.hessian @ last
    loglik = -(at.value + (at.gradient + gradient) @ last / 2)
    diverged = np.sign(np.where(lost, coef, step)).astype(int) * running
    fields = coef + last, at.hessian, cov, -gradient, loglik, steps, converged, ~free, diverged
    return Optimum(Solution(*fields), search.values)  # type: ignore[arg-type]
