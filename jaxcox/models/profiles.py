"""Fits with some coefficients held fixed: profile intervals and nested models."""

from collections.abc import Callable, Mapping

import numpy as np
from jaxtyping import Float

from jaxcox.core.solver import Solution
from jaxcox.models.estimation import estimate_columns
from jaxcox.models.sample import Sample

_FARTHEST = 300.0  # a limit that moves the predictor by more than this is infinite


def restricted_loglik(sample: Sample, fixed: Mapping[int, float]) -> float:
    """The largest log-likelihood, less any ridge, with the `fixed` columns' coefficients given."""
    columns, _, offset, penalty = sample.problem
    coef, free = np.zeros(len(columns)), np.ones(len(columns), bool)
    coef[list(fixed)], free[list(fixed)] = list(fixed.values()), False
    held = np.flatnonzero(coef)
    solution = estimate_columns(sample.changed(offset=offset + coef[held] @ columns[held]), free)
    coef += solution.coef
    return float(solution.loglik - coef @ penalty @ coef / 2)


def profile_limit(
    loglik: Callable[[float], float], best: float, coef: float, step: float, reach: float, z: float
) -> float:
    """Where `loglik` has fallen z^2 / 2 from `best`, going from `coef` the way of `step`.

    `reach` is how far a change of 1 in the coefficient can move the predictor.
    """
    from scipy import optimize  # slow to import

    def excess(value: float) -> float:
        # The root of the deviance is nearly linear, so the search takes few fits.
        return float(np.sqrt(max(2 * (best - loglik(value)), 0))) - z

    step = np.copysign(min(abs(step), 4 / reach), step)
    near = coef
    while excess(far := near + step) < 0:
        if abs(far - coef) * reach > _FARTHEST:
            return np.copysign(np.inf, step)
        near, step = far, 2 * step
    return float(optimize.brentq(excess, near, far, xtol=1e-9 * abs(step)))


def along(
    sample: Sample, solution: Solution, weights: Float[np.ndarray, " p"]
) -> tuple[Sample, Solution, int]:
    """The same model in coordinates where coefficient j is `weights @ coef`; and that j."""
    columns, _, _, penalty = sample.problem
    j = int(
        np.argmax(np.abs(weights) * np.sqrt(np.diag(solution.cov)[: len(weights)].clip(1e-300)))
    )
    forward = np.eye(len(columns))
    forward[j, : len(weights)] = weights
    if np.array_equal(forward, np.eye(len(columns))):
        return sample, solution, j
    back = np.linalg.inv(forward)
    moved = sample.changed(columns=back.T @ columns, penalty=back.T @ penalty @ back)
    return moved, solution._replace(coef=forward @ solution.coef), j  # type: ignore[arg-type]
