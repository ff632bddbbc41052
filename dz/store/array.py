"""Checked reads of one array of one split."""

import json
import threading
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from dz.errors import CorruptStoreError, quoted
from dz.schema import Array
from dz.storage import Buffer, Location
from dz.store import shard as shards
from dz.store.layout import Layout, shard_key
from dz.store.manifest import ROOT, SplitRecord
from dz.store.metadata import array_document
from dz.store.shard import DamageError, Tail

# Reads a range of a shard, as `Location.read` does. The flag asks for storage itself, past any cache.
Read: TypeAlias = Callable[[Location, int, int | None, bool], Buffer]

_VERIFY_BYTES = 32 << 20


def read_directly(location: Location, start: int, stop: int | None, fresh: bool) -> Buffer:
    return location.read(start, stop)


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
        self._tails: dict[int, Tail] = {}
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
        rows = self.spec.chunk_rows
        out = np.empty((stop - start, *self.spec.field.shape), self.spec.field.dtype)
        if start < stop:
            for index, chunk in enumerate(self.fetch(start // rows, -(-stop // rows)), start // rows):
                a, b = max(start, index * rows), min(stop, (index + 1) * rows)
                if b - a == rows:
                    shards.decode(chunk, self.spec, out[a - start : b - start])
                else:
                    out[a - start : b - start] = shards.decode(chunk, self.spec)[a - index * rows : b - index * rows]
        return out

    def verify_shard(self, shard: int) -> None:
        """Check every byte of a shard, holding little of it at a time."""
        self._tails.pop(shard, None)
        step = max(1, _VERIFY_BYTES * self.chunks // max(1, self.record.nbytes))
        end = min((shard + 1) * self.slots, self.chunks)
        for first in range(shard * self.slots, end, step):
            self.fetch(first, min(first + step, end))
        self._tails.pop(shard, None)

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
        chunks = list(tail.chunks(self.read_range(self.location(shard), *tail.span(first, last), fresh), first, last))
        if shard * self.slots + last > self._full_chunks:
            try:
                rows = shards.decode(chunks[-1], self.spec)[: self.split.rows % self.spec.chunk_rows]
                ours = shards.crc(shards.flatten(rows)) == self.record.partial
            except (ValueError, RuntimeError):
                ours = False
            if not ours:
                raise DamageError("is not the one that was written: it is stale, or from another store")
        return chunks

    def _tail(self, shard: int, fresh: bool) -> Tail:
        with self._locks.setdefault(shard, threading.Lock()):
            if fresh or shard not in self._tails:
                data = self.read_range(self.location(shard), -shards.tail_bytes(self.slots), None, fresh)
                tail = Tail.parse(data, self.slots)
                if tail.digest(min(self.slots, self._full_chunks - shard * self.slots)) != self.record.digest(shard):
                    raise DamageError("is not the one that was written: it is damaged, stale, or from another store")
                self._tails[shard] = tail
            return self._tails[shard]

    def _corrupt(self, problem: str) -> CorruptStoreError:
        name = self.spec.slot.lstrip("\0").partition("\0")[0]
        return CorruptStoreError(
            f"Split {quoted(self.split.name)}, field {quoted(name)}: {problem}. If the store was overwritten since it "
            'was opened, open it again; otherwise restore the file, or build again with mode="overwrite".'
        )
