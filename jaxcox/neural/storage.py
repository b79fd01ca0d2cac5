"""A trained module as arrays, and back into a module of the same shape."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from jaxcox.core.forks import check_not_forked
from jaxcox.errors import LoadError
from jaxcox.neural.network import MLP


def _default(columns: int, hidden: list[int], dropout: float) -> MLP:
    check_not_forked()
    return eqx.nn.inference_mode(MLP(columns, hidden, dropout, key=jax.random.key(0)))


def _options(module: Any) -> list[Any] | None:
    """Those that make this module again, if it is the default network."""
    if type(module) is not MLP or any(type(x) is not eqx.nn.Linear for x in module.layers):
        return None
    sizes = [layer.in_features for layer in (*module.layers, module.output)]
    options: list[Any] = [sizes[0], sizes[1:], float(module.dropout.p)]
    same = jax.tree.structure(_default(*options)) == jax.tree.structure(module)  # type: ignore[operator]
    return options if same else None


def _activations() -> dict[str, Any]:
    plain = inspect.signature(eqx.nn.MLP.__init__).parameters["final_activation"].default
    return {name: f for name, f in vars(jax.nn).items() if callable(f)} | {"": plain}


def _activation(name: str) -> Any:
    return _activations()[name]


@dataclass(frozen=True)
class _Named:
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _activation, (self.name,)


def picklable(module: Any) -> Any:
    """A stand-in that unpickles as `module`. Pickle cannot find `jax.nn.relu` and its like."""
    names = {id(function): _Named(name) for name, function in _activations().items()}
    return jax.tree.map(lambda leaf: names.get(id(leaf), leaf), module)


def pack_module(module: Any) -> dict[str, Any]:
    arrays = [np.asarray(leaf) for leaf in jax.tree.leaves(eqx.filter(module, eqx.is_array))]
    return {
        "name": type(module).__name__,
        "options": _options(module),
        "dtypes": [array.dtype.name for array in arrays],
        # NumPy's files have no bfloat16.
        "arrays": [x.astype(np.float32) if x.dtype.kind == "V" else x for x in arrays],
    }


def unpack_module(packed: Mapping[str, Any], model: Any) -> Any:
    if model is None and packed["options"] is None:
        raise LoadError(
            f"A file cannot hold the code of your {packed['name']}. Pass one of the same shape, "
            "trained or not, as `model=`."
        )
    model = _default(*packed["options"]) if model is None else eqx.nn.inference_mode(model)
    arrays, rest = eqx.partition(model, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    theirs, ours = ([x.shape for x in part] for part in (leaves, packed["arrays"]))
    if type(model).__name__ != packed["name"] or theirs != ours:
        raise LoadError(
            f"`model` must be a {packed['name']} with arrays of shapes {ours}, not a "
            f"{type(model).__name__} with {theirs}."
        )
    values = map(np.asarray, packed["arrays"], map(jnp.dtype, packed["dtypes"]), strict=True)
    return eqx.combine(jax.tree.unflatten(structure, values), rest)
