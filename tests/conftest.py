import os

import jax
import matplotlib
import pytest

from tests.support import compile_batches_quickly, survival_table

matplotlib.use("Agg")

# x64 stays off, as most users have it.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
# Compiling is nearly all of the tests' time, and their data is too small to repay optimised code.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_backend_optimization_level=0"


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="module")
def quick_batches():
    with pytest.MonkeyPatch.context() as patch:
        compile_batches_quickly(patch)
        yield


@pytest.fixture
def veteran():
    return survival_table("veteran")
