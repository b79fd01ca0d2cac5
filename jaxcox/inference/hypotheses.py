"""Tables of estimates and chi-squared tests."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special


def critical_value(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as in 0.95, not {level!r}.")
    return float(special.ndtri((1 + level) / 2))


def coefficient_table(coef: pd.Series, se: pd.Series, level: float) -> pd.DataFrame:
    """Wald tests, and hazard ratios with their intervals."""
    estimate, error = coef.to_numpy(), se.to_numpy()
    margin = critical_value(level) * error
    with np.errstate(all="ignore"):  # a diverging coefficient has an infinite limit
        z = estimate / error
        columns = {"coef": estimate, "se": error, "z": z, "p": 2 * special.ndtr(-np.abs(z))}
        limits = {"hazard_ratio": 0, "lower": -margin, "upper": margin}
        columns |= {name: np.exp(estimate + shift) for name, shift in limits.items()}
    return pd.DataFrame(columns, index=coef.index)


def wald_statistic(estimate: Float[np.ndarray, " k"], cov: Float[np.ndarray, "k k"]) -> float:
    """NaN if the covariance is singular, as a robust one is with too few clusters."""
    scale = np.sqrt(np.diag(cov).clip(0))
    if not np.all(scale > 0):
        return np.nan
    values, vectors = np.linalg.eigh(cov / np.outer(scale, scale))
    if np.any(values <= 1e-13):
        return np.nan
    return float(np.sum((vectors.T @ (estimate / scale)) ** 2 / values))


def covariance_root(cov: Float[np.ndarray, "k k"]) -> Float[np.ndarray, "k k"]:
    """R with R R' = cov, which may be singular or badly scaled."""
    scale = np.sqrt(np.diag(cov).clip(0))
    unit = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(cov / np.outer(unit, unit))
    return scale[:, None] * vectors * np.sqrt(values.clip(0))


def chi_squared_table(tests: Mapping[Any, tuple[float, float]]) -> pd.DataFrame:
    """A row for each named (statistic, degrees of freedom)."""
    statistic = np.array([test[0] for test in tests.values()], float).clip(0)
    df = np.array([test[1] for test in tests.values()])
    p = np.where(df > 0, special.chdtrc(np.maximum(df, 1e-9), statistic), np.nan)
    return pd.DataFrame({"statistic": statistic, "df": df, "p": p}, index=list(tests))
