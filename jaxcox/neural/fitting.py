"""`fit_network`: a Cox model whose predictor is an Equinox module."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxcox.checks import check_count, check_flag, counted, listing
from jaxcox.core.forks import check_not_forked
from jaxcox.core.risk import check_ties
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.encoding import Block
from jaxcox.data.formula import Needs
from jaxcox.data.outcome import Surv
from jaxcox.devices import progress_bar
from jaxcox.errors import ConvergenceWarning, DataWarning
from jaxcox.models.account import announce
from jaxcox.models.sample import Sample, arrange
from jaxcox.neural import training
from jaxcox.neural.batches import held_out
from jaxcox.neural.codes import code_columns
from jaxcox.neural.network import MLP, floating_arrays, forward, is_inexact, precision, wide_enough
from jaxcox.neural.result import NetworkFit, scores, standardised
from jaxcox.neural.training import Cohort, Epoch, Recipe, State

# Made once, so that fits share their compiled steps.
_MINIBATCH_OPTIMISER = optax.adamw(3e-3, weight_decay=1e-2)
_COHORT_OPTIMISER = optax.adamw(1e-2, weight_decay=1e-2)
_FEWEST_STEPS = 100  # by default, without improvement before training stops
_SCORED_ROWS = 1024


def _check_module(model: Any, names: Sequence[str]) -> None:
    if not callable(model) or not floating_arrays(model):
        raise TypeError(
            f"`model` must be an Equinox module with parameters, not {type(model).__name__}. "
            f"Try `equinox.nn.MLP({len(names)}, 'scalar', 64, 2, key=jax.random.key(0))`."
        )

    def stateful(part: Any) -> bool:
        return isinstance(part, eqx.nn.StateIndex)

    if any(map(stateful, jax.tree.leaves(model, is_leaf=stateful))):
        raise ValueError("`model` has state, as `BatchNorm` does. Use `LayerNorm` instead.")
    rows = jax.ShapeDtypeStruct((2, len(names)), precision(model))
    try:
        with wide_enough(model):
            jax.eval_shape(lambda x: forward(model, x, key=jax.random.key(0)), rows)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"`model` must map one row of {counted(len(names), 'column')} ({listing(names)}) to "
            f"one number. {error}"
        ) from error


def _partition(model: Any, trainable: Any) -> tuple[Any, Any]:
    """The parameters to train, and the rest of the module in training mode."""
    # As JAX arrays, those in bfloat16 pass Equinox's filters too.
    model = jax.tree.map(lambda x: jnp.asarray(x) if is_inexact(x) else x, model)
    model = eqx.nn.inference_mode(model, False)
    try:
        chosen, frozen = eqx.partition(model, trainable)
    except (TypeError, ValueError) as error:
        raise ValueError(
            "`trainable` must be a function from a leaf of `model` to True or False, or a pytree "
            f"of those in the shape of `model`. {error}"
        ) from error
    parameters, others = eqx.partition(chosen, is_inexact)
    if not jax.tree.leaves(parameters):
        raise ValueError("`trainable` leaves none of the module's floating arrays to train.")
    return parameters, eqx.combine(others, frozen)


def _moments(blocks: Sequence[Block], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's weighted mean and standard deviation, or 1 where it is constant."""
    shares, anchor, found = weights / weights.sum(), weights.argmax(), []
    for column in (column for block in blocks for column in block.T):
        moved = column - np.float64(column[anchor])  # exactly 0 for a constant column
        mean = shares @ moved
        found.append((column[anchor] + mean, np.sqrt(shares @ (moved - mean) ** 2) or 1.0))
    centre, scale = np.array(found).T
    return centre, scale


def _cohort(design: Design, sample: Sample, x: np.ndarray, chosen: Mask) -> Cohort:
    """The sample's rows, among which counted events are repeated, that stand for `chosen`."""
    weights, follow_up = np.asarray(sample.problem.weights), design.follow_up
    used = (weights > 0) & chosen[sample.order]
    rows, dtype = sample.order[used], np.float64 if x.dtype == np.float64 else np.float32
    offset = np.asarray(sample.problem.offset)[used]
    outcome = follow_up.time_rank, follow_up.event, follow_up.start_rank, design.strata
    return Cohort(
        x[rows],
        (offset - offset.mean()).astype(dtype),
        (weights[used] / weights[used].mean()).astype(dtype),
        *jax.tree.map(lambda values: values[rows], outcome),
    )


