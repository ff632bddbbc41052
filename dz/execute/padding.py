"""Copies of each segment's first row, ahead of it, so that a padded window is cut like any other."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.schema import Array
from dz.core.table import Table
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import BlockIndexedRows
from dz.execute.series import IS_HISTORY, BlockKeys, Series, block_tasks
from dz.steps.series import GroupedMapping
from dz.storage import Location


class _BlockCount(NamedTuple):
    """A block cannot tell whether its first row begins a segment, but the block before it can."""

    rows: int  # With the copies of all but its first row.
    first_is_new: bool
    next_begins_segment: bool


def pad(runner: CheckpointedRunner, all_series: Sequence[Series[GroupedMapping]]) -> list[Series[GroupedMapping]]:
    spans, items = block_tasks(all_series)
    outputs = runner.run("Padding", _count_blocks, items, returns=list[_BlockCount])
    all_counts: list[list[_BlockCount]] = [[] for _ in all_series]
    for span, output in zip(spans, outputs, strict=True):
        all_counts[span.input] += output.result
    padded = []
    for series, counts in zip(all_series, all_counts, strict=True):
        begins_segment = [True, *(count.next_begins_segment for count in counts)]
        sizes = [
            count.rows + series.op.padding * (begins and count.first_is_new)
            for count, begins in zip(counts, begins_segment, strict=False)
        ]
        rows = _PaddedRows(series, np.cumsum([0, *sizes]))
        padded.append(Series.of(rows, series.op, series.marks, series.varying_bytes))
    return padded


def _count_blocks(series: Series[GroupedMapping], out: Location) -> list[_BlockCount]:
    counts = []
    for block in series.blocks:
        keys = series.keys(block)
        series.check_order(block, keys)
        first_is_new = IS_HISTORY not in series.marks or not keys.marks(IS_HISTORY)[0]
        counts.append(_BlockCount(int(_sizes(series, keys).sum()), first_is_new, keys.own_rows in keys.bounds))
    return counts


def _sizes(series: Series[GroupedMapping], keys: BlockKeys) -> Array:
    """How many rows each of a block's rows becomes, but for the copies of the first. History has been padded."""
    firsts = keys.bounds[1 : keys.bounds.searchsorted(keys.own_rows)]
    if IS_HISTORY in series.marks:
        firsts = firsts[~keys.marks(IS_HISTORY)[firsts]]
    sizes = np.ones(keys.own_rows, np.int64)
    sizes[firsts] += series.op.padding
    return sizes


class _PaddedRows(BlockIndexedRows):
    def __init__(self, series: Series[GroupedMapping], ends: Array) -> None:
        self.schema, self.series, self.ends = series.rows.schema, series, ends

    def of_blocks(self, first: int, last: int) -> BlockIndexedRows:
        return _PaddedRows(self.series.of_blocks(first, last), self.ends[first : last + 1] - self.ends[first])

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        series, step = self.series, self.scan_rows(columns)
        for block in range(*self.blocks(start, stop)):
            ends = np.cumsum(_sizes(series, series.keys(block)))
            ends += self.ends[block + 1] - ends[-1]
            position, last = max(start, int(self.ends[block])), min(stop, int(self.ends[block + 1]))
            first_row, last_row = ends.searchsorted([position, last - 1], "right").tolist()
            skipped, ends = block * series.block_rows, ends[first_row:]
            for table in series.rows.scan(skipped + first_row, skipped + last_row + 1, columns):
                own_ends, ends = np.split(ends, [tables.length(table)])
                while position < min(last, own_ends.max(initial=0)):
                    positions = np.arange(position, min(position + step, last, own_ends[-1]))
                    made = series.op.padded(table, own_ends, positions)
                    yield {name: made[name] for name in columns}
                    position += len(positions)
