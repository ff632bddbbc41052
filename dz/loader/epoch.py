"""The line of stages, run in threads for one pass over a loader.

One thread runs ahead through the sampler and the requests. A second hands out tasks as the caller makes room: those
that fill a shuffle buffer, and then one for each portion of batches. A pool runs tasks in that order, so a task that
waits for an earlier one never waits for a thread.
"""

import atexit
import functools
import os
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from dz.core.schema import Array, Batch
from dz.core.units import ceil_div
from dz.errors import DzError
from dz.loader import collate, kernels
from dz.loader.buffers import BufferPool, allocate, allocate_together
from dz.loader.chunks import ChunkSource, FillPlan, ReadBudget
from dz.loader.memory import MemoryBudget
from dz.loader.rare import RareRows
from dz.loader.sampler.plans import BufferPlan, Portion, ReaderDraws
from dz.loader.stats import Meter
from dz.loader.workers import Pending, ReadAhead, ThreadPool, join
from dz.store.memo import Once

T = TypeVar("T")

_PATIENCE_SECONDS = 1.0  # A thread that is stuck in a request for longer ends by itself.
# Reads wait for storage if they take so many times their processor time, and so much longer than that.
_WAITING_RATIO, _LEAST_WAIT_SECONDS = 3, 0.005
COMPILED_BYTES = 32 << 20  # A loader that has made less than this has no need of kernels.


class EpochInput(NamedTuple):
    """One reader in a pass: whether some of its rows are drawn twice, and those that are worth keeping, if any."""

    source: ChunkSource
    rows_repeat: bool
    rare_rows: Array | None


class _Filling(NamedTuple):
    """One reader's share of a shuffle buffer. Its draws are the rows `picks` there, or else all rows in order."""

    reader: int
    plan: FillPlan
    exchange: Callable[[Batch], None] | None
    picks: Array | None
    positions: Array | None


class _RequestedBuffer(NamedTuple):
    fillings: list[_Filling]
    portions: list[Portion]

    @property
    def waits(self) -> bool:
        return any(filling.plan.waits for filling in self.fillings)


class _ShuffleBuffer(NamedTuple):
    """It has some arrays for each filling, which hold their rows once the `tasks` are done.

    They are allocated by the first task that runs, which so gets the memory that was let go of last.
    """

    requested: _RequestedBuffer
    arrays: list[Once[Batch]]
    tasks: list[Pending[None]]


