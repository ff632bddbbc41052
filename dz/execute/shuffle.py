"""The one external sort, behind `shuffle` and the order that a `SeriesOp` needs.

Rows are scattered into partitions that each fit a task, and each partition is sorted. A scattering task writes one
object, with a frame for each of at most `FAN_OUT` buckets of partitions; larger buckets are scattered again. So
requests grow with the input times its logarithm, and never with its square. `pieces` keeps track of the frames.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.rows import SCAN_BYTES, Concat, Rows
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.execute import measure, pieces, staging, tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.origin import locating_errors
from dz.plan.estimate import FAN_OUT
from dz.steps.op import SeriesOp
from dz.steps.ordering import count_reached, is_sorted, sort_order
from dz.steps.shuffle import ShuffleOp
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, stage, staged, write_frames

_SAMPLED_KEYS = 64  # For each task.
_SORTING_BYTES = 40  # What sorting allocates for each row.
# Each row's place before a sort by keys, so that even one key's rows can be spread over partitions.
_POSITION = "\0position"
_POSITION_SCHEMA: Schema = {_POSITION: Field(np.dtype(np.int64))}


class Order(Protocol):
    def sort(self, table: Table) -> Array:
        """The stable order of the rows."""

    def partitions(self, table: Table) -> Array:
        """The partition of each row. No row belongs before a row of an earlier partition."""


@dataclass(frozen=True)
class _HashOrder:
    op: ShuffleOp
    partition_count: int

    def sort(self, table: Table) -> Array:
        keys = self.op.keys(table)
        order = keys.argsort()
        ordered = keys[order]
        has_ties = (ordered[1:] == ordered[:-1]).any()
        return keys.argsort(kind="stable") if has_ties else order

    def partitions(self, table: Table) -> Array:
        high_halves = self.op.keys(table) >> np.uint64(32)
        return (high_halves * np.uint64(self.partition_count)) >> np.uint64(32)


@dataclass(frozen=True)
class _KeyOrder:
    """By `keys`. Each partition after the first begins at one of `splitters`, which have a `_POSITION` too."""

    keys: Sequence[str]
    splitters: Table

    def sort(self, table: Table) -> Array:
        return sort_order([table[key] for key in self.keys])

    def partitions(self, table: Table) -> Array:
        return count_reached(list(self.splitters.values()), [table[key] for key in self.splitters])


class _Bucket(NamedTuple):
    """The rows of the partitions from `first` up to `last` of one input."""

    input: int
    first: int
    last: int
    rows: Rows

    @property
    def partitions(self) -> int:
        return self.last - self.first


class Exchange:
    """Moves the rows of a flow, with as few slots as will make those that are `live`.

    Attributes
    ----------
    sizes
        Of the slots that move.
    nbytes
        About the size of one copy of them.
    """

    def __init__(self, runner: CheckpointedRunner, flow: Flow, live: Sequence[str], keys: Sequence[str] = ()) -> None:
        self.runner, self.flow = runner, flow
        self.slots = flow.narrow(live, keys)
        self.schema = flow.inputs[0].project(self.slots)
        if measure.varying(self.schema):
            staging.materialize(runner, flow, self.slots)  # Measuring reads the rows once more.
        self.sizes = measure.measure(runner, flow.inputs, self.slots)
        fixed_bytes = measure.fixed_row_bytes(self.schema)
        self.nbytes = round((fixed_bytes + self.sizes.memory_bytes) * sum(map(len, flow.inputs)))
        self._row_bytes = fixed_bytes + self.sizes.most_memory_bytes(runner.task_bytes) + _SORTING_BYTES

    def shuffle(self, op: ShuffleOp) -> None:
        orders = [_HashOrder(op, self._partition_count(rows)) for rows in self.flow.inputs]
        self._move("Shuffling", orders, self.schema)

    def sort(self, op: SeriesOp) -> None:
        """By the op's keys, none of which may be missing. Rows that are in order already stay where they are."""
        inputs = self.flow.inputs
        spans = tasks.spans([len(rows) for rows in inputs], [self._task_rows(len(rows)) for rows in inputs])

        def with_row_before(span: tasks.Span) -> tuple[Rows, int]:
            first = max(0, span.start - 1)
            return inputs[span.input].slice(first, span.stop), first

        # A rerun reads the samples again, so they must outlive the passes that follow.
        samples = self.runner.run(
            "Checking order",
            partial(_sample_keys, op),
            tasks.items(spans, with_row_before),
            lambda sample: sample.rows,
            returns=_KeySample,
            output="stays",
        )
        if all(sample.result.in_order for sample in samples):
            return
        key_schema = inputs[0].project(op.keys) | _POSITION_SCHEMA
        sampled: list[list[Rows]] = [[] for _ in inputs]
        for span, (out, sample) in zip(spans, samples, strict=True):
            sampled[span.input].append(staged(out, sample.frames, key_schema))
        orders = [
            _KeyOrder(op.keys, _splitters(Concat(key_schema, parts), self._partition_count(rows)))
            for rows, parts in zip(inputs, sampled, strict=True)
        ]
        self._move("Sorting", orders, self.schema | _POSITION_SCHEMA)

    def _task_rows(self, rows: int) -> int:
        return tasks.rows_per_task(rows, self._row_bytes, self.runner.task_bytes)

    def _partition_count(self, rows: Rows) -> int:
        return max(1, ceil_div(len(rows), self._task_rows(len(rows))))

    def _move(self, label: str, orders: Sequence[Order], scattered_schema: Schema) -> None:
        buckets = [_Bucket(index, 0, self._partition_count(rows), rows) for index, rows in enumerate(self.flow.inputs)]
        while any(bucket.partitions > 1 for bucket in buckets):
            buckets = self._scatter(label, buckets, orders, scattered_schema)
        buckets = [bucket for bucket in buckets if len(bucket.rows)]
        items = tasks.LazyItems(len(buckets), lambda at: (buckets[at].rows, orders[buckets[at].input]))
        task = partial(_sort_partition, self.slots)
        outputs = self.runner.run(label, task, items, count_rows, returns=list[Frame], output="replaces")
        parts: list[list[Rows]] = [[] for _ in orders]
        for bucket, (out, frames) in zip(buckets, outputs, strict=True):
            parts[bucket.input].append(staged(out, frames, self.schema))
        self.flow.replace((Concat(self.schema, each) for each in parts), copied=True)

    def _scatter(self, label: str, buckets: list[_Bucket], orders: Sequence[Order], schema: Schema) -> list[_Bucket]:
        """One level. Every bucket is copied, even one that is small enough, so that the level before can be freed."""
        lengths = [len(bucket.rows) for bucket in buckets]
        spans = tasks.spans(lengths, [self._task_rows(sum(lengths))] * len(buckets))
        widths = [_next_bucket_width(bucket.partitions) for bucket in buckets]
        if max(widths) == 1:
            schema = self.schema  # Positions only choose partitions, and this level chooses the last.

        def job(span: tasks.Span) -> _ScatterJob:
            bucket = buckets[span.input]
            rows = bucket.rows.slice(span.start, span.stop)
            return _ScatterJob(
                rows, span.start, orders[bucket.input], bucket.first, bucket.partitions, widths[span.input]
            )

        fan_out = max(ceil_div(bucket.partitions, width) for bucket, width in zip(buckets, widths, strict=True))
        task, jobs = partial(_scatter_rows, list(schema)), tasks.items(spans, job)
        parts_of_children = pieces.scatter(self.runner, label, task, jobs, spans, fan_out, schema)
        children = []
        for (index, child), parts in sorted(parts_of_children.items()):
            parent, width = buckets[index], widths[index]
            first = parent.first + child * width
            children.append(_Bucket(parent.input, first, min(first + width, parent.last), Concat(schema, parts)))
        return children


