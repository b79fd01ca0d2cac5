import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import jaxcox
from jaxcox import DataWarning, Surv
from jaxcox.metrics import calibration


@pytest.fixture(scope="module")
def cohort():
    frame = jaxcox.simulate(20_000, late_entry=True)
    return frame.assign(truth=np.exp(-np.exp((frame.x1 - frame.x2) / 2)))


def test_true_predictions_are_calibrated_under_late_entry():
    random = np.random.default_rng(0)
    hazard, start = np.exp(random.normal(size=20_000) / 2), random.uniform(-1, 1, 20_000).clip(0)
    time = random.exponential(1 / hazard)
    seen = time > start
    outcome = Surv(start[seen], time[seen], np.ones(seen.sum(), bool))
    table = calibration(outcome, np.exp(-hazard[seen]), 1.0).summary()
    assert table.n.sum() == seen.sum()
    assert np.ptp(table.n) <= 1
    np.testing.assert_allclose(table.observed, table.predicted, atol=0.04)


def test_groups_are_kaplan_meier_s(cohort):
    table = calibration("Surv(start, time, event)", "truth", 1, data=cohort, groups=4).summary()
    by = pd.qcut(1 - cohort.truth, 4, labels=False)
    curves = jaxcox.kaplan_meier(
        "Surv(start, time, event)", cohort, by, times=1, interval="log-log"
    )
    np.testing.assert_allclose(table.observed, 1 - curves.estimate[1])
    np.testing.assert_allclose(table.lower, 1 - curves.upper[1])


def test_counts_equal_repeated_rows(cohort):
    some = cohort[:300].assign(k=np.arange(300) % 3 + 1)
    counted = calibration("Surv(time, event)", "truth", 1, data=some, counts="k")
    repeated = calibration(
        "Surv(time, event)", "truth", 1, data=some.loc[some.index.repeat(some.k)]
    )
    pd.testing.assert_frame_equal(counted.summary(), repeated.summary())


def test_the_scale_of_the_weights_changes_nothing(cohort):
    some = cohort[:300].assign(family=np.arange(300) // 3)
    tables = [
        calibration(
            "Surv(time, event)", "truth", 0.5, data=some, weights=np.full(300, k), cluster="family"
        ).summary()
        for k in (1, 0.1, 1e6 / 7)
    ]
    pd.testing.assert_frame_equal(tables[0], tables[1])
    pd.testing.assert_frame_equal(tables[0], tables[2])


def test_limits_with_clusters_are_kaplan_meier_s(cohort):
    some, options = cohort[:300].assign(family=np.arange(300) // 40), {"cluster": "family"}
    table = calibration("Surv(time, event)", "truth", 1, data=some, groups=1, **options).summary()
    curves = jaxcox.kaplan_meier("Surv(time, event)", some, times=1, interval="log-log", **options)
    np.testing.assert_allclose(table.lower, 1 - curves.upper[1])


def test_a_group_not_followed_long_enough_gets_nan():
    outcome = Surv([1, 2, 3, 8, 9, 4], [1, 1, 0, 1, 0, 1])
    with pytest.warns(DataWarning, match="1 row dropped|NaN in group 2"):
        table = calibration(outcome, [0.2, 0.2, 0.2, 0.9, 0.9, np.nan], 5).summary()
    assert table.n.tolist() == [2, 3]
    np.testing.assert_allclose(table.observed, [0, np.nan])


def test_curves_at_several_times_need_one_chosen(veteran):
    curves = jaxcox.fit("Surv(time, status) ~ karno", veteran).survival(veteran, [30, 90])
    with pytest.raises(ValueError, match="one time"):
        calibration("Surv(time, status)", curves, data=veteran)
    result = calibration("Surv(time, status)", curves, 90, data=veteran, groups=4)
    ax = result.plot(label="$a$")
    assert result.plot(ax) is ax
    assert [text.get_text() for text in ax.get_legend().texts] == [r"\$a\$"]
    np.testing.assert_allclose(list(ax.containers[0][0].get_ydata()), result.summary().observed)
    pyplot.close("all")


def test_several_events_of_one_subject_are_refused():
    with pytest.raises(ValueError, match="several events"):
        calibration(jaxcox.Surv([0, 1], [1, 2], [1, 1]), [0.5, 0.5], 1, id=[7, 7])
