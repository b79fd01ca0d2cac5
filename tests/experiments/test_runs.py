"""The coverage study and the device run, at small sizes."""

import tomllib

import jax
import pytest

from experiments import coverage, device, robust_coverage
from experiments.benchmark import fits
from experiments.benchmark.timing import Outcome
from tests.support import HERE


def config(name):
    return tomllib.loads((HERE.parent / "configs" / f"{name}.toml").read_text("utf-8"))


def test_only_wald_intervals_ignore_clusters():
    small = config("coverage") | {"data_sets": 100, "replicates": 39, "rows": 120}
    table = coverage.coverage(small)
    assert not table.failed.any()
    assert table.coverage.idxmin() == ("50 clusters of 4", "Wald")
    assert table.coverage.drop(table.coverage.idxmin()).min() > 0.85
    assert len(coverage.draw(table, small).axes) == 2


def test_the_device_run_names_the_device_and_reports_a_failure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr(fits, "arrays", lambda case: Outcome(0.5, peers={"peer": 2.0}))
    (tmp_path / "test_it.py").write_text("def test_it():\n    assert False\n")
    small = {"tests": ["test_it.py"], "case": [{"name": "a fit", "kind": "fits.arrays"}]}
    with pytest.raises(SystemExit):
        device.run(config("device") | small)
    (table,) = (path.read_text("utf-8") for path in (tmp_path / "results").iterdir())
    assert jax.devices()[0].device_kind in table.splitlines()[0]
    assert "Tests FAILED: 1 failed" in table
    assert "4.0× as fast" in table


def test_the_robust_study_scores_every_figure():
    small = config("coverage") | {"data_sets": 3, "bootstrapped": 0}
    table = robust_coverage.coverage(small | {"design": small["design"][1:2]}).iloc[:, 0]
    assert table.filter(like="covers").mean() > 0.7
    assert table.filter(like="rejects").mean() < 0.4
