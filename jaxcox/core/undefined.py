"""NaN for derivatives that do not exist. Autodiff would give 0 through a sort, a mask or a loop."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike


def _nan_unless_zero(tangent: Array) -> Array:
    """Unlike a product with NaN, this spares what is not asked for, such as a masked replicate."""

    def spoil(_: Any, x: Array) -> Array:
        return jnp.where(x == 0, x, jnp.nan)

    # A linear solve is the one operation whose transpose its caller may state.
    return lax.custom_linear_solve(lambda x: x, tangent, spoil, symmetric=True)


def _zeros(x: Array) -> Array:
    return jnp.where(False, x, 0)  # under `vmap` these must be batched as their tangent is


# Zeros, whose tangent is NaN where `x` moves. In the second, so is that tangent's own derivative.
_probe, _deep_probe = jax.custom_jvp(_zeros), jax.custom_jvp(_zeros)
_probe.defjvps(lambda tangent, zeros, x: _nan_unless_zero(tangent))
_deep_probe.defjvps(lambda tangent, zeros, x: (1 + zeros) * _nan_unless_zero(tangent))


@jax.jit
def _marked(value: Array, where: ArrayLike, inputs: list[Array]) -> Array:
    moved = sum(jnp.sum(_probe(x)).astype(value.dtype) for x in inputs)
    return value + _deep_probe(jnp.where(where, moved, jnp.zeros_like(value)))


def traced_floats(inputs: Any) -> list[Any]:
    """The leaves of a pytree in which a derivative may be asked for."""
    traced = [x for x in jax.tree.leaves(inputs) if isinstance(x, jax.core.Tracer)]
    return [x for x in traced if jnp.issubdtype(x.dtype, jnp.floating)]


def nan_derivatives(value: Array, inputs: Any, where: ArrayLike = True) -> Array:
    """`value`, whose derivatives in the pytree `inputs` are NaN at the entries `where`."""
    traced = traced_floats(inputs)
    return _marked(value, where, traced) if traced else value
