"""Time jaxcox beside the peers that are installed, and check that the answers agree."""

import os
import platform
from importlib import import_module
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import jax

from experiments.benchmark import r
from experiments.benchmark.timing import Outcome

PEERS = (
    "lifelines",
    "survival",
    "coxstream",
    "scikit-survival",
    "adelie",
    "statsmodels",
    "torchsurv",
    "pycox",
)
COLUMNS = ["work", "jaxcox, first call", "jaxcox", "peers", "result", "target", "largest gap"]


def machine() -> str:
    cpu = Path("/proc/cpuinfo")
    lines = cpu.read_text().splitlines() if cpu.exists() else []
    names = [line.split(": ")[1] for line in lines if line.startswith("model name")]
    software = [f"Python {platform.python_version()}"]
    for package in ("jax", "numpy", "pandas", *PEERS):
        try:
            software.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            software.append(f"no {package}")
    software.append(r.version())
    return (
        f"Device: {jax.devices()[0].device_kind}. Processor: "
        f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores. "
        f"{', '.join(software)}."
    )


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _row(case: dict[str, Any], outcome: Outcome) -> list[str]:
    peers = sorted(outcome.peers.items(), key=lambda peer: peer[1])
    result = outcome.result
    if peers and not result:
        result = f"{peers[0][1] / outcome.seconds:.1f}× as fast"
    return [
        case["name"],
        duration(outcome.first_call),
        duration(outcome.seconds),
        ", ".join(f"{name} {duration(seconds)}" for name, seconds in peers),
        result or "no peer is installed",
        case.get("target", ""),
        "" if outcome.gap is None else f"{outcome.gap:.0e}",
    ]


def run(config: dict[str, Any]) -> None:
    lines: list[str] = []

    def show(line: str) -> None:
        lines.append(line)
        print(line, flush=True)

    show(f"{machine()}\n")
    show(f"| {' | '.join(COLUMNS)} |\n|{' --- |' * len(COLUMNS)}")
    for case in config["case"]:
        module, function = case["kind"].split(".")
        outcome = getattr(import_module(f"experiments.benchmark.{module}"), function)(case)
        show(f"| {' | '.join(_row(case, outcome))} |")
    output = Path(config["output"])
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text("\n".join(lines) + "\n", encoding="utf-8")
