"""A dataset's rows by number, from a store or straight from a source."""

import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from dz.core.hashing import digest
from dz.core.rows import Rows
from dz.core.schema import Array, Batch, Schema, row_bytes
from dz.loader.cache import DiskCache
from dz.loader.chunks import ChunkSource, SourceChunks, StoreChunks
from dz.loader.collate import Collator
from dz.loader.fetch import MeteredArray, ReplyCache
from dz.loader.mapping import RowStarts
from dz.loader.requests import ArrayCosts, array_costs
from dz.loader.sampler.grid import Grid, row_bytes_in_memory, source_grid, store_grid
from dz.loader.stats import Meter
from dz.steps.expressions import Expr
from dz.storage import Location
from dz.store.array import INDEX_CACHE_BYTES, IndexCache
from dz.store.layout import ROW_STARTS
from dz.store.manifest import Manifest, Reading
from dz.store.memo import LruCache, Once

_RECENT_BYTES = 64 << 20
_RECENT_SOURCES = 64


class _ProcessState:
    """What a reader keeps between reads, in one process."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.indexes: IndexCache = LruCache(INDEX_CACHE_BYTES)
        self.sizes: Once[Any] = Once()
        self.recent = ReplyCache(_RECENT_BYTES)
        self.sources: LruCache[ChunkSource] = LruCache(_RECENT_SOURCES)  # By the names of their fields.


class Reader(ABC):
    """Rows of known length, as fields. It pickles, and is safe to share between threads and across a fork.

    Attributes
    ----------
    identity
        What a saved loader state is matched by. It survives a copy of the files, so unlike rows can share it.
    content_key
        Equal only for equal rows. Whatever tells rows apart goes by this: a mix, the disk cache, Dask's keys.
    label
        Where the rows lie, for people.
    """

    fields: Schema
    stored: Schema
    reading: Reading
    identity: str
    label: str
    _open: _ProcessState | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def content_key(self) -> str: ...

    @property
    def cache_owner(self) -> str:
        """Whose entries of the disk cache these rows are in."""
        return self.content_key

    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def chunk_source(
        self,
        names: Sequence[str],
        meter: Meter,
        cache: DiskCache | None = None,
        packed: Collection[str] = (),
        index_limit: int | None = None,
    ) -> ChunkSource:
        """What reads these fields. With an `index_limit`, it keeps no more than so many bytes of shard indexes."""

    def take(self, rows: Array, names: Iterable[str]) -> Batch:
        """These fields of these rows, in arrays that the caller owns."""
        names = tuple(names)
        if not len(rows):
            fields = {name: self.fields[name] for name in names}
            return {name: each.column_type.blank_batch(each.dtype, (0, *each.shape)) for name, each in fields.items()}
        state = self._state()
        source = state.sources.get(names) or state.sources.setdefault(names, self.chunk_source(names, Meter()), 1)
        return source.take(rows, state.recent)

    def row_bytes(self, names: Iterable[str]) -> int:
        """What a row of these fields may take in a batch; at least 1."""
        source = self.chunk_source(list(names), Meter())
        return max(1, sum(map(row_bytes_in_memory, source.collator.batch_schema.values())) + source.varying_bytes)

    def _state(self) -> _ProcessState:
        # A forked child makes its own, since a thread of the parent may have held a lock.
        if self._open is None or self._open.pid != os.getpid():
            self._open = _ProcessState()
        return self._open


class SourceReader(Reader):
    """Straight over a source's rows. With no `content_key`, they are like no others."""

    def __init__(
        self, rows: Rows, fields: Schema, exprs: dict[str, Expr], identity: str, content_key: str | None
    ) -> None:
        self.rows, self.fields, self.stored, self.identity = rows, fields, rows.schema, identity
        self.reading, self.label = Reading(None, (), exprs), "read straight from the source"
        self._content_key = content_key or uuid.uuid4().hex

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._content_key = uuid.uuid4().hex  # The first release's pickles have none.
        vars(self).update(state)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def content_key(self) -> str:
        return self._content_key

    def grid(self) -> Grid:
        slots = Collator(self.reading, self.fields, self.stored, {}).slots
        return source_grid(len(self), row_bytes(self.rows.project(slots)), self.rows.band_rows())

    def chunk_source(
        self,
        names: Sequence[str],
        meter: Meter,
        cache: DiskCache | None = None,
        packed: Collection[str] = (),
        index_limit: int | None = None,
    ) -> ChunkSource:
        collator = Collator(self.reading, {name: self.fields[name] for name in names}, self.stored, {}, packed)
        grid = self._state().sizes.get(self.grid)
        return SourceChunks(collator, grid, self.rows, meter, cache.section(self.cache_owner) if cache else None)


class StoreReader(Reader):
    """One split of a store."""

    def __init__(self, store: Location, manifest: Manifest, split: str) -> None:
        self.store, self.layout, self.split = store, manifest.layout, manifest.split(split)
        self.fields, self.reading = manifest.fields, manifest.reading
        self.identity, self.label = digest([manifest.identity, split]), f"{store}/{self.split.path}"
        self.stored = {spec.slot: spec.field for spec in self.layout.arrays}
        self.store_identity = manifest.identity
        self._length = len(self.split)

    def __len__(self) -> int:
        return self._length

    @property
    def content_key(self) -> str:
        return self.identity  # It covers the checksum of every chunk.

    @property
    def cache_owner(self) -> str:
        return self.store_identity  # So that a full cache does not give up one split for another.

    def grid(self) -> Grid:
        return store_grid(self.layout, self.split, self.reading.mapping.span if self.reading.mapping else None)

    def chunk_source(
        self,
        names: Sequence[str],
        meter: Meter,
        cache: DiskCache | None = None,
        packed: Collection[str] = (),
        index_limit: int | None = None,
    ) -> ChunkSource:
        mapping, state = self.reading.mapping, self._state()
        grid, all_costs, record_bytes = state.sizes.get(self._sizes)
        fields = {name: self.fields[name] for name in names}
        collator = Collator(self.reading, fields, self.stored, record_bytes, packed)
        indexes = state.indexes if index_limit is None else LruCache(index_limit)
        section = cache.section(self.cache_owner) if cache else None

        def array(slot: str) -> MeteredArray:
            return MeteredArray(self.store, self.layout, self.split, indexes, all_costs[slot], meter, section)

        starts = RowStarts(array(ROW_STARTS), self.split.start_counts or [], mapping.span, indexes) if mapping else None
        return StoreChunks(collator, grid, [array(slot) for slot in collator.slots], starts, indexes)

    def _sizes(self) -> tuple[Grid, dict[str, ArrayCosts], dict[str, int]]:
        """What holds for any choice of fields, and takes a pass over all the arrays."""
        grid = self.grid()
        costs = {each.slot: each for each in array_costs(self.layout, self.split, grid)}
        return grid, costs, {spec.slot: spec.record_bytes for spec in self.layout.arrays if spec.record_bytes}
