import numpy as np
import pandas as pd
import pytest

from jaxcox.data.design import build_design
from jaxcox.data.units import divided, whole_units
from tests.support import survival_table

ROW = np.arange(120)


def design(strata, **keywords):
    frame = pd.DataFrame({"time": 1 + ROW, "set": strata})
    return build_design("Surv(time) ~ strata(set)", frame, keywords, {})[0]


@pytest.mark.parametrize(
    ("strata", "keywords", "size", "noun"),
    [
        (ROW // 4, {}, 30, "matched set"),
        (ROW // 40, {}, 120, "row"),
        (ROW // 15, {}, 120, "row"),  # too few to resample
        (np.minimum(ROW // 2, 30), {}, 30 + 60, "group"),
        (np.minimum(ROW // 10, 1), {}, 120, "row"),
        (ROW // 2, {"cluster": ROW // 6}, 20, "cluster"),
        (ROW // 2, {"cluster": ROW // 3}, 20, "group"),
        (ROW // 4, {"counts": np.full(120, 5)}, 120, "row"),
    ],
)
def test_units_join_clusters_and_matched_sets(strata, keywords, size, noun):
    built = design(strata, **keywords)
    units = whole_units(built)
    assert (units.size, units.noun) == (size, noun)
    assert divided(built, units.codes) is None


def test_a_matched_set_with_counts_is_one_unit():
    units = whole_units(design(np.minimum(ROW // 2, 30), counts=np.full(120, 3)))
    assert units.copies[units.codes].tolist() == [1] * 60 + [3] * 60


def test_late_strata_of_recurrent_events_join_no_subjects():
    formula = "Surv(tstart, tstop, status) ~ strata(enum)"
    built = build_design(formula, survival_table("cgd"), {"id": "id"}, {})[0]
    assert whole_units(built).size == 128


def test_what_is_divided_is_named():
    assert divided(design(ROW // 4), ROW > 5).startswith("the matched set")
    assert divided(design(ROW // 40, cluster=ROW // 4), ROW > 5) == "`cluster` 1"
