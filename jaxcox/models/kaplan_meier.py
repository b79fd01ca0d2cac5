"""`kaplan_meier`: a study's first figure."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_memory, counted
from jaxcox.data.design import Design, Groups, build_design, caller_scope, row_keywords
from jaxcox.data.encoding import Factor
from jaxcox.data.formula import Needs, with_terms
from jaxcox.data.frames import is_table
from jaxcox.data.inputs import are_names
from jaxcox.data.outcome import Surv
from jaxcox.errors import DataWarning, warn
from jaxcox.inference.curves import Curves, Tail, read_times
from jaxcox.inference.hypotheses import NORMAL, Reference, chi_squared_table
from jaxcox.inference.influence import ByEntry, Sandwich
from jaxcox.inference.product_limit import log_rank
from jaxcox.inference.report import Report
from jaxcox.inference.risk_table import risk_table
from jaxcox.inference.step_curves import ProductLimit, StepCurves
from jaxcox.inference.steps import Chosen, Source, members
from jaxcox.models.account import Fitted, facts, few_clusters_note, is_robust, variance_note
from jaxcox.round_off import coarsest, snap
from jaxcox.saving import Savable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NEEDS = Needs(wide=True, events=False)


@dataclass(frozen=True, eq=False, repr=False)
class KaplanMeier(Curves, Fitted, Savable):
    """Kaplan-Meier curves, a row a group."""

    source: StepCurves  # type: ignore[assignment]
    _design: Design = field(kw_only=True)
    _rows: list[Chosen] = field(kw_only=True)  # of each group
    _robust: bool = field(kw_only=True)

    @cached_property
    def _estimator(self) -> ProductLimit:
        group = np.empty(len(self._design.follow_up.event), np.intp)
        for number, rows in enumerate(self._rows):
            group[rows] = number
        return ProductLimit(self._design, group, self._robust)

    @cached_property
    def _tail(self) -> ByEntry | None:
        return self._estimator.tail() if self.tail == "constant" else None

    def _sandwich(self) -> Sandwich:
        return self._estimator.sandwich()

    @cached_property
    def _source(self) -> Source:  # type: ignore[override]
        return self.source.source(self._tail, self._sandwich if self._robust else None)

    @cached_property
    def _reference(self) -> Reference:
        return self._estimator.reference() if self._design.cluster else NORMAL

    @property
    def notes(self) -> tuple[str, ...]:
        """Which rows were left out."""
        return *self._design.absent, *self._design.dropped

    def at_risk(self, times: Any = None) -> pd.DataFrame:
        """How many of each group are at risk at each time, whatever their weights.

        At the earliest entry, it counts those who enter then.
        """
        precision = coarsest(self.precision, times)
        times, follow_up = (
            self.times if times is None else read_times(times),
            self._design.follow_up,
        )
        own, repeats = snap(times, follow_up.values, precision), self._design.repeats

        def passed(ranks: np.ndarray, rows: Chosen) -> np.ndarray:
            rows = rows[np.argsort(ranks[rows])]
            earlier = np.searchsorted(follow_up.values[ranks[rows]], own)
            return np.asarray(np.append(0, np.cumsum(repeats[rows]))[earlier])

        table = []
        for rows in self._rows:
            entered = repeats[rows].sum()
            if (start := follow_up.start_rank) is not None:
                opening = repeats[rows] @ (start[rows] == start.min())
                entered = passed(start, rows) + opening * (own == follow_up.values[start.min()])
            table.append(entered - passed(follow_up.time_rank, rows))
        return pd.DataFrame(table, self.index, pd.Index(times, name="time")).astype(np.int64)

    def _log_rank(self) -> tuple[np.ndarray, ...]:
        design, follow_up = self._design, self._design.follow_up
        check_memory(
            3.0 * len(self._rows) * np.count_nonzero(follow_up.event),
            f"A log-rank test of {len(self._rows):,} groups",
            "Use fewer groups.",
        )
        return log_rank(risk_table(design).rows, design.repeats, self._rows)

    @cached_property
    def _shown_log_rank(self) -> tuple[np.ndarray, ...] | None:
        return self._log_rank() if 1 < len(self.index) <= 100 and not self._robust else None

    @cached_property
    def _sizes(self) -> np.ndarray:
        event = self._design.follow_up.event
        return np.array(
            [
                (self._design.repeats[g].sum(), self._design.repeats[g] @ event[g])
                for g in self._rows
            ]
        )

    def logrank(self) -> pd.Series:
        """The log-rank test that the groups share one curve (within strata): statistic, df, p."""
        if len(self.index) < 2:
            raise ValueError("A log-rank test compares groups. Pass `by=`, with 2 or more values.")
        if self._robust:
            raise ValueError(
                "The log-rank test needs independent, unweighted subjects. Fit the groups with "
                "`jaxcox.fit`, whose Wald test uses the robust variance."
            )
        observed, expected, cov = self._shown_log_rank or self._log_rank()
        # Rounding error is judged beside the events, since `cov` may hold nothing else.
        values, vectors = np.linalg.eigh(cov)
        informed = values > 1e-13 * observed.sum()
        statistic = np.sum(((observed - expected) @ vectors[:, informed]) ** 2 / values[informed])
        df = int(informed.sum())
        return chi_squared_table({"log_rank": (statistic, df)}).iloc[0]

    @cached_property
    def _medians(self) -> pd.DataFrame:
        return self.quantile_interval()

    def summary(self) -> pd.DataFrame:
        """A row a group: its numbers of rows and events, and its median with limits."""
        medians = self._medians
        table = pd.DataFrame(self._sizes, self.index, ["n", "events"]).astype(np.int64)
        return pd.concat([table, medians.rename(columns={"estimate": "median"})], axis=1)

    def plot(
        self, ax: "Axes | None" = None, *, bands: bool | None = None, at_risk: bool = False
    ) -> "Axes":
        """Draw the curves; with `at_risk`, the numbers at risk stand under the ticks."""
        from jaxcox.plots.curves import draw_at_risk

        ax = super().plot(ax, bands=bands)
        if at_risk:
            (low, high), ticks = ax.get_xlim(), np.asarray(ax.get_xticks())
            ax.set_xticks(ticks := ticks[(ticks >= low) & (ticks <= high)])
            draw_at_risk(ax, self.at_risk(ticks))
        return ax

    def _report(self) -> Report:
        design = self._design
        variance = variance_note(design, True) if self._robust else "Greenwood's"
        parts = [facts(design, None), *self.notes, self.summary()]
        variance += f".{few_clusters_note(self._reference.df)}" if design.cluster else "."
        parts.append(f"Standard errors: {variance} Limits are {self.level:.0%} for the median.")
        if self._shown_log_rank:
            parts.append(self.logrank().to_frame().T.astype({"df": int}))
        return Report(f"Kaplan-Meier estimate: {counted(len(self.index), 'curve')}", parts)


def _parts(by: Any, data: Any) -> list[Any]:
    """Each column of an argument that is one column or a list of them."""
    arrays = isinstance(by, list | tuple) and all(np.ndim(part) == 1 for part in by)
    return [] if by is None else list(by) if arrays or are_names(by, data) else [by]


def _in_order(groups: Groups, factor: Factor | None) -> Groups:
    """With the labels in the order that a term such as `factor(x, levels=)` gives them."""
    if factor is None or factor.levels is None:
        return groups
    order = np.argsort(factor.levels.get_indexer(groups.labels), kind="stable")
    return Groups(groups.name, np.argsort(order)[groups.codes], groups.labels[order])


def _check_strata(grouped: bool, robust: bool) -> None:
    purpose = "`strata` only says within which rows the log-rank test compares groups"
    if not grouped:
        raise ValueError(f"{purpose}. For a curve in each, name the columns alone, or in `by=`.")
    if robust:
        raise ValueError(
            f"{purpose}, and that test needs independent, unweighted subjects. Leave out `strata`."
        )


def _grouped_design(
    outcome: str | Surv, data: Any, by: Any, keywords: Mapping[str, Any], scope: Mapping[str, Any]
) -> tuple[Design, list[tuple[Any, Groups]]]:
    """The design without covariates, and the columns that group it: `by`, and a formula's terms."""
    named = [
        (part if isinstance(part, str) else getattr(part, "name", None), part)
        for part in _parts(by, data)
    ]
    factors: Mapping[str, Factor] = {}
    if isinstance(outcome, Surv):
        if isinstance(data, pd.Series) or not (data is None or is_table(data)):
            raise TypeError("With `Surv`, pass the groups as `by=`.")
        given = [part for x in (by, *keywords.values()) for part in _parts(x, data)]
        columns = [part for part in given if isinstance(part, str)]
        data = data[list(dict.fromkeys(columns))] if columns and data is not None else None
    elif not (outcome := with_terms(outcome)).replace(" ", "").endswith("~1"):
        factors = build_design(outcome, data, keywords, scope, _NEEDS)[0].encoder.factors
        chosen = [part for _, part in named if isinstance(part, str)]
        named += [(label, f.expression) for label, f in factors.items() if label not in chosen]
    roles = {f"by{i or ''}": part for i, (_, part) in enumerate(named)}
    design, _ = build_design(outcome, data, {**keywords, **roles}, scope, _NEEDS)
    return design, [
        (name, _in_order(design.groups[role], factors.get(design.groups[role].name)))
        for (name, _), role in zip(named, roles, strict=True)
    ]


