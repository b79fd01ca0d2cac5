"""The training loss beside PyTorch's, and `fit_discrete` beside a GLM on the expanded table."""

import json
import re
import sys
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import jax
import numpy as np

import jaxcox
from experiments.benchmark.processes import _python
from experiments.benchmark.timing import AGREEMENT, Outcome, Timed, estimate_gap, race, timed


def _batch(case: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    frame = jaxcox.simulate(case["rows"], [1.0], distinct_times=case.get("distinct_times"))
    ranks = jaxcox.rank_times(frame["time"])
    return frame["x1"].to_numpy(np.float32), ranks, frame["event"].to_numpy(bool)


def _torch(loss: Callable[..., Any], batch: tuple[np.ndarray, ...], calls: int) -> Timed:
    import torch

    eta, time, event = map(torch.tensor, batch)
    eta, time = eta.requires_grad_(), time.float()

    def work() -> Any:
        return torch.autograd.grad(loss(eta, time, event), eta)[0]

    def run() -> tuple[float, Any]:
        with warnings.catch_warnings(action="ignore"):  # torchsurv warns of ties
            return timed(work, calls)()

    return run


def _gradient_gap(ours: Any, theirs: Any) -> float:
    ours, theirs = (np.asarray(gradient, float) for gradient in (ours, theirs))
    return float(np.linalg.norm(ours - theirs) / np.linalg.norm(ours))


def loss(case: dict[str, Any]) -> Outcome:
    """Times and events are arguments of the compiled step, so each call sorts them."""
    batch, peers = _batch(case), {}
    if find_spec("torchsurv"):
        from torchsurv.loss.cox import neg_partial_log_likelihood as theirs

        peers["torchsurv"] = _torch(
            lambda eta, time, event: theirs(eta, event, time, reduction="sum"), batch, case["calls"]
        )
    step = jax.jit(jax.value_and_grad(lambda *batch: jaxcox.cox_loss(*batch, reduction="sum")))
    arguments = jax.device_put(batch)
    return race(lambda: step(*arguments)[1].block_until_ready(), peers, case, _gradient_gap)


def prepared_loss(case: dict[str, Any]) -> Outcome:
    """pycox ignores ties, so on tied times its answer is another one, and is not compared."""
    batch, peers = _batch(case), {}
    events = np.float32(batch[2].sum())
    step = jax.jit(
        jax.value_and_grad(lambda eta, risk: jaxcox.neg_log_partial_likelihood(eta, risk) / events)
    )
    arguments = jax.device_put((batch[0], jaxcox.risk_sets(*batch[1:], compact=case["compact"])))
    if find_spec("pycox"):
        from pycox.models.loss import cox_ph_loss

        peers["pycox"] = _torch(cox_ph_loss, batch, case["calls"])
    tied = "distinct_times" in case
    gap = (lambda *_: 0.0) if tied else _gradient_gap
    outcome = race(lambda: step(*arguments)[1].block_until_ready(), peers, case, gap)
    outcome.gap = None if tied else outcome.gap
    return outcome


def _measure_discrete(name: str, case: dict[str, Any]) -> dict[str, Any]:
    """One contender's times, answer and peak memory, which counts the whole process (Linux)."""
    frame = jaxcox.simulate(case["subjects"], np.resize([0.3, -0.3], case["columns"]))
    names = list(frame.attrs["coef"])
    formula = f"Surv(time, event) ~ {' + '.join(names)}"
    cuts = np.linspace(0, frame["time"].quantile(0.9), case["intervals"] + 1)

    def ours() -> list[list[float]]:
        fit: Any = jaxcox.fit_discrete(formula, frame, cuts=cuts)
        return [fit.coef.tolist(), fit.se.tolist()]

    def theirs() -> list[list[float]]:
        fit = api.GLM(event, table, api.families.Binomial(), var_weights=weights).fit()
        return [fit.params[: len(names)].tolist(), fit.bse[: len(names)].tolist()]

    if name == "jaxcox":
        (first, _), (best, answer) = timed(ours)(), timed(ours, case["calls"])()
    else:
        from statsmodels import api

        table = jaxcox.person_period(formula, frame, cuts=cuts, dummies=True)
        weights = table.pop("weights").to_numpy()
        event, table = table["event"].to_numpy(), table.loc[:, names[0] :].to_numpy(float)
        first, answer = best, _ = timed(theirs)()
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return {"first": first, "best": best, "answer": answer, "bytes": 1024 * int(peak)}


def discrete(case: dict[str, Any]) -> Outcome:
    """Each contender has a process of its own. The peer's time leaves out making its table."""

    def measure(name: str) -> dict[str, Any]:
        code = "from experiments.benchmark.neural import report; report()"
        return json.loads(_python(code, name, json.dumps(case)))

    ours = measure("jaxcox")
    if not find_spec("statsmodels"):
        return Outcome(ours["best"], ours["first"])
    theirs = measure("statsmodels")
    if not (gap := estimate_gap(ours["answer"], theirs["answer"])) < AGREEMENT:
        raise SystemExit(f"{case['name']}: statsmodels differs from jaxcox by {gap:.1e}.")
    result = f"{theirs['best'] / ours['best']:.0f}× as fast; peak memory "
    result += f"{ours['bytes'] / 1e9:.2f} GB against {theirs['bytes'] / 1e9:.2f} GB"
    return Outcome(ours["best"], ours["first"], {"statsmodels": theirs["best"]}, gap, result)


def report() -> None:
    print(json.dumps(_measure_discrete(sys.argv[1], json.loads(sys.argv[2]))))
