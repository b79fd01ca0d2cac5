"""Each of these derivatives was a plausible zero."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcox
from jaxcox.core.undefined import nan_derivatives
from tests.support import random_case

CASE = random_case(1)
ETA, RISK = CASE.X[:, 0], jaxcox.risk_sets(CASE.time, CASE.event)


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev, jax.hessian])
def test_only_the_marked_entries_lose_their_derivatives(derivative):
    def plain(x):
        return jnp.stack([x[0] * x[1] ** 2, 0 * x[0]])

    def marked(x):
        return nan_derivatives(plain(x), x, np.array([False, True]))

    x = jnp.array([2.0, 3.0])
    assert np.isnan(derivative(lambda x: marked(x)[1])(x)).all()
    if derivative is not jax.hessian:  # which may be NaN beside a marked entry too
        np.testing.assert_array_equal(derivative(marked)(x)[0], derivative(plain)(x)[0])


def test_a_failed_replicate_that_is_masked_spoils_no_gradient():
    failed = np.array([False, True])

    def total(x):
        batch = jax.vmap(lambda w, where: nan_derivatives(w * x, (w * x,), where))
        return jnp.where(failed, 0, batch(jnp.array([2.0, 3.0]), failed)).sum()

    assert jax.grad(total)(1.0) == 2


def test_swapped_arguments():
    with pytest.raises(TypeError, match="order of the arguments"):
        jaxcox.cox_loss(ETA, CASE.event == 1, CASE.time)
    never = CASE.time + 1  # so no row has an event, and the loss depends on none
    for loss in (
        lambda eta: jaxcox.cox_loss(eta, CASE.event, never),
        lambda eta: jaxcox.cox_loss(CASE.time, eta, CASE.event),
        lambda eta: jaxcox.discrete_loss(eta[:, None], 0 * CASE.event, never),
        lambda eta: jaxcox.baseline_hazard(eta, jaxcox.risk_sets(CASE.event, never), 1),
    ):
        assert np.isnan(jax.jit(jax.grad(loss))(ETA)).all()


@pytest.mark.parametrize(
    "function",
    [
        lambda risk: jaxcox.neg_log_partial_likelihood(ETA, risk),
        lambda risk: jaxcox.solve(CASE.X, risk).coef[0],
        lambda risk: jaxcox.concordance_index(ETA, risk),
    ],
)
def test_nothing_has_a_slope_in_the_outcome(function):
    slopes = jax.grad(lambda *outcome: function(jaxcox.risk_sets(*outcome)), (0, 1))
    assert np.isnan(jax.jit(slopes)(CASE.time / 1, CASE.event / 1)).all()


def test_the_slope_of_the_baseline_is_not_a_hazard_of_zero():
    assert np.isnan(jax.jit(jax.grad(lambda time: jaxcox.baseline_hazard(ETA, RISK, time)))(3.5))


def test_a_path_has_no_derivative():
    def coef(strength):
        return jaxcox.solve_path(CASE.X, RISK, strength[None]).coef[0, 0]

    assert np.isnan(jax.jit(jax.grad(coef))(0.01))


def test_a_fit_has_derivatives_at_its_optimum_and_at_its_start():
    @jax.jit
    @jax.grad
    def slope(inputs, X, max_steps):
        found = jaxcox.solve(X, RISK, weights=inputs[0], init=inputs[1], max_steps=max_steps)
        return found.score[0] + found.coef[1]

    def expected(inputs):
        weights, coef = inputs
        by_eta = jax.grad(jaxcox.neg_log_partial_likelihood)(CASE.X @ coef, RISK, weights)
        return coef[1] - by_eta @ ETA

    inputs = CASE.weights + 0.5, np.array([0.3, 0, -0.2])
    for pair in zip(slope(inputs, CASE.X, 0), jax.jit(jax.grad(expected))(inputs), strict=True):
        np.testing.assert_allclose(*pair, atol=1e-5)
    separated = np.column_stack([CASE.X[:, :2], CASE.event == 0])
    for X, max_steps in (CASE.X, 1), (separated, 100), (CASE.X[:, [0, 0, 2]], 100):
        assert np.isnan(slope(inputs, X, max_steps)[0]).all()
    assert np.isfinite(slope(inputs, CASE.X[:, [0, 1, 1]], 100)[0]).all()
