"""Sorted rows in blocks, and the rows that a `RowMapping` makes of them as they are read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.rows import ORIGIN, SCAN_BYTES, RangeRows, Rows, Zipped
from dz.core.schema import Array, Field, Schema, row_bytes
from dz.core.table import Table, plain
from dz.core.units import ceil_div
from dz.errors import BadRowError
from dz.execute import tasks
from dz.execute.derived import BlockIndexedRows
from dz.execute.origin import locating_errors
from dz.execute.split import SplitRows
from dz.sources.base import TaskOutput
from dz.steps.series import GroupedMapping, GroupedOp, ranges_of, segment_bounds
from dz.steps.splits import AssignOp
from dz.storage.scratch import Frame
from dz.store.layout import ROW_STARTS

BLOCK_ROWS = 65_536
FLAG = Field(np.dtype(bool))
IS_HISTORY = "\0history"  # In an append: whether a row was carried over from the build before.
SPLIT = "\0split"  # Where the splits are sorted together: the position of the row's split among them.
_IS_STORED = "\0stored"  # Whether a compact store keeps the row for one split.
_SKIPPED_BYTES = 256 << 10  # Two reads cost about as much as reading this much more in one.

SomeOp = TypeVar("SomeOp", bound=GroupedOp)


class BlockKeys(NamedTuple):
    """The keys and marks of a block's `own_rows`, and of enough rows after them for every span that starts in it."""

    table: Table
    own_rows: int
    rows: int
    bounds: Array  # Of the segments.

    def marks(self, name: str) -> Array:
        return plain(self.table[name])


