"""The outcome, the keywords, and which rows are used."""

import numpy as np
import pandas as pd
import pytest

from jaxcox import Surv
from tests.data.support import design_of, with_cell
from tests.support import survival_table

COUNTING = "Surv(start, stop, event) ~ age"


@pytest.fixture
def heart():
    return survival_table("heart")


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        ([1, 2], "holds 1, 2.*status == 2"),
        ([0.0, 1.0, 2.0], "holds 0.0, 1.0, 2.0.*status == 2\\)"),
        (["dead", "living"], "holds 'dead', 'living'.*status == 'dead'"),
        (["1", "0"], "status == '1'"),
        (["a", "b"], r"status == '\.\.\.'"),
        (range(137), r"The order is `Surv\(time, event\)`"),
        ([0], "no events"),
    ],
)
def test_other_codings_of_the_event(veteran, codes, message):
    with pytest.raises(ValueError, match=message):
        design_of("age", veteran.assign(status=np.resize(codes, 137)))


def test_missing_values_are_found_before_terms_hide_them():
    lung = survival_table("cancer")
    lung.loc[1, "status"] = np.nan
    design, _ = design_of("Surv(time, status == 2) ~ I(wt.loss > 1) + C(ph.ecog)", lung)
    np.testing.assert_array_equal(
        design.kept, lung[["status", "wt.loss", "ph.ecog"]].notna().all(axis=1)
    )
    assert design.dropped == [
        "16 rows dropped for missing values (wt.loss: 14, status: 1, ph.ecog: 1)."
    ]


@pytest.mark.parametrize("role", ["weights", "counts", "strata", "cluster", "offset", "id"])
def test_a_missing_keyword_value_drops_its_row(veteran, role):
    data = with_cell(veteran.assign(x=np.arange(1, 138)), "x", None)
    for values in ("x", data.x, data.x.tolist()):
        assert np.flatnonzero(~design_of("age", data, **{role: values})[0].kept).tolist() == [3]


@pytest.mark.parametrize(
    ("outcome", "blank"),
    [
        ("Surv(left - joined, status)", ["left"]),
        ("Surv(left - joined)", ["left"]),
        ("Surv(time, status)", ["time", "status"]),
        ("Surv(time, status)", ["status"]),
    ],
)
def test_blanks_for_every_censored_row(veteran, outcome, blank):
    joined = pd.Timestamp("2020-01-01")
    data = veteran.assign(joined=joined, left=joined + pd.to_timedelta(veteran.time, unit="D"))
    data[blank] = data[blank].where(veteran.status == 1, axis=0)
    with pytest.raises(ValueError, match=f"`{blank[0]}` is missing in 9 rows.*every censored row"):
        design_of(f"{outcome} ~ age", data)


def test_blank_rows_and_events_without_a_time_are_only_dropped(veteran):
    events = veteran.query("status == 1").reset_index(drop=True)
    assert design_of("age", events.reindex(range(130)))[0].n == 128
    assert design_of("age", with_cell(events, "time", None))[0].n == 127


def test_rows_of_weight_zero_may_hold_anything(veteran):
    data = with_cell(with_cell(veteran, "age", np.inf), "status", 2)
    design, _ = design_of("age", data, weights=data.index != 3)
    assert (design.dropped, design.absent) == ([], ["1 row with weight 0 left out."])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"weights": "age"}, "`age` is negative"),
        ({"weights": np.full(172, np.inf)}, "`weights` is infinite"),
        ({"weights": np.ones(5)}, "5 values.*172 rows"),
        ({"weights": pd.Series(np.ones(172))[::-1]}, "index of `weights` differs"),
        ({"counts": np.full(172, 1.5)}, "`counts` must hold whole numbers"),
        ({"counts": np.full(172, 1e19)}, "too many subjects"),
        ({"counts": 1 + np.arange(172) % 2, "id": "id"}, "count changes.*`id` 3, 4"),
        ({"id": "surgery"}, "overlap in time, for `surgery` 0, 1"),
        ({"strata": ["surgery", "transplan"]}, "Did you mean 'transplant'"),
    ],
)
def test_bad_keywords(heart, keywords, message):
    with pytest.raises(ValueError, match=message):
        design_of(COUNTING, heart, **keywords)


def test_overlap_names_the_subject_but_ignores_round_off(heart):
    heart = heart.astype({"start": float}).sample(frac=1, random_state=0)
    assert (
        len(design_of(COUNTING, heart.assign(start=heart.start * (1 - 1e-15)), id="id")[1]) == 172
    )
    heart.loc[(heart.id == 4) & (heart.start > 0), "start"] -= 1
    with pytest.raises(ValueError, match=r"`id` 4\."):
        design_of(COUNTING, heart, id="id")


def test_ids_may_differ_by_case_but_not_by_spaces(veteran):
    assert len(design_of("age", veteran[:2], id=["aB", "Ab"])[0].id.labels) == 2
    with pytest.raises(ValueError, match=r"`id`.*'a' and 'a '"):
        design_of("age", veteran[:2], id=["a", "a "])


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize(("time", "asked"), [("time", 0.1), ("time * 12", 1.2)])
def test_float32_times_keep_their_precision(dtype, time, asked):
    data = pd.DataFrame({"time": [0.1, 0.7]}, dtype=dtype)
    follow_up = design_of(f"Surv({time}) ~ 1", data)[0].follow_up
    assert follow_up.snap(asked) == follow_up.values[0] != asked


def test_start_after_stop(heart):
    with pytest.raises(ValueError, match=r"`start` is later than `stop` in 1 row \(index 3\)"):
        design_of(COUNTING, with_cell(heart, "start", 9999))


def test_the_entry_may_be_a_covariate_but_the_exit_not(heart):
    assert list(design_of("Surv(stop - start, event) ~ start", heart)[1]) == ["start"]
    for model, data in (
        ("Surv(start, stop, event) ~ I(stop - start)", heart),
        (Surv(heart.stop, heart.event), heart[["age", "stop"]].to_numpy()),
    ):
        with pytest.raises(ValueError, match="outcome's time"):
            design_of(model, data)


def test_ways_to_give_strata(veteran):
    expected = veteran.groupby(["trt", "celltype"]).ngroup()
    for model, strata in (
        ("age + strata(trt, celltype)", None),
        ("age + strata(trt) + strata(celltype)", None),
        ("age + strata(trt)", "celltype"),
        ("age", ["trt", "celltype"]),
        ("age", [f"s{code}" for code in expected]),
    ):
        np.testing.assert_array_equal(design_of(model, veteran, strata=strata)[0].strata, expected)


def test_surv_needs_arrays():
    for arguments in (([1],), ("time", "event"), ([1], [1], [1], [1])):
        with pytest.raises(TypeError, match="Surv"):
            Surv(*arguments)


def test_too_many_columns_are_refused_before_they_are_made():
    data = pd.DataFrame({"time": np.arange(100_000), "status": 1, "zip": np.arange(100_000) // 2})
    with pytest.raises(ValueError, match=r"49,999 columns.*at most 5,000"):
        design_of("C(zip)", data)
