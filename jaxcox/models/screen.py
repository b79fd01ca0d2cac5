"""`screen`: each of many columns added alone to one model."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import numpy as np
import pandas as pd
from scipy import special

from jaxcox.checks import counted, listing
from jaxcox.core.candidates import Addition, Base, add_carefully, add_quickly
from jaxcox.core.risk import check_ties
from jaxcox.core.solver import Solution
from jaxcox.data.candidates import Matrix, read_candidates, without_candidates
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.formula import has_dot
from jaxcox.data.outcome import Surv
from jaxcox.devices import Positions, batched, check_hosts_agree, chunk_size, in_chunks
from jaxcox.errors import ConvergenceWarning, DataWarning, warn
from jaxcox.inference.few_clusters import allowance
from jaxcox.inference.hypotheses import NORMAL, Reference, coefficient_table, critical_value
from jaxcox.inference.multiplicity import ADJUSTMENTS, adjusted
from jaxcox.models.account import findings, is_robust, with_matched_sets
from jaxcox.models.estimation import clusters, estimate
from jaxcox.models.refit import tighten, tolerance
from jaxcox.models.sample import Sample, arrange

_FAILURES = {
    "aliased": (DataWarning, "constant or a combination of the base's columns, so all is NaN"),
    "diverged": (ConvergenceWarning, "no finite estimate, so only the likelihood ratio is given"),
    "not converged": (ConvergenceWarning, "the fit did not converge, so all is NaN"),
}


def _centres(columns: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The median of some known values. It ignores an outlier, and is exact for a constant."""
    first = columns[np.arange(len(columns)), known.argmax(axis=1)]
    some = np.sort(columns[:, :: -(-columns.shape[1] // 31)], axis=1)
    middle = some[np.arange(len(some)), np.sum(some == some, axis=1) // 2]
    return np.where(middle == middle, middle, first)


def _worker(
    sample: Sample, design: Design, solution: Solution, robust: bool, matrix: Matrix
) -> Callable[[Positions], tuple[Addition, np.ndarray]]:
    """From some candidates' positions to their fits, and the number of rows that each has."""
    tight, p = tighten(sample, design), len(design.encoder.names)
    groups: Any = clusters(tight, design) if robust else None
    coef, cov = solution.coef[:p], solution.cov[:p, :p]
    base = Base(tight.problem, tight.risk, coef, cov, tolerance(tight), groups)
    with jax.enable_x64(True):
        quickly, carefully = batched(add_quickly, base), batched(add_carefully, base)
    rows = np.flatnonzero(design.kept)[tight.order]
    copies = tight.subjects
    few = chunk_size(None, 16 * len(rows))

    def work(positions: Positions) -> tuple[Addition, np.ndarray]:
        block = matrix[:, positions[0] : positions[-1] + 1].T[positions - positions[0]]
        columns = np.asarray(block.take(rows, axis=1), float)
        known = columns == columns
        columns -= _centres(columns, known)[:, None]
        kinds = float, float, float, bool, bool, np.int32
        found = Addition._make(np.zeros(len(columns), kind) for kind in kinds)
        if not robust and known.all(axis=1).any():
            found = Addition._make(map(np.array, quickly(columns)))
        rest = np.flatnonzero(~found.converged)
        for begin in range(0, len(rest), few):
            some = np.resize(rest[begin : begin + few], few)
            for field, values in zip(found, carefully(columns[some]), strict=True):
                field[some] = values
        return found, np.where(known.all(axis=1), copies.sum(), np.einsum("ij,j->i", known, copies))

    return work


def _references(
    sample: Sample, design: Design, solution: Solution, matrix: Matrix, found: Addition
) -> Reference:
    """For few or unequal clusters: each candidate's, on the rows that have it."""
    p, (scale, df) = len(design.encoder.names), np.ones((2, len(found.coef)))
    x, (columns, _, offset, _) = sample.covariates(p), sample.problem
    eta = np.asarray(solution.coef @ columns + offset)[sample.position]
    weights = np.ones(len(x)) if design.weights is None else design.weights
    for j in np.flatnonzero(found.converged):
        column = matrix[design.kept, j].astype(float)
        own = replace(design, weights=weights * ~np.isnan(column))
        column = np.nan_to_num(column - np.nanmean(column))
        fitted = allowance(own, np.column_stack([x, column]), eta + found.coef[j] * column, only=p)
        scale[j], df[j] = fitted.coefficients.select(p)
    return Reference(scale, df)


def _table(
    found: Addition, names: pd.Index, adjust: str, level: float, robust: bool, reference: Reference
) -> pd.DataFrame:
    states = [found.aliased, found.diverged != 0, ~found.converged]
    status = np.select(states, list(_FAILURES), "ok")
    sound, runaway = status == "ok", status == "diverged"
    coef = np.select([sound, runaway], [found.coef, np.copysign(np.inf, found.diverged)], np.nan)
    se = np.sqrt(np.where(sound, found.variance, np.nan))
    table = coefficient_table(pd.Series(coef, names), pd.Series(se, names), level, reference)
    ratio = np.where(sound | runaway, 2 * found.gain.clip(0), np.nan)
    # Under clusters or sampling weights the ratio is not chi-squared: it grows with the weights.
    ratio_p = np.full(len(ratio), np.nan) if robust else special.chdtrc(1, ratio)
    return table.assign(
        p_adjusted=adjusted(table["p"].to_numpy(), adjust),
        likelihood_ratio=ratio,
        likelihood_ratio_p=ratio_p,
        likelihood_ratio_p_adjusted=adjusted(ratio_p, adjust),
        status=status.astype(object),
    )


def screen(
    outcome: str | Surv,
    data: Any,
    candidates: Any,
    *,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    robust: bool | None = None,
    adjust: str = "fdr",
    level: float = 0.95,
    chunk: int | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Add each candidate alone to a base model, and fit all of that model's coefficients again.

    Args:
        outcome, data: The base model, as for `fit`. It may have no covariates.
        candidates: Names of columns of `data`, or a frame or matrix with the same rows. A row
            that misses a candidate is left out of that candidate's fit alone.
        ties, weights, counts, strata, cluster, offset, id, robust: As for `fit`.
        adjust: For the number of tests: "fdr" (Benjamini-Hochberg), "holm" or "bonferroni".
        level: Of the hazard ratios' intervals.
        chunk: How many candidates are fitted at once. Memory grows with it.
        progress: Whether to show a bar; by default, after two seconds in a terminal or notebook.

    Returns:
        A row a candidate: the columns of a fit's `summary`, then `p_adjusted`, `likelihood_ratio`
        against the base on the same rows, `likelihood_ratio_p`, `likelihood_ratio_p_adjusted`,
        `status` ("ok", "aliased", "diverged" or "not converged") and the number of rows `n`. Where
        the variance is robust, the likelihood ratio has no p-value.
    """
    check_ties(ties)
    critical_value(level)
    if adjust not in ADJUSTMENTS:
        raise ValueError(f"`adjust` must be one of {listing(ADJUSTMENTS)}, not {adjust!r}.")
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    takes_all = isinstance(outcome, Surv) or (isinstance(outcome, str) and has_dot(outcome))
    covariates = without_candidates(data, candidates) if takes_all else data
    design, blocks = build_design(outcome, covariates, keywords, caller_scope())
    names, matrix = read_candidates(candidates, data, design)
    design, robust = with_matched_sets(design, robust), is_robust(design, robust)
    sample = arrange(design, blocks, ties)
    solution = estimate(sample)
    for finding in findings(solution, design):
        if isinstance(finding, ConvergenceWarning):
            raise ValueError(f"The base model cannot be used. {finding}")
        warn(finding)

    size = chunk_size(chunk, len(sample.order))
    job = matrix.shape, solution.coef.astype(np.float32), design.follow_up.time_rank
    check_hosts_agree(*job, matrix[:: len(matrix) // 16 + 1])
    work = _worker(sample, design, solution, robust, matrix)
    found, used = in_chunks(work, len(names), size, progress=progress, label="screen")
    clustered = robust and design.cluster is not None
    reference = _references(sample, design, solution, matrix, found) if clustered else NORMAL
    table = _table(found, names, adjust, level, robust, reference)
    table["n"] = np.rint(used).astype(np.int64)

    if len(short := names[table["n"] < design.n]):
        warn(
            DataWarning(
                f"Rows with missing values were dropped for {counted(len(short), 'candidate')} "
                f"({listing(short)}); `n` has the number of rows in each fit."
            )
        )
    for status, (category, meaning) in _FAILURES.items():
        if len(failed := names[table["status"] == status]):
            message = (
                f"{counted(len(failed), 'candidate')} {status} ({listing(failed)}): {meaning}."
            )
            warn(category(message))
    return table
