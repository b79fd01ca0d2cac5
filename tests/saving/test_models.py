import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import jaxcox
from tests.saving import variants
from tests.saving.examples import MODELS, NEW, TIMES, cohort, from_rows, load, predictions
from tests.support import HERE

SAVED = sorted((HERE / "saved").glob("*/*.jaxcox"))
VARIANT_FILES = sorted((HERE / "saved").glob("*/variants/*.jaxcox"))


@cache
def fitted(name):
    return MODELS[name](cohort())


@pytest.mark.parametrize("name", MODELS)
def test_round_trips(name, tmp_path):
    model, path = fitted(name), tmp_path / "model"
    copies = [pickle.loads(pickle.dumps(model))]
    for include_data in (True, False):
        model.save(path, include_data)
        copies.append(load(name, path, getattr(model, "classifier", None)))
    *whole, light = copies
    light.save(path)
    for copy in [*copies, pickle.loads(pickle.dumps(light))]:
        assert str(copy) == str(model)
        np.testing.assert_array_equal(predictions(name, copy), predictions(name, model))
    if (expected := from_rows(name, model)) is not None:
        for copy in whole:
            np.testing.assert_array_equal(from_rows(name, copy), expected)
        with pytest.raises(ValueError, match="include_data=True"):
            from_rows(name, light)

    # Without the rows, no array has a value for each of them, or a mean for each risk set.
    with np.load(path) as file:
        arrays = [file[key] for key in file.files if key != "model.json"]
    events = cohort().event.sum()
    if name not in ("network", "cumulative"):  # their parameters and replicates are many
        assert max(max(array.shape, default=1) for array in arrays) < events
    values = np.concatenate([array.ravel() for array in arrays if array.dtype.kind == "f"])
    assert np.isin(cohort()[["x1", "x2"]], values).sum() <= 4  # medians, and a spline's range


def test_a_new_process_predicts_the_same(tmp_path):
    fitted("cox").save(tmp_path / "model")
    NEW.to_pickle(tmp_path / "new")
    code = f"""
import sys, jaxcox, pandas
model, new = jaxcox.load(sys.argv[1] + "/model"), pandas.read_pickle(sys.argv[1] + "/new")
print(model.survival(new, {TIMES}).estimate.to_numpy().tolist())"""
    found = subprocess.check_output([sys.executable, "-c", code, tmp_path], cwd=HERE.parent)
    assert json.loads(found) == predictions("cox", fitted("cox")).tolist()


def test_without_rows_the_baseline_and_plot_have_no_errors(tmp_path):
    fitted("ridge").save(tmp_path / "model")
    model = jaxcox.load(tmp_path / "model")
    assert model.baseline().equals(fitted("ridge").baseline().drop(columns="se"))
    assert not model.survival(NEW).plot().collections
    manifest = zipfile.ZipFile(tmp_path / "model").read("model.json").decode()
    assert '"means": null' in manifest
    for needs_rows in (
        *(model.predict, model.residuals, model.check_ph, model.concordance, model.bootstrap),
        *(model.profile_interval, lambda: model.save(tmp_path / "more", include_data=True)),
    ):
        with pytest.raises(ValueError, match="include_data=True"):
            needs_rows()


def test_a_classifier_needs_its_rows_to_predict_them(tmp_path):
    model = fitted("classifier")
    for include_data in (True, False):
        model.save(tmp_path / str(include_data), include_data)
    whole, light = (
        jaxcox.load(tmp_path / n, classifier=model.classifier) for n in ("True", "False")
    )
    assert whole.predict().equals(model.predict())
    with pytest.raises(ValueError, match="include_data=True"):
        light.predict()


def test_every_kind_has_saved_files():
    assert {path.stem for path in SAVED} == {n + end for n in MODELS for end in ("", "_with_data")}


@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_files_of_every_release_open(path):
    name = path.stem.removesuffix("_with_data")
    expected = json.loads((path.parent / "expected.json").read_text())[name]
    model = load(name, path)
    assert str(model)
    np.testing.assert_allclose(predictions(name, model), expected["predictions"], 1e-5, 1e-7)
    if name != path.stem and expected["from_rows"] is not None:
        if name == "cox" and path.parent.name == "version_1":
            # That release's errors left the clusters out of the baseline's variance.
            np.testing.assert_allclose(from_rows(name, model), from_rows(name, fitted(name)), 1e-6)
            model = replace(model, robust=False)
        np.testing.assert_allclose(from_rows(name, model), expected["from_rows"], 1e-5, 1e-7)


def test_every_option_and_term_has_saved_files():
    names = {name + end for name in variants.MODELS for end in ("", "_with_data")}
    assert {path.stem for path in VARIANT_FILES} == names


@pytest.mark.parametrize("path", VARIANT_FILES, ids=lambda path: path.stem)
def test_every_option_and_term_opens_and_saves_again(path, tmp_path):
    name = path.stem.removesuffix("_with_data")
    expected = json.loads((path.parent / "expected.json").read_text())[name]
    model = jaxcox.load(path, functions=variants.FUNCTIONS)
    model.save(tmp_path / "again", include_data=name != path.stem)
    for copy in model, jaxcox.load(tmp_path / "again", functions=variants.FUNCTIONS):
        assert str(copy)
        for what, found in variants.answers(copy, with_rows=name != path.stem).items():
            np.testing.assert_allclose(
                found, np.array(expected[what], float), 1e-7, 1e-9, err_msg=what
            )


def test_a_firth_fit_without_rows_has_only_its_usual_limits(tmp_path):
    fitted("firth").save(tmp_path / "model")
    model = jaxcox.load(tmp_path / "model")
    assert model.summary().equals(fitted("firth").summary())
    with pytest.warns(jaxcox.DataWarning, match="include_data=True"):
        assert model.summary(0.9).lower.isna().all()
