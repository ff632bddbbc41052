"""Sets up the passes over a loader's rows. `Loader` and the framework adapters are all built on it."""

import itertools
import logging
import os
import time
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import numpy as np

from dz.core.hashing import hash_text
from dz.core.schema import Array, Batch, Schema
from dz.loader import collate
from dz.loader.adapters.trainers import OWN_LOOP, Consumer, trainer_start
from dz.loader.buffers import BufferPool
from dz.loader.cache import DiskCache
from dz.loader.chunks import ChunkSource
from dz.loader.epoch import Epoch, EpochInput
from dz.loader.memory import MemoryBudget, MemoryNeeds, divide_memory
from dz.loader.options import PLAIN_FORM, BatchForm, mask_name
from dz.loader.reader import Reader
from dz.loader.sampler.cursor import Cursor, EpochProgress
from dz.loader.sampler.grid import row_bytes_in_memory
from dz.loader.sampler.length_buckets import LengthBuckets
from dz.loader.sampler.order import RowOrder
from dz.loader.sampler.plans import RankSteps, buffer_plans, joined_buffer_rows
from dz.loader.sampler.ranks import Ranks
from dz.loader.sampler.schedule import Position, RankShare
from dz.loader.stats import Meter
from dz.steps.expressions import Expansion
from dz.store import ranges
from dz.store.array import INDEX_CACHE_BYTES

T = TypeVar("T")
Transform: TypeAlias = Callable[[Batch, np.random.Generator], Mapping[str, Any]]

_RARE_ROW_OVERHEAD_BYTES = 9  # Its number, and whether it has been read.
_PADDED_TO_LIST_BYTES = 8  # A guess at a padded batch with its mask, for lengths that vary as those of text do.
_log = logging.getLogger(__name__)


