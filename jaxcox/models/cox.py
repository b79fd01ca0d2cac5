"""`fit`: the Cox model for analysts."""

import warnings
from typing import Any

import numpy as np

from jaxcox.core.risk import check_ties
from jaxcox.core.solver import MAX_STEPS
from jaxcox.data.design import build_design, caller_scope
from jaxcox.data.outcome import Surv
from jaxcox.models.account import findings, is_robust, variance_note
from jaxcox.models.estimation import estimate, robust_covariance
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import arrange


def fit(
    outcome: str | Surv,
    data: Any = None,
    *,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    robust: bool | None = None,
    max_steps: int = MAX_STEPS,
) -> CoxFit:
    """Fit a Cox proportional-hazards model, in float64 whatever JAX's global setting.

    `weights`, `counts`, `strata`, `cluster`, `offset` and `id` each take a column name or an array.

    Args:
        outcome: A formula such as `"Surv(time, status == 2) ~ age + C(ecog) + strata(site)"`,
            or `Surv(time, event)` or `Surv(start, stop, event)` of arrays.
        data: A frame for a formula; a matrix or a frame of covariates for `Surv`.
        ties: "efron" or "breslow".
        weights: Sampling weights. A row of weight 0 is absent.
        counts: How many identical subjects each row stands for.
        strata: Groups with their own baseline hazard; also a list of column names.
        cluster: Groups of rows that are not independent.
        offset: A known part of the linear predictor.
        id: The subject of each row. One subject's rows must not overlap in time.
        robust: Whether to report the sandwich variance. By default, yes with `cluster`, with
            weights other than 0 and 1, or with an `id` that has several events.
        max_steps: The limit on the solver's steps.
    """
    check_ties(ties)
    if not isinstance(max_steps, int | np.integer) or max_steps < 0:
        raise ValueError(f"`max_steps` must be a whole number, 0 or more, not {max_steps!r}.")
    keywords = {"weights": weights, "counts": counts, "strata": strata}
    keywords |= {"cluster": cluster, "offset": offset, "id": id}
    design, blocks = build_design(outcome, data, keywords, caller_scope())
    robust = is_robust(design, robust)
    sample = arrange(design, blocks, ties)
    del blocks
    solution = estimate(sample, design, int(max_steps))
    found = findings(solution, design)
    for finding in found:
        warnings.warn(finding, stacklevel=2)
    cov: Any = solution.cov
    if robust:
        cov = robust_covariance(solution, sample, design, design.cluster or design.id)
    notes = (*design.absent, *map(str, found))
    return CoxFit(ties, robust, notes, variance_note(design, robust), design, sample, solution, cov)
