"""Coefficients as functions of time, and the nodes at which the likelihood is interpolated.

All of this is worked out on the host, once, from the event times.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from numpy.polynomial import legendre

from jaxcox.round_off import snap

type Vector = Float[np.ndarray, " n"]
type Matrix = Float[np.ndarray, "n m"]

SCALES = ("rank", "log", "identity")


@dataclass(frozen=True)
class Scale:
    """Time on the scale of the splines: 0 up to the first event, and 1 from the last."""

    kind: str
    times: Vector  # the distinct event times, in order

    def __post_init__(self) -> None:
        if self.kind not in SCALES:
            raise ValueError(f"`time` must be 'rank', 'log' or 'identity', not {self.kind!r}.")
        if self.kind == "log" and self.times[0] <= 0:
            raise ValueError(
                f"`time='log'` needs event times above 0, but one is {self.times[0]:g}. "
                "Use `time='rank'`."
            )

    def __call__(self, times: Vector) -> Vector:
        if self.kind == "rank":
            return np.interp(times, self.times, np.linspace(0, 1, len(self.times)))
        transform: Any = np.log if self.kind == "log" else np.asarray
        low, high = transform(ends := self.times[[0, -1]])
        return np.clip((transform(np.clip(times, *ends)) - low) / (high - low), 0, 1)

    def grid(self, size: int) -> Vector:
        """Times that are evenly spread on this scale."""
        if self.kind == "rank":
            ranks = np.arange(len(self.times))
            return np.interp(np.linspace(0, ranks[-1], size), ranks, self.times)
        spread: Any = np.geomspace if self.kind == "log" else np.linspace
        return np.asarray(spread(self.times[0], self.times[-1], size))


@dataclass(frozen=True)
class Spline:
    """`size` cubic B-splines on even knots."""

    size: int

    def segment(self, places: Vector, times: Vector) -> Int[np.ndarray, " n"]:
        return np.minimum(places * (self.size - 3), self.size - 4).astype(np.intp)

    def values(self, places: Vector, times: Vector) -> Matrix:
        segment = self.segment(places, times)
        up = places * (self.size - 3) - segment
        down, values = 1 - up, np.zeros((len(places), self.size))
        parts = down**3, 4 - 3 * up**2 * (1 + down), 4 - 3 * down**2 * (1 + up), up**3
        for shift, part in enumerate(parts):
            values[np.arange(len(places)), segment + shift] = part / 6
        return values


@dataclass(frozen=True)
class Steps:
    """A value for each interval that ends at a cut, and one after the last."""

    cuts: tuple[float, ...] = ()
    precision: str = "float64"  # of the data's times, which says what is round-off

    @property
    def size(self) -> int:
        return len(self.cuts) + 1

    def segment(self, places: Vector, times: Vector) -> Int[np.ndarray, " n"]:
        return np.searchsorted(self.cuts, snap(times, np.array(self.cuts), self.precision))

    def values(self, places: Vector, times: Vector) -> Matrix:
        return np.eye(self.size)[self.segment(places, times)]


type Shape = Spline | Steps
CONSTANT = Steps()


def difference_penalty(size: int, order: int) -> Matrix:
    differences = np.diff(np.eye(size), order, axis=0)
    return differences.T @ differences


@cache
def _gauss(nodes: int) -> tuple[Vector, Matrix]:
    """The nodes on [-1, 1], and the Lagrange polynomial of each in terms of Legendre's."""
    roots, weights = legendre.leggauss(nodes)
    return roots, legendre.legvander(roots, nodes - 1) * np.outer(weights, np.arange(nodes) + 0.5)


class Piece(NamedTuple):
    """A run of event times, each of whose terms is a combination of its values at the nodes."""

    events: slice
    values: Float[np.ndarray, "nodes q"]  # of each coefficient's function of time
    shares: Float[np.ndarray, "nodes events"]


@dataclass(frozen=True)
class Layout:
    """The shape of each column's effect. Their coefficients follow one another."""

    scale: Scale
    shapes: Sequence[Shape]

    def __post_init__(self) -> None:
        if len(self.scale.times) < 2 and any(shape != CONSTANT for shape in self.shapes):
            raise ValueError("Every event is at the same time, so no effect can change with time.")

    @cached_property
    def owner(self) -> Int[np.ndarray, " q"]:
        """The column of each coefficient."""
        return np.repeat(np.arange(len(self.shapes)), [shape.size for shape in self.shapes])

    @property
    def stepped(self) -> bool:
        """Whether no effect changes within a run, so that one node is exact."""
        return not any(isinstance(shape, Spline) for shape in self.shapes)

    @cached_property
    def places(self) -> Vector:
        return self.scale(self.scale.times)

    def _values(self, places: Vector, times: Vector) -> Matrix:
        distinct = {shape: shape.values(places, times) for shape in set(self.shapes)}
        return np.concatenate([distinct[shape] for shape in self.shapes], axis=1)

    def values(self, times: Vector) -> Float[np.ndarray, "times q"]:
        return self._values(self.scale(times), times)

    def effects(self, coef: Vector, times: Vector) -> Float[np.ndarray, "times p"]:
        places, effects = self.scale(times), np.empty((len(times), len(self.shapes)))
        for shape in set(self.shapes):
            values = shape.values(places, times)
            for j in (j for j, own in enumerate(self.shapes) if own == shape):
                effects[:, j] = values @ coef[self.owner == j]
        return effects

    def runs(self) -> list[slice]:
        """The event times between two knots or cuts, where every effect is one polynomial."""
        segments = sum(shape.segment(self.places, self.scale.times) for shape in set(self.shapes))
        bounds = [0, *(np.flatnonzero(np.diff(segments)) + 1), len(self.places)]
        return list(map(slice, bounds[:-1], bounds[1:], strict=True))

    def halves(self, run: slice) -> list[slice]:
        places = self.places[run]
        middle = run.start + max(np.searchsorted(places, (places[0] + places[-1]) / 2), 1)
        return [slice(run.start, middle), slice(middle, run.stop)]

    def piece(self, run: slice, nodes: int) -> Piece:
        """Gauss's nodes, at which the errors of neighbouring event times tend to cancel."""
        places, times = self.places[run], self.scale.times[run]
        width = places[-1] - places[0]
        if width == 0 or self.stepped:
            return Piece(run, self._values(places[:1], times[:1]), np.ones((1, len(places))))
        if len(places) <= nodes:
            return Piece(run, self._values(places, times), np.eye(len(places)))
        roots, lagrange = _gauss(nodes)
        shares = lagrange @ legendre.legvander(2 * (places - places[0]) / width - 1, nodes - 1).T
        values = self._values(places[0] + width * (roots + 1) / 2, np.full(nodes, times[0]))
        return Piece(run, values, shares)
