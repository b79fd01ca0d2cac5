import pickle

import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox import Surv
from jaxcox.metrics import concordance
from tests.support import reference, structured_outcome, survival_table

CASES = reference("metrics")["concordance"]


def assert_same(a, b):
    np.testing.assert_allclose([a.estimate, a.se], [b.estimate, b.se], rtol=1e-10)


@pytest.mark.parametrize("name", CASES)
def test_equals_r(name):
    case = CASES[name]
    data = survival_table(case["table"])
    weights = case["weights"] and data.eval(case["weights"])
    score = data.eval(case["score"])
    found = concordance(case["outcome"], score, data=data, weights=weights, **case["options"])
    np.testing.assert_allclose([found.estimate, found.se], [case["estimate"], case["se"]], 1e-9)
    pairs = [found.concordant, found.discordant, found.tied]
    np.testing.assert_allclose(pairs, case["pairs"], rtol=1e-9)


def test_equals_scikit_survival():
    peer = pytest.importorskip("sksurv.metrics")
    train, test = (jaxcox.simulate(300, seed=seed) for seed in (1, 2))
    outcome, training = Surv(test.time, test.event), Surv(train.time, train.event)
    theirs = [structured_outcome(part.event, part.time) for part in (train, test)]
    harrell = peer.concordance_index_censored(test.event == 1, test.time, test.x1)[0]
    assert concordance(outcome, test.x1).estimate == pytest.approx(harrell, rel=1e-12)
    uno = concordance(outcome, test.x1, method="uno", train=training, max_time=1.5)
    assert uno.estimate == pytest.approx(
        peer.concordance_index_ipcw(*theirs, test.x1, 1.5)[0], 1e-12
    )


def test_events_past_the_training_follow_up_give_nan():
    test = jaxcox.simulate(300, seed=2)
    outcome = Surv(test.time, test.event)
    training = Surv([0.1, 0.2, 0.3], [1, 1, 0])  # no one is censored before its end
    with pytest.warns(jaxcox.DataWarning, match="Pass `max_time=0.3`"):
        assert np.isnan(concordance(outcome, test.x1, method="uno", train=training).estimate)
    found = concordance(outcome, test.x1, method="uno", train=training, max_time=0.3)
    assert_same(found, concordance(outcome, test.x1, max_time=0.3))


@pytest.mark.parametrize("method", ["harrell", "uno"])
def test_counts_equal_repeated_rows_and_splitting_changes_nothing(veteran, method):
    data = veteran.assign(k=1 + veteran.age % 3, id=veteran.index, start=0)
    options = {"method": method, "strata": "trt"}
    counted = concordance("Surv(time, status)", "age", data=data, counts="k", **options)
    repeated = data.loc[data.index.repeat(data.k)]
    assert_same(counted, concordance("Surv(time, status)", "age", data=repeated, **options))
    early = data.assign(time=data.time.clip(upper=52), status=data.status * (data.time <= 52))
    split = pd.concat([early, data[data.time > 52].assign(start=52)])
    outcome = "Surv(start, time, status)"
    assert_same(counted, concordance(outcome, "age", data=split, counts="k", id="id", **options))


def test_limits_allow_for_few_clusters_whatever_the_scale_of_the_weights(veteran):
    data = veteran[veteran.status == 1].assign(family=np.arange(128) % 8)
    found, scaled = (
        concordance("Surv(time)", "age", data=data, cluster="family", weights=np.full(128, k))
        for k in (1, 1e-4)
    )
    margin = 2.3646243 * np.sqrt(8 / 7) * found.se  # t with 7 degrees of freedom
    np.testing.assert_allclose(found.interval(), found.estimate + np.array([-margin, margin]))
    np.testing.assert_allclose(scaled.summary(), found.summary())
    assert "Student's t with 7.0 degrees" in str(found)


def test_rows_without_a_score_are_dropped(veteran):
    score = veteran.age.astype("Float64").mask(veteran.index % 7 == 0)
    with pytest.warns(jaxcox.DataWarning, match="20 rows dropped"):
        found = concordance("Surv(time, status)", score, data=veteran, method="uno")
    rest = veteran[score.notna()]
    assert_same(found, concordance("Surv(time, status)", "age", data=rest, method="uno"))


def test_scores_that_differ_by_round_off_are_tied():
    assert concordance(Surv([1, 2], [1, 1]), [0.1 + 0.2, 0.3]).estimate == 0.5
    assert concordance(Surv([1, 2], [1, 1]), [2e-30, 1e-30]).estimate == 1
    assert concordance(Surv([1, 2], [1, 1]), [1, 2]).estimate == 0


def test_no_pairs_give_nan():
    assert np.isnan(concordance(Surv([1, 2], [0, 0]), [1, 0]).estimate)
    assert np.isnan(concordance(Surv([1, 2], [0, 1]), [1, 0]).se)


def test_the_result_prints_and_pickles(veteran):
    found = concordance(Surv(veteran.time, veteran.status), -veteran.karno)
    assert pickle.loads(pickle.dumps(found)) == found
    assert "137 rows, 128 events" in repr(found)
    assert "0.7093" in found._repr_html_()
    assert found.interval(0.9)[1] == pytest.approx(found.estimate + 1.6448536 * found.se)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"score": [1, 2]}, "`score` has 2 values"),
        ({"score": np.ones((3, 2))}, "one value a row"),
        ({"score": ["a", "b", "c"]}, "must hold numbers"),
        ({"score": pd.Series([1, 2, 3], [2, 1, 5])}, "index of `score` differs.* lacks 0"),
        ({"method": "somers"}, "`method` must be"),
        ({"train": Surv([1], [1])}, "only `method='uno'`"),
        ({"outcome": "Surv(t, d) ~ x"}, "takes the outcome alone"),
        ({"outcome": "Surv(x, t, d)", "method": "uno", "id": [1, 1, 2]}, "several events"),
    ],
)
def test_bad_input_is_refused(change, message):
    data = pd.DataFrame({"t": [1, 2, 3], "d": [1, 1, 0], "x": [0, 1, 0]})
    with pytest.raises(ValueError, match=message):
        concordance(**{"outcome": "Surv(t, d)", "score": "x", "data": data} | change)
