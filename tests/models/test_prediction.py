import pickle

import numpy as np
import pandas as pd
import pytest

import jaxcox
from tests.support import assert_close, survival_table

FORMULA = "Surv(time, status) ~ trt + karno + strata(prior)"
TIMES = [0, 10, 100, 300]
TABLES = ("estimate", "se", "lower", "upper")


@pytest.fixture(scope="module")
def fit():
    return jaxcox.fit(FORMULA, survival_table("veteran"))


def assert_same_curves(a, b):
    for name in TABLES:
        assert_close(getattr(a, name), getattr(b, name))


def test_baseline_is_the_traceable_one(fit, veteran, x64):
    risk = jaxcox.risk_sets(veteran.time, veteran.status, strata=veteran.prior)
    for row, (_, own) in enumerate(fit.baseline().groupby("stratum")):
        assert_close(
            jaxcox.baseline_hazard(fit.predict(), risk, own.time)[row], own.cumulative_hazard
        )


def test_curves_survive_a_baseline_that_overflows(fit, veteran):
    far = veteran.assign(karno=veteran.karno + 1e5)
    shifted = jaxcox.fit(FORMULA, far)
    assert np.isinf(shifted.baseline().cumulative_hazard).all()
    assert_same_curves(shifted.survival(far, TIMES), fit.survival(veteran, TIMES))


def test_rows_keep_their_index_and_missing_ones_get_nan(fit, veteran):
    new = veteran[:3].set_axis(["a", "a", "b"]).assign(karno=[60, None, 70])
    for curves in (fit.survival(new, TIMES), fit.survival(new, TIMES, given="age")):
        assert curves.estimate.index.tolist() == ["a", "a", "b"]
        assert curves.se.isna().all(axis=1).tolist() == [False, True, False]
        assert curves.rmst(50).isna().tolist() == curves.quantile().isna().tolist() == [0, 1, 0]
    assert fit.survival(new[1:2], TIMES).estimate.isna().all(axis=None)
    assert fit.survival(new[:0], TIMES, given="age").estimate.shape == (0, 4)


def test_arrays_equal_the_formula(fit, veteran):
    X = veteran[["trt", "karno"]].to_numpy()
    arrays = jaxcox.fit(jaxcox.Surv(veteran.time, veteran.status), X, strata=veteran.prior)
    curves = arrays.survival(X, TIMES, strata=veteran.prior, given=veteran.age)
    assert_same_curves(curves, fit.survival(veteran, TIMES, given="age"))
    averaged = arrays.standardise(X, TIMES, at={"x0": [1, 2]}, strata=veteran.prior)
    assert_same_curves(averaged, fit.standardise(veteran, TIMES, at={"trt": [1, 2]}))
    with pytest.raises(ValueError, match="Pass `strata=`"):
        arrays.survival(X, TIMES)


def test_given_divides_by_survival_so_far(fit, veteran):
    new = veteran[:12].assign(tenure=veteran.age / 3)
    curves, days = fit.survival(new, TIMES, given="tenure"), np.arange(900) / 3
    for i, tenure in new.tenure.items():
        whole = fit.survival(new.loc[[i]], tenure + np.append(TIMES, days + 0.01)).estimate.loc[i]
        rest = whole.to_numpy() / whole.iloc[0]
        assert_close(curves.estimate.loc[i], rest[:4])
        assert_close(curves.rmst(300)[i], rest[4:].sum() / 3)
        assert_close(curves.quantile(0.3)[i], days[np.argmax(rest[4:] <= 0.7)])


def test_a_path_of_equal_rows_is_the_plain_curve(fit, veteran):
    pieces = [veteran[:3].assign(id=[7, 8, 9], start=a, stop=b) for a, b in ((0, 40), (40, 300))]
    for given in (None, 25):
        path = fit.survival(pd.concat(pieces), TIMES[:3], id="id", given=given)
        plain = fit.survival(veteran[:3], TIMES[:3], given=given)
        assert path.estimate.index.tolist() == [7, 8, 9]
        assert_same_curves(path, plain)
        assert_close(path.rmst(200), plain.rmst(200))
    assert fit.survival(pieces[0], [41], id="id").estimate.isna().all(axis=None)
    assert fit.survival(pieces[0], [10], id="id").rmst(41).isna().all()
    with pytest.raises(ValueError, match=r"overlap.*7"):
        fit.survival(pd.concat([pieces[0]] * 2), TIMES, id="id")


