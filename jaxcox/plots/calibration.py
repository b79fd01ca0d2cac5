"""Observed against predicted risk."""

import pandas as pd
from matplotlib.axes import Axes

from jaxcox.plots.style import GREY, axes, colour, plain


def draw_calibration(table: pd.DataFrame, time: float, label: str | None, ax: Axes | None) -> Axes:
    ax = axes(ax, 5.0)
    earlier, top = len(ax.containers), 1.05 * table.drop(columns="n").max().max()
    if earlier:
        top = max(top, ax.get_xlim()[1])
    else:
        ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8, linestyle="--")
    observed = table["observed"]
    ax.errorbar(
        table["predicted"],
        observed,
        [(observed - table["lower"]).clip(lower=0), (table["upper"] - observed).clip(lower=0)],
        fmt="o",
        color=colour(earlier),
        markersize=4,
        elinewidth=1,
        clip_on=False,
        label=None if label is None else plain(label),
    )
    if label is not None:
        ax.legend(frameon=False, loc="upper left")
    limits = 0, min(top, 1) or 1
    ax.set(xlim=limits, ylim=limits, aspect="equal")
    ax.set(xlabel=f"Predicted risk by time {time:g}", ylabel="Observed risk")
    return ax
