"""Curves, residuals and checks against R's, which tests/reference/write_after.R stored."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import jaxcox
from tests.support import assert_close, reference, survival_table

CASES = reference("after")
SINGLE = CASES.pop("single")


@cache
def fitted(name, robust=None):
    case = CASES[name]
    data = survival_table(case["table"])
    weights = case["weights"] and data.eval(case["weights"])
    return jaxcox.fit(
        case["formula"], data, ties=case["ties"], weights=weights, id=case["id"], robust=robust
    ), data


def assert_rows(ours, stored):
    assert len(ours) == stored["at"][-1] + 1
    assert_close(pd.DataFrame(ours).to_numpy()[stored["at"]], stored["values"])


def assert_curves(curves, stored):
    for name, values in stored.items():
        assert_close(getattr(curves, name).to_numpy().ravel(), values)


@pytest.mark.parametrize("name", CASES)
def test_residuals(name):
    fit, _ = fitted(name)
    for kind, stored in CASES[name]["residuals"].items():
        assert_rows(fit.residuals(kind), stored)
    for kind, stored in (CASES[name]["by_subject"] or {}).items():
        assert_rows(fit.residuals(kind, by_subject=True).sort_index(), stored)


@pytest.mark.parametrize("name", CASES)
def test_check_ph(name):
    for transform, table in CASES[name]["zph"].items():
        assert_close(fitted(name, robust=False)[0].check_ph(transform).table, table)


@pytest.mark.parametrize("name", CASES)
def test_curves(name):
    (fit, data), times = fitted(name, robust=False), CASES[name]["times"]
    # For a robust fit, R mixes the robust variance of the coefficients with the model's baseline.
    fit = replace(fit, _cov=fitted(name)[0]._cov)
    for row, stored in zip((0, -1), CASES[name]["curves"], strict=True):
        curves = fit.survival(data.iloc[[row]], times)
        assert_curves(curves, stored["log"])
        assert_curves(fit.survival(data.iloc[[row]], times, interval="log-log"), stored["loglog"])
        assert_close(curves.quantile_interval(0.25).iloc[0], stored["quantile"])
        assert_close(curves.rmst(times[1]), [stored["rmst"]])


def test_baseline(veteran):
    baseline = jaxcox.fit("Surv(time, status) ~ trt + karno + strata(prior)", veteran).baseline()
    assert baseline.stratum.unique().tolist() == [0, 10]
    assert_rows(baseline[["time", "cumulative_hazard", "se"]], SINGLE["baseline"])


def test_curve_along_a_path_that_changes_stratum():
    formula = "Surv(start, stop, event) ~ age + transplant + strata(surgery)"
    path = {"start": [200, 0, 50], "stop": [900, 50, 200], "transplant": [1, 0, 1]}
    path = pd.DataFrame(path).assign(age=5, surgery=[1, 0, 0], who="a")
    curves = jaxcox.fit(formula, survival_table("heart")).survival(path, [30, 150, 800], id="who")
    assert_curves(curves, SINGLE["path"])


def test_curve_given_survival(veteran):
    fit, _ = fitted("veteran")
    assert_curves(fit.survival(veteran[:1], [49.5, 249.5], given=50.5), SINGLE["given"])


def test_nelson_aalen(veteran):
    fit = jaxcox.fit("Surv(time, status) ~ 1", veteran, ties="breslow")
    assert_curves(fit.survival(times=[10, 100]), SINGLE["nelson_aalen"])


def test_terms_in_turn():
    table = jaxcox.anova(fitted("veteran")[0])
    assert table.df.to_dict() == {"trt": 1, "celltype": 3, "karno": 1}
    assert_close(table.statistic, SINGLE["anova"])


def test_plotted_residuals():
    check = fitted("veteran")[0].check_ph()
    trends = [check._trend(term).values for term in ("trt", "celltype", "karno")]
    assert_rows(np.column_stack(trends), SINGLE["trend"])


def test_kaplan_meier(veteran):
    curves = jaxcox.kaplan_meier("Surv(time, status) ~ trt", veteran, times=[10, 100, 300])
    assert_curves(curves, SINGLE["km"])
    assert curves.at_risk([0, 10, 100, 300]).to_numpy().ravel().tolist() == SINGLE["km_at_risk"]
    assert_close(curves.summary()[["median", "lower", "upper"]], SINGLE["km_medians"])


def test_kaplan_meier_of_other_data_forms(veteran):
    outcome, heart = jaxcox.Surv(veteran.time, veteran.status), survival_table("heart")
    weighted = jaxcox.kaplan_meier(outcome, weights=veteran.age / 50, times=[10, 100, 300])
    assert_curves(weighted, SINGLE["km_weights"])
    late = jaxcox.kaplan_meier("Surv(start, stop, event)", heart, times=[10, 100, 1000])
    assert_curves(late, SINGLE["km_late"])
    formula, cgd = "Surv(tstart, tstop, status) ~ 1", survival_table("cgd")
    assert_curves(
        jaxcox.kaplan_meier(formula, cgd, id="id", times=[50, 200, 300]), SINGLE["km_cluster"]
    )


def test_log_rank(veteran):
    plain = jaxcox.kaplan_meier("Surv(time, status)", veteran, by="celltype").logrank()
    within = jaxcox.kaplan_meier("Surv(time, status) ~ celltype + strata(trt)", veteran).logrank()
    assert (plain.df, within.df) == (3, 3)
    assert_close(
        [plain.statistic, within.statistic], [SINGLE["log_rank"], SINGLE["log_rank_strata"]]
    )


def test_ridge(veteran):
    formula = "Surv(time, status) ~ trt + karno + age"
    plain = jaxcox.fit(formula, veteran, penalty=jaxcox.Ridge(30))
    scaled = jaxcox.fit(formula, veteran, penalty=jaxcox.Ridge(30, ["karno", "age"], True))
    for fit, stored in ((plain, SINGLE["ridge"]), (scaled, SINGLE["ridge_scaled"])):
        for name, values in stored.items():
            assert_close(getattr(fit, name), values)
