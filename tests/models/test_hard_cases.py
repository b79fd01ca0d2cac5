"""Small synthetic data sets of the kinds that break Cox software; expected.json describes each."""

import json
import re
import warnings

import jax
import numpy as np
import pandas as pd
import pytest

import jaxcox
from tests.support import HERE

CASES = json.loads((HERE / "hard_cases" / "expected.json").read_text())
WARNINGS = {
    "collinear_columns": r"Aliased.*: `total`, `flat`\.",
    "constant_within_strata": r"Aliased.*: `beds`\..*within strata",
    "entry_equals_exit": r"5 rows dropped.*losing 3 events",
    "monotone_likelihood": r"diverges for `arm\[T.c\]` to minus infinity\.",
    "missing_values": r"8 rows dropped for missing values",
}


def read(name):
    return pd.read_csv(HERE / "hard_cases" / f"{name}.csv")


def expected(case, key):
    return np.array(list(case[key].values()), float)


@pytest.mark.parametrize("name", [name for name in CASES if name != "no_events"])
def test_expected_result(name):
    case = CASES[name]
    formula = case["formula"]
    if name == "status_one_two":
        formula = formula.replace("status", "status == 2")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit = jaxcox.fit(formula, read(name), weights=case["weights"], ties=case["ties"])

    assert len(caught) == (name in WARNINGS)
    assert all(re.search(WARNINGS[name], str(warning.message)) for warning in caught)
    assert (fit.n, fit.n_events, fit.robust) == (case["n"], case["events"], case["robust"])
    assert fit.converged == (not case["diverges"])
    finite = np.array([column not in case["diverges"] for column in case["coef"]])
    coef, se = expected(case, "coef")[finite], expected(case, "se")[finite]
    np.testing.assert_allclose(fit.coef[finite] / se, coef / se, rtol=0, atol=1e-6)
    np.testing.assert_allclose(fit.se[finite], se, rtol=1e-6)
    np.testing.assert_allclose([fit.loglik_null, fit.loglik], case["loglik"], rtol=1e-8)


def test_status_one_two_is_refused():
    with pytest.raises(ValueError, match=r"`status`.*holds 1, 2.*status == 2"):
        jaxcox.fit(CASES["status_one_two"]["formula"], read("status_one_two"))


def test_no_events():
    data = read("no_events")
    with pytest.raises(ValueError, match="no events"):
        jaxcox.fit(CASES["no_events"]["formula"], data)
    loss, gradient = jax.value_and_grad(jaxcox.cox_loss)(data.x.to_numpy(), data.time, data.status)
    assert loss == 0
    assert not gradient.any()


@pytest.mark.parametrize(
    "name",
    ["wide_linear_predictor", "start_stop_cancellation", "newton_overshoot", "epoch_second_times"],
)
def test_float32_solve(name):
    case, data = CASES[name], read(name)
    time = data["stop" if "stop" in data else "time"]
    risk = jaxcox.risk_sets(time, data.status, start=data.get("start"))
    solution = jaxcox.solve(data[list(case["coef"])].to_numpy(), risk)
    assert solution.coef.dtype == np.float32
    assert solution.converged
    np.testing.assert_allclose(
        (solution.coef - expected(case, "coef")) / expected(case, "se"), 0, atol=5e-3
    )
