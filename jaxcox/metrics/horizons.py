"""Who has had the event by each of some times, and who is known not to, with their weights."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxcox.checks import listing
from jaxcox.data.design import Design
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.steps import Times
from jaxcox.metrics.censoring import chance_at, observation, trained_chance
from jaxcox.round_off import snap


class Status(NamedTuple):
    """Each row's share of the population at one time; 0 for a row that was not observed then."""

    failed: Float[np.ndarray, " rows"]
    surviving: Float[np.ndarray, " rows"]
    incidence: float  # one minus the outcome's own Kaplan-Meier estimate


def statuses(
    design: Design, times: Times, train: Design | None = None, precision: str = "float64"
) -> Iterator[Status | None]:
    """For each time in turn; None where follow-up, or that of `train`, cannot tell who survives.

    `precision` is the coarsest in which the times or the data came.
    """
    follow_up, own = design.follow_up, observation(design)
    event, stop = follow_up.event, follow_up.values[follow_up.time_rank]
    start = -np.inf if follow_up.start_rank is None else follow_up.values[follow_up.start_rank]
    share = design.case_weights / own.population
    jumps = np.divide(share * event, own.chance[own.stop], out=0 * share, where=share > 0)
    end = stop[share > 0].max()
    none_survives = np.all(event[(stop == end) & (share > 0)])
    times = snap(times, follow_up.values, precision)
    times = np.minimum(times, end) if none_survives else times
    if train is None:
        failed, chances = jumps, chance_at(times, own)
    else:
        known = trained_chance(np.append(stop, times), design, train)
        at_stop, chances = np.split(known, [len(stop)])
        failed = np.where(share * event > 0, share / at_stop, 0)

    for time, chance in zip(times, chances, strict=True):
        observed, ended = share * ((start < time) & (time <= stop)), stop <= time
        if observed.any() and chance > 0:
            surviving = observed * ~(ended & event) / chance
            yield Status(np.where(ended, failed, 0), surviving, jumps @ ended)
        else:
            yield None


def warn_of_unscored(
    times: Times, unobserved: Bool[np.ndarray, " times"], unpredicted: Bool[np.ndarray, " times"]
) -> None:
    """One warning for all the times that get NaN."""
    outcomes = "no row is under observation, as past the follow-up of the outcome or of `train`"
    curves = "some curves have ended, as past a fit's follow-up without `tail=`"
    causes = {outcomes: unobserved, curves: unpredicted & ~unobserved}
    if said := [f"at {listing(times[at])}, where {why}" for why, at in causes.items() if at.any()]:
        warn(DataWarning(f"The score is NaN {'; and '.join(said)}. Choose earlier times."))
