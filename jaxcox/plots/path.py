"""A penalised path, and its cross-validation curve."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from jaxcox.plots.style import BAND_ALPHA, COLOURS, GREY, axes, colour, plain


def _positive(table: pd.DataFrame) -> pd.DataFrame:
    if np.count_nonzero(table.index > 0) < 2:
        raise ValueError("A plot needs two or more lambdas above 0, for its logarithmic axis.")
    return table[table.index > 0]


def _lambda_axis(ax: Axes, nonzero: pd.Series, marks: Mapping[str, float]) -> None:
    """Lambda falls to the right, as the model grows. The top axis counts its columns."""
    lambdas = nonzero.index.to_numpy()
    ax.set(xscale="log", xlim=(lambdas[0], lambdas[-1]), xlabel="λ")
    for (name, lam), style in zip(marks.items(), ("--", ":"), strict=False):
        ax.axvline(lam, color=GREY, linewidth=1, linestyle=style, label=f"{name} λ")
    rows = np.unique(np.linspace(0, len(lambdas) - 1, 8).round().astype(int))
    top = ax.secondary_xaxis("top")
    top.set_xticks(lambdas[rows], [f"{count:,}" for count in nonzero.iloc[rows]])
    top.set_xticks([], minor=True)
    top.set_xlabel("Nonzero coefficients")


def draw_path(coef: pd.DataFrame, label: str, marks: Mapping[str, float], ax: Axes | None) -> Axes:
    """The largest coefficients get a colour and a name."""
    coef = _positive(coef)
    ax, lambdas, values = axes(ax), coef.index.to_numpy(), coef.to_numpy()
    sizes = np.abs(values).max(axis=0)
    order = np.argsort(-sizes, kind="stable")[: np.count_nonzero(sizes)]
    others = [np.column_stack([lambdas, values[:, j]]) for j in order[len(COLOURS) :]]
    ax.add_collection(LineCollection(others, colors=GREY, linewidths=0.6, alpha=0.4))
    ax.axhline(0, color=GREY, linewidth=0.8)
    for number, j in enumerate(order[: len(COLOURS)]):
        ax.plot(lambdas, values[:, j], color=colour(number), label=plain(coef.columns[j]))
    _lambda_axis(ax, (coef != 0).sum(axis=1), marks)
    ax.set_ylabel(label)
    if len(order) or marks:
        ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1), fontsize="small")
    return ax


def draw_validation(
    table: pd.DataFrame, nonzero: pd.Series, marks: Mapping[str, float], ax: Axes | None
) -> Axes:
    table = _positive(table)
    ax, (mean, se) = axes(ax), table.to_numpy().T
    ax.fill_between(table.index, mean - se, mean + se, color=colour(0), alpha=BAND_ALPHA, lw=0)
    ax.plot(table.index, mean, color=colour(0))
    _lambda_axis(ax, nonzero.iloc[: len(table)], marks)
    ax.set_ylabel(f"Cross-validated {table.columns[0]}")
    ax.legend(frameon=False, fontsize="small")
    return ax
