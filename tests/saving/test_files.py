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
    edit(saved, '"version": 2', '"version": 99')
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
        "I(x1 + 9**9**9)",
        "I(x1.mean() + c(9)[0] ** I(9**9))",
        "I(x1 + (1 << 10**10))",
        "I(x1 == 'a' * 10**10)",
        "I(x1 == '%9999999999d' % 1)",
        "I(x1.isin([0] * 10**10))",
        "I(x1.astype(str) * 10**10)",
        "I(x1.astype('U999999999'))",
        "I(x1 + np.power(10**30, 10**9))",
        "I(x1 + np.array(9, dtype='O') ** 10**9)",
        "I(x1.values[:, None] - x1.values)",
        "I(x1 == 'aa'" + ".replace('a', 'aaaa')" * 20 + ")",
        "I(x1.astype(str)" + ".str.replace(repl='1111', pat='1')" * 20 + ")",
        "I(x1.astype(str)" + ".replace({'.': '1111'}, regex=True)" * 20 + ")",
        "I(x1.astype(str).str.contains('(1|11)+x'))",
        "I(x1.astype(str).str.contains('(.+)+x'))",
        "ns(x1, df=10**9)",
        "bs(x1, degree=4000)",
        "poly(x1, 10**9)",
        "pspline(x1, size=10**9)",
        "cut(x1, 10**9)",
        "pd.cut(x1, 10**9)",
        "round(x1, 10**9)",
    ],
)
def test_a_formula_with_unknown_code_or_unbounded_work_is_not_loaded(saved, source):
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
        return np.tanh(x.astype(np.dtype(float)))  # a dtype that a formula in a file may not name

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
        "I(arm.str.replace('a', 'alpha').str.replace('b', 'beta').str.replace('c', 'gamma'))",
        "arm.str.contains('^(?:a|b)+x?y?z*$') + I(np.column_stack([x1, x2]) * [1, 2])",
        "cut(x1, 3) + relevel(arm, 'b') + offset(x2 / 10)",
        "I(x1 - x1.mean()) + np.exp(x2) + I(arm.isin(['a'])) + strata(stratum, arm == 'b')",
        "I(arm.map({'a': 1, 'b': 2, 'c': 4}) * x1**2 * 10**3) + I((arm == 'a') * x2 % 2)",
        "ns(x1, knots=np.round(quantile(x1, [0.3, 0.6]), 1)) + I(x2 - x2[arm == 'a'].median())",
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


def content(path):
    with zipfile.ZipFile(path) as archive:
        return b"".join(archive.read(name) for name in archive.namelist())


@pytest.mark.parametrize(
    "model",
    [
        "Surv(time, event) ~ I(x1 * private)",
        "Surv(time + private, event) ~ x1",
        "Surv(time, event) ~ I(x1 - private.mean())",
        "Surv(time, event) ~ I(x1 - abs(secret[x1 > -1]).mean())",
    ],
)
def test_a_file_holds_no_column_that_the_formula_used(tmp_path, model):
    data = cohort()
    private = data.x2.to_numpy() + 9
    fit = jaxcox.fit(model, data.assign(secret=private))
    fit.save(tmp_path / "model")
    held = content(tmp_path / "model")
    assert not any(value.tobytes() in held for value in private)
    loaded, new = jaxcox.load(tmp_path / "model"), NEW.assign(secret=1)
    assert str(loaded) == str(fit)
    if "* private" in model:
        with pytest.raises(ValueError, match="depends on the other rows"):
            loaded.predict(new)
    else:
        assert loaded.predict(new).equals(fit.predict(new))


@pytest.mark.parametrize(
    ("term", "named"),
    [("id.map(scores)", "scores"), ("id.isin(np.asarray(id[x1 > 1]))", "np.asarray")],
)
def test_a_term_that_needs_single_rows_is_saved_only_with_the_data(tmp_path, term, named):
    data = cohort()
    scores = data.x2.to_dict()  # noqa: F841
    fit = jaxcox.fit(f"Surv(time, event) ~ {term}", data)
    with pytest.raises(ValueError, match=f"needs `{named}.*include_data=True"):
        fit.save(tmp_path / "model")
    fit.save(tmp_path / "model", include_data=True)
    assert jaxcox.load(tmp_path / "model").predict(data).equals(fit.predict(data))


@pytest.mark.parametrize("model", [jaxcox.fit, jaxcox.kaplan_meier])
def test_notes_in_a_file_name_no_row(tmp_path, model):
    data = cohort().assign(entry=0.0).rename(index="patient ({}).".format)
    data.loc["patient (7).", "entry"] = 99
    with pytest.warns(jaxcox.DataWarning, match="patient"):
        fit = model("Surv(time - entry, event) ~ stratum", data)
    fit.save(tmp_path / "model")
    assert b"patient" not in content(tmp_path / "model")
    assert "negative in 1 row. Check" in jaxcox.load(tmp_path / "model").notes[0]


def test_zones_and_orders_are_kept(saved):
    data = cohort().astype({"arm": pd.CategoricalDtype(["c", "a", "b"], ordered=True)})
    data["seen"] = pd.date_range("2024", periods=len(data), freq="h", tz="Asia/Tokyo")
    fit = jaxcox.fit("Surv(time, event) ~ I(arm >= 'a') + I(seen.dt.hour)", data)
    fit.save(saved)
    new = data.assign(arm=data.arm.astype(str), seen=data.seen.dt.tz_convert("UTC"))
    np.testing.assert_allclose(jaxcox.load(saved).predict(new), fit.predict(), atol=1e-12)
