"""`fit_cumulative`: cumulative time-varying coefficients, as Martinussen, Scheike and Skovgaard."""

from numbers import Real
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcox.checks import check_count, check_memory, counted, listing
from jaxcox.core.cumulative import FEWEST_NEIGHBOURS, Estimate, solve_cumulative
from jaxcox.core.cumulative_inference import Resampled, infer_cumulative
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.encoding import Block, joined
from jaxcox.data.formula import Needs
from jaxcox.data.outcome import Surv
from jaxcox.errors import ConvergenceWarning, DataWarning
from jaxcox.inference.curves import read_times
from jaxcox.inference.few_clusters import allowance
from jaxcox.inference.hypotheses import NORMAL, Reference
from jaxcox.models import account
from jaxcox.models.cumulative.result import INTERCEPT, CumulativeFit
from jaxcox.models.cumulative.sample import (
    Window,
    choose_window,
    make_cohort,
    make_grid,
    make_units,
)
from jaxcox.models.estimation import estimate
from jaxcox.models.sample import arrange

_STEADIER = "Lower `max_time`, raise `bandwidth`, or put the terms with few events in `const()`."


def _read_limit(name: str, value: Any) -> float | None:
    if value is None:
        return None
    if np.ndim(value) or (isinstance(value, Real) and not np.isfinite(float(value))):
        raise ValueError(f"`{name}` must be a finite number or a duration, not {value!r}.")
    return float(read_times(value, name)[0])


def _check_bandwidth(bandwidth: Any) -> None:
    if not (isinstance(bandwidth, Real) and 0 < float(bandwidth) <= 100):
        raise ValueError(
            f"`bandwidth` is a share of the window of time, such as 0.5, not {bandwidth!r}."
        )


def _constant_columns(design: Design) -> np.ndarray:
    """Which columns are in `const()`, once the formula is known to make sense for this model."""
    if strata := design.encoder.strata:
        label = strata.factors[0].expression.label
        raise ValueError(
            f"`fit_cumulative` takes no strata. Write `C({label})` as a term: its time-varying "
            "effect gives each group a baseline of its own."
        )
    if INTERCEPT in design.encoder.names:
        raise ValueError(f"`{INTERCEPT}` is the name of the log baseline. Rename that column.")
    for term in design.encoder.terms:
        if term.special and term.special.options:
            raise ValueError(
                f"`const()` takes no options, but got {listing(term.special.options)}."
            )
    terms = design.encoder.terms
    return np.array([term.special is not None for term in terms for _ in term.names], bool)


def _cox_start(
    design: Design, blocks: list[Block], constant: np.ndarray
) -> tuple[Float[np.ndarray, " p"], list[Warning]]:
    """The proportional-hazards estimates, with NaN for an aliased column."""
    # An effect that varies holds a constant one, so of two such columns the constant is redundant.
    order, matrix = np.argsort(constant, kind="stable"), joined(blocks, len(design.repeats))
    solution: Any = estimate(arrange(design, [matrix[:, order]], "efron"))
    by_column = ("coef", "aliased", "diverged")
    solution = solution._replace(**{k: getattr(solution, k)[np.argsort(order)] for k in by_column})
    names, findings = design.encoder.names, account.findings(solution, design)
    if len(runaways := np.flatnonzero(solution.diverged)):
        raise ValueError(
            f"Even as a constant, the effect of `{names[int(runaways[0])]}` runs to "
            f"{'plus' if solution.diverged[runaways[0]] > 0 else 'minus'} infinity: it separates "
            "events from the other rows at risk. Merge rare levels, or remove the column."
        )
    about_data: list[Warning] = [found for found in findings if isinstance(found, DataWarning)]
    return np.where(solution.aliased, np.nan, solution.coef), about_data


def _sweep_findings(found: Estimate, window: Window) -> list[Warning]:
    times = window.times[1:]
    singular = times[~found.sweep.regular[1 : len(times) + 1]]
    alone = times[~found.smoothed[1 : len(times) + 1]]
    if len(singular) == len(times) or not np.isfinite(np.asarray(found.sweep.cumulative)).all():
        raise ValueError(
            f"The effects cannot be estimated {window.description}: the rows at risk do not "
            f"tell them apart, or the sweeps diverge. {_STEADIER}"
        )

    def named(some: np.ndarray) -> str:
        if len(some) == 1:
            return f"time {some[0]:g}"
        return f"{len(some):,} event times, from {some[0]:g} to {some[-1]:g}"

    findings: list[Warning] = []
    if len(singular):
        findings.append(
            DataWarning(
                f"At {named(singular)}, the rows at risk do not tell the effects apart, as when a "
                "group is empty. Events there are ignored, so the variances are too small. Narrow "
                "the window with `min_time` or `max_time`, or put that term in `const()`."
            )
        )
    if len(alone):
        findings.append(
            DataWarning(
                f"At {named(alone)}, fewer than {FEWEST_NEIGHBOURS} times are within reach of the "
                "smoother, so the steps there start from constant effects. Raise `bandwidth`."
            )
        )
    if not found.converged:
        sweeps = counted(int(found.sweeps), "sweep")
        findings.append(ConvergenceWarning(f"The fit did not converge in {sweeps}. {_STEADIER}"))
    return findings


def _few_clusters(design: Design, blocks: list[Block], cox: np.ndarray) -> Reference:
    """For the intercept, which is the curve at x = 0, and then for each column."""
    x = joined(blocks, len(design.repeats))
    found = allowance(design, x, x @ np.nan_to_num(cox))
    intercept = found.of_curves(np.zeros((1, len(cox))), np.zeros(1, np.intp))
    return Reference(*map(np.append, intercept, found.coefficients, strict=True))


