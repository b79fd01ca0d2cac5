"""The probabilities of a Markov chain's states, carried through jumps of its cumulative hazards.

Every sum here has terms of one sign, so probabilities stay in [0, 1] however large the hazards.
The last axis runs over independent chains.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

type Matrices = Float[Array, "states states chains"]
type Vectors = Float[Array, "m states chains"]

_LARGEST_LOG = 100.0  # a state with such a hazard is left at once; only the ratios still matter
_SERIES_LIMIT = 2.0


class Progress(NamedTuple):
    probability: Float[Array, "states chains"]
    spent: Float[Array, "states chains"]  # the expected time in each state so far
    clock: Float[Array, " chains"]


def _times(vectors: Vectors, matrices: Matrices) -> Vectors:
    return jnp.sum(vectors[:, :, None] * matrices[None], axis=1)


def _normalised(vectors: Vectors) -> Vectors:
    return vectors / jnp.sum(vectors, axis=1, keepdims=True)


def _identity(like: Matrices) -> Matrices:
    return jnp.broadcast_to(jnp.eye(len(like), dtype=like.dtype)[:, :, None], like.shape)


def _filled(hazards: Matrices, total: Array | float) -> Matrices:
    """With a diagonal that makes each row sum to `total`."""
    stay = jnp.maximum(total - jnp.sum(hazards, axis=1, keepdims=True), 0)
    return hazards + stay * _identity(hazards)


def _series(vectors: Vectors, hazards: Matrices) -> Vectors:
    """vectors @ expm(A), from the series of expm(A + q I), which has no negative entry."""
    shifted = _filled(hazards, jnp.max(jnp.sum(hazards, axis=1), axis=0)[None, None])

    def add(state: tuple[Vectors, Vectors, Array]) -> tuple[Vectors, Vectors, Array]:
        term, total, n = state
        term = _times(term, shifted) / n
        return term, total + term, n + 1

    first = vectors, vectors, jnp.ones((), vectors.dtype)
    return _normalised(lax.while_loop(lambda state: jnp.max(state[0]) > 1e-16, add, first)[1])


def _squared(vectors: Vectors, hazards: Matrices) -> Vectors:
    """The same for large hazards: halve them until they are small, then square as often."""
    halvings = jnp.ceil(jnp.log2(jnp.maximum(jnp.max(jnp.sum(hazards, axis=1), axis=0), 1)))
    halvings = halvings[None, None]

    def square(i: Array, step: Matrices) -> Matrices:
        return jnp.where(i.astype(step.dtype) < halvings, _normalised(_times(step, step)), step)

    small = _series(_identity(hazards), hazards * jnp.exp2(-halvings))
    step = lax.fori_loop(jnp.int32(0), jnp.max(halvings).astype(jnp.int32), square, small)
    return _normalised(_times(vectors, step))


def _product(vectors: Vectors, hazards: Matrices) -> Vectors:
    return _normalised(_times(vectors, _filled(hazards, 1.0)))


@jax.jit
def advance(
    progress: Progress,
    times: Float[Array, " steps"],
    log_jumps: Float[Array, "steps states states #chains"],
    eta: Matrices,
    product_limit: Bool[Array, ""],
) -> Progress:
    """The progress after each step. A chain ignores the steps that its clock has passed.

    A step multiplies by expm(A), where A holds the jumps `exp(log_jumps + eta)` and its rows sum to
    0; for Aalen and Johansen's product limit, by I + A.
    """

    def step(old: Progress, inputs: tuple[Array, Array]) -> tuple[Progress, Progress]:
        time, logs = inputs
        logs = jnp.where((time > old.clock)[None, None], logs + eta, -jnp.inf)
        top = jnp.max(logs, axis=1, keepdims=True)
        hazards = jnp.exp(jnp.where(top > _LARGEST_LOG, _LARGEST_LOG - (top - logs), logs))
        large = jnp.max(jnp.sum(hazards, axis=1)) > _SERIES_LIMIT
        way = jnp.where(product_limit, 2, large.astype(jnp.int32))
        moved = lax.switch(way, (_series, _squared, _product), old.probability[None], hazards)
        clock = jnp.maximum(old.clock, time)
        new = Progress(moved[0], old.spent + old.probability * (clock - old.clock)[None], clock)
        return new, new

    return lax.scan(step, progress, (times, log_jumps))[1]
