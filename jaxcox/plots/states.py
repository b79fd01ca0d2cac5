"""State probabilities, stacked."""

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxcox.plots.style import COLOURS, axes, colour, plain

_HATCHES = ("", "//", "..", "xx")


def draw_stack(
    times: Float[np.ndarray, " times"],
    probabilities: Float[np.ndarray, "times states"],
    states: pd.Index,
    ax: Axes | None,
) -> Axes:
    ax, tops = axes(ax), np.cumsum(probabilities, axis=1)
    for number, (state, top, height) in enumerate(
        zip(states, tops.T, probabilities.T, strict=True)
    ):
        ax.fill_between(
            times,
            top - height,
            top,
            step="post",
            label=plain(state),
            facecolor=colour(number),
            edgecolor="white",
            linewidth=0,
            hatch=_HATCHES[number // len(COLOURS) % len(_HATCHES)],
        )
    ax.set(xlabel="Time", ylabel="Probability", xlim=(times[0], times[-1]), ylim=(0, 1))
    ax.legend(
        title="State", frameon=False, reverse=True, loc="center left", bbox_to_anchor=(1, 0.5)
    )
    return ax
