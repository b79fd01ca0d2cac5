"""How each row of a fit is exposed at the event times, which its robust curves need."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from jaxcox.core.splines import Layout, Matrix, Vector
from jaxcox.data.design import Design
from jaxcox.inference.hazards import Baseline
from jaxcox.inference.influence import ByEntry, Exposure, Sandwich
from jaxcox.inference.risk_table import risk_table
from jaxcox.models.requests import event_times
from jaxcox.models.sample import Sample

_NODES = 8


def _log_slopes(log: ByEntry, variance: ByEntry) -> ByEntry:
    """The log of minus the derivative of each log increment in its risk sum S.

    Breslow's increment is W / S for events of total weight W, with the variance W / S^2. Efron's
    sums such terms. In both the derivative is the variance over the increment.
    """
    with np.errstate(divide="ignore"):
        return np.asarray(log + np.log(variance))


def sandwich(
    design: Design,
    sample: Sample,
    eta: Float[np.ndarray, " padded"],
    baseline: Baseline,
    dfbeta: Float[np.ndarray, "rows p"],
) -> Sandwich:
    """For proportional hazards, with or without Fine and Gray's carried rows."""
    table, position = risk_table(design), sample.position
    (enter, leave, event, _), strata = table.rows, table.strata
    slopes = _log_slopes(*baseline.increments[:2])[:, None]
    # Each stratum's risks are scaled to its own size, so that neither factor overflows.
    shift = np.zeros(len(baseline.ends))
    shift[baseline.strata] = np.nan_to_num(slopes[:, 0], neginf=0)
    logs = np.where(enter < leave, eta[position] + shift[strata], -np.inf)
    risks = (design.case_weights * np.exp(logs))[:, None]
    slopes = np.exp(slopes - shift[baseline.strata, None])
    exposure = Exposure(np.arange(len(strata)), strata, enter, leave, event, risks, slopes)
    if (carried := sample.risk.carried) is not None:
        rows = np.flatnonzero(np.asarray(carried.track.cells[0])[position] < sample.risk.points)
        logs = (eta + np.asarray(carried.row))[position[rows]] + shift[strata[rows]]
        later = np.column_stack([0 * logs, design.case_weights[rows] * np.exp(logs)])
        chance = np.exp(np.asarray(carried.point)[event_times(design, sample).points])
        spans = rows, strata[rows], leave[rows], table.bounds[strata[rows] + 1], rows < 0
        exposure = Exposure._make(
            [
                *map(np.append, exposure[:5], spans, strict=True),
                np.vstack([np.pad(risks, ((0, 0), (0, 1))), later]),
                np.hstack([slopes, slopes * chance[:, None]]),
            ]
        )
    return Sandwich(design, strata, table.bounds, exposure, dfbeta)


def varying_sandwich(
    design: Design,
    x: Matrix,
    layout: Layout,
    runs: Sequence[slice],
    coef: Vector,
    baseline: Baseline,
    dfbeta: Float[np.ndarray, "rows q"],
) -> Sandwich:
    """With `tv()`. A row has a span in each run of event times, and a risk at each of its nodes."""
    table, width = risk_table(design), 1 if layout.stepped else _NODES
    (enter, leave, event, _), strata = table.rows, table.strata
    slopes, parts = np.zeros((len(table.times), width)), []
    place = np.searchsorted(layout.scale.times, table.times)
    keys = baseline.strata * np.int64(len(layout.places)) + place
    offset = np.zeros(len(x)) if design.offset is None else design.offset
    logs = _log_slopes(baseline.log_hazard, baseline.variance)
    for run in runs:
        piece, inside = layout.piece(run, width), (place >= run.start) & (place < run.stop)
        shift, nodes = np.median(logs[inside]), len(piece.values)
        slopes[inside, :nodes] = (
            piece.shares[:, place[inside] - run.start] * np.exp(logs[inside] - shift)
        ).T
        begin, end = (
            np.searchsorted(keys, strata * np.int64(len(layout.places)) + bound)
            for bound in (run.start, run.stop)
        )
        begin, end = np.maximum(begin, enter), np.minimum(end, leave)
        rows = np.flatnonzero(begin < end)
        eta = x[rows][:, layout.owner] @ (piece.values * coef).T + (offset[rows] + shift)[:, None]
        risks = np.pad(design.case_weights[rows, None] * np.exp(eta), ((0, 0), (0, width - nodes)))
        parts.append(
            (rows, strata[rows], begin[rows], end[rows], (event & (end == leave))[rows], risks)
        )
    exposure = Exposure._make([*map(np.concatenate, zip(*parts, strict=True)), slopes])
    return Sandwich(design, strata, table.bounds, exposure, dfbeta)
