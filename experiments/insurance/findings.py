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


def _names(chosen: pd.Series) -> str:
    return " and ".join(f"`{name}`" for name in chosen.index[chosen]) or "no term"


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
        f"The model gives each term one effect for all time. Its check rejects that for "
        f"{_names(p.drop('global') < LEVEL)}, at the {LEVEL:.0%} level. For all terms together, "
        f"p {'' if p['global'] < 0.001 else '= '}{p_value(p['global'])}."
    )
    figure, (ax,) = panels(1)
    check.plot(ax=ax).set_title("Residuals over time, which are level if the effect is constant")
    page.figure(figure, "check", "The term that does worst in the check")


def report_constancy(
    page: Page, splines: Any, cumulative: Any, truth: Mapping[str, Effect]
) -> None:
    tests = cumulative.tests().iloc[1:]
    p = pd.DataFrame({"cumulative, KS": tests["ks_p"], "cumulative, CvM": tests["cvm_p"]})
    p.insert(0, "splines", splines.test_constancy()["p"])
    table = p.map(p_value).rename_axis("is it constant? p")
    table["truth"] = ["fades" if truth[name].fading else "constant" for name in p.index]
    page.table(table)
    fades = table["truth"] == "fades"
    one, other = (_verdict(p[test] < LEVEL, fades) for test in ("splines", "cumulative, CvM"))
    page.say(
        "A small p says that the effect changes. KS (Kolmogorov-Smirnov) measures the largest gap "
        "from a constant effect, and CvM (Cramér-von Mises) the gap over all time. The spline test "
        + (f"{one}, as does the CvM test." if one == other else f"{one}. The CvM test {other}.")
    )


def _verdict(found: pd.Series, real: pd.Series) -> str:
    outcomes = {
        "finds the change in {}": found & real,
        "misses the change in {}": ~found & real,
        "raises a false alarm for {}": found & ~real,
    }
    parts = [words.format(_names(terms)) for words, terms in outcomes.items() if terms.any()]
    return ", and ".join(parts) or "rightly finds no change"
