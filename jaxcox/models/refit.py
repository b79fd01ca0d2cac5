"""Many fits of one arranged sample, each under its own weights."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd

from jaxcox.core.compiled import run
from jaxcox.core.indexing import padded_size
from jaxcox.core.products import Square
from jaxcox.core.replicates import Anchor, Witnesses, log_hazard, replicate, sensitivity
from jaxcox.core.risk import RiskSets, risk_sets
from jaxcox.core.solver import Problem, Solution
from jaxcox.data.design import Design
from jaxcox.devices import batched
from jaxcox.inference.bootstrap import Draws, Refits, with_slack
from jaxcox.inference.resampling import Weights
from jaxcox.models.estimation import estimate
from jaxcox.models.prediction import RiskModel
from jaxcox.models.requests import curve_request, event_times
from jaxcox.models.sample import Sample
from jaxcox.ordering import argsort

_TOLERANCE = 2e-6  # standard errors
_WITNESSES = 24  # for each column; all of them drop out of about 1 in 100,000 replicates


def tighten(sample: Sample, design: Design) -> Sample:
    """The sample sorted and with little padding, which many fits repay compiling for."""
    p, used = len(design.encoder.names), len(sample.order) - sample.padding
    padding = padded_size(used, 16) - used
    by_point = sample.padding + argsort(np.asarray(sample.risk.point)[sample.padding :])
    rows = np.concatenate([np.full(padding, by_point[0]), by_point])
    order, present = sample.order[rows], np.arange(len(rows)) >= padding

    follow_up = design.follow_up
    time, start = follow_up.time_rank[order], follow_up.start_rank
    event = follow_up.event[order] & present
    tied = np.any(np.diff(np.asarray(sample.risk.point)[rows[event]]) == 0)
    risk = risk_sets(
        time,
        event,
        start=None if start is None else np.where(present, start[order], time),
        strata=None if design.strata is None else design.strata[order],
        ties=sample.ties if tied else "breslow",  # the same likelihood, without empty steps
        compact=True,
    )
    columns, weights, offset, penalty = sample.problem
    problem = Problem(
        columns[:p].take(rows, axis=1), weights[rows] * present, offset[rows], penalty[:p, :p]
    )
    copies = None if sample.copies is None else sample.copies[rows]
    risk = replace(risk, time=None, stratum=None)
    return replace(sample, problem=problem, risk=risk, order=order, padding=padding, copies=copies)


def tolerance(sample: Sample) -> Any:
    """In model-based standard errors, which change with the scale of sampling weights."""
    events = np.asarray(sample.risk.event)
    typical = np.median(sample.problem.weights[events] / sample.subjects[events])
    return _TOLERANCE * float(typical) ** 0.5


def arranged_weights(sample: Sample, weights: Weights) -> Weights:
    """From weights for the rows of the design to weights for those of its sample."""
    arranged = weights.take(sample.order, axis=1)
    if sample.copies is not None:
        arranged *= sample.copies
    arranged[:, : sample.padding] = 0
    return arranged


def reweighted(sample: Sample, weights: Weights) -> Sample:
    """Under one replicate's weights. Rows that it lacks must not set the scale of its search."""
    arranged = arranged_weights(sample, weights[None])[0]
    return sample.changed(weights=arranged, columns=sample.problem.columns * (arranged > 0))


def _witnesses(problem: Problem, risk: RiskSets, cov: Square) -> Witnesses:
    """Pair each row with an event that it is at risk for; keep the pairs that tell the most."""
    random, point = np.random.default_rng(0), np.asarray(risk.point)
    events = np.flatnonzero(risk.event)
    events = events[argsort(point[events])]
    last, restart = risk.last, np.asarray(risk.tracks[0].restart)
    if last is None:
        ends = np.append(np.flatnonzero(restart), risk.points)
        last = ends[np.searchsorted(ends, point, side="right")] - 1
    low, high = np.searchsorted(point[events], point), np.searchsorted(point[events], last, "right")
    rows = np.flatnonzero((high > low) & (problem.weights > 0))
    pairs: Any = np.stack([events[random.integers(low[rows], high[rows])], rows])
    # An early event is at risk for little but itself, so each also meets the row that outlasts it.
    met = events[(events > 0) & (last[events - 1] >= point[events])]
    met = met[problem.weights[met - 1] > 0]
    pairs = np.hstack([pairs, [met, met - 1]])
    differences = np.take(problem.columns, pairs[1], 1) - np.take(problem.columns, pairs[0], 1)
    leverage = np.einsum("ij,ij->j", cov @ differences, differences)
    chosen = np.argsort(-leverage / random.exponential(size=len(leverage)))
    chosen = np.resize(chosen, _WITNESSES * len(cov))
    return Witnesses(pairs[:, chosen], differences[:, chosen])


def refitter(sample: Sample, design: Design, solution: Solution) -> Callable[[Weights], Refits]:
    """From a batch of weights for the design's rows to their fits, under the sample's penalty."""
    tight, p = tighten(sample, design), len(design.encoder.names)
    problem, risk = tight.problem, tight.risk
    coef, cov = solution.coef[:p], solution.cov[:p, :p]
    residuals = run(sensitivity, problem, risk, coef, cells=tight.cells)
    witnesses = _witnesses(problem, risk, cov)
    tables = problem.columns.T, residuals.T
    anchor = Anchor(problem, risk, coef, cov, *tables, witnesses, tolerance(tight))
    with jax.enable_x64(True):
        quickly = batched(replicate, anchor)

    def carefully(weights: Weights) -> Refits:
        found = jax.tree.map(lambda x: x[None], estimate(reweighted(sample, weights)))
        return with_slack(found, ~np.asarray(solution.aliased[:p]), np.sqrt(np.diag(cov)))

    def refit(weights: Weights) -> Refits:
        coefs, sure = map(np.array, quickly(arranged_weights(tight, weights)))
        fits: Any = Refits(
            coefs, sure, *(np.zeros(coefs.shape, kind) for kind in (bool, int, float))
        )
        for i in np.flatnonzero(~sure):
            for field, value in zip(fits, carefully(weights[i]), strict=True):
                field[i] = np.asarray(value)[0]
        return fits

    return refit


def resampled_curves(
    model: RiskModel, coef: np.ndarray, new: Any, times: Any, **options: Any
) -> tuple[pd.DataFrame, Callable[[Draws, Weights], np.ndarray]]:
    """The curves of a model with the linear score `coef`, and a function for its replicates'."""
    own, design, sample = model.survival(new, times, **options), model._design, model._sample
    source: Any = own.source
    keywords = {name: value for name, value in options.items() if name != "tail"}
    asked = curve_request(design, new, **dict.fromkeys(("given", "id", "start", "stop")) | keywords)
    x = asked.rows.matrix - sample.centre
    x = x if asked.paths is None else x[asked.paths.order]
    events = event_times(design, sample)
    restart = np.isin(np.arange(len(events.points)), events.bounds)
    shared = sample.problem.columns[: len(coef)], model._eta, sample.risk, events.points, restart
    with jax.enable_x64(True):
        baselines = batched(log_hazard, shared)

    def curve(change: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        moved = replace(
            source,
            baseline=replace(source.baseline, log_hazard=np.append(baseline, -np.inf)),
            rows=source.rows._replace(eta=source.rows.eta + x @ change),
        )
        return replace(own, source=moved).estimate.to_numpy()

    def curves(draws: Draws, weights: Weights) -> np.ndarray:
        changes = draws - coef
        found = baselines((changes, arranged_weights(sample, weights)))
        return np.stack(list(map(curve, changes, np.asarray(found), strict=True)))

    return own.estimate, curves
