import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcox
from jaxcox import neg_log_partial_likelihood, risk_sets, robust_cov, solve
from tests.support import Case, brute_force, random_case


def slope(function, x, h=1e-5):
    return np.array([(function(x + h * e) - function(x - h * e)) / (2 * h) for e in np.eye(len(x))])


def solved(case, **options):
    risk = risk_sets(case.time, case.event, **case.options)
    return solve(case.X, risk, weights=case.weights, **options)


@pytest.mark.parametrize("late", [False, True])
def test_minimises_the_brute_force_likelihood(x64, late):
    for seed in range(5):
        case = random_case(seed, late=late, strata=2)
        offset = np.sin(np.arange(60))
        solution = solved(case, offset=offset)

        def objective(coef, case=case, offset=offset):
            return brute_force(case.X @ coef + offset, case)

        assert solution.converged
        assert solution.loglik == pytest.approx(-objective(np.array(solution.coef)), rel=1e-11)
        np.testing.assert_allclose(slope(objective, np.array(solution.coef)), 0, atol=1e-7)
        np.testing.assert_allclose(solution.cov @ solution.information, np.eye(3), atol=1e-10)


@pytest.mark.parametrize("ridge", [2.0, [0.0, 5, 1], [[2.0, 1, 0], [1, 2, 0], [0, 0, 0]]])
def test_ridge(x64, ridge):
    case, ridge = random_case(1), np.array(ridge)
    penalty = ridge if ridge.ndim == 2 else np.eye(3) * ridge
    solution = solved(case, ridge=ridge)
    gradient = slope(lambda coef: brute_force(case.X @ coef, case), np.array(solution.coef))
    np.testing.assert_allclose(gradient + penalty @ solution.coef, 0, atol=1e-7)
    np.testing.assert_allclose(solution.cov, np.linalg.inv(solution.information + penalty))


def test_no_step_is_for_the_worse(x64):
    case = random_case(2)
    for init in ([0.0, 0, 0], [8.0, -8, 8], [60.0, 0, -90]):
        path = [solved(case, init=np.array(init), max_steps=steps) for steps in range(60)]
        assert path[0].loglik == pytest.approx(-brute_force(case.X @ init, case))
        assert np.all(np.diff([solution.loglik for solution in path]) > -1e-9)
        assert not path[1].converged
        assert path[-1].converged
        np.testing.assert_allclose(path[-1].coef, solved(case).coef, atol=1e-9)


def test_vmap_in_float32_equals_a_loop_and_failure_is_data():
    cases = [random_case(seed, n=200, strata=2) for seed in range(6)]
    cases[1].X[:, 2] = 2 * cases[1].X[:, 0]
    cases[2].X[:, 1] = cases[2].event == 0
    cases[3].event[:] = 0
    cases[4].time[np.argmax(cases[4].weights)] = np.nan
    batch = jax.jit(jax.vmap(solved))(Case(*jax.tree.map(lambda *x: np.stack(x), *cases)))

    assert batch.coef.dtype == np.float32
    assert batch.converged.tolist() == [True, True, False, False, False, True]
    assert batch.aliased[1].tolist() == [False, False, True]
    assert batch.diverged[2].tolist() == [0, -1, 0]
    assert np.isnan(batch.coef[3:5]).all()
    with jax.enable_x64(True):
        exact = [np.array(solved(cases[i]).coef) for i in (0, 1, 5)]
    np.testing.assert_allclose(np.array(batch.coef)[[0, 1, 5]], exact, atol=2e-5)


def test_vmap_over_weights_outcomes_and_ridges_equals_a_loop_and_so_does_its_gradient(x64):
    X, cases = random_case(0).X, [random_case(seed) for seed in range(3)]
    inputs = [(case.time, case.event, case.weights, 3.0 * i) for i, case in enumerate(cases)]

    @jax.jit
    def fitted(time, event, weights, ridge):
        def coef(ridge):
            return solve(X, risk_sets(time, event), weights=weights, ridge=ridge).coef

        return jax.jvp(coef, (ridge,), (1.0,))

    coefs, slopes = jax.vmap(fitted)(*map(np.stack, zip(*inputs, strict=True)))
    for i, (time, event, weights, ridge) in enumerate(inputs):
        one = solve(X, risk_sets(time, event), weights=weights, ridge=np.array(ridge))
        np.testing.assert_allclose(coefs[i], one.coef, atol=1e-10)
        np.testing.assert_allclose(slopes[i], -one.cov @ one.coef, atol=1e-8)


