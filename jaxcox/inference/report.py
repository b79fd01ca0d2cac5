"""A printed summary, as text or as HTML."""

import html
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd


def _number(value: float) -> str:
    return f"{value:.4g}" if abs(value) >= 1e4 or value == 0 else f"{value:#.4g}".rstrip(".")


def _p_value(value: float) -> str:
    return "<1e-300" if value < 1e-300 else f"{value:.3g}"


@dataclass(frozen=True)
class Report:
    title: str
    parts: Sequence[str | pd.DataFrame]  # lines of plain text, and tables

    def text(self) -> str:
        lines = [self.title]
        for part in self.parts:
            if isinstance(part, str):
                lines.append(textwrap.fill(part, 100, subsequent_indent="  "))
            else:
                table = part.to_string(float_format=_number, formatters={"p": _p_value})
                lines.append(f"\n{table}\n")
        return "\n".join(lines).replace("\n\n\n", "\n\n").rstrip()

    def html(self) -> str:
        parts = [
            f"<p>{html.escape(part)}</p>"
            if isinstance(part, str)
            else part.to_html(float_format=_number, formatters={"p": _p_value}, escape=True)
            for part in self.parts
        ]
        # Notebooks would typeset whatever stands between two dollar signs.
        opening = '<div class="tex2jax_ignore mathjax_ignore">'
        return "\n".join([opening, f"<p><b>{html.escape(self.title)}</b></p>", *parts, "</div>"])


class Printed:
    """A result that shows its report, as text or in a notebook."""

    def _report(self) -> Report:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._report().text()

    def _repr_html_(self) -> str:
        return self._report().html()
