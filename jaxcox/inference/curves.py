"""Survival curves of any model: tables, intervals, quantiles and restricted means."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from jaxcox.checks import check_memory, counted
from jaxcox.data.columns import read_column
from jaxcox.data.values import as_numbers
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.report import Printed, Report

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Chosen = Int[np.ndarray, " curves"]
type Times = Float[np.ndarray, " times"]
type Table = Float[np.ndarray, "#curves times"]

_CHUNK_CELLS = 1 << 17
_FLAT = 1.5e-8  # a curve this near a quantile's level lies on it


class Steps(NamedTuple):
    """Curves that drop only at `times - origin`. The last time may be the end of follow-up."""

    curves: Chosen
    times: Times  # increasing
    origin: Float[np.ndarray, " curves"] | None = None


class Source(Protocol):
    """What a model supplies. Its curves are numbered from 0."""

    def at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Table | None]:
        """Minus the log of survival, and with `errors` its standard error (None if it has none).

        `curves` all come from one of `steps`. `times` has one row for all, or one for each.
        """

    def steps(self) -> Iterable[Steps]:
        """Every curve once."""


def read_times(times: Any, name: str = "times") -> Times:
    """Times given as one or several numbers or durations; durations are read as days."""
    column = read_column([times] if np.ndim(times) == 0 else times, name)
    if column.missing is not None:
        raise ValueError(f"`{name}` holds a missing value. Leave it out.")
    return np.array(as_numbers(name, column), float)


def steps_taken(grid: Times, times: np.ndarray) -> Int[np.ndarray, "*shape"]:
    """How many of the sorted `grid` are at or before each time, forgiving its last few bits."""
    return np.searchsorted(grid, times + np.abs(times) * 2.0**-50, "right")


def members(codes: Int[np.ndarray, " n"]) -> Iterator[tuple[int, Chosen]]:
    """Each code in use, with its positions."""
    order = np.argsort(codes, kind="stable")
    for chosen in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1):
        if len(chosen):
            yield int(codes[chosen[0]]), chosen


def _chunks(count: int, width: int) -> Iterator[slice]:
    size = max(_CHUNK_CELLS // max(width, 1), 1)
    return (slice(begin, begin + size) for begin in range(0, count, size))


def _own_times(steps: Steps, chunk: slice, times: Table) -> Table:
    return times if steps.origin is None else (times - steps.origin[chunk, None]).clip(0)


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Printed):
    """Survival curves. Each table has a row a curve and a column a time, and is a fresh copy."""

    source: Source
    index: pd.Index
    times: Times
    kept: Bool[np.ndarray, " rows"] | None = None  # the rows of `index` that have a curve
    level: float = 0.95
    interval: str = "log"

    def __post_init__(self) -> None:
        critical_value(self.level)
        if self.interval not in ("log", "log-log"):
            raise ValueError(f"`interval` must be 'log' or 'log-log', not {self.interval!r}.")
        check_memory(
            4 * len(self.index) * len(self.times),
            f"Curves for {counted(len(self.index), 'row')} at {counted(len(self.times), 'time')}",
            "Pass fewer `times`, or fewer rows at once.",
        )
        self.times.flags.writeable = False

    @cached_property
    def _places(self) -> Chosen:
        return np.arange(len(self.index)) if self.kept is None else np.flatnonzero(self.kept)

    def _evaluate(self, errors: bool) -> Table:
        table = np.full((len(self.index), len(self.times)), np.nan)
        for steps in self.source.steps():
            for chunk in _chunks(len(steps.curves), len(self.times)):
                curves = steps.curves[chunk]
                table[self._places[curves]] = self._at(curves, self.times[None, :], errors)[errors]
        return table

    def _at(self, curves: Chosen, times: Table, errors: bool) -> tuple[Table, Any]:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            hazard, error = self.source.at(curves, times, errors)
        if errors and error is None:
            raise ValueError(
                "These curves have no standard errors or intervals: the model has no covariance "
                "for its parameters, or was saved without `include_data=True`. Use `.estimate`."
            )
        return hazard, error

    @cached_property
    def _hazard(self) -> Table:
        return self._evaluate(False)

    @cached_property
    def _error(self) -> Table:
        return self._evaluate(True)

    def _limit(self, hazard: Table, error: Any, side: int) -> Table:
        """Minus the log of the lower (side 1) or upper (side -1) limit."""
        margin = side * critical_value(self.level) * error
        with np.errstate(over="ignore", invalid="ignore"):
            if self.interval == "log":
                return np.maximum(hazard + margin, 0)
            return hazard * np.exp(margin / np.where(hazard > 0, hazard, 1))

    def _frame(self, table: Table) -> pd.DataFrame:
        columns = pd.Index(self.times, name="time")
        return pd.DataFrame(table, index=self.index, columns=columns, copy=False)

    @property
    def estimate(self) -> pd.DataFrame:
        return self._frame(np.exp(-self._hazard))

    @property
    def cumulative_hazard(self) -> pd.DataFrame:
        """Minus the log of `estimate`."""
        return self._frame(self._hazard.copy())

    @property
    def se(self) -> pd.DataFrame:
        """The standard error of `estimate`."""
        with np.errstate(invalid="ignore"):
            return self._frame(np.exp(-self._hazard) * self._error)

    @property
    def lower(self) -> pd.DataFrame:
        return self._frame(np.exp(-self._limit(self._hazard, self._error, 1)))

    @property
    def upper(self) -> pd.DataFrame:
        return self._frame(np.exp(-self._limit(self._hazard, self._error, -1)))

    def _passing(self, steps: Steps, hazard: float) -> Chosen:
        """For each curve, the first step that is not known to be below `hazard`, by bisection."""
        low, last = np.zeros(len(steps.curves), np.intp), len(steps.times) - 1
        for power in reversed(range(len(steps.times).bit_length())):
            probe = low + (1 << power) - 1
            times = _own_times(steps, slice(None), steps.times[probe.clip(max=last), None])
            below = self._at(steps.curves, times, False)[0][:, 0] < hazard
            low += (below & (probe <= last)) << power
        return low

    def quantile(self, q: Any = 0.5) -> Any:
        """When a share `q` has had the event, or NaN if that is never; several `q` give a frame.

        Where a curve is flat at exactly 1 - q, it is the middle of the flat part, as in R.
        """
        if np.ndim(q):
            return pd.concat([self.quantile(share) for share in q], axis=1)
        hazard, found = _level(q), np.full(len(self.index), np.nan)
        for steps in (steps for steps in self.source.steps() if len(steps.times)):
            reach, leave = (self._passing(steps, hazard + slack) for slack in (-_FLAT, _FLAT))
            ends = steps.times[np.stack([reach, leave], axis=1).clip(max=len(steps.times) - 1)]
            ends = _own_times(steps, slice(None), ends)
            reached = self._at(steps.curves, ends[:, :1], False)[0][:, 0] >= hazard - _FLAT
            found[self._places[steps.curves]] = np.where(reached, ends.mean(axis=1), np.nan)
        return pd.Series(found, self.index, name=q)

    def quantile_interval(self, q: float = 0.5) -> pd.DataFrame:
        """`quantile(q)`, with the first times at which the lower and upper limits reach 1 - q."""
        target, found = _level(q) - _FLAT, np.full((len(self.index), 2), np.nan)
        for steps in (steps for steps in self.source.steps() if len(steps.times)):
            for chunk in _chunks(len(steps.curves), len(steps.times)):
                curves, times = steps.curves[chunk], _own_times(steps, chunk, steps.times[None, :])
                both = self._at(curves, times, True)
                for column, side in enumerate((1, -1)):
                    first = np.where(self._limit(*both, side) >= target, times, np.nan)
                    found[self._places[curves], column] = np.fmin.reduce(first, axis=1)
        table = {"estimate": self.quantile(q).array, "lower": found[:, 0], "upper": found[:, 1]}
        return pd.DataFrame(table, self.index)

    def rmst(self, t: Any) -> pd.Series:
        """The restricted mean survival time: the area under each curve from 0 to `t`."""
        horizon = read_times(t, "t")
        if len(horizon) != 1 or horizon[0] < 0:
            raise ValueError(f"`t` must be one time, 0 or more, not {t!r}.")
        area = np.full(len(self.index), np.nan)
        for steps in self.source.steps():
            origin = np.zeros(1) if steps.origin is None else steps.origin
            for chunk in _chunks(len(steps.curves), len(steps.times) + 1):
                own = origin if steps.origin is None else origin[chunk]
                within = slice(*np.searchsorted(steps.times, [own.min(), own.max() + horizon[0]]))
                times = np.concatenate([own.min(keepdims=True), steps.times[within]])
                times = np.minimum(_own_times(steps, chunk, times[None, :]), horizon[0])
                # The horizon itself adds no area, but is NaN if the curve ends before it.
                times = np.column_stack([times, np.full(len(times), horizon[0])])
                survival = np.exp(-self._at(steps.curves[chunk], times, False)[0])
                widths = np.diff(times, axis=1, append=horizon[0])
                area[self._places[steps.curves[chunk]]] = np.sum(survival * widths, axis=1)
        return pd.Series(area, self.index, name="rmst")

    def _lines(self, bands: bool) -> list[tuple[Any, Times, Table]]:
        """Each curve's label, its own steps, and its estimate and limits there."""
        from jaxcox.plots.style import thinned

        lines, end = {}, self.times.max(initial=-np.inf)
        for steps in self.source.steps():
            for i, curve in enumerate(steps.curves):
                own = _own_times(steps, slice(i, i + 1), steps.times[None, :])[0]
                last = min(end, own.max(initial=-np.inf)) if len(own) else end
                own = np.concatenate([[min(0, own.min(initial=0))], own[own < last], [last]])
                own = own[thinned(own)]
                with np.errstate(all="ignore"):
                    hazard, error = self.source.at(steps.curves[i : i + 1], own[None, :], bands)
                sides = (1, -1) if bands and error is not None else ()
                limits = [self._limit(hazard, error, side) for side in sides]
                values = np.exp(-np.concatenate([hazard, *limits]))
                lines[curve] = self.index[self._places[curve]], own, values
        return [lines[curve] for curve in sorted(lines)]

    def plot(self, ax: "Axes | None" = None, *, bands: bool | None = None) -> "Axes":
        """Draw every step up to the last of `times`; by default with bands for up to 4 curves."""
        return self._draw(ax, bands, incidence=False)

    def _draw(self, ax: "Axes | None", bands: bool | None, incidence: bool) -> "Axes":
        from jaxcox.plots.curves import MOST_CURVES, draw_curves

        if len(self._places) > MOST_CURVES:
            raise ValueError(
                f"A figure can show {MOST_CURVES} curves, not {len(self._places):,}. Choose some "
                "rows, or average them with `standardise`."
            )
        bands = len(self._places) <= 4 if bands is None else bands
        lines = [(name, x, 1 - y if incidence else y) for name, x, y in self._lines(bands)]
        ax = draw_curves(lines, list(self.index.names), ax)
        if incidence:
            top = max((np.nanmax(y, initial=0) for _, _, y in lines), default=0)
            ax.set(ylabel="Cumulative incidence", ylim=(0, min(1.1 * top, 1.02) or 1))
        return ax

    def _report(self) -> Report:
        times = self.times[:: max(-(-len(self.times) // 8), 1)]
        shown = Curves(self.source, self.index, times, self.kept).estimate.head(10)
        size = f"{counted(len(self.index), 'row')} at {counted(len(self.times), 'time')}"
        cut = [] if shown.shape == (len(self.index), len(self.times)) else ["More in `.estimate`."]
        return Report(f"Survival curves: {size}", [shown, *cut])


def _level(q: float) -> float:
    if not 0 < q < 1:
        raise ValueError(f"`q` must lie between 0 and 1, as in 0.5 for the median, not {q!r}.")
    return -float(np.log1p(-q))
