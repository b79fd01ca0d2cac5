"""Which rows are held out, and which share a minibatch."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxcox.checks import counted
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.data.encoding import Codes
from jaxcox.data.units import divided, whole_units


def held_out(design: Design, validation: Any, random: np.random.Generator) -> Mask:
    """The validation rows: a share of the units with events and of the others, or a given mask."""
    event = design.follow_up.event
    if validation is None or (np.ndim(validation) == 0 and validation == 0):
        return np.zeros_like(event)
    if np.ndim(validation) == 0 and not isinstance(validation, str):
        if not 0 < validation < 1:
            raise ValueError(f"`validation` must be at least 0 and below 1, not {validation!r}.")
        unit = whole_units(design).codes
        eventful = np.bincount(unit, event) > 0
        chosen = np.zeros_like(eventful)
        for units in map(np.flatnonzero, (eventful, ~eventful)):
            chosen[random.permutation(units)[: max(round(validation * len(units)), 1)]] = True
        held = chosen[unit]
    else:
        groups = design.groups["validation"]
        if not all(label in (0, 1) for label in groups.labels):
            raise ValueError("`validation` must be a share, or True or False for each row.")
        held = np.asarray(groups.labels == 1)[groups.codes]
        if torn := divided(design, held):
            raise ValueError(
                f"`validation` holds out only some rows of {torn}, which are not independent of "
                "the others. Keep each whole, or pass a share."
            )
    if not (event & held).any() or not (event & ~held).any():
        raise ValueError(
            f"The validation split has {counted(int(np.sum(event & held)), 'event')} and leaves "
            f"{int(np.sum(event & ~held)):,} for training, but both need some. Subjects, clusters "
            "and matched sets are kept whole. Choose the rows yourself, or pass `validation=0`."
        )
    return held


def minibatches(
    rows: int, strata: Codes | None, size: int, random: np.random.Generator
) -> Int[np.ndarray, "batches size"]:
    """Each row once, with -1 for padding. A stratum is split only if no batch could hold it."""
    order = random.permutation(rows)
    if strata is None:
        ends = np.linspace(0, rows, -(-rows // size) + 1).round().astype(np.intp)
    else:
        # Rows of one stratum stay together, since only they are compared.
        order = order[
            np.argsort(random.permutation(strata.max() + 1)[strata[order]], kind="stable")
        ]
        code = strata[order]
        may_end = (code[1:] != code[:-1]) | (np.bincount(code)[code[1:]] > size)
        allowed = np.append(np.flatnonzero(may_end) + 1, rows)
        found = [0]
        while found[-1] < rows:
            found.append(allowed[np.searchsorted(allowed, found[-1] + size, "right") - 1])
        ends = np.array(found)
    position = ends[:-1, None] + np.arange(size)
    batches = np.where(position < ends[1:, None], order[position.clip(max=rows - 1)], -1)
    return random.permutation(batches)
