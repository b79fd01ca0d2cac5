"""The lasso of a quadratic model, solved exactly by pivots on its swept Hessian.

Swept on the active columns A, a Hessian H becomes T, with T[A, A] = -inv(H[A, A]). One product with
T then gives both the active coefficients and the gradient of the others. A column that enters or
leaves changes T by rank one, and a BFGS update by rank two, so T serves many values of lambda.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.derivatives import Coef
from jaxcox.core.likelihood import Scalar
from jaxcox.core.meshes import alike
from jaxcox.core.products import Square, dot

_PENDING = 32  # changes of rank one wait, to be applied in one matrix product


class Tableau(NamedTuple):
    """T = base - pending' diag(factors) pending - 2 diag(active), for H with a unit diagonal."""

    base: Square
    pending: Float[Array, "pending p"]
    factors: Float[Array, " pending"]
    held: Int[Array, ""]  # how many are pending
    scale: Coef  # gives H that diagonal
    floor: Scalar  # on a pivot, which rounding could otherwise make negative
    active: Bool[Array, " p"]
    sign: Coef  # of the active coefficients
    point: Coef  # has those signs; between calls, the last solution
    moved: Coef  # H times the last step

    def _times(self, x: Coef) -> Coef:
        waiting = dot(self.factors * dot(self.pending, x), self.pending)
        return dot(self.base, x) - waiting - jnp.where(self.active, 2 * x, 0)

    def _subtract(self, vector: Coef, factor: Scalar, wanted: Bool[Array, ""]) -> Tableau:
        return self._replace(
            pending=self.pending.at[self.held].set(jnp.where(wanted, vector, 0)),
            factors=self.factors.at[self.held].set(jnp.where(wanted, factor, 0)),
            held=self.held + wanted.astype(jnp.int32),
        )

    def propose(
        self, coef: Coef, gradient: Coef, l1: Coef, ridge: Coef, slack: Scalar
    ) -> tuple["Tableau", Coef]:
        """The minimum of the model at `coef` plus `l1 . |x|`, to within `slack` in the gradient."""
        gradient = (gradient + ridge * coef) * self.scale
        scaled, l1 = coef / self.scale, l1 * self.scale
        change = self._times(jnp.where(self.active, gradient + l1 * self.sign, scaled))
        search = Search(
            self,
            jnp.where(self.active, scaled + change, 0),
            jnp.where(self.active, -l1 * self.sign, gradient - change),
            jnp.int32(4 * len(coef) + _PENDING),
        )

        def run(search: Search) -> Search:
            return lax.while_loop(
                lambda s: (s.left > 0) & ~_full(s.tableau),
                lambda s: _pivot(s, l1, slack * self.scale),
                search._replace(tableau=_make_room(search.tableau)),
            )

        end = lax.while_loop(lambda s: s.left > 0, run, alike(search))
        return end.tableau._replace(moved=end.slope - gradient), end.tableau.point * self.scale

    def learn(
        self, step: Coef, change: Coef, ridge: Coef, fraction: Scalar, wanted: Bool[Array, ""]
    ) -> Tableau:
        """BFGS, from the likelihood gradient's `change` over a `fraction` of the proposed step."""
        step, change = step / self.scale, (change + ridge * step) * self.scale
        change += self.floor * step
        moved = fraction * self.moved
        curvature, expected = jnp.sum(step * change), jnp.sum(step * moved)
        wanted &= (curvature > 1e-3 * expected) & (expected > 0)

        def add(i: Array, tableau: Tableau) -> Tableau:
            # H + v v' / size is H with v for a border, swept on that border.
            vector, size = jnp.where(i == 0, change, moved), jnp.where(i == 0, curvature, -expected)
            inside = jnp.where(self.active, vector, 0)
            swept = vector - inside - tableau._times(inside)
            return tableau._subtract(swept, -1 / (size + jnp.sum(inside * swept)), wanted)

        return lax.fori_loop(0, jnp.where(wanted, 2, 0), add, self)


