"""Survival curves of any model: tables, intervals, quantiles and restricted means."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.checks import check_memory, counted
from jaxcox.data.columns import read_column
from jaxcox.data.values import as_numbers
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.hypotheses import NORMAL, Reference, critical_value
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.steps import ByCurve, Chosen, Source, Steps, Table, Times
from jaxcox.round_off import same_time, snap

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Tail = Literal["level", "constant"] | None

_FLAT = 1.5e-8  # a curve this near a quantile's level lies on it


def read_times(times: Any, name: str = "times") -> Times:
    """Times given as one or several numbers or durations; durations are read as days."""
    column = read_column([times] if np.ndim(times) == 0 else times, name)
    if column.missing is not None:
        raise ValueError(f"`{name}` holds a missing value. Leave it out.")
    return np.array(as_numbers(name, column), float)


def check_tail(tail: Tail) -> None:
    if tail not in (None, "level", "constant"):
        raise ValueError(f"`tail` must be None, 'level' or 'constant', not {tail!r}.")


def warn_past_follow_up(number: int, end: float) -> None:
    if number:
        warn(
            DataWarning(
                f"NaN for {counted(number, 'value')} past the end of follow-up, which is at "
                f"{end:.6g} for the first. The data say nothing there. To assume that the hazard "
                "of the last fifth of events goes on, pass `tail='constant'`; that none does, "
                "`tail='level'`."
            )
        )


@dataclass(frozen=True, eq=False, repr=False)
class Curves(Printed):
    """Survival curves. Each table has a row a curve and a column a time, and is a fresh copy."""

    source: Source
    index: pd.Index
    times: Times
    kept: Bool[np.ndarray, " rows"] | None = None  # the rows of `index` that have a curve
    level: float = 0.95
    interval: str = "log"
    tail: Tail = field(default=None, kw_only=True)
    precision: str = field(default="float64", kw_only=True)  # of the data's times
    # For each curve of a fit with clusters. It is costly, so it waits until limits are wanted.
    references: Callable[[], Reference] | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        check_tail(self.tail)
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

    @property
    def _source(self) -> Source:
        return self.source

    @cached_property
    def _reference(self) -> Reference:
        return self.references() if self.references else NORMAL

    def _chunks(self, width: int | None = None) -> Iterator[Steps]:
        """For tables of `width` times; by default, of every step."""
        for steps in self._source.steps():
            yield from steps.chunks(len(steps.times) + 256 if width is None else width)

    def _clock(self, steps: Steps, times: Times) -> Table:
        """From the user's times to the data's."""
        return snap(steps.zero + times, steps.times, self.precision)

    def _past(self, steps: Steps, times: Table, limit: Table) -> Bool[np.ndarray, "#curves times"]:
        past = times > limit
        if past.any():
            past &= ~same_time(times, limit, steps.times, self.precision)
        return past

    def _unknown(self, steps: Steps, times: Table, hazard: Table) -> Bool[np.ndarray, "curves _"]:
        """Where follow-up has ended before the curve has reached 0."""
        past = self._past(steps, times, steps.end) & (self.tail is None)
        return past & (np.exp(-hazard) > 0) if past.any() else past

    def _at(self, steps: Steps, times: Table, errors: bool) -> tuple[Table, Table | None]:
        with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
            hazard, error = self._source.at(steps.curves, times, errors)
        lost = self._unknown(steps, times, hazard)
        if steps.stops is not None:
            lost = lost | self._past(steps, times, steps.stops[:, None])
        if lost.any():
            hazard = np.where(lost, np.nan, hazard)
            error = None if error is None else np.where(lost, np.nan, error)
        return hazard, error

    def _warn(self, times: Times) -> Self:
        """Say once how many values at `times` are NaN for lying past follow-up."""
        number, end = 0, np.nan
        for steps in self._chunks(len(times)) if self.tail is None else ():
            late = times[(steps.zero + times > steps.end).any(axis=0)]
            if len(late):
                clock = self._clock(steps, late)
                with np.errstate(all="ignore"):
                    hazard = self._source.at(steps.curves, clock, False)[0]
                lost = np.broadcast_to(self._unknown(steps, clock, hazard), hazard.shape)
                if lost.any() and not number:
                    end = np.broadcast_to(steps.end, lost.shape)[lost][0]
                number += int(lost.sum())
        warn_past_follow_up(number, end)
        return self

    def _evaluate(self, errors: bool) -> Table:
        table = np.full((len(self.index), len(self.times)), np.nan)
        for steps in self._chunks(len(self.times)):
            hazard, error = self._at(steps, self._clock(steps, self.times), errors)
            table[self._places[steps.curves]] = _required(error) if errors else hazard
        return table

    @cached_property
    def _hazard(self) -> Table:
        return self._evaluate(False)

    @cached_property
    def _error(self) -> Table:
        return self._evaluate(True)

    @cached_property
    def _critical(self) -> Float[np.ndarray, "rows 1"]:
        """For each row of `index`, the distance to a limit in standard errors."""
        critical = np.full((len(self.index), 1), np.nan)
        critical[self._places, 0] = self._reference.critical(self.level)
        return critical

    def _limit(self, hazard: Table, error: Table, side: int, steps: Steps | None = None) -> Table:
        """Minus the log of the lower (side 1) or upper (side -1) limit."""
        rows = slice(None) if steps is None else self._places[steps.curves]
        margin = side * self._critical[rows] * error
        with np.errstate(over="ignore", invalid="ignore"):
            if self.interval == "log":
                return np.maximum(hazard + margin, 0)
            return hazard * np.exp(margin / np.where(hazard > 0, hazard, 1))

    def _limit_at(self, steps: Steps, times: Table, side: int) -> Table:
        """As `_limit`; for side 0, of the estimate."""
        hazard, error = self._at(steps, times, side != 0)
        return self._limit(hazard, _required(error), side, steps) if side else hazard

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
            times = steps.since_origin(steps.times[probe.clip(max=last), None])
            below = self._limit_at(steps, times, 0)[:, 0] < hazard
            low += (below & (probe <= last)) << power
        return low

    def _with_tail(self, steps: Steps, found: ByCurve, hazard: float, side: int) -> ByCurve:
        """The times `found` on the steps, mended for curves that reach `hazard` in the tail."""
        late = np.flatnonzero(~(found <= steps.end[:, 0]))
        if self.tail == "constant" and len(late):
            own = steps.select(late)
            low, high = np.full((2, len(late), 1), np.array([-50.0, 40.0])[:, None, None])
            for _ in range(50):  # bisect the log of the time past follow-up
                middle = (low + high) / 2
                times = own.tail_start + own.span * 2**middle
                below = self._limit_at(own, times, side) < hazard
                low, high = np.where(below, middle, low), np.where(below, high, middle)
            times = own.tail_start + own.span * 2**high
            found[late] = np.where(self._limit_at(own, times, side) >= hazard, times, np.nan)[:, 0]
        return found - steps.zero[:, 0]

    def quantile(self, q: Any = 0.5) -> Any:
        """When a share `q` has had the event, or NaN if that is not known; several give a frame.

        Where a curve is flat at exactly 1 - q, it is the middle of the flat part, as in R.
        """
        if np.ndim(q):
            return pd.concat([self.quantile(share) for share in q], axis=1)
        hazard, found = _level(q), np.full(len(self.index), np.nan)
        for steps in self._source.steps():
            reach, leave = (self._passing(steps, hazard + slack) for slack in (-_FLAT, _FLAT))
            ends = steps.times[np.stack([reach, leave], axis=1).clip(max=len(steps.times) - 1)]
            ends = steps.since_origin(ends)
            reached = self._limit_at(steps, ends[:, :1], 0)[:, 0] >= hazard - _FLAT
            own = np.where(reached, ends.mean(axis=1), np.nan)
            found[self._places[steps.curves]] = self._with_tail(steps, own, hazard, 0)
        return pd.Series(found, self.index, name=q)

    def quantile_interval(self, q: float = 0.5) -> pd.DataFrame:
        """`quantile(q)`, with the first times at which the lower and upper limits reach 1 - q."""
        target, found = _level(q) - _FLAT, np.full((len(self.index), 2), np.nan)
        for steps in self._chunks():
            times = steps.since_origin(steps.times[None, :])
            hazard, error = self._at(steps, times, True)
            for column, side in enumerate((1, -1)):
                reached = self._limit(hazard, _required(error), side, steps) >= target
                first = np.fmin.reduce(np.where(reached, times, np.nan), axis=1)
                found[self._places[steps.curves], column] = self._with_tail(
                    steps, first, target, side
                )
        table = {"estimate": self.quantile(q).array, "lower": found[:, 0], "upper": found[:, 1]}
        return pd.DataFrame(table, self.index)

    def _areas(self, horizon: Times | None, errors: bool) -> Float[np.ndarray, "2 rows"]:
        """Under each curve up to `horizon`, or to infinity; and with `errors` their variances."""
        found = np.full((2, len(self.index)), np.nan)
        for steps in self._chunks():
            if horizon is None and steps.stops is not None and np.isfinite(steps.stops).any():
                raise ValueError("A subject's path ends, so it has no mean. Use `rmst(t)`.")
            until = steps.furthest() if horizon is None else self._clock(steps, horizon)
            times, widths = steps.quadrature(until, self.tail == "constant")
            survival = np.exp(-self._at(steps, times, False)[0])
            parts, places = survival * widths, self._places[steps.curves]
            found[0, places] = parts.sum(axis=1)
            if horizon is None:
                found[0, places[survival[:, -1] > 0]] = np.inf
            if errors:
                with np.errstate(over="ignore", invalid="ignore", divide="ignore"):
                    found[1, places] = _required(
                        self._source.sum_variance(steps.curves, times, parts)
                    )
        return found

    def _horizon(self, t: Any) -> Times:
        horizon = read_times(t, "t")
        if len(horizon) != 1 or horizon[0] < 0:
            raise ValueError(f"`t` must be one time, 0 or more, not {t!r}.")
        self._warn(horizon)
        return horizon

    def rmst(self, t: Any) -> pd.Series:
        """The restricted mean survival time: the area under each curve from 0 to `t`."""
        return pd.Series(self._areas(self._horizon(t), False)[0], self.index, name="rmst")

    def rmst_interval(self, t: Any) -> pd.DataFrame:
        """`rmst(t)` as `estimate`, with its `se` and its `lower` and `upper` limit."""
        horizon = self._horizon(t)
        area, variance = self._areas(horizon, True)
        se = np.sqrt(variance + 0 * area)
        lower, upper = (
            (area + side * self._critical[:, 0] * se).clip(0, horizon) for side in (-1, 1)
        )
        return pd.DataFrame(
            {"estimate": area, "se": se, "lower": lower, "upper": upper}, self.index
        )

    def mean(self) -> pd.Series:
        """The expected lifetime; with `given=`, what remains of it. It needs `tail="constant"`."""
        if self.tail != "constant":
            raise ValueError(
                "An expected lifetime depends on the hazard after follow-up has ended. Ask for the "
                "curves with `tail='constant'`, or use `rmst(t)`."
            )
        return pd.Series(self._areas(None, False)[0], self.index, name="mean")

    def _lines(self, bands: bool) -> list[tuple[Any, Times, Table]]:
        """Each curve's label, its own steps, and its estimate and limits there."""
        from jaxcox.plots.style import thinned

        lines, wanted = {}, self.times.max(initial=-np.inf)
        for group in self._source.steps():
            for steps in map(group.select, np.arange(len(group.curves))[:, None]):
                zero, times = steps.zero.item(), steps.since_origin(steps.times[None, :])[0]
                last = zero + wanted if self.tail and len(self.times) else times[-1]
                last = min(last, zero + wanted, *steps.end[0] if self.tail is None else ())
                tail = np.linspace(
                    min(steps.tail_start.item(), last), last, 200 if self.tail else 1
                )
                times = np.unique([min(zero, times[0]), *times[times < last], *tail, last])
                times = times[thinned(times)]
                hazard, error = self._at(steps, times[None, :], bands)
                sides = (1, -1) if bands else ()
                limits = [self._limit(hazard, error, s, steps) for s in sides if error is not None]
                values, curve = np.exp(-np.concatenate([hazard, *limits])), steps.curves.item()
                lines[curve] = self.index[self._places[curve]], times - zero, values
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
        options: dict[str, Any] = {"tail": self.tail, "precision": self.precision}
        shown = Curves(self._source, self.index, times, self.kept, **options).estimate.head(10)
        size = f"{counted(len(self.index), 'row')} at {counted(len(self.times), 'time')}"
        cut = [] if shown.shape == (len(self.index), len(self.times)) else ["More in `.estimate`."]
        return Report(f"Survival curves: {size}", [shown, *cut])


def _level(q: float) -> float:
    if not 0 < q < 1:
        raise ValueError(f"`q` must lie between 0 and 1, as in 0.5 for the median, not {q!r}.")
    return -float(np.log1p(-q))


def _required[T](errors: T | None) -> T:
    if errors is None:
        raise ValueError(
            "These curves have no standard errors or intervals: the model has no covariance "
            "for its parameters, or was saved without `include_data=True`. Use `.estimate`."
        )
    return errors
