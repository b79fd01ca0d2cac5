import subprocess
import sys

import jaxcox
from experiments.__main__ import main
from tests.support import HERE

FRESH_PROCESS = """
import os, sys
import jax, numpy as np

settings, environment = dict(jax.config.values), dict(os.environ)
import jaxcox

time = np.arange(4.0)
assert jaxcox.cox_loss(time, time, time > 0) > 0
assert not {"pandas", "formulaic"} & set(sys.modules)

fit = jaxcox.fit("Surv(time, event) ~ x1", jaxcox.simulate(50))
assert not {"matplotlib", "sklearn", "optax", "equinox", "tqdm"} & set(sys.modules)
assert {name: jax.config.values[name] for name in settings} == settings
assert dict(os.environ) == environment
"""


def test_imports_are_light_and_change_no_setting():
    subprocess.run([sys.executable, "-c", FRESH_PROCESS], cwd=HERE.parent, check=True)


def test_names_are_listed_and_others_are_not_found():
    assert {"fit", "cox_loss", "metrics"} <= set(dir(jaxcox))
    assert not hasattr(jaxcox, "nonesuch")


def test_quickstart_prints_r_s_numbers(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["experiments", str(HERE.parent / "configs/quickstart.toml")])
    main()
    assert capsys.readouterr().out.count("-0.032815326") == 2  # karno: ours and R's
