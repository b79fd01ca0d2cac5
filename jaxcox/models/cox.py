"""`fit`: the Cox model for analysts."""

from collections.abc import Sequence
from typing import Any

from jaxcox.checks import check_count
from jaxcox.core.solver import MAX_STEPS
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.encoding import Block
from jaxcox.data.formula import Needs
from jaxcox.data.outcome import Surv
from jaxcox.models.account import announce, findings, is_robust, variance_note, with_matched_sets
from jaxcox.models.estimation import estimate, robust_covariance
from jaxcox.models.exact import check_exact
from jaxcox.models.firth import estimate_firth, penalty_covariance, weight_unit
from jaxcox.models.penalties import Firth, Penalty, Ridge, check_penalty, with_ridge
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import arrange
from jaxcox.models.splines.smooth import fit_smooth
from jaxcox.models.splines.varying import fit_varying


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
    penalty: Penalty | None = None,
    max_steps: int = MAX_STEPS,
) -> CoxFit | Any:
    """Fit a Cox proportional-hazards model, in float64 whatever JAX's global setting.

    The result is a `CoxFit`. With `pspline(x)`, a smooth curve in x, it is a `SmoothFit`. With
    `tv(x)`, an effect that changes with time, it is a `VaryingFit`.

    `weights`, `counts`, `strata`, `cluster`, `offset` and `id` each take a column name or an array.

    Args:
        outcome: A formula such as `"Surv(time, status == 2) ~ age + C(ecog) + strata(site)"`,
            or `Surv(time, event)` or `Surv(start, stop, event)` of arrays.
        data: A frame for a formula; a matrix or a frame of covariates for `Surv`.
        ties: "efron", "breslow", or "exact" for the discrete (conditional logistic) likelihood.
        weights: Sampling weights. A row of weight 0 is absent.
        counts: How many identical subjects each row stands for.
        strata: Groups with their own baseline hazard; also a list of column names.
        cluster: Groups of rows that are not independent.
        offset: A known part of the linear predictor.
        id: The subject of each row. One subject's rows must not overlap in time.
        robust: Whether to report the sandwich variance. By default, yes with `cluster`, with
            weights other than 0 and 1, or with an `id` that has several events.
        penalty: `Ridge(strength)` or `Firth()`.
        max_steps: The limit on the solver's steps.
    """
    if ties not in ("efron", "breslow", "exact"):
        raise ValueError(f"`ties` must be 'efron', 'breslow' or 'exact', not {ties!r}.")
    check_count("max_steps", max_steps, 0)
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    wide = isinstance(penalty, Ridge) and penalty.strength > 0
    needs = Needs(wide=wide, dense=True, specials=("tv", "pspline"))
    design, blocks = build_design(outcome, data, keywords, caller_scope(), needs)
    check_penalty(penalty, design, ties)
    design = with_matched_sets(design, robust)
    if kinds := {term.special.kind for term in design.encoder.terms if term.special}:
        fit_marked = fit_varying if "tv" in kinds else fit_smooth
        return fit_marked(design, blocks, ties=ties, robust=robust, max_steps=int(max_steps))
    return fit_design(
        design, blocks, ties=ties, robust=robust, penalty=penalty, max_steps=int(max_steps)
    )


def fit_design(
    design: Design,
    blocks: Sequence[Block],
    *,
    ties: str,
    robust: bool | None,
    penalty: Penalty | None = None,
    max_steps: int = MAX_STEPS,
) -> CoxFit:
    """Fit a checked design."""
    robust = is_robust(design, robust)
    if ties == "exact":
        check_exact(design, robust)
    sample = arrange(design, blocks, ties)
    if isinstance(penalty, Ridge):
        sample = with_ridge(sample, design, penalty)
    if isinstance(penalty, Firth):
        solution = estimate_firth(sample, weight_unit(design, robust), max_steps)
    else:
        solution = estimate(sample, max_steps)
    notes = announce(design, findings(solution, design))
    cov: Any = solution.cov
    if robust:
        cov = robust_covariance(solution, sample, design)
        if isinstance(penalty, Firth):
            cov = cov + penalty_covariance(solution, sample, design, weight_unit(design, robust))
    variance = variance_note(design, robust)
    return CoxFit(ties, robust, notes, variance, design, solution, cov, sample, penalty)
