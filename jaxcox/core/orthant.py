"""Limited-memory BFGS within an orthant, for active sets too large for a matrix of their own."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from jaxcox.core.derivatives import Coef
from jaxcox.core.likelihood import Scalar

_PAIRS = 12


def steepest(coef: Coef, gradient: Coef, l1: Coef) -> Coef:
    """The smallest subgradient after adding `l1 . |coef|`; zero at the optimum."""
    return gradient + jnp.where(coef != 0, l1 * jnp.sign(coef), -jnp.clip(gradient, -l1, l1))


class Memory(NamedTuple):
    """The last steps, newest first. It answers as a `Tableau` does."""

    steps: Float[Array, "pairs p"]
    changes: Float[Array, "pairs p"]  # of the likelihood's gradient

    def propose(
        self, coef: Coef, gradient: Coef, l1: Coef, ridge: Coef, slack: Scalar
    ) -> tuple["Memory", Coef]:
        slope = steepest(coef, gradient + ridge * coef, l1)
        free = (coef != 0) | (jnp.abs(slope) > slack)
        steps = jnp.where(free[None, :], self.steps, 0)
        changes = jnp.where(free[None, :], self.changes + ridge[None, :] * self.steps, 0)
        curvatures = jnp.sum(steps * changes, axis=1)
        pairs = steps, changes, jnp.where(curvatures > 0, 1 / curvatures, 0)

        def back(direction: Coef, pair: tuple) -> tuple[Coef, Scalar]:
            step, change, inverse = pair
            share = inverse * jnp.sum(step * direction)
            return direction - share * change, share

        def forth(direction: Coef, pair: tuple) -> tuple[Coef, None]:
            step, change, inverse, share = pair
            return direction + (share - inverse * jnp.sum(change * direction)) * step, None

        direction, shares = lax.scan(back, jnp.where(free, -slope, 0), pairs)
        guess = curvatures[0] / jnp.sum(changes[0] ** 2 / (1 + ridge))
        direction *= jnp.where(guess > 0, guess, 1) / (1 + ridge)
        direction, _ = lax.scan(forth, direction, (*pairs, shares), reverse=True)
        sign = jnp.where(coef != 0, jnp.sign(coef), -jnp.sign(slope))
        target = jnp.where((l1 > 0) & ((coef + direction) * sign < 0), 0, coef + direction)
        # Stopping at zero can spoil the descent. The coefficients that go downhill restore it.
        rises = (target - coef) * slope
        return self, jnp.where((jnp.sum(rises) >= 0) & (rises > 0), coef, target)

    def learn(
        self, step: Coef, change: Coef, ridge: Coef, fraction: Scalar, wanted: Bool[Array, ""]
    ) -> Memory:
        steps, changes = (
            jnp.where(wanted, jnp.concatenate([new[None], old[:-1]]), old)
            for new, old in zip((step, change), self, strict=True)
        )
        return Memory(steps, changes)


def blank(coef: Coef) -> Memory:
    return Memory(*(lax.full_like(coef, 0, shape=(_PAIRS, len(coef))) for _ in range(2)))
