"""Cross-validation of a path. A fold is a vector of weights, so all folds share one sample."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from threading import Event

import numpy as np
from jaxtyping import Float, Int

from jaxcox.checks import counted
from jaxcox.core.indexing import padded_size
from jaxcox.core.threads import Workers
from jaxcox.core.validation import held_out_concordance, held_out_deviance
from jaxcox.data.design import Design
from jaxcox.data.units import divided, whole_units
from jaxcox.models.path.fitter import Numbers, PathFitter
from jaxcox.models.sample import arranged_risk

type Folds = Int[np.ndarray, " rows"]  # the fold of each row of the design, from 0

MEASURES = ("deviance", "concordance")


@dataclass(frozen=True)
class Validation:
    measure: str
    folds: int
    mean: Numbers  # NaN where a fold's path had ended
    se: Numbers

    @property
    def choices(self) -> tuple[int, int]:
        """The positions of the best lambda, and of the largest within one standard error of it."""
        loss = self.mean if self.measure == "deviance" else -self.mean
        best = int(np.nanargmin(loss))
        return best, int(np.argmax(loss <= loss[best] + np.nan_to_num(self.se[best])))


def _dealt(design: Design, count: int, seed: int) -> Folds:
    if design.units is None and design.follow_up.start is not None:
        raise ValueError(
            "Folds of (start, stop] rows need to know which rows belong together. Pass `id=` or "
            "`cluster=`; if each row is its own subject, `id=range(len(data))`."
        )
    units = whole_units(design)
    events = np.bincount(units.codes, design.follow_up.event)
    if count > units.size:
        raise ValueError(
            f"`cv={count}` asks for more folds than the {counted(units.size, units.noun)}. The "
            "rows of a cluster, a subject or a matched set stay in one fold."
        )
    shuffled = np.random.default_rng(seed).permutation(len(events))
    order = shuffled[np.argsort(-events[shuffled], kind="stable")]
    # Dealing there and back evens out units with many events.
    turn, seat = np.divmod(np.arange(len(events)), count)
    fold = np.empty(len(events), np.intp)
    fold[order] = np.where(turn % 2, count - 1 - seat, seat)
    return fold[units.codes]


def _given(design: Design) -> Folds:
    fold = design.groups["cv"].codes
    if torn := divided(design, fold):
        raise ValueError(
            f"The rows of {torn} lie in several folds, so they would train on themselves. Give "
            "each one fold, or pass `cv=10`."
        )
    return fold


def assign_folds(design: Design, count: int | None, seed: int) -> Folds:
    """`count` folds balanced by events; with None, those that the caller labelled."""
    if design.counts is not None:
        raise ValueError(
            "`cv=` cannot share one row's `counts` among folds. Repeat the rows, or pass the "
            "counts as `weights=` to keep each row in one fold."
        )
    fold = _given(design) if count is None else _dealt(design, count, seed)
    if len(np.unique(fold[design.follow_up.event])) < 2:
        raise ValueError("Cross-validation needs events in at least two folds.")
    return fold


def _scores(
    fitter: PathFitter, coef: Float[np.ndarray, "lambdas p"], held: np.ndarray, measure: str
) -> Numbers:
    sample = fitter.sample
    columns, weights, offset, _ = sample.problem
    padded = np.pad(coef, ((0, padded_size(len(coef), 128) - len(coef)), (0, 0)))
    if measure == "deviance":
        arguments = columns, offset, sample.risk, weights, weights * ~held
        found = np.asarray(fitter.call(held_out_deviance, padded, *arguments))
        return np.asarray(found[: len(coef)] / weights[held].sum())
    rows = np.flatnonzero(held)
    padding = padded_size(len(rows) + 1, 256) - len(rows)
    rows = np.pad(rows, (padding, 0))  # the sample's first row is padding too
    risk = arranged_risk(fitter.design, sample.order[rows], padding, "breslow")
    found = fitter.call(
        held_out_concordance, padded, columns[:, rows], offset[rows], risk, weights[rows]
    )
    return np.asarray(found)[: len(coef)]


def cross_validate(
    fitter: PathFitter,
    lambdas: Numbers,
    fold: Folds,
    measure: str,
    reporter: Callable[[], Callable[[int], None]],
) -> Validation:
    """`reporter` makes a function that hears how far one fold's path has come."""
    sample, count, stopped = fitter.sample, int(fold.max()) + 1, Event()
    weights = np.asarray(sample.problem.weights)
    fold = np.where(weights > 0, fold[sample.order], -1)

    def score(number: int) -> Numbers:
        show = reporter()

        def report(done: int) -> None:
            if stopped.is_set():
                raise CancelledError
            show(done)

        held, scores = fold == number, np.full(len(lambdas), np.nan)
        coef = np.asarray(fitter.solve(lambdas, report, weights * ~held).coef)
        scores[: len(coef)] = _scores(fitter, coef, held, measure)
        return scores

    # Much of a path runs on one core, so two folds are under way at once.
    with Workers(2) as pool:
        try:
            scores = np.array(list(pool.map(score, range(count))))
        finally:
            stopped.set()
    scored = ~np.isnan(scores[:, 0])  # concordance needs a pair
    if scored.sum() < 2:
        raise ValueError(
            f"Fewer than two folds have a {measure} at the first lambda. Use fewer folds, larger "
            "`lambdas`, or `measure='deviance'`."
        )
    scores, sizes = scores[scored], np.bincount(fold + 1, weights)[1:][scored]
    mean = np.average(scores, axis=0, weights=sizes)
    spread = np.average((scores - mean) ** 2, axis=0, weights=sizes)
    return Validation(measure, len(sizes), mean, np.sqrt(spread / (len(sizes) - 1)))
