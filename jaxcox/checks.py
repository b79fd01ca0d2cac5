"""Refusals of options and sizes that every layer shares, and the words for their messages."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np


def listing(values: Iterable[Any], most: int = 6) -> str:
    shown = [value.item() if isinstance(value, np.generic) else value for value in values]
    more = f" and {len(shown) - most:,} more" if len(shown) > most else ""
    return ", ".join(repr(value) for value in shown[:most]) + more or "none"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def check_memory(cells: float, what: str, remedy: str) -> None:
    """Refuse an array of so many float64 cells before trying to make it."""
    if hasattr(os, "sysconf"):
        memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
        if 8 * cells > memory / 2:
            raise ValueError(
                f"{what} would take {8 * cells / 1e9:,.1f} GB, more than half of this machine's "
                f"memory. {remedy}"
            )


def check_count(name: str, value: Any, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ValueError(f"`{name}` must be a whole number, {least} or more, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    if value not in (True, False):
        raise ValueError(f"`{name}` must be True or False, not {value!r}.")
