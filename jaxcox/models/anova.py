"""Likelihood-ratio tests of nested models."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.data.design import Design
from jaxcox.inference.hypotheses import chi_squared_table
from jaxcox.models.profiles import restricted_loglik
from jaxcox.models.result import CoxFit
from jaxcox.models.sample import Sample
from jaxcox.models.states.result import MultiStateFit

_SPAN_ROWS = 50_000

Fit = CoxFit | MultiStateFit


def _rows(fit: Fit) -> tuple[Sample, Design]:
    """The rows of the likelihood, with a column for each coefficient."""
    return (
        (fit._sample, fit._design) if isinstance(fit, CoxFit) else (fit._plain, fit._stack.design)
    )


def _check_testable(fit: Any) -> None:
    if not isinstance(fit, Fit):
        raise TypeError(
            "`anova` compares results of `jaxcox.fit` without `tv()`, or of "
            f"`jaxcox.fit_multistate`, not {type(fit).__name__}."
        )
    if fit.robust or getattr(fit, "penalty", None) or fit._penalised:
        cause = "a robust variance" if fit.robust else "a penalty"
        raise ValueError(
            f"The likelihood ratio of a fit with {cause} is not chi-squared. Use `fit.wald()`."
        )


def _check_same_likelihood(a: Fit, b: Fit) -> None:
    one, other = a._design, b._design
    if a.n != b.n or not one.index[one.kept].equals(other.index[other.kept]):
        raise ValueError(
            f"The fits use different rows ({a.n:,} and {b.n:,}) or another order, so their "
            "likelihoods cannot be compared. Drop the rows that miss a value in either model, "
            "then fit both to that frame."
        )
    one, other = _rows(a)[1], _rows(b)[1]
    strata = [None if d.strata is None else pd.factorize(d.strata)[0] for d in (one, other)]
    for what, pair in (
        ("tie methods", (a.ties, b.ties)),
        ("rows or times", (one.follow_up.time_rank, other.follow_up.time_rank)),
        ("start times", (one.follow_up.start_rank, other.follow_up.start_rank)),
        ("rows or events", (one.follow_up.event, other.follow_up.event)),
        ("strata", strata),
        ("counts", (one.counts, other.counts)),
        (
            "weights",
            [
                np.ones(len(d.follow_up.event)) if d.weights is None else d.weights
                for d in (one, other)
            ],
        ),
    ):
        if not np.array_equal(pair[0], pair[1]):  # type: ignore[arg-type]
            raise ValueError(f"The fits have different {what}, so they are not nested.")


def _check_nested(small: Fit, large: Fit) -> None:
    """The smaller model's columns, and any change of offset, must lie in the larger one's span."""
    design = _rows(small)[1]
    rows = np.arange(len(design.follow_up.event))
    rows = rows[:: -(-len(rows) // _SPAN_ROWS)]
    strata = np.zeros(len(rows)) if design.strata is None else design.strata[rows]
    _, first, stratum = np.unique(strata, return_index=True, return_inverse=True)

    def within_strata(fit: Fit) -> np.ndarray:
        sample = _rows(fit)[0]
        problem, chosen = sample.problem, sample.position[rows]
        columns = problem.columns[: len(fit._coef), chosen][fit._estimated]
        values = np.column_stack([columns.T, problem.offset[chosen]])
        return values - values[first[stratum]]

    wanted, basis = within_strata(small), within_strata(large)
    wanted[:, -1] -= basis[:, -1]
    basis = basis[:, :-1] / np.abs(basis[:, :-1]).max(axis=0).clip(1e-300)
    left = wanted - basis @ np.linalg.lstsq(basis, wanted)[0]
    outside = np.linalg.norm(left, axis=0) > 1e-6 * np.linalg.norm(wanted, axis=0)
    if outside.any():
        name = [*small._names[small._estimated], "its offset"][np.argmax(outside)]
        raise ValueError(
            f"The models are not nested: the larger cannot reproduce `{name}` of the smaller. "
            "Compare their `aic` instead."
        )


def _in_turn(fit: Fit) -> pd.DataFrame:
    def loglik_of(first: int) -> float:
        later = dict.fromkeys(range(first, len(fit._coef)), 0.0)
        return restricted_loglik(_rows(fit)[0], later) if later else fit.loglik

    tests, loglik = {}, loglik_of(0)
    for term, columns in fit._terms.items():
        before, loglik = loglik, loglik_of(columns[-1] + 1)
        tests[term] = 2 * (loglik - before), int(fit._estimated[columns].sum())
    return chi_squared_table(tests)


def anova(fit: Fit, *others: Fit) -> pd.DataFrame:
    """Likelihood-ratio tests: statistic, df and p.

    With one fit, each row adds a term to those before it. With several nested fits of the same
    rows, each row compares a model with the next smaller one.
    """
    for each in (fit, *others):
        _check_testable(each)
    if not others:
        return _in_turn(fit)
    pairs, tests = list(pairwise(sorted((fit, *others), key=lambda each: each.df))), {}
    for number, (small, large) in enumerate(pairs):
        _check_same_likelihood(small, large)
        _check_nested(small, large)
        tests[number] = 2 * (large.loglik - small.loglik), large.df - small.df
    return chi_squared_table(tests).set_axis([large._design.description for _, large in pairs])
