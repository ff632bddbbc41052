"""The one module that submits to Dask."""

import contextlib
import logging
import os
import pickle
import queue
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from dz.core.garbage import reuse_freed_memory, without_garbage_collection
from dz.core.units import ceil_div
from dz.errors import ArgumentError, DzError, StepError, printable
from dz.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_TASK_SECONDS = 0.25  # A Dask task costs some milliseconds, so items that take less than this share one.
_TASKS_A_SECOND = 100  # What a scheduler takes with ease. On a large cluster, tasks are made longer to keep to it.
_MOST_ITEMS = 64
_MOST_WAITING_BYTES = 256 << 20  # Of results that are ahead of their turn. Any more stay on their workers.
_STRAGGLER_SECONDS = 60
_LOOK_SECONDS = 2.0  # Between two counts of the workers.
_NO_WORKERS_SETTING, _NO_WORKERS_DEFAULT = "dz.no-workers-timeout", "15 minutes"
_LOST_CLUSTER = "The cluster went away or cancelled the build. Run it again: it keeps what is finished."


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
        """Raise unless every worker has this dz and sees these local paths. One that joins later is checked then."""

    def memory_per_thread(self) -> int | None:
        """The bytes that the smallest worker has for each thread; None if they have no known limit."""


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

    def memory_per_thread(self) -> int | None:
        return None


class Threads(Inline):
    """Dask's threaded scheduler."""

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        with without_garbage_collection():
            import dask.threaded
            from dask.system import CPU_COUNT

        reuse_freed_memory()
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
                    # Dask starts the greatest key first, as text.
                    graph = {f"dz-{len(items) - index:012}": (partial(attempt, index),) for index in indices}
                    for outcome in dask.threaded.get(graph, list(graph), pool=pool, chunksize=1):
                        yield outcome.unwrap()
            finally:
                failed.append(-1)


class NoClusterError(DzError):
    """There is no scheduler or no worker, so no task is worth waiting for."""


class _Batch(NamedTuple):
    """What one Dask task gave: the outcomes of consecutive items, up to the first error."""

    outcomes: list[Outcome]
    seconds: float = _TASK_SECONDS
    nbytes: int = 0


