"""Cumulative coefficients, and their departures from constant effects."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib import pyplot
from matplotlib.axes import Axes

from jaxcox.plots.style import BAND_ALPHA, GREY, axes, colour, plain, thinned


def draw_each(draw: Callable[[str, Axes], Axes], names: Sequence[str], ax: Any) -> np.ndarray:
    """A panel for each name, with one legend."""
    if ax is None:
        rows = -(-len(names) // 3)
        across = -(-len(names) // rows)
        figure = pyplot.figure(figsize=(3.6 * across + 0.6, 3 * rows), layout="constrained")
        ax = [figure.add_subplot(rows, across, k + 1) for k in range(len(names))]
        for panel in ax:
            panel.spines[["top", "right"]].set_visible(False)
    panels = np.ravel(ax)
    if len(panels) < len(names):
        raise ValueError(f"Pass {len(names)} axes, one for each effect, or name one column.")
    for k, (name, panel) in enumerate(zip(names, panels, strict=False)):
        draw(name, panel)
        if k:
            panel.get_legend().remove()
    return panels


def draw_cumulative(bands: pd.DataFrame, name: str, level: float, ax: Axes | None) -> Axes:
    ax = axes(ax)
    bands = bands.iloc[thinned(bands.index.to_numpy())]
    time, percent = bands.index.to_numpy(), f"{100 * level:g}%"
    ax.axhline(0, color=GREY, linewidth=0.6)
    ax.plot(time, bands["estimate"], color=colour(0), label="estimate")
    shade: dict[str, Any] = {"color": colour(0), "linewidth": 0}
    limits, band = bands[["lower", "upper"]], bands[["band_lower", "band_upper"]]
    ax.fill_between(
        time, *limits.T.values, alpha=1.4 * BAND_ALPHA, **shade, label=f"{percent} pointwise"
    )
    ax.fill_between(
        time, *band.T.values, alpha=0.7 * BAND_ALPHA, **shade, label=f"{percent} simultaneous"
    )
    ends = bands["estimate"].iloc[[0, -1]]
    ax.plot(time[[0, -1]], ends, color=GREY, linestyle="--", linewidth=1, label="constant effect")
    ax.set(title=plain(name), xlabel="time", ylabel="cumulative coefficient", xlim=time[[0, -1]])
    ax.legend(frameon=False, fontsize="small")
    return ax


def draw_constancy(
    observed: pd.Series,
    replicates: Float[np.ndarray, "times kept"],
    name: str,
    p: float,
    ax: Axes | None,
) -> Axes:
    ax = axes(ax)
    kept = thinned(observed.index.to_numpy())
    time = observed.index.to_numpy()[kept]
    ax.plot(time, observed.iloc[kept], color=colour(1), label="observed", zorder=3)
    lines = ax.plot(time, replicates[kept], color=GREY, alpha=0.25, linewidth=0.6)
    lines[0].set_label("if the effect were constant")
    ax.set(title=f"{plain(name)} (KS p = {p:.2g})", xlabel="time", xlim=time[[0, -1]])
    ax.set_ylabel("departure from a line")
    ax.legend(frameon=False, fontsize="small")
    return ax
