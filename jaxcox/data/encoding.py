"""Terms become columns of numbers, by the same rules in training and at prediction."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from formulaic.transforms.contrasts import Contrasts, CustomContrasts, TreatmentContrasts
from jaxtyping import Float, Int, Real

from jaxcox.checks import check_memory, counted, listing
from jaxcox.data.columns import Column, Table, all_finite, read_column
from jaxcox.data.expressions import Expression
from jaxcox.data.formula import Needs, Special, Specification
from jaxcox.data.limits import MAX_COLUMNS
from jaxcox.data.transforms import Categories
from jaxcox.data.values import as_codes, as_numbers, check_categories, check_spelling, match_levels

type Block = Real[np.ndarray, "rows width"]
type Codes = Int[np.ndarray, " rows"]


def joined(blocks: Iterable[Block], rows: int) -> Float[np.ndarray, "rows p"]:
    return np.column_stack([np.empty((rows, 0)), *blocks])


def _undefined(label: str, rows: int) -> ValueError:
    return ValueError(
        f"`{label}` is undefined or infinite in {counted(rows, 'row')}, as the log of zero or "
        "a value outside the breaks of `cut()` is. Change the term, or drop those rows."
    )


def as_column(part: Expression, value: Any, table: Table) -> Column:
    """The value of an expression that must be one complete column."""
    if isinstance(value, Column):
        return value
    column = read_column(value.values if isinstance(value, Categories) else value, part.label)
    if len(column.values) != len(table[part.inputs[0]].values):
        raise ValueError(f"`{part.label}` must give one value a row.")
    if column.missing is not None or not column.finite:
        bad: Any = column.missing if column.finite else ~np.isfinite(column.values)
        raise _undefined(part.label, int(np.count_nonzero(bad)))
    return column


def evaluate_column(part: Expression, table: Table, *, training: bool = True) -> Column:
    return as_column(part, part.evaluate(table, training=training), table)


def _basis(part: Expression, value: Any) -> tuple[Block, list[str]] | None:
    """The columns of a value that has several, such as a spline's, and their suffixes."""
    value = getattr(value, "__wrapped__", value)
    if isinstance(value, dict | pd.DataFrame):
        keys, block = list(value), np.column_stack([np.asarray(value[key], float) for key in value])
    elif isinstance(value, np.ndarray) and value.ndim == 2:
        keys, block = list(range(1, value.shape[1] + 1)), value.astype(float)
    else:
        return None
    if not all_finite(block):
        raise _undefined(part.label, int(np.sum(~np.isfinite(block).all(axis=1))))
    return block, [f"[{key}]" for key in keys]


@dataclass(frozen=True)
class Factor:
    """One expression as it was in training: numbers in one or more columns, or categories."""

    expression: Expression
    suffixes: Sequence[str] = ("",)
    levels: pd.Index | None = None
    contrasts: Contrasts | None = None
    by_row: bool = True  # whether a row's value is free of the other rows
    in_days: bool = False  # whether it came as durations

    def values(self, table: Table, noun: str = "level") -> Block | Codes:
        part = self.expression
        if not self.by_row:
            raise part.not_for_new_rows()
        if len(groups := part.rows_by_type(table)) > 1:
            tables = ({name: table[name][rows] for name in part.inputs} for rows in groups)
            found = np.concatenate([self.values(own, noun) for own in tables])
            order = np.concatenate([np.flatnonzero(rows) for rows in groups])
            return found[np.argsort(order)]
        value = part.evaluate(table, training=False)
        if self.levels is not None:
            return match_levels(part.label, as_column(part, value, table), self.levels, noun)
        if basis := _basis(part, value):
            return basis[0]
        return as_numbers(part.label, as_column(part, value, table))[:, None]

    def width(self, reduced: bool) -> int:
        return len(self.suffixes) if self.levels is None else max(len(self.levels) - reduced, 1)

    def coding(self, reduced: bool) -> tuple[Real[np.ndarray, "levels width"], list[str]]:
        assert self.levels is not None
        assert self.contrasts is not None
        levels = self.levels.tolist()
        if len(levels) == 1:  # a constant column, which the fit reports as aliased
            return np.ones((1, 1), np.int8), [f"[{levels[0]}]"]
        try:
            matrix = self.contrasts.get_coding_matrix(levels, reduced_rank=reduced)
        except ValueError as error:
            raise ValueError(
                f"`{self.expression.label}` has levels {listing(levels)}: {error}"
            ) from None
        template = self.contrasts.get_factor_format(levels, reduced_rank=reduced)
        values = matrix.to_numpy()
        dummies = np.isin(values, (-1, 0, 1)).all()
        suffixes = [template.format(name="", field=name) for name in matrix.columns]
        return values.astype(np.int8 if dummies else float), suffixes


