"""A dataset's rows by number, from a store or straight from a source."""

import functools
import itertools
import os
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from dz.core.column_types import DictionaryArray
from dz.core.hashing import digest
from dz.core.rows import Rows
from dz.core.schema import Array, Batch, Schema
from dz.core.table import Table, as_values, plain
from dz.steps import ops
from dz.steps.expand import Expr
from dz.storage import Location
from dz.store import ranges
from dz.store.array import Recent, StoredArray
from dz.store.manifest import WINDOW_START, Manifest, Reading

T = TypeVar("T")
U = TypeVar("U")
Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]

_RECENT_BYTES = 64 << 20
_REQUESTS = 32


@dataclass(frozen=True)
class Projection:
    """What it takes to make some fields: read `stored`, gather `slots` if there are windows, and run `ops`."""

    reading: Reading
    exprs: dict[str, Expr]
    ops: list[ops.RowOp]
    slots: list[str]
    stored: list[str]

    @staticmethod
    def of(reading: Reading, names: Iterable[str]) -> "Projection":
        exprs = {name: reading.exprs[name] for name in names}
        kept, slots = ops.needed(reading.ops, (slot for expr in exprs.values() for slot in expr.slots()))
        return Projection(reading, exprs, kept, slots, reading.windows.sources(slots) if reading.windows else slots)

    def prepare(self, table: Table, starts: Array | None = None) -> Table:
        """The slots that the expressions read, from stored rows and where the windows start among them."""
        if self.reading.windows and starts is not None:
            table = self.reading.windows.gather(table, starts, self.slots)
        if self.ops:
            table = ops.run(self.ops, {slot: as_values(values) for slot, values in table.items()})
        return table

    def evaluate(self, table: Table) -> Batch:
        """The fields, of which no two share an array."""
        batch: Batch = {}
        seen = set()
        for name, expr in self.exprs.items():
            values = plain(expr.evaluate(table))
            batch[name] = values.copy() if id(values) in seen else values
            seen.add(id(values))
        return batch


class Reader(ABC):
    """Rows of known length, as fields. It pickles, and is safe to share between threads and across a fork.

    Attributes
    ----------
    identity
        What a saved loader state is matched by. It survives a copy of the files, so unlike rows can share it.
    content_key
        Equal only for equal rows. Whatever tells rows apart goes by this: a mix, a cache, Dask's keys.
    label
        Where the rows lie, for people.
    """

    fields: Schema
    stored: Schema
    reading: Reading
    identity: str
    label: str

    @property
    @abstractmethod
    def content_key(self) -> str: ...

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def table(self, indices: Array, projection: Projection) -> Table:
        """The slots that the projection's expressions read, in arrays that the caller owns."""

    def take(self, indices: Array, names: Iterable[str]) -> Batch:
        projection = Projection.of(self.reading, names)
        if not len(indices):
            return {n: np.empty((0, *self.fields[n].shape), self.fields[n].dtype) for n in projection.exprs}
        return projection.evaluate(self.table(indices, projection))


class SourceReader(Reader):
    """Straight over a source's rows."""

    def __init__(
        self, rows: Rows, fields: Schema, exprs: dict[str, Expr], identity: str, content_key: str | None
    ) -> None:
        self._content_key = content_key or uuid.uuid4().hex
        self.rows, self.fields, self.stored, self.identity = rows, fields, rows.schema, identity
        self.reading, self.label = Reading(None, (), exprs), "read straight from the source"

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._content_key = uuid.uuid4().hex  # The first release's pickles have none.
        vars(self).update(state)

    @property
    def content_key(self) -> str:
        return self._content_key

    def __len__(self) -> int:
        return len(self.rows)

    def table(self, indices: Array, projection: Projection) -> Table:
        if ranges.is_range(indices):
            # A range may be a view of the user's own data, or of a buffer that the source keeps.
            table = self.rows.read(int(indices[0]), int(indices[-1]) + 1, projection.stored)
            return {slot: v if isinstance(v, DictionaryArray) else np.array(v, order="C") for slot, v in table.items()}
        table = self.rows.take(indices, projection.stored)
        return {
            slot: v if isinstance(v, DictionaryArray) else np.require(v, None, ["C", "W"]) for slot, v in table.items()
        }


class StoreReader(Reader):
    """One split of a store."""

    def __init__(self, store: Location, manifest: Manifest, split: str) -> None:
        self.store, self.layout, self.split = store, manifest.layout, manifest.split(split)
        self.fields, self.reading = manifest.fields, manifest.reading
        self.identity, self.label = digest([manifest.identity, split]), f"{store}/{self.split.path}"
        self.stored = {spec.slot: spec.field for spec in self.layout.arrays}
        self.store_identity = manifest.identity
        self._length = len(self.split)
        self._open: tuple[int, dict[str, StoredArray], Recent] | None = None

    @property
    def content_key(self) -> str:
        return self.identity  # It covers the checksum of every chunk.

    def __len__(self) -> int:
        return self._length

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": None}

    def opened(self) -> tuple[dict[str, StoredArray], Recent]:
        """The arrays by slot. A forked child makes its own, since a thread of the parent may have held a lock."""
        if self._open is None or self._open[0] != os.getpid():
            arrays = [StoredArray(self.store, self.layout, self.split, i) for i in range(len(self.layout.arrays))]
            self._open = os.getpid(), {array.spec.slot: array for array in arrays}, Recent(_RECENT_BYTES)
        return self._open[1:]

    @functools.cached_property
    def _windows_before(self) -> Array:
        return np.cumsum([0, *(self.split.windows or [])])

    def starts(self, indices: Array, marks: StoredArray, recent: Recent, each: Map) -> Array:
        """The stored row at which each of these windows begins."""
        indices, places = ranges.distinct(indices)
        before, rows = self._windows_before, marks.spec.chunk_rows

        def find(group: tuple[int, int, int]) -> Array:
            chunk, start, stop = group
            found = recent.get((WINDOW_START, chunk))
            if found is None:
                found = np.flatnonzero(marks.read(chunk * rows, min((chunk + 1) * rows, self.split.rows)))
                recent.put((WINDOW_START, chunk), found := found.astype(np.min_scalar_type(rows - 1)))
            return np.asarray(found[indices[start:stop] - before[chunk]], np.int64) + chunk * rows

        return np.concatenate(list(each(find, ranges.groups(before.searchsorted(indices, "right") - 1))))[places]

    def table(self, indices: Array, projection: Projection) -> Table:
        return self.table_from(*self.opened(), indices, projection)

    def table_from(
        self, arrays: Mapping[str, StoredArray], recent: Recent, indices: Array, projection: Projection
    ) -> Table:
        each: Map = map if self.store.is_local else at_once
        starts = None
        if self.reading.windows:
            starts = self.starts(indices, arrays[WINDOW_START], recent, each)
            indices, starts = ranges.cover(starts, self.reading.windows.span)
        table: Table = {}
        jobs = []
        for slot in projection.stored:
            field = arrays[slot].spec.field
            table[slot] = out = np.empty((len(indices), *field.shape), field.dtype)
            jobs.append(arrays[slot].jobs(indices, out, recent))
        list(each(lambda job: job(), itertools.chain.from_iterable(jobs)))
        return projection.prepare(table, starts)


def at_once(function: Callable[[T], U], items: Iterable[T]) -> Sequence[U]:
    """`map` on enough threads to hide the latency of requests."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(_REQUESTS, len(items)), "dz-read") as pool:
        return list(pool.map(function, items))
