"""Survival curves, and the numbers at risk under them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxcox.plots.style import BAND_ALPHA, COLOURS, axes, colour, plain

MOST_CURVES = 200
_DASHES = ("-", "--")


def draw_curves(
    lines: Sequence[tuple[Any, np.ndarray, np.ndarray]], names: Sequence[Any], ax: Axes | None
) -> Axes:
    """Each line is a label, its times, and rows of estimate and, if it has a band, limits."""
    ax, few = axes(ax), len(lines) <= len(COLOURS) * len(_DASHES)
    for number, (label, times, (estimate, *limits)) in enumerate(lines):
        style: dict[str, Any] = {"color": colour(0), "alpha": 0.3, "linewidth": 0.8}
        if few:
            style = {"color": colour(number), "linestyle": _DASHES[number // len(COLOURS)]}
        ax.step(times, estimate, where="post", label=plain(label), **style)
        if limits:
            band = {"color": style["color"], "alpha": BAND_ALPHA, "linewidth": 0}
            ax.fill_between(times, limits[0], limits[1], step="post", **band)
    if few and len(lines) > 1:
        title = plain(tuple(name for name in names if name is not None))
        ax.legend(title=title or None, frameon=False)
    ax.set(xlabel="Time", ylabel="Survival", ylim=(0, 1.02))
    ax.margins(x=0)
    return ax


def draw_at_risk(ax: Axes, counts: pd.DataFrame) -> None:
    """A row of numbers for each curve, under the ticks that are the columns of `counts`."""
    below: dict[str, Any] = {"textcoords": "offset points", "va": "top", "fontsize": "small"}
    left: dict[str, Any] = {"xy": (0, 0), "xycoords": "axes fraction", "ha": "right", **below}
    ax.annotate("At risk", xytext=(-20, -34), fontweight="bold", **left)
    for number, (label, row) in enumerate(counts.iterrows()):
        drop = -47 - 12 * number
        ax.annotate(plain(label), xytext=(-20, drop), color=colour(number), **left)
        for time, count in row.items():
            place: dict[str, Any] = {
                "xycoords": ("data", "axes fraction"),
                "annotation_clip": False,
            }
            ax.annotate(f"{count:,.0f}", (time, 0), (0, drop), ha="center", **place, **below)
