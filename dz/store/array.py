"""Checked reads of one array of one split."""

import json
from typing import Any, TypeAlias

from dz.core.schema import Array
from dz.core.units import ceil_div
from dz.errors import CorruptStoreError, quoted
from dz.storage import Buffer, Location
from dz.store import shard as shards
from dz.store.layout import ROOT, Layout, shard_key
from dz.store.manifest import SplitRecord
from dz.store.memo import LruCache, Once
from dz.store.metadata import array_document
from dz.store.shard import CHECKSUM_BYTES, DamageError, ShardIndex

# What says where the rows of one split lie. Its arrays can share one.
IndexCache: TypeAlias = LruCache[Once[Any]]

INDEX_CACHE_BYTES = 64 << 20
INDEX_OVERHEAD_BYTES = 1500  # The Python objects around an entry of that cache.
_VERIFY_BYTES = 32 << 20


class StoredArray:
    """One array's chunks, numbered through all its shards. Safe to share between threads.

    Attributes
    ----------
    slots
        The chunks that a shard has room for.
    chunks
        The chunks of the whole array.
    index_bytes
        What the index of one shard takes in memory.
    """

    def __init__(
        self, store: Location, layout: Layout, split: SplitRecord, number: int, indexes: IndexCache | None = None
    ) -> None:
        self.store, self.layout, self.split = store, layout, split
        self.spec, self.record = layout.arrays[number], split.arrays[number]
        self.slots = layout.shard_rows // self.spec.chunk_rows
        self.chunks = ceil_div(split.rows, self.spec.chunk_rows)
        self.index_bytes = shards.index_bytes(self.slots) + INDEX_OVERHEAD_BYTES
        self._full_chunks = split.rows // self.spec.chunk_rows
        self._indexes: IndexCache = LruCache(INDEX_CACHE_BYTES) if indexes is None else indexes

    def location(self, shard: int) -> Location:
        return self.store / shard_key(self.split.path, self.spec, shard)

    def fetch(self, first: int, last: int) -> list[memoryview]:
        """The checked chunks from `first` up to `last`, for `shard.decode`, by one request for each shard."""
        chunks: list[memoryview] = []
        for shard in range(first // self.slots, ceil_div(last, self.slots)):
            first_slot = max(first - shard * self.slots, 0)
            last_slot = min(last - shard * self.slots, self.slots)
            try:
                try:
                    chunks += self._fetch(shard, first_slot, last_slot, fresh=False)
                except DamageError:
                    # An append may have rewritten the last shard since its index was read, or a cache is at fault.
                    chunks += self._fetch(shard, first_slot, last_slot, fresh=True)
            except DamageError as error:
                raise self._corrupt(f"shard {shard} ({self.location(shard)}) {error}") from None
            except FileNotFoundError:
                raise self._corrupt(f"shard {shard} ({self.location(shard)}) is missing") from None
        return chunks

    def fetch_into(self, chunk: int, out: Array) -> bool:
        """Read a full, uncompressed chunk straight into `out`. If this returns False, `fetch` says what is amiss."""
        shard, slot = divmod(chunk, self.slots)
        body, trailer = shards.flatten(out), bytearray(CHECKSUM_BYTES)
        try:
            index = self._index(shard, fresh=False)
            start = index.ranges.item(slot, 0)
            self.location(shard).read_into([(start, body.data), (start + len(body), memoryview(trailer))])
        except (DamageError, FileNotFoundError, EOFError):
            return False
        return bool(shards.crc(body) == int.from_bytes(trailer, "little") == index.checksums.item(slot))

    def trusted_index(self, shard: int) -> ShardIndex:
        """A shard's index as it is now, not kept. Any chunk that has the checksum given there is right.

        Raises `DamageError` or `FileNotFoundError` where `fetch` would explain.
        """
        index = self._checked_index(shard, fresh=False)
        if self._full_chunks < self.chunks and shard == self._full_chunks // self.slots:
            last_slot = self._full_chunks % self.slots
            self._checked(shard, index, last_slot, last_slot + 1, fresh=False)
        return index

    def verify_shard(self, shard: int) -> None:
        """Check every byte of a shard, holding little of it at a time."""
        step = max(1, _VERIFY_BYTES * self.chunks // max(1, self.record.nbytes))
        end = min((shard + 1) * self.slots, self.chunks)
        for first in range(shard * self.slots, end, step):
            self.fetch(first, min(first + step, end))
        self._indexes.discard((self.spec.slot, shard))

    def verify_metadata(self) -> None:
        """Check the document that other readers go by. It may already count the rows of a later append."""
        location = self.store / f"{self.split.path}/{self.spec.path}/{ROOT}"
        try:
            found = json.loads(location.read())
            length = found["shape"][0]
            items = max(length, self.record.items or 0)
            expected = array_document(self.spec, max(length, self.split.rows), self.layout.shard_rows, items)
            sound = all(found[key] == value for key, value in expected.items() if key != "attributes")
        except (FileNotFoundError, ValueError, LookupError, TypeError, RecursionError):
            sound = False
        if not sound:
            raise self._corrupt(f"its metadata ({location}) is missing or damaged")

    def read_index(self, shard: int, fresh: bool) -> Buffer:
        """The bytes of a shard's index, unchecked. With `fresh`, a subclass that has a cache goes past it."""
        return self.location(shard).read(-shards.index_bytes(self.slots))

    def read_chunks(self, shard: int, index: ShardIndex, first: int, last: int, fresh: bool) -> Buffer:
        """The bytes of some slots of a shard, as for `read_index`."""
        return self.location(shard).read(*index.byte_range(first, last))

    def check_chunks(self, index: ShardIndex, data: Buffer, first: int, last: int) -> list[memoryview]:
        """Cut what `read_chunks` gave into chunks, and check each."""
        return index.checked_chunks(data, first, last)

    def _fetch(self, shard: int, first: int, last: int, fresh: bool) -> list[memoryview]:
        return self._checked(shard, self._index(shard, fresh), first, last, fresh)

    def _checked(self, shard: int, index: ShardIndex, first: int, last: int, fresh: bool) -> list[memoryview]:
        chunks = self.check_chunks(index, self.read_chunks(shard, index, first, last, fresh), first, last)
        if shard * self.slots + last > self._full_chunks:
            shards.check_last_chunk(chunks[-1], self.spec, self.split.rows % self.spec.chunk_rows, self.record.partial)
        return chunks

    def _index(self, shard: int, fresh: bool) -> ShardIndex:
        key = self.spec.slot, shard
        if fresh:
            self._indexes.discard(key)
        held = self._indexes.get(key)
        if held is None:
            held = self._indexes.setdefault(key, Once(), self.index_bytes)
        index: ShardIndex = held.get(self._checked_index, shard, fresh)
        return index

    def _checked_index(self, shard: int, fresh: bool) -> ShardIndex:
        index = ShardIndex.parse(self.read_index(shard, fresh), self.slots)
        full_chunks = min(self.slots, self._full_chunks - shard * self.slots)
        if index.digest(full_chunks) != self.record.digest(shard):
            raise DamageError("is not the one that was written: it is damaged, stale, or from another store")
        return index

    def _corrupt(self, problem: str) -> CorruptStoreError:
        name = self.spec.slot.lstrip("\0").partition("\0")[0]
        return CorruptStoreError(
            f"Split {quoted(self.split.name)}, field {quoted(name)}: {problem}. If the store was overwritten since it "
            'was opened, open it again; otherwise restore the file, or build again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
