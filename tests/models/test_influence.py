"""Robust errors equal the infinitesimal jackknife, found here by fitting under nudged weights."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxcox
from tests.support import assert_close

CLUSTERS = 8
TIMES = [2, 5, 7]
NEW = pd.DataFrame({"x": [0.5, -1], "z": [1, 0], "s": [0, 1], "at": [1.5, 3]})
PATH = NEW.assign(id=1, start=[0, 3], stop=[3, 30])
PLAIN = "Surv(start, stop, event) ~ x + z + strata(s)"


@cache
def cohort(n=160):
    """Ties, late entry, weights and counts, with clusters that reach across strata."""
    random = np.random.default_rng(0)
    rows = pd.DataFrame({"x": random.normal(size=n), "z": random.integers(2, size=n)})
    stop = np.ceil(random.exponential(7, n) * np.exp(-rows.x / 2)).clip(upper=10)
    cause = random.choice(3, n, p=[0.2, 0.55, 0.25]) * (stop < 10)
    return rows.assign(
        start=np.floor(stop * random.random(n) ** 3),
        stop=stop,
        cause=cause,
        event=cause > 0,
        s=random.integers(2, size=n),
        g=np.arange(n) % CLUSTERS,
        w=random.uniform(0.5, 3, n),
        k=random.integers(1, 3, n),
    )


def nudged(make):
    """The fit, and for each cluster the fits with its weights a little higher and lower."""
    rows = cohort()
    steps = [1e-4 * (rows.g == g) for g in range(CLUSTERS)]
    return make(rows.w), [[make(rows.w * np.exp(s * step)) for s in (1, -1)] for step in steps]


def jackknife(pairs, estimate):
    return np.sqrt(sum(((estimate(a) - estimate(b)) / 2e-4) ** 2 for a, b in pairs))


def cox(formula, **options):
    return lambda w: jaxcox.fit(formula, cohort(), weights=w, counts="k", cluster="g", **options)


MODELS = {
    "efron": cox(PLAIN),
    "breslow": cox(PLAIN, ties="breslow"),
    "ridge": cox(PLAIN, penalty=jaxcox.Ridge(20)),
    "steps": cox("Surv(start, stop, event) ~ tv(x, cuts=[4]) + z + strata(s)"),
    "spline": cox("Surv(start, stop, event) ~ tv(x, df=4, smooth=0, time='log') + z + strata(s)"),
}
FINE = np.linspace(0, 9, 40)
CURVES = {
    "rows": lambda fit: fit.survival(NEW, TIMES),
    "given": lambda fit: fit.survival(NEW, TIMES, given="at"),
    "given, at many times": lambda fit: fit.survival(NEW, FINE, given=1),
    "path through strata": lambda fit: fit.survival(PATH, [2, 8, 12], id="id", tail="constant"),
    "tail": lambda fit: fit.survival(NEW, [5, 14], tail="constant"),
    "mean": lambda fit: fit.standardise(NEW, [4, 12], sampled=False, tail="constant"),
    "mean of a stratum": lambda fit: fit.standardise(NEW, TIMES, at={"s": 1}, sampled=False),
}


@pytest.mark.parametrize("name", MODELS)
def test_curves_and_all_that_follows(name):
    fit, pairs = nudged(MODELS[name])
    for kind, curves in CURVES.items():
        if "mean" in kind and isinstance(fit, jaxcox.VaryingFit):
            continue
        assert_allclose(curves(fit).se, jackknife(pairs, lambda f, c=curves: c(f).estimate), 1e-5)
        horizon = 13 if curves(fit).tail else 6.5
        expected = jackknife(pairs, lambda f, c=curves, t=horizon: c(f).rmst(t))
        assert_allclose(curves(fit).rmst_interval(horizon).se, expected, 1e-5)
    assert_allclose(
        fit.baseline().se, jackknife(pairs, lambda f: f.baseline().cumulative_hazard), 1e-5
    )


def test_kaplan_meier():
    def make(w):
        options = {"weights": w, "counts": "k", "cluster": "g", "tail": "constant"}
        return jaxcox.kaplan_meier(
            "Surv(start, stop, event) ~ s", cohort(), times=[4, 12], **options
        )

    curves, pairs = nudged(make)
    assert_allclose(curves.se, jackknife(pairs, lambda c: c.estimate), 1e-6)
    assert_allclose(curves.rmst_interval(13).se, jackknife(pairs, lambda c: c.rmst(13)), 1e-6)


def test_incidence():
    """Where all censoring is at the end, the weights of competing events are known."""
    rows = cohort().assign(cause=lambda d: d.cause.where((d.cause > 0) | (d.stop == 10), 2))
    formula = "Surv(stop, cause) ~ x + z + strata(s)"
    fit, pairs = nudged(lambda w: jaxcox.fit_fine_gray(formula, rows, weights=w, cluster="g"))
    expected = jackknife(pairs, lambda f: f.incidence(NEW, TIMES).estimate)
    assert_allclose(fit.incidence(NEW, TIMES).se, expected, 1e-5)


def test_discrete_time_in_the_tail():
    def make(w):
        options = {"cuts": range(0, 10), "weights": w, "cluster": "g", "partial": True}
        fit = jaxcox.fit_discrete("Surv(stop, event) ~ x + z", cohort(), **options)
        return fit.survival(NEW, [4, 14], given="at", tail="constant")

    curves, pairs = nudged(make)
    assert_allclose(curves.se, jackknife(pairs, lambda c: c.estimate), 1e-5)
    assert_allclose(curves.rmst_interval(12).se, jackknife(pairs, lambda c: c.rmst(12)), 1e-5)


def test_counts_are_repeated_subjects():
    rows = cohort()
    long = rows.loc[rows.index.repeat(rows.k)]
    fits = jaxcox.fit(PLAIN, rows, weights="w", counts="k"), jaxcox.fit(PLAIN, long, weights="w")
    assert_close(*(fit.survival(NEW, TIMES).se for fit in fits))
    assert_close(*(fit.survival(NEW, TIMES, given=1).se for fit in fits))
    assert_close(*(fit.check_ph().table for fit in fits))


@pytest.mark.parametrize("penalty", [None, jaxcox.Firth()])
def test_the_scale_of_sampling_weights_changes_nothing(penalty):
    fits = [cox(PLAIN, penalty=penalty)(cohort().w * scale) for scale in (1, 1e4)]
    for figure in (
        lambda fit: fit.summary(),
        lambda fit: fit.contrast({"x": 1, "z": -2}),
        lambda fit: fit.tests().p,
        lambda fit: fit.baseline(),
        lambda fit: fit.survival(NEW, TIMES).lower,
        lambda fit: fit.survival(NEW).quantile_interval(),
        lambda fit: fit.standardise(cohort(), TIMES).upper,
        lambda fit: fit.check_ph().table,
        lambda fit: fit.check_ph()._trend("x").values,
    ):
        assert_allclose(*map(figure, fits), 1e-5)


def test_a_population_is_a_sample():
    rows, fit = cohort(), MODELS["efron"](cohort().w)
    each = fit.survival(rows, TIMES).estimate
    fixed = fit.standardise(rows, TIMES, sampled=False).se
    for population, units in (rows, rows.g), (rows[::-1].drop(columns="g"), rows.index):
        sampling = (((each - each.mean()) / len(rows)).groupby(units).sum() ** 2).sum()
        assert_close(fit.standardise(population, TIMES).se, (fixed**2 + sampling) ** 0.5)


def test_a_stratum_within_one_cluster_still_has_an_error():
    options = {"outcome": "Surv(stop, event) ~ strata(s)", "data": cohort()}
    lone, rows = jaxcox.fit(**options, cluster="s"), jaxcox.fit(**options, robust=True)
    assert_close(lone.survival(times=TIMES).lower, rows.survival(times=TIMES).lower)


def test_equal_clusters_give_student_s_t():
    """Four copies of one group against four of another: the textbook has 6 degrees of freedom."""
    one = cohort().head(20)
    rows = pd.concat(one.assign(g=g, arm=g % 2) for g in range(8))
    allowance = jaxcox.fit("Surv(stop, event) ~ arm", rows, cluster="g")._allowance
    assert_close(allowance.coefficients, [[(8 / 6) ** 0.5], [6]])
    arm = jaxcox.fit("Surv(stop, event) ~ arm", rows, cluster="g").survival({"arm": [1]})
    assert_close(arm._reference, [[(4 / 3) ** 0.5], [3]])


def test_few_clusters_widen_limits_but_leave_the_errors():
    options = {"outcome": "Surv(stop, event) ~ x + z", "data": cohort()}
    fit = jaxcox.fit(**options, cluster="g")
    table = fit.summary()
    assert_close(table.se, np.sqrt((fit.residuals("dfbeta", by_subject=True) ** 2).sum()))
    assert (np.log(table.upper / table.hazard_ratio) > 2.3 * table.se).all()
    assert_close(fit.wald().p, table.p)
    assert_close(fit.contrast({"z": 1}).iloc[0], table.loc["z"])
    assert "few or unequal clusters" in str(fit)
    curves = fit.survival(NEW, TIMES)
    assert (np.log(curves.estimate / curves.lower) > 2.3 * curves.se / curves.estimate).all(
        axis=None
    )


def test_the_robust_check_is_a_score_test_with_the_jackknife_s_variance():
    def score(fit):
        events = fit.residuals("schoenfeld", weighted=True)
        return (cohort().stop[events.index] - 5) @ events

    fit, pairs = nudged(
        lambda w: jaxcox.fit(PLAIN, cohort(), weights=w, cluster="g", ties="breslow")
    )
    expected = (score(fit) / jackknife(pairs, score)) ** 2
    assert_allclose(fit.check_ph("identity").table.statistic[["x", "z"]], expected, 1e-5)


def test_screening_allows_for_few_clusters_as_a_fit_does():
    rows = cohort().assign(arm=cohort().g % 2, part=cohort().x.where(cohort().g > 1))
    found = jaxcox.screen("Surv(stop, event) ~ z", rows, rows[["arm"]], cluster="g")
    with pytest.warns(jaxcox.DataWarning, match="missing"):
        found = pd.concat(
            [found, jaxcox.screen("Surv(stop, event) ~ z", rows, rows[["part"]], cluster="g")]
        )
    for name in "arm", "part":
        single = jaxcox.fit(
            f"Surv(stop, event) ~ z + {name}", rows.dropna(subset=name), cluster="g"
        )
        # The working model keeps the base's coefficients, so the limits are close but not equal.
        assert_allclose(found.loc[name, "upper"], single.summary().loc[name, "upper"], 5e-3)


def test_a_population_s_clusters_and_counts():
    rows = cohort()
    named, unnamed = (jaxcox.fit(PLAIN, rows, cluster=g) for g in ("g", rows.g.to_numpy()))
    whole = named.standardise(rows, TIMES)
    assert_close(unnamed.standardise(rows, TIMES).lower, whole.lower)
    assert_close(
        named.standardise(rows.assign(g=rows.g.where(rows.x > 0)), TIMES).estimate, whole.estimate
    )
    plain = jaxcox.fit(PLAIN, rows)
    repeated = plain.standardise(rows.loc[rows.index.repeat(rows.k)], TIMES)
    assert_close(plain.standardise(rows, TIMES, counts="k").se, repeated.se)
    few = plain.standardise(rows, TIMES, cluster=rows.g % 4)
    assert_close(
        np.log(few.estimate / few.lower) * few.estimate / few.se, [[3.182446 * (4 / 3) ** 0.5] * 3]
    )


def test_weighted_matched_sets_are_the_clusters():
    rows = cohort().assign(pair=np.arange(160) // 2)
    fits = [
        jaxcox.fit("Surv(stop, event) ~ x + strata(pair)", rows, weights="w", cluster=cluster)
        for cluster in (None, "pair")
    ]
    assert_close(*(fit.summary() for fit in fits))
    assert_close(*(fit.check_ph().table for fit in fits))


@pytest.mark.parametrize("cluster", [None, "g"])
def test_a_group_without_events_does_not_fail_the_robust_check(cluster):
    rows = cohort().assign(spared=~cohort().event & (cohort().x < 0))
    options = {"weights": "w", "cluster": cluster, "penalty": jaxcox.Firth()}
    assert (
        jaxcox.fit("Surv(stop, event) ~ x + spared", rows, **options).check_ph().table.p.iloc[1]
        > 0.3
    )
