"""Every way to store the same values gives the same design; doubtful text is refused."""

import decimal
import io

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jaxcox import Surv
from tests.data.support import design_of, with_cell

MODEL = "Surv(time, dead) ~ karno + celltype + C(trt) + old + I(age * age) + strata(prior)"
FORMS = {
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "object": lambda d: d.astype(object),
    "categorical": lambda d: d.astype(dict.fromkeys(["celltype", "trt", "time"], "category")),
    "narrow": lambda d: d.astype({"age": "int8", "karno": "float16", "time": "float32"}),
    "sparse": lambda d: d.astype({"prior": pd.SparseDtype(int, 0)}),
    "decimal": lambda d: d.assign(karno=d.karno.map(decimal.Decimal)),
    "polars": lambda d: pl.from_pandas(d.convert_dtypes()),
    "polars categorical": lambda d: pl.from_pandas(d).cast({"celltype": pl.Categorical}),
    "pyarrow table": pa.table,
    "pyarrow batch": pa.RecordBatch.from_pandas,
    "dict": lambda d: d.to_dict("list"),
    "records": lambda d: d.to_records(index=False),
    "csv": lambda d: pd.read_csv(io.StringIO(d.to_csv(index=False))),
    "timedelta": lambda d: d.assign(time=pd.to_timedelta(d.time, unit="D")),
}