class Search(NamedTuple):
    tableau: Tableau
    goal: Coef  # the minimum over the active columns, whatever its signs
    slope: Coef  # the model's gradient there
    left: Int[Array, ""]  # pivots; 0 once the goal is the solution


def unswept(hessian: Square, magnitude: Coef, ridge: Coef, coef: Coef, damping: float) -> Tableau:
    """`damping`, relative to `magnitude`, covers rounding and columns that repeat others."""
    hessian += jnp.diag(ridge + damping * (magnitude + damping))
    scale = lax.rsqrt(magnitude + ridge + damping)
    zero = jnp.zeros_like(coef)
    return Tableau(
        base=hessian * scale[:, None] * scale[None, :],
        pending=lax.full_like(coef, 0, shape=(_PENDING, len(coef))),
        factors=lax.full_like(coef, 0, shape=(_PENDING,)),
        held=jnp.int32(0),
        scale=scale,
        floor=jnp.asarray(damping / 16, coef.dtype),
        active=zero != 0,
        sign=jnp.sign(coef),
        point=coef / scale,
        moved=zero,
    )


def _full(tableau: Tableau) -> Bool[Array, ""]:
    return tableau.held >= _PENDING - 2  # `learn` needs two places


def _make_room(tableau: Tableau) -> Tableau:
    def apply(t: Tableau) -> Tableau:
        base = t.base - dot(t.pending.T * t.factors[None, :], t.pending)
        return t._replace(base=base, factors=jnp.zeros_like(t.factors), held=jnp.zeros_like(t.held))

    return lax.while_loop(_full, apply, tableau)  # unlike a branch, a loop works in place


def _pivot(search: Search, l1: Coef, slack: Coef) -> Search:
    """One step of Lawson and Hanson's active-set method, which lowers the model every time.

    Columns that are nonzero or unpenalised come first. Then the first coefficient to reach zero on
    the way to the goal leaves; if none does, the column that most violates optimality enters.
    """
    tableau, goal, slope, left = search
    active, sign, point = tableau.active, tableau.sign, tableau.point
    crosses = active & (l1 > 0) & (goal * sign < 0)
    excess = jnp.abs(slope) - l1
    # One ranking holds the three kinds of pivot: 4, then 2 to 3, then 0 to 1.
    way = jnp.where(crosses, point / (point - goal), 1)
    entering = jnp.where(excess > slack, excess / (1 + excess), 0)
    waiting = (point != 0) | (l1 == 0)
    rank = jnp.where(active, jnp.where(crosses, 3 - way, 0), jnp.where(waiting, 4, entering))
    k = jnp.argmax(rank)
    best, here = rank[k], jnp.arange(len(rank)) == k
    wanted, leaves = best > 0, active[k]

    point = jnp.where(best > 3, point, jnp.where(best < 2, goal, point + way[k] * (goal - point)))
    point = jnp.where((here & leaves & wanted) | ((l1 > 0) & (point * sign < 0)), 0, point)
    sign = jnp.where(here & ~leaves & (point == 0), -jnp.sign(slope), sign)
    column = tableau.base[k] - dot(tableau.factors * tableau.pending[:, k], tableau.pending)
    pivot = jnp.where(leaves, jnp.minimum(column[k] - 2, 0), jnp.maximum(column[k], tableau.floor))
    size = jnp.where(wanted, jnp.where(leaves, goal, -slope - l1 * sign)[k] / pivot, 0)
    after = active ^ (here & wanted)
    tableau = tableau._replace(active=after, sign=sign, point=point)
    vector = jnp.where(here, jnp.where(leaves, pivot + 1, pivot - 1), column)
    return Search(
        tableau._subtract(vector, 1 / pivot, wanted),
        jnp.where(after, goal + size * jnp.where(here, 1, -column), 0),
        jnp.where(after, -l1 * sign, slope + size * jnp.where(here, 1, column)),
        jnp.where(wanted, left - 1, 0),
    )