class ReaderSet:
    """A loader's readers, with the meter and the disk cache that they share in one process."""

    def __init__(self, readers: Sequence[Reader], cache: str | None, cache_size: int | None) -> None:
        self.readers, self._cache_options = readers, (cache, cache_size)
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        return {"readers": self.readers, "_cache_options": self._cache_options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.readers, self._cache_options = state["readers"], state["_cache_options"]
        self._open()

    def chunk_source(
        self, reader: Reader, names: Sequence[str], packed: Collection[str] = (), index_limit: int | None = None
    ) -> ChunkSource:
        if self._pid != os.getpid():
            self._open()  # A thread of the parent may have held a lock.
        if self.cache and index_limit is None:
            index_limit = INDEX_CACHE_BYTES  # Indexes that the reader holds already would never get into the cache.
        return reader.chunk_source(names, self.meter, self.cache, packed, index_limit)

    def _open(self) -> None:
        folder, limit = self._cache_options
        self._pid, self.meter = os.getpid(), Meter()
        self.cache = DiskCache(folder, limit, [reader.cache_owner for reader in self.readers]) if folder else None


@dataclass(frozen=True)
class EpochRunner:
    """All that a loader's passes have in common. `length_keys` are those of `bucket_by`, if it is set."""

    sources: ReaderSet
    order: RowOrder
    cursor: Cursor
    fields: Schema
    transform: Transform | None
    memory: int
    threads: int
    form: BatchForm = PLAIN_FORM
    length_keys: Array | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "rank" in state:
            # A released pickle holds the rank that its loader found when it was made.
            world_size, batch_size, last_batch = vars(state["cursor"]).pop("released_batching")
            state["cursor"].ranks = Ranks(state.pop("rank"), world_size, None, batch_size, last_batch)
        vars(self).update(state)

    @property
    def ranks(self) -> Ranks:
        return self.cursor.ranks

    @property
    def padded(self) -> bool:
        return self.ranks.last_batch == "pad"

    def __len__(self) -> int:
        return self.cursor.batches_from(Position())

    def expansions(self, names: Sequence[str]) -> dict[str, Expansion]:
        """Of those fields that a device may expand."""
        return {} if self.transform else self._packable([name for name in names if name not in self.form.sparse])

    def _packable(self, names: Sequence[str]) -> dict[str, Expansion]:
        """Of those fields that can be read packed: every reader must expand them alike."""
        first, *others = (reader.reading for reader in self.sources.readers)
        loaded = (name for name in names if name in self.fields)
        alike = [name for name in loaded if all(other.exprs[name] == first.exprs[name] for other in others)]
        return collate.expansions(first, alike)

    def epoch(
        self,
        names: Sequence[str],
        convert: Callable[[Batch], Any],
        packed: Collection[str] = (),
        upload: Callable[[Iterator[Any]], Iterator[T]] | None = None,
        consumer: Consumer = OWN_LOOP,
    ) -> Generator[T]:
        """Begin the next epoch. `convert` runs in the threads; `upload` runs in the caller's, and may read ahead."""
        share, start = self.ranks.share(of_all_ranks=consumer.dispatches), None
        if consumer.keeps_ranks_in_step:
            start = trainer_start(consumer, self.cursor, self.cursor.pending) or self.cursor.upcoming()
        progress = self.cursor.begin(share, start)
        made = self.read(progress.start, slice(None), names, convert, packed, share)
        return self._counted(progress, share, made, upload)

    def read(
        self,
        start: Position,
        steps: slice,
        names: Sequence[str],
        convert: Callable[[Batch], T],
        packed: Collection[str] = (),
        share: RankShare | None = None,
    ) -> Generator[T]:
        """Some of the batches that follow `start`, without moving the cursor. Nothing runs until one is asked for."""
        share = share or self.ranks.share()
        schedule, first_step = start.resume(self.order.epoch_size, share.batching)

        form, loaded = self.form, self._loaded(names)
        sparse = self._packable([name for name in loaded if name in form.sparse])
        bytes_fields = [name for name, field in self.fields.items() if field.is_bytes]

        def filled(batches: list[Batch], batch_size: int) -> list[Batch]:
            if self.padded:
                batches = [collate.pad(batch, batch_size, packed, bytes_fields) for batch in batches]
            return form.pad_lists(batches, pool.empty)

        def transformed_for_rank(batch: Batch, rank: int, step: int, transform: Transform) -> Batch:
            (batch,) = filled([batch], share.batching.batch_size)
            mask = batch[collate.MASK] if self.padded else None
            key = f"transform {self.order.seed} {start.epoch} {rank} {start.steps + step - first_step}"
            rng = np.random.Generator(np.random.PCG64(hash_text(key)))
            return form.pad_lists([collate.transformed_batch(transform(batch, rng), mask)])[0]

        def transformed(batch: Batch, step: int, transform: Transform) -> Batch:
            if len(share.ranks) == 1:
                return transformed_for_rank(batch, share.ranks[0], step, transform)
            # Each virtual rank's rows are transformed by themselves, as they would be in a process of their own.
            edges = itertools.accumulate((schedule.batch_rows(rank, step) for rank in share.ranks), initial=0)
            parts = (collate.cut(batch, slice(*rows)) for rows in itertools.pairwise(edges))
            pairs = zip(parts, share.ranks, strict=True)
            return form.join([transformed_for_rank(part, rank, step, transform) for part, rank in pairs])

        def finish(batches: list[Batch], steps: Sequence[int]) -> list[T]:
            if form.sparse or form.pad_values:
                batches = form.apply(batches, sparse)
            if transform := self.transform:
                batches = [transformed(batch, step, transform) for batch, step in zip(batches, steps, strict=True)]
            else:
                batches = filled(batches, share.batch_size)
            return list(map(convert, batches))

        inputs, budget = self.prepare(names, packed, share)
        _log.debug("Epoch %d from batch %d, for %s: %s", start.epoch, start.steps, share, budget)
        wanted = RankSteps(start.epoch, schedule, share.ranks, range(first_step, schedule.steps)[steps])
        if self.length_keys is not None:
            schedules = list(start.schedules(self.order.epoch_size, share.batching))
            buckets = LengthBuckets(self.order, self.length_keys, start.epoch, schedules)
            wanted = wanted._replace(rearrange=buckets.rearrange)
        plans = buffer_plans(self.order, wanted, budget.group_batches, budget.buffer_rows)
        pool = BufferPool(budget.idle_bytes)
        return Epoch(inputs, budget, self.sources.meter, finish, pool).run(plans)

    def prepare(
        self, names: Sequence[str], packed: Collection[str], share: RankShare
    ) -> tuple[list[EpochInput], MemoryBudget]:
        """What a pass that hands out the fields `names` reads with. Raises if `memory` cannot hold it."""
        loaded = self._loaded(names)
        packed = [*packed, *self._packable([name for name in loaded if name in self.form.sparse])]
        readers = self.sources.readers
        inputs = [
            self._input(number, self.sources.chunk_source(reader, loaded, packed), share)
            for number, reader in enumerate(readers)
        ]
        budget = divide_memory(self.memory, self.threads, len(readers), self._needs(inputs, share))
        for number, (source, rows_repeat, rare_rows) in enumerate(inputs):
            # A reader's own cache of indexes lasts from epoch to epoch, and serves if all of them are allowed for.
            if source.index_bytes > budget.index_cache_bytes:
                source = self.sources.chunk_source(readers[number], loaded, packed, budget.index_cache_bytes)
            inputs[number] = EpochInput(source, rows_repeat, rare_rows if budget.keeps_rare_rows else None)
        return inputs, budget

    def _loaded(self, names: Sequence[str]) -> list[str]:
        """The fields to read for a pass that hands out `names`. Any one tells how many rows there are."""
        wanted = {*names, *(name for name in self.form.pad_values if mask_name(name) in names)}
        return [name for name in self.fields if self.transform or name in wanted] or [next(iter(self.fields))]

    def _counted(
        self,
        progress: EpochProgress,
        share: RankShare,
        made: Generator[Any],
        upload: Callable[[Iterator[Any]], Iterator[T]] | None,
    ) -> Generator[T]:
        schedule, first_step = progress.start.resume(self.order.epoch_size, share.batching)
        meter, began = self.sources.meter, time.perf_counter()
        try:
            for step, batch in enumerate(upload(made) if upload else made, first_step):
                progress.handed = step + 1 - first_step
                meter.count_batch(schedule.joined_rows(share.ranks, step), time.perf_counter() - began)
                yield batch
                began = time.perf_counter()
            progress.ended = True
        finally:
            made.close()
        if self.sources.cache:
            self.sources.cache.warn_of_fault()

    def _input(self, reader: int, source: ChunkSource, share: RankShare) -> EpochInput:
        order = self.order
        draws_per_weight = order.epoch_size / share.processes / sum(c.weight for c in order.components)
        rows_repeat, rare = False, []
        for component, size in zip(order.components, order.sizes, strict=True):
            if component.source == reader:
                draws = draws_per_weight * component.weight
                rows_repeat |= draws > size + 0.5
                # Rare rows are drawn often enough to repay keeping them, and are a small share of the reader's.
                if component.members is not None and 1.5 * size <= min(draws, order.grids[reader].rows / 2):
                    rare.append(component.members)
        can_keep = rare and not self.sources.readers[reader].reading.mapping
        return EpochInput(source, rows_repeat, np.unique(np.concatenate(rare)) if can_keep else None)

    def _needs(self, inputs: Sequence[EpochInput], share: RankShare) -> MemoryNeeds:
        order, sources = self.order, [each.source for each in inputs]
        rows_drawn_from = np.bincount([component.source for component in order.components], order.sizes)
        rare_bytes = sum(
            len(each.rare_rows) * (each.source.row_bytes + _RARE_ROW_OVERHEAD_BYTES)
            for each in inputs
            if each.rare_rows is not None
        )
        is_plain = len(inputs) == 1 and not rare_bytes
        batch_row_bytes = sum(map(row_bytes_in_memory, sources[0].collator.batch_schema.values()))
        padding = _PADDED_TO_LIST_BYTES if self.form.pad_values else 1
        batch_row_bytes += padding * max(source.varying_bytes for source in sources)
        if self.transform or self.form.sparse or len(inputs) > 1 or self.sources.readers[0].reading.mapping:
            batch_row_bytes *= 2  # These make a batch from another.
        members = order.components[0].members
        in_stored_order = len(order.components) == 1 and (members is None or ranges.is_rising(members))
        in_stored_order &= not order.shuffle and len(share.ranks) == 1 and self.length_keys is None
        return MemoryNeeds(
            batch_size=share.batch_size,
            batch_row_bytes=max(1, batch_row_bytes),
            buffer_rows=joined_buffer_rows(order, share),
            buffer_row_bytes=max(1, *(s.buffer_bytes(int(n)) for s, n in zip(sources, rows_drawn_from, strict=True))),
            chunk_rows=max(grid.chunk_rows for grid in order.grids),
            chunk_bytes=max(source.chunk_bytes for source in sources),
            index_bytes=len(sources) * max(source.index_bytes for source in sources),
            rare_bytes=rare_bytes,
            is_scan=in_stored_order,
            buffer_is_batch=is_plain and sources[0].collator.buffer_is_batch,
            has_transform=self.transform is not None or sources[0].collator.decodes_files,
            batch_arrays=len(sources[0].collator.batch_schema),
        )
