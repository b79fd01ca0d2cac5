"""The negative log partial likelihood: log risk sums, then a sum over events."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Shaped
from numpy.typing import ArrayLike

from jaxcox.core.indexing import as_column
from jaxcox.core.meshes import on_any_mesh
from jaxcox.core.risk import RiskSets, risk_sets
from jaxcox.core.scans import as_float
from jaxcox.core.sums import Points, Rows, Sums, risk_sums, sum_by, take
from jaxcox.core.undefined import nan_derivatives

type Scalar = Float[Array, ""]


class Terms(NamedTuple):
    """A number for each term of the sum over events."""

    first: Points  # one for each event time
    later: Float[Array, " steps"]  # Efron has a further step for each further tied event


class Weighted(NamedTuple):
    """What the likelihood needs of the weights. A solver computes this once."""

    row: Rows  # 0 where a row is absent
    factor: Shaped[Array, " rows"]  # on a row's own event: whether it has one, or its multiplier
    term: Terms  # the mean weight of the tied events (Breslow: their sum), times their multiplier
    removed: Float[Array, " steps"]  # the share of the tied events that has left the risk set
    poison: Scalar  # 1, or NaN if a row that is present holds an impossible value

    @property
    def event(self) -> Rows:
        return self.row * self.factor.astype(self.row.dtype)


def weigh(risk: RiskSets, weights: Rows, multipliers: Points | None = None) -> Weighted:
    """Weights by row and by term. `multipliers` scale each event time's part, and may be signed."""
    present = weights > 0
    impossible = jnp.any((weights != 0) & (risk.invalid | ~present))
    poison = jnp.where(impossible, jnp.nan, jnp.ones((), weights.dtype))
    row = jnp.where(present, weights, 0)
    factor = jnp.asarray(risk.event)
    if multipliers is not None:
        factor = jnp.where(risk.event, take(multipliers, risk.point), 0)
    first = sum_by(row * factor.astype(row.dtype), risk.point, risk.points)
    if risk.step_point.size == 0:
        return Weighted(row, factor, Terms(first, first[:0]), first[:0], poison)
    tied = sum_by((present & risk.event).astype(jnp.int32), risk.point, risk.points)
    first /= jnp.maximum(tied, 1).astype(row.dtype)
    tied = take(tied, risk.step_point)
    used = risk.step_rank < tied
    later = jnp.where(used, take(first, risk.step_point), 0)
    removed = jnp.where(used, risk.step_rank.astype(row.dtype) / tied.astype(row.dtype), 0)
    return Weighted(row, factor, Terms(first, later), removed, poison)


def efron_mixture(shift: Points, risk: RiskSets, weighted: Weighted) -> tuple[Array, Array]:
    """A later step's risk sum, as so much of its own point's sum plus so much of the one before.

    The point before a tied one holds just the survivors, so no step needs a subtraction.
    """
    gap = take(shift, risk.step_point - 1) - take(shift, risk.step_point)
    return 1 - weighted.removed, weighted.removed * jnp.exp(jnp.minimum(gap, 0))


def denominators(sums: Sums, risk: RiskSets, weighted: Weighted) -> Terms:
    """The risk sum of each term, relative to its point's shift; 1 for a term without events."""
    own, before = efron_mixture(sums.shift, risk, weighted)
    later = own * take(sums.value, risk.step_point) + before * take(sums.value, risk.step_point - 1)
    return jax.tree.map(
        lambda w, x: jnp.where(w != 0, x, 1), weighted.term, Terms(sums.value, later)
    )


def log_risk_sums(sums: Sums, risk: RiskSets, weighted: Weighted) -> Terms:
    """The likelihood's first piece, from `risk_sums`; 0 for a term without events."""
    return jax.tree.map(
        lambda w, shift, value: jnp.where(w != 0, shift, 0) + jnp.log(value),
        weighted.term,
        Terms(sums.shift, take(sums.shift, risk.step_point)),
        denominators(sums, risk, weighted),
    )


def event_sum(eta: Rows, log_sums: Terms, weighted: Weighted) -> Scalar:
    """The likelihood's second piece."""
    first, later = (jnp.sum(w * x) for w, x in zip(weighted.term, log_sums, strict=True))
    event = weighted.event
    own = jnp.sum(event * jnp.where(event != 0, eta, 0))
    return weighted.poison * (first + later - own)


def likelihood(eta: Rows, risk: RiskSets, weighted: Weighted) -> Scalar:
    """Both pieces."""
    sums, _ = risk_sums(eta, risk, weighted.row)
    return event_sum(eta, log_risk_sums(sums, risk, weighted), weighted)


def row_values(values: Any, name: str, rows: int, like: Array, default: float) -> Rows:
    """An optional argument with a value a row, in the dtype of `like`."""
    if values is None:
        return jnp.full(rows, default, like.dtype)
    return jnp.asarray(as_column(values, name, rows), like.dtype)


@jax.jit
def weighted_likelihood(
    eta: Rows, risk: RiskSets, weights: Rows, multipliers: Points | None = None
) -> Scalar:
    """`neg_log_partial_likelihood` for arguments that are already in shape."""
    return likelihood(eta, risk, weigh(risk, weights, multipliers))


@jax.jit
def _checked_likelihood(
    eta: Rows, risk: RiskSets, weights: Rows, multipliers: Points | None
) -> Scalar:
    value = likelihood(eta, risk, weigh(risk, weights, multipliers))
    return nan_derivatives(value, (eta, weights, multipliers), jnp.isnan(value))


@on_any_mesh
def neg_log_partial_likelihood(
    eta: ArrayLike,
    risk: RiskSets,
    weights: ArrayLike | None = None,
    *,
    multipliers: ArrayLike | None = None,
) -> Scalar:
    """Cox's negative log partial likelihood, summed over events.

    Args:
        eta: The log relative hazard of each row, in the order given to `risk_sets`.
        risk: From `risk_sets`.
        weights: Case weights. A row of weight 0 is absent, whatever else it holds.
        multipliers: A signed factor on the terms of each event time, indexed by `risk.point`.
    """
    scores, factors = as_float(as_column(eta, "eta", risk.rows)), None
    if multipliers is not None:
        factors = row_values(multipliers, "multipliers", risk.points, scores, 1)
    case_weights = row_values(weights, "weights", risk.rows, scores, 1)
    value = _checked_likelihood(scores, risk, case_weights, factors)
    # Only the order of the times counts. With `eta` in their place, nothing would be learnt.
    return nan_derivatives(value, risk.outcome)


def check_reduction(reduction: str) -> None:
    if reduction not in ("mean", "sum"):
        raise ValueError(f"`reduction` must be 'mean' or 'sum', not {reduction!r}.")


@on_any_mesh
def cox_loss(
    eta: ArrayLike,
    time: ArrayLike,
    event: ArrayLike,
    *,
    start: ArrayLike | None = None,
    strata: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    ties: str = "efron",
    reduction: str = "mean",
) -> Scalar:
    """The negative log partial likelihood of a batch, as a training loss.

    `reduction="mean"` divides by the weighted number of events, and gives 0 if there are none;
    `"sum"` does not divide. Under `jit`, pass times through `rank_times` first.
    """
    check_reduction(reduction)
    risk = risk_sets(time, event, start=start, strata=strata, ties=ties)
    total = neg_log_partial_likelihood(eta, risk, weights)
    if reduction == "sum":
        return total
    events = jnp.sum(jnp.where(risk.event, row_values(weights, "weights", risk.rows, total, 1), 0))
    return total / jnp.where(events > 0, events, 1)
