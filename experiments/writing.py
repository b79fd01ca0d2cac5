"""Reports in Markdown that also read well in a terminal."""

import pandas as pd


def markdown(table: pd.DataFrame) -> str:
    """A table of text, with its index on the left and its columns aligned on the right."""
    header = [str(table.index.name or ""), *map(str, table.columns)]
    rows = [header, *([*map(str, row)] for row in table.itertuples())]
    first, *widths = (max(3, *map(len, column)) for column in zip(*rows, strict=True))
    rows.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([label.ljust(first), *map(str.rjust, cells, widths)])} |"
        for label, *cells in rows
    )
