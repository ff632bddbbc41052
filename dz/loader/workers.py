"""Threads that can be dropped at once.

The standard executor's threads are joined when the interpreter exits, which would wait for a request and its retries.
"""

import atexit
import functools
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import Any, Generic, TypeVar

T = TypeVar("T")

_EXIT_SECONDS = 10.0
_REQUESTS_AT_ONCE = 32
_shielded: set[threading.Thread] = set()


def join(threads: Iterable[threading.Thread], seconds: float) -> None:
    """Wait for these threads, but no longer than `seconds` in all."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


# Exit handlers run last first, so every epoch has stopped its threads by then.
atexit.register(lambda: join(_shielded.copy(), _EXIT_SECONDS))


def map_at_once(function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
    """`map` on enough threads to hide the latency of requests."""
    items = list(items)
    if len(items) < 2:
        return list(map(function, items))
    with ThreadPoolExecutor(min(_REQUESTS_AT_ONCE, len(items)), "dz-read") as pool:
        return list(pool.map(function, items))


class Pending(Generic[T]):
    """The outcome of a call in a `ThreadPool`. It costs a tenth of what a `Future` does, all of it under the GIL."""

    __slots__ = ("_error", "_is_done", "_result", "_running")
    _result: T

    def __init__(self) -> None:
        self._error: BaseException | type[BaseException] | None = None
        self._is_done = False
        self._running = threading.Lock()
        self._running.acquire()

    def result(self) -> T:
        """Wait for the call, and give what it returned or raise what it raised."""
        if not self._is_done:
            with self._running:
                pass
        if self._error is not None:
            raise self._error
        return self._result

    def succeed(self, result: T) -> None:
        self._result, self._is_done = result, True
        self._running.release()

    def fail(self, error: BaseException | type[BaseException]) -> None:
        self._error, self._is_done = error, True
        self._running.release()


class ThreadPool:
    """Runs calls in the order given, so one may wait for any that came before it. Threads start as they are needed."""

    def __init__(self, size: int, name: str) -> None:
        self.threads: list[threading.Thread] = []
        self._size, self._name = size, name
        self._calls: queue.SimpleQueue[tuple[Pending[Any], Callable[[], Any]] | None] = queue.SimpleQueue()
        self._unfinished, self._stopped = 0, False
        self._lock = threading.RLock()  # The garbage collector may call `stop` from a thread that holds it.

    def submit(self, function: Callable[..., T], *args: Any) -> Pending[T]:
        future: Pending[T] = Pending()
        with self._lock:
            if self._stopped:
                future.fail(CancelledError)
                return future
            self._calls.put((future, functools.partial(function, *args)))
            self._unfinished += 1
            self._start_threads()
        return future

    def grow(self, size: int) -> None:
        """Allow this many threads from now on, if that is more."""
        with self._lock:
            if not self._stopped:
                self._size = max(self._size, size)
                self._start_threads()

    def stop(self) -> None:
        """Cancel what has not begun. Each thread ends after its present call."""
        with self._lock:
            self._stopped = True
            for _ in range(self._size):
                self._calls.put(None)

    def shield(self, function: Callable[..., T], *args: Any) -> T:
        """From one of the threads, make a call that the interpreter's exit waits for.

        Python ends a leftover thread where it next asks for the GIL, which aborts the process if that is in C++ code.
        """
        _shielded.add(thread := threading.current_thread())
        try:
            if self._stopped:
                raise CancelledError
            return function(*args)
        finally:
            _shielded.discard(thread)

    def _start_threads(self) -> None:
        while len(self.threads) < min(self._size, self._unfinished):
            thread = threading.Thread(target=self._work, name=self._name, daemon=True)
            thread.start()
            self.threads.append(thread)

    def _work(self) -> None:
        while self._run_next():
            with self._lock:
                self._unfinished -= 1

    def _run_next(self) -> bool:
        if (entry := self._calls.get()) is None:
            return False
        future, call = entry
        try:
            if self._stopped:
                raise CancelledError
            result = call()
            del entry, call  # Whoever waits for the result may count on the call's buffers being free.
            future.succeed(result)
        except BaseException as error:
            # After `stop`, the error's traceback would hold the call's buffers, in a cycle.
            future.fail(CancelledError if self._stopped else error)
        return True


class ReadAhead(Generic[T]):
    """Runs an iterator in a thread of its own, while the `cost` of the items not yet done with is below `capacity`."""

    def __init__(self, items: Iterator[T], capacity: int, cost: Callable[[T], int] = lambda item: 1) -> None:
        self._capacity, self._cost, self._stopped = capacity, cost, False
        self._ready: queue.SimpleQueue[T | BaseException | None] = queue.SimpleQueue()
        self._freed: queue.SimpleQueue[int] = queue.SimpleQueue()  # It costs a tenth of what a semaphore does.
        self.threads = [threading.Thread(target=self._work, args=(items,), name="dz-loader", daemon=True)]
        self.threads[0].start()

    def take(self) -> T | None:
        """The next item, or None after the last. Raises what the iterator did, or `CancelledError` after `stop`."""
        item = None if self._stopped else self._ready.get()
        if self._stopped:
            raise CancelledError
        if isinstance(item, BaseException):
            raise item
        if item is None:
            self._ready.put(None)  # For the next call.
        return item

    def done_with(self, item: T) -> None:
        self._freed.put(self._cost(item))

    def stop(self) -> None:
        self._stopped = True
        self._freed.put(self._capacity)
        self._ready.put(None)

    def _work(self, items: Iterator[T]) -> None:
        used = 0
        try:
            for item in items:
                used += self._cost(item)
                self._ready.put(item)
                del item
                while used >= self._capacity and not self._stopped:
                    used -= self._freed.get()
                if self._stopped:
                    return
            self._ready.put(None)
        except BaseException as error:
            # An error refers to this object through its traceback, and after `stop` nobody would take it out again.
            self._ready.put(None if self._stopped else error)
