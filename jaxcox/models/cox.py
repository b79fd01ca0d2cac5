"""`fit`: the Cox model for analysts."""

import warnings
from typing import Any

import numpy as np

from jaxcox.core.risk import check_ties
from jaxcox.core.solver import MAX_STEPS, Solution
from jaxcox.data.columns import counted
from jaxcox.data.design import Design, build_design, caller_scope
from jaxcox.data.outcome import Surv
from jaxcox.errors import ConvergenceWarning, DataWarning
from jaxcox.models.estimation import estimate, robust_covariance
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import arrange


def _is_robust(design: Design, robust: bool | None) -> bool:
    groups = design.cluster or design.id
    if robust is None:
        weighted = design.weights is not None and bool(np.any(design.weights != 1))
        recurrent = design.id is not None and (
            np.bincount(design.id.codes[design.follow_up.event]).max() > 1
        )
        robust = bool(weighted or recurrent or design.cluster)
    elif robust and groups is None and design.follow_up.start is not None:
        raise ValueError(
            "A robust variance for (start, stop] rows needs to know which rows belong together. "
            "Pass `id=` or `cluster=`; if each row is its own subject, `id=range(len(data))`."
        )
    if robust and groups is not None and len(groups.labels) < 2:
        raise ValueError(
            f"`{groups.name}` has one value, but a robust variance needs several clusters."
        )
    return bool(robust)


def _variance_note(design: Design, robust: bool) -> str:
    groups = design.cluster or design.id
    if not robust:
        ignored = f"; the clusters of {design.cluster.name} are not used" if design.cluster else ""
        return f"model-based{ignored}"
    if groups is None:
        return "robust, with each row independent"
    return f"robust, for {counted(len(groups.labels), 'cluster')} of {groups.name}"


def _findings(solution: Solution, design: Design) -> list[Warning]:
    """What went wrong in the compiled loop, in words."""
    names = design.encoder.names
    found: list[Warning] = [DataWarning(note) for note in design.dropped]
    if not np.isfinite(solution.loglik):
        raise ValueError(
            "The likelihood overflows. Rescale the covariates, weights or offset that are huge."
        )
    if aliased := [
        f"`{name}`" for name, flag in zip(names, solution.aliased, strict=False) if flag
    ]:
        within = " within strata" if design.strata is not None else ""
        found.append(
            DataWarning(
                f"Aliased, so reported as NaN: {', '.join(aliased)}. Such a column is constant"
                f"{within} among the rows at risk, or a combination of earlier columns; remove it."
            )
        )
    runaways = [
        f"`{name}` to {'plus' if sign > 0 else 'minus'} infinity"
        for name, sign in zip(names, np.asarray(solution.diverged), strict=False)
        if sign
    ]
    events = design.total(design.follow_up.event)
    if runaways and len(names) > events + 1 and len(runaways) > len(names) / 2:
        raise ValueError(
            f"The model has {len(names):,} columns for {counted(events, 'event')}, more than an "
            "unpenalised fit can carry: they separate the events perfectly. Use fewer columns."
        )
    if runaways:
        found.append(
            ConvergenceWarning(
                f"No finite estimate: the coefficient diverges for {', '.join(runaways)}. Such a "
                "column separates events from the other rows at risk, and its estimate and "
                "standard error mean nothing. Merge rare levels, remove the column, or use a "
                "penalty (`jaxcox.solve` takes `ridge=`)."
            )
        )
    elif not solution.converged:
        found.append(
            ConvergenceWarning(
                f"The fit did not converge in {counted(int(solution.steps), 'step')}. Raise "
                "`max_steps`, or look for extreme values and nearly collinear columns."
            )
        )
    return found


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
    if robust not in (None, True, False):
        raise ValueError(f"`robust` must be True, False or None, not {robust!r}.")
    keywords = {"weights": weights, "counts": counts, "strata": strata}
    keywords |= {"cluster": cluster, "offset": offset, "id": id}
    design, blocks = build_design(outcome, data, keywords, caller_scope())
    robust = _is_robust(design, robust)
    sample = arrange(design, blocks, ties)
    del blocks
    solution = estimate(sample, design, int(max_steps))
    findings = _findings(solution, design)
    for finding in findings:
        warnings.warn(finding, stacklevel=2)
    cov: Any = solution.cov
    if robust:
        cov = robust_covariance(solution, sample, design, design.cluster or design.id)
    notes = (*design.absent, *map(str, findings))
    return CoxFit(
        ties, robust, notes, _variance_note(design, robust), design, sample, solution, cov
    )
