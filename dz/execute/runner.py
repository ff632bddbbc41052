"""The one module that submits to Dask."""

import os
import pickle
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from dz.core.units import ceil_div
from dz.errors import ArgumentError, DzError, StepError, printable
from dz.version import __version__

Item = TypeVar("Item")
Result = TypeVar("Result")

_TASK_SECONDS = 0.25  # A Dask task costs some milliseconds, so items that take less than this share one.
_TASKS_A_SECOND = 100  # What a scheduler takes with ease. On a large cluster, tasks are made longer to keep to it.
_MOST_ITEMS = 64
_STRAGGLER_SECONDS = 60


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
                    # Dask starts the greatest key first, as text.
                    graph = {f"dz-{len(items) - index:012}": (partial(attempt, index),) for index in indices}
                    for outcome in dask.threaded.get(graph, list(graph), pool=pool, chunksize=1):
                        yield outcome.unwrap()
            finally:
                failed.append(-1)


class Cluster:
    """A `distributed.Client`."""

    def __init__(self, client: Any) -> None:
        self.client = client
        self.paths: list[str] = []

    def map(
        self, task: Callable[[Item], Result], items: Sequence[Item], on_done: Callable[[Result], None], ahead: int
    ) -> Iterator[Result]:
        from distributed import as_completed

        name, code, run = f"dz-{uuid.uuid4().hex}", _dumps(task), _on_worker(self.paths)
        running, finished = as_completed(loop=self.client.loop), dict[int, Outcome]()
        firsts: dict[Any, int] = {}
        submitted = given = 0
        threads, counted, size, failed = 1, float("-inf"), 1, False
        try:
            while given < len(items):
                if time.monotonic() - counted > 2:
                    threads, counted = max(2, sum(self.client.nthreads().values())), time.monotonic()
                while len(firsts) < 3 * threads and not failed:
                    # Tasks shrink towards the end of a pass, so that the workers finish together.
                    fair = ceil_div(len(items) - submitted, 6 * threads)
                    count = min(size, fair, max(1, ahead // 4), given + ahead * threads - submitted)
                    if count <= 0:
                        break
                    batch = _dumps([items[index] for index in range(submitted, submitted + count)])
                    future = self.client.submit(run, code, batch, key=f"{name}-{submitted}", priority=-submitted)
                    firsts[future], submitted = submitted, submitted + count
                    running.add(future)
                future = next(running)
                seconds, outcomes = _outcomes(future)
                wanted = max(_TASK_SECONDS, threads / _TASKS_A_SECOND) * len(outcomes) / max(seconds, 1e-6)
                size = max(1, int(min(2 * size, _MOST_ITEMS, wanted)))
                for index, outcome in enumerate(outcomes, firsts.pop(future)):
                    finished[index], failed = outcome, failed or outcome.error is not None
                    if outcome.error is None:
                        on_done(outcome.value)
                while given in finished and not (finished[given].error and firsts):
                    yield finished.pop(given).unwrap()
                    given += 1
        finally:
            if firsts and self.client.status == "running":
                self.client.cancel(list(firsts))

    def compute(self, delayed: Sequence[Any]) -> Sequence[Any]:
        return list(self.client.compute(list(delayed), sync=True))

    def check_workers(self, paths: Sequence[str]) -> None:
        self.paths = list(paths)

        for problem in self.client.run(_on_worker(self.paths), on_error="ignore").values():
            if problem:
                raise DzError(printable(problem))
        # Dask cannot stop a running task, so one of a build that was stopped could write over this build's shards.
        deadline, stragglers = time.monotonic() + _STRAGGLER_SECONDS, self._cancelled_but_running()
        while stragglers and time.monotonic() < deadline:
            time.sleep(0.2)
            stragglers &= self._cancelled_but_running()

    def _cancelled_but_running(self) -> set[str]:
        """The tasks of dz that a worker is running, though the scheduler no longer wants them."""
        running = {str(key) for stacks in self.client.call_stack().values() for key in stacks}
        wanted = {str(key) for keys in self.client.processing().values() for key in keys}
        return {key for key in running - wanted if key.startswith("dz-")}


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


def _outcomes(future: Any) -> tuple[float, list[Outcome]]:
    from distributed import KilledWorker

    failure: Exception
    try:
        result = future.result()
        if not isinstance(result, str):
            return result[0], pickle.loads(result[1])
        failure = DzError(printable(result))
    except KilledWorker:
        failure = DzError(
            "Every worker that took one task died. Run the build again; unless they were preempted, they most likely "
            "ran out of memory, so pass a smaller memory=.",
            hint={"memory": ...},
        )
    except CancelledError:
        failure = DzError("The cluster went away or cancelled the build. Run it again: it keeps what is finished.")
    except Exception as error:
        failure = error
    return _TASK_SECONDS, [Outcome(None, failure)]
