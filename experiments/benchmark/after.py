"""What follows a fit: robust variance, residuals, the hazards check, concordance and curves."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

import jaxcox
from experiments.benchmark import r
from experiments.benchmark.fits import make_arrays
from experiments.benchmark.timing import Answer, Outcome, race, relative_gap, timed

NEW_ROWS = 1000


class Task(NamedTuple):
    ours: Callable[[jaxcox.CoxFit, np.ndarray, np.ndarray], Answer]  # of fit, new rows and times
    r_work: str
    r_answer: str = "result"


def _robust(fit: jaxcox.CoxFit, *_: Any) -> Answer:
    dfbeta = fit.residuals("dfbeta").to_numpy()
    return dfbeta.T @ dfbeta


def _concordance(fit: jaxcox.CoxFit, *_: Any) -> Answer:
    result = fit.concordance()
    return result.estimate, result.se


def _curves(fit: jaxcox.CoxFit, new: np.ndarray, times: np.ndarray) -> Answer:
    curves = fit.survival(new, times)
    return curves.estimate.to_numpy(), curves.lower.to_numpy()


TASKS = {
    "robust": Task(_robust, "crossprod(residuals(fit, 'dfbeta'))"),
    "score": Task(lambda fit, *_: fit.residuals("score").to_numpy(), "residuals(fit, 'score')"),
    "schoenfeld": Task(
        lambda fit, *_: np.sort(fit.residuals("schoenfeld").to_numpy()[:, 0]),
        "residuals(fit, 'schoenfeld')",
        "sort(result[, 1])",
    ),
    "check_ph": Task(
        lambda fit, *_: fit.check_ph().table["statistic"].to_numpy(),
        "cox.zph(fit, terms = FALSE)",
        "result$table[, 'chisq']",
    ),
    "concordance": Task(_concordance, "concordance(fit)", "c(coef(result), sqrt(vcov(result)))"),
    "curves": Task(
        _curves,
        f"survfit(fit, data.frame(X = I(X[1:{NEW_ROWS}, ])), censor = FALSE)",
        "rbind(t(result$surv), t(result$lower))",
    ),
}


def _work(case: Mapping[str, Any], data: Mapping[str, np.ndarray]) -> Callable[[], Answer]:
    fit = jaxcox.fit(jaxcox.Surv(data["time"], data["event"]), data["X"])
    times = np.unique(data["time"][data["event"] == 1])
    # A copy has nothing cached.
    return lambda: TASKS[case["task"]].ours(replace(fit), data["X"][:NEW_ROWS], times)


def beside_r(case: Mapping[str, Any]) -> Outcome:
    """Beside R with its model matrix kept; then alone, on ten times the rows."""
    data, task, peers = make_arrays(case), TASKS[case["task"]], {}
    if r.installed():
        setup = "fit <- coxph(Surv(time, event) ~ X, x = TRUE, timefix = FALSE)"
        peers["R"] = r.timed(data, task.r_work, task.r_answer, 2, setup)
    outcome = race(_work(case, data), peers, case, relative_gap)
    larger = _work(case, make_arrays({**case, "rows": 10 * case["rows"]}))
    growth = timed(larger, 4)()[0] / outcome.seconds
    speed = f"{outcome.peers['R'] / outcome.seconds:.1f}× as fast; " if peers else ""
    return replace(outcome, result=f"{speed}{growth:.1f}× as long at ten times the rows")
