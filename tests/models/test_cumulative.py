import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy import stats

import jaxcox
from jaxcox.core import cumulative_inference
from jaxcox.core.cumulative import advance
from tests.support import assert_close, reference, survival_table

# Each number of varying and of constant columns compiles anew, so the tests keep to these two.
VARYING = "Surv(time, status) ~ karno + age"
MIXED = "Surv(time, status) ~ karno + const(age) + const(trt)"
CASES = reference("cumulative")


def assert_same(a, b, tests=True):
    for name in ("cumulative", "variance", "robust_variance", "naive_cov", "robust_cov"):
        np.testing.assert_allclose(getattr(a, name), getattr(b, name), rtol=1e-5, atol=1e-9)
    np.testing.assert_allclose(a.coef, b.coef, rtol=1e-6)
    columns = a.tests().columns if tests else ["no_effect", "ks", "cvm"]
    np.testing.assert_allclose(a.tests()[columns], b.tests()[columns], rtol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_equals_converged_timecox(name):
    case = CASES[name]
    data = survival_table(case["table"])
    data[case["end"]] += np.arange(1, len(data) + 1) / 1000
    options = {key: case[key] for key in ("max_time", "bandwidth")}
    fit = jaxcox.fit_cumulative(case["formula"], data, **options)
    assert fit.converged
    assert len(fit.cumulative) == case["size"]
    np.testing.assert_allclose(fit.cumulative.index[case["rows"]], case["times"])
    for part in ("cumulative", "variance", "robust_variance"):
        np.testing.assert_allclose(getattr(fit, part).iloc[case["rows"]], case[part], rtol=1e-4)
    for test in ("ks", "cvm"):
        np.testing.assert_allclose(fit.tests()[test], case[test], rtol=1e-5)
        p = np.array(case[f"{test}_p"])
        assert np.all(abs(fit.tests()[f"{test}_p"] - p) < 4 * np.sqrt(p * (1 - p) / 900) + 0.002)


def from_the_definition(rows, x, z, end, sweeps=60):
    """Dense arrays of times x rows, and a weighted polynomial fit at each time."""
    t = np.append(0, np.unique(rows.time[(rows.status == 1) & (rows.time <= end)]))
    gap, weight = np.diff(t)[:, None], rows.w.to_numpy()
    at_risk = (rows.start.to_numpy() < t[1:, None]) & (t[1:, None] <= rows.time.to_numpy())
    jumps = weight * (rows.status.to_numpy() == 1) * (rows.time.to_numpy() == t[1:, None])
    beta, gamma = np.tile([-5.0, 0], (len(gap), 1)), np.zeros(z.shape[1])
    for _ in range(sweeps):
        w = weight * at_risk * np.exp(beta @ x.T + z @ gamma + rows.known.to_numpy())
        for own, failed in zip(w, jumps > 0, strict=True):  # Efron's steps, one by one
            staying = 1 - np.arange(failed.sum()) / failed.sum()
            waits = 1 / (own[~failed].sum() + staying * own[failed].sum())
            own[failed] *= np.average(staying, weights=waits)
        inverse = np.linalg.inv(np.einsum("ki,ia,ib->kab", w, x, x))
        H = inverse @ np.einsum("ki,ia,ib->kab", w, x, z)
        left, C, dM = z - x @ H, np.cumsum(H * gap[:, :, None], axis=0), jumps - w * gap
        spread = np.einsum("ki,kia,ib->kab", w, left, z)
        step = np.linalg.solve(np.tensordot(gap[:, 0], spread, 1), np.einsum("kia,ki", left, dM))
        errors = np.cumsum(x @ inverse * dM[:, :, None], axis=0)
        B = np.cumsum(beta * gap, axis=0) + errors.sum(axis=1) - C @ step
        gamma = gamma + step
        kernel = 1 + np.cos(np.pi * np.clip((t - t[1:, None]) / (end / 2), -1, 1))
        path = np.vstack([0 * B[0], B])
        beta = np.array([np.polyfit(t, path, 1, w=np.sqrt(row))[0] for row in kernel])
    cov = np.linalg.inv(np.einsum("ki,kia,kib->ab", jumps, left, left))
    variance = np.einsum("kaa->ka", np.cumsum(inverse * gap[:, :, None], axis=0) + C @ cov @ C.mT)
    expected = jumps.sum(axis=1) / w.sum(axis=1)
    members = pd.get_dummies(rows.family).to_numpy(float).T
    scores = members @ np.einsum("kia,ki->ia", left, jumps - w * expected[:, None])
    phi = scores @ np.linalg.inv(np.tensordot(expected, spread, 1))
    return B, beta, gamma, variance, cov, members @ errors - phi @ C.mT, phi


def test_equals_the_definition_with_everything_at_once(veteran):
    random = np.random.default_rng(0)
    rows = veteran.assign(
        start=np.floor(veteran.time * random.uniform(size=137) * (random.uniform(size=137) < 0.3)),
        w=random.uniform(0.5, 2, 137),
        known=random.normal(0.2, 0.2, 137),
        family=random.integers(70, size=137),
        karno=(veteran.karno - 50) / 20,
    )
    formula = MIXED.replace("time,", "start, time,") + " + offset(known) + cluster(family)"
    fit = jaxcox.fit_cumulative(formula, rows, weights="w", max_time=200)
    x, z = np.column_stack([np.ones(137), rows.karno]), rows[["age", "trt"]].to_numpy(float)
    B, beta, gamma, variance, cov, errors, phi = from_the_definition(rows, x, z, 200)
    assert fit.robust
    for ours, theirs in (
        (fit.cumulative.iloc[1:], B),
        (fit.slopes.iloc[1:], beta),
        (fit.coef, gamma),
        (fit.variance.iloc[1:], variance),
        (fit.naive_cov, cov),
        (fit.robust_variance.iloc[1:], np.sum(errors**2, axis=1)),
        (fit.cov, phi.T @ phi),
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-6 * np.abs(theirs).max())

    time, shape = fit.cumulative.index[1:], (variance[-1] + variance) / np.sqrt(variance[-1])
    failed = rows.w[(rows.status == 1) & (rows.time <= 200)]
    shape *= np.sqrt(np.average(failed, weights=failed))
    paths = np.tensordot(random.normal(size=(4000, len(phi))), errors, (1, 1))
    scale, df = fit._references.select([0, 1])
    paths = np.concatenate([B[None], paths * scale])
    departures = paths - paths[:, -1:] * (time / time[-1]).to_numpy()[:, None]
    statistics = {
        "no_effect": np.abs(paths / shape).max(axis=1),
        "ks": np.abs(departures).max(axis=1),
        "cvm": np.diff(time, prepend=0) @ departures**2,
    }
    statistics["no_effect"][1:] /= np.sqrt(random.chisquare(df, (4000, 2)) / df)
    for name, values in statistics.items():
        np.testing.assert_allclose(fit.tests()[name], values[0], rtol=1e-5)
        np.testing.assert_allclose(
            fit.tests()[f"{name}_p"], np.mean(values > values[0], 0), atol=0.05
        )
    bands = fit.bands("karno", level=0.9).iloc[1:]
    critical = np.quantile(statistics["no_effect"][1:, 1], 0.9)
    np.testing.assert_allclose(bands.band_upper - B[:, 1], critical * shape[:, 1], rtol=0.06)
    margin = scale[1] * stats.t.ppf(0.95, df[1]) * np.sqrt(np.sum(errors**2, 1))[:, 1]
    np.testing.assert_allclose(bands.upper - B[:, 1], margin, rtol=1e-4)
    assert 10 < df[1] < 70
    assert "few or unequal clusters" in " ".join(repr(fit).split())
    assert np.all(fit.summary().p > 2 * stats.norm.sf(abs(fit.summary().z)))


def test_renewal_ties_are_efrons():
    """With constant effects alone, the estimate is that of the partial likelihood."""
    random = np.random.default_rng(1)
    x, z = random.integers(2, size=500), random.normal(size=500)
    life = np.ceil(random.exponential(size=500) / (0.3 * np.exp(0.7 * x + 0.3 * z)))
    data = {"time": life.clip(max=7), "status": life <= 7, "x": x, "z": z}
    efron = jaxcox.fit("Surv(time, status) ~ x + z", data)
    breslow = jaxcox.fit("Surv(time, status) ~ x + z", data, ties="breslow")
    fit = jaxcox.fit_cumulative("Surv(time, status) ~ const(x) + const(z)", data, max_time=7)
    assert_close(fit.coef, efron.coef)
    assert np.all(efron.coef - breslow.coef > 0.05)


def test_the_scale_of_weights_changes_nothing(veteran):
    one, *others = (
        jaxcox.fit_cumulative(MIXED, veteran, weights=scale * (1 + veteran.index % 3))
        for scale in (1, 1e-9, 1e9)
    )
    for other in others:
        assert_close(other.summary(), one.summary())
        np.testing.assert_allclose(other.bands("karno"), one.bands("karno"), rtol=1e-5)
        np.testing.assert_allclose(other.tests(), one.tests(), rtol=1e-5)


def test_the_window_meets_the_data_through_round_off_and_ends_with_it(veteran):
    days = jaxcox.fit_cumulative(VARYING, veteran, min_time=8, max_time=100)
    for time in np.float32(veteran.time / 1000), 70.1 + veteran.time / 1000 - 70.1:
        fit = jaxcox.fit_cumulative(VARYING, veteran.assign(time=time), min_time=8e-3, max_time=0.1)
        assert (fit.n_events, len(fit.cumulative)) == (days.n_events, len(days.cumulative))
    short = veteran.assign(time=veteran.time.clip(0, 100), status=veteran.time < 100)
    far = jaxcox.fit_cumulative(VARYING, short, max_time=5000)
    assert far.max_time == 100
    assert_same(far, jaxcox.fit_cumulative(VARYING, short, max_time=100))


def test_outliers_without_risk_change_nothing(veteran):
    odd = (veteran.status == 0) & (veteran.time < 100)
    formula = "Surv(time, status) ~ age + const(karno) + const(trt)"
    fit = jaxcox.fit_cumulative(formula, veteran.assign(karno=veteran.karno.mask(odd, 999_999)))
    assert_close(fit.summary(), jaxcox.fit_cumulative(formula, veteran[~odd]).summary())


def test_units_only_rescale_the_effects_and_shift_the_baseline(veteran):
    days = jaxcox.fit_cumulative(MIXED, veteran)
    changed = veteran.assign(
        time=veteran.time * 86400, karno=veteran.karno * 1e-6, age=veteran.age * 1e7
    )
    seconds = jaxcox.fit_cumulative(MIXED, changed)
    shift = np.outer(days.cumulative.index, [np.log(86400), 0])
    np.testing.assert_allclose(
        seconds.cumulative / [86400, 86400e6] + shift, days.cumulative, rtol=1e-9
    )
    np.testing.assert_allclose(
        seconds.summary()[["coef", "se"]] * np.array([[1e7], [1]]), days.summary()[["coef", "se"]]
    )
    for column in ("ks_p", "cvm_p"):
        np.testing.assert_array_equal(seconds.tests()[column], days.tests()[column])


def test_cutting_follow_up_changes_nothing_given_the_id(veteran):
    veteran["patient"] = np.arange(137)[::-1]
    rows = jaxcox.split(veteran, [10, 50, 95.5], start=0, stop="time", event="status")
    cut = jaxcox.fit_cumulative(MIXED.replace("time,", "start, time,"), rows, id="patient")
    assert_same(cut, jaxcox.fit_cumulative(MIXED, veteran))


def test_counts_equal_repeated_rows_and_weight_zero_is_absent(veteran):
    counts = np.arange(137) % 3
    counted = jaxcox.fit_cumulative(MIXED, veteran, counts=counts)
    repeated = jaxcox.fit_cumulative(MIXED, veteran.loc[veteran.index.repeat(counts)])
    assert_same(counted, repeated, tests=False)
    assert (counted.n, counted.n_events) == (repeated.n, repeated.n_events)
    weighted = jaxcox.fit_cumulative(MIXED, veteran, weights=np.sign(counts))
    assert_same(weighted, jaxcox.fit_cumulative(MIXED, veteran[counts > 0]))


def test_arrays_in_any_order_equal_the_formula(veteran):
    rows = veteran.sample(frac=1, random_state=0)
    arrays = jaxcox.fit_cumulative(jaxcox.Surv(rows.time, rows.status), rows[["karno", "age"]])
    assert_same(arrays, jaxcox.fit_cumulative(VARYING, veteran), tests=False)


def test_default_window_keeps_ten_rows_for_each_effect(veteran):
    fit = jaxcox.fit_cumulative(VARYING, veteran)
    assert (fit.min_time, fit.max_time) == (0, np.sort(veteran.time)[-30])
    assert fit.n_events == veteran.status[veteran.time <= fit.max_time].sum()
    for origin in (5000, 10, -5000):  # as on the scale of age, where nobody is seen near 0
        moved = veteran.assign(start=origin, time=veteran.time + origin)
        late = jaxcox.fit_cumulative(VARYING.replace("time,", "start, time,"), moved)
        assert late.min_time == origin
        assert_same(late, fit)


def test_recovers_a_fading_effect_across_many_tiles():
    random = np.random.default_rng(1)
    x, other = random.integers(2, size=(2, 2000))
    # With x the hazard is exp(1 - t), whose integral can be inverted.
    spent = random.exponential(size=2000)
    time = np.where(x, -np.log1p(-np.minimum(spent / np.e, 0.999)), spent)
    rows = pd.DataFrame({"time": time.clip(max=2), "status": time < 2, "x": x, "other": other})
    fit = jaxcox.fit_cumulative("Surv(time, status) ~ x + other", rows, resamples=200)
    t = fit.cumulative.index.to_numpy()
    for name, truth in (("Intercept", 0 * t), ("x", t - t**2 / 2), ("other", 0 * t)):
        bands = fit.bands(name, 0.99)
        assert np.all((bands.band_lower < truth) & (truth < bands.band_upper))
        assert bands.se.iloc[-1] < 0.15
    assert fit.tests().cvm_p["x"] == 1 / 201
    assert fit.tests().cvm_p["other"] > 0.05


def test_new_data_does_not_compile_again_and_the_seed_only_moves_p_values(veteran):
    first = jaxcox.fit_cumulative(VARYING, veteran)
    functions = advance, cumulative_inference._infer, cumulative_inference._resample
    compiled = [function._cache_size() for function in functions]
    jaxcox.fit_cumulative("Surv(time, event) ~ x1 + x2", jaxcox.simulate(450), bandwidth=0.7)
    other = jaxcox.fit_cumulative(VARYING, veteran, seed=1)
    assert compiled == [function._cache_size() for function in functions]
    assert_same(first, other, tests=False)
    assert not first.tests().equals(other.tests())


def test_aliased_columns_are_named_and_missing(veteran):
    formula = "Surv(time, status) ~ karno + I(2 * karno) + const(age) + const(-age) + const(trt)"
    with pytest.warns(jaxcox.DataWarning, match="Aliased.*2 \\* karno.*-age"):
        fit = jaxcox.fit_cumulative(formula, veteran)
    plain = jaxcox.fit_cumulative(MIXED, veteran)
    assert fit.cumulative.iloc[:, 2].isna().all()
    assert fit.tests().iloc[2].isna().all()
    np.testing.assert_allclose(fit.cumulative.iloc[:, :2], plain.cumulative, rtol=1e-6)
    np.testing.assert_allclose(fit.summary().dropna(), plain.summary(), rtol=1e-6)
    with pytest.warns(jaxcox.DataWarning, match="NaN: `-karno`"):
        fit = jaxcox.fit_cumulative(MIXED.replace("~", "~ const(-karno) +"), veteran)
    assert_close(fit.cumulative, plain.cumulative)


def test_trouble_in_the_sweeps_is_reported(veteran):
    with pytest.warns(jaxcox.ConvergenceWarning, match="did not converge in 2 sweeps"):
        assert not jaxcox.fit_cumulative(VARYING, veteran, max_steps=2).converged
    # This group is gone after day 100.
    veteran["gone"] = (veteran.time <= 100) & (veteran.index % 2 == 0)
    with pytest.warns(jaxcox.DataWarning, match="from 103 to 111, the rows at risk do not tell"):
        fit = jaxcox.fit_cumulative("Surv(time, status) ~ karno + gone", veteran, max_time=111)
    assert fit.variance.loc[111].equals(fit.variance.loc[100])
    veteran["time"] = np.ceil(veteran.time / 30)
    with pytest.warns(jaxcox.DataWarning, match="At time 5, fewer than 4 times are within reach"):
        jaxcox.fit_cumulative(VARYING, veteran, max_time=5)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        (VARYING + " + strata(celltype)", {}, r"no strata. Write `C\(celltype\)`"),
        (VARYING, {"strata": "celltype"}, "no strata"),
        (VARYING + " + tv(trt)", {}, "term of `fit`"),
        (VARYING + " + const(trt, df=2)", {}, "takes no options"),
        (VARYING + " + I(time < 20)", {}, "outcome's time"),
        (VARYING + " + celltype * diagtime * trt", {}, "never 180 rows at risk"),
        ("Surv(time - 1, status) ~ karno + age", {}, "2 events came at or before time 0"),
        (VARYING, {"max_time": 3}, "3 distinct event times"),
        (VARYING, {"min_time": 90, "max_time": 30}, "0 distinct event times"),
        (VARYING, {"max_time": np.inf}, "`max_time` must be a finite number"),
        (VARYING, {"cluster": "trt"}, "3 effects.* too many for 101 events in 2 independent"),
        (VARYING, {"bandwidth": 0}, "`bandwidth`"),
        (VARYING, {"resamples": 0}, "`resamples`"),
        (VARYING, {"resamples": 10**11}, "would take"),
        (VARYING, {"seed": 0.5}, "`seed`"),
    ],
)
def test_refusals(veteran, formula, options, message):
    with pytest.raises(ValueError, match=message):
        jaxcox.fit_cumulative(formula, veteran, **options)


