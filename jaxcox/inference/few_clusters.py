"""What few or unequal clusters do to a sandwich variance, and a t distribution that allows for it.

Residuals are too small in a cluster that has much say in the fit, so the variance is biased, and
it is as noisy as a chi-squared with few degrees of freedom. Both follow from the design of a
working model: a Poisson regression on the same columns, with a random level for each cluster.
"""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy import sparse

from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import Reference, covariance_inverse
from jaxcox.inference.risk_table import risk_table

type ByRow = Float[np.ndarray, " rows"]
type Matrix = Float[np.ndarray, "rows p"]

_LEADING_CLUSTERS = 256  # the others have too little say for their residuals to be biased
_LEADING_STRATA = 32  # the others' baselines count their clusters as equal
_WIDEST_PREDICTOR = 15.0  # sums on the host would cancel beyond this


class WorkingModel(NamedTuple):
    """Row i adds `expected[i] * x[i] x[i]'` to the information."""

    x: Matrix  # centred within strata
    centres: Float[np.ndarray, "strata p"]
    strata: Int[np.ndarray, " rows"]
    expected: ByRow  # events, times the row's weight and count


def summing(codes: Int[np.ndarray, " rows"], weights: ByRow, size: int) -> sparse.csc_array:
    """The matrix that sums weighted rows by their code."""
    return sparse.csc_array((weights, codes, np.arange(len(codes) + 1)), (size, len(codes)))


def working_model(design: Design, x: Matrix, eta: ByRow | None) -> WorkingModel:
    """`eta` is the fitted predictor, for a model in which a row has one."""
    table, weights = risk_table(design), design.case_weights
    rows, count, risks = table.rows, len(table.bounds) - 1, weights
    if eta is not None:
        centred = np.nan_to_num(eta - np.median(eta[rows.event]))
        risks = weights * np.exp(centred.clip(-_WIDEST_PREDICTOR, _WIDEST_PREDICTOR))
    at_risk = np.maximum(rows.at_risk(risks), rows.events(risks))
    hazard = np.append(0, np.cumsum(rows.events(weights) / np.where(at_risk > 0, at_risk, 1)))
    expected = risks * (hazard[rows.leave] - hazard[rows.enter])
    totals = np.bincount(table.strata, expected, count)
    centres = summing(table.strata, expected, count) @ x / np.where(totals > 0, totals, 1)[:, None]
    return WorkingModel(x - centres[table.strata], centres, table.strata, expected)


class Levels(NamedTuple):
    """How the clusters' own levels of hazard move the estimates."""

    effects: Float[np.ndarray, "clusters p"]  # on the coefficients
    shares: sparse.csr_array  # strata x clusters: on each baseline
    variances: Float[np.ndarray, " clusters"]  # of the levels as observed
    expected: Float[np.ndarray, " clusters"]

    def reference(self, x: Matrix, strata: Int[np.ndarray, " rows"]) -> Reference:
        """For a weighted mean of the levels, as a curve for one arm is of that arm's clusters.

        With shares s of its variance and h of its information, M = diag(s) - sh' - hs' + hh'.
        """
        squares = (self.shares[strata].toarray() + x @ self.effects.T) ** 2
        with np.errstate(invalid="ignore", divide="ignore"):
            s, h = (
                v / v.sum(axis=1, keepdims=True)
                for v in (squares * self.variances, squares / self.expected)
            )
            ss, sh, hh = (np.vecdot(a, b) for a, b in ((s, s), (s, h), (h, h)))
            mean = 1 - 2 * sh + hh
            spread = (
                ss + 2 * np.vecdot(s * h, h - 2 * s) + hh**2 - 4 * hh * sh + 2 * (sh**2 + hh * ss)
            )
            return Reference(mean**-0.5, _degrees(mean, spread, np.sqrt(h).sum(axis=1) ** 2))


def _degrees(mean: Any, spread: Any, clusters: Any) -> Any:
    """From tr M and tr(M^2), for an estimate of variance 1.

    Satterthwaite's mean^2 / spread takes the sandwich as independent of the estimate, which is too
    cautious for unequal clusters. For equal ones it is exact, and the second bound equals it.
    """
    return np.minimum(mean / spread, clusters * mean)


