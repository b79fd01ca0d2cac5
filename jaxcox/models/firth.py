"""Firth's fit: its estimate, its robust variance and its replicates."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxcox.core.firth import solve_firth
from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.data.design import Design
from jaxcox.devices import batched
from jaxcox.inference.few_clusters import working_model
from jaxcox.inference.hypotheses import covariance_inverse
from jaxcox.models.estimation import evaluate_at
from jaxcox.models.refit import arranged_weights
from jaxcox.models.sample import Sample


def weight_unit(design: Design, robust: bool) -> float:
    """The weight of one subject. The penalty is worth about half an event, whatever that weighs.

    Without a robust variance the weights are frequencies.
    """
    if design.weights is None or not robust:
        return 1.0
    return float(np.average(design.weights, weights=design.repeats))


def in_subjects(sample: Sample, unit: float) -> Sample:
    return sample if unit == 1 else sample.changed(weights=sample.problem.weights / unit)


def firth_optimum(
    sample: Sample, start: Solution, fixed: dict[int, float], max_steps: int
) -> Solution:
    """From `start`, with some coefficients `fixed`. Its `loglik` includes the penalty."""
    known, init = ~np.asarray(start.aliased), np.array(start.coef)
    free = known.copy()
    free[list(fixed)], init[list(fixed)] = False, list(fixed.values())
    return sample.search(solve_firth, known, free, init, max_steps=max_steps)


def estimate_firth(sample: Sample, unit: float, max_steps: int) -> Solution:
    """Firth's coefficients, with the ordinary likelihood and information there."""
    zero = np.zeros(len(sample.problem.columns))
    found = firth_optimum(in_subjects(sample, unit), evaluate_at(sample, zero), {}, max_steps)
    there = evaluate_at(sample, found.coef)
    return there._replace(steps=found.steps, converged=found.converged, diverged=found.diverged)


def penalty_covariance(
    solution: Solution, sample: Sample, design: Design, unit: float
) -> Float[np.ndarray, "width width"]:
    """What the penalty adds to the sandwich.

    It acts as half an event for each column, spread over the rows by their leverage. Those events
    are all that a group without any is estimated from, and its own residuals are nearly 0.
    """
    p, (columns, _, offset, _) = len(design.encoder.names), sample.problem
    eta = np.asarray(solution.coef @ columns + offset)[sample.position]
    x, _, _, expected = working_model(design, sample.covariates(p), eta)
    leverage = expected * np.sum(x @ covariance_inverse(x.T * expected @ x) * x, axis=1)
    weights = 1 if design.weights is None else design.weights
    effect = x @ np.asarray(solution.cov)[:p]
    return np.asarray(effect.T * (unit * weights * leverage / 2) @ effect)


def _firth_replicate(shared: Any, replicate: tuple[jax.Array, jax.Array]) -> Solution:
    (problem, risk, init), (weights, known) = shared, replicate
    return solve_firth(problem._replace(weights=weights), risk, known, known, init, MAX_STEPS)


def firth_refitter(
    sample: Sample, solution: Solution, unit: float
) -> Callable[[np.ndarray], Solution]:
    with jax.enable_x64(True):
        each = batched(_firth_replicate, (sample.problem, sample.risk, solution.coef))

    def known(weights: Any) -> np.ndarray:
        """The penalty is infinite if a replicate has lost a column, so those are found first."""
        own = sample.changed(weights=weights)
        return ~np.asarray(evaluate_at(own, np.zeros_like(solution.coef)).aliased)

    def refit(weights: np.ndarray) -> Solution:
        arranged = arranged_weights(sample, weights) / unit
        return each((arranged, np.stack(list(map(known, arranged)))))

    return refit
