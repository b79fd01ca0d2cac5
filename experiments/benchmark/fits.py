"""One Cox fit, from unsorted rows to coefficients and standard errors."""

from collections.abc import Mapping
from importlib.util import find_spec
from typing import Any

import jax
import numpy as np
import pandas as pd

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.timing import Answer, Outcome, Timed, race, timed

type Arrays = dict[str, np.ndarray]


def make_frame(case: Mapping[str, Any]) -> pd.DataFrame:
    """Correlated normal covariates; with `mixed`, a third are skewed and a third are 0/1."""
    p, seed = case["columns"], case.get("seed", 0)
    frame = jaxcox.simulate(
        case["rows"],
        np.random.default_rng(seed).normal(size=p) / np.sqrt(p),
        correlation=0.2,
        strata=case.get("strata", 1),
        late_entry=case.get("late_entry", False),
        distinct_times=case.get("distinct_times"),
        seed=seed + 1,
    )
    if case.get("mixed"):
        for name in list(frame.attrs["coef"])[1::3]:
            frame[name] = np.exp(frame[name] / 2)
        for name in list(frame.attrs["coef"])[2::3]:
            frame[name] = (frame[name] > 1).astype(float)
    return frame


def make_arrays(case: Mapping[str, Any]) -> Arrays:
    frame = make_frame(case)
    data = {
        "X": np.ascontiguousarray(frame[list(frame.attrs["coef"])]),
        "time": frame["time"].to_numpy(),
        "event": frame["event"].to_numpy(np.int32),
    }
    if "start" in frame:
        data["start"] = frame["start"].to_numpy()
    if "stratum" in frame:
        data["strata"] = frame["stratum"].to_numpy(np.int32)
    if case.get("weights"):
        data["weights"] = np.random.default_rng(2).uniform(0.5, 2, len(frame))
    return data


def fit_arrays(data: Arrays) -> Answer:
    outcome = jaxcox.Surv(data["time"], data["event"], start=data.get("start"))
    options = {name: data.get(name) for name in ("strata", "weights")}
    # The peers' bare fitters give model-based standard errors too.
    fit = jaxcox.fit(
        outcome, data["X"], strata=options["strata"], weights=options["weights"], robust=False
    )
    return fit.coef.to_numpy(), fit.se.to_numpy()


def _rust(data: Arrays) -> Answer:
    from survival._survival import coxph_fit_raw

    options: dict[str, Any] = {
        "entry": data.get("start"),
        "strata": data.get("strata"),
        "weights": data.get("weights"),
    }
    fit = coxph_fit_raw(data["time"], data["event"], data["X"], **options, resid=False)
    return fit.coefficients, np.sqrt(np.diag(fit.var))


def _coxstream(data: Arrays) -> Answer:
    from coxstream import CoxStream

    fit = CoxStream().fit(data["time"], data["event"], data["X"])
    return fit.coef_, fit.standard_errors_


def _r_fit(data: Arrays, calls: int) -> Timed:
    fitter, outcome = ("agreg.fit", "start, time") if "start" in data else ("coxph.fit", "time")
    strata, weights = (name if name in data else "NULL" for name in ("strata", "weights"))
    work = f"{fitter}(X, y, {strata}, NULL, NULL, control, {weights}, 'efron', NULL, resid = FALSE)"
    setup = f"y <- Surv({outcome}, event); control <- coxph.control()"
    return r.timed(data, work, "rbind(result$coefficients, sqrt(diag(result$var)))", calls, setup)


def _compiled_peers(data: Arrays, calls: int) -> dict[str, Timed]:
    return python_peers(data, calls) | ({"R": _r_fit(data, calls)} if r.installed() else {})


def python_peers(data: Arrays, calls: int) -> dict[str, Timed]:
    peers = {}
    if find_spec("survival"):
        peers["Rust survival"] = timed(lambda: _rust(data), calls)
    if find_spec("coxstream") and set(data) == {"X", "time", "event"}:
        peers["coxstream"] = timed(lambda: _coxstream(data), calls)
    return peers


def arrays(case: Mapping[str, Any]) -> Outcome:
    data = make_arrays(case)
    return race(lambda: fit_arrays(data), _compiled_peers(data, case.get("calls", 1)), case)


def compiled_solve(case: Mapping[str, Any]) -> Outcome:
    """With the risk sets built beforehand, or, with `traced`, sorted inside the compiled call."""
    data = make_arrays(case)

    @jax.jit
    def estimates(X: jax.Array, outcome: Any) -> jax.Array:
        solution = jaxcox.solve(X, jaxcox.risk_sets(*outcome) if case.get("traced") else outcome)
        return jax.numpy.stack([solution.coef, jax.numpy.sqrt(solution.cov.diagonal())])

    with jax.enable_x64(True):
        outcome = data["time"], data["event"]
        inputs = jax.device_put(
            (data["X"], outcome if case.get("traced") else jaxcox.risk_sets(*outcome))
        )
        peers = _compiled_peers(data, case["calls"])
        return race(lambda: np.asarray(estimates(*inputs)), peers, case)


def formula(case: Mapping[str, Any]) -> Outcome:
    frame = make_frame(case)
    names = list(frame.attrs["coef"])
    terms = " + ".join(names)

    def ours() -> Answer:
        fit = jaxcox.fit(f"Surv(time, event) ~ {terms}", frame)
        return fit.coef.to_numpy(), fit.se.to_numpy()

    def lifelines() -> Answer:
        from lifelines import CoxPHFitter

        fit = CoxPHFitter().fit(frame, "time", "event", formula=terms)
        return fit.params_[names].to_numpy(), fit.standard_errors_[names].to_numpy()

    peers = {"lifelines": timed(lifelines, case.get("calls", 1))} if find_spec("lifelines") else {}
    return race(ours, peers, case)
