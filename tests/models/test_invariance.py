"""Changes to the data that must leave a fit as it is."""

import numpy as np
import pandas as pd
import pytest

import jaxcox
from tests.support import assert_same_fit, brute_force, random_case


@pytest.fixture(params=range(6))
def seed(request):
    return request.param


@pytest.fixture
def data(seed):
    case = random_case(seed, 150, late=seed % 2 == 1, strata=3)
    columns = {"stop": case.time, "event": case.event, "site": case.strata, "w": case.weights}
    start = {} if case.start is None else {"start": case.start}
    return pd.DataFrame(case.X, columns=["a", "b", "c"]).assign(id=range(150), **columns, **start)


@pytest.fixture
def fit(seed):
    def run(data):
        outcome = "Surv(start, stop, event)" if "start" in data else "Surv(stop, event)"
        ties = "breslow" if seed >= 4 else "efron"
        model = f"{outcome} ~ a + b + c + strata(site)"
        return jaxcox.fit(model, data, weights="w", id="id", ties=ties)

    return run


def test_the_likelihood_is_the_brute_force_one(data, fit, seed):
    result, case = fit(data), random_case(seed, 150, late="start" in data, strata=3)
    assert -result.loglik == pytest.approx(brute_force(case.X @ result.coef, case, result.ties))


def test_row_order(data, fit, seed):
    shuffled = fit(data.sample(frac=1, random_state=seed))
    assert_same_fit(shuffled, fit(data))
    pd.testing.assert_series_equal(shuffled.predict().sort_index(), fit(data).predict())


def test_shifting_and_scaling_columns(data, fit):
    moved, plain = fit(data.assign(a=data.a + 1e6, b=data.b * 1e9, c=data.c * -1e-9)), fit(data)
    np.testing.assert_allclose(moved.coef * [1, 1e9, -1e-9], plain.coef, rtol=1e-6)
    np.testing.assert_allclose(moved.se * [1, 1e9, 1e-9], plain.se, rtol=1e-6)
    np.testing.assert_allclose(moved.tests(), plain.tests(), rtol=1e-6)


@pytest.mark.parametrize("change", [lambda t: t + 1.7e9, lambda t: 10**t, lambda t: t**3 - 99])
def test_a_monotone_change_of_time(data, fit, change):
    times = {name: change(data[name]) for name in ("start", "stop") if name in data}
    assert_same_fit(fit(data.assign(**times)), fit(data))


def test_splitting_follow_up(data, fit, seed):
    cuts = [3, 7, *np.random.default_rng(seed).uniform(0, 12, 3)]
    pieces = jaxcox.split(data, cuts, start="start" if "start" in data else 0)
    assert len(pieces) > len(data)
    assert_same_fit(fit(pieces), fit(data))
