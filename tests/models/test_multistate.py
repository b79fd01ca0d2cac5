import pickle
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.linalg import expm

import jaxcox
from jaxcox.inference.chains import Beyond, Chains, Jumps
from tests.models.histories import causes, fit_stays, mgus
from tests.support import assert_close, assert_same_fit

NEW = pd.DataFrame({"age": [60, 80], "sex": ["F", "M"]}, ["a", "b"])
ILL = ("mgus", "pcm")


@cache
def fitted():
    return fit_stays("age + sex", mgus())


@cache
def replicates():
    return fitted().bootstrap(200, seed=0, progress=False)


def test_training_rows_have_a_predictor_for_their_open_transitions():
    own, rows = fitted().predict(), mgus()
    is_open = rows["from"].to_numpy()[:, None] == own.columns.get_level_values("from").to_numpy()
    np.testing.assert_allclose(own, fitted().predict(rows).where(is_open), 1e-12)


def test_tables_and_printing():
    fit = fitted()
    assert fit.transitions.to_numpy().tolist() == [[106, 869, 409], [0, 94, 12]]
    assert fit.states.tolist() == ["mgus", "pcm", "dead"]
    assert fit.coef.index.names == ["from", "to", "column"]
    assert fit.coef["pcm", "dead"].index.tolist() == ["age", "sex[T.M]"]
    assert (fit.n, fit.n_events, fit.df) == (1490, 1069, 6)
    assert "(censored)" in str(fit)
    assert "1,384 clusters of id" in fit._repr_html_()
    assert fit.wald("age").df.tolist() == [3]
    assert_close(fit.wald((*ILL, "age")).statistic, fit.summary().z[*ILL, "age"] ** 2)
    assert_close(fit.predict(NEW).loc["b", ILL], fit.coef[ILL] @ [80, 1])
    assert str(pickle.loads(pickle.dumps(fit))) == str(fit)


def test_order_pieces_and_derived_states_change_nothing():
    rows = mgus()
    cut = rows[(rows.start < 200) & (rows.stop > 200)]
    rows = pd.concat([rows.drop(cut.index), cut.assign(stop=200, to="none"), cut.assign(start=200)])
    rows = rows.sample(frac=1, random_state=0)
    assert_same_fit(fit_stays("age + sex", rows), fitted())
    derived = fit_stays("age + sex", rows, from_column=None)
    assert_close(derived.coef["entry", "pcm"], fitted().coef[ILL])
    assert_close(derived.se["pcm", "dead"], fitted().se["pcm", "dead"])


def test_a_row_without_a_covariate_still_moves_its_subject():
    rows = mgus().assign(age=lambda d: d.age.mask((d.to == "pcm") & (d.id % 2 == 0)))
    derived = fit_stays("age + sex", rows, from_column=None)
    assert_close(derived.coef["pcm", "dead"], fitted().coef["pcm", "dead"])


def test_a_transition_s_own_column_may_be_missing_elsewhere():
    rows = mgus().assign(onset=lambda d: d.start.where(d["from"] == "pcm"))
    fit = fit_stays("age + sex", rows, formulas={("pcm", "dead"): "onset", ILL: "1"})
    assert not fit.notes
    assert fit.coef.index.get_level_values("column").tolist() == ["age", "sex[T.M]", "onset"]
    assert_close(fit.coef["mgus", "dead"], fitted().coef["mgus", "dead"])
    found = fit.state_probabilities(NEW.assign(onset=[np.nan, 50]), 100).estimate
    assert np.isnan(found[0]).all()
    assert_close(found[1].sum(), 1)


def test_counts_equal_repeated_subjects():
    rows = mgus().assign(n=lambda d: 1 + (d.id % 4 == 0))
    twice = rows[rows.n == 2].assign(id=lambda d: -d.id)
    counted, repeated = (
        fit_stays("age", rows, counts="n"),
        fit_stays("age", pd.concat([rows, twice])),
    )
    assert_same_fit(counted, repeated)
    assert counted.transitions.equals(repeated.transitions)
    assert_close(*(fit.state_probabilities(NEW, 90).estimate for fit in (counted, repeated)))


def test_an_offset_acts_in_every_transition():
    pooled = fit_stays("age + sex", mgus(), shared="age")
    slope = pooled.coef["all", "all", "age"]
    fixed = fit_stays("sex + offset(known)", mgus().assign(known=lambda d: slope * d.age))
    new = NEW.assign(known=slope * NEW.age)
    assert_close(*(fit.state_probabilities(new, 90).estimate for fit in (pooled, fixed)))


def test_chapman_kolmogorov_with_a_state_and_start_for_each_row():
    fit, new = fitted(), NEW.loc[["b"] * 3].assign(now=["mgus", "pcm", "dead"], at=24)
    whole = fit.state_probabilities(NEW, [24, 100])
    later = fit.state_probabilities(new, [100, 5, 24], initial="now", start="at")
    assert_close(whole.estimate[1, 0] @ later.estimate[:, 0], whole.estimate[1, 1])
    spent = whole.expected_time.estimate[1]
    assert_close(spent[0] + whole.estimate[1, 0] @ later.expected_time.estimate[:, 0], spent[1])
    assert np.isnan(later.estimate[:, 1]).all()
    assert_close(later.estimate[:, 2], np.eye(3))


