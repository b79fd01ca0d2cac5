"""Harrell's and Uno's concordance, with standard errors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.checks import counted
from jaxcox.core.compiled import run
from jaxcox.core.concordance import concordance_influence, order_pairs
from jaxcox.core.indexing import padded_size
from jaxcox.data.design import Design, caller_scope
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.bands import FewClusters, few_clusters
from jaxcox.inference.curves import read_times
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.report import Printed, Report
from jaxcox.metrics.censoring import backward_keys, observation, trained_chance
from jaxcox.metrics.direction import check_timeless_risk
from jaxcox.metrics.inputs import precision_of, read_outcome, read_training
from jaxcox.metrics.predictions import line_up, read_table
from jaxcox.round_off import snap
from jaxcox.times import tied_ranks

_SMALLEST_ROWS = 2048


@dataclass(frozen=True, repr=False)
class Concordance(Printed):
    """The share of comparable pairs that a score puts in the right order; NaN without pairs."""

    estimate: float
    se: float
    concordant: float  # pairs, each counted by its weight
    discordant: float
    tied: float  # in the score
    method: str
    _facts: str
    _few: FewClusters | None = None

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Normal limits, or with clusters Student's, kept between 0 and 1."""
        z = critical_value(level)
        margin = (z if self._few is None else float(self._few.widen(z))) * self.se
        return max(self.estimate - margin, 0.0), min(self.estimate + margin, 1.0)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        values = [self.estimate, self.se, *self.interval(level)]
        return pd.DataFrame([values], ["concordance"], ["estimate", "se", "lower", "upper"])

    def __float__(self) -> float:
        return self.estimate

    def _report(self) -> Report:
        widened = f", {self._few}" if self._few else ""
        pairs = (
            f"Pairs: {self.concordant:,.0f} concordant, {self.discordant:,.0f} discordant, "
            f"{self.tied:,.0f} tied in the score. Limits are 95%{widened}."
        )
        title = f"{self.method.capitalize()}'s concordance"
        return Report(title, [self._facts, self.summary(), pairs])


def _event_factors(
    design: Design, method: str, max_time: Any, train: Design | None
) -> Float[np.ndarray, " rows"]:
    """How much the pairs of each row's event count."""
    if method not in ("harrell", "uno"):
        raise ValueError(f"`method` must be 'harrell' or 'uno', not {method!r}.")
    if train is not None and method != "uno":
        raise ValueError("`train=` gives censoring weights, which only `method='uno'` uses.")
    follow_up = design.follow_up
    time, counts = follow_up.values[follow_up.time_rank], follow_up.event
    if max_time is not None:
        if np.ndim(max_time):
            raise ValueError("`max_time` must be one time.")
        last, precision = read_times(max_time, "max_time"), precision_of(design, max_time)
        counts = counts & (time <= snap(last, follow_up.values, precision))
    if method == "harrell":
        return counts.astype(float)
    if train is None:
        own = observation(design, design.strata)
        chance = own.chance[own.stop]
    else:
        chance, present = trained_chance(time, design, train), design.case_weights > 0
        # An event that no row outlasts is in no pair, and needs no weight.
        last = time == time[present].max()
        paired = ~last | (last & present & ~follow_up.event).any()
        if np.isnan(chance[counts & present & paired]).any():
            warn(
                DataWarning(
                    "The concordance is NaN: some events lie past the end of follow-up of `train`, "
                    f"which cannot weigh them. Pass `max_time={train.follow_up.values[-1]}`."
                )
            )
            return np.full(len(time), np.nan)
    return np.divide(counts, chance**2, out=np.zeros(len(time)), where=chance > 0)


def _variance(design: Design, influence: Float[np.ndarray, " rows"]) -> float:
    """The infinitesimal jackknife. A counted row stands for so many independent subjects."""
    if (units := design.units) is not None:
        if units.size < 2:
            return np.nan
        influence = np.bincount(units.codes, influence)
    return float(np.sum(influence**2 / design.unit_copies()))


def design_concordance(
    design: Design,
    score: Float[np.ndarray, " rows"],
    *,
    method: str = "harrell",
    max_time: Any = None,
    train: Design | None = None,
) -> Concordance:
    """The concordance of a score for the rows in use, with the design's weights and groups."""
    rows = len(score)
    padding = 0, padded_size(rows, _SMALLEST_ROWS) - rows

    def padded(index: Any) -> Any:
        return None if index is None else np.pad(index, padding, "edge")

    factor = _event_factors(design, method, max_time, train)
    stop, start = backward_keys(design, design.strata)
    # Equal rows can get predictors that differ in the last bit, so round-off ties as in times.
    rank, slot = tied_ranks(-np.asarray(score, float)), 2 * stop + design.follow_up.event
    indices = rank, slot, None if start is None else 2 * start, design.strata
    pairs = order_pairs(*map(padded, indices))
    weights = design.case_weights
    arguments = np.pad(weights, padding), pairs, np.pad(factor, padding)
    (estimate, counts), slope = run(concordance_influence, *arguments, cells=4 * len(pairs.rows))

    present = weights > 0
    events = design.total(present & design.follow_up.event)
    facts = f"{counted(design.total(present), 'row')}, {counted(events, 'event')}"
    if design.strata is not None:
        facts += "; pairs within strata"
    if max_time is not None:
        facts += f"; events up to time {max_time}"
    if groups := design.units:
        facts += f"; standard error for {counted(groups.size, 'cluster')} of {groups.name}"
    se = _variance(design, np.asarray(slope)[:rows] * weights) ** 0.5
    concordant, discordant, tied = np.asarray(counts).clip(0).tolist()
    few = few_clusters(design, design.cluster.codes) if design.cluster and se > 0 else None
    return Concordance(float(estimate), se, concordant, discordant, tied, method, facts, few)


def concordance(
    outcome: str | Surv,
    score: Any,
    *,
    data: Any = None,
    method: str = "harrell",
    max_time: Any = None,
    train: Surv | None = None,
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    id: Any = None,
) -> Concordance:
    """The share of comparable pairs in which the earlier event has the higher score.

    A pair is an event and a row at risk that has no event at that time. Equal scores count half.
    `weights`, `counts`, `strata`, `cluster` and `id` are as in `fit`.

    Args:
        outcome: `Surv(time, event)` or `Surv(start, stop, event)`; or that as a formula.
        score: A value for each row, or a column of `data`. A higher one means an earlier event.
        data: The frame for a formula.
        method: "harrell", or "uno", which weighs pairs so that censoring does not sway the result.
        max_time: Count only the events up to this time.
        train: The outcome from which Uno's method estimates censoring; by default, `outcome`.
    """
    keywords = {"weights": weights, "counts": counts, "strata": strata}
    known = read_outcome(outcome, data, keywords | {"cluster": cluster, "id": id}, caller_scope())
    table = read_table(score, "score", known)
    if table.is_survival:
        raise ValueError(
            "`score` holds survival curves, but a higher score must mean an earlier event. Pass "
            "`fit.predict(new)`, or the risk at one time, `1 - curves.estimate[time]`."
        )
    if (width := table.values.shape[1]) != 1:
        raise ValueError(f"`score` must have one value a row, not {width} columns.")
    design, scores = line_up(table, known, [0])
    training = read_training(train, design)
    found = design_concordance(
        design, scores[:, 0], method=method, max_time=max_time, train=training
    )
    if found.estimate < 0.5:
        check_timeless_risk(table, scores[:, 0], design)
    return found
