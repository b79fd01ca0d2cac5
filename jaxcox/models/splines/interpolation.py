"""The likelihood of coefficients that vary with time, with its error kept negligible."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxcox.core.compiled import aligned, run
from jaxcox.core.nodes import Expansion, Nodes, expand_nodes, hazard_nodes, score_nodes, tilt_nodes
from jaxcox.core.splines import Layout, Matrix, Piece, Vector
from jaxcox.core.sums import BOUND
from jaxcox.core.threads import Workers
from jaxcox.data.design import Design
from jaxcox.models.sample import Sample
from jaxcox.models.splines.parts import Parts, Placed

_NODES = 8
_CHECKING_NODES = 10
_TOLERANCE = 1e-6  # in standard errors for the estimate; ten times that share of its variance
_MOST_PIECES = 512
_MANY_ROWS = 16_384


@dataclass(frozen=True)
class Interpolated:
    """The likelihood of `layout`'s coefficients, with so many `nodes` in each of the `runs`."""

    sample: Sample
    parts: Parts
    layout: Layout
    runs: Sequence[slice]
    reach: Vector
    nodes: int = _NODES

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @cached_property
    def dispersion(self) -> float:
        sample = self.sample
        weights = sample.problem.weights[sample.risk.event]
        copies = 1 if sample.copies is None else sample.copies[sample.risk.event]
        return float(np.sum(weights**2 / copies) / np.sum(weights))

    @cached_property
    def _least_reach(self) -> float:
        """How far offsets and weights can move the predictor of a block of rows."""
        _, weights, offset, _ = self.sample.problem
        extremes = np.log([weights.sum(), weights.min(where=weights > 0, initial=1)])
        return float(np.abs(offset).max() + np.abs(extremes).max())

    @cached_property
    def _width(self) -> int:
        """The columns in use, and padding where sharing a compilation is worth more."""
        return min(-(-len(self.layout.shapes) // 4) * 4, len(self.sample.problem.columns))

    @cached_property
    def _spread(self) -> Float[np.ndarray, "q width"]:
        """From each coefficient to its column."""
        return np.eye(self._width)[self.layout.owner]

    @cached_property
    def _pieces(self) -> list[tuple[Piece, Placed]]:
        """Each piece has a share for each of its part's entries."""
        pairs = [(self.layout.piece(span, self.nodes), self.parts[span]) for span in self.runs]
        return [
            (piece._replace(shares=piece.shares[:, placed.times - piece.events.start]), placed)
            for piece, placed in pairs
        ]

    def _by_piece[Result](self, work: Callable[[Piece, Placed], Result]) -> Iterator[Result]:
        if self.parts.shape[0] < 1024 or (
            self.layout.stepped and len(self.sample.order) <= _MANY_ROWS
        ):
            yield from (work(*pair) for pair in self._pieces)
        else:  # running sums keep one core busy
            with Workers(min(os.cpu_count() or 1, 4)) as pool:
                yield from pool.map(lambda pair: work(*pair), self._pieces)

    def _at_nodes(
        self,
        function: Callable[..., Any],
        coef: Vector,
        piece: Piece,
        placed: Placed,
        *more: Any,
        size: int = _CHECKING_NODES,
    ) -> Iterator[tuple[slice, Any]]:
        """Batches of one piece's nodes, with what `function` makes of them; zeros follow."""
        problem, count = self.sample.problem, len(piece.values)
        columns = problem.columns[: self._width]
        problem = problem._replace(columns=columns, penalty=problem.penalty[:0, :0])
        coefs, cells = (piece.values * coef) @ self._spread, 64 * self.parts.shape[0] * self._width
        part = placed.part
        if np.max(np.abs(piece.values * coef) @ self.reach) + self._least_reach <= BOUND:
            part = part._replace(risk=replace(part.risk, bounded=True))
        for begin in range(0, count, size):
            some = slice(begin, min(begin + size, count))
            multipliers = aligned(size, placed.part.risk.points, allocate=np.zeros)
            multipliers[: some.stop - begin, placed.points] = piece.shares[some]
            first, *rest = (np.resize(x[some], (size, *x.shape[1:])) for x in (coefs, *more))
            nodes = Nodes(first, multipliers, np.arange(size) < count - begin)
            yield some, run(function, problem, part, nodes, *rest, cells=cells)

    def expansions(self, coef: Vector) -> list[Expansion]:
        """One for each run."""
        owner = self.layout.owner

        def expand(piece: Piece, placed: Placed) -> Expansion:
            [(some, at)], b = self._at_nodes(expand_nodes, coef, piece, placed), piece.values
            return Expansion(
                at.value.sum(),
                np.sum(b * at.gradient[some, owner], axis=0),
                np.einsum("na,nb,nab->ab", b, b, at.hessian[some, owner[:, None], owner]),
                np.sum(b**2 * np.abs(at.magnitude[some, owner]), axis=0),
            )

        return list(self._by_piece(expand))

    def tilt(self, coef: Vector, cov: Matrix) -> Vector:
        def tilt(piece: Piece, placed: Placed) -> Vector:
            maps = piece.values[:, :, None] * self._spread
            covs = maps.transpose(0, 2, 1) @ cov @ maps
            [(some, found)] = self._at_nodes(tilt_nodes, coef, piece, placed, covs)
            return np.einsum("nqp,np->q", maps, found[some])

        # With many events it is a slight correction, for which fewer nodes will do.
        many = len(self.layout.places) > _MANY_ROWS
        return np.sum(list((replace(self, nodes=4) if many else self)._by_piece(tilt)), axis=0)

    def scores(self, coef: Vector) -> Float[np.ndarray, "q rows"]:
        """What each row adds to the score."""
        rows, owner = len(self.sample.order), self.layout.owner
        total = np.zeros((len(coef), rows + 1))
        size = min(max((1 << 24) // (rows * self._width), 1), _NODES)
        for piece, placed in self._pieces:
            own = np.append(placed.part.rows, placed.part.blocks)
            for some, found in self._at_nodes(score_nodes, coef, piece, placed, size=size):
                values = piece.values[some]
                for a in np.flatnonzero(values.any(axis=0)):
                    total[a, own] += values[:, a] @ found[: len(values), owner[a]]
        return total[:, :rows]

    def increments(self, coef: Vector) -> Float[np.ndarray, "_ entries"]:
        """The rows of `hazard_nodes` at each event time, by stratum, at that time's effects."""
        table = np.zeros((2 + self._width, len(self.parts.events.times)))
        size = min(max((1 << 24) // (self.parts.shape[0] * self._width), 1), _NODES)

        def fill(piece: Piece, placed: Placed) -> None:
            for some, found in self._at_nodes(hazard_nodes, coef, piece, placed, size=size):
                shares = piece.shares[some]
                found = found[: len(shares), :, placed.points]
                table[:, placed.entries] += np.einsum("ne,nre->re", shares, found)

        # Errors at single event times do not cancel as they do in a sum, so these take more nodes.
        list(replace(self, nodes=2 * self.nodes)._by_piece(fill))
        return table


def interpolated(sample: Sample, design: Design, layout: Layout) -> Interpolated:
    runs, columns = layout.runs(), sample.problem.columns[: len(layout.shapes)]
    reach = np.maximum(columns.max(axis=1), -columns.min(axis=1))[layout.owner]
    return Interpolated(sample, Parts(sample, design, runs), layout, runs, reach)


class Refining:
    """A likelihood for one call of `optimise`. It splits its runs wherever the error matters."""

    def __init__(self, start: Interpolated) -> None:
        self.current, self.reach, self.dispersion = start, start.reach, start.dispersion
        self.events, self.accurate = int(np.count_nonzero(start.sample.risk.event)), True

    def expand(self, coef: Vector) -> Expansion:
        self._coef, self._parts = coef, self.current.expansions(coef)
        return _total(self._parts)

    def tilt(self, coef: Vector, cov: Matrix) -> Vector:
        return self.current.tilt(coef, cov)

    def _rough(self, own: Expansion, finer: Expansion, cov: Matrix) -> bool:
        slope, bend = finer.gradient - own.gradient, cov @ (finer.hessian - own.hessian)
        squares = slope @ cov @ slope / self.dispersion, np.sum(bend * bend.T) / 100
        return not np.max(np.abs(squares)) <= _TOLERANCE**2

    def refine(self, cov: Matrix) -> Expansion | None:
        whole = self.current
        if whole.layout.stepped:
            return None
        pending = list(zip(whole.runs, self._parts, strict=True))
        done: list[tuple[slice, Expansion]] = []
        while pending and len(pending) + len(done) <= _MOST_PIECES:
            # A run with no more event times than nodes is exact.
            done += [pair for pair in pending if pair[0].stop - pair[0].start <= _NODES]
            pending = [pair for pair in pending if pair[0].stop - pair[0].start > _NODES]
            finer = replace(whole, runs=[span for span, _ in pending], nodes=_CHECKING_NODES)
            halves = []
            for (span, own), other in zip(pending, finer.expansions(self._coef), strict=True):
                if self._rough(own, other, cov):
                    halves += whole.layout.halves(span)
                else:
                    done.append((span, own))
            found = replace(whole, runs=halves).expansions(self._coef)
            pending = list(zip(halves, found, strict=True))
        self.accurate, done = not pending, done + pending
        if len(done) == len(whole.runs):
            return None
        self.current = replace(whole, runs=[span for span, _ in done])
        self._parts = [own for _, own in done]
        return _total(self._parts)


def _total(parts: Sequence[Expansion]) -> Expansion:
    return Expansion(*map(sum, zip(*parts, strict=True)))
