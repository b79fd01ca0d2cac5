"""Steps of an optax optimiser on the partial likelihood, and the epochs made of them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxcox.core.indexing import AnyArray, padded_size
from jaxcox.core.likelihood import Scalar, neg_log_partial_likelihood
from jaxcox.core.risk import RiskSets, risk_sets
from jaxcox.neural.batches import minibatches
from jaxcox.neural.network import forward

_CALL_CELLS = 1 << 18  # minibatches are handed to the device about so many values at a time


class Cohort(NamedTuple):
    x: Float[AnyArray, "rows p"]
    offset: Float[AnyArray, " rows"]
    weights: Float[AnyArray, " rows"]
    time: Int[AnyArray, " rows"]  # ranks
    event: AnyArray
    start: Int[AnyArray, " rows"] | None
    strata: Any  # codes, or None

    def pick(self, rows: Int[np.ndarray, "*shape"]) -> Cohort:
        """These rows, where -1 gives one of weight 0."""
        picked = jax.tree.map(lambda values: values.take(rows, axis=0), self)
        return picked._replace(
            weights=picked.weights * (rows >= 0), event=picked.event & (rows >= 0)
        )

    @property
    def events(self) -> float:
        return float(np.sum(self.weights * self.event, dtype=float))

    def risk(self, ties: str) -> RiskSets:
        return risk_sets(self.time, self.event, start=self.start, strata=self.strata, ties=ties)


class Batch(NamedTuple):
    rows: Cohort
    risk: RiskSets
    divisor: Float[AnyArray, ""]  # the weight of the events in an average batch


def whole(cohort: Cohort, ties: str) -> Batch:
    """A cohort on the device, with its risk sets built once."""
    count = len(cohort.time)
    position = np.arange(padded_size(count, 256))
    rows = cohort.pick(np.where(position < count, position, -1))
    return jax.device_put(Batch(rows, rows.risk(ties), np.asarray(cohort.events)))


class State(NamedTuple):
    parameters: Any
    optimiser: optax.OptState
    key: PRNGKeyArray


class Recipe(NamedTuple):
    """What stays fixed during training."""

    rest: Any  # of the module, beside the parameters that are trained
    dtypes: Any  # those of the parameters in the module
    optimiser: optax.GradientTransformation
    ties: str
    chunk_size: int | None

    def narrowed(self, parameters: Any) -> Any:
        return jax.tree.map(lambda x, dtype: x.astype(dtype), parameters, self.dtypes)

    def module(self, parameters: Any) -> Any:
        return eqx.combine(self.narrowed(parameters), self.rest)


def widened(parameters: Any) -> Any:
    """What the optimiser works on. In half precision a small step would round to nothing."""
    return jax.tree.map(lambda x: x.astype(jnp.float32) if x.itemsize < 4 else x, parameters)


def _loss(model: Any, batch: Batch, key: PRNGKeyArray, chunk_size: int | None) -> Scalar:
    rows = batch.rows
    eta = forward(model, rows.x, key=key, chunk_size=chunk_size)
    eta += jnp.asarray(rows.offset, eta.dtype)
    total = neg_log_partial_likelihood(eta, batch.risk, rows.weights)
    return total / jnp.asarray(batch.divisor, eta.dtype)


@eqx.filter_jit
def evaluate(state: State, recipe: Recipe, batch: Batch) -> Scalar:
    """The loss without dropout."""
    model = eqx.nn.inference_mode(recipe.module(state.parameters))
    return _loss(model, batch, state.key, recipe.chunk_size)


@eqx.filter_jit
def _step(state: State, recipe: Recipe, batch: Batch) -> tuple[State, Scalar]:
    key, own = jax.random.split(state.key)

    def loss(parameters: Any) -> Scalar:
        return _loss(recipe.module(parameters), batch, own, recipe.chunk_size)

    value, gradient = jax.value_and_grad(loss)(state.parameters)
    # Line searches, as in L-BFGS, need the further arguments; other optimisers ignore them.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # optax's needs
        updates, optimiser = optax.with_extra_args_support(recipe.optimiser).update(
            gradient, state.optimiser, state.parameters, value=value, grad=gradient, value_fn=loss
        )
    return State(optax.apply_updates(state.parameters, updates), optimiser, key), value


@eqx.filter_jit
def _steps(
    state: State, recipe: Recipe, stack: Cohort, count: AnyArray, divisor: AnyArray
) -> tuple[State, Float[Array, " batches"]]:
    """A step for each of the first `count` minibatches."""

    def step(i: Array, carried: tuple[State, Array]) -> tuple[State, Array]:
        rows = jax.tree.map(lambda values: values[i], stack)
        state, value = _step(carried[0], recipe, Batch(rows, rows.risk(recipe.ties), divisor))
        return state, carried[1].at[i].set(value.astype(divisor.dtype))

    return lax.fori_loop(0, count, step, (state, jnp.zeros(len(stack.time), divisor.dtype)))


type Epoch = Callable[[State], tuple[State, float]]  # gives the mean loss of its steps


def cohort_epoch(cohort: Cohort, recipe: Recipe) -> Epoch:
    batch = whole(cohort, recipe.ties)

    def epoch(state: State) -> tuple[State, float]:
        state, value = _step(state, recipe, batch)
        return state, float(value)

    return epoch


def minibatch_epoch(
    cohort: Cohort, recipe: Recipe, size: int, random: np.random.Generator
) -> Epoch:
    height, events = max(_CALL_CELLS // (size * (cohort.x.shape[1] + 8)), 1), cohort.events

    def epoch(state: State) -> tuple[State, float]:
        batches = minibatches(len(cohort.time), cohort.strata, size, random)
        # One divisor for all batches gives each event its own weight, wherever it falls.
        divisor, total = np.asarray(events / len(batches)), 0.0
        for some in np.split(batches, range(height, len(batches), height)):
            stack = cohort.pick(np.pad(some, ((0, height - len(some)), (0, 0)), constant_values=-1))
            state, values = _steps(state, recipe, stack, np.asarray(len(some), np.int32), divisor)
            total += float(np.sum(np.asarray(values), dtype=float))
        return state, total / len(batches)

    return epoch
