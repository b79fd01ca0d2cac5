import time

import numpy as np
import pandas as pd
import pytest

import jaxcox
from jaxcox.data.design import build_design
from jaxcox.data.formula import Needs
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
        ("I(age + 9**9**9)", "thousands of digits"),
        ("bs(age, degree=101)", "`degree` may be at most 100"),
        ("(age + trt)^karno", "positive integer"),
        ("2:age", "`2` uses no column"),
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


def test_powers_and_products_expand_in_r_s_order(veteran):
    found = design_of("(trt + age + prior)^50 - age:prior + karno / (1 + age)", veteran)[1]
    assert " ".join(found) == "trt age prior karno trt:age trt:prior karno:age trt:age:prior"


def joined(symbol, count, form="v{}"):
    return symbol.join(form.format(j) for j in range(count))


@pytest.mark.parametrize(
    ("terms", "needs"),
    [
        (joined("*", 25), Needs()),
        (joined("*", 25), Needs(wide=True)),
        (joined("*", 13), Needs()),
        (f"({joined('+', 25)})^12", Needs()),
        (".^3 : .^3", Needs()),
        (joined("*", 12, "C(v{} % 3)"), Needs()),
        ("C(v0) : C(v1)", Needs()),
        ("C(v0) : C(v1 % 20)", Needs(wide=True, dense=True)),
        ("ns(v0, df=6000)", Needs()),
        ("I(2 * bs(v0, 10**9))", Needs(wide=True)),
        ("poly(v0, degree=10**6)", Needs()),
        ("cr(v0, df=4000) + ns(v1, df=4000)", Needs()),
        ("ns(v0, 3000) : ns(v1, 3000)", Needs()),
    ],
    ids=lambda value: str(value)[:20],
)
def test_sizes_far_past_the_limit_are_refused_at_once(terms, needs):
    data = pd.DataFrame(np.random.default_rng(0).integers(1000, size=(7000, 25))).add_prefix("v")
    data["time"], began = np.arange(7000), time.thread_time()
    with pytest.raises(ValueError, match=r"at most (5|50),000|fewer columns than rows"):
        build_design(f"Surv(time) ~ {terms}", data, {}, {}, needs)
    assert time.thread_time() - began < 1


def test_a_remainder_of_a_large_integer_is_exact(veteran):
    found = design_of("I(code % 10)", veteran.assign(code=10**18 + veteran.age))[1]
    np.testing.assert_array_equal(found.squeeze(), veteran.age % 10)


def test_arithmetic_is_r_s(veteran):
    found = design_of("I((age > 0) + (karno > 0)) + I(age ** 20)", veteran)[1]
    np.testing.assert_allclose(found.T, [np.full(137, 2), veteran.age**20.0])
