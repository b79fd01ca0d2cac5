"""The search for time-varying effects where a column has values far beyond its usual spread.

Such a row has no risk while the effect has one sign, and all of it with the other. So it is a wall,
along which Newton's steps only creep. As in an interior-point method, the wall is then made steep
by stages: the values are pulled in, and let out tenfold from each optimum to the next.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jaxcox.core.compiled import aligned_copy
from jaxcox.core.splines import Vector
from jaxcox.inference.reml import Smooth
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


def _by_stages(
    likelihood: Interpolated, smooths: Sequence[Smooth], max_steps: int
) -> tuple[Interpolated, Optimum]:
    """REML's Laplace approximation fails at a wall, so the first stage chooses the strengths."""
    stages = NEAREST * 10.0 ** np.arange(np.log10(extremes(likelihood).max() / NEAREST / 3))
    coef, runs = np.zeros_like(likelihood.reach), likelihood.runs
    for spreads in (*stages, np.inf):
        refining = Refining(replace(pulled_in(likelihood, spreads), runs=runs))
        solution, strengths = found = optimise(refining, coef, smooths, max_steps)
        coef, runs = np.where(solution.diverged, 0, solution.coef), refining.current.runs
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
    # An outlier with an event pins its effect from both sides, and there direct steps do better.
    failing = np.abs(sample.problem.columns[:, sample.risk.event]).max(axis=1)
    pinned = np.any(failing > _EXTREME * _usual_spread(likelihood))
    direct = optimise(refining, start, smooths, max_steps if pinned else min(max_steps, _FEW_STEPS))
    if not direct.solution.converged and max_steps > _FEW_STEPS:
        refined, staged = _by_stages(likelihood, smooths, max_steps)
        # A stage that starts inside a wall takes sound columns for aliased ones.
        if np.array_equal(staged.solution.aliased, direct.solution.aliased):
            return refined, staged
    return refining.current, direct
