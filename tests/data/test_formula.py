import numpy as np
import pytest

import jaxcox
from tests.data.support import design_of, with_cell
from tests.support import reference

R = reference("formulas")


@pytest.mark.parametrize("terms", R)
def test_pasted_from_r(veteran, terms):
    fit = jaxcox.fit(f"survival::Surv(time, status) ~ {terms}", veteran)
    np.testing.assert_allclose(fit.loglik, R[terms]["loglik"], rtol=1e-10)
    np.testing.assert_allclose(np.sort(fit.coef), R[terms]["coef"], rtol=1e-6)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ("I(age^2)", r"XOR.*\*\*"),
        ("I(age > 60 & karno < 50)", "brackets"),
        ("age > 60", r"I\(\)"),
        ("I(celltype %in% c('adeno'))", "isin"),
        ("frailty(celltype)", r"frailty\(\).*cluster"),
        ("frailty.gaussian(celltype)", r"frailty.gaussian\(\).*cluster"),
        ("age + (1 | celltype)", "cluster"),
        ("tt(age)", r"tv\(\)"),
        ("nonesuch(age)", r"nonesuch\(\)"),
        ("age:offset(trt)", "stand alone"),
        ("cluster(trt) + cluster(age)", "one `cluster"),
        ("strata(trt, na.group = TRUE)", "no options"),
        ("age + log(time)", r"`time` is the outcome's time.*tv\("),
        ("age + status", "outcome's event"),
        ("log(prior)", r"`log\(prior\)` is undefined or infinite in 97 rows"),
        ("cut(age, c(40, 50, 60))", "outside the breaks"),
        ("sqrt(age, karno)", "Cannot compute"),
        ("as.numeric(factor(trt))", "takes numbers"),
        ("ns(age, df=0)", "whole number"),
        ("relevel(celltype, ref='x')", "has levels 'adeno'"),
        ("is.na(age)", "dropped before"),
        ("age.fillna(0)", "dropped before"),
        ("I(celltype != 'Adeno')", "spells it 'adeno'"),
        ("celltype.isin(['large', 'adeno '])", "spells it 'adeno'"),
        ("Surv(time, status != '0') ~ age", "Leave out the quotes"),
        ("Surv(time, status, type='left') ~ age", "not supported"),
        ("Surv(time, status)", "A formula looks like"),
        ("Agee", "Did you mean 'age'"),
        ("C(age) * C(karno)", r"479 columns \(`C\(age\):C\(karno\)` alone makes 429\)"),
    ],
)
def test_refusals(veteran, model, message):
    with pytest.raises(ValueError, match=message):
        design_of(model, veteran)


def test_a_mark_for_missing_is_not_compared_as_a_value(veteran):
    data = with_cell(veteran.assign(status="dead"), "status", "n/a")
    with pytest.raises(ValueError, match=r"`status`.*'n/a'"):
        design_of("Surv(time, status == 'dead') ~ age", data)


@pytest.mark.parametrize(
    "name",
    ["a b", "a-b", "ph.ecog", "class", "âge (y)", "µ", "x~y", "it's", "log", "C", "np", "1",
     "strata(x)", "a . b", "pos_x1_x2", "<b>", "a %in% b"],
)  # fmt: skip
def test_awkward_names(veteran, name):
    data = veteran[["time", "status"]].assign(**{name: veteran.age})
    for model in (".", f"`{name}`", f'Q("{name}")'):
        assert design_of(model, data)[1].to_dict("list") == {name: veteran.age.tolist()}
    np.testing.assert_array_equal(
        design_of(f"log(`{name}`)", data)[1].squeeze(), np.log(data[name])
    )


@pytest.mark.parametrize("name", [".s", "..s", ".strata."])
def test_a_name_may_start_with_a_dot(veteran, name):
    data = veteran[["time", "status", "age"]].assign(**{name: veteran.trt})
    design, found = design_of(f". + log({name}) + I(`age`.abs()) + strata({name})", data)
    assert list(found) == ["age", f"log({name})", "I(age.abs())"]
    np.testing.assert_array_equal(design.strata, veteran.trt - 1)


def test_dot_leaves_out_columns_with_a_role(veteran):
    data = veteran.rename(columns={"karno": 0, "diagtime": "a`b"})
    model = "Surv(time, status == 1) ~ . + strata(celltype) + offset(prior / 9)"
    assert list(design_of(model, data, weights="age", cluster="trt")[1]) == ["0", "a`b"]


def test_the_callers_names(veteran):
    scope = {"pi": 60, "age": 0, "half": lambda x: x / 2}
    found = design_of("I(age > pi) + half(age)", veteran, scope)[1]
    np.testing.assert_array_equal(found.T, [veteran.age > 60, veteran.age / 2])


def test_arithmetic_is_r_s(veteran):
    found = design_of("I((age > 0) + (karno > 0)) + I(age ** 20)", veteran)[1]
    np.testing.assert_allclose(found.T, [np.full(137, 2), veteran.age**20.0])
