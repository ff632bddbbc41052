"""Rows that are computed from other rows as they are read."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.rows import HIDDEN, IDENTITY, ORIGIN, SCAN_BYTES, Rows, Sliced, rows_per_table
from dz.core.schema import Array, Schema, row_bytes
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.execute.origin import locating_errors
from dz.steps.calls import Augment, Call
from dz.steps.fusion import fused
from dz.steps.op import ColumnOp, Effect, Op, RowOp, prune, run_ops

# What a function will return is not known until it has. So where the size varies, it gets few rows at first, and then
# as many as its last result allows, but never so many that a sudden change could fill the memory.
_FIRST_CALL_ROWS, _FIRST_CALL_FILES, _MOST_CALL_ROWS = 128, 8, 2048
# `augment` holds an array for each row and column until a table is put together.
_ARRAY_OBJECT_BYTES = 200


def working_bytes(op: Op) -> int:
    """What an op allocates for each row."""
    if isinstance(op, ColumnOp):
        return max(op.target.field.row_bytes, op.source.type.row_bytes)
    made = row_bytes(op.writes())
    return made + sum(expr.type.row_bytes for _, expr in op.inputs) if isinstance(op, Call) else made


def scan_sized(
    rows: Rows, start: int, stop: int, columns: Sequence[str], row_bytes: int
) -> Iterator[tuple[int, Table]]:
    """A scan in tables of even length, each with its position, for rows that are about to take `row_bytes` each."""
    most_rows = rows_per_table(row_bytes, len(columns))
    for table in rows.scan(start, stop, columns):
        if count := tables.length(table):
            for smaller in tables.split_by_rows(table, ceil_div(count, ceil_div(count, most_rows))):
                yield start, smaller
                start += tables.length(smaller)


class _CallSize:
    """How many rows to make at a time, by the measured size of the last ones."""

    def __init__(self, ops: Sequence[Op], most_rows: int) -> None:
        made = [
            field for op in ops if isinstance(op, Call) or op.effect is Effect.CALL for field in op.writes().values()
        ]
        self.varies = not all(field.column_type.fixed_size for field in made)
        self.most_rows = min(most_rows, _MOST_CALL_ROWS) if self.varies else most_rows
        first_rows = _FIRST_CALL_FILES if any(field.is_bytes for field in made) else _FIRST_CALL_ROWS
        self.rows = min(self.most_rows, first_rows) if self.varies else most_rows

    def observe(self, made: Table) -> None:
        if self.varies:
            fitting = SCAN_BYTES * tables.length(made) // max(1, tables.nbytes(made))
            self.rows = max(1, min(self.most_rows, fitting))


def with_ops(rows: Rows, ops: Sequence[RowOp]) -> Rows:
    if isinstance(rows, MappedRows):
        return MappedRows(rows.inner, [*rows.ops, *ops])
    return MappedRows(rows, ops) if ops else rows


class MappedRows(Rows):
    """Rows with the slots that `ops` add. Only the ops that a scan needs are run."""

    def __init__(self, inner: Rows, ops: Sequence[RowOp]) -> None:
        self.inner, self.ops = inner, tuple(ops)
        self.schema = inner.schema | {name: field for op in ops for name, field in op.writes().items()}

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        ops, inputs = prune(self.ops, columns)
        size, program = _CallSize(ops, max(1, stop - start)), fused(ops)
        for position, table in scan_sized(self.inner, start, stop, inputs, sum(map(working_bytes, ops))):
            done = 0
            while done < tables.length(table):
                given = tables.cut(table, done, done + size.rows)
                with locating_errors(self.inner, position + done, tables.length(given)):
                    made = run_ops(program, given)
                size.observe(made)
                done += tables.length(given)
                yield {name: made[name] for name in columns}

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        ops, inputs = prune(self.ops, columns)
        table = run_ops(ops, self.inner.take(indices, inputs))
        return {name: table[name] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        return MappedRows(self.inner.slice(start, stop), self.ops)


class BlockIndexedRows(Rows):
    """Rows that are found by going through blocks of other rows. The blocks before block `i` give `ends[i]` of them."""

    ends: Array

    def __len__(self) -> int:
        return int(self.ends[-1])

    def blocks(self, start: int, stop: int) -> tuple[int, int]:
        """The blocks that hold a range of rows."""
        if start >= stop:
            return 0, 0
        return int(self.ends.searchsorted(start, "right")) - 1, int(self.ends.searchsorted(stop))

    @abstractmethod
    def of_blocks(self, first: int, last: int) -> "BlockIndexedRows":
        """The rows of these blocks alone."""

    def slice(self, start: int, stop: int) -> Rows:
        first, last = self.blocks(start, stop)
        skipped = start - int(self.ends[first]) if start < stop else 0
        return Sliced(self.of_blocks(first, last), skipped, skipped + stop - start)


class AugmentedRows(Rows):
    """Each row as `op.copies` neighbouring rows."""

    def __init__(self, inner: Rows, op: Augment) -> None:
        self.inner, self.op = inner, op
        self.schema: Schema = op.writes() | HIDDEN

    def __len__(self) -> int:
        return len(self.inner) * self.op.copies

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        copies, made_bytes = self.op.copies, working_bytes(self.op)
        size = _CallSize([self.op], max(1, SCAN_BYTES // (made_bytes + _ARRAY_OBJECT_BYTES * len(self.schema))))
        inputs = [*self.op.reads(), ORIGIN]
        for position, table in scan_sized(self.inner, start // copies, ceil_div(stop, copies), inputs, made_bytes):
            end = min(stop, (position + tables.length(table)) * copies)
            while start < end:
                originals, copy_numbers = np.divmod(np.arange(start, min(start + size.rows, end)), copies)
                first, last = int(originals[0]), int(originals[-1]) + 1
                given, originals = tables.cut(table, first - position, last - position), originals - first
                identities = self.op.identities(given, originals, copy_numbers)
                made: Table = {ORIGIN: given[ORIGIN][originals], IDENTITY: identities}
                if set(columns) - made.keys():
                    with locating_errors(self.inner, first, last - first):
                        made |= self.op.make(given, originals, copy_numbers)
                size.observe(made)
                start += len(originals)
                yield {name: made[name] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        copies = self.op.copies
        inner = self.inner.slice(start // copies, ceil_div(stop, copies))
        return Sliced(AugmentedRows(inner, self.op), start % copies, start % copies + stop - start)
