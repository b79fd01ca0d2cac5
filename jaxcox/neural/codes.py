"""Which columns a module reads as codes, as an embedding does. Standardising would merge them."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun, jaxprs_in_params
from jaxtyping import Array, Bool

from jaxcox.data.encoding import Block
from jaxcox.neural.network import forward, precision, wide_enough


def _floats(step: JaxprEqn) -> list[Any]:
    return [x for x in step.invars if jnp.issubdtype(x.aval.dtype, jnp.floating)]  # type: ignore[attr-defined]


def _reads_codes(step: JaxprEqn) -> bool:
    """Whether it casts floats to integers or tests them for equality, or a step inside it does."""
    if step.primitive.name == "convert_element_type" and _floats(step):
        return not jnp.issubdtype(step.params["new_dtype"], jnp.inexact)
    if step.primitive.name in ("eq", "ne") and _floats(step):
        return step.invars[0] is not step.invars[1]  # `x != x` looks for NaN
    inner = jaxprs_in_params(step.params)
    return any(_reads_codes(other) for program in inner for other in program.eqns)


def _read_as_codes(model: Any, width: int) -> Bool[np.ndarray, " p"]:
    """The columns from which a NaN reaches a step that reads codes."""
    row, module = np.zeros((1, width), precision(model)), eqx.nn.inference_mode(model)
    program = jax.make_jaxpr(lambda x: forward(module, x, key=jax.random.key(0)))(row)
    read = [x for step in program.eqns if _reads_codes(step) for x in _floats(step)]
    if not read:
        return np.zeros(width, bool)
    operands = jaxpr_as_fun(program.replace(outvars=read, consts=program.consts))

    def reaches(column: Array) -> Array:
        marked = jnp.asarray(row).at[0, column].set(jnp.nan)
        return jnp.stack([jnp.isnan(x).any() for x in operands(marked)]).any()

    return np.asarray(lax.map(reaches, np.arange(width)))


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
