import jax
import numpy as np
import pytest

import jaxcox
from tests.support import random_case

TIMES = np.array([7.0, -1.0, 3.0, 3.5, 99.0])


def by_definition(eta, case, ties):
    start = -np.inf if case.start is None else case.start
    strata = np.zeros(len(eta)) if case.strata is None else case.strata
    table = np.zeros((len(set(strata)), len(TIMES)))
    for row, stratum in enumerate(np.unique(strata)):
        failed = (case.event == 1) & (case.weights > 0) & (strata == stratum)
        for time in set(case.time[failed]):
            risks = case.weights * np.exp(eta) * (strata == stratum)
            at_risk, tied = (start < time) & (time <= case.time), failed & (case.time == time)
            gone = np.arange(tied.sum()) / tied.sum() * (ties == "efron") * risks[tied].sum()
            step = case.weights[tied].mean() * np.sum(1 / (risks[at_risk].sum() - gone))
            table[row] += step * (time <= TIMES)
    return table[0] if case.strata is None else table


@pytest.mark.parametrize(("ties", "late", "strata"), [("breslow", False, 0), ("efron", True, 3)])
def test_equals_its_definition_concrete_and_traced(ties, late, strata):
    case = random_case(1, late=late, strata=strata)

    def hazard(eta, time, options, **size):
        risk = jaxcox.risk_sets(time, case.event, **options, ties=ties)
        return jaxcox.baseline_hazard(eta, risk, TIMES, case.weights, **size)

    expected = [by_definition(eta, case, ties) for eta in case.X.T]
    np.testing.assert_allclose(hazard(case.X[:, 0], case.time, case.options), expected[0], 1e-5)
    batch = jax.vmap(lambda *given: hazard(*given, n_strata=strata or None), (1, None, None))
    np.testing.assert_allclose(jax.jit(batch)(case.X, case.time, case.options), expected, 1e-5)


def test_gradient(x64):
    case = random_case(2)
    risk, (eta, direction, _) = jaxcox.risk_sets(case.time, case.event), case.X.T
    slope = jax.grad(lambda eta: jaxcox.baseline_hazard(eta, risk, 7.0, case.weights))(eta)
    up, down = (by_definition(eta + h * direction, case, "efron")[0] for h in (1e-6, -1e-6))
    np.testing.assert_allclose(slope @ direction, (up - down) / 2e-6, 1e-6)


def test_unix_seconds_stay_apart():
    time = 1.7e9 + np.arange(4)
    hazard = jaxcox.baseline_hazard(np.zeros(4), jaxcox.risk_sets(time, np.ones(4)), time)
    np.testing.assert_allclose(hazard, np.cumsum([1 / 4, 1 / 3, 1 / 2, 1]), 1e-6)


def test_traced_strata_need_their_number():
    case = random_case(1, strata=3)
    risk = jaxcox.risk_sets(case.time, case.event, strata=case.strata)
    with pytest.raises(ValueError, match="n_strata"):
        jax.jit(lambda risk: jaxcox.baseline_hazard(case.X[:, 0], risk, TIMES))(risk)
    assert np.isnan(jaxcox.baseline_hazard(case.X[:, 0], risk, TIMES, n_strata=2)).all()


def test_a_stratum_that_is_missing_or_empty_is_not_a_row_of_zeros():
    case = random_case(1, strata=3)
    eta, risk = case.X[:, 0], jaxcox.risk_sets(case.time, case.event, strata=case.strata)
    assert np.isnan(jaxcox.baseline_hazard(eta, risk, TIMES, n_strata=4)).all()
    found = jaxcox.baseline_hazard(eta, risk, TIMES, case.weights * (case.strata != 1))
    assert np.isnan(found).all(axis=1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    ("time", "asked"),
    [
        (np.array([0.1 + 0.2, 0.3, 0.7, 0.9]), np.array([0.3, 0.7 - 1e-16])),
        (np.float32([0.3, 0.3, 0.6, 0.9]), np.array([0.3, 0.6])),
        (np.array([0.7, 0.7, 0.9, 1.0]), np.float32([0.7, 0.9])),
        (np.array([3, 3, 7, 9]), np.array([0.3 / 0.1, 0.7 / 0.1])),
    ],
)
def test_times_meet_their_step_despite_round_off(time, asked):
    risk = jaxcox.risk_sets(time, np.ones(4), ties="breslow")
    np.testing.assert_allclose(jaxcox.baseline_hazard(np.zeros(4), risk, asked), [0.5, 1], 1e-6)
