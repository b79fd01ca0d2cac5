import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import jaxcox
from jaxcox.inference.effects import mixture_tail
from tests.support import assert_close, assert_same_fit, reference, survival_table

R = reference("varying")
OUTCOME = "Surv(time, status) ~ "


def table(name="veteran"):
    data = survival_table(name)
    number = np.arange(1, len(data) + 1)
    return data.assign(w=1 + number % 4 / 2, family=number // 3)


@cache
def fitted(terms, **options):
    return jaxcox.fit(OUTCOME + terms, table(), **options)


def smoothed():
    return fitted("trt + age + tv(karno, time='log')")


@pytest.mark.parametrize("name", R["tt"])
def test_unpenalised_equals_coxph_with_tt(name):
    case = R["tt"][name]
    weights = "w" if case["weighted"] else None
    fit = jaxcox.fit(case["formula"], table(case["table"]), ties=case["ties"], weights=weights)
    np.testing.assert_allclose((fit.coef - case["coef"]) / fit.se, 0, atol=1e-5)
    np.testing.assert_allclose(fit.se, case["se"], rtol=1e-5)
    assert_close([fit.loglik_null, fit.loglik], case["loglik"])
    assert fit.df == len(fit.coef)


def test_steps_and_their_curve_equal_those_of_split_rows():
    case, fit = R["steps"], fitted("trt + tv(karno, cuts=[90, 180])")
    assert list(fit.coef.index) == ["trt", "karno[t<=90]", "karno[90<t<=180]", "karno[t>180]"]
    assert_close([fit.coef, fit.se], [case["coef"], case["se"]])
    assert_close(fit.effect("karno", [90, 91, 500]).estimate, case["coef"][1:])
    curve = fit.survival({"trt": 1, "karno": 60}, case["times"])
    assert_close(
        [curve.estimate.iloc[0], curve.se.iloc[0]], [case["survival"], case["survival_se"]]
    )


def test_reml_equals_mgcv():
    case = R["reml"]
    fit = jaxcox.fit(case["formula"], table(), ties="breslow")
    np.testing.assert_allclose(fit.smoothing, case["smoothing"], rtol=1e-3)
    np.testing.assert_allclose(fit.edf[["trt", "karno"]], case["edf"], rtol=1e-4)
    np.testing.assert_allclose((fit.coef - case["coef"]) / fit.se, 0, atol=1e-4)
    np.testing.assert_allclose(fit.se, case["se"], rtol=1e-4)


def test_reml_may_choose_a_straight_line():
    fit = smoothed()
    assert fit.converged
    assert fit.edf["karno"] == pytest.approx(2, abs=1e-3)
    assert fit.wald().df["karno"] == pytest.approx(2, abs=1e-3)
    stiff = fitted("trt + age + tv(karno, time='log', smooth=1e30)")
    np.testing.assert_allclose((stiff.coef - fit.coef) / fit.se, 0, atol=1e-3)
    assert "REML" in repr(fit)
    assert "edf" in fit._repr_html_()


def test_constancy_statistic_and_its_tail():
    test = smoothed().test_constancy().loc["karno"]
    assert test.statistic == pytest.approx(161902.87, rel=1e-7)
    assert 5e-4 < test.p < 1e-3
    for df, value in ((1, 0.01), (1, 4), (9, 3), (9, 400), (60, 61)):
        exact = stats.chi2.sf(value, df)
        assert mixture_tail(np.full(df, 7.0), 7 * value) == pytest.approx(exact, rel=1e-8, abs=0)
    # Pairs of equal weights are exponential, so their sum has a closed form.
    exact = (5 * np.exp(-30 / 10) - np.exp(-30 / 2)) / 4
    assert mixture_tail(np.array([5.0, 5, 1, 1]), 30) == pytest.approx(exact, rel=1e-8)


def test_the_band_of_a_line_is_scheffes():
    chosen = smoothed()
    term = f"tv(karno, time='log', smooth={chosen.smoothing['karno']})"
    fit = fitted(f"trt + age + {term}")
    effect = fit.effect("karno", [1, 30, 999, 5000])
    widths = (effect.band_upper - effect.estimate) / effect.se
    # Where REML chose the line, the band also allows for the curves that it might have chosen.
    assert np.all(chosen.effect("karno", effect.index).band_upper > effect.band_upper)
    assert np.all((widths > 2.3) & (widths < np.sqrt(stats.chi2.ppf(0.955, 2))))
    assert_close(effect.iloc[-1], effect.iloc[-2])
    assert_close(fit.effect("trt", [5]).estimate, [fit.coef["trt"]])


@cache
def crowded():
    """Enough rows at risk throughout a piece for them to be pooled, beside some that are not."""
    data = jaxcox.simulate(3000, (0.5, -0.3), strata=2, censoring=0.2, distinct_times=400, seed=1)
    limit, random = data.time.quantile(0.4), np.random.default_rng(0)
    data = data.assign(event=data.event * (data.time < limit), time=data.time.clip(upper=limit))
    start = np.where(random.random(3000) < 0.2, data.time * random.random(3000), 0)
    data = data.assign(start=start, w=random.uniform(0.5, 2, 3000), id=np.arange(3000) // 2)
    formula = "Surv(start, time, event) ~ tv(x1, df=6, smooth=0) + x2 + strata(stratum)"
    return data, jaxcox.fit(formula, data, weights="w", cluster="id", ties="breslow")


def test_pooled_rows_give_the_definitions_own_numbers():
    data, fit = crowded()
    assert fit._likelihood.parts.shape[1] > 0
    x, coef = data[["x1", "x2"]].to_numpy(), fit.coef.to_numpy()
    scores, information, hazards = np.zeros((len(data), 7)), np.zeros((7, 7)), []
    for (stratum, time), events in data[data.event == 1].groupby(["stratum", "time"]):
        wide = x[:, [0] * 6 + [1]] * fit._layout.values(np.array([time]))
        at_risk = (data.stratum == stratum) & (data.start < time) & (time <= data.time)
        risks = (data.w * at_risk).to_numpy() * np.exp(wide @ coef)
        hazards.append(events.w.sum() / risks.sum())
        wide -= risks @ wide / risks.sum()
        scores -= hazards[-1] * risks[:, None] * wide
        scores[events.index] += events.w.to_numpy()[:, None] * wide[events.index]
        information += hazards[-1] * (wide.T * risks) @ wide
    cov, by_cluster = np.linalg.inv(information), scores.reshape(-1, 2, 7).sum(axis=1)
    np.testing.assert_allclose(cov @ scores.sum(axis=0) / fit.se, 0, atol=1e-5)
    np.testing.assert_allclose(np.diag(fit.naive_cov), np.diag(cov), rtol=1e-5)
    np.testing.assert_allclose(fit.se, np.linalg.norm(by_cluster @ cov, axis=0), rtol=1e-5)
    base = fit.baseline()
    assert_close(base.cumulative_hazard, pd.Series(hazards).groupby(base.stratum).cumsum())


def test_columns_that_are_not_padded():
    """Above 8,192 rows a sample has just its own columns, here no multiple of four."""
    formula, options = "Surv(time, status) ~ tv(karno, cuts=[60]) + age + trt", {"ties": "breslow"}
    one, many = (jaxcox.fit(formula, pd.concat([table()] * k), **options) for k in (1, 64))
    np.testing.assert_allclose(many.coef, one.coef, 1e-5)
    np.testing.assert_allclose(many.se * 8, one.se, 1e-5)


def test_curves_given_survival_and_along_paths():
    fit, new = smoothed(), table().head(3).assign(since=[0, 20, 100])
    whole = fit.survival(new, [0, 20, 50, 70, 100, 150]).estimate.to_numpy()
    later = fit.survival(new, [50], given="since").estimate.iloc[:, 0]
    assert_close(later, whole[range(3), [2, 3, 5]] / whole[range(3), [0, 1, 4]])
    path = new.head(2).assign(id=1, start=[0, 50], stop=[50, 150])
    curve = fit.survival(path, [150, 151], id="id").estimate.iloc[0]
    assert_close(curve, [whole[0, 2] * whole[1, 5] / whole[1, 2], np.nan])
    same = fit.survival(path.assign(karno=60, age=69), [150], id="id")
    assert_close(same.se, fit.survival(new.head(1), [150]).se)
    at_30 = new.karno * fit.effect("karno", 30).estimate.item() + new[["trt", "age"]] @ fit.coef[:2]
    assert_close(fit.predict(new, time=30), at_30)


def test_counts_units_and_the_scale_of_weights_change_nothing():
    data, formula = table(), OUTCOME + "trt + tv(karno, order=1)"
    counts = 1 + data.family % 2
    repeated = jaxcox.fit(formula, data.loc[data.index.repeat(counts)])
    assert_same_fit(jaxcox.fit(formula, data, counts=counts), repeated, 1e-5)
    one = jaxcox.fit(formula, data, weights="w")
    moved = data.assign(w=1e3 * data.w, karno=1e9 + 1e4 * data.karno, time=1e9 + 60 * data.time)
    other = jaxcox.fit(formula, moved, weights="w")
    np.testing.assert_allclose(other.edf, one.edf, rtol=1e-4)
    np.testing.assert_allclose(other.se.iloc[1:] * 1e4, one.se.iloc[1:], rtol=1e-4)
    np.testing.assert_allclose(other.test_constancy().p, one.test_constancy().p, rtol=1e-3)


def test_a_categorical_term_has_one_strength_and_a_curve_a_level():
    fit = fitted("karno + tv(celltype)")
    assert list(fit.smoothing.index) == list(fit.test_constancy().index) == ["celltype"]
    effects = fit.effect("celltype", [10, 100])
    assert effects.index.names == ["column", "time"]
    assert_close(effects.loc["celltype[T.large]"], fit.effect("celltype[T.large]", [10, 100]))
    assert len(fit.plot()) == 3
    assert smoothed().plot().get_xscale() == "log"
    pyplot.close("all")


def test_a_replicate_is_the_fit_under_its_weights():
    fit = fitted("trt + tv(karno, order=1)")
    boot = fit.bootstrap(8, seed=1, bayesian=True)  # every event stays, and so do the knots
    formula = OUTCOME + f"trt + tv(karno, order=1, smooth={fit.smoothing.item()})"
    assert_close(boot.coef.iloc[1], jaxcox.fit(formula, table(), weights=boot.weights(1)).coef)
    ratio = fit.effect("karno", [30], bootstrap=boot).se / fit.effect("karno", [30]).se
    assert 0.4 < ratio.item() < 2
    new = table().head(1)
    assert 0.4 < (boot.survival(new, [100]).se / fit.survival(new, [100]).se).iloc[0, 0] < 2
    with pytest.raises(ValueError, match="own `bootstrap"):
        smoothed().effect("karno", bootstrap=boot)


def test_aliased_and_diverging_coefficients_are_named():
    data = table().assign(copy=lambda d: 2 * d.karno)
    with pytest.warns(jaxcox.DataWarning, match=r"Aliased.*`copy\[1\]`"):
        fit = jaxcox.fit(OUTCOME + "tv(karno) + tv(copy)", data)
    assert fit.effect("copy", [30]).isna().all(axis=None)
    assert_close(fit.effect("karno", [30]), fitted("tv(karno)").effect("karno", [30]))
    data["late"] = (data.family % 2 == 0) & (data.time > 20)
    with pytest.warns(jaxcox.ConvergenceWarning, match=r"`late\[t<=10\]` to minus infinity"):
        fit = jaxcox.fit(OUTCOME + "tv(late, cuts=[10])", data)
    assert list(fit.effect("late", [5, 50]).estimate.isna()) == [True, False]


@pytest.mark.parametrize("term", ["tv(karno, cuts=[60])", "tv(karno)"])
def test_beside_a_term_that_holds_its_main_effect_only_that_column_is_lost(term):
    with pytest.warns(jaxcox.DataWarning, match=r"NaN: `ns\(karno, df=2\)\[2\]`\. "):
        fit = fitted(f"ns(karno, df=2) + {term}")
    assert fit.converged
    assert fit.effect("karno").notna().all(axis=None)
    assert fit.test_constancy().p.item() < 0.01
    if "cuts" in term:  # coxph(~ ns(karno, 2) + karno:strata(period)) after survSplit
        assert (fit.df, fit.loglik) == (3, pytest.approx(-476.2853076))


@pytest.mark.parametrize(
    "coded", [lambda t: np.float32(t / 1000), lambda t: 70.1 + t / 1000 - 70.1]
)
def test_cuts_and_times_meet_the_data_through_round_off(coded):
    data, days = table(), np.array([8, 51, 100])
    whole = fitted("tv(karno, cuts=[8, 51, 100])")
    formula = OUTCOME + "tv(karno, cuts=[0.008, 0.051, 0.1])"
    fit = jaxcox.fit(formula, data.assign(time=coded(data.time)))
    assert_same_fit(fit, whole)
    assert fit.coef.index[1] == "karno[0.008<t<=0.051]"
    for times in (days / 1000, coded(days)):
        assert_close(fit.effect("karno", times).estimate, whole.coef[:3])
        assert_close(fit.predict({"karno": [1, 1, 1]}, time=times), whole.coef[:3])


def test_outliers_without_risk_change_nothing_and_cost_few_steps():
    data, formula = table(), OUTCOME + "trt + tv(karno, order=1, smooth=1e5)"
    odd = (data.status == 0) & (data.time < 100)
    fit = jaxcox.fit(formula, data.assign(karno=data.karno.mask(odd, 999_999)))
    assert_same_fit(fit, jaxcox.fit(formula, data[~odd]), 1e-5)
    assert fit.steps < 10
    assert "'karno' has extreme values" in fit.notes[0]


def test_an_effect_that_changes_sign_stops_at_an_outliers_wall():
    random = np.random.default_rng(0)
    x, (early, late) = random.normal(size=200), random.exponential(size=(2, 200))
    time = np.where(early * np.exp(x) < 0.5, early * np.exp(x), 0.5 + late * np.exp(-x))
    data = {"time": [*time, 1], "status": [1] * 200 + [0], "x": [*x, 999_999]}
    fit = jaxcox.fit(OUTCOME + "tv(x)", data)
    assert fit.converged
    effect = fit.effect("x", np.sort(time)).estimate
    assert effect.iloc[20] < -0.5 < -1e-3 < effect[:1.0].max() < 1e-4 < 0.3 < effect.iloc[-20]


def test_an_outlier_makes_no_sound_column_aliased():
    def with_oldest(age):
        data = table()
        ages = data.age.astype(float).mask(data.time == data.time.max(), age)
        return jaxcox.fit(OUTCOME + "tv(age, smooth=2e5) + karno", data.assign(age=ages))

    fit, milder = with_oldest(9_999_999), with_oldest(999_999)
    assert fit.converged
    np.testing.assert_allclose(fit.coef, milder.coef, atol=1e-4)
    assert fit.effect("age", [10]).estimate.iloc[0] < -0.005


def test_few_clusters_widen_an_effect_as_they_do_its_coefficients():
    fit = fitted("trt + tv(karno, cuts=[90, 180])", cluster="celltype")
    effect, summary = fit.effect("karno", [50, 100, 200]), fit.summary()[1:]
    assert_close(np.exp(effect[["lower", "upper"]]), summary[["lower", "upper"]])
    assert np.all(effect.upper - effect.estimate > 3 * effect.se)
    assert np.all(effect.band_upper > effect.upper)
    assert "few or unequal clusters" in " ".join(repr(fit).split())


def test_a_fit_pickles():
    fit = pickle.loads(pickle.dumps(smoothed()))
    assert repr(fit) == repr(smoothed())
    assert_close(fit.baseline(), smoothed().baseline())


@pytest.mark.parametrize(
    ("terms", "options", "message"),
    [
        ("tv(karno, df=3)", {}, "from 4 to 100"),
        ("tv(karno, knots=3)", {}, "no option 'knots'"),
        ("tv(karno, time='km')", {}, "'rank', 'log' or 'identity'"),
        ("tv(karno, smooth=-1)", {}, "'reml' or a strength"),
        ("tv(karno, order=0)", {}, "1, 2 or 3"),
        ("tv(karno, cuts=[90], df=5)", {}, "Drop 'df'"),
        ("tv(karno, cuts=[90, 30])", {}, "increase"),
        ("tv(karno, cuts=[90, 2000])", {}, "No event falls in t>2000"),
        ("tv(karno) + tv(age, time='log')", {}, "same `time=`"),
        ("tv(karno) + pspline(age)", {}, "cannot share a model"),
        ("tv(pspline(age))", {}, "a term of its own"),
        ("tv(karno)", {"ties": "exact"}, "exact ties"),
        ("tv(karno)", {"penalty": jaxcox.Ridge(1)}, "`penalty=`"),
    ],
)
def test_bad_terms_are_refused(terms, options, message):
    with pytest.raises(ValueError, match=message):
        fitted(terms, **options)


@pytest.mark.parametrize("name", ["predict", "residuals", "check_ph", "concordance"])
def test_what_needs_one_predictor_is_refused(name):
    with pytest.raises(ValueError, match=r"`tv\(\)`"):
        getattr(smoothed(), name)()
