"""Follow-up cut into intervals: those in which each row is at risk, and whether it fails."""

from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from jaxcox.checks import counted
from jaxcox.data.columns import Mask, read_column
from jaxcox.data.design import Design, FollowUp
from jaxcox.data.values import as_numbers
from jaxcox.times import tied_ranks

type Cuts = Float[np.ndarray, " intervals+1"]
type Counts = Int[np.ndarray, " rows"]
type Values = Float[np.ndarray, " rows"]
type Partial = bool | Literal["share"]  # how an interval counts for a row censored inside it

_MOST_DEFAULT_CUTS = 200
_MANY_CENSORED = 20  # with fewer in an interval, chance outweighs the error


@dataclass(frozen=True)
class Intervals:
    """Interval k is (cuts[k - 1], cuts[k]]. A row is at risk in intervals start + 1 .. stop."""

    cuts: Cuts
    start: Counts
    stop: Counts
    event: Mask  # in its last interval
    share: Values  # the weight of that interval, which is below 1 only if censored inside it
    notes: tuple[str, ...]
    doubts: tuple[str, ...]  # notes that deserve a warning

    def totals(self, weights: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """How many rows are at risk in each interval, each by its share, and how many fail."""
        weights = np.ones(len(self.stop), np.int64) if weights is None else weights
        size, partly = len(self.cuts), self.share < 1
        enter, leave, fail = (
            np.bincount(index, values, size).astype(weights.dtype)
            for index, values in (
                (self.start, weights),
                (self.stop - partly, weights),
                (self.stop, weights * self.event),
            )
        )
        at_risk = np.cumsum((leave - enter)[:0:-1])[::-1]
        if partly.any():
            at_risk = at_risk + np.bincount(self.stop, weights * self.share * partly, size)[1:]
        return at_risk, fail[1:]

    def shares(self, row: np.ndarray, number: np.ndarray) -> Values:
        """The weight of each `row` in the interval of that `number`."""
        return np.where(number == self.stop[row], self.share[row], 1)

    def expand(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each row and interval at risk: the row, the interval's number and the outcome."""
        lengths = self.stop - self.start
        row = np.repeat(np.arange(len(lengths)), lengths)
        ends = np.cumsum(lengths)
        number = np.arange(1, len(row) + 1) + (self.stop - ends)[row]
        outcome = np.zeros(len(row), np.int64)
        outcome[ends[self.event] - 1] = 1
        return row, number, outcome

    @property
    def size(self) -> int:
        return int(np.sum(self.stop - self.start, dtype=np.int64))


def interval_index(cuts: Cuts) -> pd.IntervalIndex:
    return pd.IntervalIndex.from_breaks(cuts, name="interval")


def _chosen_cuts(count: int | None, follow_up: FollowUp) -> np.ndarray:
    times = np.sort(follow_up.time[follow_up.event]).astype(float)
    if count is not None:
        if count < 1:
            raise ValueError(f"`cuts` must ask for 1 interval or more, not {count}.")
        count = min(count, len(times))
        times = times[-(-np.arange(1, count + 1) * len(times) // max(count, 1)) - 1]
    cuts = times[np.unique(tied_ranks(times), return_index=True)[1]]
    if count is None and len(cuts) > _MOST_DEFAULT_CUTS:
        raise ValueError(
            f"There are {len(cuts):,} distinct event times, too many for an interval each. Pass "
            "`cuts`: the ends of the intervals, or how many you want."
        )
    return cuts


def read_cuts(cuts: Any, follow_up: FollowUp) -> Cuts:
    """The ends of the intervals, beginning at 0 if any row is at risk from then."""
    chosen = cuts is None or (isinstance(cuts, int | np.integer) and not isinstance(cuts, bool))
    if chosen:
        ends = _chosen_cuts(cuts, follow_up)
    elif np.ndim(cuts) != 1:
        raise ValueError(f"`cuts` must be a list of times or a number of intervals, not {cuts!r}.")
    else:
        column = read_column(cuts, "cuts")
        ends = np.array(as_numbers("cuts", column) if column.missing is None else [np.nan], float)
        if not np.isfinite(ends).all() or np.any(np.diff(tied_ranks(ends)) <= 0):
            raise ValueError("`cuts` must be finite times in increasing order, each given once.")
    if len(ends):
        zero, lowest = follow_up.snap([0, ends[0]])
        first = zero if follow_up.start is None else follow_up.values[0]
        if first < lowest and (chosen or first <= zero < lowest):
            ends = np.append(first if chosen else 0.0, ends)
    if len(ends) < 2:
        raise ValueError("`cuts` leaves no interval. Pass their ends, as in `[0, 30, 60]`.")
    return ends


def _spell_ends(design: Design) -> Counts:
    """For each row, the last of its subject's rows that follow on without a gap or an event."""
    follow_up = design.follow_up
    rows = np.arange(len(follow_up.event))
    if design.id is None or follow_up.start_rank is None:
        return rows
    order = np.lexsort((follow_up.time_rank, design.id.codes))
    this, then = order[:-1], order[1:]
    goes_on = design.id.codes[this] == design.id.codes[then]
    goes_on &= (follow_up.time_rank[this] == follow_up.start_rank[then]) & ~follow_up.event[this]
    lasts = np.flatnonzero(np.append(~goes_on, True))
    rows[order] = np.repeat(order[lasts], np.diff(lasts, prepend=-1))
    return rows


def _seem_linked(follow_up: FollowUp, inside: Mask) -> bool:
    """Whether most rows that begin inside an interval could each carry on from a censored one."""
    if follow_up.start_rank is None or not inside.any():
        return False
    size = int(follow_up.time_rank.max()) + 1
    begun = np.bincount(follow_up.start_rank[inside], minlength=size)
    ended = np.bincount(follow_up.time_rank[~follow_up.event], minlength=size)
    return bool(np.minimum(begun, ended).sum() > begun.sum() / 2)


def _shares(time: Counts, event: Mask, weights: Values, outlasting: float) -> Values:
    """For the rows that end in one interval (a, b], the part of it that each has survived.

    With F the interval's own Kaplan-Meier risk, the share at c is odds F(c) / odds F(b). These are
    the weights under which events / rows at risk is F(b), wherever the events fall. `outlasting` is
    the weight of the other rows that begin the interval.
    """
    place = np.unique(time, return_inverse=True)[1]
    failed, censored = (np.bincount(place, weights * rows) for rows in (event, ~event))
    later = np.append(np.cumsum((failed + censored)[:0:-1])[::-1], 0)
    with np.errstate(divide="ignore", invalid="ignore"):  # if nobody fails, or everybody
        odds = np.expm1(np.cumsum(np.log1p(failed / (outlasting + later + censored))))
        return np.nan_to_num(odds / odds[-1])[place]


def _with_shares(
    completed: Intervals, weights: Values, time: Counts, ending: Counts, cut_short: Mask
) -> Intervals:
    """Add the intervals in which rows are `cut_short`. `ending` is 0 for a row that goes on."""
    stop, share = completed.stop.copy(), completed.share.copy()
    through = completed.stop - ((ending > 0) & ~cut_short)
    outlasting = replace(completed, stop=through)
    number, weight = outlasting.totals(None)[0], outlasting.totals(weights)[0]
    ends = pd.Series(ending).groupby(ending).indices
    for k in np.unique(ending[cut_short]):
        rows, others = ends[k], weight[k - 1] if number[k - 1] else 0
        found = _shares(time[rows], completed.event[rows], weights[rows], others)
        adding = cut_short[rows] & (found > 0)
        stop[rows[adding]], share[rows[adding]] = k, found[adding]
    return replace(completed, stop=stop, share=share)


def _censoring_note(
    design: Design, found: Intervals, ending: Counts, inside: Mask, partial: Partial
) -> tuple[str | None, bool]:
    """What censoring does to the hazards, and whether that is grave.

    `inside` marks the rows that end short of the end of their interval. Where all events fall on an
    interval's end, those censored before were never at risk of one, and no harm is done.
    """
    cuts, counts = found.cuts, design.counts
    failed, censored = (
        np.bincount(ending[rows], None if counts is None else counts[rows], len(cuts))[1:]
        for rows in (inside & found.event, inside & ~found.event)
    )
    censored = censored * ((failed > 0) | (partial is True))
    if not censored.any():
        return None, False
    whole = replace(found, stop=np.maximum(found.stop, ending), share=np.ones(len(ending)))
    share = censored / np.maximum(whole.totals(counts)[0], 1)
    k = int(share.argmax())
    rule = {
        "share": "count for the share of it that they survived",
        True: "count as surviving it, which understates its hazard",
        False: "are left out of it, which overstates its hazard",
    }[partial]
    note = (
        f"Those censored inside an interval ({int(censored.sum()):,}) {rule}. They are "
        f"{share[k]:.0%} of those who begin ({cuts[k]:.10g}, {cuts[k + 1]:.10g}], the most of any."
    )
    if partial == "share":
        return note, False
    grave = bool(np.any((share > 0.5) & (censored >= _MANY_CENSORED)))
    return f"{note} The default, `partial='share'`, has no such bias.", grave


def cut_follow_up(design: Design, cuts: Any, partial: Partial) -> Intervals:
    """A row serves the intervals that begin within it. Its spell says how those end."""
    if partial not in ("share", True, False):
        raise ValueError(f"`partial` must be 'share', True or False, not {partial!r}.")
    partial = partial if partial == "share" else bool(partial)
    follow_up, rows = design.follow_up, len(design.follow_up.event)
    cuts = read_cuts(cuts, follow_up)
    edges, ranks = follow_up.snap(cuts), follow_up.time_rank
    if follow_up.start_rank is not None:
        ranks = np.concatenate([ranks, follow_up.start_rank])
    # How many cuts come before each time, and at or before it; read from tables, which is faster.
    before, reached = (
        np.searchsorted(edges, follow_up.values, side)[ranks] for side in ("left", "right")
    )
    width, own = len(cuts) - 1, before[:rows]
    if follow_up.start is None and (early := design.total(follow_up.event & (own == 0))):
        raise ValueError(
            f"{counted(early, 'event')} at or before time {cuts[0]:g} would lie in no interval. "
            f"Begin `cuts` earlier, as at {follow_up.time.min() - 1:g}, or move those times later."
        )

    last = _spell_ends(design)
    fails = follow_up.event[last]
    end = np.where(fails | (partial is True), own[last], reached[last] - 1)
    start = np.zeros(rows, np.intp) if follow_up.start is None else before[rows:].clip(max=width)
    stop = np.maximum(np.minimum(own, end).clip(max=width), start)
    event = fails & (stop == end) & (stop > start)

    notes, doubts = [], []
    if late := design.total(follow_up.event & (own > width)):
        notes.append(f"{counted(late, 'event')} after the last cut, {cuts[-1]:g}, censored there.")
    if lost := design.total(follow_up.event) - design.total(event) - late:
        doubts.append(
            f"{counted(lost, 'event')} left out, for coming before the subject's first whole "
            "interval. Narrower or earlier `cuts` keep more."
        )
    inside = (before[rows:] == reached[rows:]) & (before[rows:] > 0) & (before[rows:] <= width)
    if design.id is None and _seem_linked(follow_up, inside):
        doubts.append(
            "Rows begin inside intervals, at times when others end, but without `id=` each is a "
            "subject that enters late and loses that interval. Pass `id=`; if each row is its own "
            "subject, `id=range(len(data))`."
        )
    spans = start.astype(np.int32), stop.astype(np.int32)
    found = Intervals(cuts, *spans, event, np.ones(rows), (), ())
    # The interval in which a spell ends. The one row that serves it speaks for the spell.
    ending = np.where((own == own[last]) & (start < own) & (own <= width), own, 0)
    inside = (ending > 0) & (ending == reached[last])
    if partial == "share" and (cut_short := inside & ~event).any():
        time = follow_up.time_rank[last]
        found = _with_shares(found, design.case_weights, time, ending, cut_short)
        latest = time == time.max()
        if (k := found.stop[latest & cut_short].max(initial=0)) == ending[latest].max() > 0:
            doubts.append(
                f"Follow-up ends at {follow_up.values[-1]:.10g}, inside ({cuts[k - 1]:.10g}, "
                f"{cuts[k]:.10g}], whose hazard covers only the time until then. End `cuts` there."
            )
    note, grave = _censoring_note(design, found, ending, inside, partial)
    (doubts if grave else notes).extend([note] if note else [])
    return replace(found, notes=tuple(notes), doubts=tuple(doubts))
