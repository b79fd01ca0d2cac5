import numpy as np
import pytest
from joblib import parallel_config
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import RFE, RFECV, SelectFromModel, SequentialFeatureSelector
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxcox
from jaxcox.sklearn import CoxRegressor
from tests.support import structured_outcome

HALVES = KFold(2, shuffle=True, random_state=0)


@pytest.fixture
def data(veteran):
    return veteran[["trt", "karno", "age"]], structured_outcome(veteran.status == 1, veteran.time)


def test_agrees_with_scikit_survival(data):
    metrics = pytest.importorskip("sksurv.metrics")
    from sksurv.linear_model import CoxPHSurvivalAnalysis

    X, y = data
    ours = CoxRegressor().fit(X, y)
    theirs = CoxPHSurvivalAnalysis(ties="efron").fit(X, y)
    np.testing.assert_allclose(ours.predict(X), theirs.predict(X), atol=1e-6)
    np.testing.assert_allclose(ours.score(X, y), theirs.score(X, y))
    ours = CoxRegressor(ties="breslow").fit(X, y)
    theirs = CoxPHSurvivalAnalysis().fit(X, y)
    for method in ("predict_survival_function", "predict_cumulative_hazard_function"):
        curves = (getattr(model, method)(X[:2])[1]([1, 50, 400]) for model in (ours, theirs))
        np.testing.assert_allclose(*curves, rtol=1e-6)
    scorers = [metrics.as_integrated_brier_score_scorer(m, [30, 90, 200]) for m in (ours, theirs)]
    np.testing.assert_allclose(*(scorer.fit(X, y).score(X, y) for scorer in scorers), rtol=1e-6)


def test_search_of_a_pipeline_with_either_outcome(data):
    X, y = data
    pipeline = make_pipeline(StandardScaler(), CoxRegressor(l1_ratio=0.9))
    search = GridSearchCV(pipeline, {"coxregressor__alpha": [10, 0.05]}, cv=3, n_jobs=2)
    outcome = jaxcox.Surv(y["time"], y["event"])
    with parallel_config("threading"):  # processes would each compile again
        first, second = (clone(search).fit(X, target) for target in (y, outcome))
    np.testing.assert_array_equal(*(s.cv_results_["mean_test_score"] for s in (first, second)))
    assert first.cv_results_["mean_test_score"][0] == 0.5
    path = jaxcox.fit_path(outcome, X, l1_ratio=0.9, lambdas=[0.05], progress=False)
    np.testing.assert_allclose(first.best_estimator_[-1].coef_, path.coef.iloc[0] * X.std(ddof=0))


def test_an_infinite_factor_leaves_a_column_out_without_a_penalty_too(data):
    X, y = data
    found = CoxRegressor(penalty_factor=[1, 1, np.inf]).fit(X, y).coef_
    np.testing.assert_allclose(found, [*CoxRegressor().fit(X[["trt", "karno"]], y).coef_, 0], 1e-5)


@pytest.mark.parametrize("unit", [1, 1e7])
@pytest.mark.parametrize(
    "selector",
    [
        SelectFromModel(CoxRegressor()),
        SelectFromModel(CoxRegressor(0.2, l1_ratio=0.9)),
        RFE(CoxRegressor(), n_features_to_select=1),
        RFECV(CoxRegressor(), cv=HALVES, scoring=CoxRegressor.score),
        SequentialFeatureSelector(CoxRegressor(), n_features_to_select=1, cv=HALVES),
    ],
)
def test_selectors_find_the_strong_column_in_any_units(data, selector, unit):
    X, y = data
    selector = clone(selector).fit(
        X.assign(karno=X.karno * unit), jaxcox.Surv(y["time"], y["event"])
    )
    assert selector.get_feature_names_out().tolist() == ["karno"]


def test_selection_from_a_lasso_keeps_its_nonzero_columns(data):
    for alpha, kept in (0.001, 3), (5, 0):
        selector = SelectFromModel(CoxRegressor(alpha)).fit(*data)
        assert selector.get_support().sum() == np.count_nonzero(selector.estimator_.coef_) == kept


def test_survival_past_follow_up_needs_a_tail(data):
    X, y = data
    model = CoxRegressor().fit(X, structured_outcome(y["event"] & (y["time"] < 500), y["time"]))
    last = model.predict_survival_function(X[:2], return_array=True)[:, -1:]
    with pytest.warns(jaxcox.DataWarning, match="tail"):
        assert np.isnan(model.predict_survival(X[:2], [2000])).all()
    np.testing.assert_allclose(model.predict_survival(X[:2], [2000], tail="level") / last, 1)


def test_refusals(data):
    X, y = data
    with pytest.raises(NotFittedError):
        CoxRegressor().predict(X)
    with pytest.raises(TypeError, match="structured array"):
        CoxRegressor().fit(X, y["time"])
    with pytest.raises(TypeError, match=r"scoring=CoxRegressor\.score"):
        RFECV(CoxRegressor(), cv=HALVES).fit(X, y)
    with pytest.raises(ValueError, match="`alpha`"):
        CoxRegressor(-1).fit(X, y)
    with pytest.raises(ValueError, match="feature names"):
        CoxRegressor().fit(X, y).predict(X[["age", "karno", "trt"]])
