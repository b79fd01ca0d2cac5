"""What every result with coefficients offers."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from jaxcox.checks import listing
from jaxcox.inference.hypotheses import (
    NORMAL,
    Reference,
    chi_squared_table,
    coefficient_table,
    wald_statistic,
)
from jaxcox.inference.report import Printed
from jaxcox.saving import Savable


class Estimates(Printed, Savable):
    """A subclass supplies `_names`, `_coef`, `_cov` and `_report`. The arrays may be padded."""

    _cov: Any  # zero for an aliased column

    @property
    def _names(self) -> pd.Index:
        raise NotImplementedError

    @property
    def _coef(self) -> Float[np.ndarray, " p"]:
        """With 0 for an aliased column."""
        raise NotImplementedError

    @property
    def _estimated(self) -> Bool[np.ndarray, " p"]:
        """False for an aliased column."""
        return np.ones(len(self._names), bool)

    @property
    def _terms(self) -> Mapping[Any, Sequence[int]]:
        """The columns of each term."""
        return {name: [j] for j, name in enumerate(self._names)}

    @property
    def _reference(self) -> Reference:
        """For each coefficient's limits and p-value."""
        return NORMAL

    def _mixed_reference(self, weights: Float[np.ndarray, "*sums p"]) -> Reference:
        """For linear combinations of the coefficients."""
        if np.ndim(self._reference.df) == 0:
            return self._reference
        return self._reference.mixed(weights**2 * np.diag(self._cov)[: len(self._names)])

    def _joint_reference(self, columns: Sequence[int]) -> Reference:
        """For a test of several coefficients."""
        known = [j for j in columns if self._estimated[j]]
        return self._reference.select(known).mixed(np.ones(len(known))) if known else NORMAL

    def _square(self, cov: Any) -> pd.DataFrame:
        known, names = self._estimated, self._names
        values = np.where(np.outer(known, known), cov[: len(names), : len(names)], np.nan)
        return pd.DataFrame(values, index=names, columns=names)

    def _columns(self, name: Any) -> list[int]:
        """The positions of a term's columns, or of one column."""
        if isinstance(name, list):
            return [j for each in name for j in self._columns(each)]
        if name in self._terms:
            return list(self._terms[name])
        if name not in list(self._names):
            known = dict.fromkeys([*self._terms, *self._names])
            raise ValueError(
                f"The model has no term or column {name!r}. It has {listing(known, 12)}."
            )
        return [list(self._names).index(name)]

    @property
    def coef(self) -> pd.Series:
        """NaN for an aliased column."""
        coef = np.where(self._estimated, self._coef[: len(self._names)], np.nan)
        return pd.Series(coef, self._names, name="coef")

    @property
    def se(self) -> pd.Series:
        variance = np.diag(self._cov)[: len(self._names)]
        # Only a coefficient on its way to infinity loses all its information.
        lost = (variance <= 0) & (self._coef[: len(variance)] != 0)
        se = np.select([~self._estimated, lost], [np.nan, np.inf], np.sqrt(variance.clip(0)))
        return pd.Series(se, self._names, name="se")

    @property
    def cov(self) -> pd.DataFrame:
        return self._square(self._cov)

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """A row a column: coef, se, z, p, and hazard_ratio with its lower and upper limit."""
        return coefficient_table(self.coef, self.se, level, self._reference)

    def _wald(self, columns: Sequence[int]) -> tuple[float, int]:
        known = [j for j in columns if self._estimated[j]]
        return wald_statistic(self._coef[known], self._cov[np.ix_(known, known)]), len(known)

    def _combinations(self, weights: Any) -> tuple[pd.Index, Float[np.ndarray, "sums p"]]:
        """The labels and the matrix of linear combinations of the coefficients."""
        names, p = self._names, len(self._names)
        if isinstance(weights, Mapping | pd.Series):
            weights = [dict(weights)]
        if isinstance(weights, list) and all(isinstance(row, Mapping) for row in weights):
            weights = pd.DataFrame(weights).fillna(0)
        if isinstance(weights, pd.DataFrame):
            if unknown := [name for name in weights.columns if name not in list(names)]:
                raise ValueError(
                    f"The model has no column {listing(unknown)}. It has {listing(names)}."
                )
            labels, matrix = weights.index, np.zeros((len(weights), p))
            matrix[:, [list(names).index(name) for name in weights.columns]] = weights
        else:
            matrix = np.atleast_2d(np.asarray(weights, float))
            labels = pd.RangeIndex(len(matrix))
        if matrix.shape[1:] != (p,) or not np.isfinite(matrix).all():
            raise ValueError(f"A contrast needs a finite number for each of {listing(names)}.")
        if aliased := list(names[matrix.any(axis=0) & ~self._estimated]):
            raise ValueError(f"The contrast uses {listing(aliased)}, which is aliased.")
        return labels, matrix

    def _combined(self, matrix: Float[np.ndarray, "sums p"]) -> tuple[np.ndarray, np.ndarray]:
        p = len(self._names)
        return matrix @ self._coef[:p], matrix @ self._cov[:p, :p] @ matrix.T

    def contrast(self, weights: Any, level: float = 0.95) -> pd.DataFrame:
        """Linear combinations of the coefficients, a row each, with the columns of `summary`.

        Args:
            weights: By column name, as in `{"arm[T.b]": 1, "arm[T.c]": -1}`; several as a list of
                those or a frame; or a vector or matrix with a number for each column.
            level: Of the intervals.
        """
        labels, matrix = self._combinations(weights)
        estimate, cov = self._combined(matrix)
        se, reference = np.sqrt(np.diag(cov).clip(0)), self._mixed_reference(matrix)
        return coefficient_table(
            pd.Series(estimate, labels), pd.Series(se, labels), level, reference
        )

    def wald(self, *terms: Any, contrast: Any = None, value: Any = 0.0) -> pd.DataFrame:
        """Wald tests: statistic, df and p, with the robust variance if the fit has one.

        By default each term is tested alone. Named `terms` (or columns) are tested together.
        `contrast`, as in the method of that name, tests that its rows all equal `value`.
        """
        if contrast is not None:
            if terms:
                raise ValueError("Give `terms` or `contrast=`, not both.")
            matrix, value = _independent(self._combinations(contrast)[1], value)
            if not len(matrix):
                return chi_squared_table({"contrast": (0, 0)})
            estimate, cov = self._combined(matrix)
            reference = self._mixed_reference(matrix).mixed(np.ones(len(cov)))
            test = wald_statistic(estimate - value, cov), len(cov)
            return chi_squared_table({"contrast": test}).assign(p=reference.joint_p(*test))
        if np.any(value):
            raise ValueError("`value=` belongs to `contrast=`. Pass that too.")
        tested = self._terms
        if terms:
            columns = sorted({j for term in terms for j in self._columns(term)})
            tested = {" + ".join(map(str, terms)): columns}
        tests = {name: self._wald(columns) for name, columns in tested.items()}
        p = [self._joint_reference(tested[name]).joint_p(*test) for name, test in tests.items()]
        return chi_squared_table(tests).assign(p=np.array(p, float))

    def plot(self, ax: Any = None, *, level: float = 0.95) -> Any:
        """A forest plot of the hazard ratios with their intervals."""
        from jaxcox.plots.forest import draw_forest

        return draw_forest(self.summary(level), level, ax)


def _independent(matrix: Float[np.ndarray, "k p"], value: Any) -> tuple[np.ndarray, np.ndarray]:
    """The hypothesis `matrix @ coef == value`, without the rows that earlier ones imply."""
    value, kept = np.broadcast_to(np.asarray(value, float), len(matrix)), list[int]()
    scaled = matrix / np.abs(matrix).max(axis=0, initial=0).clip(1e-300)
    if np.linalg.matrix_rank(scaled) == len(matrix):
        return matrix, value
    for row in range(len(matrix)):
        kept += [row] * bool(np.linalg.matrix_rank(scaled[[*kept, row]]) > len(kept))
    implied = np.linalg.lstsq(scaled[kept].T, scaled.T)[0].T @ value[kept]
    if not np.allclose(implied, value, atol=1e-9 * np.abs(value).max(initial=0)):
        raise ValueError("The rows of `contrast` contradict each other at this `value`.")
    return matrix[kept], value[kept]
