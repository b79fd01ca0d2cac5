import pickle
from dataclasses import replace
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib import pyplot

import jaxcox
from experiments.neural import OUTCOME, bent_risk
from jaxcox.data.design import build_design
from jaxcox.neural import MLP, fit_network, forward
from jaxcox.neural.batches import held_out, minibatches
from jaxcox.neural.codes import code_columns
from tests.support import survival_table

KEY = jax.random.key(0)
FORMULA = f"{OUTCOME} ~ ."


@cache
def bent():
    data = bent_risk(5000, 5, 0)[0]
    return data, fit_network(FORMULA, data)


def test_the_default_network_nears_the_true_concordance():
    test, truth = bent_risk(2000, 5, 1)
    true, found = (
        jaxcox.metrics.concordance(OUTCOME, score, data=test).estimate
        for score in (truth, bent()[1].predict(test))
    )
    assert true - found < 0.02


def test_the_seed_decides_the_result(capsys):
    data, net = bent()
    options = {"epochs": 3, "progress": True}
    same, other = (fit_network(FORMULA, data, seed=seed, **options) for seed in (0, 1))
    assert same.history.equals(net.history[:3])
    assert same.predict().equals(fit_network(FORMULA, data, epochs=3).predict())
    assert not other.history.equals(same.history)
    assert "Epochs" in capsys.readouterr().err
    assert "still falling" in str(same)


def test_early_stopping_keeps_the_best_epoch():
    data, net = bent()
    losses, held = net.history["validation"], net.validation
    assert (net.best_epoch, len(losses)) == (losses.idxmin(), losses.idxmin() + 10)
    assert held.sum() == 1000
    np.testing.assert_allclose(net.centre, data[~held].filter(like="x").mean())
    eta = jax.vmap(net.model)(net.inputs(data[held]).to_numpy())
    loss = jaxcox.cox_loss(eta, data["time"][held], data["event"][held])
    assert loss == pytest.approx(losses.min(), rel=1e-5)


def test_the_result_pickles_plots_and_skips_missing_rows():
    data, net = bent()
    copy, new = pickle.loads(pickle.dumps(net)), data[:3].assign(x1=[0, np.nan, 1])
    assert copy.predict(data).equals(net.predict())
    assert copy.predict(new).isna().tolist() == [False, True, False]
    assert copy.predict(new.assign(x1=np.nan)).isna().all()
    assert len(net.plot().lines) == 3
    pyplot.close("all")


def test_a_module_with_jax_activations_pickles():
    net = replace(bent()[1], _module=eqx.nn.MLP(5, "scalar", 64, 1, key=KEY))
    assert eqx.tree_equal(pickle.loads(pickle.dumps(net)).model, net.model)


def test_a_linear_module_reaches_fit(x64):
    data = survival_table("heart")
    formula = "Surv(start, stop, event) ~ age + transplant + strata(surgery) + offset(year / 9)"
    options = {"weights": 1 + data["id"] % 3, "counts": 1 + data["id"] % 2}
    fit = jaxcox.fit(formula, data, robust=False, **options)
    options |= {"batch_size": None, "chunk_size": 100, "validation": 0, "epochs": 400}
    linear = eqx.nn.Linear(2, 1, use_bias=False, key=KEY)
    net = fit_network(formula, data, model=linear, optimizer=optax.sgd(0.5), **options)
    np.testing.assert_allclose(np.asarray(net.model.weight[0]) / net.scale, fit.coef, rtol=1e-6)
    curves = (model.survival(data[:5], [10, 100], given=5).estimate for model in (net, fit))
    np.testing.assert_allclose(*curves, rtol=1e-6)
    level = np.exp(net.predict()[0] - fit.predict()[0])
    hazards = (model.baseline()["cumulative_hazard"] for model in (net, fit))
    np.testing.assert_allclose(level * next(hazards), next(hazards), rtol=1e-6)


