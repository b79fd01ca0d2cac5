"""The study's figures. The truth is always a dashed black line."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from experiments.cohort import Effect
from experiments.insurance.portfolio import YEAR
from jaxcox.plots.style import BAND_ALPHA, GREY, colour

TRUTH: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1.3, "zorder": 3}


def panels(count: int) -> tuple[Figure, list[Axes]]:
    """Two to a row."""
    across, rows = min(count, 2), -(-count // 2)
    figure = Figure(figsize=(9 if count > 1 else 6.4, 3.5 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, across, k + 1) for k in range(count)]
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _compare(ax: Axes, times: Any, truth: Any, proportional: float) -> None:
    ax.axhline(0, color=GREY, linewidth=0.5)
    ax.axhline(proportional, color=colour(1), linewidth=1.3, label="proportional model")
    ax.plot(times, truth, **TRUTH, label="truth")
    ax.set(xlim=(0, times[-1]), ylabel="log hazard ratio")


def draw_spline(ax: Axes, bands: pd.DataFrame, truth: Effect, proportional: float) -> None:
    times = bands.index.to_numpy()
    ax.plot(times, bands["estimate"], color=colour(0), linewidth=2, label="tv(), with 95% band")
    limits = bands["band_lower"], bands["band_upper"]
    ax.fill_between(times, *limits, color=colour(0), alpha=BAND_ALPHA, linewidth=0)
    _compare(ax, times, truth.at(times), proportional)


def draw_claim(
    ax: Axes, summary: pd.DataFrame, cuts: Sequence[float], truth: Effect, proportional: float
) -> None:
    """`summary` has a row for each band. The last band has no end."""
    edges = np.array([0, *cuts, 1.5 * cuts[-1]])
    estimate, lower, upper = np.log(summary[["hazard_ratio", "lower", "upper"]].to_numpy()).T
    style: dict[str, Any] = {"color": colour(0), "linewidth": 2}
    ax.hlines(estimate, edges[:-1], edges[1:], **style, label="bands from split(), with 95% limits")
    ax.stairs(upper, edges, baseline=lower, fill=True, color=colour(0), alpha=BAND_ALPHA, lw=0)
    ax.use_sticky_edges = False
    days = np.linspace(0, edges[-1], 200)
    _compare(ax, days, truth.at(days / YEAR), proportional)


def cumulative_figure(fit: Any, truth: Mapping[str, Effect], xlabel: str) -> Figure:
    names, times = fit.cumulative.columns[1:], fit.cumulative.index.to_numpy()
    figure, axes = panels(len(names))
    for name, ax in zip(names, axes, strict=True):
        fit.plot(name, ax).get_legend().remove()
        ax.plot(times, truth[name].integral(fit.min_time, times), **TRUTH, label="truth")
        ax.set_xlabel(xlabel)
    lines, labels = axes[0].get_legend_handles_labels()
    figure.legend(lines, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    return figure


def retention_figure(estimate: pd.DataFrame, truth: pd.DataFrame) -> Figure:
    figure, (ax,) = panels(1)
    for k, (segment, curve) in enumerate(estimate.iterrows()):
        ax.plot(curve, color=colour(k), linewidth=2, label=segment)
    thin: dict = TRUTH | {"linewidth": 0.8}
    ax.plot(truth.T, **thin)[0].set_label("truth")
    ax.set(xlim=(0, estimate.columns[-1]), ylim=(0, 1), title="Retention by segment")
    ax.set(xlabel="years since the policy was bought", ylabel="share still insured")
    ax.legend(frameon=False, fontsize="small", loc="lower left")
    return figure
