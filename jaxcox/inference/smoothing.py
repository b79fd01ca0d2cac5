"""Penalised estimates and the strengths of their penalties, found together.

An expansion of the likelihood is costly and small matrices are not, so this runs on the host. The
first expansions each give new strengths and then a Newton step under them. Later the strengths move
only from near their own optimum, where the slope of the restricted likelihood is exact.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from jaxcox.core.nodes import Expansion
from jaxcox.core.solver import Solution
from jaxcox.core.splines import Matrix, Vector
from jaxcox.inference.reml import HIGHEST, Criterion, Region, Smooth, penalty_matrix

_SMALL = 1e-6  # a step that moves no predictor by more than this is the last
_STALE = 1e-4  # standard errors and df moved, over the root of the events, that renew the tilt
_NEAR = 0.3  # standard errors from the optimum
SINGULAR = 1e-10
_SLIGHT = 0.01  # a change in a log strength after which REML may stop
_STRIDE = 2.0  # the longest change in a log strength, at first
_STRAIGHT = 6.0  # above this log ratio of penalty to information, a fit hardly changes
_PATIENCE = 20  # updates of the strengths
_GUESSES = 3  # of the strengths, far from the optimum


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
        self.likelihood, self.smooths, self.guesses, self.updates = likelihood, smooths, 0, 0
        self.fixed = np.array([smooth.strength is not None for smooth in smooths], bool)
        self.by_reml = np.array([smooth.df is None for smooth in smooths], bool) & ~self.fixed
        self.values = np.array([smooth.strength or 0.0 for smooth in smooths])
        self.lowest = np.array([smooth.lowest for smooth in smooths])
        self.tilt, self.edf = np.zeros((2, len(likelihood.reach)))
        self.moved = np.inf  # since the tilt was found
        # Of the log strengths: the last change, its longest, and the slope foreseen after it.
        self.change, self.foreseen, self.lacking = np.zeros((3, len(smooths)))
        self.limit = np.full(len(smooths), _STRIDE)

    @property
    def stale(self) -> bool:
        return bool(self.by_reml.any() and self.moved > _STALE * np.sqrt(self.likelihood.events))

    @property
    def searching(self) -> bool:
        """Whether REML goes on. Under an old tilt its strengths would only drift."""
        return self.stale or bool(np.any(np.abs(self.change[self.by_reml]) > _SLIGHT))

    def balanced(self, at: Expansion) -> Vector:
        """The strengths at which each penalty is as large as the information that it meets.

        Given strengths stay, but for one so large that rounding would lose that information.
        """
        diagonals = [np.diag(smooth.matrix) for smooth in self.smooths]
        traces = [np.diag(at.hessian) @ (d > 0) / d.sum() if d.any() else 0 for d in diagonals]
        sizes = np.maximum(traces, 1e-300)
        return np.where(self.fixed, np.minimum(self.values, 1e8 * sizes), sizes)

    def _criterion(self, coef: Vector, at: Expansion, free: np.ndarray) -> tuple[Criterion, Vector]:
        """REML's criterion about this expansion, and the present log ratios in it."""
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
        return criterion, np.log(
            np.divide(self.values, base, np.ones_like(base), where=self.values > 0)
        )

    def guess(self, coef: Vector, at: Expansion, free: np.ndarray) -> None:
        """From anywhere, as if the likelihood were quadratic."""
        criterion, old = self._criterion(coef, at, free)
        new = criterion.searched(criterion.matched(old), self.by_reml & (self.guesses < 2))
        anywhere = Region(self.lowest, np.full_like(old, HIGHEST), np.zeros_like(old))
        new = criterion.descend(new, self.by_reml, anywhere)
        self.values, self.guesses = self.values * np.exp(new - old), self.guesses + 1

    def update(self, coef: Vector, at: Expansion, cov: Matrix, free: np.ndarray) -> None:
        """From near the optimum under the present strengths.

        The criterion's curvature leaves out how the information changes with the strengths, which
        counts where events are few. The error of the slope that it foresaw supplies that part.
        """
        edf = np.sum(cov * at.hessian, axis=1)
        self.moved += float(np.abs(edf - self.edf).sum())
        chosen, self.edf = self.by_reml & self.searching, edf
        if self.stale:
            self.tilt, self.moved = self.likelihood.tilt(coef, cov), 0.0
        criterion, old = self._criterion(coef, at, free)
        slope, last = criterion.derivatives(old)[0], self.change
        error = slope - self.foreseen - self.lacking * last
        self.lacking += error * last / (last**2 + last @ last / 100 + 1e-12)
        self.lacking *= (old < _STRAIGHT) | (np.abs(last) < 1)  # a leap tells nothing of its end

        # Where a long tail has no events, the df may only approach a whole number. That will do.
        matched = criterion.matched(old, 0.005 * (self.updates > _PATIENCE))
        # The longest move grows until one overshoots, and from then on can only shrink.
        back = np.where(self.by_reml, -slope, matched - old) * last < 0
        overshot = back & (np.abs(last) > self.limit / 4)
        short = (np.abs(last) > 0.99 * self.limit) & (self.limit >= _STRIDE)
        self.limit = np.where(overshot, self.limit.clip(max=3) / 2, self.limit * (1 + short / 2))
        lowest = np.maximum(np.minimum(old, _STRAIGHT) - self.limit, self.lowest)
        highest = np.where(old + self.limit < _STRAIGHT, old + self.limit, HIGHEST)
        start = np.where(matched == old, old, matched.clip(lowest, highest))
        new = criterion.descend(start, chosen, Region(lowest, highest, self.lacking))
        self.change, self.foreseen = new - old, criterion.derivatives(new)[0]
        self.values, self.updates = self.values * np.exp(self.change), self.updates + 1


