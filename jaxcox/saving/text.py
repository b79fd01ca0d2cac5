"""Bounds on the work of a formula's patterns and replacements."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxcox.data.limits import TooLarge
from jaxcox.data.rowwise import Options

_MOST_GROWTH = 10_000  # times the length of the text
_MOST_REPEATS = 5  # in a pattern; its work can be the text's length to this power
_MOST_OPTIONAL = 12  # each can double the work
_ONE_CHARACTER = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]", re.DOTALL)  # an escape or a class


def _is_unambiguous(group: str) -> bool:
    """Whether a repeated group can match a text in just one way, as `(ab|cd)+` does."""
    choices = group.removeprefix("?:").split("|")
    firsts = {choice[:1].casefold() for choice in choices}
    distinct = len(choices) == 1 or (len(firsts) == len(choices) and not firsts & {".", ""})
    return distinct and not re.search(r"[*+?{^$]", "".join(choices))


def _check_pattern(pattern: str) -> None:
    bare = _ONE_CHARACTER.sub(".", pattern)
    innermost = re.findall(r"\(([^()]*)\)[*+{]", bare)
    if (
        sum(map(_is_unambiguous, innermost)) < len(re.findall(r"\)[*+{]", bare))
        or len(re.findall(r"[*+]|\{\d*,", bare)) > _MOST_REPEATS
        or bare.count("?") > _MOST_OPTIONAL
    ):
        raise TooLarge("its pattern can take any time to match.")


def _pairs(old: Any, new: Any) -> list[tuple[str, Any]]:
    """Each text that is looked for, with what replaces it."""
    if isinstance(old, dict):
        return [pair for key, value in old.items() for pair in _pairs(key, value)]
    if isinstance(old, list | tuple):
        each = new if isinstance(new, list | tuple) else [new] * len(old)
        return _pairs(dict(zip(old, each, strict=False)), None)
    return [(old, new)] if isinstance(old, str) else []


@dataclass
class TextWork:
    """Follows the steps of one expression, since replacements in a chain multiply."""

    growth: float = 1.0
    inserted: set[str] = field(default_factory=set)  # the characters, which may grow again

    def _replace(self, old: str, new: str, regex: bool) -> None:
        factor = len(new) + 1 if regex or not old else max(len(new) / len(old), 1)
        again = regex or not old or not self.inserted.isdisjoint(old.casefold())
        self.growth = self.growth * factor if again else max(self.growth, factor)
        self.inserted.update(new.casefold(), old.casefold() if regex else "")
        if self.growth > _MOST_GROWTH:
            raise TooLarge(f"it can make text more than {_MOST_GROWTH:,} times as long.")

    def check(self, name: str, args: Sequence[Any], options: Options) -> None:
        if name not in ("str.contains", "str.replace", "replace"):
            return
        given = dict(zip(("pat", "repl"), args[1:], strict=False)) | dict(options)
        regex = given.get("regex", name == "str.contains" or len(args) > 5)
        old = given.get("pat", given.get("to_replace", regex))
        if regex or name != "replace":  # which otherwise swaps whole values
            for pattern, new in _pairs(old, given.get("repl", given.get("value"))):
                if regex:
                    _check_pattern(pattern)
                if isinstance(new, str):
                    self._replace(pattern, new, bool(regex))