def _contrasts(given: Any) -> Contrasts:
    given = given() if isinstance(given, type) else given
    if given is None:
        return TreatmentContrasts()
    return given if isinstance(given, Contrasts) else CustomContrasts(given)


def learn_factor(
    part: Expression, table: Table, *, categorical: bool = False
) -> tuple[Factor, Block | Codes]:
    value = part.evaluate(table, training=True)
    if basis := _basis(part, value):
        factor, values = Factor(part, basis[1]), basis[0]
    else:
        column = as_column(part, value, table)
        marked = value if isinstance(value, Categories) else None
        if marked is None and column.levels is None and not categorical:
            factor = Factor(part, in_days=column.values.dtype.kind == "m")
            values = as_numbers(part.label, column)[:, None]
        else:
            if marked is None and not categorical:
                check_categories(part.label, column)
            elif column.levels is not None and column.levels.inferred_type.startswith("mixed"):
                check_spelling(part.label, column, "", case=False)  # 2 and "2"
            values, levels = as_codes(column)
            if marked is not None and marked.levels is not None:
                chosen = pd.Index(marked.levels)
                values, used = pd.factorize(
                    match_levels(part.label, column, chosen, "level"), sort=True
                )
                levels = chosen[used]
            factor = Factor(part, levels=levels, contrasts=_contrasts(marked and marked.contrasts))
    return replace(factor, by_row=part.obstacle is None), values


@dataclass(frozen=True)
class Term:
    label: str
    names: Sequence[str]
    codings: Mapping[str, Real[np.ndarray, "levels width"] | None]  # by factor; None for numbers
    special: Special | None = None

    def block(self, values: Mapping[str, Block | Codes]) -> Block:
        first, *rest = (
            values[label] if coding is None else coding[values[label]]
            for label, coding in self.codings.items()
        )
        for other in rest:
            product = np.multiply(other[:, :, None], first[:, None, :], dtype=float)
            first = product.reshape(len(product), -1)
        return first


def _term(factors: Sequence[Factor], reduced: Sequence[bool]) -> Term:
    names = [""]
    codings: dict[str, np.ndarray | None] = {}
    for factor, contrasted in zip(factors, reduced, strict=True):
        label = factor.expression.label
        numeric = factor.levels is None
        codings[label], suffixes = (None, factor.suffixes) if numeric else factor.coding(contrasted)
        names = [f"{name}:{label}{suffix}" for suffix in suffixes for name in names]
    return Term(":".join(codings), [name[1:] for name in names], codings)


def check_width(widths: Mapping[str, int], rows: int, subjects: int, needs: Needs) -> None:
    total = sum(widths.values())
    widest = max(widths, key=lambda label: widths[label], default="")
    blame = f" (`{widest}` alone makes {widths[widest]:,})" if total > len(widths) else ""
    if needs.wide and total > (needs.most_columns or total):
        raise ValueError(
            f"The model has {counted(total, 'column')}{blame}, but this fit carries at most "
            f"{needs.most_columns:,} columns. Use `jaxcox.fit_path`, whose `l1_ratio=0` is a ridge."
        )
    if not needs.wide and (total > MAX_COLUMNS or total >= max(subjects, 2)):
        limit = f"at most {MAX_COLUMNS:,}" if total < subjects else "fewer columns than rows"
        raise ValueError(
            f"The model has {counted(total, 'column')}{blame} for {counted(subjects, 'row')}, "
            f"but an unpenalised fit can carry {limit}. Use fewer columns, merge rare levels, "
            "move a grouping to `strata()`, or use `jaxcox.fit_path`."
        )
    check_memory(total * rows, f"A matrix of {total:,} columns{blame}", "Use fewer columns.")


