"""`fit_multistate`: Cox regression on the transition intensities of a Markov chain."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from jaxcox.checks import check_count
from jaxcox.core.risk import check_ties
from jaxcox.core.solver import MAX_STEPS
from jaxcox.data.design import Design, build_design, caller_scope, row_keywords
from jaxcox.data.formula import Needs, has_dot
from jaxcox.data.histories import (
    Histories,
    labelled_design,
    previous_rows,
    read_histories,
    with_terms,
)
from jaxcox.data.outcome import Surv
from jaxcox.models.account import announce, findings, is_robust, variance_note, with_matched_sets
from jaxcox.models.states.blocks import estimate_blocks, robust_block_covariance
from jaxcox.models.states.result import MultiStateFit
from jaxcox.models.states.stack import (
    Covariates,
    check_shared_columns,
    find_transition,
    label,
    lay_out,
    observed_moves,
    pairs_of,
    stack,
)


def _own_covariates(
    formula: str, data: Any, scope: Mapping[str, Any], needs: Needs, kept: np.ndarray
) -> Covariates:
    """The columns of a transition's own formula, in the rows that the main formula `kept`."""
    own, blocks = build_design(formula, data, {}, scope, needs)
    if own.strata is not None or own.offset is not None or own.cluster is not None:
        raise ValueError(
            f"`{formula}` has `strata()`, `offset()` or `cluster()`. Those apply to every "
            "transition: put them in the main formula."
        )
    if not (used := kept[own.kept]).all():
        blocks = [block[used] for block in blocks]
    return Covariates(own.encoder, blocks, own.kept[kept])


def _transition_table(design: Design, histories: Histories, censored: Any) -> pd.DataFrame:
    states, size = histories.states, len(histories.states) + 1
    cells = histories.source * size + histories.target % size
    counts = np.bincount(cells, design.counts, (size - 1) * size).reshape(-1, size).astype(int)
    ends = pd.Index([*states, "(censored)"], name="to", tupleize_cols=False)
    table = pd.DataFrame(counts, states.rename("from"), ends)
    return table.loc[counts.any(axis=1), counts.any(axis=0) | (np.arange(size) == size - 1)]


def fit_multistate(
    outcome: str | Surv,
    data: Any = None,
    *,
    id: Any = None,
    from_column: Any = None,
    censored: Any = 0,
    formulas: Mapping[tuple[Any, Any], str] | None = None,
    shared: Mapping[str, Any] | Sequence[str] | str | None = None,
    ties: str = "efron",
    weights: Any = None,
    counts: Any = None,
    strata: Any = None,
    cluster: Any = None,
    offset: Any = None,
    robust: bool | None = None,
    max_steps: int = MAX_STEPS,
) -> MultiStateFit:
    """Fit a Cox model to each observed transition, with its own baseline hazard.

    Args:
        outcome: As for `fit`, but the event is the state that a row ends in:
            `"Surv(start, stop, to) ~ age"`, or for competing risks `"Surv(time, cause) ~ age"`.
        data: A row for each subject and stay. A stay may be cut into rows that end censored.
        id: The subject of each row. By default each row is a subject.
        from_column: The state that each row is spent in. By default subjects begin in "entry"
            and are wherever their last transition led.
        censored: The label of rows that end without a transition.
        formulas: Terms that replace the formula's in some transitions, as in
            `{("ill", "dead"): "age + stage"}`; "1" means none.
        shared: Terms with one coefficient for all transitions, as in `["age"]`; or for chosen
            ones, as in `{"age": [("well", "dead"), ("ill", "dead")], "sex": "all"}`.
        ties: "efron" or "breslow".
        weights, counts, strata, cluster, offset: As for `fit`, in every transition.
        robust: Whether to report the sandwich variance, by `cluster` or else by subject. By
            default, yes.
        max_steps: The limit on the solver's steps.
    """
    check_ties(ties)
    check_count("max_steps", max_steps, 0)
    if not isinstance(formulas, Mapping | None):
        raise ValueError("`formulas` maps transitions to terms, as in {('ill', 'dead'): 'age'}.")
    keywords = row_keywords(weights, counts, strata, cluster, offset, id)
    keywords["from_column"] = from_column
    scope = caller_scope()
    design, blocks, whole = labelled_design(outcome, data, keywords, scope, censored)
    robust = is_robust(design, True if robust is None else robust)
    design = with_matched_sets(design, robust)
    histories = read_histories(design, whole)
    moves = observed_moves(histories)
    pairs = pairs_of(histories.states, moves)

    covariates = [Covariates(design.encoder, blocks, np.ones_like(design.follow_up.event))] * len(
        pairs
    )
    made: dict[str, Covariates] = {}
    for pair, terms in (formulas or {}).items():
        if not isinstance(outcome, str):
            raise ValueError("`formulas=` needs the model as a formula, not as `Surv` of arrays.")
        if not isinstance(terms, str) or "Surv(" in terms or has_dot(terms):
            raise ValueError(f"`formulas` takes terms by name, as in 'age + sex', not {terms!r}.")
        if terms not in made:
            formula = with_terms(outcome, terms.strip().removeprefix("~"))
            needs = Needs(censored=censored, events=False)
            made[terms] = _own_covariates(formula, data, scope, needs, design.kept)
        covariates[find_transition(pairs, pair, "formulas")] = made[terms]

    layout = lay_out(histories.states, moves, [own.encoder for own in covariates], shared)
    check_shared_columns(layout, covariates)
    stacked = stack(design, histories, layout, covariates, ties)
    solution = estimate_blocks(stacked.sample, stacked.blocks, int(max_steps))
    remedy = "pool it over transitions with `shared=`"
    notes = announce(design, findings(solution, stacked.design, remedy=remedy))
    cov: Any = solution.cov
    if robust and len(layout.names):
        cov = robust_block_covariance(solution, stacked.sample, stacked.blocks, stacked.design)
    loops = [f"{label(p)} changes no state, so no probability." for p in pairs if p[0] == p[1]]
    return MultiStateFit(
        ties,
        robust,
        (*notes, *loops),
        variance_note(design, robust),
        design,
        solution,
        cov,
        layout,
        stacked.centres,
        _transition_table(design, histories, censored),
        stacked,
        np.where(previous_rows(design) < 0, histories.source, -1),
    )
