"""How well each fit of a path predicts the rows that it did not see."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxcox.core.concordance import concordance_index
from jaxcox.core.likelihood import Scalar
from jaxcox.core.path_stages import likelihood, per_event, saturated_value
from jaxcox.core.products import Columns, dot
from jaxcox.core.risk import RiskSets
from jaxcox.core.sums import Rows

type Path = Float[Array, "lambdas p"]
type Scores = Float[Array, " lambdas"]

_BATCH = 16  # predictors made in one matrix product


def _each(score: Callable[[Rows], Scalar], coef: Path, columns: Columns, offset: Rows) -> Scores:
    def batch(coef: Path) -> Scores:
        return lax.map(lambda eta: score(eta + offset), dot(coef, columns))

    padded = jnp.pad(coef, ((0, -len(coef) % _BATCH), (0, 0)))
    return lax.map(batch, padded.reshape(-1, _BATCH, len(columns))).ravel()[: len(coef)]


@jax.jit
def held_out_deviance(
    coef: Path, columns: Columns, offset: Rows, risk: RiskSets, weights: Rows, training: Rows
) -> Scores:
    """The deviance of all rows less that of the training rows, which keeps risk sets whole."""
    parts = [
        (jnp.sum(jnp.where(risk.event, w, 0)), per_event(risk, w)) for w in (weights, training)
    ]
    perfect = [saturated_value(risk, weighted) for _, weighted in parts]

    def score(eta: Rows) -> Scalar:
        whole, seen = (
            events * (likelihood(eta, risk, weighted) - floor)
            for (events, weighted), floor in zip(parts, perfect, strict=True)
        )
        return 2 * (whole - seen)

    return _each(score, coef, columns, offset)


@jax.jit
def held_out_concordance(
    coef: Path, columns: Columns, offset: Rows, risk: RiskSets, weights: Rows
) -> Scores:
    """The arguments describe the held-out rows alone."""
    return _each(lambda eta: concordance_index(eta, risk, weights), coef, columns, offset)
