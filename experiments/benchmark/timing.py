"""Timing by turns, so that a slow spell of the machine hits every contender."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

type Answer = Any
type Timed = Callable[[], tuple[float, Answer]]  # runs once; gives its seconds and its answer

# Peers stop at their default tolerances, which are looser than the tests' R reference.
AGREEMENT = 2e-3


@dataclass
class Outcome:
    seconds: float
    first_call: float | None = None
    peers: Mapping[str, float] = field(default_factory=dict)
    gap: float | None = None
    result: str = ""  # where it is not the speed-up over the fastest peer


def timed(work: Callable[[], Answer], calls: int = 1) -> Timed:
    """The best of so many calls in a row."""

    def run() -> tuple[float, Answer]:
        best = np.inf
        for _ in range(calls):
            began = time.perf_counter()
            answer = work()
            best = min(best, time.perf_counter() - began)
        return best, answer

    return run


def estimate_gap(ours: Answer, theirs: Answer) -> float:
    """The largest difference in a coefficient or a standard error, in standard errors."""
    return float(np.max(np.abs(np.asarray(ours) - np.asarray(theirs)) / np.asarray(ours[1])))


def relative_gap(ours: Answer, theirs: Answer) -> float:
    """The largest difference, over the largest value."""
    ours, theirs = np.ravel(ours), np.ravel(theirs)
    return float(np.max(np.abs(ours - theirs)) / np.max(np.abs(ours)))


def race(
    work: Callable[[], Answer],
    peers: Mapping[str, Timed],
    case: Mapping[str, Any],
    gap: Callable[[Answer, Answer], float] = estimate_gap,
) -> Outcome:
    jax.clear_caches()
    first_call, ours = timed(work)()
    contenders = {"jaxcox": timed(work, case.get("calls", 1)), **peers}
    best, gaps = dict.fromkeys(contenders, np.inf), {}
    for _ in range(case.get("rounds", 3)):
        for name, contender in contenders.items():
            seconds, answer = contender()
            best[name], gaps[name] = min(best[name], seconds), gap(ours, answer)
            if not gaps[name] < AGREEMENT:
                raise SystemExit(f"{case['name']}: {name} differs from jaxcox by {gaps[name]:.1e}.")
    return Outcome(best.pop("jaxcox"), first_call, best, max(gaps.values()) if peers else None)
