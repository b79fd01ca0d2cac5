"""Many fits at once, beside a loop over a compiled fitter.

The peers' rows are sorted, rows that a replicate did not draw are left out, and their inputs are
made before the clock starts. They make the first `peer_fits` fits, and their time is scaled to all.
coxstream takes no weights, so it only screens.
"""

from collections.abc import Callable, Mapping, Sequence
from importlib.util import find_spec
from typing import Any

import numpy as np

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.fits import Arrays, make_arrays
from experiments.benchmark.processes import _python
from experiments.benchmark.timing import Answer, Outcome, Timed, estimate_gap, race, timed

_R_LOOP = """lapply(inputs, function(d)
  coxph.fit(d$X, d$y, NULL, NULL, NULL, control, d$weights, 'efron', NULL, resid = FALSE))"""
_R_INPUTS = """control <- coxph.control()
inputs <- lapply(0:{last}, function(i) {{
  part <- function(name) get0(paste0(name, i))
  list(X = part('X'), y = Surv(part('time'), part('event')), weights = part('weights'))
}})"""
_R_ANSWER = "t(sapply(result, function(f) c(tail(f$coefficients, 1), tail(diag(f$var), 1)^0.5)))"
_FRESH_BOOTSTRAP = """
import re, jaxcox
from experiments.benchmark.fits import make_arrays
data = make_arrays({case!r})
fit = jaxcox.fit(jaxcox.Surv(data["time"], data["event"]), data["X"])
fit.bootstrap({case[replicates]}, progress=False)
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def _sorted_arrays(case: Mapping[str, Any]) -> Arrays:
    data = make_arrays(case)
    order = np.lexsort((-data["event"], data["time"]))
    return {name: values[order] for name, values in data.items()}


def _loops(inputs: Sequence[Arrays], fits: int) -> dict[str, Timed]:
    """An answer is the last column's coefficient in each fit, above its standard error."""

    def rust() -> list[Any]:
        from survival._survival import coxph_fit_raw

        return [
            coxph_fit_raw(d["time"], d["event"], d["X"], weights=d.get("weights"), resid=False)
            for d in inputs
        ]

    def coxstream() -> list[Any]:
        from coxstream import CoxStream

        return [CoxStream().fit(d["time"], d["event"], d["X"]) for d in inputs]

    def scaled(loop: Timed, read: Callable[[Any], Answer]) -> Timed:
        def run() -> tuple[float, Answer]:
            seconds, found = loop()
            return seconds * fits / len(inputs), np.transpose([read(fit) for fit in found])

        return run

    peers = {}
    if r.installed():
        arrays = {f"{name}{i}": x for i, d in enumerate(inputs) for name, x in d.items()}
        loop = r.timed(arrays, _R_LOOP, _R_ANSWER, 2, _R_INPUTS.format(last=len(inputs) - 1))
        peers["R"] = scaled(loop, lambda row: row)
    if find_spec("survival"):
        peers["Rust survival"] = scaled(
            timed(rust, 2), lambda fit: (fit.coefficients[-1], np.sqrt(fit.var[-1][-1]))
        )
    if find_spec("coxstream") and "weights" not in inputs[0]:
        peers["coxstream"] = scaled(
            timed(coxstream, 2), lambda fit: (fit.coef_[-1], fit.standard_errors_[-1])
        )
    return peers


def bootstrap(case: Mapping[str, Any]) -> Outcome:
    """Our time includes drawing the weights. Peak memory counts a whole process (Linux)."""
    data, count = _sorted_arrays(case), case["peer_fits"]
    fit = jaxcox.fit(jaxcox.Surv(data["time"], data["event"]), data["X"])
    drawn = map(fit.bootstrap(count, progress=False).weights, range(count))
    inputs = [
        {k: x[w > 0] for k, x in (data | {"weights": w}).items()} for w in map(np.array, drawn)
    ]

    def ours() -> Answer:
        coef = fit.bootstrap(case["replicates"], progress=False).coef.to_numpy()[:count, -1]
        return np.stack([coef, np.full(count, fit.se.iloc[-1])])

    def gap(ours: Answer, theirs: Answer) -> float:
        return estimate_gap(ours, np.stack([theirs[0], ours[1]]))

    outcome = race(ours, _loops(inputs, case["replicates"]), case, gap)
    if case.get("memory"):
        peak = float(_python(_FRESH_BOOTSTRAP.format(case=dict(case))))
        speed = [
            f"{seconds / outcome.seconds:.1f}× as fast"
            for seconds in sorted(outcome.peers.values())
        ]
        outcome.result = "; ".join([*speed[:1], f"peak memory {peak / 1e9:.2f} GB"])
    return outcome


def screen(case: Mapping[str, Any]) -> Outcome:
    """Candidates are genotypes: 0, 1 or 2 copies of alleles whose frequencies differ."""
    data, count, random = _sorted_arrays(case), case["peer_fits"], np.random.default_rng(3)
    frequencies = random.uniform(0.05, 0.5, case["candidates"])
    candidates = random.binomial(2, frequencies, (case["rows"], len(frequencies))).astype(float)
    inputs = [data | {"X": np.column_stack([data["X"], x])} for x in candidates.T[:count]]

    def ours() -> Answer:
        outcome = jaxcox.Surv(data["time"], data["event"])
        table = jaxcox.screen(outcome, data["X"], candidates, progress=False)
        return table[["coef", "se"]].to_numpy()[:count].T

    return race(ours, _loops(inputs, case["candidates"]), case)