class Cluster:
    """A `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.paths: list[str] = []
        self._threads, self._counted = 0, float("-inf")
        self._workers_seen, self._has_said_no_workers = time.monotonic(), False

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        name, code, run = f"dz-{uuid.uuid4().hex}", _dumps(task), _on_worker(self.paths)
        # Tasks go by the index of their first item. Those that are running are in order.
        running: dict[int, Any] = {}
        ended: queue.SimpleQueue[int] = queue.SimpleQueue()
        waiting: dict[int, _Batch] = {}
        submitted = given = waiting_bytes = 0
        size, failed = 1, False
        self._workers_seen = time.monotonic()
        try:
            while given < len(items):
                threads = max(2, self._count_threads())
                while len(running) < 3 * threads and not failed:
                    # Tasks shrink towards the end of a pass, so that the workers finish together.
                    fair = ceil_div(len(items) - submitted, 6 * threads)
                    count = min(size, fair, max(1, ahead // 4), given + ahead * threads - submitted)
                    if count <= 0:
                        break
                    sent = _dumps([items[index] for index in range(submitted, submitted + count)])
                    with self._reaching_scheduler():
                        future = self.client.submit(run, code, sent, key=f"{name}-{submitted}", priority=-submitted)
                        future.add_done_callback(partial(_note_end, ended, submitted))
                    running[submitted] = future
                    submitted += count
                try:
                    is_full = waiting_bytes > _MOST_WAITING_BYTES
                    first = next(iter(running)) if is_full else ended.get(timeout=_LOOK_SECONDS)
                except queue.Empty:
                    continue
                if first not in running:
                    continue
                batch = waiting[first] = self._fetch(running[first])
                del running[first]
                waiting_bytes += batch.nbytes
                wanted = max(_TASK_SECONDS, threads / _TASKS_A_SECOND) * len(batch.outcomes) / max(batch.seconds, 1e-6)
                size = max(1, int(min(2 * size, _MOST_ITEMS, wanted)))
                for outcome in batch.outcomes:
                    if outcome.error is None:
                        on_done(outcome.value)
                    else:
                        failed = True
                while given in waiting and not (waiting[given].outcomes[-1].error and running):
                    batch = waiting.pop(given)
                    given, waiting_bytes = given + len(batch.outcomes), waiting_bytes - batch.nbytes
                    yield from map(Outcome.unwrap, batch.outcomes)
        finally:
            if running and self.client.status == "running":
                with contextlib.suppress(OSError):
                    self.client.cancel(list(running.values()))

    def compute(self, delayed: Sequence[Any]) -> Sequence[Any]:
        self._workers_seen = time.monotonic()
        with self._reaching_scheduler():
            futures = self.client.compute(list(delayed))
        return [self._result(future) for future in futures]

    def check_workers(self, paths: Sequence[str]) -> None:
        self.paths = list(paths)
        with self._reaching_scheduler():
            problems = self.client.run(_on_worker(self.paths), on_error="ignore").values()
        for problem in filter(None, problems):
            raise DzError(printable(problem))
        # Dask cannot stop a running task. One of a build that was stopped cannot replace a shard, but it could spoil
        # a scratch file, which would then have to be made again.
        with self._reaching_scheduler():
            deadline, stragglers = time.monotonic() + _STRAGGLER_SECONDS, self._cancelled_but_running()
            while stragglers and time.monotonic() < deadline:
                time.sleep(0.2)
                stragglers &= self._cancelled_but_running()

    def memory_per_thread(self) -> int | None:
        def of_worker(dask_worker: Any) -> int:
            return int(dask_worker.memory_manager.memory_limit or 0) // int(dask_worker.state.nthreads)

        with self._reaching_scheduler():
            return min(self.client.run(of_worker, on_error="ignore").values(), default=0) or None

    def _fetch(self, future: Any) -> _Batch:
        from distributed import KilledWorker

        failure: Exception
        try:
            result = self._result(future)
            if not isinstance(result, str):
                seconds, pickled = result
                return _Batch(pickle.loads(pickled), seconds, len(pickled))
            failure = DzError(printable(result))
        except KilledWorker:
            failure = DzError(
                "Every worker that took one task died. Run the build again; unless they were preempted, they most "
                "likely ran out of memory, so pass a smaller memory=.",
                hint={"memory": ...},
            )
        except NoClusterError:
            raise
        except Exception as error:
            failure = error
        return _Batch([Outcome(None, failure)])

    def _result(self, future: Any) -> Any:
        """Even one that is done may have to be made again, if its worker dies now."""
        patience = 5 * _LOOK_SECONDS
        while True:
            try:
                return future.result(timeout=patience)
            except CancelledError:
                raise NoClusterError(_LOST_CLUSTER) from None
            except Exception as error:
                if future.status == "error":
                    raise
                if not isinstance(error, TimeoutError):
                    with self._reaching_scheduler():
                        raise
            if future.done():
                patience *= 2  # The time went into fetching it.
            self._count_threads()

    def _count_threads(self) -> int:
        """Of all workers, at a recent moment. It raises once there have been none for too long."""
        import dask
        from dask.utils import parse_timedelta

        if time.monotonic() - self._counted < _LOOK_SECONDS:
            return self._threads
        with self._reaching_scheduler():
            self._threads = int(sum(self.client.nthreads().values()))
        self._counted = time.monotonic()
        if self._threads:
            self._workers_seen, self._has_said_no_workers = self._counted, False
            return self._threads
        waited, limit = self._counted - self._workers_seen, dask.config.get(_NO_WORKERS_SETTING, _NO_WORKERS_DEFAULT)
        if waited > parse_timedelta(limit):
            raise NoClusterError(
                f"The cluster has had no worker for {waited:.0f} seconds. Start some and run the build again: it keeps "
                f'what is finished. To wait longer, use dask.config.set({{"{_NO_WORKERS_SETTING}": "2 hours"}}).'
            )
        if waited > _LOOK_SECONDS and not self._has_said_no_workers:
            _log.warning("The cluster has no worker. The build waits for one, for at most %s.", limit)
            self._has_said_no_workers = True
        return 0

    @contextlib.contextmanager
    def _reaching_scheduler(self) -> Iterator[None]:
        """A client that has lost its scheduler fails in many ways, by how far it has got in closing."""
        try:
            yield
        except Exception as error:
            if isinstance(error, OSError | CancelledError) or self.client.status != "running":
                raise NoClusterError(_LOST_CLUSTER) from error
            raise

    def _cancelled_but_running(self) -> set[str]:
        """The tasks of dz that a worker is running, though the scheduler no longer wants them."""
        running = {str(key) for stacks in self.client.call_stack().values() for key in stacks}
        wanted = {str(key) for keys in self.client.processing().values() for key in keys}
        return {key for key in running - wanted if key.startswith("dz-")}


def _note_end(ended: queue.SimpleQueue[int], first_item: int, future: Any) -> None:
    ended.put(first_item)


def _on_worker(paths: Sequence[str]) -> Callable[..., Any]:
    """A function that returns what is wrong with its worker, as text; or else runs a batch, if it is given one.

    It is nested and names nothing of dz, so it is sent by value: the scheduler needs no dz, and a worker may lack it.
    """
    ours = __version__

    def run(code: bytes = b"", batch: bytes = b"", dask_worker: Any = None) -> Any:
        from distributed import get_worker

        worker = f"The worker {(dask_worker or get_worker()).address}"
        try:
            from dz.version import __version__ as theirs
        except ImportError:
            return f"{worker} has no dz. Install dz {ours} on every worker."
        if theirs != ours:
            return f"{worker} has dz {theirs}, and the client has {ours}. Install the same on every worker."
        if unseen := [path for path in paths if not os.path.exists(path)]:
            return (
                f"{worker} cannot see {unseen[0]}. Sources, scratch and the store must be in a bucket, or on a disk "
                "that every worker mounts at the same path."
            )
        if not batch:
            return None
        from dz.execute.runner import run_batch

        return run_batch(code, batch)

    return run


def _dumps(value: Any) -> bytes:
    """Pickled here, so that Dask neither searches a task's arguments for keys nor hashes them."""
    import cloudpickle

    # Plain pickle takes half the time, and serves unless a function or a class has to travel by value.
    with contextlib.suppress(Exception):
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if b"__main__" not in data and not cloudpickle.list_registry_pickle_by_value():
            return data
    try:
        return bytes(cloudpickle.dumps(value))
    except (pickle.PicklingError, TypeError) as error:
        raise StepError(
            f"A function cannot be sent to the workers: {error}. Open files, locks and connections inside it."
        ) from error


def run_batch(code: bytes, batch: bytes) -> tuple[float, bytes]:
    """On a worker: the seconds taken, and the outcomes up to the first error, with its cause if that pickles."""
    import cloudpickle
    from tblib import pickling_support

    start, outcomes = time.perf_counter(), []
    try:
        task = pickle.loads(code)
        for item in pickle.loads(batch):
            outcomes.append(Outcome(task(item), None))
    except Exception as error:
        try:
            pickling_support.install(error)
            pickle.loads(cloudpickle.dumps(error))
        except Exception:
            if not isinstance(error, DzError):
                raise error from None
            error.__cause__ = error.__context__ = None
        outcomes.append(Outcome(None, error))
    return time.perf_counter() - start, cloudpickle.dumps(outcomes)
