import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcox
from jaxcox import Surv
from jaxcox.inference.bands import Bands
from jaxcox.metrics import auc, brier, calibration, concordance
from tests.support import reference, structured_outcome, survival_table

CASES = reference("metrics")["brier"]
TIMES = np.array([0.2, 0.5, 1.0, 1.4])


def true_survival(data, times=TIMES):
    return np.exp(-np.outer(np.exp(0.5 * (data.x1 - data.x2)), times))


@pytest.mark.parametrize("name", CASES)
def test_brier_equals_r_with_tied_times(name):
    case = CASES[name]
    data = survival_table(case["table"])
    eta = (data[list(case["coef"])] @ pd.Series(case["coef"])).to_numpy()
    survival = np.array(case["first_row"]) ** np.exp(eta - eta[0])[:, None]
    found = brier(case["outcome"], survival, case["times"], data=data)
    assert_allclose(found.estimate, case["brier"], rtol=1e-9)
    assert_allclose(found.explained, case["explained"], rtol=1e-9)


@pytest.mark.parametrize("trained", [False, True])
def test_equals_scikit_survival(trained):
    peer = pytest.importorskip("sksurv.metrics")
    test = jaxcox.simulate(300, seed=2)
    train = jaxcox.simulate(3000, seed=1) if trained else test
    test = test[test.time <= train.time.max()]
    theirs = [structured_outcome(part.event, part.time) for part in (train, test)]
    outcome, survival = Surv(test.time, test.event), true_survival(test)
    options = {"train": Surv(train.time, train.event) if trained else None}

    found = brier(outcome, survival, TIMES, **options)
    assert_allclose(found.estimate, peer.brier_score(*theirs, survival, TIMES)[1], rtol=1e-10)
    assert_allclose(found.integrated, peer.integrated_brier_score(*theirs, survival, TIMES), 1e-10)
    for score in (test.x1.round(), np.outer(test.x1, TIMES) - test[["x2"]].to_numpy()):
        areas, mean = peer.cumulative_dynamic_auc(*theirs, score, TIMES)
        found = auc(outcome, score, TIMES, **options)
        assert_allclose(found.estimate, areas, rtol=1e-10)
        assert_allclose(found.mean, mean, rtol=1e-10)


@pytest.mark.parametrize("last_event", [0, 1])
def test_past_the_training_follow_up_is_nan(last_event):
    data = jaxcox.simulate(300, censoring=0, seed=2)
    outcome, survival = Surv(data.time, data.event), true_survival(data)
    training = Surv([0.1, 0.2, 0.5], [1, 1, last_event])  # no one is censored before its end
    plain = np.mean((survival - (data[["time"]].to_numpy() > TIMES)) ** 2, axis=0)
    areas = auc(outcome, data.x1, TIMES).estimate
    for metric, given, expected in ((brier, survival, plain), (auc, data.x1, areas)):
        with pytest.warns(jaxcox.DataWarning, match="NaN at 1.0, 1.4") as caught:
            found = metric(outcome, given, TIMES, train=training).estimate
        assert len(caught) == 1
        assert_allclose(found, np.where(TIMES <= 0.5, expected, np.nan))


def test_curves_that_have_ended_give_nan_and_drop_no_rows():
    data = jaxcox.simulate(300, seed=2)
    outcome, survival = Surv(data.time, data.event), true_survival(data)
    ended = survival.copy()
    ended[:100, 2:], ended[:, 3] = np.nan, np.nan
    for metric, flip in ((brier, 0), (auc, 1)):
        with pytest.warns(jaxcox.DataWarning, match="NaN at 1.0, 1.4, where some curves"):
            found = metric(outcome, abs(flip - ended), TIMES).estimate
        whole = metric(outcome, abs(flip - survival), TIMES).estimate
        assert_allclose(found, whole.where(TIMES < 1))
    with pytest.warns(jaxcox.DataWarning, match="some curves have ended"):
        table = calibration(outcome, pd.DataFrame(ended, columns=TIMES), 1.0).summary()
    assert table.drop(columns="n").isna().all(axis=None)


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize(
    ("own", "asked"),
    [
        (np.float32, np.float64),
        (np.float64, np.float32),
        (lambda x: (x + 60.1) - 60.1, np.float64),
    ],
)
def test_round_off_moves_no_event_across_a_time(own, asked, trained):
    random = np.random.default_rng(0)
    time, event = random.integers(1, 10, 200) / 10, random.random(200) < 0.7
    score, times = random.normal(size=200) - time, np.arange(1, 9) / 10
    survival = np.exp(-np.outer(np.exp(score), times))

    def measures(own, asked):
        outcome = Surv(own(time), event)
        train = Surv(time[:150], event[:150]) if trained else None
        return [
            *brier(
                outcome, pd.DataFrame(survival, columns=times), asked(times), train=train
            ).estimate,
            *auc(outcome, score, asked(times), train=train).estimate,
            *(
                concordance(outcome, score, method="uno", max_time=t, train=train).estimate
                for t in asked(times)
            ),
            *calibration(outcome, survival[:, 6], asked(times)[6], groups=2).summary().observed,
        ]

    assert_allclose(measures(own, asked), measures(np.float64, np.float64))


def test_times_beyond_the_outcomes():
    survival = np.full((3, 3), 0.25)
    assert_allclose(
        brier(Surv([1, 2, 3], [1, 0, 1]), survival, [0, 3, 9]).estimate, [9 / 16, 1 / 16, 1 / 16]
    )
    with pytest.warns(jaxcox.DataWarning, match="no row is under observation"):
        found = brier(Surv([1, 2, 3], [1, 0, 0]), survival, [0, 3, 9])
    assert_allclose(found.estimate, [9 / 16, 19 / 48, np.nan])
    found = auc(Surv([1, 2, 3], [1, 1, 1]), [3, 1, 2], [0, 2, 3])
    assert_allclose([*found.estimate, found.mean], [np.nan, 0.5, np.nan, 0.5])


