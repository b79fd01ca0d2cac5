"""Telling survival from risk, which are easily passed for each other.

Survival never rises with time. Otherwise only the outcomes can tell: predictions are refused if
they clearly mirror good ones, get a warning if they probably do, and are scored if merely poor.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxcox.data.design import Design
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.steps import Times
from jaxcox.metrics.horizons import Status, statuses
from jaxcox.metrics.predictions import Table, Values, own_times

type Column = Float[np.ndarray, " rows"]

_ROUND_OFF = 1e-6  # of a probability in float32
_CLEAR = 3  # standard errors
_LIKELY = 1.645  # which useless predictions exceed one time in twenty


def _are_probabilities(values: Values) -> bool:
    return not np.any((values < -_ROUND_OFF) | (values > 1 + _ROUND_OFF))


def _whole(table: Table) -> int:
    """What would stand for certainty, were these probabilities: 1, or 100 in percent."""
    return 100 if np.any(table.values > 10) else 1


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


def _may_be_mirror_image(match: _Match) -> bool:
    """Whether it predicts well and one minus it does worse, though not beyond chance."""
    level = match.bias < min(match.mirrored_bias + match.noise, 0.05 + _CLEAR * match.noise)
    return match.useful and level and match.ranking > _LIKELY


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
        match = _match(survival[:, k], status.failed, status.surviving, design)
        message = (
            f"the risk of an event by time {times[k]:g}, but must be survival. {remedy} If it is "
            "survival, pass a frame that has a second time."
        )
        if _is_mirror_image(match):
            raise ValueError(f"`{name}` matches {message}")
        if _may_be_mirror_image(match):
            warn(DataWarning(f"`{name}` looks like {message}"))


def _as_survival(score: Values, times: Times, design: Design) -> dict[float, _Match]:
    """How well a score would do as survival, at each time that the outcomes reach."""
    columns = np.broadcast_to(score, (len(score), len(times))).T
    return {
        time: _match(column, status.surviving, status.failed, design)
        for time, column, status in zip(times, columns, statuses(design, times), strict=True)
        if status is not None and not np.isnan(column).any()
    }


def _is_falling_score(matches: list[_Match], percent: bool) -> bool:
    """Hazards may fall with time too. They rank rows as risks do, or are far from survival."""
    ranking = np.mean([match.ranking for match in matches] or [0])
    far = any(match.bias > 0.1 + _CLEAR * match.noise for match in matches)
    return bool(ranking < -_LIKELY or (far and (percent or ranking < _LIKELY)))


def check_risk(table: Table, score: Values, times: Times, design: Design) -> None:
    """As `check_survival`, in percent too. One column of `score` may serve for all `times`."""
    whole = _whole(table)
    table, score, percent = replace(table, values=table.values / whole), score / whole, whole > 1
    if table.is_survival or not _are_probabilities(table.values):
        return
    remedy = (
        f"but a higher score must mean an earlier event. Pass `{whole} - survival`. If it is a "
        f"score, subtract {whole}, which keeps its order."
    )
    moves, points = _trend(table, times), score * whole
    # A flag, or points on a scale to 100, may well protect.
    if moves > 0 or (moves == 0 and np.allclose(points, points.round(), 0, _ROUND_OFF)):
        return
    matches = _as_survival(score, times, design)
    if moves < 0:
        if not _is_falling_score(list(matches.values()), percent):
            raise ValueError(f"`{table.name}` falls with time as survival does, {remedy}")
        return
    # A score need not be calibrated, so it counts as survival only if it is.
    clear = [
        time
        for time, match in matches.items()
        if match.useful
        and match.bias < 0.05 + _CLEAR * match.noise
        and match.ranking > 1
        and _is_mirror_image(match)
    ]
    if clear and not percent:  # many a measurement lies between 0 and 100
        raise ValueError(f"`{table.name}` matches survival at time {clear[0]:g}, {remedy}")
    if likely := clear or [time for time, match in matches.items() if _may_be_mirror_image(match)]:
        warn(DataWarning(f"`{table.name}` looks like survival at time {likely[0]:g}, {remedy}"))


def check_timeless_risk(table: Table, score: Column, design: Design) -> None:
    """Were it survival, its time would be that at which Kaplan-Meier's estimate meets its mean."""
    whole = _whole(table)
    if not _are_probabilities(table.values / whole) or not design.follow_up.event.any():
        return
    follow_up = design.follow_up
    grid = np.unique(follow_up.values[follow_up.time_rank[follow_up.event]])
    grid = grid[:: -(-len(grid) // 32)]
    try:
        risks = [np.inf if s is None else s.incidence for s in statuses(design, grid)]
    except ValueError:  # recurrent events, or gaps, leave no survival curve to compare with
        return
    mean = np.average(score, weights=design.case_weights) / whole
    time = grid[[np.argmin(np.abs(1 - mean - np.array(risks)))]]
    check_risk(table, score[:, None], time, design)
