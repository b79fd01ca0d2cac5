import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcox
from jaxcox import cox_loss, neg_log_partial_likelihood, risk_sets
from tests.support import Case, brute_force, random_case

FORMS = pytest.mark.parametrize(("late", "strata"), [(False, 0), (False, 4), (True, 0), (True, 4)])
TIES = pytest.mark.parametrize("ties", ["efron", "breslow"])
traced_loss = jax.jit(cox_loss, static_argnames=("ties", "reduction"))


def test_by_hand(x64):
    # An event at 1 with all four at risk; two tied at 2, where one is also censored.
    time, event, r = [2, 1, 2, 2], [1, 1, 0, 1], np.array([1.0, 2.0, 3.0, 4.0])
    for ties, second in ("efron", 8 - 5 / 2), ("breslow", 8):
        value = neg_log_partial_likelihood(np.log(r), risk_sets(time, event, ties=ties))
        assert value == pytest.approx(-np.log(2 / 10 * 1 / 8 * 4 / second), rel=1e-14)


@FORMS
@TIES
def test_equals_brute_force(x64, late, strata, ties):
    for seed in range(12):
        case = random_case(seed, late=late, strata=strata, times=[2, 12, 1000][seed % 3])
        eta = case.X[:, 0] * [1, 200][seed % 2]
        options = {**case.options, "weights": case.weights, "ties": ties, "reduction": "sum"}
        for loss in (cox_loss, traced_loss):
            value = loss(eta, case.time, case.event, **options)
            assert value == pytest.approx(brute_force(eta, case, ties), rel=1e-12)


@FORMS
@pytest.mark.parametrize("times", [5, 100_000])
def test_compact_risk_sets(x64, late, strata, times):
    case = random_case(1, n=1200, late=late, strata=strata, times=times)
    risk = risk_sets(case.time, case.event, **case.options, compact=True)
    value = neg_log_partial_likelihood(case.X[:, 0], risk, case.weights)
    assert value == pytest.approx(brute_force(case.X[:, 0], case), rel=1e-12)


@FORMS
def test_derivatives_equal_finite_differences(x64, late, strata):
    case = random_case(3, late=late, strata=strata)
    risk = risk_sets(case.time, case.event, **case.options)
    eta, direction, h = case.X[:, 0], case.X[:, 1], 1e-5
    gradient = jax.jit(jax.grad(lambda eta: neg_log_partial_likelihood(eta, risk, case.weights)))
    rise = brute_force(eta + h * direction, case) - brute_force(eta - h * direction, case)
    assert gradient(eta) @ direction == pytest.approx(rise / (2 * h), rel=1e-7)
    change = (gradient(eta + h * direction) - gradient(eta - h * direction)) / (2 * h)
    np.testing.assert_allclose(jax.jacfwd(gradient)(eta) @ direction, change, atol=1e-7)


@pytest.mark.parametrize("late", [False, True])
@TIES
def test_float32_derivatives_are_finite_and_absent_rows_may_hold_anything(late, ties):
    case = random_case(4, late=late, strata=4)
    case.event[case.strata == 1] = 0
    eta = np.random.default_rng(0).uniform(-500, 500, 60).astype(np.float32)
    absent = case.weights == 0

    def loss(eta, weights, time, event):
        options = {**case.options, "weights": weights, "ties": ties, "reduction": "sum"}
        return cox_loss(eta, time, event, **options)

    inputs = np.where(absent, np.nan, eta), case.weights
    inputs += np.where(absent, np.nan, case.time), np.where(absent, 7, case.event)
    value, gradients = jax.jit(jax.value_and_grad(loss, (0, 1)))(*inputs)
    assert value.dtype == np.float32
    assert value == pytest.approx(brute_force(eta.astype(float), case, ties), rel=1e-5)
    for derivative in jax.tree.leaves([gradients, jax.jit(jax.hessian(loss, (0, 1)))(*inputs)]):
        assert np.isfinite(derivative).all()
    assert not gradients[0][absent].any()


