import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxcox
from jaxcox.inference.multiplicity import adjusted

pytestmark = pytest.mark.usefixtures("quick_batches")

BASE = "Surv(time, event) ~ x1 + x2"
NAMES = [f"g{j}" for j in range(8)]


@pytest.fixture(scope="module")
def frame():
    frame, random = (
        jaxcox.simulate(120, [0.5, -0.5, 1.5], distinct_times=20),
        np.random.default_rng(1),
    )
    genes = pd.DataFrame(random.binomial(2, 0.3, (120, 8)), columns=NAMES)
    genes["g0"] = frame.pop("x3")  # a strong effect, which moves the base's coefficients
    genes["g1"] = 1e9 + 1e3 * (frame.x1 + 0.01 * random.normal(size=120))
    return frame.join(genes).assign(w=random.uniform(0.5, 2, 120), arm=np.arange(120) % 3)


def assert_equals_fits(table, frame, names, **options):
    for name in names:
        rows = frame.dropna(subset=name)
        base, full = (jaxcox.fit(text, rows, **options) for text in (BASE, f"{BASE} + {name}"))
        row = table.loc[name]
        assert row.coef == pytest.approx(full.coef[name], abs=1e-5 * row.se)
        assert row.se == pytest.approx(full.se[name], rel=1e-5)
        assert row.likelihood_ratio == pytest.approx(2 * (full.loglik - base.loglik), abs=1e-7)
        chance = np.nan if full.robust else stats.chi2.sf(row.likelihood_ratio, 1)
        assert row.likelihood_ratio_p == pytest.approx(chance, nan_ok=True)
        assert (row.n, row.status) == (full.n, "ok")


@pytest.mark.parametrize("options", [{}, {"offset": "w"}, {"weights": "w", "robust": False}])
def test_each_row_is_the_fit_with_that_candidate(frame, options):
    table = jaxcox.screen(BASE, frame, NAMES, **options)
    assert_equals_fits(table, frame, NAMES, **options)
    np.testing.assert_allclose(table.p_adjusted, stats.false_discovery_control(table.p))


def test_robust_standard_errors(frame):
    options = {"weights": "w", "cluster": np.arange(120) // 2}
    assert_equals_fits(jaxcox.screen(BASE, frame, NAMES, **options), frame, NAMES, **options)


def test_names_frames_and_matrices_agree(frame):
    before, outcome = frame.copy(), jaxcox.Surv(frame.time, frame.event)
    expected = jaxcox.screen(BASE, frame, NAMES)
    for table in (
        jaxcox.screen(BASE, frame, pd.Series(NAMES)),
        jaxcox.screen(BASE, frame, frame[NAMES].convert_dtypes()),
        jaxcox.screen(outcome, frame[["x1", "x2", *NAMES]], NAMES),
        jaxcox.screen("Surv(time, event) ~ .", frame.drop(columns=["w", "arm"]), NAMES),
        jaxcox.screen(outcome, frame[["x1", "x2"]], frame[NAMES].to_numpy()).set_axis(
            expected.index
        ),
    ):
        pd.testing.assert_frame_equal(table, expected)
    pd.testing.assert_frame_equal(frame, before)


def test_awkward_candidates_are_reported_and_spoil_no_other(frame):
    awkward = frame.assign(g2=7.0, g3=frame.x1 - frame.x2, g4=1 - frame.event, g5=np.nan)
    awkward["g6"] = frame.g6.where(frame.index % 5 > 0)
    with pytest.warns((jaxcox.DataWarning, jaxcox.ConvergenceWarning)) as caught:
        table = jaxcox.screen(BASE, awkward, NAMES, adjust="bonferroni")
    assert len(caught) == 3
    assert table.status["g2":"g5"].tolist() == ["aliased", "aliased", "diverged", "aliased"]
    assert table.coef.g4 == -np.inf
    assert table.likelihood_ratio.g4 > 10
    assert table.p_adjusted.g0 == pytest.approx(4 * table.p.g0, abs=0)
    assert_equals_fits(table, awkward, ["g0", "g1", "g6", "g7"])


def test_holm_s_adjustment_by_hand():
    found = adjusted(np.array([0.04, np.nan, 0.01, 0.03, 0.6]), "holm")
    np.testing.assert_allclose(found, [0.09, np.nan, 0.04, 0.09, 0.6])


def test_bad_candidates_are_refused(frame):
    for candidates, message in [
        ([], "no candidates"),
        (["g0", "g0"], "Two candidates"),
        (["time"], "outcome's time"),
        (["nonesuch"], "nonesuch"),
        (frame[NAMES].to_numpy().T, "8 rows"),
        (frame[NAMES][::-1], "index"),
        (frame[NAMES].assign(g3=np.inf), "Infinite.*g3"),
        (frame[NAMES].assign(g3="AT"), "g3"),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxcox.screen(BASE, frame, candidates)
    with pytest.raises(ValueError, match="`adjust`"):
        jaxcox.screen(BASE, frame, NAMES, adjust="none")


@pytest.mark.parametrize(
    ("row", "column", "code"), [(0, "g2", 1e7), (119, "g2", -1e7), (40, "g2", 1e9), (40, "x1", 1e9)]
)
def test_an_outlier_in_a_candidate_or_in_a_row_that_one_misses(frame, row, column, code):
    data, place = frame.astype(float), frame.sort_values("time", kind="stable").index[row]
    data.loc[place, ["event", "g3", column]] = 1, np.nan, code
    with pytest.warns(jaxcox.DataWarning, match="missing values"):
        table = jaxcox.screen(BASE, data, NAMES)
    assert_equals_fits(table, data, ["g2", "g3"])
