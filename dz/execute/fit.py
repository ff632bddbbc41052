"""The stages that find what a step must know before it is bound: its statistics, or what its function returns."""

import contextlib
import hashlib
import itertools
import pickle
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple

from dz.core import table as tables
from dz.core.rows import HIDDEN, Rows, rows_per_table
from dz.core.schema import row_bytes
from dz.core.table import Table
from dz.errors import StepError
from dz.execute import counting, tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized
from dz.execute.origin import locating_errors
from dz.steps import codec
from dz.steps.base import Step
from dz.steps.functions import TRIAL_ROWS, FunctionStep
from dz.steps.selectors import resolve
from dz.steps.statistics import PACKED, Counts, Statistic
from dz.steps.summariser import Summariser
from dz.steps.trial import Trial
from dz.steps.view import View
from dz.storage import Location
from dz.store.side_arrays import SideArrays, SideArrayWriter

_WAITING_SUMMARIES = 8  # For each thread. A summary may be large, so few may wait for their turn.
_SUMMED_ROWS = 32_768


class _Parked(NamedTuple):
    """Summaries that wait in scratch. Their digest comes back through Dask, so only what a task wrote is unpickled."""

    location: Location
    nbytes: int
    digest: bytes

    @staticmethod
    def of(summaries: list[Any], location: Location) -> "_Parked":
        import cloudpickle

        data = cloudpickle.dumps(summaries)
        location.put(data, sync=False)
        return _Parked(location, len(data), hashlib.blake2b(data).digest())

    def read(self) -> list[Any]:
        data = counting.read_scratch(self.location, 0, self.nbytes)
        if hashlib.blake2b(data).digest() != self.digest:
            raise counting.lost_scratch(self.location)
        summaries: list[Any] = pickle.loads(data)
        return summaries


class _TaskSummaries(NamedTuple):
    rows: int
    summaries: Any  # One for each statistic, or all of them `_Parked`.


@dataclass(frozen=True)
class _FitPass:
    """One pass over the rows for some statistics. Its tasks are its methods."""

    statistics: Sequence[Statistic]
    folder: Location
    tally_bytes: int
    task_count: int

    def run(self, runner: CheckpointedRunner, items: Sequence[tuple[int, Rows]]) -> list[Any]:
        """What each statistic finalises to. An item is a task's rows, after the number of the first."""
        are_large = any(statistic.has_large_summaries for statistic in self.statistics)
        is_tree = len(items) > (1 if are_large else counting.FAN_IN)
        if is_tree:
            done = runner.map("Fitting", self.summarise_and_park, items, lambda task: task.rows)
            summaries = self._merge_in_tree(runner, [task.summaries for task in done])
        else:
            done = runner.map("Fitting", self.summarise, items, lambda task: task.rows, _WAITING_SUMMARIES)
            summaries = self._merged(task.summaries for task in done)
        spilled = {
            index: statistic
            for index, statistic in enumerate(self.statistics)
            if isinstance(statistic, Counts) and summaries[index].runs
        }
        results = {}
        if spilled:
            counted = [summaries[index] for index in spilled]
            values = counting.finalise_spilled(runner, self.folder, list(spilled.values()), counted)
            results = dict(zip(spilled, values, strict=True))
        if spilled or is_tree:
            self.folder.delete_tree()
        return [
            results[index] if index in results else statistic.finalise(summaries[index])
            for index, statistic in enumerate(self.statistics)
        ]

    def _merge_in_tree(self, runner: CheckpointedRunner, parked: list[_Parked]) -> list[Any]:
        """Neighbours are merged on the workers, in groups that depend only on the number of tasks."""
        for level in itertools.count():
            starts = range(0, len(parked), counting.FAN_IN)
            jobs = [(f"merged-{level}-{start}", parked[start : start + counting.FAN_IN]) for start in starts]
            parked = list(runner.map("", self.merge_parked, jobs))
            if len(parked) == 1:
                break
        return parked[0].read()

    def _merged(self, parts: Iterable[list[Any]]) -> list[Any]:
        total: list[Any] = []
        for part in parts:
            pairs = zip(self.statistics, total, part, strict=True)
            total = [statistic.merge(a, b) for statistic, a, b in pairs] if total else part
        return total

    def merge_parked(self, job: tuple[str, list[_Parked]]) -> _Parked:
        name, parked = job
        summaries = self._merged(each.read() for each in parked)
        counting.Spiller(self.statistics, self.folder / name, self.tally_bytes, 1).spill(summaries)
        return _Parked.of(summaries, self.folder / f"{name}/summaries")

    def summarise_and_park(self, job: tuple[int, Rows]) -> _TaskSummaries:
        rows, summaries = self.summarise(job)
        return _TaskSummaries(rows, _Parked.of(summaries, self.folder / f"{job[0]}/summaries"))

    def summarise(self, job: tuple[int, Rows]) -> _TaskSummaries:
        """Statistics that round get tables of a fixed length, so that where a source's blocks end does not show."""
        (first_row, rows), statistics = job, self.statistics
        rounding = Summariser([statistic for statistic in statistics if statistic.depends_on_cuts])
        exact = Summariser([statistic for statistic in statistics if not statistic.depends_on_cuts])
        spiller = counting.Spiller(exact.statistics, self.folder / str(first_row), self.tally_bytes, self.task_count)
        rounding_slots = {name: field for each in rounding.statistics for name, field in each.slots().items()}
        columns = list({name: None for statistic in statistics for name in statistic.slots()})
        float64_bytes = max(statistic.expr.type.size * 8 for statistic in statistics)

        def scan() -> Iterator[Table]:
            for _, table in scan_sized(rows, 0, len(rows), columns, float64_bytes):
                exact.add(table)
                spiller.spill_if_full(exact.summaries)
                if rounding_slots:
                    yield {name: table[name] for name in rounding_slots}

        summed_bytes = max(float64_bytes, row_bytes(rounding_slots))
        summed_rows = min(_SUMMED_ROWS, rows_per_table(summed_bytes, len(rounding_slots)))
        for table in tables.regroup(scan(), summed_rows):
            rounding.add(table)
        spiller.spill(exact.summaries)
        ordered = {True: iter(rounding.summaries), False: iter(exact.summaries)}
        return _TaskSummaries(len(rows), [next(ordered[statistic.depends_on_cuts]) for statistic in statistics])


