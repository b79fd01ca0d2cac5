"""Fits near one that is known: gradients alone, with the known fit's curvature as a guide.

There is no line search and no branch, so these suit `vmap`. One that does not settle says so, and
is left to the solver.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxcox.core.derivatives import Coef
from jaxcox.core.likelihood import Scalar, Weighted, event_sum, log_risk_sums
from jaxcox.core.newton import Flag, apply, bfgs
from jaxcox.core.products import Square
from jaxcox.core.risk import RiskSets
from jaxcox.core.sums import Points, Rows, Sums, risk_sums

FAR = 8.0  # a move of the predictor after which a small gradient may mean divergence
_MAX_STEPS = 30
_FASTEST = 0.1  # a direction that the steps have not yet explored can shrink this slowly


class Refinement(NamedTuple):
    coef: Coef  # after the last step
    step: Coef
    gradient: Coef  # before that step
    inverse: Square
    decrement: Scalar  # the squared length of the step, in standard errors
    rate: Scalar  # by which the decrement last shrank
    error: Scalar  # the squared distance that is thought to remain
    steps: Int[Array, ""]


def likelihood_near(eta: Rows, risk: RiskSets, own: Rows) -> Callable[[Rows, Weighted], Scalar]:
    """The likelihood at `eta + change`, under any weights that are 0 wherever `own` is.

    Risk sums are linear in the weights, and a change of predictor is a factor on them. So the
    shifts that keep the sums at `eta` from overflowing are found once, for all the fits near it.
    """

    def first_piece(weights: Rows) -> tuple[Points, Points]:
        sums, _ = risk_sums(eta, risk, weights)
        return sums.value, sums.shift

    _, sum_risks, shift = jax.linearize(first_piece, own, has_aux=True)

    def likelihood(change: Rows, weighted: Weighted) -> Scalar:
        sums = Sums(shift, sum_risks(weighted.row * jnp.exp(change)))
        return event_sum(eta + change, log_risk_sums(sums, risk, weighted), weighted)

    return likelihood


def refine(
    gradient: Callable[[Coef], Coef], init: Coef, first: Coef, inverse: Square, tolerance: Scalar
) -> tuple[Coef, Flag]:
    """A zero of `gradient` by quasi-Newton steps, and whether it was found.

    Args:
        gradient: Of a convex objective.
        init: Where to start.
        first: The gradient there, or a close guess.
        inverse: A guess at the inverse Hessian, with zeros for coefficients that are to stay.
        tolerance: The distance that may remain, in standard errors.
    """

    def advance(old: Refinement) -> Refinement:
        slope = gradient(old.coef)
        inverse = bfgs(old.inverse, old.step, slope - old.gradient)
        step = -apply(inverse, slope)
        decrement = -jnp.sum(step * slope)
        rate = jnp.fmin(decrement / old.decrement, 1)
        # One step can shrink by luck, so the slower of the last two sets the expectation.
        error = decrement * jnp.maximum(jnp.maximum(rate, old.rate), _FASTEST)
        return Refinement(
            old.coef + step, step, slope, inverse, decrement, rate, error, old.steps + 1
        )

    def unfinished(state: Refinement) -> Flag:
        return (state.error > tolerance**2) & (state.steps < _MAX_STEPS)

    step, one = -apply(inverse, first), jnp.ones((), init.dtype)
    start = Refinement(
        init + step, step, first, inverse, -jnp.sum(step * first), one, one * jnp.inf, jnp.int32(0)
    )
    end = lax.while_loop(unfinished, advance, start)
    return end.coef, jnp.abs(end.error) <= tolerance**2
