"""Whole numbers give what the same numbers give as floats, and ids stay exact."""

from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxcox
from tests.data.support import design_of

RATES = np.array([0.0, 2.0, 5.0])


def halves(x):
    filled = np.zeros_like(x)
    filled[x > 1] = 0.5
    return filled


def doubled(x):
    x *= 2
    return x


SCOPE = {
    "cube": lambda x: x**3,
    "log_cube": lambda x: np.log(np.asarray(x) ** 3),
    "inverse": lambda x: x**-1,
    "rated": lambda k, x: RATES[k] * x**3,
    "parity": lambda x: x % 2,
    "log_parity": lambda x: np.log(x % 2 + 1),
    "digits": lambda x: x.astype(str).str.len(),
    "cube_remainder": lambda x: x**3 % 7,
    "halves": halves,
    "doubled": doubled,
}


@pytest.fixture
def data(veteran):
    return veteran.assign(price=veteran.karno * 40_000 + 1, id=2**60 + np.arange(len(veteran)))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("poly(price, 3, raw=TRUE)", lambda d: d.price**3),
        ("np.power(price, 3)", lambda d: d.price**3),
        ("I(price.pow(3))", lambda d: d.price**3),
        ("np.prod([price, price, price], axis=0)", lambda d: d.price**3),
        ("cube(x=price)", lambda d: d.price**3),
        ("cube(id)", lambda d: d.id**3),
        ("log_cube(price)", lambda d: 3 * np.log(d.price)),
        ("rated(trt, price)", lambda d: (3 * d.trt - 1) * d.price**3),
        ("np.reciprocal(trt)", lambda d: 1 / d.trt),
        ("inverse(trt)", lambda d: 1 / d.trt),
        ("halves(trt)", lambda d: (d.trt - 1) / 2),
        ("doubled(price)", lambda d: 2 * d.price),
        ("parity(id)", lambda d: d.index % 2),
        ("np.mod(id, 2)", lambda d: d.index % 2),
        ("log_parity(id)", lambda d: np.log(d.index % 2 + 1)),
        ("I(id // 2 % 2)", lambda d: d.index // 2 % 2),
        ("digits(price)", lambda d: 6 + (d.price > 1e6)),
    ],
)
def test_integers_neither_overflow_nor_truncate(data, term, expected):
    design, found = design_of(term, data, SCOPE)
    right = np.asarray(expected(data.select_dtypes("number").astype(float)))
    np.testing.assert_allclose(found.iloc[:, -1], right, rtol=1e-14)
    np.testing.assert_allclose(design.encoder.encode(data[5:6]).matrix[0, -1], right[5], rtol=1e-14)


def test_what_neither_integers_nor_floats_can_compute_is_refused(data):
    with pytest.raises(ValueError, match=r"cube_remainder.*beyond 64 bits"):
        design_of("cube_remainder(price)", data, SCOPE)


def test_a_fraction_does_not_change_its_neighbours(data):
    design, _ = design_of("I(trt.astype(str) == '1') + cube(price)", data, SCOPE)
    new = pd.DataFrame({"trt": [2.5, 1, 2, 1], "price": [0.5, 2_200_000, 1.5, 2]})
    expected = np.column_stack([new.trt == 1, new.price**3])
    np.testing.assert_allclose(design.encoder.encode(new).matrix, expected, rtol=1e-14)


@pytest.mark.parametrize("first", [2**60, 10**25])
def test_ids_stored_as_decimals_stay_apart(first):
    ids = pl.Series([Decimal(first + row // 2) for row in range(8)], dtype=pl.Decimal(30, 0))
    design, _ = design_of(
        "Surv(time) ~ cluster(id)", pl.DataFrame({"time": range(1, 9), "id": ids})
    )
    assert design.cluster.labels.tolist() == [first + k for k in range(4)]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ("cut(age, 10**7)", "10,000,000 bins"),
        ("pd.cut(age, bins=np.arange(10**6))", "999,999 bins"),
        # Computed, these would be refused for their knots.
        ("I(ns(trt, df=4900)):I(2 * ns(prior, df=4900))", "24,010,000 columns"),
        ("ns(trt, knots=np.arange(4900)):ns(prior, knots=np.arange(4900))", "24,010,000 columns"),
    ],
)
def test_sizes_are_refused_before_anything_is_computed(data, terms, message):
    with pytest.raises(ValueError, match=message):
        design_of(terms, data)


def test_many_bins_are_not_taken_for_numbers_stored_as_text(data):
    _, found = design_of("cut(age, 40)", data)
    assert found.shape[1] == pd.cut(data.age, 40).nunique() - 1 > 20


def test_sums_of_large_ids_stay_exact():
    rows = jaxcox.simulate(60).assign(small=np.arange(60), large=np.arange(60) + 2**60)
    terms = "I((small + 1) % 2)", "I((large + 1) % 2)"
    fits = [jaxcox.fit(f"Surv(time, event) ~ {term}", rows) for term in terms]
    assert fits[0].loglik == fits[1].loglik
