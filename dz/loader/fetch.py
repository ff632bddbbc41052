"""Reading a store's chunks for a loader: counted, through the cache, and held for as long as windows need them."""

import threading
import time
from collections import OrderedDict, deque
from collections.abc import Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dz.core.schema import Array
from dz.loader import grid
from dz.loader.cache import Cache
from dz.loader.stats import Meter
from dz.storage import Buffer, Location
from dz.store import ranges, sparse
from dz.store import shard as shards
from dz.store.array import StoredArray
from dz.store.layout import power_of_two
from dz.store.reader import StoreReader
from dz.store.shard import DamageError, Tail

_MINOR_BYTES = 16 << 20
_VIEW_BYTES = 200  # What holding one chunk costs besides its bytes.


class LoaderArray(StoredArray):
    """An array whose requests are counted.

    Attributes
    ----------
    unpacked
        Whether chunks are held as arrays of rows: those that are longer than a piece, and so serve several, decoded;
        and those in `row-lz4` as their records.
    in_place
        Whether `read_in_place` may be used.
    block
        The chunks in a request when memory is ample, and in an entry of the cache. A power of two.
    """

    def __init__(
        self, reader: StoreReader, index: int, piece_rows: int, run_rows: int, meter: Meter, cache: Cache | None
    ) -> None:
        super().__init__(reader.store, reader.layout, reader.split, index, self._read)
        self.meter, self.cache, self.owner = meter, cache, reader.store_identity
        if cache is None:
            self.tails = reader.opened()[0][self.spec.slot].tails
        rows = self.spec.chunk_rows
        self.row_bytes = grid.stored_weight(self.spec, self.record, self.split.rows)
        self.row_bytes = self.spec.record_bytes or self.row_bytes
        self.unpacked = rows > piece_rows or bool(self.spec.record_bytes)
        plain = self.spec.codec == "raw" and not (self.unpacked or self.spec.field.is_text)
        self.in_place = plain and cache is None and self.store.is_local
        self.stored_bytes = self.record.nbytes // max(1, self.chunks)
        self.held_bytes = _VIEW_BYTES + (rows * self.row_bytes if self.unpacked else self.stored_bytes)
        total = sum(record.nbytes for record in self.split.arrays)
        # A label beside wide features is read in long stretches and kept, so that it costs few requests.
        self.minor = self.held_bytes * self.chunks <= _MINOR_BYTES and 32 * self.record.nbytes <= total
        self.block = max(1, run_rows // rows)
        # All of a store that is one pool is needed at once, so its requests need not stop where its runs do.
        if self.minor or 2 * total <= 3 * grid.POOL_RUNS * grid.RUN_BYTES:
            self.block = max(self.block, power_of_two(3 * grid.RUN_BYTES // (2 * self.held_bytes)))

    def unpack(self, chunks: list[memoryview]) -> Sequence[Any]:
        spec = self.spec
        if spec.record_bytes:
            return [sparse.spread(chunks, spec.chunk_rows, spec.record_bytes).reshape(-1, spec.record_bytes)]
        if not self.unpacked:
            return chunks
        decoded = [shards.decode(chunk, spec) for chunk in chunks]
        return decoded if len(decoded) == 1 else [np.concatenate(decoded)]

    def read_in_place(self, chunk: int, out: Array) -> bool:
        """Read a full raw chunk straight into its rows. If anything is amiss it is left to `fetch`, which says what."""
        shard, slot = divmod(chunk, self.slots)
        flat, trailer = out.reshape(-1).view(np.uint8), bytearray(4)
        try:
            tail = self._tail(shard, fresh=False)
            start, began = tail.index.item(slot, 0), time.perf_counter()
            self.location(shard).read_into([(start, flat.data), (start + len(flat), memoryview(trailer))])
        except (DamageError, FileNotFoundError, EOFError):
            return False
        self.meter.read(len(flat) + 4, time.perf_counter() - began)
        return bool(shards.crc(flat) == int.from_bytes(trailer, "little") == tail.checksums[slot])

    def _read(self, location: Location, start: int, stop: int | None, fresh: bool) -> Buffer:
        began = time.perf_counter()
        data = location.read(start, stop)
        self.meter.read(len(data), time.perf_counter() - began)
        return data

    def _read_tail(self, shard: int, fresh: bool) -> Buffer:
        if self.cache is None:
            return super()._read_tail(shard, fresh)
        key = f"{self.split.path}/{self.spec.path}/{shard}"
        if not fresh and (held := self.cache.get(self.owner, key)) is not None:
            self.meter.hit()
            return held
        self.cache.put(self.owner, key, data := super()._read_tail(shard, fresh))
        return data

    def _read_chunks(self, shard: int, tail: Tail, first: int, last: int, fresh: bool) -> Buffer:
        if self.cache is None:
            return super()._read_chunks(shard, tail, first, last, fresh)
        base, parts = shard * self.slots, list[Buffer]()
        for edge in range((base + first) // self.block * self.block - base, last, self.block):
            a, b = max(edge, 0), min(edge + self.block, self.slots, self.chunks - base)
            key, (origin, end) = f"{self.split.path}/{self.spec.path}/{shard} {a} {b}", tail.span(a, b)
            start, stop = tail.span(max(a, first), min(b, last))
            held = self.cache.get(self.owner, key, start - origin, stop - origin)
            if held is not None and not fresh:
                self.meter.hit()
                parts.append(held)
            elif held is not None or self.cache.has_room(end - origin):
                self.cache.put(self.owner, key, data := self._read(self.location(shard), origin, end, fresh))
                parts.append(data[start - origin : stop - origin])
            else:
                parts.append(self._read(self.location(shard), start, stop, fresh))
        return parts[0] if len(parts) == 1 else b"".join(parts)


class Unit:
    """Neighbouring chunks that one request fetches, for whichever thread asks first."""

    __slots__ = ("_error", "_lock", "array", "chunks", "cost", "first", "last", "rows_left", "unserved", "used")

    def __init__(self, array: LoaderArray, first: int, last: int) -> None:
        self.array, self.first, self.last = array, first, last
        self.cost = (last - first) * array.held_bytes
        self.rows_left = min(last * array.spec.chunk_rows, array.split.rows) - first * array.spec.chunk_rows
        self.unserved = self.rows_left
        self.used = 0  # The number of the last claim on it.
        self.chunks: Sequence[Any] | None = None
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def fetch(self) -> Sequence[Any]:
        """Each chunk's bytes or, if the array is `unpacked`, one array of all their rows."""
        with self._lock:
            if self._error:
                raise self._error
            if self.chunks is None:
                try:
                    chunks = self.array.fetch(self.first, self.last)
                except Exception as error:
                    self._error = error  # Storage has retried already.
                    raise
                self.chunks = self.array.unpack(chunks)
            return self.chunks

    def prefetch(self) -> None:
        if self.unserved > 0:
            self.fetch()

    def served(self, rows: int) -> None:
        """Let the bytes go with their last row, so that the next read finds their memory still in the cache."""
        with self._lock:
            self.unserved -= rows
            if self.unserved == self.rows_left <= 0:
                self.chunks = None


@dataclass
class Claim:
    """The units that one load needs, by array and number. One that found no room is left out, and `whole` is false."""

    number: int
    units: list[dict[int, Unit]]
    new: list[Unit] = field(default_factory=list)
    whole: bool = True
    spent: int = 0  # The bytes of units that no later load needs.
    done: threading.Event = field(default_factory=threading.Event)


class Units:
    """Holds units within `budget` bytes. Only the thread that plans loads calls `claim`.

    Parameters
    ----------
    sizes
        The chunks in a unit of each array.
    patience
        After how many claims that did not need it a unit is the first to give way.
    repeats
        Whether rows are drawn again, so that a unit is worth keeping after all of them were.
    """

    def __init__(
        self, arrays: Sequence[LoaderArray], sizes: Sequence[int], budget: int, patience: int, repeats: bool
    ) -> None:
        self.arrays, self.sizes, self.room, self.patience, self.repeats = arrays, sizes, budget, patience, repeats
        self._held: OrderedDict[tuple[int, int], Unit] = OrderedDict()
        self._open: deque[Claim] = deque()
        self._claims = self._retired = 0
        self._closed = False

    def claim(self, rows: Array) -> Claim:
        """Set room aside for these rows, waiting for earlier loads to be decoded if that frees some."""
        self._claims += 1
        claim = Claim(self._claims, [{} for _ in self.arrays])
        needs: dict[int, list[tuple[int, int, int]]] = {}
        found: list[tuple[int, int, int]] = []
        for index, (array, size) in enumerate(zip(self.arrays, self.sizes, strict=True)):
            unit_rows = size * array.spec.chunk_rows
            if unit_rows not in needs:
                needs[unit_rows] = list(ranges.groups(rows >> unit_rows.bit_length() - 1))
            for number, start, stop in needs[unit_rows]:
                found.append((index, number, stop - start))
                if unit := self._held.get((index, number)):
                    unit.used = claim.number
                    self._held.move_to_end((index, number))
        for index, number, count in found:
            unit = claim.units[index].get(number) or self._held.get((index, number)) or self._add(claim, index, number)
            if unit:
                claim.units[index][number] = unit
                unit.rows_left -= 0 if self.repeats else count
                if unit.rows_left <= 0 and (index, number) in self._held:
                    del self._held[index, number]
                    claim.spent += unit.cost
        self._open.append(claim)
        while self._open and self._open[0].done.is_set():
            self._retire()
        return claim

    def close(self) -> None:
        self._closed = True
        for claim in list(self._open):
            claim.done.set()

    def _add(self, claim: Claim, index: int, number: int) -> Unit | None:
        array, size = self.arrays[index], self.sizes[index]
        unit = Unit(array, number * size, min((number + 1) * size, array.chunks))
        while unit.cost > self.room:
            oldest = next(iter(self._held.values()), None)
            idle = oldest is not None and oldest.used <= self._retired
            if oldest and idle and (not self._open or claim.number - oldest.used > self.patience):
                self.room += self._held.popitem(last=False)[1].cost
            elif self._open:
                if self._closed:
                    raise CancelledError
                self._open[0].done.wait()
                self._retire()
            else:
                claim.whole = False
                return None
        self.room -= unit.cost
        unit.used = claim.number
        self._held[index, number] = unit
        claim.new.append(unit)
        return unit

    def _retire(self) -> None:
        claim = self._open.popleft()
        self.room += claim.spent
        self._retired = claim.number