@pytest.mark.parametrize("gaps", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_forms_give_one_design(veteran, form, gaps):
    data = veteran.assign(dead=veteran.status == 1, old=veteran.age > 60)
    if gaps:
        for row, name in enumerate(["dead", "old", "celltype", "trt", "karno", "time"]):
            data[name] = data[name].mask(data.index == row)
    (plain, expected), (other, found) = design_of(MODEL, data), design_of(MODEL, FORMS[form](data))
    pd.testing.assert_frame_equal(found, expected)
    assert len(found) == 137 - 6 * gaps
    assert other.dropped == plain.dropped
    assert other.follow_up.in_days == (form == "timedelta")
    np.testing.assert_array_equal(other.follow_up.time, plain.follow_up.time)
    np.testing.assert_array_equal(other.follow_up.event, plain.follow_up.event)
    np.testing.assert_array_equal(other.strata, plain.strata)


@pytest.mark.parametrize(
    "form", [np.ndarray.tolist, np.asfortranarray, jnp.asarray, pd.DataFrame, np.ma.array]
)
def test_forms_of_a_matrix(veteran, form):
    X = veteran[["karno", "age"]].to_numpy()
    outcome = Surv(veteran.time.tolist(), jnp.asarray(veteran.status.to_numpy()))
    np.testing.assert_array_equal(design_of(outcome, form(X))[1], X)


@pytest.mark.parametrize("dtype", [">i4", ">f8"])
def test_big_endian_times(dtype):
    time, event = np.arange(40_000) % 7, np.ones(40_000, bool)
    design, _ = design_of(Surv((time + 1).astype(dtype), event), time[:, None] % 2)
    np.testing.assert_array_equal(design.follow_up.time_rank, time)


def test_a_categorical_keeps_its_order_and_loses_unused_levels(veteran):
    levels = ["unused", "squamous", "large", "adeno", "smallcell"]
    expected = [f"celltype[T.{level}]" for level in levels[2:]]
    for data in (
        veteran.astype({"celltype": pd.CategoricalDtype(levels)}),
        pl.from_pandas(veteran).cast({"celltype": pl.Enum(levels)}),
    ):
        assert list(design_of("celltype", data)[1]) == expected


LIBRARIES = [
    pd.DataFrame,
    pl.from_pandas,
    pa.table,
    lambda d: pa.table(d).to_pandas(types_mapper=pd.ArrowDtype),
    lambda d: {name: pa.array(d[name]) for name in d},
]


@pytest.mark.parametrize("form", [*LIBRARIES, lambda d: d.to_dict("list")])
@pytest.mark.parametrize(("dtype", "base"), [("Int64", 2**60), ("UInt64", 2**63)])
def test_large_integers_stay_apart_beside_a_null(veteran, form, dtype, base):
    site = pd.array([None, *(base + row % 5 for row in range(1, 137))], dtype)
    data, expected = form(veteran.assign(site=site)), np.arange(1, 137) % 5
    np.testing.assert_array_equal(design_of("age + strata(site)", data)[0].strata, expected)
    design, _ = design_of("age", veteran, cluster=data["site"])
    np.testing.assert_array_equal(design.cluster.labels[design.cluster.codes] - base, expected)


@pytest.mark.parametrize("form", LIBRARIES)
def test_zones_and_orders_reach_the_formula(veteran, form):
    grade = pd.cut(veteran.karno, [0, 59, 79, 100], labels=["low", "mid", "high"])
    seen = pd.Timestamp("2024-03-05", tz="America/New_York") + pd.to_timedelta(veteran.age, "h")
    data = form(veteran.assign(grade=grade, seen=seen))
    if isinstance(data, pl.DataFrame):
        data = data.cast({"grade": pl.Enum(list(grade.cat.categories))})
    found = design_of("I(grade >= 'mid') + I(seen.dt.hour)", data)[1]
    np.testing.assert_array_equal(found.T, [veteran.karno >= 60, veteran.age % 24])


def test_an_arrow_table_keeps_its_pandas_index_out_of_the_columns(veteran):
    data = veteran[["time", "status", "age"]].iloc[[5, 1, 3, 8]]
    design, found = design_of(".", pa.table(data))
    assert (list(found), list(design.index)) == (["age"], [5, 1, 3, 8])


@pytest.mark.parametrize("text", ["n/a", " 12", "1,5", "1 200", "<5", "#DIV/0!", "12%"])
@pytest.mark.parametrize("term", ["karno", "log(karno)", "I(karno > 50)", "I(karno == 60)"])
def test_numbers_as_text(veteran, text, term):
    with pytest.raises(ValueError, match="`karno` holds numbers stored as text"):
        design_of(term, with_cell(veteran, "karno", text))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_decimal_commas_never_become_dummies(veteran, dtype):
    dose = (veteran.age / 10).astype(str).str.replace(".", ",").astype(dtype)
    with pytest.raises(ValueError, match=r"`dose`.*,.*decimal=.*C\(dose\)"):
        design_of("dose", veteran.assign(dose=dose))
    assert design_of("C(dose)", veteran.assign(dose=dose))[1].shape[1] == dose.nunique() - 1


@pytest.mark.parametrize("text", ["Adeno", "adeno ", "adeno\xa0", "\uff41deno", "adeno\u200b"])
@pytest.mark.parametrize("term", ["celltype", "strata(celltype)", "I(celltype == 'adeno')"])
def test_levels_that_differ_by_case_or_spaces(veteran, text, term):
    data = with_cell(veteran, "celltype", text)
    with pytest.raises(ValueError, match=r"`celltype`.*only by case or spaces"):
        design_of(term, data)
    assert design_of("C(celltype)", data)[1].shape[1] == 4


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b", "n/a"], "'n/a'.*missing"),
        ([f"P-{i}-x" for i in range(137)], "like an identifier"),
        (["2020-01-31", "2020-02-01"], "dates stored as text"),
        (pd.date_range("2020", periods=2), "holds dates. Subtract"),
        (pd.date_range("2020", periods=2, tz="CET"), "holds dates. Subtract"),
        ([1.0, np.inf], "infinite in 68 rows"),
        ([1j, 2], "complex"),
        ([[1], [2, 3]], "one value a row"),
        ([None], "No rows are left"),
    ],
)
def test_unusable_columns(veteran, values, message):
    x = pd.Series(values).take(np.arange(137) % len(values)).reset_index(drop=True)
    with pytest.raises(ValueError, match=message) as error:
        design_of("x", veteran.assign(x=x))
    assert "`x`" in str(error.value) or "x: 137" in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time;status;x\n1;1;2", "sep="),
        ("Report,,\ntime,status,x\n1,1,2", "skiprows="),
        ("Time,status,x\n1,1,2", "Did you mean 'Time'"),
        ("time, status, x\n1,1,2", "Did you mean ' status'"),
        ("time,status,x\n", "empty"),
    ],
)
def test_files_read_wrongly(text, message):
    with pytest.raises(ValueError, match=message):
        design_of("x", pd.read_csv(io.StringIO(text)))


def test_what_is_no_frame(veteran):
    with pytest.raises(TypeError, match="collect"):
        design_of("age", pl.from_pandas(veteran).lazy())
    with pytest.raises(TypeError, match="Read a file with pandas first"):
        design_of("age", "veteran.csv")
    with pytest.raises(ValueError, match="2 columns are named `age`"):
        design_of("age", veteran.rename(columns={"karno": "age"}))
