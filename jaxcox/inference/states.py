"""The results of `state_probabilities`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.checks import counted, listing
from jaxcox.inference.chains import Beyond, Chains, Jumps
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.steps import Times

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Cube = Float[np.ndarray, "rows times states"]


@dataclass(frozen=True, eq=False, repr=False)
class ByState(Printed):
    """Arrays of rows x times x states. Each is a fresh copy."""

    title: str
    index: pd.Index
    times: Times
    states: pd.Index
    level: float
    notes: tuple[str, ...]
    _arrays: Mapping[str, Cube]

    def _array(self, name: str) -> Cube:
        if name not in self._arrays:
            raise ValueError(
                f"`{name}` comes from the bootstrap. Pass `bootstrap=200`, say, to "
                "`state_probabilities`."
            )
        return self._arrays[name].copy()

    @property
    def estimate(self) -> Cube:
        return self._array("estimate")

    @property
    def se(self) -> Cube:
        """The standard deviation of the bootstrap's replicates."""
        return self._array("se")

    @property
    def lower(self) -> Cube:
        """The lower percentile of the bootstrap's replicates."""
        return self._array("lower")

    @property
    def upper(self) -> Cube:
        """The upper percentile of the bootstrap's replicates."""
        return self._array("upper")

    def _frame(self, values: Cube, rows: slice, times: slice) -> pd.DataFrame:
        parts = [self.index[rows].to_flat_index(), self.times[times]]
        index = pd.MultiIndex.from_product(parts, names=[self.index.name or "row", "time"])
        return pd.DataFrame(values[rows, times].reshape(-1, len(self.states)), index, self.states)

    def to_frame(self, values: str = "estimate") -> pd.DataFrame:
        """A line for each row and time, and a column a state, of "estimate", "se", "lower" or
        "upper"."""
        if values not in (known := ("estimate", "se", "lower", "upper")):
            raise ValueError(f"`values` must be one of {listing(known)}, not {values!r}.")
        return self._frame(self._array(values), slice(None), slice(None))

    def _report(self) -> Report:
        every = max(-(-len(self.times) // 8), 1)
        shown = slice(4), slice((len(self.times) - 1) % every, None, every)
        tables = {name: self._frame(values, *shown) for name, values in self._arrays.items()}
        parts: list[str | pd.DataFrame] = [*self.notes, tables["estimate"]]
        if "lower" in tables:
            limits = {name: tables[name] for name in ("lower", "upper")}
            parts += [f"{100 * self.level:g}% bootstrap limits:", pd.concat(limits, axis=1)]
        if len(self.index) > 4 or every > 1:
            parts.append("More in `.estimate` and `.to_frame()`.")
        size = f"{counted(len(self.index), 'row')} at {counted(len(self.times), 'time')}"
        return Report(f"{self.title}: {size}", parts)


@dataclass(frozen=True, eq=False, repr=False)
class StateProbabilities(ByState):
    """The probability of each state, for each row at each time."""

    expected_time: ByState  # spent in each state, from the start up to each time
    _jumps: Jumps
    _chains: Chains
    _beyond: Beyond
    _kept: Bool[np.ndarray, " rows"]

    def plot(self, row: int | None = None, ax: "Axes | None" = None) -> "Axes":
        """Stack the probabilities of the row at position `row`, up to the last of `times`."""
        from jaxcox.plots.states import draw_stack
        from jaxcox.plots.style import thinned

        count = len(self.index)
        row = 0 if row is None and count == 1 else row
        if not isinstance(row, int | np.integer) or not -count <= row < count:
            raise ValueError(
                f"A stacked plot shows one row. Pass its position, from 0 to {count - 1}, as in "
                "`plot(0)`."
            )
        if not self._kept[row]:
            raise ValueError(f"Row {row} misses a value, so it has no probabilities.")
        chain = self._chains.select(np.cumsum(self._kept)[[row]] - 1)
        start, end = chain.start[0], self.times.max(initial=-np.inf)
        known = max(self._beyond.of(chain)[0], start)
        end = end if self._beyond.tail else min(end, known)
        if end <= start:
            raise ValueError("Nothing to draw: none of `times` is after the start.")
        grid = self._jumps.grid(chain.strata[0])
        grid = np.union1d(grid, np.linspace(min(known, end), end, 200))
        times = np.concatenate([[start], grid[(grid > start) & (grid < end)], [end]])
        times = times[thinned(times)]
        return draw_stack(
            times, self._jumps.follow(chain, times, self._beyond)[0, 0], self.states, ax
        )
