"""Coefficients and covariances of an arranged sample."""

import numpy as np
from jaxtyping import Float, Int

from jaxcox.core.compiled import run
from jaxcox.core.indexing import AnyArray
from jaxcox.core.newton import Turn, blank_state
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import MAX_STEPS, Problem, Solution, sandwich, solve_centred, solve_turn
from jaxcox.data.design import Design, Groups
from jaxcox.models.exact import solve_with_exact_ties
from jaxcox.models.sample import Sample, arranged_risk

Start = tuple[AnyArray, AnyArray]  # coefficients, and a guess at their covariance

_PILOT_CELLS = 1_000_000  # a smaller fit is too quick to repay compiling a pilot
_TURN_WORK = 5 * 10**9  # a few seconds' worth of rows x columns
_PILOT_RUN = 16  # neighbouring rows are taken together, which keeps small strata whole


def _solve(
    problem: Problem, risk: RiskSets, max_steps: int, start: Start | None = None
) -> Solution:
    width = len(problem.columns)
    start = start or (np.zeros(width), np.zeros((width, width)))
    arguments, cells = (problem, risk, *start, max_steps), max(width, 8) * risk.rows
    evaluations = 1 + _TURN_WORK // (risk.rows * (40 + width + width**2 // 32) + width**3 // 16)
    if evaluations > MAX_STEPS:
        return run(solve_centred, *arguments, cells=cells)
    state, paused = blank_state(width), True
    while paused:
        solution, state, paused = run(solve_turn, *arguments, Turn(state, evaluations), cells=cells)
    return solution


def _pilot(sample: Sample, design: Design) -> Start | None:
    """A start and a covariance from a fit of some rows, which saves all Hessians but the last."""
    columns, weights, offset, penalty = sample.problem
    width, rows = columns.shape
    size = 1 << (max(160 * width, min(rows // 64, 65_536), 4096) - 1).bit_length()
    size = min(size, 1 << (rows // 8).bit_length())
    if columns.size < _PILOT_CELLS or size < 64 * width:
        return None
    firsts = np.linspace(sample.padding, rows - _PILOT_RUN, size // _PILOT_RUN).astype(int)
    chosen = np.add.outer(firsts, np.arange(_PILOT_RUN)).ravel()
    risk = arranged_risk(design, sample.order[chosen], 0, sample.ties)
    if np.count_nonzero(risk.event) < 16 * width:
        return None
    some = Problem(columns.take(chosen, axis=1), weights[chosen], offset[chosen], penalty)
    pilot = _solve(some, risk, 30)
    if not pilot.converged or pilot.aliased[: len(design.encoder.names)].any():
        return None
    share = np.sum(some.weights * risk.event) / np.sum(weights * sample.risk.event)
    return pilot.coef, pilot.cov * share


def estimate(sample: Sample, design: Design, max_steps: int) -> Solution:
    """The fit; with no steps, the likelihood and its derivatives at zero."""
    if sample.ties == "exact":
        width = len(sample.problem.columns)
        cold = np.zeros(width), np.zeros((width, width))
        return solve_with_exact_ties(sample.problem, sample.risk, *cold, max_steps)
    start = _pilot(sample, design) if max_steps else None
    return _solve(sample.problem, sample.risk, max_steps, start)


def evaluate_at(sample: Sample, coef: AnyArray) -> Solution:
    """The likelihood and its derivatives at `coef`."""
    start = coef, np.zeros_like(sample.problem.penalty)
    return _solve(sample.problem, sample.risk, 0, start)._replace(coef=coef)  # type: ignore[arg-type]


def clusters(
    sample: Sample, design: Design, groups: Groups | None
) -> tuple[Int[np.ndarray, " padded"] | None, Float[np.ndarray, " clusters"]]:
    """Each row's cluster (None: its own), and how many identical ones each cluster stands for."""
    if groups is None:
        return None, np.ones(len(sample.order)) if sample.copies is None else sample.copies
    copies = np.ones(min(len(sample.order), max(2048, 1 << groups.size.bit_length())))
    if design.counts is not None and groups is design.id:
        copies[groups.codes] = design.counts
    return groups.codes.astype(np.int32)[sample.order], copies


def robust_covariance(
    solution: Solution, sample: Sample, design: Design, groups: Groups | None
) -> Float[AnyArray, "width width"]:
    arguments = solution, sample.problem, sample.risk, *clusters(sample, design, groups)
    return run(sandwich, *arguments, cells=sample.cells)
