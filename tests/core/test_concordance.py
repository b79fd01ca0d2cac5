import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcox
from jaxcox.core.inversions import parallel_sum_above, sequential_sum_above
from tests.support import random_case


def pair_by_pair(eta, case):
    start = np.full(len(eta), -np.inf) if case.start is None else case.start
    strata = np.zeros(len(eta)) if case.strata is None else case.strata
    right = total = 0.0
    for i in np.flatnonzero(case.event):
        time = case.time[i]
        outlives = (case.time > time) | (case.time == time) & (case.event == 0)
        pairs = case.weights[i] * case.weights * (outlives & (start < time) & (strata == strata[i]))
        right += pairs @ ((1 + np.sign(eta[i] - eta)) / 2)
        total += pairs.sum()
    return right / total


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("strata", [0, 5])
def test_equals_a_count_of_every_pair(late, strata):
    @jax.jit
    def traced(eta, case):
        risk = jaxcox.risk_sets(case.time, case.event, **case.options)
        return jaxcox.concordance_index(eta, risk, case.weights)

    for seed, ties in enumerate(["efron", "breslow"] * 3):
        case = random_case(seed, late=late, strata=strata, times=[4, 12, 300][seed % 3])
        eta = np.round(2 * case.X[:, 0])
        risk = jaxcox.risk_sets(case.time, case.event, **case.options, ties=ties)
        found = [traced(eta, case), jaxcox.concordance_index(eta, risk, case.weights)]
        np.testing.assert_allclose(found, pair_by_pair(eta, case), rtol=2e-6)


def test_vmap_equals_a_loop_and_the_gradient_is_zero():
    case = random_case(0)
    risk = jaxcox.risk_sets(case.time, case.event)

    def index(eta):
        return jaxcox.concordance_index(eta, risk, case.weights)

    expected = [pair_by_pair(eta, case) for eta in case.X.T]
    np.testing.assert_allclose(jax.jit(jax.vmap(index))(case.X.T), expected, rtol=2e-6)
    assert not jax.jit(jax.grad(index))(case.X[:, 0]).any()


def test_bad_values_give_nan_unless_their_row_is_absent():
    case = random_case(1)
    absent = case.weights == 0
    eta, risk = case.X[:, 0], jaxcox.risk_sets(case.time, case.event)
    spoilt = jaxcox.risk_sets(np.where(absent, np.nan, case.time), case.event + 2 * absent)
    found = jaxcox.concordance_index(np.where(absent, np.nan, eta), spoilt, case.weights)
    np.testing.assert_allclose(found, pair_by_pair(eta, case), rtol=2e-6)
    assert np.isnan(jaxcox.concordance_index(eta, spoilt))
    assert np.isnan(jaxcox.concordance_index(np.where(absent, np.nan, eta), risk))
    assert np.isnan(jaxcox.concordance_index(eta, jaxcox.risk_sets(case.time, 0 * case.event)))
    with pytest.raises(ValueError, match="`eta` must have one value a row"):
        jaxcox.concordance_index(eta[1:], risk)


@pytest.mark.parametrize("n", [1, 256, 301])
@pytest.mark.parametrize("sum_above", [sequential_sum_above, parallel_sum_above])
def test_both_platforms_sum_the_same_entries(sum_above, n):
    random = np.random.default_rng(n)
    x, key = random.integers(-9, 9, n), random.permutation(n)
    expected = np.tril(key[None, :] > key[:, None]) @ x
    np.testing.assert_array_equal(jax.jit(sum_above)(jnp.asarray(x, float), key), expected)


def test_many_entries_are_summed_in_piles():
    n = 140_000
    random = np.random.default_rng(0)
    x, key = random.integers(-9, 9, n), random.permutation(n)
    found = np.asarray(jax.jit(sequential_sum_above)(jnp.asarray(x, float), key))
    for i in random.integers(n, size=50):
        assert found[i] == x[:i] @ (key[:i] > key[i])
