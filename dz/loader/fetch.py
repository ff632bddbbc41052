"""The third stage: performing read requests. They are counted, go through the disk cache, and may start early."""

import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.ragged import SparseRows
from dz.core.rows import Rows
from dz.core.schema import Array, Field
from dz.core.table import Table
from dz.loader import kernels
from dz.loader.cache import CacheSection
from dz.loader.decode import decode_chunks
from dz.loader.kernels.calls import address, chunk_table
from dz.loader.page_cache import is_in_page_cache
from dz.loader.requests import ArrayCosts, ReadRequest
from dz.loader.stats import Meter
from dz.loader.workers import ThreadPool
from dz.storage import Buffer, Location
from dz.store import shard as shards
from dz.store.array import IndexCache, StoredArray
from dz.store.layout import Layout
from dz.store.manifest import SplitRecord
from dz.store.memo import LruCache, Once
from dz.store.shard import CHECKSUM_BYTES, ShardIndex

# What a request gives: its checked chunks or, if they are decoded early, one array of all their rows.
Chunks: TypeAlias = list[memoryview] | Array

_LONG_CHECK_BYTES = 128 << 10  # A shorter check holds the GIL no longer than the call of a kernel does.


class MeteredArray(StoredArray):
    """A stored array whose requests are counted, and go through the disk cache if there is one."""

    def __init__(
        self,
        store: Location,
        layout: Layout,
        split: SplitRecord,
        indexes: IndexCache,
        costs: ArrayCosts,
        meter: Meter,
        cache: CacheSection | None,
    ) -> None:
        super().__init__(store, layout, split, costs.number, indexes)
        self.costs, self.meter, self.cache = costs, meter, cache
        is_plain = self.spec.codec == "raw" and self.spec.field.column_type.fixed_size
        self.can_fetch_into = is_plain and store.is_local and cache is None

    def fetch_into(self, chunk: int, out: Array) -> bool:
        began = time.perf_counter()
        sound = super().fetch_into(chunk, out)
        self.meter.count_read(out.nbytes + CHECKSUM_BYTES, time.perf_counter() - began)
        return sound

    def read_index(self, shard: int, fresh: bool) -> Buffer:
        key = f"{self.split.path}/{self.spec.path}/{shard}"
        if self.cache and not fresh and (cached := self.cache.get(key)) is not None:
            self.meter.count_hit()
            return cached
        data = self._read(shard, -shards.index_bytes(self.slots), None)
        if self.cache:
            self.cache.put(key, data)
        return data

    def read_chunks(self, shard: int, index: ShardIndex, first: int, last: int, fresh: bool) -> Buffer:
        if self.cache is None:
            return self._read(shard, *index.byte_range(first, last))
        # An entry is a whole block, whatever was asked for, so that it serves loaders with any options.
        size, chunks_before = self.costs.block_chunks, shard * self.slots
        found: list[Buffer] = []
        for edge in range(first - (chunks_before + first) % size, last, size):
            block_first, block_last = max(edge, 0), min(edge + size, self.slots, self.chunks - chunks_before)
            key = f"{self.split.path}/{self.spec.path}/{shard} {block_first} {block_last}"
            block_start, block_stop = index.byte_range(block_first, block_last)
            start, stop = index.byte_range(max(block_first, first), min(block_last, last))
            cached = self.cache.get(key, start - block_start, stop - block_start)
            if cached is not None and not fresh:
                self.meter.count_hit()
                found.append(cached)
            elif cached is not None or self.cache.has_room(block_stop - block_start):
                block = self._read(shard, block_start, block_stop)
                self.cache.put(key, block)
                found.append(block[start - block_start : stop - block_start])
            else:
                found.append(self._read(shard, start, stop))
        return found[0] if len(found) == 1 else b"".join(found)

    def check_chunks(self, index: ShardIndex, data: Buffer, first: int, last: int) -> list[memoryview]:
        if len(data) >= _LONG_CHECK_BYTES and (compiled := kernels.loaded()):
            table = chunk_table(
                index.ranges[first:last] - (index.ranges[first, 0], np.uint64(0)), index.checksums[first:last]
            )
            if compiled.check_chunks(np.frombuffer(data, np.uint8), table):
                view = memoryview(data)
                return [view[offset : offset + length] for offset, length, _, _ in table.tolist()]
        return super().check_chunks(index, data, first, last)

    def is_in_page_cache(self, chunk: int) -> bool:
        shard, slot = divmod(chunk, self.slots)
        chunks_in_shard = min(self.slots, self.chunks - shard * self.slots)
        return self.store.is_local and is_in_page_cache(self.location(shard).url, slot / chunks_in_shard)

    def _read(self, shard: int, start: int, stop: int | None) -> Buffer:
        began = time.perf_counter()
        data = self.location(shard).read(start, stop)
        self.meter.count_read(len(data), time.perf_counter() - began)
        return data


