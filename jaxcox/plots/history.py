"""Losses by epoch."""

import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from jaxcox.plots.style import GREY, axes, colour


def draw_history(history: pd.DataFrame, best: int, ax: Axes | None) -> Axes:
    """A loss grows with the size of its risk sets, so each is drawn from its own first value."""
    ax = axes(ax)
    for i, (name, losses) in enumerate(history.items()):
        ax.plot(history.index, losses - losses.iloc[0], color=colour(i), label=name)
    ax.axvline(best, color=GREY, linewidth=0.8, linestyle="--", label="epoch kept")
    ax.set(xlabel="Epoch", ylabel="Loss per event, less the first epoch's")
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
    ax.legend(frameon=False)
    return ax
