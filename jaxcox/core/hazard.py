"""The baseline hazard, from the likelihood's risk sums."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from numpy.typing import ArrayLike

from jaxcox.core.indexing import AnyArray, as_column, dense_ranks, namespace
from jaxcox.core.likelihood import Terms, denominators, row_values, weigh
from jaxcox.core.meshes import on_any_mesh
from jaxcox.core.products import Columns
from jaxcox.core.ranks import are_ranks
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import as_float, lowest_shift, running_max, running_sum
from jaxcox.core.sums import Points, Rows, add_at, risk_sums, sum_by, take
from jaxcox.core.undefined import nan_derivatives
from jaxcox.round_off import differs, snap


class Increments(NamedTuple):
    """The hazard at each point is `hazard * exp(shift)`; its variance scales by the square."""

    shift: Points
    hazard: Points
    variance: Points  # for a known predictor


class HazardTable(NamedTuple):
    """The cumulative hazard of a row with eta = 0, in a form that cannot overflow."""

    log_hazard: Float[Array, " times"]
    variance: Float[Array, " times"]  # of the log, for a known predictor
    means: Float[Array, "p times"]  # minus the log's derivative in the coefficients


def by_point(terms: Terms, risk: RiskSets) -> Points:
    """Add Efron's later steps to the first of their event time."""
    return add_at(terms.first, risk.step_point, terms.later)


def hazard_increments(eta: Rows, risk: RiskSets, weights: Rows) -> Increments:
    """Breslow's increments, or Efron's where the risk sets are Efron's."""
    weighted = weigh(risk, weights)
    sums, _ = risk_sums(eta, risk, weighted.row)
    sizes = denominators(sums, risk, weighted)
    steps = jax.tree.map(jnp.divide, weighted.term, sizes)
    return Increments(
        jnp.where(weighted.term.first > 0, -sums.shift, lowest_shift(eta)),
        by_point(steps, risk) * weighted.poison,
        by_point(jax.tree.map(jnp.divide, steps, sizes), risk),
    )


@jax.jit
def hazard_table(
    eta: Rows,
    columns: Columns,
    risk: RiskSets,
    weights: Rows,
    points: Int[Array, " times"],
    restart: Bool[Array, " times"],
) -> HazardTable:
    """Accumulate the increments at `points`, afresh at each `restart`."""

    def accumulate(eta: Rows) -> tuple[Array, tuple[Array, Array]]:
        steps = Increments(*(take(x, points) for x in hazard_increments(eta, risk, weights)))
        shift, decay = running_max(lax.stop_gradient(steps.shift), restart)
        scale = lax.stop_gradient(jnp.exp(steps.shift - shift))
        variance = running_sum(steps.variance * scale**2, decay**2)
        return running_sum(steps.hazard * scale, decay), (shift, variance)

    total, push, (shift, variance) = jax.linearize(accumulate, eta, has_aux=True)
    size = jnp.where(total > 0, total, 1)
    means = lax.map(lambda column: -push(column) / size, columns)
    return HazardTable(shift + jnp.log(total), variance / size**2, means)


@partial(jax.jit, static_argnames="shape")
def _binned_hazard(
    eta: Rows, risk: RiskSets, weights: Rows, cell: Int[Array, " rows"], shape: tuple[int, int]
) -> Float[Array, "strata bins"]:
    """The running sum along bins of time, where the event of each row falls in its `cell`."""
    steps = hazard_increments(eta, risk, weights)
    cells = jnp.zeros(risk.points, cell.dtype).at[risk.point].max(jnp.where(risk.event, cell, 0))
    binned = sum_by(steps.hazard * jnp.exp(steps.shift), cells, shape[0] * shape[1])
    known = (sum_by(weights, cell // shape[1], shape[0]) > 0) & ~jnp.isnan(steps.hazard).any()
    return jnp.where(known[:, None], jnp.cumsum(binned.reshape(shape), axis=1), jnp.nan)


def _comparable(own: AnyArray, times: AnyArray, dtype: np.dtype) -> tuple[AnyArray, AnyArray]:
    """The rows' times and those asked for, such that plain comparisons between them are right."""
    if namespace(own, times) is jnp:
        own, times = jnp.asarray(own), jnp.asarray(times)
        return (
            (own, times) if own.dtype == times.dtype else (own.astype(dtype), times.astype(dtype))
        )
    # On the host they keep all their bits.
    own, times = np.asarray(own), np.asarray(times)
    floats = [x.dtype for x in (own, times) if x.dtype.kind == "f"]
    if not floats:
        return own, times
    ordered = np.sort(own[own == own])
    # Of times that tie through round-off, the last is not before any of their events.
    last = np.append(ordered[:-1][differs(ordered)], ordered[-1:])
    return own, snap(times, last, min(floats, key=lambda dtype: dtype.itemsize))


@on_any_mesh
def baseline_hazard(
    eta: ArrayLike,
    risk: RiskSets,
    times: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    n_strata: int | None = None,
) -> Float[Array, "*strata times"]:
    """The cumulative hazard at `times` of a row with eta = 0.

    It is Breslow's estimate, with Efron's increments if the risk sets are Efron's. With strata the
    result has a row for each, in the order of their labels.

    Args:
        eta: The log relative hazard of each row, in the order given to `risk_sets`.
        risk: From `risk_sets`.
        times: In any order, in the units of those given to `risk_sets`; not ranks. If both are
            concrete, times that differ only by round-off are the same.
        weights: Case weights. A row of weight 0 is absent.
        n_strata: The number of strata, which is needed if their labels are traced. If the sample
            has another number, the result is NaN.
    """
    asked = namespace(times).asarray(times)
    if risk.time is None or asked.dtype.kind in "bmMOSU":
        raise TypeError("The baseline needs times that are numbers, not dates or durations.")
    if are_ranks(risk.time) or are_ranks(asked):  # those of two calls would look alike
        raise TypeError(
            f"{'`times`' if are_ranks(asked) else '`risk`'} holds ranks (uint32, as from "
            "`rank_times`), but the baseline needs real times. Build the risk sets from the times "
            "themselves, outside `jit` and in another dtype, and pass `times` in their units."
        )
    scores = as_float(as_column(eta, "eta", risk.rows))
    case_weights = row_values(weights, "weights", risk.rows, scores, 1)
    own, asked = _comparable(risk.time, asked, scores.dtype)
    xp = namespace(own, asked)
    grid = xp.sort(asked.ravel())
    cell, bins = xp.searchsorted(grid, own).astype(xp.int32), len(grid) + 1
    valid, strata = asked == asked, 1
    if risk.stratum is not None:
        traced = namespace(risk.stratum) is jnp
        if traced and n_strata is None:
            raise ValueError("The strata are traced, so pass their number as `n_strata=`.")
        stratum = dense_ranks(risk.stratum if traced else np.asarray(risk.stratum))
        strata = int(stratum.max()) + 1 if n_strata is None else n_strata
        # With one too few, each later stratum would take the row of another.
        valid = valid & (stratum.max() + 1 == strata)
        cell = cell + stratum.clip(max=strata - 1) * bins
    table = _binned_hazard(scores, risk, case_weights, cell, (strata, bins))
    found = table[:, xp.searchsorted(grid, asked)]
    found = jnp.where(jnp.broadcast_to(valid, found.shape), found, jnp.nan)
    found = nan_derivatives(found, (scores, case_weights), jnp.isnan(found))
    found = nan_derivatives(found, (risk.outcome, asked))  # these steps' slope is not the hazard
    return found[0] if risk.stratum is None else found
