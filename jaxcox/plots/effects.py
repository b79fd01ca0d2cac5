"""An effect that changes with time, or with a covariate's value."""

from collections.abc import Mapping
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from jaxcox.plots.cumulative import draw_each
from jaxcox.plots.style import BAND_ALPHA, GREY, axes, colour, plain


def _draw(table: pd.DataFrame, title: str, level: float, log: bool, ax: Axes | None) -> Axes:
    ax, x, percent = axes(ax), table.index.to_numpy(), f"{100 * level:g}%"
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.plot(x, table["estimate"], color=colour(0), label="estimate")
    for prefix, alpha, kind in (("", 1.4, "pointwise"), ("band_", 0.7, "simultaneous")):
        shade: dict[str, Any] = {"color": colour(0), "linewidth": 0, "alpha": alpha * BAND_ALPHA}
        limits = table[f"{prefix}lower"], table[f"{prefix}upper"]
        ax.fill_between(x, *limits, **shade, label=f"{percent} {kind}")
    if log:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set(title=plain(title), xlabel=plain(table.index.name), ylabel="log hazard ratio")
    ax.set_xlim(x[0], x[-1])
    ax.legend(frameon=False, fontsize="small")
    return ax


def draw_effects(tables: Mapping[str, pd.DataFrame], level: float, log: bool, ax: Any) -> Any:
    """The axes of one effect, or an array of those of several."""

    def draw(name: str, ax: Axes | None) -> Axes:
        table = tables[name].sort_index()
        return _draw(table, name, level, log and table.index[0] > 0, ax)

    return draw(next(iter(tables)), ax) if len(tables) == 1 else draw_each(draw, list(tables), ax)
