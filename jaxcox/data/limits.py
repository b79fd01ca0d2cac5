"""Sizes that are refused before anything of that size is made."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

MAX_COLUMNS = 5_000
_MAX_BINS = 20_000  # pandas writes a label for each, in use or not
_MAX_DEGREE = 100  # of a B-spline, whose work grows with the square

# The arguments of each basis that follow its column.
BASES = {
    "ns": ("df", "knots"),
    "bs": ("df", "knots", "degree"),
    "cr": ("df", "knots"),
    "poly": ("degree",),
    "pspline": ("df", "size"),
}


class TooLarge(ValueError):
    """A computation would take unbounded time or memory."""


def check_bins(args: Sequence[Any], options: Mapping[str, Any]) -> None:
    """For `cut` and `pd.cut`, from the arguments that follow the column."""
    bins = args[0] if args else options.get("breaks", options.get("bins"))
    number: Any = bins if isinstance(bins, Real) else np.size(bins) - 1
    if number > _MAX_BINS:
        raise TooLarge(f"it asks for {number:,} bins, and may have at most {_MAX_BINS:,}.")


def basis_width(name: str, args: Sequence[Any], options: Mapping[str, Any]) -> int:
    """At least how many columns a basis has, from the arguments that follow its column."""
    given = dict(zip(BASES[name], args, strict=False)) | dict(options)
    sizes = {key: given[key] for key in BASES[name] if isinstance(given.get(key), Real)}
    knots = given.get("knots")
    sizes["knots"] = len(knots) if isinstance(knots, list | tuple | np.ndarray) else 1
    if (width := max(1, *sizes.values())) > MAX_COLUMNS:
        raise TooLarge(
            f"it would have {width:,} columns, and a spline or polynomial may have at most "
            f"{MAX_COLUMNS:,}. Lower its `{max(sizes, key=lambda key: sizes[key])}`."
        )
    if name == "bs" and sizes.get("degree", 0) > _MAX_DEGREE:
        raise TooLarge(f"its `degree` may be at most {_MAX_DEGREE}.")
    return int(width)
