"""Fits of real data against R's, which tests/reference/write_fits.R stored."""

import warnings

import numpy as np
import pytest

import jaxcox
from tests.support import reference, survival_table

CASES = reference("fits")


@pytest.mark.parametrize("name", CASES)
def test_equals_r(name):
    case = CASES[name]
    data = survival_table(case["table"])
    weights = case["weights"] and data.eval(case["weights"])
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*dropped for missing values", jaxcox.DataWarning)
        fit = jaxcox.fit(case["formula"], data, ties=case["ties"], weights=weights, id=case["id"])

    assert fit.converged
    assert (fit.n, fit.n_events, fit.robust) == (case["n"], case["events"], case["robust"])
    np.testing.assert_allclose((fit.coef - case["coef"]) / case["se"], 0, atol=1e-6)
    np.testing.assert_allclose(fit.se, case["se"], rtol=1e-6)
    np.testing.assert_allclose([fit.loglik_null, fit.loglik], case["loglik"], rtol=1e-9)
    np.testing.assert_allclose(fit.aic, case["aic"], rtol=1e-9)
    ratio = 2 * (case["loglik"][1] - case["loglik"][0])
    np.testing.assert_allclose(
        fit.tests().statistic, [ratio, case["wald"], case["score"]], rtol=1e-6
    )
