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


class _Pool(NamedTuple):
    """Each block's rows, weighted by their risks at one node."""

    eta: Float[Array, " blocks"]  # the log of their total
    means: Float[Array, "blocks p"]
    moments: Float[Array, "blocks p p"]


class _Sample(NamedTuple):
    eta: Rows
    columns: Columns
    weights: Rows


def _gather(problem: Problem, rows: AnyArray) -> tuple[Array, Array, Array]:
    present, rows = rows >= 0, jnp.maximum(rows, 0)
    columns = jnp.stack([take(column, rows) for column in problem.columns])
    return columns, jnp.where(present, take(problem.weights, rows), 0), take(problem.offset, rows)


def _each(function: Callable[..., Any], used: AnyArray, *arguments: Any) -> Any:
    """`function` along the first axis of the arguments, and zeros wherever it is not `used`."""
    traced = jax.jit(function)

    def one(item: tuple[Array, Any]) -> Any:
        zeros = jax.tree.map(jnp.zeros_like, traced.eval_shape(*item[1]))
        return lax.cond(item[0], lambda: traced(*item[1]), lambda: zeros)

    return lax.map(one, (used, arguments))


def _pools(
    problem: Problem, part: Part, coefs: Float[AnyArray, "nodes p"], skip: bool = True
) -> _Pool:
    """For all nodes at once, so that each block is read once and stays in cache."""

    def pool(rows: Int[Array, " size"]) -> _Pool:
        columns, weights, offset = _gather(problem, rows)
        offset += jnp.log(jnp.where(jnp.any(weights > 0), weights, 1))
        eta = dot(jnp.asarray(coefs), columns) + offset[None, :]
        shift = lax.stop_gradient(eta).max(axis=1)
        risks = jnp.exp(eta - shift[:, None])
        whole = jnp.concatenate([jnp.ones_like(offset)[None, :], columns])
        sums = dot((risks[:, None, :] * whole[None]).reshape(-1, len(rows)), whole.T)
        sums = sums.reshape(len(coefs), len(whole), len(whole))
        means = sums / sums[:, :1, :1]
        return _Pool(shift + jnp.log(sums[:, 0, 0]), means[:, 0, 1:], means[:, 1:, 1:])

    if skip:
        pools = _each(pool, part.blocks[:, 0] >= 0, part.blocks)
    else:  # the reverse derivative of a branch would copy the problem for each block
        pools = lax.map(jax.checkpoint(pool), part.blocks)
    return _Pool(*(jnp.swapaxes(x, 0, 1) for x in pools))


def _sampler(problem: Problem, part: Part) -> Callable[[Coef, _Pool], _Sample]:
    """The part at one node, as an ordinary sample."""
    columns, weights, offset = _gather(problem, part.rows)
    filled = (take(problem.weights, jnp.maximum(part.blocks, 0)) > 0) & (part.blocks >= 0)
    weights = weights.at[part.slots].set(filled.any(axis=1).astype(weights.dtype))

    def sample(coef: Coef, pool: _Pool) -> _Sample:
        eta = (dot(coef, columns) + offset).at[part.slots].set(pool.eta)
        return _Sample(eta, columns.at[:, part.slots].set(pool.means.T), weights)

    return sample


def _expansion(problem: Problem, part: Part) -> Callable[[Coef, _Pool, Points], Expansion]:
    sample = _sampler(problem, part)

    def expand(coef: Coef, pool: _Pool, multipliers: Points) -> Expansion:
        eta, columns, weights = sample(coef, pool)
        at = passes(eta, part.risk, weigh(part.risk, weights, multipliers))
        value, gradient, curvature = along_columns(at, columns, part.risk)
        hessian, magnitude = curvature()
        spread = pool.moments - pool.means[:, :, None] * pool.means[:, None, :]
        within = jnp.tensordot(take(at.expected, part.slots), spread, 1)
        return Expansion(value, gradient, hessian + within, magnitude + jnp.diagonal(within))

    return expand


@jax.jit
def expand_nodes(problem: Problem, part: Part, nodes: Nodes) -> Expansion:
    pools = _pools(problem, part, nodes.coef)
    return _each(_expansion(problem, part), nodes.used, nodes.coef, pools, nodes.multipliers)


@jax.jit
def tilt_nodes(
    problem: Problem, part: Part, nodes: Nodes, covs: Float[Array, "nodes p p"]
) -> Float[Array, "nodes p"]:
    """The gradient of trace(cov x Hessian), by which REML's determinant follows the estimate."""
    expand = _expansion(problem, part)

    def trace(coef: Coef, pool: _Pool, multipliers: Points, cov: Square) -> Scalar:
        return jnp.sum(cov * expand(coef, pool, multipliers).hessian)

    pools, pull = jax.vjp(lambda coefs: _pools(problem, part, coefs, skip=False), nodes.coef)
    arguments = nodes.coef, pools, nodes.multipliers, covs
    direct, through_pools = _each(jax.grad(trace, (0, 1)), nodes.used, *arguments)
    return direct + pull(through_pools)[0]


@jax.jit
def score_nodes(problem: Problem, part: Part, nodes: Nodes) -> Float[Array, "nodes p _"]:
    """What each of the part's rows adds to the score, and then each of its pooled rows."""
    sample, risk = _sampler(problem, part), part.risk
    pooled, pooled_weights, pooled_offset = _gather(problem, part.blocks)
    pooled_offset += jnp.log(pooled_weights)

    def scores(coef: Coef, pool: _Pool, multipliers: Points) -> Array:
        eta, columns, weights = sample(coef, pool)
        own = score_residuals(eta, columns, risk, weights, weights.__mul__, multipliers)
        expected = take(jax.grad(weighted_likelihood)(eta, risk, weights, multipliers), part.slots)
        shares = jnp.exp(jnp.tensordot(coef, pooled, 1) + pooled_offset - pool.eta[:, None])
        departures = (pooled - pool.means.T[:, :, None]) * expected[None, :, None]
        members = shares[None] * (own[:, part.slots, None] - departures)
        return jnp.concatenate([own, members.reshape(len(coef), -1)], axis=1)

    pools = _pools(problem, part, nodes.coef)
    return _each(scores, nodes.used, nodes.coef, pools, nodes.multipliers)


@jax.jit
def hazard_nodes(problem: Problem, part: Part, nodes: Nodes) -> Float[Array, "nodes _ points"]:
    """The log of each increment of the hazard, its log relative variance, and the risk set's means.

    All three are smooth in the coefficients, so they can be interpolated like the likelihood.
    """
    sample = _sampler(problem, part)

    def logs(eta: Rows, weights: Rows) -> tuple[Points, Points]:
        steps = hazard_increments(eta, part.risk, weights)
        hazard, variance = (jnp.where(steps.hazard > 0, x, 1) for x in steps[1:])
        shift = jnp.where(steps.hazard > 0, steps.shift, -1e200)
        return shift + jnp.log(hazard), jnp.log(variance / hazard**2)

    def table(coef: Coef, pool: _Pool) -> Array:
        eta, columns, weights = sample(coef, pool)
        log_hazard, push, variance = jax.linearize(lambda x: logs(x, weights), eta, has_aux=True)
        return jnp.concatenate([jnp.stack([log_hazard, variance]), -lax.map(push, columns)])

    return _each(table, nodes.used, nodes.coef, _pools(problem, part, nodes.coef))
