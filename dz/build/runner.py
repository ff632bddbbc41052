"""The one module that submits to Dask."""

import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from dz.errors import ArgumentError, DzError, StepError, printable
from dz.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")


class Runner(Protocol):
    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        """The results in order; or the earliest item's error, once no task is running any more.

        `on_done` is called as each task ends. At most `ahead` results for each thread are held for the caller.
        """

    def compute(self, delayed: Sequence[Any]) -> Sequence[Any]:
        """The values of `dask.delayed` objects, from one graph."""

    def check_workers(self, paths: Sequence[str]) -> None:
        """Raise unless every worker has this dz and sees these local paths."""


def runner_for(client: Any) -> Runner:
    """Dask's convention: the client given, else the active one, else threads."""
    if client is None and "distributed" in sys.modules:
        try:
            client = sys.modules["distributed"].default_client()
        except ValueError:
            client = None
    if client is not None and not hasattr(client, "submit"):
        raise ArgumentError(f"client must be a distributed.Client, not {type(client).__name__}. Wrap it in Client(…).")
    return Threads() if client is None else Cluster(client)


class Outcome(NamedTuple):
    value: Any
    error: Exception | None

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class Inline:
    """In the caller's thread, for samples."""

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        return map(task, items)

    def compute(self, delayed: Sequence[Any]) -> Sequence[Any]:
        import dask

        return list(dask.compute(*delayed, scheduler="threads"))

    def check_workers(self, paths: Sequence[str]) -> None:
        pass


class Threads(Inline):
    """Dask's threaded scheduler."""

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        import dask.threaded
        from dask.system import CPU_COUNT

        # One thread more than cores, since a task also waits for the disk.
        threads = dask.config.get("num_workers", None) or CPU_COUNT + 1
        failed = [len(items)]

        def attempt(index: int) -> Outcome | None:
            if index > min(failed):
                return None
            try:
                value = task(items[index])
                on_done(value)
                return Outcome(value, None)
            except Exception as error:
                failed.append(index)
                return Outcome(None, error)

        # The pool is ours so that it can be waited for: no task may write once the build has let go of the store.
        with ThreadPoolExecutor(threads, thread_name_prefix="dz-build") as pool:
            try:
                for start in range(0, len(items), ahead * threads):
                    indices = range(start, min(start + ahead * threads, len(items)))
                    # Dask starts the greatest key first.
                    graph = {("dz", len(items) - index): (partial(attempt, index),) for index in indices}
                    for outcome in dask.threaded.get(graph, list(graph), pool=pool, chunksize=1):
                        yield outcome.unwrap()
            finally:
                failed.append(-1)


class Cluster:
    """A `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        from distributed import as_completed

        name, code = f"dz-{uuid.uuid4().hex}", _dumps(task)
        running, finished = as_completed(loop=self.client.loop), dict[int, Outcome]()
        numbers: dict[Any, int] = {}
        submitted = given = 0
        threads, counted = 1, float("-inf")
        try:
            while given < len(items):
                if time.monotonic() - counted > 2:
                    threads, counted = max(2, sum(self.client.nthreads().values())), time.monotonic()
                room = min(3 * threads - len(numbers), given + ahead * threads - submitted, len(items) - submitted)
                for _ in range(0 if any(outcome.error for outcome in finished.values()) else room):
                    future = self.client.submit(
                        _attempt, code, _dumps(items[submitted]), key=f"{name}-{submitted}", priority=-submitted
                    )
                    numbers[future], submitted = submitted, submitted + 1
                    running.add(future)
                future = next(running)
                outcome = finished[numbers.pop(future)] = _outcome(future)
                if outcome.error is None:
                    on_done(outcome.value)
                while given in finished and not (finished[given].error and numbers):
                    yield finished.pop(given).unwrap()
                    given += 1
        finally:
            if numbers and self.client.status == "running":
                self.client.cancel(list(numbers))

    def compute(self, delayed: Sequence[Any]) -> Sequence[Any]:
        return list(self.client.compute(list(delayed), sync=True))

    def check_workers(self, paths: Sequence[str]) -> None:
        # Nested, so that it is sent by value to workers that may have no dz.
        def look(paths: Sequence[str]) -> tuple[str | None, list[str]]:
            try:
                from dz.version import __version__ as version
            except ImportError:
                return None, []
            return version, [path for path in paths if not os.path.exists(path)]

        for address, found in self.client.run(look, list(paths), on_error="ignore").items():
            version, unseen = found
            if version != __version__:
                has = "has no dz" if version is None else f"has dz {version}"
                raise DzError(f"The worker {address} {has}, but this is dz {__version__}: install the same on it.")
            if unseen:
                raise DzError(
                    f"The worker {address} cannot see {printable(unseen[0])}. Sources, scratch and the store must be "
                    "in a bucket, or on a disk that every worker mounts at the same path."
                )


def _dumps(value: Any) -> bytes:
    """Pickled here, so that Dask neither searches a task's arguments for keys nor hashes them."""
    import cloudpickle

    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise StepError(
            f"A function cannot be sent to the workers: {error}. Open files, locks and connections inside it."
        ) from error


def _attempt(code: bytes, item: bytes) -> bytes:
    """On a worker. An error comes back as a value, with its cause if that survives pickling."""
    import cloudpickle
    from tblib import pickling_support

    try:
        return bytes(cloudpickle.dumps((pickle.loads(code)(pickle.loads(item)), None)))
    except Exception as error:
        try:
            pickling_support.install(error)
            pickle.loads(data := cloudpickle.dumps((None, error)))
            return bytes(data)
        except Exception:
            if not isinstance(error, DzError):
                raise error from None
            error.__cause__ = error.__context__ = None
            return bytes(cloudpickle.dumps((None, error)))


def _outcome(future: Any) -> Outcome:
    from distributed import KilledWorker

    try:
        return Outcome(*pickle.loads(future.result()))
    except KilledWorker:
        message = "A task killed every worker that ran it, most likely for memory. Pass a smaller memory=, and rerun."
        return Outcome(None, DzError(message))
    except Exception as error:
        return Outcome(None, error)
