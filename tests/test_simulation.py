import numpy as np
import pandas as pd
import pytest

import jaxcox


@pytest.mark.parametrize("late_entry", [False, True])
def test_a_fit_finds_the_truth(late_entry):
    data = jaxcox.simulate(2000, [1, 0, -0.5], strata=3, correlation=0.5, late_entry=late_entry)
    outcome = "Surv(start, time, event)" if late_entry else "Surv(time, event)"
    fit = jaxcox.fit(f"{outcome} ~ . + strata(stratum)", data)
    assert data.attrs["coef"] == {"x1": 1, "x2": 0, "x3": -0.5}
    assert (abs(fit.coef - [1, 0, -0.5]) < 3 * fit.se).all()


@pytest.mark.parametrize("censoring", [0, 0.3, 0.95])
def test_options_do_what_they_say(censoring):
    options = {"correlation": 0.4, "late_entry": True, "distinct_times": 10}
    data = jaxcox.simulate(40_000, censoring=censoring, **options)
    assert 1 - data.event.mean() == pytest.approx(censoring, abs=0.01)
    np.testing.assert_allclose(data[["x1", "x2"]].cov(), [[1, 0.4], [0.4, 1]], atol=0.03)
    assert data.time.nunique() == 10
    assert (data.start < data.time).all()


def test_the_seed_decides():
    pd.testing.assert_frame_equal(jaxcox.simulate(seed=1), jaxcox.simulate(seed=1))
    assert not jaxcox.simulate(seed=1).equals(jaxcox.simulate(seed=2))


@pytest.mark.parametrize(
    "option", [{"n": 0}, {"censoring": 1}, {"coef": [np.nan]}, {"strata": 1.5}]
)
def test_bad_options(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        jaxcox.simulate(**option)
