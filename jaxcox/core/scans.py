"""Running sums of exponentials that neither overflow nor cancel.

A sum is kept as `value * exp(shift)`, where the shift is the running maximum and a constant to
autodiff. The values then follow a linear recurrence, and so do their derivatives.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float
from numpy.typing import ArrayLike

from jaxcox.core.meshes import on_any_mesh, whole

type Vector = Float[Array, " n"]
type Stack = Float[Array, "n *width"]
type Operator = Callable[[Array, Array], Array]


def as_float(x: Any) -> Array:
    """Integers and half precision become float32 or wider; other floats keep their type."""
    x = jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(float)
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def drifts(x: Array) -> bool:
    """Whether `x` is so long for its precision that adding it up in order needs a correction.

    Nearly equal terms, as from an untrained network, all round the same way.
    """
    return x.ndim == 1 and x.dtype == jnp.float32 and len(x) > 1 << 17


def lowest_shift(like: Array) -> float:
    """The shift of an empty sum. It is finite, so that differences of shifts are never NaN."""
    return float(jnp.finfo(like.dtype).min)


def along(factor: Vector, x: Stack) -> Array:
    """`factor` shaped to broadcast down the first axis of `x`."""
    return lax.expand_dims(factor, range(1, x.ndim))


def previous(x: Stack) -> Stack:
    """x[i - 1], and 0 at the start."""
    return lax.pad(x, lax.full_like(x, 0, shape=()), [(1, -1, 0)] + [(0, 0, 0)] * (x.ndim - 1))


def following(x: Vector) -> Vector:
    """x[i + 1], and 0 at the end."""
    return lax.pad(x, lax.full_like(x, 0, shape=()), [(-1, 1, 0)])


def sequential_scan(
    link: Vector, x: Stack, *, times: Operator, plus: Operator, zero: float, reverse: bool
) -> Stack:
    """y[i] = plus(times(link[i], y[i - 1]), x[i]), one element at a time."""

    def step(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = plus(times(inputs[0], total), inputs[1])
        return total, total

    first = lax.full_like(x, zero, shape=x.shape[1:])
    unroll = 8 if x.ndim == 1 and len(x) > 16_384 else 1  # twice as fast, but slower to compile
    return lax.scan(step, first, (link, x), reverse=reverse, unroll=unroll)[1]


def parallel_scan(
    link: Vector, x: Stack, *, times: Operator, plus: Operator, zero: float, reverse: bool
) -> Stack:
    """The same recurrence in log2(n) steps, each of which doubles the reach of every element."""
    n = len(x)

    def earlier(part: Array, reach: Array) -> Array:
        parts = [part, lax.full_like(part, zero)]
        padded = lax.concatenate(parts if reverse else parts[::-1], 0)
        begin = reach if reverse else n - reach
        return lax.dynamic_slice_in_dim(padded, begin, n, allow_negative_indices=False)

    def step(state: tuple[Array, Array, Any], _: None) -> tuple[tuple[Array, Array, Any], None]:
        link, total, reach = state
        total = plus(times(along(link, x), earlier(total, reach)), total)
        return (times(link, earlier(link, reach)), total, reach + reach), None

    return lax.scan(step, (link, x, 1), length=(n - 1).bit_length(), unroll=True)[0][1]


def _scan(
    link: Vector, x: Stack, times: Operator, plus: Operator, zero: float, reverse: bool = False
) -> Stack:
    cpu, accelerator = (
        partial(scan, times=times, plus=plus, zero=zero, reverse=reverse)
        for scan in (sequential_scan, parallel_scan)
    )
    return lax.platform_dependent(link, x, cpu=cpu, default=accelerator)


def running_max(x: Vector, restart: Bool[Array, " n"]) -> tuple[Vector, Vector]:
    """The running maximum, begun afresh at each `restart`, and the decay from one to the next."""
    shift = _scan(jnp.where(restart, -jnp.inf, jnp.zeros_like(x)), x, lax.add, lax.max, -jnp.inf)
    return shift, jnp.where(restart, 0, jnp.exp(jnp.minimum(previous(shift) - shift, 0)))


def running_sum(x: Stack, decay: Vector) -> Stack:
    """y[i] = decay[i] * y[i - 1] + x[i]."""

    def solve(system: Callable[[Stack], Stack], b: Stack, reverse: bool) -> Stack:
        link = following(decay) if reverse else decay
        y = _scan(link, b, lax.mul, lax.add, 0.0, reverse)
        return y + _scan(link, b - system(y), lax.mul, lax.add, 0.0, reverse) if drifts(b) else y

    # Stated as a bidiagonal system, its derivatives of every order are these two scans.
    return lax.custom_linear_solve(
        lambda y: y - along(decay, y) * previous(y),
        x,
        partial(solve, reverse=False),
        partial(solve, reverse=True),
    )


@jax.jit
def _logcumsumexp(x: Vector) -> Vector:
    finite = jnp.clip(lax.stop_gradient(x), lowest_shift(x), -lowest_shift(x))
    shift, decay = running_max(finite, jnp.zeros(len(x), bool))
    total = running_sum(jnp.exp(x - shift), decay)
    empty = total == 0
    return jnp.where(empty, -jnp.inf, shift + jnp.log(jnp.where(empty, 1, total)))


@on_any_mesh
def logcumsumexp(x: ArrayLike, axis: int = 0) -> Float[Array, "*shape"]:
    """`log(cumsum(exp(x)))` along `axis`, accurate however widely `x` is spread."""
    values = whole(as_float(x))
    return jnp.apply_along_axis(_logcumsumexp, axis, values) if values.size else values
