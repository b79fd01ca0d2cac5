"""Coefficients and covariances of an arranged sample."""

import numpy as np
from jaxtyping import Float

from jaxcox.core.solver import MAX_STEPS, Solution, sandwich, solve_centred
from jaxcox.data.design import Design, Groups
from jaxcox.models.compiled import run
from jaxcox.models.sample import Sample


def estimate(sample: Sample, max_steps: int = MAX_STEPS) -> Solution:
    """The fit from zero; with no steps, the likelihood and its derivatives at zero."""
    width = len(sample.problem.columns)
    start = np.zeros(width), np.zeros((width, width))
    return run(solve_centred, sample.problem, sample.risk, *start, max_steps, cells=sample.cells)


def robust_covariance(
    solution: Solution, sample: Sample, design: Design, groups: Groups | None
) -> Float[np.ndarray, "width width"]:
    cluster, copies = None, np.ones(len(sample.order))
    if groups is None:
        copies = copies if sample.copies is None else sample.copies
    else:
        cluster = groups.codes.astype(np.int32)[sample.order]
        copies = np.ones(min(len(copies), max(2048, 1 << len(groups.labels).bit_length())))
        if design.counts is not None and groups is design.id:
            copies[groups.codes] = design.counts
    arguments = solution, sample.problem, sample.risk, cluster, copies
    return run(sandwich, *arguments, cells=sample.cells)
