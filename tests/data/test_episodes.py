import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jaxcox
from tests.support import reference, survival_table

R = reference("episodes")
ROLES = {"id": "policy", "start": "bought", "end": "cancelled", "censor_at": "2020-04-10"}


def quietly(*args, **options):
    with warnings.catch_warnings(action="ignore", category=jaxcox.DataWarning):
        return jaxcox.episodes(*args, **options)


def assert_sums(rows, expected):
    rows = rows.rename(columns={"start": "tstart", "stop": "tstop", "event": "death"})
    assert len(rows) == expected["rows"]
    weight = (rows.id % 97 + 1) * (rows.tstop - rows.tstart)
    for name in expected.keys() - {"rows"}:
        x = rows[name].cat.codes if name.endswith("band") else rows[name]
        sums = [x.isna().sum(), x.sum(), (x * weight).sum()]
        np.testing.assert_allclose(sums, expected[name], rtol=1e-12, err_msg=name)


def nafld(**tables):
    subjects = survival_table("nafld1")[["id", "age", "male", "futime", "status"]]
    return quietly(subjects, id="id", start=0, end="futime", event="status", date="days", **tables)


@pytest.fixture(scope="module")
def merged():
    events, tests = survival_table("nafld3"), survival_table("nafld2")
    return nafld(
        events={name: events[events.event == name] for name in ("diabetes", "MI")},
        values={"sbp": tests[tests.test == "sbp"].drop(columns="test")},
    )


@pytest.fixture
def policies():
    return pd.DataFrame(
        {
            "policy": ["b", "a", "c"],
            "bought": pd.to_datetime(["2020-01-01", "2020-02-01", "2020-03-01"]),
            "cancelled": pd.to_datetime(["2020-01-31", None, "2020-04-10"]),
            "premium": [10, 20, 30],
        },
        index=[7, 7, 2],
    )


@pytest.fixture
def claims():
    dates = ["2020-02-11", "2020-01-11", "2020-02-11", "2020-02-21"]
    return pd.DataFrame({"policy": list("abaa"), "on": pd.to_datetime(dates), "paid": [1, 2, 3, 4]})


def test_equals_tmerge(merged):
    assert_sums(merged, R["merged"])
    for name, theirs in R["counts"].items():
        ours = merged.attrs["report"][name]
        assert ours["before_start"] == theirs["early"]
        assert ours["first_day"] == theirs["leading"]
        assert ours["within"] == theirs["within"] + theirs["boundary"]
        assert ours["last_day"] == theirs["trailing"]
        assert ours["after_end"] == theirs["late"]
        assert ours["same_day"] == theirs["tied"]


def test_fit_of_the_rows_equals_r(merged):
    fit = jaxcox.fit("Surv(start, stop, event) ~ age + male + diabetes + MI_count", merged, id="id")
    np.testing.assert_allclose((fit.coef - R["fit"]["coef"]) / fit.se, 0, atol=1e-6)
    np.testing.assert_allclose(fit.se, R["fit"]["se"], rtol=1e-6)


def test_split_equals_survsplit(merged):
    assert_sums(jaxcox.split(merged, [365, 1000, 3000]), R["bands"])


def test_split_since_equals_tmerge_of_shifted_dates():
    first = survival_table("nafld3").query("event == 'stroke'").groupby("id").days.min()
    rows = nafld(events={"stroke": first.reset_index()})
    assert_sums(jaxcox.split(rows, [30, 365], since="stroke_time"), R["since"])


def test_rows_by_hand(policies, claims):
    before = policies.copy(), claims.copy()
    with pytest.warns(jaxcox.DataWarning, match="`claim`: 1 on the same day"):
        rows = jaxcox.episodes(policies, **ROLES, events={"claim": claims})
    assert rows.drop(columns="bought").fillna(-1).to_dict("list") == {
        "policy": list("bbaaac"),
        "start": [0, 10, 0, 10, 20, 0],
        "stop": [10, 30, 10, 20, 69, 40],
        "event": [0, 1, 0, 0, 0, 1],
        "premium": [10, 10, 20, 20, 20, 30],
        "claim": [0, 1, 0, 1, 1, 0],
        "claim_count": [0, 1, 0, 2, 3, 0],
        "claim_time": [-1, 10, -1, 10, 20, -1],
    }
    rows.iloc[:, 1:4] = 0
    rows.loc[:, "premium"] = 0
    pd.testing.assert_frame_equal(policies, before[0])
    pd.testing.assert_frame_equal(claims, before[1])


