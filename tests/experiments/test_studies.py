import re
import tomllib

import numpy as np
import pandas as pd
import pytest

from experiments import validation
from experiments.cohort import Effect, read_effects, simulate_cohort
from experiments.insurance import small, study
from experiments.insurance.portfolio import YEAR, hazard, simulate_portfolio
from tests.support import HERE


def read(name, output):
    config = tomllib.loads((HERE.parent / "configs" / f"{name}.toml").read_text("utf-8"))
    return config | {"output": str(output)}


def numbers(report, label):
    """Those in the last table row that begins with the label."""
    row = re.findall(rf"^\| {label} +\|(.*)", report, re.MULTILINE)[-1]
    return [float(x.replace(",", "")) for x in re.findall(r"\d[\d,.]*", row)]


def written(folder, figures):
    report = (folder / "report.md").read_text("utf-8")
    assert "**The data are simulated**" in report
    assert sorted(re.findall(r"\((\w+\.png)\)", report)) == sorted(
        path.name for path in folder.glob("*.png")
    )
    assert report.count("![") == figures
    assert "nan" not in report.split()
    return re.sub(r"(?<=[^|\n])\n(?=.)", " ", report)  # a line a paragraph


def test_cohorts_follow_the_stated_hazard():
    effect = {"lasting": -0.3, "fading": 1.5, "half_life": 0.7}
    design = {"rows": 100_000, "baseline_hazard": 0.25, "follow_up": 8, "late_entry": 0.4}
    rows = simulate_cohort(design | {"effects": {"x1": effect}}, seed=0).query("x1 == 1")
    for time in (0.2, 1, 3):
        exposure = (rows.Time.clip(time, time + 0.2) - rows.Entry.clip(time, time + 0.2)).sum()
        events = rows.Status[rows.Time.between(time, time + 0.2)].sum()
        expected = exposure * 0.25 * np.exp(Effect(**effect).at(time + 0.1))
        assert abs(events - expected) < 4 * np.sqrt(expected)
    times = np.linspace(1, 3, 1001)
    area = np.trapezoid(Effect(**effect).at(times), times)
    assert Effect(**effect).integral(1, 3) == pytest.approx(area, abs=1e-6)


def test_portfolios_follow_the_stated_hazard_and_hide_the_future(tmp_path):
    config = read("insurance", tmp_path)
    design, truth = config["portfolio"], read_effects(config["truth"])
    policies, claims, later = simulate_portfolio(design, truth, np.random.default_rng(1))
    assert max(policies.cancelled.max(), claims.filed.max()) <= pd.Timestamp(design["extract"])
    assert policies.cancelled[later].isna().all()
    rows = study.build_rows(policies, claims, design["records_from"], design["extract"], config)
    years = rows.start + np.random.default_rng(2).random(len(rows)) * (rows.stop - rows.start)
    rates = hazard(design, truth, rows, years, years - rows.claim_time / YEAR)
    rows["expected"] = rates * (rows.stop - rows.start)
    sums = rows.groupby(["discount", "claim_band"], observed=True)[["event", "expected"]].sum()
    assert np.all(abs(sums.event - sums.expected) < 4 * np.sqrt(sums.expected))


def test_the_insurance_study_recovers_its_truth(tmp_path):
    config = read("insurance", tmp_path)
    config["portfolio"]["policies"] = 900  # few enough to compile quickly
    config["truth"]["discount"]["fading"] = -3
    study.run(config)
    report = written(tmp_path, figures=4)
    assert "Its check rejects that for `discount`" in report
    assert "The spline test finds the change in `discount`" in report
    for band in ("0 to 30", "30 to 90", "90 to 180", "180 to 365", "over 365"):
        *fitted, first, last = np.log(numbers(report, f"{band} days after a claim"))
        for estimate, lower, upper in (fitted[:3], fitted[3:]):
            assert abs(estimate - (first + last) / 2) < upper - lower  # 4 standard errors
    _, lifetime, true_lifetime = numbers(report, "online, discount")
    assert lifetime == pytest.approx(true_lifetime, rel=0.15)
    assert "expected years insured" in report
    assert '`tail="constant"`' in report
    _, _, expected, happened = numbers(report, "all")
    assert abs(expected - happened) < 3 * np.sqrt(expected)


def test_the_small_variant_finds_the_fading_effect(tmp_path):
    small.run(read("insurance_small", tmp_path))
    report = written(tmp_path, figures=3)
    assert "400 rows" in report
    assert "Time, Status, x1, x2, x3, x4" in report
    assert "The spline test finds the change in `x1`" in report


def test_validation_counts_rejections_and_marks_what_is_outside(tmp_path):
    config = read("validation", tmp_path / "table.md") | {"data_sets": 4}
    config["case"] = config["case"][:1]
    config["case"][0]["effects"]["x1"] = {"lasting": -1, "fading": 3}
    validation.run(config)
    report = (tmp_path / "table.md").read_text("utf-8")
    assert re.search(r"`tv\(\)`: test rejects +\| +100.0% \(power\) \|.*\(outside\)", report)
    for estimator in (r"`tv\(\)`", "`fit_cumulative`"):
        assert np.mean(numbers(report, f"{estimator}: band covers")) > 70
