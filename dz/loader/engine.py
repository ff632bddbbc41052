"""The threads behind one pass over a loader.

A planner runs ahead through the order and starts the fetches. A dealer hands each plan's jobs to the decoders: first
those that fill its window, then one for each group of batches, as the caller makes room. Jobs run in that order, so
one that waits for an earlier one never waits for a thread.
"""

import atexit
import contextlib
import itertools
import os
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from typing import Any, Generic, TypeVar

import numpy as np

from dz.core.schema import Array, Batch
from dz.errors import DzError
from dz.loader import buffers
from dz.loader.budget import Budget
from dz.loader.feeds import Feed, KeptFeed, Tools
from dz.loader.order import Order
from dz.loader.planner import Group, Plan, Planner, Portion, Stretch
from dz.loader.stats import Meter
from dz.loader.workers import Workers, join

T = TypeVar("T")

_LOCAL_PLANS = 2
_PATIENCE_SECONDS = 1.0  # A thread that is stuck in a request for longer ends by itself.


class Engine(Generic[T]):
    """`finish(batch, step)` runs in the decoders, and makes what is handed out."""

    def __init__(
        self,
        order: Order,
        feeds: Sequence[Feed],
        kept: dict[int, KeptFeed],
        budget: Budget,
        meter: Meter,
        finish: Callable[[Batch, int], T],
    ) -> None:
        self.feeds, self.budget, self.finish = feeds, budget, finish
        decoders, readers = (
            Workers(budget.threads, "dz-decode"),
            Workers(min(budget.threads, budget.readers), "dz-read"),
        )
        self.tools = Tools(decoders, readers, buffers.Buffers(budget.buffer_bytes), meter, budget.readers)
        self.planner = Planner(order, feeds, kept, budget, self.tools)
        self._plans: queue.SimpleQueue[Plan | BaseException | None] = queue.SimpleQueue()
        self._ready: queue.SimpleQueue[Future[list[T]] | BaseException | None] = queue.SimpleQueue()
        # Queues of tokens, which cost the caller a tenth of what a semaphore does.
        self._plan_room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._group_room: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._slabs: list[list[buffers.Slab]] = []
        self._kept: list[buffers.Slab] = []
        self._threads: list[threading.Thread] = []
        self._stopped, self._pid = False, os.getpid()

    def run(self, stretch: Stretch) -> Generator[T]:
        atexit.register(self._close, 0.1)
        try:
            for _ in range(self.budget.ahead):
                self._group_room.put(None)
            for work in (lambda: self._plan(stretch), self._deal):
                thread = threading.Thread(target=work, name="dz-loader", daemon=True)
                thread.start()
                self._threads.append(thread)
            made: list[T] = []
            while self._next_group(made):
                while made:
                    yield made.pop()
        finally:
            self._close(_PATIENCE_SECONDS)

    def _next_group(self, made: list[T]) -> bool:
        if self._pid != os.getpid():
            raise DzError("This epoch began before a fork, and its threads stayed behind. Call iter(loader) again.")
        item = self._ready.get()
        if self._stopped:
            raise DzError("The loader was stopped, since the interpreter is exiting.")
        if isinstance(item, BaseException):
            raise item
        if item is None:
            return False
        batches = item.result()
        made += reversed(batches)
        batches.clear()
        self._group_room.put(None)
        return True

    def _close(self, patience: float) -> None:
        if self._stopped or self._pid != os.getpid():
            return
        self._stopped = True
        atexit.unregister(self._close)
        for waited_on in (self._plans, self._plan_room, self._group_room):
            waited_on.put(None)
        self._ready.put(None)
        for feed in self.feeds:
            feed.close()
        self.tools.decoders.stop()
        self.tools.readers.stop()
        join([*self._threads, *self.tools.decoders.threads, *self.tools.readers.threads], patience)
        # An error's traceback may keep this object alive for long.
        for held in (self._plans, self._ready):
            with contextlib.suppress(queue.Empty):
                while held.qsize() > 1:
                    held.get_nowait()
        self.tools.buffers.clear()
        for slab in itertools.chain(self._kept, *self._slabs):
            slab.trim()

    def _wait_for(self, room: queue.SimpleQueue[None]) -> None:
        room.get()
        if self._stopped:
            raise CancelledError

    def _plan(self, stretch: Stretch) -> None:
        remote, ahead = any(feed.fetches_ahead for feed in self.feeds), 0
        try:
            for plan in self.planner.plans(stretch):
                self._plans.put(plan)
                del plan
                ahead += 1
                most = self.budget.plans if remote or self.tools.meter.slow else min(_LOCAL_PLANS, self.budget.plans)
                while ahead >= most or self._stopped:
                    self._wait_for(self._plan_room)
                    ahead -= 1
            self._plans.put(None)
        except BaseException as error:
            self._plans.put(None if self._stopped else error)

    def _deal(self) -> None:
        live: deque[tuple[Plan, list[Future[Any]]]] = deque()
        last: list[Future[Any]] = []
        early: list[Plan | BaseException | None] = []
        budget = self.budget
        try:
            while (plan := early.pop() if early else self._plans.get()) is not None and not self._stopped:
                if isinstance(plan, BaseException):
                    raise plan
                if budget.by_group:
                    self._wait_for(self._group_room)
                fills = self._fill(plan, live)
                writes: list[Future[Any]] = []
                if not budget.by_group:
                    live.append((plan, writes))
                for index, portion in enumerate(plan.portions):
                    if not portion.at and not budget.by_group:
                        self._wait_for(self._group_room)
                    last = [
                        self.tools.decoders.submit(self._write, plan, portion, fills + last if portion.at else fills)
                    ]
                    writes += last
                    if portion.at + portion.stop - portion.start == portion.group.rows:
                        self._ready.put(last[0])
                    # Filling mostly holds the GIL and writing mostly does not, so the next window is filled meanwhile.
                    if index >= budget.threads and not early and self._fills_early() and not self._plans.empty():
                        early.append(following := self._plans.get())
                        if isinstance(following, Plan):
                            self._fill(following, live)
            self._ready.put(None)
        except BaseException as error:
            # An error refers to this object through its traceback, and nobody would take it out again.
            self._ready.put(None if self._stopped else error)

    def _fills_early(self) -> bool:
        """Not where a fill may wait for storage, since that would hold up batches that could be written."""
        waits = self.tools.meter.slow or any(feed.fetches_ahead for feed in self.feeds)
        return self.budget.loads == 2 and not (self.budget.by_group or self.budget.deals or self.planner.kept or waits)

    def _fill(self, plan: Plan, live: deque[tuple[Plan, list[Future[Any]]]]) -> list[Future[Any]]:
        """Start to fill a plan's window, once, as soon as there is room for it."""
        if plan.fills is None:
            if len(live) == self.budget.loads:
                self._retire(*live.popleft())
            plan.fills = [future for load in plan.loads for future in load.start(load)]
            if plan.slabs is not None:
                plan.slabs = {k: buffers.Slab(v) for k, v in plan.loads[0].held.items() if buffers.Slab.suits(v)}
                # A window that is still alive four later has a batch in it that the caller keeps.
                self._slabs.append(list(plan.slabs.values()))
                if len(self._slabs) > 4:
                    self._kept = [slab for slab in self._kept + self._slabs.pop(0) if slab.trim()]
            self._plan_room.put(None)
        return plan.fills

    @staticmethod
    def _retire(plan: Plan, writes: list[Future[Any]]) -> None:
        for future in writes:
            future.result()
        for load in plan.loads:
            load.held = {}

    def _write(self, plan: Plan, portion: Portion, before: list[Future[Any]]) -> list[T]:
        """Write one portion. If it is its group's last, give the batches."""
        if plan.filled:
            before = before[-1:]
        for future in before:
            future.result()
        plan.filled = True
        began = time.perf_counter()
        group, at, start, stop = portion
        if plan.picks is None and plan.loads and plan.loads[0].form.final:
            group.out = plan.loads[0].held
        elif plan.slabs is not None and plan.picks is not None and stop - start == group.rows:
            first, slabs = int(plan.picks[start]), plan.slabs
            last = first + group.rows
            held = plan.loads[0].held.items()
            group.out = {k: slabs[k].lend(v, first, last) if k in slabs else _copy(v[first:last]) for k, v in held}
        else:
            group.out = group.out or self.tools.allocate(self.feeds[0].form.output, group.rows)
            if plan.loads:
                self._gather(plan, start, stop, {k: out[at : at + stop - start] for k, out in group.out.items()})
        if self.budget.by_group:
            plan.loads = []
        made: list[T] = self.tools.decoders.shield(list, self._cut(group)) if at + stop - start == group.rows else []
        self.tools.meter.worked(time.perf_counter() - began)
        return made

    def _gather(self, plan: Plan, start: int, stop: int, out: Batch) -> None:
        picks = np.arange(start, stop) if plan.picks is None else plan.picks[start:stop]
        if plan.owners is None:
            plan.loads[0].form.write(plan.loads[0].held, picks, out)
            return
        for number, load in enumerate(plan.loads):
            where = np.flatnonzero(plan.owners[start:stop] == number)
            if len(where):
                share = self.tools.allocate(load.form.output, len(where))
                load.form.write(load.held, picks[where], share)
                for key, values in share.items():
                    out[key][where] = values

    def _cut(self, group: Group) -> Iterator[T]:
        out, group.out, at = group.out, {}, 0
        whole = len(group.sizes) == 1
        for step, size in zip(group.steps, group.sizes, strict=True):
            yield self.finish({k: buffers.aligned(v if whole else v[at : at + size]) for k, v in out.items()}, step)
            at += size


def _copy(values: Array) -> Array:
    out = buffers.empty(values.shape, values.dtype)
    out[...] = values
    return out
