"""The caller's own functions and classes: copied at the fit, and followed for new rows."""

import functools
import pickle
import sys
import types
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
import pytest
from formulaic.utils.stateful_transforms import stateful_transform
from scipy import interpolate, stats
from sklearn.preprocessing import Normalizer, StandardScaler

from jaxcox.data.expressions import expression
from jaxcox.saving.formulas import forbidden_part
from tests.data.support import design_of

TOP = 60


class Settings:
    top = 60


class Cap:
    def __call__(self, x):
        return np.minimum(np.asarray(x), TOP)


class Limits(NamedTuple):
    low: float = 40


@dataclass(frozen=True, slots=True)
class Scaled:
    limits: Limits

    def apply(self, x):
        return np.clip(x, self.limits.low, Settings.top)


class Halved(Cap):
    @property
    def top(self):
        return TOP

    @classmethod
    def of(cls, x):
        return cls()(x)

    def __call__(self, x):
        return super().__call__(x) / 2 + self.top


class Meta(type):
    pass


class Registered(metaclass=Meta):
    top = 60


@functools.cache
def cached(value):
    return min(value, TOP)


def own_attribute(x):
    return np.minimum(x, own_attribute.top)


own_attribute.top = 60
STEPS = {"all": [own_attribute, Cap()]}


def through_containers(x):
    return sum(step(x) for step in STEPS["all"])


@np.errstate(all="ignore")
def decorated(x):
    return np.minimum(x, TOP)


@stateful_transform
def stateful(x, _state=None):
    return np.minimum(x, TOP) - _state.setdefault("mean", x.mean())


@jax.jit
def compiled(value):
    return value - TOP


def imports(x):
    import numpy as np
    from study_settings import top

    return np.minimum(np.asarray(x), top)


def checked(x):
    assert (x > 0).all(), f"{x.min()} is too low"
    if np.any(x > 200) or not np.isfinite(x).all() or x.min() < 0:
        raise ValueError("not an age")
    return float(x) if np.isscalar(x) or np.ndim(x) == 0 else np.log(np.atleast_1d(x))


def assigned(x):
    y = x * 1.0
    y.loc[y > 70] = 70
    y[x < 50] = np.sqrt(x[x < 50]) - 3
    middle = (x > 55) & (x < 60)
    y[middle] += 2
    return y


def framed(x):
    out = pd.DataFrame(index=x.index)
    out["a"] = x.pipe(np.log)
    out["b"] = out["a"] ** 2
    return out


def branches(x):
    return x if (x > 0).all() else x + 1


def caught(x):
    try:
        return checked(x)
    except ValueError:
        return x


def checked_and_used(x):
    low = x.min()
    assert low > 0
    return x - low


def other_rows(x):
    y, order = x.to_numpy(copy=True), (x > 0).astype(int)
    y[order] = y[order] + 1
    return y


SCALER, NORMALIZER = StandardScaler().fit([[40.0], [70.0]]), Normalizer()
SCOPE = {
    **globals(),
    "cap": Cap(),
    "halved": Halved.of,
    "method": Scaled(Limits()).apply,
    "by_class": lambda x: np.minimum(x, Settings.top),
    "by_metaclass": lambda x: np.minimum(x, Registered.top),
    "stacked": lambda x: np.vstack([x, x**2]).T + np.array([x, 1 / x]).T,
    "pieces": lambda x: np.piecewise(x.values * 1.0, [x.values < 60], [np.sqrt, 9]),
    "centred_pieces": lambda x: np.piecewise(x.values, [x.values < 60], [lambda v: v - v.min(), 9]),
    "scaled": lambda x: SCALER.transform(x.values.reshape(-1, 1)).ravel(),
    "normalized": lambda x: NORMALIZER.transform(np.c_[x, x**2])[:, 0],
    "by_type": lambda x: x if x.dtype.kind == "i" else x + 1,
    "spline": interpolate.CubicSpline([30, 50, 60, 90], [0, 1, 3, 2]),
    "line": interpolate.interp1d([0, 50, 100], [0, 1, 3]),
    "by_row": np.arange(137.0),
    "stats": stats,
}


@pytest.fixture
def data(veteran):
    seen = pd.Timestamp("2024-01-13") + pd.to_timedelta(veteran.age * 9, "D")
    return veteran.assign(
        seen=seen,
        day=seen.dt.strftime("%Y-%m-%d"),
        arm=pd.Categorical(veteran.trt, [2, 1]),
        cell=veteran.celltype.astype(str),
    )


