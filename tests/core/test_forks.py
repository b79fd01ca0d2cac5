import os
import subprocess
import sys

import pytest

from tests.support import HERE

PROGRAM = """
import os, signal
import jax, jaxcox


def in_child(work):
    if os.fork() == 0:
        signal.alarm(60)
        try:
            print(work(), flush=True)
        except RuntimeError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()


frame = jaxcox.simulate(50)
in_child(lambda: jaxcox.logcumsumexp([0.0]))
jax.numpy.zeros(1)
in_child(lambda: jaxcox.fit("Surv(time, event) ~ x1", frame))
in_child(lambda: jaxcox.solve(frame[["x1"]], jaxcox.risk_sets(frame.time, frame.event)))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows does not fork")
def test_a_fork_is_refused_only_after_jax_has_started():
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, cwd=HERE.parent, check=True, capture_output=True, text=True)
    before, *after = done.stdout.splitlines()
    assert before == "[0.]"
    assert ["forked after JAX had started" in line for line in after] == [True, True]
