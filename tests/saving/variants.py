"""A small model with each option and kind of term, and the answers that its file must give."""

import json

import numpy as np
import pandas as pd

import jaxcox
from tests.saving.examples import cohort

KNOTS = [-0.5, 0.5]
TIMES = [0.2, 0.5, 0.8]
CUTS = [0, *TIMES]


def doubled(x):
    return 2 * x


FUNCTIONS = {"doubled": doubled}


def frame():
    rows = cohort(120)
    number = rows.id
    return rows.assign(
        start=rows.time * (number % 4) / 5,
        site=number % 12,
        w=0.5 + number % 3,
        k=1 + number % 2,
        flag=number % 5 < 2,
        grade=pd.Categorical.from_codes(number // 2 % 3, ["low", "mid", "high"], ordered=True),
        joined=pd.Timestamp("2020-01-01") + pd.to_timedelta(number * 7 % 365, "D"),
        wait=pd.to_timedelta(number * 11 % 30, "D"),
        state=np.where(number % 4, "well", "ill"),
        **{"odd name": rows.x1 * rows.x2},
    )


def _fit(terms, model=jaxcox.fit, outcome="time, event", **options):
    return lambda rows: model(f"Surv({outcome}) ~ {terms}", rows, **options)


def _states(terms, **options):
    return _fit(terms, jaxcox.fit_multistate, "time, cause", **options)


ROWS = {"weights": "w", "counts": "k", "cluster": "site"}
LATE = {"outcome": "start, time, event", "id": "id"}
MODELS = {
    "no_terms": _fit("1"),
    "factors": _fit("C(arm, contr.treatment('b')) + grade + flag + factor(k)"),
    "contrasts": _fit("C(arm, Sum) + C(grade, Poly)"),
    "interactions": _fit("x1 * arm + x2:strata(stratum)"),
    "bases": _fit("bs(x1, df=4) + poly(x2, 2)"),
    "knots": _fit("ns(x1, knots=KNOTS) + center(x2)"),
    "arithmetic": _fit("I(x1**2) + log(w) + np.abs(x2) + I(x1 - x1.mean()) + `odd name`"),
    "dates": _fit("wait + I(joined.dt.month) + I(arm.isin(['a', 'b']))"),
    "function": _fit("doubled(x1) + offset(x2 / 2)"),
    "aliased": _fit("x1 + I(2 * x1) + x2"),
    "breslow": _fit("x1 + strata(stratum, arm)", ties="breslow", **LATE),
    "exact": _fit("x1 + x2", ties="exact"),
    "weighted": _fit("x1 + x2", **ROWS),
    "model_based": _fit("x1 + x2", robust=False, **ROWS),
    "arrays": lambda rows: jaxcox.fit(jaxcox.Surv(rows.time, rows.event), rows[["x1", "x2"]]),
    "ridge_terms": _fit("x1 + arm", penalty=jaxcox.Ridge(2.0, ["arm"], standardise=True)),
    "smooth_df": _fit("pspline(x1, df=3, size=6) + x2 + strata(stratum)", **ROWS),
    "varying_log": _fit("tv(x1, df=4, time='log', smooth=1.0, order=1) + arm", **ROWS, **LATE),
    "varying_factor": _fit("tv(arm, cuts=[0.3]) + x1 + strata(stratum)"),
    "cumulative_rows": _fit("x1 + const(x2)", jaxcox.fit_cumulative, max_time=1, **LATE),
    "path_mixed": lambda rows: jaxcox.fit_path(
        "Surv(time, event) ~ x1 + arm + strata(stratum)", rows, l1_ratio=0.5, weights="w"
    ).at(0.02),
    "discrete_cloglog": _fit("x1 + arm", jaxcox.fit_discrete, cuts=CUTS, link="cloglog", **ROWS),
    "discrete_ridge": _fit(
        "x1 + offset(x2)", jaxcox.fit_discrete, cuts=CUTS, penalty=jaxcox.Ridge(1)
    ),
    "states_shared": _states("x1 + x2 + strata(stratum)", shared=["x1"], **ROWS),
    "states_formulas": _states("x1", formulas={("entry", 2): "arm"}, robust=False),
    "states_from": _states("1", from_column="state", id="id"),
    "fine_gray_rows": _fit(
        "x1 + strata(stratum)", jaxcox.fit_fine_gray, "start, time, cause", cause=2, id="id", **ROWS
    ),
    "kaplan_meier_rows": _fit("arm + flag", jaxcox.kaplan_meier, times=0.3, **ROWS, **LATE),
}


def answers(model, with_rows):
    new, kind, found = frame().head(4), type(model).__name__, {}
    if hasattr(model, "se") and kind != "PathFit":
        found["se"] = model.se
    if hasattr(model, "coef"):
        found["coef"] = model.coef
    if kind == "CumulativeFit":
        found["curves"] = model.cumulative
    elif kind == "KaplanMeier":
        found["curves"] = model.estimate
    elif kind == "MultiStateFit":
        found["curves"] = model.state_probabilities(new, TIMES).estimate
    else:
        curves = model.incidence if kind == "FineGrayFit" else model.survival
        found["curves"] = curves(new, TIMES).estimate
        found["baseline"] = model.baseline().cumulative_hazard
        if with_rows and not getattr(model, "robust", True):
            found["errors"] = curves(new, TIMES).se
    if with_rows and kind in ("CoxFit", "SmoothFit", "FineGrayFit", "DiscreteFit", "PathFit"):
        found["fitted"] = model.predict()
    return {name: np.asarray(values, float) for name, values in found.items()}


def write(folder):
    folder.mkdir()
    expected = {}
    for name, make in MODELS.items():
        model = make(frame())
        model.save(folder / f"{name}.jaxcox")
        model.save(folder / f"{name}_with_data.jaxcox", include_data=True)
        expected[name] = {what: x.tolist() for what, x in answers(model, with_rows=True).items()}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")
