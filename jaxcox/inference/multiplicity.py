"""P-values adjusted for the number of tests."""

import numpy as np
from jaxtyping import Float

type Values = Float[np.ndarray, " tests"]

# Each takes the p-values in increasing order, and their ranks from 1.
ADJUSTMENTS = {
    "fdr": lambda p, rank: np.minimum.accumulate((p * len(p) / rank)[::-1])[::-1],
    "holm": lambda p, rank: np.maximum.accumulate(p * rank[::-1]),
    "bonferroni": lambda p, rank: p * len(p),
}


def adjusted(p: Values, method: str) -> Values:
    """As R's `p.adjust`: a NaN stays, and is not counted as a test."""
    order = np.argsort(p)[: np.count_nonzero(p == p)]
    result = np.full(len(p), np.nan)
    result[order] = ADJUSTMENTS[method](p[order], np.arange(1, len(order) + 1)).clip(max=1)
    return result
