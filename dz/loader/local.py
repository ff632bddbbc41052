"""Requests, fetching and decoding as one call of a kernel, for local chunks that serve a single shuffle buffer.

To read from the page cache is only to copy, so there is no latency to hide and nothing worth keeping for later.
"""

import os
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dz.core.hashing import digest
from dz.core.schema import Array
from dz.loader import kernels
from dz.loader.fetch import MeteredArray
from dz.loader.kernels.calls import Stretches, address, chunk_table, coding_table
from dz.loader.kernels.records import CHUNK
from dz.store.array import INDEX_OVERHEAD_BYTES, IndexCache
from dz.store.memo import Once
from dz.store.shard import DamageError

_PATH_BYTES = 200  # A guess, for the budget.
_MOST_GROWTH = 2  # Compression leaves no chunk so many times as large as it was, beyond the bytes of its headers.
_HEADER_BYTES = 4096


class _ShardChunks(NamedTuple):
    """Where the chunks of one shard of every array lie: a `CHUNK` for each slot and array, which refer to `paths`."""

    chunks: Array
    paths: Array
    address: int
    longest: int


def can_read(array: MeteredArray) -> bool:
    is_plain = array.store.is_local and array.cache is None and array.spec.field.column_type.fixed_size
    return is_plain and not array.costs.is_shared and array.spec.field.row_bytes > 0


class LocalChunks:
    """Reads some arrays of one split, of which `can_read` holds. Safe to share between threads.

    Attributes
    ----------
    slots
        The slot of each array.
    index_bytes
        What it keeps for one shard in `indexes`.
    """

    def __init__(self, arrays: Sequence[MeteredArray], indexes: IndexCache) -> None:
        self._arrays, self._indexes = arrays, indexes
        self.slots = [array.spec.slot for array in arrays]
        self._key = digest(self.slots)
        self._codings = coding_table([array.spec for array in arrays])
        self._meter, self._shard_chunks, self._chunk_rows = arrays[0].meter, arrays[0].slots, arrays[0].spec.chunk_rows
        self._decoded_bytes = self._chunk_rows * int(self._codings["row_bytes"].max())
        self.index_bytes = len(arrays) * (self._shard_chunks * CHUNK.itemsize + _PATH_BYTES) + INDEX_OVERHEAD_BYTES

    def read(self, rows: Array, rising: bool, targets: Sequence[Array]) -> bool:
        """Write these rows of each array to its target. If this returns False, `StoredArray.fetch` tells why."""
        if not (compiled := kernels.loaded()):
            return False
        began = time.perf_counter()
        stretches = Stretches.of(rows, self._chunk_rows, rising)
        shards, slots = np.divmod(stretches.blocks, self._shard_chunks)
        shard_numbers = shards.tolist()
        try:
            found = {shard: self._shard(shard) for shard in dict.fromkeys(shard_numbers)}
        except (DamageError, FileNotFoundError):
            return False
        tables = np.array([found[shard].address for shard in shard_numbers]) + slots * len(targets) * CHUNK.itemsize
        chunk_bytes = max(self._decoded_bytes, *(each.longest for each in found.values()))
        nbytes = compiled.read_rows(self._codings, targets, tables, stretches, chunk_bytes)
        if nbytes is None:
            for shard in found:  # An append may have rewritten one.
                self._indexes.discard((self._key, shard))
            return False
        self._meter.count_read(nbytes, time.perf_counter() - began, len(tables) * len(targets))
        return True

    def _shard(self, shard: int) -> _ShardChunks:
        key = self._key, shard
        held = self._indexes.get(key) or self._indexes.setdefault(key, Once(), self.index_bytes)
        found: _ShardChunks = held.value or held.get(self._locate, shard)
        return found

    def _locate(self, shard: int) -> _ShardChunks:
        count = min(self._shard_chunks, self._arrays[0].chunks - shard * self._shard_chunks)
        indexes = [array.trusted_index(shard) for array in self._arrays]
        ranges = np.stack([index.ranges[:count] for index in indexes], 1)
        chunks = chunk_table(ranges, np.stack([index.checksums[:count] for index in indexes], 1))
        names = [os.fsencode(array.location(shard).url) + b"\0" for array in self._arrays]
        paths = np.frombuffer(b"".join(names), np.uint8)
        chunks["path"] = address(paths) + np.cumsum([0, *map(len, names[:-1])])
        longest = min(int(chunks["length"].max()), _MOST_GROWTH * self._decoded_bytes + _HEADER_BYTES)
        return _ShardChunks(chunks, paths, address(chunks), longest)
