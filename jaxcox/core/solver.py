"""The Cox fit on arrays, and its robust covariance."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxcox.core.derivatives import Coef, Evaluation, evaluate, score_residuals
from jaxcox.core.guess import guess_pays, guessed_cov
from jaxcox.core.indexing import as_column, codes
from jaxcox.core.likelihood import Scalar, Weighted, row_values, weigh, weighted_likelihood
from jaxcox.core.meshes import alike, jitted, on_any_mesh, whole
from jaxcox.core.newton import minimise
from jaxcox.core.products import Columns, Square, dot, gram
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import as_float
from jaxcox.core.stopping import StepLimit
from jaxcox.core.sums import Rows, sum_by
from jaxcox.core.undefined import nan_derivatives

MAX_STEPS = 100

type Objective = Callable[[Coef], Evaluation]


class Solution(NamedTuple):
    """What `solve` found. Failure is recorded here and never raised."""

    coef: Coef  # NaN for an aliased column
    information: Square  # of the likelihood, without the penalty
    cov: Square  # the inverse of information + penalty; zero for an aliased column
    score: Coef
    loglik: Scalar  # without the penalty
    steps: Int[Array, ""]
    converged: Bool[Array, ""]  # whether a finite optimum was reached
    aliased: Bool[Array, " p"]  # the column adds nothing to those before it
    diverged: Int[Array, " p"]  # +1 or -1 where the coefficient runs to that infinity, else 0


class Problem(NamedTuple):
    """What a solution can be differentiated in."""

    columns: Columns  # centred, and finite in every row
    weights: Rows
    offset: Rows
    penalty: Square


def solve_penalised(
    likelihood: Objective,
    penalty: Square,
    reach: Coef,
    weighted: Weighted,
    init: Coef,
    cov: Square,
    max_steps: StepLimit,
    quasi: bool = True,
) -> Solution:
    """Minimise a likelihood plus a penalty. `reach` is how far each coefficient can move eta."""
    scale = jnp.where(reach > 0, 1 / reach, 1)
    scales = scale[:, None] * scale[None, :]

    def objective(scaled: Coef) -> Evaluation:
        coef = scaled * scale
        at = likelihood(coef)
        pull = jnp.sum(penalty * coef[None, :], axis=1)

        def curvature() -> tuple[Square, Coef]:
            hessian, magnitude = at.curvature()
            return (hessian + penalty) * scales, magnitude * scale * scale

        return Evaluation(
            at.value + jnp.sum(pull * coef) / 2, (at.gradient + pull) * scale, curvature
        )

    unit = jnp.sum(weighted.event) / jnp.maximum(jnp.sum(weighted.event > 0, dtype=scale.dtype), 1)
    active = (reach != 0) | (jnp.diagonal(penalty) > 0)
    limits = {"active": active, "unit": unit, "rows": len(weighted.row), "max_steps": max_steps}
    found = minimise(objective, init / scale, cov / scales, **limits, quasi=quasi)
    coef = found.coef * scale
    pull = jnp.sum(penalty * coef[None, :], axis=1)
    return Solution(
        coef=coef,
        information=found.hessian / scales - penalty,
        cov=jnp.where(jnp.isfinite(found.value), found.inverse * scales, jnp.nan),
        score=pull - found.gradient / scale,
        loglik=jnp.sum(pull * coef) / 2 - found.value,
        steps=found.steps,
        converged=found.converged & (unit > 0),
        aliased=found.aliased,
        diverged=found.diverged,
    )


def reach_of(columns: Columns) -> Coef:
    """How far a change of 1 in each coefficient can move eta."""
    return jnp.maximum(columns.max(axis=1), -columns.min(axis=1))  # `abs` can copy them all


def _likelihood(problem: Problem, risk: RiskSets) -> Objective:
    weighted = weigh(risk, problem.weights)
    return lambda coef: evaluate(coef, problem.columns, problem.offset, risk, weighted)


@jax.jit
def solve_centred(
    problem: Problem, risk: RiskSets, init: Coef, cov: Square, max_steps: StepLimit
) -> Solution:
    """`solve` for a prepared problem, with 0 for aliased columns. `cov` is a guess, or zero."""
    reach, weighted = reach_of(problem.columns), weigh(risk, problem.weights)
    if guess_pays(problem.columns):
        guess = guessed_cov(problem.columns, risk, weighted, problem.penalty, reach)
        cov = jnp.where(jnp.any(cov != 0), cov, guess)
    likelihood = _likelihood(problem, risk)
    return solve_penalised(likelihood, problem.penalty, reach, weighted, init, cov, max_steps)


def differentiable(
    solver: Callable[..., Solution], likelihood: Callable[[Problem, Any], Objective]
) -> Callable[..., Solution]:
    """Give derivatives to `solver(problem, risk, init, ..., max_steps)`; aliased columns get NaN.

    It solves `likelihood(problem, risk)`. The penalised score stays zero as the problem moves,
    which fixes how the optimum moves. That holds nowhere else, so the derivatives of a search that
    stopped short are NaN. Without steps, the coefficients move with `init` alone.
    """
    implicit = jax.custom_jvp(lambda *arguments: solver(*arguments))

    @implicit.defjvp
    def derivative(primals: tuple, tangents: tuple) -> tuple[Solution, Solution]:
        problem, risk = primals[:2]
        solution = implicit(*primals)
        coef, cov = solution.coef, solution.cov

        def slope(problem: Problem) -> Coef:
            return likelihood(problem, risk)(coef).gradient + dot(problem.penalty, coef)

        def outputs(coef: Coef, problem: Problem) -> tuple[Square, Coef, Scalar]:
            here = likelihood(problem, risk)(coef)
            return here.curvature()[0], -here.gradient, -here.value

        d_coef = -dot(cov, jax.jvp(slope, (problem,), tangents[:1])[1])
        d_coef = jnp.where(primals[-1] == 0, tangents[2], d_coef)
        d_information, *d_rest = jax.jvp(outputs, (coef, problem), (d_coef, tangents[0]))[1]
        d_cov = -dot(dot(cov, d_information + tangents[0].penalty), cov)
        fixed = (jax.custom_derivatives.zero_from_primal(field) for field in solution[5:])
        return solution, Solution(d_coef, d_information, d_cov, *d_rest, *fixed)

    def solve(problem: Problem, risk: Any, init: Coef, *rest: Any) -> Solution:
        init = jnp.where(jnp.isnan(init), 0, init)  # an aliased column of an earlier solution
        found = implicit(*alike((problem, risk, init, *rest)))
        failed = (~found.converged & (rest[-1] != 0)) | jnp.isnan(found.loglik)
        coef = jnp.where(found.aliased, jnp.nan, found.coef)
        coef = nan_derivatives(coef, (problem, init), failed | found.aliased)
        others = (nan_derivatives(field, (problem, init), failed) for field in found[1:5])
        fields = (nan_derivatives(field, risk) for field in (coef, *others))
        return Solution._make([*fields, *found[5:]])

    return solve


_solve_implicitly = differentiable(solve_centred, _likelihood)


def centred_columns(X: Float[Array, "rows p"], risk: RiskSets, weights: Rows) -> Columns:
    """Columns centred on the events, which are always at risk; absent rows become 0."""
    present = (weights != 0)[None, :]
    columns = jnp.where(present, X.T, 0)
    events = jnp.where(risk.event, weights, 0)
    centre = dot(columns, events) / jnp.maximum(jnp.sum(events), jnp.finfo(X.dtype).tiny)
    return jnp.where(present, columns - lax.stop_gradient(centre)[:, None], 0)


def row_arguments(X: Any, risk: RiskSets, weights: Any, offset: Any) -> tuple[Array, Rows, Rows]:
    X = whole(as_float(X))
    if X.ndim != 2 or len(X) != risk.rows:
        raise ValueError(f"`X` must have shape ({risk.rows}, columns), not {X.shape}.")
    weights = row_values(weights, "weights", risk.rows, X, 1)
    return X, weights, jnp.where(weights != 0, row_values(offset, "offset", risk.rows, X, 0), 0)


def _penalty(ridge: Any, X: Array) -> Square:
    ridge, p = jnp.asarray(ridge, X.dtype), X.shape[1]
    if ridge.shape == (p, p):
        return (ridge + ridge.T) / 2
    if ridge.shape not in ((), (p,)):
        raise ValueError(f"`ridge` must have shape (), ({p},) or ({p}, {p}), not {ridge.shape}.")
    return jnp.diag(jnp.broadcast_to(ridge, (p,)))


@jitted
def solve(
    X: ArrayLike,
    risk: RiskSets,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    ridge: ArrayLike = 0.0,
    init: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> Solution:
    """Minimise `neg_log_partial_likelihood(X @ coef + offset) + ridge * |coef|^2 / 2`.

    Derivatives of the solution in `X`, `weights`, `offset` and `ridge` follow from the implicit
    function theorem. They are NaN if the search did not converge.

    Args:
        X: Covariates, a row for each row of `risk`. Centring and scaling are done here.
        risk: From `risk_sets`.
        weights: Case weights. A row of weight 0 is absent.
        offset: A known part of the predictor.
        ridge: A number, a number for each column, or a matrix P for `coef' P coef / 2`.
        init: Starting coefficients; zeros by default.
        max_steps: The limit on steps. With 0 the result describes `init` itself, and so do its
            derivatives.
    """
    x, case_weights, offsets = row_arguments(X, risk, weights, offset)
    p = x.shape[1]
    start = jnp.zeros(p, x.dtype) if init is None else jnp.asarray(init, x.dtype)
    if start.shape != (p,):
        raise ValueError(f"`init` must have shape ({p},), not {start.shape}.")
    columns = centred_columns(x, risk, case_weights)
    problem = Problem(columns, case_weights, offsets, _penalty(ridge, x))
    return _solve_implicitly(problem, risk, start, jnp.zeros((p, p), x.dtype), max_steps)


@jax.jit
def sandwich(
    solution: Solution,
    problem: Problem,
    risk: RiskSets,
    cluster: Int[Array, " rows"] | None,
    copies: Rows,
) -> Square:
    """The robust covariance, where cluster k (or row k) stands for `copies[k]` identical ones."""
    columns, weights, offset, _ = problem
    eta = dot(jnp.where(solution.aliased, 0, solution.coef), columns) + offset

    def by_cluster(residuals: Rows) -> Rows:
        parts = residuals * weights
        return parts if cluster is None else sum_by(parts, cluster, len(copies))

    meat = gram(score_residuals(eta, columns, risk, weights, by_cluster), 1 / copies)
    cov = dot(dot(solution.cov, meat), solution.cov)
    return (cov + cov.T) / 2


@jax.jit
def _solves(solution: Solution, problem: Problem, risk: RiskSets) -> Bool[Array, ""]:
    """Whether `solution` has the likelihood that `problem` gives its coefficients."""
    columns, weights, offset, _ = problem
    eta = dot(jnp.where(solution.aliased, 0, solution.coef), columns) + offset
    value = weighted_likelihood(eta, risk, weights)
    # `loglik` dates from before the search's last, tiny step.
    tolerance = max(1e4 * float(jnp.finfo(solution.loglik.dtype).eps), 1e-5)
    size = jnp.abs(value) + jnp.sum(jnp.where(risk.event, weights, 0))
    return jnp.abs(value + solution.loglik) <= tolerance * size


@on_any_mesh
def robust_cov(
    solution: Solution,
    X: ArrayLike,
    risk: RiskSets,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    cluster: ArrayLike | None = None,
) -> Square:
    """The sandwich covariance of `solution.coef`; zero for an aliased column.

    Pass what `solve` was given: with arguments that give another likelihood, the result is NaN.
    `cluster` labels the rows that are not independent of each other; by default every row stands
    alone.
    """
    x, case_weights, offsets = row_arguments(X, risk, weights, offset)
    columns = centred_columns(x, risk, case_weights)
    problem = Problem(columns, case_weights, offsets, jnp.zeros_like(solution.cov))
    valid, unit = _solves(solution, problem, risk), None
    if cluster is not None:
        labels = as_column(cluster, "cluster", risk.rows)
        valid &= ~jnp.any((labels != labels) & (case_weights != 0))
        unit = codes(labels)
    copies = jnp.where(valid, jnp.ones_like(case_weights), jnp.nan)
    return nan_derivatives(sandwich(solution, problem, risk, unit, copies), risk.outcome)
