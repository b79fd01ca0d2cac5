"""The default network, and any module applied to many rows."""

import inspect
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxcox.core.forks import check_not_forked
from jaxcox.core.scans import as_float


class MLP(eqx.Module):
    """Dense layers with SiLU and dropout, from one row to its log hazard, which begins at 0."""

    layers: tuple[eqx.nn.Linear, ...]
    output: eqx.nn.Linear
    dropout: eqx.nn.Dropout

    def __init__(
        self,
        columns: int,
        hidden: Sequence[int] = (64, 64),
        dropout: float = 0.1,
        *,
        key: PRNGKeyArray,
    ) -> None:
        sizes, keys = [columns, *hidden], jax.random.split(key, len(hidden) + 1)
        self.layers = tuple(
            eqx.nn.Linear(*pair, key=keys[i]) for i, pair in enumerate(pairwise(sizes))
        )
        # The partial likelihood cannot see a constant, so the output has no bias.
        output = eqx.nn.Linear(sizes[-1], "scalar", use_bias=False, key=keys[-1])
        self.output = jax.tree.map(jnp.zeros_like, output)
        self.dropout = eqx.nn.Dropout(dropout)

    def __call__(self, x: Float[Array, " p"], *, key: PRNGKeyArray | None = None) -> Array:
        for i, layer in enumerate(self.layers):
            own = None if key is None else jax.random.fold_in(key, i)
            x = self.dropout(jax.nn.silu(layer(x)), key=own)
        return self.output(x)


def is_inexact(leaf: Any) -> bool:
    """Equinox's own filter overlooks bfloat16 in NumPy arrays."""
    return eqx.is_array(leaf) and jnp.issubdtype(leaf.dtype, jnp.inexact)


def floating_arrays(model: Any) -> list[Any]:
    arrays = filter(is_inexact, jax.tree.leaves(model))
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.floating)]


def precision(model: Any) -> np.dtype:
    """That of the module's first floating array."""
    return floating_arrays(model)[0].dtype


def wide_enough(model: Any) -> Any:
    """A context in which a float64 module stays so."""
    check_not_forked()
    return jax.enable_x64(bool(precision(model) == np.float64 or jax.enable_x64.value))


def _takes_key(model: Any) -> bool:
    parameters = inspect.signature(model.__call__).parameters
    return "key" in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def forward(
    model: Any,
    X: Float[Any, "rows p"],
    *,
    key: PRNGKeyArray | None = None,
    chunk_size: int | None = None,
) -> Float[Array, " rows"]:
    """The output of `model`, a module that maps one row to one number, for each row of `X`.

    Args:
        model: If it has a `key` argument, each row gets a key of its own.
        X: A row for each output.
        key: For dropout. The outputs do not depend on `chunk_size`.
        chunk_size: Keep the activations of only so many rows at once. Derivatives stay exact: the
            backward pass runs each chunk again, and pulls its part of the gradient back.
    """
    X = jnp.asarray(X)
    keys = jax.random.split(key, len(X)) if key is not None and _takes_key(model) else None
    if keys is not None and (rows := jax.typeof(X).sharding).spec[0]:
        keys = jax.reshard(keys, rows.update(spec=jax.P(rows.spec[0])))

    def one(row: tuple[Array, PRNGKeyArray | None]) -> Array:
        output = model(row[0]) if row[1] is None else model(row[0], key=row[1])
        if getattr(output, "size", None) != 1:
            found = f"shape {output.shape}" if hasattr(output, "shape") else type(output).__name__
            raise ValueError(f"The module must give one number for a row, not {found}.")
        return as_float(output).reshape(())

    if chunk_size is None or chunk_size >= len(X):
        return jax.vmap(one)((X, keys))
    return lax.map(jax.checkpoint(one, prevent_cse=False), (X, keys), batch_size=chunk_size)