class Allowance(NamedTuple):
    """The reference distribution of each coefficient, and of each stratum's baseline."""

    coefficients: Reference
    baselines: Reference
    centres: Float[np.ndarray, "strata p"]
    variances: Float[np.ndarray, " p+strata"]  # under the working model
    levels: Levels | None  # None: there are too many clusters for one arm's to be few

    def of_curves(self, x: Matrix, strata: Int[np.ndarray, " rows"]) -> Reference:
        """For log H = the baseline + (x - its centre)'coef: the more cautious of two views."""
        p, x = x.shape[1], x - self.centres[strata]
        shares = x**2 * self.variances[:p]
        parts = (
            np.column_stack([np.broadcast_to(own, shares.shape), base[strata]])
            for own, base in zip(self.coefficients, self.baselines, strict=True)
        )
        found = Reference(*parts).mixed(np.column_stack([shares, self.variances[p:][strata]]))
        spanning = np.flatnonzero(np.isfinite(self.baselines.df[strata]))
        for rows in np.array_split(spanning, 1 + len(x) // 4096) if self.levels else ():
            assert self.levels is not None
            other = self.levels.reference(x[rows], strata[rows])
            wider = other.critical(0.95) > found.select(rows).critical(0.95)
            found.scale[rows[wider]], found.df[rows[wider]] = other.select(wider)
        return found


def equal_clusters(number: np.ndarray | float) -> Reference:
    """For a mean of so many equal clusters."""
    df = np.maximum(np.asarray(number) - 1.0, 1)
    return Reference(np.sqrt(1 + 1 / df), df)


def allowance(
    design: Design,
    x: Matrix,
    eta: ByRow | None = None,
    penalty: Matrix | None = None,
    only: int | None = None,
) -> Allowance:
    """The scale and degrees of freedom that match the sandwich's mean and variance (Satterthwaite).

    The sandwich is the sum of squares of the clusters' estimated influences. If those have the
    covariance M, its mean is tr M and its degrees of freedom are (tr M)^2 / tr(M^2). With `only`,
    that coefficient's alone is found.
    """
    assert design.cluster is not None
    cluster, size, p = design.cluster.codes, design.cluster.size, x.shape[1]
    z, centres, strata, expected = working_model(design, x, eta)
    totals = np.bincount(strata, expected, len(centres))
    spanned = np.bincount(np.unique(strata * np.int64(size) + cluster) // size, None, len(totals))
    leading = np.argsort(-totals, kind="stable")[:_LEADING_STRATA]
    z = np.column_stack([z, strata[:, None] == leading])
    # Each estimate's error is the sum over rows of `effect` times the martingale residual.
    information = z.T @ (expected[:, None] * z)
    if penalty is not None:
        information[:p, :p] += penalty[:p, :p]
    effect = z @ covariance_inverse(information)
    noise = expected if design.weights is None else expected * design.weights

    residuals = design.case_weights * design.follow_up.event - expected
    residuals -= expected * (z @ (residuals @ effect))
    sums, means, chance = (np.bincount(cluster, v, size) for v in (residuals, expected, noise))
    used = chance > 0
    excess = np.sum(sums[used] ** 2 / chance[used] - 1)
    # The variance of the clusters' levels.
    between = excess / np.sum(means[used] ** 2 / chance[used]) if excess > 0 else 0

    by_level = summing(cluster, expected, size) @ effect
    shared = np.sqrt(between) * by_level
    cov = effect.T @ (noise[:, None] * effect) + shared.T @ shared
    shares = summing(cluster, noise, size) @ effect**2 + shared**2

    scale, df = np.ones(len(cov)), np.full(len(cov), np.inf)
    for j in np.flatnonzero(np.diag(cov) > 0) if only is None else [only]:
        rest, top = np.split(np.argsort(shares[:, j]), [max(size - _LEADING_CLUSTERS, 0)])
        place = np.full(size, -1)
        place[top] = np.arange(len(top))
        rows = np.flatnonzero(place[cluster] >= 0) if len(rest) else slice(None)
        owner, own = place[cluster[rows]], effect[rows, j]
        # A cluster's estimated influence is its true one, less `pull` times all estimates' errors.
        pull = summing(owner, own * expected[rows], len(top)) @ z[rows]
        cross = summing(owner, own * noise[rows], len(top)) @ effect[rows]
        cross = (cross + shared[top, j, None] * shared[top]) @ pull.T
        seen = np.diag(shares[top, j]) - cross - cross.T + pull @ cov @ pull.T
        mean = np.trace(seen) + shares[rest, j].sum()
        if mean > 1e-6 * cov[j, j]:
            scale[j] = np.sqrt(cov[j, j] / mean)
            spread = np.sum(seen**2) + np.sum(shares[rest, j] ** 2)
            df[j] = _degrees(mean / cov[j, j], spread / cov[j, j] ** 2, used.sum())
        else:  # the clusters leave no residual for this estimate
            df[j] = 0

    baselines, variances = equal_clusters(spanned), 1 / np.where(totals > 0, totals, 1)
    variances *= noise.sum() / (expected.sum() or 1)
    for whole, own in zip((*baselines, variances), (scale, df, np.diag(cov)), strict=True):
        whole[leading] = own[p:]
    # The baseline of a stratum within one cluster takes its subjects as the units.
    baselines.scale[spanned < 2], baselines.df[spanned < 2] = 1, np.inf
    variances = np.append(np.diag(cov)[:p], variances)
    levels = None
    if 0 < used.sum() <= _LEADING_CLUSTERS:
        share = expected / np.where(totals > 0, totals, 1)[strata]
        table = sparse.csr_array((share, (strata, cluster)), (len(totals), size))
        observed = between + chance[used] / means[used] ** 2
        levels = Levels(by_level[used, :p], table[:, used], observed, means[used])
    return Allowance(Reference(scale[:p], df[:p]), baselines, centres, variances, levels)
