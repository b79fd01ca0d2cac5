"""`fit_path`: the lasso and the elastic net for analysts."""

from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_count, check_flag, check_memory, counted, listing
from jaxcox.core.path import MAX_STEPS, PathSolution
from jaxcox.core.path_stages import SATURATION
from jaxcox.core.risk import check_ties
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.formula import Needs
from jaxcox.data.outcome import Surv
from jaxcox.devices import progress_bar
from jaxcox.errors import ConvergenceWarning, DataWarning
from jaxcox.models.account import announce
from jaxcox.models.path.fitter import LARGE_CELLS, Numbers, PathFitter, Settings
from jaxcox.models.path.folds import MEASURES, assign_folds, cross_validate
from jaxcox.models.path.result import CoxPath
from jaxcox.models.sample import arrange


def _check_share(name: str, value: Any, ends: bool) -> None:
    if not isinstance(value, Real) or not (
        0 <= float(value) <= 1 if ends else 0 < float(value) < 1
    ):
        span = "from 0 to 1" if ends else "above 0 and below 1"
        raise ValueError(f"`{name}` must be a number {span}, not {value!r}.")


def _read_lambdas(lambdas: Any) -> Numbers:
    values = np.atleast_1d(lambdas)
    numeric = values.dtype.kind in "iuf" and values.ndim == 1 and values.size
    if not numeric or not np.all((values >= 0) & np.isfinite(values)):
        raise ValueError("`lambdas` must be a list of finite numbers, 0 or more.")
    return np.unique(values.astype(float))[::-1].copy()


def _read_factors(given: Any, design: Design) -> Numbers:
    names = design.encoder.names
    if given is None:
        return np.ones(len(names))
    if isinstance(given, pd.Series) and not isinstance(given.index, pd.RangeIndex):
        given = given.to_dict()
    if isinstance(given, Mapping):
        places = {name: [j] for j, name in enumerate(names)} | design.encoder.positions
        if unknown := [key for key in given if key not in places]:
            raise ValueError(
                f"`penalty_factor` names {listing(unknown)}, but the model has {listing(places)}."
            )
        by_column = {j: value for key, value in given.items() for j in places[key]}
        given = [by_column.get(j, 1) for j in range(len(names))]
    factors = np.asarray(given)
    if factors.shape != (len(names),) or factors.dtype.kind not in "biuf":
        raise ValueError(
            f"`penalty_factor` needs a number for each of the {counted(len(names), 'column')} "
            f"({listing(names)}), or a dict by term."
        )
    if not np.all(factors >= 0):
        wrong = listing(pd.Index(names)[~(factors >= 0)])
        raise ValueError(f"`penalty_factor` must be 0 or more, unlike that of {wrong}.")
    if not np.any((factors > 0) & np.isfinite(factors)):
        raise ValueError("`penalty_factor` leaves no column to penalise. Use `jaxcox.fit`.")
    return factors.astype(float)


def _column_findings(fitter: PathFitter) -> list[Warning]:
    names = pd.Index(fitter.design.encoder.names)
    if not np.all(np.isfinite(fitter.sd)):
        huge = listing(names[~np.isfinite(fitter.sd[: len(names)])])
        raise ValueError(f"The variance of {huge} overflows. Rescale such columns.")
    found: list[Warning] = [DataWarning(note) for note in fitter.design.dropped]
    if len(constant := names[fitter.sd[: len(names)] == 0]):
        found.append(DataWarning(f"Constant, so 0 all along the path: {listing(constant)}."))
    if (free := fitter.free) is not None:
        if not free.converged:
            which = names[np.flatnonzero(free.diverged)]
            raise ValueError(
                f"The columns without a penalty have no finite estimate: {listing(which)} separate "
                "events from the other rows at risk. Give them a `penalty_factor` above 0."
            )
        if len(aliased := names[np.flatnonzero(free.aliased)]):
            text = f"Aliased among the columns without a penalty, so 0: {listing(aliased)}."
            found.append(DataWarning(text))
    return found


def _grid(fitter: PathFitter, count: int, ratio: float | None) -> Numbers:
    if not fitter.entry > 0:
        raise ValueError(
            "No penalised column changes the likelihood: each is constant among the rows at risk."
        )
    if ratio is None:
        ratio = 0.01 if fitter.design.n < len(fitter.design.encoder.names) else 1e-4
    return fitter.entry / max(fitter.settings.l1_ratio, 1e-3) * np.geomspace(1, ratio, count)


def _ending(solution: PathSolution, lambdas: Numbers, solvable: int) -> str:
    count = len(solution.coef)
    if solution.saturated:
        reason = f"saturates, explaining over {SATURATION:.0%} of the deviance"
    elif count == solvable:
        reason = "saturates: without a penalty there is no finite estimate"
    else:
        reason = "did not converge; raise `max_steps`, or look for extreme values"
    where = f"At lambda = {lambdas[count]:.3g} the fit {reason}."
    if not count:
        raise ValueError(f"{where} Use larger `lambdas`.")
    return f"The path ends after {count} of {len(lambdas)} lambdas. {where}"


