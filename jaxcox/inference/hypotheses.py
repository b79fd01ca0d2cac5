"""Tables of estimates, and the distributions that limits and tests refer to."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import special


def critical_value(level: float) -> float:
    if not 0 < level < 1:
        raise ValueError(f"`level` must lie between 0 and 1, as in 0.95, not {level!r}.")
    return float(special.ndtri((1 + level) / 2))


class Reference(NamedTuple):
    """Estimate / standard error is `scale` times Student's t; both fields broadcast."""

    scale: Float[np.ndarray, "*estimates"]
    df: Float[np.ndarray, "*estimates"]  # 0: nothing can be said

    def critical(self, level: float) -> Float[np.ndarray, "*estimates"]:
        """The distance to each limit, in standard errors."""
        critical_value(level)
        return np.asarray(self.scale * special.stdtrit(self.df, (1 + level) / 2))

    def p(self, z: np.ndarray | float) -> Float[np.ndarray, "*estimates"]:
        return np.asarray(2 * special.stdtr(self.df, -np.abs(z) / self.scale))

    def select(self, chosen: Any) -> Reference:
        return Reference(*(part[chosen] if np.ndim(part) else part for part in self))

    def mixed(self, variances: Float[np.ndarray, "*sums terms"]) -> Reference:
        """For sums of these estimates, in which the terms have these variances."""
        with np.errstate(divide="ignore", invalid="ignore"):
            total = variances.sum(axis=-1, keepdims=True)
            shares = np.where(total > 0, variances / total, 1 / max(variances.shape[-1], 1))
            noise = np.where(shares > 0, shares / self.df, 0).sum(axis=-1)
            return Reference(np.sqrt(np.sum(shares * self.scale**2, axis=-1)), 1 / noise)

    def joint_p(self, statistic: float, df: float) -> float:
        """For a Wald statistic of `df` such estimates, by Hotelling's approximation."""
        statistic, own = statistic / float(self.scale) ** 2, float(self.df)
        if not (df > 0 and own > 0):
            return np.nan
        if own == np.inf:
            return float(special.chdtrc(df, statistic))
        left = max(own - df + 1, min(own, 1))
        return float(special.fdtrc(df, left, statistic * left / (own * df)))


NORMAL = Reference(np.array(1.0), np.array(np.inf))


def coefficient_table(
    coef: pd.Series, se: pd.Series, level: float, reference: Reference = NORMAL
) -> pd.DataFrame:
    """Wald tests, and hazard ratios with their intervals."""
    estimate, error = coef.to_numpy(), se.to_numpy()
    margin = reference.critical(level) * error
    with np.errstate(all="ignore"):  # a diverging coefficient has an infinite limit
        z = estimate / error
        columns = {"coef": estimate, "se": error, "z": z, "p": reference.p(z)}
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


def _principal_axes(cov: Float[np.ndarray, "k k"]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The standard deviations, and the eigenvalues and vectors of the correlations."""
    scale = np.sqrt(np.diag(cov).clip(0))
    unit = np.where(scale > 0, scale, 1)
    values, vectors = np.linalg.eigh(cov / np.outer(unit, unit))
    return scale, values.clip(0), vectors


def covariance_root(cov: Float[np.ndarray, "k k"]) -> Float[np.ndarray, "k k"]:
    """R with R R' = cov, which may be singular or badly scaled."""
    scale, values, vectors = _principal_axes(cov)
    return np.asarray(scale[:, None] * vectors * np.sqrt(values))


def inverse_root(cov: Float[np.ndarray, "k k"]) -> Float[np.ndarray, "k k"]:
    """The inverse of `covariance_root`, leaving out the directions without variance."""
    scale, values, vectors = _principal_axes(cov)
    lengths = np.sqrt(np.where(values > 1e-14, values, np.inf))
    return np.asarray(vectors.T / np.where(scale > 0, scale, np.inf) / lengths[:, None])


def covariance_inverse(cov: Float[np.ndarray, "k k"]) -> Float[np.ndarray, "k k"]:
    """A generalised inverse that does not depend on the columns' units."""
    half = inverse_root(cov)
    return np.asarray(half.T @ half)


def chi_squared_table(tests: Mapping[Any, tuple[float, float]]) -> pd.DataFrame:
    """A row for each named (statistic, degrees of freedom)."""
    statistic = np.array([test[0] for test in tests.values()], float).clip(0)
    df = np.array([test[1] for test in tests.values()])
    p = np.where(df > 0, special.chdtrc(np.maximum(df, 1e-9), statistic), np.nan)
    return pd.DataFrame({"statistic": statistic, "df": df, "p": p}, index=list(tests))
