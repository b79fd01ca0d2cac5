"""The results of `fit_discrete`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Real
from scipy import special

from jaxcox.checks import check_memory, counted
from jaxcox.core.solver import Solution
from jaxcox.data.design import Design
from jaxcox.data.encoder import NewRows
from jaxcox.data.intervals import Cuts, interval_index
from jaxcox.errors import LoadError
from jaxcox.inference.few_clusters import Allowance, allowance
from jaxcox.inference.influence import ByEntry
from jaxcox.inference.interval_curves import ByInterval, IntervalCurves, IntervalTail, Uncertainty
from jaxcox.inference.report import Printed, Report
from jaxcox.inference.risk_table import last_events
from jaxcox.metrics.ranking import Concordance, design_concordance
from jaxcox.models.likelihood_fit import LikelihoodFit
from jaxcox.models.penalties import Ridge
from jaxcox.models.prediction import SurvivalModel, on_index
from jaxcox.models.requests import PathRows, whole_paths
from jaxcox.saving import WITHOUT_ROWS, Savable

type Serving = Int[np.ndarray, "curves intervals"]  # the row whose values hold; -1 where none does

_CLASSIFIED_CELLS = 1 << 22


@dataclass(frozen=True)
class Tally:
    cuts: Cuts
    at_risk: Real[np.ndarray, " intervals"]
    events: Int[np.ndarray, " intervals"]
    facts: str
    end: float = np.inf  # of follow-up

    @property
    def observed(self) -> int:
        """How many intervals were followed to their end; at least the first counts."""
        return max(int(np.searchsorted(self.cuts[1:], self.end, "right")), 1)


def _serving(cuts: Cuts, count: int, paths: PathRows | None) -> Serving:
    """The row that holds at the start of each interval."""
    width = len(cuts) - 1
    check_memory(
        6.0 * width * (count if paths is None else len(paths.bounds)),
        f"Hazards of {counted(count, 'row')} in {counted(width, 'interval')}",
        "Pass fewer rows at once.",
    )
    if paths is None:
        return np.broadcast_to(np.arange(count)[:, None], (count, width))
    curve = np.repeat(np.arange(len(paths.bounds) - 1), np.diff(paths.bounds))
    changes = np.zeros((len(paths.bounds) - 1, width + 1), np.intp)
    np.add.at(changes, (curve, np.searchsorted(cuts[:-1], paths.start)), paths.order + 1)
    np.subtract.at(changes, (curve, np.searchsorted(cuts[:-1], paths.stop)), paths.order + 1)
    serving = np.cumsum(changes[:, :-1], axis=1) - 1
    if paths.origin is not None:
        serving[cuts[1:] <= paths.origin[:, None]] = -1
    return serving


class IntervalModel(SurvivalModel):
    """A subclass supplies `_design`, `_tally` and `_drops`."""

    _tally: Tally

    def _drops(self, rows: NewRows, serving: Serving) -> tuple[ByInterval, Uncertainty | None]:
        """-log(1 - hazard), and 0 where no row serves."""
        raise NotImplementedError

    @property
    def cuts(self) -> Cuts:
        """The ends of the intervals."""
        return self._tally.cuts.copy()

    @property
    def n_events(self) -> int:
        """The number of events that fall in an interval."""
        return int(self._tally.events.sum())

    def hazard(self, new: Any, *, offset: Any = None) -> pd.DataFrame:
        """The chance of the event in each interval, given survival to its start."""
        return self._hazard(self._design.encoder.encode(new, offset=offset))

    def _hazard(self, rows: NewRows) -> pd.DataFrame:
        drops = self._drops(rows, _serving(self.cuts, len(rows.offset), None))[0]
        return on_index(-np.expm1(-drops), rows.kept, rows.index, interval_index(self.cuts))

    @property
    def _drop_times(self) -> Cuts:
        return self.cuts[1:]

    @property
    def _data_times(self) -> Cuts:
        return self.cuts

    @property
    def _tail(self) -> ByEntry:  # type: ignore[override]
        tally = self._tally
        observed = np.arange(len(tally.events)) < tally.observed
        used = last_events(tally.events * observed, np.zeros(len(observed), np.intp))
        at_risk = tally.at_risk * np.maximum.accumulate(used) * observed
        return np.asarray(at_risk / max(at_risk @ np.diff(tally.cuts), 1e-300))

    def _source(self, new: NewRows, paths: PathRows | None, tail: ByEntry | None) -> IntervalCurves:
        """Curves drop at the end of each interval, and follow-up ends with the last at most."""
        cuts, count = self.cuts, len(new.offset)
        serving, end = _serving(cuts, count, paths), min(cuts[-1], self._tally.end)
        # An interval that follow-up ends in has its drop at that end.
        drops, uncertainty = self._drops(new, np.where(cuts[:-1] < end, serving, -1))
        paths, beyond = paths or whole_paths(count), None
        if tail is not None:
            rates = self._drops(new, np.where(tail > 0, paths.order[:, None], -1))
            beyond = IntervalTail(tail, *rates, *paths.since_origin()[1:4])
        stops = paths.stop[paths.bounds[1:] - 1]
        return IntervalCurves(cuts.clip(max=end), drops, stops, paths.origin, uncertainty, beyond)


@dataclass(frozen=True, eq=False, repr=False)
class DiscreteFit(LikelihoodFit, IntervalModel):
    """A discrete-time regression. Its likelihoods and tests are those of the person-period rows."""

    link: str
    penalty: Ridge | None
    _tally: Tally
    _baseline_only: Solution
    _centre: Float[np.ndarray, " p"]
    _alpha: Float[np.ndarray, " intervals"]  # at the centre; infinite or NaN without an estimate
    _joint_cov: Float[np.ndarray, "intervals+p intervals+p"] | None  # of that alpha and beta
    _fitted: Float[np.ndarray, " rows"]  # the predictor of each row in use
    _x: Float[np.ndarray, "rows p"] | None = None  # of the rows in use, if they are in clusters

    @cached_property
    def _allowance(self) -> Allowance:  # type: ignore[override]
        if self._x is not None:
            return allowance(self._design, self._x, self._fitted)
        # A file of format version 1 holds no columns, so the coefficients follow the baseline.
        known = allowance(
            self._design, np.zeros((len(self._fitted), len(self._names))), self._fitted
        )
        return known._replace(coefficients=known.baselines.select(np.zeros(len(self._names), int)))

    @property
    def _column_centre(self) -> Float[np.ndarray, " p"]:
        return np.zeros(len(self._names))

    @property
    def _null(self) -> Solution:
        return self._baseline_only

    @property
    def _penalised(self) -> bool:
        return self.penalty is not None

    @property
    def aic(self) -> float:
        return super().aic + 2 * np.count_nonzero(self._tally.at_risk)

    def _ratios(self, table: pd.DataFrame) -> pd.DataFrame:
        return table.rename(columns={"hazard_ratio": "odds_ratio"} if self.link == "logit" else {})

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """coef, se, z, p, and odds_ratio (logit) or hazard_ratio (cloglog) with its limits."""
        return self._ratios(super().summary(level))

    def contrast(self, weights: Any, level: float = 0.95) -> pd.DataFrame:
        """Linear combinations of the coefficients, as in `CoxFit.contrast`."""
        return self._ratios(super().contrast(weights, level))

    def _link(self, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """-log(1 - hazard), and its slope in eta."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self.link == "logit":
                return np.logaddexp(0, eta), special.expit(eta)
            return np.exp(eta), np.exp(eta)

    def _drops(self, rows: NewRows, serving: Serving) -> tuple[ByInterval, Uncertainty | None]:
        x = rows.matrix - self._centre
        eta = self._alpha + (x @ self._coef + rows.offset)[serving]
        drops, slopes = self._link(np.where(serving < 0, -np.inf, eta))
        slopes = np.where(np.isfinite(drops), slopes, 0)
        cov = self._joint_cov
        return drops, None if cov is None else Uncertainty(slopes, serving, x, cov)

    def predict(self, new: Any = None, *, offset: Any = None) -> pd.Series:
        """x'coef + offset of `new`, or of the training rows. A row that misses a value gets NaN."""
        if new is None:
            if offset is not None:
                raise ValueError("`offset=` is for new rows. Pass those too.")
            design = self._design
            return on_index(self._fitted.copy(), design.kept, design.index, "linear_predictor")
        rows = self._design.encoder.encode(new, offset=offset)
        eta = rows.matrix @ self._coef + rows.offset
        return on_index(eta, rows.kept, rows.index, "linear_predictor")

    def concordance(self, method: str = "harrell", max_time: Any = None) -> Concordance:
        """How well the predictor orders the training rows, by their own times, not by interval."""
        return design_concordance(self._design, self._fitted, method=method, max_time=max_time)

    def baseline(self) -> pd.DataFrame:
        """A row an interval: at_risk, events, its term's coef and se, and the hazard at x = 0."""
        tally, k, cov = self._tally, len(self._alpha), self._joint_cov
        alpha, centre = self._alpha - self._centre @ self._coef, self._centre
        drops = self._link(alpha)[0]
        table = {"time": tally.cuts[1:], "at_risk": tally.at_risk, "events": tally.events}
        table["coef"] = alpha
        if cov is not None:
            variance = np.diag(cov)[:k] - 2 * cov[:k, k:] @ centre + centre @ cov[k:, k:] @ centre
            table["se"] = np.where(np.isfinite(alpha), variance.clip(0) ** 0.5, np.nan)
        table |= {"hazard": -np.expm1(-drops), "cumulative_hazard": np.cumsum(drops)}
        return pd.DataFrame(table, interval_index(self.cuts))

    def _report(self) -> Report:
        title = f"Discrete-time model, {self.link} link: {self._design.description}"
        parts: list[str | pd.DataFrame] = [self._tally.facts, *self.notes]
        if self._names.empty:
            # A file without rows has no `se`, and must print the same.
            parts.append(self.baseline().drop(columns="se", errors="ignore"))
        ratio = "odds" if self.link == "logit" else "hazard"
        parts += self._results(self.penalty, ratio, "Log likelihood", "baseline alone")
        return Report(title, parts)


