"""Run core functions for the eager interface: in float64, from NumPy to NumPy."""

import gc
import math
import time
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import jax
import numpy as np

Result = TypeVar("Result")

# Up to this many cells, optimising the machine code takes longer than hundreds of fits.
SMALL_CELLS = 4096 * 16
_LONG_CELLS = 5_000_000


@cache
def _compile_quickly(function: Callable[..., Any], small: bool = True) -> Callable[..., Any]:
    options: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 2}
    if small:
        options["xla_backend_optimization_level"] = 0
    if jax.__version_info__ < (0, 11):  # these take as long again, and pay only on large problems
        options["xla_cpu_use_fusion_emitters"] = False
    return jax.jit(function, compiler_options=options)


def run(function: Callable[..., Result], *arguments: Any, cells: int) -> Result:
    """Call a jitted core function on a problem of so many rows x columns."""
    if cells <= _LONG_CELLS and jax.default_backend() == "cpu":
        function = _compile_quickly(function.__wrapped__, cells <= SMALL_CELLS)  # type: ignore[attr-defined]
    with jax.enable_x64(True):
        result = function(*arguments)
        # Python cannot notice Ctrl-C while JAX waits for a result.
        while cells > _LONG_CELLS and not all(x.is_ready() for x in jax.tree.leaves(result)):
            time.sleep(0.002)
        result = jax.tree.map(np.asarray, result)
    if cells > SMALL_CELLS:
        gc.collect(0)  # JAX holds on to the arrays that it borrowed until the next collection
    return result


def aligned(*shape: int, dtype: Any = np.float64, allocate: Any = np.empty) -> Any:
    """An array that JAX can use on a CPU without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(size + 64, np.uint8)
    begin = -raw.ctypes.data % 64
    return raw[begin : begin + size].view(dtype).reshape(shape)


def aligned_copy(tree: Result) -> Result:
    copies: dict[int, np.ndarray] = {}
    for leaf in jax.tree.leaves(tree):
        if id(leaf) not in copies:
            copies[id(leaf)] = aligned(*leaf.shape, dtype=leaf.dtype)
            copies[id(leaf)][...] = leaf
    return jax.tree.map(lambda leaf: copies[id(leaf)], tree)
