"""Reports in Markdown that also read well in a terminal."""

import textwrap
from pathlib import Path
from typing import Any

import pandas as pd


def markdown(table: pd.DataFrame) -> str:
    """A table of text, with its index on the left and its columns aligned on the right."""
    header = [str(table.index.name or ""), *map(str, table.columns)]
    rows = [header, *([*map(str, row)] for row in table.itertuples())]
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([label.ljust(first), *map(str.rjust, cells, widths, strict=True)])} |"
        for label, *cells in rows
    )


class Page:
    """A report that is printed as it grows, and kept in a folder with its figures."""

    def __init__(self, folder: str) -> None:
        self.path = Path(folder, "report.md")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.write_text("")

    def _add(self, block: str) -> None:
        print(block, end="\n\n", flush=True)
        with self.path.open("a", encoding="utf-8") as file:
            file.write(block + "\n\n")

    def say(self, *paragraphs: str) -> None:
        for text in paragraphs:
            self._add(textwrap.fill(text, 100, break_on_hyphens=False))

    def formula(self, text: str) -> None:
        self._add(f"    {text}")

    def table(self, table: pd.DataFrame) -> None:
        self._add(markdown(table))

    def figure(self, figure: Any, name: str, caption: str) -> None:
        figure.savefig(self.path.with_name(f"{name}.png"), dpi=120)
        self._add(f"![{caption}]({name}.png)")
