"""Outcomes and predictions, checked and lined up row by row."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Frame
from jaxcox.data.design import Design, build_design
from jaxcox.data.formula import Needs, with_terms
from jaxcox.data.inputs import Inputs
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn

type Predictions = Float[np.ndarray, "rows columns"]


def read_outcome(
    outcome: str | Surv, data: Any, keywords: Mapping[str, Any], scope: Mapping[str, Any]
) -> Design:
    """A design without covariates. `keywords` has an entry for each role that the metric uses."""
    if isinstance(outcome, str):
        if data is None:
            raise TypeError("A formula needs `data=`. For arrays, pass `Surv(time, event)`.")
        outcome = with_terms(outcome)
    elif data is not None:
        raise TypeError("`data=` goes with a formula. With `Surv`, pass arrays.")
    design, _ = build_design(outcome, data, keywords, scope, Needs(events=False))
    if design.encoder.names or design.offset is not None:
        raise ValueError(
            f"`{outcome}` has covariates or an offset, but a metric takes the outcome alone, as in "
            "'Surv(time, event)'. The predictions are its second argument."
        )
    for role, given in (("strata", design.strata), ("cluster", design.cluster)):
        if given is not None and role not in keywords:
            raise ValueError(f"This metric cannot use `{role}()`. Leave it out of `{outcome}`.")
    for note in design.dropped:
        warn(DataWarning(note))
    return design


def read_training(train: Surv | None, design: Design) -> Design | None:
    if train is None:
        return None
    if not isinstance(train, Surv):
        raise TypeError(f"`train` must be `Surv(time, event)`, not {type(train).__name__}.")
    if train.start is not None or design.follow_up.start is not None:
        raise ValueError(
            "`train=` is not for (start, stop] rows, whose entry times belong to their own sample. "
            "Leave it out."
        )
    return read_outcome(train, None, {}, {})


def _by_subject(values: pd.Series | pd.DataFrame, name: str, design: Design) -> Any:
    """Predictions on an index of subjects, repeated for each subject's rows; others as they are."""
    subjects, index = design.id, values.index
    if subjects is None or index.name not in ("id", subjects.name):
        return values
    # A path's curve ends with its last row, so dropping those would drop the subjects who fail.
    gaps = values.isna().to_numpy().reshape(len(values), -1)
    if (short := gaps.any(axis=1) & ~gaps.all(axis=1)).any():
        raise ValueError(
            f"`{name}` has no value at some times for `{subjects.name}` {listing(index[short])}. "
            "A path's curve ends with its last row: extend that row's stop to the last of `times`."
        )
    if index.equals(design.index) or not index.is_unique:
        return values
    if ((found := index.get_indexer(subjects.labels)) < 0).any():
        absent = listing(subjects.labels[found < 0])
        raise ValueError(f"`{name}` has no prediction for `{subjects.name}` {absent}.")
    rows = np.zeros(len(design.kept), np.intp)
    rows[design.kept] = found[subjects.codes]
    return values.iloc[rows].set_axis(design.index)


def read_predictions(
    values: Any, name: str, design: Design, outcome: str | Surv, data: Any
) -> tuple[Design, Predictions]:
    """Predictions for the rows in use. A row that misses one gets weight 0 in the design."""
    if isinstance(values, str) and data is not None:
        name, values = values, Frame(data).read(values).series().to_numpy()
    if isinstance(outcome, Surv):
        labelled = any(isinstance(part, pd.Series) for part in vars(outcome).values())
    else:
        labelled = Frame(data).labelled
    if isinstance(values, pd.Series | pd.DataFrame):
        table = values = _by_subject(values, name, design)
    else:
        table = np.asarray(values)
        if table.ndim not in (1, 2):
            raise ValueError(f"`{name}` must hold a row for each row of the outcome.")
    if 0 in table.shape[1:]:
        raise ValueError(f"`{name}` has no columns.")
    first = values if table.ndim == 1 else getattr(table, "iloc", table)[:, 0]
    inputs = Inputs(design.index, labelled=labelled)
    inputs.add(name, first)  # checks the length and the index
    column = inputs.table[name]
    if column.levels is not None or column.values.dtype.kind not in "biuf":
        raise ValueError(f"`{name}` must hold numbers.")
    if table.ndim == 1:
        missing = False if column.missing is None else column.missing
        table = np.where(missing, np.nan, column.values)[:, None]
    elif isinstance(table, pd.DataFrame):
        table = table.to_numpy(float, na_value=np.nan)
    table = np.asarray(table if design.kept.all() else table[design.kept], float)

    if (missing := np.isnan(table).any(axis=1)).any():
        if missing.all():
            raise ValueError(f"`{name}` misses a value in every row.")
        lost = counted(int(missing.sum()), "row")
        warn(DataWarning(f"{lost} dropped for missing values ({name})."))
        weights = np.where(missing, 0.0, 1 if design.weights is None else design.weights)
        design, table = replace(design, weights=weights), np.where(missing[:, None], 0, table)
    return design, table
