"""Sets up a pass over a loader's rows. `Loader` and the framework adapters are all built on it."""

import os
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dz.core.hashing import hash_text
from dz.core.schema import Array, Batch, Schema
from dz.errors import ArgumentError, quoted
from dz.loader import buffers
from dz.loader.budget import Budget, Needs
from dz.loader.cache import Cache
from dz.loader.cursor import Cursor, Progress
from dz.loader.engine import Engine
from dz.loader.feeds import Feed, KeptFeed, SourceFeed, StoreFeed, store_arrays
from dz.loader.fetch import LoaderArray
from dz.loader.form import Form, expansions, packed_key
from dz.loader.grid import grid_of, weight
from dz.loader.order import Order
from dz.loader.planner import Stretch
from dz.loader.schedule import Position
from dz.loader.stats import Meter
from dz.steps.expand import Expansion
from dz.store.array import Recent
from dz.store.reader import Projection, Reader, SourceReader, StoreReader

T = TypeVar("T")
Transform: TypeAlias = Callable[[Batch, np.random.Generator], Mapping[str, Any]]

MASK = "mask"
_SCAN_BYTES = 8 << 20


class Sources:
    """The readers, and what a process keeps of them between epochs."""

    def __init__(self, readers: Sequence[Reader], cache: str | None, cache_size: int | None) -> None:
        self.readers, self.grids = readers, [grid_of(reader) for reader in readers]
        self._cache_options = cache, cache_size
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {"readers": self.readers, "grids": self.grids, "_cache_options": self._cache_options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def _open(self) -> None:
        folder, limit = self._cache_options
        owners = (r.store_identity if isinstance(r, StoreReader) else r.content_key for r in self.readers)
        self._pid, self.meter = os.getpid(), Meter()
        self.cache = Cache(folder, limit, owners) if folder else None
        self._arrays: dict[int, dict[str, LoaderArray]] = {
            number: store_arrays(reader, grid, self.meter, self.cache)
            for number, (reader, grid) in enumerate(zip(self.readers, self.grids, strict=True))
            if isinstance(reader, StoreReader)
        }

    def feeds(self, names: Sequence[str], packed: Collection[str]) -> list[Feed]:
        if self._pid != os.getpid():
            self._open()  # A thread of the parent may have held a lock.
        feeds: list[Feed] = []
        for number, (reader, grid) in enumerate(zip(self.readers, self.grids, strict=True)):
            form = Form(reader, names, packed)
            if isinstance(reader, StoreReader):
                feeds.append(StoreFeed(reader, grid, form, self._arrays[number]))
            elif isinstance(reader, SourceReader):
                feeds.append(SourceFeed(reader, grid, form, self.cache))
        return feeds

    def read(self, reader: Reader, rows: Array, name: str) -> Array:
        """One field of some rows; from a store, through the cache."""
        if not isinstance(reader, StoreReader):
            return reader.take(rows, [name])[name]
        projection, arrays = Projection.of(reader.reading, [name]), self._arrays[self.readers.index(reader)]
        return projection.evaluate(reader.table_from(arrays, Recent(0), rows, projection))[name]


@dataclass(frozen=True)
class Passes:
    sources: Sources
    order: Order
    cursor: Cursor
    fields: Schema
    rank: int
    transform: Transform | None
    memory: int
    threads: int

    @property
    def padded(self) -> bool:
        return self.cursor.batching.last_batch == "pad"

    def __len__(self) -> int:
        return self.cursor.batches_from(Position())

    def expansions(self, names: Sequence[str]) -> dict[str, Expansion]:
        """Of the fields that can leave the loader packed."""
        first, *others = self.sources.readers
        alike = [
            n for n in names if n in self.fields and all(r.reading.exprs[n] == first.reading.exprs[n] for r in others)
        ]
        return {} if self.transform else expansions(first, alike)

    def epoch(
        self,
        names: Sequence[str],
        convert: Callable[[Batch], Any],
        packed: Collection[str] = (),
        upload: Callable[[Iterator[Any]], Iterator[T]] | None = None,
    ) -> Generator[T]:
        """Begin the next epoch. `convert` runs in the threads; `upload` runs in the caller's, and may read ahead."""
        progress = self.cursor.begin()
        return self._counted(progress, self.read(progress.start, slice(None), names, convert, packed), upload)

    def _counted(
        self, progress: Progress, made: Generator[Any], upload: Callable[[Iterator[Any]], Iterator[T]] | None
    ) -> Generator[T]:
        deal, first = progress.start.resume(self.order.epoch_size, self.cursor.batching)
        stats, began = self.sources.meter.stats, time.perf_counter()
        try:
            for step, batch in enumerate(upload(made) if upload else made, first):
                progress.handed = step + 1 - first
                stats.batches += 1
                stats.rows += deal.size(self.rank, step)
                stats.wait_seconds += time.perf_counter() - began
                yield batch
                began = time.perf_counter()
            progress.ended = True
        finally:
            made.close()
        if self.sources.cache:
            self.sources.cache.report()

    def read(
        self,
        start: Position,
        steps: slice,
        names: Sequence[str],
        convert: Callable[[Batch], T],
        packed: Collection[str] = (),
    ) -> Generator[T]:
        """Some of the batches that follow `start`, without moving the cursor. Nothing runs until one is asked for."""
        deal, first = start.resume(self.order.epoch_size, self.cursor.batching)
        fills = {packed_key(name, "hot"): -1 for name in packed}

        def finish(batch: Batch, step: int) -> T:
            mask = None
            if self.padded:
                batch = _pad(batch, deal.batching.batch_size, deal.size(self.rank, step), fills)
                mask = batch[MASK]
            if self.transform:
                key = f"transform {self.order.seed} {start.epoch} {self.rank} {start.steps + step - first}"
                batch = _checked(self.transform(batch, np.random.Generator(np.random.PCG64(hash_text(key)))), mask)
            return convert(batch)

        feeds, kept, budget = self.prepare(names, packed)
        engine = Engine(self.order, feeds, kept, budget, self.sources.meter, finish)
        return engine.run(Stretch(start.epoch, deal, self.rank, range(first, deal.steps)[steps]))

    def sample(self, names: Sequence[str], convert: Callable[[Batch], T]) -> list[T]:
        """The first batch, if there is one, without moving the cursor."""
        return list(self.read(Position(), slice(1), names, convert))

    def prepare(self, names: Sequence[str], packed: Collection[str]) -> tuple[list[Feed], dict[int, KeptFeed], Budget]:
        """What a pass that hands out the fields `names` reads with. Raises if `memory` cannot hold it."""
        order, batching = self.order, self.cursor.batching
        loaded = [name for name in self.fields if self.transform or name in names] or [next(iter(self.fields))]
        feeds = self.sources.feeds(loaded, packed)
        total = sum(part.weight for part in order.parts)
        drawn = [order.epoch_size * part.weight / total / batching.world_size for part in order.parts]
        rare: dict[int, Array] = {}
        for source, (feed, grid) in enumerate(zip(feeds, order.grids, strict=True)):
            parts = [
                (p, size, n) for p, size, n in zip(order.parts, order.sizes, drawn, strict=True) if p.source == source
            ]
            feed.count_overlap(sum(size for _, size, _ in parts))
            members = [
                p.members for p, size, n in parts if p.members is not None and 1.5 * size <= min(n, grid.rows / 2)
            ]
            if members and not feed.form.windowed:
                rare[source] = np.unique(np.concatenate(members))
        budget = Budget.of(self.memory, self.threads, self._needs(feeds, rare))
        for source, feed in enumerate(feeds):
            repeats = any(
                n > size for p, size, n in zip(order.parts, order.sizes, drawn, strict=True) if p.source == source
            )
            patience = 2 * -(-order.window_rows // (budget.load_rows or budget.group_batches * batching.batch_size))
            feed.begin(budget.fetch_bytes // len(feeds), budget.job_bytes, patience, repeats)
        return feeds, {s: KeptFeed(feeds[s], rows) for s, rows in rare.items() if budget.keep}, budget

    def _needs(self, feeds: Sequence[Feed], rare: dict[int, Array]) -> Needs:
        order, form = self.order, feeds[0].form
        held, piece = max(feed.row_bytes for feed in feeds), max(grid.piece_rows for grid in order.grids)
        members = order.parts[0].members
        scan = not order.shuffle and len(order.parts) == 1 and (members is None or (members[1:] > members[:-1]).all())
        copies = 1 + (self.transform is not None or len(feeds) > 1 or bool(rare) or form.windowed)
        text = max(feed.text_bytes for feed in feeds)
        return Needs(
            batch_size=self.cursor.batching.batch_size,
            window_rows=order.window_rows,
            held_row=max(1, held),
            batch_row=max(1, copies * (sum(map(weight, form.output.values())) + text)),
            piece=max(feed.piece_bytes for feed in feeds),
            span=max(8 * piece, _SCAN_BYTES // max(1, held)) if scan else order.window_rows,
            exact=1 if piece == 1 else 4 * piece if scan else None,
            final=len(feeds) == 1 and form.final and not rare,
            deals=len(feeds) == 1 and feeds[0].deals and not rare and self.transform is None,
            kept=sum(len(rows) * (feeds[source].row_bytes + 9) for source, rows in rare.items()),
            single=self.transform is not None,
        )


def _pad(batch: Batch, size: int, rows: int, fills: Mapping[str, int]) -> Batch:
    padded = dict(batch)
    for name, values in batch.items() if rows < size else ():
        padded[name] = out = buffers.empty((size, *values.shape[1:]), values.dtype)
        out[:rows], out[rows:] = values, "" if values.dtype.hasobject else fills.get(name, np.zeros((), values.dtype))
    padded[MASK] = mask = buffers.empty((size,), np.dtype(bool))
    mask[:rows], mask[rows:] = True, False
    return padded


def _checked(result: object, mask: Array | None) -> Batch:
    """A transform's result as a batch. It keeps the mask, even if the transform left that out."""
    if not isinstance(result, Mapping) or not result:
        found = "an empty dict" if isinstance(result, Mapping) else type(result).__name__
        raise ArgumentError(f"transform returned {found}. It must return a batch: a dict of arrays.")
    batch = {name: np.asarray(values) for name, values in result.items()}
    if mask is not None:
        batch.setdefault(MASK, mask)
    if len({values.shape[:1] for values in batch.values()}) > 1 or not next(iter(batch.values())).ndim:
        shapes = ", ".join(f"{quoted(name)} {values.shape}" for name, values in batch.items())
        raise ArgumentError(f"transform returned arrays that do not share their first axis: {shapes}.")
    return batch
