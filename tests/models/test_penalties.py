import jax
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import jaxcox
from tests.support import HERE, assert_close, random_case


def firth_objective(X, risk, weights=None):
    """From `jax.hessian` of the plain likelihood."""

    def plain(coef):
        return jaxcox.neg_log_partial_likelihood(X @ coef, risk, weights)

    both = jax.jit(lambda coef: (plain(coef), jax.hessian(plain)(coef)))

    def objective(coef):
        value, information = both(np.asarray(coef, float))
        return float(value) - np.linalg.slogdet(information)[1] / 2

    return objective


def assert_stationary(objective, fit):
    for step in np.diag(1e-4 * fit.se):
        assert abs(objective(fit.coef + step) - objective(fit.coef - step)) / 2e-4 < 1e-6


def test_firth_is_finite_where_the_likelihood_is_monotone(x64, tmp_path):
    data = pd.read_csv(HERE / "hard_cases" / "monotone_likelihood.csv")
    fit = jaxcox.fit("Surv(time, status) ~ arm + x", data, penalty=jaxcox.Firth())
    X = np.column_stack([data.arm == "b", data.arm == "c", data.x]).astype(float)
    objective = firth_objective(X, jaxcox.risk_sets(data.time, data.status))
    assert fit.converged
    assert_stationary(objective, fit)
    row = fit.profile_interval("arm[T.c]").iloc[0]
    fit.save(tmp_path / "firth")
    assert f"{row.upper:.4f}" in str(fit) == str(jaxcox.load(tmp_path / "firth"))
    for limit in (row.coef_lower, row.coef_upper):
        held = optimize.minimize(
            lambda b, c: objective([b[0], c, b[1]]), [0, 0], (limit,), tol=1e-9
        )
        assert_close(2 * (held.fun - objective(fit.coef)), stats.chi2.ppf(0.95, 1))


def test_firth_with_late_entry_strata_and_weights(x64):
    case = random_case(3, late=True, strata=2)
    outcome, options = jaxcox.Surv(case.start, case.time, case.event), {"weights": case.weights}
    fit = jaxcox.fit(outcome, case.X, strata=case.strata, **options, penalty=jaxcox.Firth())
    risk = jaxcox.risk_sets(case.time, case.event, **case.options)
    unit = case.weights[case.weights > 0].mean()
    assert_stationary(firth_objective(case.X, risk, case.weights / unit), fit)


def test_firth_with_one_event():
    # The penalised score 1 - p + (1 - 2p) / 2 is zero at p = 3/4, where the odds are 3.
    fit = jaxcox.fit(jaxcox.Surv([1, 2], [1, 0]), [1.0, 0.0], penalty=jaxcox.Firth())
    assert_close(fit.coef, [np.log(3)])


def test_ridge_carries_more_columns_than_rows(x64):
    case = random_case(4, n=20, p=30)
    fit = jaxcox.fit(jaxcox.Surv(case.time, case.event), case.X, penalty=jaxcox.Ridge(2))
    risk = jaxcox.risk_sets(case.time, case.event)
    slope = jax.grad(lambda coef: jaxcox.neg_log_partial_likelihood(case.X @ coef, risk))
    np.testing.assert_allclose(slope(fit.coef.to_numpy()), -2 * fit.coef, atol=1e-7)
    assert 1 < fit.df < 19
    assert "ridge of strength 2" in repr(fit)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (lambda: {"penalty": 0.1}, "Ridge"),
        (lambda: {"penalty": jaxcox.Ridge(-1)}, "0 or more"),
        (lambda: {"penalty": jaxcox.Ridge(1, "age")}, "no term 'age'"),
        (lambda: {"penalty": jaxcox.Firth(), "ties": "exact"}, "exact"),
    ],
)
def test_refusals(veteran, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxcox.fit("Surv(time, status) ~ karno", veteran, **options())


def test_firth_shows_profile_limits_everywhere(veteran):
    veteran["spared"] = (veteran.status == 0) & (veteran.karno > 70)
    formula, shown = "Surv(time, status) ~ karno + spared", ["p", "lower", "upper"]
    fit = jaxcox.fit(formula, veteran, penalty=jaxcox.Firth())
    profile = fit.profile_interval(level=0.9)[shown]
    np.testing.assert_allclose(fit.summary(0.9)[shown], profile)
    drawn = fit.plot(level=0.9).collections[0].get_segments()[1][:, 0]
    np.testing.assert_allclose(drawn, profile.iloc[1, 1:])

    # Here the second coefficient is the sum of the two above.
    other = "Surv(time, status) ~ I(karno - spared * 1) + I(spared * 1)"
    expected = jaxcox.fit(other, veteran, penalty=jaxcox.Firth())
    np.testing.assert_allclose(
        fit.contrast([1, 1]).iloc[0][shown], expected.summary().iloc[1][shown], 1e-5
    )

    weighted = jaxcox.fit(formula, veteran, weights=np.full(137, 40), penalty=jaxcox.Firth())
    np.testing.assert_allclose(weighted.coef, fit.coef, 1e-6)
    assert 1 < weighted.se.iloc[1] / fit.se.iloc[1] < 1.2
