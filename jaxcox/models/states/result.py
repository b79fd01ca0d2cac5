"""The result of `fit_multistate`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.core.solver import Solution
from jaxcox.inference.bootstrap import Refits
from jaxcox.inference.few_clusters import Allowance, allowance
from jaxcox.inference.proportionality import ProportionalityCheck
from jaxcox.inference.report import Report
from jaxcox.inference.resampling import Weights
from jaxcox.models.account import facts
from jaxcox.models.bootstrap import Resampling
from jaxcox.models.diagnostics import ConstantDiagnostics, Diagnostics
from jaxcox.models.likelihood_fit import LikelihoodFit
from jaxcox.models.refit import refitter
from jaxcox.models.sample import Sample
from jaxcox.models.states.blocks import estimate_blocks, spread_out
from jaxcox.models.states.prediction import StatePrediction
from jaxcox.models.states.stack import Layout, Stack, label


@dataclass(frozen=True, eq=False, repr=False)
class MultiStateFit(LikelihoodFit, StatePrediction, Resampling):
    """A fitted multi-state model. Coefficients are indexed by (from, to, column).

    A shared coefficient appears once, with its transitions' states joined by commas, or as
    ("all", "all", column) if every transition has it.
    """

    _layout: Layout
    _centres: Sequence[Float[np.ndarray, " columns"]]
    _transitions: pd.DataFrame
    _stack: Stack
    _first_states: Int[np.ndarray, " rows"]  # -1 but in a subject's first row

    @property
    def states(self) -> pd.Index:
        return self._layout.states.copy()

    @property
    def transitions(self) -> pd.DataFrame:
        """How many rows end in each transition, or censored."""
        return self._transitions.copy()

    @property
    def by_transition(self) -> pd.DataFrame:
        """The coefficients, shared ones repeated: a line a transition, NaN where it has none."""
        coef, layout = self.coef.to_numpy(), self._layout
        parts = zip(layout.places, layout.encoders, strict=True)
        lines = [pd.Series(coef[place], encoder.names) for place, encoder in parts]
        return pd.DataFrame(lines).set_axis(layout.transitions)

    @property
    def _names(self) -> pd.Index:
        return self._layout.names.copy()

    @cached_property
    def _terms(self) -> Mapping[Any, Sequence[int]]:
        return {label(key): columns for key, columns in self._layout.terms.items()}

    def _columns(self, name: Any) -> list[int]:
        """A term or column that is named without a transition stands for it in all of them."""
        keys = [*self._layout.terms.items(), *((key, [j]) for j, key in enumerate(self._names))]
        found = {j for key, own in keys if name in (key, key[2], label(key)) for j in own}
        return sorted(found) or super()._columns(name)

    @cached_property
    def _null(self) -> Solution:
        return estimate_blocks(self._stack.sample, self._stack.blocks, 0)

    @cached_property
    def _plain(self) -> Sample:
        return spread_out(self._stack.sample, self._stack.blocks)

    @cached_property
    def _allowance(self) -> Allowance:  # type: ignore[override]
        x, eta = self._plain.covariates(len(self._names)), self._diagnostics.eta
        return allowance(self._stack.design, x, eta[self._plain.position])

    @cached_property
    def _diagnostics(self) -> Diagnostics:
        stacked, problem = self._stack, self._plain.problem
        ends = self._layout.transitions[stacked.transition]
        rows = self._design.index[self._design.kept][stacked.rows].to_flat_index()
        index = pd.MultiIndex.from_arrays(
            [*map(ends.get_level_values, (0, 1)), rows], names=["from", "to", rows.name or "row"]
        )
        eta = np.asarray(self._solution.coef @ problem.columns + problem.offset)
        parts = replace(stacked.design, index=index), self._plain, self._solution, eta
        return ConstantDiagnostics(*parts, self._names, self._terms)

    def _refitter(self) -> Callable[[Weights], Any]:
        if not len(self._names):
            return lambda weights: Refits(
                (none := weights[:, :0]), np.ones(len(weights), bool), none > 0, none.astype(int)
            )
        refit = refitter(self._plain, self._stack.design, self._solution)
        return lambda weights: refit(weights.take(self._stack.rows, axis=1))

    def _resampled_curves(self, new: Any, times: Any, **options: Any) -> Any:
        raise ValueError("For several states, use `state_probabilities(..., bootstrap=boot)`.")

    def residuals(
        self, kind: str = "martingale", *, by_subject: bool = False, weighted: bool | None = None
    ) -> Any:
        """As for `fit`, indexed by (from, to, row) for each transition that is open to a row."""
        return self._diagnostics.residuals(kind, by_subject, weighted)

    def check_ph(self, transform: str = "km") -> ProportionalityCheck:
        """As for `fit`, with a line for each term of each transition."""
        return self._diagnostics.check_ph(transform, self.robust)

    def _report(self) -> Report:
        design = self._design
        parts: list[str | pd.DataFrame] = [facts(design, self.ties), *self.notes]
        parts += ["Observed transitions:", self._transitions, *self._results()]
        return Report(f"Multi-state Cox model: {design.description}", parts)
