"""All that reading knows of a row mapping, by which a compact store defers a step such as `window`.

Each row of such a dataset is made from `span` stored rows, and a bool array flags the stored rows at which one starts.
"""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from dz.core.schema import Array
from dz.loader.sampler.grid import ROW_NUMBER_BYTES
from dz.store import ranges
from dz.store import shard as shards
from dz.store.array import INDEX_OVERHEAD_BYTES, IndexCache, StoredArray
from dz.store.memo import Once


class RowStarts:
    """Finds the stored rows behind a dataset's rows. `counts` says how many rows start in each chunk of `flags`."""

    def __init__(self, flags: StoredArray, counts: list[int], span: int, indexes: IndexCache) -> None:
        self._flags, self._counts, self._span, self._indexes = flags, counts, span, indexes
        self._rows_before = np.cumsum([0, *counts])
        self._dtype = np.min_scalar_type(flags.spec.chunk_rows - 1)

    @property
    def index_bytes(self) -> int:
        """What all the starts, and the flags' own shard indexes, take in the cache of indexes."""
        starts_bytes = int(self._rows_before[-1]) * self._dtype.itemsize + len(self._counts) * INDEX_OVERHEAD_BYTES
        return starts_bytes + self._flags.layout.shards(self._flags.split.rows) * self._flags.index_bytes

    def stored_rows(self, rows: Array, map_requests: Callable[..., Iterable[Any]]) -> tuple[Array, Array]:
        """The stored rows that these rows need, rising, and where each of them starts among those."""
        rows, places = ranges.distinct(rows)

        def find(stretch: tuple[int, int, int]) -> Array:
            chunk, start, stop = stretch
            offsets = self._starts_in(chunk)[rows[start:stop] - self._rows_before[chunk]]
            return np.asarray(offsets, np.int64) + chunk * self._flags.spec.chunk_rows

        chunks = self._rows_before.searchsorted(rows, "right") - 1
        starts = np.concatenate(list(map_requests(find, ranges.groups(chunks))))
        return ranges.cover(starts[places], self._span)

    def buffer_bytes(self, stored_row_bytes: int, rows_drawn_from: int, chunk_rows: int) -> int:
        """What a row takes in a shuffle buffer. Neighbours share stored rows, so sparse ones take more."""
        stored_rows = self._flags.split.rows / max(1, rows_drawn_from) + self._span / chunk_rows
        return int((stored_row_bytes + ROW_NUMBER_BYTES) * min(self._span, stored_rows)) + 1

    def _starts_in(self, chunk: int) -> Array:
        nbytes = self._counts[chunk] * self._dtype.itemsize + INDEX_OVERHEAD_BYTES
        held = self._indexes.get(chunk) or self._indexes.setdefault(chunk, Once(), nbytes)
        starts: Array = held.get(self._read_starts, chunk)
        return starts

    def _read_starts(self, chunk: int) -> Array:
        (data,) = self._flags.fetch(chunk, chunk + 1)
        # An append may have flagged more rows of the last chunk since the store was opened.
        return np.flatnonzero(shards.decode(data, self._flags.spec))[: self._counts[chunk]].astype(self._dtype)
