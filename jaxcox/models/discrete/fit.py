"""`fit_discrete`: survival as binary regression."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxcox.checks import check_count, counted
from jaxcox.core.discrete import check_link
from jaxcox.core.solver import MAX_STEPS
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.encoding import joined
from jaxcox.data.formula import Needs
from jaxcox.data.intervals import Intervals, Partial, cut_follow_up
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning
from jaxcox.models.account import announce, facts, findings, is_robust, variance_note
from jaxcox.models.discrete.classifier import fit_classifier
from jaxcox.models.discrete.estimation import estimate_discrete
from jaxcox.models.discrete.result import ClassifierFit, DiscreteFit, Tally
from jaxcox.models.penalties import Ridge
from jaxcox.models.prediction import linear_score
from jaxcox.round_off import snap


def _tally(design: Design, intervals: Intervals) -> Tally:
    at_risk, events = intervals.totals(design.counts)
    if not np.any((events > 0) & (events < at_risk)):
        raise ValueError(
            f"No interval from {intervals.cuts[0]:g} to {intervals.cuts[-1]:g} has both an event "
            "and a survivor, so there is nothing to fit. Choose other `cuts`."
        )
    periods = int(design.repeats @ (intervals.stop - intervals.start))
    size = f"{counted(len(events), 'interval')}, {counted(periods, 'person-period')}"
    end = float(snap(design.follow_up.time.max(), intervals.cuts, design.follow_up.precision))
    return Tally(intervals.cuts, at_risk, events, f"{facts(design, None)}; {size}", end)


def _interval_findings(tally: Tally, fitted: bool) -> list[str]:
    """The intervals without a finite baseline term, by name. A classifier has no such terms."""
    nobody, found = tally.at_risk == 0, []
    for flags, cause, effect in (
        (nobody, "Nobody is at risk throughout", "is unknown, and so are curves that cross it"),
        (~nobody & (tally.events == 0) & fitted, "No events in", "is 0"),
        (~nobody & (tally.events == tally.at_risk) & fitted, "Everybody fails in", "is 1"),
    ):
        names = [f"({tally.cuts[k]:.10g}, {tally.cuts[k + 1]:.10g}]" for k in np.flatnonzero(flags)]
        if names:
            more = f" and {len(names) - 10:,} more" if len(names) > 10 else ""
            found.append(
                f"{cause} {counted(len(names), 'interval')}: {', '.join(names[:10])}{more}. The "
                f"hazard there {effect}. To avoid that, merge intervals with other `cuts`."
            )
    return found


def fit_discrete(
    outcome: str | Surv,
    data: Any = None,
    *,
    cuts: Any = None,
    link: str = "logit",
    classifier: Any = None,
    partial: Partial = "share",
    dummies: bool | None = None,
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    robust: bool | None = None,
    penalty: Ridge | None = None,
    max_steps: int = MAX_STEPS,
) -> DiscreteFit | ClassifierFit:
    """Model the chance of the event in each interval, given survival to its start.

    Args:
        outcome, data: As in `fit`.
        cuts: The ends of the intervals, which are closed on the right; or how many intervals, with
            about equally many events. By default each distinct event time ends one.
        link: "logit", for odds ratios; or "cloglog", for proportional hazards seen in groups.
        classifier: A scikit-learn classifier with `predict_proba`, in place of the regression.
            A copy is fitted to the person-period table.
        partial: How a row counts in the interval inside which it is censored. "share": with the
            weight that makes a model without covariates equal Kaplan-Meier at the cuts. False: not
            at all, which overstates the hazard. True: in full, which understates it.
        dummies: Whether a classifier sees the interval as dummies or as one number. By default,
            dummies for scikit-learn's linear models alone, bare or wrapped.
        id: The subject of each row, which joins (start, stop] rows into one history. Covariates
            then take their values at the start of each interval.
        weights, counts, cluster, offset, robust, max_steps: As in `fit`.
        strata: Refused; write `C(x)` as a term.
        penalty: `Ridge(strength)`, which leaves the baseline terms free.
    """
    check_link(link)
    check_count("max_steps", max_steps, 0)
    if penalty is not None and not isinstance(penalty, Ridge):
        raise TypeError(f"`penalty` must be `jaxcox.Ridge(strength)` here, not {penalty!r}.")
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    needs = Needs(wide=classifier is not None or bool(penalty and penalty.strength))
    design, blocks = build_design(outcome, data, keywords, caller_scope(), needs)
    if design.strata is not None:
        raise ValueError("`fit_discrete` takes no strata. Write `C(x)` as a term, or fit each one.")
    intervals = cut_follow_up(design, cuts, partial)
    tally = _tally(design, intervals)
    doubts = [*intervals.doubts, *_interval_findings(tally, classifier is None)]
    found: list[Warning] = [DataWarning(doubt) for doubt in doubts]

    def notes(more: Sequence[Warning]) -> tuple[str, ...]:
        return *intervals.notes, *announce(design, [*found, *more])

    if classifier is not None:
        unused: dict[str, Any] = {
            "link": link != "logit",
            "offset": design.offset is not None,
            "robust": robust,
        }
        unused |= {
            "cluster": design.cluster,
            "penalty": penalty,
            "max_steps": max_steps != MAX_STEPS,
        }
        if given := [f"`{name}`" for name, value in unused.items() if value]:
            raise ValueError(f"A classifier cannot use {' or '.join(given)}. Leave that out.")
        x = joined(blocks, len(intervals.stop))
        fitted = fit_classifier(design, x, intervals, classifier, dummies)
        dropped = [DataWarning(note) for note in design.dropped]
        return ClassifierFit(*fitted, notes(dropped), design, tally, x)

    if dummies is not None:
        raise ValueError("`dummies=` is for a classifier. The regression has a term an interval.")
    robust = is_robust(design, robust)
    solution, null, centre, alpha, cov = estimate_discrete(
        design, blocks, intervals, link, robust, penalty, int(max_steps)
    )
    shift = np.zeros(len(intervals.stop)) if design.offset is None else design.offset
    return DiscreteFit(
        ties="discrete",
        robust=robust,
        notes=notes(findings(solution, design, remedy="use `penalty=jaxcox.Ridge(1)`")),
        _variance=variance_note(design, robust),
        _design=design,
        _solution=solution,
        _cov=cov[len(alpha) :, len(alpha) :],
        link=link,
        penalty=penalty,
        _tally=tally,
        _baseline_only=null,
        _centre=centre,
        _alpha=alpha,
        _joint_cov=cov,
        _fitted=linear_score(blocks, np.asarray(solution.coef)) + shift,
        _x=joined(blocks, len(shift)) if robust and design.cluster else None,
    )
