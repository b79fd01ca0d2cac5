"""Who has had the event by each of some times, and who is known not to, with their weights."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.data.design import Design
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.curves import Times, read_times
from jaxcox.inference.incidence import Incidence
from jaxcox.metrics.censoring import chance_at, observation
from jaxcox.metrics.inputs import Predictions

_ROUND_OFF = 2.0**-50  # of a time, as curves forgive it


class Status(NamedTuple):
    """Each row's share of the population at one time; 0 for a row that was not observed then."""

    failed: Float[np.ndarray, " rows"]
    surviving: Float[np.ndarray, " rows"]
    incidence: float  # one minus the outcome's own Kaplan-Meier estimate


def table_and_times(predictions: Any, times: Any, name: str = "times") -> tuple[Any, Times]:
    """Curves and frames name their own times, of which `times` may choose some."""
    if isinstance(predictions, Incidence) or getattr(predictions, "of_incidence", None) is True:
        raise TypeError(
            "These are one cause's incidences, not survival curves, and the metrics would count "
            "competing events as censored. Score a model of the time to any event."
        )
    table = getattr(predictions, "estimate", predictions)
    if not isinstance(table, pd.DataFrame) or isinstance(table.columns, pd.RangeIndex):
        if times is None:
            raise TypeError(f"Pass `{name}`: the time that each column of the predictions is for.")
        own = read_times(times)
    elif times is None:
        own = read_times(table.columns, "the predictions' columns")
    else:
        own = read_times(times)
        if table.columns.dtype.kind in "iufm":
            known = read_times(table.columns)
            if len(unknown := own[~np.isin(own, known)]):
                raise ValueError(
                    f"The predictions have no column for time {unknown[0]:g}. Predict at the same "
                    "`times`, or go by position with `.to_numpy()`."
                )
            table = table.iloc[:, [int(np.argmax(known == time)) for time in own]]
    if len(own) == 0:
        raise ValueError("`times` is empty.")
    return table, own


def check_columns(table: Predictions, times: Times, name: str) -> None:
    if table.shape[1] != len(times):
        raise ValueError(
            f"`{name}` must have a column for each of the {len(times):,} `times`, but has "
            f"{table.shape[1]:,}."
        )


def check_survival(survival: Predictions, times: Times) -> None:
    check_columns(survival, times, "survival")
    if survival.min() < 0 or survival.max() > 1 + 1e-6:
        raise ValueError(
            f"`survival` must hold probabilities, but runs from {survival.min():g} to "
            f"{survival.max():g}. Pass curves such as `fit.survival(new, times)`, not scores."
        )


def statuses(design: Design, train: Design | None, times: Times) -> Iterator[Status | None]:
    """For each time in turn; None, with a warning, where follow-up cannot tell who survives."""
    event, own = design.follow_up.event, observation(design)
    stop, start = own.time[own.stop], -np.inf if own.start is None else own.time[own.start]
    curve = own if train is None else observation(train)
    share = design.case_weights / own.population
    jumps = np.divide(share * event, own.chance[own.stop], out=0 * share, where=share > 0)
    failed = jumps if train is None else share * event / chance_at(stop, curve)
    end = stop[share > 0].max()
    none_survives = np.all(event[(stop == end) & (share > 0)])

    for before, after in times[:, None] + np.outer(np.abs(times), [-_ROUND_OFF, _ROUND_OFF]):
        observed, ended = share * ((start < before) & (before <= stop)), stop <= after
        if observed.any() or (none_survives and end <= after):
            surviving = observed * ~(ended & event) / chance_at(before, curve)
            yield Status(failed * ended, surviving, jumps @ ended)
        else:
            message = "Times at which no row is under observation get NaN. Choose other `times`."
            warn(DataWarning(message))
            yield None
