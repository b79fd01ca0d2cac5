import numpy as np
import pytest

from jaxcox import ordering

N = 3000
RANDOM = np.random.default_rng(0)
FLOATS = RANDOM.normal(size=N)
VALUES = {
    "floats": FLOATS,
    "close floats": 1.7e9 + RANDOM.permutation(N) * 2.0**-22 * (FLOATS > -3),
    "infinite": np.where(abs(FLOATS) > 2, FLOATS * np.inf, FLOATS.round(1)),
    "whole floats": (FLOATS * 50).round(),
    "nearly all whole": np.append((FLOATS * 50).round(), [0.5, 1, 2]),
    "huge whole floats": 1e300 + 0 * FLOATS,
    "single precision": FLOATS.astype(np.float32),
    "small integers": RANDOM.integers(-128, 128, N).astype(np.int8),
    "codes": RANDOM.integers(70_000, size=N).astype(np.int32),
    "wide keys": RANDOM.integers(1 << 40, size=N) >> 8 << 8,
    "extreme integers": RANDOM.choice([-(2**63), 0, 2**63 - 1], N),
    "in order": np.sort(RANDOM.integers(1 << 12, size=N)) << 20,
    "text": RANDOM.choice(["b", "a", "c"], N),
}


@pytest.mark.parametrize("cached", [N * 2, N // 2], ids=["radix", "packed"])
@pytest.mark.parametrize("values", VALUES.values(), ids=VALUES)
def test_orders_and_ranks_are_numpys(values, cached, monkeypatch):
    monkeypatch.setattr(ordering, "_CACHED", cached)
    before = values.copy()
    np.testing.assert_array_equal(ordering.argsort(values), np.argsort(values, kind="stable"))
    np.testing.assert_array_equal(ordering.ranks(values), np.unique(values, return_inverse=True)[1])
    np.testing.assert_array_equal(values, before)


def test_nan_sorts_last():
    values = np.where(FLOATS > 1, np.nan, FLOATS)
    np.testing.assert_array_equal(ordering.argsort(values), np.argsort(values, kind="stable"))
