"""The result of `fit_network`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from jaxcox.checks import counted
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block
from jaxcox.inference.hazards import Values
from jaxcox.inference.report import Printed, Report
from jaxcox.metrics.ranking import Concordance, design_concordance
from jaxcox.models.account import facts
from jaxcox.models.prediction import RiskModel, on_index
from jaxcox.models.sample import Sample
from jaxcox.neural.network import floating_arrays, forward, precision, wide_enough
from jaxcox.neural.storage import pack_module, picklable, unpack_module
from jaxcox.saving import Savable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

type Columns = Float[np.ndarray, " p"]


def standardised(
    blocks: Sequence[Block], centre: Columns, scale: Columns, dtype: Any
) -> np.ndarray:
    """Centred in float64, so that a large column keeps its differences in a narrow `dtype`."""
    x = np.empty((len(blocks[0]), len(centre)), dtype)
    for j, column in enumerate(column for block in blocks for column in block.T):
        x[:, j] = (column - centre[j]) / scale[j]
    return x


@eqx.filter_jit
def _outputs(model: Any, x: np.ndarray) -> Array:
    return forward(model, x, key=jax.random.key(0))


def scores(model: Any, x: np.ndarray, size: int) -> Values:
    """Outputs, `size` rows at a time: one compilation serves any number of rows."""
    found = np.empty(len(x))
    with wide_enough(model):
        for begin in range(0, len(x), size):
            some = x[begin : begin + size]
            padded = np.pad(some, ((0, size - len(some)), (0, 0)), "edge")
            found[begin : begin + size] = np.asarray(_outputs(model, padded))[: len(some)]
    return found


@dataclass(frozen=True, eq=False, repr=False)
class NetworkFit(RiskModel, Printed, Savable):
    """A trained Cox network. Its baseline comes from all rows, the validation rows included."""

    ties: str
    best_epoch: int  # whose parameters `model` has; 0 is the module before training
    notes: tuple[str, ...]
    _module: Any  # in inference mode, with NumPy arrays
    _centre: Columns
    _scale: Columns
    _losses: Float[np.ndarray, "epochs 2"]  # of training and of validation
    _scored_rows: int
    _facts: str
    _design: Design
    _sample: Sample
    _fitted: Values  # the predictor of each row in use, with its offset
    _held: Mask

    @property
    def model(self) -> Any:
        """The trained module, in inference mode. It takes a row of `inputs`."""
        with wide_enough(self._module):
            return jax.tree.map(lambda x: jnp.array(x) if eqx.is_array(x) else x, self._module)

    @property
    def centre(self) -> pd.Series:
        """The module sees (x - centre) / scale."""
        return pd.Series(self._centre, self._design.encoder.names, name="centre", copy=True)

    @property
    def scale(self) -> pd.Series:
        return pd.Series(self._scale, self._design.encoder.names, name="scale", copy=True)

    @property
    def history(self) -> pd.DataFrame:
        """The loss per event by epoch: `train` during it, and any `validation` loss after it."""
        epochs = pd.RangeIndex(1, len(self._losses) + 1, name="epoch")
        names = ["train", "validation"][: self._losses.shape[1]]
        return pd.DataFrame(self._losses, epochs, names, copy=True)

    @property
    def validation(self) -> pd.Series:
        """Whether each of the caller's rows was held out."""
        design = self._design
        return on_index(self._held, design.kept, design.index, "validation") == 1

    @property
    def _eta(self) -> Values:
        return self._fitted[self._sample.order]

    def _inputs(self, blocks: Sequence[Block]) -> np.ndarray:
        return standardised(blocks, self._centre, self._scale, precision(self._module))

    def _score(self, blocks: Sequence[Block]) -> Values:
        return scores(self._module, self._inputs(blocks), self._scored_rows)

    def inputs(self, new: Any, *, offset: Any = None) -> pd.DataFrame:
        """New rows as the module sees them: encoded and standardised."""
        rows = self._design.encoder.encode(new, offset=offset)
        x = self._inputs(rows.blocks)
        x = x.astype(np.float32) if x.itemsize < 4 else x  # pandas has no bfloat16
        return on_index(x, rows.kept, rows.index, self.centre.index)

    def concordance(self, method: str = "harrell", max_time: Any = None) -> Concordance:
        """How well the predictor orders the rows that it was given, which flatters a network."""
        return design_concordance(self._design, self._fitted, method=method, max_time=max_time)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """The loss history."""
        from jaxcox.plots.history import draw_history

        return draw_history(self.history, self.best_epoch, ax)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_module": picklable(self._module)}

    def _packed(self) -> dict[str, Any]:
        return {"_module": pack_module(self._module)}

    @staticmethod
    def _unpacked(fields: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        return {"_module": unpack_module(fields["_module"], given.pop("model", None))}

    def _report(self) -> Report:
        arrays = floating_arrays(self._module)
        size = counted(sum(array.size for array in arrays), "parameter")
        name = f"{type(self._module).__name__} of {size}, on {counted(len(self._centre), 'column')}"
        title = f"Cox network: {self._design.description}"
        return Report(title, [facts(self._design, self.ties), name, self._facts, *self.notes])
