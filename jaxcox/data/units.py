"""What the bootstrap, folds and validation splits keep whole.

Rows are one unit if a cluster, a subject or a matched set joins them, directly or through others.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Int

from jaxcox.checks import listing
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.data.encoding import Codes

_DIVISIBLE = 20  # subjects in a stratum


@dataclass(frozen=True)
class Units:
    codes: Codes  # of each row, from 0 and without gaps
    copies: Int[np.ndarray, " units"] | None  # how many identical ones each stands for, by `counts`
    matched: Mask  # the rows that lie in matched sets
    noun: str  # what one is called, such as "cluster"

    @property
    def size(self) -> int:
        return int(self.codes.max()) + 1


def subjects(design: Design) -> Codes:
    """Each row's subject. Without an `id`, each row is its own."""
    return np.arange(len(design.follow_up.event)) if design.id is None else design.id.codes


def in_matched_sets(design: Design) -> Mask:
    """The rows of strata too small to divide.

    A few small strata are not a matched design, and would be too few to resample: a set has no
    more subjects than there are small strata. Nor are the late strata of recurrent events, whose
    subjects come from a large one.
    """
    strata, subject = design.strata, subjects(design)
    if strata is None:
        return np.zeros(len(subject), bool)
    members = design.repeats
    if design.id is not None:
        first = np.unique(strata * np.int64(design.id.size) + subject, return_index=True)[1]
        members = np.bincount(first, members[first], len(members))
    sizes = np.bincount(strata, members)
    small: Bool[np.ndarray, " strata"] = sizes < _DIVISIBLE
    small &= sizes <= small.sum()
    if design.units is not None and design.follow_up.start is not None:
        elsewhere = np.bincount(design.units.codes, ~small[strata]) > 0
        small &= np.bincount(strata, elsewhere[design.units.codes]) == 0
    return small[strata]


def _joined(links: list[Codes]) -> Codes:
    """Rows that share a code in any of `links` get the same one."""
    if len(links) == 1:
        return np.unique(links[0], return_inverse=True)[1]
    from scipy import sparse  # slow to import

    rows = np.arange(len(links[0]))
    firsts = [first[code] for _, first, code in (np.unique(x, True, True) for x in links)]
    edges = np.tile(rows, len(links)), np.concatenate(firsts)
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (len(rows), len(rows)))
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def whole_units(design: Design) -> Units:
    """The smallest parts of the data that divide no cluster, subject or matched set."""
    matched, rows = in_matched_sets(design), np.arange(len(design.follow_up.event))
    links = {"cluster": design.cluster, "subject": design.id}
    codes = {noun: groups.codes for noun, groups in links.items() if groups}
    if design.strata is not None and matched.any():
        codes["matched set"] = np.where(matched, design.strata, len(rows) + rows)
    unit = _joined(list(codes.values())) if codes else rows
    size = int(unit.max()) + 1

    noun = next((noun for noun, own in codes.items() if len(np.unique(own)) == size), "group")
    if not codes or (noun == "matched set" and not matched.all()):
        noun = "group" if codes else "row"
    copies = None
    if design.counts is not None and design.cluster is None:
        copies = np.ones(size, np.int64)
        copies[unit[~matched]] = design.counts[~matched]
        copies[unit[matched]] = 1
    return Units(unit, copies, matched, noun)


def divided(design: Design, labels: np.ndarray) -> str | None:
    """Names the subjects, clusters or matched sets whose rows differ in `labels`, if any do."""
    for groups in filter(None, (design.id, design.cluster)):
        if len(torn := groups.divided(labels)):
            return f"`{groups.name}` {listing(torn)}"
    if design.strata is None or (strata := design.encoder.strata) is None:
        return None
    own = np.empty(len(strata.labels), labels.dtype)
    own[design.strata] = labels
    sets = np.unique(design.strata[in_matched_sets(design) & (own[design.strata] != labels)])
    return f"the matched set {listing(strata.labels[sets])}" if len(sets) else None
