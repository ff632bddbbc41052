"""The split stage. It only counts: a split is a view that assigns the rows again whenever it is read."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.schema import Array, row_bytes
from dz.core.table import Table
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import BlockIndexedRows, scan_sized, working_bytes
from dz.execute.flow import Flow
from dz.execute.origin import locating_errors
from dz.steps.op import RowOp, prune, run_ops
from dz.steps.splits import AssignOp
from dz.storage import Location

_BLOCK_BYTES, _LEAST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 4 << 20, 64, 16_384
_ASSIGN_BYTES = 64  # What hashing and assigning allocate for each row.
# From this size, rows that another split has are skipped instead of being read and dropped.
_LARGE_ROW_BYTES = 32 << 10


def split(runner: CheckpointedRunner, flow: Flow, op: AssignOp) -> None:
    """Give the flow the splits of `op`."""
    ((name, base),) = flow.splits.items()
    rows = flow.rows(name)
    block_rows = rows_in_a_block(base)
    items = tasks.slices([rows], tasks.streamed_spans([rows], block_rows))
    task = partial(_count, op, block_rows)
    outputs = runner.run(
        "Splitting", task, items, lambda counts: int(np.frombuffer(counts, "<i4").sum()), returns=bytes
    )
    counts = np.frombuffer(b"".join(output.result for output in outputs), "<i4").reshape(-1, len(op.names))
    ends = np.cumsum(np.pad(counts, [(1, 0), (0, 0)]), axis=0, dtype=np.int64)
    flow.splits = {
        name: SplitRows(base, flow.pending, op, index, block_rows, ends[:, index])
        for index, name in enumerate(op.names)
    }


def rows_in_a_block(rows: Rows) -> int:
    """For a `SplitRows` over these rows, which reads whole blocks."""
    return min(_MOST_BLOCK_ROWS, max(_LEAST_BLOCK_ROWS, _BLOCK_BYTES // row_bytes(rows.schema)))


def _count(op: AssignOp, block_rows: int, rows: Rows, out: Location) -> bytes:
    """For each block, the rows of each split, as int32: the client holds those of millions of blocks."""

    def assigned() -> Iterator[Table]:
        for position, table in scan_sized(rows, 0, len(rows), list(op.reads()), _ASSIGN_BYTES):
            with locating_errors(rows, position, tables.length(table)):
                splits = op.assign(table)
            yield {"split": splits}

    blocks = tables.regroup(assigned(), block_rows)
    counts = [np.bincount(tables.plain(block["split"]), minlength=len(op.names)) for block in blocks]
    return np.array(counts, "<i4").tobytes()


class SplitRows(BlockIndexedRows):
    """The rows of `inner` that `assign` gives to one split. `ops` make the slots that it reads."""

    def __init__(
        self, inner: Rows, ops: Sequence[RowOp], assign: AssignOp, split: int, block_rows: int, ends: Array
    ) -> None:
        self.schema, self.inner, self.assign, self.split = inner.schema, inner, assign, split
        self.block_rows, self.ends = block_rows, ends
        self.ops, self.keys = prune(ops, assign.reads())

    def of_blocks(self, first: int, last: int) -> BlockIndexedRows:
        inner = self.inner.slice(*self._inner_range(first, last))
        ends = self.ends[first : last + 1] - self.ends[first]
        return SplitRows(inner, self.ops, self.assign, self.split, self.block_rows, ends)

    def _inner_range(self, first: int, last: int) -> tuple[int, int]:
        return first * self.block_rows, min(last * self.block_rows, len(self.inner))

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        if start >= stop:
            return
        first, last = self.blocks(start, stop)
        to_skip, to_give = start - int(self.ends[first]), stop - start
        is_large = row_bytes(self.project(columns)) >= _LARGE_ROW_BYTES
        read = self.keys if is_large else list(dict.fromkeys([*columns, *self.keys]))
        key_bytes = sum(map(working_bytes, self.ops))
        for position, table in scan_sized(self.inner, *self._inner_range(first, last), read, key_bytes):
            ours = np.flatnonzero(self.assign.assign(run_ops(self.ops, table)) == self.split)
            ours, to_skip = ours[to_skip : to_skip + to_give], max(0, to_skip - len(ours))
            to_give -= len(ours)
            if is_large:
                step = self.scan_rows(columns)
                for at in range(0, len(ours), step):
                    yield self.inner.take(position + ours[at : at + step], columns)
            elif len(ours):
                yield {name: table[name].take(ours, 0) for name in columns}
            if not to_give:
                return
