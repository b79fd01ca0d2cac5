"""The right-hand side of a formula, expanded into its terms.

formulaic parses it. Its own expansion has no bound, and takes n**k steps for `(a + b + ...)^k`.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Token

from jaxcox.data.limits import MAX_COLUMNS
from jaxcox.data.syntax import ADVICE, readable

type Factors = tuple[str, ...]
type Terms = dict[frozenset[str], Factors]  # `a:b` is `b:a`, and keeps its first spelling

DOT = "_dot"

_MOST_TERMS = 50_000  # of a product, even in a model with a penalty


def _unreadable(text: str, cause: str) -> ValueError:
    advice = "For rows that are not independent, use `cluster()`." if "`|`" in cause else ADVICE
    return ValueError(readable(f"Cannot read the terms `{text.strip()}`: {cause} {advice}"))


def _children_first(node: ASTNode | Token) -> Iterator[ASTNode | Token]:
    """Without recursion, since a sum of thousands of columns is a tree that deep."""
    waiting, seen = [node], []
    while waiting:
        seen.append(node := waiting.pop())
        waiting += node.args if isinstance(node, ASTNode) else ()
    return reversed(seen)


@lru_cache(maxsize=256)
def _postfix(text: str) -> tuple[ASTNode | Token, ...]:
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
    try:
        tree = parser.get_ast(text)
    except (FormulaicError, SyntaxError) as error:
        cause = "invalid syntax." if isinstance(error, SyntaxError) else str(error).splitlines()[0]
        raise _unreadable(text, cause) from None
    return () if tree is None else tuple(_children_first(tree))


def _too_many(number: str, most: int) -> ValueError:
    return ValueError(
        f"The formula has {number} terms, each of one column or more, but this model can carry at "
        f"most {most:,} columns. Use fewer columns or interactions"
        f"{', or `jaxcox.fit_path`' if most == MAX_COLUMNS else ' in the formula'}."
    )


def check_term_count(number: int, most: int | None) -> None:
    if most is not None and number > most:
        raise _too_many(f"{number:,}", most)


def _union(left: Terms, right: Terms) -> Terms:
    for key, factors in right.items():
        left.setdefault(key, factors)
    return left


def _product(left: Terms, right: Terms, most: int | None, *, main: bool = False) -> Terms:
    """`left:right`, or with the `main` effects `left * right`."""
    terms = _union(dict(left), right) if main else {}
    room = _MOST_TERMS if most is None else 2 * most  # some may yet be subtracted
    for first, factors in left.items():
        for second, more in right.items():
            if (key := first | second) not in terms:
                terms[key] = tuple(dict.fromkeys(factors + more))
        if len(terms) > room:
            raise _too_many(f"more than {room:,}", most or room)
    return terms


def _power(text: str, base: Terms, exponent: Terms, most: int | None) -> Terms:
    written = ":".join(factor for factors in exponent.values() for factor in factors) or "1"
    if not written.isdigit():
        raise _unreadable(text, "The right-hand argument of `**` must be a positive integer.")
    terms = base
    for _ in range(min(int(written), len(base)) - 1):
        terms = _product(terms, base, most)
    return terms


def _combine(text: str, symbol: str, parts: list[Terms], most: int | None) -> Terms:
    match symbol, parts:
        case "-", [_]:
            return {}
        case _, [terms]:
            return terms
        case "+", [left, right]:
            return _union(left, right)
        case "-", [left, right]:
            return {key: factors for key, factors in left.items() if key not in right}
        case ":", [left, right]:
            return _product(left, right, most)
        case "*", [left, right]:
            return _product(left, right, most, main=True)
        case "/", [left, right]:
            common = tuple(dict.fromkeys(factor for term in left.values() for factor in term))
            return _union(left, _product({frozenset(common): common}, right, most))
        case "**" | "^", [left, right]:
            return _power(text, left, right, most)
    raise _unreadable(text, f"`{symbol}` has no meaning here.")


def expand(text: str, dot: Sequence[str], most: int | None) -> list[Factors]:
    """The factors of each term, in R's order. A Cox model has no intercept to keep or remove.

    `DOT` in the text stands for the sum of `dot`. `most` is the model's limit of columns, if any.
    """
    stack: list[Terms] = []
    for node in _postfix(text):
        if isinstance(node, ASTNode):
            parts = [stack.pop() for _ in node.args][::-1]
            stack.append(_combine(text, node.operator.symbol, parts, most))
        elif node.token == "1":
            stack.append({frozenset(): ()})
        else:
            names = dot if node.token == DOT else [node.token]
            stack.append({frozenset([name]): (name,) for name in names})
    return sorted((term for terms in stack for term in terms.values() if term), key=len)
