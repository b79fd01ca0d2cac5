"""`state_probabilities` and the other predictions of a multi-state fit."""

from collections.abc import Callable, Sequence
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
from jaxcox.inference.bands import percentiles, standard_errors
from jaxcox.inference.bootstrap import Bootstrap
from jaxcox.inference.chains import Beyond, Chains, Jumps
from jaxcox.inference.curves import Tail, check_tail, read_times, warn_past_follow_up
from jaxcox.inference.hypotheses import critical_value
from jaxcox.inference.risk_table import tail_weights
from jaxcox.inference.states import ByState, StateProbabilities
from jaxcox.inference.steps import Chosen, Times
from jaxcox.models.prediction import on_index
from jaxcox.models.refit import arranged_weights
from jaxcox.models.requests import each_stratum, encode_with_strata, event_times
from jaxcox.models.sample import Sample, arranged_risk
from jaxcox.models.states.entry import given_by_row, given_mix, opening_rows, rows_at, state_shares
from jaxcox.models.states.stack import Layout, Stack
from jaxcox.round_off import coarsest, snap

METHODS = ("exponential", "aalen-johansen")

_REPLICATE_CELLS = 1 << 22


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

    @cached_property
    def _ends(self) -> Float[np.ndarray, "strata states"]:
        """The last time at which anyone is observed in a state, or in one that it leads to."""
        design, states, count = self._design, self._row_states, len(self._layout.states)
        strata = np.zeros(len(states), np.intp) if design.strata is None else design.strata
        ends, known = np.full((strata.max() + 1, count), -np.inf), states >= 0
        np.maximum.at(ends, (strata[known], states[known]), design.follow_up.time[known])
        source, target = self._layout.moves.T
        for _ in range(count):
            np.maximum.at(ends, (slice(None), source), ends[:, target])
        return ends

    @cached_property
    def _tail(self) -> Float[np.ndarray, " entries"]:
        return tail_weights(self._stack.design)

    @cached_property
    def _row_states(self) -> Int[np.ndarray, " rows"]:
        """The state that each row is spent in."""
        states = self._first_states.copy()
        states[self._stack.rows] = self._layout.moves[self._stack.transition, 0]
        return states

    def _mix(self, rows: Mask, weights: np.ndarray) -> Float[np.ndarray, "strata states"]:
        return state_shares(self._design, self._row_states, len(self._layout.states), rows, weights)

    @cached_property
    def _entry(self) -> tuple[float, Float[np.ndarray, "strata states"]]:
        """A time just before any transition, and the mix of states then."""
        design, follow_up = self._design, self._design.follow_up
        if follow_up.start is not None:
            origin = min(float(follow_up.start.min()), 0.0)
        elif (origin := min(float(follow_up.time.min()), 0.0)) == follow_up.time.min():
            origin -= max(abs(origin) * 2.0**-48, 1e-300)
        return origin, self._mix(opening_rows(design, self._first_states >= 0), design.case_weights)

    def _default_mix(self, start: Times | None, strata: Chosen) -> Callable[[Any], np.ndarray]:
        """From a replicate's weights, or None for the fit's own, to each chain's first state."""
        design, sources = self._design, np.unique(self._layout.moves[:, 0])
        if start is not None and len(sources) == 1:
            return lambda weights: np.eye(len(self._layout.states))[sources[0] + 0 * strata]
        if start is not None and len(self._layout.names):
            if np.any(start > self._entry[0]):
                raise ValueError("With `start=`, say which state holds then, with `initial=`.")
            start = None
        entry = np.atleast_2d(self._entry[1])
        mixed = np.count_nonzero(entry, axis=1).max() > 1
        if (
            design.id is None
            and start is None
            and mixed
            and entry[:, self._layout.moves[:, 1]].any()
        ):
            raise ValueError(
                "Some rows begin in a state that a transition leads to, and may be a subject's "
                "later stay. Say where subjects begin, with `initial=`; or fit with `id=`, which "
                "is `id=range(len(data))` if each row is its own subject."
            )

        def mix(weights: np.ndarray | None) -> np.ndarray:
            if start is None and weights is None:
                return entry[strata % len(entry)]
            weights = design.case_weights if weights is None else weights * design.repeats
            if start is None:
                return self._mix(opening_rows(design, self._first_states >= 0), weights)[strata]
            shares = np.empty((len(strata), entry.shape[1]))
            for time in np.unique(start):
                shares[start == time] = self._mix(rows_at(design, time), weights)[
                    strata[start == time]
                ]
            return shares

        if np.isnan(mix(None)).any():
            raise ValueError(
                "Nobody is observed at `start`. Say which state holds, with `initial=`."
            )
        return mix

    def _beginning(
        self, rows: NewRows, start: Any, initial: Any, strata: Chosen
    ) -> tuple[Times, Callable[[Any], np.ndarray]]:
        """When each row's chain begins; and its probabilities then, as from `_default_mix`."""
        states, count, begin = self._layout.states, len(rows.offset), np.array([self._entry[0]])
        if "start" in rows.extras:
            begin = self._snap(own := as_numbers("start", rows.extras["start"]), own)
        elif start is not None:
            begin = self._snap(read_times(start, "start"), start)
        begin = np.resize(begin, count)
        if initial is None:
            return begin, self._default_mix(None if start is None else begin, strata)
        if "initial" in rows.extras:
            shares = np.eye(len(states))[
                match_levels(initial, rows.extras["initial"], states, "state")
            ]
        else:
            shares = np.tile(given_mix(initial, states), (count, 1))
        return begin, lambda weights: shares

    def _snap(self, times: np.ndarray, asked: Any, more: Times | tuple[()] = ()) -> Times:
        grid = np.unique(np.concatenate([self._jumps.times, np.ravel(self._ends), more]))
        return snap(times, grid, coarsest(self._design.follow_up.precision, asked))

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
        eta: Callable[[np.ndarray], np.ndarray],
        initial: Callable[[Any], np.ndarray],
        asked: tuple[Times, Beyond],
        progress: bool | None,
    ) -> Float[np.ndarray, "replicates 2 rows times states"]:
        sample, count = self._sample_for(jumps.product_limit), len(own.start)

        def curves(draws: np.ndarray, weights: np.ndarray) -> np.ndarray:
            arranged = arranged_weights(sample, weights.take(self._stack.rows, axis=1))
            versions = self._jumps_of(sample, draws, arranged, jumps.product_limit)
            version, row = np.divmod(np.arange(len(draws) * count), count)
            shares = np.concatenate([initial(each) for each in weights])
            chains = own.select(row)._replace(
                eta=np.concatenate([eta(coef) for coef in draws]),
                initial=np.where(np.isnan(shares), own.initial[row], shares),
                version=version,
            )
            found = versions.follow(chains, *asked)
            return found.reshape(2, len(draws), count, *found.shape[2:]).swapaxes(0, 1)

        size = int(np.clip(_REPLICATE_CELLS // len(sample.order), 1, 128))
        return boot._resampled(curves, size, progress)

    def state_probabilities(
        self,
        new: Any = None,
        times: Any = None,
        *,
        initial: Any = None,
        start: Any = None,
        tail: Tail = None,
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
                `states`, or the name of a column of `new`. By default, the mix of states in the
                row's stratum at that time.
            start: A number, an array or a column name. Transitions after it count; by default all.
            tail: What happens after the follow-up of a row's stratum has ended, as in a Cox fit's
                `survival`. With "constant", each transition's own last hazard goes on.
            method: "exponential" multiplies the matrix exponentials of the hazards' jumps.
                "aalen-johansen" is the product limit, and the default without covariates.
            bootstrap: For standard errors and limits: a number of replicates, or the result of
                this fit's `bootstrap()`.
            seed, progress: As for `bootstrap()`. The seed is for a number of replicates.
            level: Of the limits.
            offset, strata: For the new rows, if the model was given its own as arrays.
        """
        critical_value(level)
        check_tail(tail)
        if method not in (None, *METHODS):
            raise ValueError(f"`method` must be one of {listing(METHODS)}, not {method!r}.")
        if method == "aalen-johansen" and self._counted_jumps is None:
            raise ValueError(
                "The Aalen-Johansen estimator has no covariates or offset. Fit `~ 1`, or "
                "`~ strata(group)` for an estimate in each group."
            )
        jumps = (None if method == "exponential" else self._counted_jumps) or self._jumps
        states = self._layout.states
        extras = given_by_row(new, start, initial, states)
        rows, kept, x = self._encode(new, True, offset=offset, strata=strata, **extras)
        zeros = np.zeros(len(rows.offset), np.intp)
        stratum = zeros if rows.strata is None else rows.strata
        (begin, shares), asked = self._beginning(rows, start, initial, stratum), times
        if times is None:
            times = np.unique(jumps.times[jumps.times > begin.min(initial=np.inf)])
        times = read_times(times)
        times.flags.writeable = False
        clock = self._snap(times, asked, () if start is None else begin)
        beyond = Beyond(np.atleast_2d(self._ends), tail, self._tail if tail == "constant" else None)

        boot = None if bootstrap is None else self._replicates(bootstrap, seed, progress)
        check_memory(
            6.0 * len(kept) * len(times) * len(states) * (1 + (boot.n if boot else 0)),
            f"Probabilities for {counted(len(kept), 'row')} at {counted(len(times), 'time')}",
            "Pass fewer `times`, or fewer rows at once.",
        )

        def eta(coef: np.ndarray) -> np.ndarray:
            return self._eta(x, rows.offset, coef) - self._at_centres(coef)

        own = self._eta(x, rows.offset, self._coef) - self._origins
        chains = Chains(own, stratum, shares(None), begin, zeros)
        arrays = {"estimate": jumps.follow(chains, clock, beyond)}
        unknown = np.isnan(arrays["estimate"][0, ..., 0]) & (clock >= begin[:, None])
        if asked is not None and unknown.any():
            warn_past_follow_up(int(unknown.sum()), beyond.of(chains)[unknown.any(axis=1)][0])
        if boot:
            extended = beyond._replace(tail=tail or "level")
            draws = self._resampled(boot, jumps, chains, eta, shares, (clock, extended), progress)
            draws = np.where(np.isnan(arrays["estimate"]), np.nan, draws)
            arrays["se"] = standard_errors(draws)
            limits = percentiles(draws, level, boot._resampler.few).clip(0)
            limits[:, 0] = limits[:, 0].clip(max=1)
            arrays["lower"], arrays["upper"] = limits
        if not kept.all():
            place = np.where(kept, np.cumsum(kept), 0)
            gap = np.full((2, 1, len(times), len(states)), np.nan)
            arrays = {name: np.hstack([gap, part])[:, place] for name, part in arrays.items()}

        notes = boot.notes if boot else ()
        notes += (f"Limits are {boot._resampler.few}.",) if boot and boot._resampler.few else ()
        common = rows.index, times, states.copy(), level, notes
        chance, spent = ({name: part[i] for name, part in arrays.items()} for i in (0, 1))
        title = "Aalen-Johansen estimate" if jumps.product_limit else "State probabilities"
        expected = ByState("Expected time in each state", *common, spent)
        return StateProbabilities(title, *common, chance, expected, jumps, chains, beyond, kept)
