"""A default file names no subject and holds no column, but keeps ordinary settings."""

import numpy as np
import pytest

import jaxcox
from tests.saving.examples import TIMES, cohort
from tests.saving.test_files import content

ROW = np.arange(200)
DATA = cohort().assign(
    pid=[f"patient {row}" for row in ROW],
    pair=[f"patient {row // 2}" for row in ROW],
    family=[f"patient {row // 4}" for row in ROW],
    region=[f"region {row % 50}" for row in ROW],
    number=ROW + 777_000,
)
SCORES = dict(zip(DATA.pid, DATA.x2, strict=True)) | {"spare": 0.0}
CHOSEN, NUMBERS = DATA.pid[:3].tolist(), DATA.number[:10].to_numpy()
COLUMN = np.sort(np.append(DATA.x2, 0))
RISKS = {f"region {k}": np.sin(k) for k in range(50)}
KNOTS, LEVELS = np.sort(DATA.x2)[[50, 100, 150]], list(RISKS)[:25]


@pytest.mark.parametrize(
    ("term", "named"),
    [
        ("pid.map(SCORES)", "SCORES"),
        ("family.map(SCORES) + cluster(family)", "SCORES"),
        ("pid.isin(CHOSEN)", "CHOSEN"),
        ("number.isin(NUMBERS)", "NUMBERS"),
        ("np.interp(x2, COLUMN, COLUMN)", "COLUMN"),
        ("np.interp(x1, COLUMN, COLUMN)", "COLUMN"),
        ("family.map(x2.groupby(family).mean())", "x2.groupby"),
    ],
)
def test_labels_and_columns_are_known_by_their_content(tmp_path, term, named):
    jaxcox.fit(f"Surv(time, event) ~ {term}", DATA[:190]).save(tmp_path / "all", include_data=True)
    with pytest.raises(ValueError, match=f"needs `{named}.*include_data=True"):
        jaxcox.load(tmp_path / "all").save(tmp_path / "model")


def test_ordinary_settings_are_saved(tmp_path):
    terms = "region.map(RISKS) + region.isin(LEVELS) + ns(x2, knots=KNOTS)"
    fit = jaxcox.fit(f"Surv(time, event) ~ {terms} + arm.map(x1.groupby(arm).mean())", DATA)
    fit.save(tmp_path / "model")
    assert jaxcox.load(tmp_path / "model").predict(DATA).equals(fit.predict(DATA))
    assert DATA.x2.to_numpy()[:2].tobytes() not in content(tmp_path / "model")


def test_a_multi_state_model_predicts_without_its_matched_sets(tmp_path):
    fit = jaxcox.fit_multistate("Surv(time, cause) ~ x1 + strata(pair)", DATA, censored=0)
    fit.save(tmp_path / "model")
    assert b"patient" not in content(tmp_path / "model")
    loaded = jaxcox.load(tmp_path / "model")
    assert loaded.predict(DATA).equals(fit.predict(DATA))
    with pytest.raises(ValueError, match="include_data=True"):
        loaded.state_probabilities(DATA[:2], TIMES)


@pytest.mark.parametrize("terms", ["strata(pair)", "strata(site) + cluster(site)"])
def test_strata_that_are_subjects_or_clusters_lose_their_labels(tmp_path, terms):
    data = DATA.assign(site=[f"patient {row // 25}" for row in ROW])
    fit = jaxcox.fit(f"Surv(time, event) ~ x1 + {terms}", data)
    fit.save(tmp_path / "model")
    assert b"patient" not in content(tmp_path / "model")
    loaded = jaxcox.load(tmp_path / "model")
    assert str(loaded) == str(fit)
    assert loaded.predict(data).equals(fit.predict(data))
    with pytest.raises(ValueError, match="include_data=True"):
        loaded.survival(data[:2], TIMES)
    fit.save(tmp_path / "model", include_data=True)
    assert b"patient" in content(tmp_path / "model")
