"""`fit` with `tv()` terms: effects that are splines or step functions of time."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from jaxcox.checks import check_memory, listing
from jaxcox.core.splines import CONSTANT, Layout, Scale, Shape, Spline, Steps, difference_penalty
from jaxcox.data.design import Design
from jaxcox.data.encoding import Block, Term
from jaxcox.inference.curves import read_times
from jaxcox.inference.reml import Smooth, penalty_matrix
from jaxcox.inference.smoothing import optimise
from jaxcox.models.account import announce, findings, is_robust, variance_note
from jaxcox.models.requests import event_times
from jaxcox.models.sample import arrange
from jaxcox.models.splines.effects import smoothed_sandwich
from jaxcox.models.splines.interpolation import Refining, interpolated
from jaxcox.models.splines.varying_result import VaryingFit

_OPTIONS = ("df", "time", "smooth", "order", "cuts")
_MOST_COEFFICIENTS = 1000


class _Options(NamedTuple):
    shape: Shape
    time: str | None
    strength: float | None
    order: int


def _options(term: Term) -> _Options:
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
        cuts = read_times(given["cuts"], "cuts")
        if not len(cuts) or np.any(np.diff(cuts) <= 0):
            raise ValueError(f"The `cuts` of {label} must be one or more times that increase.")
        shape = Steps(tuple(cuts.tolist()))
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
    cuts = [f"{cut:.12g}" for cut in shape.cuts]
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


def fit_varying(
    design: Design, blocks: Sequence[Block], *, ties: str, robust: bool | None, max_steps: int
) -> VaryingFit:
    """Fit a checked design."""
    robust, terms = is_robust(design, robust), design.encoder.terms
    options = {term.label: _options(term) for term in terms if term.special}
    sample = arrange(design, blocks, ties)
    layout = _layout(design, options, event_times(design, sample).times)
    owner = layout.owner
    if robust:
        remedy = "Lower `df`, or pass `robust=False`."
        check_memory(len(owner) * len(sample.order), "The robust variance", remedy)

    # Constant effects cost one node a piece, and tell which columns are aliased.
    likelihood = interpolated(sample, design, layout)
    level = replace(layout, shapes=[CONSTANT] * len(layout.shapes))
    flat = replace(likelihood, layout=level, reach=likelihood.reach[np.diff(owner, prepend=-1) > 0])
    cox: Any = optimise(Refining(flat), np.zeros_like(flat.reach), [], min(max_steps, 2)).solution
    refining = Refining(replace(likelihood, reach=likelihood.reach * ~cox.aliased[owner]))
    smooths = {}
    for label, own in options.items():
        smooths[label] = _smooth(own, np.isin(owner, design.encoder.positions[label]))
    solution, strengths = optimise(refining, cox.coef[owner], list(smooths.values()), max_steps)
    likelihood = refining.current

    names = _names(design, layout)
    remedy = "give `tv()` more smoothing (`smooth='reml'`, `order=1`) or fewer `cuts`"
    notes = announce(design, findings(solution, design, names, remedy))
    cov: Any = solution.cov
    if robust:
        penalty = penalty_matrix(list(smooths.values()), strengths, len(owner))
        cov = smoothed_sandwich(likelihood, solution, penalty, design)
    common = ties, robust, notes, variance_note(design, robust), design, solution, cov
    parts = tuple(names), layout, sample.centre, smooths, strengths, likelihood
    return VaryingFit(*common, *parts)
