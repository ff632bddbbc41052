"""Rounds of tasks, with a small receipt for each task so that a rerun skips it.

A build asks for the same rounds in the same order every time, so a round is known by its number. A rerun walks through
the earlier rounds on their receipts alone, and needs only the scratch files of the last one that finished.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, overload

from dz.core import records
from dz.core.schema import Json
from dz.execute.progress import Progress
from dz.execute.runner import Runner
from dz.sources.base import TaskOutput
from dz.storage import Location

Item = TypeVar("Item")
Result = TypeVar("Result")

SMALL_RESULTS = 512  # How far a round may run ahead when its results are receipts.


class Lazy(Sequence[Item]):
    """A round's items, each made when its task is about to be sent."""

    def __init__(self, count: int, make: Callable[[int], Item]) -> None:
        self._count, self._make = count, make

    def __len__(self) -> int:
        return self._count

    @overload
    def __getitem__(self, index: int) -> Item: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Item]: ...
    def __getitem__(self, index: int | slice) -> Item | Sequence[Item]:
        chosen = range(self._count)[index]
        return self._make(chosen) if isinstance(chosen, int) else [self._make(each) for each in chosen]


def write_receipt(location: Location, result: Json) -> Json:
    """Not synced: one that a power cut loses or spoils only costs its task again. Returns what a rerun will read."""
    text = records.to_json([result])
    location.put(text, sync=False)
    return json.loads(text)[0]


def read_receipts(folder: Location) -> dict[str, Json]:
    """Each sound receipt in a folder, by name."""

    def read(name: str) -> Json:
        try:
            return json.loads((folder / name).read())
        except (FileNotFoundError, ValueError):
            return []

    names = [name for entry in folder.walk(1) if not (name := entry.url.rpartition("/")[2]).startswith(".")]
    found: list[Json] = []
    with ThreadPoolExecutor(1 if folder.is_local else 32) as pool:
        for start in range(0, len(names), 1024):
            found += (map if folder.is_local else pool.map)(read, names[start : start + 1024])
    return {name: receipt[0] for name, receipt in zip(names, found, strict=True) if receipt}


def _with_receipt(task: Callable[[Any, Location], Json], job: tuple[Any, Location, Location]) -> Json:
    item, out, receipt = job
    return write_receipt(receipt, task(item, out))


class Rounds:
    """The `StageRunner` of a build.

    Parameters
    ----------
    scratch
        A folder of this build's own, for staged rows and the receipts of the tasks that staged them.
    notes
        A folder for what `remember` keeps, which stays true when scratch files are lost.
    resuming
        Whether an earlier run may have left anything in either.
    check
        Raises if the build must stop.
    """

    def __init__(
        self,
        runner: Runner,
        scratch: Location,
        notes: Location,
        task_bytes: int,
        progress: Progress,
        resuming: bool = False,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        self.runner, self.scratch, self.notes, self.task_bytes = runner, scratch, notes, task_bytes
        self.progress, self.resuming, self.check = progress, resuming, check
        self._remembered = read_receipts(notes) if resuming else {}
        self._number = 0
        self._held: list[int] = []

    def map(
        self,
        label: str,
        task: Callable[[Item], Result],
        items: Sequence[Item],
        count: Callable[[Result], int] | None = None,
        ahead: int = SMALL_RESULTS,
    ) -> Iterator[Result]:
        """A round with no receipts. One with no label has no bar."""
        if not items:
            return
        with (self.progress if label else Progress()).round(label, len(items)) as advance:

            def on_done(result: Result) -> None:
                self.check()
                advance(count(result) if count else 0)

            yield from self.runner.map(task, items, on_done, ahead)

    def run(
        self,
        label: str,
        task: Callable[[Item, Location], Json],
        items: Sequence[Item],
        count: Callable[[Json], int] | None = None,
        *,
        returns: Any = Any,
    ) -> list[TaskOutput[Any]]:
        data, receipts, results = self._next_round(len(items))
        counted = count and (lambda result: count(records.from_plain(result, returns)))
        left = [index for index in range(len(items)) if str(index) not in results]
        jobs = Lazy(len(left), lambda at: (items[left[at]], data / str(left[at]), receipts / str(left[at])))
        results |= zip(map(str, left), self.map(label, partial(_with_receipt, task), jobs, counted), strict=True)
        return [
            TaskOutput(data / str(index), records.from_plain(results[str(index)], returns))
            for index in range(len(items))
        ]

    def compute(
        self, label: str, task: Callable[[Any, Location], Json], delayed: Sequence[Any], *, returns: Any = Any
    ) -> list[TaskOutput[Any]]:
        import dask

        data, receipts, results = self._next_round(len(delayed))
        outs = [data / str(index) for index in range(len(delayed))]
        if "all" not in results:
            calls = [dask.delayed(partial(_call, task, out))(value) for value, out in zip(delayed, outs, strict=True)]
            with self.progress.round(label, 1) as advance:
                results["all"] = write_receipt(receipts / "all", self.runner.compute(calls))
                advance(0)
        return list(map(TaskOutput, outs, [records.from_plain(result, returns) for result in results["all"]]))

    def remember(self, name: str, work: Callable[[], Json]) -> Json:
        """The result of `work`, which may use `map` but not `run`, from this run or an earlier one."""
        if name not in self._remembered:
            self._remembered[name] = write_receipt(self.notes / name, work())
        return self._remembered[name]

    def release(self) -> None:
        """Delete the files of every round but the last, which has made them needless."""
        for number in self._held[:-1]:
            (self.scratch / f"data/{number}").delete_tree()
        del self._held[:-1]

    def keep(self) -> None:
        """Spare the last round's files from `release`."""
        self._held.pop()

    def _next_round(self, tasks: int) -> tuple[Location, Location, dict[str, Json]]:
        self._number += 1
        self._held.append(self._number)
        receipts = self.scratch / f"receipts/{self._number}-of-{tasks}"
        return self.scratch / f"data/{self._number}", receipts, read_receipts(receipts) if self.resuming else {}


def _call(task: Callable[[Any, Location], Json], out: Location, value: Any) -> Json:
    return task(value, out)
