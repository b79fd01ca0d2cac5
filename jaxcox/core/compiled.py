"""Run core functions for the eager interface: in float64, from NumPy to NumPy."""

import gc
import math
from collections.abc import Callable, Hashable
from concurrent.futures import wait
from functools import lru_cache, wraps
from typing import Any

import jax
import numpy as np

from jaxcox.core.forks import check_not_forked
from jaxcox.core.stopping import Stoppable, stoppable
from jaxcox.core.threads import Workers

# Up to this many cells, optimising the machine code takes longer than hundreds of fits.
SMALL_CELLS = 4096 * 16
_MIDDLE_CELLS = 5_000_000  # up to here, compiling sooner is worth slightly slower code
_WATCHED_CELLS = 5_000_000  # from here a call can be long enough for Ctrl-C
_KEPT = 64  # compilations, of about 10 MB each
_STOPPABLE_WORK = 10**9  # JAX's cache on disk takes no search that can be stopped


@lru_cache(maxsize=_KEPT)
def _compiled(function: Callable[..., Any], hurry: int, shapes: Hashable) -> Callable[..., Any]:
    """JAX keeps machine code as long as its function lives, so each shape gets its own function.

    `hurry` is 1 for a problem of middle size and 2 for a small one.
    """
    options: dict[str, Any] = {"xla_cpu_parallel_codegen_split_count": 2} if hurry else {}
    if hurry > 1:
        options["xla_backend_optimization_level"] = 0
    plain = function.__wrapped__  # type: ignore[attr-defined]
    return jax.jit(wraps(plain)(lambda *arguments: plain(*arguments)), compiler_options=options)


def suited[Result](
    function: Callable[..., Result], arguments: Any, cells: int
) -> Callable[..., Result]:
    """A jitted core function, compiled as suits these arguments with so many rows x columns."""
    check_not_forked()
    hurry = (
        (cells <= _MIDDLE_CELLS) + (cells <= SMALL_CELLS) if jax.default_backend() == "cpu" else 0
    )
    leaves, structure = jax.tree.flatten(arguments)
    return _compiled(function, hurry, (structure, *(getattr(x, "shape", ()) for x in leaves)))


def run[Result](function: Callable[..., Result], *arguments: Any, cells: int) -> Result:
    """Call a jitted core function on a problem of so many rows x columns."""
    function = suited(function, arguments, cells)

    def call() -> Result:
        with jax.enable_x64(True), jax.set_mesh(None):  # the caller's mesh is for their own arrays
            return jax.tree.map(np.asarray, function(*arguments))

    if cells > _WATCHED_CELLS or isinstance(arguments[-1], Stoppable):
        # A thread that waits for JAX cannot notice Ctrl-C, so another one does the waiting.
        pool = Workers(1)
        pending = pool.submit(call)
        pool.shutdown(wait=False)
        while not pending.done():  # once polars is imported, signals interrupt no wait
            wait([pending], timeout=0.1)
        result = pending.result()
    else:
        result = call()
    if cells > SMALL_CELLS:
        gc.collect(0)  # JAX holds on to the arrays that it borrowed until the next collection
    return result


def run_search[Result](
    solver: Callable[..., Result], *arguments: Any, max_steps: int, cells: int, width: int
) -> Result:
    """`run` a solver that takes `max_steps` last, and whose Hessian has so many columns.

    A long search ends at its next step if this call is interrupted.
    """
    if cells * max(width, 32) < _STOPPABLE_WORK:
        return run(solver, *arguments, max_steps, cells=cells)
    with stoppable(max_steps) as limit:
        return run(solver, *arguments, limit, cells=cells)


def aligned(*shape: int, dtype: Any = np.float64, allocate: Any = np.empty) -> Any:
    """An array that JAX can use on a CPU without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = allocate(size + 64, np.uint8)
    begin = -raw.ctypes.data % 64
    return raw[begin : begin + size].view(dtype).reshape(shape)


def aligned_copy[Result](tree: Result) -> Result:
    copies: dict[int, np.ndarray] = {}
    for leaf in jax.tree.leaves(tree):
        if id(leaf) not in copies:
            copies[id(leaf)] = aligned(*leaf.shape, dtype=leaf.dtype)
            copies[id(leaf)][...] = leaf
    return jax.tree.map(lambda leaf: copies[id(leaf)], tree)
