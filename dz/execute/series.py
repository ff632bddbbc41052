"""Sorted rows, and the rows that a `RowMapping` makes of them as they are read."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES, RangeRows, Rows
from dz.core.schema import Array, Field, row_bytes
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.execute.derived import BlockIndexedRows
from dz.steps.op import RowMapping, segment_starts
from dz.store.layout import ROW_STARTS

BLOCK_ROWS = 16_384
FLAG = Field(np.dtype(bool))
IS_HISTORY = "\0history"  # In an append: whether a row was carried over from the build before.


class BlockKeys(NamedTuple):
    """The keys of a block's `own_rows`, and of enough rows after them for all that start in the block."""

    table: Table
    own_rows: int
    rows: int


@dataclass(frozen=True)
class Series:
    """Sorted rows in blocks. They go on past the last block, far enough for what starts in it.

    Attributes
    ----------
    segment_rows_before
        For each block: how many rows of its first row's segment precede it, which fixes where a stride falls.
    varying_bytes
        What the columns whose size varies take for each row, where they are largest.
    """

    rows: Rows
    op: RowMapping
    segment_rows_before: Array
    varying_bytes: int

    @property
    def blocks(self) -> range:
        return range(len(self.segment_rows_before))

    def of_blocks(self, first: int, last: int) -> "Series":
        rows = self.rows.slice(first * BLOCK_ROWS, self._end_of_reach(last))
        return replace(self, rows=rows, segment_rows_before=self.segment_rows_before[first:last])

    def _end_of_reach(self, blocks: int) -> int:
        return min(blocks * BLOCK_ROWS + self.op.span + self.op.stride, len(self.rows))

    def keys(self, block: int, also: Sequence[str] = ()) -> BlockKeys:
        start, stop = block * BLOCK_ROWS, self._end_of_reach(block + 1)
        names = [name for name in (*self.op.keys, IS_HISTORY, *also) if name in self.rows.schema]
        table = self.rows.read(start, stop, names) if names else {}
        return BlockKeys(table, min(BLOCK_ROWS, stop - start), stop - start)

    def starts(self, block: int, keys: BlockKeys | None = None) -> Array:
        """For each row of a block: whether a row starts there that no earlier build has made."""
        table, own_rows, rows = keys or self.keys(block)
        starts = self.op.starts(self.op.new_segments(table, rows), int(self.segment_rows_before[block]))
        if IS_HISTORY in table:
            ends_in_history = tables.plain(table[IS_HISTORY])[self.op.span - 1 :]
            starts[: len(ends_in_history)] &= ~ends_in_history
        return starts[:own_rows]

    def history(self, block: int, keys: BlockKeys) -> Array:
        """The block's rows that an append may need: each group's last, from where its stride falls."""
        op, positions = self.op, np.arange(keys.rows)
        new_segments = op.new_segments(keys.table, keys.rows)
        segment_start = segment_starts(new_segments, int(self.segment_rows_before[block]))
        all_ends = np.append(np.flatnonzero(new_segments) + 1, keys.rows)
        segment_end = all_ends[all_ends.searchsorted(positions, "right")]
        reaches_last_row = block * BLOCK_ROWS + keys.rows == len(self.rows)
        ends_its_group = np.append(op.new_groups(keys.table, keys.rows), reaches_last_row)[segment_end - 1]
        length = segment_end - segment_start
        first_unfinished = np.minimum(np.maximum(0, length - op.span + 1), length - 1) // op.stride * op.stride
        is_needed = ends_its_group & (positions - segment_start >= first_unfinished)
        return np.flatnonzero(is_needed[: keys.own_rows])

    def read_near(self, positions: Array, length: int, columns: Sequence[str]) -> Iterator[tuple[Table, Array]]:
        """Tables of the usual size that hold `length` rows from each of the rising `positions`, and where those are."""
        reach = max(1, SCAN_BYTES // (row_bytes(self.rows.project(columns)) + self.varying_bytes))
        while len(positions):
            near, positions = np.split(positions, [positions.searchsorted(positions[0] + reach)])
            yield self.rows.read(int(near[0]), int(near[-1]) + length, columns), near - near[0]


class GatheredRows(BlockIndexedRows):
    """The rows of a series' op. It holds the span of a few at a time, never a whole group."""

    def __init__(self, series: Series, ends: Array) -> None:
        self.schema, self.series, self.ends = series.op.writes(), series, ends

    def of_blocks(self, first: int, last: int) -> BlockIndexedRows:
        return GatheredRows(self.series.of_blocks(first, last), self.ends[first : last + 1] - self.ends[first])

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        op, step = self.series.op, self.scan_rows(columns)
        for block in range(*self.blocks(start, stop)):
            first = int(self.ends[block])
            if self.ends[block + 1] == first:
                continue
            starts = np.flatnonzero(self.series.starts(block))[max(0, start - first) : stop - first]
            for table, near in self.series.read_near(starts + block * BLOCK_ROWS, op.span, op.sources(columns)):
                for at in range(0, len(near), step):
                    yield op.gather(table, near[at : at + step], columns)


class StartFlagRows(RangeRows):
    """The `ROW_STARTS` column of a compact store."""

    def __init__(self, series: Series) -> None:
        self.schema, self.series = {ROW_STARTS: FLAG}, series

    def __len__(self) -> int:
        return len(self.series.rows)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        blocks = range(start // BLOCK_ROWS, ceil_div(stop, BLOCK_ROWS))
        starts = np.concatenate([np.zeros(0, bool), *map(self.series.starts, blocks)])
        skipped = blocks.start * BLOCK_ROWS
        return {ROW_STARTS: starts[start - skipped : stop - skipped]}

    def slice(self, start: int, stop: int) -> Rows:
        first = start // BLOCK_ROWS
        near = StartFlagRows(self.series.of_blocks(first, ceil_div(stop, BLOCK_ROWS)))
        return Rows.slice(near, start - first * BLOCK_ROWS, stop - first * BLOCK_ROWS)


class FlagRows(RangeRows):
    """Bool columns that each have one value in every row."""

    def __init__(self, values: dict[str, bool], rows: int) -> None:
        self.schema, self.values, self.rows = dict.fromkeys(values, FLAG), values, rows

    def __len__(self) -> int:
        return self.rows

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return {name: np.full(stop - start, self.values[name]) for name in columns}
