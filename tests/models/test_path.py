import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox.core import path_stages
from jaxcox.models.path import fitter as path_fitter
from tests.support import HERE, Case, brute_force, random_case, reference, survival_table

FORMULA = "Surv(time, status) ~ trt + karno + diagtime + age + prior"
COLUMNS = ["trt", "karno", "diagtime", "age", "prior"]
GLMNET = reference("path")


@jax.jit
def slopes(coef, X, risk, weights):
    def likelihood(coef):
        return jaxcox.neg_log_partial_likelihood(X @ coef, risk, weights) / weights.sum()

    return jax.lax.map(jax.grad(likelihood), coef)


def violation(case, lambdas, coef, l1_ratio=1.0, factors=1.0):
    """The largest breach of the optimality conditions, in standardised units."""
    coef, risk = np.asarray(coef, float), jaxcox.risk_sets(case.time, case.event, **case.options)
    mean = np.average(case.X, axis=0, weights=case.weights)
    sd = np.sqrt(np.average((case.X - mean) ** 2, axis=0, weights=case.weights))
    with jax.enable_x64(True):
        slope = np.asarray(slopes(coef, case.X, risk, case.weights)) / sd
    strength = np.asarray(lambdas)[:, None] * factors
    slope, l1 = slope + strength * (1 - l1_ratio) * coef * sd, strength * l1_ratio
    return np.where(coef != 0, np.abs(slope + l1 * np.sign(coef)), np.abs(slope) - l1).max()


def fit_case(case, **options):
    outcome = jaxcox.Surv(case.time, case.event, start=case.start)
    options |= {"strata": case.strata, "weights": case.weights, "progress": False}
    return jaxcox.fit_path(outcome, case.X, **options)


def veteran_case(data, weights=None):
    weights = np.ones(len(data)) if weights is None else weights
    columns = data[COLUMNS].to_numpy(float), data.time.to_numpy(), data.status.to_numpy()
    return Case(*columns, None, None, weights)


@pytest.fixture(scope="module")
def validated():
    return jaxcox.fit_path(FORMULA, survival_table("veteran"), n_lambdas=30, cv=4, progress=False)


@pytest.mark.parametrize("name", GLMNET)
def test_agrees_with_glmnet(name):
    case = GLMNET[name]
    data = survival_table(case["table"])
    position = np.arange(len(data))
    options = {key: case[key] for key in ("ties", "l1_ratio", "penalty_factor", "standardise")}
    options |= {"n_lambdas": 8, "lambda_min_ratio": 0.005, "progress": False}
    # cv.glmnet scores its folds with Breslow's ties, whichever it fitted.
    cv = position % 4 if case["ties"] == "breslow" else None
    weights = 0.5 + position % 4 if case["weighted"] else None
    path = jaxcox.fit_path(case["formula"], data, weights=weights, cv=cv, **options)
    np.testing.assert_allclose(path.lambdas, case["lambdas"], rtol=1e-7)
    sd = data[path.coef.columns].std()
    np.testing.assert_allclose((path.coef - np.array(case["coef"])) * sd, 0, atol=1e-6)
    np.testing.assert_array_equal(path.coef.iloc[1:] == 0, np.array(case["coef"])[1:] == 0)
    np.testing.assert_allclose(path.summary().explained, case["explained"], atol=1e-7)
    if cv is not None:
        np.testing.assert_allclose(path.cv.T, [case["cv"], case["cv_se"]], atol=1e-6)
        chosen = path.best_lambda, path.one_se_lambda
        np.testing.assert_allclose(chosen, [case["best"], case["one_se"]])


@pytest.mark.parametrize("l1_ratio", [1.0, 0.4, 0.0])
def test_optimal_with_late_entry_strata_weights_and_factors(l1_ratio):
    case = random_case(1, n=120, p=10, late=True, strata=3)
    factors = np.array([0, 0.5, 1.5, 2, 1, 1, 1, 1, 1, 1])
    path = fit_case(case, l1_ratio=l1_ratio, penalty_factor=3 * factors)
    assert path.coef.shape == (100, 10)
    assert violation(case, path.lambdas, path.coef, l1_ratio, factors) < 1e-7
    assert path.summary().nonzero.iloc[[0, -1]].tolist() == [1 if l1_ratio else 10, 10]


def test_far_more_columns_than_rows():
    case = random_case(2, n=60, p=200, times=500)
    case = case._replace(X=case.X + case.X[:, :1])
    with pytest.warns(jaxcox.ConvergenceWarning, match="ends after .* saturates"):
        path = fit_case(case, lambda_min_ratio=1e-5)
    assert path.saturated
    assert "saturates" in repr(path)
    assert 0.98 < path.summary().explained.iloc[-1] <= 0.99
    assert violation(case, path.lambdas, path.coef) < 1e-7
    with pytest.raises(ValueError, match="saturates"):
        path.at(1e-9)


