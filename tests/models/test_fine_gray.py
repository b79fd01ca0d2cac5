import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from scipy.special import logsumexp

import jaxcox
from tests.models.histories import causes
from tests.support import assert_close, assert_same_fit

FORMULA = "Surv(time, cause) ~ age + sex"
NEW = pd.DataFrame({"age": [60, 80], "sex": ["F", "M"]})


@cache
def fitted():
    return jaxcox.fit_fine_gray(FORMULA, causes())


def defined_loglik(rows, eta):
    """Fine and Gray's likelihood for untied events, one risk set at a time."""
    total = 0.0
    for _, own in rows.assign(eta=eta).groupby("group"):
        own = own.sort_values("time")
        at_risk = own.w[::-1].cumsum()[::-1]
        uncensored = (1 - own.w * (own.cause == 0) / at_risk).cumprod().shift(fill_value=1)
        for i in own.index[own.cause == 1]:
            share = np.where(
                own.time >= own.time[i], 1, (own.cause > 1) * uncensored[i] / uncensored
            )
            total += own.w[i] * (
                own.eta[i] - logsumexp(own.eta[share > 0], b=(own.w * share)[share > 0])
            )
    return total


def test_weights_strata_and_a_wide_offset_follow_the_definition():
    random, n = np.random.default_rng(0), 90
    rows = pd.DataFrame({"time": random.normal(size=n), "x": random.normal(size=n)})
    rows = rows.assign(cause=random.integers(4, size=n), group=random.integers(6, size=n))
    rows = rows.assign(w=random.uniform(0.2, 3, n), known=900 * rows.group + random.normal(size=n))
    rows.loc[(rows.group == 2) & (rows.cause == 1), "cause"] = 2
    formula = "Surv(time, cause) ~ x + strata(group) + offset(known)"
    fit = jaxcox.fit_fine_gray(formula, rows, weights="w")
    assert_close(fit.loglik, defined_loglik(rows, fit.predict()))
    for step in (-1e-3, 1e-3):
        assert defined_loglik(rows, fit.predict() + step * rows.x) < fit.loglik


def test_counts_equal_repeated_rows():
    rows = causes().assign(n=lambda d: 1 + (d.id % 3 == 0))
    counted = jaxcox.fit_fine_gray(FORMULA, rows, counts="n")
    repeated = jaxcox.fit_fine_gray(FORMULA, rows.loc[rows.index.repeat(rows.n)])
    assert_same_fit(counted, repeated)
    assert counted.n_competing == repeated.n_competing


def test_bootstrap_replicates_have_their_own_censoring_curve(capsys):
    boot = fitted().bootstrap(2, progress=False)
    again = [jaxcox.fit_fine_gray(FORMULA, causes(), weights=boot.weights(i)) for i in range(2)]
    np.testing.assert_allclose(boot.coef, [fit.coef for fit in again], 1e-5)
    found = fitted().incidence(NEW, [60, 200], bootstrap=boot, progress=True)
    assert "curves" in capsys.readouterr().err
    each = [fit.incidence(NEW, [60, 200]).estimate for fit in again]
    np.testing.assert_allclose(found.upper, np.maximum(*each), 1e-5)


def test_incidence_is_not_scored_as_survival():
    outcome = jaxcox.Surv(causes().time, causes().cause == 1)
    for bootstrap in (None, 2):
        incidence = fitted().incidence(causes(), [60], bootstrap=bootstrap)
        assert str(incidence).startswith("Cumulative incidence")
        for metric in (jaxcox.metrics.brier, jaxcox.metrics.auc, jaxcox.metrics.calibration):
            with pytest.raises(TypeError, match="not survival curves"):
                metric(outcome, incidence)


def test_incidence_is_shown_rising():
    fit = pickle.loads(pickle.dumps(fitted()))
    found = fit.incidence(NEW, [60, 200])
    assert ((found.lower < found.estimate) & (found.estimate < found.upper)).all(axis=None)
    assert_close(fit.standardise(NEW, [60, 200]).estimate.iloc[0], found.estimate.mean())
    assert "Competing events: 854" in str(fit)
    assert f"{found.estimate.iloc[0, 0]:.4g}" in str(found)
    ax = found.plot()
    assert_close(ax.lines[0].get_ydata()[[0, -1]], [0, found.estimate.iloc[0, 1]])
    pyplot.close(ax.figure)


def test_what_has_no_meaning_is_refused():
    with pytest.raises(ValueError, match="`cause` must be one of the events in `cause`, 1, 2"):
        jaxcox.fit_fine_gray(FORMULA, causes(), cause=0)
    with pytest.raises(ValueError, match=r"Use `incidence"):
        fitted().survival(NEW, 60)
    with pytest.raises(ValueError, match="competing events as censored"):
        fitted().concordance()


@pytest.mark.parametrize(
    ("subject", "start", "cause", "message"),
    [
        ([7, 7, 8], [0, 2, 0], [2, 1, 0], "Rows follow an event, for `id` 7"),
        ([7, 7, 8], [0, 3, 0], [0, 1, 2], "has a gap, for `id` 7"),
        ([7, 8, 9], [0, 3, 3], [2, 1, 0], "Nobody is under observation .* `id` 7"),
    ],
)
def test_broken_follow_up_is_refused(subject, start, cause, message):
    rows = pd.DataFrame({"id": subject, "start": start, "stop": [2, 5, 6], "cause": cause})
    with pytest.raises(ValueError, match=message):
        jaxcox.fit_fine_gray("Surv(start, stop, cause) ~ 1", rows, id="id")