def test_extreme_covariates_give_probabilities():
    new = pd.DataFrame({"age": [-1e300, -1e4, 150, 400, 1e4, 1e300], "sex": "M"})
    found = fitted().state_probabilities(new).estimate
    assert np.all((found >= 0) & (found <= 1))
    np.testing.assert_allclose(found.sum(axis=2), 1, atol=1e-14)
    assert_close(found[[0, -1], -1], [[1, 0, 0], [0, 0, 1]])


def test_a_step_is_the_matrix_exponential():
    moves, sizes = np.argwhere(~np.eye(3, dtype=bool)), [1e-4, 1, 30, 1e4]
    rates = np.random.default_rng(0).exponential(size=(4, 6)) ** 3 * np.array(sizes)[:, None]
    logs = np.append(np.zeros(6), -np.inf)[:, None]
    jumps = Jumps(moves, np.ones(6), np.arange(6), np.zeros(6, int), logs, False)
    zeros = np.zeros(4, int)
    chains = Chains(np.log(rates), zeros, np.eye(3)[zeros], np.zeros(4), zeros)
    followed = jumps.follow(chains, np.ones(1), Beyond(np.ones((1, 1)), None, None))
    for own, found in zip(rates, followed[0, :, 0], strict=True):
        generator = np.zeros((3, 3))
        generator[tuple(moves.T)] = own
        assert_close(found, expm(generator - np.diag(generator.sum(axis=1)))[0])


def test_baseline_gives_the_chance_of_staying():
    fit = fitted()
    base = fit.baseline().query("time <= 100").groupby(["from", "to"]).cumulative_hazard.last()
    hazard = np.exp(fit.predict(NEW)["mgus"]) @ base["mgus"]
    assert_close(fit.state_probabilities(NEW, 100).estimate[:, 0, 0], np.exp(-hazard))


def test_aalen_johansen_without_censoring_counts_subjects():
    rows = pd.DataFrame({"time": [0, 1, 1, 2, 3], "cause": [1, 1, 2, 2, 1]})
    with pytest.warns(jaxcox.DataWarning, match="No row is censored"):
        fit = jaxcox.fit_multistate("Surv(time, cause) ~ 1", rows, ties="breslow")
    assert_close(
        5 * fit.state_probabilities().estimate[0], [[4, 1, 0], [2, 2, 1], [1, 2, 2], [0, 3, 2]]
    )


def test_bootstrap_replicates_are_weighted_fits(capsys):
    boot = replicates()
    again = [fit_stays("age + sex", mgus(), weights=boot.weights(i)) for i in range(2)]
    np.testing.assert_allclose((again[1].coef - boot.coef.iloc[1]) / boot.se, 0, atol=1e-4)
    np.testing.assert_allclose(boot.se, fitted().se, rtol=0.2)
    found = fitted().state_probabilities(NEW, [60, 120], bootstrap=boot)
    assert np.all((found.lower < found.estimate) & (found.estimate < found.upper))
    assert "limits" in str(found.expected_time)

    first_two = replace(boot, _draws=boot._draws[:2])  # their percentiles are their range
    two = fitted().state_probabilities(NEW, [60, 120], bootstrap=first_two, progress=True)
    assert "curves" in capsys.readouterr().err
    each = [fit.state_probabilities(NEW, [60, 120]) for fit in again]
    np.testing.assert_allclose(two.lower, np.minimum(*(p.estimate for p in each)), 1e-4)
    spent = [p.expected_time.estimate for p in each]
    np.testing.assert_allclose(two.expected_time.upper, np.maximum(*spent), 1e-4)


def test_anova_compares_shared_with_separate_coefficients():
    shared, separate, other = (
        fit_stays(terms, mgus(), robust=False, shared=names)
        for terms, names in (("age + sex", "age"), ("age + sex", None), ("age", None))
    )
    test = jaxcox.anova(shared, separate).iloc[-1]
    assert_close([test.statistic, test.df], [2 * (separate.loglik - shared.loglik), 2])
    assert_close(jaxcox.anova(shared).statistic.sum(), shared.tests().statistic.likelihood_ratio)
    with pytest.raises(ValueError, match="not nested"):
        jaxcox.anova(other, shared)


def test_residuals_by_subject_give_the_robust_variance():
    dfbeta = fitted().residuals("dfbeta", by_subject=True)
    assert_close(dfbeta.T @ dfbeta, fitted().cov)


def test_stacked_plot():
    found = fitted().state_probabilities(NEW, 240)
    ax = found.plot(1)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["dead", "pcm", "mgus"]
    assert ax.get_xlim() == (0, 240)
    pyplot.close(ax.figure)
    with pytest.raises(ValueError, match="shows one row"):
        found.plot()


