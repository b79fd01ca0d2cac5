"""Independent pieces of work, in chunks: by `vmap` on each device, and dealt out among hosts."""

import hashlib
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from jaxcox.checks import check_count
from jaxcox.core.forks import check_not_forked
from jaxcox.core.threads import Workers

type Positions = Int[np.ndarray, " chunk"]

_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec("batch")
_LANES = 8  # XLA turns a scan on a CPU into one tight loop only if its body is small


def progress_bar(total: int, label: str, progress: bool | None) -> Any:
    """By default it shows in terminals and notebooks, after two seconds. A log would fill up."""
    from tqdm import tqdm

    watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
    shown = (watched if progress is None else progress) and jax.process_index() == 0
    return tqdm(total=total, desc=label, disable=not shown, delay=0 if progress else 2, leave=False)


def _devices() -> list[Any]:
    """Those of this host, or the one that the caller chose with `jax.default_device`."""
    chosen = jax.default_device.value
    return [chosen] if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)


def chunk_size(chunk: int | None, cells: int) -> int:
    """The caller's choice, or how many pieces of so many cells this host takes at once."""
    if chunk is not None:
        check_count("chunk", chunk, 1)
        return int(chunk)
    # A processor is fastest while a chunk stays in cache; an accelerator must be kept full.
    devices = _devices()
    budget = 1 << (17 if devices[0].platform == "cpu" else 23)
    # Beyond the cache, a few at once still share each pass over the covariates.
    pieces = max(budget // cells, 4 if cells <= 1 << 19 else 1)
    return len(devices) * min(1 << (pieces.bit_length() - 1), 1024)


@lru_cache(maxsize=64)
def _compiled(function: Callable[[Any, Any], Any], mesh: Mesh, lanes: int) -> Callable[..., Any]:
    def each(shared: Any, batch: Any) -> Any:
        # `lax.map` has a `batch_size`, but it fails on an empty result, as of a null model.
        groups = jax.tree.map(lambda x: x.reshape(len(x) // lanes, lanes, *x.shape[1:]), batch)
        found = jax.lax.map(jax.vmap(partial(function, shared)), groups)
        return jax.tree.map(lambda x: x.reshape(len(x) * lanes, *x.shape[2:]), found)

    specs: dict[str, Any] = {"in_specs": (_WHOLE, _SPLIT), "out_specs": _SPLIT}
    return jax.jit(jax.shard_map(each, mesh=mesh, **specs, check_vma=False))


def batched[Result](
    function: Callable[[Any, Any], Result], shared: Any, narrow: bool = True
) -> Callable[[Any], Result]:
    """`function(shared, piece)` for each piece of a batch, split among this host's devices.

    The results are NumPy arrays. Precision follows the x64 setting at the time of this call.
    With `narrow`, a processor's `vmap` takes a few pieces at a time.
    """
    check_not_forked()
    devices, x64 = _devices(), jax.enable_x64.value
    mesh = Mesh(devices, ("batch",))
    shared = jax.device_put(shared, NamedSharding(mesh, _WHOLE))

    def call(batch: Any) -> Result:
        size = len(jax.tree.leaves(batch)[0])
        lanes = -(-size // mesh.size)
        if narrow and devices[0].platform == "cpu":
            lanes = min(lanes, _LANES)
        if spare := -size % (lanes * mesh.size):
            filled = np.minimum(np.arange(size + spare), size - 1)
            batch = jax.tree.map(lambda x: x[filled], batch)
        with jax.enable_x64(x64):
            found = _compiled(function, mesh, lanes)(shared, batch)
            return jax.tree.map(lambda x: np.asarray(x)[:size], found)

    return call


def check_hosts_agree(*values: Any) -> None:
    """Each host does a share of one job, so all must have been given the same one."""
    if jax.process_count() > 1:
        digest = hashlib.sha256()
        for leaf in jax.tree.leaves(values):
            if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
                leaf.dtype, jax.dtypes.prng_key
            ):
                leaf = jax.random.key_data(leaf)
            digest.update(np.ascontiguousarray(leaf).tobytes())
        digests = multihost_utils.process_allgather(np.frombuffer(digest.digest(), np.uint8))
        if np.any(digests != digests[0]):
            raise ValueError(
                "The processes were given different data or options. They share one job, so each "
                "must make the same call with all the rows."
            )


def _gather(own: np.ndarray) -> np.ndarray:
    """Every host's array, end to end. Bytes travel unrounded whatever the x64 setting."""
    everyone = multihost_utils.process_allgather(own.reshape(-1).view(np.uint8))
    return np.array(everyone).view(own.dtype).reshape(len(everyone) * len(own), *own.shape[1:])


def in_chunks[Result](
    work: Callable[[Positions], Result],
    count: int,
    size: int,
    *,
    progress: bool | None,
    label: str,
    share: bool = True,
) -> Result:
    """Join the arrays that `work` gives for positions 0 to `count - 1`, `size` at a time.

    Args:
        work: From positions to a pytree of NumPy arrays with a row for each. The last position
            is repeated to fill the last chunk, so that one compilation serves all.
        count: The number of positions.
        size: The most in a chunk.
        progress: As in `progress_bar`.
        label: The name of the bar.
        share: Whether the hosts share the work. If so, all must call this, and all get the whole.
    """
    hosts, host = (jax.process_count(), jax.process_index()) if share else (1, 0)
    each = -(-count // hosts)
    size = min(size, 1 << (each - 1).bit_length())
    own = np.minimum(host * each + np.minimum(np.arange(each + -each % size), each - 1), count - 1)
    chunks = own.reshape(-1, size)

    # Two chunks are under way at once, so that preparing one overlaps with computing the other.
    with progress_bar(count, label, progress) as bar, Workers(2) as pool:
        parts = []
        for part in pool.map(work, chunks):
            parts.append(part)
            bar.update(min(size * hosts, count - bar.n))

    def join(*pieces: np.ndarray) -> np.ndarray:
        mine = np.concatenate(pieces)[:each]
        return _gather(mine)[:count] if hosts > 1 else mine

    return jax.tree.map(join, *parts)


def spread[Result](
    function: Callable[[Any], Result],
    inputs: Any,
    *,
    chunk: int | None = None,
    progress: bool | None = None,
) -> Result:
    """`jax.vmap(function)(inputs)` on all devices of all hosts, as NumPy arrays.

    The caller's JAX settings hold. Under `jax.default_device`, a host uses that device alone.

    Args:
        function: A traceable function of one piece, such as the key of one simulated data set.
        inputs: An array, or a pytree of arrays, with a row for each piece. Every host passes all.
        chunk: How many pieces a host takes at once, which bounds memory; by default, all of its.
        progress: Whether to show a bar; by default, after two seconds in a terminal or notebook.
    """
    lengths = {np.shape(leaf)[:1] for leaf in jax.tree.leaves(inputs)}
    if len(lengths) != 1 or lengths & {(), (0,)}:
        raise ValueError("`inputs` must be arrays with the same number of rows, at least one.")
    ((count,),) = lengths
    size = -(-count // jax.process_count()) if chunk is None else chunk_size(chunk, 1)
    # A new function is traced afresh, so it sees the globals and settings of this call.
    call = batched(lambda _, piece: function(piece), None, narrow=False)
    check_hosts_agree(inputs)

    def work(positions: Positions) -> Result:
        return call(jax.tree.map(lambda x: x[positions], inputs))

    return in_chunks(work, count, size, progress=progress, label="spread")