def test_edges_are_counted_and_never_look_ahead(policies):
    dates = ["2019-12-25", "2020-01-01", "2020-01-31", "2020-02-05", None, "2020-01-05"]
    claims = pd.DataFrame({"policy": list("bbbbbz"), "on": dates})
    words = "1 before.*1 on its first day.*1 on its last day.*1 after.*1 of no subject.*1 without"
    with pytest.warns(jaxcox.DataWarning, match=words) as caught:
        rows = jaxcox.episodes(policies, **ROLES, events={"claim": claims})
    assert len(caught) == 1
    assert rows.claim_count.tolist() == [2, 0, 0]
    assert rows.claim_time[0] == 0


def test_values_carry_forward_from_the_initial_one(policies):
    changes = pd.DataFrame(
        {
            "policy": list("aaaa"),
            "on": ["2020-02-21", "2020-02-11", "2020-02-11", "2020-04-10"],
            "premium": [np.nan, 21, 22, 99],
            "plan": pd.Categorical(["gold", None, None, "none"]),
        }
    )
    rows = quietly(policies, **ROLES, values=changes).query("policy == 'a'")
    assert rows.start.tolist() == [0, 10, 20]
    assert rows.premium.tolist() == [20, 22, 22]
    assert rows.plan.cat.codes.tolist() == [-1, -1, 0]


def test_late_entry_and_an_end_after_the_extract(policies, claims):
    roles = ROLES | {"censor_at": "2020-04-09", "entry": datetime.date(2020, 2, 15)}
    with pytest.warns(jaxcox.DataWarning, match="1 subject dropped.*1 event.*1 subject censored"):
        rows = jaxcox.episodes(policies, **roles, events={"claim": claims})
    found = rows[["start", "stop", "event", "claim_count"]].to_numpy().tolist()
    assert found == [[14, 20, 0, 2], [20, 68, 0, 3], [0, 39, 0, 0]]


def dated(table, convert):
    return table.apply(lambda x: convert(x) if x.dtype.kind == "M" else x)


@pytest.mark.parametrize(
    "form",
    [
        lambda table: dated(table, lambda x: x.dt.strftime("%Y-%m-%d")),
        lambda table: dated(table, lambda x: x.dt.strftime("%Y-%m-%d").fillna("")),
        lambda table: dated(table, lambda x: x.dt.date),
        lambda table: dated(table, lambda x: x.astype("datetime64[s]")),
        lambda table: table.convert_dtypes(dtype_backend="pyarrow"),
        lambda table: table.astype({"policy": "category"}),
        pl.from_pandas,
    ],
)
def test_forms_of_tables(form, policies, claims):
    columns = ["start", "stop", "event", "claim_count", "claim_time"]
    plain = quietly(policies, **ROLES, events={"claim": claims})
    other = quietly(form(policies), **ROLES, events={"claim": form(claims)})
    pd.testing.assert_frame_equal(other[columns], plain[columns])


def test_no_ends_no_records_and_an_end_of_time(policies, claims):
    none = {"events": {"claim": claims[:0]}, "values": claims[:0]}
    for never in (np.nan, None, datetime.date(9999, 12, 31), "9999-12-31"):
        rows = quietly(policies.assign(cancelled=never), **ROLES, **none)
        assert rows.stop.tolist() == [100, 69, 40]
        assert rows.event.sum() == rows.claim.sum() == rows.paid.count() == 0


def test_round_off_makes_no_sliver():
    subjects = pd.DataFrame({"id": [1], "end": [0.1 + 0.2]})
    events = pd.DataFrame({"id": [1], "at": [0.3]})
    rows = quietly(subjects, id="id", start=0, end="end", censor_at=0.3, events=events)
    assert rows[["event", "events"]].to_numpy().tolist() == [[1, 0]]


def test_float32_times_meet_the_others():
    subjects = pd.DataFrame({"id": [1, 2], "end": np.float32([0.1, 0.05])})
    events = pd.DataFrame({"id": [1, 2], "at": [0.1, 0.05]})
    rows = quietly(subjects, id="id", start=0, end="end", censor_at=0.1, events=events)
    assert rows[["event", "events"]].to_numpy().tolist() == [[1, 0], [1, 0]]
    pd.testing.assert_series_equal(rows.stop, subjects.end, check_names=False)


