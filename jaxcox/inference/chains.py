"""State probabilities and expected times, from the jumps of each transition's hazard."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxcox.checks import check_memory
from jaxcox.core.compiled import run
from jaxcox.core.occupancy import Progress, advance
from jaxcox.inference.curves import Tail
from jaxcox.inference.steps import Chosen, Times, members, overlap

_STEPS = 128  # in one compiled call
_CELLS = 4096  # states x states x chains in one step
_LARGEST_LOG = 50.0  # a state with such a rate is left at once


class Chains(NamedTuple):
    """What differs from one curve to the next."""

    eta: Float[np.ndarray, "chains transitions"]
    strata: Chosen
    initial: Float[np.ndarray, "chains states"]
    start: Float[np.ndarray, " chains"]  # the chain moves after this time
    version: Chosen  # of the hazards

    def select(self, chosen: Any) -> Chains:
        return Chains(*(part[chosen] for part in self))


class Beyond(NamedTuple):
    """What chains do after follow-up has ended."""

    ends: Float[np.ndarray, "#strata #states"]  # for a chain that begins there
    tail: Tail
    weights: Float[np.ndarray, " entries"] | None  # for a constant tail, from `tail_weights`

    def of(self, chains: Chains) -> Float[np.ndarray, " chains"]:
        """The end of each chain's follow-up."""
        own = self.ends[chains.strata % len(self.ends)]
        return np.asarray(np.where(chains.initial > 0, own, -np.inf).max(axis=1))


@dataclass(frozen=True)
class Jumps:
    """The jumps of the cumulative hazards at eta = 0, by transition, stratum and time."""

    moves: Int[np.ndarray, "transitions 2"]
    times: Times
    transitions: Int[np.ndarray, " entries"]
    strata: Int[np.ndarray, " entries"]
    logs: Float[np.ndarray, "entries+1 versions"]  # the last is -inf, for no jump
    product_limit: bool

    def grid(self, stratum: int) -> Times:
        return np.unique(self.times[self.strata == stratum])

    def _follow(self, chains: Chains, times: Times, quick: bool) -> np.ndarray:
        """`follow` for one stratum and sorted times. Each of those is a step without a jump."""
        count, states = chains.initial.shape
        entries = np.flatnonzero(self.strata == chains.strata[0])
        source, target = self.moves[self.transitions[entries]].T
        when = self.times[entries]
        used = (when > chains.start.min()) & (when <= times[-1]) & (source != target)
        steps, step = np.unique(np.append(times, when[used]), return_inverse=True)
        wanted, step = step[: len(times)], step[len(times) :]
        steps = np.pad(steps, (0, -len(steps) % _STEPS), "edge")
        check_memory(len(steps) * states**2 / 2, "The jumps", "Merge states, or round the times.")
        table = np.full((len(steps), states, states), -1, np.int32)
        table[step, source[used], target[used]] = entries[used]

        size = 4 if count <= 12 else 32 if count <= 192 else 256  # few shapes, little padding
        size = min(size, max(_CELLS // states**2, 4))
        cells = 0 if quick else 1 << 30
        found = np.empty((2, count, len(times), states))
        for first in range(0, count, size):
            own = chains.select(np.arange(first, first + size).clip(max=count - 1))
            eta = np.zeros((states, states, size))
            eta[tuple(self.moves.T)] = own.eta.T
            progress: Any = Progress(own.initial.T, np.zeros((states, size)), own.start)  # type: ignore[arg-type]
            for begin in range(0, len(steps), _STEPS):
                part = slice(begin, begin + _STEPS)
                logs = self.logs[table[part]]
                logs = logs if logs.shape[-1] == 1 else logs.take(own.version, axis=-1)
                arguments = progress, steps[part], logs, eta, self.product_limit
                path = run(advance, *arguments, cells=cells)
                progress = Progress(*(values[-1] for values in path))
                due = slice(*np.searchsorted(wanted, [begin, begin + _STEPS]))
                for into, values in zip(found, path[:2], strict=True):
                    values = values[wanted[due] - begin].transpose(2, 0, 1)
                    into[first : first + size, due] = values[: count - first]
        return found

    def _go_on(self, found: np.ndarray, chains: Chains, past: np.ndarray, weights: Times) -> None:
        """Carry level chains through constant rates Q, for the lengths of time `past`.

        The exponential of [[Q, I], [0, 0]] t holds exp(Q t) and its integral.
        """
        from scipy.linalg import expm  # slow to import

        states, (chain, time) = found.shape[-1], np.nonzero(past)
        logs = np.full((self.strata.max() + 1, self.logs.shape[1], len(self.moves)), -np.inf)
        with np.errstate(divide="ignore"):
            terms = np.log(weights)[:, None] + self.logs[:-1]
        np.logaddexp.at(logs, (self.strata, slice(None), self.transitions), terms)
        known = chains.strata < len(logs)
        own = logs[chains.strata * known, chains.version] + chains.eta
        block = np.zeros((len(own), 2 * states, 2 * states))
        block[:, *self.moves.T] = np.exp(own.clip(max=_LARGEST_LOG)) * known[:, None]
        diagonal = np.arange(states)
        block[:, diagonal, diagonal] -= block.sum(axis=2)[:, :states]
        block[:, diagonal, states + diagonal] = 1
        for cells in np.array_split(np.arange(len(chain)), 1 + len(chain) * states**2 // _CELLS):
            at, length = (chain[cells], time[cells]), past[chain[cells], time[cells], None]
            moved = np.vecmat(found[0][at], expm(block[at[0]] * length[..., None])[:, :states])
            found[1][at] += moved[:, states:] - found[0][at] * length
            found[0][at] = moved[:, :states].clip(0, 1)

    def follow(
        self, chains: Chains, times: Times, beyond: Beyond
    ) -> Float[np.ndarray, "2 chains times states"]:
        """Probabilities, and expected times since each chain's start.

        They are NaN before that start, and without a tail past follow-up, unless nobody can move.
        """
        count, states = chains.initial.shape
        found = np.empty((2, count, len(times), states))
        if len(times):
            order = np.argsort(times)
            quick = count * len(self.times) < 100_000 and self.logs.shape[1] == 1
            for _, own in members(chains.strata):
                found[:, own[:, None], order] = self._follow(
                    chains.select(own), times[order], quick
                )
        end = beyond.of(chains)[:, None]
        if beyond.tail is None:
            found[:, (times > end) & found[0][..., self.moves[:, 0]].any(axis=-1)] = np.nan
        elif beyond.weights is not None and np.any(
            past := overlap(chains.start[:, None], times, end)
        ):
            self._go_on(found, chains, past, beyond.weights)
        found[:, times < chains.start[:, None]] = np.nan
        return found
