"""`fit` with `tv()` terms: effects that are splines or step functions of time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxcox.checks import check_memory, listing
from jaxcox.core.splines import (
    CONSTANT,
    Layout,
    Scale,
    Shape,
    Spline,
    Steps,
    difference_penalty,
)
from jaxcox.data.design import Design, FollowUp
from jaxcox.data.encoding import Block, Term
from jaxcox.inference.curves import read_times
from jaxcox.inference.reml import Smooth, penalty_matrix
from jaxcox.inference.smoothing import SINGULAR, independent, optimise
from jaxcox.models.account import announce, findings, is_robust, variance_note
from jaxcox.models.requests import event_times
from jaxcox.models.sample import arrange
from jaxcox.models.splines.effects import smoothed_sandwich
from jaxcox.models.splines.interpolation import Interpolated, Refining, interpolated
from jaxcox.models.splines.outliers import NEAREST, extremes, optimise_past_outliers, pulled_in
from jaxcox.models.splines.varying_result import VaryingFit

_OPTIONS = ("df", "time", "smooth", "order", "cuts")
_MOST_COEFFICIENTS = 1000


class _Options(NamedTuple):
    shape: Shape
    time: str | None
    strength: float | None
    order: int


def _options(term: Term, follow_up: FollowUp) -> _Options:
    assert term.special is not None
    given, label = term.special.options, f"`tv({term.label})`"
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise ValueError(f"{label} has no option {listing(unknown)}. It has {listing(_OPTIONS)}.")
    shape: Shape
    if stepped := given.get("cuts") is not None:
        if spline_options := [name for name in ("df", "time") if name in given]:
            raise ValueError(
                f"{label} is constant between its `cuts`. Drop {listing(spline_options)}."
            )
        cuts = follow_up.snap(read_times(given["cuts"], "cuts"))
        if not len(cuts) or np.any(np.diff(cuts) <= 0):
            raise ValueError(f"The `cuts` of {label} must be one or more times that increase.")
        shape = Steps(tuple(cuts.tolist()), follow_up.precision)
    else:
        df = given.get("df", 10)
        if not isinstance(df, Integral) or not 4 <= int(df) <= 100:
            raise ValueError(
                f"The `df` of {label} is its number of cubic splines, from 4 to 100, not {df!r}."
            )
        shape = Spline(int(df))
    smooth, order = given.get("smooth", 0 if stepped else "reml"), given.get("order", 2 - stepped)
    by_reml = isinstance(smooth, str) and smooth.lower() == "reml"
    if smooth is True or not (
        by_reml or (isinstance(smooth, Real) and 0 <= float(smooth) < np.inf)
    ):
        raise ValueError(
            f"The `smooth` of {label} must be 'reml' or a strength, 0 or more, not {smooth!r}."
        )
    if not isinstance(order, Integral) or not 1 <= int(order) < min(shape.size, 4):
        raise ValueError(
            f"The `order` of {label} must be 1, 2 or 3, and below its number of coefficients, "
            f"not {order!r}."
        )
    time = None if stepped else given.get("time", "rank")
    return _Options(shape, time, None if by_reml else float(smooth), int(order))


def _layout(design: Design, options: dict[str, _Options], times: np.ndarray) -> Layout:
    scales = list(dict.fromkeys(str(o.time) for o in options.values() if o.time))
    if len(scales) > 1:
        raise ValueError(
            f"A model's `tv()` terms share one scale of time, but these have {listing(scales)}."
            " Give them all the same `time=`."
        )
    scale = Scale(scales[0] if scales else "rank", np.unique(times))
    shapes = [
        options[term.label].shape if term.special else CONSTANT
        for term in design.encoder.terms
        for _ in term.names
    ]
    if (size := sum(shape.size for shape in shapes)) > _MOST_COEFFICIENTS:
        raise ValueError(
            f"With `tv()` a model has at most {_MOST_COEFFICIENTS:,} coefficients, not {size:,}."
            " Lower `df`, or merge levels."
        )
    layout = Layout(scale, shapes)
    for label, (shape, *_) in options.items():
        counts = np.bincount(shape.segment(layout.places, scale.times), minlength=shape.size)
        if isinstance(shape, Steps) and not counts.all():
            raise ValueError(
                f"No event falls in {_intervals(shape)[np.argmin(counts)]}, so `tv({label})` has "
                f"no effect there. Drop a cut; events run from {scale.times[0]:g} to "
                f"{scale.times[-1]:g}."
            )
    return layout


def _intervals(shape: Steps) -> list[str]:
    # The shortest digits that give each cut back in its own precision, as 0.1 in float32.
    cuts = [f"{float(str(cut)):.12g}" for cut in np.array(shape.cuts, shape.precision)]
    return [f"t<={cuts[0]}", *(f"{a}<t<={b}" for a, b in pairwise(cuts)), f"t>{cuts[-1]}"]


def _names(design: Design, layout: Layout) -> list[str]:
    names = []
    for name, shape in zip(design.encoder.names, layout.shapes, strict=True):
        if shape == CONSTANT:
            names.append(name)
        else:
            parts = _intervals(shape) if isinstance(shape, Steps) else range(1, shape.size + 1)
            names += [f"{name}[{part}]" for part in parts]
    return names


def _smooth(options: _Options, members: np.ndarray) -> Smooth:
    size, matrix = options.shape.size, np.zeros((len(members), len(members)))
    each = difference_penalty(size, options.order)
    matrix[np.ix_(members, members)] = np.kron(np.eye(members.sum() // size), each)
    return Smooth(matrix, members, options.strength)


def _constant_fit(likelihood: Interpolated, max_steps: int) -> Any:
    """It costs one node a piece, and so makes cheap the many short steps that outliers force."""
    layout = likelihood.layout
    level = replace(layout, shapes=[CONSTANT] * len(layout.shapes))
    reach = likelihood.reach[np.diff(layout.owner, prepend=-1) > 0]
    flat, start = replace(likelihood, layout=level, reach=reach), np.zeros_like(reach)
    if extremes(flat).any():
        # Where the other rows leave the outliers without risk, their own fit is the answer.
        rest = optimise(Refining(pulled_in(flat, NEAREST)), start, [], max_steps).solution.coef
        start = min(start, np.asarray(rest), key=lambda coef: Refining(flat).expand(coef).value)
    return optimise(Refining(flat), start, [], max_steps).solution


def _without_redundant(likelihood: Interpolated) -> Interpolated:
    """Drop the columns that add nothing. One that varies comes before any constant one."""
    owner, reach = likelihood.layout.owner, likelihood.reach
    order = np.argsort(np.bincount(owner)[owner] == 1, kind="stable")
    at = Refining(likelihood).expand(np.zeros_like(reach))
    kept = independent(at.hessian[np.ix_(order, order)], SINGULAR * at.magnitude[order])
    columns = owner[order[kept]]
    known = np.isin(owner, columns)
    return replace(likelihood, reach=reach * known)


def fit_varying(
    design: Design, blocks: Sequence[Block], *, ties: str, robust: bool | None, max_steps: int
) -> VaryingFit:
    """Fit a checked design."""
    robust, terms = is_robust(design, robust), design.encoder.terms
    options = {term.label: _options(term, design.follow_up) for term in terms if term.special}
    sample = arrange(design, blocks, ties)
    layout = _layout(design, options, event_times(design, sample).times)
    owner = layout.owner
    if robust:
        remedy = "Lower `df`, or pass `robust=False`."
        check_memory(len(owner) * len(sample.order), "The robust variance", remedy)

    likelihood = interpolated(sample, design, layout)
    if (cox := _constant_fit(likelihood, max_steps)).aliased.any():
        likelihood = _without_redundant(likelihood)
        cox = _constant_fit(likelihood, max_steps)
    start = np.where(cox.diverged, 0, cox.coef)[owner]
    smooths = {}
    for label, own in options.items():
        smooths[label] = _smooth(own, np.isin(owner, design.encoder.positions[label]))
    likelihood, (solution, strengths) = optimise_past_outliers(
        likelihood, start, list(smooths.values()), max_steps
    )

    names = _names(design, layout)
    remedy = "give `tv()` more smoothing (`smooth='reml'`, `order=1`) or fewer `cuts`"
    notes = announce(design, findings(solution, design, names, remedy))
    if far := [design.encoder.names[j] for j in np.unique(owner[extremes(likelihood) > 0])]:
        notes += (
            f"{listing(far)} has extreme values, which can hold its effect near 0 while their rows "
            "are at risk. If they are codes for a missing value, make them missing; or take logs.",
        )
    cov: Any = solution.cov
    if robust:
        penalty = penalty_matrix(list(smooths.values()), strengths, len(owner))
        cov = smoothed_sandwich(likelihood, solution, penalty, design)
    common = ties, robust, notes, variance_note(design, robust), design, solution, cov
    parts = tuple(names), layout, sample.centre, smooths, strengths, likelihood
    return VaryingFit(*common, *parts)
