import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcox.core.sorting import sorted_order

ROWS = 300


def hard_values(dtype, random):
    if dtype is bool:
        return random.random(ROWS) < 0.5
    if np.issubdtype(dtype, np.integer):
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        values = [*random.integers(low, high, 100, dtype), low, high, 0, 1]
    else:
        values = [*random.normal(size=100) * 10.0 ** random.integers(-30, 30, 100)]
        values += [0.0, -0.0, np.inf, -np.inf, 1, 1 + 2e-16]
    return random.permutation(np.resize(np.array(values, dtype), ROWS))


@pytest.mark.parametrize(
    "dtypes", [(np.float32, np.int8), (np.int32, np.float64), (np.uint64, bool), (bool, np.int64)]
)
def test_equals_numpy(x64, dtypes):
    random = np.random.default_rng(0)
    keys = [hard_values(dtype, random) for dtype in dtypes]
    order, expected = np.asarray(sorted_order(*keys)), np.lexsort(keys[::-1])
    np.testing.assert_array_equal(np.sort(order), np.arange(ROWS))
    for key in keys:
        np.testing.assert_array_equal(key[order], key[expected])


def test_batches_that_need_different_numbers_of_passes():
    keys = np.random.default_rng(0).integers([[1], [200], [2**31]], size=(3, ROWS), dtype=np.int32)
    orders = jax.vmap(sorted_order)(jnp.asarray(keys))
    np.testing.assert_array_equal(np.take_along_axis(keys, orders, 1), np.sort(keys))
