"""The stage of `pack`. One pass counts the items, and so tells the tasks of the second where their rows begin."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.rows import HIDDEN, IDENTITY, ORIGIN, Concat, Rows
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.execute import staging, tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.origin import NumberedRows
from dz.steps.pack import PackOp, Stream
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, stage, staged


class _PackJob(NamedTuple):
    """The packed rows that begin in one task's lists. `lists` goes on for as long as the last of them needs."""

    lists: Rows
    skipped_items: int
    rows: int


def pack(runner: CheckpointedRunner, flow: Flow, op: PackOp, salt: str) -> int:
    """Copy the packed rows to scratch, and return their bytes. `salt` keeps an append's new identities apart."""
    flow.apply_pending()
    staging.materialize(runner, flow, [*op.reads(), *HIDDEN])
    inputs = flow.inputs
    spans = list(tasks.streamed_spans(inputs))

    def count_all() -> list[int]:
        return list(runner.map("Measuring", partial(_count_items, op), tasks.slices(inputs, spans)))

    counts = runner.remember("items", count_all, list[int])
    jobs = [
        (number, job)
        for number, lists in enumerate(inputs)
        for job in _jobs(
            lists, [pair for pair in zip(spans, counts, strict=True) if pair[0].input == number], op.length
        )
    ]
    items = tasks.LazyItems(len(jobs), lambda at: jobs[at][1])
    outputs = runner.run("Packing", partial(_pack_rows, op), items, count_rows, returns=list[Frame], output="replaces")
    schema = op.writes() | {ORIGIN: HIDDEN[ORIGIN]}
    parts: list[list[Rows]] = [[] for _ in inputs]
    for (number, _), (out, frames) in zip(jobs, outputs, strict=True):
        parts[number].append(staged(out, frames, schema))
    packed = (Concat(schema, each) for each in parts)
    keys = (f"pack {len(flow.ops)} {name} {salt}" for name in flow.splits)
    numbered = [NumberedRows.of(rows, [key], [len(rows)], [IDENTITY]) for rows, key in zip(packed, keys, strict=True)]
    flow.replace(numbered, copied=True)
    return sum(frames[-1].end for _, frames in outputs if frames)


def _count_items(op: PackOp, lists: Rows) -> int:
    return sum(int(op.counts(table).sum()) for table in lists.scan(0, len(lists), list(op.reads())))


def _jobs(lists: Rows, counted: Sequence[tuple[tasks.Span, int]], length: int) -> Iterator[_PackJob]:
    ends = np.cumsum([count for _, count in counted], dtype=np.int64)
    for (span, count), end in zip(counted, ends.tolist(), strict=True):
        first_row, end_row = ceil_div(end - count, length), min(ceil_div(end, length), int(ends[-1]) // length)
        if first_row < end_row:
            last_span, _ = counted[int(ends.searchsorted(end_row * length))]
            yield _PackJob(
                lists.slice(span.start, last_span.stop), first_row * length - (end - count), end_row - first_row
            )


def _pack_rows(op: PackOp, job: _PackJob, out: Location) -> list[Frame]:
    return stage(out, _packed_tables(op, job))


def _packed_tables(op: PackOp, job: _PackJob) -> Iterator[Table]:
    """Each row has the origin of the list that fills it."""
    to_skip, rows_left, held = job.skipped_items, job.rows, None
    for table in job.lists.scan(0, len(job.lists), [*op.reads(), ORIGIN]):
        whole = op.stream(table)
        stream, to_skip = whole.cut(to_skip), max(0, to_skip - len(whole))
        if held:
            stream = Stream(np.concatenate([held.items, stream.items]), np.concatenate([held.begins, stream.begins]))
        rows = op.rows(stream.cut(0, rows_left * op.length))
        count = tables.length(rows)
        # Where each row ends, counted from the start of this table's items.
        row_ends = np.arange(1, count + 1) * op.length + len(whole) - len(stream)
        rows[ORIGIN] = tables.plain(table[ORIGIN])[op.counts(table).cumsum().searchsorted(row_ends)]
        yield rows
        rows_left, held = rows_left - count, stream.cut(count * op.length)
        if not rows_left:
            return
