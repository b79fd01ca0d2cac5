"""How often the limits of a robust fit's figures hold the truth, and its tests reject it.

Each subject's hazard is exp(EFFECT * treated + x / 2), whatever ties it to the others.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from tqdm import trange

import jaxcox

type Design = Mapping[str, Any]

EFFECT = 0.5
TIME = 0.5
SHARE = 0.6  # of the events that have the first cause
TERMS = "treated + x"
NEW = {"treated": [1], "x": [0.0]}
RATE = float(np.exp(EFFECT))  # the hazard of NEW


def draw(design: Design, random: np.random.Generator) -> pd.DataFrame:
    """Clusters share their treatment and some luck. Weights undo a treatment's uneven chance."""
    sizes = np.resize(design["sizes"], design["clusters"])
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    n, correlation = len(cluster), design.get("correlation", 0)
    treated, weight = (random.permutation(len(sizes)) % 2)[cluster], np.ones(n)
    if design.get("weighted"):
        chance = special.expit(random.normal(size=n) - 1.5)
        treated = (random.random(n) < chance).astype(int)
        weight = 1 / np.where(treated, chance, 1 - chance)
    x, shared, own, censoring = random.normal(size=(4, n))
    luck = np.sqrt(correlation) * shared[cluster] + np.sqrt(1 - correlation) * own
    unit_time = -special.log_ndtr(luck) / np.exp(EFFECT * treated + x / 2)
    end = np.minimum(-special.log_ndtr(censoring) / 0.3, 2)
    rows = pd.DataFrame({"cluster": cluster, "weight": weight, "treated": treated, "x": x})
    rows["time"], rows["event"] = np.minimum(unit_time, end), unit_time < end
    rows["cause"] = rows["event"] * np.where(random.random(n) < SHARE, 1, 2)
    # For Fine and Gray's model, the first cause's subdistribution hazard is the one above, up to 1.
    other = np.where(unit_time < 1, unit_time, random.exponential(size=n))
    rows["first"], rows["first_cause"] = (
        np.minimum(other, end),
        (other < end) * (1 + (unit_time >= 1)),
    )
    return rows


def _marginal_survival() -> float:
    """Of treated subjects at TIME, over a standard normal x."""
    x, weights = np.polynomial.hermite_e.hermegauss(40)
    return float(np.average(np.exp(-TIME * RATE * np.exp(x / 2)), weights=weights))


def outcomes(rows: pd.DataFrame, design: Design, replicates: int, seed: int) -> dict[str, bool]:
    """For each figure, whether its limits cover or its test rejects."""
    options: dict[str, Any] = (
        {"weights": "weight"} if design.get("weighted") else {"cluster": "cluster"}
    )
    formula, marginal = f"Surv(time, event) ~ {TERMS}", _marginal_survival()
    fit = jaxcox.fit(formula, rows, **options)
    survival = np.exp(-RATE * TIME)

    def covers(limits: Any, truth: float, at: Any = 0) -> bool:
        return bool(np.ravel(limits.lower)[at] <= truth <= np.ravel(limits.upper)[at])

    def other(model: Callable[..., Any], formula: str, **more: Any) -> Any:
        return model(formula, rows, **options, **more)

    curves = fit.survival(NEW, [TIME])
    incidence = other(jaxcox.fit_fine_gray, f"Surv(first, first_cause) ~ {TERMS}").incidence(
        NEW, [TIME]
    )
    firth = other(jaxcox.fit, formula, penalty=jaxcox.Firth()).profile_interval("treated")
    standardised = fit.standardise(rows, [TIME], at={"treated": 1})
    product_limit = other(jaxcox.kaplan_meier, "Surv(time, event) ~ treated", times=[TIME])
    check = fit.check_ph().table["p"]
    smooth = (
        other(jaxcox.fit, "Surv(time, event) ~ treated + pspline(x, df=3)").check_ph().table["p"]
    )
    median = curves.quantile_interval().fillna({"upper": np.inf})
    found = {
        "hazard ratio covers": covers(fit.summary(), RATE),
        "Firth's hazard ratio covers": covers(firth, RATE),
        "baseline covers": covers(fit.survival({"treated": [0], "x": [0]}, [TIME]), np.exp(-TIME)),
        "curve covers": covers(curves, survival),
        "curve, given survival, covers": covers(fit.survival(NEW, [TIME], given=0.2), survival),
        "median covers": covers(median, np.log(2) / RATE),
        "restricted mean covers": covers(curves.rmst_interval(1), -np.expm1(-RATE) / RATE),
        "standardised curve covers": covers(standardised, marginal),
        "Kaplan-Meier curve covers": covers(product_limit, marginal, 1),
        "incidence covers": covers(incidence, 1 - survival),
        "`check_ph` rejects": check["treated"] < 0.05,
        "`check_ph`, global, rejects": check["global"] < 0.05,
        "`check_ph` of a `pspline` rejects": smooth.iloc[1] < 0.05,
    }
    if replicates:
        boot = fit.bootstrap(replicates, seed=seed, progress=False)
        found["bootstrap coefficient covers"] = covers(boot.interval(), EFFECT)
        states = other(jaxcox.fit_multistate, f"Surv(time, cause) ~ {TERMS}").state_probabilities(
            NEW, [TIME], bootstrap=replicates, seed=seed, progress=False
        )
        found["state probability covers"] = covers(states, SHARE * (1 - survival), 1)
    return found


def coverage(config: Mapping[str, Any]) -> pd.DataFrame:
    """The share of data sets, by figure and design. A limit that is NaN does not cover."""
    columns = {}
    for number, design in enumerate(config["design"]):
        random, found = np.random.default_rng([config["seed"], number]), []
        for seed in trange(config["data_sets"], desc=design["name"], disable=None, leave=False):
            replicates = config["replicates"] if seed < config["bootstrapped"] else 0
            with warnings.catch_warnings(action="ignore"):
                found.append(outcomes(draw(design, random), design, replicates, seed))
        columns[design["name"]] = pd.DataFrame(found, dtype=float).mean()
    return pd.DataFrame(columns)