def test_standardised_curves_are_means(fit, veteran):
    curves = fit.standardise(veteran, TIMES, at={"trt": [1, 2]}, weights="age")
    for trt in (1, 2):
        rows = fit.survival(veteran.assign(trt=trt), TIMES).estimate
        assert_close(curves.estimate.loc[trt], np.average(rows, 0, veteran.age))
    assert_same_curves(
        fit.standardise(veteran.iloc[[5, 5]], TIMES), fit.survival(veteran[5:6], TIMES)
    )


def test_standardised_errors_follow_the_delta_method(veteran, x64):
    fit = jaxcox.fit("Surv(time, status) ~ trt + karno", veteran, ties="breslow")
    X = veteran[["trt", "karno"]].to_numpy(float)
    risk = jaxcox.risk_sets(veteran.time, veteran.status, ties="breslow")

    def mean(coef, extra=0.0):
        hazard = float(jaxcox.baseline_hazard(X @ coef, risk, 100)) + extra
        return np.exp(-hazard * np.exp(X @ coef)).mean()

    coef, risks = fit.coef.to_numpy(), np.exp(fit.predict())
    slope = np.array([mean(coef + h) - mean(coef - h) for h in 1e-7 * np.eye(2)]) / 2e-7
    events = veteran.time[(veteran.status == 1) & (veteran.time <= 100)]
    noise = sum(risks[veteran.time >= time].sum() ** -2 for time in events)
    variance = (
        slope @ fit.cov @ slope + noise * ((mean(coef, 1e-5) - mean(coef, -1e-5)) / 2e-5) ** 2
    )
    assert_close(fit.standardise(veteran, [100], sampled=False).se, [[variance**0.5]])


def test_counts_equal_repeated_rows(veteran):
    data = veteran.assign(n=1 + veteran.age % 3)
    counted, repeated = (
        jaxcox.fit(FORMULA, data, counts="n"),
        jaxcox.fit(FORMULA, data.loc[data.index.repeat(data.n)]),
    )
    assert_same_curves(counted.survival(data, TIMES), repeated.survival(data, TIMES))
    for kind in ("martingale", "dfbeta", "scaled_schoenfeld"):
        rows = repeated.residuals(kind)
        assert_close(counted.residuals(kind), rows[~rows.index.duplicated()])
    for transform in ("km", "rank"):
        assert_close(counted.check_ph(transform).table, repeated.check_ph(transform).table)
    a = jaxcox.kaplan_meier("Surv(time, status) ~ trt", data, counts="n")
    b = jaxcox.kaplan_meier("Surv(time, status) ~ trt", data.loc[data.index.repeat(data.n)])
    assert_same_curves(a, b)
    assert_close(a.logrank(), b.logrank())


def test_large_samples_equal_small_ones(fit, veteran):
    """Copies in strata of their own change no curve or residual, and multiply the score test."""
    copies = pd.concat([veteran.assign(prior=veteran.prior + 100 * k) for k in range(40)])
    large = jaxcox.fit(FORMULA, copies)
    assert_close(large.survival(veteran, TIMES).estimate, fit.survival(veteran, TIMES).estimate)
    assert_close(large.residuals("score")[-len(veteran) :], fit.residuals("score"))
    assert_close(large.check_ph().table.statistic, 40 * fit.check_ph().table.statistic)


def test_durations_are_days(fit, veteran):
    days = pd.to_timedelta(TIMES, "D")
    assert_same_curves(fit.survival(veteran, days), fit.survival(veteran, TIMES))


def test_results_pickle(fit, veteran):
    curves = fit.survival(veteran, TIMES)
    assert_same_curves(pickle.loads(pickle.dumps(curves)), curves)
    assert_same_curves(pickle.loads(pickle.dumps(fit)).survival(veteran, TIMES), curves)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda fit, new: fit.survival(), "Pass the rows"),
        (lambda fit, new: fit.survival(new.drop(columns="prior")), "stratum.*prior"),
        (lambda fit, new: fit.survival(new.assign(prior=3)), "stratum.*3"),
        (lambda fit, new: fit.survival(new, [1, np.nan]), "missing"),
        (lambda fit, new: fit.survival(new, given="age"), "pass `times`"),
        (lambda fit, new: fit.survival(new, [1], interval="plain"), "log-log"),
        (lambda fit, new: fit.survival(new, [1]).quantile(50), "between 0 and 1"),
        (lambda fit, new: fit.standardise(new, at={"age": [1]}), "does not use `age`"),
        (lambda fit, new: fit.survival(new.iloc[[0] * 10**5], np.arange(10**6)), "GB"),
    ],
)
def test_refusals(fit, veteran, call, message):
    with pytest.raises(ValueError, match=message):
        call(fit, veteran)
