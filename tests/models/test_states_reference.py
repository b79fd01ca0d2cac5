"""Multi-state and Fine-Gray fits against R's stored numbers."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jaxcox
from tests.models.histories import causes, fit_stays, mgus, myeloid, prothr
from tests.support import assert_close, reference

R = reference("states")
TERMS = "age + sex + mspike"


def r_order(fit, case):
    """The position of each of R's coefficients among ours."""
    ours = {tuple(map(str, pair)): t for t, pair in enumerate(fit.by_transition.index)}
    assert len(ours) == len(case["transitions"])
    order = {}
    for (source, target), places in zip(case["transitions"], case["places"], strict=True):
        own = fit._layout.places[ours[source.replace("(s0)", "entry"), target]]
        order |= dict(zip(filter(None, places), own, strict=True))
    return [order[place] for place in sorted(order)]


def check_estimates(fit, case, order=slice(None)):
    assert_close(fit.coef.iloc[order], case["coef"])
    assert_close(fit.se.iloc[order], case["se"])
    assert_close(np.sqrt(np.diag(fit.naive_cov))[order], case["naive_se"])
    assert_close([fit.loglik_null, fit.loglik], case["loglik"])
    assert_close(fit.tests().statistic[["score", "wald"]], [case["score"], case["wald"]])


def in_r_order(found, states):
    labels = [str(state).replace("entry", "(s0)") for state in found.states]
    return found.estimate[..., [labels.index(state) for state in states]]


FITS = {
    "mgus": lambda ties: fit_stays(TERMS, mgus(), ties=ties),
    "myeloid": lambda ties: fit_stays("trt + sex", myeloid(), ties=ties),
    "prothr": lambda ties: fit_stays("treat", prothr(), 0, ties=ties),
    "causes": lambda ties: jaxcox.fit_multistate(
        f"Surv(time, cause) ~ {TERMS}", causes(), ties=ties
    ),
}


@pytest.mark.parametrize(
    ("name", "ties"),
    [*((name, "breslow") for name in FITS), ("mgus", "efron"), ("prothr", "efron")],
)
def test_fits_and_probabilities(name, ties):
    fit, case = FITS[name](ties), R[f"{name}_{ties}"]
    check_estimates(fit, case, r_order(fit, case))
    if ties == "breslow":
        initial = 2 if name == "prothr" else None
        found = fit.state_probabilities(case["new"], case["times"], initial=initial)
        assert_close(in_r_order(found, case["states"]), case["probabilities"])


def test_probabilities_from_a_later_time():
    case, initial = R["mgus_later"], {"mgus": 0.25, "pcm": 0.75}
    fit = FITS["mgus"]("breslow")
    found = fit.state_probabilities(case["new"], case["times"], start=24, initial=initial)
    assert_close(found.estimate, case["probabilities"])


def test_efron_s_jumps_and_the_hazards_check():
    fit = FITS["mgus"]("efron")
    found = fit.state_probabilities({"age": 80, "sex": "M", "mspike": 2.5}, 120)
    assert_close(found.estimate[0, 0], R["mgus_efron_curves"])
    assert_close(replace(fit, robust=False).check_ph().table.statistic, R["mgus_efron"]["zph"])


def test_shared_terms_own_formulas_and_weights():
    deaths = [("mgus", "dead"), ("pcm", "dead")]
    options = {"formulas": {("mgus", "pcm"): "age + mspike"}, "shared": {"sex": deaths}}
    fit = fit_stays("age + sex", mgus(), weights="w", ties="breslow", **options)
    check_estimates(fit, R["mgus_shared"], r_order(fit, R["mgus_shared"]))
    pooled = fit.coef["mgus, pcm", "dead", "sex[T.M]"]
    assert fit.by_transition.loc[deaths, "sex[T.M]"].tolist() == [pooled, pooled]


def test_strata():
    fit, case = fit_stays("age + strata(sex)", mgus(), ties="breslow"), R["mgus_strata"]
    check_estimates(fit, case, r_order(fit, case))
    found = fit.state_probabilities(pd.DataFrame({"age": 70, "sex": ["M", "F"]}), case["times"])
    assert_close(found.estimate[0], case["men"])


def test_aalen_johansen_and_expected_times():
    case = R["aalen_johansen"]
    found = fit_stays("1", mgus(), weights="w").state_probabilities(times=case["times"])
    assert_close(found.estimate[0], case["probabilities"])
    assert_close(found.expected_time.estimate[0, -1], case["expected"])


def pieces():
    d = causes().query("id <= 1000")
    cut = d[(d.late < 48) & (d.time > 48)]
    later = cut.assign(late=48, mspike=cut.mspike + cut.id % 3)
    return pd.concat([d.drop(cut.index), cut.assign(time=48, cause=0), later])


@pytest.mark.parametrize(
    ("name", "formula", "rows", "options"),
    [
        ("", f"Surv(time, cause) ~ {TERMS}", causes, {}),
        ("_death", f"Surv(time, cause) ~ {TERMS}", causes, {"cause": 2}),
        ("_strata", "Surv(time, cause) ~ age + mspike + strata(sex)", causes, {}),
        ("_late", f"Surv(late, time, cause) ~ {TERMS}", causes, {"id": "id"}),
        ("_pieces", f"Surv(late, time, cause) ~ {TERMS}", pieces, {"id": "id"}),
    ],
)
def test_fine_gray(name, formula, rows, options):
    fit, case = jaxcox.fit_fine_gray(formula, rows(), **options), R[f"fine_gray{name}"]
    check_estimates(fit, case)
    plain = jaxcox.fit_fine_gray(formula, rows(), **options, robust=False)
    if "new" in case:
        found = fit.incidence(case["new"], case["times"])
        assert_close(found.estimate, case["incidence"])
        # R's errors are the robust ones for the coefficients, and model-based for the baseline.
        mixed = replace(plain, _cov=fit._cov).incidence(case["new"], case["times"])
        assert_close(mixed.se, case["incidence_se"])
    if not name:
        assert_close(plain.check_ph("identity").table.statistic, case["zph"])
