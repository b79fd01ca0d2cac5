"""Survival in discrete time: a Bernoulli term for each interval in which a row is at risk."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxcox.core.forks import check_not_forked
from jaxcox.core.indexing import as_column
from jaxcox.core.likelihood import Scalar, check_reduction, row_values
from jaxcox.core.scans import as_float
from jaxcox.core.undefined import nan_derivatives


def check_link(link: str) -> None:
    if link not in ("logit", "cloglog"):
        raise ValueError(f"`link` must be 'logit' or 'cloglog', not {link!r}.")


def surviving(eta: Array, link: str) -> Array:
    """-log(1 - hazard)."""
    return jax.nn.softplus(eta) if link == "logit" else jnp.exp(eta)


def failing(eta: Array, link: str) -> Array:
    """-log(hazard)."""
    if link == "logit":
        return jax.nn.softplus(-eta)
    # Above 7 the hazard is 1 to the last bit. Below -15 a series keeps exp from underflowing.
    small = eta < -15
    rate = jnp.exp(jnp.minimum(eta, 7))
    return jnp.where(small, rate / 2 - eta, -jnp.log(-jnp.expm1(-jnp.where(small, 1, rate))))


def interval_masks(
    start: Int[Array, " rows"], stop: Int[Array, " rows"], event: Bool[Array, " rows"], width: int
) -> tuple[Bool[Array, "rows width"], Bool[Array, "rows width"]]:
    """Where rows at risk in intervals start + 1 .. stop survive, and where they fail."""
    number = lax.broadcasted_iota(stop.dtype, (len(stop), width), 1) + 1
    at_risk = (start[:, None] < number) & (number <= stop[:, None])
    failed = at_risk & (number == stop[:, None]) & event[:, None]
    return at_risk & ~failed, failed


@partial(jax.jit, static_argnames=("link", "reduction"))
def _loss(
    logits: Float[Array, "rows intervals"],
    given: tuple[Array, Array, Array],
    weights: Float[Array, " rows"],
    link: str,
    reduction: str,
) -> Scalar:
    start, stop, event = whole = [x.astype(jnp.int32) for x in given]
    width, present = logits.shape[1], weights > 0
    valid = present & (start >= 0) & (start + event <= stop) & (stop <= width) & (event >> 1 == 0)
    for rounded, x in zip(whole, given, strict=True):
        valid &= rounded.astype(x.dtype) == x
    poison = jnp.where(jnp.all(valid | (weights == 0)), jnp.ones((), logits.dtype), jnp.nan)

    event = (event == 1) & present
    survived, failed = interval_masks(start, jnp.where(present, stop, 0), event, width)
    terms = jnp.where(survived, surviving(jnp.where(survived, logits, 0), link), 0).sum(axis=1)
    terms += jnp.where(event, failing(jnp.where(failed, logits, 0).sum(axis=1), link), 0)
    total, size = poison * jnp.sum(weights * terms), jnp.sum(weights)
    total = nan_derivatives(total, (logits, weights), jnp.isnan(total))
    return total if reduction == "sum" else total / jnp.where(size > 0, size, 1)


def discrete_loss(
    logits: ArrayLike,
    interval: ArrayLike,
    event: ArrayLike,
    *,
    start: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    link: str = "logit",
    reduction: str = "mean",
) -> Scalar:
    """The negative log likelihood of a discrete-time model, as a training loss.

    Intervals are numbered from 1, so that `logits[:, 0]` belongs to interval 1. An interval out of
    range, or an event other than 0 or 1, gives NaN unless that row has weight 0.

    Args:
        logits: The hazard on the scale of `link`, with shape (rows, intervals).
        interval: The interval of each row's event; for a censored row, the last one that it
            survived, or 0 if there is none.
        event: 1 where the row ends in an event, 0 where it is censored.
        start: For late entry, how many intervals pass before each row is at risk.
        weights: Case weights. A row of weight 0 is absent, whatever else it holds.
        link: "logit" or "cloglog".
        reduction: "mean" divides by the weighted number of rows; "sum" does not divide.
    """
    check_not_forked()
    check_link(link)
    check_reduction(reduction)
    scores = as_float(logits)
    if scores.ndim != 2:
        raise ValueError(f"`logits` must have shape (rows, intervals), not {scores.shape}.")
    rows = len(scores)
    first = jnp.zeros(rows, jnp.int32) if start is None else as_column(start, "start", rows)
    given = first, as_column(interval, "interval", rows), as_column(event, "event", rows)
    loss = _loss(scores, given, row_values(weights, "weights", rows, scores, 1), link, reduction)
    return nan_derivatives(loss, given)
