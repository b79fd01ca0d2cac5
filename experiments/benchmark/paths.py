"""A lasso path on one grid of 100 values, and its cross-validation. Ties are Breslow's."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.fits import Arrays
from experiments.benchmark.timing import Answer, Outcome, Timed, race, timed

ROUNDING = 1e-9  # by which an objective of about 5 may exceed a peer's

_GLMNET = "X, y, family = 'cox', lambda = lambdas, cox.ties = 'breslow'"
_GLMNET_SETUP = "suppressMessages(library(glmnet)); y <- Surv(time, event)"
_ADELIE = """
import sys, time, adelie, numpy as np
data = dict(np.load(sys.argv[1]))
X, best = np.asfortranarray(data["X"]), np.inf
for threads in (1, 2):
    began = time.perf_counter()
    outcome = np.zeros(len(X)), data["time"], data["event"].astype(float)
    state = adelie.grpnet(
        X, adelie.glm.cox(*outcome, tie_method="breslow"), lmda_path=data["lambdas"],
        intercept=False, early_exit=False, progress_bar=False, n_threads=threads,
    )
    best = min(best, time.perf_counter() - began)
np.savez(sys.argv[1], seconds=best, coef=state.betas.toarray())
"""


def _fit(data: Arrays, **options: Any) -> Any:
    outcome = jaxcox.Surv(data["time"], data["event"])
    return jaxcox.fit_path(outcome, data["X"], ties="breslow", progress=False, **options)


def make_data(case: Mapping[str, Any]) -> Arrays:
    """Equally correlated columns, of which 20 matter. They come standardised, as adelie needs."""
    p, seed = case["columns"], case.get("seed", 0)
    random, coef = np.random.default_rng(seed), np.zeros(p)
    coef[random.choice(p, 20, replace=False)] = random.normal(scale=0.3, size=20)
    frame = jaxcox.simulate(case["rows"], coef, correlation=case["correlation"], seed=seed + 1)
    X = np.ascontiguousarray(frame[list(frame.attrs["coef"])])
    data = {"X": (X - X.mean(axis=0)) / X.std(axis=0)}
    data |= {name: frame[name].to_numpy() for name in ("time", "event")}
    largest = _fit(data, n_lambdas=1).lambdas[0]
    return data | {"lambdas": largest * np.geomspace(1, case["ratio"], 100)}


def objectives(data: Arrays, coef: np.ndarray) -> np.ndarray:
    risk = jaxcox.risk_sets(data["time"], data["event"], ties="breslow")
    with jax.enable_x64(True):
        losses = [float(jaxcox.neg_log_partial_likelihood(eta, risk)) for eta in coef @ data["X"].T]
    return np.array(losses) / risk.rows + data["lambdas"][: len(coef)] * np.abs(coef).sum(axis=1)


def _coxnet(data: Arrays) -> Answer:
    from sksurv.linear_model import CoxnetSurvivalAnalysis
    from sksurv.util import Surv

    model = CoxnetSurvivalAnalysis(alphas=data["lambdas"], l1_ratio=1.0)
    return model.fit(data["X"], Surv.from_arrays(data["event"] == 1, data["time"])).coef_.T


def _adelie(python: str, data: Arrays) -> Timed:
    """In a process of its own, since adelie needs NumPy 1. It gets its better thread count."""

    def run() -> tuple[float, Answer]:
        with tempfile.TemporaryDirectory() as folder:
            path = str(Path(folder, "data.npz"))
            np.savez(path, allow_pickle=False, **data)
            subprocess.run([python, "-c", _ADELIE, path], check=True)
            with np.load(path) as found:
                return float(found["seconds"]), found["coef"]

    return run


def path_peers(data: Arrays) -> dict[str, Timed]:
    peers = {}
    if r.has_package("glmnet"):
        peers["glmnet"] = r.timed(
            data, f"glmnet({_GLMNET})", "t(as.matrix(result$beta))", 1, _GLMNET_SETUP
        )
    if find_spec("sksurv"):
        peers["scikit-survival"] = timed(lambda: _coxnet(data))
    if python := os.environ.get("ADELIE_PYTHON", sys.executable if find_spec("adelie") else ""):
        peers["adelie"] = _adelie(python, data)
    return peers


def lasso(case: Mapping[str, Any]) -> Outcome:
    """The gap is the most by which jaxcox's objective exceeds a peer's at any lambda."""
    data = make_data(case)

    def gap(ours: Answer, theirs: Answer) -> float:
        if len(ours) < len(theirs):
            return np.inf
        excess = np.max(objectives(data, ours[: len(theirs)]) - objectives(data, theirs))
        return float(max(excess, 0)) if excess <= ROUNDING else np.inf

    def ours() -> Answer:
        return _fit(data, lambdas=data["lambdas"]).coef.to_numpy()

    return race(ours, path_peers(data), case, gap)


def cross_validation(case: Mapping[str, Any]) -> Outcome:
    """The gap is the largest relative difference between the curves, on the same folds."""
    data = make_data(case)
    data["fold"] = np.arange(case["rows"]) % 10 + 1
    peers = {}
    if r.has_package("glmnet"):
        work = f"cv.glmnet({_GLMNET}, foldid = fold)"
        peers["cv.glmnet"] = r.timed(data, work, "result$cvm", 1, _GLMNET_SETUP)

    def ours() -> Answer:
        return _fit(data, lambdas=data["lambdas"], cv=data["fold"]).cv["deviance"].to_numpy()

    def gap(ours: Answer, theirs: Answer) -> float:
        return float(np.max(np.abs(ours[: len(theirs)] / theirs.ravel() - 1)))

    return race(ours, peers, case, gap)
