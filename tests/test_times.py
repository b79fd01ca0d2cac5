import numpy as np
import pytest

from jaxcox.times import tied_ranks


@pytest.mark.parametrize(
    "times",
    [
        1.7e9 + np.arange(50),
        1.7e9 + np.arange(50) / 1000,
        1.7e9 + np.r_[np.arange(20) / 1000, 3e8],
        1.7e15 + np.arange(50),
        1_700_000_000_000_000_000 + np.arange(50),
        np.r_[0, np.logspace(-12, 0, 200)],
        np.r_[0, np.logspace(-6, 6, 200)],
        np.logspace(-30, -18, 200),
        np.array([-np.inf, -1, 0, 1, np.inf]),
        np.arange(5).astype("datetime64[ns]"),
    ],
)
def test_times_that_differ_stay_apart(times):
    ranks = tied_ranks(times[::-1])
    assert ranks.dtype == np.int32
    np.testing.assert_array_equal(ranks[::-1], np.arange(len(times)))


@pytest.mark.parametrize("origin", [1, 80, 2020])
@pytest.mark.parametrize("unit", [1e-9, 1, 365.25, 3e7])
def test_round_off_is_tied(origin, unit):
    random = np.random.default_rng(0)
    tenths = random.integers(1, 100, 2000)
    entry = np.round(origin * random.uniform(0.9, 1, 2000), 1)
    duration = (np.round(entry + tenths / 10, 1) - entry) * unit
    assert len(np.unique(duration)) > 99
    np.testing.assert_array_equal(tied_ranks(duration), tenths - 1)


def test_round_off_about_zero_is_tied():
    assert tied_ranks([0.1 + 0.2 - 0.3, 0, 0.3 - 0.2 - 0.1, 0.1]).tolist() == [0, 0, 0, 1]


def test_starts_share_the_scale():
    time, start = tied_ranks([0.1 + 0.2, 5], start=[0, 0.3])
    assert (time.tolist(), start.tolist()) == ([1, 2], [0, 1])


def test_missing_and_text_are_refused():
    with pytest.raises(ValueError, match="missing"):
        tied_ranks([1, np.nan])
    with pytest.raises(TypeError, match="numbers"):
        tied_ranks(["1", "2"])


@pytest.mark.parametrize("extra", [[], [np.inf], [-np.inf, 1e300], [-0.0, 0.0]])
def test_many_times_whose_leading_bits_agree_are_ranked_exactly(extra):
    seconds = np.append(np.random.default_rng(0).integers(4000, size=5000) + 2.0**50, [1, *extra])
    np.testing.assert_array_equal(tied_ranks(seconds), np.unique(seconds, return_inverse=True)[1])
