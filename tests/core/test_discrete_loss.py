import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcox import discrete_loss

# Three subjects, who fail in intervals 1, 3 and 2. The second is the control.
INTERVAL, TREATED = np.array([1, 3, 2]), np.array([1.0, 0, 1])


def three_subjects(coef):
    logits = coef[None, :3] + coef[3] * TREATED[:, None]
    return discrete_loss(logits, INTERVAL, np.ones(3, bool), reduction="sum")


def test_three_subjects_by_hand(x64):
    slope, bend = jax.jit(jax.grad(three_subjects)), jax.jit(jax.hessian(three_subjects))
    coef, information = np.zeros(4), np.diag([0.75, 0.5, 0.25, 0.75])
    information[3, :3] = information[:3, 3] = 0.5, 0.25, 0
    assert three_subjects(coef) == pytest.approx(6 * np.log(2))
    np.testing.assert_allclose(-slope(coef), [-0.5, 0, 0.5, 0.5], atol=1e-15)
    np.testing.assert_allclose(bend(coef), information, atol=1e-15)
    for _ in range(6):  # with the penalty |coef|^2 / 2
        coef = coef - np.linalg.solve(bend(coef) + np.eye(4), slope(coef) + coef)
    np.testing.assert_allclose(coef, [-0.404012, -0.068005, 0.401058, 0.411337], atol=1e-6)


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_equals_the_bernoulli_terms_whatever_unused_cells_hold(link):
    random = np.random.default_rng(0)
    logits, weights = random.normal(-1, 1, (40, 6)), random.integers(3, size=40) / 2
    start, interval = np.sort(random.integers(7, size=(2, 40)), axis=0)
    event = (random.random(40) < 0.6) & (interval > start)
    hazard = 1 / (1 + np.exp(-logits)) if link == "logit" else 1 - np.exp(-np.exp(logits))
    total, used = 0, np.zeros((40, 6), bool)
    for i in np.flatnonzero(weights):
        for k in range(start[i], interval[i]):
            fails, used[i, k] = event[i] and k + 1 == interval[i], True
            total -= weights[i] * np.log(hazard[i, k] if fails else 1 - hazard[i, k])

    def loss(logits, interval, weights):
        return discrete_loss(logits, interval, event, start=start, weights=weights, link=link)

    step = jax.jit(jax.value_and_grad(loss))
    arguments = np.where(used, logits, np.nan), np.where(weights > 0, interval, np.nan)
    value, gradient = step(*arguments, weights)
    assert value == pytest.approx(total / weights.sum(), rel=1e-5)
    np.testing.assert_array_equal(np.isfinite(gradient) & (gradient != 0), used)
    assert not np.any(gradient[~used])
    assert not any(np.any(part) for part in step(*arguments, 0 * weights))


@pytest.mark.parametrize("link", ["logit", "cloglog"])
def test_extreme_half_precision_logits(link):
    logits = jnp.array([[-200.0], [200.0]], jnp.bfloat16)
    value, gradient = jax.value_and_grad(discrete_loss)(logits, [1, 1], [1, 1], link=link)
    assert (value, value.dtype) == (100, np.float32)
    np.testing.assert_array_equal(np.asarray(gradient, float), [[-0.5], [0]])


@pytest.mark.parametrize(
    ("interval", "event"), [(3, 0), (-1, 0), (0, 1), (1.5, 0), (np.nan, 0), (1, 2), (1, np.nan)]
)
def test_impossible_values_give_nan(interval, event):
    assert np.isnan(discrete_loss(np.zeros((1, 2)), [float(interval)], [float(event)]))


def test_wrong_shapes_are_refused():
    with pytest.raises(ValueError, match="`logits`"):
        discrete_loss(np.zeros(3), INTERVAL, INTERVAL)
    with pytest.raises(ValueError, match="`interval`"):
        discrete_loss(np.zeros((2, 3)), INTERVAL, [1, 1])
