"""The study's three models on one small table, with a row a customer."""

from typing import Any

import numpy as np

import jaxcox
from experiments.cohort import read_effects, simulate_cohort
from experiments.insurance.figures import cumulative_figure, draw_spline, panels
from experiments.insurance.findings import report_constancy, report_proportional
from experiments.writing import Page


def run(config: dict[str, Any]) -> None:
    page, truth = Page(config["output"]), read_effects(config["cohort"]["effects"])
    rows = simulate_cohort(config["cohort"], config["seed"])
    page.say(
        "# Changing effects in a small table",
        f"**The data are simulated**, so the truth is known. The table has {len(rows)} rows with "
        f"{rows['Status'].sum()} cancellations, and the columns {', '.join(rows)}.",
        "## The proportional model",
    )
    plain = f"Surv(Time, Status) ~ {' + '.join(truth)}"
    proportional = jaxcox.fit(plain, rows)
    page.formula(plain)
    report_proportional(page, proportional)

    page.say("## Effects that change")
    varying = f"Surv(Time, Status) ~ {' + '.join(f'tv({name})' for name in truth)}"
    splines, cumulative = jaxcox.fit(varying, rows), jaxcox.fit_cumulative(plain, rows)
    assert isinstance(splines, jaxcox.VaryingFit)
    page.formula(varying)
    report_constancy(page, splines, cumulative, truth)
    page.say(
        "One table of this size settles little. Each test raises a false alarm for one constant "
        "effect in 20, and can miss a real change. `configs/validation.toml` measures both."
    )

    times = np.linspace(0, cumulative.max_time, 200)
    figure, axes = panels(len(truth))
    for (name, effect), ax in zip(truth.items(), axes, strict=True):
        draw_spline(ax, splines.effect(name, times), effect, proportional.coef[name])
        ax.set(title=name, xlabel="time")
    axes[0].legend(frameon=False, fontsize="small")
    page.figure(figure, "effects", "True and estimated effects")
    figure = cumulative_figure(cumulative, truth, "time")
    page.figure(figure, "cumulative", "True and estimated cumulative effects")
    print(f"The report and its figures are in {page.path.parent}.")
