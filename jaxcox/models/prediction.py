"""Predictions, the baseline and curves, above all where the hazard is proportional to a score."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from jaxcox.checks import check_flag, listing
from jaxcox.core.compiled import run
from jaxcox.core.hazard import hazard_table
from jaxcox.core.indexing import padded_size
from jaxcox.data.columns import Mask
from jaxcox.data.encoder import NewRows
from jaxcox.data.encoding import Block
from jaxcox.inference.averages import Averages, Population
from jaxcox.inference.curves import Curves, Tail, check_tail, read_times
from jaxcox.inference.few_clusters import Allowance
from jaxcox.inference.hazards import Baseline, FixedRows, Paths, Rows, Values
from jaxcox.inference.hypotheses import NORMAL, Reference
from jaxcox.inference.influence import ByEntry, Sandwich
from jaxcox.inference.risk_table import tail_weights
from jaxcox.inference.steps import Source, Times
from jaxcox.models.account import Fitted
from jaxcox.models.populations import own_units, population_reference, population_shares
from jaxcox.models.requests import PathRows, curve_request, encode_with_strata, event_times
from jaxcox.models.sample import SMALLEST_ROWS, Sample
from jaxcox.round_off import coarsest


def on_index(values: np.ndarray, kept: Mask, index: pd.Index, name: Any) -> Any:
    """Values of the rows in use, on the caller's index, with NaN for the others.

    A matrix becomes a frame, whose columns are `name`.
    """
    full = values
    if not kept.all():
        full = np.full((len(kept), *values.shape[1:]), np.nan)
        full[kept] = values
    if values.ndim == 1:
        return pd.Series(full, index=index, name=name)
    return pd.DataFrame(full, index=index, columns=name, copy=False)


def linear_score(blocks: Sequence[Block], coef: Float[np.ndarray, " p"]) -> Values:
    parts = np.split(coef, np.cumsum([block.shape[1] for block in blocks])[:-1])
    return np.asarray(sum(block @ part for block, part in zip(blocks, parts, strict=False)))


class SurvivalModel(Fitted):
    """Gives `survival` to a subclass that supplies `_drop_times` and `_source`."""

    @property
    def _drop_times(self) -> Times:
        raise NotImplementedError

    @property
    def _data_times(self) -> Times:
        """The times at which a curve can drop, or follow-up ends."""
        return self._drop_times

    @cached_property
    def _tail(self) -> ByEntry:
        return tail_weights(self._design)

    def _source(self, new: NewRows, paths: PathRows | None, tail: ByEntry | None) -> Source:
        """The cumulative hazards of new rows, or of the paths that they make."""
        raise NotImplementedError

    @property
    def _clustered(self) -> bool:
        return False

    @property
    def _allowance(self) -> Allowance:
        raise NotImplementedError

    @property
    def _column_centre(self) -> Float[np.ndarray, " p"]:
        """Of the columns that `_allowance` describes."""
        raise NotImplementedError

    def _curve_references(self, x: np.ndarray, strata: np.ndarray | None) -> Reference:
        strata = np.zeros(len(x), np.intp) if strata is None else strata
        return self._allowance.of_curves(x - self._column_centre, strata)

    def _path_references(self, rows: NewRows, paths: PathRows | None) -> Reference:
        """A path takes that of its last row."""
        last = slice(None) if paths is None else paths.order[paths.bounds[1:] - 1]
        return self._curve_references(rows.matrix, rows.strata).select(last)

    def _tabulated(
        self, source: Source, index: pd.Index, times: Any, precision: str, **options: Any
    ) -> Curves:
        """The default times suit the longest stratum, so NaN in the others needs no warning."""
        asked = self._drop_times if times is None else read_times(times)
        curves = Curves(source, index, asked, precision=coarsest(precision, times), **options)
        return curves if times is None else curves._warn(asked)

    def survival(
        self,
        new: Any = None,
        times: Any = None,
        *,
        given: Any = None,
        tail: Tail = None,
        id: Any = None,
        start: Any = None,
        stop: Any = None,
        offset: Any = None,
        strata: Any = None,
        level: float = 0.95,
        interval: str = "log",
    ) -> Curves:
        """A survival curve for each new row, or for each subject's path of rows.

        Args:
            new: Rows in the form that the model was given. A model without covariates needs none,
                and then gives a curve for each stratum.
            times: Where to tabulate the curves; by default, wherever they can drop, which is at
                every event time, or in discrete time at the end of each interval.
            given: A column name, an array or one number. Survival to this time is given, and
                `times` count from it.
            tail: Past the end of follow-up of a row's stratum its curve is NaN, with a warning,
                unless it has reached 0. With "level" there is no more hazard. With "constant" the
                hazard of the last fifth of events goes on.
            id: A column name or an array. Each subject's rows make one curve, each row counting on
                its own (start, stop]. The curve is NaN after the last row ends.
            start, stop: With `id`: by default the model's own columns, or "start" and "stop".
            offset, strata: For the new rows, if the model was given its own as arrays.
            level: Of the intervals.
            interval: Their scale, "log" or "log-log".
        """
        if given is not None and times is None:
            raise ValueError("With `given=`, pass `times`, which count from each row's own time.")
        keywords = {"offset": offset, "strata": strata, "start": start, "stop": stop}
        asked = curve_request(self._design, new, given=given, id=id, **keywords)
        check_tail(tail)
        spans = (asked.rows.extras.get(role) for role in ("given", "start", "stop"))
        own = (column.values for column in spans if column is not None)
        precision = coarsest(self._design.follow_up.precision, given, *own)
        paths = asked.paths and asked.paths.on_grid(self._data_times, precision)
        source = self._source(asked.rows, paths, self._tail if tail == "constant" else None)
        references = partial(self._path_references, asked.rows, paths) if self._clustered else None
        options = {"kept": asked.kept, "level": level, "interval": interval, "tail": tail}
        return self._tabulated(
            source, asked.index, times, precision, references=references, **options
        )


class RiskModel(SurvivalModel):
    """A subclass supplies `_design`, `_sample`, `_eta` and `_score`."""

    _sample: Sample

    @property
    def _eta(self) -> Values:
        """The predictor of each row of the sample, offset included, less `_origin`."""
        raise NotImplementedError

    @property
    def _origin(self) -> float:
        return 0.0

    def _score(self, blocks: Sequence[Block]) -> Values:
        """The predictor of new rows, without their offset."""
        raise NotImplementedError

    @property
    def _root(self) -> Float[np.ndarray, "p p"] | None:
        """R with R R' the covariance of a linear score's coefficients, if there is one."""
        return None

    @property
    def _sandwich(self) -> Sandwich | None:
        """For a robust fit."""
        return None

    @cached_property
    def _robust_baseline(self) -> Baseline:
        assert self._sandwich is not None
        return self._baseline.under(self._sandwich)

    def _hazard_options(self, tail: ByEntry | None) -> dict[str, Any]:
        if not getattr(self, "robust", False):
            return {"tail": tail}
        later = {
            name: partial(getattr, self, f"_{name}") for name in ("sandwich", "robust_baseline")
        }
        return {"tail": tail, **later}

    @property
    def _column_centre(self) -> Float[np.ndarray, " p"]:
        return self._sample.centre

    @cached_property
    def _baseline(self) -> Baseline:
        sample, root = self._sample, self._root
        events = event_times(self._design, sample)
        count = len(events.points)
        # Padding repeats an event, in a run of its own.
        points = np.resize(events.points, padded_size(count + 1, SMALLEST_ROWS))
        restart = np.arange(len(points)) >= count
        restart[events.bounds] = True
        columns = sample.problem.columns[: 0 if root is None else None]
        arguments = self._eta, columns, sample.risk, sample.problem.weights, points, restart
        table: Any = run(hazard_table, *arguments, cells=sample.cells)
        means = None
        if root is not None:
            means = table.means[: len(root), : count + 1].T @ root
            means[-1] = 0
        return Baseline(
            events.times,
            events.bounds,
            events.ends,
            np.append(table.log_hazard[:count], -np.inf),
            np.append(table.variance[:count], 0),
            means,
        )

    def _rows(self, rows: NewRows) -> Rows:
        count, root = len(rows.offset), self._root
        x = np.zeros((count, 0))
        if root is not None and len(root):
            x = (np.column_stack(rows.blocks) - self._sample.centre) @ root
        strata = np.zeros(count, np.intp) if rows.strata is None else rows.strata
        return Rows(self._score(rows.blocks) - self._origin + rows.offset, x, strata)

    def predict(self, new: Any = None, *, offset: Any = None) -> pd.Series:
        """The predictor (x'coef + offset in a linear model), not centred, on the index of `new`.

        Args:
            new: Rows in the form that the model was given; by default, the training rows. A row
                that misses a value gets NaN.
            offset: The new rows' offset, if the model was given its own as an array.
        """
        if new is not None:
            rows = self._design.encoder.encode(new, offset=offset)
            eta = self._score(rows.blocks) + rows.offset
            return on_index(eta, rows.kept, rows.index, "linear_predictor")
        if offset is not None:
            raise ValueError("`offset=` is for new rows. Pass those too.")
        eta = self._eta[self._sample.position] + self._origin
        return on_index(eta, self._design.kept, self._design.index, "linear_predictor")

    def baseline(self) -> pd.DataFrame:
        """The cumulative hazard at each event time of a row whose predictor is 0 (x = 0).

        Its `se` includes the uncertainty of the coefficients, and is absent if that is not known.
        """
        base, root = self._baseline, self._root
        with np.errstate(over="ignore"):  # x = 0 may be far from the data
            hazard = np.exp(base.log_hazard[:-1] - self._origin)
            table = {"time": base.times, "cumulative_hazard": hazard}
            if root is not None and base.means is not None:
                base = base if self._sandwich is None else self._robust_baseline
                assert base.means is not None
                distance = base.means[:-1] + self._sample.centre @ root
                table["se"] = hazard * np.sqrt(base.variance[:-1] + np.sum(distance**2, axis=1))
        if strata := self._design.encoder.strata:
            table["stratum"] = strata.labels.to_flat_index().repeat(np.diff(base.bounds))
        return pd.DataFrame(table)

    @property
    def _drop_times(self) -> Times:
        return np.unique(self._baseline.times)

    @property
    def _data_times(self) -> Times:
        return np.union1d(self._baseline.times, self._baseline.ends)

    def _source(self, new: NewRows, paths: PathRows | None, tail: ByEntry | None) -> Source:
        rows, options = self._rows(new), self._hazard_options(tail)
        if paths is None:
            return FixedRows(self._baseline, rows, **options)
        rows = Rows(*(part[paths.order] for part in rows))
        return Paths(self._baseline, rows, *paths.since_origin()[1:], **options)

    def _population_references(self, versions: Sequence[tuple[NewRows, Values]]) -> Reference:
        """The more cautious of the population's own, and that of a row at its mean."""
        found = []
        for rows, shares in versions:
            own, model = population_reference(rows, shares), NORMAL
            if self._clustered:
                strata = np.zeros(len(shares), np.intp) if rows.strata is None else rows.strata
                used, place = np.unique_inverse(strata)
                x = np.tile(shares @ rows.matrix, (len(used), 1))
                model = self._curve_references(x, used).mixed(np.bincount(place, shares))
            found.append(max(model, own, key=lambda reference: float(reference.critical(0.95))))
        return Reference(*map(np.array, zip(*found, strict=True)))

    def standardise(
        self,
        population: Any,
        times: Any = None,
        *,
        at: Mapping[str, Any] | None = None,
        weights: Any = None,
        counts: Any = None,
        cluster: Any = None,
        sampled: bool = True,
        tail: Tail = None,
        offset: Any = None,
        strata: Any = None,
        level: float = 0.95,
        interval: str = "log",
    ) -> Curves:
        """The mean of the curves of `population`, with columns set to chosen values.

        Rows that miss a value are left out.

        Args:
            population: Rows in the form that the model was given.
            times: Where to tabulate the curves; by default, at every event time.
            at: Values by column, as in `{"trt": [1, 2]}`; each combination gives a curve. By
                default there is one curve, of the population as it is.
            weights, counts: Of the population's rows, as in `fit`.
            cluster: Which of them are not independent: a column name or an array. By default, the
                model's own `cluster` or `id`, if the population has that column or those rows.
            sampled: Whether the population is a sample, whose chance the errors include. For a
                standard population, False.
            tail, offset, strata, level, interval: As in `survival`.
        """
        at = {name: [v] if np.ndim(v) == 0 else list(v) for name, v in (at or {}).items()}
        if empty := [name for name, values in at.items() if not values]:
            raise ValueError(f"`at` has no values for {listing(empty)}.")
        index = pd.MultiIndex.from_product(list(at.values()) or [["all"]], names=list(at) or None)
        keywords = {"offset": offset, "strata": strata}
        check_tail(tail)
        check_flag("sampled", sampled)
        if cluster is not None and not sampled:
            raise ValueError(
                "`cluster=` says how the population was sampled. Drop `sampled=False`."
            )
        given_cluster = cluster is not None
        if cluster is None and sampled:
            cluster = own_units(self._design, population)
        given = {"weights": weights, "counts": counts, "cluster": cluster}
        keywords |= {role: values for role, values in given.items() if values is not None}
        versions, populations = [], []
        for values in index:
            fixed = dict(zip(at, values, strict=False))
            rows = encode_with_strata(self._design, population, fixed=fixed, **keywords)
            share, by_unit = population_shares(rows)
            versions.append((rows, share))
            populations.append(Population(self._rows(rows), share, by_unit if sampled else None))
        index = index if index.nlevels > 1 else index.get_level_values(0)
        options = self._hazard_options(self._tail if tail == "constant" else None)
        source = Averages(self._baseline, populations, **options)
        grouped = self._clustered or given_cluster
        references = partial(self._population_references, versions) if grouped else None
        options = {"level": level, "interval": interval, "tail": tail, "references": references}
        return self._tabulated(source, index, times, self._design.follow_up.precision, **options)
