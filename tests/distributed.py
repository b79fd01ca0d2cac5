"""One job, as a program: python -m tests.distributed OUTPUT DEVICES [PORT RANK]."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxcox
from tests.support import compile_batches_quickly, random_case

FORMULA = "Surv(time, event) ~ x1 + x2"


def simulated_loss(key):
    eta, wait = jax.random.normal(key, (2, 20))
    return jaxcox.cox_loss(eta, wait - eta, jnp.ones(20))


def study():
    return {"spread": jaxcox.spread(simulated_loss, jax.random.split(jax.random.key(0), 11))}


def analyses():
    """Counts that neither the hosts nor the devices divide."""
    frame = jaxcox.simulate(120, distinct_times=20, seed=1)
    genes = np.random.default_rng(0).normal(size=(120, 13))
    return {
        "bootstrap": jaxcox.fit(FORMULA, frame).bootstrap(37, chunk=16).coef,
        "screen": jaxcox.screen(FORMULA, frame, genes)[["coef", "se", "likelihood_ratio"]],
    }


def batch():
    case = random_case(0, strata=2)
    return np.float32([0.3, -0.2, 0.1]), jax.tree.map(np.float32, case)


def loss(coef, case):
    eta = case.X @ coef
    return jaxcox.cox_loss(eta, case.time, case.event, weights=case.weights, **case.options)


def sharded_losses():
    coef, case = batch()
    found = {}
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = jax.make_mesh((jax.device_count(),), ("rows",), (kind,))
        rows = NamedSharding(mesh, PartitionSpec("rows"))
        sharded = jax.tree.map(
            lambda x, rows=rows: jax.make_array_from_callback(x.shape, rows, x.__getitem__), case
        )
        assert len(sharded.time.addressable_data(0)) == 60 // jax.device_count()
        with jax.set_mesh(mesh):
            both = jax.jit(jax.value_and_grad(loss))(coef, sharded)
        found[kind.name] = np.append(*(x.addressable_data(0) for x in both))
        found[f"{kind.name}, eager"] = np.asarray(loss(coef, sharded).addressable_data(0))
    return found


def fitted(X, weights):
    case = batch()[1]
    risk = jaxcox.risk_sets(case.time, case.event)
    return jaxcox.solve(X, risk, weights=weights).coef


def sharded_fits():
    """On the manual's mesh, with the rows sharded and with replicates."""
    case, mesh = batch()[1], jax.make_mesh((jax.device_count(),), ("rows",))
    inputs = case.X, case.weights, np.tile(case.weights, (mesh.size, 1))
    X, weights, replicates = jax.device_put(inputs, NamedSharding(mesh, PartitionSpec("rows")))
    with jax.set_mesh(mesh):
        together = jax.jit(jax.vmap(partial(fitted, case.X)))(replicates)
        return {"rows": np.asarray(fitted(X, weights)), "replicates": np.asarray(together)[-1]}


def devices_in_use():
    def count(_):
        return jnp.array(jax.sharding.get_abstract_mesh().size)

    with jax.default_device(jax.devices()[-1]):
        chosen = jaxcox.spread(count, np.zeros(1))
    return {"in use": np.append(chosen, jaxcox.spread(count, np.zeros(1)))}


def join(port, rank):
    """On the loopback address alone. JAX has no option for Gloo's, so its maker is wrapped."""
    from jaxlib import _jax

    address = f"127.0.0.1:{port}"
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def main(output, devices, port=None, rank=None):
    jax.config.update("jax_num_cpu_devices", int(devices))
    compile_batches_quickly(pytest.MonkeyPatch())
    found = {}
    if port:
        join(port, int(rank))
        with pytest.raises(ValueError, match="different data"):
            jaxcox.spread(simulated_loss, jax.random.split(jax.random.key(int(rank)), 4))
        found = sharded_losses() | analyses()  # each host has several devices, too
    else:
        found = sharded_fits() | devices_in_use()
    np.savez(output, devices=jax.device_count(), **study(), **found)


if __name__ == "__main__":
    main(*sys.argv[1:])
