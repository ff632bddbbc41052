"""Threads that can be dropped at once.

The standard executor's threads are joined when the interpreter exits, which would wait for a request and its retries.
"""

import atexit
import queue
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError, Future
from typing import Any, TypeVar

T = TypeVar("T")

_EXIT_SECONDS = 10.0
_shielded: set[threading.Thread] = set()


def join(threads: Iterable[threading.Thread], seconds: float) -> None:
    """Wait for these threads, but no longer than `seconds` in all."""
    deadline = time.monotonic() + seconds
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(max(0.0, deadline - time.monotonic()))


# Exit handlers run last first, so every engine has stopped its workers by then.
atexit.register(lambda: join(_shielded.copy(), _EXIT_SECONDS))


class Workers:
    """Runs calls in the order given, so one may wait for any that came before it. Threads start as they are needed."""

    def __init__(self, count: int, name: str) -> None:
        self.count, self.name = count, name
        self.threads: list[threading.Thread] = []
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[..., Any], tuple[Any, ...]] | None]
        self._calls = queue.SimpleQueue()
        # Re-entrant, since the garbage collector may call `stop` from a thread that holds it.
        self._lock, self._stopped, self._open = threading.RLock(), False, 0

    def submit(self, function: Callable[..., T], *args: Any) -> Future[T]:
        future: Future[T] = Future()
        with self._lock:
            if self._stopped:
                future.cancel()
                return future
            self._calls.put((future, function, args))
            self._open += 1
            self.widen(self.count)
        return future

    def widen(self, count: int) -> None:
        """Allow this many threads."""
        with self._lock:
            self.count = max(self.count, count)
            while not self._stopped and len(self.threads) < min(self.count, self._open):
                thread = threading.Thread(target=self._work, name=self.name, daemon=True)
                thread.start()
                self.threads.append(thread)

    def stop(self) -> None:
        """Cancel what has not begun. Each thread ends after its present call."""
        with self._lock:
            self._stopped = True
            for _ in range(self.count):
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

    def _work(self) -> None:
        while call := self._calls.get():
            self._run(*call)
            del call  # An idle thread must not keep the last call's buffers alive.
            with self._lock:
                self._open -= 1

    def _run(self, future: Future[T], function: Callable[..., T], args: tuple[Any, ...]) -> None:
        if self._stopped:
            future.cancel()
            return
        try:
            future.set_result(function(*args))
        except BaseException as error:
            if self._stopped:
                future.cancel()  # The error's traceback would hold the call's buffers, in a cycle.
            else:
                future.set_exception(error)
