"""How often the tests of constancy reject, and the simultaneous bands cover, a known truth."""

import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from tqdm import trange

import jaxcox
from experiments.cohort import Effect, read_effects, simulate_cohort
from experiments.writing import markdown

type Checks = dict[str, dict[str, bool]]  # by measure, then by column


def _outcome(rows: pd.DataFrame) -> str:
    return "Surv(Entry, Time, Status)" if "Entry" in rows else "Surv(Time, Status)"


def _covers(bands: pd.DataFrame, truth: np.ndarray) -> bool:
    return bool(np.all((bands["band_lower"] <= truth) & (truth <= bands["band_upper"])))


def check_splines(rows: pd.DataFrame, effects: Mapping[str, Effect], level: float) -> Checks:
    fit = jaxcox.fit(f"{_outcome(rows)} ~ {' + '.join(f'tv({x})' for x in effects)}", rows)
    assert isinstance(fit, jaxcox.VaryingFit)
    times = np.unique(rows["Time"][rows["Status"] == 1])
    return {
        "test rejects": dict(zip(effects, fit.test_constancy()["p"] <= 1 - level, strict=True)),
        "band covers": {
            name: _covers(fit.effect(name, times, level=level), effect.at(times))
            for name, effect in effects.items()
        },
    }


def check_cumulative(rows: pd.DataFrame, effects: Mapping[str, Effect], level: float) -> Checks:
    fit = jaxcox.fit_cumulative(f"{_outcome(rows)} ~ {' + '.join(effects)}", rows)
    rejects, times = fit.tests().iloc[1:] <= 1 - level, fit.cumulative.index.to_numpy()
    return {
        "KS rejects": dict(rejects["ks_p"]),
        "CvM rejects": dict(rejects["cvm_p"]),
        "band covers": {
            name: _covers(fit.bands(name, level), effect.integral(fit.min_time, times))
            for name, effect in effects.items()
        },
    }


ESTIMATORS = {"`tv()`": check_splines, "`fit_cumulative`": check_cumulative}


def measure(case: Mapping[str, Any], config: Mapping[str, Any]) -> tuple[pd.DataFrame, str]:
    """The share of data sets by measure and column, and a line on the data. No fit is left out."""
    effects, found, events = read_effects(case["effects"]), [], []
    warned: Counter[str] = Counter()
    for number in trange(config["data_sets"], desc=case["name"], disable=None, leave=False):
        rows = simulate_cohort(case, [config["seed"], number, *case["name"].encode()])
        events.append(rows["Status"].sum())
        for estimator, check in ESTIMATORS.items():
            with warnings.catch_warnings(record=True, action="always") as caught:
                checks = check(rows, effects, config["level"])
            warned[estimator] += bool(caught)
            found += [{"measure": f"{estimator}: {key}", **row} for key, row in checks.items()]
    counts = " and ".join(f"{warned[name]} of {name}" for name in ESTIMATORS)
    line = (
        f"{config['data_sets']} data sets of {case['rows']} rows and {np.mean(events):.0f} events "
        f"on average. Fits with a warning: {counts}."
    )
    return pd.DataFrame(found).groupby("measure", sort=False).mean(), line


def judge(shares: pd.DataFrame, case: Mapping[str, Any], config: Mapping[str, Any]) -> pd.DataFrame:
    """Percentages, with power named, and a figure outside its limits marked."""
    cells = shares.map("{:.1%}".format)
    for name, effect in read_effects(case["effects"]).items():
        for key, share in shares[name].items():
            low, high = (config["coverage"], 1) if key.endswith("covers") else config["size"]
            if effect.fading and key.endswith("rejects"):
                cells.loc[key, name] += " (power)"
            elif not low <= share <= high:
                cells.loc[key, name] += " (outside)"
    return cells


def run(config: dict[str, Any]) -> None:
    parts = []
    for case in config["case"]:
        shares, line = measure(case, config)
        parts.append(f"**{case['name']}.** {line}\n\n{markdown(judge(shares, case, config))}\n")
        print(parts[-1], flush=True)
    output = Path(config["output"])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join(parts), encoding="utf-8")
