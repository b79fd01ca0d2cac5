"""Each feature as a call on a study, with R's counterpart where it has one."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxcox
from experiments.benchmark.fits import fit_arrays, python_peers
from experiments.benchmark.timing import Timed, timed
from experiments.survey.inputs import Study
from jaxcox import metrics

_loss = jax.jit(jax.value_and_grad(jaxcox.cox_loss))


class Task(NamedTuple):
    ours: Callable[[Study], Any]
    r: str = ""  # with `frame`, `formula`, `fit`, `X`, `y` and `times` in sight
    lacks: tuple[str, ...] = ()  # columns of the cohorts to which it does not apply
    others: Callable[[Study], Mapping[str, Timed]] = lambda _: {}  # peers in Python


def _of_fit(method: Callable[[Any, Study], Any], r: str = "") -> Task:
    return Task(lambda s: method(replace(s.fit), s), r)  # a copy has nothing cached


def _fit(study: Study, first: str = "x1", **options: Any) -> Any:
    return jaxcox.fit(study.formula(first), study.frame, id=study.id, **options)


def _traceable(call: Callable[[Study, Any], Any]) -> Callable[[Study], Any]:
    """A call in float64, on compact risk sets that are built each time."""

    def work(s: Study) -> Any:
        options: dict[str, Any] = {name: s.arrays.get(name) for name in ("start", "strata")}
        risk = jaxcox.risk_sets(s.arrays["time"], s.arrays["event"], **options, compact=True)
        with jax.enable_x64(True):
            return jax.block_until_ready(call(s, risk))

    return work


def _gradient(s: Study) -> Any:
    options = {name: s.arrays.get(name) for name in ("start", "strata")}
    return jax.block_until_ready(_loss(s.score, s.arrays["time"], s.arrays["event"], **options))


def _estimator(s: Study) -> Any:
    return jaxcox.sklearn.CoxRegressor().fit(s.X, s.surv).predict(s.X)


def _save_and_load(fit: Any, _: Study) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(path := Path(folder, "model"))
        return jaxcox.load(path)


def _states(s: Study) -> Any:
    return jaxcox.fit_multistate(s.formula(event="cause"), s.frame, id=s.id, censored=0)


def _fitters(s: Study) -> Mapping[str, Timed]:
    return python_peers(s.arrays, 2)


def _scikit(metric: str, predictions: str) -> Callable[[Study], Mapping[str, Timed]]:
    def peers(s: Study) -> Mapping[str, Timed]:
        if "start" in s.frame or not find_spec("sksurv"):
            return {}
        function = getattr(import_module("sksurv.metrics"), metric)
        y = np.rec.fromarrays([s.frame["event"] == 1, s.frame["time"].astype(float)])
        return {"scikit-survival": timed(lambda: function(y, y, getattr(s, predictions), s.times))}

    return peers


_BARE = "NULL, NULL, coxph.control(), NULL, 'efron', NULL, resid = FALSE)"
_FITTER = f"(if (ncol(y) == 3) agreg.fit else coxph.fit)(X, y, frame$pair, {_BARE}"
_CAUSES = "as.formula(sub('event)', 'factor(cause))', text, fixed = TRUE))"

TASKS = {
    "`fit`, formula": Task(_fit, "coxph(formula, frame)"),
    "`fit`, arrays": Task(lambda s: fit_arrays(s.arrays), _FITTER, others=_fitters),
    "`solve`": Task(_traceable(lambda s, risk: jaxcox.solve(s.X, risk)), _FITTER, others=_fitters),
    "`baseline_hazard`": Task(
        _traceable(lambda s, risk: jaxcox.baseline_hazard(s.score, risk, s.times)), "basehaz(fit)"
    ),
    "`concordance_index`": Task(
        _traceable(lambda s, risk: jaxcox.concordance_index(s.score, risk)),
        # With strata or (start, stop] rows, R crashes unless it finds the standard error too.
        "concordancefit(y, fit$linear.predictors, frame$pair, "
        "std.err = ncol(y) == 3 || !is.null(frame$pair))",
    ),
    "`cox_loss` and gradient": Task(_gradient),
    "`CoxRegressor`": Task(_estimator, lacks=("pair",)),
    "robust fit": Task(
        lambda s: _fit(s, robust=True), "coxph(formula, frame, id = id, robust = TRUE)"
    ),
    "exact ties": Task(lambda s: _fit(s, ties="exact"), "coxph(formula, frame, ties = 'exact')"),
    "Ridge": Task(lambda s: _fit(s, penalty=jaxcox.Ridge(1.0))),
    "Firth": Task(lambda s: _fit(s, penalty=jaxcox.Firth())),
    "printed summary": _of_fit(lambda fit, _: str(fit)),
    "`predict`": _of_fit(lambda fit, s: fit.predict(s.frame), "predict(fit, frame)"),
    "`baseline`": _of_fit(lambda fit, _: fit.baseline(), "basehaz(fit)"),
    "`survival`, 100 rows": _of_fit(
        lambda fit, s: fit.survival(s.frame[:100], s.times).lower,
        "summary(survfit(fit, frame[1:100, ]), times, extend = TRUE)",
    ),
    "`quantile` and `rmst`": _of_fit(
        lambda fit, s: [(c := fit.survival(s.frame[:100], 0)).quantile(), c.rmst(s.times[-1])],
        "summary(survfit(fit, frame[1:100, ]), 0, rmean = max(times))",
    ),
    "`standardise`": _of_fit(lambda fit, s: fit.standardise(s.frame[:10_000], s.times).se),
    "deviance residuals": _of_fit(lambda f, _: f.residuals("deviance"), "resid(fit, 'deviance')"),
    "dfbeta residuals": _of_fit(lambda f, _: f.residuals("dfbeta"), "resid(fit, 'dfbeta')"),
    "Schoenfeld residuals": _of_fit(
        lambda fit, _: fit.residuals("scaled_schoenfeld"), "resid(fit, 'scaledsch')"
    ),
    "`check_ph`": _of_fit(lambda fit, _: fit.check_ph(), "cox.zph(fit)"),
    "`concordance`": _of_fit(lambda fit, _: fit.concordance(), "concordance(fit)"),
    "`anova`": _of_fit(lambda fit, _: jaxcox.anova(fit), "anova(fit)"),
    "profile interval": _of_fit(lambda fit, _: fit.profile_interval("x1")),
    "`bootstrap`, 20": _of_fit(lambda fit, _: fit.bootstrap(20, progress=False)),
    "`save` and `load`": _of_fit(
        _save_and_load, "{saveRDS(fit, file <- tempfile()); readRDS(file)}"
    ),
    "`kaplan_meier`, log-rank": Task(
        lambda s: str(jaxcox.kaplan_meier(s.outcome(), s.frame, "half")),
        "list(survfit(y ~ frame$half), if (ncol(y) == 2) survdiff(y ~ frame$half))",
    ),
    "`brier`": Task(
        lambda s: metrics.brier(s.surv, s.survival, s.times),
        others=_scikit("brier_score", "survival"),
    ),
    "`auc`": Task(
        lambda s: metrics.auc(s.surv, s.score, s.times),
        others=_scikit("cumulative_dynamic_auc", "score"),
    ),
    "`calibration`": Task(lambda s: metrics.calibration(s.surv, s.survival[:, 0], s.times[0])),
    "`screen`, 20": Task(
        lambda s: jaxcox.screen(
            s.formula(),
            s.frame,
            np.random.default_rng(0).random((len(s.frame), 20)),
            id=s.id,
            progress=False,
        )
    ),
    "`fit_path`": Task(
        lambda s: jaxcox.fit_path(s.formula(), s.frame, progress=False),
        "glmnet::glmnet(X, if (is.null(frame$pair)) y else glmnet::stratifySurv(y, frame$pair), "
        "'cox', cox.ties = 'efron')",
    ),
    "`tv()`": Task(lambda s: _fit(s, "tv(x1, df=5)")),
    "`pspline()`": Task(
        lambda s: _fit(s, "pspline(x1, df=4)"),
        "coxph(update(formula, ~ . - x1 + pspline(x1, df = 4)), frame)",
    ),
    "`fit_cumulative`": Task(
        lambda s: jaxcox.fit_cumulative(f"{s.outcome()} ~ x1", s.frame, id=s.id, resamples=100),
        lacks=("pair",),
    ),
    "`fit_discrete`": Task(
        lambda s: jaxcox.fit_discrete(s.formula(), s.frame, cuts=[0, *s.times], id=s.id),
        lacks=("pair",),
    ),
    "`person_period`": Task(
        lambda s: jaxcox.person_period(s.formula(), s.frame, cuts=[0, *s.times], id=s.id),
        "survSplit(formula, frame, cut = times)",
        lacks=("pair",),
    ),
    "`fit_network`, 2 epochs": Task(
        lambda s: jaxcox.neural.fit_network(s.formula(), s.frame, id=s.id, epochs=2, progress=False)
    ),
    "multi-state fit": Task(_states, f"coxph({_CAUSES}, frame, id = id, ties = 'efron')"),
    "state probabilities": Task(
        lambda s: _states(s).state_probabilities(s.frame[:10], s.times),
        f"survfit(coxph({_CAUSES}, frame, id = id, ties = 'efron'), frame[1:10, ])",
    ),
    "`fit_fine_gray`": Task(
        lambda s: jaxcox.fit_fine_gray(s.formula(event="cause"), s.frame, id=s.id)
    ),
}
