"""The likelihood of one piece of time, at each of its nodes.

Only the rows that enter or leave during a piece need its risk sets. Those at risk throughout are
pooled, a block at a time: a block counts as one row with their total risk and their mean columns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.derivatives import Coef, along_columns, passes, score_residuals
from jaxcox.core.hazard import hazard_increments
from jaxcox.core.indexing import AnyArray
from jaxcox.core.likelihood import Scalar, weigh, weighted_likelihood
from jaxcox.core.products import Columns, Square, dot
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import Problem
from jaxcox.core.sums import Points, Rows, take

Blocked = Float[Array, "blocks size"]


class Part(NamedTuple):
    """The rows of a problem that a piece of time sees. An index of -1 stands for no row."""

    risk: RiskSets
    rows: Int[AnyArray, " rows"]  # for each row of `risk`
    slots: Int[AnyArray, " blocks"]  # the rows of `risk` that stand for blocks
    blocks: Int[AnyArray, "blocks size"]


class Nodes(NamedTuple):
    coef: Float[AnyArray, "nodes p"]
    multipliers: Float[AnyArray, "nodes points"]
    used: Bool[AnyArray, " nodes"]


class Expansion(NamedTuple):
    """A negative log likelihood to second order. See `Evaluation` for `magnitude`."""

    value: Any
    gradient: Any
    hessian: Any
    magnitude: Any


class _Pooled(NamedTuple):
    """A part at some coefficients, as an ordinary sample."""

    eta: Rows
    columns: Columns
    weights: Rows
    shares: Blocked  # of each pooled row in its block's risk
    means: Float[Array, "blocks p"]


def _gather(problem: Problem, rows: AnyArray, axis: int) -> tuple[Array, Array, Array]:
    present, rows = rows >= 0, jnp.maximum(rows, 0)
    columns = jnp.stack([take(column, rows) for column in problem.columns], axis)
    return columns, jnp.where(present, take(problem.weights, rows), 0), take(problem.offset, rows)


def _pooling(problem: Problem, part: Part) -> tuple[Callable[[Coef], _Pooled], Array]:
    """Also the columns of the pooled rows, as blocks x size x p."""
    columns, weights, offset = _gather(problem, part.rows, 0)
    pooled, pooled_weights, pooled_offset = _gather(problem, part.blocks, -1)
    filled = jnp.any(pooled_weights > 0, axis=1)
    weights = weights.at[part.slots].set(filled.astype(weights.dtype))
    pooled_offset += jnp.log(jnp.where(filled[:, None], pooled_weights, 1))

    def at(coef: Coef) -> _Pooled:
        # On a CPU these sums are several times faster as products of matrices.
        eta = dot(pooled.reshape(-1, len(coef)), coef).reshape(part.blocks.shape) + pooled_offset
        shift = lax.stop_gradient(eta).max(axis=1)
        risks = jnp.exp(eta - shift[:, None])
        total = risks.sum(axis=1)
        means = jnp.einsum("gb,gbp->gp", risks, pooled) / total[:, None]
        eta = (dot(coef, columns) + offset).at[part.slots].set(shift + jnp.log(total))
        own = columns.at[:, part.slots].set(means.T)
        return _Pooled(eta, own, weights, risks / total[:, None], means)

    return at, pooled


def _each(function: Callable[..., Any], nodes: Nodes, *more: Array) -> Any:
    """`function(coef, multipliers, ...)` at each node, and zeros for those that are not in use."""
    traced = jax.jit(function)

    def one(node: tuple[Array, ...]) -> Any:
        used, *arguments = node
        zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(*arguments))
        return lax.cond(used, lambda: traced(*arguments), lambda: zeros)

    return lax.map(one, (nodes.used, nodes.coef, nodes.multipliers, *more))


def _expansion(problem: Problem, part: Part) -> Callable[[Coef, Points], Expansion]:
    pooling, pooled = _pooling(problem, part)
    pooled = pooled.reshape(-1, pooled.shape[2])

    def expand(coef: Coef, multipliers: Points) -> Expansion:
        here = pooling(coef)
        at = passes(here.eta, part.risk, weigh(part.risk, here.weights, multipliers))
        value, gradient, curvature = along_columns(at, here.columns, part.risk)
        hessian, magnitude = curvature()
        expected = take(at.expected, part.slots)[:, None]
        moments = dot((pooled * (here.shares * expected).reshape(-1, 1)).T, pooled)
        within = moments - dot((here.means * expected).T, here.means)
        return Expansion(value, gradient, hessian + within, magnitude + jnp.diagonal(within))

    return expand


@jax.jit
def expand_nodes(problem: Problem, part: Part, nodes: Nodes) -> Expansion:
    return _each(_expansion(problem, part), nodes)


@jax.jit
def tilt_nodes(
    problem: Problem, part: Part, nodes: Nodes, covs: Float[Array, "nodes p p"]
) -> Float[Array, "nodes p"]:
    """The gradient of trace(cov x Hessian), by which REML's determinant follows the estimate."""
    expand = _expansion(problem, part)

    def trace(coef: Coef, multipliers: Points, cov: Square) -> Scalar:
        return jnp.sum(cov * expand(coef, multipliers).hessian)

    return _each(jax.grad(trace), nodes, covs)


@jax.jit
def score_nodes(problem: Problem, part: Part, nodes: Nodes) -> Float[Array, "nodes p _"]:
    """What each of the part's rows adds to the score, and then each of its pooled rows."""
    (pooling, pooled), risk = _pooling(problem, part), part.risk

    def scores(coef: Coef, multipliers: Points) -> Array:
        eta, columns, weights, shares, means = pooling(coef)
        own = score_residuals(eta, columns, risk, weights, weights.__mul__, multipliers)
        expected = take(jax.grad(weighted_likelihood)(eta, risk, weights, multipliers), part.slots)
        own_part = (means[:, None] - pooled) * expected[:, None, None]
        members = shares[:, :, None] * (own.T[part.slots, None] + own_part)
        return jnp.concatenate([own, members.reshape(-1, len(coef)).T], axis=1)

    return _each(scores, nodes)


@jax.jit
def hazard_nodes(problem: Problem, part: Part, nodes: Nodes) -> Float[Array, "nodes _ points"]:
    """The log of each increment of the hazard, its log relative variance, and the risk set's means.

    All three are smooth in the coefficients, so they can be interpolated like the likelihood.
    """
    pooling, _ = _pooling(problem, part)

    def logs(eta: Rows, weights: Rows) -> tuple[Points, Points]:
        steps = hazard_increments(eta, part.risk, weights)
        hazard, variance = (jnp.where(steps.hazard > 0, x, 1) for x in steps[1:])
        shift = jnp.where(steps.hazard > 0, steps.shift, -1e200)
        return shift + jnp.log(hazard), jnp.log(variance / hazard**2)

    def table(coef: Coef, _: Points) -> Array:
        eta, columns, weights = pooling(coef)[:3]
        log_hazard, push, variance = jax.linearize(lambda x: logs(x, weights), eta, has_aux=True)
        return jnp.concatenate([jnp.stack([log_hazard, variance]), -lax.map(push, columns)])

    return _each(table, nodes)
