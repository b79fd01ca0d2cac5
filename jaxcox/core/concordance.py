"""Concordant pairs, counted as the inversions between two orders of the rows.

Sort rows by time, latest first, and then by score; sort them again by score and then by time. A
row that precedes an event in the first order and follows it in the second outlived that event
with a lower score. A (start, stop] row has a second entry, of opposite weight, where it starts.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxcox.core.indexing import AnyArray, Index, as_column, dense_ranks, inverse, namespace
from jaxcox.core.inversions import sum_above
from jaxcox.core.likelihood import Scalar, row_values, weigh
from jaxcox.core.meshes import alike, on_any_mesh
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import as_float, previous, running_sum
from jaxcox.core.sums import Rows, sum_by, take
from jaxcox.core.undefined import nan_derivatives
from jaxcox.ordering import argsort

type Entries = Float[Array, " entries"]


class Runs(NamedTuple):
    """How the entries of one order fall into groups, and within those into runs of one time."""

    restart: Bool[AnyArray, " entries"]  # where a group begins
    first: Index  # the first entry of each entry's run


class Pairs(NamedTuple):
    """Two orders of the entries, which hold all that the counts need of times and scores."""

    rows: Index  # of the entries, in the order by time
    stops: Bool[AnyArray, " entries"]  # whether an entry is its row's stop, or else its start
    position: Index  # where each of those stands in the order by score
    strata: Runs  # of the order by time
    scores: Runs  # of the order by score


def _sort(key: Index) -> tuple[Index, Index]:
    """The sorted keys and their order, which keeps equal keys in turn."""
    if namespace(key) is jnp:
        return lax.sort_key_val(jnp.asarray(key), jnp.arange(len(key), dtype=jnp.int32))
    order = argsort(np.asarray(key))
    return key.take(order).astype(np.int32, copy=False), order.astype(np.int32)


def _runs(group: Index, slot: Index) -> Runs:
    xp = namespace(group, slot)
    restart, later = (x != xp.concatenate([x[:1], x[:-1]]) for x in (group, slot))
    first = xp.where(restart | later, xp.arange(len(slot), dtype=xp.int32), 0)
    return Runs(restart, np.maximum.accumulate(first) if xp is np else lax.cummax(first))


def order_pairs(rank: Index, slot: Index, start: Index | None, stratum: Index | None) -> Pairs:
    """Index the pairs in which a row is at risk when another ends.

    Args:
        rank: Of each row's score, from 0 for the highest.
        slot: Rises with the stratum and then backwards in time. Where events and censored rows
            share a time, the events have the higher slot.
        start: The first slot past a row's time at risk, if it has one.
        stratum: Codes that rise with the slots.
    """
    xp, rows = namespace(rank, slot, start, stratum), len(rank)
    if start is not None:  # a row's two entries cancel outside its stratum
        slot, rank, stratum = xp.concatenate([slot, start]), xp.tile(rank, 2), None
    elif stratum is not None:
        rank = dense_ranks(stratum, rank)
    ranks, source = _sort(rank)
    slot, by_time = _sort(slot.take(source))
    source = source.take(by_time)
    by_score = _sort(ranks.take(by_time))[1]
    stratum = xp.zeros_like(slot) if stratum is None else stratum.take(source)
    runs = _runs(stratum, slot), _runs(ranks, slot.take(by_score))
    stops = source < rows
    return Pairs(xp.where(stops, source, source - rows), stops, inverse(by_score), *runs)


def _before_run(x: Entries, runs: Runs) -> Entries:
    """The sum of x over the earlier runs of each entry's group."""
    decay = jnp.where(runs.restart, 0, jnp.ones_like(x))
    return take(decay * previous(running_sum(x, decay)), runs.first)


@jax.jit
@on_any_mesh
def _concordance(weights: Rows, pairs: Pairs, factor: Rows) -> tuple[Scalar, Float[Array, " 3"]]:
    """Also the concordant, discordant and tied pairs. Each counts `factor` of its event."""
    weights, (rows, stops, position, strata, scores), factor = alike((weights, pairs, factor))
    weights = take(weights, rows)
    at_risk = jnp.where(stops, weights, -weights)
    events = weights * jnp.where(stops, take(factor, rows), 0)
    same_score = _before_run(sum_by(at_risk, position, len(position)), scores)
    concordant = jnp.sum(events * sum_above(at_risk, position))
    tied = jnp.sum(events * take(same_score, position))
    total = jnp.sum(events * _before_run(at_risk, strata))
    return (concordant + tied / 2) / total, jnp.stack([concordant, total - concordant - tied, tied])


@jax.jit
def concordance_influence(
    weights: Rows, pairs: Pairs, factor: Rows
) -> tuple[tuple[Scalar, Float[Array, " 3"]], Rows]:
    """The concordance with its counts, and its derivative in each row's weight."""
    return jax.value_and_grad(_concordance, has_aux=True)(weights, pairs, factor)


@on_any_mesh
def concordance_index(eta: ArrayLike, risk: RiskSets, weights: ArrayLike | None = None) -> Scalar:
    """Harrell's concordance: the share of pairs in which the earlier event has the higher `eta`.

    A pair is an event and a row of its risk set that has no event at that time. Equal predictors
    count half. With no pairs, or a NaN in a row of positive weight, the result is NaN.

    Args:
        eta: A risk score for each row, in the order given to `risk_sets`.
        risk: From `risk_sets`, with either method for ties.
        weights: Case weights; a pair counts by their product. A row of weight 0 is absent.
    """
    xp = namespace(eta, risk)
    scores = xp.asarray(as_column(eta, "eta", risk.rows))
    like = as_float(scores[:0])
    case_weights = row_values(weights, "weights", risk.rows, like, 1)
    weighted = weigh(risk, case_weights)
    rank = dense_ranks(scores)
    point = xp.asarray(risk.point)
    slot = 2 * point + xp.asarray(risk.event, xp.int32)
    start = stratum = None
    if risk.last is not None:
        start = xp.maximum(2 * xp.asarray(risk.last) + 2, slot)
    else:
        stratum = xp.cumsum(xp.asarray(risk.tracks[0].restart), dtype=xp.int32)[point]
    pairs = order_pairs(rank.max() - rank, slot, start, stratum)
    estimate, _ = _concordance(weighted.row, pairs, weighted.factor.astype(like.dtype))
    unknown = jnp.any((scores != scores) & (weighted.row > 0))
    estimate = jnp.where(unknown, jnp.nan, estimate * weighted.poison)
    estimate = nan_derivatives(estimate, risk.outcome)
    return nan_derivatives(estimate, (scores, case_weights), jnp.isnan(estimate))
