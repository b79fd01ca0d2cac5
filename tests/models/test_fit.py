"""What a user sees of `fit`."""

import dataclasses
import pickle

import jax
import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox import ConvergenceWarning, DataWarning, Surv
from tests.support import assert_same_fit, survival_table

MODEL = "Surv(time, status) ~ karno + age"
COUNTS = np.arange(137) % 4


def test_formula_and_arrays_agree(veteran):
    model = f"{MODEL} + strata(trt) + cluster(diagtime) + offset(prior / 10)"
    keywords = {"strata": veteran.trt, "cluster": veteran.diagtime, "offset": veteran.prior / 10}
    X = veteran[["karno", "age"]].to_numpy()
    fit = jaxcox.fit(Surv(veteran.time, veteran.status), X, weights=COUNTS, **keywords)
    assert_same_fit(fit, jaxcox.fit(model, veteran, weights=COUNTS), 1e-12)
    assert fit.coef.index.tolist() == ["x0", "x1"]
    assert fit.coef.dtype == fit.se.dtype == np.float64
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize("ties", ["efron", "breslow"])
@pytest.mark.parametrize(
    "options", [{}, {"robust": True}, {"weights": "age"}, {"cluster": "diagtime", "strata": "trt"}]
)
def test_counts_equal_repeated_rows(veteran, ties, options):
    model = "Surv(time, status) ~ scale(karno) + ns(age, df=3)"
    counted = jaxcox.fit(model, veteran, counts=COUNTS, ties=ties, **options)
    repeated = jaxcox.fit(model, veteran.loc[veteran.index.repeat(COUNTS)], ties=ties, **options)
    assert_same_fit(counted, repeated, 1e-9)
    assert (counted.n, counted.n_events) == (repeated.n, repeated.n_events)
    pd.testing.assert_frame_equal(counted.tests(), repeated.tests(), rtol=1e-8)


def test_counts_with_an_id_repeat_whole_histories():
    model, cgd = "Surv(tstart, tstop, status) ~ treat + age", survival_table("cgd")
    counts = 1 + cgd.id % 3
    copies = pd.concat([cgd[counts > k].assign(id=cgd.id + 1000 * k) for k in range(3)])
    fit = jaxcox.fit(model, cgd, id="id", counts=counts)
    assert fit.robust
    assert_same_fit(fit, jaxcox.fit(model, copies, id="id"), 1e-9)


def test_which_variance_is_shown(veteran):
    for options, robust in (
        ({"weights": COUNTS > 0}, False),
        ({"counts": COUNTS}, False),
        ({"id": range(137)}, False),
        ({"weights": COUNTS}, True),
        ({"weights": COUNTS, "robust": False}, False),
        ({"cluster": "diagtime"}, True),
    ):
        fit = jaxcox.fit(MODEL, veteran, **options)
        assert fit.robust == robust != fit.cov.equals(fit.naive_cov)
        assert f"Standard errors: {'robust' if robust else 'model-based'}" in str(fit)
    with pytest.raises(ValueError, match="id="):
        jaxcox.fit("Surv(start, stop, event) ~ age", survival_table("heart"), robust=True)


def test_weight_zero_is_absence(veteran):
    fit = jaxcox.fit(MODEL, veteran, weights=COUNTS)
    assert_same_fit(fit, jaxcox.fit(MODEL, veteran[COUNTS > 0], weights=COUNTS[COUNTS > 0]), 1e-12)


def test_dropped_rows_warn_once_and_keep_their_place(veteran):
    data = veteran.assign(age=veteran.age.mask(veteran.index < 2)).set_axis(COUNTS)
    with pytest.warns(DataWarning, match=r"2 rows dropped.*age: 2") as caught:
        fit = jaxcox.fit(f"{MODEL} + offset(trt)", data)
    assert [warning.filename for warning in caught] == [__file__]
    assert "2 rows dropped" in str(fit)
    expected = data[["karno", "age"]] @ fit.coef + data.trt
    for predicted in (fit.predict(), fit.predict(data)):
        pd.testing.assert_series_equal(predicted, expected, check_names=False)
    assert fit.predict(data[:2]).isna().all()
    assert fit.predict(data[:0]).empty


def test_summary(veteran):
    fit = jaxcox.fit(MODEL, veteran)
    table = fit.summary(level=0.9)
    assert list(table) == ["coef", "se", "z", "p", "hazard_ratio", "lower", "upper"]
    np.testing.assert_allclose(np.log(table.upper), fit.coef + 1.6448536269514722 * fit.se)
    assert fit.tests().index.tolist() == ["likelihood_ratio", "wald", "score"]
    with pytest.raises(ValueError, match="level"):
        fit.summary(level=95)


def test_the_report_says_that_durations_are_days(veteran):
    data = veteran.assign(**{x: pd.to_timedelta(veteran[x], unit="D") for x in ("time", "age")})
    fit = jaxcox.fit(MODEL, data)
    assert "durations read as days" in str(fit)
    assert "`age` is read as days" in str(fit)
    assert_same_fit(fit, jaxcox.fit(MODEL, veteran), 1e-12)


