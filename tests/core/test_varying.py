import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcox import risk_sets, solve_tv, time_basis
from tests.support import reference, survival_table

VETERAN = survival_table("veteran")
RISK = risk_sets(VETERAN.time.to_numpy(), VETERAN.status.to_numpy())
X, Z = VETERAN[["karno"]].to_numpy(float), VETERAN[["trt", "age"]].to_numpy(float)


def test_solve_tv_equals_coxph_with_tt(x64):
    case = reference("varying")["tt"]["log"]
    basis = time_basis(RISK, 6, time="log", nodes=32)
    found = solve_tv(X, RISK, basis, constant=Z)
    coef, se = np.roll(found.coef, 2), np.roll(np.sqrt(np.diag(found.cov)), 2)
    assert found.converged
    np.testing.assert_allclose((coef - case["coef"]) / se, 0, atol=1e-5)
    np.testing.assert_allclose(se, case["se"], rtol=1e-5)
    np.testing.assert_allclose(basis.at([0.5, 1, 30, 5000]).sum(axis=1), 1)


def test_vmap_equals_a_loop_and_grad_equals_differences():
    basis = time_basis(RISK, 5, nodes=8)
    weights = np.random.default_rng(0).exponential(size=(3, len(X))).astype(np.float32)
    strengths = np.array([1e3, 1e4, 1e5], np.float32)

    @jax.jit
    def first(weights, log_strength):
        def coef(log_strength):
            return solve_tv(X, RISK, basis, weights=weights, smooth=jnp.exp(log_strength)).coef[0]

        return jax.value_and_grad(coef)(log_strength)

    logs = np.log(strengths)
    together = jax.vmap(first)(weights, logs)
    apart = np.array([first(*pair) for pair in zip(weights, logs, strict=True)]).T
    assert together[0].dtype == np.float32
    np.testing.assert_allclose(together, apart, atol=2e-5)
    above, below = (first(weights[0], logs[0] + np.float32(step))[0] for step in (0.2, -0.2))
    np.testing.assert_allclose(apart[1, 0], (above - below) / 0.4, rtol=0.05)


def test_wrong_shapes_are_refused():
    basis = time_basis(RISK, 5)
    with pytest.raises(ValueError, match="`smooth` must have shape"):
        solve_tv(X, RISK, basis, smooth=np.ones(2))
    with pytest.raises(ValueError, match="other risk sets"):
        solve_tv(X[:50], risk_sets(VETERAN.time[:50], VETERAN.status[:50]), basis)
    with pytest.raises(TypeError, match="outside `jit`"):
        jax.jit(time_basis)(RISK)


def test_a_basis_of_other_data_gives_nan(x64):
    time, status = VETERAN.time.to_numpy(), VETERAN.status.to_numpy()
    for other in risk_sets(time, status * (time < 200)), risk_sets(time**2, status):
        found = solve_tv(X, RISK, time_basis(other, 6, time="log", nodes=32), constant=Z)
        assert not found.converged
        assert np.isnan(found.coef).all()
    reordered = time_basis(risk_sets(time[::-1], status[::-1]), 6, time="log", nodes=32)
    assert solve_tv(X, RISK, reordered, constant=Z).converged
