"""The order of rows. Saved states rest on it, its salts included, so it changes only with their version.

An order is an endless sequence of *draws*, of which each epoch is a stretch. A shuffled one has three levels:

- Neighbouring chunks make an *extent*, which one request fetches. The extents are cut into strata along the store,
  and each *pool* takes one extent from every stratum, so that a sorted store is sampled evenly.
- A pool gives one chunk from each of its extents in turn. An extent's chunks come in the order `i ^ mask`, which keeps
  every aligned power of two of them together: a reader with little memory fetches parts of extents and wastes nothing.
- The draws are cut into *shuffle buffers*, and the rows within each are permuted.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dz.core.hashing import hash_text, mix
from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.loader.sampler.grid import Grid
from dz.loader.sampler.weights import WeightTree
from dz.store import ranges

_FEWEST_EXTENTS = 4


@dataclass(frozen=True, eq=False)
class Component:
    """Rows that get a share of the draws: a dataset, or one class of it.

    Attributes
    ----------
    source
        The number of its reader.
    members
        Its rows among the reader's; None for all.
    salt
        What seeds the order of the reader's chunks; by default `source`. Readers that a saved state cannot tell
        apart share one, so that the state means the same whether or not they turn out to hold the same rows.
    """

    source: int
    members: Array | None = None
    weight: int = 1
    salt: int | None = None


class Draws(NamedTuple):
    """The rows `rows[picks]`. They are numbered through all readers, end to end, and `rows` mostly rise."""

    rows: Array
    picks: Array


# From the number of a shuffle buffer's first draw, and all its draws, to the same draws in another order.
Rearrangement: TypeAlias = Callable[[int, Draws], Draws]


def permutation(count: int, salt: int) -> Array:
    """The numbers below `count`, in an order that depends on nothing but `salt`."""
    numbers = np.arange(count, dtype=np.uint64)
    low_bits = np.uint64((1 << count.bit_length()) - 1)
    # Sorting keys that carry their number is three times as fast as argsort.
    keys = mix(numbers, salt)
    keys &= ~low_bits
    keys |= numbers
    keys.sort()
    keys &= low_bits
    return keys.view(np.int64)


def _permutations(first: int, count: int, size: int, salt: int) -> Array:
    """Permutations number `first` and on of the numbers below `size`, one in each line. No two keys are equal."""
    return mix(np.arange(count * size), salt + first * size).reshape(count, size).argsort(axis=1)


def _even_permutation(count: int, salt: int) -> Array:
    """A random order of the numbers below `count`, of which any stretch is spread evenly over them.

    Of each two neighbours, a coin sends one to the first half and one to the second; and so on within each half.
    """
    numbers = np.arange(count, dtype=np.uint64)
    keys: Array = np.zeros(count, np.uint64)
    for level in range(count.bit_length()):
        higher_bits = (numbers >> (level + 1)) << (level + 1)
        pair = higher_bits | keys
        coins = mix((pair << 6) | level, salt)
        half = ((numbers >> level) ^ coins) & 1
        keys = (keys << 1) | half
    return keys.argsort()


class RowOrder:
    """The draws from some components, by weight. `grids` has an entry for each reader."""

    def __init__(
        self,
        grids: Sequence[Grid],
        components: Sequence[Component],
        *,
        shuffle: bool,
        seed: int,
        epoch_size: int | None = None,
    ) -> None:
        self.grids, self.components, self.shuffle, self.seed = grids, components, shuffle, seed
        self.offsets = np.cumsum([0, *(grid.rows for grid in grids)])
        self.sizes = [grids[each.source].rows if each.members is None else len(each.members) for each in components]
        self.epoch_size = sum(self.sizes) if epoch_size is None else epoch_size
        # Buffers are of one size, and end where a pass over all rows does: the last of an epoch mixes like the rest.
        all_rows, most_rows = max(1, sum(self.sizes)), min(grid.buffer_rows for grid in grids)
        self._period = all_rows * max(1, min(self.epoch_size, most_rows) // all_rows)
        self._buffers_in_period = ceil_div(self._period, most_rows)
        self.buffer_rows = ceil_div(self._period, self._buffers_in_period)
        self._tree = WeightTree.of([each.weight for each in components])
        self._orders = [
            _ComponentOrder(self, number, self.buffer_rows * each.weight // self._tree.weight)
            for number, each in enumerate(components)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {"parts": self.components} | {key: vars(self)[key] for key in ("grids", "shuffle", "seed", "epoch_size")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        options = {key: state[key] for key in ("shuffle", "seed", "epoch_size")}
        RowOrder.__init__(self, state["grids"], state["parts"], **options)

    def draws(
        self, epoch: int, intervals: Iterable[tuple[int, int]], rearrange: Rearrangement | None = None
    ) -> Iterator[Draws]:
        """These stretches of an epoch, a shuffle buffer at a time."""
        for interval in intervals:
            start, stop = (epoch * self.epoch_size + draw for draw in interval)
            while start < stop:
                buffer = ((start + 1) * self._buffers_in_period - 1) // self._period
                first, last = (edge * self._period // self._buffers_in_period for edge in (buffer, buffer + 1))
                whole = self._buffer(first, last)
                rows, picks = rearrange(first, whole) if rearrange else whole
                yield Draws(rows, picks[start - first : stop - first])
                start = last

    def cycles(self, first: int, last: int) -> Array:
        """A number for each of these draws, which it shares with those from the same cycle of the same component."""
        numbers, used = np.empty(last - first, np.int64), 0
        for component, drawn_before, positions in self._tree.assign(first, np.arange(last - first)):
            size = self.sizes[component]
            cycles = (drawn_before % size + np.arange(len(positions))) // size
            numbers[positions] = used + cycles
            used += int(cycles[-1]) + 1
        return numbers.astype(np.min_scalar_type(used))

    def _buffer(self, first: int, last: int) -> Draws:
        if len(self._orders) == 1:
            return _concat(self._orders[0].draws(first, last))
        found, all_positions = [], []
        for component, drawn_before, positions in self._tree.assign(first, np.arange(last - first)):
            found += self._orders[component].draws(drawn_before, drawn_before + len(positions))
            all_positions.append(positions)
        rows, picks = _concat(found)
        interleaved = np.empty_like(picks)
        interleaved[np.concatenate(all_positions)] = picks
        return Draws(rows, interleaved)


def _concat(found: Sequence[Draws]) -> Draws:
    if len(found) == 1:
        return found[0]
    offsets = np.cumsum([0, *(len(draws.rows) for draws in found[:-1])])
    picks = [draws.picks + offset for draws, offset in zip(found, offsets, strict=True)]
    return Draws(np.concatenate([draws.rows for draws in found]), np.concatenate(picks))


class _Extents(NamedTuple):
    """The extents that a component is drawn from: their `numbers`, its `rows` in each, and the `chunks` in one."""

    chunks: int
    numbers: Array
    rows: Array
    pools: int


class _ComponentOrder:
    """One component's draws: its rows, over and over. Each *cycle* holds every row once."""

    def __init__(self, order: RowOrder, number: int, buffer_rows: int) -> None:
        component = order.components[number]
        self.grid, self.offset = order.grids[component.source], order.offsets[component.source]
        self.size, self.shuffle = order.sizes[number], order.shuffle
        self.buffer_rows, self.share = buffer_rows, buffer_rows / order.buffer_rows
        self.members = component.members
        if order.shuffle and self.members is not None:
            self.members = np.sort(self.members)
        # The classes of one reader walk its chunks in the same order, so that one decoding serves them all.
        self.chunks_salt = f"{order.seed} source {component.source if component.salt is None else component.salt}"
        self.rows_salt = f"{order.seed} part {number}"
        self._last_cycle: tuple[int, tuple[Array, Array]] | None = None
        self._last_pool: tuple[tuple[int, int], tuple[Array, Array]] | None = None

    def draws(self, start: int, stop: int) -> list[Draws]:
        """The component's share of one shuffle buffer."""
        cycles = range(start // self.size, ceil_div(stop, self.size))
        if not self.shuffle:
            return [Draws(self._rows(np.arange(start, stop) % self.size), np.arange(stop - start))]
        if self.size <= self.buffer_rows:
            picks = _permutations(cycles[0], len(cycles), self.size, hash_text(self.rows_salt)).reshape(-1)
            return [Draws(self._rows(np.arange(self.size)), picks[start % self.size :][: stop - start])]
        found = []
        for cycle in cycles:
            first = max(start - cycle * self.size, 0)
            last = min(stop - cycle * self.size, self.size)
            picks = permutation(last - first, hash_text(f"{self.rows_salt} window {cycle} {first}"))
            found.append(Draws(self._rows(self._members_drawn(cycle, first, last)), picks))
        return found

    def _rows(self, numbers: Array) -> Array:
        rows: Array = (numbers if self.members is None else self.members[numbers]) + self.offset
        return rows

    def _members_before(self, rows: Array) -> Array:
        """How many of the component's rows lie before each of these rows of the reader."""
        rows = np.minimum(rows, self.grid.rows)
        return rows if self.members is None else self.members.searchsorted(rows.astype(self.members.dtype))

    @cached_property
    def _extents(self) -> _Extents:
        """Extents are halved until there are enough for a pool."""
        chunks = self.grid.extent_chunks
        while True:
            extent_rows = chunks * self.grid.chunk_rows
            counts = np.diff(self._members_before(np.arange(0, self.grid.rows + extent_rows, extent_rows)))
            numbers, wanted = np.flatnonzero(counts), self.grid.pool_extents
            if 2 * len(numbers) >= len(counts):
                numbers = np.arange(len(counts))
            else:
                # A component that keeps to its own end of the store needs only its share of the places read from.
                wanted = min(wanted, max(_FEWEST_EXTENTS, int(wanted * self.share)))
            if chunks == 1 or 4 * len(numbers) >= 3 * wanted:
                return _Extents(chunks, numbers, counts[numbers], max(1, (len(numbers) + wanted // 2) // wanted))
            chunks //= 2

    def _pools(self, cycle: int) -> tuple[Array, Array]:
        """The places in `_extents` that each pool takes, as a column; and the draws before each pool."""
        held = self._last_cycle
        if held is None or held[0] != cycle:
            extents = self._extents
            strata = ceil_div(len(extents.numbers), extents.pools)
            table = _permutations(0, strata, extents.pools, hash_text(f"{self.chunks_salt} pools {cycle}"))
            table += np.arange(strata)[:, None] * extents.pools
            sizes = np.append(extents.rows, 0).take(table, mode="clip").sum(axis=0)
            self._last_cycle = held = cycle, (table, np.concatenate([[0], np.cumsum(sizes)]))
        return held[1]

    def _chunks(self, cycle: int, pool: int) -> tuple[Array, Array]:
        """For each chunk of a pool in turn: its first member, and the draws before it (and after the last)."""
        held = self._last_pool
        if held is None or held[0] != (cycle, pool):
            size = self._extents.chunks
            table, before_pool = self._pools(cycle)
            places = table[:, pool]
            extents = self._extents.numbers[places[places < len(self._extents.numbers)]]
            extents = extents[_even_permutation(len(extents), hash_text(f"{self.chunks_salt} turn {cycle} {pool}"))]
            keys = mix(extents, hash_text(f"{self.chunks_salt} runs {cycle}"))
            masks = (keys & np.uint64(size - 1)).astype(np.int64)
            chunks = (extents * size + (np.arange(size)[:, None] ^ masks)).reshape(-1)
            firsts, lasts = (self._members_before(edge * self.grid.chunk_rows) for edge in (chunks, chunks + 1))
            occupied = lasts > firsts  # Most are empty for one of many classes.
            before_chunk = before_pool[pool] + np.concatenate([[0], np.cumsum((lasts - firsts)[occupied])])
            self._last_pool = held = (cycle, pool), (firsts[occupied], before_chunk)
        return held[1]

    def _members_drawn(self, cycle: int, start: int, stop: int) -> Array:
        """The members that these draws of a cycle cover, rising."""
        starts, counts = [], []
        _, before_pool = self._pools(cycle)
        for pool in range(int(before_pool.searchsorted(start, "right")) - 1, int(before_pool.searchsorted(stop))):
            firsts, before_chunk = self._chunks(cycle, pool)
            first = max(0, int(before_chunk.searchsorted(start, "right")) - 1)
            last = min(len(firsts), int(before_chunk.searchsorted(stop)))
            edges = before_chunk[first : last + 1].clip(start, stop)
            starts.append(firsts[first:last] + edges[:-1] - before_chunk[first:last])
            counts.append(np.diff(edges))
        first_members = np.concatenate(starts)
        rising = first_members.argsort()
        return ranges.expand(first_members[rising], np.concatenate(counts)[rising])
