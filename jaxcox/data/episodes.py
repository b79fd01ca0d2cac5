"""`episodes`: a table of subjects and tables of dated records become (start, stop] rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from jaxcox.checks import counted, listing
from jaxcox.data.columns import Mask
from jaxcox.data.frames import EXACT_IN_FLOATS
from jaxcox.data.tables import (
    Clock,
    Records,
    Times,
    as_table,
    censor,
    column_of,
    in_precision,
    is_missing,
    no_event,
    read_records,
)
from jaxcox.errors import DataWarning, warn
from jaxcox.times import tied_ranks

type Keys = Int[np.ndarray, " rows"]  # subject * the number of distinct times + the time's rank

_NEVER = 280 * 365  # days from 1970: a later date, such as 9999-12-31, stands for none
_OUTCOME = ("start", "stop", "event")
_WORDS = {
    "before_start": "before follow-up starts (known from the first row)",
    "first_day": "on its first day (known from the first row)",
    "same_day": "on the same day as an earlier one",
    "last_day": "on its last day (too late to be used)",
    "after_end": "after it ends (not used)",
    "unknown_id": "of no subject with follow-up (not used)",
    "no_date": "without a date (not used)",
}


@dataclass(frozen=True)
class _Spells:
    """Each subject's follow-up, before its origin is subtracted."""

    origin: Times
    begin: Times
    finish: Times
    event: Mask
    extended: Mask  # whether the end lies after the censoring date


def _refuse(bad: Mask, ids: pd.Series, problem: str, remedy: str) -> None:
    if bad.any():
        raise ValueError(
            f"{problem} for {counted(int(bad.sum()), 'subject')} "
            f"(`{ids.name}` {listing(ids[bad][:3])}). {remedy}"
        )


def _spells(
    times: Sequence[Times],
    ids: pd.Series,
    given: Mapping[str, Any],
    status: pd.Series | None,
    censored: Any,
    clock: Clock,
) -> _Spells:
    start, end, censor_at, entry = map(clock.snap, times)
    ended = ~np.isnan(end)
    if status is not None:
        event, happened = status.name, status.ne(censored).to_numpy(bool)
        problem = f"`{event}` marks an event but `{given['end']}` is missing"
        _refuse(happened & ~ended, ids, problem, "Give the date of each event.")
        ended = happened
    finish, dated = np.fmin(end, censor_at), ~np.isnan(start)
    remedy = "Give the date up to which they are known to be at risk as `censor_at=`."
    _refuse(np.isnan(finish) & dated, ids, f"`{given['end']}` is missing", remedy)
    never = (finish / clock.unit > _NEVER) & (clock.unit > 1)
    _refuse(never, ids, f"`{given['end']}` is a placeholder, centuries ahead,", remedy)
    ranks = tied_ranks(np.nan_to_num([start, end, censor_at]))  # round-off decides nothing
    problem = f"`{given['end']}` is earlier than `{given['start']}`"
    _refuse((end < start) & (ranks[1] < ranks[0]), ids, problem, "Correct or drop them.")
    extended = (end > censor_at) & (ranks[1] > ranks[2])
    return _Spells(start, np.fmax(start, entry), finish, ended & ~extended, extended)


def _named(tables: Any, default: str) -> dict[str, Any]:
    if isinstance(tables, list | tuple):
        return {f"{default}{i + 1}": table for i, table in enumerate(tables)}
    if isinstance(tables, Mapping):
        return {str(name): table for name, table in tables.items()}
    return {} if tables is None else {default: tables}


def _with_room_for_gaps(values: pd.Series) -> pd.Series:
    """Beside a missing value pandas makes floats of integers, which large ones do not survive."""
    large = values.dtype.kind in "iu" and (values.abs() >= EXACT_IN_FLOATS).any()
    return values.convert_dtypes() if large else values


def _with_initial(values: pd.Series, initial: pd.Series) -> pd.Series:
    """One after the other. Categories survive if those of either cover all the values."""
    parts = [_with_room_for_gaps(part.mask(is_missing(part))) for part in (values, initial)]
    joined = pd.concat([part for part in parts if len(part)], ignore_index=True)
    for dtype in (initial.dtype, values.dtype):
        if isinstance(dtype, pd.CategoricalDtype) and joined.dropna().isin(dtype.categories).all():
            return joined.astype(dtype)
    return joined


def _measured(records: Records, rename: bool) -> Records:
    if records.columns.shape[1] == 0:
        raise ValueError(f"`{records.name}` has no column of values. Pass it as `events=`.")
    if rename and records.columns.shape[1] == 1:
        return replace(records, columns=records.columns.set_axis([records.name], axis=1))
    return records


