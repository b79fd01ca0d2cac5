"""The eager solvers' shortcut for small predictors, and stopping them."""

import signal
import threading

import numpy as np
import pytest

import jaxcox
from jaxcox.core import compiled, stopping, sums

MODEL = "Surv(time, status) ~ karno + celltype"


@pytest.mark.parametrize("excess", [-10, 10, 1000])
def test_a_predictor_near_or_past_the_bound_gives_the_same_fit(veteran, excess):
    model = f"{MODEL} + strata(trt)"
    plain = jaxcox.fit(model, veteran)
    # An offset that is constant within strata changes nothing but the size of the sums.
    moved = jaxcox.fit(model, veteran, offset=(2 * veteran.trt - 3) * (sums.BOUND + excess))
    np.testing.assert_allclose(moved.summary(), plain.summary(), rtol=1e-8)
    np.testing.assert_allclose(moved.tests(), plain.tests(), rtol=1e-8)


@pytest.mark.parametrize("side", [-1, 1])
def test_weights_count_towards_the_bound(veteran, side):
    options = {"weights": np.full(len(veteran), 1e100**side), "robust": False}
    plain = jaxcox.fit(MODEL, veteran, **options)
    moved = jaxcox.fit(MODEL, veteran, offset=np.full(len(veteran), 130 * side), **options)
    np.testing.assert_allclose(moved.se, plain.se, rtol=1e-8)
    np.testing.assert_allclose(plain.se * 1e50**side, jaxcox.fit(MODEL, veteran).se, rtol=1e-8)


class Interrupting(set):
    """Sends Ctrl-C when a search asks for the second time whether it is awaited."""

    def __init__(self):
        self.answers, self.left, self.ended = [], threading.Event(), threading.Event()

    def discard(self, call):
        super().discard(call)
        self.left.set()

    def __contains__(self, call):
        if len(self.answers) == 1:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            self.left.wait(10)
        self.answers.append(super().__contains__(call))
        if not self.answers[-1]:
            self.ended.set()
        return self.answers[-1]


@pytest.mark.parametrize(
    "fit",
    [jaxcox.fit, lambda *model: jaxcox.fit_discrete(*model, cuts=[0, 30, 90])],
    ids=["cox", "discrete"],
)
def test_ctrl_c_ends_a_long_search_at_its_next_step(veteran, monkeypatch, fit):
    import polars  # noqa: F401  (its signal handler makes waits resume, which hid Ctrl-C)

    whole = fit(MODEL, veteran)
    monkeypatch.setattr(compiled, "_STOPPABLE_WORK", 0)
    with monkeypatch.context() as patch:
        patch.setattr(stopping, "_awaited", awaited := Interrupting())
        with pytest.raises(KeyboardInterrupt):
            fit(MODEL, veteran)
        assert awaited.ended.wait(10)
    np.testing.assert_array_equal(fit(MODEL, veteran).coef, whole.coef)
    assert awaited.answers == [True, False]
