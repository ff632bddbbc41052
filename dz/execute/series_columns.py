"""Sorted rows with the columns of `lag`, `rolling` or forward `impute`, which are computed as they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.rows import Concat, Rows, Sliced
from dz.core.schema import row_bytes
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized
from dz.execute.origin import locating_errors
from dz.execute.series import AssignByMarks, Series, SeriesResult, block_tasks
from dz.execute.split import SplitRows
from dz.sources.base import TaskOutput
from dz.steps.lags import SeriesColumnsOp
from dz.storage import Location
from dz.storage.scratch import Frame, stage, staged

_COMPUTING_BYTES = 64  # What is allocated for each value while one column is computed.
_LEAST_SEED_ROWS, _MOST_SEED_ROWS = 64, 8192


class ExtendedRows(Rows):
    """Sorted rows with the slots that `op` adds. A scan begins early enough for its first row's result."""

    def __init__(self, inner: Rows, op: SeriesColumnsOp) -> None:
        self.schema, self.inner, self.op = inner.schema | op.writes(), inner, op

    def __len__(self) -> int:
        return len(self.inner)

    def first_needed(self, start: int) -> int:
        return max(0, start - self.op.span + 1)

    def rows_before(self, first: int) -> Table:
        """What stands for the rows before one that `first_needed` gave."""
        return tables.empty(self.inner.project(list(self.op.reads())))

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        op = self.op.restricted(set(columns))
        if start >= stop:
            return
        if not op.outputs:
            yield from self.inner.scan(start, stop, columns)
            return
        added, reach = op.writes(), op.span - 1
        needed = list(dict.fromkeys([*op.segment_slots, *op.sources(added)]))
        read = list(dict.fromkeys([*needed, *(name for name in columns if name not in added)]))
        working_bytes = row_bytes(added) + _COMPUTING_BYTES * max(field.size for field in added.values())
        first = self.first_needed(start)
        earlier = self.rows_before(first)
        for position, table in scan_sized(self.inner, first, stop, read, working_bytes):
            carried = tables.length(earlier)
            given = {name: tables.concat_values([earlier[name], table[name]]) for name in needed}
            with locating_errors(self.inner, position - carried, tables.length(given)):
                made = op.compute(given, carried)
            so_far = op.as_earlier_rows(given | made, needed)
            earlier = {name: values[max(0, len(values) - reach) :] for name, values in so_far.items()}
            table = table | made
            if position + tables.length(table) > start:
                yield {name: table[name][max(0, start - position) :] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        first = self.first_needed(start)
        return Sliced(self.of_rows(first, stop), start - first, stop - first)

    def of_rows(self, first: int, stop: int) -> "ExtendedRows":
        return ExtendedRows(self.inner.slice(first, stop), self.op)


class _FilledRows(ExtendedRows):
    """The last known value may lie any distance back, so `seeds` has the filled first row of every `seed_rows`."""

    def __init__(self, inner: Rows, op: SeriesColumnsOp, seeds: Table, seed_rows: int) -> None:
        super().__init__(inner, op)
        self.seeds, self.seed_rows = seeds, seed_rows

    def first_needed(self, start: int) -> int:
        return start - start % self.seed_rows

    def rows_before(self, first: int) -> Table:
        return tables.cut(self.seeds, first // self.seed_rows, first // self.seed_rows + 1)

    def of_rows(self, first: int, stop: int) -> ExtendedRows:
        own = tables.cut(self.seeds, first // self.seed_rows, ceil_div(stop, self.seed_rows))
        seeds = {name: type_of(values).detach(values) for name, values in own.items()}
        return _FilledRows(self.inner.slice(first, stop), self.op, seeds, self.seed_rows)


class _RowCounts(msgspec.Struct):
    rows: list[list[int]] = []  # For each block: its new rows in each split.
    history: list[Frame] = []


def add_columns(
    runner: CheckpointedRunner,
    all_series: Sequence[Series[SeriesColumnsOp]],
    splits_in_each: int,
    history_slots: Sequence[str],
) -> SeriesResult:
    op, inputs = all_series[0].op, [series.rows for series in all_series]
    extended = _filled(runner, inputs, op) if op.filled else [ExtendedRows(rows, op) for rows in inputs]
    all_series = [replace(series, rows=rows) for series, rows in zip(all_series, extended, strict=True)]
    spans, items = block_tasks(all_series)
    task = partial(_count_rows, splits_in_each, history_slots)
    outputs = runner.run(
        "Finding groups", task, items, lambda counts: sum(map(sum, counts.rows)), returns=_RowCounts, output="stays"
    )
    counts = [[[0] * splits_in_each] for _ in all_series]
    histories: list[list[TaskOutput[list[Frame]]]] = [[] for _ in all_series]
    for span, (out, found) in zip(spans, outputs, strict=True):
        counts[span.input] += found.rows
        if found.history:
            histories[span.input].append(TaskOutput(out, found.history))
    splits: list[Rows] = []
    for series, of_blocks in zip(all_series, counts, strict=True):
        for split, ends in enumerate(np.cumsum(of_blocks, axis=0).T):
            own_rows = SplitRows(series.rows, [], AssignByMarks(series.marks), split, series.block_rows, ends)
            splits.append(own_rows if series.marks else series.rows)
    return SeriesResult(splits, histories, [])


def _count_rows(splits: int, slots: Sequence[str], series: Series[SeriesColumnsOp], out: Location) -> _RowCounts:
    counts, op, filled = _RowCounts(), series.op, series.op.filled
    read = [filled.get(slot, slot) for slot in slots]

    def history() -> Iterator[Table]:
        for block in series.blocks:
            keys = series.keys(block)
            series.check_order(block, keys)
            if series.marks:
                assigned = AssignByMarks(series.marks).assign(keys.table)[: keys.own_rows]
                counts.rows.append(np.bincount(assigned[assigned >= 0], minlength=splits).tolist())
            else:
                counts.rows.append([keys.own_rows])
            if slots:
                yield from (op.as_earlier_rows(table, slots) for table in series.read_history(block, keys, read))

    counts.history = stage(out, history())
    return counts


def _filled(runner: CheckpointedRunner, inputs: Sequence[Rows], op: SeriesColumnsOp) -> list[ExtendedRows]:
    """Each stretch of rows is filled by itself. Then their ends alone, filled once more, give every stretch's seed."""
    slots = list(op.reads())
    seed_rows = min(_MOST_SEED_ROWS, max(_LEAST_SEED_ROWS, inputs[0].scan_rows(slots)))
    spans = tasks.streamed_spans(inputs, seed_rows)
    task = partial(_stage_ends, op, seed_rows)
    # A rerun reads them again, so they must outlive the passes that follow.
    outputs = runner.run("Filling", task, tasks.slices(inputs, spans), returns=list[Frame], output="stays")
    schema = inputs[0].project(slots)
    parts: list[list[Rows]] = [[] for _ in inputs]
    for span, (out, frames) in zip(spans, outputs, strict=True):
        parts[span.input].append(staged(out, frames, schema))
    filled: list[ExtendedRows] = []
    for rows, own_parts in zip(inputs, parts, strict=True):
        staged_ends = Concat(schema, own_parts)
        ends = staged_ends.read(0, len(staged_ends), slots)
        ends = op.as_earlier_rows(ends | op.compute(ends), slots)
        filled.append(_FilledRows(rows, op, tables.take(ends, np.arange(0, len(staged_ends), 2)), seed_rows))
    return filled


def _stage_ends(op: SeriesColumnsOp, seed_rows: int, rows: Rows, out: Location) -> list[Frame]:
    """The first and the last row of each stretch, as filled from that stretch alone."""
    slots = list(op.reads())

    def ends() -> Iterator[Table]:
        for table in tables.regroup(rows.scan(0, len(rows), slots), seed_rows):
            filled = op.as_earlier_rows(table | op.compute(table), slots)
            yield tables.take(filled, np.array([0, tables.length(table) - 1]))

    return stage(out, ends())
