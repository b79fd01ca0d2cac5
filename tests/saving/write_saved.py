"""Write this format version's files, once: python -m tests.saving.write_saved"""

import json

from jaxcox.saving.archive import FORMAT_VERSION
from tests.saving import variants
from tests.saving.examples import MODELS, cohort, from_rows, predictions
from tests.support import HERE

folder, expected = HERE / "saved" / f"version_{FORMAT_VERSION}", {}
folder.mkdir(parents=True)
for name, make in MODELS.items():
    model = make(cohort())
    model.save(folder / f"{name}.jaxcox")
    model.save(folder / f"{name}_with_data.jaxcox", include_data=True)
    more = from_rows(name, model)
    expected[name] = {"predictions": predictions(name, model).tolist()}
    expected[name]["from_rows"] = None if more is None else more.tolist()
(folder / "expected.json").write_text(json.dumps(expected) + "\n")
variants.write(folder / "variants")
