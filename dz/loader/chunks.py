"""Requests, fetching and decoding for one reader: from rows to the tasks that write them to a shuffle buffer."""

import functools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from dz.core import table as tables
from dz.core.arrays import DictionaryArray
from dz.core.rows import Rows
from dz.core.schema import Array, Batch
from dz.loader import decode, kernels, list_rows, local, requests
from dz.loader.buffers import aligned, allocate
from dz.loader.cache import CacheSection
from dz.loader.collate import Collator, cut
from dz.loader.fetch import MeteredArray, Prefetcher, Reply, ReplyCache, fetch_source_rows
from dz.loader.mapping import RowStarts
from dz.loader.requests import ReadRequest
from dz.loader.sampler.grid import Grid, row_bytes_in_memory
from dz.loader.stats import Meter
from dz.loader.workers import ThreadPool, map_at_once
from dz.store import ranges
from dz.store.array import IndexCache

# For each slot: the requests that a task needs, each with the stretch of its rows that it serves.
TaskRequests: TypeAlias = dict[str, list[tuple[ReadRequest, int, int]]]
TaskReplies: TypeAlias = dict[str, list[tuple[Reply, int, int]]]

_INDEXING_REQUEST_BYTES = 4 << 20
_INDEXING_TASK_BYTES = 128 << 20
_SCAN_CHUNKS = 4  # A range of more chunks than this is a scan, which would push out what is worth keeping.
_SOURCE_TASK_BYTES = 1 << 20
_ARRAYS_FOR_EACH_CHUNK = 32  # A task's calls grow with its arrays, so with many of them it takes more chunks.


class FillPlan(NamedTuple):
    """How some rows get into a shuffle buffer.

    Attributes
    ----------
    rows
        The length of the buffer's arrays; None if the one task brings its own.
    places
        Where each row that was asked for lies in the buffer; None if they lie there as they were asked for.
    tasks
        Each is called once, with the buffer, and writes its own stretch of it. They may run at once.
    waits
        Whether the tasks may have to wait for storage.
    """

    rows: int | None
    places: Array | None
    tasks: list[Callable[[Batch], None]]
    waits: bool


class ReadBudget(NamedTuple):
    """What an epoch allows one reader. `rows_repeat` says whether it draws some rows twice."""

    task_bytes: int
    fetch_bytes: int
    rows_repeat: bool
    fetch_threads: ThreadPool


class ChunkSource(ABC):
    """Reads some fields of one reader.

    Attributes
    ----------
    row_bytes
        Of a row in a shuffle buffer.
    varying_bytes
        What its fields of varying size may hold besides, in a batch.
    chunk_bytes
        What it takes to decode one chunk of every array.
    index_bytes
        What all the shard indexes take.
    makes_requests
        Whether tasks make their own requests, and so belong in the threads that may wait for storage.
    """

    collator: Collator
    row_bytes: int
    chunk_bytes: int
    varying_bytes = index_bytes = 0
    makes_requests = False

    @abstractmethod
    def planner(self, budget: ReadBudget) -> Callable[[Array, bool], FillPlan]:
        """For one epoch: a function of some rows, and of whether they are a batch as they stand.

        The rows rise, or else no two of them share a chunk of the widest array.
        """

    @abstractmethod
    def take(self, rows: Array, recent: ReplyCache | None = None) -> Batch:
        """Any rows, at least one, as a batch. They are read in the caller's thread; `recent` keeps their chunks."""

    def buffer_bytes(self, rows_drawn_from: int) -> int:
        """`row_bytes`, when only so many of the reader's rows are ever drawn."""
        return self.row_bytes