def fit_once(runner: CheckpointedRunner, name: str, rows: Rows, statistics: Sequence[Statistic]) -> list[Any]:
    """The statistics' results, from this run or an earlier one. Long lists lie in side arrays beside the checkpoint."""
    findings = runner.findings
    if findings is None:
        return list(fit(runner, rows, statistics))
    are_packed = [statistic.result_type is PACKED for statistic in statistics]

    def work() -> list[Any]:
        writer = SideArrayWriter(findings)
        results = zip(fit(runner, rows, statistics), are_packed, strict=True)
        kept = [writer.referenced(codec.dump(result)) if is_packed else result for result, is_packed in results]
        writer.put_chunks(findings)
        return kept

    types = tuple(Any if statistic.result_type is PACKED else statistic.result_type for statistic in statistics)
    kept = zip(runner.remember(name, work, GenericAlias(tuple, types)), are_packed, strict=True)
    side_arrays = SideArrays(findings)
    return [codec.load(side_arrays.dereferenced(result)) if is_packed else result for result, is_packed in kept]


def fit(runner: CheckpointedRunner, rows: Rows, statistics: Sequence[Statistic]) -> tuple[Any, ...]:
    """The statistics' results: all from one pass, but for those that ask for further ones.

    Each task summarises its rows, and the summaries are merged in the order of the rows.
    """
    results: list[Any] = list(statistics)
    spans = tasks.streamed_spans([rows])
    items = tasks.items(spans, lambda span: (span.start, rows.slice(span.start, span.stop)))
    while unfinished := {index: each for index, each in enumerate(results) if isinstance(each, Statistic)}:
        folder = runner.scratch / f"fit-{uuid.uuid4().hex}"
        one_pass = _FitPass(list(unfinished.values()), folder, counting.tally_bytes(runner.task_bytes), len(items))
        for index, result in zip(unfinished, one_pass.run(runner, items), strict=True):
            results[index] = result
    return tuple(results)


def statistics_of_one_pass(steps: Sequence[Step], reserved: Sequence[Mapping[str, str]], view: View) -> list[Statistic]:
    """The first step's statistics, and those of the later steps on columns that no step before them changes."""
    shared = dict.fromkeys(steps[0].statistics(view).values())
    changed: set[str] = set()
    for step, reserved_for_step in zip(steps, reserved, strict=True):
        ahead = replace(view, reserved=reserved_for_step)
        # A step that cannot take the columns as they are now gets a pass of its own.
        with contextlib.suppress(StepError):
            shared |= {each: None for name, each in step.statistics(ahead).items() if name not in changed}
        try:
            changed.update(name for cols in step.column_arguments() for name in resolve(cols, ahead, step.kind))
        except StepError:
            break
    return list(shared)


def try_function(runner: CheckpointedRunner, rows: Rows, step: FunctionStep, view: View) -> Trial:
    """On a worker, like every other call of a user's function. More rows are sent only if the first made none."""
    count = TRIAL_ROWS
    while True:
        (trial,) = runner.map("", partial(_try_on_rows, step, view), [rows.slice(0, min(count, len(rows)))])
        if trial:
            return trial
        if count >= len(rows):
            raise StepError(f"{step} returned no rows at all. Check its condition.")
        count *= 16


def _try_on_rows(step: FunctionStep, view: View, rows: Rows) -> Trial | None:
    columns, size = [*view.slots(), *HIDDEN], step.trial_rows(view)
    for start in range(0, len(rows), size):
        table = rows.read(start, min(start + size, len(rows)), columns)
        with locating_errors(rows, start, tables.length(table)):
            if trial := step.try_on(view, table):
                return trial
    return None
