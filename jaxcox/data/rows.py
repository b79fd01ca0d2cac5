"""Which rows a fit uses, and an account of the others."""

from dataclasses import dataclass, field, replace

import numpy as np

from jaxcox.checks import counted
from jaxcox.data.columns import Column, Mask
from jaxcox.data.encoding import evaluate_column
from jaxcox.data.expressions import Expression
from jaxcox.data.formula import Specification
from jaxcox.data.inputs import Inputs
from jaxcox.data.outcome import as_events
from jaxcox.data.values import as_numbers


@dataclass
class Selection:
    keep: Mask
    dropped: list[str] = field(default_factory=list)  # reasons that deserve a warning
    absent: list[str] = field(default_factory=list)  # rows that the caller switched off


def _zero_rows(role: str, part: Expression, column: Column) -> Mask:
    known = column.known
    values = as_numbers(part.label, column if column.missing is None else column[known])
    if negative := int(np.count_nonzero(values < 0)):
        raise ValueError(
            f"`{part.label}` is negative in {counted(negative, 'row')}, but {role} must be 0 or "
            "more. Correct those values, or set them to 0 to leave the rows out."
        )
    if role == "counts" and np.any(values % 1):
        raise ValueError(
            f"`{part.label}` must hold whole numbers to serve as counts. For sampling weights, "
            "use `weights=`."
        )
    if role == "counts" and 2**53 < values.sum(dtype=float) < np.inf:
        raise ValueError(f"`{part.label}` adds up to more than 2**53, too many subjects to count.")
    known[known] = values == 0
    return known


def _check_censored_remain(spec: Specification, inputs: Inputs, used: Mask, keep: Mask) -> None:
    """Subjects still at risk often have no end date, and dropping just those biases everything."""
    missing, nowhere = inputs.missing(), np.zeros_like(keep)

    def lacking(part: Expression | None) -> Mask:
        names = part.inputs if part else []
        return np.any([nowhere, *(missing.get(name, nowhere) for name in names)], axis=0)

    def all_events(rows: Mask) -> bool:
        if spec.event is None or not rows.any():
            return True
        table = {name: inputs.table[name][rows] for name in spec.event.inputs}
        column = evaluate_column(replace(spec.event, state={}), table)
        return bool(as_events(spec.event.label, column, spec.needs.censored).all())

    blank = np.all([missing.get(name, nowhere) for name in inputs.table], axis=0)
    blank &= len(inputs.table) > 2  # a row that is empty throughout is no subject
    no_time, no_event = (used & ~blank & lacking(part) for part in (spec.time, spec.event))
    if not (no_time | no_event).any() or not all_events(keep):
        return
    if spec.event is not None and not no_event.any() and all_events(no_time):
        return
    if no_time.any() or spec.event is None:
        part, rows = spec.time, no_time
        remedy = (
            "Fill it with the time at which each subject was last known to be at risk (the extract "
            "date, say), with event 0; `jaxcox.episodes` does that from dates."
        )
    else:
        part, rows, remedy = spec.event, no_event, "Mark them as censored, or drop them yourself."
    name = next(name for name in part.inputs if name in missing)
    raise ValueError(
        f"`{name}` is missing in {counted(int(rows.sum()), 'row')}, and dropping them would "
        f"remove every censored row. {remedy}"
    )


def select_rows(spec: Specification, inputs: Inputs) -> Selection:
    """Leave out rows of weight 0, then those that miss a value in any column in use."""
    used = np.ones(len(inputs.index), bool)
    selection = Selection(used)
    for role, part in (("weights", spec.weights), ("counts", spec.counts)):
        if (
            part is not None
            and (zero := used & _zero_rows(role, part, inputs.table[part.label])).any()
        ):
            selection.absent.append(
                f"{counted(int(zero.sum()), 'row')} with {role[:-1]} 0 left out."
            )
            used = used & ~zero

    keep, by_column = used.copy(), {}
    for name, missing in inputs.missing().items():
        if number := int(np.count_nonzero(missing & used)):
            by_column[name] = number
            keep &= ~missing
    worst = sorted(by_column, key=lambda name: -by_column[name])
    account = ", ".join(f"{name}: {by_column[name]:,}" for name in worst[:20])
    account += f", and {len(worst) - 20:,} more columns" if len(worst) > 20 else ""
    if not keep.any():
        cause = f"each misses a value ({account})" if by_column else "all have weight or count 0"
        raise ValueError(f"No rows are left to fit: {cause if len(keep) else 'the data is empty'}.")
    if by_column:
        _check_censored_remain(spec, inputs, used, keep)
        lost = counted(int(used.sum() - keep.sum()), "row")
        selection.dropped.append(f"{lost} dropped for missing values ({account}).")
    selection.keep = keep
    return selection
