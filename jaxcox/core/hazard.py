"""The baseline hazard, from the likelihood's risk sums."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxcox.core.indexing import as_column, dense_ranks, namespace
from jaxcox.core.likelihood import Terms, denominators, row_values, weigh
from jaxcox.core.products import Columns
from jaxcox.core.risk import RiskSets
from jaxcox.core.scans import as_float, lowest_shift, running_max, running_sum
from jaxcox.core.sums import Points, Rows, add_at, risk_sums, sum_by, take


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
    return jnp.cumsum(binned.reshape(shape), axis=1)


def baseline_hazard(
    eta: Any, risk: RiskSets, times: Any, weights: Any = None, *, n_strata: int | None = None
) -> Float[Array, "*strata times"]:
    """The cumulative hazard at `times` of a row with eta = 0.

    It is Breslow's estimate, with Efron's increments if the risk sets are Efron's. With strata the
    result has a row for each, in the order of their labels.

    Args:
        eta: The log relative hazard of each row, in the order given to `risk_sets`.
        risk: From `risk_sets`.
        times: In any order, on the scale of the times given to `risk_sets`.
        weights: Case weights. A row of weight 0 is absent.
        n_strata: The number of strata, which is needed if their labels are traced.
    """
    if risk.time is None:
        raise TypeError("The baseline needs risk sets built from numbers, not dates or durations.")
    eta = as_float(as_column(eta, "eta", risk.rows))
    weights = row_values(weights, "weights", risk.rows, eta, 1)
    # Concrete times are compared on the host, where they keep all their bits.
    xp = namespace(risk.time, times)
    times, own = xp.asarray(times), xp.asarray(risk.time)
    common = np.result_type(times.dtype, own.dtype) if xp is np else eta.dtype
    if times.dtype != own.dtype:
        times, own = times.astype(common), own.astype(common)
    grid = xp.sort(times.ravel())
    cell, bins = xp.searchsorted(grid, own).astype(xp.int32), len(grid) + 1
    valid = times == times
    if risk.stratum is not None:
        traced = namespace(risk.stratum) is jnp
        if traced and n_strata is None:
            raise ValueError("The strata are traced, so pass their number as `n_strata=`.")
        stratum = dense_ranks(risk.stratum if traced else np.asarray(risk.stratum))
        n_strata = int(stratum.max()) + 1 if n_strata is None else n_strata
        valid = valid & (stratum.max() < n_strata)
        cell = cell + stratum.clip(max=n_strata - 1) * bins
    table = _binned_hazard(eta, risk, weights, cell, (n_strata or 1, bins))
    found = table[:, xp.searchsorted(grid, times)]
    found = jnp.where(jnp.broadcast_to(valid, found.shape), found, jnp.nan)
    return found[0] if risk.stratum is None else found