def test_working_sets_grow_in_few_compilations(monkeypatch):
    """With every device of large problems: float32 passes, a rough Hessian and, last, none."""
    monkeypatch.setattr(path_fitter, "LARGE_CELLS", 0)
    # One lambda here takes about 50 steps, so rounding would decide whether it starts again.
    monkeypatch.setattr(path_fitter, "_QUICK_STEPS", 200)
    tiers = [path_stages.Tier(16, "rough"), path_stages.Tier(304, "memory")]
    monkeypatch.setattr(path_fitter.path, "plan", lambda *_, **__: tiers)
    case, before = random_case(3, n=200, p=300, times=500), path_stages.advance._cache_size()
    path = fit_case(case, l1_ratio=0.2, lambda_min_ratio=0.05, tolerance=1e-6)
    assert path.summary().nonzero.iloc[-1] > 100
    assert violation(case, path.lambdas, path.coef, 0.2) < 1e-5
    fit_case(case, l1_ratio=0.4, n_lambdas=80, lambda_min_ratio=0.1, tolerance=1e-5)
    assert path_stages.advance._cache_size() - before == 2


def test_shortcuts_give_way_on_nearly_collinear_columns(monkeypatch):
    monkeypatch.setattr(path_fitter, "LARGE_CELLS", 0)
    case = random_case(5, n=240, p=12, times=1000)
    case = case._replace(X=case.X[:, :1] + 1e-3 * case.X)
    path = fit_case(case, lambda_min_ratio=1e-6, tolerance=1e-5)
    assert len(path.lambdas) == 100
    assert violation(case, path.lambdas, path.coef) < 1e-6


def test_solve_path_in_float32_and_under_vmap():
    case = random_case(4, n=80, p=6)
    risk, lambdas = jaxcox.risk_sets(case.time, case.event), np.geomspace(0.3, 0.003, 12)
    weights = np.stack([case.weights, np.ones(80), -case.weights])

    def solve(weights):
        return jaxcox.solve_path(case.X, risk, lambdas, l1_ratio=0.8, weights=weights)

    batch = jax.tree.map(np.asarray, jax.vmap(solve)(weights))
    assert batch.converged.sum(axis=1).tolist() == [12, 12, 0]
    assert np.isnan(batch.coef[2]).all()
    for own, coef, loglik in zip(weights[:2], batch.coef, batch.loglik, strict=False):
        np.testing.assert_allclose(solve(own).coef, coef, atol=1e-5)
        assert violation(case._replace(weights=own), lambdas, coef, 0.8) < 1e-5
        expected = -brute_force(case.X @ coef[-1], case._replace(weights=own))
        np.testing.assert_allclose(loglik[-1], expected, rtol=1e-5)


def test_repeated_constant_and_excluded_columns(veteran):
    data = veteran.assign(twin=veteran.karno * 1e6, one=1.0)
    options = {"penalty_factor": {"age": np.inf}, "progress": False}
    with pytest.warns(jaxcox.DataWarning, match="Constant.*one"):
        path = jaxcox.fit_path(f"{FORMULA} + twin + one", data, **options)
    plain = jaxcox.fit_path(f"{FORMULA} - age", veteran, lambdas=path.lambdas, progress=False)
    assert not path.coef[["one", "age"]].to_numpy().any()
    np.testing.assert_allclose(path.coef.karno + 1e6 * path.coef.twin, plain.coef.karno, atol=1e-8)


def test_counts_are_repeated_rows(veteran):
    counts = 1 + np.arange(50) % 3
    counted = jaxcox.fit_path(FORMULA, veteran[40:90], counts=counts, progress=False)
    repeated = jaxcox.fit_path(
        FORMULA, veteran.loc[np.arange(40, 90).repeat(counts)], progress=False
    )
    np.testing.assert_allclose(counted.lambdas, repeated.lambdas)
    np.testing.assert_allclose(counted.coef, repeated.coef, atol=1e-8)


def test_separation_is_named():
    data = pd.read_csv(HERE / "hard_cases" / "monotone_likelihood.csv")
    formula = "Surv(time, status) ~ arm + x"
    with pytest.raises(ValueError, match=r"no finite estimate.*arm\[T.c\]"):
        jaxcox.fit_path(formula, data, penalty_factor={"arm": 0})
    with pytest.warns(jaxcox.ConvergenceWarning, match="after 1 of 2.*no finite estimate"):
        path = jaxcox.fit_path(formula, data, lambdas=[0, 0.01], progress=False)
    with pytest.warns(jaxcox.ConvergenceWarning, match=r"arm\[T.c\]"):
        path.at(0.01).refit()
    with pytest.raises(ValueError, match="saturates"):
        path.at(0)


def test_folds_are_balanced_and_keep_subjects_whole():
    heart = survival_table("heart")
    formula, options = "Surv(start, stop, event) ~ age + year", {"n_lambdas": 3, "progress": False}
    folds = jaxcox.fit_path(formula, heart, id="id", cv=5, **options).folds
    assert folds.groupby(heart.id).nunique().max() == 1
    assert heart.event.groupby(folds).sum().tolist() == [15] * 5
    assert not folds.equals(jaxcox.fit_path(formula, heart, id="id", cv=5, seed=1, **options).folds)
    with pytest.raises(ValueError, match="belong together"):
        jaxcox.fit_path(formula, heart, cv=5)
    with pytest.raises(ValueError, match="several folds"):
        jaxcox.fit_path(formula, heart, id="id", cv="transplant")


