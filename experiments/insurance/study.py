"""From an insurer's tables to effects, retention and a forecast, each beside the known truth."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import integrate

import jaxcox
from experiments.cohort import Effect, read_effects
from experiments.insurance import figures
from experiments.insurance.findings import hazard_ratios, report_constancy, report_proportional
from experiments.insurance.portfolio import TYPICAL_AGE, YEAR, Portfolio, hazard, simulate_portfolio
from experiments.writing import Page

type Config = Mapping[str, Any]
type Truth = Mapping[str, Effect]

_FOREVER = 200  # years, by which no policy is left

PROPORTIONAL = "Surv(start, stop, event) ~ discount + online + age + claim"
SPLINES = "Surv(start, stop, event) ~ tv(discount) + tv(online) + age + claim_band"
CUMULATIVE = "Surv(start, stop, event) ~ discount + online + const(age) + const(claim_band)"
POLICY_AGE = "years since the policy was bought"


def build_rows(
    policies: pd.DataFrame, claims: pd.DataFrame, begin: Any, end: Any, config: Config
) -> pd.DataFrame:
    """Follow-up between two dates, in years of the policy's age, cut by the time since a claim."""
    with warnings.catch_warnings(action="ignore", category=jaxcox.DataWarning):  # see the report
        rows = jaxcox.episodes(
            policies,
            id="policy",
            start="bought",
            end="cancelled",
            entry=begin,
            censor_at=end,
            events={"claim": claims},
        )
    rows = jaxcox.split(rows, config["analysis"]["claim_bands"], since="claim_time")
    rows[["start", "stop"]] /= YEAR
    return rows


def report_data(page: Page, portfolio: Portfolio, rows: pd.DataFrame, config: Config) -> None:
    policies, design, counts = (
        portfolio.policies,
        config["portfolio"],
        rows.attrs["report"]["claim"],
    )
    late = (policies["bought"] < pd.Timestamp(design["records_from"])).sum()
    page.say(
        "# Who cancels a policy, and when",
        "**The data are simulated**, so each estimate can be set beside the truth. A discount "
        "holds customers at first, and its effect fades as the policy ages. A claim drives them "
        "away, and its effect fades with the time since the claim.",
        "## From tables to rows",
        f"The tables hold {len(policies):,} policies and {len(portfolio.claims):,} claims, up to "
        f"{design['extract']}. Records begin on {design['records_from']}, so {late:,} older "
        f"policies enter late, at the age they had that day. `episodes` and `split` make "
        f"{len(rows):,} rows with {rows['event'].sum():,} cancellations. Claims before entry "
        f"({counts['before_start']:,}) are known from a policy's first row. Claims on its last day "
        f"({counts['last_day']:,}) come too late to explain anything, and are not used.",
    )


def report_effects(page: Page, fits: Mapping[str, Any], truth: Truth, config: Config) -> None:
    proportional, splines, cumulative = fits.values()
    cuts, summary = config["analysis"]["claim_bands"], splines.summary()
    bands = summary[summary.index.str.startswith("claim_band")]
    times = np.linspace(0, config["analysis"]["horizon"], 200)
    figure, (left, right) = figures.panels(2)
    effect = splines.effect("discount", times)
    figures.draw_spline(left, effect, truth["discount"], proportional.coef["discount"])
    figures.draw_claim(right, bands, cuts, truth["claim"], proportional.coef["claim"])
    left.set(title="A discount fades with the policy's age", xlabel=POLICY_AGE)
    right.set(title="A claim fades with the time since", xlabel="days since the latest claim")
    left.legend(frameon=False, loc="lower right")
    right.legend(frameon=False)
    page.figure(figure, "effects", "True and estimated effects")

    names = ["age", *bands.index]
    edges = np.exp(truth["claim"].at(np.array([0, *cuts, np.inf]) / YEAR))
    table = pd.DataFrame(
        {name: hazard_ratios(fits[name].summary().loc[names]) for name in ("splines", "cumulative")}
    )
    table["truth"] = [
        f"{np.exp(truth['age'].lasting):.3f}",
        *map("falls from {:.2f} to {:.2f}".format, edges[:-1], edges[1:], strict=True),
    ]
    labels = bands.index.str.removeprefix("claim_band[T.").str.removesuffix("]")
    table.index = ["a year of the customer's age", *(labels + " days after a claim")]
    page.table(table.rename_axis("hazard ratio (95% limits)"))
    page.say("The slope of a cumulative effect is the log hazard ratio, so a bend is a change.")
    figure = figures.cumulative_figure(cumulative, truth, POLICY_AGE)
    page.figure(figure, "cumulative", "True and estimated cumulative effects")


