import os
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxcox
from tests import distributed
from tests.support import HERE

pytestmark = pytest.mark.usefixtures("quick_batches")


@pytest.fixture(scope="module")
def expected(quick_batches):
    value, gradient = jax.jit(jax.value_and_grad(distributed.loss))(*distributed.batch())
    losses = dict.fromkeys(["Auto", "Explicit"], np.append(value, gradient))
    losses |= {f"{kind}, eager": value for kind in losses}
    return distributed.analyses() | distributed.study() | losses


def check_processes(commands, devices, expected, folder):
    # A proxy would take connections off the loopback address.
    environment = {name: x for name, x in os.environ.items() if "_proxy" not in name.lower()}
    environment |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    outputs = [folder / f"{rank}.npz" for rank in range(len(commands))]
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.distributed", output, *map(str, arguments)],
            cwd=HERE.parent,
            env=environment,
        )
        for output, arguments in zip(outputs, commands, strict=True)
    ]
    try:
        assert [process.wait(600) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    for output in outputs:
        with np.load(output) as found:
            assert found["devices"] == devices
            for name, values in expected.items():
                precise = name in ("bootstrap", "screen")
                tolerance = 1e-10 if precise else 1e-5
                np.testing.assert_allclose(found[name], values, tolerance, tolerance, err_msg=name)


def test_a_study_and_fits_on_three_devices_equal_one(expected, tmp_path):
    case = distributed.batch()[1]
    fits = dict.fromkeys(["rows", "replicates"], distributed.fitted(case.X, case.weights))
    check_processes([[3]], 3, {"spread": expected["spread"], "in use": [1, 3], **fits}, tmp_path)


def test_two_processes_with_two_devices_each_equal_one_device(expected, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    check_processes([[2, port, rank] for rank in range(2)], 4, expected, tmp_path)


def test_spread_equals_vmap_in_any_chunks(x64):
    inputs = {"a": np.arange(7) + 1e-12, "b": np.arange(14.0).reshape(7, 2)}
    for chunk in (None, 3):
        found = jaxcox.spread(lambda x: {"c": x["a"] * x["b"]}, inputs, chunk=chunk)
        np.testing.assert_array_equal(found["c"], inputs["a"][:, None] * inputs["b"])
    with pytest.raises(ValueError, match="same number of rows"):
        jaxcox.spread(sum, (np.ones(2), np.ones(3)))


def test_spread_sees_the_settings_and_variables_of_each_call():
    seen = []

    def draw(seed):
        seen.append(jax.default_matmul_precision.value)
        return factor * jax.random.uniform(jax.random.key(seed))

    seeds = np.arange(2)
    for factor in (1, 2):  # noqa: B007
        with jax.default_matmul_precision("highest"), jax.threefry_partitionable(False):
            np.testing.assert_array_equal(jaxcox.spread(draw, seeds), jax.vmap(draw)(seeds))
    assert set(seen) == {"highest"}
