import numpy as np
import pytest
from matplotlib import pyplot

import jaxcox
from tests.support import assert_close


@pytest.fixture
def ax():
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()
    pyplot.close(figure)


@pytest.fixture
def fit(veteran):
    # Typeset as mathematics, this name would fail to draw.
    data = veteran.assign(cell=veteran.celltype.replace("large", r"$\nope$"))
    return jaxcox.fit("Surv(time, status) ~ cell + karno", data)


def test_forest(fit, ax):
    assert fit.plot(ax=ax) is ax
    assert_close(ax.lines[-1].get_xdata(), fit.summary().hazard_ratio)


def test_curves(fit, ax):
    new = {"cell": "adeno", "karno": 60}
    assert fit.survival(new, [200]).plot(ax=ax) is ax
    times, estimate = ax.lines[0].get_data()
    assert (times[0], times[-1], len(ax.collections)) == (0, 200, 1)
    assert_close(estimate, fit.survival(new, times).estimate.iloc[0])


def test_numbers_at_risk(veteran, ax):
    by = np.where(veteran.trt == 1, r"$\nope$", "_other")
    jaxcox.kaplan_meier("Surv(time, status)", veteran, by).plot(ax=ax, at_risk=True)
    assert {"69", "68"} <= {text.get_text() for text in ax.texts}
    assert len(ax.get_legend().get_texts()) == 2


@pytest.mark.parametrize("term", [None, "cell", "cell[T.adeno]"])
def test_trend(fit, ax, term):
    assert fit.check_ph().plot(term, ax=ax) is ax
    assert len(ax.collections[0].get_offsets()) == fit.n_events


def test_martingale_residuals(fit, veteran, ax):
    for against in ("karno", veteran.karno):
        dots = fit.plot_residuals(against, ax=ax).collections[-2].get_offsets()
        assert_close(dots[:, 0] @ dots[:, 1], veteran.karno @ fit.residuals())
        assert_close(np.sort(dots[:, 0]), np.sort(veteran.karno))


def test_bands_can_be_left_out(veteran):
    curves = jaxcox.kaplan_meier("Surv(time, status)", veteran, by="trt")
    assert [len(curves.plot(bands=bands).collections) for bands in (True, False)] == [2, 0]
