"""Run the tests and the benchmark on whatever device JAX has, and write a table that names it."""

import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jax

from experiments import benchmark


def _tests(arguments: list[str]) -> tuple[bool, str]:
    """Whether they passed, and pytest's last line."""
    command, last = [sys.executable, "-m", "pytest", "-q", *arguments], ""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout or ():
            print(line, end="", flush=True)
            last = line.strip() or last
    return process.returncode == 0, last


def run(config: dict[str, Any]) -> None:
    # Tests and cases start processes of their own, which must find room on the same device.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    passed, summary = _tests(config["tests"])
    kind = jax.devices()[0].device_kind
    output = Path(config["output"].format(device=re.sub(r"\W+", "-", kind.lower())))
    benchmark.run(config | {"output": output})
    heading = f"# jaxcox on {jax.device_count()} × {kind} ({jax.default_backend()})"
    verdict = f"Tests {'passed' if passed else 'FAILED'}: {summary}."
    output.write_text(f"{heading}\n\n{verdict}\n\n{output.read_text('utf-8')}", encoding="utf-8")
    print(f"\n{verdict} The table is in {output}.")
    if not passed:
        raise SystemExit(1)
