"""Arguments that lie on a mesh of devices. A risk set spans all rows, so each device needs all."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes
from jaxtyping import Array

from jaxcox.core.forks import check_not_forked


def whole(x: Array) -> Array:
    """`x` on each device of its mesh."""
    if isinstance(x, jax.core.Tracer):
        sharding = jax.typeof(x).sharding  # it shows explicit axes; the compiler sees to the others
        return jax.reshard(x, sharding.update(spec=PartitionSpec())) if any(sharding.spec) else x
    if x.is_fully_replicated or not isinstance(x.sharding, NamedSharding):
        return x
    return jax.device_put(x, NamedSharding(x.sharding.mesh, PartitionSpec()))


def alike[Tree](tree: Tree) -> Tree:
    """Under `shard_map`, let all leaves vary by device as any does. A loop's state must."""

    def varying(x: Any) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - varying(x)), to="varying"), tree)


def _has_explicit_axes(x: Any) -> bool:
    return isinstance(x, jax.Array) and bool(jax.typeof(x).sharding.mesh.explicit_axes)


def on_any_mesh[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """Trace `function` with whole arguments and automatic axes.

    Scans and scatters fail on explicit axes, even if only a `vmap` around them is sharded.
    """

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_not_forked()
        leaves, structure = jax.tree.flatten((args, kwargs))
        placed = {i: x for i, x in enumerate(leaves) if _has_explicit_axes(x)}
        if not any(isinstance(x, jax.core.Tracer) for x in placed.values()):
            return function(*args, **kwargs)

        def automatic(placed: dict[int, Array]) -> Result:
            args, kwargs = jax.tree.unflatten(
                structure, [placed.get(i, x) for i, x in enumerate(leaves)]
            )
            return function(*args, **kwargs)

        mesh = jax.typeof(placed[min(placed)]).sharding.mesh
        everywhere = NamedSharding(mesh, PartitionSpec())
        wrapped = auto_axes(automatic, axes=mesh.explicit_axes, out_sharding=everywhere)
        return wrapped(jax.tree.map(whole, placed))

    return call


def jitted[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    """`jax.jit` for a public function: it keeps its signature, and takes any mesh or array-like."""
    compiled = jax.jit(on_any_mesh(function))

    def as_array(x: Any) -> Any:
        return np.asarray(x) if hasattr(x, "__array__") and not isinstance(x, jax.Array) else x

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_not_forked()
        given, keywords = jax.tree.map(as_array, (args, kwargs))
        return compiled(*given, **keywords)

    return call