def _train(
    state: State,
    epoch: Epoch,
    validate: Callable[[State], float] | None,
    epochs: int,
    patience: int,
    progress: bool | None,
) -> tuple[State, int, np.ndarray]:
    """The state to keep, its epoch, and the losses of each epoch."""
    best, kept, losses = state, 0, []
    lowest = validate(state) if validate else np.inf
    with progress_bar(epochs, "Epochs", progress) as bar:
        for number in range(1, epochs + 1):
            state, loss = epoch(state)
            losses.append([loss, validate(state)] if validate else [loss])
            shown = dict(zip(("train", "validation"), losses[-1], strict=False))
            bar.set_postfix(shown, refresh=False)
            bar.update()
            if not np.isfinite(losses[-1]).all():
                break
            if not validate or losses[-1][1] < lowest:
                best, kept, lowest = state, number, losses[-1][-1]
            elif number - kept >= patience:
                break
    return best, kept, np.array(losses)


def _findings(losses: np.ndarray, kept: int, fitted: np.ndarray) -> list[Warning]:
    finite, validated = np.isfinite(losses).all(), losses.shape[1] > 1
    trouble = f"The loss is not finite in epoch {len(losses):,}. Lower the learning rate, or clip "
    trouble += "gradients with `optax.clip_by_global_norm`."
    if not np.isfinite(fitted).all() or not (finite or (validated and kept)):
        raise ValueError(trouble)
    if not finite:
        return [ConvergenceWarning(f"{trouble} Epoch {kept:,} is kept.")]
    if not kept:
        return [
            ConvergenceWarning(
                "Training never lowered the validation loss, so the module is left as it began. "
                "The columns may tell little, or the learning rate may be too high."
            )
        ]
    return []


