"""A Cox fit with one more column, from the fit without it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxcox.core.derivatives import Coef
from jaxcox.core.likelihood import Scalar, weigh
from jaxcox.core.newton import Flag, apply
from jaxcox.core.products import Square, dot
from jaxcox.core.refine import FAR, likelihood_near, refine
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import MAX_STEPS, Problem, sandwich, solve_centred
from jaxcox.core.sums import Rows


class Base(NamedTuple):
    """What all candidates share."""

    problem: Problem
    risk: RiskSets
    coef: Coef
    cov: Square  # zero for an aliased column
    tolerance: Scalar
    clusters: tuple[Int[Array, " rows"] | None, Array] | None  # as `sandwich` takes them


class Addition(NamedTuple):
    coef: Scalar
    variance: Scalar
    gain: Scalar  # in log likelihood
    converged: Flag
    aliased: Flag
    diverged: Int[Array, ""]  # the direction in which the candidate's coefficient runs away


def _last_variance(hessian: Callable[[Coef], Coef], guess: Square) -> tuple[Scalar, Flag]:
    """The last diagonal entry of the inverse of `hessian`, by conjugate gradients."""

    def advance(state: tuple) -> tuple:
        variance, residual, direction, remainder, steps = state
        image = hessian(direction)
        length = remainder / jnp.sum(direction * image)
        residual -= length * image
        step = apply(guess, residual)
        left = jnp.sum(residual * step)
        direction = step + left / remainder * direction
        return variance + length * remainder, residual, direction, left, steps + 1

    def unsure(state: tuple) -> Bool[Array, ""]:
        return state[3] > 1e-4 * state[0]  # the remainder is added, so far less than this is missed

    unit = jnp.zeros_like(guess[-1]).at[-1].set(1)
    start = jnp.zeros_like(unit[0]), unit, guess[-1], guess[-1, -1], jnp.int32(0)
    end = lax.while_loop(lambda state: unsure(state) & (state[4] < 20), advance, start)
    return end[0] + end[3], ~unsure(end) & (end[0] > 0)


def add_quickly(base: Base, column: Rows) -> Addition:
    """With no Hessian. Where the result is not `converged`, `add_carefully` decides."""
    columns, weights, offset, _ = base.problem
    near = likelihood_near(dot(base.coef, columns) + offset, base.risk, weights)
    likelihood = partial(jax.value_and_grad(near), weighted=weigh(base.risk, weights))

    # Less its projection on the base's columns, the candidate has an information of its own.
    (before, slope), push = jax.linearize(likelihood, jnp.zeros_like(offset))
    image = push(column)[1]
    shared = dot(columns, image)
    total, projection = jnp.sum(column * image), apply(base.cov, shared)
    information = total - jnp.sum(shared * projection)
    own = column - dot(projection, columns)

    def moved(change: Coef) -> Rows:
        return dot(change[:-1], columns) + change[-1] * own

    def gathered(by_row: Rows) -> Coef:
        return jnp.append(dot(columns, by_row), jnp.sum(own * by_row))

    guess = jnp.pad(base.cov, (0, 1)).at[-1, -1].set(1 / information)
    change, settled = refine(
        lambda change: gathered(likelihood(moved(change))[1]),
        jnp.zeros_like(guess[0]),
        gathered(slope),
        guess,
        10 * base.tolerance,  # the evaluation below gives one more step
    )
    (after, remaining), push = jax.linearize(likelihood, moved(change))
    variance, exact = _last_variance(lambda change: gathered(push(moved(change))[1]), guess)

    # `slope` bounds each row's part of the information, and so its rounding error.
    informed = information > 1e-7 * (total + jnp.sum(jnp.abs(slope) * column**2))
    sure = settled & exact & informed & jnp.all(jnp.abs(moved(change)) < FAR / 2)
    step = variance * jnp.sum(own * remaining)
    # Measured by the curvature here, which an outlier can make far less than that at the start.
    sure &= step**2 < variance * (100 * base.tolerance) ** 2
    return Addition(change[-1] - step, variance, before - after, sure, ~informed, jnp.int32(0))


def add_carefully(base: Base, column: Rows) -> Addition:
    """By the solver, on the rows where the candidate is not NaN."""
    known = column == column
    smaller = base.problem._replace(
        columns=jnp.where(known[None, :], base.problem.columns, 0),
        weights=jnp.where(known, base.problem.weights, 0),
    )
    larger = smaller._replace(
        columns=jnp.concatenate([smaller.columns, jnp.where(known, column, 0)[None, :]]),
        penalty=jnp.pad(smaller.penalty, (0, 1)),
    )
    init, cold = jnp.append(base.coef, 0), jnp.zeros_like(larger.penalty)
    before = solve_centred(smaller, base.risk, base.coef, cold[1:, 1:], MAX_STEPS)
    after = solve_centred(larger, base.risk, init, cold, MAX_STEPS)
    cov = after.cov if base.clusters is None else sandwich(after, larger, base.risk, *base.clusters)
    gain, aliased = after.loglik - before.loglik, after.aliased[-1]
    return Addition(after.coef[-1], cov[-1, -1], gain, after.converged, aliased, after.diverged[-1])
