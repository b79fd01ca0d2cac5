"""The population that `standardise` averages over: its shares, and how it was sampled."""

from typing import Any

import numpy as np
from jaxtyping import Int
from scipy import sparse

from jaxcox.data.columns import Frame
from jaxcox.data.design import Design
from jaxcox.data.encoder import NewRows
from jaxcox.data.frames import is_table
from jaxcox.data.values import as_codes, as_numbers
from jaxcox.inference.few_clusters import equal_clusters, summing
from jaxcox.inference.hazards import Values
from jaxcox.inference.hypotheses import NORMAL, Reference


def own_units(design: Design, population: Any) -> Int[np.ndarray, " rows"] | None:
    """The population's units, by the model's own column or rows. Unlabelled rows stand alone."""
    if (units := design.units) is None:
        return None
    frame = Frame(population) if is_table(population) else None
    if frame is not None and units.name in frame.names:
        column = frame.read(units.name)
        known = np.ones(len(column.values), bool) if column.missing is None else ~column.missing
        codes = as_codes(column[known], ordered=False)[0]
    elif isinstance(design.kept, np.ndarray) and (
        np.shape(population)[:1] == design.kept.shape
        if frame is None
        else frame.index.equals(design.index)
    ):
        known, codes = design.kept, units.codes
    else:
        return None
    found = np.arange(len(known)) + len(known)
    found[known] = codes
    return found


def population_shares(rows: NewRows) -> tuple[Values, sparse.csc_array]:
    """Each row's share, and the matrix that sums their influences by independent unit."""
    ones = np.ones(len(rows.offset))
    weights, counts = (
        as_numbers(role, rows.extras[role]).astype(float) if role in rows.extras else ones
        for role in ("weights", "counts")
    )
    share = weights * counts
    if np.any(weights < 0) or np.any(counts < 0) or not share.any():
        raise ValueError(
            "The population needs complete rows, with weights and counts of 0 or more."
        )
    share /= share.sum()
    if "cluster" not in rows.extras:
        return share, summing(np.arange(len(ones)), share / np.sqrt(counts.clip(1)), len(ones))
    codes, labels = as_codes(rows.extras["cluster"], ordered=False)
    return share, summing(codes, share, len(labels))


def population_reference(rows: NewRows, shares: Values) -> Reference:
    """For a mean over so many equal clusters as would vary as much."""
    if "cluster" not in rows.extras:
        return NORMAL
    totals = np.bincount(as_codes(rows.extras["cluster"], ordered=False)[0], shares)
    return equal_clusters(1 / np.sum(totals**2))
