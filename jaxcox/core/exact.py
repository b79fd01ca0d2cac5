"""The exact (discrete) partial likelihood, which is also that of conditional logistic regression.

Where d events tie, the denominator is the sum, over every choice of d rows at risk, of the product
of their risks. For k of the first i rows, e[k, i] = e[k, i - 1] + risk[i] e[k - 1, i - 1]. So d
running sums give it, for all nested risk sets at once. Lone events keep the ordinary term.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from jaxcox.core.derivatives import Coef, Evaluation, evaluate
from jaxcox.core.indexing import AnyArray, Index
from jaxcox.core.likelihood import Scalar, weigh
from jaxcox.core.products import Square, dot
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import Vector, lowest_shift, previous, running_max, running_sum
from jaxcox.core.solver import Problem, Solution, reach_of, solve_penalised
from jaxcox.core.stopping import StepLimit
from jaxcox.core.sums import Rows, take


class TiedSets(NamedTuple):
    """The risk sets of tied events. Each is the entries from a restart to its end."""

    rows: Index  # of the entries; a counted row comes so many times
    restart: Bool[AnyArray, " entries"]
    end: Index  # each set's last entry
    events: Index  # how many each set has; 0 for padding
    levels: Index  # 1, 2, ... up to the most events at least
    lone: Bool[AnyArray, " points"]  # where the ordinary likelihood applies


def log_denominators(eta: Rows, sets: TiedSets) -> Scalar:
    """The sum of the tied sets' log denominators. In logs, no number of ties overflows."""
    eta = take(eta, sets.rows)

    @jax.checkpoint
    def level(before: Vector, k: Array) -> tuple[Vector, Scalar]:
        terms = eta + before
        shift, decay = running_max(lax.stop_gradient(terms), jnp.asarray(sets.restart))
        sums = shift + jnp.log(running_sum(jnp.exp(terms - shift), decay))
        total = jnp.sum(jnp.where(sets.events == k, take(sums, sets.end), 0))
        return jnp.where(sets.restart, lowest_shift(eta), previous(sums)), total

    return jnp.sum(lax.scan(level, jnp.zeros_like(eta), sets.levels)[1])


@jax.jit
def solve_exact(
    problem: Problem,
    risk: RiskSets,
    sets: TiedSets,
    init: Coef,
    cov: Square,
    max_steps: StepLimit,
) -> Solution:
    """`solve_centred` for exact ties. `risk` is Breslow's, and the weights are counts."""
    columns, weights, offset, penalty = problem
    every = weigh(risk, weights)
    lone = weigh(risk, weights, jnp.asarray(sets.lone, weights.dtype))
    tied_events = every.event - lone.event
    denominators = jax.value_and_grad(lambda eta: log_denominators(eta, sets))

    def likelihood(coef: Coef) -> Evaluation:
        ordinary = evaluate(coef, columns, offset, risk, lone)
        eta = dot(coef, columns) + offset
        value, expected = denominators(eta)

        def curvature() -> tuple[Square, Coef]:
            hessian, magnitude = ordinary.curvature()
            push = jax.linearize(lambda eta: denominators(eta)[1], eta)[1]
            tied = lax.map(lambda column: dot(columns, push(column)), columns)
            # A set's variance is a difference of squares of sums over all of its events.
            squares = jnp.sum(columns**2 * expected[None, :], axis=1)
            squares *= jnp.max(sets.events).astype(eta.dtype)
            return hessian + (tied + tied.T) / 2, magnitude + squares

        value += ordinary.value - jnp.sum(tied_events * eta)
        gradient = ordinary.gradient + dot(columns, expected - tied_events)
        return Evaluation(value, gradient, curvature)

    reach = reach_of(columns)
    return solve_penalised(likelihood, penalty, reach, every, init, cov, max_steps)