def _reduced(terms: Sequence[Sequence[str]]) -> list[list[bool]]:
    """R's rule: a factor loses a level if the rest of its term is already in the model."""
    strata = frozenset(label for term in terms for label in term if label.startswith("strata("))
    earlier, holding, found = {frozenset[str](), strata}, defaultdict(list), []
    for label in strata:
        holding[label].append(strata)
    for term in terms:
        labels = frozenset(term)
        rests = [labels - {label} for label in term]
        found.append([r in earlier or any(r <= other for other in holding[min(r)]) for r in rests])
        earlier.add(labels)
        for label in term:
            holding[label].append(labels)
    return found


def learn_terms(
    spec: Specification, table: Table, subjects: int
) -> tuple[dict[str, Factor], list[Term], list[Block]]:
    parts = {part.label: part for term in spec.terms for part in term}
    labels = [[part.label for part in term] for term in spec.terms]
    factors: dict[str, Factor] = {}
    values: dict[str, Block | Codes] = {}
    # Splines wait, with the widths that they declare, until the model is known to fit.
    bases = {label: width for label, part in parts.items() if (width := part.declared_width())}
    for label, part in parts.items():
        if label in bases:
            factors[label] = Factor(part, [""] * bases[label])
        else:
            factors[label], values[label] = learn_factor(part, table)
    reductions = _reduced(labels)

    def planned() -> list[tuple[list[Factor], list[bool]]]:
        plans = [
            ([factors[label] for label in term], r)
            for term, r in zip(labels, reductions, strict=True)
        ]
        widths = (math.prod(map(Factor.width, *plan, strict=True)) for plan in plans)
        rows = len(table[spec.time.inputs[0]].values)
        check_width(
            dict(zip(map(":".join, labels), widths, strict=True)), rows, subjects, spec.needs
        )
        return plans

    plans = planned()
    if bases:
        for label in bases:
            factors[label], values[label] = learn_factor(parts[label], table)
        plans = planned()
    learned = [replace(_term(*plan), special=spec.specials.get(i)) for i, plan in enumerate(plans)]
    return factors, learned, [term.block(values) for term in learned]


@dataclass(frozen=True)
class Strata:
    factors: Sequence[Factor]
    levels: Int[np.ndarray, "strata factors"]  # each stratum's code in each factor
    # From a file that holds no labels: it stands for the codes of new rows, and refuses any use.
    withheld: Codes | None = None

    @property
    def labels(self) -> pd.Index:
        if self.withheld is not None:
            raise ValueError(
                "The strata are subjects, clusters or matched sets, so the model was saved without "
                "their labels. Fit it again, and use `save(path, include_data=True)`."
            )
        names = [factor.expression.label for factor in self.factors]
        index = pd.MultiIndex(
            [factor.levels for factor in self.factors], self.levels.T, names=names
        )
        return index.get_level_values(0) if len(names) == 1 else index

    def codes(self, table: Table) -> Codes:
        codes = [factor.values(table, "stratum") for factor in self.factors]
        found = pd.MultiIndex.from_arrays(list(self.levels.T)).get_indexer(
            pd.MultiIndex.from_arrays(codes)
        )
        if (found < 0).any():
            unseen = replace(self, levels=np.column_stack(codes)[found < 0]).labels
            raise ValueError(
                f"The model has no stratum {listing(unseen.unique())} of {listing(unseen.names)}. "
                "Correct or drop those rows."
            )
        return found


def learn_strata(parts: Sequence[Expression], table: Table) -> tuple[Strata, Codes]:
    factors, codes = zip(
        *(learn_factor(part, table, categorical=True) for part in parts), strict=True
    )
    combined = codes[0]
    for more in codes[1:]:
        combined = pd.factorize(combined * (more.max() + 1) + more, sort=True)[0]
    example = np.empty(combined.max() + 1, np.intp)
    example[combined] = np.arange(len(combined))
    return Strata(factors, np.column_stack([part[example] for part in codes])), combined


def learn_offsets(
    parts: Sequence[Expression], table: Table
) -> tuple[list[Factor], Float[np.ndarray, " rows"] | None]:
    columns = [as_numbers(part.label, evaluate_column(part, table)) for part in parts]
    factors = [Factor(part, by_row=part.obstacle is None) for part in parts]
    return factors, np.sum(columns, axis=0, dtype=float) if parts else None