def test_folds_keep_matched_sets_whole(veteran):
    data, formula = veteran.assign(set=veteran.index // 4), f"{FORMULA} + strata(set)"
    folds = jaxcox.fit_path(formula, data, cv=4, n_lambdas=5).folds
    assert folds.groupby(data.set).nunique().max() == 1
    with pytest.raises(ValueError, match=r"matched set .* several folds"):
        jaxcox.fit_path(formula, data, cv=data.index % 4)


def test_folds_are_fits_of_the_other_rows(veteran, validated):
    folds, lam = validated.folds.to_numpy(), validated.lambdas[5]
    options = {"lambdas": [lam], "progress": False}
    deviance, concordance = [], []
    for held in (folds == number for number in range(4)):
        eta = (
            jaxcox.fit_path(FORMULA, veteran[~held], **options).at(lam).predict(veteran).to_numpy()
        )
        whole, seen = (
            brute_force(eta, case) - brute_force(30 * case.event - 60 * case.time, case)
            for case in (veteran_case(veteran), veteran_case(veteran, 1.0 * ~held))
        )
        deviance.append(2 * (whole - seen))
        outcome = jaxcox.Surv(veteran.time[held], veteran.status[held])
        concordance.append(jaxcox.metrics.concordance(outcome, eta[held]).estimate * held.sum())
    np.testing.assert_allclose(validated.cv.deviance[lam], sum(deviance) / len(veteran))
    ranked = jaxcox.fit_path(FORMULA, veteran, cv=folds, measure="concordance", **options)
    np.testing.assert_allclose(ranked.cv.concordance[lam], sum(concordance) / len(veteran))


def test_one_fit_of_the_path(veteran, validated):
    path = pickle.loads(pickle.dumps(validated))
    assert path.one_se_lambda > path.best_lambda
    assert violation(veteran_case(veteran), [0.05], [path.at(0.05).coef]) < 1e-7
    fit = path.at(0.03)
    fixed = jaxcox.fit("Surv(time, status) ~ offset(eta)", veteran.assign(eta=fit.predict()))
    new = veteran[:3].assign(eta=veteran[COLUMNS] @ fit.coef)
    np.testing.assert_allclose(fit.predict(new), new.eta)
    np.testing.assert_allclose(fit.loglik, fixed.loglik)
    np.testing.assert_allclose(*(f.survival(new, [30, 200]).estimate for f in (fit, fixed)))
    refit, plain = (
        fit.refit(),
        jaxcox.fit(f"Surv(time, status) ~ {'+'.join(fit.selected)}", veteran),
    )
    np.testing.assert_allclose(refit.summary().coef, plain.coef, rtol=1e-6)
    assert list(refit.summary()) == list(fit.summary()) == ["coef", "hazard_ratio"]
    assert "No standard errors" in repr(refit)
    assert path.at(10).refit().selected == []


def test_plots_and_progress(veteran, validated, capsys):
    from matplotlib import pyplot

    labels = [text.get_text() for text in validated.plot().get_legend().get_texts()]
    assert [labels[0], *labels[-2:]] == ["karno", "best λ", "one SE λ"]
    np.testing.assert_array_equal(validated.plot_cv().lines[0].get_ydata(), validated.cv.deviance)
    ax = pyplot.figure().gca()
    assert validated.plot(ax, standardise=False) is ax
    assert (validated.n, validated.n_events) == (137, 128)
    pyplot.close("all")
    jaxcox.fit_path(FORMULA, veteran, n_lambdas=5, cv=3, progress=True)
    assert "/20" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1_ratio": 1.5}, "from 0 to 1"),
        ({"lambdas": [0.1, -1]}, "0 or more"),
        ({"lambdas": [0.1], "n_lambdas": 5}, "not both"),
        ({"penalty_factor": [1, 2]}, "each of the 5 columns"),
        ({"penalty_factor": {"sex": 0}}, "sex"),
        ({"penalty_factor": {"age": -1}}, "age"),
        ({"penalty_factor": [0] * 5}, "no column to penalise"),
        ({"cv": 1}, "2 or more folds"),
        ({"cv": 500}, "more folds"),
        ({"cv": 5, "counts": "trt"}, "counts"),
        ({"measure": "concordance"}, "cv="),
        ({"ties": "exact"}, "efron"),
    ],
)
def test_refusals(veteran, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcox.fit_path(FORMULA, veteran, **options)


def test_columns_constant_within_strata_leave_no_grid(veteran):
    veteran["large"] = veteran.celltype == "large"
    with pytest.raises(ValueError, match="constant among the rows at risk"):
        jaxcox.fit_path("Surv(time, status) ~ large + strata(celltype)", veteran)