class _Timeline:
    """The rows, as sorted keys: one for each start of follow-up and each record inside it."""

    def __init__(self, spells: _Spells, tables: Sequence[Records], unit: float) -> None:
        origin = np.append(spells.origin, np.nan)  # the last is for records of no subject
        parts = [spells.begin - spells.origin, spells.finish - spells.origin]
        parts += [records.time - origin[records.subject] for records in tables]
        pooled = np.nan_to_num(np.concatenate(parts)) / unit
        ranks = tied_ranks(pooled)
        self.times = np.empty(ranks.max() + 1)
        self.times[ranks[::-1]] = pooled[::-1]  # among times tied by round-off, the subjects' own
        begin, finish, *ranked = np.split(ranks, np.cumsum([len(part) for part in parts])[:-1])
        self.followed = (begin < finish) & ~np.isnan(spells.origin)
        self.size = np.int64(len(self.times))

        self.records: list[tuple[Keys, Keys]] = []  # each table's keys, and the rows they are from
        self.counts: list[dict[str, int]] = []
        starts = [(np.arange(len(begin)) * self.size + begin)[self.followed]]
        for records, rank in zip(tables, ranked, strict=True):
            known = np.append(self.followed, False)[records.subject]
            rows = np.flatnonzero(known & ~np.isnan(records.time))
            keys = records.subject[rows] * self.size + rank[rows]
            order = np.argsort(keys, kind="stable")
            keys, rows = keys[order], rows[order]
            rank, first, last = rank[rows], *(x[records.subject[rows]] for x in (begin, finish))
            within = (first < rank) & (rank < last)
            kinds = {
                "before_start": rank < first,
                "first_day": rank == first,
                "within": within,
                "last_day": rank == last,
                "after_end": rank > last,
                "unknown_id": ~known,
                "no_date": known & np.isnan(records.time),
                "same_day": keys[1:] == keys[:-1],
            }
            self.counts.append({kind: int(mask.sum()) for kind, mask in kinds.items()})
            self.records.append((keys, rows))
            starts.append(keys[within])

        keys = np.sort(np.concatenate(starts))
        self.keys = keys[np.diff(keys, prepend=-1) > 0]
        self.subject, rank = np.divmod(self.keys, self.size)
        self.last = np.diff(self.subject, append=-1) != 0
        self.start = self.times[rank]
        self.stop = self.times[np.where(self.last, finish[self.subject], np.roll(rank, -1))]

    def history(self, keys: Keys) -> tuple[Keys, Keys]:
        """How many of its subject's records each row knows at its start, and the latest or -1."""
        upto = np.searchsorted(keys, self.keys, "right")
        count = upto - np.searchsorted(keys, self.subject * self.size)
        return count, np.where(count > 0, upto - 1, -1)

    def event_columns(self, name: str, keys: Keys) -> list[tuple[str, Any]]:
        count, latest = self.history(keys)
        time = np.append(self.times[keys % self.size], np.nan)[latest]
        return [(name, count.clip(max=1)), (f"{name}_count", count), (f"{name}_time", time)]

    def carried(self, values: pd.Series, keys: Keys, rows: Keys, initial: Any) -> pd.Series:
        """The latest value that is not missing; until there is one, the subject's initial one."""
        present = ~is_missing(values)[rows]
        latest = self.history(keys[present])[1]
        source = np.append(rows[present], -1)[latest]
        if initial is not None:
            source = np.where(source < 0, len(values) + self.subject, source)
            values = _with_initial(values, initial)
        return _with_room_for_gaps(values).reindex(source).reset_index(drop=True)


def _notes(report: Mapping[str, Mapping[str, int]], measured: Sequence[str]) -> list[str]:
    subjects, notes = report["subjects"], []
    if subjects["no_start"]:
        notes.append(f"{counted(subjects['no_start'], 'subject')} dropped for having no start.")
    if subjects["no_follow_up"]:
        notes.append(
            f"{counted(subjects['no_follow_up'], 'subject')} dropped for spending no time under "
            f"observation, losing {counted(subjects['events_lost'], 'event')}."
        )
    if subjects["end_after_censoring"]:
        number = counted(subjects["end_after_censoring"], "subject")
        notes.append(f"{number} censored at `censor_at`, as the end is later.")
    for name, counts in report.items():
        usual = ("before_start", "first_day") if name in measured else ()  # baseline values
        kinds = [kind for kind in _WORDS if counts.get(kind) and kind not in usual]
        if kinds:
            notes.append(f"`{name}`: {', '.join(f'{counts[k]:,} {_WORDS[k]}' for k in kinds)}.")
    return notes


