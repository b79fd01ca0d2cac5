"""A simulated insurer's tables of policies and of claims."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from experiments.cohort import Effect

YEAR = 365.25
TYPICAL_AGE = 45


class Portfolio(NamedTuple):
    policies: pd.DataFrame
    claims: pd.DataFrame
    next_year: pd.Series  # the policies cancelled in the 365 days after the extract


def hazard(
    design: Mapping[str, Any], truth: Mapping[str, Effect], who: Any, years: Any, since: Any
) -> Any:
    """Cancellations a year, at a policy's age and at a time since a claim (NaN for none)."""
    log_ratio = (
        truth["baseline"].at(years)
        + truth["discount"].at(years) * who["discount"]
        + truth["online"].at(years) * who["online"]
        + truth["age"].at(years) * (who["age"] - TYPICAL_AGE)
        + np.nan_to_num(truth["claim"].at(since))
    )
    return design["cancellations_a_year"] * np.exp(log_ratio)


def simulate_portfolio(
    design: Mapping[str, Any], truth: Mapping[str, Effect], random: np.random.Generator
) -> Portfolio:
    first, records, extract = (
        pd.Timestamp(design[name]) for name in ("first_sale", "records_from", "extract")
    )
    n = design["policies"]
    sold = np.sort(random.integers((extract - first).days, size=n))
    bought = first + pd.to_timedelta(sold, "D")
    who = {
        "discount": (random.random(n) < design["discount_share"]).astype(int),
        "online": (random.random(n) < design["online_share"]).astype(int),
        "age": random.integers(20, 71, n),
    }

    # Thinning: each proposed time is a claim, a cancellation or nothing, by their shares of a rate
    # that the two together never exceed.
    ends = ((extract - bought).days.to_numpy() + 365) / YEAR
    reach = sum(abs(effect.fading) for effect in truth.values()) + abs(truth["claim"].lasting)
    rate = design["claims_a_year"] + hazard(design, truth, who, np.inf, np.nan) * np.exp(reach)
    years, claimed, left = np.zeros(n), np.full(n, np.nan), np.zeros(n, bool)
    claims = []
    while (active := ~left & (years < ends)).any():
        years = years + active * random.exponential(1 / rate)
        draw = np.where(active & (years < ends), rate * random.random(n), np.inf)
        claiming = draw < design["claims_a_year"]
        draw -= design["claims_a_year"]
        left |= ~claiming & (draw < hazard(design, truth, who, years, years - claimed))
        claimed = np.where(claiming, years, claimed)
        claims.append(pd.Series(years[claiming], np.flatnonzero(claiming)))

    def date(policy: Any, years: Any) -> Any:
        return bought[policy] + pd.to_timedelta(np.ceil(years * YEAR), "D")

    cancelled = date(np.arange(n), years).where(left)
    policies = pd.DataFrame(
        {"policy": np.arange(n), "bought": bought, "cancelled": cancelled} | who
    )
    policies = policies[~(cancelled <= records)]
    later = policies["cancelled"] > extract
    policies.loc[later, "cancelled"] = pd.NaT

    times = pd.concat(claims).sort_index(kind="stable")
    filed = pd.DataFrame({"policy": times.index, "filed": date(times.index, times.to_numpy())})
    filed = filed[filed["policy"].isin(policies["policy"]) & (filed["filed"] <= extract)]
    return Portfolio(policies, filed, policies["policy"][later])
