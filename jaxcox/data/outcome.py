"""The outcome: when each row starts and ends, and whether it ends in an event."""

import re
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcox.checks import listing
from jaxcox.data.columns import Column, Mask
from jaxcox.ordering import argsort

_LIKELY_EVENT = re.compile(r"1|y|yes|t|true|event|(dea|die|dec|cancel|churn|fail|laps|relaps).*")
_ZERO_OR_ONE = {"0", "1", "0.0", "1.0", "false", "true"}


class Surv:
    """An outcome from arrays: `Surv(time, event)` or `Surv(start, stop, event)`.

    An event is 1 or True; a censored row has 0 or False. A row is at risk on (start, stop].
    """

    def __init__(
        self, *arrays: Any, time: Any = None, event: Any = None, start: Any = None, stop: Any = None
    ) -> None:
        given = [*arrays, *(part for part in (start, time, stop, event) if part is not None)]
        if arrays and start is not None:
            given = [start, *arrays, *(part for part in (time, stop, event) if part is not None)]
        lacks_event = event is None and len(arrays) < 2
        if len(given) not in (2, 3) or lacks_event:
            raise TypeError("Write `Surv(time, event)` or `Surv(start, stop, event)`.")
        if any(isinstance(part, str) for part in given):
            raise TypeError(
                "`Surv` takes arrays. To name columns, write a formula: 'Surv(time, event) ~ x'."
            )
        self.start = given[0] if len(given) == 3 else None
        self.time, self.event = given[-2:]

    def __len__(self) -> int:
        return len(self.time)

    @property
    def shape(self) -> tuple[int]:
        return (len(self),)

    def __getitem__(self, rows: Any) -> Surv:
        """Some rows, by position. With `shape`, this lets scikit-learn split an outcome."""
        rows = rows[0] if isinstance(rows, tuple) else rows
        if np.isscalar(rows):
            raise TypeError("Index a `Surv` with a slice, a mask or a list of positions.")
        parts = (part for part in (self.start, self.time, self.event) if part is not None)
        labelled = pd.Series | pd.DataFrame
        return Surv(
            *(p.iloc[rows] if isinstance(p, labelled) else np.asarray(p)[rows] for p in parts)
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """A structured array. scikit-learn's `RFE` makes one of any outcome."""
        parts = {"start": self.start, "time": self.time, "event": self.event}
        columns = {name: np.ravel(part) for name, part in parts.items() if part is not None}
        return np.asarray(np.rec.fromarrays(list(columns.values()), names=list(columns)), dtype)

    def __repr__(self) -> str:
        return "Surv(time, event)" if self.start is None else "Surv(start, stop, event)"


def as_events(name: str, column: Column, censored: Any = None) -> Mask:
    """Whether each row ends in an event: any label but `censored`, if that is given."""
    if censored is not None:
        return np.asarray(column.series() != censored)
    values = column.values
    if values.dtype == bool:
        return values.copy()
    if column.levels is not None:
        found = column.present_levels().tolist()
        if all(level in (0, 1) for level in found):
            return np.asarray(column.levels == 1)[values]
    elif values.dtype.kind in "iuf" and ((events := values == 1) | (values == 0)).all():
        return events
    else:
        found = pd.Index(values).unique().sort_values().tolist()
    # A remedy gets pasted, so it must not name the value that means "alive".
    if any(isinstance(value, str) for value in found):
        likely = [value for value in found if _LIKELY_EVENT.fullmatch(str(value).strip().lower())]
        example = repr(likely[0]) if len(likely) == 1 else "'...'"
    else:
        example = f"{found[-1]:g}" if isinstance(found[-1], float) else repr(found[-1])
    remedy = f"Say which value is the event, as in `Surv(time, {name} == {example})`."
    # Beside both 0 and 1, text or a far code such as 99 is a placeholder, not the event.
    others = [value for value in found if str(value).strip().lower() not in _ZERO_OR_ONE]
    if 0 < len(others) <= len(found) - 2 and not any(value in range(2, 9) for value in others):
        remedy = (
            f"Correct {listing(others)} or make it missing, or say which value is the event, as "
            f"in `Surv(time, {name} == ...)`."
        )
    if len(found) > 12:
        remedy = "The order is `Surv(time, event)` or `Surv(start, stop, event)`."
    raise ValueError(
        f"The event column `{name}` must be 0/1 or boolean, but holds {listing(found)}. {remedy}"
    )


def check_no_overlap(
    name: str,
    subjects: pd.Index,
    subject: Int[np.ndarray, " rows"],
    start: Int[np.ndarray, " rows"] | None,
    stop: Int[np.ndarray, " rows"],
) -> None:
    if len(subjects) == len(subject):
        return
    order = argsort(subject * np.int64(stop.max() + 1) + stop)
    subject = subject[order]
    clash = subject[1:] == subject[:-1]
    if start is not None:
        clash &= start[order[1:]] < stop[order[:-1]]
    if clash.any():
        raise ValueError(
            f"Rows of one subject overlap in time, for `{name}` "
            f"{listing(subjects[np.unique(subject[1:][clash])])}. Give each subject (start, stop] "
            "rows that follow one another, or use `cluster` for related rows at risk together."
        )
