"""Running a stage's tasks, with a small checkpoint for each so that a rerun skips it.

A stage makes one or more *passes*, each a set of tasks, and the same ones in every run. So a rerun walks through the
earlier passes on their checkpoints alone, and needs only the scratch files of the last one that finished.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple, TypeVar

from dz.core import records
from dz.execute.progress import Progress
from dz.execute.runner import Runner
from dz.execute.tasks import LazyItems
from dz.sources.base import TaskOutput
from dz.storage import Location

Item = TypeVar("Item")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

SMALL_RESULTS = 512  # How many results of a pass may wait for each thread, when they are checkpoints.
_READ_AT_A_TIME = 1024


def write_checkpoint(location: Location, result: Any) -> None:
    """It is not synced: one that a power cut loses or spoils only costs its task again."""
    location.put(records.to_json([result]), sync=False)


def read_checkpoints(folder: Location, result_type: Any) -> dict[str, Any]:
    """The result in each sound checkpoint of a folder, by name."""

    def read(name: str) -> list[Any]:
        try:
            return records.from_json((folder / name).read(), list[result_type])
        except (FileNotFoundError, ValueError):
            return []

    names = [name for entry in folder.walk(1) if not (name := entry.url.rpartition("/")[2]).startswith(".")]
    found: list[list[Any]] = []
    with ThreadPoolExecutor(folder.concurrency) as pool:
        for start in range(0, len(names), _READ_AT_A_TIME):
            found += (map if folder.is_local else pool.map)(read, names[start : start + _READ_AT_A_TIME])
    return {name: checkpoint[0] for name, checkpoint in zip(names, found, strict=True) if checkpoint}


class _Job(NamedTuple):
    item: Any
    out: Location
    checkpoint: Location


def _run_job(task: Callable[[Any, Location], Any], result_type: Any, job: _Job) -> Any:
    """Returns the result as a rerun will read it."""
    result = task(job.item, job.out)
    write_checkpoint(job.checkpoint, result)
    return records.from_plain(records.to_plain(result), result_type)


class CheckpointedRunner:
    """The `StageRunner` of a build.

    Parameters
    ----------
    scratch
        A folder of this build's own, for staged rows and the checkpoints of the tasks that staged them.
    findings
        A folder for what `remember` keeps, which stays true when scratch files are lost; None to keep nothing.
    resuming
        Whether an earlier run may have left anything in either.
    check
        Raises if the build must stop.
    """

    def __init__(
        self,
        runner: Runner,
        scratch: Location,
        findings: Location | None,
        task_bytes: int,
        progress: Progress,
        resuming: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.runner, self.scratch, self.findings, self.task_bytes = runner, scratch, findings, task_bytes
        self.progress, self.resuming, self.check = progress, resuming, check
        self._earlier_findings = read_checkpoints(findings, Any) if findings and resuming else {}
        self.final_checks: list[Callable[[], None]] = []
        self._stage, self._passes = 0, 0
        self._freeable: list[Location] = []

    def begin_stage(self) -> None:
        self._stage, self._passes = self._stage + 1, 0

    def map(
        self,
        label: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        count: Callable[[Result], int] | None = None,
        ahead: int = SMALL_RESULTS,
    ) -> Iterator[Result]:
        """A pass with no checkpoints. One with no label has no progress bar."""
        if not items:
            return
        with (self.progress if label else Progress()).bar(label, len(items)) as advance:

            def on_done(result: Result) -> None:
                self.check()
                advance(count(result) if count else 0)

            yield from self.runner.map(task, items, on_done, ahead)

    def run(
        self,
        label: str,
        task: Callable[[Item, Location], Result],
        items: Sequence[Item],
        count: Callable[[Result], int] | None = None,
        *,
        returns: Any = Any,
        output: Literal["adds", "replaces", "stays"] = "adds",
    ) -> list[TaskOutput[Result]]:
        """A pass with a checkpoint for each task.

        If its `output` "replaces" all earlier rows, their scratch files are freed. Output that "stays" is never freed.
        """
        data, checkpoints = self._next_pass(len(items))
        results = read_checkpoints(checkpoints, returns) if self.resuming else {}
        left = [str(index) for index in range(len(items)) if str(index) not in results]
        if results:
            _log.info("%s: %d of %d tasks were done by an earlier run", label, len(items) - len(left), len(items))
        jobs = LazyItems(len(left), lambda at: _Job(items[int(left[at])], data / left[at], checkpoints / left[at]))
        results |= zip(left, self.map(label, partial(_run_job, task, returns), jobs, count), strict=True)
        while output == "replaces" and self._freeable:
            self._freeable.pop().delete_tree()
        if output != "stays":
            self._freeable.append(data)
        return [TaskOutput(data / str(index), results[str(index)]) for index in range(len(items))]

    def compute(
        self, label: str, task: Callable[[Any, Location], Result], delayed: Sequence[Any], *, returns: Any = Any
    ) -> list[TaskOutput[Result]]:
        """A pass over the values of one Dask graph, with one checkpoint for all."""
        import dask

        data, checkpoints = self._next_pass(len(delayed))
        outs = [data / str(index) for index in range(len(delayed))]
        results = read_checkpoints(checkpoints, list[returns]).get("all") if self.resuming else None
        if results is None:
            calls = [dask.delayed(partial(_call, task, out))(value) for value, out in zip(delayed, outs, strict=True)]
            with self.progress.bar(label, 1) as advance:
                results = records.from_plain(records.to_plain(self.runner.compute(calls)), list[returns])
                write_checkpoint(checkpoints / "all", results)
                advance(0)
        self._freeable.append(data)
        return list(map(TaskOutput, outs, results))

    def remember(self, name: str, work: Callable[[], Result], returns: Any) -> Result:
        """The result of `work`, which may use `map` but not `run`, from this run or an earlier one."""
        name = f"{self._stage}-{name}"
        if name in self._earlier_findings:
            _log.info("Stage %s is known from an earlier run", name)
            remembered: Result = records.from_plain(self._earlier_findings[name], returns)
            return remembered
        result = work()
        if self.findings:
            write_checkpoint(self.findings / name, result)
        return result

    def _next_pass(self, tasks: int) -> tuple[Location, Location]:
        """The folders for its staged rows and for its checkpoints."""
        self._passes += 1
        name = f"{self._stage}.{self._passes}"
        return self.scratch / f"data/{name}", self.scratch / f"checkpoints/{name}-of-{tasks}"


def _call(task: Callable[[Any, Location], Result], out: Location, value: Any) -> Result:
    return task(value, out)
