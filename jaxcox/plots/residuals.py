"""Residuals against time or a covariate, with a smooth."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes

from jaxcox.data.transforms import natural_spline
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.proportionality import Trend
from jaxcox.plots.style import BAND_ALPHA, GREY, axes, colour, plain

type Values = Float[np.ndarray, " n"]

_MOST_DOTS = 3000  # the smooth uses every point


def _smooth(
    x: Values, y: Values, weights: Values, variance: float
) -> tuple[Values, Values, Values]:
    """A natural-spline regression on a grid, with its standard error, for y of that variance."""
    distinct = np.unique(x)
    knots = np.unique(np.quantile(x, [1 / 3, 2 / 3])) if len(distinct) > 4 else np.zeros(0)
    knots = knots[(knots > distinct[0]) & (knots < distinct[-1])]
    grid, state = np.linspace(distinct[0], distinct[-1], 100), dict[str, Any]()
    basis, shown = (
        np.column_stack([np.ones(len(at)), natural_spline(at, knots=knots, _state=state)])
        for at in (x, grid)
    )
    spread = shown @ np.linalg.pinv(basis.T * weights @ basis)
    return (
        grid,
        spread @ (basis.T @ (weights * y)),
        np.sqrt(variance * np.sum(spread * shown, axis=1)),
    )


def _draw(
    x: Values, y: Values, weights: Values, variance: float, level: float, ax: Axes | None
) -> Axes:
    if np.ptp(x) == 0:
        raise ValueError("The residuals cannot be drawn against something that never varies.")
    ax, (grid, smooth, error) = axes(ax), _smooth(x, y, weights, variance)
    dots = np.random.default_rng(0).choice(len(x), min(len(x), _MOST_DOTS), replace=False)
    small = len(dots) > 500
    ax.scatter(
        x[dots], y[dots], 5 if small else 12, GREY, alpha=0.3 if small else 0.5, linewidths=0
    )
    ax.axhline(level, color="black", linewidth=0.8, linestyle="--")
    margin = critical_value(0.95) * error
    ax.fill_between(grid, smooth - margin, smooth + margin, color=colour(0), alpha=BAND_ALPHA, lw=0)
    ax.plot(grid, smooth, color=colour(0), linewidth=2)
    return ax


def draw_trend(trend: Trend, transform: str, ax: Axes | None) -> Axes:
    ax = _draw(trend.scale, trend.values, trend.weights, trend.variance, trend.constant, ax)
    ax.set(xlabel="Time", ylabel=plain(trend.label))
    if transform != "identity":
        order = np.argsort(trend.times)
        scale, times = trend.scale[order], trend.times[order].astype(float)
        even = np.interp(np.linspace(scale[0], scale[-1], 15)[1::2], scale, times)
        rounded = np.unique([float(f"{time:.2g}") for time in even])
        ticks = rounded if len(rounded) >= 5 else np.unique(even)
        ticks = ticks[(ticks >= times[0]) & (ticks <= times[-1])]
        ax.set_xticks(np.interp(ticks, times, scale), [f"{tick:g}" for tick in ticks])
        ax.set_xlabel(f"Time ({transform} scale)")
    return ax


def draw_residuals(
    x: Values, y: Values, weights: Values, labels: tuple[str, str], ax: Axes | None
) -> Axes:
    weights = weights / weights.mean()
    ax = _draw(x, y, weights, float(np.var(weights * y)), 0, ax)
    ax.set(xlabel=plain(labels[0]), ylabel=labels[1])
    return ax
