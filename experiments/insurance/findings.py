"""The parts of the report that the study and its small variant share."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from experiments.cohort import Effect
from experiments.insurance.figures import panels
from experiments.writing import Page

LEVEL = 0.05


def p_value(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"{p:.3f}"


def rejected(p: pd.Series) -> str:
    return " and ".join(f"`{name}`" for name in p.index[p < LEVEL]) or "no term"


def hazard_ratios(summary: pd.DataFrame) -> pd.Series:
    return summary.apply("{0.hazard_ratio:.3f} ({0.lower:.3f} to {0.upper:.3f})".format, axis=1)


def report_proportional(page: Page, fit: Any) -> None:
    check = fit.check_ph()
    p = check.table["p"]
    columns = {
        "hazard ratio (95% limits)": hazard_ratios(fit.summary()),
        "check, p": p.map(p_value),
    }
    page.table(pd.DataFrame(columns, fit.coef.index))
    page.say(
        f"The model gives each term one effect for all time. Its check finds that to be false for "
        f"{rejected(p.drop('global'))}, at the {LEVEL:.0%} level. For all terms together, "
        f"p {'' if p['global'] < 0.001 else '= '}{p_value(p['global'])}."
    )
    figure, (ax,) = panels(1)
    check.plot(ax=ax)
    page.figure(figure, "check", "The term that does worst in the check")


def report_constancy(
    page: Page, splines: Any, cumulative: Any, truth: Mapping[str, Effect]
) -> None:
    tests = cumulative.tests().iloc[1:]
    p = pd.DataFrame({"cumulative, KS": tests["ks_p"], "cumulative, CvM": tests["cvm_p"]})
    p.insert(0, "splines", splines.test_constancy()["p"].to_numpy())
    table = p.map(p_value).rename_axis("is it constant? p")
    table["truth"] = ["fades" if truth[name].fading else "constant" for name in p.index]
    page.table(table)
    page.say(
        f"The splines find a changing effect for {rejected(p['splines'])}, and the cumulative "
        f"estimator's Cramér-von Mises test for {rejected(tests['cvm_p'])}."
    )
