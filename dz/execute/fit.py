"""The stages that find what a step must know before it is bound: its statistics, or what its function returns."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import GenericAlias
from typing import Any, NamedTuple

from dz.core import table as tables
from dz.core.rows import HIDDEN, SCAN_BYTES, Rows
from dz.core.schema import row_bytes
from dz.core.table import Table
from dz.errors import StepError
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized
from dz.execute.origin import locating_errors
from dz.steps import codec
from dz.steps.base import Step
from dz.steps.functions import TRIAL_ROWS, FunctionStep
from dz.steps.selectors import resolve
from dz.steps.statistics import PACKED, Statistic
from dz.steps.trial import Trial
from dz.steps.view import View
from dz.store.side_arrays import SideArrays, SideArrayWriter

_WAITING_SUMMARIES = 8  # For each thread. A summary may be large, so few may wait for their turn.
_SUMMED_ROWS = 32_768


class _TaskSummaries(NamedTuple):
    rows: int
    summaries: list[Any]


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
    items = tasks.slices([rows], tasks.streamed_spans([rows]))
    while unfinished := {index: each for index, each in enumerate(results) if isinstance(each, Statistic)}:
        current = list(unfinished.values())
        done = runner.map("Fitting", partial(_summarise, current), items, lambda task: task.rows, _WAITING_SUMMARIES)
        merged = _merged(current, (task.summaries for task in done))
        for index, statistic, summary in zip(unfinished, current, merged, strict=True):
            results[index] = statistic.finalise(summary)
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


def _merged(statistics: Sequence[Statistic], parts: Iterable[list[Any]]) -> list[Any]:
    total: list[Any] = []
    for part in parts:
        total = [each.merge(a, b) for each, a, b in zip(statistics, total, part, strict=True)] if total else part
    return total


def _summarise(statistics: Sequence[Statistic], rows: Rows) -> _TaskSummaries:
    """Statistics that round get tables of a fixed length, so that where a source's blocks end does not show."""
    summaries: dict[Statistic, Any] = {}

    def add(some: Iterable[Statistic], table: Table) -> None:
        for statistic in some:
            summary = statistic.summarise_table(table)
            summaries[statistic] = statistic.merge(summaries[statistic], summary) if statistic in summaries else summary

    rounding = [statistic for statistic in statistics if statistic.depends_on_cuts]
    rounding_slots = {name: field for statistic in rounding for name, field in statistic.slots().items()}
    columns = list({name: None for statistic in statistics for name in statistic.slots()})
    float64_bytes = max(statistic.expr.type.size * 8 for statistic in statistics)

    def scan() -> Iterator[Table]:
        for _, table in scan_sized(rows, 0, len(rows), columns, float64_bytes):
            add((statistic for statistic in statistics if not statistic.depends_on_cuts), table)
            if rounding:
                yield {name: table[name] for name in rounding_slots}

    summed_rows = max(1, min(_SUMMED_ROWS, SCAN_BYTES // max(float64_bytes, row_bytes(rounding_slots))))
    for table in tables.regroup(scan(), summed_rows):
        add(rounding, table)
    return _TaskSummaries(len(rows), [summaries[statistic] for statistic in statistics])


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
