"""Rows that are computed from other rows as they are read."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.rows import IDENTITY, ORIGIN, SCAN_BYTES, Rows, Sliced
from dz.core.schema import Array, Schema, row_bytes
from dz.core.table import Table
from dz.execute.origin import HIDDEN, placing
from dz.steps.calls import Augment, Call
from dz.steps.kernels import Kernel
from dz.steps.ops import Assign, Op, RowOp, needed, run

# What a value of text from a user's function is taken to weigh, since it may be a whole document.
_MADE_TEXT_BYTES = 4096
# From this size, rows that another split has are skipped instead of being read and dropped.
_LARGE_ROW = 32 << 10


def working_bytes(op: Op) -> int:
    """What an op allocates for each row."""
    made = row_bytes(op.writes())
    if isinstance(op, Call):
        text = sum(field.size for field in op.writes().values() if field.is_text)
        return made + text * _MADE_TEXT_BYTES + sum(expr.type.row_bytes for _, expr in op.inputs)
    return max(made, op.source.type.row_bytes) if isinstance(op, Kernel) else made


def in_pieces(rows: Rows, start: int, stop: int, columns: Sequence[str], weight: int) -> Iterator[tuple[int, Table]]:
    """Each piece with its position, sized by the `weight` in bytes that a row is about to have."""
    most = max(1, SCAN_BYTES // weight)
    for table in rows.scan(start, stop, columns):
        if count := tables.length(table):
            for piece in tables.pieces(table, -(-count // -(-count // most))):
                yield start, piece
                start += tables.length(piece)


def mapped(rows: Rows, ops: Sequence[RowOp]) -> Rows:
    if isinstance(rows, Mapped):
        return Mapped(rows.inner, [*rows.ops, *ops])
    return Mapped(rows, ops) if ops else rows


class Mapped(Rows):
    """Rows with the slots that `ops` add. Only the ops that a scan needs are run."""

    def __init__(self, inner: Rows, ops: Sequence[RowOp]) -> None:
        self.inner, self.ops = inner, tuple(ops)
        self.schema = inner.schema | {name: field for op in ops for name, field in op.writes().items()}

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        ops, inputs = needed(self.ops, columns)
        for at, piece in in_pieces(self.inner, start, stop, inputs, max(1, sum(map(working_bytes, ops)))):
            with placing(self.inner, at, tables.length(piece)):
                piece = run(ops, piece)
            yield {name: piece[name] for name in columns}

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        ops, inputs = needed(self.ops, columns)
        table = run(ops, self.inner.take(indices, inputs))
        return {name: table[name] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        return Mapped(self.inner.slice(start, stop), self.ops)


class Thinned(Rows):
    """Rows that each stand for some row of `inner`: `ends[i]` of them for the rows before block `i` of `block` rows."""

    inner: Rows
    block: int
    ends: Array

    def __len__(self) -> int:
        return int(self.ends[-1])

    def blocks(self, start: int, stop: int) -> tuple[int, int]:
        """The blocks that hold a range which is not empty."""
        return int(self.ends.searchsorted(start, "right")) - 1, int(self.ends.searchsorted(stop))

    @abstractmethod
    def of_blocks(self, first: int, last: int) -> "Thinned":
        """The rows of these blocks alone."""

    def slice(self, start: int, stop: int) -> Rows:
        first, last = self.blocks(start, stop) if start < stop else (0, 0)
        skip = start - int(self.ends[first]) if start < stop else 0
        return Sliced(self.of_blocks(first, last), skip, skip + stop - start)


class Picked(Thinned):
    """One split. It is not copied: each scan assigns the rows again, by `ops` and then `assign`."""

    def __init__(self, inner: Rows, ops: Sequence[RowOp], assign: Assign, split: int, block: int, ends: Array) -> None:
        self.schema, self.inner, self.assign, self.split = inner.schema, inner, assign, split
        self.block, self.ends = block, ends
        self.ops, self.keys = needed(ops, assign.reads())

    def of_blocks(self, first: int, last: int) -> Thinned:
        inner = self.inner.slice(first * self.block, min(last * self.block, len(self.inner)))
        return Picked(
            inner, self.ops, self.assign, self.split, self.block, self.ends[first : last + 1] - self.ends[first]
        )

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        if start >= stop:
            return
        first, last = self.blocks(start, stop)
        skip, left = start - int(self.ends[first]), stop - start
        large = row_bytes(self.project(columns)) >= _LARGE_ROW
        read = self.keys if large else list(dict.fromkeys([*columns, *self.keys]))
        span = first * self.block, min(last * self.block, len(self.inner))
        for at, table in in_pieces(self.inner, *span, read, max(1, sum(map(working_bytes, self.ops)))):
            ours = np.flatnonzero(self.assign.assign(run(self.ops, table)) == self.split)
            ours, skip = ours[skip : skip + left], max(0, skip - len(ours))
            left -= len(ours)
            if large:
                step = self.scan_rows(columns)
                yield from (self.inner.take(at + ours[a : a + step], columns) for a in range(0, len(ours), step))
            elif len(ours):
                yield {name: table[name].take(ours, 0) for name in columns}
            if not left:
                return


class Augmented(Rows):
    """Each row as `op.copies` neighbouring rows."""

    def __init__(self, inner: Rows, op: Augment) -> None:
        self.inner, self.op = inner, op
        self.schema: Schema = op.writes() | HIDDEN

    def __len__(self) -> int:
        return len(self.inner) * self.op.copies

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        copies, weight = self.op.copies, working_bytes(self.op)
        # Python objects for each row and column are alive until a table is put together.
        step = max(1, SCAN_BYTES // (weight + 200 * len(self.schema)))
        inputs = [*self.op.reads(), ORIGIN]
        for at, table in in_pieces(self.inner, start // copies, -(-stop // copies), inputs, weight):
            first, last = max(start, at * copies), min(stop, (at + tables.length(table)) * copies)
            for a in range(first, last, step):
                rows, numbers = np.divmod(np.arange(a, min(a + step, last)), copies)
                low, high = int(rows[0]), int(rows[-1]) + 1
                piece, rows = tables.cut(table, low - at, high - at), rows - low
                made: Table = {ORIGIN: piece[ORIGIN][rows], IDENTITY: self.op.identities(piece, rows, numbers)}
                if set(columns) - made.keys():
                    with placing(self.inner, low, high - low):
                        made |= self.op.make(piece, rows, numbers)
                yield {name: made[name] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        copies = self.op.copies
        inner = self.inner.slice(start // copies, -(-stop // copies))
        return Sliced(Augmented(inner, self.op), start % copies, start % copies + stop - start)
