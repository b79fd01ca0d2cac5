"""The functions that a formula may call: formulaic's, NumPy's and the common ones of R."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.utils.stateful_transforms import stateful_transform
from jaxtyping import Float
from pandas.tseries.api import guess_datetime_format


@dataclass(frozen=True)
class Categories:
    """Values that a formula has marked as categorical."""

    values: Any
    contrasts: Any = None
    levels: Sequence[Any] | None = None


def categorical(x: Any, contrasts: Any = None, *, levels: Any = None) -> Categories:
    return Categories(x, contrasts, levels)


@stateful_transform
def factor(x: Any, levels: Any = None, labels: Any = None, _state: Any = None) -> Categories:
    if labels is None:
        return Categories(x, None, levels)
    levels = _state.setdefault("levels", np.unique(x).tolist() if levels is None else levels)
    return Categories(pd.Categorical.from_codes(pd.Index(levels).get_indexer(x), labels))


@stateful_transform
def interaction(x: Any, *others: Any, _state: Any = None) -> Categories:
    """A level for each combination of values."""
    if not others:
        return x if isinstance(x, Categories) else Categories(x)
    given = [pd.Series(p.values if isinstance(p, Categories) else p) for p in (x, *others)]
    # Through `convert_dtypes`, 1.0 and 1 get the same name: "1", or "1.0" if training had a 1.5.
    parts = [part.convert_dtypes() for part in given]
    if fractions := [i for i, part in enumerate(parts) if part.dtype.kind == "f"]:
        _state.setdefault("fractions", fractions)
    for i in _state.get("fractions", ()):
        parts[i] = parts[i].astype(float)
    first, *rest = (part.astype(str) for part in parts)
    return Categories(first.str.cat(rest, sep=":"))


def relevel(x: Any, ref: Any) -> Categories:
    marked = x if isinstance(x, Categories) else Categories(x)
    if isinstance(ref, str) and pd.Series(marked.values).dtype.kind in "iuf":
        ref = float(ref)  # R names every level by a string
    return replace(marked, contrasts=TRANSFORMS["contr"].treatment(ref))


@stateful_transform
def natural_spline(
    x: Any, df: int = 1, knots: Any = None, Boundary_knots: Any = None, _state: Any = None
) -> Float[np.ndarray, "rows df"]:
    """R's `ns`: cubic between the smallest and largest training value, and linear beyond."""
    from scipy.interpolate import BSpline  # slow to import, and few formulas need it

    x = np.asarray(x, float)
    if not _state:
        if df < 1 or df % 1:
            raise ValueError("its `df` must be a whole number, 1 or more")
        low, high = (x.min(), x.max()) if Boundary_knots is None else sorted(Boundary_knots)
        if knots is None:
            knots = np.quantile(x[(low <= x) & (x <= high)], np.arange(1, df) / df)
        inner = np.sort(np.atleast_1d(knots)).tolist()
        if not all(low < knot < high for knot in [*inner, (low + high) / 2]):
            raise ValueError("its knots must lie inside the range of the values; lower `df`")
        _state["knots"] = [float(low)] * 4 + inner + [float(high)] * 4
    all_knots = np.array(_state["knots"])
    splines = BSpline(all_knots, np.eye(len(all_knots) - 4)[:, 1:], 3)
    straight_ends = np.linalg.qr(splines(all_knots[[0, -1]], 2).T, mode="complete")[0][:, 2:]
    inside = x.clip(all_knots[0], all_knots[-1])
    return (splines(inside) + (x - inside)[:, None] * splines(inside, 1)) @ straight_ends


@stateful_transform
def penalised_spline(
    x: Any, df: float | None = None, size: int = 12, _state: Any = None
) -> dict[Any, Float[np.ndarray, " rows"]]:
    """`size` cubic B-splines on even knots, continued as straight lines beyond the training range.

    They are recombined into x itself, and columns whose coefficients are the second differences of
    the B-splines' own. A ridge on those is the P-spline penalty. `df` is for the fit to read.
    """
    from scipy.interpolate import BSpline

    x = np.asarray(x, float)
    if not isinstance(size, int | np.integer) or not 4 <= size <= 100:
        raise ValueError("its `size` must be a whole number from 4 to 100")
    if not _state:
        if len(np.unique(x[:100_000])) < 3:
            raise ValueError("a smooth needs at least 3 different values; use the column itself")
        _state["range"] = [float(x.min()), float(x.max())]
    low, high = _state["range"]
    knots = low + (high - low) * np.arange(-3, size + 1) / (size - 3)
    splines = BSpline(knots, np.linalg.pinv(np.diff(np.eye(size), 2, axis=0)), 3)
    inside = x.clip(low, high)
    bends = splines(inside) + (x - inside)[:, None] * splines(inside, 1)
    return {"linear": x, **dict(enumerate(bends.T, 1))}


