"""Ways of asking that a first call might take, and calls from several threads at once."""

from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox import Surv, kaplan_meier


def test_groups_of_kaplan_meier_in_every_form(veteran):
    outcome = Surv(veteran.time, veteran.status)
    expected = kaplan_meier("Surv(time, status) ~ trt + prior", veteran).estimate.to_numpy()
    for curves in (
        kaplan_meier(outcome, by=[veteran.trt.to_numpy(), veteran.prior.to_numpy()]),
        kaplan_meier(outcome, veteran, by=["trt", "prior"], strata=["celltype", "prior"]),
        kaplan_meier("Surv(time, status) ~ prior", veteran, by=veteran.trt.rename("prior")),
        kaplan_meier("Surv(time, status) ~ trt + prior", veteran, by="trt"),
        kaplan_meier("Surv(time, ~(status == 0))", veteran, by=["trt", "prior"]),
    ):
        np.testing.assert_array_equal(curves.estimate, expected)


def test_kaplan_meier_ignores_no_grouping(veteran):
    with pytest.raises(TypeError, match="by="):
        kaplan_meier(Surv(veteran.time, veteran.status), veteran.trt)
    with pytest.raises(ValueError, match="name the columns alone"):
        kaplan_meier("Surv(time, status) ~ strata(trt)", veteran)
    with pytest.raises(ValueError, match="name the columns alone"):
        kaplan_meier("Surv(time, status)", veteran, strata="trt")
    with pytest.raises(ValueError, match="Leave out `strata`"):
        kaplan_meier("Surv(time, status) ~ prior", veteran, strata="trt", weights="age")
    with pytest.raises(ValueError, match="only by case"):
        kaplan_meier("Surv(time, status)", veteran, by=veteran.trt.map({1: "a", 2: "A"}))


def test_kaplan_meier_keeps_the_order_of_levels(veteran):
    order = ["squamous", "adeno", "smallcell", "large"]
    curves = kaplan_meier(f"Surv(time, status) ~ factor(celltype, levels={order})", veteran)
    expected = kaplan_meier("Surv(time, status) ~ celltype", veteran).estimate.loc[order]
    assert list(curves.index) == order
    np.testing.assert_array_equal(curves.estimate, expected)
    assert (curves.n, curves.n_events, curves.notes) == (137, 128, ())


def test_kaplan_meier_of_subjects_without_events(veteran):
    curves = kaplan_meier("Surv(time, status)", veteran.assign(status=0), id=veteran.index)
    assert (curves.estimate == 1).all(axis=None)


def test_one_offset_for_all_rows_and_a_list_of_terms(veteran):
    fit = jaxcox.fit("Surv(time, status) ~ karno + trt", veteran, offset=veteran.age / 100)
    np.testing.assert_allclose(fit.predict(veteran, offset=0), fit.predict() - veteran.age / 100)
    np.testing.assert_array_equal(fit.wald(["karno", "trt"]), fit.wald("karno", "trt"))


def test_calls_from_several_threads(veteran):
    formula = "Surv(time, status) ~ scale(karno) + I(age > median(age)) + celltype"
    shared = jaxcox.fit(formula, veteran)

    def study(seed):
        rows = veteran.sample(100 + seed, random_state=seed)
        fit = jaxcox.fit(formula, rows)
        parts = [fit.coef, fit.se, fit.residuals()]
        parts += [each.survival(rows, [90]).se[90] for each in (fit, shared)]
        assert not jax.config.jax_enable_x64
        return pd.concat(parts)

    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(study, range(12)))
    for seed, found in enumerate(together):
        pd.testing.assert_series_equal(found, study(seed), check_exact=True)
