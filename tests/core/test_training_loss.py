"""`cox_loss` as a training loop meets it: traced, in float32, on batches of any make-up."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, PartitionSpec

import jaxcox
from jaxcox import cox_loss
from tests.support import brute_force, random_case

step = jax.jit(jax.value_and_grad(cox_loss))


def batch_of(case):
    return {"time": case.time, "event": case.event == 1, "weights": case.weights, **case.options}


def test_padding_changes_nothing_and_no_events_give_zero():
    case = random_case(0, 300, late=True, strata=3, times=40)
    eta, batch = case.X[:, :1], batch_of(case)
    value, gradient = step(eta, **batch)
    total = brute_force(eta[:, 0], case)
    assert value == pytest.approx(total / (case.weights @ case.event), rel=1e-5)
    assert gradient.shape == (300, 1)

    absent = case.weights == 0
    spoilt = {name: np.where(absent, np.nan, batch[name]) for name in ("time", "start")}
    padded = step(np.where(absent[:, None], np.nan, eta), **batch | spoilt)
    np.testing.assert_allclose(padded[0], value, rtol=1e-6)
    np.testing.assert_allclose(padded[1], gradient, atol=1e-8)
    assert not padded[1][absent].any()

    for nothing in {"event": np.zeros(300, bool)}, {"weights": np.zeros(300)}:
        assert not any(np.any(part) for part in step(eta, **batch | nothing))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_loses_nothing_but_the_last_rounding(dtype):
    case = random_case(1, 60)
    eta, weights = jnp.asarray(8 * case.X[:, 0], dtype), 1e4 * case.weights  # beyond float16
    slope = jax.value_and_grad(lambda eta: cox_loss(eta, case.time, case.event, weights=weights))
    (value, gradient), expected = slope(eta), slope(eta.astype(np.float32))
    assert (value, value.dtype) == (expected[0], np.float32)
    np.testing.assert_array_equal(gradient, expected[1].astype(dtype))


@pytest.mark.parametrize("distinct_times", [None, 3])
def test_float32_gradient_at_a_million_rows(distinct_times):
    data = jaxcox.simulate(1_000_000, [1.0], distinct_times=distinct_times)
    outcome = jaxcox.rank_times(data["time"]), data["event"].to_numpy(bool)
    weights = np.full(len(data), 0.3, np.float32)
    for spread in (0, 1):  # equal terms are the hard case: their rounding errors add up
        eta = spread * data["x1"].to_numpy(np.float32) + 10
        value, gradient = step(eta, *outcome, weights=weights)
        with jax.enable_x64(True):
            exact, slope = map(np.asarray, step(eta.astype(float), *outcome, weights=weights))
        assert float(value) == pytest.approx(exact, rel=1e-5)
        assert np.linalg.norm(np.asarray(gradient) - slope) < 1e-4 * np.linalg.norm(slope)


def test_inside_shard_map():
    case, rows = random_case(2, 200), PartitionSpec("rows")
    mesh = Mesh(np.array(jax.devices()[:1]), "rows")

    @jax.shard_map(mesh=mesh, in_specs=rows, out_specs=PartitionSpec())
    def loss(eta, batch):
        return jax.lax.pmean(cox_loss(eta, **batch, reduction="sum"), "rows")

    value = jax.jit(loss)(case.X[:, 0], batch_of(case))
    assert value == pytest.approx(brute_force(case.X[:, 0], case), rel=1e-5)
