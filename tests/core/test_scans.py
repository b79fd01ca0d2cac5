import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxcox
from jaxcox.core import scans


@pytest.mark.parametrize("spread", [1, 500, 1e6])
def test_logcumsumexp_at_any_spread(spread):
    x = np.random.default_rng(0).uniform(-spread, spread, 300).astype(np.float32)
    exact = np.logaddexp.accumulate(x.astype(float))
    np.testing.assert_allclose(jaxcox.logcumsumexp(x), exact, rtol=2e-6, atol=1e-6)
    assert np.isfinite(jax.hessian(lambda x: jaxcox.logcumsumexp(x).sum())(x)).all()


def test_logcumsumexp_with_infinities():
    x = jnp.array([-np.inf, -np.inf, 0, -np.inf, 0, np.inf, 1])
    np.testing.assert_allclose(jaxcox.logcumsumexp(x), np.logaddexp.accumulate(np.array(x)))
    gradient = jax.grad(lambda x: jaxcox.logcumsumexp(x)[4])(x[:5])
    np.testing.assert_allclose(gradient, [0, 0, 0.5, 0, 0.5])


def test_logcumsumexp_shapes():
    x = np.random.default_rng(1).normal(size=(5, 4))
    for axis in (0, 1):
        exact = np.logaddexp.accumulate(x, axis)
        np.testing.assert_allclose(jaxcox.logcumsumexp(x, axis), exact, atol=1e-6)
    assert jaxcox.logcumsumexp(np.zeros(0)).shape == (0,)


def test_logcumsumexp_derivatives(x64):
    x = np.random.default_rng(2).normal(size=9)
    plain = jax.hessian(lambda x: jnp.log(jnp.cumsum(jnp.exp(x))))(x)
    np.testing.assert_allclose(jax.hessian(jaxcox.logcumsumexp)(x), plain, atol=1e-13)


@pytest.mark.parametrize("n", [1, 2, 7, 64, 65])
@pytest.mark.parametrize("reverse", [False, True])
def test_parallel_scan_equals_sequential(x64, n, reverse):
    random = np.random.default_rng(n)
    restart = random.uniform(size=n) < 0.1
    sums = np.where(restart, 0, random.uniform(size=n)), random.normal(size=(n, 3))
    maxima = np.where(restart, -np.inf, 0), random.normal(size=n)
    for inputs, times, plus, zero in (
        (sums, lax.mul, lax.add, 0),
        (maxima, lax.add, lax.max, -np.inf),
    ):
        options = {"times": times, "plus": plus, "zero": zero, "reverse": reverse}
        np.testing.assert_allclose(
            scans.parallel_scan(*map(jnp.asarray, inputs), **options),
            scans.sequential_scan(*map(jnp.asarray, inputs), **options),
            atol=1e-14,
        )
