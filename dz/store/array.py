"""Checked reads of one array of one split."""

import functools
import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from typing import TypeAlias

import numpy as np

from dz.core.schema import Array
from dz.errors import CorruptStoreError, quoted
from dz.storage import Buffer, Location
from dz.store import ranges
from dz.store import shard as shards
from dz.store.layout import Layout, shard_key
from dz.store.manifest import ROOT, SplitRecord
from dz.store.metadata import array_document
from dz.store.shard import DamageError, Tail

# Reads a range of a shard, as `Location.read` does. The flag asks for storage itself, past any cache.
Read: TypeAlias = Callable[[Location, int, int | None, bool], Buffer]

_VERIFY_BYTES = 32 << 20
_REQUEST_BYTES = 4 << 20
_RECENT_CHUNKS = 4  # A range of more chunks than this is a scan, which would push out what is worth keeping.


def read_directly(location: Location, start: int, stop: int | None, fresh: bool) -> Buffer:
    return location.read(start, stop)


class Recent:
    """The arrays that were used last, up to a number of bytes. Safe to share between threads."""

    def __init__(self, limit: int) -> None:
        self.room = limit
        self._arrays: OrderedDict[Hashable, tuple[Array, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Array | None:
        with self._lock:
            if key not in self._arrays:
                return None
            self._arrays.move_to_end(key)
            return self._arrays[key][0]

    def put(self, key: Hashable, values: Array) -> None:
        size = 256 + values.nbytes + (sum(64 + len(text) for text in values.flat) if values.dtype.kind == "O" else 0)
        with self._lock:
            if key not in self._arrays:
                self._arrays[key] = values, size
                self.room -= size
            while self.room < 0:
                self.room += self._arrays.popitem(last=False)[1][1]


class StoredArray:
    """Chunks are numbered through the whole array. Safe to share between threads."""

    def __init__(
        self, store: Location, layout: Layout, split: SplitRecord, index: int, read: Read = read_directly
    ) -> None:
        self.store, self.layout, self.split, self.read_range = store, layout, split, read
        self.spec, self.record = layout.arrays[index], split.arrays[index]
        self.slots = layout.shard_rows // self.spec.chunk_rows
        self.chunks = -(-split.rows // self.spec.chunk_rows)
        self._full_chunks = split.rows // self.spec.chunk_rows
        self.tails: dict[int, Tail] = {}
        self._locks: dict[int, threading.Lock] = {}

    def location(self, shard: int) -> Location:
        return self.store / shard_key(self.split.path, self.spec, shard)

    def fetch(self, first: int, last: int) -> list[memoryview]:
        """The checked chunks from `first` up to `last`, for `shard.decode`, by one request for each shard."""
        chunks: list[memoryview] = []
        for shard in range(first // self.slots, -(-last // self.slots)):
            base = shard * self.slots
            a, b = max(first - base, 0), min(last - base, self.slots)
            try:
                try:
                    chunks += self._fetch(shard, a, b, fresh=False)
                except DamageError:
                    # An append may have rewritten the last shard since its tail was read, or a cache may be at fault.
                    chunks += self._fetch(shard, a, b, fresh=True)
            except (DamageError, FileNotFoundError) as error:
                problem = str(error) if isinstance(error, DamageError) else "is missing"
                raise self._corrupt(f"shard {shard} ({self.location(shard)}) {problem}") from None
        return chunks

    def read(self, start: int, stop: int) -> Array:
        """Rows as a new array."""
        out = np.empty((stop - start, *self.spec.field.shape), self.spec.field.dtype)
        if start < stop:
            self._read_into(start, out)
        return out

    def jobs(self, rows: Array, out: Array, recent: Recent) -> Iterator[Callable[[], None]]:
        """Calls that together write these rows to `out`. Each makes one request, and they may run at once."""
        size = self.spec.chunk_rows
        most = max(1, _REQUEST_BYTES * self.chunks // max(1, self.record.nbytes))
        if len(rows) > _RECENT_CHUNKS * size and ranges.is_range(rows):
            start, stop, step = int(rows[0]), int(rows[-1]) + 1, most * size
            for at in range(start // step * step, stop, step):
                a, b = max(at, start), min(at + step, stop)
                yield functools.partial(self._read_into, a, out[a - start : b - start])
            return
        order = np.argsort(rows, kind="stable")
        chunks, within = np.divmod(rows[order], size)

        def place(neighbours: list[tuple[int, int, int]]) -> None:
            for data, (chunk, a, b) in zip(
                self.fetch(neighbours[0][0], neighbours[-1][0] + 1), neighbours, strict=True
            ):
                values = shards.decode(data, self.spec)
                out[order[a:b]] = values[within[a:b]]
                if b - a < size:
                    # A raw chunk is a view of the whole reply, which would outweigh it.
                    recent.put((self.spec.slot, chunk), values if values.base is None else values.copy())

        wanted: list[tuple[int, int, int]] = []
        for chunk, a, b in ranges.groups(chunks):
            if (held := recent.get((self.spec.slot, chunk))) is not None:
                out[order[a:b]] = held[within[a:b]]
                continue
            if wanted and (chunk != wanted[-1][0] + 1 or len(wanted) == most):
                yield functools.partial(place, wanted)
                wanted = []
            wanted.append((chunk, a, b))
        if wanted:
            yield functools.partial(place, wanted)

    def _read_into(self, start: int, out: Array) -> None:
        rows, stop = self.spec.chunk_rows, start + len(out)
        for index, chunk in enumerate(self.fetch(start // rows, -(-stop // rows)), start // rows):
            a, b = max(start, index * rows), min(stop, (index + 1) * rows)
            if b - a == rows:
                shards.decode(chunk, self.spec, out[a - start : b - start])
            else:
                out[a - start : b - start] = shards.decode(chunk, self.spec)[a - index * rows : b - index * rows]

    def verify_shard(self, shard: int) -> None:
        """Check every byte of a shard, holding little of it at a time."""
        self.tails.pop(shard, None)
        step = max(1, _VERIFY_BYTES * self.chunks // max(1, self.record.nbytes))
        end = min((shard + 1) * self.slots, self.chunks)
        for first in range(shard * self.slots, end, step):
            self.fetch(first, min(first + step, end))
        self.tails.pop(shard, None)

    def verify_metadata(self) -> None:
        """Check the document that other readers go by. It may already count the rows of a later append."""
        location = self.store / f"{self.split.path}/{self.spec.path}/{ROOT}"
        try:
            found = json.loads(location.read())
            expected = array_document(self.spec, max(found["shape"][0], self.split.rows), self.layout.shard_rows)
            sound = all(found[key] == value for key, value in expected.items() if key != "attributes")
        except (FileNotFoundError, ValueError, LookupError, TypeError):
            sound = False
        if not sound:
            raise self._corrupt(f"its metadata ({location}) is missing or damaged")

    def _fetch(self, shard: int, first: int, last: int, fresh: bool) -> list[memoryview]:
        tail = self._tail(shard, fresh)
        chunks = list(tail.chunks(self._read_chunks(shard, tail, first, last, fresh), first, last))
        if shard * self.slots + last > self._full_chunks:
            shards.check_last_chunk(chunks[-1], self.spec, self.split.rows % self.spec.chunk_rows, self.record.partial)
        return chunks

    def _tail(self, shard: int, fresh: bool) -> Tail:
        with self._locks.setdefault(shard, threading.Lock()):
            if fresh or shard not in self.tails:
                tail = Tail.parse(self._read_tail(shard, fresh), self.slots)
                if tail.digest(min(self.slots, self._full_chunks - shard * self.slots)) != self.record.digest(shard):
                    raise DamageError("is not the one that was written: it is damaged, stale, or from another store")
                self.tails[shard] = tail
            return self.tails[shard]

    def _read_tail(self, shard: int, fresh: bool) -> Buffer:
        return self.read_range(self.location(shard), -shards.tail_bytes(self.slots), None, fresh)

    def _read_chunks(self, shard: int, tail: Tail, first: int, last: int, fresh: bool) -> Buffer:
        return self.read_range(self.location(shard), *tail.span(first, last), fresh)

    def _corrupt(self, problem: str) -> CorruptStoreError:
        name = self.spec.slot.lstrip("\0").partition("\0")[0]
        return CorruptStoreError(
            f"Split {quoted(self.split.name)}, field {quoted(name)}: {problem}. If the store was overwritten since it "
            'was opened, open it again; otherwise restore the file, or build again with mode="overwrite".'
        )
