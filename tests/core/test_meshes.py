"""Shardings are checked in tracing, on one device too. `test_devices.py` compares the values."""

import inspect

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxcox
from jaxcox.neural import MLP, forward
from tests.support import random_case

CASE, ROWS = random_case(0), PartitionSpec("rows")
RISK = jaxcox.risk_sets(CASE.time, CASE.event)


def everything(weights):
    X = CASE.X * weights[:, None]
    return (
        jaxcox.solve_tv(X, RISK, jaxcox.time_basis(RISK, 4, nodes=4)),
        jaxcox.solve_path(X, RISK, np.ones(1)),
        jaxcox.concordance_index(X[:, 0], RISK),
        jaxcox.baseline_hazard(X[:, 0], jaxcox.risk_sets(weights, CASE.event), 1.0),
        jaxcox.logcumsumexp(weights),
    )


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (everything, (60,)),
        (jax.vmap(everything), (2, 60)),
        (jax.shard_map(jax.vmap(everything), in_specs=ROWS, out_specs=ROWS), (2, 60)),
    ],
)
def test_rows_and_replicates_may_be_sharded(function, shape):
    mesh = jax.make_mesh((1,), ("rows",))
    weights = jax.device_put(np.ones(shape, "f"), NamedSharding(mesh, ROWS))
    with jax.set_mesh(mesh):
        assert jax.eval_shape(function, weights)[0].coef.shape == (*shape[:-1], 12)


def test_sharded_rows_get_their_own_dropout():
    mesh, key = jax.make_mesh((1,), ("rows",)), jax.random.key(0)
    X = jax.device_put(CASE.X, NamedSharding(mesh, ROWS))
    with jax.set_mesh(mesh):
        eta = jax.eval_shape(lambda X: forward(MLP(3, key=key), X, key=key), X)
    assert eta.sharding.spec == ROWS


@pytest.mark.parametrize("function", [jaxcox.solve, jaxcox.solve_path, jaxcox.solve_tv])
def test_solvers_are_plain_functions_to_an_editor(function):
    assert inspect.isfunction(function)
    assert list(inspect.signature(function).parameters)[:2] == ["X", "risk"]
