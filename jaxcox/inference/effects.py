"""Bands for a curve that is linear in coefficients, and the score test that it is simple."""

from functools import lru_cache

import numpy as np
from scipy import special

from jaxcox.core.splines import Matrix, Vector
from jaxcox.inference.bands import FewClusters, percentiles
from jaxcox.inference.hypotheses import Reference, covariance_root, critical_value
from jaxcox.inference.smoothing import inverse_within

_DRAWS = 10_000


@lru_cache(maxsize=4)
def _normals(size: int) -> Matrix:
    return np.random.default_rng(0).standard_normal((_DRAWS, size))


def effect_table(
    basis: Matrix,
    grid: Matrix,
    coef: Vector,
    cov: Matrix,
    doubt: Matrix,
    level: float,
    draws: Matrix | None,
    reference: Reference,
    few: FewClusters | None,
) -> dict[str, Vector]:
    """The curve `basis @ coef`, with a band that holds over the rows of `grid` at once.

    Limits follow the `reference` of each row of `basis`, or else come from bootstrap `draws` of the
    coefficients. The band also allows for a further error whose covariance is `doubt`.
    """
    z, estimate = critical_value(level), basis @ coef
    cov = cov if draws is None else np.atleast_2d(np.cov(draws.T))
    se, root = np.linalg.norm(basis @ covariance_root(cov), axis=1), covariance_root(cov + doubt)
    width, spread = (np.linalg.norm(rows @ root, axis=1) for rows in (basis, grid))
    errors = _normals(len(coef)) @ (root if draws is None else covariance_root(doubt)).T
    if draws is not None:
        errors = np.resize(errors, draws.shape) + draws - coef
    distances = np.abs(errors @ (grid.T / np.where(spread > 0, spread, np.inf)))
    wide = max(np.quantile(distances.max(axis=1, initial=0), level), z) if len(coef) > 1 else z
    if draws is None:
        # The band keeps the level at each point that it has under normal errors.
        margin, wide = (reference.critical(x) for x in (level, special.erf(wide / np.sqrt(2))))
        lower, upper = estimate - margin * se, estimate + margin * se
    else:
        lower, upper = percentiles(draws @ basis.T, level, few)
        wide = wide if few is None else few.widen(wide)
    table = {"estimate": estimate, "se": se, "lower": lower, "upper": upper}
    below, above = (
        np.minimum(estimate - wide * width, lower),
        np.maximum(estimate + wide * width, upper),
    )
    return table | {"band_lower": below, "band_upper": above}


def mixture_tail(weights: Vector, value: float) -> float:
    """The chance that a weighted sum of independent squared normals exceeds `value`.

    It inverts the moment generating function along a ray from the saddle point, on which the
    integrand hardly oscillates, so even a tiny chance keeps its relative precision.
    """
    weights, value = weights.clip(0) / weights.max(), value / weights.max()
    if value < 1e-20:
        return 1.0

    def log_integrand(s: np.ndarray) -> np.ndarray:
        return -np.log(1 - 2 * np.outer(s, weights)).sum(axis=1) / 2 - s * value - np.log(s)

    trials = 0.5 / (1 + np.exp(np.linspace(-20, 12, 200)))
    saddle, step = trials[np.argmin(log_integrand(trials))], 0.05
    ray = np.exp(np.arange(-40, 55, step) + 1.2j)
    return float(
        np.clip(np.sum(np.exp(log_integrand(saddle + ray)) * ray).imag * step / np.pi, 0, 1)
    )


def score_test(
    score: Vector,
    hessian: Matrix,
    variance: Matrix,
    tested: np.ndarray,
    others: np.ndarray,
) -> tuple[float, float]:
    """The squared length of the `tested` part of the score, and its p-value.

    The `others` were estimated. `hessian` and the score's `variance` include their penalties.
    """
    efficient = (np.eye(len(score)) - hessian @ inverse_within(hessian, others))[tested]
    weights = np.linalg.eigvalsh(efficient @ variance @ efficient.T)
    if not weights.max(initial=0) > 1e-10 * np.trace(variance[np.ix_(tested, tested)]):
        return np.nan, np.nan
    statistic = float(np.sum((efficient @ score) ** 2))
    return statistic, mixture_tail(weights, statistic)
