"""The chance of being under observation, by which metrics weigh the rows that were.

Those at risk at t are those who survived to t and were observed then. So that chance is the weight
at risk over Kaplan-Meier's S(t-). For right-censored rows this is the censoring curve G(t-), with
events before tied censorings; it holds for late entry, gaps and split rows as well.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Real

from jaxcox.core.indexing import Index, dense_ranks
from jaxcox.data.design import Design
from jaxcox.metrics.inputs import precision_of
from jaxcox.round_off import snap


def backward_keys(design: Design, strata: Index | None) -> tuple[Index, Index | None]:
    """Each row's stop and start, ranked by stratum and then backwards in time."""
    stop, start = design.follow_up.time_rank, design.follow_up.start_rank
    keys = int(stop.max()) - (stop if start is None else np.concatenate([stop, start]))
    if strata is not None:
        keys = np.asarray(dense_ranks(np.resize(strata, len(keys)), keys))
    return keys[: len(stop)], None if start is None else keys[len(stop) :]


class Observation(NamedTuple):
    """The chance at each distinct time, latest first. It holds back to the next of them."""

    time: Real[np.ndarray, " keys"]
    chance: Float[np.ndarray, " keys"]  # 0 where nobody is at risk
    stop: Index  # where each row's own times are among those
    start: Index | None
    population: float  # the weight at risk if everyone were observed from the start


def check_one_event(design: Design) -> None:
    if design.id is not None and np.bincount(design.id.codes, design.follow_up.event).max() > 1:
        raise ValueError(
            f"A subject of `{design.id.name}` has several events, but this metric is about the "
            "time to one. Keep each subject's rows up to its first event."
        )


def observation(design: Design, strata: Index | None = None) -> Observation:
    check_one_event(design)
    follow_up, weights = design.follow_up, design.case_weights
    stop, start = backward_keys(design, strata)
    size = 1 + int(stop.max() if start is None else start.max())
    time, stratum = np.full(size, np.inf), np.zeros(size, int)
    for keys, ranks in ((start, follow_up.start_rank), (stop, follow_up.time_rank)):
        if keys is not None:
            time[keys], stratum[keys] = follow_up.values[ranks], 0 if strata is None else strata

    def at_risk(weights: np.ndarray) -> np.ndarray:
        left = 0 if start is None else np.bincount(start, weights, size)
        return (
            pd.Series(np.bincount(stop, weights, size) - left).groupby(stratum).cumsum().to_numpy()
        )

    # Whole numbers of rows tell an empty risk set from the rounding error of the weights.
    present = weights > 0
    rows, total = at_risk(present), at_risk(weights)
    events = np.bincount(stop, weights * follow_up.event, size)
    everyone = (rows == np.bincount(stop, present & follow_up.event, size)) & (rows > 0)
    surviving = np.where(everyone, 0, 1 - events / np.where(rows > 0, total, 1))
    before = pd.Series(surviving)[::-1].groupby(stratum[::-1]).shift(fill_value=1.0)
    before = before.groupby(stratum[::-1]).cumprod().to_numpy()[::-1]
    if np.any((before == 0) & (rows > 0)):
        raise ValueError(
            "Every row at risk has its event before later rows enter, so survival is estimated "
            "as 0 and those rows have no weight. Start follow-up at a later time, or pool strata."
        )
    chance = np.divide(total, before, out=np.zeros(size), where=rows > 0)
    top = pd.Series(chance).groupby(stratum).transform("max").to_numpy()
    chance = np.divide(chance, top, out=chance, where=top > 0)
    return Observation(time, chance, stop, start, top[0])


def chance_at(times: Real[np.ndarray, "*shape"], curve: Observation) -> Float[np.ndarray, "*shape"]:
    """From an unstratified curve, at times that have met its own. NaN past its follow-up."""
    last = int(np.argmax(curve.chance > 0))
    known, chance = curve.time[last:][::-1], curve.chance[last:][::-1]
    return np.append(chance, np.nan)[np.searchsorted(known, times)]


def trained_chance(
    times: Float[np.ndarray, " n"], design: Design, train: Design
) -> Float[np.ndarray, " n"]:
    """The chance at some of `design`'s times, as the training rows estimate it."""
    met = snap(times, train.follow_up.values, precision_of(design, train))
    return chance_at(met, observation(train))