def test_users_text_stays_text_in_html(veteran):
    columns = {"<i>": veteran.celltype + "<script>", "<u>": veteran.age.mask(COUNTS == 0)}
    data = veteran.assign(**columns, **{"<s>": veteran.trt, "<q>": veteran.diagtime})
    with pytest.warns(DataWarning):
        fit = jaxcox.fit("Surv(time, status) ~ `<i>` + `<u>`", data, strata="<s>", cluster="<q>")
    for tag in ("i", "u", "s", "q", "script"):
        assert f"<{tag}>" not in fit._repr_html_()
        assert f"&lt;{tag}&gt;" in fit._repr_html_()


def test_no_covariates(veteran):
    fit = jaxcox.fit("Surv(time, status) ~ 1", veteran)
    assert fit.coef.empty
    assert fit.loglik == pytest.approx(jaxcox.fit(MODEL, veteran).loglik_null)
    assert "137 rows, 128 events" in str(fit)


@pytest.mark.parametrize(
    "column",
    ["0.1", "2 * karno - age / 3 + 1e6", "trt * 0.3", "(time < 0) * 1", "celltype.str[:0] + 'a'"],
)
def test_aliased_columns(veteran, column):
    data = veteran.assign(x=eval(column, dict(veteran)))
    with pytest.warns(DataWarning, match="Aliased.*`x"):
        fit = jaxcox.fit(f"{MODEL} + x", data, strata="trt", weights="age")
    plain = jaxcox.fit(MODEL, data, strata="trt", weights="age")
    np.testing.assert_allclose(fit.summary()[:2], plain.summary(), rtol=1e-6)
    assert fit.summary().iloc[2].isna().all()
    np.testing.assert_allclose(fit.predict(data), plain.predict(), rtol=1e-6)
    np.testing.assert_allclose(fit.tests(), plain.tests(), rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ("time < 5", "`x` to plus infinity"),
        ("1 - status", "`x` to minus infinity"),
        ("-time", "`x` to plus infinity"),
        ("age + (time < 20)", "`age` to minus infinity, `x` to plus infinity"),
    ],
)
def test_diverging_columns(veteran, column, message):
    with pytest.warns(ConvergenceWarning, match=rf"for {message}\..*penalty"):
        fit = jaxcox.fit(f"{MODEL} + x", veteran.assign(x=eval(column, dict(veteran))))
    assert not fit.converged


def test_more_columns_than_events(veteran):
    X = np.random.default_rng(0).normal(size=(20, 8))
    with pytest.raises(ValueError, match="8 columns for 2 events"):
        jaxcox.fit(Surv(veteran.time[:20], np.arange(20) < 2), X)


def test_too_few_steps(veteran):
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        assert not jaxcox.fit(MODEL, veteran, max_steps=1).converged


def test_a_fit_and_the_callers_arrays_are_independent(veteran):
    X, new = veteran[["karno", "age"]].to_numpy(float, copy=True), np.ones((1, 2))
    time, event = veteran.time.to_numpy(float, copy=True), veteran.status.to_numpy() == 1
    keywords = dict.fromkeys(["weights", "strata", "offset", "cluster"], 1.0 + COUNTS)
    arrays = [X, time, event, *keywords.values()]
    before = [array.copy() for array in arrays]
    fit = jaxcox.fit(Surv(time, event), X, **keywords)
    saved = pickle.dumps(fit)
    for array, copy in zip(arrays, before, strict=True):
        np.testing.assert_array_equal(array, copy)
    for array in arrays:
        array[...] = 0
    assert pickle.dumps(fit) == saved
    assert fit.predict(new, offset=[0]).item() == pytest.approx(fit.coef.sum())


def test_a_fit_and_the_callers_frame_are_independent(veteran):
    knots = [50, 60]
    data = veteran.astype({"celltype": "category"})
    before = data.copy()
    fit = jaxcox.fit("Surv(time, status) ~ celltype + karno + ns(age, knots=knots)", data)
    pd.testing.assert_frame_equal(data, before)
    twin = pickle.loads(pickle.dumps(fit))
    knots.append(70)
    data.loc[:, ["time", "status", "karno", "age"]] = 1
    data.loc[:, "celltype"] = "large"
    assert str(fit) == str(twin)
    pd.testing.assert_series_equal(fit.predict(), twin.predict(before))


def test_a_fit_is_immutable(veteran):
    fit = jaxcox.fit(MODEL, veteran)
    text = str(fit)
    for table in (fit.coef, fit.se, fit.cov, fit.summary(), fit.tests()):
        table.iloc[:] = 0
    assert str(fit) == text
    with pytest.raises(dataclasses.FrozenInstanceError):
        fit.ties = "breslow"


def test_a_column_that_varies_only_by_round_off_is_aliased(veteran):
    shares = np.random.default_rng(0).dirichlet(np.ones(5), len(veteran))
    frame = veteran.assign(total=shares.sum(axis=1))
    assert frame.total.nunique() > 1
    with pytest.warns(jaxcox.DataWarning, match="Aliased.*`total`"):
        fit = jaxcox.fit("Surv(time, status) ~ karno + total", frame)
    alone = jaxcox.fit("Surv(time, status) ~ karno", frame)
    np.testing.assert_allclose(fit.coef, [alone.coef["karno"], np.nan])


def test_a_wild_row_that_is_never_at_risk_changes_nothing(veteran):
    wild = pd.concat([veteran, veteran.head(1).assign(time=0.5, status=0, karno=-1e4)])
    fits = (jaxcox.fit("Surv(time, status) ~ karno", rows) for rows in (wild, veteran))
    np.testing.assert_allclose(*(fit.coef for fit in fits), 1e-6)