def episodes(
    subjects: Any,
    *,
    id: str,
    start: Any,
    end: Any,
    censor_at: Any = None,
    events: Any = None,
    values: Any = None,
    entry: Any = None,
    event: str | None = None,
    censored: Any = None,
    date: str | Sequence[str] | None = None,
) -> pd.DataFrame:
    """Build (start, stop] rows from tables with dates. A row knows only what preceded its start.

    `start`, `end`, `censor_at` and `entry` each take a column's name, or one time for everyone.
    Times are all dates, which give days, or all numbers.

    Args:
        subjects: A table with one row a subject. Its other columns are copied to each row.
        id: The column that identifies a subject, in every table.
        start: When the subject's clock starts.
        end: When the event happened; missing if it has not.
        censor_at: The last time observed, such as the date of the extract.
        events: Tables of dated events by name, as in `{"claim": claims}`. Each gives the columns
            `claim` (1 once there has been one), `claim_count` and `claim_time` (of the latest).
        values: A table of dated measurements, or several. Each column is carried forward. In a
            dict, the key names a table's only column of values.
        entry: When observation begins, for subjects who started earlier.
        event: A column that says what happened at `end`: 0/1, or one of several causes. A
            subject's last row keeps its value.
        censored: The value of `event` that means no event; by default 0 or False.
        date: The column, or columns, that date the rows of `events` and `values`. By default,
            each table's only column of dates.

    Returns:
        Rows with the id, `start`, `stop`, `event` and the covariates. `rows.attrs["report"]`
        counts where the records of each table fell.
    """
    table, clock = as_table(subjects, "subjects"), Clock()
    if not len(table):
        raise ValueError("`subjects` has no rows.")
    ids = column_of(table, id, "`subjects`")
    remedy = "`subjects` needs one row a subject; put dated records in `events=` or `values=`."
    _refuse(
        ids.duplicated().to_numpy() | is_missing(ids), ids, "The id is missing or repeats", remedy
    )
    given = {"start": start, "end": end, "censor_at": censor_at, "entry": entry}
    times = [clock.read_argument(*pair, table) for pair in given.items()]
    status = None if event is None else column_of(table, event, "`subjects`")
    if status is not None:
        _refuse(is_missing(status), ids, f"`{event}` is missing", "Say how each one ended.")
        censored = no_event(status, censored)
    elif censored is not None:
        raise ValueError("`censored=` is a value of the column `event=`. Name that column too.")

    dates = [date] if isinstance(date, str) else list(date or ())
    happenings, measurements = (
        [read_records(name, data, ids, dates, clock) for name, data in _named(*pair).items()]
        for pair in ((events, "events"), (values, "values"))
    )
    measurements = [_measured(records, isinstance(values, Mapping)) for records in measurements]
    tables = [replace(r, time=clock.snap(r.time)) for r in (*happenings, *measurements)]
    spells = _spells(times, ids, given, status, censored, clock)
    if unused := set(dates) - {records.date for records in tables}:
        raise ValueError(f"No table of events or values has the column {listing(unused)}.")
    line = _Timeline(spells, tables, clock.unit)
    if not line.followed.any():
        raise ValueError("No subject spends any time under observation. Check the dates.")

    # The outcome's own columns tell the future, and so are not copied.
    future = [name for name in (end, censor_at, event) if isinstance(name, str)]
    replaced = [name for name in (start, entry) if isinstance(name, str) and name in _OUTCOME]
    fixed = table.drop(columns=[id, *future, *replaced], errors="ignore")
    changing = []
    for i, (records, (keys, rows)) in enumerate(zip(tables, line.records, strict=True)):
        if i < len(happenings):
            changing += line.event_columns(records.name, keys)
            continue
        for name, column in records.columns.items():
            initial = fixed.pop(name) if name in fixed else None
            changing.append((name, line.carried(column, keys, rows, initial)))

    ended = line.last & spells.event[line.subject]
    if status is None:
        ends = pd.Series(ended, dtype=np.int64)
    else:
        ends = censor(status.take(line.subject).reset_index(drop=True), ~ended, censored)
    outcome = [(id, ids.array.take(line.subject))]
    outcome += zip(
        _OUTCOME, (*in_precision(line.start, line.stop, clock.precision), ends), strict=True
    )
    copied = fixed.take(line.subject).reset_index(drop=True)
    columns = [*outcome, *copied.items(), *changing]
    for names in (pd.Index([n for n, _ in columns]), pd.Index([r.name for r in tables])):
        if names.has_duplicates:
            raise ValueError(
                f"The name {listing(names[names.duplicated()])} would be used twice. Rename or "
                "drop that column or table; `start`, `stop` and `event` are taken."
            )
    result = pd.DataFrame(dict(columns), copy=False)

    undated = np.isnan(spells.origin)
    kinds = {
        "followed": line.followed,
        "no_start": undated,
        "no_follow_up": ~line.followed & ~undated,
        "events_lost": ~line.followed & ~undated & spells.event,
        "end_after_censoring": line.followed & spells.extended,
    }
    report = {records.name: counts for records, counts in zip(tables, line.counts, strict=True)}
    report["subjects"] = {kind: int(mask.sum()) for kind, mask in kinds.items()}
    result.attrs = {"report": report}
    if notes := _notes(report, [records.name for records in measurements]):
        warn(DataWarning(" ".join(notes)))
    return result
