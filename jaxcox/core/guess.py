"""A cheap guess at a fit's covariance, which usually saves all Hessians but the last."""

from dataclasses import replace

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxcox.core.derivatives import Coef
from jaxcox.core.inverse import invert
from jaxcox.core.likelihood import Scalar, Weighted
from jaxcox.core.products import Columns, Square, dot, gram
from jaxcox.core.risk import RiskSets
from jaxcox.core.sums import risk_sums

_GUESS_CELLS = 500_000  # in a smaller fit, the steps that it adds cost as much as a Hessian
_RUN = 1000  # neighbouring rows are read together, which is far faster


def guess_pays(columns: Columns) -> bool:
    p, rows = columns.shape
    return p > 2 and p * rows >= _GUESS_CELLS and rows >= 64 * p


def _informative_events(risk: RiskSets, weighted: Weighted) -> Scalar:
    """An event among m rows tells 1 - 1/m as much as one among many. That matters in pairs."""
    events = jnp.sum(weighted.event)
    if risk.last is not None or 8 * risk.points < risk.rows:  # few risk sets are small
        return events
    present = (weighted.row > 0).astype(events.dtype)
    sizes = risk_sums(jnp.zeros_like(present), replace(risk, bounded=True), present)[0].value
    return events - jnp.sum(weighted.term.first / jnp.maximum(sizes, 1))


def guessed_cov(
    columns: Columns, risk: RiskSets, weighted: Weighted, penalty: Square, reach: Coef
) -> Square:
    """As if each risk set had the spread of some evenly spaced rows; zero if they lack a column."""
    p, rows = columns.shape
    runs = min(max(320 * p, 16_384, rows // 8), rows) // _RUN
    gap = rows // runs

    def add(run: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        begin = run * gap + (gap - _RUN) // 2
        x, w = (lax.dynamic_slice_in_dim(a, begin, _RUN, -1) for a in (columns, weighted.row))
        return tuple(map(jnp.add, sums, (jnp.sum(w), dot(x, w), gram(x, w)), strict=True))

    zeros = tuple(lax.full_like(reach, 0, shape=(p,) * rank) for rank in range(3))
    total, means, moments = lax.fori_loop(0, runs, add, zeros)
    events, means, moments = _informative_events(risk, weighted), means / total, moments / total
    information = events * (moments - means[:, None] * means[None, :]) + penalty
    cov = invert(information, 1e-4 * events * jnp.diagonal(moments))
    return jnp.where(jnp.all((jnp.diagonal(cov) > 0) | (reach == 0)), cov, 0)
