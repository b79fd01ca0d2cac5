"""Ending a compiled search early, once its caller has gone, as after Ctrl-C."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Int

type Count = Int[Array, ""] | int

_numbers = itertools.count()
_awaited: set[int] = set()


class Stoppable(NamedTuple):
    """A limit on steps, for a search that asks before each one whether it is still awaited."""

    max_steps: Count
    call: Count


type StepLimit = Count | Stoppable


@contextmanager
def stoppable(max_steps: int) -> Iterator[Stoppable]:
    _awaited.add(call := next(_numbers))
    try:
        yield Stoppable(max_steps, call)
    finally:
        _awaited.discard(call)


def is_awaited(limit: StepLimit, step: Int[Array, ""]) -> Bool[Array, ""] | bool:
    if not isinstance(limit, Stoppable):
        return True
    answer = jax.ShapeDtypeStruct((), bool)
    # With `step` among its arguments, the question cannot be moved out of the loop.
    return jax.pure_callback(
        lambda call, _: np.bool_(int(call) in _awaited), answer, limit.call, step
    )