def features(x: np.ndarray, number: np.ndarray, dummies: int) -> np.ndarray:
    """What a classifier sees: the model's columns, then the interval's number or its dummies."""
    table = np.zeros((len(x), x.shape[1] + max(dummies, 1)))
    table[:, : x.shape[1]] = x
    if dummies:
        table[np.arange(len(x)), x.shape[1] + number - 1] = 1
    else:
        table[:, -1] = number
    return table


def classify(
    classifier: Any, x: np.ndarray, row: np.ndarray, number: np.ndarray, dummies: int
) -> np.ndarray:
    """The hazard of each `row` of `x` in the interval of that `number`."""
    hazard, size = np.empty(len(row)), _CLASSIFIED_CELLS // (x.shape[1] + dummies + 1) + 1
    for part in (slice(begin, begin + size) for begin in range(0, len(row), size)):
        table = features(x[row[part]], number[part], dummies)
        hazard[part] = np.asarray(classifier.predict_proba(table))[:, 1]
    return hazard


@dataclass(frozen=True, eq=False, repr=False)
class ClassifierFit(IntervalModel, Printed, Savable):
    """Discrete-time hazards from a classifier, of which `classifier` is the fitted copy."""

    classifier: Any
    dummies: bool  # whether it sees an interval as dummies, not as a number
    loglik: float  # of the training rows
    notes: tuple[str, ...]
    _design: Design
    _tally: Tally
    _x: Float[np.ndarray, "rows p"] | None  # of the rows in use; None from a file without them

    @property
    def coef(self) -> NoReturn:
        raise AttributeError("A classifier has no `coef` or `se` here. Look at `.classifier`.")

    se = coef

    def _packed(self) -> dict[str, Any]:
        return {"classifier": type(self.classifier).__name__}

    @staticmethod
    def _unpacked(fields: Mapping[str, Any], given: dict[str, Any]) -> dict[str, Any]:
        if type(own := given.pop("classifier", None)).__name__ != fields["classifier"]:
            raise LoadError(
                f"A file cannot hold a classifier. Keep `fit.classifier`, the fitted "
                f"{fields['classifier']}, and pass it as `classifier=`."
            )
        return {"classifier": own, "_x": fields.get("_x")}

    def _drops(self, rows: NewRows, serving: Serving) -> tuple[ByInterval, None]:
        curve, k = np.nonzero(serving >= 0)
        hazard, dummies = np.zeros(serving.shape), self.dummies * serving.shape[1]
        found = classify(self.classifier, rows.matrix, serving[curve, k], k + 1, dummies)
        hazard[curve, k] = np.where(self._tally.at_risk[k] > 0, found, np.nan)
        with np.errstate(divide="ignore"):
            return -np.log1p(-hazard), None

    def _own_rows(self) -> NewRows:
        x, design = self._x, self._design
        if x is None:
            raise ValueError(WITHOUT_ROWS)
        return NewRows(design.index, design.kept, [x], np.zeros(len(x)), None, {})

    def predict(self, new: Any = None) -> pd.Series:
        """A risk score: the chance of having had the event, averaged over the intervals' ends.

        It is that of `new`, or of the training rows. A row that misses a value gets NaN.
        """
        rows = self._own_rows() if new is None else self._design.encoder.encode(new)
        hazard = self._hazard(rows).loc[:, self._tally.at_risk > 0]
        return (1 - (1 - hazard).cumprod(axis=1)).mean(axis=1).rename("risk")

    def _report(self) -> Report:
        title = f"Discrete-time model, {type(self.classifier).__name__}: {self._design.description}"
        fitness = f"Log likelihood of the training rows {self.loglik:.3f}"
        return Report(title, [self._tally.facts, *self.notes, fitness])