def _widened(resampled: Resampled, reference: Reference, seed: int) -> Resampled:
    """Replicates without the clusters' bias. Those behind the band become t, as its limits are.

    The tests of constancy need no more: a cluster that sways a statistic sways its replicates.
    """
    random = np.random.default_rng(seed).spawn(1)[0]
    scale, df = (part.clip(max=1e9)[:, None] for part in reference)
    scale = np.where(df > 0, scale, np.nan)  # without df nothing can be said
    no_effect, ks, cvm = np.asarray(resampled.replicates) * [scale, scale, scale**2]
    with np.errstate(divide="ignore", invalid="ignore"):
        no_effect *= np.sqrt(df / (2 * random.standard_gamma(df / 2, no_effect.shape)))
    return resampled._replace(
        replicates=np.stack([no_effect, ks, cvm]), departures=resampled.departures * scale
    )


def fit_cumulative(
    outcome: str | Surv,
    data: Any = None,
    *,
    max_time: Any = None,
    min_time: Any = None,
    bandwidth: float = 0.5,
    resamples: int = 1000,
    seed: int = 0,
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    robust: bool | None = None,
    max_steps: int = 100,
) -> CumulativeFit:
    """Estimate B(t), the integral of beta(t), for the intensity exp(x'beta(t) + z'gamma).

    Every term has a time-varying effect, but for those in `const()`, which are z. The log baseline
    hazard is the intercept. The keywords not listed here are as in `fit`, but strata are refused.

    Args:
        outcome: A formula such as `"Surv(time, status) ~ karno + const(age)"`, or a `Surv`.
        data: A frame for a formula; a matrix or a frame of covariates for `Surv`.
        max_time: Later follow-up is left out. By default, the last time with 10 rows at risk for
            each time-varying effect, the intercept among them. It is never past the last row's end.
        min_time: Where B(t) starts. By default 0; but if late entry leaves fewer rows than that at
            risk for over a tenth of `max_time`, or none for over a hundredth, the first time with
            so many.
        bandwidth: The smoother's reach to each side, as a share of the window of time.
        resamples: The number of replicates for the tests and the simultaneous bands.
        seed: For those replicates. The estimates do not depend on it.
        max_steps: The limit on Newton's steps, each of which is a sweep through time.
    """
    check_count("resamples", resamples, 1)
    check_count("seed", seed, 0)
    check_count("max_steps", max_steps, 1)
    _check_bandwidth(bandwidth)
    limits = _read_limit("min_time", min_time), _read_limit("max_time", max_time)
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    design, blocks = build_design(
        outcome, data, keywords, caller_scope(), Needs(specials={"const"})
    )
    constant, robust = _constant_columns(design), account.is_robust(design, robust)
    window = choose_window(design, int(np.sum(~constant)) + 1, *limits)  # refuses before any fit
    cox, findings = _cox_start(design, blocks, constant)
    varying, fixed = (np.flatnonzero(kind & ~np.isnan(cox)) for kind in (~constant, constant))
    used, p = np.append(varying, fixed), len(varying) + 1
    if np.isnan(cox).any():
        window = choose_window(design, p, *limits)
    rows, times = len(window.rows), len(window.times)
    check_memory(
        (len(used) + 1) * ((len(used) + 1) * (3 * rows + 12 * times) + 100 * resamples),
        f"{counted(len(used), 'column')} with {resamples:,} resamples",
        "Use fewer columns or resamples.",
    )

    cohort, standard = make_cohort(design, blocks, cox, used, p, window)
    grid = make_grid(design, window, bandwidth)
    units = make_units(design, window, len(used) + 1, resamples, seed)
    start = np.append(0, cox[used]) * standard.scale
    exposure = (grid.time[cohort.last] - grid.time[cohort.first - 1]) * cohort.weights
    expected = exposure @ np.exp(start[:p] @ cohort.x + start[p:] @ cohort.z + cohort.offset)
    start[0] = np.log(cohort.weights @ cohort.event / expected)
    found = solve_cumulative(cohort, grid, start, max_steps)
    findings += _sweep_findings(found, window)
    inference, resampled = infer_cumulative(
        found.sweep, cohort, grid, units, standard.centre, standard.level
    )
    if len(fixed) and not inference.cov.any():
        raise ValueError(
            f"The `const()` terms cannot be told from the others {window.description}. Remove one, "
            "or widen the window with `min_time` and `max_time`."
        )
    reference = NORMAL
    if design.cluster:
        reference = _few_clusters(design, blocks, cox)
        resampled = _widened(resampled, reference.select(np.append(0, varying + 1)), seed)
    notes = account.announce(design, findings)
    inside = np.zeros_like(design.follow_up.event)
    inside[window.rows] = window.event
    return CumulativeFit(
        n=design.n,
        n_events=design.total(inside),
        max_time=window.end,
        robust=robust,
        converged=found.converged,
        sweeps=found.sweeps,
        bandwidth=float(bandwidth),
        notes=notes,
        _variance=account.variance_note(design, robust),
        _heading=(f"Cumulative coefficients: {design.description}", account.facts(design, None)),
        _column_names=tuple(design.encoder.names),
        _constant_terms={t.label: tuple(t.names) for t in design.encoder.terms if t.special},
        _grid=window.times,
        _constant=constant,
        _known=~np.isnan(cox),
        _scale=standard.scale,
        _inference=inference,
        _resampled=resampled,
        _references=reference if robust else NORMAL,
    )
