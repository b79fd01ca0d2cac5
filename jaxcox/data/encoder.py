"""The columns of a fitted model, for new rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Column, Frame, Mask
from jaxcox.data.encoding import Block, Codes, Factor, Strata, Term, evaluate_column, joined
from jaxcox.data.frames import is_table
from jaxcox.data.inputs import Inputs, frame_inputs, matrix_inputs


class NewRows(NamedTuple):
    index: pd.Index
    kept: Mask  # the rows that miss no value; the other fields describe just these
    blocks: list[Block]
    offset: Float[np.ndarray, " rows"]
    strata: Codes | None
    extras: Mapping[str, Column]

    @property
    def matrix(self) -> Float[np.ndarray, "rows p"]:
        return joined(self.blocks, len(self.offset))


@dataclass(frozen=True)
class Encoder:
    names: Sequence[str]
    factors: Mapping[str, Factor]
    terms: Sequence[Term]
    offsets: Sequence[Factor]
    strata: Strata | None
    arguments: frozenset[str]  # the columns that came as arrays, and so must again
    positional: bool  # fitted from `Surv`, so a matrix may stand for the frame
    unnamed: bool  # fitted to a plain matrix

    @property
    def positions(self) -> dict[str, list[int]]:
        """The columns of each term."""
        place = {name: j for j, name in enumerate(self.names)}
        return {term.label: [place[name] for name in term.names] for term in self.terms}

    def _inputs(self, new: Any) -> Inputs:
        used = {name for factor in self.factors.values() for name in factor.expression.inputs}
        row = isinstance(new, pd.Series) and used and used <= set(map(str, new.index))
        if row or (isinstance(new, Mapping) and all(map(pd.api.types.is_scalar, new.values()))):
            new = pd.DataFrame([new])
        elif isinstance(new, list) and new and isinstance(new[0], Mapping):
            names = dict.fromkeys(name for record in new for name in record)
            new = {name: [record.get(name) for record in new] for name in names}
        columns = list(self.factors)
        if is_table(new) or not self.positional:
            inputs = frame_inputs(new)
            if not self.unnamed or used <= set(inputs.names):
                return inputs
        else:
            one_row = np.ndim(new) == 1 and len(columns) > 1
            inputs = matrix_inputs(np.reshape(new, (1, -1)) if one_row else new)
            if inputs.matrix is not None and not self.unnamed:
                inputs = Inputs(inputs.index, Frame(pd.DataFrame(inputs.matrix)))
        if len(inputs.names) != len(columns):
            raise ValueError(
                f"The model was fitted to {counted(len(columns), 'column')} ({listing(columns)}), "
                f"but the new rows have {len(inputs.names)}."
            )
        if inputs.frame is not None:
            inputs.frame.names = columns
        return inputs

    def encode(
        self,
        new: Any,
        *,
        offset: Any = None,
        strata: Any = None,
        fixed: Mapping[str, Any] | None = None,
        **extras: Any,
    ) -> NewRows:
        """Encode new rows. `offset` and `strata` are for fits that got those as arrays.

        `extras` are further columns to read, each by name or as an array. `fixed` sets columns
        to one value for all rows.
        The stratum is checked and returned only where the new rows say what it is.
        """
        inputs = self._inputs(new)
        stratifiers = [factor.expression for factor in self.strata.factors] if self.strata else []
        offsets = [factor.expression for factor in self.offsets]
        for role, parts, values in (
            ("offset", offsets, offset),
            ("strata", stratifiers, strata),
        ):
            wanted = [part.label for part in parts if part.label in self.arguments]
            if values is not None and not wanted:
                raise ValueError(
                    f"`{role}=` is only for a model that was given its {role} as an array."
                )
            if values is None and wanted and role == "offset":
                raise ValueError(
                    "The model got its offset as an array. Pass `offset=` for the new rows too."
                )
            if values is not None:
                if isinstance(values, int | float | np.number):
                    values = np.full(len(inputs.index), values)
                added = inputs.add(role, values)
                inputs.read([added])
                inputs.table[wanted[0]] = inputs.table[added.label]
        parts = [*(f.expression for f in self.factors.values()), *offsets, *stratifiers]
        for name, value in (fixed or {}).items():
            if name not in (used := dict.fromkeys(n for part in parts for n in part.inputs)):
                raise ValueError(f"The model does not use `{name}`. It uses {listing(used)}.")
            inputs.fix(name, value)
        further = {role: inputs.add(role, values) for role, values in extras.items()}
        inputs.read(further.values())
        available = {*inputs.table, *(set(inputs.names) - self.arguments)}
        withheld = self.strata.withheld if self.strata else None
        needed = {name for part in stratifiers for name in part.inputs}
        if withheld is not None or not needed <= available:
            stratifiers = []
        inputs.read([*(f.expression for f in self.factors.values()), *offsets, *stratifiers])

        kept = ~np.any([np.zeros(len(inputs.index), bool), *inputs.missing().values()], axis=0)
        complete = inputs.select(kept)
        table = complete.table
        columns = {
            role: evaluate_column(part, table, training=False) for role, part in further.items()
        }
        if not kept.any():
            no_codes = np.zeros(0, np.intp) if stratifiers else withheld
            return NewRows(
                inputs.index, kept, [np.zeros((0, len(self.names)))], np.zeros(0), no_codes, columns
            )
        if complete.matrix is None:
            for factor in self.factors.values():
                factor.expression.check_comparisons(table)
            values = {label: factor.values(table) for label, factor in self.factors.items()}
            blocks = [term.block(values) for term in self.terms]
        else:
            blocks = [complete.matrix]
        return NewRows(
            inputs.index,
            kept,
            blocks,
            sum((f.values(table)[:, 0] for f in self.offsets), np.zeros(len(complete.index))),
            self.strata.codes(table) if self.strata and stratifiers else withheld,
            columns,
        )
