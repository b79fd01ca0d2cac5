"""The caller's arguments, gathered into one table of the columns in use."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Real
from scipy.sparse import issparse

from jaxcox.data.columns import Column, Frame, Mask, all_finite, check_named, read_column
from jaxcox.data.expressions import Expression, column_expression
from jaxcox.data.formula import Needs, Specification, read_formula
from jaxcox.data.frames import is_table
from jaxcox.data.outcome import Surv
from jaxcox.data.syntax import unquoted_name
from jaxcox.data.values import check_finite


@dataclass
class Inputs:
    """Columns by name. A plain matrix stays whole, since its columns are slow to read apart."""

    index: pd.Index
    frame: Frame | None = None
    matrix: Real[np.ndarray, "rows p"] | None = None
    table: dict[str, Column] = field(default_factory=dict)
    arguments: set[str] = field(default_factory=set)  # the columns that came as arrays
    labelled: bool = False  # whether the index is the caller's

    @property
    def names(self) -> list[str]:
        if self.matrix is not None:
            return [f"x{j}" for j in range(self.matrix.shape[1])]
        return self.frame.names if self.frame else []

    def add(self, role: str, values: Any) -> Expression:
        """A keyword's column: named in the frame, or given as an array."""
        if isinstance(values, Expression):
            return values
        if isinstance(values, str):
            if self.frame is None:
                raise ValueError(
                    f"`{role}={values!r}` names a column, but the data is a matrix. Pass an array."
                )
            return column_expression(values)
        if pd.api.types.is_integer(values) and str(values) in self.names:
            raise ValueError(f"To name that column, write `{role}='{values}'`.")
        column = read_column(values, role)
        if len(column.values) != len(self.index):
            raise ValueError(
                f"`{role}` has {len(column.values):,} values, but the data has "
                f"{len(self.index):,} rows."
            )
        if isinstance(values, pd.Series | pd.DataFrame):
            if self.labelled and not values.index.equals(self.index):
                raise ValueError(
                    f"The index of `{role}` differs from that of the other inputs, so their rows "
                    "may not match. Align it with `.loc[]`, or go by position with `.to_numpy()`."
                )
            self.index, self.labelled = values.index, True
        name = role if role not in self.names else f"{role} (argument)"
        self.table[name] = column
        self.arguments.add(name)
        return column_expression(name)

    def read(self, parts: Iterable[Expression]) -> None:
        for name in (name for part in parts for name in part.inputs):
            if name not in self.table and self.frame is not None:
                self.table[name] = self.frame.read(name)
        if self.matrix is not None and not all_finite(self.matrix):
            for j in np.flatnonzero(~np.isfinite(self.matrix).all(axis=0)):
                self.table[f"x{j}"] = read_column(self.matrix[:, j], f"x{j}")

    def fix(self, name: str, value: Any) -> None:
        """Give every row the same value of one column, whether or not the data has it."""
        if self.matrix is None:
            self.table[name] = read_column([value], name)[np.zeros(len(self.index), np.intp)]
        else:
            self.matrix = self.matrix.astype(float)
            self.matrix[:, self.names.index(name)] = value

    def missing(self) -> dict[str, Mask]:
        return {name: c.missing for name, c in self.table.items() if c.missing is not None}

    def select(self, keep: Mask) -> Inputs:
        """The chosen rows, none of which may hold an infinite value."""
        kept = self
        if not keep.all():
            table = {name: column[keep] for name, column in self.table.items()}
            matrix = None if self.matrix is None else self.matrix[keep]
            kept = replace(self, index=self.index[keep], table=table, matrix=matrix)
        for name, column in kept.table.items():
            check_finite(name, column)
        return kept


def frame_inputs(data: Any) -> Inputs:
    frame = Frame(data)
    return Inputs(frame.index, frame, labelled=frame.labelled)


def matrix_inputs(data: Any) -> Inputs:
    """Covariates without names, which are called x0, x1 and so on."""
    if issparse(data):
        raise TypeError("The covariates are a sparse matrix. Pass `X.toarray()`.")
    matrix = np.asanyarray(data)
    matrix = matrix[:, None] if matrix.ndim == 1 else matrix
    if matrix.ndim != 2:
        raise ValueError(f"The covariates must have shape (rows, columns), not {matrix.shape}.")
    if matrix.dtype.kind in "biuf" and not np.ma.is_masked(matrix):
        return Inputs(pd.RangeIndex(len(matrix)), matrix=np.asarray(matrix))
    return replace(frame_inputs(pd.DataFrame(matrix).add_prefix("x")), labelled=False)


def _from_arrays(outcome: Surv, data: Any, named: Sequence[str]) -> tuple[Specification, Inputs]:
    data = np.empty((len(outcome), 0)) if data is None else data
    inputs = frame_inputs(data) if is_table(data) else matrix_inputs(data)
    names = [name for name in inputs.names if name not in named]
    start = None if outcome.start is None else inputs.add("start", outcome.start)
    time = inputs.add("time" if start is None else "stop", outcome.time)
    description = (
        f"{outcome!r} ~ {' + '.join(names) if 0 < len(names) <= 8 else 'X' if names else 1}"
    )
    spec = Specification(description, time, inputs.add("event", outcome.event), start)
    if inputs.matrix is None:
        check_named(names)
        spec.terms = [(column_expression(name),) for name in names]
    return spec, inputs


def are_names(values: Any, data: Any) -> bool:
    """A list of strings is a list of columns, unless it has a label for each row."""
    return (
        isinstance(values, list | tuple)
        and is_table(data)
        and all(isinstance(value, str) for value in values)
        and len(values) != len(Frame(data).index)
    )


def gather(
    outcome: str | Surv,
    data: Any,
    keywords: Mapping[str, Any],
    scope: Mapping[str, Any],
    needs: Needs,
) -> tuple[Specification, Inputs]:
    """Read the model and its columns. `keywords` are weights, strata, id and the like."""
    given = [
        (role, values)
        for role, argument in keywords.items()
        for values in (argument if role == "strata" and are_names(argument, data) else [argument])
        if values is not None
    ]
    named = [values for _, values in given if isinstance(values, str)]

    if isinstance(outcome, Surv):
        spec, inputs = _from_arrays(outcome, data, named)
    elif isinstance(outcome, str):
        inputs = frame_inputs(data)
        try:
            spec = read_formula(outcome, inputs.names, scope, named, needs)
            inputs.read(spec.expressions())
        except ValueError as error:
            if name := unquoted_name(outcome, inputs.names):
                raise ValueError(f"Write the column {name!r} in backticks. {error}") from None
            raise
    else:
        raise TypeError(
            "The first argument must be a formula such as 'Surv(time, event) ~ x', or "
            f"`jaxcox.Surv(time, event)`, not {type(outcome).__name__}."
        )
    spec.needs = needs
    for role, values in given:
        part = inputs.add(role, values)
        if role == "strata":
            spec.strata += [] if part in spec.strata else [part]
        elif role == "offset":
            spec.offsets.append(part)
        elif role not in ("weights", "counts", "cluster", "id"):
            spec.groups[role] = part
        elif getattr(spec, role) is not None:
            raise ValueError(f"The formula has `{role}()` and `{role}=` is given too. Keep one.")
        else:
            setattr(spec, role, part)
    inputs.read(spec.expressions())
    return spec, inputs
