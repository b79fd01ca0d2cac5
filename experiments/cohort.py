"""Simulated cohorts in which effects fade with time, as the configuration says."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Effect:
    """A log hazard ratio: a part that lasts, and a part that halves every `half_life`."""

    lasting: float = 0.0
    fading: float = 0.0
    half_life: float = 1.0

    def at(self, time: Any) -> Any:
        return self.lasting + self.fading * 0.5 ** (time / self.half_life)

    def integral(self, begin: float, end: Any) -> Any:
        faded = (self.at(begin) - self.at(end)) * self.half_life / np.log(2)
        return self.lasting * (end - begin) + faded


def read_effects(table: Mapping[str, Any]) -> dict[str, Effect]:
    """A number is a constant effect, and a table holds the fields of `Effect`."""
    return {
        name: Effect(**given) if isinstance(given, Mapping) else Effect(given)
        for name, given in table.items()
    }


def simulate_cohort(design: Mapping[str, Any], seed: Any) -> pd.DataFrame:
    """Columns Time and Status, and one for each effect: 0/1 and standard normal by turns.

    Follow-up ends at a uniform time up to `follow_up`. With `late_entry`, that share of the
    subjects is first seen at the column Entry. `step` rounds times up, which makes ties.
    """
    random, rows = np.random.default_rng(seed), design["rows"]
    effects = read_effects(design["effects"])
    x = random.standard_normal((len(effects), rows))
    x[::2] = x[::2] > 0
    end = random.uniform(0, design["follow_up"], rows)
    entry = end * random.random(rows) * (random.random(rows) < design.get("late_entry", 0))

    def parts(time: Any) -> np.ndarray:
        return np.array([e.at(time) * row for e, row in zip(effects.values(), x, strict=True)])

    # Thinning: propose times at a rate that the hazard never exceeds, and accept the right share.
    ceiling = np.maximum(parts(0), parts(np.inf)).sum(axis=0)
    time, event = entry.copy(), np.zeros(rows, bool)
    while (waiting := ~event & (time < end)).any():
        time += waiting * random.exponential(np.exp(-ceiling) / design["baseline_hazard"])
        event |= (time < end) & (random.random(rows) < np.exp(parts(time).sum(axis=0) - ceiling))
    time = np.minimum(time, end)
    if step := design.get("step"):
        entry, time = np.floor(entry / step) * step, np.ceil(time / step) * step
    outcome = {"Entry": entry} if entry.any() else {}
    outcome |= {"Time": time, "Status": event.astype(int)}
    return pd.DataFrame(outcome | dict(zip(effects, x, strict=True)))
