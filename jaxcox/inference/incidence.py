"""Cumulative incidence of one cause."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pandas as pd

from jaxcox.inference.curves import Curves
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.steps import Times

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Incidence(Printed):
    """The probability of the cause by each time. Each table is rows x times, and a fresh copy."""

    _curves: Curves  # one minus the incidence

    @property
    def times(self) -> Times:
        return self._curves.times

    @property
    def estimate(self) -> pd.DataFrame:
        return 1 - self._curves.estimate

    @property
    def se(self) -> pd.DataFrame:
        return self._curves.se

    @property
    def lower(self) -> pd.DataFrame:
        return 1 - self._curves.upper

    @property
    def upper(self) -> pd.DataFrame:
        return 1 - self._curves.lower

    def plot(self, ax: "Axes | None" = None, *, bands: bool | None = None) -> "Axes":
        """Draw every step up to the last of `times`; by default with bands for up to 4 curves."""
        return self._curves._draw(ax, bands, incidence=True)

    def _report(self) -> Report:
        report = self._curves._report()
        parts = [part if isinstance(part, str) else 1 - part for part in report.parts]
        title = report.title.replace("Survival curves", "Cumulative incidence")
        return replace(report, title=title, parts=parts)