@pytest.mark.parametrize("spoil", ["time", "event", "start", "weights", "strata", "backwards"])
def test_impossible_values_give_nan(spoil):
    inputs = {"time": [3.0, 2, 1], "event": [1.0, 0, 1], "start": [0.0] * 3}
    inputs |= {"weights": [1.0] * 3, "strata": [0.0] * 3}
    inputs = {name: np.array(values) for name, values in inputs.items()}
    bad = {"event": 2, "weights": -1, "backwards": 5}.get(spoil, np.nan)
    inputs["start" if spoil == "backwards" else spoil][1] = bad
    for loss in (cox_loss, traced_loss):
        value, gradient = jax.value_and_grad(loss)(jnp.zeros(3), **inputs)
        assert np.isnan(value)
        assert np.isnan(gradient).any()


def test_signed_multipliers(x64):
    case = random_case(5, late=True, strata=3)
    risk = risk_sets(case.time, case.event, **case.options)
    multipliers = np.zeros(risk.points)
    multipliers[risk.point[risk.event]] = np.cos(case.time[risk.event])
    value = neg_log_partial_likelihood(case.X[:, 0], risk, case.weights, multipliers=multipliers)
    assert value == pytest.approx(brute_force(case.X[:, 0], case, multiplier=np.cos), rel=1e-12)


def test_vmap_over_outcomes_and_stacked_risk_sets_equal_a_loop():
    cases = [random_case(seed, late=True, strata=3) for seed in range(4)]
    stacked = Case(*map(np.stack, zip(*cases, strict=True)))
    expected = [brute_force(case.X[:, 0], case) for case in cases]

    def loss(case):
        risk = risk_sets(case.time, case.event, **case.options)
        return neg_log_partial_likelihood(case.X[:, 0], risk, case.weights)

    np.testing.assert_allclose(jax.jit(jax.vmap(loss))(stacked), expected, rtol=1e-5)
    risks = [risk_sets(case.time, case.event, **case.options) for case in cases]
    risks = jax.tree.map(lambda *parts: np.stack(parts), *risks)
    values = jax.vmap(neg_log_partial_likelihood)(stacked.X[..., 0], risks, stacked.weights)
    np.testing.assert_allclose(values, expected, rtol=1e-5)


def test_mean_divides_by_the_weight_of_the_events():
    case = random_case(6)
    value = cox_loss(case.X[:, :1], case.time, case.event, weights=case.weights)
    assert value == pytest.approx(
        brute_force(case.X[:, 0], case) / (case.weights @ case.event), rel=1e-5
    )


def test_half_precision_is_accumulated_in_float32():
    case = random_case(7)
    eta = jnp.asarray(case.X[:, 0], jnp.bfloat16)
    value = cox_loss(eta, case.time, case.event, weights=case.weights, reduction="sum")
    assert value == pytest.approx(brute_force(np.asarray(eta, float), case), rel=1e-5)


def test_large_times_stay_apart():
    case = random_case(8, times=50, late=True)
    time, start = case.time + 1.7e9, case.start + 1.7e9
    expected = brute_force(case.X[:, 0], case)
    options = {"weights": case.weights, "reduction": "sum"}
    ranks, start_ranks = jaxcox.rank_times(time, start)
    values = [
        cox_loss(case.X[:, 0], time, case.event, start=start, **options),
        jax.jit(lambda event: cox_loss(case.X[:, 0], time, event, start=start, **options))(
            case.event
        ),
        traced_loss(case.X[:, 0], ranks, case.event, start=start_ranks, **options),
    ]
    np.testing.assert_allclose(values, expected, rtol=1e-5)


def test_wrong_shapes_and_options_are_refused():
    three = np.ones(3)
    for arguments, options, message in [
        ((np.ones((3, 2)), three, three), {}, "`eta`"),
        ((three, three, np.ones(4)), {}, "`event`"),
        ((three, three, three), {"weights": 1.0}, "`weights`"),
        ((three, three, three), {"start": np.ones((1, 3))}, "`start`"),
        ((three, three, three), {"ties": "Efron"}, "`ties`"),
        ((three, three, three), {"reduction": "none"}, "`reduction`"),
    ]:
        with pytest.raises(ValueError, match=message):
            cox_loss(*arguments, **options)
