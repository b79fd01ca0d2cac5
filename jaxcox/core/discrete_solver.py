"""The regression eta[i, k] = alpha[k] + x[i]'beta, fitted without a row for each i and k.

Coefficients are alpha and then beta. Rows are stacked in blocks, so that only one block's table of
rows x intervals exists at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.derivatives import Coef, Evaluation
from jaxcox.core.discrete import failing, interval_masks, surviving
from jaxcox.core.indexing import AnyArray
from jaxcox.core.inverse import invert
from jaxcox.core.newton import Minimum, minimise
from jaxcox.core.products import Square, dot
from jaxcox.core.stopping import StepLimit
from jaxcox.core.sums import add_at, take

type Cells = Float[Array, "rows intervals"]


class Blocks(NamedTuple):
    """Each row is at risk in intervals start + 1 .. stop, and may fail in the last."""

    x: Float[AnyArray, "*blocks rows p"]  # within -1 and 1
    offset: Float[AnyArray, "*blocks rows"]
    weights: Float[AnyArray, "*blocks rows"]
    start: Int[AnyArray, "*blocks rows"]
    stop: Int[AnyArray, "*blocks rows"]
    event: Bool[AnyArray, "*blocks rows"]
    share: Float[AnyArray, "*blocks rows"]  # of the weight, in the last interval


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Regression:
    blocks: Blocks
    used: Bool[AnyArray, " intervals"]  # the others have no finite alpha, and say nothing of beta
    link: str = field(metadata={"static": True})


def _derivatives(term: Callable[..., Array], eta: Array, link: str) -> tuple[Array, Array, Array]:
    """An elementwise function with its first and second derivative."""
    ones = (jnp.ones_like(eta),)
    (value, slope), (_, bend) = jax.jvp(
        lambda eta: jax.jvp(partial(term, link=link), (eta,), ones), (eta,), ones
    )
    return value, slope, bend


def _cells(coef: Coef, rows: Blocks, model: Regression, expected: bool) -> tuple[Cells, ...]:
    """The weighted loss of each row in each interval, its slope in eta, and its curvature."""
    width, link, used = len(model.used), model.link, jnp.asarray(model.used)[None, :]
    score = dot(jnp.asarray(rows.x), coef[width:]) + rows.offset
    eta = coef[None, :width] + score[:, None]
    weights, start, stop, event, share = map(jnp.asarray, rows[2:])
    survived, failed = interval_masks(start, stop, event, width)
    last = jnp.arange(1, width + 1, dtype=stop.dtype)[None, :] == stop[:, None]
    weights = weights[:, None] * jnp.where(last, share[:, None], 1)
    lives = _derivatives(surviving, eta, link)
    dies = _derivatives(failing, (take(coef, jnp.maximum(rows.stop - 1, 0)) + score)[:, None], link)
    if expected:
        # For any link this product is hazard'^2 / (hazard * (1 - hazard)).
        bend = -lives[1] * _derivatives(failing, eta, link)[1]
        lives, dies = (*lives[:2], bend), (*dies[:2], bend)
    return tuple(
        weights * jnp.where(used & survived, a, jnp.where(used & failed, b, 0))
        for a, b in zip(lives, dies, strict=True)
    )


def _evaluate(coef: Coef, model: Regression, expected: bool = False) -> Evaluation:
    def add(totals: tuple[Array, ...], rows: Blocks) -> tuple[tuple[Array, ...], None]:
        loss, slope, bend = _cells(coef, rows, model, expected)
        x = jnp.asarray(rows.x)
        parts = loss.sum(), slope.sum(axis=0), dot(slope.sum(axis=1), x), bend.sum(axis=0)
        parts += dot(bend.T, x), dot(x.T * bend.sum(axis=1)[None, :], x)  # type: ignore[assignment]
        return tuple(map(jnp.add, totals, parts, strict=True)), None

    k, p = len(model.used), model.blocks.x.shape[-1]
    zeros = tuple(jnp.zeros(shape, coef.dtype) for shape in [(), k, p, k, (k, p), (p, p)])
    value, by_alpha, by_beta, diagonal, cross, square = lax.scan(add, zeros, model.blocks)[0]
    hessian = jnp.block([[jnp.diag(diagonal), cross], [cross.T, square]])
    return Evaluation(
        value, jnp.concatenate([by_alpha, by_beta]), lambda: (hessian, jnp.diagonal(hessian))
    )


def _invert(matrix: Square, floor: Coef, width: int) -> Square:
    """`invert`, where the block of the first `width` coefficients is diagonal."""
    diagonal, cross = jnp.diagonal(matrix)[:width], matrix[:width, width:]
    own = jnp.where(diagonal > floor[:width], 1 / diagonal, 0)
    means = cross * own[:, None]
    inner = invert(matrix[width:, width:] - dot(cross.T, means), floor[width:])
    side = -dot(means, inner)
    return jnp.block([[jnp.diag(own) - dot(side, means.T), side], [side.T, inner]])


@jax.jit
def solve_discrete(model: Regression, ridge: Coef, init: Coef, max_steps: StepLimit) -> Minimum:
    """Minimise the negative log likelihood plus `sum(ridge * coef**2) / 2`."""

    def objective(coef: Coef) -> Evaluation:
        at = _evaluate(coef, model)
        hessian, magnitude = at.curvature()
        return Evaluation(
            at.value + jnp.sum(ridge * coef**2) / 2,
            at.gradient + ridge * coef,
            lambda: (hessian + jnp.diag(ridge), magnitude),
        )

    rows = model.blocks
    return minimise(
        objective,
        init,
        jnp.zeros((len(init), len(init)), init.dtype),
        active=jnp.concatenate([model.used, jnp.any(rows.x != 0, axis=(0, 1))]) | (ridge > 0),
        unit=jnp.mean(rows.weights, where=rows.event),
        rows=rows.weights.size,
        max_steps=max_steps,
        quasi=False,
        invert=partial(_invert, width=len(model.used)),
    )


@jax.jit
def expected_covariance(
    model: Regression, ridge: Coef, coef: Coef, free: Bool[Array, " p"]
) -> Square:
    """The penalised inverse of Fisher's information, which R's `glm` reports, on `free`."""
    information = _evaluate(coef, model, expected=True).curvature()[0]
    floor = jnp.where(free, jnp.zeros_like(coef), jnp.inf)
    return _invert(information + jnp.diag(ridge), floor, len(model.used))


@jax.jit
def discrete_sandwich(
    model: Regression,
    coef: Coef,
    cov: Square,
    cluster: Int[Array, "blocks rows"] | None,
    copies: Float[Array, "*clusters"],
) -> Square:
    """The robust covariance, where cluster k (or row k) stands for `copies[k]` identical ones."""

    def scores(rows: Blocks) -> Float[Array, "rows width"]:
        slope = _cells(coef, rows, model, False)[1]
        return jnp.concatenate([slope, rows.x * slope.sum(axis=1, keepdims=True)], axis=1)

    def square(scores: Array, copies: Array) -> Square:
        return dot(scores.T / copies[None, :], scores)

    if cluster is None:
        meat = lax.scan(
            lambda total, part: (total + square(scores(part[0]), part[1]), None),
            jnp.zeros_like(cov),
            (model.blocks, copies),
        )[0]
    else:
        totals = lax.scan(
            lambda total, part: (add_at(total, part[1], scores(part[0])), None),
            jnp.zeros((len(copies), len(coef)), coef.dtype),
            (model.blocks, cluster),
        )[0]
        meat = square(totals, copies)
    robust = dot(dot(cov, meat), cov)
    return (robust + robust.T) / 2
