import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxcox

pytestmark = pytest.mark.usefixtures("quick_batches")

FORMULA = "Surv(time, event) ~ x1 + x2"
CHUNK = 16  # one chunk size and one table, so that the tests share compilations


@pytest.fixture(scope="module")
def frame():
    frame = jaxcox.simulate(120, distinct_times=20, seed=1).set_axis(np.arange(120)[::-1] * 2)
    row = np.arange(120)
    return frame.assign(family=row // 4, arm=row // 40, w=1 + row % 3 / 2, k=1 + row % 2)


@pytest.fixture(scope="module")
def fit(frame):
    return jaxcox.fit(FORMULA, frame)


@pytest.fixture(scope="module")
def boot(fit):
    return fit.bootstrap(400, seed=3, chunk=CHUNK)


def assert_equals_refits(boot, formula, frame, numbers=range(6), **options):
    for i in numbers:
        again = jaxcox.fit(
            formula, frame, **options | {"weights": boot.weights(i), "robust": False}
        )
        np.testing.assert_allclose((boot.coef.loc[i] - again.coef) / again.se, 0, atol=1e-5)


def test_a_replicate_is_the_fit_under_its_weights(boot, fit, frame):
    assert_equals_refits(boot, FORMULA, frame, range(0, 400, 20))
    assert boot.weights(7).index.equals(frame.index)
    assert boot.weights(7).sum() == 120
    np.testing.assert_allclose(boot.se, fit.se, rtol=0.2)
    np.testing.assert_allclose(np.diag(boot.cov), boot.se**2)
    inside = (boot.coef > boot.interval(0.9).lower) & (boot.coef < boot.interval(0.9).upper)
    assert inside.sum().tolist() == [360, 360]


@pytest.mark.parametrize(
    "options", [{"weights": "w"}, {"offset": "w"}, {"penalty": jaxcox.Ridge(5.0)}, {"counts": "k"}]
)
def test_replicates_keep_the_fit_s_options(frame, options):
    boot = jaxcox.fit(FORMULA, frame, **options).bootstrap(CHUNK)
    assert_equals_refits(boot, FORMULA, frame, **options)
    if "counts" in options:
        assert (boot.weights(0) * frame.k).sum() == pytest.approx(frame.k.sum())


def test_subjects_with_late_entry_in_strata():
    frame = jaxcox.simulate(100, late_entry=True, strata=2, seed=2).assign(id=np.arange(100) // 2)
    frame.loc[5, "x1"] = np.nan
    formula = "Surv(start, time, event) ~ x1 + x2 + strata(stratum)"
    with pytest.warns(jaxcox.DataWarning):
        fits = jaxcox.fit(formula, frame), jaxcox.fit(formula, frame, cluster="id")
    with pytest.raises(ValueError, match="`id=`"):
        fits[0].bootstrap(8)
    boot = fits[1].bootstrap(8)
    assert boot.weights(0)[5] == 0
    assert_equals_refits(boot, formula, frame.fillna(0))


def test_a_seed_gives_the_same_replicates_whatever_the_chunks(boot, fit):
    other = fit.bootstrap(21, seed=3, chunk=3)
    np.testing.assert_allclose(other.coef, boot.coef[:21], rtol=1e-10)
    assert other.weights(20).equals(boot.weights(20))
    assert not fit.bootstrap(CHUNK, seed=4).weights(0).equals(boot.weights(0))


@pytest.mark.parametrize("bayesian", [False, True])
def test_clusters_are_drawn_whole_and_within_strata(frame, bayesian):
    fit = jaxcox.fit(FORMULA, frame, cluster="family")
    boot = fit.bootstrap(CHUNK, strata=frame.arm, bayesian=bayesian)
    weights = boot.weights(5)
    assert (weights.groupby(frame.family).nunique() == 1).all()
    np.testing.assert_allclose(weights.groupby(frame.arm).sum(), 40)
    assert (weights > 0).all() == bayesian
    assert_equals_refits(boot, FORMULA, frame)


@pytest.mark.filterwarnings("ignore::jaxcox.DataWarning", "ignore::jaxcox.ConvergenceWarning")
def test_failed_replicates_are_those_whose_own_fit_fails(frame):
    rare = frame.assign(x2=0.0)
    events = rare[rare.event == 1].sort_values("time").index
    rare.loc[[events[30], rare[rare.event == 0].time.idxmax()], "x2"] = 1
    with pytest.warns(jaxcox.ConvergenceWarning, match="of 48 replicates failed"):
        boot = jaxcox.fit(FORMULA, rare).bootstrap(48, chunk=CHUNK)
    again = [jaxcox.fit(FORMULA, rare, weights=boot.weights(i)) for i in range(48)]
    failed = [i for i, one in enumerate(again) if not one.converged or one.coef.isna().any()]
    assert boot.failures.index.tolist() == failed
    assert set(boot.failures.reason) == {"a coefficient diverged", "a column was lost"}
    assert boot.coef.isna().any(axis=1).sum() == boot.n_failed == len(failed)
    assert "replicates failed" in str(boot)
    assert_equals_refits(boot, FORMULA, rare, boot.coef.dropna().index)

    # The other coefficient has an estimate throughout, and so has all that needs no more.
    np.testing.assert_allclose(boot.coef.x1, [one.coef.x1 for one in again], atol=1e-6)
    np.testing.assert_allclose(boot.se, boot.coef.std())
    np.testing.assert_allclose(np.diag(boot.cov), boot.se**2)
    limits = np.nanquantile(boot.coef, [0.1, 0.9], axis=0, method="weibull")
    np.testing.assert_allclose(boot.interval(0.8).T, limits)
    both = boot.apply(lambda coef: {"own": coef.x1, "total": coef.sum()})
    assert both.coef.isna().sum().tolist() == [0, len(failed)]
    assert both.failures.reason.equals(boot.failures.reason)
    assert boot.apply(lambda coef: coef.x1).n_failed == 0
    new = pd.DataFrame({"x1": 0.5, "x2": [0, 1]})
    curves = np.array([one.survival(new, 0.4).estimate for one in again])
    curves[[one.coef.isna().x2 for one in again], 1] = np.nan
    np.testing.assert_allclose(boot.survival(new, 0.4).se, np.nanstd(curves, 0, ddof=1), 1e-5)


@pytest.mark.parametrize("penalty", [None, jaxcox.Firth()])
def test_without_its_reference_level_a_factor_has_no_estimates(frame, penalty):
    level = np.where(frame.x2 > 0, "b", "c")
    level[(rare := np.flatnonzero(frame.event & (frame.time < frame.time.median()))[3])] = "a"
    fit = jaxcox.fit("Surv(time, event) ~ x1 + level", frame.assign(level=level), penalty=penalty)
    with pytest.warns(jaxcox.ConvergenceWarning, match="a column was lost"):
        boot = fit.bootstrap(CHUNK)
    absent = [boot.weights(i).iloc[rare] == 0 for i in range(CHUNK)]
    assert boot.coef.isna().to_numpy().tolist() == [[False, lost, lost] for lost in absent]


@pytest.mark.parametrize("place", [0, 30])
@pytest.mark.parametrize("code", [999_999_999, 1e15])
def test_replicates_that_drop_an_outlier_are_solved(frame, place, code):
    data = frame.copy()
    data.loc[frame[frame.event == 1].sort_values("time").index[place], "x2"] = code
    boot = jaxcox.fit(FORMULA, data).bootstrap(CHUNK)
    assert_equals_refits(boot, FORMULA, data, range(CHUNK))


def test_the_scale_of_the_weights_changes_no_replicate(frame):
    one, *others = (
        jaxcox.fit(FORMULA, frame, weights=k * frame.w, cluster="family").bootstrap(CHUNK)
        for k in (1, 1e-7, 1e7)
    )
    for other in others:
        np.testing.assert_allclose(other.coef, one.coef, rtol=1e-8)
        np.testing.assert_allclose(other.interval(), one.interval(), rtol=1e-8)


@pytest.mark.parametrize("strata", [None, True])
def test_a_matched_set_that_is_drawn_twice_counts_as_two(frame, strata):
    data = frame.assign(time=1, set=np.minimum(frame.family, 22))  # several tied cases in a set
    formula = f"{FORMULA} + strata(set)"
    boot = jaxcox.fit(formula, data).bootstrap(CHUNK, strata=strata)
    weights = boot.weights(0)
    assert (weights.groupby(data.set).nunique() == 1).tolist() == [True] * 22 + [False]
    sets = data[data.set < 22]
    copies = sets.loc[sets.index.repeat(weights[sets.index].astype(int))]
    copies["set"] += 100 * copies.groupby(level=0).cumcount().to_numpy()
    rows = pd.concat([copies.assign(w=1), data.assign(w=weights)[data.set == 22]])
    np.testing.assert_allclose(boot.coef.loc[0], jaxcox.fit(formula, rows, weights="w").coef, 1e-5)


def test_the_baseline_of_a_stratum_that_is_drawn_whole_still_varies(frame):
    data = frame.assign(set=np.arange(120) // 10)
    fit = jaxcox.fit(f"{FORMULA} + strata(set)", data)
    new = data[::10].assign(x1=0, x2=0)
    bands = fit.bootstrap(200, chunk=CHUNK).survival(new, 0.5)
    assert np.median(bands.se / fit.survival(new, 0.5).se) == pytest.approx(1, abs=0.25)


def test_limits_allow_for_few_clusters(frame):
    family = frame.event.cumsum().clip(1) % 8  # as many events in each, but for a remainder
    boot = jaxcox.fit(FORMULA, frame, cluster=family).bootstrap(400, chunk=CHUNK)
    events = frame.event.groupby(family).sum()
    df = events.sum() ** 2 / (events**2).sum() * 7 / 8
    tail = stats.norm.sf(stats.t.ppf(0.9, df) * np.sqrt(8 / 7))
    limits = np.quantile(boot.coef, [tail, 1 - tail], axis=0, method="weibull")
    np.testing.assert_allclose(boot.interval(0.8).T, limits)
    assert (boot.interval(0.999).upper > boot.coef.max()).all()
    for printed in (boot, boot.survival(frame.head(1), 0.4)):
        assert f"Student's t with {df:.1f} degrees" in " ".join(str(printed).split())


@pytest.mark.filterwarnings("ignore::jaxcox.DataWarning")
def test_firth_s_replicates_fail_only_by_losing_a_column(frame):
    rare, options = frame.assign(x2=1.0 * (np.arange(120) == 7)), {"penalty": jaxcox.Firth()}
    with pytest.warns(jaxcox.ConvergenceWarning, match="a column was lost"):
        boot = jaxcox.fit(FORMULA, rare, **options).bootstrap(CHUNK)
    lost = [i for i in range(CHUNK) if boot.weights(i).iloc[7] == 0]
    assert boot.failures.reason.to_dict() == dict.fromkeys(lost, "a column was lost")
    assert_equals_refits(boot, FORMULA, rare, boot.coef.dropna().index, **options)


def test_a_function_of_the_coefficients(boot, fit):
    ratio = boot.apply(lambda coef: {"ratio": np.exp(coef.x1 - coef.x2)})
    np.testing.assert_allclose(ratio.coef.ratio, np.exp(boot.coef.x1 - boot.coef.x2))
    assert ratio.summary().estimate.ratio == pytest.approx(np.exp(fit.coef.x1 - fit.coef.x2))
    with pytest.warns(jaxcox.ConvergenceWarning, match="not finite"):
        partial = boot.apply(lambda coef: np.nan if coef.x1 > fit.coef.x1 else coef.x1)
    assert partial.n_failed == (boot.coef.x1 > fit.coef.x1).sum()


def test_curves_come_from_each_replicate_s_own_fit(fit, frame):
    new, times = frame.head(2), [0.1, 0.4, 1.0]
    boot = fit.bootstrap(CHUNK)
    again = [jaxcox.fit(FORMULA, frame, weights=boot.weights(i)) for i in range(CHUNK)]
    curves = [one.survival(new, times).estimate for one in again]
    bands = pickle.loads(pickle.dumps(boot)).survival(new, times)
    pd.testing.assert_frame_equal(bands.estimate, fit.survival(new, times).estimate)
    np.testing.assert_allclose(bands.se, np.std(curves, axis=0, ddof=1), rtol=1e-5)
    np.testing.assert_allclose(bands.lower, np.min(curves, axis=0), rtol=1e-5)


def test_bands_end_where_the_fit_s_curves_do(fit, frame):
    boot, new, times = fit.bootstrap(CHUNK), frame.head(2), [0.4, frame.time.max() + 1]
    with pytest.warns(jaxcox.DataWarning, match="tail=") as caught:
        bands = boot.survival(new, times)
    assert len(caught) == 1
    for table in (bands.se, bands.lower, bands.band_upper):
        assert table.isna().to_numpy().tolist() == [[False, True]] * 2
    level = boot.survival(new, times, tail="level").upper
    np.testing.assert_allclose(level, boot.survival(new, [0.4, frame.time.max()]).upper)
    assert (boot.survival(new, times, tail="constant").upper < level)[times[1]].all()


def test_the_band_is_wider_than_the_pointwise_limits(boot, fit, frame):
    bands, own = boot.survival(frame.head(2)), fit.survival(frame.head(2))
    assert (bands.band_lower <= bands.lower).all(axis=None)
    widening = (bands.band_upper - bands.band_lower) / (bands.upper - bands.lower)
    assert 1.15 < np.median(widening) < 1.7
    assert np.median(bands.se / own.se) == pytest.approx(1, abs=0.2)
    assert len(bands.plot().collections) == 4


def test_a_model_without_covariates_has_bands(frame):
    fit = jaxcox.fit("Surv(time, event) ~ 1", frame)
    bands = fit.bootstrap(400, chunk=CHUNK).survival(times=[0.3, 1.0])
    np.testing.assert_allclose(bands.se, fit.survival(times=[0.3, 1.0]).se, rtol=0.15)


def test_the_bar(fit, capsys):
    fit.bootstrap(CHUNK, progress=False)
    assert not capsys.readouterr().err
    fit.bootstrap(CHUNK, progress=True)
    assert "bootstrap" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 1}, "`n`"),
        ({"n": 10**13}, "Ask for fewer"),
        ({"seed": -1}, "`seed`"),
        ({"chunk": 0}, "`chunk`"),
        ({"bayesian": "yes"}, "`bayesian`"),
        ({"strata": True}, "model with strata"),
        ({"strata": "arm"}, "does not keep its frame"),
        ({"strata": [1, 2]}, "2 values"),
        ({"strata": np.arange(120)}, "Nothing can be resampled"),
    ],
)
def test_bad_options_are_refused(fit, options, message):
    with pytest.raises(ValueError, match=message):
        fit.bootstrap(**options)
