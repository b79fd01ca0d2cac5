"""What a column must look like to serve as numbers or as categories."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int, Real

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Column

_CURRENCY = r"([A-Z]{0,2}[$£¥\u20a0-\u20bf]|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|[SND][EOK]K|Rs\.?)"
_NUMBER = re.compile(
    rf"""([<>≤≥]=?|[~(']|=")?\s*[-+−]?{_CURRENCY}?\s*[-+−]?[.,]?\d[\d.,'’\s]*([eE][-+]?\d+)?"""
    rf"""\s*({_CURRENCY}|[%)"])?"""
)
_BOUND = re.compile(r"\s*[<>≤≥]")
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    r"(\d{1,4}[-/.](\d{1,2}|[a-z]{3})[-/.]\d{1,4}"
    rf"|\d\d? ?{_MONTH} ?\d{{2,4}}|{_MONTH} \d\d?,? \d{{4}})([ T].*)?",
    re.IGNORECASE,
)
_YEAR_AND_MONTH = re.compile(rf"\d{{4}}[-/]\d\d?|{_MONTH}[-/ ](\d\d)?\d\d", re.IGNORECASE)
_CLOCK = re.compile(r"(\d+ days?,? )?\d+:\d\d(:\d\d(\.\d+)?)?|\d+ days?")
_QUANTITY = re.compile(rf"{_NUMBER.pattern}\s*[^\d\s]{{1,8}}\d?")
_MISSING_MARKS = {"na", "n/a", "#n/a", "nan", "<na>", "null", "n.a.", "?", ".", "--"}
_MISSING_MARKS |= {"#value!", "#div/0!", "#ref!", "#name?", "#num!", "#null!"}
_ANSWERS = {"yes", "y", "true", "1"}, {"no", "n", "false", "0"}
_FEW_LEVELS = 20


def _texts(column: Column) -> list[str]:
    return [str(level) for level in column.present_levels()]


def _mostly(pattern: re.Pattern[str], texts: list[str]) -> bool:
    sample = [text.strip() for text in texts[:2000] if text.strip().lower() not in _MISSING_MARKS]
    return 2 * sum(bool(pattern.fullmatch(text)) for text in sample) > len(sample)


def is_written_date(text: str) -> bool:
    return bool(_DATE.fullmatch(text.strip()))


def _unreadable(texts: list[str]) -> list[str]:
    numbers = pd.to_numeric(pd.Series(texts[:100_000], dtype=object), errors="coerce")
    return [texts[i] for i in np.flatnonzero(numbers.isna())]


def _numbers_as_text(name: str, texts: list[str], levels: pd.Index) -> str:
    # A note or a blank in a row that was dropped may be what made the column text.
    stray = _unreadable(texts) or _unreadable([str(level) for level in levels])
    cause = f"cannot be read as numbers: {listing(stray)}" if stray else f"are {listing(texts, 3)}"
    return (
        f"`{name}` holds numbers stored as text (values that {cause}). Convert it with "
        "`pandas.to_numeric`, or read the file with `na_values=`, `decimal=` or `thousands=`."
    )


def _tidy(level: Any, case: bool = True) -> str:
    """A level as a reader sees it: Unicode has several spellings of one letter or space."""
    text = " ".join(unicodedata.normalize("NFKC", str(level)).replace("\u200b", "").split())
    return text.casefold() if case else text


def check_spelling(name: str, column: Column, remedy: str, *, case: bool = True) -> None:
    """Refuse levels that differ only by spaces, or by case."""
    if column.levels is None:
        return
    if not case and column.levels.inferred_type == "string":
        joined = "".join(column.levels.tolist())
        if joined.isascii() and joined.isprintable() and " " not in joined:
            return  # a million plain ids need no look at each
    seen: dict[str, str] = {}
    for level in column.present_levels().tolist():
        if (key := _tidy(level, case)) in seen:
            if type(level) is not type(seen[key]):
                raise ValueError(
                    f"`{name}` holds both {seen[key]!r} and {level!r}. Give the column one type, "
                    "with `pandas.to_numeric` or `.astype(str)`."
                )
            plain = f"{seen[key]}{level}".isascii()
            cause, cure = ("", "") if plain else (" or Unicode form", ".str.normalize('NFKC')")
            raise ValueError(
                f"`{name}` has levels that differ only by case or spaces{cause}: {seen[key]!r} and "
                f"{level!r}. Tidy them with `{cure}.str.strip().str.lower()`{remedy}."
            )
        seen[key] = level
    if case and seen.keys() <= _ANSWERS[0] | _ANSWERS[1]:
        for answer in _ANSWERS:
            if len(same := [level for key, level in seen.items() if key in answer]) > 1:
                raise ValueError(
                    f"`{name}` spells one answer in several ways: {listing(same)}. Make them one "
                    f"with `.replace()`{remedy}."
                )


def check_not_numbers(name: str, column: Column, remedy: str = "") -> None:
    """Refuse text that holds numbers or dates."""
    if column.levels is None or column.levels.dtype.kind in "biufmM":
        return
    if isinstance(column.levels, pd.IntervalIndex):  # the bins of `cut`
        return
    texts = _texts(column)
    if column.declared and len(texts) <= _FEW_LEVELS:  # grades "1" to "4", say
        return
    many = len(texts) > _FEW_LEVELS
    if _mostly(_DATE, texts) or (many and _mostly(_YEAR_AND_MONTH, texts)):
        stray = [text for text in texts[:100_000] if not is_written_date(text)]
        beside = f", beside {listing(stray, 3)}" if 0 < len(stray) < len(texts) else ""
        raise ValueError(
            f"`{name}` holds dates stored as text, such as {texts[0]!r}{beside}. Convert it with "
            f"`pandas.to_datetime`, and subtract a date from it to get a duration.{remedy}"
        )
    if many and _mostly(_CLOCK, texts):
        raise ValueError(
            f"`{name}` holds durations stored as text or as times of day, such as {texts[0]!r}. "
            f"Convert it with `pandas.to_timedelta(column.astype(str))`.{remedy}"
        )
    # A few levels such as "<=20", "20-50" and ">50" are bands, not measurements.
    bands = not many and len(_unreadable(texts)) == len(texts) and any(map(_BOUND.match, texts))
    if (_mostly(_NUMBER, texts) and not bands) or (many and _mostly(_QUANTITY, texts)):
        raise ValueError(_numbers_as_text(name, texts, column.levels) + remedy)


def _check_no_marks(name: str, column: Column, remedy: str) -> None:
    texts = _texts(column)
    dash = set() if any("+" in text for text in texts) else {"-"}  # beside "+" it is a result
    known = _MISSING_MARKS | dash
    if marks := [text for text in texts if _tidy(text) in known]:
        raise ValueError(
            f"`{name}` has the level {listing(marks)}, which looks like a mark for a missing "
            f"value. Replace it with None, or read the file with `na_values=`.{remedy}"
        )


def check_comparable(name: str, column: Column, constants: Sequence[Any]) -> None:
    """Refuse a comparison with these constants that a wrong type or spelling would decide."""
    words = [constant for constant in constants if isinstance(constant, str)]
    if (column.values if column.levels is None else column.levels).dtype.kind in "biuf":
        if words:
            raise ValueError(
                f"`{name}` holds numbers, but is compared with the text {listing(words)}. "
                "Leave out the quotes."
            )
    elif column.levels is not None:
        check_spelling(name, column, "")
        if len(words) < len(constants):
            check_not_numbers(name, column)
            if not words and column.levels.inferred_type == "string":
                raise ValueError(
                    f"`{name}` holds the text {listing(_texts(column))}, but is compared with "
                    f"{listing(constants)}. Compare it with one of its own values, in quotes."
                )
        texts = {_tidy(text): text for text in _texts(column)}
        for word in words:
            if (text := texts.get(_tidy(word), word)) != word:
                raise ValueError(f"`{name}` is compared with {word!r}, but spells it {text!r}.")
        if not column.declared and {*_MISSING_MARKS, "-"}.isdisjoint(map(_tidy, words)):
            _check_no_marks(name, column, " If it is a real level, make the column categorical.")


def check_categories(name: str, column: Column) -> None:
    """Refuse text that was probably not meant to become a dummy for each of its values."""
    meant = f" If its values are meant as categories, write `C({name})`."
    check_not_numbers(name, column, meant)
    check_spelling(name, column, f", or write `C({name})` if they really differ")
    if column.declared:
        return
    _check_no_marks(name, column, meant)
    texts = _texts(column)
    if len(texts) > max(_FEW_LEVELS, len(column.values) / 2):
        raise ValueError(
            f"`{name}` is text with {len(texts):,} different values in "
            f"{counted(len(column.values), 'row')}, like an identifier. Leave it out.{meant}"
        )


def as_numbers(name: str, column: Column) -> Real[np.ndarray, " rows"]:
    """A column's finite numbers, with durations in days."""
    values = column.values
    if column.levels is not None:
        if column.levels.dtype.kind in "biuf":
            return as_numbers(name, Column(column.levels.to_numpy()[values], finite=False))
        check_not_numbers(name, Column(values, levels=column.levels))
        raise ValueError(f"`{name}` must hold numbers, but holds {listing(_texts(column))}.")
    if values.dtype.kind == "M":
        raise ValueError(
            f"`{name}` holds dates. Subtract the date on which the clock starts to get a "
            f"duration, as in `{name} - entry_date`."
        )
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "D")
    check_finite(name, column)
    return values


