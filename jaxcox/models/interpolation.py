"""The likelihood of coefficients that vary with time, with its error kept negligible."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxcox.core.compiled import run
from jaxcox.core.splines import CONSTANT, Layout, Matrix, Piece, Scale, Vector
from jaxcox.core.varying import (
    Expansion,
    Node,
    expand_nodes,
    hazard_nodes,
    score_nodes,
    tilt_nodes,
)
from jaxcox.inference.reml import Smooth
from jaxcox.inference.smoothing import Optimum, optimise
from jaxcox.models.requests import EventTimes
from jaxcox.models.sample import Sample

NODES = 8
_TOLERANCE = 1e-6  # in standard errors for the estimate, and relative for its variance
_MOST_PIECES = 512
_STEPS_BETWEEN_CHECKS = 40


@dataclass(frozen=True)
class Interpolated:
    """The likelihood of `layout`'s coefficients, with so many `nodes` in each of the `runs`."""

    sample: Sample
    events: EventTimes
    layout: Layout
    runs: Sequence[slice]
    reach: Vector
    nodes: int = NODES

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def dispersion(self) -> float:
        sample = self.sample
        weights = sample.problem.weights[sample.risk.event]
        copies = 1 if sample.copies is None else sample.copies[sample.risk.event]
        return float(np.sum(weights**2 / copies) / np.sum(weights))

    @cached_property
    def _pieces(self) -> list[tuple[Piece, Int[np.ndarray, " entries"]]]:
        """Each piece with its entries among the event times by stratum, and a share for each."""
        time = np.searchsorted(self.layout.scale.times, self.events.times)
        order = np.argsort(time, kind="stable")
        time, pieces = time[order], []
        for span in self.runs:
            piece = self.layout.piece(span, self.nodes)
            own = slice(*np.searchsorted(time, [span.start, span.stop]))
            pieces.append(
                (piece._replace(shares=piece.shares[:, time[own] - span.start]), order[own])
            )
        return pieces

    @cached_property
    def _arguments(self) -> Any:
        with jax.enable_x64(True):
            return jax.device_put((self.sample.problem, self.sample.risk))

    @cached_property
    def _spread(self) -> Float[np.ndarray, "q width"]:
        """From each coefficient to its column."""
        return np.eye(len(self.sample.problem.columns))[self.layout.owner]

    def _at_nodes(
        self, function: Callable[..., Any], coef: Vector, piece: Piece, entries: Any, *more: Any
    ) -> Iterator[tuple[slice, Any]]:
        """Batches of one piece's nodes, with what `function` makes of them."""
        sample, count = self.sample, len(piece.values)
        size = NODES if sample.cells <= 1 << 16 else 1
        coefs, points = (piece.values * coef) @ self._spread, self.events.points[entries]
        for begin in range(0, count, size):
            some, used = slice(begin, begin + size), min(size, count - begin)
            multipliers = np.zeros((size, sample.risk.points))
            multipliers[:used, points] = piece.shares[some]
            first, *rest = (np.resize(x[some], (size, *x.shape[1:])) for x in (coefs, *more))
            nodes = Node(first, multipliers)
            found = run(function, *self._arguments, nodes, *rest, cells=sample.cells * 64)
            yield some, jax.tree.map(lambda x, used=used: x[:used], found)

    def _expansions(self, coef: Vector) -> Iterator[Expansion]:
        owner = self.layout.owner
        for piece, entries in self._pieces:
            batches = [found for _, found in self._at_nodes(expand_nodes, coef, piece, entries)]
            at, b = Expansion(*map(np.concatenate, zip(*batches, strict=True))), piece.values
            yield Expansion(
                at.value.sum(),
                np.sum(b * at.gradient[:, owner], axis=0),
                np.einsum("na,nb,nab->ab", b, b, at.hessian[:, owner[:, None], owner]),
                np.sum(b**2 * np.abs(at.magnitude[:, owner]), axis=0),
            )

    @cached_property
    def _last(self) -> dict[str, Any]:
        """The latest expansion by piece, which the check of the error uses again."""
        return {}

    def expand(self, coef: Vector) -> Expansion:
        self._last.update(coef=coef, parts=(parts := list(self._expansions(coef))))
        return Expansion(*map(sum, zip(*parts, strict=True)))

    def tilt(self, coef: Vector, cov: Matrix) -> Vector:
        total = np.zeros_like(coef)
        for piece, entries in self._pieces:
            maps = piece.values[:, :, None] * self._spread
            covs = maps.transpose(0, 2, 1) @ cov @ maps
            for some, found in self._at_nodes(tilt_nodes, coef, piece, entries, covs):
                total += np.einsum("nqp,np->q", maps[some], found)
        return total

    def scores(self, coef: Vector) -> Float[np.ndarray, "q rows"]:
        """What each row adds to the score."""
        total = np.zeros((len(coef), len(self.sample.order)))
        for piece, entries in self._pieces:
            for some, found in self._at_nodes(score_nodes, coef, piece, entries):
                for a in np.flatnonzero(piece.values.any(axis=0)):
                    total[a] += piece.values[some, a] @ found[:, self.layout.owner[a]]
        return total

    def increments(self, coef: Vector) -> Float[np.ndarray, "_ entries"]:
        """The rows of `hazard_nodes` at each event time, by stratum, at that time's effects."""
        table = np.zeros((2 + len(self.sample.problem.columns), len(self.events.times)))
        # Errors at single event times do not cancel as they do in a sum, so these take more nodes.
        for piece, entries in replace(self, nodes=2 * self.nodes)._pieces:
            for some, found in self._at_nodes(hazard_nodes, coef, piece, entries):
                found = found[:, :, self.events.points[entries]]
                table[:, entries] += np.einsum("ne,nre->re", piece.shares[some], found.clip(-1e300))
        return table

    def rough(self, cov: Matrix) -> np.ndarray:
        """The pieces in which more nodes would change the latest expansion noticeably."""
        finer = replace(self, nodes=self.nodes + 2)._expansions(self._last["coef"])
        errors = []
        for (piece, _), own in zip(self._pieces, self._last["parts"], strict=True):
            other = next(finer)
            slope, bend = other.gradient - own.gradient, cov @ (other.hessian - own.hessian)
            squares = slope @ cov @ slope / self.dispersion, np.sum(bend * bend.T) / 100
            exact = piece.events.stop - piece.events.start <= self.nodes
            errors.append(0 if exact else np.sqrt(np.max(np.abs(squares))))
        return ~(np.array(errors) <= _TOLERANCE)

    def split(self, rough: np.ndarray) -> "Interpolated":
        halves = (
            self.layout.halves(r) if x else [r] for r, x in zip(self.runs, rough, strict=True)
        )
        return replace(self, runs=[run for some in halves for run in some])