class StoreChunks(ChunkSource):
    """From a split of a store."""

    def __init__(
        self,
        collator: Collator,
        grid: Grid,
        arrays: Sequence[MeteredArray],
        starts: RowStarts | None,
        indexes: IndexCache,
    ) -> None:
        self.collator, self._grid, self._starts = collator, grid, starts
        self._arrays = {array.spec.slot: array for array in arrays}
        self._costs = [array.costs for array in arrays]
        self._widest = max(arrays, key=lambda array: array.record.nbytes)
        self._chunk_rows = min(costs.chunk_rows for costs in self._costs)
        self._meter, self._is_local = self._widest.meter, self._widest.store.is_local
        varying = (array for array in arrays if not array.spec.field.column_type.fixed_size)
        self.varying_bytes = sum(array.costs.row_bytes for array in varying)
        self.row_bytes = sum(map(row_bytes_in_memory, collator.buffer_schema.values())) + self.varying_bytes
        self.chunk_bytes = sum(costs.decoded_bytes + costs.stored_bytes for costs in self._costs)
        shards = self._widest.layout.shards(self._widest.split.rows)
        self.index_bytes = shards * sum(array.index_bytes for array in arrays)
        self.index_bytes += starts.index_bytes if starts else 0
        local_arrays = list(filter(local.can_read, arrays))
        self._local = local.LocalChunks(local_arrays, indexes) if local_arrays else None
        self.index_bytes += shards * self._local.index_bytes if self._local else 0

    def buffer_bytes(self, rows_drawn_from: int) -> int:
        if self._starts:
            return self._starts.buffer_bytes(self.row_bytes, rows_drawn_from, self._grid.chunk_rows)
        return self.row_bytes

    def planner(self, budget: ReadBudget) -> Callable[[Array, bool], FillPlan]:
        reads_locally = self._is_local and self._widest.cache is None
        extents, cache_bytes = self._grid.pool_extents, budget.fetch_bytes * 3 // 4
        sizes = requests.request_chunks(self._costs, extents, cache_bytes, reads_locally)
        if not budget.rows_repeat:
            # A buffer may lie across two pools.
            useful_bytes = 2 * requests.pool_bytes(self._costs, sizes, extents) + 4 * self.chunk_bytes
            cache_bytes = min(cache_bytes, useful_bytes)
        cache = ReplyCache(cache_bytes, budget.rows_repeat)
        prefetcher = Prefetcher(budget.fetch_threads, budget.fetch_bytes)
        decoded_bytes = self._chunk_rows * sum(costs.row_bytes for costs in self._costs)
        task_chunks = max(1, budget.task_bytes // max(1, decoded_bytes))
        others = [array.costs for array in self._arrays.values() if not local.can_read(array)]

        def plan(rows: Array, is_batch: bool) -> FillPlan:
            rows, places = self._stored_rows(rows)
            middle_chunk = rows.item(len(rows) // 2) // self._widest.spec.chunk_rows
            # Reads from the page cache are copies, which are fastest in the thread that decodes them.
            waits = not self._widest.is_in_page_cache(middle_chunk)
            by_request, chunks = self._costs, task_chunks
            if self._local and not waits and kernels.loaded():
                by_request = others
                if self.collator.buffer_keys:  # Then such a task holds nothing.
                    chunks = max(chunks, len(self._local.slots) // _ARRAYS_FOR_EACH_CHUNK)
            slices = requests.task_slices(rows, self._chunk_rows, chunks)
            wanted = [_aligned_requests(by_request, rows[each], sizes) for each in slices]
            tasks: list[Callable[[Batch], None]] = []
            for each, (replies, new) in zip(slices, self._replies(wanted, cache, decode_all=False), strict=True):
                release = prefetcher.add(new, cache.used) if waits else None
                tasks.append(functools.partial(self._fill, rows, each, replies, release))
            return FillPlan(len(rows), places, tasks, waits)

        return plan

    def take(self, rows: Array, recent: ReplyCache | None = None) -> Batch:
        count = len(rows)
        if self._starts or ranges.is_rising(rows):
            rows, picks = self._stored_rows(rows)
        else:
            rows, picks = ranges.distinct(rows)
        buffer = allocate(self.collator.buffer_schema, len(rows))
        is_scan = len(rows) > _SCAN_CHUNKS * self._chunk_rows and ranges.is_range(rows)
        cache = ReplyCache(0) if is_scan or recent is None else recent
        # Single chunks are the likeliest to be asked for again, and on a local disk they cost no more.
        request_bytes = _INDEXING_REQUEST_BYTES if is_scan or not self._is_local else 0
        for each in requests.task_slices(rows, self._chunk_rows, max(1, _INDEXING_TASK_BYTES // self.chunk_bytes)):
            wanted = {
                costs.slot: requests.exact_requests(costs, rows[each], request_bytes // costs.reply_bytes(not is_scan))
                for costs in self._costs
            }
            ((replies, new),) = self._replies([wanted], cache, decode_all=not is_scan)
            if not self._is_local:
                map_at_once(Reply.chunks, new)
            del new
            self._fill(rows, each, replies, None, buffer)
        if picks is None and self.collator.buffer_is_batch:
            return buffer
        batch = allocate(self.collator.batch_schema, count)
        self.collator.write_batch(buffer, np.arange(count) if picks is None else picks, batch)
        return self.collator.finish_batch(batch)

    def _stored_rows(self, rows: Array) -> tuple[Array, Array | None]:
        if self._starts:
            return self._starts.stored_rows(rows, map if self._is_local else map_at_once)
        return rows, None

    def _replies(
        self, tasks: Sequence[TaskRequests], cache: ReplyCache, decode_all: bool
    ) -> Iterator[tuple[TaskReplies, list[Reply]]]:
        """For each task: the replies to its requests, and those of them that nothing has asked for before."""
        # All are looked up first, so that no new reply pushes out one that is about to be used.
        known = {request: cache.get(request) for task in tasks for each in task.values() for request, _, _ in each}
        for task in tasks:
            replies: TaskReplies = {slot: [] for slot in task}
            new = []
            for slot, wanted in task.items():
                array = self._arrays[slot]
                for request, start, stop in wanted:
                    held = reply = known[request]
                    if reply is None:
                        reply = known[request] = Reply(array, request, decode_all or array.costs.decode_early)
                        new.append(reply)
                    cache.note_use(reply, stop - start, is_new=held is None)
                    replies[slot].append((reply, start, stop))
            yield replies, sorted(new, key=lambda reply: reply.request.first * reply.array.spec.chunk_rows)

    def _fill(
        self, rows: Array, stretch: slice, replies: TaskReplies, release: Callable[[], None] | None, buffer: Batch
    ) -> None:
        """A task. It empties `replies` as it goes, so that each is freed as soon as it can be.

        The arrays that have no replies are those of `_local`.
        """
        began, stalled = time.perf_counter(), 0.0
        rows, out, keys = rows[stretch], cut(buffer, stretch), self.collator.buffer_keys
        targets = {slot: out[key] for slot, key in keys.items()} if keys else self._new_table(len(rows))
        rising = ranges.is_rising(rows)
        if self._local and self._local.slots[0] not in replies:
            slots = self._local.slots
            if not self._local.read(rows, rising, [targets[slot] for slot in slots]):
                wanted = {slot: requests.exact_requests(self._arrays[slot].costs, rows, 1) for slot in slots}
                replies |= next(self._replies([wanted], ReplyCache(0), decode_all=False))[0]
        for slot in list(replies):
            array = self._arrays[slot]
            in_place = array.can_fetch_into and release is None  # What is prefetched would be read twice.
            stalled += _fill_array(array, replies.pop(slot), rows, rising, in_place, targets[slot])
        if release:
            release()
        if not keys:
            self.collator.write_buffer(dict(targets), out)
        self._meter.count_work(time.perf_counter() - began, stalled)

    def _new_table(self, rows: int) -> Batch:
        fields = {slot: list_rows.held_field(array.spec.field) for slot, array in self._arrays.items()}
        return {slot: np.empty((rows, *field.shape), field.dtype) for slot, field in fields.items()}


def _aligned_requests(arrays: Sequence[requests.ArrayCosts], rows: Array, sizes: Mapping[str, int]) -> TaskRequests:
    blocks: dict[int, list[tuple[int, int, int]]] = {}  # By their rows, since many arrays are cut alike.
    wanted = {}
    for costs in arrays:
        block_rows = sizes[costs.slot] * costs.chunk_rows
        if block_rows not in blocks:
            blocks[block_rows] = requests.blocks(rows, block_rows)
        wanted[costs.slot] = requests.aligned_requests(costs, blocks[block_rows], sizes[costs.slot])
    return wanted


def _fill_array(
    array: MeteredArray, replies: list[tuple[Reply, int, int]], rows: Array, rising: bool, in_place: bool, out: Array
) -> float:
    """Write these rows of one array to `out`, and return the seconds that were spent on storage."""
    spec, stalled = array.spec, 0.0
    if array.costs.decode_early and not out.dtype.hasobject and (compiled := kernels.loaded()):
        began = time.perf_counter()
        for reply, _, _ in replies:
            if reply.value is None:
                reply.chunks()
        stalled = time.perf_counter() - began
        edges = [0, *[stop for _, _, stop in replies]]
        compiled.place_rows([reply.origin for reply, _, _ in replies], rows, edges, rising, out)
        return stalled
    replies.reverse()
    while replies:
        reply, start, stop = replies.pop()
        _, first, last = reply.request
        if (chunks := reply.value) is None:
            began = time.perf_counter()
            # Reading a raw chunk straight to its place saves a copy.
            fits = in_place and last - first == 1 and decode.is_whole_chunk(spec, stop - start, rising)
            if not (fits and array.fetch_into(first, out[start:stop])):
                chunks = reply.chunks()
            stalled += time.perf_counter() - began
        if isinstance(chunks, list):
            decode.decode_into(spec, chunks, first, rows[start:stop], rising, out[start:stop])
        elif chunks is not None:
            decode.gather_into(chunks, first * spec.chunk_rows, rows[start:stop], rising, out[start:stop])
    return stalled


class SourceChunks(ChunkSource):
    """Straight from a source. That makes its own requests and decodes them, so all of a read counts as fetching."""

    makes_requests = True

    def __init__(self, collator: Collator, grid: Grid, rows: Rows, meter: Meter, cache: CacheSection | None) -> None:
        self.collator, self._rows, self._meter, self._cache = collator, rows, meter, cache
        self._chunk_rows = grid.chunk_rows
        self.row_bytes = sum(map(row_bytes_in_memory, collator.buffer_schema.values()))
        lists = [field for field in rows.project(collator.slots).values() if field.is_list or field.is_sparse]
        others = [field for field in rows.project(collator.slots).values() if field not in lists]
        self.varying_bytes = sum(field.row_bytes + list_rows.ROW_OVERHEAD_BYTES for field in lists)
        self.row_bytes += self.varying_bytes
        self.chunk_bytes = 2 * grid.chunk_rows * (sum(map(row_bytes_in_memory, others)) + self.varying_bytes)

    def planner(self, budget: ReadBudget) -> Callable[[Array, bool], FillPlan]:
        return self._plan

    def take(self, rows: Array, recent: ReplyCache | None = None) -> Batch:
        began, slots = time.perf_counter(), self.collator.slots
        is_range = ranges.is_range(rows)
        table = self._rows.read(rows.item(0), rows.item(-1) + 1, slots) if is_range else self._rows.take(rows, slots)
        # A range may be a view of the user's own data, or of a buffer that the source keeps.
        own = functools.partial(np.array, order="C") if is_range else functools.partial(np.require, requirements="CW")
        table = {slot: own(values) if isinstance(values, np.ndarray) else values for slot, values in table.items()}
        for slot, values in table.items():
            if is_range and not isinstance(values, np.ndarray | DictionaryArray):
                table[slot] = values.take(np.arange(len(rows)))
        stalled = time.perf_counter() - began
        self._meter.count_read(tables.nbytes(table), stalled, len(slots) * (1 + int((np.diff(rows) != 1).sum())))
        batch = self.collator.evaluate(table)
        self._meter.count_work(time.perf_counter() - began, stalled)
        return batch

    def _plan(self, rows: Array, is_batch: bool) -> FillPlan:
        if is_batch and self._chunk_rows == 1 and self._cache is None:
            # The arrays that the source reads large rows into can be the batch, which saves a copy.
            return FillPlan(None, None, [functools.partial(self._take_as_buffer, rows)], waits=False)
        slices = requests.task_slices(rows, self._chunk_rows, max(1, 2 * _SOURCE_TASK_BYTES // self.chunk_bytes))
        return FillPlan(len(rows), None, [functools.partial(self._fill, rows, each) for each in slices], waits=False)

    def _take_as_buffer(self, rows: Array, buffer: Batch) -> None:
        buffer.update({key: aligned(values) for key, values in self.take(rows).items()})

    def _fill(self, rows: Array, stretch: slice, buffer: Batch) -> None:
        began, stalled = time.perf_counter(), 0.0
        rows, out = rows[stretch], cut(buffer, stretch)
        for chunk, start, stop in ranges.groups(rows // self._chunk_rows):
            wanted = rows[start:stop]
            if self._cache:  # An entry is a whole chunk, so that it serves any order.
                first, last = chunk * self._chunk_rows, min((chunk + 1) * self._chunk_rows, len(self._rows))
            else:
                first, last = int(wanted.min()), int(wanted.max()) + 1
            asked = time.perf_counter()
            table = fetch_source_rows(self._rows, self.collator.slots, first, last, self._meter, self._cache)
            stalled += time.perf_counter() - asked
            if last - first != len(wanted) or not ranges.is_range(wanted):
                table = tables.take(table, wanted - first)
            self.collator.write_buffer(table, cut(out, slice(start, stop)))
        self._meter.count_work(time.perf_counter() - began, stalled)
