"""Ratios with their intervals."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxcox.plots.style import GREY, axes, colour, plain

_MOST_ROWS = 200
_WIDEST = 1e4  # a limit beyond this runs off the figure, and does not squeeze the others


def draw_forest(summary: pd.DataFrame, level: float, ax: Axes | None) -> Axes:
    """The last three columns of `summary` are a ratio and its limits."""
    if not 0 < len(summary) <= _MOST_ROWS:
        raise ValueError(f"A forest plot shows 1 to {_MOST_ROWS} columns, not {len(summary):,}.")
    ax, values = axes(ax, 1.1 + 0.3 * len(summary)), summary.iloc[:, -3:].to_numpy()
    rows, (ratio, lower, upper) = np.arange(len(summary)), values.T
    shown = np.log(np.append(values[(values > 1 / _WIDEST) & (values < _WIDEST)], 1))
    margin = 0.06 * np.ptp(shown) or 0.1
    low, high = np.exp([shown.min() - margin, shown.max() + margin])
    ax.axvline(1, color=GREY, linewidth=0.8, linestyle="--")
    ax.hlines(rows, lower.clip(low, high), upper.clip(low, high), color=colour(0))
    ax.plot(np.where((ratio > low) & (ratio < high), ratio, np.nan), rows, "s", color=colour(0))
    name = str(summary.columns[-3]).replace("_", " ").capitalize()
    ax.set(xscale="log", xlim=(low, high), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xlabel(f"{name} ({100 * level:g}% interval)")
    if high / low < 8:
        ax.xaxis.set_major_locator(ticker.MaxNLocator(5))
    elif high / low < 200:
        ax.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_locator(ticker.NullLocator())
    ax.set_yticks(rows, [plain(name) for name in summary.index])
    ax.tick_params(axis="y", length=0)
    for row, numbers in enumerate(values):
        text = (
            "aliased" if np.isnan(numbers[0]) else "{:#.3g} ({:#.3g} to {:#.3g})".format(*numbers)
        )
        ax.text(1.02, row, text, transform=ax.get_yaxis_transform(), va="center", fontsize="small")
    return ax