def _apart(move: Vector, coef: Vector, reach: Vector, share: float) -> np.ndarray:
    return np.abs(move) * reach > share * (1 + np.abs(coef) * reach)


def optimise(
    likelihood: Likelihood, init: Vector, smooths: Sequence[Smooth], max_steps: int
) -> Optimum:
    """Minimise the likelihood plus the penalties, from `init`."""
    reach, dispersion = likelihood.reach, likelihood.dispersion
    search, size = _Strengths(likelihood, smooths), len(init)

    def informed(at: Expansion, penalty: Matrix, among: np.ndarray) -> np.ndarray:
        floor = SINGULAR * at.magnitude + 1e-14 * np.diag(penalty)
        return independent(at.hessian + penalty, np.where(among, floor.clip(0), np.inf))

    def newton(coef: Vector, at: Expansion) -> tuple[Matrix, Matrix, Vector, float]:
        penalty = penalty_matrix(smooths, search.values, size)
        cov = inverse_within(at.hessian + penalty, informed(at, penalty, free))
        step = -cov @ (slope := at.gradient + penalty @ coef)
        return penalty, cov, step, float(np.sqrt(abs(step @ slope) / dispersion))

    at = likelihood.expand(coef := np.where(reach > 0, init, 0))
    search.values = search.balanced(at)
    free = informed(at, penalty_matrix(smooths, search.values, size), reach > 0)
    if coef[~free].any():
        at = likelihood.expand(coef := coef * free)
    choosing = free.any() and not search.fixed.all()
    steps, before, settled, lost = 0, np.inf, False, np.zeros(size, bool)
    cov, step, start, checked = np.zeros((size, size)), np.zeros(size), (coef, at.value), None
    while np.isfinite(at.value):
        if choosing and search.guesses < _GUESSES:
            search.guess(coef, at, free)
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
        if choosing and distance < _NEAR:
            search.update(coef, at, cov, free)
            penalty, cov, step, distance = newton(coef, at)
        search.moved += distance
        # On the way to infinity the steps gain nothing, and yet do not shrink.
        stalled = before / 3 < distance < 2e-5
        small = stalled or max(np.abs(step) * reach) <= _SMALL
        settled = small and not (choosing and search.searching)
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
