import gc
import weakref

import jax
import numpy as np

from jaxcox.core import compiled


def test_a_shape_compiles_once_and_only_the_latest_are_kept():
    traced = []

    @jax.jit
    def double(x):
        traced.append(x.shape)
        return 2 * x

    first = weakref.ref(compiled.suited(double, (np.ones(1),), 0))
    for value in (1.0, 2.0):
        assert compiled.run(double, np.full(1, value), cells=0) == 2 * value
    assert traced == [(1,)]
    for size in range(compiled._KEPT):
        compiled.suited(double, (np.ones(size + 2),), 0)
    gc.collect()
    assert first() is None
