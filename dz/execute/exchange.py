"""The one exchange, behind `shuffle` and the sort of `window`.

Rows are dealt into partitions that each fit a task, and each partition is sorted. A dealing task writes one object with
a frame for each of at most `FAN_OUT` groups of partitions; larger groups are dealt again. So requests grow with the
input times its logarithm, and never with its square.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from dz.core import table as tables
from dz.core.column_types import Values
from dz.core.rows import SCAN_BYTES, Concat, Rows
from dz.core.schema import Array, Json, Schema, row_bytes
from dz.core.table import Table
from dz.execute import tasks
from dz.execute.origin import placing
from dz.execute.receipts import Lazy, Rounds
from dz.steps.ops import Permute, Windows
from dz.steps.values import sort_order
from dz.storage import Location
from dz.storage.scratch import FrameRows, stage, staged, write_frames

FAN_OUT = 256
_SAMPLES = 64  # Keys sampled for each partition.
SORT_BYTES = 40  # What sorting allocates for each row.


class Order(Protocol):
    def sort(self, table: Table) -> Array:
        """The stable order of the rows."""

    def partitions(self, table: Table) -> Array:
        """The partition of each row. No row belongs before a row of an earlier partition."""


@dataclass(frozen=True)
class Hashed:
    op: Permute
    count: int

    def sort(self, table: Table) -> Array:
        keys = self.op.keys(table)
        order = keys.argsort()
        ordered = keys[order]
        return keys.argsort(kind="stable") if (ordered[1:] == ordered[:-1]).any() else order

    def partitions(self, table: Table) -> Array:
        return (self.op.keys(table) >> np.uint64(32)) * np.uint64(self.count) >> np.uint64(32)


POSITION = "\0position"


@dataclass(frozen=True)
class Keyed:
    """By a window's keys, and then by `POSITION`, so that even one value's rows can be spread over partitions."""

    keys: Sequence[str]
    splitters: Table

    def sort(self, table: Table) -> Array:
        return sort_order([table[key] for key in self.keys])

    def partitions(self, table: Table) -> Array:
        count = tables.length(self.splitters)
        both = tables.concat([self.splitters, {key: table[key] for key in self.splitters}])
        order = sort_order(list(both.values()))
        passed = np.empty(len(order), np.int64)
        passed[order] = np.cumsum(order < count)
        return passed[count:]


class _Group(NamedTuple):
    """The rows of the partitions from `first` up to `last` of one input."""

    input: int
    first: int
    last: int
    rows: Rows


def weigh(rounds: Rounds, name: str, inputs: Sequence[Rows], columns: Sequence[str]) -> float:
    """The bytes that a row takes in a sorting task. Text is measured, in several places."""
    schema = inputs[0].project(columns)
    text = [name for name, field in schema.items() if field.is_text]
    fixed = row_bytes({name: field for name, field in schema.items() if not field.is_text}) + SORT_BYTES
    if not text:
        return fixed
    starts = [(rows, start) for rows in inputs for start in range(0, len(rows), max(4096, len(rows) // 8))]
    pieces = [rows.slice(start, min(start + 4096, len(rows))) for rows, start in starts]
    return fixed + float(rounds.remember(name, lambda: max(rounds.map("", partial(_weigh, text), pieces), default=0)))


def _weigh(columns: Sequence[str], rows: Rows) -> float:
    table = next(rows.scan(0, len(rows), columns))
    return tables.nbytes(table) / max(1, tables.length(table))


def shuffle(rounds: Rounds, inputs: Sequence[Rows], columns: Sequence[str], weight: float, op: Permute) -> list[Rows]:
    counts = _partition_counts(rounds, inputs, weight)
    return _exchange(rounds, "Shuffling", inputs, columns, weight, counts, [Hashed(op, count) for count in counts])


def sort(rounds: Rounds, inputs: Sequence[Rows], columns: Sequence[str], weight: float, op: Windows) -> list[Rows]:
    """By the window's keys, none of which may be missing. Rows that are in order already stay where they are."""
    counts = _partition_counts(rounds, inputs, weight)
    cuts = tasks.spans(list(map(len, inputs)), [tasks.share(len(r), weight, rounds.task_bytes) for r in inputs])
    items = tasks.jobs(cuts, lambda s: (inputs[s.input].slice(max(0, s.start - 1), s.stop), max(0, s.start - 1)))
    done = rounds.run("Checking order", partial(_sample, op), items, lambda result: int(result["rows"]))
    if all(result["sorted"] for _, result in done):
        return list(inputs)
    schema = inputs[0].project(op.keys) | {POSITION: tables.field_of(np.zeros(0, np.int64))}
    orders = []
    for index, count in enumerate(counts):
        parts = [
            staged(out, r["frames"], schema) for span, (out, r) in zip(cuts, done, strict=True) if span.input == index
        ]
        sample = Concat(schema, parts)
        table = sample.read(0, len(sample), list(schema))
        chosen = sort_order(list(table.values()))[np.arange(1, count) * len(sample) // count]
        orders.append(Keyed(op.keys, tables.take(table, chosen)))
    # The samples are read again by a rerun, so they must outlive the rounds that follow.
    rounds.keep()
    return _exchange(rounds, "Sorting", inputs, columns, weight, counts, orders)


def _partition_counts(rounds: Rounds, inputs: Sequence[Rows], weight: float) -> list[int]:
    return [max(1, math.ceil(len(rows) / tasks.share(len(rows), weight, rounds.task_bytes))) for rows in inputs]


def _sample(op: Windows, job: tuple[Rows, int], out: Location) -> Json:
    rows, first = job
    table = rows.read(0, len(rows), op.keys)
    with placing(rows, 0, len(rows)):
        op.check_keys(table)
    order = sort_order([table[key] for key in op.keys])
    chosen = np.unique(np.random.default_rng(first).integers(len(rows), size=_SAMPLES))
    frames = stage(out, [tables.take(table, chosen) | {POSITION: chosen + first}])
    return {"rows": len(rows) - (first > 0), "sorted": bool((order[1:] > order[:-1]).all()), "frames": frames}


def _exchange(
    rounds: Rounds,
    label: str,
    inputs: Sequence[Rows],
    columns: Sequence[str],
    weight: float,
    counts: Sequence[int],
    orders: Sequence[Order],
) -> list[Rows]:
    schema = inputs[0].project(columns)
    if any(isinstance(order, Keyed) for order in orders):
        schema |= {POSITION: tables.field_of(np.zeros(0, np.int64))}
    groups = [_Group(index, 0, count, rows) for index, (rows, count) in enumerate(zip(inputs, counts, strict=True))]
    while any(group.last - group.first > 1 for group in groups):
        groups = _deal_all(rounds, label, groups, schema, weight, orders)
        rounds.release()
    groups = [group for group in groups if len(group.rows)]
    items = Lazy(len(groups), lambda at: (groups[at].rows, orders[groups[at].input]))
    done = rounds.run(label, partial(_sort, columns), items, lambda frames: sum(frame[0] for frame in frames))
    rounds.release()
    schema = inputs[0].project(columns)
    parts: list[list[Rows]] = [[] for _ in inputs]
    for group, (out, frames) in zip(groups, done, strict=True):
        parts[group.input].append(staged(out, frames, schema))
    return [Concat(schema, each) for each in parts]


def _deal_all(
    rounds: Rounds, label: str, groups: Sequence[_Group], schema: Schema, weight: float, orders: Sequence[Order]
) -> list[_Group]:
    """One level. Every group is copied, even one that is small enough, so that the level before can be deleted."""
    lengths = [len(group.rows) for group in groups]
    share = tasks.share(sum(lengths), weight, rounds.task_bytes)
    cuts = tasks.spans(lengths, [share] * len(groups))
    strides = [_stride(group.last - group.first) for group in groups]

    def job(span: tasks.Span) -> tuple[Rows, int, Order, int, int]:
        group = groups[span.input]
        return (
            group.rows.slice(span.start, span.stop),
            span.start,
            orders[group.input],
            group.first,
            strides[span.input],
        )

    done = rounds.run(label, partial(_deal, list(schema)), tasks.jobs(cuts, job), lambda r: sum(f[0] for _, f in r))
    parts: dict[tuple[int, int], list[Rows]] = {}
    for span, (out, result) in zip(cuts, done, strict=True):
        for bucket, frame in result:
            parts.setdefault((span.input, bucket), []).append(FrameRows(out, frame, schema))
    dealt = []
    for (index, bucket), frames in sorted(parts.items()):
        group, first = groups[index], groups[index].first + bucket * strides[index]
        dealt.append(_Group(group.input, first, min(first + strides[index], group.last), Concat(schema, frames)))
    return dealt


def _stride(partitions: int) -> int:
    """The partitions in each group of the next level, so that the levels that are left fan out about equally."""
    levels = 1
    while FAN_OUT**levels < partitions:
        levels += 1
    return -(-partitions // min(FAN_OUT, math.ceil(partitions ** (1 / levels))))


def _deal(columns: Sequence[str], job: tuple[Rows, int, Order, int, int], out: Location) -> Json:
    rows, start, order, first, stride = job
    table = _read_whole(rows, [name for name in columns if name in rows.schema])
    if POSITION in columns and POSITION not in table:
        table[POSITION] = np.arange(start, start + len(rows))
    buckets = ((order.partitions(table).astype(np.int64) - first) // stride).astype(np.uint16)
    by_bucket, sizes = buckets.argsort(kind="stable"), np.bincount(buckets)
    for name in table:
        table[name] = table[name].take(by_bucket, 0)
    used, ends = np.flatnonzero(sizes).tolist(), np.cumsum(sizes)
    frames = write_frames(out, (tables.cut(table, ends[b] - sizes[b], ends[b]) for b in used))
    return list(zip(used, frames, strict=True))


def _sort(columns: Sequence[str], job: tuple[Rows, Order], out: Location) -> Json:
    rows, order = job
    table = _read_whole(rows, columns)
    ordered = order.sort(table)
    step = max(1, 2 * SCAN_BYTES * len(rows) // max(1, tables.nbytes(table)))
    return write_frames(out, (tables.take(table, ordered[at : at + step]) for at in range(0, len(rows), step)))


def _read_whole(rows: Rows, columns: Sequence[str]) -> Table:
    """As `read`, but with each piece let go as soon as it is copied."""
    schema = rows.project(columns)
    arrays = {name: np.empty((len(rows), *f.shape), f.dtype) for name, f in schema.items() if not f.is_text}
    texts: dict[str, list[Values]] = {name: [] for name in schema if name not in arrays}
    at = 0
    for piece in rows.scan(0, len(rows), columns):
        count = tables.length(piece)
        for name, array in arrays.items():
            array[at : at + count] = piece[name]
        for name, parts in texts.items():
            parts.append(piece[name])
        at += count
    return {name: arrays[name] if name in arrays else tables.concat_values(texts[name]) for name in schema}
