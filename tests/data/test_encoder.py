"""New rows get the columns that they would have had in training."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest

from jaxcox import Surv
from tests.data.support import design_of, with_cell


def encoded(design, new, **options):
    return np.column_stack(design.encoder.encode(new, **options).blocks)


@pytest.mark.parametrize(
    "terms",
    [
        "celltype * karno + C(trt, Sum)",
        "scale(age) + center(karno) + poly(diagtime, 3)",
        "ns(age, df=3) + bs(karno, df=4) + cr(diagtime, df=3)",
        "cut(age, 3) + cut(karno, quantile(karno), include.lowest=TRUE)",
        "I(age - age.mean()) + I(karno > median(karno)) + I(diagtime / np.std(diagtime))",
        "factor(trt, labels=c('a', 'b')) + interaction(celltype, prior)",
        "ifelse(age > 60, 'old', 'young') + np.log(scale(age) + 5)",
        "karno:strata(trt, prior)",
    ],
)
def test_transforms_keep_their_state(veteran, terms):
    design, expected = design_of(terms, veteran)
    design = pickle.loads(pickle.dumps(design))
    for rows in ([100], [136, 5, 5]):
        new = veteran.iloc[rows].astype({"trt": float, "prior": float})
        np.testing.assert_allclose(encoded(design, new), expected.iloc[rows], atol=1e-12)


@pytest.mark.parametrize(
    "form",
    [
        lambda d: d.iloc[0],
        lambda d: d.iloc[0].to_dict(),
        lambda d: d.to_dict("records"),
        lambda d: d[["celltype", "karno"]].convert_dtypes(),
        lambda d: d.astype({"celltype": "category"}),
        pl.from_pandas,
    ],
)
def test_forms_of_one_new_row(veteran, form):
    design, _ = design_of("karno + celltype + strata(trt)", veteran)
    assert encoded(design, form(veteran[:1])).tolist() == [[60, 0, 0, 1]]


@pytest.mark.parametrize(
    ("terms", "column", "value", "message"),
    [
        ("celltype", "celltype", "oat", "`celltype` has a level.*'oat'"),
        ("age + strata(trt)", "trt", 7, "`trt` has a stratum.*7"),
        ("age + strata(trt, karno)", "karno", 99, r"no stratum \(1, 99\)"),
        ("I(celltype == 'adeno')", "celltype", "Adeno", "`celltype`.*'Adeno'"),
        ("age", "age", "old", "`age` holds numbers stored as text"),
        ("age", "age", np.inf, "`age` is infinite"),
    ],
)
def test_bad_new_values(veteran, terms, column, value, message):
    design, _ = design_of(terms, veteran)
    with pytest.raises(ValueError, match=message):
        encoded(design, with_cell(veteran[:5], column, value))


def test_frames_go_by_name_and_matrices_by_position(veteran):
    outcome, frame = Surv(veteran.time, veteran.status), veteran[["karno", "age"]]
    X = frame.to_numpy()
    named, unnamed = design_of(outcome, frame)[0], design_of(outcome, X)[0]
    for design, new in ((named, veteran[["age", "karno"]]), (named, X), (unnamed, frame)):
        np.testing.assert_array_equal(encoded(design, new), X)
    np.testing.assert_array_equal(encoded(unnamed, X[0]), X[:1])
    with pytest.raises(ValueError, match=r"2 columns.*have 1"):
        encoded(unnamed, X[:, :1])
    with pytest.raises(ValueError, match="no column `karno`"):
        encoded(named, pd.DataFrame(X))


def test_an_offset_given_as_an_array_is_needed_again(veteran):
    design, _ = design_of("age + offset(karno / 10)", veteran, offset=np.ones(137))
    assert design.encoder.encode(veteran[:2], offset=[1, 2]).offset.tolist() == [7, 9]
    with pytest.raises(ValueError, match="offset="):
        design.encoder.encode(veteran[:2])
