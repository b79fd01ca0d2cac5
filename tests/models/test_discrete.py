import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from sklearn.calibration import CalibratedClassifierCV
from sklearn.ensemble import HistGradientBoostingClassifier, VotingClassifier
from sklearn.feature_selection import RFECV
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import (
    FixedThresholdClassifier,
    GridSearchCV,
    TunedThresholdClassifierCV,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import jaxcox
from jaxcox import ConvergenceWarning, DataWarning, fit_discrete, person_period
from tests.support import assert_close, assert_same_fit, reference, survival_table

CASES = reference("discrete")
CUTS = CASES["logit"]["cuts"]
FORMULA = "Surv(time, status) ~ trt + karno"
THREE = pd.DataFrame({"time": [1, 3, 2], "event": 1, "treated": [1, 0, 1]}, index=[1, 2, 3])


@cache
def plain():
    return fit_discrete(FORMULA, survival_table("veteran"), cuts=CUTS)


@pytest.mark.parametrize("name", CASES)
def test_equals_glm(name):
    r = CASES[name]
    data, options = survival_table(r["table"]), {"cuts": r["cuts"], "partial": r["partial"]}
    if r["table"] == "veteran":
        data["id"], formula = np.arange(len(data)) + 1, f"Surv(time, status) ~ {r['terms']}"
    else:
        options["id"], formula = "id", f"Surv(start, stop, event) ~ {r['terms']}"
    options["weights"] = 0.5 + data["id"] % 4 / 3 if r["weighted"] else None
    options["cluster"] = None if r["cluster"] == "id" else r["cluster"]
    fit = fit_discrete(formula, data, link=r["link"], **options)
    baseline, curve = fit.baseline(), fit.survival(data[:1])
    assert_close([*baseline["coef"], *fit.coef], r["coef"])
    assert_close([*baseline["se"], *fit.se], r["se"])
    assert_close([fit.loglik, fit.loglik_null], [r["loglik"], r["loglik_null"]])
    assert_close(fit.tests().loc["score", "statistic"], r["score"])
    assert_close(curve.estimate.iloc[0], r["survival"])
    assert_close(fit.predict(), fit.predict(data))
    assert_close(curve.se.iloc[0], r["survival_se"])
    table = person_period(formula, data, **options)
    assert (len(table), table["event"].sum(), fit.n_events) == (r["rows"], *[r["events"]] * 2)
    assert list(table.groupby("interval").size()) == list(baseline["at_risk"])


def test_three_subjects_expand():
    table = person_period("Surv(time, event) ~ treated", THREE, cuts=[0, 1, 2, 3], dummies=True)
    rows = [(1, 1, 1, 1), (2, 1, 0, 0), (2, 2, 0, 0), (2, 3, 0, 1), (3, 1, 1, 0), (3, 2, 1, 1)]
    np.testing.assert_array_equal(table[["id", "interval", "treated", "event"]], rows)
    np.testing.assert_array_equal(table.filter(like="interval_"), np.eye(3)[table["interval"] - 1])


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_three_subjects_are_separated(link):
    with (
        pytest.warns(ConvergenceWarning, match="`treated` to plus infinity"),
        pytest.warns(DataWarning, match=r"Everybody fails in 1 interval: \(2, 3\]"),
    ):
        fit = fit_discrete("Surv(time, event) ~ treated", THREE, link=link)
    assert not fit.converged
    assert fit.loglik == pytest.approx(-2 * np.log(2), abs=1e-7)
    assert fit.hazard(THREE).iloc[0, 2] == 1


def test_edges_late_entry_gaps_and_round_off():
    rows = [
        ("at a cut", 0, 0.1 + 0.2, 1),
        ("censored early", 0, 0.2, 0),
        ("beyond", 0, 5, 1),
        ("late", 0.1, 0.7, 1),
        ("too late", 0.4, 0.5, 1),
        ("gap", 0, 0.4, 0),
        ("gap", 0.6, 0.9, 0),
        ("twice", 0.1, 0.8, 1),
        ("twice", 0, 0.1, 1),
        ("changes", 0.4, 0.5, 1),
        ("changes", 0, 0.4, 0),
    ]
    data = pd.DataFrame(rows, columns=["id", "a", "b", "d"]).assign(x=range(len(rows)))
    with pytest.warns(DataWarning, match="1 event left out"):
        table = person_period(
            "Surv(a, b, d) ~ x", data, cuts=[0.3, 0.6, 0.9], id="id", partial=False
        )
    assert "1 event after the last cut" in table.attrs["notes"][0]
    found = {
        who: own[["interval", "x", "event"]].values.tolist() for who, own in table.groupby("id")
    }
    assert found == {
        "at a cut": [[1, 0, 1]],
        "beyond": [[1, 2, 0], [2, 2, 0], [3, 2, 0]],
        "late": [[2, 3, 0], [3, 3, 1]],
        "gap": [[1, 5, 0], [3, 6, 0]],
        "twice": [[1, 8, 1], [2, 7, 0], [3, 7, 1]],
        "changes": [[1, 10, 0], [2, 10, 1]],
    }


def test_the_share_by_hand():
    """Kaplan-Meier is 3/4 after time 2 and 3/8 after 4, so the odds of failing are 1/3 and 5/3."""
    data = pd.DataFrame({"time": [1, 2, 3, 4, 6], "event": [0, 1, 0, 1, 0], "x": 0.0})
    table = person_period("Surv(time, event) ~ x", data, cuts=[5])
    assert_close(table[["id", "event", "weights"]], [[1, 1, 1], [2, 0, 0.2], [3, 1, 1], [4, 0, 1]])
    with pytest.warns(DataWarning, match=r"Follow-up ends at 6, inside \(0, 7\]"):
        person_period("Surv(time, event) ~ x", data, cuts=[7])


@pytest.mark.parametrize("renewals", [0, 0.5, 1])
def test_without_covariates_it_is_kaplan_meier(renewals):
    """With weights, counts, entry at a cut, and histories that are cut anywhere."""
    random, cuts = np.random.default_rng(0), [0, 1, 2, 3]
    life, seen = random.exponential(2, 200), random.uniform(0, 4, 200).round(1) + 0.1
    life = np.where(random.random(200) < renewals, np.ceil(life), life)
    data = pd.DataFrame({"time": np.minimum(life, seen), "event": life <= seen, "id": range(200)})
    data = data.assign(w=random.uniform(0.2, 3, 200), n=1 + data["id"] % 3)
    data["start"] = 1.0 * ((data["time"] > 1) & (data["id"] % 4 == 0))
    formula, options = "Surv(start, time, event) ~ 1", {"weights": "w", "counts": "n", "id": "id"}
    expected = jaxcox.kaplan_meier(formula, data, times=cuts[1:], **options).estimate
    rows = jaxcox.split(data, [0.4, 1.5, 1.7], start="start", stop="time", event="event")
    assert_close(fit_discrete(formula, rows, cuts=cuts, **options).survival().estimate, expected)


def test_the_regression_is_that_of_the_weighted_table(veteran):
    options = {"cuts": CUTS, "weights": 1.0 + veteran.index % 3}
    fit, table = (make(FORMULA, veteran, **options) for make in (fit_discrete, person_period))
    assert (table["weights"] % 1 > 0).sum() > 5
    x = np.column_stack([np.eye(7)[table["interval"] - 1], table[["trt", "karno"]]])
    hazard = fit.hazard(veteran).to_numpy()[table["id"], table["interval"] - 1]
    weights = table["weights"].to_numpy()
    scores = pd.DataFrame(x).mul(weights * (table["event"] - hazard), axis=0).groupby(table["id"])
    influence = scores.sum() @ np.linalg.inv(x.T * weights * hazard * (1 - hazard) @ x)
    assert_close(influence.sum(), np.zeros(9))
    assert_close([*fit.baseline()["se"], *fit.se], np.linalg.norm(influence, axis=0))
    for scale in (1e-9, 1e9):
        scaled = fit_discrete(FORMULA, veteran, cuts=CUTS, weights=scale * options["weights"])
        assert_close(scaled.summary(), fit.summary())
        assert_close(scaled.survival(veteran[:2]).lower, fit.survival(veteran[:2]).lower)


@pytest.mark.parametrize("coded", [lambda t: np.float32(t / 10), lambda t: 70.1 + t / 10 - 70.1])
def test_cuts_meet_the_times_through_round_off(coded):
    start, stop = np.array([[0, 0, 0, 0, 1, 3, 0, 1], [1, 2, 3, 7, 7, 7, 7, 3]])
    event, columns = [1, 0, 1, 1, 0, 1, 0, 0], ["id", "interval", "event", "weights"]
    whole = person_period(jaxcox.Surv(start, stop, event), cuts=[1, 3, 7])
    table = person_period(jaxcox.Surv(coded(start), coded(stop), event), cuts=[0.1, 0.3, 0.7])
    pd.testing.assert_frame_equal(table[columns], whole[columns])


def test_heavy_censoring_inside_an_interval_is_named():
    data = pd.DataFrame({"time": [0.5, 1, 1.5, 1.6, 2], "event": [1, 0, 0, 1, 0]}, [7] * 5)
    formula, options = "Surv(time, event) ~ 1", {"cuts": [1, 2], "counts": [1, 5, 30, 1, 9]}
    for partial, effect in ((False, "overstates"), (True, "understates")):
        with pytest.warns(DataWarning, match=rf"\(30\).*{effect}.* 75% .* \(1, 2\]"):
            table = person_period(formula, data, partial=partial, **options)
    assert table["id"].nunique() == 5  # though the labels repeat
    assert "75% of those who begin" in person_period(formula, data, **options).attrs["notes"][0]
    on_cuts = data.assign(time=[1, 1, 1.5, 2, 2])
    assert not person_period(formula, on_cuts, **options).attrs["notes"]


def test_rows_that_seem_to_be_histories_need_an_id():
    with pytest.warns(DataWarning, match="Pass `id=`|9 events left out") as caught:
        person_period("Surv(start, stop, event) ~ age", survival_table("heart"), cuts=[30, 90])
    assert len(caught) == 2


def test_a_table_too_large_is_refused_with_its_size():
    outcome = jaxcox.Surv(np.full(200_000, 1e5), np.ones(200_000))
    with pytest.raises(ValueError, match=r"20,000,000,000 rows .* GB"):
        person_period(outcome, None, cuts=np.arange(100_001))


def test_a_number_of_cuts_shares_out_the_events(veteran):
    events = person_period(FORMULA, veteran, cuts=4).groupby("interval")["event"].sum()
    np.testing.assert_allclose(events, [32] * 4, atol=2)


def test_an_interval_without_events_is_named_and_changes_nothing(veteran):
    with pytest.warns(DataWarning, match=r"No events in 1 interval: \(0, 0.5\]"):
        fit = fit_discrete(FORMULA, veteran, cuts=[0.5, *CUTS[1:]])
    assert_same_fit(fit, plain())
    assert fit.baseline()["coef"].iloc[0] == -np.inf
    assert_close(fit.survival(veteran, CUTS).se, plain().survival(veteran, CUTS).se)


def test_an_interval_with_nobody_at_risk_is_unknown(veteran):
    with (
        pytest.warns(DataWarning, match="Everybody"),
        pytest.warns(DataWarning, match=r"Nobody .* \(1000, 2000\]"),
    ):
        fit = fit_discrete(
            FORMULA, veteran.assign(time=veteran["time"].clip(0, 500)), cuts=[30, 90, 1000, 2000]
        )
    assert fit.baseline()["hazard"].isna().tolist() == [False, False, False, True]


@pytest.mark.parametrize("id", [None, "id"])
def test_counts_equal_repeated_rows(veteran, id):
    veteran = veteran.assign(n=veteran.index % 3, id=veteran.index)
    repeated = veteran.loc[veteran.index.repeat(veteran["n"])]
    assert_same_fit(
        fit_discrete(FORMULA, veteran, cuts=CUTS, counts="n", id=id, robust=True),
        fit_discrete(FORMULA, repeated, cuts=CUTS, robust=True),
    )


def test_units_and_aliased_columns_change_nothing(veteran):
    veteran = veteran.assign(far=1e9 + 1e4 * veteran["karno"], twin=1 - veteran["trt"], same=0.1)
    with pytest.warns(DataWarning, match="Aliased.*`twin`, `same`"):
        fit = fit_discrete("Surv(time, status) ~ trt + far + twin + same", veteran, cuts=CUTS)
    assert_close(fit.summary()["z"], [*plain().summary()["z"], None, None])
    assert_close(fit.survival(veteran).se, plain().survival(veteran).se)


def test_without_covariates_it_is_the_life_table(veteran):
    fit = fit_discrete("Surv(time, status) ~ 1", veteran, cuts=CUTS)
    _, n, d = fit.baseline().iloc[:, :3].to_numpy().T
    survival = np.cumprod(1 - d / n)
    assert_close(fit.survival().estimate.iloc[0], survival)
    assert_close(fit.survival().se.iloc[0], survival * np.sqrt(np.cumsum(d / n / (n - d))))
    assert "at_risk" in str(fit)


def test_ridge_balances_the_score(veteran):
    fit = fit_discrete(FORMULA, veteran, cuts=CUTS, penalty=jaxcox.Ridge(20))
    table = person_period(FORMULA, veteran, cuts=CUTS)
    residual = table["event"] - fit.hazard(veteran).to_numpy()[table["id"], table["interval"] - 1]
    assert_close(residual * table["weights"] @ table[["trt", "karno"]], 20 * fit.coef)
    assert 1 < fit.df < 2


def test_curves_given_survival_and_along_paths(veteran):
    fit, new = pickle.loads(pickle.dumps(plain())), veteran[:2]
    with pytest.warns(DataWarning, match="past the end of follow-up"):
        survival = fit.survival(new, [30, 45, 60, 90, 401]).estimate
    hazard = fit.hazard(new).to_numpy()
    assert_close(survival[[30, 60, 90]], np.cumprod(1 - hazard, axis=1)[:, :3])
    assert_close(survival[45], survival[30])
    assert survival[401].isna().all()
    assert_close(fit.survival(new, [60], given=30).estimate[60], survival[90] / survival[30])
    assert_close(fit.survival(new).rmst(60), 30 + 30 * survival[30])
    assert list(fit.survival(new).quantile(0.1)) == [30, 30]
    path = new.assign(id=7, start=[45, 0], stop=[100, 45])
    curve = fit.survival(path, [90, 120], id="id").estimate
    assert_close(curve.loc[7], [survival.loc[1, 60] * (1 - hazard[0, 2]), None])
    missing = fit.survival(new.assign(karno=[np.nan, 70]))
    assert missing.lower.isna().all(axis=1).tolist() == [True, False]
    assert fit.survival(new.assign(karno=np.nan)).estimate.isna().all(axis=None)


def test_the_summary_names_the_ratio(veteran):
    assert "odds_ratio" in plain().summary()
    assert "6 events after the last cut" in str(plain())
    assert "hazard_ratio" in fit_discrete(FORMULA, veteran, cuts=CUTS, link="cloglog").summary()
    assert plain().aic == pytest.approx(2 * 9 - 2 * plain().loglik)


# scikit-survival holds scikit-learn at 1.9, which lacks the `alpha` that replaces `C`.
@pytest.mark.filterwarnings("ignore:'C' was deprecated:FutureWarning")
def test_a_logistic_classifier_gives_the_regression(veteran):
    logistic = LogisticRegression(C=1e9, tol=1e-9, max_iter=500)
    options = {"cuts": CUTS, "weights": 1 + veteran.index % 3}
    fit = fit_discrete(
        FORMULA, veteran, classifier=make_pipeline(StandardScaler(), logistic), **options
    )
    expected = fit_discrete(FORMULA, veteran, **options)
    np.testing.assert_allclose(fit.hazard(veteran), expected.hazard(veteran), atol=1e-5)
    assert fit.loglik == pytest.approx(expected.loglik)
    assert not hasattr(logistic, "coef_")
    assert not hasattr(fit, "coef")
    with pytest.raises(ValueError, match="no standard errors"):
        _ = fit.survival(veteran).se


def test_a_wrapped_classifier_gets_the_bare_ones_columns_and_weights(veteran):
    def fitted(classifier):
        weights = 1 + veteran.index % 3
        return fit_discrete(FORMULA, veteran, cuts=CUTS, weights=weights, classifier=classifier)

    logistic = LogisticRegression(solver="newton-cholesky")
    bare, piped = fitted(logistic).hazard(veteran), make_pipeline("passthrough", logistic)
    for wrapped in (
        GridSearchCV(logistic, {"fit_intercept": [True]}, cv=2),
        GridSearchCV(piped, {}, cv=2, scoring="neg_log_loss"),
        make_pipeline(GridSearchCV(piped, {}, cv=2)),
        VotingClassifier([("a", logistic), ("b", logistic)], voting="soft"),
        VotingClassifier([("a", piped)], voting="soft"),
        GridSearchCV(OneVsRestClassifier(piped), {}, cv=2, scoring="neg_log_loss"),
        FixedThresholdClassifier(logistic),
        TunedThresholdClassifierCV(logistic, cv=2, thresholds=2),
        RFECV(logistic, min_features_to_select=len(CUTS) + 1, cv=2),
    ):
        assert_close(fitted(wrapped).hazard(veteran), bare)
    calibrated = [fitted(CalibratedClassifierCV(inner, cv=2)) for inner in (logistic, piped)]
    assert_close(*(fit.hazard(veteran) for fit in calibrated))


def test_a_classifier_without_weights_sees_whole_rows_in_place_of_shares(veteran):
    veteran["status"] *= veteran.index % 2
    fit = fit_discrete(FORMULA, veteran, cuts=CUTS[:5], classifier=KNeighborsClassifier())
    table = person_period(FORMULA, veteran, cuts=CUTS[:5])
    assert fit.classifier.n_samples_fit_ == round(table["weights"].sum()) < len(table) - 10
    members = [("a", KNeighborsClassifier()), ("b", LogisticRegression(solver="newton-cholesky"))]
    vote = VotingClassifier(members, voting="soft")
    with pytest.warns(DataWarning, match="cannot pass `sample_weight` to all"):
        fit_discrete(FORMULA, veteran, cuts=CUTS[:5], classifier=vote)


def test_boosting_finds_a_bend():
    data = jaxcox.simulate(1000, [1.5])
    data["x"] = np.exp(data["x1"] / 2) * np.resize([-1, 1], 1000)
    boosting = HistGradientBoostingClassifier(max_iter=20, max_depth=3)
    fit = fit_discrete("Surv(time, event) ~ x", data, cuts=[0.1, 0.3, 0.8], classifier=boosting)
    survival = fit.survival({"x": [-2, 0.5, 2]}).estimate[0.8]
    assert max(survival[0], survival[2]) < 0.3 < 0.7 < survival[1]
    assert np.corrcoef(fit.predict(data), data["x1"])[0, 1] > 0.9
    assert fit.predict().equals(fit.predict(data))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cuts": [0, 60, 30]}, "increasing"),
        ({"cuts": [0, 30, np.inf]}, "finite"),
        ({"cuts": [0]}, "no interval"),
        ({"cuts": 2.5}, "list of times"),
        ({"cuts": [0.1, 0.2]}, "nothing to fit"),
        ({"link": "probit"}, "`link`"),
        ({"partial": "no"}, "`partial`"),
        ({"strata": "celltype"}, "no strata"),
        ({"dummies": True}, "for a classifier"),
        ({"penalty": jaxcox.Firth()}, "Ridge"),
        ({"classifier": LinearSVC()}, "predict_proba"),
        ({"classifier": LogisticRegression(), "cluster": "age"}, "`cluster`"),
        ({"classifier": KNeighborsClassifier(), "weights": "age"}, "takes no `weights`"),
    ],
)
def test_refusals(veteran, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit_discrete(FORMULA, veteran, **{"cuts": CUTS, **options})


def test_events_at_zero_and_clashing_names_are_refused(veteran):
    with pytest.raises(ValueError, match="2 events at or before time 0"):
        fit_discrete("Surv(time - 1, status) ~ trt", veteran, cuts=CUTS)
    with pytest.raises(ValueError, match="column 'interval' of its own"):
        person_period("Surv(time, status) ~ interval", veteran.assign(interval=1.0), cuts=CUTS)