def constant_effects(sample: Sample, events: EventTimes) -> Interpolated:
    """The ordinary likelihood, which is that of a single node."""
    reach = np.abs(sample.problem.columns).max(axis=1)
    layout = Layout(Scale("rank", np.unique(events.times)), [CONSTANT] * len(reach))
    return Interpolated(sample, events, layout, layout.runs(), reach)


def optimise_closely(
    likelihood: Interpolated, init: Vector, smooths: Sequence[Smooth], max_steps: int
) -> tuple[Optimum, Interpolated]:
    """`optimise`, splitting pieces until the error is negligible; also the likelihood it used."""
    strengths, limit, steps = None, min(max_steps, _STEPS_BETWEEN_CHECKS), 0
    while True:
        found = optimise(likelihood, init, smooths, limit, strengths)
        solution: Any = found.solution
        rough, steps = likelihood.rough(solution.cov), steps + solution.steps
        if rough.any() and len(likelihood.runs) < _MOST_PIECES:
            likelihood = likelihood.split(rough)
            if solution.converged:
                init, strengths = solution.coef, found.strengths
        elif solution.steps == limit < max_steps:
            limit = max_steps
        else:
            converged = solution.converged and not rough.any()
            solution = solution._replace(converged=converged, steps=steps)
            return Optimum(solution, found.strengths), likelihood