def check_finite(name: str, column: Column) -> None:
    if not column.finite and (bad := int(np.isinf(column.values).sum())):
        raise ValueError(
            f"`{name}` is infinite in {counted(bad, 'row')}. Correct those values, or set them "
            "to NaN to drop the rows."
        )


def as_codes(column: Column, *, ordered: bool = True) -> tuple[Int[np.ndarray, " rows"], pd.Index]:
    """Codes and the levels in use: sorted, or in the caller's order for a categorical dtype."""
    codes, uniques = pd.factorize(column.values, sort=ordered)
    levels = pd.Index(uniques) if column.levels is None else column.levels[uniques]
    # One missing value turns a column of integers into floats, which must not rename its levels.
    if levels.dtype.kind == "f" and np.all((levels % 1 == 0) & (abs(levels) < 2**53)):
        levels = levels.astype(np.int64)
    if column.levels is None or column.declared or not ordered:
        return codes, levels
    mixed = levels.inferred_type.startswith("mixed")
    order = (levels.astype(str) if mixed else levels).argsort()
    return np.argsort(order)[codes], levels[order]


def match_levels(
    name: str, column: Column, levels: pd.Index, noun: str
) -> Int[np.ndarray, " rows"]:
    """Codes in terms of known levels."""
    codes, found = as_codes(column, ordered=False)
    known = {level: code for code, level in enumerate(levels.tolist())}
    if unseen := [level for level in found.tolist() if level not in known]:
        raise ValueError(
            f"`{name}` has a {noun} that the model does not know: {listing(unseen)}. "
            f"It knows {listing(levels)}. Correct or drop those rows."
        )
    return np.array([known[level] for level in found.tolist()], dtype=np.intp)[codes]
