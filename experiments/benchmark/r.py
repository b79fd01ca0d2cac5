"""Run R code on NumPy arrays, timing the code alone."""

import shutil
import subprocess
import tempfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np

from experiments.benchmark.timing import Timed


@cache
def version() -> str:
    if shutil.which("Rscript") is None:
        return "no R"
    code = 'cat("R", format(getRversion()), "with survival", format(packageVersion("survival")))'
    found = subprocess.run(["Rscript", "-e", code], capture_output=True, text=True, check=False)
    return found.stdout if found.returncode == 0 else "no R"


def installed() -> bool:
    return version() != "no R"


def has_package(name: str) -> bool:
    command = ["Rscript", "-e", f"stopifnot(requireNamespace('{name}'))"]
    return installed() and subprocess.run(command, capture_output=True, check=False).returncode == 0


def timed(
    arrays: Mapping[str, np.ndarray], work: str, answer: str, calls: int = 1, setup: str = ""
) -> Timed:
    """The best of `calls` runs of `result <- work`, and the matrix that `answer` makes of it."""

    def run() -> tuple[float, np.ndarray]:
        with tempfile.TemporaryDirectory() as folder:
            lines = ["suppressMessages(library(survival))"]
            for name, values in arrays.items():
                np.asarray(values, float).T.tofile(Path(folder, name))
                lines.append(f"{name} <- readBin('{name}', 'double', {values.size})")
                if values.ndim == 2:
                    lines.append(f"dim({name}) <- c({values.shape[0]}, {values.shape[1]})")
            lines += [
                setup,
                "best <- Inf",
                f"for (call in 1:{calls}) {{",
                f"  began <- Sys.time(); result <- {work}",
                "  best <- min(best, as.double(Sys.time() - began, units = 'secs'))",
                "}",
                f"answer <- as.matrix({answer})",
                "writeBin(as.double(c(best, nrow(answer), t(answer))), 'answer')",
            ]
            Path(folder, "run.R").write_text("\n".join(lines))
            subprocess.run(["Rscript", "run.R"], cwd=folder, check=True)
            numbers = np.fromfile(Path(folder, "answer"))
        return numbers[0], numbers[2:].reshape(int(numbers[1]), -1)

    return run