class Reply(Once[Chunks]):
    """The chunks of one request, which the first thread that needs them fetches.

    They are freed with the last task that refers to them, so the next read finds their memory in the processor's cache.
    Once they are decoded to numbers, `origin` is the address at which the array's row 0 would lie.
    """

    __slots__ = ("array", "decode_early", "nbytes", "origin", "request", "rows_left")

    def __init__(self, array: MeteredArray, request: ReadRequest, decode_early: bool) -> None:
        super().__init__()
        self.array, self.request, self.decode_early = array, request, decode_early
        self.origin = 0
        costs = array.costs
        self.nbytes = (request.last - request.first) * costs.reply_bytes(decode_early)
        # For `ReplyCache` to count down.
        self.rows_left = min(request.last * costs.chunk_rows, costs.rows) - request.first * costs.chunk_rows

    def chunks(self) -> Chunks:
        return self.get(self._fetch)

    def _fetch(self) -> Chunks:
        chunks = self.array.fetch(self.request.first, self.request.last)
        if not self.decode_early:
            return chunks
        rows = decode_chunks(self.array.spec, chunks)
        if not rows.dtype.hasobject:
            self.origin = address(rows) - self.request.first * self.array.spec.chunk_rows * (rows.nbytes // len(rows))
        return rows


class ReplyCache(LruCache[Reply]):
    """Replies of which some rows have not been asked for yet; with `rows_repeat`, any replies."""

    def __init__(self, limit: int, rows_repeat: bool = False) -> None:
        super().__init__(limit)
        self._rows_repeat = rows_repeat

    def note_use(self, reply: Reply, rows: int, is_new: bool) -> None:
        if not self._rows_repeat:
            reply.rows_left -= rows
        if reply.rows_left <= 0:
            self.discard(reply.request)
        elif is_new:
            self.setdefault(reply.request, reply, reply.nbytes)


class Prefetcher:
    """Fetches for tasks that have yet to run, in their order, while the replies in memory stay within `limit` bytes.

    Those are the ones that it has fetched early, and the ones that earlier tasks left for later ones. As a pool is
    used up, its room so goes to the next, and requests go on while batches are made.
    No task depends on it: one whose replies have not been fetched does that itself.
    """

    def __init__(self, threads: ThreadPool, limit: int) -> None:
        self._threads, self._room, self._kept_bytes = threads, limit, 0
        self._waiting: OrderedDict[object, Sequence[Reply]] = OrderedDict()
        self._started: dict[object, int] = {}
        self._lock = threading.Lock()

    def add(self, replies: Sequence[Reply], kept_bytes: int) -> Callable[[], None]:
        """Add one task's new replies, and give the function that it calls once it has used them.

        `kept_bytes` is what the `ReplyCache` holds after that task.
        """
        task = object()
        with self._lock:
            if replies:
                self._waiting[task] = replies
                self._start_more()
        return functools.partial(self._release, task, kept_bytes)

    def _release(self, task: object, kept_bytes: int) -> None:
        with self._lock:
            self._kept_bytes = kept_bytes
            self._waiting.pop(task, None)
            self._room += self._started.pop(task, 0)
            self._start_more()

    def _start_more(self) -> None:
        while self._waiting:
            task, replies = next(iter(self._waiting.items()))
            nbytes = sum(reply.nbytes for reply in replies)
            if nbytes > self._room - self._kept_bytes and self._started:
                return
            del self._waiting[task]
            self._started[task] = nbytes
            self._room -= nbytes
            for reply in replies:
                self._threads.submit(reply.chunks)


def fetch_source_rows(
    rows: Rows, slots: Sequence[str], start: int, stop: int, meter: Meter, cache: CacheSection | None
) -> Table:
    """A range of a source, which makes its own requests. The disk cache holds its rows, each array with a checksum."""
    table: Table = {}
    if cache:
        for slot in slots:
            entry = memoryview(cache.get(f"{slot} {start} {stop}") or b"")
            body, checksum = entry[:-CHECKSUM_BYTES], entry[-CHECKSUM_BYTES:]
            if body and shards.crc(body) == int.from_bytes(checksum, "little"):
                meter.count_hit()
                table[slot] = _from_entry(body, rows.schema[slot], stop - start)
    if missing := [slot for slot in slots if slot not in table]:
        began = time.perf_counter()
        table |= (fetched := rows.read(start, stop, missing))
        meter.count_read(tables.nbytes(fetched), time.perf_counter() - began, len(missing))
        if cache:
            for slot, values in fetched.items():
                flat = _to_entry(values, rows.schema[slot])
                if cache.has_room(len(flat) + CHECKSUM_BYTES):
                    checksum_bytes = shards.crc(flat).to_bytes(CHECKSUM_BYTES, "little")
                    cache.put(f"{slot} {start} {stop}", b"".join([flat.data, checksum_bytes]))
    return table


def _to_entry(values: Any, field: Field) -> Array:
    """A column as bytes. Those of a list or a sparse column begin with each row's length."""
    if field.is_sparse:
        parts = [values.indices.lengths, values.indices.values, values.values.values]
        return np.concatenate([shards.flatten(part) for part in parts])
    if field.is_list:
        return np.concatenate([shards.flatten(values.lengths), _to_entry(values.values, field.item)])
    return shards.flatten(tables.plain(values), field)


def _from_entry(data: memoryview, field: Field, rows: int) -> Any:
    if not field.is_list and not field.is_sparse:
        return field.column_type.from_batch(shards.unflatten(data, field, rows))
    lengths = np.frombuffer(data, np.int64, rows)
    items, count = data[lengths.nbytes :], int(lengths.sum())
    if field.is_list:
        return ragged.of_lengths(_from_entry(items, field.item, count), lengths)
    (width,) = field.shape
    indices = ragged.of_lengths(np.frombuffer(items, ragged.index_dtype(width), count), lengths)
    return SparseRows(indices, indices.with_values(np.frombuffer(items[indices.values.nbytes :], field.dtype)), width)