def fit_path(
    outcome: str | Surv,
    data: Any = None,
    *,
    l1_ratio: float = 1.0,
    lambdas: Any = None,
    n_lambdas: int = 100,
    lambda_min_ratio: float | None = None,
    penalty_factor: Any = None,
    standardise: bool = True,
    cv: Any = None,
    measure: str = "deviance",
    seed: int = 0,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
    tolerance: float | None = None,
    max_steps: int = MAX_STEPS,
    progress: bool | None = None,
) -> CoxPath:
    """Fit the lasso or the elastic net at many strengths, with glmnet's objective.

    That is the negative log partial likelihood over the sum of the weights, plus
    `lambda * sum(factor * (l1_ratio * |b| + (1 - l1_ratio) * b^2 / 2))`.

    Args:
        outcome, data: As in `fit`. There may be far more columns than rows.
        l1_ratio: From 0 for a ridge to 1 for the lasso.
        lambdas: The strengths, which are sorted downwards. By default a grid of `n_lambdas`, from
            where the first column enters to `lambda_min_ratio` of that: 1e-4, or 0.01 with more
            columns than rows.
        penalty_factor: A number for each column, or a dict by term or column with 1 for the rest.
            0 leaves a column free, and infinity leaves it out. Factors are rescaled to sum to the
            number of columns.
        standardise: Whether b is a coefficient times its column's standard deviation. Coefficients
            are reported in the original units either way.
        cv: A number of folds, or a column name or an array of fold labels.
        measure: What cross-validation compares: "deviance" (the partial likelihood) or
            "concordance".
        seed: Of the folds.
        ties: "efron" or "breslow".
        weights, counts, strata, offset: As in `fit`.
        cluster, id: Rows that stay in one fold.
        tolerance: On the last step and on the optimality conditions, for standardised columns.
            By default 1e-8, or 1e-5 for a matrix of over a million cells.
        max_steps: The limit on steps for one lambda.
        progress: Whether to show a bar; by default, after two seconds in a terminal or notebook.
    """
    check_ties(ties)
    _check_share("l1_ratio", l1_ratio, ends=True)
    for name, value in (("lambda_min_ratio", lambda_min_ratio), ("tolerance", tolerance)):
        if value is not None:
            _check_share(name, value, ends=False)
    for name, value, least in (
        ("n_lambdas", n_lambdas, 1),
        ("max_steps", max_steps, 1),
        ("seed", seed, 0),
    ):
        check_count(name, value, least)
    check_flag("standardise", standardise)
    if measure not in MEASURES:
        raise ValueError(f"`measure` must be 'deviance' or 'concordance', not {measure!r}.")
    if cv is None and measure != "deviance":
        raise ValueError("`measure=` is for cross-validation. Pass `cv=` too.")
    if lambdas is not None:
        if lambda_min_ratio is not None or n_lambdas != 100:
            raise ValueError("Pass `lambdas`, or `n_lambdas` and `lambda_min_ratio`, not both.")
        lambdas = _read_lambdas(lambdas)
    labelled = isinstance(cv, str) or np.ndim(cv) > 0
    if cv is not None and not labelled and (not isinstance(cv, Integral) or int(cv) < 2):
        raise ValueError(
            f"`cv` must be 2 or more folds, or a column name or array of fold labels, not {cv!r}."
        )

    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    keywords["cv"] = cv if labelled else None
    design, blocks = build_design(outcome, data, keywords, caller_scope(), Needs(wide=True))
    if not (p := len(design.encoder.names)):
        raise ValueError("A path needs columns to penalise, but the model has none.")
    factors = _read_factors(penalty_factor, design)
    size = n_lambdas if lambdas is None else len(lambdas)
    check_memory(4.0 * size * max(p, 16), f"A path of {size:,} lambdas", "Ask for fewer.")
    fold = None if cv is None else assign_folds(design, None if labelled else int(cv), seed)
    sample = arrange(design, blocks, ties, wide=True)
    tolerance = tolerance or (1e-5 if sample.cells > LARGE_CELLS else 1e-8)
    settings = Settings(float(l1_ratio), factors, bool(standardise), float(tolerance), max_steps)
    fitter = PathFitter(design, sample, settings)
    found = _column_findings(fitter)
    lambdas = _grid(fitter, n_lambdas, lambda_min_ratio) if lambdas is None else lambdas
    solvable = len(lambdas) - (lambdas[-1] == 0 and not fitter.has_plain_optimum)

    total = len(lambdas) * (1 if fold is None else int(fold.max()) + 2)
    with progress_bar(total, "Path", progress) as bar:

        def reporter() -> Callable[[int], None]:
            shown = 0

            def report(done: int) -> None:
                nonlocal shown
                bar.update(done - shown)
                shown = done

            return report

        solution = fitter.solve(lambdas[:solvable], reporter())
        if len(solution.coef) < len(lambdas):
            found.append(ConvergenceWarning(_ending(solution, lambdas, solvable)))
        lambdas = lambdas[: len(solution.coef)]
        validation = None
        if fold is not None:
            validation = cross_validate(fitter, lambdas, fold, measure, reporter)
    notes = announce(design, found)
    solution = solution._replace(coef=solution.coef[:, :p])
    sd = fitter.sd[:p]
    return CoxPath(ties, notes, lambdas, solution, sd, settings, validation, fold, design, sample)
