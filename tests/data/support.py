"""The data layer alone, which needs no compilation."""

import numpy as np
import pandas as pd

from jaxcox.data.design import build_design


def design_of(model, data, scope=None, **keywords):
    """The design, and its covariates as a frame. A formula may leave out `Surv(time, status) ~`."""
    if isinstance(model, str) and "Surv" not in model:
        model = f"Surv(time, status) ~ {model}"
    design, blocks = build_design(model, data, keywords, scope or {})
    matrix = np.column_stack([np.empty((design.kept.sum(), 0)), *blocks])
    return design, pd.DataFrame(matrix, columns=design.encoder.names)


def with_cell(data, column, value, row=3):
    changed = data.astype({column: object})
    changed.loc[row, column] = value
    return changed
