"""Each way of assembling the Hessian must equal `jax.hessian` of the likelihood."""

import jax
import numpy as np
import pytest

from jaxcox import neg_log_partial_likelihood, risk_sets
from jaxcox.core import derivatives, products
from jaxcox.core.likelihood import weigh
from tests.support import random_case


@pytest.mark.parametrize("way", ["one table", "streamed", "by column", "start-stop"])
@pytest.mark.parametrize(("ties", "times"), [("efron", 40), ("efron", 4000), ("breslow", 4000)])
def test_assembled_hessian(x64, monkeypatch, way, ties, times):
    monkeypatch.setattr(products, "_BLOCK_ROWS", 256)
    if way != "one table":
        monkeypatch.setattr(products, "TABLE_CELLS", 1)
    case = random_case(0, n=3500, late=way == "start-stop", strata=3, times=times)
    if way == "streamed":
        order = np.lexsort((case.event, -case.time, case.strata))
        case = jax.tree.map(lambda x: x[order], case)
    risk = risk_sets(case.time, case.event, **case.options, ties=ties, compact=True)
    assert risk.ordered == (way == "streamed")
    coef, offset = np.array([0.5, -3, 0.1]), case.X[:, 0] ** 2
    multipliers = np.cos(np.arange(risk.points))

    def plain(coef):
        eta = case.X @ coef + offset
        return neg_log_partial_likelihood(eta, risk, case.weights, multipliers=multipliers)

    def assembled(coef, columns, risk, weights):
        at = derivatives.evaluate(coef, columns, offset, risk, weigh(risk, weights, multipliers))
        return at.value, at.gradient, at.curvature()[0]

    found = jax.jit(assembled)(coef, case.X.T, risk, case.weights)
    exact = jax.jit(lambda coef: (*jax.value_and_grad(plain)(coef), jax.hessian(plain)(coef)))(coef)
    for a, b in zip(found, exact, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_score_residuals_equal_autodiff_in_the_weights(x64, ties, late):
    case = random_case(3, late=late, strata=2)
    risk = risk_sets(case.time, case.event, ties=ties, **case.options)
    coef, signed = np.array([0.3, -0.2, 0.5]), np.cos(np.arange(risk.points))

    def loss(coef, weights):
        return neg_log_partial_likelihood(case.X @ coef, risk, weights, multipliers=signed)

    expected = -jax.jit(jax.jacfwd(jax.grad(loss, 1)))(coef, case.weights).T
    found = jax.jit(derivatives.score_residuals, static_argnums=4)(
        case.X @ coef, case.X.T, risk, case.weights, jax.numpy.asarray, signed
    )
    np.testing.assert_allclose(found, expected, atol=1e-12)
