"""Coefficients and covariances of an arranged sample."""

from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxcox.core.compiled import aligned, run
from jaxcox.core.indexing import AnyArray
from jaxcox.core.solver import MAX_STEPS, Solution, sandwich, solve_centred
from jaxcox.data.design import Design
from jaxcox.models.exact import solve_with_exact_ties
from jaxcox.models.sample import Sample

type Start = tuple[AnyArray, AnyArray]  # coefficients, and a guess at their covariance or zeros

_FEW_COLUMNS = 32  # up to here, leaving columns out saves less than compiling again costs


def estimate(sample: Sample, max_steps: int = MAX_STEPS, start: Start | None = None) -> Solution:
    """The fit; with no steps, the likelihood and its derivatives at the start, by default zero."""
    width = len(sample.problem.columns)
    init, cov = start or (np.zeros(width), np.zeros((width, width)))
    if sample.ties == "exact":
        return solve_with_exact_ties(sample, init, cov, max_steps)
    return sample.search(solve_centred, init, cov, max_steps=max_steps)


def evaluate_at(sample: Sample, coef: AnyArray) -> Solution:
    """The likelihood and its derivatives at `coef`."""
    start = coef, np.zeros_like(sample.problem.penalty)
    return estimate(sample, 0, start)._replace(coef=coef)  # type: ignore[arg-type]


def estimate_columns(sample: Sample, chosen: Bool[np.ndarray, " width"]) -> Solution:
    """The fit of some columns. Its vectors have an entry for every column; its matrices do not."""
    columns, _, _, penalty = sample.problem
    count, width = int(chosen.sum()), len(columns)
    if width > _FEW_COLUMNS:
        width = min(1 << (max(count, 8) - 1).bit_length(), width)
    some, ridge = aligned(width, len(sample.order), allocate=np.zeros), np.zeros((width, width))
    np.take(columns, np.flatnonzero(chosen), axis=0, out=some[:count], mode="clip")
    if penalty.size:
        ridge[:count, :count] = penalty[np.ix_(chosen, chosen)]
    found = estimate(sample.changed(columns=some, penalty=ridge))

    def widened(name: str) -> Any:
        values = getattr(found, name)
        full = np.zeros(len(chosen), values.dtype)
        full[chosen] = values[:count]
        return full

    return found._replace(**{name: widened(name) for name in ("coef", "aliased", "diverged")})


def clusters(
    sample: Sample, design: Design
) -> tuple[Int[np.ndarray, " padded"] | None, Float[np.ndarray, " clusters"]]:
    """Each row's cluster (None: its own), and how many identical ones each cluster stands for."""
    if (units := design.units) is None:
        return None, np.ones(len(sample.order)) if sample.copies is None else sample.copies
    copies = design.unit_copies(min(len(sample.order), max(2048, 1 << units.size.bit_length())))
    return units.codes.astype(np.int32)[sample.order], copies


def robust_covariance(
    solution: Solution, sample: Sample, design: Design
) -> Float[AnyArray, "width width"]:
    arguments = solution, sample.problem, sample.risk, *clusters(sample, design)
    return run(sandwich, *arguments, cells=sample.cells)
