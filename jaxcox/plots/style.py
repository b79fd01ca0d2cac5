"""What every figure shares."""

from typing import Any

import numpy as np
from jaxtyping import Float, Int
from matplotlib import pyplot
from matplotlib.axes import Axes

# Okabe and Ito's palette, which stays distinct for colour-blind readers.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#666666"
BAND_ALPHA = 0.18


def axes(ax: Axes | None, height: float = 4.0) -> Axes:
    """The caller's axes, or new ones."""
    if ax is None:
        ax = pyplot.subplots(figsize=(6.4, height), layout="constrained")[1]
        ax.spines[["top", "right"]].set_visible(False)
    return ax


def colour(number: int) -> str:
    return COLOURS[number % len(COLOURS)]


def plain(text: Any) -> str:
    """Users' text as text: matplotlib typesets `$...$`, and a legend hides a leading `_`."""
    text = ", ".join(map(str, text)) if isinstance(text, tuple) else str(text)
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def thinned(x: Float[np.ndarray, " n"], most: int = 2000) -> Int[np.ndarray, " kept"]:
    """Enough positions of a sorted axis to draw a line as if it had them all."""
    if len(x) <= most:
        return np.arange(len(x))
    by_value = np.searchsorted(x, np.linspace(x[0], x[-1], most // 2)).clip(max=len(x) - 1)
    return np.union1d(by_value, np.linspace(0, len(x) - 1, most // 2).astype(int))
