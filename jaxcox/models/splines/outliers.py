"""The search for time-varying effects where a column has values far beyond its usual spread.

Such a row has no risk while the effect has one sign, and all of it with the other. So it is a wall,
along which Newton's steps only creep. As in an interior-point method, the wall is then made steep
by stages: the values are pulled in, and let out tenfold from each optimum to the next.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcox.core.compiled import aligned_copy
from jaxcox.core.nodes import Expansion
from jaxcox.core.splines import Matrix, Vector
from jaxcox.inference.reml import Smooth, penalty_matrix
from jaxcox.inference.smoothing import Optimum, optimise
from jaxcox.models.splines.interpolation import Interpolated, Refining

NEAREST = 30  # usual spreads
_EXTREME = 300
_FEW_STEPS = 10


def _usual_spread(likelihood: Interpolated) -> Vector:
    """Of each centred column; infinite for one that is nearly always at its centre."""
    sample = likelihood.sample
    some = sample.problem.columns[:, sample.padding :: len(sample.order) // 4096 + 1]
    spread = np.quantile(np.abs(some), 0.9, axis=1)
    return np.where(spread > 0, spread, np.inf)


def extremes(likelihood: Interpolated) -> Vector:
    """For each coefficient, how many usual spreads its column reaches, or 0 if those are few."""
    spreads = likelihood.reach / _usual_spread(likelihood)[likelihood.layout.owner]
    return spreads * (spreads > _EXTREME)


def pulled_in(likelihood: Interpolated, spreads: float) -> Interpolated:
    bound, sample = spreads * _usual_spread(likelihood), likelihood.sample
    columns = aligned_copy(np.clip(sample.problem.columns, -bound[:, None], bound[:, None]))
    reach = np.minimum(likelihood.reach, bound[likelihood.layout.owner])
    return replace(likelihood, sample=sample.changed(columns=columns), reach=reach)


class _Unaliased(Refining):
    """For columns known to be sound, though an outlier's square dwarfs their information."""

    def expand(self, coef: Vector) -> Expansion:
        return self._trusted(super().expand(coef))

    def refine(self, cov: Matrix) -> Expansion | None:
        finer = super().refine(cov)
        return None if finer is None else self._trusted(finer)

    @staticmethod
    def _trusted(at: Expansion) -> Expansion:
        """Lower the floor under which a pivot counts as 0 to about its rounding error."""
        return at._replace(magnitude=at.magnitude * 1e-5)


def _by_stages(
    likelihood: Interpolated, smooths: Sequence[Smooth], max_steps: int
) -> tuple[Interpolated, Optimum]:
    """REML's Laplace approximation fails at a wall, so the first stage chooses the strengths."""
    stages = NEAREST * 10.0 ** np.arange(np.log10(extremes(likelihood).max() / NEAREST / 3))
    coef, kind = np.zeros_like(likelihood.reach), Refining
    for spreads in (*stages, np.inf):
        refining = kind(pulled_in(likelihood, spreads))
        solution, strengths = found = optimise(refining, coef, smooths, max_steps)
        if kind is Refining:  # it also settles which coefficients are aliased
            likelihood = replace(likelihood, reach=likelihood.reach * ~solution.aliased)
        coef, kind = np.where(solution.diverged, 0, solution.coef), _Unaliased
        likelihood = replace(likelihood, runs=refining.current.runs)
        smooths = [s._replace(strength=value) for s, value in zip(smooths, strengths, strict=True)]
    return refining.current, found


def optimise_past_outliers(
    likelihood: Interpolated, start: Vector, smooths: Sequence[Smooth], max_steps: int
) -> tuple[Interpolated, Optimum]:
    """The refined likelihood and its optimum, by stages if direct steps do not reach it."""
    refining, sample = Refining(likelihood), likelihood.sample
    if not extremes(likelihood).any():
        found = optimise(refining, start, smooths, max_steps)
        return refining.current, found
    near = Refining(pulled_in(likelihood, NEAREST))
    aliased = optimise(near, np.zeros_like(start), smooths, 0).solution.aliased

    def checked(found: Optimum) -> Optimum:
        """Beside an outlier sound columns can seem aliased. Without them it is no optimum."""
        solution = found.solution
        converged = solution.converged & ~(solution.aliased & ~aliased).any()
        return found._replace(solution=solution._replace(converged=converged))

    # An outlier with an event pins its effect from both sides, and there direct steps do better.
    failing = np.abs(sample.problem.columns[:, sample.risk.event]).max(axis=1)
    pinned = np.any(failing > _EXTREME * _usual_spread(likelihood))
    steps = max_steps if pinned else min(max_steps, _FEW_STEPS)
    direct = checked(optimise(refining, start, smooths, steps))
    if direct.solution.converged or max_steps <= _FEW_STEPS:
        return refining.current, direct
    refined, staged = _by_stages(likelihood, smooths, max_steps)
    staged, penalty = checked(staged), penalty_matrix(smooths, staged.strengths, len(start))

    def penalised(found: Optimum) -> float:
        coef = np.asarray(found.solution.coef)
        return float(found.solution.loglik - coef @ penalty @ coef / 2)

    if staged.solution.converged or penalised(staged) > penalised(direct):
        return refined, staged
    return refining.current, direct
