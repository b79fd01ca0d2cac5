import datetime
import decimal
import os
import pickle
import zipfile

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox import LoadError
from jaxcox.saving.objects import Reader, Writer
from tests.saving.examples import MODELS, NEW, cohort
from tests.support import HERE


@pytest.fixture
def saved(tmp_path):
    jaxcox.fit("Surv(time, event) ~ I(x1 * 2)", cohort()).save(tmp_path / "model")
    return tmp_path / "model"


def edit(path, old, new):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    assert old.encode() in entries["model.json"]
    entries["model.json"] = entries["model.json"].replace(old.encode(), new.encode())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in entries.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("share", [0, 0.01, 0.5, 0.99])
def test_a_truncated_file_is_named_so(saved, share):
    os.truncate(saved, int(share * saved.stat().st_size))
    with pytest.raises(LoadError, match="truncated or damaged"):
        jaxcox.load(saved)


def test_foreign_and_newer_files_are_named_so(saved, tmp_path):
    (tmp_path / "pickle").write_bytes(pickle.dumps([1]))
    np.savez(tmp_path / "other.npz", x=np.ones(3))
    for name in ("pickle", "other.npz"):
        with pytest.raises(LoadError, match="not a jaxcox model"):
            jaxcox.load(tmp_path / name)
    edit(saved, '"version": 1', '"version": 99')
    with pytest.raises(LoadError, match="Upgrade jaxcox"):
        jaxcox.load(saved)


@pytest.mark.parametrize(
    "source",
    [
        "I(open('x', 'w'))",
        "I(x1.to_csv('x'))",
        "I(x1.apply('to_csv'))",
        "I(x1.map(print))",
        "I(x1.__class__)",
        "I(np.load('x'))",
        "I(pd.read_pickle('x'))",
        "I([x1 for x1 in x1])",
    ],
)
def test_a_formula_with_unknown_code_is_not_loaded(saved, source):
    edit(saved, '"source": "I(x1 * 2)"', f'"source": "{source}"')
    with pytest.raises(LoadError, match="not allowed"):
        jaxcox.load(saved)


def test_a_failure_leaves_the_old_file(saved, monkeypatch):
    before = saved.read_bytes()
    unsavable = jaxcox.fit("Surv(time, event) ~ x1.apply(np.sin)", cohort())
    with pytest.raises(ValueError, match=r"may not hold `\.apply`"):
        unsavable.save(saved)

    def full(_):
        raise OSError("No space left")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        MODELS["ridge"](cohort()).save(saved)
    assert saved.read_bytes() == before
    assert list(saved.parent.iterdir()) == [saved]


def test_own_functions_are_passed_and_settings_are_kept(saved):
    def soft(x):
        return np.tanh(x)

    cutoff, knots = 0.5, np.array([-0.5, 0.5])  # noqa: F841
    fit = jaxcox.fit(
        "Surv(time, event) ~ soft(x1) + I(x1 > cutoff) + ns(x2, knots=knots)", cohort()
    )
    fit.save(saved)
    with pytest.raises(LoadError, match=r"functions=.'soft': soft"):
        jaxcox.load(saved)
    assert jaxcox.load(saved, functions={"soft": soft}).predict(NEW).equals(fit.predict(NEW))


@pytest.mark.parametrize(
    "terms",
    [
        "bs(x1, df=4) + poly(x2, 2)",
        "cr(x1, df=3) + center(x2) * C(arm, Sum)",
        "cut(x1, 3) + relevel(arm, 'b') + offset(x2 / 10)",
        "I(x1 - x1.mean()) + np.exp(x2) + I(arm.isin(['a'])) + strata(stratum, arm == 'b')",
        "factor(stratum, labels=c('low', 'high')) + C(arm, contr.treatment('c')):x1",
    ],
)
def test_transforms_keep_their_state(saved, terms):
    fit = jaxcox.fit(f"Surv(time, event) ~ {terms}", cohort())
    fit.save(saved)
    assert jaxcox.load(saved).survival(NEW).estimate.equals(fit.survival(NEW).estimate)


def test_a_network_or_classifier_must_be_the_right_one():
    folder = HERE / "saved" / "version_1"
    wider = eqx.nn.Linear(3, "scalar", key=jax.random.key(0))
    for name, given, message in (
        ("own_network", {}, "your Linear"),
        ("own_network", {"model": wider}, "shapes"),
        ("classifier", {}, "fitted LogisticRegression"),
        ("cox", {"model": wider}, "takes no `model=`"),
    ):
        with pytest.raises(LoadError, match=message):
            jaxcox.load(folder / f"{name}.jaxcox", **given)


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(2, 9, 3, name=("a", 1)),
        pd.Index(["é", 1, 2.5, None, b"x", (1, 2), np.int8(3), pd.NaT], object),
        pd.Index([datetime.date(2020, 1, 2), decimal.Decimal("1.10")]),
        pd.Index(["a", None], "string"),
        pd.Index([1, None], "Int64"),
        pd.Index([2**63], "uint64"),
        pd.Index([True, False]),
        pd.CategoricalIndex(pd.cut([1, 5], [0, 2, 6])),
        pd.MultiIndex.from_product([["a", "b"], pd.period_range("2020-01", periods=2, freq="M")]),
        pd.DatetimeIndex(["2020-03-28", "2020-03-30"], tz="Europe/Paris"),
        pd.DatetimeIndex(["2020-01-01 00:00+02:00"]),
        pd.interval_range(pd.Timestamp("2020-01-01"), periods=2),
        pd.to_timedelta([1, 2], "D"),
    ],
    ids=lambda index: str(index.dtype),
)
def test_labels_of_any_type_come_back(index):
    writer = Writer(True)
    found = Reader(writer.arrays.__getitem__, {}, {}).value(writer.plain(index))
    pd.testing.assert_index_equal(found, index, exact=True)


def test_an_array_in_the_formula_with_a_value_a_row_is_not_saved(tmp_path):
    data = cohort()
    private = data.x2.to_numpy() + 3
    fit = jaxcox.fit("Surv(time, event) ~ I(x1 * private)", data)
    fit.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        assert not any(private.tobytes() in archive.read(name) for name in archive.namelist())
    loaded = jaxcox.load(tmp_path / "model")
    assert str(loaded) == str(fit)
    with pytest.raises(ValueError, match="depends on the other rows"):
        loaded.predict(data)
