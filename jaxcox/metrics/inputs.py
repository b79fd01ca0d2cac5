"""The outcome that a metric is given, and that of its training rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.data.columns import Frame
from jaxcox.data.design import Design, build_design
from jaxcox.data.formula import Needs, with_terms
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn
from jaxcox.round_off import coarsest


@dataclass(frozen=True)
class Outcome:
    design: Design  # without covariates
    labelled: bool  # whether its index is the caller's
    frame: Frame | None
    id_names: tuple[Any, ...]  # what an index of its subjects may be called

    def labels(self, name: Any) -> pd.Index | None:
        """For each row in use, its subject or its value in the data's column, if so named."""
        design = self.design
        if design.id is not None and name in self.id_names:
            return design.id.labels[design.id.codes].rename(design.id.name)
        if self.frame is not None and name in self.frame.names and name != design.index.name:
            return pd.Index(self.frame.read(name).series()[design.kept], name=name)
        return None


def precision_of(*times: Any) -> str:
    """The coarsest dtype among some times, or among the times of designs."""
    own = (np.zeros(0, x.follow_up.precision) if isinstance(x, Design) else x for x in times)
    return coarsest("float64", *own)


def read_outcome(
    outcome: str | Surv, data: Any, keywords: Mapping[str, Any], scope: Mapping[str, Any]
) -> Outcome:
    """`keywords` has an entry for each role that the metric uses."""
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
    if isinstance(outcome, Surv):
        frame, parts = None, (*vars(outcome).values(), *keywords.values())
        labelled = any(isinstance(part, pd.Series) for part in parts)
    else:
        frame = Frame(data)
        labelled = frame.labelled
    id_names = "id", design.id and design.id.name, getattr(keywords.get("id"), "name", None)
    return Outcome(design, labelled, frame, id_names)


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
    return read_outcome(train, None, {}, {}).design
