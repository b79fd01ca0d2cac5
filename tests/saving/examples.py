"""A small model of each kind, and what it must still give after loading."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression

import jaxcox

TIMES = [0.2, 0.6, 1.0]
CUTS = [0, *TIMES]
PLAIN = "Surv(time, event) ~ x1 + x2"


def cohort(n=200):
    frame = jaxcox.simulate(n, distinct_times=20, strata=2)
    rows = np.arange(n)
    return frame.assign(
        arm=np.array(["a", "b", "c"])[rows % 3], cause=frame.event * (1 + rows % 2), id=rows
    )


NEW = pd.DataFrame({"x1": [-1.0, 0.5], "x2": [0.3, 2.0], "arm": ["c", "a"], "stratum": [0, 1]})


def own_module():
    return eqx.nn.Linear(2, "scalar", key=jax.random.key(1))


def _network(frame, **options):
    return jaxcox.neural.fit_network(PLAIN, frame, epochs=2, progress=False, **options)


def _path(frame):
    return jaxcox.fit_path(PLAIN, frame, lambdas=[0.1, 0.03, 0.01], cv=3, progress=False)


MODELS = {
    "cox": lambda f: jaxcox.fit(
        "Surv(time, event) ~ ns(x1, df=2) + scale(x2) + arm + strata(stratum)", f, cluster="id"
    ),
    "ridge": lambda f: jaxcox.fit(PLAIN, f, penalty=jaxcox.Ridge(2.0)),
    "firth": lambda f: jaxcox.fit(PLAIN, f, penalty=jaxcox.Firth()),
    "smooth": lambda f: jaxcox.fit("Surv(time, event) ~ pspline(x1, size=6) + x2", f),
    "varying": lambda f: jaxcox.fit("Surv(time, event) ~ tv(x1, df=5) + tv(x2, cuts=[0.3])", f),
    "cumulative": lambda f: jaxcox.fit_cumulative(
        "Surv(time, event) ~ x1 + const(x2)", f, max_time=1
    ),
    "path": _path,
    "path_fit": lambda f: _path(f).at("best"),
    "network": _network,
    "own_network": lambda f: _network(f, model=own_module()),
    "discrete": lambda f: jaxcox.fit_discrete(PLAIN, f, cuts=CUTS),
    "classifier": lambda f: jaxcox.fit_discrete(
        PLAIN, f, cuts=CUTS, classifier=LogisticRegression(tol=1e-12), partial=False
    ),
    "multi_state": lambda f: jaxcox.fit_multistate("Surv(time, cause) ~ x1 + x2", f),
    "aalen_johansen": lambda f: jaxcox.fit_multistate("Surv(time, cause) ~ 1", f),
    "fine_gray": lambda f: jaxcox.fit_fine_gray("Surv(time, cause) ~ x1 + x2", f),
    "kaplan_meier": lambda f: jaxcox.kaplan_meier("Surv(time, event) ~ arm", f, times=TIMES),
}


def load(name, path, classifier=None):
    if name == "classifier":
        return jaxcox.load(path, classifier=classifier or MODELS[name](cohort()).classifier)
    return jaxcox.load(path, model=own_module() if name == "own_network" else None)


def predictions(name, model):
    """Point predictions, which need no rows."""
    if name == "cumulative":
        return model.cumulative.to_numpy()
    if name == "kaplan_meier":
        return model.estimate.to_numpy()
    if name == "fine_gray":
        return model.incidence(NEW, TIMES).estimate.to_numpy()
    if name in ("multi_state", "aalen_johansen"):
        return model.state_probabilities(NEW, TIMES).estimate
    model = model.at("best") if name == "path" else model
    return model.survival(NEW, TIMES).estimate.to_numpy()


def from_rows(name, model):
    """Something that needs the rows; None for a kind that has no such thing."""
    if name == "cumulative":
        return model.bands("x1").to_numpy()
    if name == "kaplan_meier":
        return model.at_risk().to_numpy()
    if name == "classifier":
        return None
    if name in ("multi_state", "aalen_johansen", "fine_gray"):
        return model.residuals().to_numpy()
    if name in ("path", "path_fit", "network", "own_network"):
        return (model.at(0.02) if name == "path" else model).predict().to_numpy()
    return model.survival(NEW, TIMES).se.to_numpy()