@pytest.mark.parametrize(
    "term",
    [
        *("by_class(age)", "cap(age)", "method(age)", "halved(age)", "age.map(cached)"),
        *("own_attribute(age)", "through_containers(age)", "decorated(age)", "imports(age)"),
        "stateful(age)",
    ],
)
def test_later_changes_to_classes_and_what_they_read_change_nothing(data, monkeypatch, term):
    settings = types.ModuleType("study_settings")
    settings.top = 60
    monkeypatch.setitem(sys.modules, "study_settings", settings)
    design, expected = design_of(term, data, SCOPE)
    for owner in (Settings, own_attribute, settings):
        monkeypatch.setattr(owner, "top", 45)
    monkeypatch.setitem(globals(), "TOP", 45)
    cached.cache_clear()
    np.testing.assert_array_equal(design.encoder.encode(data).matrix, expected)


def test_copies_of_classes_survive_pickling(data, monkeypatch):
    design, expected = design_of("cap(age) + method(karno) + diagtime.map(cached)", data, SCOPE)
    monkeypatch.setattr(Settings, "top", 45)
    encoder = pickle.loads(pickle.dumps(design.encoder))
    np.testing.assert_array_equal(encoder.encode(data).matrix, expected)


@pytest.mark.parametrize(
    "terms",
    [
        "checked(age) + assigned(age) + framed(karno) + pieces(age)",
        "stacked(age) + scaled(karno) + spline(age) + line(age)",
        "stats.boxcox(age, 0.5) + stats.yeojohnson(karno, lmbda=0.5)",
        "np.choose(trt, [0, 2, 5]) + np.maximum.reduce([age, karno]) + I(age.array)",
        "np.average(np.c_[age, karno], axis=1) + np.linalg.norm(np.c_[age, karno], axis=1)",
        "I(cell.str.extract('([aeiou])')[0]) + I(day.str.extract('-(.)', expand=False) == '1')",
        "I(cell.str.cat(day).str.len()) + age.case_when([(age > 60, karno)])",
        "I(seen.dt.isocalendar().week) + I(pd.DatetimeIndex(seen).month)",
        "arm.cat.rename_categories(['b', 'a']) + I(pd.Categorical(prior, [10, 0]).codes)",
    ],
)
def test_ordinary_code_gives_a_row_alone_its_value_from_training(data, terms):
    design, expected = design_of(terms, data, SCOPE)
    for rows in ([100], [136, 5, 5]):
        found = design.encoder.encode(data.iloc[rows]).matrix
        np.testing.assert_allclose(found, expected.iloc[rows], atol=1e-12)


def test_a_check_of_the_input_still_stops_new_rows(data):
    design, _ = design_of("checked(age)", data, SCOPE)
    with pytest.raises(ValueError, match="not an age"):
        design.encoder.encode(data.assign(age=300))


@pytest.mark.parametrize(
    ("term", "named"),
    [
        ("I(pd.Categorical(cell, categories=None).codes)", "`codes`"),
        ("I(pd.Categorical(cell, None, True).codes)", "`codes`"),
        ("I(pd.to_datetime(day, format=None).dt.month)", "`pd.to_datetime`"),
        ("I(stats.boxcox(age, None)[0])", "`boxcox`"),
        ("I(age / pd.DatetimeIndex(seen).size)", "`size`"),
        ("I(trt.astype('category').cat.rename_categories(['a', 'b']))", "rename_categories"),
        ("np.choose(trt, [0, 1, by_row])", "by position"),
        ("branches(age)", "`all`"),
        ("caught(age)", "`all`"),
        ("checked_and_used(age)", "`min`"),
        ("centred_pieces(age)", "`min`"),
        ("other_rows(age)", "choice of rows"),
        ("by_type(age)", "`dtype`"),
        ("normalized(age)", "`Normalizer`"),
        ("by_metaclass(age)", "`Registered`"),
        ("compiled(age.values)", "`compiled`"),
    ],
)
def test_what_may_depend_on_other_rows_or_change_is_refused_by_name(data, term, named):
    design, _ = design_of(term, data, SCOPE)
    with pytest.raises(ValueError, match=f"{named}.*Compute it as a column"):
        design.encoder.encode(data)


@pytest.mark.parametrize(
    "objects",
    ["k.astype('O')", "k.to_numpy(dtype='O')", "k.map(str)", "k.where(k > 1, other=10**30)"],
)
def test_a_file_may_not_raise_python_objects_to_a_power(objects):
    assert "unbounded" in forbidden_part(expression(f"np.power({objects}, 9**9)", ["k"], {}))
