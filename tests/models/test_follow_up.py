"""Nothing is claimed past follow-up, and a time that is asked for meets the data's own."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcox
from jaxcox import DataWarning
from tests.support import assert_close

NEW = pd.DataFrame({"x": [0.0, 0.0], "s": [0, 1]})


@cache
def cohort(n=2000):
    """The hazard at x = 0 is 0.2 throughout. Follow-up ends at 5, and in stratum 1 at 3."""
    random = np.random.default_rng(1)
    x, s = random.normal(size=n), np.arange(n) % 2
    life, end = random.exponential(5 * np.exp(-x / 4)), 5 - 2 * s
    rows = pd.DataFrame({"x": x, "s": s, "t": np.minimum(life, end), "e": life <= end})
    return rows.assign(cause=rows.e * random.integers(1, 3, n))


@cache
def fitted(terms="x + strata(s)"):
    return jaxcox.fit(f"Surv(t, e) ~ {terms}", cohort())


MAKERS = {
    "cox": lambda **options: fitted().survival(NEW, **options),
    "tv": lambda **options: fitted("tv(x, cuts=[1]) + strata(s)").survival(NEW, **options),
    "mean": lambda **options: fitted().standardise(NEW, at={"s": [0, 1]}, **options),
    "km": lambda **options: jaxcox.kaplan_meier("Surv(t, e) ~ s", cohort(), **options),
}


@pytest.mark.parametrize("name", MAKERS)
def test_each_stratum_s_curve_ends_with_its_follow_up(name):
    with pytest.warns(DataWarning, match="3 values past.*`tail=") as said:
        curves = MAKERS[name](times=[3, 4, 6])
    assert [warning.filename for warning in said] == [__file__]
    for table in curves.estimate, curves.se, curves.lower:
        assert table.isna().to_numpy().tolist() == [[False, False, True], [False, True, True]]
    with pytest.warns(DataWarning, match="1 value past"):
        assert curves.rmst(4).isna().tolist() == [False, True]
    with pytest.raises(ValueError, match="tail='constant'"):
        curves.mean()
    assert curves.plot().lines[1].get_xdata()[-1] == 3

    level = MAKERS[name](times=[5, 50], tail="level")
    assert_close(level.estimate[50], level.estimate[5])
    assert_close(level.rmst(50) - level.rmst(5), 45 * level.estimate[5])


@pytest.mark.parametrize("name", MAKERS)
def test_a_constant_tail(name):
    curves = MAKERS[name](times=[5, 6, 20], tail="constant")
    hazard = curves.cumulative_hazard
    rate = hazard[6] - hazard[5]
    assert_allclose(rate, 0.2, rtol=0.2)
    assert_close(hazard[20] - hazard[5], 15 * rate)
    assert_close(curves.mean(), curves.rmst(5) + curves.estimate[5] / rate)
    assert_close(curves.quantile(0.9), 5 + (np.log(10) - hazard[5]) / rate)
    limits = curves.quantile_interval(0.9).iloc[0]
    assert_close(MAKERS[name](times=limits.lower, tail="constant").lower.iloc[0], [0.1])


def test_survival_given_a_time_near_the_end():
    with pytest.warns(DataWarning, match="tail"):
        found = fitted().survival(NEW, [0.01, 1], given=[4.99, 2]).estimate
    assert found.isna().to_numpy().tolist() == [[False, True], [False, False]]
    late = fitted().survival(NEW, [1], given=[7, 70], tail="constant")
    assert_close(late.mean(), 1 / late.cumulative_hazard[1])
    assert_close(late.quantile(), np.log(2) * late.mean())


def test_a_curve_that_has_reached_zero_stays_there():
    curves = jaxcox.kaplan_meier(jaxcox.Surv([1, 2], [1, 1]), times=[9])
    assert_close([curves.estimate.iloc[0, 0], curves.rmst(9).iloc[0]], [0, 1.5])


def test_renewal_dates_set_the_tail_s_rate():
    """A tenth leave on each anniversary, and follow-up ends just before the fourth."""
    rows = pd.DataFrame({"t": [1, 2, 3, 3.9], "e": [1, 1, 1, 0], "n": [100, 90, 81, 729]})
    curves = jaxcox.kaplan_meier("Surv(t, e)", rows, counts="n", times=4.9, tail="constant")
    assert_close(curves.estimate, [[0.9**4]])


def test_discrete_time():
    fit = jaxcox.fit_discrete("Surv(t, e) ~ x", cohort(), cuts=[0, 1, 2, 3])
    with pytest.warns(DataWarning, match="tail"):
        assert fit.survival(NEW, [4]).estimate.isna().all(axis=None)
    curves = fit.survival(NEW, [3, 5], tail="constant").estimate
    assert_close(curves[5] / curves[3], (1 - fit.hazard(NEW).iloc[:, -1]) ** 2)

    with pytest.warns(DataWarning):
        fit = jaxcox.fit_discrete("Surv(t, e) ~ x", cohort(), cuts=[0, 2, 4, 6])
    with pytest.warns(DataWarning, match="at 5 for the first"):
        assert fit.survival(NEW[:1], [5, 6]).estimate.isna().to_numpy().tolist() == [[False, True]]
    found = fit.survival(NEW[:1], [5, 6], tail="constant").estimate
    assert_allclose(found, np.exp([[-1, -1.2]]), 0.1)


def test_competing_risks():
    formula = "Surv(t, cause) ~ x + strata(s)"
    with pytest.warns(DataWarning, match="1 value past"):
        incidence = jaxcox.fit_fine_gray(formula, cohort()).incidence(NEW, [4])
    assert incidence.estimate[4].isna().tolist() == [False, True]
    fit = jaxcox.fit_multistate(formula, cohort())
    with pytest.warns(DataWarning, match="1 value past"):
        assert np.isnan(fit.state_probabilities(NEW, [4]).estimate[:, 0, 0]).tolist() == [0, 1]
    found = fit.state_probabilities(NEW, [5, 6, 500], tail="constant")
    alive, spent = found.estimate[..., 0], found.expected_time.estimate
    rate = np.log(alive[:, 0] / alive[:, 1])
    assert_allclose(rate, 0.2, rtol=0.2)
    assert_close(spent[:, 2, 0], spent[:, 0, 0] + alive[:, 0] / rate)
    assert_close(spent.sum(axis=2), [[5, 6, 500]] * 2)


@pytest.mark.parametrize(
    "tenths",
    [lambda k: (70.1 + k / 10).round(1) - 70.1, lambda k: np.float32(k / 10)],
    ids=["a difference of ages", "float32"],
)
def test_times_meet_the_data_s_through_round_off(tenths):
    rows = cohort().assign(whole=np.ceil(cohort().t * 2))
    rows["t"] = tenths(rows.whole.to_numpy())

    def answers(time, unit):
        at, fit = np.arange(1, 8) * unit, jaxcox.fit(f"Surv({time}, e) ~ x", rows)
        curves = jaxcox.kaplan_meier(f"Surv({time}, e)", rows, times=at)
        path = NEW.assign(x=[0, 1], id=1, start=[0, 3 * unit], stop=[3 * unit, 7 * unit])
        states = jaxcox.fit_multistate(f"Surv({time}, cause) ~ x", rows)
        parts = [
            *(curves.estimate, curves.at_risk(), fit.survival(NEW, at).estimate),
            fit.survival(NEW, at, given=3 * unit).estimate,
            fit.survival(path, at, id="id").estimate,
            fit.standardise(NEW, at).estimate,
            states.state_probabilities(NEW, at[1:], start=2 * unit).estimate,
        ]
        return np.concatenate([np.ravel(part) for part in parts])

    assert_close(answers("t", 0.1), answers("whole", 1))


def test_float32_times_meet_float64_data():
    outcome, asked = jaxcox.Surv([0.1, 0.7, 1.3, 2.3], [1] * 4), np.float32([0.7, 1.3])
    curves = jaxcox.kaplan_meier(outcome, times=asked)
    assert_close([curves.estimate.iloc[0], curves.at_risk().iloc[0]], [[0.5, 0.25], [3, 2]])
    fit = jaxcox.fit(outcome, np.array([[1.0], [0], [1], [0]]))
    assert_close(fit.survival(np.zeros((2, 1)), [0.1], given=asked).estimate, [[1], [1]])


def test_a_chain_ends_with_the_follow_up_of_the_states_that_it_can_reach():
    rows = {"id": range(8), "state": ["well"] * 4 + ["ill"] * 4, "time": [2, 4, 9, 10, 1, 1, 2, 2]}
    rows["to"] = ["dead"] * 3 + ["none", "dead", "dead", "none", "none"]
    roles = {"id": "id", "from_column": "state", "censored": "none"}
    fit = jaxcox.fit_multistate("Surv(time, to) ~ 1", rows, **roles)
    with pytest.warns(DataWarning, match="at 2 for the first"):
        assert np.isnan(fit.state_probabilities(times=9, initial="ill").estimate).all()
    assert_close(fit.state_probabilities(times=9, initial="well").to_frame()["well"], [0.25])
