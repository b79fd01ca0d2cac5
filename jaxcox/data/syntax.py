"""A formula's text as Python: R's spellings and awkward column names, there and back."""

import ast
import keyword
import re
from collections.abc import Collection

from jaxcox.data.transforms import FUNCTIONS

ADVICE = (
    "Put arithmetic and comparisons in `I()`, and odd column names in backticks. Inside a call a "
    "formula is Python: write `~(x)` for R's `!x`, and `x.isin([1, 2])` for `%in%`."
)

_TOKEN = re.compile(
    r"""Q\((?P<quote>["'])(?P<quoted>.*?)(?P=quote)\)|"[^"]*"|'[^']*'|`(?P<ticked>[^`]*)`|%in%"""
    r"""|(?<![\w.)\]`"'])(?:(?:survival|splines|stats|base)::)?"""
    r"""(?P<name>\.*[^\W\d][\w.]*)(?P<call>\s*\(|\s*=(?!=))?"""
)
_ESCAPED = re.compile(r"_jaxcox_((?:[0-9a-f]{2})*)_")
_NEEDS_COMPLETE_ROWS = {"isna", "isnull", "notna", "notnull", "fillna", "isnan", "is.na"}


def escape(name: str) -> str:
    return f"_jaxcox_{name.encode().hex()}_"


def unescape(identifier: str) -> str:
    found = _ESCAPED.fullmatch(identifier)
    return bytes.fromhex(found[1]).decode() if found else identifier


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def column_identifier(name: str) -> str:
    return name if _is_plain(name) else escape(name)


def escape_names(text: str, names: Collection[str]) -> str:
    """Make identifiers of the names that Python cannot parse: `ph.ecog`, `class`, backticks."""

    def rewrite(token: re.Match[str]) -> str:
        if (quoted := token["quoted"] or token["ticked"]) is not None:
            return column_identifier(quoted)
        if token["name"] is None:  # R's `a %in% b` is `a:b` alone, but formulaic would add `b`
            return ":" if token[0] == "%in%" else token[0]
        name, call = token["name"], token["call"] or ""
        if "=" in call:  # an option, such as R's `include.lowest=`
            return name.replace(".", "_") + call
        if call and (name in FUNCTIONS or name.startswith(("as.", "is.", "frailty."))):
            return column_identifier(name) + "("
        parts = name.split(".")
        for length in range(len(parts) - bool(call), 0, -1):
            if (column := ".".join(parts[:length])) in names:
                return column_identifier(column) + name[len(column) :] + call.strip()
        return name + call.strip()

    return _TOKEN.sub(rewrite, text)


def unquoted_name(text: str, names: Collection[str]) -> str | None:
    """A column whose name, such as `mg/kg` or `2020`, stands in the text as if it were code."""
    bare = re.sub(r"""`[^`]*`|"[^"]*"|'[^']*'""", "", text)
    for name in names:
        odd = len(name.strip()) > 1 and not name.strip().replace(".", "_").isidentifier()
        if odd and name in bare and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.])", bare):
            return name
    return None


def readable(source: str) -> str:
    """Undo `escape_names`, for labels and messages."""
    if _ESCAPED.fullmatch(source):
        return unescape(source)

    def restore(found: re.Match[str]) -> str:
        name = unescape(found[0])
        return name if name.replace(".", "_").isidentifier() else f"`{name}`"

    return _ESCAPED.sub(restore, source)


def parse(source: str) -> ast.expr:
    """Parse an expression, refusing what would not mean here what it means in R."""
    label = readable(source)
    try:
        tree = ast.parse(source.strip(), mode="eval").body
    except SyntaxError:
        raise ValueError(f"Cannot read `{label}`. {ADVICE}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor):
            raise ValueError(f"In `{label}`, Python reads `^` as XOR. Write `**` for a power.")
        if isinstance(node, ast.Compare) and any(
            isinstance(side, ast.BinOp) and isinstance(side.op, ast.BitAnd | ast.BitOr)
            for side in (node.left, *node.comparators)
        ):
            raise ValueError(
                f"In `{label}`, Python applies `&` and `|` before comparing. "
                "Put each comparison in brackets, as in `(a > 1) & (b < 2)`."
            )
        if isinstance(node, ast.Call):
            function = unescape(ast.unparse(node.func).rpartition(".")[2])
            if function in _NEEDS_COMPLETE_ROWS:
                raise ValueError(
                    f"`{function}()` in `{label}` would see no missing value, since rows that miss "
                    "one are dropped before terms are computed. Compute the column beforehand."
                )
    return tree
