"""Residuals and the proportional-hazards check of a fitted sample."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import special

from jaxcox.checks import listing
from jaxcox.core import residuals as core
from jaxcox.core.compiled import aligned, run
from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.inference.few_clusters import summing, working_model
from jaxcox.inference.hypotheses import covariance_root, inverse_root
from jaxcox.inference.proportionality import (
    Drift,
    ProportionalityCheck,
    Trend,
    transformed_times,
)
from jaxcox.models.exact import refuse_exact
from jaxcox.models.prediction import on_index
from jaxcox.models.sample import Sample
from jaxcox.ordering import argsort

KINDS = ("martingale", "deviance", "score", "schoenfeld", "scaled_schoenfeld", "dfbeta", "dfbetas")
_LEAST_SMOOTH_DF = 3
_FEW_EVENTS = 4


@dataclass(frozen=True)
class Diagnostics:
    design: Design
    sample: Sample
    solution: Solution
    eta: Float[np.ndarray, " padded"]
    names: pd.Index
    terms: Mapping[Any, Sequence[int]]

    @property
    def _cov(self) -> Float[np.ndarray, "p p"]:
        return np.asarray(self.solution.cov)[: len(self.names), : len(self.names)]

    @property
    def _coef(self) -> Float[np.ndarray, " p"]:
        return np.asarray(self.solution.coef)[: len(self.names)]

    @property
    def _known(self) -> np.ndarray:
        return ~np.asarray(self.solution.aliased)[: len(self.names)]

    @cached_property
    def _events(self) -> Int[np.ndarray, " events"]:
        """The design's event rows, by stratum and then time."""
        rank, rows = self.design.follow_up.time_rank, np.flatnonzero(self.design.follow_up.event)
        strata = 0 if self.design.strata is None else self.design.strata[rows]
        return rows[argsort(strata * np.int64(rank.max() + 1) + rank[rows])]

    def _by_column(self, function: Any) -> Float[np.ndarray, "p _"]:
        sample, (columns, weights, _, _) = self.sample, self.sample.problem
        if sample.ties == "exact":
            raise refuse_exact("score, dfbeta or Schoenfeld residuals")
        found = run(function, self.eta, columns, sample.risk, weights, cells=sample.cells)
        return found[: len(self.names)]  # type: ignore[no-any-return]

    def _schoenfeld(self) -> Float[np.ndarray, "p events"]:
        means, rows = self._by_column(core.risk_set_means), self.sample.position[self._events]
        values = np.take(self.sample.problem.columns[: len(means)], rows, axis=1)
        points = self.sample.risk.point[rows].astype(np.intp)
        for own, mean in zip(values, means, strict=True):
            own -= mean.take(points)
        return values

    def _values(self, kind: str) -> np.ndarray:
        sample = self.sample
        if kind in ("martingale", "deviance"):
            arguments = self.eta, sample.risk, sample.problem.weights
            return run(core.martingale, *arguments, cells=sample.cells)[sample.position]
        if "schoenfeld" in kind:
            values = self._schoenfeld()
        else:
            values = self._by_column(core.score).take(sample.position, axis=1)
        if kind not in ("score", "schoenfeld"):
            factor = self.design.n_events if "scaled" in kind else 1.0
            with np.errstate(divide="ignore", invalid="ignore"):
                se = np.sqrt(np.diag(self._cov))[:, None]
                scale = self._cov / se if kind == "dfbetas" else self._cov * factor
            # In place, since fresh memory costs more than the product.
            for block in np.array_split(values, 1 + values.shape[1] // 8192, axis=1):
                block[:] = scale @ block
        values[~self._known] = np.nan
        return values.T

    def influence(self) -> Float[np.ndarray, "rows p"]:
        """The coefficients' derivative in the log of each row's weight."""
        if self.names.empty:
            return np.zeros((len(self.design.follow_up.event), 0))
        return self._values("dfbeta") * self.design.case_weights[:, None]

    def residuals(self, kind: str, by_subject: bool, weighted: bool | None) -> Any:
        if kind not in KINDS:
            raise ValueError(f"`kind` must be one of {listing(KINDS, 7)}, not {kind!r}.")
        design, of_events = self.design, "schoenfeld" in kind
        subjects = design.id or design.cluster
        if by_subject and (of_events or subjects is None):
            raise ValueError(
                "Schoenfeld residuals belong to events, and are not summed by subject."
                if of_events
                else "To sum by subject, fit with `id=` or `cluster=`."
            )
        rows = self._events if of_events else slice(None)
        values, events = self._values(kind), design.follow_up.event.astype(float)
        if design.weights is not None and (
            kind.startswith("dfbeta") if weighted is None else weighted
        ):
            if kind == "deviance":
                raise ValueError("Deviance residuals have no weighted form. Drop `weighted=`.")
            values = (values.T * design.weights[rows]).T
        label = kind if values.ndim == 1 else self.names
        if of_events:
            values = values + self._coef if "scaled" in kind else values
            return pd.DataFrame(values, design.index[design.kept][rows], label, copy=False)
        kept, index = design.kept, design.index
        if by_subject and subjects is not None:
            # A row with a count is that many members of its cluster, but one subject of its id.
            copies = design.counts if design.id is None and design.counts is not None else 1
            total = partial(np.bincount, subjects.codes)
            events = total(events * copies)
            values = np.apply_along_axis(lambda column: total(column * copies), 0, values)
            kept, index = np.ones(len(events), bool), subjects.labels.rename(subjects.name)
        if kind == "deviance":
            square = -2 * (values + special.xlogy(events, (events - values) / events.clip(1)))
            values = np.sign(values) * np.sqrt(square.clip(0))
        return on_index(values, kept, index, label)

    def _direction(self, columns: Sequence[int], whole: bool) -> Float[np.ndarray, "p k"]:
        """The estimated columns of a term; or, as a `whole`, its part of the predictor."""
        chosen = np.eye(len(self.names))[:, [j for j in columns if self._known[j]]]
        return chosen @ chosen.T @ self._coef[:, None] if whole and chosen.shape[1] > 1 else chosen

    def _smoothest(self, columns: Sequence[int]) -> Float[np.ndarray, "p k"]:
        """The directions of a smooth term that its penalty holds back least.

        They are as many as its degrees of freedom, and at least a cubic's: a shape that changes
        with time may average out to a straight line.
        """
        chosen, p = self._direction(columns, False), len(self.names)
        information = chosen.T @ self.solution.information[:p, :p] @ chosen
        penalty = chosen.T @ self.sample.problem.penalty[:p, :p] @ chosen
        half = inverse_root(
            information + penalty / max(1, np.trace(penalty) / np.trace(information))
        )
        vectors = np.linalg.eigh(half @ information @ half.T)[1][:, ::-1]
        edf = np.trace(chosen.T @ self._cov @ self.solution.information[:p, :p] @ chosen)
        return np.asarray(chosen @ half.T @ vectors[:, : max(round(edf), _LEAST_SMOOTH_DF)])

    @cached_property
    def _whitening(self) -> Float[np.ndarray, "p p"]:
        """From coefficients to those of columns that are uncorrelated in the risk sets."""
        return inverse_root(self._cov)

    def _drift(self, multipliers: Float[np.ndarray, " points"], robust: bool) -> Drift:
        """In whitened coordinates, where nearly collinear columns lose no digits."""
        design, sample, p = self.design, self.sample, len(self.names)
        own, weights, _, _ = sample.problem
        root = covariance_root(self._cov) * self._whitening.any(axis=1)
        columns = aligned(*own.shape)
        columns[p:] = 0
        np.matmul(root.T, own[:p], out=columns[:p])

        def by_time(function: Any, power: int) -> Any:
            arguments = self.eta, columns, sample.risk, weights, multipliers**power
            return run(function, *arguments, cells=sample.cells)

        (score, cross), (_, size) = (by_time(core.weighted_by_time, power) for power in (1, 2))
        score, cross, size = score[:p], cross[:p, :p], size[:p, :p]
        influence, unseen = None, np.zeros((p, p))
        if robust:
            level, drifting = (by_time(core.score_by_time, power)[:p] for power in (0, 1))
            copies, rows = design.unit_copies(), np.arange(len(sample.position))
            unit = rows if design.units is None else design.units.codes
            by_unit = summing(unit, design.case_weights / np.sqrt(copies[unit]), len(copies))
            influence = by_unit @ (drifting - cross @ level).T[sample.position]
            unseen = self._unseen_events(columns[:p], multipliers)
        return Drift(score, size - cross @ cross, size, influence, unseen, bool(design.cluster))

    def _unseen_events(
        self, columns: np.ndarray, multipliers: np.ndarray
    ) -> Float[np.ndarray, "p p"]:
        """The variance that half an event would add, in directions that rest on very few.

        Where a group has no events its residuals are nearly 0, and so is its sandwich.
        """
        design, position = self.design, self.sample.position
        x, _, _, expected = working_model(design, columns.T[position], self.eta[position])
        weights = np.ones(len(x)) if design.weights is None else design.weights
        unit, lengths = np.average(weights, weights=design.repeats), np.sum(x**2, axis=1)
        rare = unit * lengths > 1 / _FEW_EVENTS
        x, leverage = x[rare], (expected * lengths)[rare]
        spread = np.mean(multipliers[self.sample.risk.point[self.sample.risk.event]] ** 2)
        return np.asarray(x.T * (spread * unit * weights[rare] * leverage / 2) @ x)

    def _trend(self, transform: str, drift: Drift, name: Any) -> Trend:
        design, events, p = self.design, self._events, len(self.names)
        columns = self.terms.get(name) or [j for j, own in enumerate(self.names) if own == name]
        wanted = self._direction(columns, True)
        if not wanted.size:
            raise ValueError(f"The model estimates no {name!r}. It has {listing(self.terms)}.")
        whole = np.count_nonzero(wanted) > 1
        rest = ([j for j in term if j not in columns] for term in self.terms.values())
        basis = np.column_stack([wanted, *(self._direction(part, True) for part in rest)])
        inverse = np.linalg.pinv(basis.T @ self.solution.information[:p, :p] @ basis, 0)
        residuals = self._schoenfeld().T
        # A stratum in which the term does not vary says nothing about it.
        used = np.abs(own := residuals @ wanted[:, 0]) > 1e-12 * np.abs(own).max()
        strata = np.zeros(len(events), int) if design.strata is None else design.strata[events]
        used = np.bincount(strata, used)[strata] > 0
        counts = np.ones(len(events), int) if design.counts is None else design.counts[events]
        weights = np.ones(len(events)) if design.weights is None else design.weights[events]
        number, constant = (
            weights[used] @ counts[used],
            1.0 if whole else float(self._coef @ wanted[:, 0]),
        )
        values = constant + number * (residuals @ (basis @ inverse[0]))
        scale = np.empty(len(design.follow_up.event))
        scale[design.follow_up.event] = transformed_times(design, transform)
        shown = design.follow_up.time[events], scale[events], values, weights
        label = f"Multiple of the fitted effect of {name}" if whole else f"Coefficient of {name}"
        parts = [np.repeat(part[used], counts[used]) for part in shown]
        variance = (
            counts[used].sum() * inverse[0, 0] * drift.design_effect(self._whitening @ wanted)
        )
        return Trend(
            parts[0], parts[1], parts[2], parts[3] / parts[3].mean(), variance, constant, label
        )

    def _remedy(self, term: Any) -> str:
        factor = self.design.encoder.factors.get(term)
        if factor is None or (factor.levels is None and len(factor.suffixes) > 1):
            return "Put `tv()` on its columns, or move a grouping in it to `strata()`."
        group = "it" if factor.levels is not None else "a grouping of it"
        if factor.expression.source is None and not term.replace(".", "_").isidentifier():
            term = f"Q({term!r})"
        return f"Write `tv({term})` to estimate how, or put {group} in `strata()` to adjust for it."

    def check_ph(self, transform: str, robust: bool) -> ProportionalityCheck:
        design, sample = self.design, self.sample
        if sample.ties == "exact":
            raise refuse_exact("`check_ph`")
        if not self._known.any():
            raise ValueError("The model has no coefficient to check.")
        scale = transformed_times(design, transform)
        if np.ptp(scale) == 0:
            raise ValueError("Every event is at the same time, so no effect can change with time.")
        multipliers = np.zeros(sample.risk.points)
        points = sample.risk.point[sample.position[design.follow_up.event]]
        # Under a penalty the score is not 0, so the centre matters.
        counts = None if design.counts is None else design.counts[design.follow_up.event]
        multipliers[points] = (scale - np.average(scale, weights=counts)) / np.ptp(scale)
        drift = self._drift(multipliers, robust)
        smooth = {
            t.label for t in design.encoder.terms if t.special and t.special.kind == "pspline"
        }
        directions = {
            term: self._smoothest(columns) if term in smooth else self._direction(columns, False)
            for term, columns in self.terms.items()
            if self._known[list(columns)].any()
        }
        remedies = {term: self._remedy(term) for term in directions}
        tested = [*directions.values(), np.column_stack(list(directions.values()))]
        table = pd.DataFrame(
            [drift.test(self._whitening @ direction) for direction in tested],
            pd.Index([*directions, "global"], tupleize_cols=False),
            ["statistic", "df", "p"],
        )
        notes = ["These tests use the robust variance."] if robust else []
        trend = partial(self._trend, transform, drift)
        return ProportionalityCheck(transform, table, remedies, trend, notes)


class ConstantDiagnostics(Diagnostics):
    """For a model that has no `tv()`."""

    def _remedy(self, term: Any) -> str:
        return (
            "Put a grouping of it in `strata()`, or read its coefficient as an average over time."
        )
