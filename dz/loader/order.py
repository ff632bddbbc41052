"""The order of rows: arithmetic on a seed, with no I/O. Saved states rest on it, so it changes only with their version.

An order is an endless sequence of *draws*, of which each epoch is a stretch. A shuffled one has three levels:

- Neighbouring *pieces* (the rows of a chunk) make a *run*, which one request fetches. The runs are cut into strata
  along the store, and each *pool* takes one run from every stratum, so that a sorted store is sampled evenly.
- A pool gives one piece from each of its runs in turn. A run's pieces come in the order `i ^ mask`, which keeps every
  aligned power of two of them together: a reader with little memory fetches parts of runs and wastes nothing.
- The draws are cut into *windows*, and the rows within each are permuted.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dz.core.hashing import hash_text, mix
from dz.core.schema import Array
from dz.loader.shares import Fork
from dz.store import ranges

_FEWEST_RUNS = 4


@dataclass(frozen=True)
class Grid:
    """The sizes that suit one source. `run_pieces` is a power of two."""

    rows: int
    piece_rows: int
    run_pieces: int
    pool_runs: int
    window_rows: int


@dataclass(frozen=True, eq=False)
class Part:
    """The rows `members` (None for all) of the source numbered `source`, and its weight among the draws.

    `salt` seeds the order of the source's pieces, and is by default `source`. Sources that a saved state cannot tell
    apart share one, so that the state means the same whether or not they turn out to hold the same rows.
    """

    source: int
    members: Array | None = None
    weight: int = 1
    salt: int | None = None


class Draws(NamedTuple):
    """The rows `rows[picks]`. They are numbered through all sources, end to end, and `rows` mostly rise."""

    rows: Array
    picks: Array


def permutation(count: int, salt: int) -> Array:
    """The numbers below `count`, in an order that depends on nothing but `salt`."""
    numbers = np.arange(count, dtype=np.uint64)
    low = np.uint64((1 << count.bit_length()) - 1)
    # Sorting keys that carry their number is three times as fast as argsort.
    keys = mix(numbers, salt)
    keys &= ~low
    keys |= numbers
    keys.sort()
    keys &= low
    return keys.view(np.int64)


def _permutations(first: int, count: int, size: int, salt: int) -> Array:
    """Permutations number `first` and on of the numbers below `size`, one in each line. No two keys are equal."""
    return mix(np.arange(count * size), salt + first * size).reshape(count, size).argsort(axis=1)


def _spread(count: int, salt: int) -> Array:
    """A random order of the numbers below `count`, of which any stretch is spread evenly over them.

    Of each two neighbours, a coin sends one to the first half and one to the second; and so on within each half.
    """
    numbers = np.arange(count, dtype=np.uint64)
    keys: Array = np.zeros(count, np.uint64)
    for level in range(count.bit_length()):
        coins = mix((numbers >> level + 1 << level + 1 | keys) << 6 | level, salt)
        keys = keys << 1 | (numbers >> level ^ coins) & 1
    return keys.argsort()


class Order:
    """The draws from some parts of some sources."""

    def __init__(
        self, grids: Sequence[Grid], parts: Sequence[Part], *, shuffle: bool, seed: int, epoch_size: int | None = None
    ) -> None:
        self.grids, self.parts, self.shuffle, self.seed = grids, parts, shuffle, seed
        self.offsets = np.cumsum([0, *(grid.rows for grid in grids)])
        self.sizes = [grids[part.source].rows if part.members is None else len(part.members) for part in parts]
        total, most = sum(self.sizes), min(grid.window_rows for grid in grids)
        self.epoch_size = total if epoch_size is None else epoch_size
        # Windows are of one size, and end where a pass over all rows does: the last of an epoch mixes like the rest.
        self._period = max(1, total) * max(1, min(self.epoch_size, most) // max(1, total))
        self._windows = -(-self._period // most)
        self.window_rows = -(-self._period // self._windows)
        self._tree = Fork.of([part.weight for part in parts])
        self._streams = [
            _Stream(self, number, self.window_rows * part.weight // self._tree.weight)
            for number, part in enumerate(parts)
        ]

    def draws(self, epoch: int, intervals: Iterable[tuple[int, int]]) -> Iterator[Draws]:
        """These stretches of an epoch, a window at a time."""
        for interval in intervals:
            start, stop = (epoch * self.epoch_size + at for at in interval)
            while start < stop:
                number = ((start + 1) * self._windows - 1) // self._period
                first, last = (n * self._period // self._windows for n in (number, number + 1))
                rows, picks = self._window(first, last)
                yield Draws(rows, picks[start - first : stop - first])
                start = last

    def _window(self, first: int, last: int) -> Draws:
        if len(self._streams) == 1:
            return _joined(self._streams[0].draws(first, last))
        dealt = list(self._tree.deal(first, np.arange(last - first)))
        rows, picks = _joined(
            [d for part, at, places in dealt for d in self._streams[part].draws(at, at + len(places))]
        )
        placed = np.empty_like(picks)
        placed[np.concatenate([places for _, _, places in dealt])] = picks
        return Draws(rows, placed)


def _joined(parts: Sequence[Draws]) -> Draws:
    if len(parts) == 1:
        return parts[0]
    offsets = np.cumsum([0, *(len(part.rows) for part in parts[:-1])])
    picks = [part.picks + offset for part, offset in zip(parts, offsets, strict=True)]
    return Draws(np.concatenate([part.rows for part in parts]), np.concatenate(picks))


class _Stream:
    """One part's draws: its rows, over and over. Each *cycle* holds every row once."""

    def __init__(self, order: Order, number: int, window_rows: int) -> None:
        part = order.parts[number]
        self.grid, self.size, self.offset = order.grids[part.source], order.sizes[number], order.offsets[part.source]
        self.shuffle, self.window_rows, self.share = order.shuffle, window_rows, window_rows / order.window_rows
        self.members = np.sort(part.members) if order.shuffle and part.members is not None else part.members
        # The classes of one source walk its pieces in the same order, so that one decoding serves them all.
        salt = part.source if part.salt is None else part.salt
        self.pieces_salt, self.rows_salt = f"{order.seed} source {salt}", f"{order.seed} part {number}"
        self._cycle: tuple[int, Array, Array] | None = None
        self._pool: tuple[tuple[int, int], Array, Array] | None = None

    def draws(self, start: int, stop: int) -> list[Draws]:
        """The part's share of one window."""
        cycles = range(start // self.size, -(-stop // self.size))
        if not self.shuffle:
            return [Draws(self._rows(np.arange(start, stop) % self.size), np.arange(stop - start))]
        if self.size <= self.window_rows:
            picks = _permutations(cycles[0], len(cycles), self.size, hash_text(self.rows_salt)).reshape(-1)
            return [Draws(self._rows(np.arange(self.size)), picks[start % self.size :][: stop - start])]
        found = []
        for cycle in cycles:
            a, b = max(start - cycle * self.size, 0), min(stop - cycle * self.size, self.size)
            picks = permutation(b - a, hash_text(f"{self.rows_salt} window {cycle} {a}"))
            found.append(Draws(self._rows(self._stretch(cycle, a, b)), picks))
        return found

    def _rows(self, numbers: Array) -> Array:
        rows: Array = (numbers if self.members is None else self.members[numbers]) + self.offset
        return rows

    def _before(self, rows: Array) -> Array:
        """How many of the part's rows lie before each of these rows of the source."""
        rows = np.minimum(rows, self.grid.rows)
        return rows if self.members is None else self.members.searchsorted(rows.astype(self.members.dtype))

    @cached_property
    def _runs(self) -> tuple[int, Array, Array, int]:
        """The pieces in a run; the runs that take part, and the rows in each; and the number of pools."""
        pieces = self.grid.run_pieces
        while True:
            run_rows = pieces * self.grid.piece_rows
            counts = np.diff(self._before(np.arange(0, self.grid.rows + run_rows, run_rows)))
            runs, wanted = np.flatnonzero(counts), self.grid.pool_runs
            if 2 * len(runs) >= len(counts):
                runs = np.arange(len(counts))
            else:
                # A part that keeps to its own end of the store needs only its share of the places read from.
                wanted = min(wanted, max(_FEWEST_RUNS, int(wanted * self.share)))
            if pieces == 1 or 4 * len(runs) >= 3 * wanted:
                return pieces, runs, counts[runs], max(1, (len(runs) + wanted // 2) // wanted)
            pieces //= 2

    def _pools(self, cycle: int) -> tuple[Array, Array]:
        """The places in `_runs` that each pool takes, as a column; and the draws before each pool."""
        held = self._cycle
        if held is None or held[0] != cycle:
            _, runs, counts, pools = self._runs
            strata = -(-len(runs) // pools)
            table = _permutations(0, strata, pools, hash_text(f"{self.pieces_salt} pools {cycle}"))
            table += np.arange(strata)[:, None] * pools
            sizes = np.append(counts, 0).take(table, mode="clip").sum(axis=0)
            self._cycle = held = cycle, table, np.concatenate([[0], np.cumsum(sizes)])
        return held[1:]

    def _pieces(self, cycle: int, pool: int) -> tuple[Array, Array]:
        """For each piece of a pool in turn: its first row in the part, and the draws before it (and after the last)."""
        held = self._pool
        if held is None or held[0] != (cycle, pool):
            size, runs, _, _ = self._runs
            table, before = self._pools(cycle)
            runs = runs[table[table[:, pool] < len(runs), pool]]
            keys = mix(runs, hash_text(f"{self.pieces_salt} runs {cycle}"))
            turn = _spread(len(runs), hash_text(f"{self.pieces_salt} turn {cycle} {pool}"))
            masks = (keys[turn] & np.uint64(size - 1)).astype(np.int64)
            pieces = (runs[turn] * size + (np.arange(size)[:, None] ^ masks)).reshape(-1)
            firsts, lasts = (self._before(edge * self.grid.piece_rows) for edge in (pieces, pieces + 1))
            firsts, lasts = firsts[lasts > firsts], lasts[lasts > firsts]  # Most are empty for one of many classes.
            self._pool = held = (cycle, pool), firsts, before[pool] + np.concatenate([[0], np.cumsum(lasts - firsts)])
        return held[1:]

    def _stretch(self, cycle: int, start: int, stop: int) -> Array:
        """The part's rows that these draws of a cycle cover, rising."""
        starts, counts = [], []
        pools = self._pools(cycle)[1]
        for pool in range(int(pools.searchsorted(start, "right")) - 1, int(pools.searchsorted(stop))):
            firsts, before = self._pieces(cycle, pool)
            a, b = (
                max(0, int(before.searchsorted(start, "right")) - 1),
                min(len(firsts), int(before.searchsorted(stop))),
            )
            edges = before[a : b + 1].clip(start, stop)
            starts.append(firsts[a:b] + edges[:-1] - before[a:b])
            counts.append(np.diff(edges))
        first_rows = np.concatenate(starts)
        rising = first_rows.argsort()
        return ranges.expand(first_rows[rising], np.concatenate(counts)[rising])
