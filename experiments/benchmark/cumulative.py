"""`fit_cumulative` with its resampled tests, beside `timecox` from R's timereg."""

import subprocess
from typing import Any

import numpy as np
import pandas as pd

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.fits import make_frame
from experiments.benchmark.processes import _python
from experiments.benchmark.timing import Answer, Outcome, race

_ALONE = """
import re
from experiments.benchmark.cumulative import fit_frame, make_frame
from experiments.benchmark.timing import timed
case = {case!r}
frame = make_frame(case)
print(timed(lambda: fit_frame(frame, case))()[0])
print(1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]))
"""


def _formula(frame: pd.DataFrame) -> str:
    return f"Surv(time, event) ~ {' + '.join(frame.attrs['coef'])}"


def fit_frame(frame: pd.DataFrame, case: dict[str, Any]) -> Answer:
    """B(t) and its robust standard error at each event time."""
    options = {name: case[name] for name in ("max_time", "resamples") if name in case}
    fit = jaxcox.fit_cumulative(_formula(frame), frame, **options)
    fit.tests()
    return np.stack([fit.cumulative, np.sqrt(fit.robust_variance)])[:, 1:].reshape(2, -1)


def _has_timereg() -> bool:
    command = ["Rscript", "-e", "library(timereg)"]
    return r.installed() and not subprocess.run(command, capture_output=True).returncode


def resampled(case: dict[str, Any]) -> Outcome:
    frame = make_frame(case)
    peer = r.timed(
        {name: column.to_numpy() for name, column in frame.items()},
        f"timecox({_formula(frame)}, frame, max.time = {case['max_time']}, "
        f"n.sim = {case['resamples']})",
        "rbind(c(t(result$cum[-1, -1])), sqrt(c(t(result$robvar.cum[-1, -1]))))",
        setup=f"suppressMessages(library(timereg)); frame <- data.frame({', '.join(frame)})",
    )
    peers = {"R timecox": peer} if _has_timereg() else {}
    return race(lambda: fit_frame(frame, case), peers, case)


def large(case: dict[str, Any]) -> Outcome:
    """One call, compilation included. Peak memory counts the whole process (Linux)."""
    seconds, peak = map(float, _python(_ALONE.format(case=case)).split())
    return Outcome(seconds, result=f"peak memory {peak / 1e9:.2f} GB")
