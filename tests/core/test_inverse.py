import jax
import numpy as np
import pytest

from jaxcox.core.inverse import invert


@pytest.mark.parametrize("p", [7, 150])
def test_later_dependent_columns_are_left_out(x64, p):
    X = np.random.default_rng(0).normal(size=(400, p))
    X[:, 2], X[:, -2] = X[:, 0] - X[:, 1], X[:, 3] + X[:, -3]
    matrix, kept = X.T @ X, np.setdiff1d(np.arange(p), [2, p - 2])
    expected = np.zeros((p, p))
    expected[np.ix_(kept, kept)] = np.linalg.inv(matrix[np.ix_(kept, kept)])
    np.testing.assert_allclose(
        jax.jit(invert)(matrix, 1e-12 * matrix.diagonal()), expected, atol=1e-14
    )
