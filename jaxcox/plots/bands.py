"""Curves with their bootstrap limits."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxcox.plots.style import BAND_ALPHA, COLOURS, axes, colour, plain, thinned


def plot_bands(tables: Mapping[str, pd.DataFrame], level: float, ax: Axes | None) -> Axes:
    estimate = tables["estimate"]
    if len(estimate) > len(COLOURS):
        raise ValueError(
            f"{len(estimate):,} curves with bands cannot be told apart. Ask for at most "
            f"{len(COLOURS)} rows."
        )
    ax, times = axes(ax), estimate.columns.to_numpy(float)
    shown = np.argsort(times)[thinned(np.sort(times))]
    for number, label in enumerate(estimate.index):
        row = {name: table.to_numpy()[number, shown] for name, table in tables.items()}
        shade: Any = {"color": colour(number), "alpha": BAND_ALPHA, "linewidth": 0, "step": "post"}
        for prefix in ("band_", ""):
            ax.fill_between(times[shown], row[f"{prefix}lower"], row[f"{prefix}upper"], **shade)
        ax.step(times[shown], row["estimate"], colour(number), where="post", label=plain(label))
    ax.set(xlabel="Time", ylabel="Probability", ylim=(0, 1.02))
    ax.legend(title=f"{100 * level:g}% pointwise (dark) and simultaneous (light)", frameon=False)
    return ax