def kaplan_meier(
    outcome: str | Surv,
    data: Any = None,
    by: Any = None,
    *,
    times: Any = None,
    tail: Tail = None,
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    id: Any = None,
    level: float = 0.95,
    interval: str = "log",
) -> KaplanMeier:
    """Estimate survival without a model, for the whole sample or by group.

    Args:
        outcome: `"Surv(time, status)"`, `"Surv(time, status) ~ arm"`, or a `Surv` of arrays.
        data: A frame that holds the named columns.
        by: The groups: a column name, an array, or a list of either.
        times: Where to tabulate the curves; by default, at every event time and the last time.
        tail: What happens after a group's follow-up has ended, as in a fit's `survival`.
        weights, counts, cluster, id: As in `fit`. Where its variance is robust, so is this one.
        strata: The log-rank test compares groups within these. The curves pool them.
        level: Of the intervals.
        interval: Their scale, "log" or "log-log".
    """
    keywords = row_keywords(weights, counts, strata, cluster, None, id)
    design, groups = _grouped_design(outcome, data, by, keywords, caller_scope())
    if design.offset is not None:
        raise ValueError("A Kaplan-Meier estimate cannot take `offset()`.")
    robust = is_robust(design, None)
    if design.strata is not None:
        _check_strata(bool(groups), robust)
    for note in design.dropped:
        warn(DataWarning(note))
    codes, index = np.zeros(len(design.follow_up.time), np.intp), pd.Index(["all"])
    for _, group in groups:
        codes = pd.factorize(codes * len(group.labels) + group.codes, sort=True)[0]
    rows = [rows for _, rows in members(codes)]
    if groups:
        labels = [group.labels[group.codes[[r[0] for r in rows]]] for _, group in groups]
        index = pd.MultiIndex.from_arrays(labels, names=[name for name, _ in groups])
        index = index if len(groups) > 1 else index.get_level_values(0)
    source = ProductLimit(design, codes, robust).curves()
    every = np.concatenate([curve.times for curve in source.curves])
    asked = np.unique(every) if times is None else read_times(times)
    result = KaplanMeier(
        *(source, index, asked, None, level, interval),
        tail=tail,
        precision=coarsest(design.follow_up.precision, times),
        _design=design,
        _rows=rows,
        _robust=robust,
    )
    return result if times is None else result._warn(asked)
