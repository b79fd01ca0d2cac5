"""`fit_fine_gray`: regression on the cumulative incidence of one of several causes."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NoReturn

import jax
import numpy as np
import pandas as pd

from jaxcox.checks import check_count, check_flag, listing
from jaxcox.core.risk import check_ties
from jaxcox.core.solver import MAX_STEPS
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design, caller_scope, row_keywords
from jaxcox.data.histories import check_subjects_known, labelled_design, previous_rows, subjects_of
from jaxcox.data.outcome import Surv
from jaxcox.inference.bands import Bands
from jaxcox.inference.bootstrap import Bootstrap, Draws
from jaxcox.inference.curves import Tail
from jaxcox.inference.incidence import Incidence
from jaxcox.inference.report import Report
from jaxcox.inference.resampling import Weights
from jaxcox.models.account import announce, findings, is_robust, variance_note, with_matched_sets
from jaxcox.models.diagnostics import ConstantDiagnostics, Diagnostics
from jaxcox.models.estimation import estimate, robust_covariance
from jaxcox.models.refit import reweighted
from jaxcox.models.requests import each_stratum, encode_with_strata
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import Sample, arrange
from jaxcox.models.states.carrying import Carrying, carrying


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class FineGrayFit(CoxFit):
    """A fitted Fine-Gray model. Its hazard ratios and baseline are those of the subdistribution."""

    cause: Any
    n_competing: int
    _carrying: Carrying

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        parts = self._design, self._sample, self._solution, self._eta
        return ConstantDiagnostics(*parts, self._names, self._terms)

    def _reweighted(self, weights: np.ndarray) -> Sample:
        sample = self._carrying.attach(self._sample, self._carrying.log_chance(weights)[0])
        return reweighted(sample, weights)

    def _refitter(self) -> Callable[[Weights], Any]:
        start = self._solution.coef, self._solution.cov

        def refit(weights: Weights) -> Any:
            fits = [estimate(self._reweighted(own), MAX_STEPS, start) for own in weights]
            return jax.tree.map(lambda *parts: np.stack(parts), *fits)

        return refit

    def _resampled_curves(self, new: Any, times: Any, **options: Any) -> Any:
        raise ValueError("For a Fine-Gray model, use `incidence(..., bootstrap=boot)`.")

    def _resampled_incidence(
        self, new: Any, times: Any, **options: Any
    ) -> tuple[pd.DataFrame, Callable[[Draws, Weights], np.ndarray]]:
        own: Any = self.incidence(new, times, **options)

        keywords = {name: options.get(name) for name in ("offset", "strata")}
        curves, x = (
            own._curves,
            encode_with_strata(self._design, new, **keywords)
            if new is not None
            else each_stratum(self._design),
        )

        def curve(coef: np.ndarray, weights: np.ndarray) -> np.ndarray:
            coef = np.pad(coef, (0, len(self._solution.coef) - len(coef)))
            solution = self._solution._replace(coef=coef)  # type: ignore[arg-type]
            moved = replace(self, _sample=self._reweighted(weights), _solution=solution)
            source = moved._source(x, None, curves.source.tail)
            return 1 - replace(curves, source=source).estimate.to_numpy()

        return own.estimate, lambda draws, weights: np.stack(
            list(map(curve, draws, weights, strict=True))
        )

    def incidence(
        self,
        new: Any = None,
        times: Any = None,
        *,
        tail: Tail = None,
        offset: Any = None,
        strata: Any = None,
        level: float = 0.95,
        interval: str = "log",
        bootstrap: int | Bootstrap | None = None,
        seed: int = 0,
        progress: bool | None = None,
    ) -> Incidence | Bands:
        """The probability that each new row has had the cause by each time.

        Args:
            new, times, tail, offset, strata, level: As in `survival` of a Cox fit.
            interval: The scale of the limits, "log" or "log-log", for one minus the incidence.
            bootstrap: For percentile limits and bands in place of those: a number of replicates,
                or the result of this fit's `bootstrap()`.
            seed, progress: As for `bootstrap()`. The seed is for a number of replicates.
        """
        options = {"tail": tail, "offset": offset, "strata": strata}
        if bootstrap is None:
            return Incidence(
                super().survival(new, times, level=level, interval=interval, **options)
            )
        if interval != "log":
            raise ValueError("`interval` does not apply: the bootstrap's limits are percentiles.")
        boot = replace(
            self._replicates(bootstrap, seed, progress), _curves=self._resampled_incidence
        )
        bands = boot.survival(new, times, level=level, progress=progress, **options)
        return replace(bands, of_incidence=True)

    def standardise(self, population: Any, times: Any = None, **options: Any) -> Incidence:  # type: ignore[override]
        """The mean incidence of `population`. The keywords are those of a Cox fit's method."""
        return Incidence(super().standardise(population, times, **options))

    def survival(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(
            "A Fine-Gray model describes one cause, not survival. Use `incidence(new, times)`, or "
            "`fit_multistate` for the chance of no event at all."
        )

    def concordance(self, *arguments: Any, **options: Any) -> NoReturn:
        raise ValueError(
            "A Fine-Gray model has no `concordance`: it would count competing events as censored."
        )

    def _report(self) -> Report:
        size, *rest = super()._report().parts
        title = f"Fine-Gray model of cause {self.cause!r}: {self._design.description}"
        competing = f"Competing events: {self.n_competing:,}. Hazards are of the subdistribution."
        return Report(title, [size, competing, *rest])


def _check_histories(design: Design) -> None:
    previous, follow_up = previous_rows(design), design.follow_up
    if follow_up.start_rank is None:
        return
    if design.strata is not None:
        moved = (previous >= 0) & (design.strata[previous] != design.strata)
        if moved.any():
            raise ValueError(
                f"The stratum changes within {subjects_of(design, moved)}. A subject with a "
                "competing event stays at risk, but has no rows to say in which later strata. Use "
                "strata that are fixed at entry. For an effect that changes with time, write "
                "`tv(x, cuts=...)` in a model of the cause-specific hazard, with `jaxcox.fit`."
            )
    for fault, rows in (
        ("Rows follow an event", follow_up.event[previous]),
        ("Follow-up has a gap", follow_up.time_rank[previous] != follow_up.start_rank),
    ):
        if (rows := rows & (previous >= 0)).any():
            raise ValueError(
                f"{fault}, for {subjects_of(design, rows)}. The Fine-Gray model follows a subject "
                "without a break up to the first event. Correct or drop those subjects, or use "
                f"`fit_multistate`. {' '.join(design.dropped)}".strip()
            )


def _check_observed(design: Design, competing: Mask, gaps: np.ndarray) -> None:
    """`gaps` falls past each time at which nobody is observed, so no weight can be carried over."""
    event = design.follow_up.event
    strata = np.zeros(len(event), int) if design.strata is None else design.strata
    latest = np.full(strata.max() + 1, gaps.max())
    np.minimum.at(latest, strata[event], gaps[event])
    if (cut_off := competing & (gaps > latest[strata])).any():
        raise ValueError(
            f"Nobody is under observation for a while after the competing event of "
            f"{subjects_of(design, cut_off)}, so the incidence from then on is unknown. Begin "
            "follow-up at a later time, when enough subjects have entered."
        )


def _of_cause(design: Design, cause: Any) -> tuple[Any, Mask]:
    ends, ended = design.groups["event"], design.follow_up.event
    causes = ends.labels[np.unique(ends.codes[ended])].tolist()
    if np.ndim(cause) or cause not in causes:
        raise ValueError(
            f"`cause` must be one of the events in `{ends.name}`, {listing(causes)}, not {cause!r}."
        )
    return causes[causes.index(cause)], ends.codes == ends.labels.tolist().index(cause)


def fit_fine_gray(
    outcome: str | Surv,
    data: Any = None,
    *,
    cause: Any = 1,
    censored: Any = 0,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    robust: bool = True,
    max_steps: int = MAX_STEPS,
) -> FineGrayFit:
    """Fit proportional subdistribution hazards.

    Args:
        outcome: As for `fit`, but the event column holds the cause: `"Surv(time, cause) ~ age"`.
            `Surv(start, stop, cause)` allows late entry and covariates that change, and needs `id`.
        data: A frame for a formula; a matrix or a frame of covariates for `Surv`.
        cause: The label of the cause to model. Every other one competes with it.
        censored: The label of rows that end without an event.
        ties: "efron" or "breslow".
        weights, counts: As for `fit`. They enter the censoring curve too.
        strata: Groups with their own baseline and their own censoring curve.
        robust: False gives the model-based variance, which treats the weights as frequencies.
        cluster, offset, id, max_steps: As for `fit`.
    """
    check_ties(ties)
    check_count("max_steps", max_steps, 0)
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    design, blocks, _ = labelled_design(outcome, data, keywords, caller_scope(), censored)
    check_flag("robust", robust)
    is_robust(design, True)
    check_subjects_known(design)
    _check_histories(design)
    design = with_matched_sets(design, robust)
    cause, event = _of_cause(design, cause)
    competing = design.follow_up.event & ~event
    design = replace(design, follow_up=replace(design.follow_up, event=event), groups={})

    previous = previous_rows(design)
    last = np.ones(len(event), bool)
    last[previous[previous >= 0]] = False
    sample = arrange(design, blocks, ties)
    carried = carrying(design, sample, competing, previous < 0, last)
    logs, gaps = carried.log_chance(design.weights)
    _check_observed(design, competing, gaps)
    sample = carried.attach(sample, logs)

    solution = estimate(sample, int(max_steps))
    notes = announce(design, findings(solution, design, remedy="use more data"))
    return FineGrayFit(
        ties,
        robust,
        notes,
        variance_note(design, robust),
        design,
        solution,
        robust_covariance(solution, sample, design) if robust else solution.cov,
        sample,
        cause=cause,
        n_competing=design.total(competing),
        _carrying=carried,
    )