def _next_bucket_width(partitions: int) -> int:
    """The partitions in each bucket of the next level, so that the levels that are left fan out about equally."""
    levels = 1
    while FAN_OUT**levels < partitions:
        levels += 1
    return ceil_div(partitions, min(FAN_OUT, math.ceil(partitions ** (1 / levels))))


class _KeySample(msgspec.Struct, frozen=True):
    rows: int
    in_order: bool
    frames: list[Frame]


def _sample_keys(op: SeriesOp, job: tuple[Rows, int], out: Location) -> _KeySample:
    rows, first = job
    table = rows.read(0, len(rows), op.keys)
    with locating_errors(rows, 0, len(rows)):
        op.check_keys(table)
    chosen = np.unique(np.random.default_rng(first).integers(len(rows), size=_SAMPLED_KEYS))
    frames = stage(out, [tables.take(table, chosen) | {_POSITION: chosen + first}])
    return _KeySample(len(rows) - (first > 0), is_sorted([table[key] for key in op.keys]), frames)


def _splitters(sample: Rows, partitions: int) -> Table:
    table = sample.read(0, len(sample), list(sample.schema))
    return tables.take(table, sort_order(list(table.values()))[np.arange(1, partitions) * len(sample) // partitions])


class _ScatterJob(NamedTuple):
    rows: Rows
    position: int  # Of the first of `rows` in its bucket.
    order: Order
    first_partition: int
    partitions: int
    width: int  # The partitions in each of the buckets to write.


def _scatter_rows(columns: Sequence[str], job: _ScatterJob, out: Location) -> list[tuple[int, Frame]]:
    """Returns each bucket that got rows, with its frame."""
    table = _read_whole(job.rows, [name for name in dict.fromkeys([*columns, _POSITION]) if name in job.rows.schema])
    if isinstance(job.order, _KeyOrder) and _POSITION not in table:
        table[_POSITION] = np.arange(job.position, job.position + len(job.rows))
    partitions = job.order.partitions(table).astype(np.int64)
    buckets = ((partitions - job.first_partition) // job.width).astype(np.uint16)
    by_bucket, sizes = (
        buckets.argsort(kind="stable"),
        np.bincount(buckets, minlength=ceil_div(job.partitions, job.width)),
    )
    table = {name: table[name] for name in columns}
    for name in table:  # One at a time, so that only one column is held twice.
        table[name] = table[name].take(by_bucket, 0)
    used, ends = np.flatnonzero(sizes).tolist(), np.cumsum(sizes)
    frames = write_frames(out, (tables.cut(table, ends[bucket] - sizes[bucket], ends[bucket]) for bucket in used))
    return list(zip(used, frames, strict=True))


def _sort_partition(columns: Sequence[str], job: tuple[Rows, Order], out: Location) -> list[Frame]:
    rows, order = job
    table = _read_whole(rows, columns)
    ordered = order.sort(table)
    step = max(1, 2 * SCAN_BYTES * len(rows) // max(1, tables.nbytes(table)))
    return write_frames(out, (tables.take(table, ordered[at : at + step]) for at in range(0, len(rows), step)))


def _read_whole(rows: Rows, columns: Sequence[str]) -> Table:
    """As `Rows.read`, but columns of a fixed size are filled as they come, so that they are never held twice."""
    schema = rows.project(columns)
    parts: dict[str, list[Values]] = {name: [] for name in measure.varying(schema)}
    arrays = {name: np.empty((len(rows), *f.shape), f.dtype) for name, f in schema.items() if name not in parts}
    position = 0
    for table in rows.scan(0, len(rows), columns):
        count = tables.length(table)
        for name, array in arrays.items():
            array[position : position + count] = table[name]
        for name, held in parts.items():
            held.append(table[name])
        position += count
    return {name: arrays[name] if name in arrays else tables.concat_values(parts[name]) for name in schema}