@dataclass(frozen=True)
class Series(Generic[SomeOp]):
    """Sorted rows in blocks. They go on past the last block, far enough for what starts in it.

    Attributes
    ----------
    marks
        Which of `IS_HISTORY` and `SPLIT` the rows have.
    segment_rows_before
        For each block: how many rows of its first row's segment precede it, which fixes where a stride falls.
    varying_bytes
        What the columns whose size varies take for each row, where they are largest.
    """

    rows: Rows
    op: SomeOp
    marks: tuple[str, ...]
    block_rows: int
    segment_rows_before: Array
    varying_bytes: int

    @staticmethod
    def of(rows: Rows, op: SomeOp, marks: tuple[str, ...], varying_bytes: int) -> "Series[SomeOp]":
        rows_before = np.zeros(ceil_div(len(rows), BLOCK_ROWS), np.int64)
        return Series(rows, op, marks, BLOCK_ROWS, rows_before, varying_bytes)

    @property
    def blocks(self) -> range:
        return range(len(self.segment_rows_before))

    def of_blocks(self, first: int, last: int) -> "Series[SomeOp]":
        rows = self.rows.slice(first * self.block_rows, self._end_of_reach(last))
        return replace(self, rows=rows, segment_rows_before=self.segment_rows_before[first:last])

    def _end_of_reach(self, blocks: int) -> int:
        return min(blocks * self.block_rows + self.op.span + self.op.stride, len(self.rows))

    def keys(self, block: int, also: Iterable[str] = ()) -> BlockKeys:
        start, stop = block * self.block_rows, self._end_of_reach(block + 1)
        names = [*self.op.segment_slots, *self.marks, *also]
        table = self.rows.read(start, stop, names) if names else {}
        bounds = segment_bounds(self.op.new_segments(table, stop - start))
        return BlockKeys(table, min(self.block_rows, stop - start), stop - start, bounds)

    def check_order(self, block: int, keys: BlockKeys) -> None:
        """Raise unless, in each group, the splits follow each other, and new rows come after those of the store."""
        if not self.marks:
            return
        step, same_group = self.op.step, ~self.op.new_groups(keys.table, keys.rows)
        is_history = keys.marks(IS_HISTORY) if IS_HISTORY in self.marks else np.zeros(keys.rows, bool)
        with locating_errors(self.rows, block * self.block_rows, keys.rows):
            too_early = is_history[1:] & ~is_history[:-1] & same_group
            if too_early.any():
                raise BadRowError(
                    f"{step}: a new row comes before rows that the store holds of its group, so what {step} made of "
                    'those is wrong. Append only later rows, or build again with mode="overwrite".',
                    int(too_early.argmax()),
                    hint={"mode": "overwrite"},
                )
            if SPLIT in self.marks and len(late := self._late_rows(block, keys, same_group & ~is_history[1:])):
                raise BadRowError(
                    f"{step}: in one group, a row of an earlier split comes after a row of a later one, which would "
                    f"leak into it. Give {step} the column of split_at as order=, or one that rises with it.",
                    int(late[0]),
                )

    def _late_rows(self, block: int, keys: BlockKeys, are_neighbours: Array) -> Array:
        changes = np.flatnonzero((np.diff(keys.marks(SPLIT)) != 0) & are_neighbours)
        falls = changes[keys.marks(SPLIT)[changes + 1] < keys.marks(SPLIT)[changes]]
        if len(falls) or self.op.order or not len(changes):
            return falls + 1
        # With no order, the splits were simply put end to end. That is right only if the source has them so too.
        first = block * self.block_rows
        origins = plain(self.rows.read(first, first + keys.rows, [ORIGIN])[ORIGIN])
        origins = np.maximum(origins, ~origins)  # As `flat_map` leaves them.
        return changes[origins[changes + 1] < origins[changes]]

    def history(self, block: int, keys: BlockKeys) -> Array:
        """The block's rows that an append may need: each group's last, from where its stride falls."""
        op, firsts, ends = self.op, keys.bounds[:-1].copy(), keys.bounds[1:]
        firsts[0] -= self.segment_rows_before[block]
        reaches_last_row = block * self.block_rows + keys.rows == len(self.rows)
        ends_its_group = np.append(op.new_groups(keys.table, keys.rows), reaches_last_row)[ends - 1]
        firsts, ends = firsts[ends_its_group], ends[ends_its_group]
        finished_rows = np.clip(ends - firsts - op.span + 1, 0, ends - firsts - 1) // op.stride * op.stride
        firsts = np.maximum(firsts + finished_rows, 0)
        return ranges_of(firsts, np.maximum(np.minimum(ends, keys.own_rows) - firsts, 0))

    def read_near(self, positions: Array, length: int, columns: Sequence[str]) -> Iterator[tuple[Table, Array]]:
        """Tables of the usual size that hold `length` rows from each of the rising `positions`, and where those are."""
        size = row_bytes(self.rows.project(columns)) + self.varying_bytes
        far_apart = np.flatnonzero(np.diff(positions) > length + _SKIPPED_BYTES // size) + 1
        for left in np.split(positions, far_apart):
            while len(left):
                near, left = np.split(left, [left.searchsorted(left[0] + max(1, SCAN_BYTES // size))])
                yield self.rows.read(int(near[0]), int(near[-1]) + length, columns), near - near[0]

    def read_history(self, block: int, keys: BlockKeys, columns: Sequence[str]) -> Iterator[Table]:
        for table, near in self.read_near(self.history(block, keys) + block * self.block_rows, 1, columns):
            yield tables.take(table, near)


class SeriesResult(NamedTuple):
    """What an op makes of some series: the rows of each split, and each series' staged rows for the next append."""

    splits: list[Rows]
    histories: list[list[TaskOutput[list[Frame]]]]
    warnings: list[str]


def block_tasks(all_series: Sequence[Series[SomeOp]]) -> tuple[Sequence[tasks.Span], Sequence[Series[SomeOp]]]:
    """The range of blocks for each task of a pass, and the series of those blocks."""
    task_blocks = [tasks.streamed_rows(series.rows, series.block_rows) // series.block_rows for series in all_series]
    spans = tasks.spans([len(series.blocks) for series in all_series], task_blocks)
    return spans, tasks.items(spans, lambda span: all_series[span.input].of_blocks(span.start, span.stop))


def new_starts(series: Series[GroupedMapping], block: int, keys: BlockKeys) -> Array:
    """The rows of a block at which a row starts that no earlier build has made, and whose labels lie in one split."""
    op = series.op
    starts = op.start_rows(keys.bounds, int(series.segment_rows_before[block]))
    starts = starts[: starts.searchsorted(keys.own_rows)]
    if IS_HISTORY in series.marks:
        starts = starts[~keys.marks(IS_HISTORY)[starts + op.span - 1]]
    if SPLIT in series.marks:
        first_label = min(map(min, op.labels.values()), default=op.span - 1)
        starts = starts[keys.marks(SPLIT)[starts + first_label] == split_of(series, keys, starts)]
    return starts


def split_of(series: Series[GroupedMapping], keys: BlockKeys, starts: Array) -> Array:
    """The split that holds the last row of each span."""
    return np.asarray(keys.marks(SPLIT)[starts + series.op.span - 1])


def is_stored_for(split: int, series: Series[GroupedMapping], keys: BlockKeys) -> Array:
    """For a block's own rows: whether each is in the split, or so shortly before it that a span may hold both."""
    segment_ends = np.repeat(keys.bounds[1:], np.diff(keys.bounds))[: keys.own_rows]
    furthest = np.minimum(np.arange(keys.own_rows) + series.op.span, segment_ends) - 1
    return np.asarray((keys.marks(SPLIT)[: keys.own_rows] <= split) & (split <= keys.marks(SPLIT)[furthest]))


class SplitShare(NamedTuple):
    """One split of a series that holds them all. The blocks before block `i` have `stored_ends[i]` rows for it."""

    split: int
    stored_ends: Array


class GatheredRows(BlockIndexedRows):
    """The rows of a series' op, or one split's `share` of them. It holds the span of a few at a time, never a group."""

    def __init__(self, series: Series[GroupedMapping], ends: Array, share: SplitShare | None = None) -> None:
        self.schema, self.series, self.ends, self.share = series.op.writes(), series, ends, share

    def of_blocks(self, first: int, last: int) -> "GatheredRows":
        def cut(ends: Array) -> Array:
            return np.asarray(ends[first : last + 1] - ends[first])

        share = self.share and self.share._replace(stored_ends=cut(self.share.stored_ends))
        return GatheredRows(self.series.of_blocks(first, last), cut(self.ends), share)

    def starts(self, block: int, keys: BlockKeys) -> Array:
        starts = new_starts(self.series, block, keys)
        return starts[split_of(self.series, keys, starts) == self.share.split] if self.share else starts

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        series, step = self.series, self.scan_rows(columns)
        op, sources = series.op, series.op.sources(columns)
        for block in range(*self.blocks(start, stop)):
            first = int(self.ends[block])
            if self.ends[block + 1] == first:
                continue
            starts = self.starts(block, series.keys(block))[max(0, start - first) : stop - first]
            for table, near in series.read_near(starts + block * series.block_rows, op.span, sources):
                for at in range(0, len(near), step):
                    yield op.gather(table, near[at : at + step], columns)

    def stored_rows(self) -> Rows:
        """What a compact store keeps in its place: the rows that it is made from, with `ROW_STARTS`."""
        rows = Zipped([self.series.rows, _StartFlagRows(self)])
        if not self.share:
            return rows
        return SplitRows(rows, [], AssignByMarks((_IS_STORED,)), 1, self.series.block_rows, self.share.stored_ends)


class _StartFlagRows(RangeRows):
    """For each of a series' rows: whether one of `gathered` starts there, and whether one may need it."""

    def __init__(self, gathered: GatheredRows) -> None:
        self.schema, self.gathered = dict.fromkeys((ROW_STARTS, _IS_STORED), FLAG), gathered

    def __len__(self) -> int:
        return len(self.gathered.series.rows)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        series, share = self.gathered.series, self.gathered.share
        blocks = range(start // series.block_rows, ceil_div(stop, series.block_rows))
        flags = {name: np.zeros((len(blocks), series.block_rows), bool) for name in self.schema}
        for index, block in enumerate(blocks):
            keys = series.keys(block)
            flags[ROW_STARTS][index, self.gathered.starts(block, keys)] = True
            if share:
                flags[_IS_STORED][index, : keys.own_rows] = is_stored_for(share.split, series, keys)
        skipped = blocks.start * series.block_rows
        return {name: flags[name].reshape(-1)[start - skipped : stop - skipped] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        block_rows = self.gathered.series.block_rows
        first = start // block_rows
        near = _StartFlagRows(self.gathered.of_blocks(first, ceil_div(stop, block_rows)))
        return Rows.slice(near, start - first * block_rows, stop - first * block_rows)


@dataclass(frozen=True)
class AssignByMarks(AssignOp):
    """Gives each row the number in its mark, or 0 if it has none; and -1 if it is history. No store keeps it."""

    marks: tuple[str, ...]

    def reads(self) -> Iterable[str]:
        return self.marks

    def assign(self, table: Table) -> Array:
        numbers = next((plain(table[name]) for name in self.marks if name != IS_HISTORY), 0)
        return np.where(plain(table[IS_HISTORY]), -1, numbers) if IS_HISTORY in self.marks else np.asarray(numbers)


class ConstantRows(RangeRows):
    """Columns that each have one value in every row: the one in `values`, or else their type's blank."""

    def __init__(self, schema: Schema, values: Mapping[str, int], rows: int) -> None:
        self.schema, self.values, self.rows = schema, values, rows

    def __len__(self) -> int:
        return self.rows

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return {name: self._column(name, stop - start) for name in columns}

    def _column(self, name: str, rows: int) -> Values:
        field = self.schema[name]
        if name in self.values:
            return np.full(rows, self.values[name], field.dtype)
        blank: Values = field.column_type.from_batch(field.column_type.blank_batch(field.dtype, (1, *field.shape)))
        return blank.take(np.zeros(rows, np.intp), 0)
