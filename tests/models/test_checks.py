"""Tests, intervals and residuals of a fit, beyond the numbers that R gives."""

import numpy as np
import pytest
from scipy import stats

import jaxcox
from tests.support import assert_close


def fit(terms, data, **options):
    return jaxcox.fit(f"Surv(time, status) ~ {terms}", data, **options)


def test_anova_of_nested_models(veteran):
    small, large = fit("karno", veteran), fit("ns(karno, df=3) + celltype", veteran)
    for table in (jaxcox.anova(small, large), jaxcox.anova(large, small)):
        ratio = 2 * (large.loglik - small.loglik)
        assert_close(table.iloc[-1], [ratio, 5, stats.chi2.sf(ratio, 5)])
    assert jaxcox.anova(fit("offset(-karno / 30)", veteran), small).df.tolist() == [1]


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda data: fit("trt + age", data[1:]), "different rows"),
        (lambda data: fit("trt + age", data.assign(time=data.karno)), "rows or times"),
        (lambda data: fit("trt + age", data, ties="breslow"), "tie methods"),
        (lambda data: fit("trt + age + strata(prior)", data), "strata"),
        (lambda data: fit("karno + age", data), "cannot reproduce `trt`"),
        (lambda data: fit("trt + age", data, robust=True), "robust"),
        (lambda data: fit("trt + age", data, penalty=jaxcox.Ridge(1)), "penalty"),
    ],
)
def test_anova_refusals(veteran, other, message):
    with pytest.raises(ValueError, match=message):
        jaxcox.anova(fit("trt", veteran), other(veteran))


def test_wald_tests_and_contrasts(veteran):
    model = fit("celltype + karno", veteran)
    other = fit("relevel(celltype, 'large') + karno", veteran)
    difference = model.contrast({"celltype[T.squamous]": 1, "celltype[T.large]": -1})
    assert_close(difference, other.summary().iloc[[2]])
    assert_close(model.wald(), other.wald())
    assert model.wald().df.to_dict() == {"celltype": 3, "karno": 1}
    assert_close(model.wald("celltype", "karno"), model.tests().loc[["wald"]])
    assert_close(model.wald(contrast=np.eye(4)[:3]), model.wald("celltype"))
    assert_close(model.wald(contrast={"karno": 1}, value=model.coef["karno"]), [[0, 1, 1]])
    with pytest.raises(ValueError, match="no column 'age'"):
        model.contrast({"age": 1})


@pytest.mark.parametrize("ties", ["efron", "exact"])
def test_profile_limits_lose_the_critical_likelihood(veteran, ties):
    model = fit("trt + karno", veteran, ties=ties)
    row = model.profile_interval("karno", level=0.9).loc["karno"]
    for limit in (row.coef_lower, row.coef_upper):
        held = fit("trt", veteran, offset=limit * veteran.karno, ties=ties)
        assert_close(2 * (model.loglik - held.loglik), stats.chi2.ppf(0.9, 1))
    assert row.coef_lower < row.coef < row.coef_upper
    assert_close(row.p, jaxcox.anova(model).p["karno"])


def test_profile_of_a_diverging_coefficient_has_one_limit(veteran):
    with pytest.warns(jaxcox.ConvergenceWarning):
        model = fit("safe + karno", veteran.assign(safe=1 - veteran.status))
    row = model.profile_interval("safe").iloc[0]
    assert row.coef_lower == -np.inf
    held = fit("karno", veteran, offset=row.coef_upper * (1 - veteran.status))
    assert_close(2 * (model.loglik - held.loglik), stats.chi2.ppf(0.95, 1))


