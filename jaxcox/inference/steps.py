"""What a model supplies so that its curves can be tabulated, searched and integrated."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float, Int
from numpy.polynomial import legendre

type Chosen = Int[np.ndarray, " curves"]
type Times = Float[np.ndarray, " times"]
type ByCurve = Float[np.ndarray, " curves"]
type Table = Float[np.ndarray, "#curves times"]

_CHUNK_CELLS = 1 << 17
# Past follow-up a curve is smooth. It is integrated over panels that double every second time.
_PANELS = 2.0 ** np.arange(-20, 40.5, 0.5)
_NODES, _NODE_WEIGHTS = legendre.leggauss(6)


class Steps(NamedTuple):
    """Curves that, within follow-up, drop only at `times`. All times are on the data's clock."""

    curves: Chosen
    times: Times  # increasing; the last is the latest end of follow-up
    origin: ByCurve | None = None  # survival to here is given, and the user's times count from it
    ends: ByCurve | None = None  # of each curve's follow-up; by default the last of `times`
    stops: ByCurve | None = None  # of each curve's path of covariates

    @property
    def zero(self) -> Float[np.ndarray, "#curves 1"]:
        return np.zeros((1, 1)) if self.origin is None else self.origin[:, None]

    @property
    def end(self) -> Float[np.ndarray, "#curves 1"]:
        return self.times[-1:, None] if self.ends is None else self.ends[:, None]

    @property
    def tail_start(self) -> Float[np.ndarray, "#curves 1"]:
        return np.maximum(self.zero, self.end.clip(max=self.times[-1]))

    @property
    def span(self) -> float:
        """A length of time that is typical of the data."""
        return float(np.abs(self.times[[0, -1]]).max()) or 1.0

    def since_origin(self, times: Table) -> Table:
        """With the times before each curve's origin moved up to it."""
        return times if self.origin is None else np.maximum(times, self.zero)

    def select(self, chosen: slice | Chosen) -> Steps:
        parts = (None if part is None else part[chosen] for part in self[2:])
        return Steps(self.curves[chosen], self.times, *parts)

    def chunks(self, width: int) -> Iterator[Steps]:
        """Few enough curves at once for tables of `width` times to stay in cache."""
        size = max(_CHUNK_CELLS // max(width, 1), 1)
        return (self.select(slice(i, i + size)) for i in range(0, len(self.curves), size))

    def quadrature(self, horizon: Table, smooth_tail: bool) -> tuple[Table, Table]:
        """Times and weights whose sum of weight x survival is the area from zero to `horizon`."""
        within = slice(*np.searchsorted(self.times, [self.zero.min(), horizon.max()]))
        edges = np.append(self.zero.min(), self.times[within])[None, :]
        if smooth_tail:
            panels = self.tail_start + self.span * _PANELS
            panels = panels[:, (panels < horizon).any(axis=0)]
            edges = np.sort(np.hstack([edges.repeat(len(panels), axis=0), panels]), axis=1)
        edges = np.minimum(np.maximum(edges, self.zero), horizon)
        widths = np.diff(edges, axis=1, append=np.broadcast_to(horizon, (len(edges), 1)))
        level = int(np.all(edges < self.end, axis=0).sum()) if smooth_tail else edges.shape[1]
        halves = widths[:, level:, None] / 2
        nodes = (edges[:, level:, None] + halves * (1 + _NODES)).reshape(len(edges), -1)
        weights = (halves * _NODE_WEIGHTS).reshape(len(edges), -1)
        # The horizon itself adds no area, but is NaN if the curve ends before it.
        last = np.broadcast_to(horizon, (len(edges), 1))
        times = np.hstack([edges[:, :level], nodes, last])
        return times, np.hstack([widths[:, :level], weights, np.zeros_like(last)])

    def furthest(self) -> Float[np.ndarray, "#curves 1"]:
        """A time by which any hazard that goes on has brought its curve to 0."""
        return np.asarray(self.tail_start + self.span * _PANELS[-1])


class Source(Protocol):
    """A model's curves, numbered from 0. Past follow-up they stay level, or have a constant hazard.

    `curves` all come from one of `steps`. `times` has one row for all, or one for each.
    """

    def steps(self) -> Iterable[Steps]:
        """Every curve once."""

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        """Minus the log of survival, and with `errors` its standard error (None if it has none)."""

    def sum_variance(self, curves: Chosen, times: Table, weights: Table) -> ByCurve | None:
        """For each curve, the variance of the sum over `times` of weight x minus log survival."""


def members(codes: Int[np.ndarray, " n"]) -> Iterator[tuple[int, Chosen]]:
    """Each code in use, with its positions."""
    order = np.argsort(codes, kind="stable")
    for chosen in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if len(chosen):
            yield int(codes[chosen[0]]), chosen


def overlap(start: np.ndarray, stop: np.ndarray, end: np.ndarray | float) -> np.ndarray:
    """How much of (start, stop] lies past `end`."""
    return np.asarray((stop - np.maximum(start, end)).clip(0))


def shares_up_to(
    grid: Times, start: float, times: Times, weights: Times, summed: bool
) -> Float[np.ndarray, "times grid"]:
    """`weights[t]` where a step of `grid` lies in (start, times[t]]; or their sum over t."""
    taken, begun = np.searchsorted(grid, times, "right"), grid > start
    if summed:
        return (np.cumsum(np.bincount(taken, weights, len(grid) + 1)[:0:-1])[::-1] * begun)[None]
    return np.asarray(weights[:, None] * ((np.arange(len(grid)) < taken[:, None]) & begun))
