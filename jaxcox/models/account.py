"""A fit in words: what it used, which variance it shows, and what went wrong."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from jaxcox.checks import counted
from jaxcox.core.solver import Solution
from jaxcox.data.design import Design, Groups
from jaxcox.data.units import whole_units
from jaxcox.errors import ConvergenceWarning, DataWarning, warn


class Fitted:
    """A base for results that have a design."""

    _design: Design

    @property
    def n(self) -> int:
        """The number of rows in use, each as often as its count."""
        return self._design.n

    @property
    def n_events(self) -> int:
        return self._design.n_events


def facts(design: Design, ties: str | None) -> str:
    events = design.n_events
    size = f"{counted(design.n, 'row')}, {counted(events, 'event')}"
    if design.id:
        size += f", {counted(design.id.size, 'subject')}"
    if strata := design.encoder.strata:
        by = ", ".join(factor.expression.label for factor in strata.factors)
        size += f", {len(strata.levels):,} strata of {by}"
    parts = [size] if ties is None else [size, f"{ties.capitalize()} ties"]
    for fact, applies in (
        ("weighted", design.weights is not None),
        ("rows repeated by their counts", design.counts is not None),
        ("with an offset", design.offset is not None),
        ("durations read as days", design.follow_up.in_days),
    ):
        parts += [fact] if applies else []
    return "; ".join(parts)


def is_robust(design: Design, robust: bool | None) -> bool:
    if robust not in (None, True, False):
        raise ValueError(f"`robust` must be True, False or None, not {robust!r}.")
    groups = design.units
    if robust is None:
        weighted = design.weights is not None and bool(np.any(design.weights != 1))
        recurrent = design.id is not None and (
            np.bincount(design.id.codes[design.follow_up.event]).max(initial=0) > 1
        )
        robust = bool(weighted or recurrent or design.cluster)
    elif robust and groups is None and design.follow_up.start is not None:
        raise ValueError(
            "A robust variance for (start, stop] rows needs to know which rows belong together. "
            "Pass `id=` or `cluster=`; if each row is its own subject, `id=range(len(data))`."
        )
    if robust and groups is not None and groups.size < 2:
        raise ValueError(
            f"`{groups.name}` has one value, but a robust variance needs several clusters."
        )
    return bool(robust)


def with_matched_sets(design: Design, robust: bool | None) -> Design:
    """For a robust fit without a `cluster`, matched sets are the clusters.

    The scores of a small stratum's rows share its risk sets, so they are far from independent.
    """
    if design.strata is None or design.cluster or not is_robust(design, robust):
        return design
    units = whole_units(design)
    joined = units.size < (design.id.size if design.id else len(units.codes))
    if not joined or (design.counts is not None and not units.matched.all()):
        return design
    return replace(design, cluster=Groups("matched sets", units.codes, pd.RangeIndex(units.size)))


def variance_note(design: Design, robust: bool) -> str:
    groups = design.units
    if not robust:
        ignored = f"; the clusters of {design.cluster.name} are not used" if design.cluster else ""
        return f"model-based{ignored}"
    if groups is None:
        return "robust, with each row independent"
    return f"robust, for {counted(groups.size, 'cluster')} of {groups.name}"


def few_clusters_note(df: np.ndarray) -> str:
    """A sentence on the reference distributions that have these degrees of freedom."""
    if not (df := np.ravel(df)[np.isfinite(np.ravel(df))]).size:
        return ""
    ends = " to ".join(dict.fromkeys(f"{x:.1f}" for x in (df.min(), df.max())))
    return (
        " Limits and p-values allow for few or unequal clusters: they correct the errors' bias, "
        f"and use t with {ends} degrees of freedom."
    )


def announce(design: Design, found: Sequence[Warning]) -> tuple[str, ...]:
    """Warn the user, and give the result's notes."""
    for finding in found:
        warn(finding)
    return *design.absent, *map(str, found)


def findings(
    solution: Solution,
    design: Design,
    names: Sequence[str] | None = None,
    remedy: str = "use `penalty=jaxcox.Firth()`",
) -> list[Warning]:
    """What went wrong in the compiled loop, in words."""
    names = design.encoder.names if names is None else names
    found: list[Warning] = [DataWarning(note) for note in design.dropped]
    if not math.isfinite(solution.loglik):
        raise ValueError(
            "The likelihood overflows. Rescale the covariates, weights or offset that are huge."
        )
    if aliased := [
        f"`{name}`" for name, flag in zip(names, solution.aliased, strict=False) if flag
    ]:
        within = " within strata" if design.strata is not None else ""
        found.append(
            DataWarning(
                f"Aliased, so reported as NaN: {', '.join(aliased)}. Such a column is constant"
                f"{within} among the rows at risk, or a combination of earlier columns; remove it."
            )
        )
    runaways = [
        f"`{name}` to {'plus' if sign > 0 else 'minus'} infinity"
        for name, sign in zip(names, np.asarray(solution.diverged), strict=False)
        if sign
    ]
    events = design.n_events
    if runaways and len(names) > events + 1 and len(runaways) > len(names) / 2:
        raise ValueError(
            f"The model has {len(names):,} columns for {counted(events, 'event')}, more than an "
            "unpenalised fit can carry: they separate the events perfectly. Use fewer columns, "
            "or a penalty."
        )
    if runaways:
        found.append(
            ConvergenceWarning(
                f"No finite estimate: the coefficient diverges for {', '.join(runaways)}. Such a "
                "column separates events from the other rows at risk, and its estimate and "
                f"standard error mean nothing. Merge rare levels, remove the column, or {remedy}."
            )
        )
    elif not solution.converged:
        found.append(
            ConvergenceWarning(
                f"The fit did not converge in {counted(int(solution.steps), 'step')}. Raise "
                "`max_steps`, or look for extreme values and nearly collinear columns."
            )
        )
    return found
