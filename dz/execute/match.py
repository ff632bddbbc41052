"""The stage of a join: count the rows that have no partner, and in an inner join leave them out of view."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.schema import Array
from dz.core.table import Table
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.split import SplitRows, rows_in_a_block
from dz.steps import codec
from dz.steps.join import MatchOp
from dz.steps.op import Op
from dz.steps.splits import AssignOp
from dz.storage import Location
from dz.store.side_arrays import SideArrays, SideArrayWriter

_MATCHED = 0


class _Matches(NamedTuple):
    """Of one task's rows."""

    counts: list[int]  # For each block: the rows that have a partner.
    first_alone: str | None  # The key of the first that has none.


@dataclass(frozen=True)
class _ByPartner(AssignOp):
    op: MatchOp
    names = ("matched", "alone")

    def reads(self) -> Iterable[str]:
        return [self.op.partner.name]

    def assign(self, table: Table) -> Array:
        return self.op.is_alone(table).view(np.uint8)


def with_table_in_storage(runner: CheckpointedRunner, ops: list[Op]) -> list[Op]:
    """A join's ops with their table in side arrays, so that tasks are sent its place and a worker reads it once."""
    if runner.findings is None:
        return ops
    writer = SideArrayWriter(runner.findings)
    referenced = writer.referenced(codec.dump(ops))
    writer.put_chunks(runner.findings)
    return list(codec.load(SideArrays(runner.findings).dereferenced(referenced)))


def match(runner: CheckpointedRunner, flow: Flow, op: MatchOp) -> list[str]:
    """Returns the warning, if any row has no partner."""
    inputs = [flow.rows(name) for name in flow.splits]
    block_rows = rows_in_a_block(flow.inputs[0])
    spans = tasks.streamed_spans(inputs, block_rows)
    task, items = partial(_count, op, block_rows), tasks.slices(inputs, spans)
    outputs = runner.run("Joining", task, items, lambda matches: sum(matches.counts), returns=_Matches)
    example = next((output.result.first_alone for output in outputs if output.result.first_alone), None)
    if example is None:
        return []
    counts: list[list[int]] = [[] for _ in inputs]
    for span, output in zip(spans, outputs, strict=True):
        counts[span.input] += output.result.counts
    if op.how == "inner":
        # The view then finds the partners once, both for itself and for the columns that are taken from them.
        flow.apply_needed([op.partner.name])
        flow.replace(
            SplitRows(rows, [], _ByPartner(op), _MATCHED, block_rows, np.cumsum([0, *of_blocks]))
            for rows, of_blocks in zip(flow.inputs, counts, strict=True)
        )
    total = sum(map(len, inputs))
    return [op.warning(total - sum(map(sum, counts)), total, example)]


def _count(op: MatchOp, block_rows: int, rows: Rows, out: Location) -> _Matches:
    examples: list[str] = []

    def flags() -> Iterator[Table]:
        for table in rows.scan(0, len(rows), list(op.reads())):
            is_alone = op.is_alone(table)
            if not examples and is_alone.any():
                examples.append(op.key_of(table, int(is_alone.argmax())))
            yield {"matched": ~is_alone}

    counts = [int(tables.plain(block["matched"]).sum()) for block in tables.regroup(flags(), block_rows)]
    return _Matches(counts, examples[0] if examples else None)
