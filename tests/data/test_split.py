import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxcox


@pytest.fixture
def rows():
    columns = {"start": [0, 5, 10], "stop": [10, 40, 30], "event": [1, 1, 0]}
    return pd.DataFrame(columns | {"claim_time": [np.nan, 8, -15]}, index=[3, 3, 1])


def pieces(rows, band):
    return rows[["start", "stop", "event", band]].to_numpy().tolist()


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas])
@pytest.mark.parametrize("cuts", [[30, 10, 10], pd.to_timedelta([10, 30], unit="D")])
def test_bands_of_time(rows, form, cuts):
    before = rows.copy()
    assert pieces(jaxcox.split(form(rows), cuts), "band") == [
        [0, 10, 1, "up to 10"],
        [5, 10, 0, "up to 10"],
        [10, 30, 0, "10 to 30"],
        [30, 40, 1, "over 30"],
        [10, 30, 0, "10 to 30"],
    ]
    pd.testing.assert_frame_equal(rows, before)


def test_bands_of_time_since(rows):
    assert pieces(jaxcox.split(rows, 30, since="claim_time"), "claim_band") == [
        [0, 10, 1, "before"],
        [5, 8, 0, "before"],
        [8, 38, 0, "0 to 30"],
        [38, 40, 1, "over 30"],
        [10, 15, 0, "0 to 30"],
        [15, 30, 0, "over 30"],
    ]


def test_an_event_name_stands_for_its_time(rows):
    rows = rows.assign(claim=[0, 1, 1], claim_count=[0, 1, 1])
    by_name, by_time = (jaxcox.split(rows, 30, since) for since in ("claim", "claim_time"))
    pd.testing.assert_frame_equal(by_name, by_time)


def test_round_off_makes_no_sliver():
    rows = pd.DataFrame({"start": [0.1, 0.3], "stop": [0.1 + 0.2, 1], "event": 1, "at": 0.1})
    assert pieces(jaxcox.split(rows, 0.3), "band") == [
        [0.1, 0.1 + 0.2, 1, "up to 0.3"],
        [0.3, 1, 1, "over 0.3"],
    ]
    assert jaxcox.split(rows, 0.2, "at").at_band.tolist() == ["0 to 0.2", "over 0.2"]


@pytest.mark.parametrize(("data", "cut"), [("f4", "f8"), ("f8", "f4"), ("f4", "f4")])
def test_cuts_meet_float32_times(data, cut):
    rows = pd.DataFrame({"stop": np.array([0.1, 0.7, 1], data), "event": 1})
    found = jaxcox.split(rows, np.array([0.1, 0.7], cut), start=0)
    assert found.stop.dtype == data
    assert found.stop.tolist() == rows.stop[[0, 0, 1, 0, 1, 2]].tolist()
    assert found.band.cat.codes.tolist() == [0, 0, 1, 0, 1, 2]
    since = jaxcox.split(rows.assign(at=rows.stop[0]), np.array([0.6], cut), "at", start=0)
    assert since.stop.tolist() == found.stop.tolist()


@pytest.mark.parametrize(
    ("status", "censored", "expected"),
    [
        ([True, True, False], None, [True, False, True, False]),
        (pd.array([1, 2, None]), 0, [1, 0, 2, pd.NA]),
        ([2, 3, 0], None, [2, 0, 3, 0]),
        ([1, 2, 1], 1, [1, 1, 2, 1]),
        (["a", " ", "none"], "none", ["a", " ", " ", "none"]),
        (["a", "b", "none"], "none", ["a", "none", "b", "none"]),
        (pd.Categorical(["a", "b", "b"]), "none", ["a", "none", "b", "b"]),
    ],
)
def test_outcomes_keep_their_type(rows, status, censored, expected):
    rows["event"] = status
    event = jaxcox.split(rows, 35, censored=censored).event
    assert event.tolist() == expected
    assert event.dtype.name == rows.event.dtype.name


def test_a_row_without_times_stays_whole(rows):
    result = jaxcox.split(rows.assign(stop=[10, np.nan, 30]), 20)
    assert result.band.isna().tolist() == [False, True, False, False]


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"event": list("aab")}, {}, "censored="),
        ({"event": [1, 2, 1]}, {}, "holds 1, 2.*censored="),
        ({"event": [1, 2, 1]}, {"censored": "1"}, "another type"),
        ({"start": 20}, {}, "later than `stop` in 1 row"),
        ({"band": 1}, {}, "name="),
        ({"on": pd.Timestamp("2020-01-01")}, {"since": "on"}, "`on` holds dates"),
        ({}, {"since": "claim_time", "cuts": [-1]}, "negative cut"),
        ({}, {"cuts": [1, np.nan]}, "missing"),
        ({}, {"cuts": []}, "empty"),
        ({}, {"start": 0}, "have a column `start`"),
    ],
)
def test_refusals(rows, columns, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcox.split(rows.assign(**columns), **{"cuts": [20]} | options)