def changed(**values):
    """Subject 56 falls ill at 29; this changes the row that follows."""
    rows = mgus().copy()
    for name, value in values.items():
        rows.loc[(rows.id == 56) & (rows.start > 0), name] = value
    return rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ({"start": 20}, {}, "overlap in time, for `id` 56"),
        ({"from": "mgus"}, {}, "without a transition, for `id` 56. The first is in 'pcm'"),
        ({"from": "mgus", "start": 30, "age": np.nan}, {}, "without a transition, for `id` 56"),
        ({"stop": 29}, {"from_column": None}, "states of later rows depend on them"),
        ({}, {"censored": 0}, "not `censored=0`"),
        ({}, {"id": None}, "which rows belong together"),
        ({}, {"ties": "exact"}, "`ties` must be"),
        ({}, {"formulas": {("dead", "pcm"): "age"}}, "not an observed transition"),
        ({}, {"formulas": {ILL: "strata(sex)"}}, "main formula"),
        ({}, {"formulas": {ILL: ". + hgb"}}, "terms by name"),
        ({}, {"from_column": "futime"}, "can have 100 states"),
        ({}, {"formulas": ["age"]}, "maps transitions to terms"),
        ({}, {"shared": True}, "the terms are"),
        ({}, {"shared": "hgb"}, "the terms are"),
        ({}, {"shared": {"sex": [ILL, ("pcm", "dead")]}, "formulas": {ILL: "1"}}, "lacks that"),
        ({}, {"shared": "scale(age)", "formulas": {ILL: "scale(age) + hgb"}}, "differently"),
    ],
)
def test_refused_models(rows, options, message):
    with pytest.raises(ValueError, match=message):
        fit_stays("scale(age) + sex", changed(**rows), **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial": "well"}, "no state 'well'"),
        ({"initial": [0.5, 0.2, 0.2]}, "sum to 1"),
        ({"start": 12}, "say which state"),
        ({"method": "aalen-johansen"}, "has no covariates"),
        ({"bootstrap": True}, "whole number"),
    ],
)
def test_refused_requests(options, message):
    with pytest.raises(ValueError, match=message):
        fitted().state_probabilities(NEW, 60, **options)


def test_limits_need_this_fit_s_bootstrap():
    with pytest.raises(ValueError, match="bootstrap=200"):
        _ = fitted().state_probabilities(NEW, 60).lower
    with pytest.raises(ValueError, match="this fit's"):
        fit_stays("age", mgus()).state_probabilities(NEW, 60, bootstrap=replicates())


def test_competing_risks_from_arrays():
    rows = causes()
    named = jaxcox.fit_multistate("Surv(time, cause) ~ age", rows, ties="breslow")
    outcome = jaxcox.Surv(rows.time, rows.cause)
    assert_same_fit(jaxcox.fit_multistate(outcome, rows[["age"]].to_numpy(), ties="breslow"), named)


def test_the_starting_mix_is_by_stratum_and_as_of_the_start():
    """The expected values are counted by hand, and are R's."""
    rows = pd.DataFrame(
        {
            "id": range(10),
            "arm": list("aaaaaabbbb"),
            "state": ["well"] * 4 + ["ill"] * 5 + ["well"],
            "start": [0, 0, 0, 0, 5, 5, 0, 0, 0, 0],
            "stop": [2, 3, 8, 9, 7, 9, 1, 4, 6, 6],
            "to": ["dead", "none"] * 5,
        }
    )
    roles = {"id": "id", "from_column": "state", "censored": "none"}
    fit = jaxcox.fit_multistate("Surv(start, stop, to) ~ strata(arm)", rows, **roles)

    def shares(time, **options):
        return fit.state_probabilities(times=time, **options).to_frame()[["well", "ill", "dead"]]

    assert_close(shares(2), [[0.75, 0, 0.25], [0.25, 0.5, 0.25]])
    assert_close(shares(5.5, start=5), [[0.5, 0.5, 0], [0.5, 0.5, 0]])


@pytest.mark.parametrize("model", [jaxcox.fit_multistate, jaxcox.fit_fine_gray])
def test_rows_that_may_be_one_subject_need_an_id(model):
    rows = {
        "start": [0, 2, 0],
        "stop": [2, 5, 4],
        "to": [0, 1, 2],
        "site": [1, 1, 2],
        "x": [0, 1, 1],
    }
    with pytest.raises(ValueError, match="`id=`"):
        model("Surv(start, stop, to) ~ x", rows, cluster="site")


def test_fine_gray_refuses_strata_that_change():
    rows = {"start": [0, 2, 0], "stop": [2, 5, 1], "to": [0, 1, 2], "id": [1, 1, 2], "s": [0, 1, 0]}
    with pytest.raises(ValueError, match=r"stratum changes.*tv\("):
        jaxcox.fit_fine_gray("Surv(start, stop, to) ~ strata(s)", rows, id="id")


def test_a_starting_mix_needs_subjects():
    rows = {"state": ["well", "well", "ill"], "stay": [1, 3, 2], "to": ["ill", "none", "dead"]}
    fit = jaxcox.fit_multistate("Surv(stay, to) ~ 1", rows, from_column="state", censored="none")
    with pytest.raises(ValueError, match=r"`initial=`.*`id=`"):
        fit.state_probabilities(times=1)
