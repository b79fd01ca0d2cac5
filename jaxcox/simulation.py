"""Survival data with a known truth."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize

from jaxcox.checks import check_count


def simulate(
    n: int = 1000,
    coef: Any = (0.5, -0.5),
    *,
    censoring: float = 0.3,
    correlation: float = 0.0,
    strata: int = 1,
    late_entry: bool = False,
    distinct_times: int | None = None,
    seed: int = 0,
) -> pd.DataFrame:
    """Draw `n` subjects whose hazard is constant in time and proportional to `exp(x @ coef)`.

    Args:
        n: The number of rows.
        coef: The true log hazard ratios, one for each standard normal covariate.
        censoring: The expected share of rows censored, independently of the covariates.
        correlation: Between any two covariates.
        strata: The number of strata, whose baseline hazards run from 1 to 3.
        late_entry: Whether subjects enter at independent times after 0.
        distinct_times: Round times up to at most this many values, to make ties. Many ties pull
            estimates slightly towards 0.
        seed: The same seed gives the same data.

    Returns:
        A frame with columns `time`, `event` and `x1`, `x2`, ..., and `start` and `stratum` where
        they apply. The truth is kept in `frame.attrs["coef"]`, by column.
    """
    coef = np.atleast_1d(np.asarray(coef, float))
    for name, value in (("censoring", censoring), ("correlation", correlation)):
        if not 0 <= value < 1:
            raise ValueError(f"`{name}` must be at least 0 and below 1, not {value!r}.")
    for name, size in (("n", n), ("strata", strata), ("distinct_times", distinct_times)):
        if size is not None:
            check_count(name, size, 1)
    if coef.ndim != 1 or not np.isfinite(coef).all():
        raise ValueError("`coef` must be a list of finite numbers, one for each covariate.")

    random = np.random.default_rng(seed)
    columns = random.standard_normal((len(coef), n))
    if correlation:
        columns *= np.sqrt(1 - correlation)
        columns += np.sqrt(correlation) * random.standard_normal(n)
    stratum = random.integers(strata, size=n)
    hazard = np.linspace(1, 3, strata)[stratum] * np.exp(coef @ columns)

    def excess_censoring(log_rate: float) -> float:
        return float(np.mean(1 / (1 + hazard[:100_000] / np.exp(log_rate)))) - censoring

    rate = np.exp(optimize.brentq(excess_censoring, -300, 300)) if censoring else 0.0
    # Constant hazards have no memory, so the wait from entry is the same at any entry time.
    start = random.exponential(0.5, n) if late_entry else np.zeros(n)
    time = start + random.standard_exponential(n) / (hazard + rate)
    event = random.random(n) < hazard / (hazard + rate)
    if distinct_times is not None:
        grid = np.quantile(time, np.linspace(0, 1, distinct_times + 1)[1:])
        time = grid[np.searchsorted(grid, time)]
        start = np.append(0.0, grid)[np.searchsorted(grid, start)]

    names = [f"x{j + 1}" for j in range(len(coef))]
    outcome: dict[str, Any] = {"start": start} if late_entry else {}
    outcome |= {"time": time, "event": event.astype(np.int64)}
    outcome |= {"stratum": stratum} if strata > 1 else {}
    # pandas warns of a frame in many pieces when a column is added, so a wide one is copied.
    frame = pd.DataFrame(outcome | dict(zip(names, columns, strict=True)), copy=len(names) > 64)
    frame.attrs["coef"] = dict(zip(names, coef.tolist(), strict=True))
    return frame
