"""Penalised paths of an arranged sample, under its own weights or those of a fold."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float

from jaxcox.core import path
from jaxcox.core import path_stages as stages
from jaxcox.core.compiled import SMALL_CELLS, run, suited
from jaxcox.core.forks import check_not_forked
from jaxcox.core.indexing import padded_size
from jaxcox.core.likelihood import weighted_likelihood
from jaxcox.core.path import PathSolution
from jaxcox.core.path_stages import PathProblem, Progress
from jaxcox.core.products import dot
from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.models.estimation import estimate_columns
from jaxcox.models.sample import Sample

type Numbers = Float[np.ndarray, " n"]
type Reporter = Callable[[int], None]

LARGE_CELLS = 1_000_000
_MANY_ROWS = 8192  # from here the risk sums take enough time for `bounded` ones to matter
_NARROW = 64  # with more columns, the code that compiles sooner is a tenth slower
_QUICK_STEPS = 50  # for one lambda, before the shortcuts of a large problem are given up
_STRIDE_CELLS = 200_000_000  # lambdas x cells between returns to Python, where Ctrl-C works
_ROUND_OFF = 1e-14  # of a standardised gradient
_COARSE = 1e-6  # at tolerances from here up, float32's rounding of the columns does not show


class Settings(NamedTuple):
    l1_ratio: float
    factors: Numbers  # one for each column of the design, as the caller gave them
    standardise: bool
    tolerance: float
    max_steps: int


def predictor(sample: Sample, coef: Numbers) -> Numbers:
    used = np.flatnonzero(coef)
    return np.asarray(coef[used] @ sample.problem.columns[used] + sample.problem.offset)


@jax.jit
def _gradient(columns: jax.Array, eta: jax.Array, risk: Any, weights: jax.Array) -> jax.Array:
    return dot(columns, jax.grad(weighted_likelihood)(eta, risk, weights)) / jnp.sum(weights)


@jax.jit
def _scaled(columns: jax.Array, scale: jax.Array, like: jax.Array) -> jax.Array:
    return (columns * scale[:, None]).astype(like.dtype)


@dataclass(frozen=True)
class PathFitter:
    """It holds a scaled copy of the columns, so results keep only its three arguments."""

    design: Design
    sample: Sample
    settings: Settings

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Small problems compile quickly. The arrays of large ones stay on their device."""
        check_not_forked()
        if self.sample.cells <= SMALL_CELLS:
            return run(function, *arguments, cells=self.sample.cells)
        if len(self.sample.problem.columns) <= _NARROW:
            function = suited(function, arguments, self.sample.cells)
        with jax.enable_x64(True), jax.set_mesh(None):  # as in `run`
            return function(*arguments)

    def _deviations(self, weights: Any) -> Numbers:
        return np.asarray(self.call(path.deviations, self.sample.problem.columns, weights))

    @cached_property
    def sd(self) -> Numbers:
        return self._deviations(self.sample.problem.weights)

    def _padded(self, values: Any) -> Numbers:
        return np.pad(values, (0, len(self.sd) - len(values)))

    @cached_property
    def factors(self) -> Numbers:
        return self._padded(run(path.rescaled, self.settings.factors, cells=0))

    @cached_property
    def usable(self) -> Bool[np.ndarray, " width"]:
        return (self.sd > 0) & np.isfinite(self._padded(self.settings.factors))

    @cached_property
    def free(self) -> Solution | None:
        """The fit of the columns that have no penalty, where the path begins."""
        chosen = self.usable & (self.factors == 0)
        return estimate_columns(self.sample, chosen) if chosen.any() else None

    @cached_property
    def has_plain_optimum(self) -> bool:
        """Whether the fit at a lambda of 0 is finite."""
        narrow = self.usable.sum() < self.design.n
        return bool(narrow and estimate_columns(self.sample, self.usable).converged)

    @cached_property
    def start(self) -> Numbers:
        return np.zeros_like(self.sd) if self.free is None else np.asarray(self.free.coef)

    @cached_property
    def entry(self) -> float:
        """The value of lambda * l1_ratio below which the first penalised column enters."""
        problem, penalised = self.sample.problem, self.usable & (self.factors > 0)
        eta = predictor(self.sample, self.start)
        arguments = problem.columns, eta, self.sample.risk, problem.weights
        gradient = np.asarray(self.call(_gradient, *arguments))
        penalised &= np.abs(gradient) > _ROUND_OFF * self.sd
        weight = self.factors * (self.sd if self.settings.standardise else 1)
        return float(np.max(np.abs(gradient[penalised]) / weight[penalised], initial=0))

    @cached_property
    def _scale(self) -> Numbers:
        used = self.usable if self.free is None else self.usable & ~self.free.aliased
        return np.divide(1, self.sd, out=np.zeros_like(self.sd), where=used)

    def _columns(self, dtype: Any) -> Any:
        return self.call(_scaled, self.sample.problem.columns, self._scale, np.zeros(0, dtype))

    @cached_property
    def _precise(self) -> Any:
        return self._columns(np.float64)

    @cached_property
    def _quick(self) -> Any:
        """Passes over a large matrix wait for memory, so float32 halves their time."""
        return self._columns(np.float32) if self.settings.tolerance >= _COARSE else self._precise

    def _follow(
        self, problem: PathProblem, progress: Progress, count: int, rough: bool, report: Reporter
    ) -> Progress:
        """Stages run from Python, which compiles only the sizes that the path reaches."""
        width, rows = problem.columns.shape
        stride, l1 = max(1, _STRIDE_CELLS // (width * rows)), np.asarray(problem.l1)

        def unfinished() -> bool:
            return progress.done.item() < count and progress.status.item() == stages.COMPLETE

        for tier in path.plan(rows, width, large_risk_sets=rough):
            while unfinished() and stages.fits(np.array(progress.at.coef), l1, tier.size):
                working, stage = self.call(stages.begin, problem, progress, tier)
                while stage.patience.item() > 0 and unfinished():
                    until = np.int32(min(progress.done.item() + stride, count))
                    arguments = problem, working, stage, progress, until
                    stage, progress = self.call(stages.advance, *arguments)
                    report(progress.done.item())
        return progress

    def solve(
        self, lambdas: Numbers, report: Reporter, weights: Numbers | None = None
    ) -> PathSolution:
        """The part of the path that was solved. `report` hears how many lambdas are done.

        A large problem first tries float32 passes, rough Hessians and bounded risk sets. Nearly
        collinear columns or a nearly perfect fit can defeat those, and then it starts again.
        """
        sample, settings, scale = self.sample, self.settings, self._scale
        own = weights is None
        sd = self.sd if own else self._deviations(weights)
        penalty = self.call(
            path.penalty_weights, self.factors, settings.l1_ratio, scale, sd, settings.standardise
        )
        padded = np.resize(lambdas, padded_size(len(lambdas), 128))
        rows = sample.problem.weights if own else weights, sample.problem.offset
        simple = self.design.strata is None and self.design.follow_up.start is None
        for quick in (True, False) if sample.cells > LARGE_CELLS else (False,):
            columns = self._quick if quick else self._precise
            limits = settings.tolerance, min(settings.max_steps, _QUICK_STEPS if quick else 10**9)
            risk = replace(sample.risk, bounded=quick and sample.risk.rows > _MANY_ROWS)
            problem, progress, units = self.call(
                path.set_up, columns, risk, *rows, scale, penalty, padded, limits
            )
            problem = problem._replace(columns=columns)
            progress = self._follow(problem, progress, len(lambdas), quick and simple, report)
            if progress.status.item() != stages.STUCK:
                break
        found = jax.tree.map(np.asarray, self.call(path.conclude, progress, units))
        count = int(found.converged.sum())
        found = found._make([*(part[:count].copy() for part in found[:-1]), found.saturated])
        if own:  # rounding must not decide the zeros where the first column is about to enter
            found.coef[lambdas[:count] * settings.l1_ratio >= self.entry * (1 - 1e-9)] = self.start
        return found
