"""A new row's value depends on no other row, and on nothing that changed after the fit."""

import functools
import math
import pickle
import types

import numpy as np
import pandas as pd
import pytest
from formulaic.transforms import TRANSFORMS
from scipy import special, stats

from tests.data.support import design_of

LIMITS = {"old": [60]}


def old(x):
    return np.where(np.asarray(x, dtype=float) > LIMITS["old"][0], 1, 0)


def band(x):
    return pd.cut(x, [0, 50, 65, 100], labels=False)


def capped(x, top=70):
    x = x.copy() if isinstance(x, pd.Series) else pd.Series(x)
    x[x > top] = top
    return pd.Series(np.log(x), index=x.index) + old(x)


def powers(x):
    return pd.DataFrame({"one": x, "two": x**2 / 100})


def one_value(value):
    return 0 if value > LIMITS["old"][0] else math.sqrt(value)


def centred(x):
    return x - x.mean()


def running(x):
    try:
        return np.cumsum([value for value in x])  # noqa: C416
    except TypeError:
        return x


SCOPE = {
    **{f.__name__: f for f in (old, band, capped, powers, one_value, centred, running)},
    "low_cap": functools.partial(capped, top=50),
    "each": np.vectorize(one_value),
    "tertiles": lambda x: x.quantile([1 / 3, 2 / 3]).tolist(),
    "by_trt": np.array([0.0, 2.0, 5.0]),
    "by_row": np.arange(137.0),
    "kept_scale": TRANSFORMS["scale"],
    "rescaled": lambda x: TRANSFORMS["scale"](x),
    "special": special,
    "stats": stats,
}


@pytest.fixture
def data(veteran):
    seen = pd.Timestamp("2024-01-13", tz="America/New_York") + pd.to_timedelta(veteran.age * 9, "h")
    return veteran.assign(
        grade=pd.cut(veteran.karno, [0, 59, 79, 100], labels=["low", "mid", "high"]),
        seen=seen,
        day=seen.dt.strftime("%d/%m/%Y").mask(veteran.index == 0, "13/01/2024"),
        dose=veteran.trt / 2,
        male=veteran.age % 2 == 0,
    )


@pytest.mark.parametrize(
    "terms",
    [
        "old(age) + band(age) + capped(age) + low_cap(age) + powers(karno)",
        "age.map(one_value) + karno.apply(one_value) + each(age)",
        "ns(age, knots=tertiles(age)) + I(by_trt[trt]) + I(poly(karno, 2)[:, 1])",
        "special.expit(age / 50) + stats.norm.cdf(age, 60, 9) + np.searchsorted([50, 60], age)",
        "I(pd.cut(age, [0, 60, 99]).cat.codes) + np.select([age > 60, trt == 1], [1, karno], 0)",
        "I(age - log(age[trt == 1]).mean()) + celltype.map(celltype.value_counts())",
        "I(celltype.str.upper().str[0]) + celltype.str.contains('a') + age.clip(40, karno + 40)",
        "I(grade >= 'mid') + grade.cat.codes + I(seen.dt.hour) + seen.dt.day_name()",
        "I(np.c_[age, karno].sum(axis=1)) + np.max([age, karno], axis=0) + np.float64(age)",
        "I(poly(age, 3) @ by_trt) + I(age.to_numpy().reshape(-1, 1)) + kept_scale(karno)",
        "I(pd.to_datetime(day, dayfirst=True).dt.month)",
        "interaction(dose, prior) + I(trt.astype(str) == '1') + I(~male)",
    ],
)
def test_a_row_alone_gets_its_value_from_training(data, terms):
    design, expected = design_of(terms, data, SCOPE)
    # As other libraries and a missing value in another row leave the types.
    new = data.astype({"grade": str, "trt": float, "male": int})
    new["seen"] = data.seen.dt.tz_convert("UTC")
    for rows in ([100], [136, 5, 5], [0]):
        found = design.encoder.encode(new.iloc[rows]).matrix
        np.testing.assert_allclose(found, expected.iloc[rows], atol=1e-12)


@pytest.mark.parametrize(
    ("terms", "named"),
    [
        ("I(age.rank() > 130)", "`rank`"),
        ("I(age.groupby(trt).transform('mean'))", "`groupby`"),
        ("karno + offset(age.cumsum() / 1e4)", "`cumsum`"),
        ("karno + strata(pd.qcut(age, 2, labels=False))", "`pd.qcut`"),
        ("pd.cut(karno, 2, labels=False)", "`pd.cut`"),
        ("I(pd.Categorical(celltype).codes)", "`codes`"),
        ("I(celltype.astype('category').cat.codes)", "`codes`"),
        ("age.isin(karno)", "`isin`"),
        ("age.apply('cumsum')", "`apply`"),
        ("I(age / age.size)", "`size`"),
        ("I(age - age[0])", "choice of rows"),
        ("np.maximum.accumulate(age)", "`accumulate`"),
        ("np.append(0, np.diff(age))", "not computed row by row"),
        ("I(age * by_row)", "by position"),
        ("centred(age)", "`mean`"),
        ("rescaled(age)", "takes the whole column"),
        ("running(age)", "loop over the rows"),
        ("age.map(lambda age: log(age))", "lambda"),
    ],
)
def test_a_term_that_mixes_rows_is_refused_by_name(data, terms, named):
    design, _ = design_of(terms, data, SCOPE)
    with pytest.raises(ValueError, match=f"depends on the other rows.*{named}"):
        design.encoder.encode(data)


def test_later_changes_to_what_the_formula_names_change_nothing(data, monkeypatch):
    nested, config, shift = {"cuts": [60]}, types.ModuleType("config"), np.zeros(1)
    config.cut = 60
    scope = {"nested": nested, "config": config, "shifted": lambda x: x + shift[0] + config.cut}
    terms = "I(age > nested['cuts'][0]) + I(age > config.cut) + shifted(age)"
    design, expected = design_of(f"{terms} + capped(age) + each(age)", data, SCOPE | scope)
    nested["cuts"][0] = config.cut = shift[0] = 40
    monkeypatch.setitem(LIMITS, "old", [40])
    np.testing.assert_array_equal(design.encoder.encode(data).matrix, expected)


def test_own_functions_survive_pickling(data):
    design, expected = design_of("capped(age) + low_cap(karno) + each(age)", data, SCOPE)
    encoder = pickle.loads(pickle.dumps(design.encoder))
    np.testing.assert_array_equal(encoder.encode(data).matrix, expected)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("seen", pd.Timestamp("2024-01-01"), "`seen` had the time zone America/New_York"),
        ("grade", "top", "`grade` has a level.*'top'"),
    ],
)
def test_new_values_of_another_type_are_refused(data, column, value, message):
    design, _ = design_of("I(grade >= 'mid') + I(seen.dt.hour)", data)
    with pytest.raises(ValueError, match=message):
        design.encoder.encode(data.assign(**{column: value}))