def report_retention(page: Page, fits: Mapping[str, Any], truth: Truth, config: Config) -> None:
    horizon = config["analysis"]["horizon"]
    segments = pd.DataFrame(
        {"discount": [1, 0, 1, 0], "online": [0, 0, 1, 1]},
        ["agent, discount", "agent, full price", "online, discount", "online, full price"],
    ).assign(age=TYPICAL_AGE, claim=0, claim_band="before")
    times = np.arange(48 * _FOREVER + 1) / 48
    rates = [
        hazard(config["portfolio"], truth, who, times, np.nan) for _, who in segments.iterrows()
    ]
    true = np.exp(-integrate.cumulative_trapezoid(rates, times, initial=0))
    true = pd.DataFrame(true, segments.index, times)
    expected, times = integrate.trapezoid(true, times), times[times <= horizon]
    true = true[times]
    curves = {
        name: fits[name].survival(segments, times, tail="constant")
        for name in ("proportional", "splines")
    }

    page.say(
        "## Retention and lifetime",
        f"These are for a customer who buys at {TYPICAL_AGE}, from an agent or online, and makes "
        "no claim.",
    )
    first_year = {name: curve.estimate[1.0] for name, curve in curves.items()} | {
        "truth": true[1.0]
    }
    page.table(pd.DataFrame(first_year).map("{:.1%}".format).rename_axis("kept after a year"))
    lifetime = pd.DataFrame({name: curve.rmst(horizon) for name, curve in curves.items()})
    lifetime["truth"] = integrate.trapezoid(true, times)
    page.table(lifetime.map("{:.2f}".format).rename_axis(f"years insured, of the first {horizon}"))
    whole = pd.DataFrame({name: curve.mean() for name, curve in curves.items()})
    whole["truth"] = expected
    page.table(whole.map("{:.2f}".format).rename_axis("expected years insured, in all"))
    page.say(
        "The data end with the oldest policies, so a whole lifetime needs an assumption. Here it "
        'is `tail="constant"`: from then on, policies are cancelled at the rate of the last fifth '
        "of the cancellations."
    )
    figure = figures.retention_figure(curves["splines"].estimate, true)
    page.figure(figure, "retention", "Retention by segment")


def next_years_rows(
    portfolio: Portfolio, rows: pd.DataFrame, config: Config, random: np.random.Generator
) -> pd.DataFrame:
    """The active policies for 365 days more, with new claims drawn at the rate seen so far."""
    today = pd.Timestamp(config["portfolio"]["extract"])
    active = portfolio.policies[portfolio.policies["cancelled"].isna()]
    rate = rows.attrs["report"]["claim"]["within"] / (rows["stop"] - rows["start"]).sum()
    claimants = active["policy"].repeat(random.poisson(rate, len(active)))
    days = pd.to_timedelta(random.integers(1, 366, len(claimants)), "D")
    drawn = pd.DataFrame({"policy": claimants.to_numpy(), "filed": today + days})
    claims = pd.concat([portfolio.claims, drawn])
    future = build_rows(active, claims, today, today + pd.Timedelta(days=365), config)
    return future.assign(tenure=future.groupby("policy")["start"].transform("min"))


def report_forecast(
    page: Page, fits: Mapping[str, Any], future: pd.DataFrame, left: pd.Series
) -> None:
    now = future.drop_duplicates("policy").set_index("policy")
    risks = pd.DataFrame({"policies": 1}, now.index)
    for name in ("proportional", "splines"):
        curves = fits[name].survival(
            future, 365 / YEAR, given="tenure", id="policy", tail="constant"
        )
        risks[name] = 1 - curves.estimate.iloc[:, 0]
    risks["happened"] = now.index.isin(left)
    new, days_since = now["tenure"] < 1, now["tenure"] * YEAR - now["claim_time"]
    groups = {
        "first year, discount": new & (now["discount"] == 1),
        "first year, full price": new & (now["discount"] == 0),
        "older, discount": ~new & (now["discount"] == 1),
        "older, full price": ~new & (now["discount"] == 0),
        "all": now["tenure"] >= 0,
        "all with a claim in the last 90 days": days_since <= 90,
    }
    table = pd.DataFrame({name: risks[chosen].sum() for name, chosen in groups.items()}).T
    chance = 1.96 * np.sqrt(risks["splines"] @ (1 - risks["splines"]))
    page.say(
        "## Next year's cancellations",
        f"Of {len(now):,} active policies, **{table['splines']['all']:,.0f}** are expected to be "
        f"cancelled within 365 days, by the spline model. Chance alone moves that by up to "
        f"{chance:.0f} in 19 years of 20, and the model's own error adds to it. When the "
        f"simulation ran on for that year, {len(left):,} were cancelled.",
    )
    page.table(table.map("{:,.0f}".format).rename_axis("cancellations"))
    page.say(
        "Each policy's risk starts from its present age. Its past claims recede, and new ones are "
        "drawn at the rate seen so far. The oldest policies pass the end of the data within the "
        "year, and then have the same constant tail."
    )


def run(config: dict[str, Any]) -> None:
    page, truth, design = Page(config["output"]), read_effects(config["truth"]), config["portfolio"]
    random = np.random.default_rng(config["seed"])
    portfolio = simulate_portfolio(design, truth, random)
    rows = build_rows(*portfolio[:2], design["records_from"], design["extract"], config)
    report_data(page, portfolio, rows, config)

    page.say("## The proportional model")
    page.formula(PROPORTIONAL)
    fits = {"proportional": jaxcox.fit(PROPORTIONAL, rows, id="policy")}
    report_proportional(page, fits["proportional"])

    page.say(
        "## Effects that change",
        "There are two clocks. `tv()` and the cumulative estimator let an effect vary with the "
        "policy's age. A claim fades with the time since the claim, so it enters both models as "
        "bands of that time, from `split`. The check above runs on the policy's age too. It "
        "flags `claim` only because a young policy's claims are all recent.",
    )
    page.formula(f"splines:    {SPLINES}\n    cumulative: {CUMULATIVE}")
    fits["splines"] = jaxcox.fit(SPLINES, rows, id="policy")
    horizon = config["analysis"]["horizon"]
    fits["cumulative"] = jaxcox.fit_cumulative(CUMULATIVE, rows, id="policy", max_time=horizon)
    report_constancy(page, fits["splines"], fits["cumulative"], truth)
    report_effects(page, fits, truth, config)

    report_retention(page, fits, truth, config)
    future = next_years_rows(portfolio, rows, config, random)
    report_forecast(page, fits, future, portfolio.next_year)
    print(f"The report and its figures are in {page.path.parent}.")
