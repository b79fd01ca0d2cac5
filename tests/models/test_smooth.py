from functools import cache

import numpy as np
import pytest
from matplotlib import pyplot

import jaxcox
from tests.support import assert_close, reference, survival_table

PBC = survival_table("pbc")[["time", "status", "age", "bili", "protime"]].dropna()


@cache
def fitted(terms="age + pspline(bili) + pspline(protime)", **options):
    return jaxcox.fit(f"Surv(time, status == 2) ~ {terms}", PBC, **{"ties": "breslow"} | options)


def test_reml_equals_mgcv():
    case, fit = reference("varying")["smooth"], fitted()
    np.testing.assert_allclose(fit.edf.iloc[1:], case["edf"], rtol=1e-3)
    assert fit.coef["age"] == pytest.approx(case["age"], rel=1e-4)
    for name, estimate, se in zip(("bili", "protime"), case["effects"], case["se"], strict=True):
        effect = fit.effect(name, case["new"][name])
        np.testing.assert_allclose((effect.estimate - estimate) / se, 0, atol=1e-3)
        np.testing.assert_allclose(effect.se, se, rtol=1e-3)


def test_a_given_df_is_met_beside_reml():
    fit = fitted("age + pspline(bili, df=3.5) + pspline(protime)")
    assert fit.edf["pspline(bili, df=3.5)"] == pytest.approx(3.5, abs=1e-5)
    assert fit.df == pytest.approx(fit.edf.sum())
    assert "given df" in repr(fit)


@pytest.mark.parametrize("seed", [17, 44, 50, 66])
def test_reml_settles_where_a_long_tail_has_few_events(seed):
    """The information then changes fast with the strength, and the search once ran in circles."""
    random = np.random.default_rng(seed)
    x, a = np.exp(1.5 * random.normal(size=300)), random.normal(size=300)
    life, seen = random.exponential(size=(2, 300))
    life *= (1 + x) * np.exp(-0.3 * a)
    data = {"time": np.minimum(life, seen), "event": life < seen, "x": x, "a": a}
    fit = jaxcox.fit("Surv(time, event) ~ a + pspline(x)", data)
    assert fit.converged
    assert fit.steps < 40


def test_the_scale_of_weights_changes_nothing():
    formula = "Surv(time, status == 2) ~ age + pspline(bili) + pspline(protime)"
    one, *others = (
        jaxcox.fit(formula, PBC, weights=scale * (1 + PBC.index % 3)) for scale in (1, 1e-6, 1e6)
    )
    for other in others:
        assert_close(other.edf, one.edf)
        assert_close(other.effect("bili"), one.effect("bili"))
        assert_close(other.test_linearity().p, one.test_linearity().p)


def test_the_effect_is_the_change_in_the_predictor():
    fit, values = fitted(), [1, 5, 40]
    eta = fit.predict([{"age": 50, "protime": 10, "bili": value} for value in values])
    effect = fit.effect("bili", values, reference=1)
    assert_close(effect.estimate, eta - eta[0])
    assert effect.se.iloc[0] == 0
    assert len(fit.plot()) == 2
    pyplot.close("all")


def test_bootstrap_limits_allow_for_the_bias_of_smoothing():
    fit, values = fitted("pspline(age)"), [30, 45, 60, 75]
    boot = fit.bootstrap(256, progress=False)
    assert (boot.se / fit.se).median() < 0.6
    effect = fit.effect("age", values, bootstrap=boot)
    np.testing.assert_allclose(effect.se, fit.effect("age", values).se, rtol=0.2)


def test_linearity_is_rejected_for_bilirubin_but_not_for_age():
    assert fitted().test_linearity().p["pspline(bili)"] < 1e-4
    logged = fitted("protime + pspline(log(bili)) + pspline(age)")
    assert logged.test_linearity().p["pspline(age)"] > 0.05
    assert logged.effect("log(bili)").index.max() == pytest.approx(np.log(PBC.bili.max()))


def test_it_is_an_ordinary_fit_under_its_penalty():
    fit, robust = fitted(), fitted(robust=True)
    assert 0.7 < robust.se["age"] / fit.se["age"] < 1.5
    assert abs(fit.residuals().sum()) < 1e-8
    assert fit.survival(PBC.head(2), [1000]).se.gt(0).all(axis=None)


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("pspline(bili, df=1)", {}, "between 1, a straight line, and 11"),
        ("age + pspline(bili) + pspline(round(protime / 3), df=8)", {}, "at most"),
        ("pspline(bili)", {"penalty": jaxcox.Firth()}, "`penalty=`"),
    ],
)
def test_bad_terms_are_refused(terms, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(terms, **options)