@pytest.mark.parametrize(
    ("status", "censored", "expected"),
    [
        ([2, 0, 1], None, [0, 2, 0, 0]),
        ([True, False, True], None, [False, True, False, False]),
        ([2, 1, 2], 1, [1, 2, 1, 1]),
        (pd.Categorical(["died", "in", "left"]), "in", ["in", "died", "in", "in"]),
    ],
)
def test_the_last_row_keeps_the_subjects_outcome(policies, claims, status, censored, expected):
    subjects, roles = policies.assign(how=status), ROLES | {"censor_at": "2020-04-09"}
    rows = quietly(subjects, **roles, event="how", censored=censored, events=claims[1:2])
    assert rows.event.tolist() == expected
    assert rows.event.dtype == subjects.how.dtype


@pytest.mark.parametrize("dtype", ["str", object, pd.CategoricalDtype(["s", "m", "", " "], True)])
def test_a_blank_measurement_is_passed_over(policies, dtype):
    changes = pd.DataFrame({"policy": "b", "on": ["2020-01-05", "2020-01-09", "2020-01-20"]})
    changes["size"] = pd.Series(["", "m", " "], dtype=dtype)
    rows = quietly(policies.assign(size="s"), **ROLES, values=changes)
    assert rows["size"].tolist() == list("ssmmss")
    assert rows["size"].dtype == dtype


@pytest.mark.parametrize("form", [dict, pl.DataFrame, pa.table])
def test_large_integers_stay_apart_beside_a_null(form):
    a, b = 2**60 + 1, 2**60 + 2
    subjects = form({"id": [a, b], "end": [5, 5]})
    values = form({"id": [b, None], "day": [2, 3], "agent": [a, b]})
    options = {"id": "id", "start": 0, "end": "end", "date": "day"}
    rows = quietly(subjects, **options, values=[values])
    assert rows.id.tolist() == [a, b, b]
    assert rows.agent.tolist() == [pd.NA, pd.NA, a]
    with pytest.raises(ValueError, match="`id` holds floats"):
        quietly(subjects, **options, events=pd.DataFrame({"id": [b, None], "day": 1}))


def test_records_with_dates_in_another_form_are_told_so(policies):
    changes = pd.DataFrame({"policy": "a", "on": ["", "07/03/2020"], "premium": 1})
    with pytest.raises(ValueError, match=r"`on`.*'07/03/2020'.*to_datetime"):
        jaxcox.episodes(policies, **ROLES, values=changes)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"policy": list("aab")}, {}, "repeats for 1 subject.*'a'"),
        ({"policy": [1, 2, 3]}, {}, "text in only one"),
        ({"cancelled": pd.Timestamp("2020-02-15")}, {}, "earlier than `bought`.*'c'"),
        ({"bought": "01/02/2020"}, {}, "`bought`.*'01/02/2020'.*format="),
        ({"bought": 0}, {}, "`bought` holds numbers and `cancelled` holds dates"),
        ({"bought": pd.Timestamp("2020-01-01", tz="CET")}, {}, "time zone"),
        ({"claim": 1}, {}, "'claim' would be used twice"),
        ({"how": [1, 2, 1]}, {"event": "how"}, "`how` must be 0/1"),
        ({"how": 1}, {"event": "how"}, "marks an event but `cancelled` is missing"),
        ({}, {"censor_at": None}, "`cancelled` is missing.*censor_at="),
        ({"cancelled": "9999-12-31"}, {"censor_at": None}, "placeholder.*censor_at="),
        ({}, {"censor_at": "01/02/2021"}, "`censor_at`.*year-month-day"),
        ({}, {"censor_at": "2019-01-01"}, "No subject"),
        ({}, {"end": "canceled"}, "Did you mean 'cancelled'"),
        ({}, {"date": "day"}, "No table.*'day'"),
    ],
)
def test_refusals(columns, options, message, policies, claims):
    with pytest.raises(ValueError, match=message):
        jaxcox.episodes(policies.assign(**columns), **ROLES | options, events={"claim": claims})


def test_two_date_columns_need_a_choice(policies, claims):
    events = claims.assign(settled=claims.on + pd.Timedelta(days=1))
    with pytest.raises(ValueError, match=r"'on', 'settled'.*date="):
        jaxcox.episodes(policies, **ROLES, events=events)
    assert quietly(policies, **ROLES, events=events, date="settled").stop[0] == 11


def test_dates_written_as_numbers_are_refused():
    subjects = {"id": range(25), "bought": np.arange(25) + 2020_01_01, "left": np.nan}
    with pytest.raises(ValueError, match="`bought` holds dates written as numbers"):
        jaxcox.episodes(subjects, id="id", start="bought", end="left", censor_at=2020_12_31)