class Epoch(Generic[T]):
    """One pass. `finish(batches, steps)` runs in the decoding threads, and makes what is handed out of a group.

    It may share the `pool` that buffers and batches come from.
    """

    def __init__(
        self,
        inputs: Sequence[EpochInput],
        budget: MemoryBudget,
        meter: Meter,
        finish: Callable[[list[Batch], Sequence[int]], list[T]],
        pool: BufferPool | None = None,
    ) -> None:
        self._inputs, self._budget, self._meter, self._finish = inputs, budget, meter, finish
        self._collators = [each.source.collator for each in inputs]
        self._reads_store = not all(each.source.makes_requests for each in inputs)  # A source decodes for itself.
        self._decoders = ThreadPool(budget.decode_threads, "dz-decode")
        self._fetchers = ThreadPool(budget.fetch_threads, "dz-read")
        self._requesters, self._excess_wait = ThreadPool(budget.decode_threads, "dz-read"), 0.0  # For sources.
        self._pool = pool or BufferPool(budget.idle_bytes)
        self._stages: list[ReadAhead[Any]] = []
        self._stopped, self._pid = False, os.getpid()

    def run(self, plans: Iterable[BufferPlan]) -> Generator[T]:
        atexit.register(self._close, 0.1)
        try:
            self._start(plans)
            while (made := self._next_group()) is not None:
                while made:
                    yield made.pop()
        finally:
            self._close(_PATIENCE_SECONDS)

    def _start(self, plans: Iterable[BufferPlan]) -> None:
        # To plan more than two buffers ahead serves only to fetch early.
        most = self._budget.plans_ahead
        requested = ReadAhead(self._request(plans), most, lambda each: 1 if each.waits else ceil_div(most, 2))
        self._stages.append(requested)
        self._stages.append(ReadAhead(self._schedule(requested), self._budget.groups_ahead))

    def _next_group(self) -> list[T] | None:
        if self._pid != os.getpid():
            raise DzError("This epoch began before a fork, and its threads stayed behind. Call iter(loader) again.")
        if self._stopped:
            raise DzError("The loader was stopped, since the interpreter is exiting.")
        groups: ReadAhead[Pending[list[T]]] = self._stages[-1]
        if (group := groups.take()) is None:
            return None
        made = group.result()
        groups.done_with(group)
        self._meter.batch_bytes += self._budget.group_bytes
        if self._reads_store and self._meter.batch_bytes > COMPILED_BYTES:
            kernels.LIBRARY.load_in_background()
        return made

    def _close(self, patience: float) -> None:
        if self._stopped or self._pid != os.getpid():
            return
        self._stopped = True
        atexit.unregister(self._close)
        workers: list[ReadAhead[Any] | ThreadPool] = [*self._stages, self._decoders, self._fetchers, self._requesters]
        for each in workers:
            each.stop()
        join([thread for each in workers for thread in each.threads], patience)
        # An error's traceback may keep this object alive for long.
        self._stages.clear()
        self._pool.clear()

    def _request(self, plans: Iterable[BufferPlan]) -> Iterator[_RequestedBuffer]:
        """Turn each plan's rows into tasks, and start to fetch for them."""
        budget = self._budget
        planners = [
            each.source.planner(ReadBudget(budget.task_bytes, budget.fetch_bytes, each.rows_repeat, self._fetchers))
            for each in self._inputs
        ]
        rare: Mapping[int, RareRows] = {
            reader: RareRows(each.rare_rows, allocate(each.source.collator.buffer_schema, len(each.rare_rows)))
            for reader, each in enumerate(self._inputs)
            if each.rare_rows is not None
        }

        def filling(draws: ReaderDraws) -> _Filling:
            reader, rows, picks, positions = draws
            exchange = None
            if reader in rare:
                to_read, places, exchange = rare[reader].split(rows)
                plan = planners[reader](to_read, False) if len(to_read) else FillPlan(0, None, [], waits=False)
                plan = plan._replace(rows=len(rows), places=places)
            else:
                plan = planners[reader](rows, self._is_batch(reader, picks, positions))
            if plan.places is not None:
                picks = plan.places if picks is None else plan.places[picks]
            return _Filling(reader, plan._replace(places=None), exchange, picks, positions)

        for plan in plans:
            yield _RequestedBuffer([filling(draws) for draws in plan.draws], plan.portions)

    def _schedule(self, requested: ReadAhead[_RequestedBuffer]) -> Iterator[Pending[list[T]]]:
        """Submit the tasks, and yield the one that finishes each group of batches."""
        most_buffers = self._budget.shuffle_buffers
        collating: deque[list[Pending[Any]]] = deque(maxlen=most_buffers)  # For each buffer that may be in use.
        exchanges: list[Pending[None]] = []

        def start_buffer() -> _ShuffleBuffer | None:
            if (wanted := requested.take()) is None:
                return None
            if len(collating) == most_buffers:
                _wait(collating[0])
            collating.append([])
            requested.done_with(wanted)
            return self._decode(wanted, exchanges)

        group: Once[Batch] = Once()
        earlier: list[Pending[Any]] = []
        buffer = start_buffer()
        while buffer is not None:
            following, submitted = None, collating[-1]
            # The next buffer is filled meanwhile, so that no thread is idle while the last task of that runs.
            # But a task that waits for storage would hold up batches that could be collated.
            overlaps = most_buffers > 1 and not buffer.requested.waits
            # With only two buffers that means waiting for the one before, so each thread gets a portion first.
            last = len(buffer.requested.portions) - 1
            fills_after = 0 if most_buffers > 2 else min(self._budget.decode_threads, last)
            for number, portion in enumerate(buffer.requested.portions):
                if not portion.offset:
                    group, earlier = Once(), []
                earlier = [self._decoders.submit(self._collate, buffer, portion, group, earlier)]
                submitted += earlier
                if portion.ends_group:
                    yield earlier[0]
                if overlaps and number == fills_after:
                    following = start_buffer()
            del buffer
            buffer = following or start_buffer()

    def _decode(self, requested: _RequestedBuffer, exchanges: list[Pending[None]]) -> _ShuffleBuffer:
        buffer = _ShuffleBuffer(requested, [], [])
        for reader, plan, exchange, picks, positions in requested.fillings:
            arrays: Once[Batch] = Once()
            schema = {} if plan.rows is None else self._collators[reader].buffer_schema
            # A caller that keeps one field of a batch must not keep the others alive.
            allocator = allocate if self._is_batch(reader, picks, positions) else allocate_together
            fill = functools.partial(
                _fill, arrays, functools.partial(allocator, schema, plan.rows or 0, self._pool.empty)
            )
            if self._inputs[reader].source.makes_requests:
                tasks = [self._requesters.submit(self._watch_requests, fill, task) for task in plan.tasks]
            else:
                tasks = [self._decoders.submit(fill, task) for task in plan.tasks]
            if exchange:
                tasks = [self._decoders.submit(_after, tasks + exchanges, functools.partial(fill, exchange))]
                exchanges[:] = tasks
            buffer.arrays.append(arrays)
            buffer.tasks.extend(tasks)
        return buffer

    def _watch_requests(self, fill: Callable[[Callable[[Batch], None]], None], task: Callable[[Batch], None]) -> None:
        """Run a source's task, and add threads if those mostly wait. Otherwise more would only take memory."""
        began, worked = time.perf_counter(), time.thread_time()
        fill(task)
        worked = time.thread_time() - worked
        self._excess_wait += time.perf_counter() - began - _WAITING_RATIO * worked
        if self._excess_wait > _LEAST_WAIT_SECONDS:
            self._requesters.grow(self._budget.fetch_threads)

    def _collate(
        self, buffer: _ShuffleBuffer, portion: Portion, group: Once[Batch], earlier: list[Pending[Any]]
    ) -> list[T]:
        """Write one portion to its `group`, as `earlier` ones may still do. The last gives the batches, last first."""
        _wait(buffer.tasks)
        began, fillings = time.perf_counter(), buffer.requested.fillings
        if fillings and self._is_batch(fillings[0].reader, fillings[0].picks, fillings[0].positions):
            arrays = buffer.arrays[0].get(dict)
        else:
            out = arrays = group.get(allocate, self._collators[0].batch_schema, portion.group.rows, self._pool.empty)
            if (rows := portion.stop - portion.start) < portion.group.rows:
                out = collate.cut(arrays, slice(portion.offset, portion.offset + rows))
            for filling, filled in zip(fillings, buffer.arrays, strict=True):
                self._gather(filling, filled.get(dict), portion, out)
        worked = time.perf_counter() - began
        _wait(earlier)
        began = time.perf_counter()
        made: list[T] = []
        if portion.ends_group:
            joined = self._collators[0].finish_batch(arrays)
            batches = list(collate.split_group(joined, portion.group.sizes))
            made = self._decoders.shield(self._finish, batches, portion.group.steps)
            group.value = None
        self._meter.count_work(worked + time.perf_counter() - began)
        return made[::-1]

    def _gather(self, filling: _Filling, arrays: Batch, portion: Portion, out: Batch) -> None:
        collator, positions = self._collators[filling.reader], filling.positions
        start, stop = portion.start, portion.stop
        if positions is not None:
            start, stop = positions.searchsorted([start, stop]).tolist()
        picks = np.arange(start, stop) if filling.picks is None else filling.picks[start:stop]
        if positions is None:
            collator.write_batch(arrays, picks, out)
        elif len(picks):
            share = allocate(collator.batch_schema, len(picks), self._pool.empty)
            collator.write_batch(arrays, picks, share)
            for key, values in share.items():
                out[key][positions[start:stop] - portion.start] = values

    def _is_batch(self, reader: int, picks: Array | None, positions: Array | None) -> bool:
        """Whether a buffer with these draws is a group of batches as it stands."""
        return picks is None and positions is None and self._collators[reader].buffer_is_batch


def _fill(arrays: Once[Batch], new_arrays: Callable[[], Batch], task: Callable[[Batch], None]) -> None:
    task(arrays.get(new_arrays))


def _wait(futures: Iterable[Pending[Any]]) -> None:
    for future in futures:
        future.result()


def _after(futures: Iterable[Pending[Any]], function: Callable[[], None]) -> None:
    _wait(futures)
    function()
