"""`episodes` and `split` beside R's `tmerge` and `survSplit`."""

import warnings
from typing import Any

import numpy as np
import pandas as pd

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.timing import Outcome, race

CUTS = [365, 730, 1095]
_SUBJECTS = "subjects <- data.frame(id, end, status)"
_TMERGE = """{
  rows <- tmerge(subjects, subjects, id = id, death = event(end, status))
  rows <- tmerge(rows, claims, id = id, claim = tdc(day), n = cumtdc(day), at = tdc(day, day))
  tmerge(rows, prices, id = id, price = tdc(day, price))
}"""


def _subjects(n: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    end, status = random.integers(1, 2000, n), random.integers(2, size=n)
    return {"id": random.permutation(n), "end": end, "status": status}


def _gap(ours: np.ndarray, theirs: np.ndarray) -> float:
    """The largest difference between the columns' sums."""
    return float(np.abs(ours - theirs.ravel()).max())


def merge(case: dict[str, Any]) -> Outcome:
    n, random = case["subjects"], np.random.default_rng(1)
    subjects = _subjects(n)
    records = random.integers([n, 2000, n, 2000, 100], size=(n, 5))
    claims = pd.DataFrame(records[:, :2], columns=["id", "day"])
    prices = pd.DataFrame(records[:, 2:], columns=["id", "day", "price"])
    roles: dict[str, Any] = {"id": "id", "start": 0, "end": "end", "event": "status", "date": "day"}

    def work() -> np.ndarray:
        with warnings.catch_warnings(action="ignore", category=jaxcox.DataWarning):
            rows = jaxcox.episodes(subjects, **roles, events={"claim": claims}, values=prices)
        return rows.drop(columns="id").sum().to_numpy()

    setup = f"""{_SUBJECTS}
    claims <- data.frame(id = records[, 1], day = records[, 2])
    prices <- data.frame(id = records[, 3], day = records[, 4], price = records[, 5])"""
    sums = "colSums(result[-(1:3)], na.rm = TRUE)"
    peer = r.timed(subjects | {"records": records}, _TMERGE, sums, setup=setup)
    return race(work, {"R tmerge": peer} if r.installed() else {}, case, _gap)


def split(case: dict[str, Any]) -> Outcome:
    subjects = _subjects(case["subjects"])

    def work() -> np.ndarray:
        rows = jaxcox.split(subjects, CUTS, start=0, stop="end", event="status")
        return rows[["start", "end", "status"]].sum().to_numpy()

    call = f"survSplit(Surv(end, status) ~ id, subjects, cut = c{tuple(CUTS)}, episode = 'band')"
    sums = "colSums(result[c('tstart', 'end', 'status')])"
    peer = r.timed(subjects, call, sums, setup=_SUBJECTS)
    return race(work, {"R survSplit": peer} if r.installed() else {}, case, _gap)