def test_a_stretch_with_nobody_at_risk_is_refused(veteran):
    veteran["start"] = 2000 * (veteran.index % 2)
    veteran["time"] += veteran.start
    formula = VARYING.replace("time,", "start, time,")
    with pytest.raises(ValueError, match=r"Nobody is at risk between \d+ and 2000"):
        jaxcox.fit_cumulative(formula, veteran)
    with pytest.raises(ValueError, match="Nobody is at risk between -500 and 0"):
        jaxcox.fit_cumulative(formula, veteran, min_time=-500, max_time=200)
    assert jaxcox.fit_cumulative(formula, veteran, min_time=pd.Timedelta(days=2000)).converged


def test_a_separating_column_is_named(veteran):
    with pytest.raises(ValueError, match="`spared` runs to minus infinity"):
        jaxcox.fit_cumulative(VARYING + " + spared", veteran.assign(spared=1 - veteran.status))


def test_too_much_work_is_refused():
    with pytest.raises(ValueError, match="Round the times"):
        jaxcox.fit_cumulative("Surv(time, event) ~ 1", jaxcox.simulate(110_000, censoring=0))


def test_result_prints_pickles_and_plots(veteran):
    formula = MIXED.replace("karno", "`$<k>$`")
    fit = jaxcox.fit_cumulative(formula, veteran.rename(columns={"karno": "$<k>$"}))
    assert repr(pickle.loads(pickle.dumps(fit))) == repr(fit)
    assert "109 events between 0 and 231" in repr(fit)
    assert "<k>" not in fit._repr_html_()
    assert list(fit.wald().index) == ["age", "trt"]
    name = fit.cumulative.columns[1]
    ax = fit.plot(name)
    assert ax.get_title() == name.replace("$", r"\$")
    np.testing.assert_array_equal(ax.lines[1].get_ydata(), fit.cumulative[name])
    baseline, effect = fit.plot_constancy()
    assert baseline.get_title().startswith("Intercept")
    assert np.abs(effect.lines[0].get_ydata()).max() == pytest.approx(fit.tests().ks[name])
    with pytest.raises(ValueError, match="no time-varying effect of 'age'"):
        fit.plot_constancy("age")
    pyplot.close("all")
