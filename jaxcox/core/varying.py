"""Coefficients that vary with time, inside the one likelihood.

Between two knots each event time's term is a smooth function of the coefficients at that time. It
is interpolated from its values at a few nodes. So the whole is a sum over nodes of the ordinary
likelihood at that node's coefficients, with each event time multiplied by its share in the node.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real
from numpy.typing import ArrayLike

from jaxcox.checks import check_count, check_memory
from jaxcox.core.derivatives import Coef, Evaluation, evaluate
from jaxcox.core.indexing import AnyArray, namespace
from jaxcox.core.likelihood import weigh
from jaxcox.core.meshes import jitted
from jaxcox.core.nodes import Expansion
from jaxcox.core.products import dot
from jaxcox.core.ranks import are_ranks, check_same_scale
from jaxcox.core.risk import RiskSets
from jaxcox.core.solver import (
    MAX_STEPS,
    Objective,
    Problem,
    Solution,
    centred_columns,
    differentiable,
    reach_of,
    row_arguments,
    solve_penalised,
)
from jaxcox.core.splines import Layout, Scale, Spline, difference_penalty
from jaxcox.core.sums import Points, sum_by, take

_MOST_SPLINES = 1000


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TimeBasis:
    """B-splines in time with their interpolation nodes, as a pytree. Build it with `time_basis`."""

    values: Float[AnyArray, "nodes df"]
    multipliers: Float[AnyArray, "nodes points"]
    penalty: Float[AnyArray, "df df"]
    times: Float[AnyArray, " points"]  # the event times, the last of them repeated
    point_times: Real[AnyArray, " points"]  # that of an event at each point, as `risk` holds it
    scale: str = field(metadata={"static": True})

    def at(self, times: ArrayLike) -> Float[np.ndarray, "times df"]:
        """The splines at concrete times; an effect is this times its coefficients."""
        check_same_scale(self.point_times, np.asarray(times), "times")
        scale = Scale(self.scale, np.unique(np.asarray(self.times, float)))
        return Layout(scale, [Spline(self.values.shape[1])]).values(np.array(times, float, ndmin=1))


def time_basis(
    risk: RiskSets, df: int = 10, *, time: str = "rank", order: int = 2, nodes: int = 12
) -> TimeBasis:
    """The splines of `solve_tv`, for risk sets that are not traced.

    Its shapes depend on those of `risk` alone, so the bases of equal samples can be stacked.

    Args:
        risk: From `risk_sets`.
        df: The number of cubic B-splines.
        time: The scale on which the knots are even: "rank", "log" or "identity".
        order: Of the differences between neighbouring coefficients that are penalised.
        nodes: Between two knots. Raise it until the solution stays the same.
    """
    if risk.time is None or namespace(risk) is not np:
        raise TypeError(
            "`time_basis` needs risk sets built from numbers, outside `jit` and `vmap`."
        )
    if are_ranks(risk.time) and time != "rank":
        raise TypeError(
            f"`time={time!r}` needs real times, but the risk sets hold ranks (uint32, as from "
            "`rank_times`). Build them from the times themselves, in another dtype."
        )
    for name, value, least in (("df", df, 4), ("order", order, 1), ("nodes", nodes, 4)):
        check_count(name, value, least)
    if df > _MOST_SPLINES:
        raise ValueError(f"`df` must be at most {_MOST_SPLINES:,}, not {df:,}.")
    cells = (int(df) - 3) * int(nodes) * (int(df) + int(nodes) + risk.points)
    check_memory(cells, "The basis", "Lower `df` or `nodes`, or use `compact=True` risk sets.")
    events = np.asarray(risk.event) & ~np.asarray(risk.invalid)
    point, own_time = np.asarray(risk.point)[events], np.asarray(risk.time)[events]
    point_times, points = np.zeros(risk.points, own_time.dtype), np.unique(point)
    point_times[point] = own_time
    np.minimum.at(point_times, point, own_time)
    times, event = np.unique(point_times[points].astype(float), return_inverse=True)
    layout = Layout(Scale(time, times), [Spline(df)])
    values, multipliers = (np.zeros((df - 3, nodes, width)) for width in (df, risk.points))
    for i, run in enumerate(layout.runs()):
        piece, own = layout.piece(run, nodes), (run.start <= event) & (event < run.stop)
        values[i, : len(piece.values)] = piece.values
        multipliers[i][: len(piece.values), points[own]] = piece.shares[:, event[own] - run.start]
    times = np.pad(times, (0, risk.points - len(times)), mode="edge")
    flat = values.reshape(-1, df), multipliers.reshape(-1, risk.points)
    return TimeBasis(*flat, difference_penalty(df, order), times, point_times, time)


def _built_for(basis: TimeBasis, risk: RiskSets, dtype: np.dtype) -> Bool[Array, ""]:
    """Whether the events of `risk` lie at the points of `basis`, and at its times."""
    events = risk.event & ~risk.invalid
    found = [events]
    # Ranks of the same sample give the same points, and say no more.
    if risk.time is not None and not (are_ranks(risk.time) or are_ranks(basis.point_times)):
        times = take(basis.point_times, risk.point)
        found.append(events & (risk.time.astype(dtype) == times.astype(dtype)))
    used = jnp.any(basis.multipliers != 0, axis=0)
    counts = (sum_by(jnp.asarray(x, jnp.int32), risk.point, risk.points) for x in found)
    return jnp.all(jnp.stack([(count > 0) == used for count in counts]))


class _Nodes(NamedTuple):
    risk: RiskSets
    maps: Float[Array, "nodes p q"]  # from all coefficients to the effects at a node
    multipliers: Float[Array, "nodes points"]


def _likelihood(problem: Problem, nodes: _Nodes) -> Objective:
    maps = nodes.maps
    stacked = maps.reshape(-1, maps.shape[2])

    def expand(node: tuple[Coef, Points]) -> Expansion:
        weighted = weigh(nodes.risk, problem.weights, node[1])
        at = evaluate(node[0], problem.columns, problem.offset, nodes.risk, weighted)
        return Expansion(at.value, at.gradient, *at.curvature())

    def objective(coef: Coef) -> Evaluation:
        at = lax.map(expand, (dot(maps, coef), nodes.multipliers))
        hessian = dot(stacked.T, dot(at.hessian, maps).reshape(stacked.shape))
        magnitude = jnp.abs(dot(at.magnitude.ravel(), stacked**2))
        gradient = dot(at.gradient.ravel(), stacked)
        return Evaluation(jnp.sum(at.value), gradient, lambda: (hessian, magnitude))

    return objective


def _solve(problem: Problem, nodes: _Nodes, init: Coef, max_steps: Int[Array, ""]) -> Solution:
    reach = reach_of(problem.columns)
    reach = jnp.max(reach[:, None] * jnp.max(nodes.maps, axis=0), axis=0)
    likelihood, weighted = _likelihood(problem, nodes), weigh(nodes.risk, problem.weights)
    start = init, jnp.zeros_like(problem.penalty)
    return solve_penalised(likelihood, problem.penalty, reach, weighted, *start, max_steps, False)


_solve_implicitly: Callable[..., Solution] = differentiable(_solve, _likelihood)


@jitted
def solve_tv(
    X: ArrayLike,
    risk: RiskSets,
    basis: TimeBasis,
    *,
    constant: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    smooth: ArrayLike = 0.0,
    init: ArrayLike | None = None,
    max_steps: ArrayLike = MAX_STEPS,
) -> Solution:
    """`solve` with a spline in time as the effect of each column of `X`.

    The coefficients are those of each column's splines in turn, and then those of `constant`. The
    solution has derivatives in `X`, `constant`, `weights`, `offset` and `smooth`.

    Args:
        X: Covariates whose effects vary.
        risk: From `risk_sets`.
        basis: From `time_basis(risk)`; that of other event times makes the solution NaN. Its nodes
            are fixed, so the error of interpolation is not checked.
        constant: Covariates whose effects do not vary.
        smooth: The strength of the penalty on differences: a number, or one for each column of `X`.
        weights, offset, init, max_steps: As in `solve`.
    """
    X, weights, offset = row_arguments(X, risk, weights, offset)
    if basis.multipliers.shape[1:] != (risk.points,):
        raise ValueError("`basis` was built for other risk sets. Use `time_basis(risk)`.")
    weights = jnp.where(_built_for(basis, risk, X.dtype), weights, jnp.nan)
    varying, (count, df) = X.shape[1], basis.values.shape
    if constant is not None:
        constant = jnp.asarray(constant, X.dtype)
        if constant.ndim != 2 or len(constant) != risk.rows:
            raise ValueError(f"`constant` must have shape ({risk.rows}, columns).")
        X = jnp.concatenate([X, constant], axis=1)
    fixed = X.shape[1] - varying
    owner = np.repeat(np.arange(X.shape[1]), [df] * varying + [1] * fixed)
    smooth = jnp.asarray(smooth, X.dtype)
    init = jnp.zeros(len(owner), X.dtype) if init is None else jnp.asarray(init, X.dtype)
    if smooth.shape not in ((), (varying,)):
        raise ValueError(f"`smooth` must have shape () or ({varying},), not {smooth.shape}.")
    if init.shape != owner.shape:
        raise ValueError(f"`init` must have shape {owner.shape}, not {init.shape}.")

    values, multipliers, penalty = (
        jnp.asarray(x, X.dtype) for x in (basis.values, basis.multipliers, basis.penalty)
    )
    values = jnp.concatenate([*[values] * varying, jnp.ones((count, fixed), X.dtype)], axis=1)
    maps = values[:, None, :] * jnp.eye(X.shape[1], dtype=X.dtype)[None, :, owner]
    penalty = jnp.kron(jnp.diag(jnp.broadcast_to(smooth, (varying,))), penalty)
    columns = centred_columns(X, risk, weights)
    problem = Problem(columns, weights, offset, jnp.pad(penalty, (0, fixed)))
    return _solve_implicitly(problem, _Nodes(risk, maps, multipliers), init, max_steps)
