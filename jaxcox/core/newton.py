"""Newton's method for a convex objective, with quasi-Newton steps between exact Hessians."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.derivatives import Coef, Evaluation
from jaxcox.core.inverse import invert
from jaxcox.core.meshes import alike
from jaxcox.core.products import Square
from jaxcox.core.stopping import StepLimit, Stoppable, is_awaited

type Flag = Bool[Array, ""]
type Mask = Bool[Array, " p"]

_SLOW = 0.1  # a step that leaves more than this share of the decrement calls for a new Hessian
_REACH = 5.0  # how much further than its own size a scaled coefficient may move in a step


class Curvature(NamedTuple):
    hessian: Square  # the last exact one
    inverse: Square  # its inverse on the free columns, with the updates since
    free: Mask  # the columns that had information at the first exact Hessian
    lost: Mask  # those of them that have none now
    known: Flag  # whether there has been an exact Hessian


class NewtonState(NamedTuple):
    coef: Coef
    value: Float[Array, ""]
    gradient: Coef
    curvature: Curvature
    exact: Flag  # whether the curvature is that of `coef` itself
    step: Coef
    decrement: Float[Array, ""]  # twice the gain that a full step promises
    fraction: Float[Array, ""]  # of the step to try next
    settled: Flag  # no further step can be told from rounding error
    warm: Flag  # whether the first exact Hessian may be away from zero
    evaluations: Int[Array, ""]


class Minimum(NamedTuple):
    coef: Coef
    value: Float[Array, ""]
    gradient: Coef
    hessian: Square
    inverse: Square
    steps: Int[Array, ""]
    converged: Flag
    aliased: Mask
    diverged: Int[Array, " p"]


def apply(matrix: Square, vector: Coef) -> Coef:
    # A plain sum fuses with its neighbours, and is never done in TF32.
    return jnp.sum(matrix * vector[None, :], axis=1)


def _choose(condition: Flag, a: NewtonState, b: NewtonState) -> NewtonState:
    return jax.tree.map(lambda x, y: x if x is y else lax.select(condition, x, y), a, b)


def bfgs(inverse: Square, move: Coef, change: Coef) -> Square:
    bend = jnp.sum(move * change)
    ratio = jnp.where(bend > 0, move / bend, 0)
    image = apply(inverse, change)
    half = (bend + jnp.sum(change * image)) / 2 * ratio - image
    return inverse + half[:, None] * ratio[None, :] + ratio[:, None] * half[None, :]


def minimise(
    objective: Callable[[Coef], Evaluation],
    init: Coef,
    inverse: Square,
    *,
    active: Mask,
    unit: Float[Array, ""],
    rows: int,
    max_steps: StepLimit,
    quasi: bool = True,
    invert: Callable[[Square, Coef], Square] = invert,
) -> Minimum:
    """Minimise from `init`, never accepting a worse or non-finite value.

    Args:
        objective: In coordinates where a change of 1 moves the predictor by at most about 1.
        init: Where to start.
        inverse: A guess at the inverse Hessian; if it is zero, the first one is computed.
        active: The coordinates that may matter; the others are known to be aliased.
        unit: The typical weight of one observation in the objective.
        rows: How many terms its sums have, which bounds their rounding error.
        max_steps: The limit on evaluations after the first. With 0, `init` is only evaluated.
        quasi: Whether to take quasi-Newton steps, which only pay where a Hessian costs extra.
        invert: For a Hessian whose structure allows a cheaper inverse.
    """
    limit = max_steps.max_steps if isinstance(max_steps, Stoppable) else max_steps
    eps = float(jnp.finfo(init.dtype).eps)
    # A last step this small leaves the Hessian, and so the standard errors, right to about as much.
    small = eps**0.42
    flat = eps**0.6 * unit
    singular = min(max(eps**0.75, rows * eps), eps**0.5)

    def refresh(at: Evaluation, old: Curvature) -> Curvature:
        hessian, magnitude = at.curvature()
        inverse = invert(hessian, jnp.where(old.free, singular * magnitude, jnp.inf))
        informed = jnp.diagonal(inverse) > 0
        free = jnp.where(old.known, old.free, informed)
        return Curvature(hessian, inverse, free, free & ~informed, jnp.ones_like(old.known))

    def advance(old: NewtonState) -> NewtonState:
        move = old.fraction * old.step
        coef = old.coef + move
        at = objective(coef)
        # Where values differ only by rounding, the slopes still tell which is lower.
        level = at.value - old.value <= 256 * eps * (jnp.abs(old.value) + unit * rows)
        lower = (at.value < old.value) | level & (jnp.sum((old.gradient + at.gradient) * move) <= 0)
        finite = jnp.isfinite(at.value + jnp.sum(at.gradient))
        accepted = finite & (lower | (old.fraction == 0))

        inverse = bfgs(old.curvature.inverse, move, at.gradient - old.gradient)
        guess = apply(inverse, at.gradient)
        slow = jnp.sum(guess * at.gradient) > _SLOW * old.decrement
        last = old.evaluations >= limit
        exact = slow | last | (not quasi) | jnp.all(jnp.abs(guess) <= small / 2)
        curvature = old.curvature._replace(inverse=inverse)
        curvature = lax.cond(accepted & exact, lambda c: refresh(at, c), lambda c: c, curvature)

        step = -apply(curvature.inverse, at.gradient)
        decrement = -jnp.sum(step * at.gradient)
        # Near a finite optimum Newton's steps shrink quadratically. On the way to infinity, or
        # amid rounding error, they do not.
        stalled = old.exact & (decrement <= flat) & (decrement > _SLOW * old.decrement)
        lost = jnp.any(curvature.lost)
        settled = exact & (stalled | lost | jnp.all(jnp.abs(step) <= small))
        fraction = jnp.min((_REACH + jnp.abs(coef)) / jnp.abs(step), initial=1)
        step = jnp.where(lost, old.step, step)
        new = NewtonState(
            coef,
            at.value,
            at.gradient,
            curvature,
            exact,
            step,
            decrement,
            fraction,
            settled,
            *old[-2:],
        )
        # When the search runs out, it returns to the last good point for an exact Hessian.
        shorter = jnp.where(jnp.any(jnp.abs(move) > small) & ~last, old.fraction / 4, 0)
        state = _choose(accepted, new, old._replace(fraction=shorter, settled=jnp.isnan(old.value)))
        # Far from zero a sound column can seem to lack information, so only a cold start decides.
        doubt = old.warm & ~last & jnp.any(curvature.lost | active & ~curvature.free)
        return _choose(doubt, cold, state)._replace(evaluations=old.evaluations + 1)

    def unfinished(state: NewtonState) -> Flag:
        spent = state.evaluations > jnp.where(state.exact, limit, limit + 2)
        return ~(state.settled | spent) & is_awaited(max_steps, state.evaluations)

    no, zero, nan = jnp.zeros((), bool), jnp.zeros_like(init), jnp.full_like(unit, jnp.nan)
    unknown = Curvature(jnp.full_like(inverse, jnp.nan), 0 * inverse, active, active & no, no)
    cold = NewtonState(
        zero,
        nan,
        zero,
        unknown,
        no,
        zero,
        nan,
        jnp.zeros_like(unit),
        no,
        no,
        jnp.zeros((), jnp.int32),
    )
    warm = jnp.any(init != 0) | jnp.any(inverse != 0)
    start = cold._replace(coef=init, curvature=unknown._replace(inverse=inverse), warm=warm)
    end = lax.while_loop(unfinished, advance, alike(start))

    hessian, inverse, free, lost, _ = end.curvature
    running = end.settled & (jnp.abs(end.step) > 1e-3 * (1 + jnp.abs(end.coef))) | lost
    diverged = jnp.where(running, jnp.where(jnp.where(lost, end.coef, end.step) > 0, 1, -1), 0)
    converged = end.settled & jnp.isfinite(end.value) & ~jnp.any(running)
    coef = jnp.where(jnp.isfinite(end.value), end.coef + jnp.where(converged, end.step, 0), jnp.nan)
    status = end.evaluations - 1, converged, ~free, diverged
    return Minimum(coef, end.value, end.gradient, hessian, inverse, *status)