def test_minibatches_of_matched_pairs_add_up_to_the_whole_loss():
    data = jaxcox.simulate(600, [1.0]).assign(pair=np.arange(600) % 300)
    formula, linear = f"{OUTCOME} ~ x1 + strata(pair)", eqx.nn.Linear(1, "scalar", key=KEY)
    net = fit_network(
        formula, data, model=linear, optimizer=optax.sgd(0), batch_size=31, validation=0, epochs=2
    )
    whole = jaxcox.cox_loss(net.predict(), data["time"], data["event"], strata=data["pair"])
    np.testing.assert_allclose(net.history["train"], whole, rtol=1e-5)


def test_minibatches_split_only_strata_too_large_for_one():
    strata = np.repeat(np.arange(40), [*np.arange(39) % 16 + 1, 100])
    batches = minibatches(len(strata), strata, 16, np.random.default_rng(0))
    batch, place = np.nonzero(batches >= 0)
    rows = batches[batch, place]
    np.testing.assert_array_equal(np.sort(rows), np.arange(len(strata)))
    assert {len(set(batch[strata[rows] == code])) for code in range(39)} == {1}


def test_the_split_keeps_subjects_and_small_strata_whole():
    rows = np.arange(600)
    keywords = {"strata": rows // 2, "cluster": rows // 3}
    design = build_design(jaxcox.Surv(rows, rows % 5 == 0), None, keywords, {})[0]
    held = held_out(design, 0.25, np.random.default_rng(0)).reshape(-1, 6)
    assert np.all(held == held[:, :1])
    assert held.mean() == 0.25


def test_chunks_give_the_exact_gradient_in_less_memory():
    data = bent_risk(2050, 5, 0)[0]
    x, risk = data.filter(like="x").to_numpy("f"), jaxcox.risk_sets(data["time"], data["event"])
    model = eqx.tree_at(lambda m: m.output.weight, MLP(5, [64], key=KEY), jnp.full((1, 64), 0.1))
    parameters, rest = eqx.partition(model, eqx.is_array)

    def gradient(size):
        def loss(parameters, x):
            eta = forward(eqx.combine(parameters, rest), x, key=KEY, chunk_size=size)
            return jaxcox.neg_log_partial_likelihood(eta, risk)

        compiled = jax.jit(jax.grad(loss)).lower(parameters, x).compile()
        return compiled(parameters, x), compiled.memory_analysis().temp_size_in_bytes

    (whole, large), (chunked, small) = gradient(None), gradient(100)
    for a, b in zip(jax.tree.leaves(whole), jax.tree.leaves(chunked), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(a).max())
    assert small < large / 4
    same_rows = eqx.filter_jit(forward)(model, np.ones((9, 5), "f"), key=KEY)
    assert len(np.unique(same_rows)) == 9  # a key for each row


def test_a_half_precision_module_keeps_its_dtype():
    data, linear = bent()[0][:200], eqx.nn.Linear(5, 1, dtype=jnp.bfloat16, key=KEY)
    net = fit_network(FORMULA, data, model=linear, validation=0, epochs=20, batch_size=None)
    assert net.model.weight.dtype == jnp.bfloat16
    assert net.history["train"].iloc[-1] < net.history["train"].iloc[0]
    assert "6 parameters" in str(net)
    np.testing.assert_allclose(net.inputs(data).std(ddof=0), 1, atol=0.01)


def test_bfloat16_in_numpy_arrays_is_trained_by_steps_below_its_last_bit():
    ones = jax.tree.map(lambda x: np.ones(x.shape, jnp.bfloat16), eqx.nn.Linear(5, 1, key=KEY))
    options = {"validation": 0, "epochs": 20, "batch_size": None, "optimizer": optax.adam(1e-3)}
    net = fit_network(FORMULA, bent()[0][:200], model=ones, **options)
    assert net.model.weight.dtype == jnp.bfloat16
    np.testing.assert_allclose(np.asarray(net.model.weight, float), 0.98, atol=0.004)


class Embedded(eqx.Module):
    table: jax.Array
    slopes: jax.Array

    def __call__(self, x):
        return self.table[jnp.round(x[0]).astype(int)] + self.slopes @ x


def test_codes_stay_whole_and_frozen_arrays_stay_as_they_are(veteran):
    formula, model = "Surv(time, status) ~ karno + age", Embedded(jnp.zeros(100), jnp.full(2, 1e-3))
    options = {"trainable": Embedded(True, False), "validation": 0, "epochs": 5}
    net = fit_network(formula, veteran, model=model, **options)
    np.testing.assert_array_equal(net.inputs(veteran)["karno"], veteran.karno)
    assert net.scale["age"] == pytest.approx(veteran.age.std(ddof=0))
    np.testing.assert_array_equal(np.flatnonzero(net.model.table), np.unique(veteran.karno))
    np.testing.assert_array_equal(net.model.slopes, model.slopes)
    assert "not standardised: 'karno'" in str(net)
    narrow = jax.tree.map(lambda x: x.astype(jnp.bfloat16), model)
    with pytest.raises(ValueError, match="`karno` as codes"):
        fit_network(formula, veteran.assign(karno=10 * veteran.karno), model=narrow)


class Reader(eqx.Module):
    weights: jax.Array
    levels: jax.Array
    read: object = eqx.field(static=True)

    def __call__(self, x):
        return self.read(self.weights, self.levels, x[0]) + jax.nn.elu(self.weights[0] * x[1])


@pytest.mark.parametrize(
    ("read", "is_code"),
    [
        (lambda w, _, x: w[jnp.where(x < 4, x, 0).astype(int)], True),
        (lambda w, _, x: w[jnp.nan_to_num(x).astype(int)], True),
        (lambda w, levels, x: w[jnp.searchsorted(levels, x)], True),
        (lambda w, levels, x: w[jnp.argmin(abs(x - levels))], True),
        (jax.jit(lambda w, levels, x: w @ (abs(x - levels) < 0.5).astype(w.dtype)), True),
        (lambda w, levels, x: jax.nn.leaky_relu(w * x + levels).sum(), False),
        (lambda w, _, x: w[1] * jnp.nan_to_num(x), False),
    ],
)
def test_codes_are_found_however_they_are_looked_up(read, is_code):
    model = Reader(jnp.ones(4), jnp.arange(4.0), read)
    assert code_columns(model, [np.ones((3, 2))], ["a", "b"]).tolist() == [is_code, False]


def test_a_loss_that_is_not_finite_is_an_error():
    data = bent()[0]
    with pytest.raises(ValueError, match="not finite"), np.errstate(over="ignore"):
        fit_network(FORMULA, data.assign(x1=data["x1"] * 1e39), standardise=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"model": lambda: eqx.nn.Linear(64, 1, use_bias=False, key=KEY)},
            r"2 columns \('trt', 'karno'\)",
        ),
        ({"model": lambda: eqx.nn.Linear(2, 2, key=KEY)}, r"not shape \(2,\)"),
        ({"model": lambda: eqx.nn.BatchNorm(2, "batch", mode="batch")}, "BatchNorm"),
        ({"model": lambda: eqx.nn.MLP}, "Equinox module"),
        ({"trainable": False}, "leaves none"),
        ({"trainable": [True]}, "in the shape of `model`"),
        ({"optimizer": "adam"}, "`optimizer`"),
        ({"batch_size": 1}, "`batch_size`"),
        ({"chunk_size": 1000}, "`batch_size=None`"),
        ({"epochs": 0}, "`epochs`"),
        ({"standardise": "no"}, "`standardise`"),
        ({"validation": 1}, "`validation`"),
        ({"validation": "age"}, "True or False"),
        ({"validation": np.zeros(137, bool)}, "0 events"),
        ({"validation": np.arange(137) < 9, "cluster": "celltype"}, "only some rows of `celltype`"),
        ({"validation": np.arange(137) < 9, "strata": np.arange(137) // 2}, "matched set"),
        ({"validation": 0, "patience": 3}, "`patience`"),
        ({"ties": "exact"}, "`ties`"),
    ],
)
def test_refusals(veteran, options, message):
    options = {name: value() if callable(value) else value for name, value in options.items()}
    with pytest.raises((ValueError, TypeError), match=message):
        fit_network("Surv(time, status) ~ trt + karno", veteran, **options)
