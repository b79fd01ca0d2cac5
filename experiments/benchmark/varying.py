"""Spline effects: beside `coxph` with `tt()`, and as the rows grow."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.timing import Outcome, race, timed

COLUMNS = ["a", "b", "c", "d"]
_END, _STEP = 3.0, 0.05
_SPLINES = """times <- sort(time[event == 1])
splines_in_time <- function(x, t, ...) {
  x * splines::splineDesign((-3:(DF)) / (DF - 3), (match(t, times) - 1) / (length(times) - 1),
                            outer.ok = TRUE)
}"""


def _cohort(rows: int) -> pd.DataFrame:
    """Untied times, with effects that fade, wave, stay level and drift."""
    random = np.random.default_rng(0)
    x, left = random.normal(size=(rows, 4)), random.exponential(size=rows)
    time = np.full(rows, np.inf)
    for t in np.arange(0, _END, _STEP):
        hazard = 0.6 * np.exp(x @ [np.exp(-2 * t), 0.5 * np.sin(2 * t), 0.3, -0.2 * t])
        ends = (left > 0) & (left < hazard * _STEP)
        time[ends] = t + left[ends] / hazard[ends]
        left -= hazard * _STEP
    censoring = np.minimum(random.exponential(6, rows), _END)
    frame = pd.DataFrame(x, columns=COLUMNS)
    return frame.assign(time=np.minimum(time, censoring), event=time < censoring)


def _fit(frame: pd.DataFrame, options: str) -> np.ndarray:
    terms = " + ".join(f"tv({name}, {options})" for name in COLUMNS)
    fit = jaxcox.fit(f"Surv(time, event) ~ {terms}", frame)
    return np.stack([fit.coef, fit.se])


def unpenalised(case: dict[str, Any]) -> Outcome:
    frame, df = _cohort(case["rows"]), case["df"]
    terms = " + ".join(f"tt({name})" for name in COLUMNS)
    peer = r.timed(
        {name: frame[name].to_numpy() for name in frame},
        f"coxph(Surv(time, event) ~ {terms}, tt = splines_in_time, timefix = FALSE)",
        "rbind(coef(result), sqrt(diag(vcov(result))))",
        setup=_SPLINES.replace("DF", str(df)),
    )
    peers = {"R coxph with tt()": peer} if r.installed() else {}
    return race(lambda: _fit(frame, f"df={df}, smooth=0"), peers, case)


def _alone(rows: int) -> tuple[float, float, float]:
    """The seconds of a first and a warm fit, and the process's most memory in GB."""
    frame = _cohort(rows)
    first, warm = (
        timed(lambda: _fit(frame, "smooth='reml'"), calls)()[0]
        for calls in (1, 1 + 2 * (rows < 500_000))
    )
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    return first, warm, 1024 * int(peak) / 1e9


def growth(case: dict[str, Any]) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        (_, fewer, _), (first, warm, peak) = pool.map(_alone, [case["fewer_rows"], case["rows"]])
    result = f"{warm / fewer:.1f}× the {fewer:.2f} s of {case['fewer_rows']:,} rows; {peak:.1f} GB"
    return Outcome(warm, first, result=result)