@pytest.mark.parametrize("metric", [brier, auc])
def test_weights_equal_repeated_rows_and_splitting_changes_nothing(metric):
    data = jaxcox.simulate(200, distinct_times=20).assign(k=np.arange(200) % 4, start=0.0)
    data["id"], cut = data.index, data.time[3]
    times = np.append(TIMES, cut)
    early = data.assign(time=data.time.clip(upper=cut), event=data.event * (data.time <= cut))
    split = pd.concat([early, data[data.time > cut].assign(start=cut)])

    def measure(outcome, data, **options):
        table = true_survival(data, times) if metric is brier else data.x1
        return metric(outcome, table, times, data=data, **options).estimate

    repeated = measure("Surv(time, event)", data.loc[data.index.repeat(data.k)])
    assert_allclose(measure("Surv(time, event)", data, weights=data.k / 7), repeated)
    assert_allclose(measure("Surv(start, time, event)", split, counts="k", id="id"), repeated)


def test_late_entry_and_censoring_leave_no_bias():
    data = jaxcox.simulate(40_000, censoring=0, seed=4)
    random = np.random.default_rng(0)
    start = random.uniform(-0.5, 1, len(data)).clip(0)
    end = start + random.exponential(1, len(data))
    seen = data.assign(start=start, stop=data.time.clip(upper=end), event=data.time <= end)
    seen = seen[seen.time > start]
    for metric, predict in ((brier, true_survival), (auc, lambda rows: rows.x1)):
        whole = metric("Surv(time, event)", predict(data), TIMES, data=data)
        found = metric("Surv(start, stop, event)", predict(seen), TIMES, data=seen)
        assert_allclose(found.estimate, whole.estimate, rtol=0.03)


def test_curves_frames_and_arrays_agree(veteran):
    outcome, times = Surv(veteran.time, veteran.status), [30, 90, 180]
    fit = jaxcox.fit("Surv(time, status) ~ karno + age", veteran)
    curves = fit.survival(veteran, times)
    found = brier(outcome, curves)
    assert_allclose(brier(outcome, curves.estimate, [180, 30]).estimate, found.estimate[[180, 30]])
    assert_allclose(brier(outcome, curves.estimate.to_numpy(), times).estimate, found.estimate)
    areas = auc(outcome, curves)
    assert_allclose(areas.estimate, auc(outcome, fit.predict(), times).estimate)
    assert_allclose(areas.estimate, auc(outcome, 1 - curves.estimate).estimate)
    with pytest.raises(ValueError, match="1 - survival"):
        auc(outcome, curves.estimate)
    with pytest.raises(ValueError, match="no column for time 60"):
        brier(outcome, curves, [60])
    assert f"{found.integrated:.4f}" in repr(pickle.loads(pickle.dumps(found)))
    assert f"{areas.mean:.4f}" in areas._repr_html_()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"survival": np.full((3, 2), 1.5)}, "must hold probabilities"),
        ({"survival": np.ones((3, 3))}, "a column for each of the 2 `times`"),
        ({"survival": np.ones((2, 2))}, "`survival` has 2 values"),
        ({"times": [1, np.nan]}, "missing"),
        ({"outcome": Surv([0, 0, 1], [1, 2, 3], [1, 1, 0]), "train": Surv([1], [1])}, "`train=`"),
        ({"outcome": Surv([0, 1.5, 2], [1, 2, 3], [1, 1, 0])}, "before later rows enter"),
    ],
)
def test_bad_input_is_refused(change, message):
    valid = {"outcome": Surv([1, 2, 3], [1, 1, 0]), "survival": np.ones((3, 2)), "times": [1, 2]}
    with pytest.raises(ValueError, match=message):
        brier(**valid | change)


@pytest.mark.parametrize("metric", [brier, auc])
def test_a_curve_a_subject_serves_each_of_its_rows(metric, veteran):
    fit, times = jaxcox.fit("Surv(time, status) ~ karno", veteran), [30, 90]
    data = veteran.assign(who=veteran.index[::-1] * 3, start=0.0)
    halves = data.assign(time=data.time / 2, status=0), data.assign(start=data.time / 2)
    rows = pd.concat(halves, ignore_index=True).sample(frac=1, random_state=0)
    options = {"data": rows, "id": "who"}
    curves = fit.survival(data.assign(stop=90), times, id="who")
    expected = metric("Surv(time, status)", fit.survival(data, times), data=data).estimate
    assert_allclose(metric("Surv(start, time, status)", curves, **options).estimate, expected)
    for paths, message in (
        (rows.assign(stop=rows.time), "extend that row's stop"),
        (data[1:].assign(stop=90), "no prediction for `who` 408"),
    ):
        with pytest.raises(ValueError, match=message):
            metric("Surv(start, time, status)", fit.survival(paths, times, id="who"), **options)


def test_bootstrap_bands_count_as_curves(veteran):
    curves = jaxcox.fit("Surv(time, status) ~ karno", veteran).survival(veteran, [90])
    outcome, bands = (
        Surv(veteran.time, veteran.status),
        Bands(0.95, (), {"estimate": curves.estimate}),
    )
    assert_allclose(auc(outcome, bands).estimate, auc(outcome, curves).estimate)


@pytest.mark.parametrize("role", ["strata", "cluster"])
def test_a_special_term_that_has_no_use_is_refused(role, veteran):
    with pytest.raises(ValueError, match=f"cannot use `{role}"):
        auc(f"Surv(time, status) ~ {role}(trt)", "karno", [90], data=veteran)
