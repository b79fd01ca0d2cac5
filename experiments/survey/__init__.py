"""Time every feature on cohorts that nothing was tuned on, beside its fastest peer."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from experiments.benchmark import duration, machine, r
from experiments.benchmark.timing import timed
from experiments.survey.inputs import Study
from experiments.survey.tasks import TASKS
from experiments.writing import Page

_INPUTS_A_TABLE = 5

# A task runs in a copy of the R process, so that it can be stopped. NA: R refused it.
_R_CLOCK = """
clock <- function(limit, work) {
  once <- function(began = Sys.time()) {
    force(began); work(); as.double(Sys.time() - began, units = 'secs')
  }
  job <- parallel::mcparallel(if ((first <- once()) > 0.5) first else min(once(), once()))
  found <- parallel::mccollect(job, wait = FALSE, timeout = limit)
  if (is.null(found)) { tools::pskill(job$pid, tools::SIGKILL); return(Inf) }
  if (is.numeric(found[[1]])) found[[1]] else NA
}
"""


def _r_times(study: Study, limits: Mapping[str, float]) -> dict[str, float]:
    names = [name for name in limits if TASKS[name].r]
    if not r.installed() or not names:
        return {}
    columns = ", ".join(map(repr, study.frame.columns))
    setup = f"""{_R_CLOCK}
frame <- setNames(as.data.frame(table), strsplit(gsub("[' ]", "", "{columns}"), ",")[[1]])
if (is.null(frame$id)) frame$id <- seq_len(nrow(frame))
text <- "{study.formula()}"
formula <- as.formula(text)
fit <- coxph(formula, frame, init = coef, iter.max = 0, x = TRUE, timefix = FALSE); y <- fit$y
invisible(requireNamespace('glmnet', quietly = TRUE))"""
    work = ", ".join(f"clock({limits[name]}, function() {TASKS[name].r})" for name in names)
    arrays = {"table": study.frame.to_numpy(float), "X": study.X, "times": study.times}
    arrays["coef"] = study.fit.coef.to_numpy()  # spares R a fit that can take minutes
    seconds = r.timed(arrays, f"c({work})", "result", setup=setup)()[1]
    return dict(zip(names, seconds[:, 0], strict=True))


def _cell(ours: float, theirs: float, limit: float) -> str:
    if np.isnan(theirs):
        return duration(ours)
    ratio, bound = (limit / ours, ">") if np.isinf(theirs) else (theirs / ours, "")
    return f"{duration(ours)} ({bound}{ratio:.{int(ratio < 10)}f}×)"


def _survey(case: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[pd.Series, pd.Series]:
    """Each task's first time, and its warm time in words."""
    study, first, ours, warm = Study(case), {}, {}, {}
    names = [
        name
        for name, task in TASKS.items()
        if not any(part in name for part in case.get("without", ()))
        and not set(task.lacks) & set(study.frame)
        and any(part in name for part in config.get("tasks", [""]))
    ]
    for name in names:
        work = partial(TASKS[name].ours, study)
        first[name], seconds = (timed(work)()[0] for _ in range(2))
        ours[name] = (
            min(seconds, timed(work, min(int(0.4 / seconds), 15))()[0])
            if seconds < 0.4
            else seconds
        )
    limits = {name: max(config["limit"], 3 * seconds) for name, seconds in ours.items()}
    theirs = _r_times(study, limits)
    for name in names:
        fastest = theirs.get(name, np.nan)
        if fastest != np.inf:  # these cannot be stopped, and are about as slow as R
            for peer in TASKS[name].others(study).values():
                with suppress(ValueError):  # a peer may refuse the cohort
                    fastest = np.fmin(fastest, peer()[0])
        warm[name] = _cell(ours[name], fastest, limits[name])
        print(f"{case['name']}, {name}: {duration(first[name])}, then {warm[name]}", flush=True)
    return pd.Series(first), pd.Series(warm)


def run(config: dict[str, Any]) -> None:
    warnings.simplefilter("ignore")
    found = {case["name"]: _survey(case, config) for case in config["case"]}
    first, warm = (pd.DataFrame({k: v[i] for k, v in found.items()}) for i in (0, 1))
    warm = warm.reindex([name for name in TASKS if name in warm.index]).fillna("")
    page = Page(config["output"])
    page.say(machine())
    for begin in range(0, len(found), _INPUTS_A_TABLE):
        some = warm.iloc[:, begin : begin + _INPUTS_A_TABLE]
        longest = first[some.columns].max(axis=1).dropna().map(duration)
        page.table(some.assign(**{"longest first call": longest}).fillna(""))
