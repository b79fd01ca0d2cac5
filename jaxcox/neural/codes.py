"""Which columns a module reads as codes, as an embedding does. Standardising would merge them."""

from collections.abc import Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxpr_as_fun, jaxprs_in_params
from jaxtyping import Array, Bool

from jaxcox.data.encoding import Block
from jaxcox.neural.network import forward, precision, wide_enough

_ROUNDINGS = {"round", "floor", "ceil"}
_SCALE_FREE = {"is_finite", "bitcast_convert_type"}
_PRODUCTS = {"mul", "dot_general", "conv_general_dilated"}


def _floats(step: JaxprEqn) -> list[Any]:
    return [x for x in step.invars if jnp.issubdtype(x.aval.dtype, jnp.floating)]  # type: ignore[attr-defined]


def _within(step: JaxprEqn) -> Iterator[JaxprEqn]:
    """The step, and all those inside it."""
    yield step
    for program in jaxprs_in_params(step.params):
        for other in program.eqns:
            yield from _within(other)


def _reads_codes(step: JaxprEqn, raw: bool) -> bool:
    """Whether it casts floats to integers, tests them for equality, or cuts `raw` ones."""
    name, floats = step.primitive.name, _floats(step)
    if not floats or any(isinstance(x, Literal) and np.isinf(x.val).all() for x in floats):
        return False
    if name == "convert_element_type":
        return not jnp.issubdtype(step.params["new_dtype"], jnp.inexact)
    if name in ("eq", "ne"):
        return step.invars[0] is not step.invars[1]  # `x != x` looks for NaN
    # Comparisons, `argmin` and `searchsorted` all give something other than floats.
    cuts = not any(jnp.issubdtype(x.aval.dtype, jnp.inexact) for x in step.outvars)  # type: ignore[attr-defined]
    return raw and (name in _ROUNDINGS or (cuts and bool(step.outvars) and name not in _SCALE_FREE))


def _weighs(step: JaxprEqn) -> bool:
    """Whether it is a product of two arrays, as of inputs and weights."""
    arrays = {x for x in _floats(step) if not isinstance(x, Literal)}
    return step.primitive.name in _PRODUCTS and len(arrays) > 1


def _code_operands(steps: Sequence[JaxprEqn]) -> list[Any]:
    """What is read as codes. Once weights have acted, a threshold is only an activation."""
    read, weighted = [], set[Any]()
    for step in steps:
        parts = list(_within(step))
        inputs = [x for x in step.invars if not isinstance(x, Literal)]
        raw = weighted.isdisjoint(inputs) and not any(map(_weighs, parts))
        if not raw:
            weighted.update(step.outvars)
        if any(_reads_codes(part, raw) for part in parts):
            read += _floats(step)
    return read


def _read_as_codes(model: Any, width: int) -> Bool[np.ndarray, " p"]:
    """The columns that move an operand of a step that reads codes."""
    row, module = np.zeros((1, width), precision(model)), eqx.nn.inference_mode(model)
    with jax.disable_jit():  # so the steps of a jitted function are seen one by one
        program = jax.make_jaxpr(lambda x: forward(module, x, key=jax.random.key(0)))(row)
    if not (read := _code_operands(program.eqns)):
        return np.zeros(width, bool)
    operands = jaxpr_as_fun(program.replace(outvars=read, consts=program.consts))

    def moves(column: Array) -> Array:
        # NaN passes through a weight of 0, and 1 through `nan_to_num`.
        probes = jnp.array([0, 1, jnp.nan], row.dtype)
        found = jax.vmap(lambda value: operands(jnp.asarray(row).at[0, column].set(value)))(probes)
        return jnp.stack([((x[1:] != x[:1]) & ~jnp.isnan(x[:1])).any() for x in found]).any()

    return np.asarray(lax.map(moves, np.arange(width)))


def code_columns(
    model: Any, blocks: Sequence[Block], names: Sequence[str]
) -> Bool[np.ndarray, " p"]:
    """The columns of whole numbers that `model` reads as codes."""
    with wide_enough(model):
        codes = _read_as_codes(model, len(names)).copy()
    columns, dtype = [column for block in blocks for column in block.T], precision(model)
    for j in np.flatnonzero(codes):
        values = columns[j].astype(float)
        codes[j] = np.all(values == np.rint(values))
        if codes[j] and np.abs(values).max() > (most := 2 ** (jnp.finfo(dtype).nmant + 1)):
            raise ValueError(
                f"The module reads `{names[int(j)]}` as codes, but gets its rows in {dtype}, which "
                f"cannot tell those above {most:,} apart. Number the codes from 0, or give the "
                "module's parameters more precision."
            )
    return codes