def test_absent_rows_may_hold_anything(x64):
    case = random_case(3)
    spoiled = case._replace(X=np.where(case.weights[:, None] == 0, np.nan, case.X))
    np.testing.assert_array_equal(solved(spoiled).coef, solved(case).coef)


def test_init_on_an_aliased_column_changes_nothing(x64):
    case = random_case(4)
    case.X[:, 2] = case.X[:, 0] - case.X[:, 1]
    np.testing.assert_allclose(solved(case, init=np.array([0.0, 0, 0.7])).coef, solved(case).coef)


def test_derivatives_through_the_solution(x64):
    case = random_case(5, late=True)
    risk = risk_sets(case.time, case.event, **case.options)
    inputs = case.X, case.weights + 0.5, np.zeros(60), np.array(0.7)
    random = np.random.default_rng(0)

    def summary(X, weights, offset, ridge):
        found = solve(X, risk, weights=weights, offset=offset, ridge=ridge)
        return (
            found.coef @ jnp.arange(1.0, 4)
            + found.loglik
            + found.cov[0, 0]
            + found.information[0, 1]
        )

    gradients = jax.jit(jax.grad(summary, (0, 1, 2, 3)))(*inputs)
    for i, gradient in enumerate(gradients):
        direction = 1e-3 * random.normal(size=gradient.shape)
        up, down = (
            summary(*inputs[:i], inputs[i] + sign * direction, *inputs[i + 1 :]) for sign in (1, -1)
        )
        assert np.sum(gradient * direction) == pytest.approx(float(up - down) / 2, rel=1e-3)


def test_robust_cov_is_the_infinitesimal_jackknife(x64):
    case = random_case(6, late=True, strata=2)
    risk = risk_sets(case.time, case.event, **case.options)
    cluster = np.arange(60) // 4 + 9_000_000_000
    solution = solved(case)

    def coef(log_factors):
        weights = case.weights * np.exp(np.repeat(log_factors, 4))
        return np.array(solve(case.X, risk, weights=weights).coef)

    influence = slope(coef, np.zeros(15), h=1e-4)
    for function in (robust_cov, jax.jit(robust_cov)):
        found = function(solution, case.X, risk, weights=case.weights, cluster=cluster)
        np.testing.assert_allclose(found, influence.T @ influence, rtol=1e-6)


def test_information_is_the_hessian(x64):
    case = random_case(7)
    risk = risk_sets(case.time, case.event)
    solution = solve(case.X, risk)
    hessian = jax.jit(jax.hessian(lambda coef: neg_log_partial_likelihood(case.X @ coef, risk)))
    np.testing.assert_allclose(solution.information, hessian(solution.coef), rtol=1e-6, atol=1e-5)


def test_new_data_of_the_same_shape_is_not_traced_again():
    traces = []

    @jax.jit
    def coef(X, risk):
        traces.append(1)
        return jaxcox.solve(X, risk).coef

    for seed in range(3):
        case = random_case(seed, times=10**seed + 1)
        coef(case.X, risk_sets(case.time, case.event))
    assert len(traces) == 1


def test_wrong_shapes_are_refused():
    case = random_case(8)
    for options in ({"ridge": np.ones(2)}, {"init": np.ones(2)}, {"offset": np.ones((1, 60))}):
        with pytest.raises(ValueError, match=f"`{next(iter(options))}`"):
            solved(case, **options)
    with pytest.raises(ValueError, match="`X`"):
        solved(case._replace(X=case.X.T))


def test_robust_cov_of_another_fit_is_nan(x64):
    case = random_case(6, late=True, strata=2)
    risk = risk_sets(case.time, case.event, **case.options)
    options = {"solution": solved(case), "risk": risk, "cluster": np.arange(60) // 4}
    assert np.isnan(robust_cov(X=case.X, **options)).all()
    assert np.isnan(robust_cov(X=case.X[::-1], weights=case.weights, **options)).all()
