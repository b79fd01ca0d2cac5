"""`fit_multistate` and `fit_fine_gray` beside R's `coxph` and `finegray`."""

from typing import Any

import numpy as np
import pandas as pd

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.timing import Outcome, race

_ESTIMATES = "rbind(coef(result), sqrt(diag(result$var)))"


def _histories(case: dict[str, Any], states: int, stays: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Subjects begin in state 1 and can move to any higher one; `to` is 0 if they are censored."""
    n, p, random = case["subjects"], case["columns"], np.random.default_rng(0)
    X = random.normal(size=(n, p))
    effects = random.normal(scale=0.6 / np.sqrt(p), size=(states, p, states))
    end, parts = random.uniform(500, 3000, n), []
    subject, state, start = np.arange(n), np.zeros(n, int), np.zeros(n)
    for _ in range(stays):
        eta = np.choose(state[:, None], X[subject] @ effects)
        waits = 2000 * random.exponential(size=eta.shape) / np.exp(eta)
        waits[np.arange(states) <= state[:, None]] = np.inf
        stop = np.minimum(start + 0.01 + waits.min(axis=1), end[subject])
        to = np.where(stop < end[subject], waits.argmin(axis=1) + 1, 0)
        stop = np.ceil(stop) if case.get("days") else stop.round(3)
        parts.append({"id": subject, "start": start, "stop": stop, "state": state + 1, "to": to})
        going = (to > 0) & (to < states) & (stop + 1 < end[subject])
        subject, state, start = subject[going], to[going] - 1, stop[going]
    rows = pd.concat(map(pd.DataFrame, parts)).sort_values(["id", "start"], ignore_index=True)
    return rows, X[rows.id]


def _inputs(rows: pd.DataFrame, X: np.ndarray) -> tuple[pd.DataFrame, str, dict[str, np.ndarray]]:
    columns = pd.DataFrame(X).add_prefix("x")
    arrays = {name: rows[name].to_numpy() for name in rows} | {"X": X}
    return rows.join(columns), " + ".join(columns), arrays


_FRAME = """colnames(X) <- paste0("x", seq_len(ncol(X)) - 1)
rows <- data.frame(id, start, stop, state = factor(state), to = factor(to), X)"""


def multistate(case: dict[str, Any]) -> Outcome:
    frame, terms, arrays = _inputs(*_histories(case, case["states"], case["states"] - 1))
    formula = f"Surv(start, stop, to) ~ {terms}"

    def work() -> np.ndarray:
        fit = jaxcox.fit_multistate(formula, frame, id="id", from_column="state")
        return np.array([fit.coef, fit.se])

    call = f"coxph({formula}, rows, id = id, istate = state, ties = 'efron')"
    order = "[, result$cmap[, order(colnames(result$cmap))]]"
    peer = r.timed(arrays, call, _ESTIMATES + order, setup=_FRAME)
    return race(work, {"R coxph": peer} if r.installed() else {}, case)


def fine_gray(case: dict[str, Any]) -> Outcome:
    frame, terms, arrays = _inputs(*_histories(case, 3, 1))

    def work() -> np.ndarray:
        fit = jaxcox.fit_fine_gray(f"Surv(stop, to) ~ {terms}", frame, cause=2)
        return np.array([fit.coef, fit.se])

    call = f"""coxph(
      Surv(fgstart, fgstop, fgstatus) ~ {terms}, weights = fgwt, cluster = id,
      finegray(Surv(stop, to) ~ id + {terms}, rows, etype = "2")
    )"""
    if not case.get("peer", True):
        outcome = race(work, {}, case)
        outcome.result = "runs; R's expanded table would not fit in memory"
        return outcome
    peer = r.timed(arrays, call, _ESTIMATES, setup=_FRAME)
    return race(work, {"R finegray and coxph": peer} if r.installed() else {}, case)