def test_dropped_rows_and_aliased_columns_get_nan(veteran):
    data = veteran.assign(twice=2 * veteran.karno, age=veteran.age.mask(veteran.index == 4))
    data = data.set_axis(data.index // 2)
    with pytest.warns(jaxcox.DataWarning):
        model = fit("karno + twice + age", data)
    clean = fit("karno + age", data.dropna())
    for kind in ("score", "dfbeta", "dfbetas"):
        residuals = model.residuals(kind)
        assert residuals.index.equals(data.index)
        assert residuals.twice.isna().all()
        assert_close(residuals.drop(columns="twice").dropna(), clean.residuals(kind))
    assert np.flatnonzero(model.residuals().isna()).tolist() == [4]
    assert_close(model.check_ph().table, clean.check_ph().table)


def test_the_check_says_what_to_do(veteran):
    text = " ".join(repr(fit("trt + celltype + karno", veteran).check_ph()).split())
    assert "The effect of karno changes with time" in text
    assert "`tv(karno)`" in text
    assert "`strata()`" in text
    assert "effect of trt" not in text
    assert "No term fails" in repr(fit("age", veteran).check_ph())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: fit("age", data).residuals("pearson"), "dfbetas"),
        (lambda data: fit("age", data).residuals(by_subject=True), "`id=`"),
        (lambda data: fit("age", data).check_ph("sqrt"), "identity"),
        (lambda data: fit("age", data.assign(time=data.time - 5)).check_ph("log"), "above 0"),
        (lambda data: fit("1", data).check_ph(), "no coefficient"),
        (lambda data: fit("age", data, ties="exact").check_ph(), "exact"),
        (lambda data: fit("age", data, weights="karno").profile_interval(), "robust"),
        (lambda data: jaxcox.kaplan_meier("Surv(time, status)", data).logrank(), "`by=`"),
    ],
)
def test_refusals(veteran, call, message):
    with pytest.raises(ValueError, match=message):
        call(veteran)


def test_kaplan_meier_by_several_columns_and_without_events(veteran):
    curves = jaxcox.kaplan_meier("Surv(time, status)", veteran, by=["trt", "prior"])
    assert curves.summary().n.to_dict() == veteran.groupby(["trt", "prior"]).size().to_dict()
    censored = jaxcox.kaplan_meier(jaxcox.Surv([1, 2, 3], [0, 0, 0]), by=["a", "b", "a"])
    assert np.array_equal(censored.estimate, [[1, 1], [1, np.nan]], equal_nan=True)
    assert censored.quantile().isna().all()
    assert_close(jaxcox.kaplan_meier(jaxcox.Surv([1, 2, 3, 5], [1, 1, 1, 1])).quantile(), [2.5])


def test_counts_equal_repeated_rows_in_the_check_of_a_penalised_fit(veteran):
    formula, ridge = "Surv(time, status) ~ trt + karno", jaxcox.Ridge(50)
    counts = 1 + veteran.index % 3
    counted = jaxcox.fit(formula, veteran, counts=counts, penalty=ridge)
    repeated = jaxcox.fit(formula, veteran.loc[veteran.index.repeat(counts)], penalty=ridge)
    assert_close(counted.check_ph().table, repeated.check_ph().table)


def test_check_ph_does_not_depend_on_how_columns_are_combined(veteran):
    veteran["near"] = veteran.karno + 1e-4 * veteran.age
    near, apart = (
        jaxcox.fit(f"Surv(time, status) ~ karno + {x}", veteran) for x in ("near", "age")
    )
    np.testing.assert_allclose(*(fit.check_ph().table.loc["global"] for fit in (near, apart)), 1e-4)


def test_check_ph_sees_a_smooth_shape_that_turns_over():
    random = np.random.default_rng(0)
    x, unit = random.uniform(-2, 2, 1500), random.exponential(size=1500)
    early, late = np.exp(0.4 * (x**2 - 1.3)), np.exp(-0.4 * (x**2 - 1.3))
    time = np.where(unit < 0.6 * early, unit / early, 0.6 + (unit - 0.6 * early) / late)
    rows = {"time": time.clip(max=3), "event": time < 3, "x": x}
    assert jaxcox.fit("Surv(time, event) ~ pspline(x)", rows).check_ph().table.p.max() < 1e-10


def test_a_test_with_nothing_to_compare(veteran):
    fit = jaxcox.fit("Surv(time, status) ~ karno", veteran)
    apart = jaxcox.kaplan_meier("Surv(time, status) ~ trt + strata(trt)", veteran)
    for test in (
        apart.logrank(),
        fit.wald(contrast=[0]).iloc[0],
        jaxcox.anova(fit, fit).iloc[0],
        jaxcox.fit("Surv(time, status) ~ 1", veteran).tests().loc["wald"],
    ):
        assert test.df == 0
        assert np.isnan(test.p)
    assert_close(fit.wald(contrast=[[1], [2]]), fit.wald())
    with pytest.raises(ValueError, match="contradict"):
        fit.wald(contrast=[[1], [2]], value=1)