@stateful_transform
def _polynomial(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    # Raw powers of integers would overflow.
    return TRANSFORMS["poly"](np.asarray(x, float), *args, _state=_state, **options)


@stateful_transform
def _basis_spline(*args: Any, _state: Any = None, **options: Any) -> Any:
    return TRANSFORMS["bs"](*args, _state=_state, **{"extrapolation": "extend", **options})


@stateful_transform
def _cubic_spline(*args: Any, _state: Any = None, **options: Any) -> Any:
    # Uncentred, it spans the constant, which a Cox model cannot estimate.
    return TRANSFORMS["cr"](*args, _state=_state, **{"constraints": "center", **options})


@stateful_transform
def _cut(
    x: Any,
    breaks: Any,
    labels: Any = None,
    include_lowest: bool = False,
    right: bool = True,
    _state: Any = None,
) -> Any:
    if not _state:
        _state["breaks"] = pd.cut(x, breaks, right=right, retbins=True)[1].tolist()
    return pd.cut(x, _state["breaks"], right=right, labels=labels, include_lowest=include_lowest)


@stateful_transform
def to_datetime(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    """pandas reads all text in the format of the first row, which must be that of training."""
    if "format" not in options and isinstance(first := next(iter(x)), str):
        guess = guess_datetime_format(first, dayfirst=options.get("dayfirst", False))
        options["format"] = _state.setdefault("format", guess or "mixed")
    return pd.to_datetime(x, *args, **options)


def _as_numeric(x: Any) -> Any:
    values = pd.Series(x.values if isinstance(x, Categories) else x)
    if isinstance(x, Categories) or values.dtype == "category" or values.dtype.kind == "M":
        raise ValueError("it takes numbers or durations; compute the column beforehand")
    return values / pd.Timedelta(days=1) if values.dtype.kind == "m" else values.astype(float)


def _of_one(function: Any) -> Any:
    """NumPy would take a second argument as the place to write to."""
    return lambda x: function(x)


_NUMPY = ("log2", "log10", "log1p", "exp", "expm1", "sqrt", "abs", "sign", "sin", "cos", "floor")

FUNCTIONS: dict[str, Any] = {
    **{name: _of_one(getattr(np, name)) for name in (*_NUMPY, "mean", "median", "min", "max")},
    "ceiling": _of_one(np.ceil),
    "log": lambda x, base=np.e: np.log(x) / np.log(base),
    "round": lambda x, digits=0: np.round(x, digits),
    "quantile": lambda x, probs=(0, 0.25, 0.5, 0.75, 1): np.quantile(x, probs),
    "as.numeric": _as_numeric,
    "as.integer": lambda x: np.trunc(_as_numeric(x)),
    **{name: TRANSFORMS[name] for name in ("center", "scale", "standardize")},
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    "I": lambda x: x,
    "C": categorical,
    "factor": factor,
    "as.factor": factor,
    "strata": interaction,
    "interaction": interaction,
    "relevel": relevel,
    "ns": natural_spline,
    "pspline": penalised_spline,
    "poly": _polynomial,
    "bs": _basis_spline,
    "cr": _cubic_spline,
    "cut": _cut,
    "c": lambda *values: list(values),
    "ifelse": np.where,
    "pmin": lambda *values: reduce(np.minimum, values),
    "pmax": lambda *values: reduce(np.maximum, values),
    "sd": partial(np.std, ddof=1),
}

CONSTANTS: dict[str, Any] = {
    "np": np,
    "pd": pd,
    "contr": TRANSFORMS["contr"],
    **{name: TRANSFORMS[name] for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
    **{"TRUE": True, "FALSE": False, "Inf": np.inf, "pi": np.pi},
    **{"float": float, "int": int, "str": str, "bool": bool},
}
