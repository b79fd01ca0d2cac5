"""Large samples take other paths. k copies of a sample, each in its own strata, have its
coefficients, k times its log-likelihood and 1/k of its variance."""

import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox.core import products, solver

MODEL = "Surv(time, event) ~ ."


@pytest.fixture
def used(monkeypatch):
    """The names of the large-sample functions that ran and gave a result."""
    names = set()

    def watch(module, name):
        function = getattr(module, name)

        def watched(*args, **options):
            if (result := function(*args, **options)) is not None:
                names.add(name)
            return result

        monkeypatch.setattr(module, name, watched)

    watch(solver, "guessed_cov")
    watch(products, "streamed_gram")
    return names


def assert_copies_agree(model, small, k, **options):
    large = pd.concat([small.assign(stratum=small.stratum * k + i) for i in range(k)])
    large = large.sample(frac=1, random_state=0)
    one, many = (jaxcox.fit(model, data, strata="stratum", **options) for data in (small, large))
    assert many.converged
    np.testing.assert_allclose((many.coef - one.coef) / many.se, 0, atol=1e-6)
    np.testing.assert_allclose(many.se * np.sqrt(k), one.se, rtol=1e-6)
    np.testing.assert_allclose(many.loglik / k, one.loglik, rtol=1e-10)
    np.testing.assert_allclose(many.predict(), one.predict()[large.index], atol=1e-6)


def test_guessed_start_and_streamed_hessian(used):
    small = jaxcox.simulate(2000, np.linspace(-1, 1, 8), strata=2, distinct_times=700)
    assert_copies_agree(MODEL, small, 65)
    assert used == {"guessed_cov", "streamed_gram"}


def test_100_000_tiny_strata():
    small = jaxcox.simulate(1000).assign(stratum=np.arange(1000) // 2)
    assert_copies_agree(MODEL, small, 200)


def test_weighted_start_stop_rows():
    small = jaxcox.simulate(2000, strata=2, late_entry=True, distinct_times=700)
    small["w"] = np.random.default_rng(0).uniform(0.5, 2, 2000)
    assert_copies_agree("Surv(start, time, event) ~ .", small, 10, weights="w", robust=False)


def test_a_column_that_is_aliased_only_within_strata_undoes_the_guessed_start():
    frame = jaxcox.simulate(130_000, np.linspace(-1, 1, 7), strata=130, distinct_times=700)
    plain = jaxcox.fit(MODEL, frame, strata="stratum")
    with pytest.warns(jaxcox.DataWarning, match="Aliased.*`twin`"):
        fit = jaxcox.fit(MODEL, frame.assign(twin=frame.x1 + frame.stratum % 3), strata="stratum")
    np.testing.assert_allclose(fit.coef, [*plain.coef, np.nan], atol=1e-9)


def test_solve_in_float32_from_a_guessed_start():
    frame = jaxcox.simulate(130_000, np.linspace(-1, 1, 4))
    risk = jaxcox.risk_sets(frame.time, frame.event, compact=True)
    found = jaxcox.solve(frame.filter(like="x").to_numpy(), risk)
    assert found.converged
    assert found.coef.dtype == np.float32
    np.testing.assert_allclose(found.coef, jaxcox.fit(MODEL, frame).coef, atol=1e-4)
