"""`state_probabilities` and the other predictions of a multi-state fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import check_memory, counted, listing
from jaxcox.core.blocks import log_jumps
from jaxcox.core.compiled import run
from jaxcox.data.columns import Mask
from jaxcox.data.design import Design
from jaxcox.data.encoder import NewRows
from jaxcox.data.values import as_numbers, match_levels
from jaxcox.devices import Positions, in_chunks
from jaxcox.inference.bands import percentiles
from jaxcox.inference.bootstrap import Bootstrap
from jaxcox.inference.chains import Chains, Jumps, forgiving
from jaxcox.inference.curves import read_times
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.states import ByState, StateProbabilities
from jaxcox.inference.steps import Times
from jaxcox.models.prediction import on_index
from jaxcox.models.refit import arranged_weights
from jaxcox.models.requests import each_stratum, encode_with_strata, event_times
from jaxcox.models.sample import Sample, arranged_risk
from jaxcox.models.states.stack import Layout, Stack

METHODS = ("exponential", "aalen-johansen")

_REPLICATE_CELLS = 1 << 22


def _distribution(initial: Any, states: pd.Index) -> Float[np.ndarray, " states"]:
    labels = states.tolist()
    if isinstance(initial, Mapping | pd.Series) or np.ndim(initial) == 0:
        given = dict(initial) if isinstance(initial, Mapping | pd.Series) else {initial: 1}
        if unknown := [state for state in given if state not in labels]:
            raise ValueError(f"There is no state {listing(unknown)}, only {listing(labels, 12)}.")
        initial = [given.get(state, 0) for state in labels]
    shares = np.asarray(initial)
    proper = shares.shape == (len(labels),) and shares.dtype.kind in "iuf"
    if not (proper and np.all(shares >= 0) and abs(shares.sum() - 1) < 1e-6):
        raise ValueError(
            "`initial` must be a state, the name of a column of states, or probabilities that sum "
            f"to 1, by state or in the order {listing(labels, 12)}."
        )
    return np.asarray(shares / shares.sum(), float)


def _by_row(new: Any, start: Any, initial: Any, states: pd.Index) -> dict[str, Any]:
    """Those of `start` and `initial` that have a value for each new row."""
    extras = {"start": start} if isinstance(start, str) or np.ndim(start) > 0 else {}
    columns = list(new if isinstance(new, Mapping) else getattr(new, "columns", ()))
    if isinstance(initial, str) and initial not in states.tolist() and initial in columns:
        extras["initial"] = initial
    return extras


class StatePrediction:
    _design: Design
    _layout: Layout
    _centres: Sequence[Float[np.ndarray, " columns"]]
    _stack: Stack
    _first_states: Int[np.ndarray, " rows"]
    _coef: Any
    _replicates: Any

    def _sample_for(self, product_limit: bool) -> Sample:
        sample = self._stack.sample
        if product_limit:  # its jumps are events over numbers at risk, whatever the fit's ties
            risk = arranged_risk(self._stack.design, sample.order, sample.padding, "breslow")
            sample = replace(sample, risk=risk)
        return sample

    def _jumps_of(self, sample: Sample, coefs: Any, weights: Any, product_limit: bool) -> Jumps:
        """With a version for each row of `coefs` and of the sample's `weights`."""
        design, blocks = self._stack.design, self._stack.blocks
        events = event_times(design, sample)
        logs = np.full((len(events.points) + 1, len(coefs)), -np.inf)
        for version, (coef, own) in enumerate(zip(coefs, weights, strict=True)):
            coef = np.pad(coef, (0, len(blocks.reach) - len(coef)))
            arguments = coef, sample.problem._replace(weights=own), sample.risk, blocks
            logs[:-1, version] = run(log_jumps, *arguments, cells=sample.cells)[events.points]
        codes = np.repeat(np.arange(len(events.ends)), np.diff(events.bounds))
        strata = 1 if self._design.strata is None else self._design.strata.max() + 1
        return Jumps(
            self._layout.moves, events.times, *np.divmod(codes, strata), logs, product_limit
        )

    def _own_jumps(self, product_limit: bool) -> Jumps:
        sample = self._sample_for(product_limit)
        return self._jumps_of(sample, [self._coef], [sample.problem.weights], product_limit)

    @cached_property
    def _jumps(self) -> Jumps:
        return self._own_jumps(False)

    @cached_property
    def _counted_jumps(self) -> Jumps | None:
        """Aalen and Johansen's, for a model without covariates."""
        plain = not len(self._layout.names) and self._design.offset is None
        return self._own_jumps(True) if plain else None

    def _entry_shares(self, weights: np.ndarray | None) -> Float[np.ndarray, " states"]:
        counts = self._design.counts
        if counts is not None:
            weights = counts if weights is None else weights * counts
        totals = np.bincount(self._first_states + 1, weights, len(self._layout.states) + 1)[1:]
        return np.asarray(totals / totals.sum())

    @cached_property
    def _entry(self) -> tuple[float, Float[np.ndarray, " states"]]:
        """A time just before any transition, and the states in which subjects are first seen."""
        follow_up = self._design.follow_up
        if follow_up.start is not None:
            origin = min(float(follow_up.start.min()), 0.0)
        elif (origin := min(float(follow_up.time.min()), 0.0)) == follow_up.time.min():
            origin -= max(abs(origin) * 2.0**-48, 1e-300)
        return origin, self._entry_shares(self._design.weights)

    def _beginning(self, rows: NewRows, start: Any, initial: Any) -> tuple[np.ndarray, np.ndarray]:
        """When each row's chain begins, and its probabilities then."""
        states, count, (origin, entry) = self._layout.states, len(rows.offset), self._entry
        if initial is None and start is not None and len(set(self._layout.moves[:, 0])) > 1:
            raise ValueError("With `start=`, say which state holds then, with `initial=`.")
        begin = np.array([origin])
        if "start" in rows.extras:
            begin = forgiving(as_numbers("start", rows.extras["start"]).astype(float))
        elif start is not None:
            begin = forgiving(read_times(start, "start"))
        if "initial" in rows.extras:
            codes = match_levels(initial, rows.extras["initial"], states, "state")
            return np.resize(begin, count), np.eye(len(states))[codes]
        shares = entry if initial is None else _distribution(initial, states)
        return np.resize(begin, count), np.tile(shares, (count, 1))

    def _encode(self, new: Any, curves: bool, **keywords: Any) -> tuple[NewRows, Mask, list]:
        """The main formula's rows; those that no formula lacks; each transition's columns there."""
        design, layout = self._design, self._layout
        if new is None:
            if len(layout.names) or any(value is not None for value in keywords.values()):
                raise ValueError("Pass the rows that you want predictions for.")
            main = each_stratum(design)
        elif curves:
            main = encode_with_strata(design, new, **keywords)
        else:
            main = design.encoder.encode(new, **keywords)
        made = {id(design.encoder): main}
        for encoder in layout.encoders:
            if id(encoder) not in made and encoder.names:
                made[id(encoder)] = replace(encoder, offsets=[], strata=None).encode(new)
        kept = np.all([rows.kept for rows in made.values()], axis=0)
        columns = {key: rows.matrix[kept[rows.kept]] for key, rows in made.items()}
        used = kept[main.kept]
        main = main._replace(
            offset=main.offset[used],
            strata=None if main.strata is None else main.strata[used],
            extras={role: column[used] for role, column in main.extras.items()},
        )
        return main, kept, [columns.get(id(e), np.empty((kept.sum(), 0))) for e in layout.encoders]

    def _eta(self, columns: list, offset: np.ndarray, coef: np.ndarray) -> np.ndarray:
        parts = zip(columns, self._layout.places, strict=True)
        with np.errstate(over="ignore", invalid="ignore"):
            eta = np.column_stack([x @ coef[place] + offset for x, place in parts])
        return np.asarray(np.nan_to_num(eta).clip(-1e300, 1e300))

    def _at_centres(self, coef: np.ndarray) -> Float[np.ndarray, " transitions"]:
        return self._eta([x[None] for x in self._centres], np.zeros(1), coef)[0]  # type: ignore[no-any-return]

    @cached_property
    def _origins(self) -> Float[np.ndarray, " transitions"]:
        return self._at_centres(self._coef)

    def _own_eta(self) -> Float[np.ndarray, "rows transitions"]:
        stacked, places = self._stack, self._layout.places
        eta = np.full((len(self._first_states), len(places)), np.nan)
        columns, _, offset, _ = stacked.sample.problem
        for t, place in enumerate(places):
            own = stacked.transition == t
            at = stacked.sample.position[own]
            centred = self._coef[place] @ columns[: len(place), at] + offset[at]
            eta[stacked.rows[own], t] = centred + self._origins[t]
        return eta

    def predict(self, new: Any = None, *, offset: Any = None) -> pd.DataFrame:
        """The predictor x'coef + offset of each transition, not centred, on the index of `new`.

        By default it is that of the training rows, with NaN where a transition is not open to one.
        """
        if new is None:
            if offset is not None:
                raise ValueError("`offset=` is for new rows. Pass those too.")
            design = self._design
            return on_index(self._own_eta(), design.kept, design.index, self._layout.transitions)  # type: ignore[no-any-return]
        rows, kept, columns = self._encode(new, False, offset=offset)
        eta = self._eta(columns, rows.offset, self._coef)
        return on_index(eta, kept, rows.index, self._layout.transitions)  # type: ignore[no-any-return]

    def baseline(self) -> pd.DataFrame:
        """Each transition's cumulative hazard at its event times, for x = 0."""
        jumps = self._jumps
        with np.errstate(over="ignore"):
            steps = pd.Series(np.exp(jumps.logs[:-1, 0] - self._origins[jumps.transitions]))
        table = self._layout.transitions[jumps.transitions].to_frame(index=False)
        table["time"] = jumps.times
        table["cumulative_hazard"] = steps.groupby([jumps.transitions, jumps.strata]).cumsum()
        if strata := self._design.encoder.strata:
            table["stratum"] = strata.labels.to_flat_index()[jumps.strata]
        return table

    def _resampled(
        self,
        boot: Bootstrap,
        jumps: Jumps,
        own: Chains,
        eta: Any,
        times: Times,
        entry: bool,
        progress: bool | None,
    ) -> Float[np.ndarray, "replicates 2 rows times states"]:
        sample, count = self._sample_for(jumps.product_limit), len(own.start)
        draws = np.nan_to_num(boot._draws)

        def work(numbers: Positions) -> np.ndarray:
            weights = boot._resampler.weights(numbers)
            arranged = arranged_weights(sample, weights.take(self._stack.rows, axis=1))
            versions = self._jumps_of(sample, draws[numbers], arranged, jumps.product_limit)
            version, row = np.divmod(np.arange(len(numbers) * count), count)
            chains = own.select(row)._replace(
                eta=np.concatenate([eta(coef) for coef in draws[numbers]]), version=version
            )
            if entry:
                shares = np.array([self._entry_shares(each) for each in weights])
                chains = chains._replace(initial=shares[version])
            found = versions.follow(chains, times)
            return found.reshape(2, len(numbers), count, *found.shape[2:]).swapaxes(0, 1)

        size = int(np.clip(_REPLICATE_CELLS // len(sample.order), 1, 128))
        found = in_chunks(work, boot.n, size, progress=progress, label="probabilities", share=False)
        return found[boot._sound]

    def state_probabilities(
        self,
        new: Any = None,
        times: Any = None,
        *,
        initial: Any = None,
        start: Any = None,
        method: str | None = None,
        bootstrap: int | Bootstrap | None = None,
        seed: int = 0,
        progress: bool | None = None,
        level: float = 0.95,
        offset: Any = None,
        strata: Any = None,
    ) -> StateProbabilities:
        """The probability of each state, and the expected time in it, for fixed covariates.

        Args:
            new: Rows in the form that the model was given. A model without covariates needs none,
                and then gives a row for each stratum.
            times: On the model's time scale; by default, every event time. Before `start` the
                result is NaN.
            initial: The state at `start`: a label, probabilities by label or in the order of
                `states`, or the name of a column of `new`. By default, the mix of states in which
                subjects were first seen.
            start: A number, an array or a column name. Transitions after it count; by default all.
            method: "exponential" multiplies the matrix exponentials of the hazards' jumps.
                "aalen-johansen" is the product limit, and the default without covariates.
            bootstrap: For standard errors and limits: a number of replicates, or the result of
                this fit's `bootstrap()`.
            seed, progress: As for `bootstrap()`. The seed is for a number of replicates.
            level: Of the limits.
            offset, strata: For the new rows, if the model was given its own as arrays.
        """
        critical_value(level)
        if method not in (None, *METHODS):
            raise ValueError(f"`method` must be one of {listing(METHODS)}, not {method!r}.")
        if method == "aalen-johansen" and self._counted_jumps is None:
            raise ValueError(
                "The Aalen-Johansen estimator has no covariates or offset. Fit `~ 1`, or "
                "`~ strata(group)` for an estimate in each group."
            )
        jumps = (None if method == "exponential" else self._counted_jumps) or self._jumps
        states = self._layout.states
        extras = _by_row(new, start, initial, states)
        rows, kept, x = self._encode(new, True, offset=offset, strata=strata, **extras)
        count, (begin, shares) = len(rows.offset), self._beginning(rows, start, initial)
        if times is None:
            times = np.unique(jumps.times[jumps.times > begin.min(initial=np.inf)])
        times = read_times(times)
        times.flags.writeable = False

        boot = None if bootstrap is None else self._replicates(bootstrap, seed, progress)
        check_memory(
            6.0 * len(kept) * len(times) * len(states) * (1 + (boot.n if boot else 0)),
            f"Probabilities for {counted(len(kept), 'row')} at {counted(len(times), 'time')}",
            "Pass fewer `times`, or fewer rows at once.",
        )

        def eta(coef: np.ndarray) -> np.ndarray:
            return self._eta(x, rows.offset, coef) - self._at_centres(coef)

        own, zeros = self._eta(x, rows.offset, self._coef) - self._origins, np.zeros(count, np.intp)
        stratum = zeros if rows.strata is None else rows.strata
        chains = Chains(own, stratum, shares, begin, zeros)
        arrays = {"estimate": jumps.follow(chains, times)}
        if boot:
            draws = self._resampled(boot, jumps, chains, eta, times, initial is None, progress)
            arrays["se"] = draws.std(axis=0, ddof=1)
            arrays["lower"], arrays["upper"] = percentiles(draws, level)
        if not kept.all():
            place = np.where(kept, np.cumsum(kept), 0)
            gap = np.full((2, 1, len(times), len(states)), np.nan)
            arrays = {name: np.hstack([gap, part])[:, place] for name, part in arrays.items()}

        common = rows.index, times, states.copy(), level, boot.notes if boot else ()
        chance, spent = ({name: part[i] for name, part in arrays.items()} for i in (0, 1))
        title = "Aalen-Johansen estimate" if jumps.product_limit else "State probabilities"
        expected = ByState("Expected time in each state", *common, spent)
        return StateProbabilities(title, *common, chance, expected, jumps, chains, kept)
