import datetime
import warnings

import numpy as np
import pandas as pd
import polars as pl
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
