"""One stage of a penalised path: choose a working set, then follow the path while that serves.

A stage computes one Hessian. Each step minimises the penalised quadratic model exactly and costs
one gradient; a new lambda starts from an extrapolation of the last two. Working sets have a few
fixed sizes, so a few compilations serve any path.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxcox.core.derivatives import Coef, along_columns, passes
from jaxcox.core.indexing import AnyArray
from jaxcox.core.likelihood import Scalar, Weighted, likelihood, weigh
from jaxcox.core.meshes import alike
from jaxcox.core.newton import Flag
from jaxcox.core.orthant import Memory, blank, steepest
from jaxcox.core.products import Columns, Square, dot, positive_gram
from jaxcox.core.risk import RiskSets
from jaxcox.core.sums import Rows, sum_by, take
from jaxcox.core.tableau import Tableau, unswept

type Count = Int[Array, ""]

COMPLETE, SATURATED, STUCK = 0, 1, 2
SATURATION = 0.99  # of the deviance


class PathProblem(NamedTuple):
    """Minimise likelihood / events + lambda * (l1 . |coef| + l2 . coef^2 / 2) at each lambda."""

    columns: Columns  # centred and scaled; may have less precision than the rest
    risk: RiskSets
    weighted: Weighted  # with terms that sum to 1
    l1: Coef
    l2: Coef
    lambdas: Float[Array, " lambdas"]
    saturated: Scalar  # the value at which the path stops
    tolerance: Scalar
    max_steps: Count  # for one lambda


class Point(NamedTuple):
    coef: Coef
    gradient: Coef  # of the likelihood, as is the value
    value: Scalar
    eta: Rows
    slope: Rows  # the gradient in eta


class Progress(NamedTuple):
    at: Point
    trends: Float[Array, "2 2 p"]  # over the last two lambdas: of coefficients and gradient
    done: Count  # lambdas, and so the index of the one in hand
    status: Count
    coef: Float[Array, "lambdas p"]
    values: Float[Array, " lambdas"]
    steps: Int[Array, " lambdas"]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Tier:
    size: int  # of the working set
    kind: str  # an "exact" or a "rough" Hessian, or a "memory" of steps


class Stage(NamedTuple):
    model: Tableau | Memory
    patience: Count  # the further steps after which a new Hessian would have been cheaper


class WorkingSet(NamedTuple):
    slots: Int[Array, " size"]
    columns: Columns


def saturated_value(risk: RiskSets, weighted: Weighted) -> Scalar:
    """The likelihood's limit as each time's events come to outweigh all else at risk."""
    tied = sum_by(jnp.where(risk.event, weighted.row, 0), risk.point, risk.points)
    sums = tied, take(tied, risk.step_point) * (1 - weighted.removed)
    first, later = (
        jnp.sum(w * jnp.log(jnp.where(w != 0, x, 1)))
        for w, x in zip(weighted.term, sums, strict=True)
    )
    return first + later


def per_event(risk: RiskSets, weights: Rows) -> Weighted:
    return weigh(risk, weights / jnp.sum(jnp.where(risk.event, weights, 0)))


def _product(a: Array, b: Array, like: Array) -> Array:
    """In the lesser precision of the two."""
    dtype = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
    return dot(a.astype(dtype), b.astype(dtype)).astype(like.dtype)


def running(progress: Progress) -> Flag:
    return (progress.done < progress.values.shape[-1]) & (progress.status == COMPLETE)


def fits(coef: AnyArray, l1: AnyArray, size: int) -> Any:
    """Whether a working set of this size leaves room for columns to enter."""
    return (size >= len(coef)) | (
        ((coef != 0) | (l1 == 0)).sum() <= size - min(size // 2, 64 + size // 16)
    )


def _rough_hessian(columns: Columns, expected: Rows) -> tuple[Square, Coef]:
    """With one mean for all risk sets. Where those are large it errs in few directions."""
    mean, moments = dot(columns, expected), positive_gram(columns, expected)
    return moments - jnp.outer(mean, mean) / jnp.sum(expected), jnp.diagonal(moments)


@jax.jit
def begin(problem: PathProblem, progress: Progress, tier: Tier) -> tuple[WorkingSet | None, Stage]:
    """A working set (None: every column), and a model of the likelihood in it."""
    size, kind = tier.size, tier.kind
    columns, risk, weighted = problem[:3]
    at, working = progress.at, None
    coef, ridge = at.coef, problem.lambdas[progress.done] * problem.l2
    if kind == "memory":
        return None, Stage(blank(coef), jnp.int32(jnp.iinfo(jnp.int32).max))
    if size < len(coef):
        urgency = jnp.abs(at.gradient) / problem.l1
        urgency = jnp.where((coef != 0) | (problem.l1 == 0), jnp.inf, urgency)
        slots = lax.top_k(urgency.astype(jnp.float32), size)[1]
        working = WorkingSet(slots, take(columns, slots))
        columns, coef, ridge = working.columns, take(coef, slots), take(ridge, slots)

    def coarse(x: Array) -> Array:
        return x.astype(columns.dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    if kind == "rough":
        found = _rough_hessian(columns, coarse(at.slope + weighted.event))
    else:
        risk = replace(risk, bounded=False)  # float32's bound is too narrow
        here = passes(coarse(at.eta), risk, jax.tree.map(coarse, weighted))
        found = along_columns(here, columns, risk).curvature()
    hessian, magnitude = (x.astype(coef.dtype) for x in found)
    damping = 3e-5 if columns.dtype == jnp.float32 else 1e-9
    patience = jnp.int32(8 + size // 16)
    return working, Stage(unswept(hessian, magnitude, ridge, coef, damping), patience)


class Descent(NamedTuple):
    at: Point
    stage: Stage
    target: Coef
    fraction: Scalar  # of the way to the target; less than 1 after a step that failed
    leap: Scalar  # the change of lambda to extrapolate over; 0 after the first step
    steps: Count
    settled: Flag


def _descend(
    problem: PathProblem, strength: Scalar, trend: Float[Array, "2 p"], old: Descent
) -> Descent:
    """One step at one lambda, unless the proposal shows that none is needed."""
    columns, risk, weighted = problem[:3]
    at, l1, ridge = old.at, strength * problem.l1, strength * problem.l2
    base = at.coef + old.leap * trend[0], at.gradient + old.leap * trend[1]
    model, target = old.stage.model.propose(*base, l1, ridge, 1e-4 * problem.tolerance)
    violation = steepest(at.coef, at.gradient + ridge * at.coef, l1)
    error = jnp.max(jnp.maximum(jnp.abs(target - at.coef), jnp.abs(violation)))
    settled = (error <= problem.tolerance) & (old.leap == 0)
    coef = jnp.where(old.fraction == 1, target, at.coef + old.fraction * (target - at.coef))
    step = coef - at.coef

    def visit() -> Point:
        # Products of changes alone: their rounding errors shrink with the steps.
        eta = at.eta + _product(step, columns, step)
        value, slope = jax.value_and_grad(likelihood)(eta, risk, weighted)
        gradient = at.gradient + _product(columns, slope - at.slope, step)
        return Point(coef, gradient, value, eta, slope)

    new = lax.cond(settled, lambda: at, visit)
    penalty = jnp.sum(l1 * (jnp.abs(coef) - jnp.abs(at.coef)) + ridge * step * (at.coef + coef) / 2)
    promised = jnp.minimum(jnp.sum(at.gradient * step) + penalty, 0)
    noise = 64 * jnp.finfo(step.dtype).eps * (1 + jnp.abs(at.value))
    noise += jnp.finfo(columns.dtype).eps.astype(step.dtype) * jnp.sum(jnp.abs(step)) * 1e-2
    better = new.value - at.value + penalty <= 1e-4 * promised + noise
    plain = old.leap == 0
    change = new.gradient - at.gradient
    model = model.learn(step, change, ridge, old.fraction, better & plain & ~settled)
    cost = jnp.where(settled | (old.steps < 2), 0, jnp.where(better, 1, 2)).astype(jnp.int32)
    return Descent(
        at=jax.tree.map(partial(jnp.where, better), new, at),
        stage=Stage(model, old.stage.patience - cost),
        target=target,
        fraction=jnp.where(better | ~plain, 1, old.fraction / 4),
        leap=jnp.zeros_like(old.leap),
        steps=old.steps + (~settled).astype(jnp.int32),
        settled=settled,
    )


@partial(jax.jit, donate_argnames=("progress", "stage"))
def advance(
    problem: PathProblem, working: WorkingSet | None, stage: Stage, progress: Progress, until: Count
) -> tuple[Stage, Progress]:
    """Solve the lambdas before index `until`. A stage that is spent comes back with no patience."""

    def narrow(x: Array) -> Array:
        return x if working is None else x[..., working.slots]

    def widen(x: Coef, rest: Coef) -> Coef:
        return x if working is None else rest.at[working.slots].set(x, unique_indices=True)

    columns = problem.columns if working is None else working.columns
    inner = problem._replace(columns=columns, l1=narrow(problem.l1), l2=narrow(problem.l2))

    def solve_one(state: tuple[Stage, Progress]) -> tuple[Stage, Progress]:
        stage, (old, trends, index, _, coefs, values, steps) = state
        strength = problem.lambdas[index]
        gap = strength - problem.lambdas[jnp.maximum(index - 1, 0)]
        fresh = steps[index] == 0
        at = old._replace(coef=narrow(old.coef), gradient=narrow(old.gradient))
        # The trend follows a parabola through the last three solutions.
        earlier = problem.lambdas[jnp.maximum(index - jnp.arange(1, 4, dtype=index.dtype), 0)]
        bend = jnp.where(
            index > 2, jnp.fmin((strength - earlier[1]) / (earlier[0] - earlier[2]), 1), 0
        )
        trend = trends[0] + bend * (trends[0] - trends[1])
        leap, one = jnp.where(fresh, gap, 0), jnp.ones_like(gap)
        end = lax.while_loop(
            lambda d: ~d.settled & (d.stage.patience > 0) & (d.steps < problem.max_steps),
            partial(_descend, inner, strength, narrow(trend)),
            alike(Descent(at, stage, at.coef, one, leap, steps[index], jnp.bool_(False))),
        )

        zero, gradient, solved = jnp.zeros_like(old.coef), end.at.gradient, end.settled
        if working is not None:
            outside = old.gradient + _product(problem.columns, end.at.slope - old.slope, zero)
            excess = widen(jnp.zeros_like(gradient), jnp.abs(outside) - strength * problem.l1)
            solved &= jnp.max(excess) <= 1e-3 * problem.tolerance
            gradient = widen(gradient, outside)
        new = end.at._replace(coef=widen(end.at.coef, zero), gradient=gradient)
        # The last proposal is too small to need checking, but still gains a digit.
        value = new.value + jnp.sum(end.at.gradient * (end.target - end.at.coef))
        used = end.steps + (end.settled & ~solved).astype(jnp.int32)
        stuck = (~solved & (used >= problem.max_steps)) | ~jnp.isfinite(new.value)
        saturated = (new.value < problem.saturated) & (solved | stuck)
        status = jnp.select([saturated, stuck], [SATURATED, STUCK], COMPLETE).astype(jnp.int32)
        moved = jnp.stack([new.coef - old.coef, new.gradient - old.gradient])
        trends = jnp.where(fresh, jnp.stack([jnp.zeros_like(moved), trends[0]]), trends)
        trends = trends.at[0].add(jnp.where(gap != 0, moved / gap, 0))
        progress = Progress(
            new,
            trends,
            index + (solved & (status == COMPLETE)).astype(jnp.int32),
            status,
            coefs.at[index].set(widen(end.target, zero)),
            values.at[index].set(value),
            steps.at[index].set(used),
        )
        return end.stage._replace(patience=jnp.where(solved, end.stage.patience, 0)), progress

    def unfinished(state: tuple[Stage, Progress]) -> Flag:
        return running(state[1]) & (state[1].done < until) & (state[0].patience > 0)

    return lax.while_loop(unfinished, solve_one, (stage, progress))
