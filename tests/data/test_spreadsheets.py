"""Frames as CSV and Excel files give them: the clean design, or a message that names the cause."""

import io

import pandas as pd
import pytest

from jaxcox import Surv
from tests.data.support import design_of, with_cell

ORIGIN = pd.Timestamp("2015-01-01")


def through_csv(data, written="utf-8", index=False, **options):
    return pd.read_csv(io.BytesIO(data.to_csv(index=index).encode(written)), **options)


def with_dates(data, write):
    entry = ORIGIN + pd.to_timedelta(data.age * 9, "D")
    return data.assign(entry=write(entry), exit=write(entry + pd.to_timedelta(data.time, "D")))


def serial(dates):
    return (dates - pd.Timestamp("1899-12-30")).dt.days


@pytest.mark.parametrize("kind", ["sum", "mean"])
@pytest.mark.parametrize("place", ["first", "last", "before a note"])
def test_a_line_of_totals_is_refused(veteran, kind, place):
    data = veteran.assign(karno=veteran.karno.mask(veteran.index == 5))
    line = data[["time", "status", "karno"]].agg([kind])
    note = pd.DataFrame({"celltype": ["Source: registry"]})
    parts = {"first": [line, data], "last": [data, line], "before a note": [data, line, note]}
    with pytest.raises(ValueError, match=f"{kind} of the other rows in 'time', 'status', 'karno'"):
        design_of("Surv(time, status == 1) ~ karno", through_csv(pd.concat(parts[place])))


def test_regular_rows_are_not_totals():
    doubling = pd.DataFrame({"time": 2.0 ** pd.RangeIndex(40), "status": 1, "x": range(40)})
    centred = pd.DataFrame({"time": [*range(21), 10], "status": 1, "x": [*range(21), 10]})
    for data in (doubling, centred):
        assert design_of("x", data)[0].n == len(data)


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        (lambda d: through_csv(d, "utf-8-sig", encoding="latin-1"), "trt", "byte-order mark"),
        (lambda d: through_csv(d, index=True), ".", "`Unnamed: 0` had no header"),
        (lambda d: d.set_index("age"), "age", "reset_index"),
        (lambda d: d.rename(columns={"age": "mg/kg"}), "mg/kg", "'mg/kg' in backticks"),
        (lambda d: d.rename(columns={"age": 2020}), "trt + 2020", "'2020' in backticks"),
        (lambda d: d.assign(age="USD " + d.age.astype(str)), "age", "numbers stored as text"),
        (lambda d: d.assign(age="₹" + d.age.astype(str)), "age", "numbers stored as text"),
        (lambda d: pd.concat([d, pd.DataFrame({"time": ["Total"]})]), "age", "numbers: 'Total'"),
        (lambda d: with_cell(d, "celltype", "#REF!"), "celltype", "mark for a missing"),
        (lambda d: with_cell(d, "celltype", "-"), "celltype", "mark for a missing"),
        (lambda d: with_cell(d, "trt", "2"), "C(trt)", "both '2' and 2"),
        (lambda d: with_cell(d, "status", 99), "age", "Correct 99"),
        (lambda d: with_cell(d.astype({"status": str}), "status", "?"), "age", r"Correct '\?'"),
        (lambda d: d.assign(time=d.time.astype(str) + ":30:00"), "age", "to_timedelta"),
        (lambda d: d, "Surv(time, celltype != 0) ~ age", "but is compared with 0"),
    ],
)
def test_the_cause_is_named(veteran, change, model, message):
    with pytest.raises(ValueError, match=message):
        design_of(model, change(veteran))


def test_commas_at_the_ends_of_lines_are_named(veteran):
    def read(columns, **options):
        header, lines = (
            veteran.assign(new=veteran.trt - 1)[columns].to_csv(index=False).split("\n", 1)
        )
        return pd.read_csv(io.StringIO(f"{header}\n" + lines.replace("\n", ",\n")), **options)

    with pytest.raises(ValueError, match="index_col=False"):
        design_of("karno", read(["time", "status", "karno", "age"]))
    plausible = ["time", "status", "new", "karno", "age", "prior"]
    assert "end in a comma" in design_of("karno", read(plausible))[0].dropped[0]
    assert not design_of("karno", read(plausible, index_col=False))[0].dropped
    assert not design_of("karno", veteran.reset_index(drop=True).assign(note=None))[0].dropped


def test_signs_and_named_row_numbers_are_accepted(veteran):
    data = through_csv(veteran.assign(er=veteran.trt.map({1: "-", 2: "+"})), index=True)
    assert list(design_of("er + `Unnamed: 0`", data)[1]) == ["er[T.-]", "Unnamed: 0"]


def test_whole_workbooks_and_unnamed_columns_are_refused(veteran):
    with pytest.raises(TypeError, match="several tables: 'a', 'b'"):
        design_of("age", {"a": veteran, "b": veteran})
    with pytest.raises(ValueError, match="no header"):
        design_of(Surv(veteran.time, veteran.status), through_csv(veteran[["age"]], index=True))


@pytest.mark.parametrize("other", [True, 1, "Y"])
def test_one_answer_in_two_spellings_is_refused(veteran, other):
    data = with_cell(veteran.assign(dead=veteran.status.map({0: "no", 1: "yes"})), "dead", other)
    with pytest.raises(ValueError, match="one answer in several ways"):
        design_of("Surv(time, dead == 'yes') ~ age", data)


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%B %d, %Y", "%d %b %Y", "%d%b%Y", "%Y-%m", "%Y%m%d"])
def test_dates_in_text_or_digits_are_refused(veteran, form):
    data = through_csv(with_dates(veteran, lambda dates: dates.dt.strftime(form)))
    with pytest.raises(ValueError, match="`exit` holds dates"):
        design_of("Surv(exit - entry, status) ~ karno", data)


def test_serial_dates(veteran):
    data = with_dates(veteran, serial)
    design, _ = design_of("Surv(exit - entry, status) ~ karno", data)
    assert list(design.follow_up.time) == list(veteran.time)
    assert not design.dropped
    assert not design_of("Surv(entry, exit, status) ~ karno", data)[0].dropped
    assert "serial dates" in design_of("Surv(exit, status) ~ karno", data)[0].dropped[0]
    blank = design_of("Surv(exit - entry, status) ~ karno", with_cell(data, "exit", 0))[0]
    assert "negative in 1 row (index 3)" in blank.dropped[0]
    with pytest.raises(ValueError, match="`exit` holds numbers, `entry` holds dates"):
        design_of("Surv(exit - entry, status) ~ karno", data.assign(entry=ORIGIN))


def test_a_repeated_header_is_pointed_out(veteran):
    data = through_csv(veteran.rename(columns={"karno": "age"}))
    assert "not 'age.1'" in design_of("age", data)[0].dropped[0]
    assert not design_of("age + age.1", data)[0].dropped


def test_a_word_that_never_occurs_is_pointed_out(veteran):
    data = veteran.assign(state=veteran.status.map({0: "censored", 1: "dead"}))
    design, _ = design_of("Surv(time, state != 'cens') ~ I(celltype > 'm')", data)
    assert design.dropped == ["`state != 'cens'` looks for 'cens', which `state` never holds."]
