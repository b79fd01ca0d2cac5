"""Telling survival from risk, which are easily passed for each other.

Over several times the direction in which they move settles it. At one time only the outcomes can:
predictions are refused if they mirror good ones, and not for merely being poor.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcox.data.design import Design
from jaxcox.inference.steps import Times
from jaxcox.metrics.horizons import Status, statuses
from jaxcox.metrics.predictions import Table, Values, own_times

type Column = Float[np.ndarray, " rows"]

_ROUND_OFF = 1e-6  # of a probability in float32
_CLEAR = 3  # standard errors


def _are_probabilities(values: Values) -> bool:
    return not np.any((values < -_ROUND_OFF) | (values > 1 + _ROUND_OFF))


def _trend(table: Table, times: Times) -> int:
    """1 if nearly all movement is upwards, -1 if downwards, and else 0.

    A labelled table counts whole, though only its columns for `times` are scored.
    """
    own = own_times(table)
    order = (times[: table.values.shape[1]] if own is None else own).argsort()
    changes = np.diff(table.values[:, order], axis=1)
    up, down = (np.sum(x, where=x > _ROUND_OFF) for x in (changes, -changes))
    return int(up > 9 * down) - int(down > 9 * up)


class _Match(NamedTuple):
    """How well a column predicts a yes or no for each row."""

    ranking: float  # their correlation, in standard errors
    bias: float  # how far its mean is from the share of yes
    mirrored_bias: float  # the same for one minus the column
    noise: float  # the standard error of that share
    useful: bool  # whether its Brier score is about as good as that of a constant, or better


def _match(values: Column, yes: Column, no: Column, design: Design) -> _Match:
    yes, no = (part / (yes.sum() + no.sum()) for part in (yes, no))
    shares, truth = yes + no, yes.sum()
    size = 1 / np.sum(shares**2 / design.repeats)
    mean, null = shares @ values, truth * (1 - truth)
    variance, covariance = shares @ (values - mean) ** 2, yes @ (values - mean)
    varies = null > 0 and variance > _ROUND_OFF**2
    return _Match(
        covariance * np.sqrt(size / (variance * null)) if varies else 0,
        abs(mean - truth),
        abs(1 - mean - truth),
        np.sqrt((null + 1 / size) / size),
        yes @ (1 - values) ** 2 + no @ values**2 < 1.05 * null,
    )


def _is_mirror_image(match: _Match) -> bool:
    """Whether the outcomes clearly favour the column over one minus it, by ranking or by level."""
    if match.ranking > _CLEAR:
        return match.bias < match.mirrored_bias + 2 * match.noise
    by_level = match.mirrored_bias > match.bias + _CLEAR * match.noise
    return match.useful and by_level and (match.ranking > 1 or match.bias < 0.005)


def _most_telling(design: Design, times: Times) -> tuple[int, Status] | None:
    """The time at which failed and surviving rows are most evenly mixed."""
    known = ((k, s) for k, s in enumerate(statuses(design, times)) if s is not None)
    return max(known, key=lambda at: at[1].incidence * (1 - at[1].incidence), default=None)


def check_survival(table: Table, survival: Values, times: Times, design: Design) -> None:
    """`survival` is the part of `table` that will be scored at `times`."""
    if table.is_survival:
        return
    name = table.name
    if not _are_probabilities(survival):
        raise ValueError(
            f"`{name}` must hold probabilities, but runs from {np.nanmin(survival):g} to "
            f"{np.nanmax(survival):g}. Pass curves such as `fit.survival(new, times)`, not scores."
        )
    remedy = "For risks, pass one minus them."
    if (moves := _trend(table, times)) > 0:
        raise ValueError(f"`{name}` rises with time as risks do, but must be survival. {remedy}")
    if moves == 0 and (found := _most_telling(design, times)):
        k, status = found
        if _is_mirror_image(_match(survival[:, k], status.failed, status.surviving, design)):
            raise ValueError(
                f"`{name}` matches the risk of an event by time {times[k]:g}, but must be "
                f"survival. {remedy} If it is survival, pass a frame that has a second time."
            )


def _refuse_survival(name: str, sign: str) -> ValueError:
    return ValueError(
        f"`{name}` {sign}, but a higher score must mean an earlier event. Pass `1 - survival`. If "
        "it is a score, subtract 1, which keeps its order."
    )


def _matches_survival(score: Column, status: Status | None, design: Design) -> bool:
    """A score need not be calibrated, so it counts as survival only if it is. A flag never does."""
    if status is None or np.isin(score, (0, 1)).all():
        return False
    match = _match(score, status.surviving, status.failed, design)
    level = match.bias < 0.05 + _CLEAR * match.noise
    return match.useful and level and match.ranking > 1 and _is_mirror_image(match)


def check_risk(table: Table, score: Values, times: Times, design: Design) -> None:
    """As `check_survival`. One column of `score` may serve for all `times`."""
    if table.is_survival or not _are_probabilities(table.values):
        return
    moves = _trend(table, times)
    if moves < 0:
        raise _refuse_survival(table.name, "falls with time as survival does")
    for k, status in enumerate(statuses(design, times) if moves == 0 else ()):
        if _matches_survival(score[:, min(k, score.shape[1] - 1)], status, design):
            raise _refuse_survival(table.name, f"matches survival at time {times[k]:g}")


def check_timeless_risk(table: Table, score: Column, design: Design) -> None:
    """Were it survival, its time would be that at which Kaplan-Meier's estimate meets its mean."""
    if not _are_probabilities(table.values) or not design.follow_up.event.any():
        return
    follow_up = design.follow_up
    grid = np.unique(follow_up.values[follow_up.time_rank[follow_up.event]])
    grid = grid[:: -(-len(grid) // 32)]
    try:
        risks = [np.inf if s is None else s.incidence for s in statuses(design, grid)]
    except ValueError:  # recurrent events, or gaps, leave no survival curve to compare with
        return
    mean = np.average(score, weights=design.case_weights)
    time = grid[[np.argmin(np.abs(1 - mean - np.array(risks)))]]
    check_risk(table, score[:, None], time, design)
