"""Measuring the rows whose size varies, over the whole input, to size tasks, chunks and shards by."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.rows import Rows
from dz.core.schema import Array, Schema
from dz.core.units import format_bytes
from dz.errors import BadRowError, quoted
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.origin import locating_errors

MAX_ROW_BYTES = 256_000_000  # Of one list, bytes or sparse column.
_MILESTONE_BYTES = 4_000_000
# A row counts for no more than this in a stretch, so that one huge row does not make every shard tiny.
_LARGEST_COUNTED_ROW = 4 * _MILESTONE_BYTES


class Stretch(NamedTuple):
    """Where rows are largest, and how many times their average size they have there."""

    input: int
    start: int
    factor: float


class RowSizes(msgspec.Struct, frozen=True):
    """The sizes of the columns that vary.

    Attributes
    ----------
    decoded_bytes
        For each such column: the average bytes of a row in a decoded chunk.
    memory_bytes
        The average bytes of a row of them all in a table.
    milestones
        For each input: the rows at which their decoded bytes so far pass another `_MILESTONE_BYTES`.
    """

    decoded_bytes: dict[str, float] = {}
    memory_bytes: float = 0.0
    milestones: list[list[int]] = []

    def densest(self, stretch_bytes: int) -> Stretch:
        """The stretch of about that many bytes which has the fewest rows."""
        steps, average = max(1, stretch_bytes // _MILESTONE_BYTES), sum(self.decoded_bytes.values())
        found = Stretch(0, 0, 1.0)
        for index, milestones in enumerate(self.milestones):
            if len(milestones) > steps:
                lengths = np.subtract(milestones[steps:], milestones[:-steps])
                factor = steps * _MILESTONE_BYTES / max(1, int(lengths.min())) / average
                if factor > found.factor:
                    found = Stretch(index, milestones[int(lengths.argmin())], factor)
        return found

    def most_memory_bytes(self, stretch_bytes: int) -> float:
        """What a row of these columns takes in a table, where rows are largest."""
        return self.memory_bytes * self.densest(stretch_bytes).factor


def varying(schema: Schema) -> list[str]:
    return [name for name, field in schema.items() if not field.column_type.fixed_size]


def fixed_row_bytes(schema: Schema) -> int:
    return sum(field.row_bytes for field in schema.values() if field.column_type.fixed_size)


def measure(runner: CheckpointedRunner, inputs: Sequence[Rows], columns: Sequence[str]) -> RowSizes:
    """By a pass over those of the columns that vary in size, if there are any."""
    names = varying(inputs[0].project(columns))
    if not names:
        return RowSizes()
    return runner.remember("sizes", partial(_measure_all, runner, inputs, names), RowSizes)


class _TaskSizes(NamedTuple):
    rows: int
    decoded_bytes: Counter[str]
    memory_bytes: int
    milestones: list[int]


def _measure_all(runner: CheckpointedRunner, inputs: Sequence[Rows], names: Sequence[str]) -> RowSizes:
    spans = tasks.streamed_spans(inputs)
    done = runner.map("Measuring", partial(_measure_task, names), tasks.slices(inputs, spans), lambda task: task.rows)
    decoded_bytes, memory_bytes = Counter[str](), 0
    milestones: list[list[int]] = [[] for _ in inputs]
    for span, task in zip(spans, done, strict=True):
        decoded_bytes += task.decoded_bytes
        memory_bytes += task.memory_bytes
        milestones[span.input] += [span.start + row for row in task.milestones]
    rows = max(1, sum(map(len, inputs)))
    return RowSizes({name: decoded_bytes[name] / rows for name in names}, memory_bytes / rows, milestones)


def _measure_task(names: Sequence[str], rows: Rows) -> _TaskSizes:
    decoded_bytes, memory_bytes = Counter[str](), 0
    milestones: list[int] = []
    position = counted_bytes = 0
    for table in rows.scan(0, len(rows), names):
        if not tables.length(table):
            continue
        sizes = {name: type_of(values).row_bytes(values) for name, values in table.items()}
        for name, each in sizes.items():
            if each.max() > MAX_ROW_BYTES and rows.schema[name].kind in "LSC":
                with locating_errors(rows, position, len(each)):
                    raise _too_large(name, each)
        decoded_bytes.update({name: int(each.sum()) for name, each in sizes.items()})
        memory_bytes += tables.nbytes(table)
        totals = counted_bytes + np.cumsum(np.minimum(sum(sizes.values()), _LARGEST_COUNTED_ROW))
        passed = np.arange((len(milestones) + 1) * _MILESTONE_BYTES, totals[-1] + 1, _MILESTONE_BYTES)
        milestones += (position + totals.searchsorted(passed)).tolist()
        position, counted_bytes = position + len(totals), int(totals[-1])
    return _TaskSizes(len(rows), decoded_bytes, memory_bytes, milestones)


def _too_large(slot: str, row_sizes: Array) -> BadRowError:
    row, column = int((row_sizes > MAX_ROW_BYTES).argmax()), slot.partition("\0")[0]
    return BadRowError(
        f"Column {quoted(column)} holds {format_bytes(int(row_sizes[row]))} in one row, and the limit is "
        f"{format_bytes(MAX_ROW_BYTES)}. Cut such rows with map or flat_map, or leave them out with filter.",
        row,
    )