def fit_network(
    outcome: str | Surv,
    data: Any = None,
    *,
    model: Any = None,
    trainable: Any = True,
    optimizer: optax.GradientTransformation | None = None,
    seed: int = 0,
    batch_size: int | None = 256,
    chunk_size: int | None = None,
    epochs: int = 500,
    validation: Any = 0.2,
    patience: int | None = None,
    standardise: bool = True,
    progress: bool | None = None,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    id: Any = None,
) -> NetworkFit:
    """Train a network on Cox's partial likelihood, in the precision of its parameters.

    Args:
        outcome, data: As in `fit`.
        model: An Equinox module from one row of the encoded columns to one number. It gets a `key`
            if it takes one. By default `MLP`.
        trainable: An Equinox filter: a function of a leaf, or a pytree of True and False in the
            shape of `model`. The optimiser, with its weight decay, sees only what it selects. By
            default, every floating array.
        optimizer: From optax. By default AdamW.
        seed: For the default module, the split, the batches and dropout.
        batch_size: Rows in a minibatch, whose risk sets are its own. None: the full cohort.
        chunk_size: Backpropagate only so many rows at once. The gradient stays exact.
        epochs: The limit on passes over the training rows.
        validation: The share held out; or a column name or an array that is True for those rows.
            The epoch with their lowest loss is kept. With 0, all `epochs` run and the last is kept.
        patience: Stop after so many epochs without a lower validation loss. By default 10, or as
            many as make 100 steps.
        standardise: Give each column mean 0 and standard deviation 1 in the training rows.
            Whole numbers that the module reads as codes, as an embedding does, stay as they are.
        progress: Whether to show a bar; by default, after two seconds in a terminal or notebook.
        ties: "efron" or "breslow".
        weights, counts, strata, offset: As in `fit`.
        cluster, id: Rows that the validation split keeps together.
    """
    check_not_forked()
    check_ties(ties)
    check_count("seed", seed, 0)
    check_count("epochs", epochs, 1)
    for name, value, least in (
        ("batch_size", batch_size, 2),
        ("chunk_size", chunk_size, 1),
        ("patience", patience, 1),
    ):
        if value is not None:
            check_count(name, value, least)
    check_flag("standardise", standardise)
    if chunk_size and batch_size and chunk_size >= batch_size:
        raise ValueError(
            f"`chunk_size` has no effect on minibatches of {batch_size:,}. For the full cohort's "
            "gradient in chunks, pass `batch_size=None`."
        )
    if optimizer is not None and not hasattr(optimizer, "update"):
        raise TypeError(f"`optimizer` must be like `optax.adam(1e-3)`, not {optimizer!r}.")
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    if isinstance(validation, str) or np.ndim(validation):
        keywords["validation"] = validation
    design, blocks = build_design(outcome, data, keywords, caller_scope(), Needs(wide=True))
    if not (names := design.encoder.names):
        raise ValueError("A network needs at least one covariate.")
    random = np.random.default_rng(seed)
    held = held_out(design, validation, random)
    if patience is not None and not held.any():
        raise ValueError("`patience` needs validation rows. Pass `validation=0.2`, say.")
    first_key, key = jax.random.split(jax.random.key(random.integers(2**31)))
    model = MLP(len(names), key=first_key) if model is None else model
    _check_module(model, names)

    centre, scale = np.zeros(len(names)), np.ones(len(names))
    codes = code_columns(model, blocks, names)
    if standardise:
        centre, scale = _moments(blocks, design.case_weights * ~held)
        centre[codes], scale[codes] = 0, 1
    x = standardised(blocks, centre, scale, precision(model))
    sample = arrange(replace(design, encoder=replace(design.encoder, names=[])), [], ties)
    cohort = _cohort(design, sample, x, ~held)
    steps = -(-len(cohort.time) // (batch_size or len(cohort.time)))
    if optimizer is None:
        optimizer = _MINIBATCH_OPTIMISER if batch_size else _COHORT_OPTIMISER

    with wide_enough(model):
        parameters, rest = _partition(model, trainable)
        dtypes, parameters = (
            jax.tree.map(lambda x: x.dtype, parameters),
            training.widened(parameters),
        )
        recipe = Recipe(rest, dtypes, optimizer, ties, chunk_size and int(chunk_size))
        if batch_size is None or steps == 1:
            epoch = training.cohort_epoch(cohort, recipe)
        else:
            epoch = training.minibatch_epoch(cohort, recipe, int(batch_size), random)
        checked = training.whole(_cohort(design, sample, x, held), ties) if held.any() else None
        state, kept, losses = _train(
            State(parameters, optimizer.init(parameters), key),
            epoch,
            checked and (lambda state: float(training.evaluate(state, recipe, checked))),
            int(epochs),
            patience or max(10, -(-_FEWEST_STEPS // steps)),
            progress,
        )
        model = eqx.nn.inference_mode(eqx.combine(recipe.narrowed(state.parameters), model))
    model = jax.tree.map(
        lambda a: np.array(a) if is_inexact(a) or isinstance(a, np.ndarray) else a, model
    )
    scored_rows = min(chunk_size or _SCORED_ROWS, _SCORED_ROWS)
    fitted = scores(model, x, scored_rows) + (0 if design.offset is None else design.offset)

    found = [*map(DataWarning, design.dropped), *_findings(losses, kept, fitted)]
    notes = announce(design, found)
    batches = f"minibatches of {batch_size:,}" if steps > 1 else "the full cohort"
    account = f"Trained on {batches} for {counted(len(losses), 'epoch')}"
    if held.any():
        account += f"; epoch {kept:,} is kept, by the loss of {counted(design.total(held), 'row')} "
        account += "held out" + (", which was still falling" if kept == epochs else "")
    if standardise and codes.any():
        account += f". Read as codes, and so not standardised: {listing(np.array(names)[codes])}"
    parts = model, centre, scale, losses, scored_rows, f"{account}.", design, sample, fitted, held
    return NetworkFit(ties, kept, notes, *parts)
