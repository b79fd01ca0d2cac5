"""Predictions in every form: which way round they are, and which rows and times they belong to."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import jaxcox
from jaxcox import Surv
from jaxcox.metrics import auc, brier, calibration, concordance

TIMES = [30, 90, 180]
OUTCOME = "Surv(time, status)"


@pytest.fixture
def curves(veteran):
    return jaxcox.fit(f"{OUTCOME} ~ karno + age", veteran).survival(veteran, TIMES)


FORMS = {
    "frame": lambda table: (table, None),
    "array": lambda table: (table.to_numpy(np.float32), TIMES),
    "times backwards": lambda table: (table.to_numpy()[:, ::-1], TIMES[::-1]),
    "one time of a frame": lambda table: (table, 90),
    **{f"only {t}": lambda table, t=t: (table[t].to_numpy(), t) for t in TIMES},
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_risk_and_survival_are_told_apart(form, curves, veteran):
    survival, risk = form(curves.estimate), form(1 - curves.estimate)
    with pytest.raises(ValueError, match="must be survival"):
        brier(OUTCOME, *risk, data=veteran)
    with pytest.raises(ValueError, match="1 - survival"):
        auc(OUTCOME, *survival, data=veteran)
    assert (brier(OUTCOME, *survival, data=veteran).explained > 0).all()
    assert (auc(OUTCOME, *risk, data=veteran).estimate > 0.65).all()


def test_calibration_and_concordance_tell_them_apart_too(curves, veteran):
    with pytest.raises(ValueError, match="must be survival"):
        calibration(OUTCOME, 1 - curves.estimate[90], 90, data=veteran)
    for survival in (curves, curves.estimate[30], curves.estimate[[180]].to_numpy()):
        with pytest.raises(ValueError, match="higher score must mean an earlier event"):
            concordance(OUTCOME, survival, data=veteran)
    right, wrong = (
        concordance(OUTCOME, side * (1 - curves.estimate[90]), data=veteran) for side in (1, -1)
    )
    assert right.estimate + wrong.estimate == pytest.approx(1)


@pytest.mark.parametrize("time", TIMES)
def test_poor_predictions_are_scored(time, curves, veteran):
    random, good = np.random.default_rng(0), curves.estimate[time].to_numpy()
    poor = [np.full(137, level) for level in (0, 0.1, 0.5, 0.9, 1)]
    poor += [good**4, good**0.2, good.round(), random.random(137), random.permutation(good)]
    if time != 90:  # at the median, the right level in the wrong order is just what risks are
        poor.append(np.sort(good)[::-1][good.argsort().argsort()])
    best = brier(OUTCOME, good, time, data=veteran).estimate[time]
    for survival in poor:
        assert brier(OUTCOME, survival, time, data=veteran).estimate[time] > best
    for score in (random.random(137), veteran.karno > 50, veteran.karno, 1 - good):
        assert 0 < auc(OUTCOME, score, time, data=veteran).estimate[time] < 1


def test_a_series_keeps_its_time(curves, veteran):
    at_90 = curves.estimate[90]
    for series in (at_90, at_90.rename(90), pl.Series("90", at_90)):
        for metric in (brier, calibration):
            with pytest.raises(ValueError, match="no column for time 30"):
                metric(OUTCOME, series, 30, data=veteran)
    expected = brier(OUTCOME, at_90, data=veteran).estimate
    numbered = pd.DataFrame(curves.estimate.to_numpy())
    assert_allclose(brier(OUTCOME, numbered[1], 90, data=veteran).estimate, expected)
    assert (auc(OUTCOME, 1 - at_90, TIMES, data=veteran).estimate > 0.65).all()


def test_survival_in_percent_is_no_score_and_falling_hazards_are(curves, veteran):
    with pytest.raises(ValueError, match="100 - survival"):
        auc(OUTCOME, 100 * curves.estimate, data=veteran)
    with pytest.warns(jaxcox.DataWarning, match="100 - survival"):
        auc(OUTCOME, 100 * curves.estimate[90], data=veteran)
    assert concordance(OUTCOME, 3 * curves.estimate[90], data=veteran).estimate < 0.35
    hazards = np.outer(1 - curves.estimate[30], [1, 0.5, 0.2])
    assert (auc(OUTCOME, hazards, TIMES, data=veteran).estimate > 0.65).all()
    useless = np.outer(np.linspace(0.05, 0.1, 137), [1, 0.5, 0.2])
    assert auc(OUTCOME, useless, TIMES, data=veteran).estimate.notna().all()


def test_a_weak_swap_at_the_median_gets_a_warning():
    # Of 100 rows predicted to survive with 0.58, 58 do, and likewise with 0.42: z = 2.3.
    survival = np.repeat([0.58, 0.42], 100)
    outcome = Surv(1 + (np.arange(200) % 100 < np.repeat([58, 42], 100)), np.ones(200))
    with pytest.warns(jaxcox.DataWarning, match="looks like the risk"):
        brier(outcome, 1 - survival, 1.5)
    with pytest.warns(jaxcox.DataWarning, match="looks like survival"):
        auc(outcome, survival, 1.5)
    assert brier(outcome, survival, 1.5).estimate[1.5] == pytest.approx(0.58 * 0.42)


def test_predictions_need_not_fall_in_every_row(curves, veteran):
    noisy = (curves.estimate + np.random.default_rng(0).normal(0, 0.3, (137, 3))).clip(0, 1)
    assert brier(OUTCOME, noisy, data=veteran).estimate.notna().all()
    with pytest.raises(ValueError, match="must be survival"):
        brier(OUTCOME, 1 - noisy, data=veteran)


def test_rows_and_times_are_matched_by_label(curves, veteran):
    table, half = curves.estimate, veteran[::2]
    expected = brier(OUTCOME, table[::2], data=half).estimate
    for given in (
        curves,
        table.sample(frac=1, random_state=0),
        table.set_axis(["30", "90", "180"], axis=1),
    ):
        assert_allclose(brier(Surv(half.time, half.status), given).estimate, expected)
    from_polars = pl.from_pandas(table[::2].rename(columns=str))
    assert_allclose(brier(OUTCOME, from_polars, [180, 30], data=half).estimate, expected[[180, 30]])
    evenly = table[::2].iloc[:, :2].set_axis(pd.RangeIndex(30, 91, 60), axis=1)
    assert_allclose(brier(OUTCOME, evenly, [90, 30], data=half).estimate, expected[[90, 30]])
    with pytest.raises(ValueError, match="may be mere positions"):
        brier(OUTCOME, table, data=veteran.sort_values("time"))


@pytest.mark.parametrize("name", ["id", "who"])
def test_subjects_are_matched_by_label_though_their_ids_look_like_positions(name):
    rows = pd.DataFrame({name: [3, 2, 1, 0], "time": [1, 2, 3, 4], "risk": [9, 7, 4, 2]})
    by_subject = rows.groupby(name)["risk"].mean()
    assert concordance("Surv(time)", by_subject, data=rows, id=name).estimate == 1
    assert concordance("Surv(time)", by_subject, data=rows).estimate == 1
    assert concordance(Surv(rows.time, [1] * 4), by_subject, id=rows[name]).estimate == 1


def test_errors_name_the_real_cause(curves, veteran):
    states = jaxcox.fit_multistate(f"{OUTCOME} ~ 1", veteran).state_probabilities(times=TIMES)
    for given, times, message in (
        (curves.estimate.T, None, "Transpose it"),
        (curves.estimate.to_numpy().T, TIMES, "Transpose it"),
        (states, None, "several states"),
        (states.estimate, TIMES, "3 axes"),
        (len, None, "must hold predictions"),
        (curves.estimate.to_numpy(), None, "Pass `times`"),
        (curves.estimate[1:], None, "lacks 0"),
    ):
        for metric in (brier, auc):
            with pytest.raises((TypeError, ValueError), match=message):
                metric(OUTCOME, given, times, data=veteran)
