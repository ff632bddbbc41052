"""The passes of a `RowMapping` over sorted rows: they count where new rows start, and keep what an append needs."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from dz.core.rows import Rows
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import quoted
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.padding import pad
from dz.execute.series import (
    IS_HISTORY,
    SPLIT,
    BlockKeys,
    GatheredRows,
    Series,
    SeriesResult,
    SplitShare,
    block_tasks,
    is_stored_for,
    new_starts,
    split_of,
)
from dz.sources.base import TaskOutput
from dz.steps.series import GroupedMapping, segment_bounds
from dz.storage import Location
from dz.storage.scratch import Frame, stage


class ImputedLabel(NamedTuple):
    """A column that labels are taken from after `impute`. The bool slot `flag` says where it was missing."""

    column: str
    flag: str
    offsets: tuple[int, ...]


class _GroupCount(msgspec.Struct, frozen=True):
    """How many distinct groups some rows belong to, and the numbers of the first and the last."""

    count: int = 0
    first: int = 0
    last: int = 0

    @staticmethod
    def of(groups: Array) -> "_GroupCount":
        if not len(groups):
            return _GroupCount()
        return _GroupCount(len(groups), int(groups[0]), int(groups[-1]))

    def followed_by(self, later: "_GroupCount", offset: int) -> "_GroupCount":
        """`later` numbers its groups from `offset`."""
        if not later.count:
            return self
        if not self.count:
            return _GroupCount(later.count, later.first + offset, later.last + offset)
        shared = self.last == later.first + offset
        return _GroupCount(self.count + later.count - shared, self.first, later.last + offset)


class _StartTally(msgspec.Struct):
    """Of some neighbouring blocks. Groups are numbered from that of their first row, and `next_group` follows them."""

    starts: list[list[int]] = []  # For each block, and in it for each split that the series holds.
    stored_rows: list[list[int]] = []  # Likewise, if it holds several.
    imputed_labels: dict[str, int] = {}  # By column.
    next_group: int = 0
    with_new_rows: _GroupCount = _GroupCount()
    with_starts: _GroupCount = _GroupCount()
    history: list[Frame] = []

    @property
    def rows(self) -> int:
        return sum(map(sum, self.starts))

    def extend(self, later: "_StartTally") -> None:
        self.starts += later.starts
        self.stored_rows += later.stored_rows
        for column, count in later.imputed_labels.items():
            self.imputed_labels[column] = self.imputed_labels.get(column, 0) + count
        self.with_new_rows = self.with_new_rows.followed_by(later.with_new_rows, self.next_group)
        self.with_starts = self.with_starts.followed_by(later.with_starts, self.next_group)
        self.next_group += later.next_group


def find_starts(
    runner: CheckpointedRunner,
    all_series: Sequence[Series[GroupedMapping]],
    splits_in_each: int,
    history_slots: Sequence[str],
    imputed: Sequence[ImputedLabel],
) -> SeriesResult:
    op = all_series[0].op
    if op.padding:
        all_series = pad(runner, all_series)
    if op.stride > 1:
        _find_segment_rows_before(runner, all_series)
    spans, items = block_tasks(all_series)
    task = partial(_tally_blocks, splits_in_each, history_slots, imputed)
    outputs = runner.run(
        f"Finding {op.step}s", task, items, lambda tally: tally.rows, returns=_StartTally, output="stays"
    )
    tallies = [_StartTally() for _ in all_series]
    histories: list[list[TaskOutput[list[Frame]]]] = [[] for _ in all_series]
    for span, (out, tally) in zip(spans, outputs, strict=True):
        tallies[span.input].extend(tally)
        if tally.history:
            histories[span.input].append(TaskOutput(out, tally.history))
    splits: list[Rows] = []
    for series, tally in zip(all_series, tallies, strict=True):
        for split in range(splits_in_each):
            share = SplitShare(split, _ends(tally.stored_rows, split)) if SPLIT in series.marks else None
            splits.append(GatheredRows(series, _ends(tally.starts, split), share))
    return SeriesResult(splits, histories, _warnings(op, tallies, imputed))


def _ends(counts: Sequence[Sequence[int]], split: int) -> Array:
    return np.cumsum([0, *(of_block[split] for of_block in counts)])


def _find_segment_rows_before(runner: CheckpointedRunner, all_series: Sequence[Series[GroupedMapping]]) -> None:
    # For each block, the last row that begins a segment, up to the block's own first.
    begun_at = [np.zeros(len(series.blocks) + 1, np.int64) for series in all_series]
    if all_series[0].op.keys:
        spans, items = block_tasks(all_series)
        found = runner.run("Finding segments", _last_segment_starts, items, returns=list[int | None])
        for span, (_, rows) in zip(spans, found, strict=True):
            skipped = span.start * all_series[span.input].block_rows
            begun_at[span.input][span.start + 1 : span.stop + 1] = [0 if row is None else row + skipped for row in rows]
    for series, begun in zip(all_series, begun_at, strict=True):
        series.segment_rows_before[:] = np.array(series.blocks) * series.block_rows - np.maximum.accumulate(begun)[:-1]


def _last_segment_starts(series: Series[GroupedMapping], out: Location) -> list[int | None]:
    """For each block: the last row after its first, up to the next block's first, that begins a segment."""
    found: list[int | None] = []
    for block in series.blocks:
        keys = series.keys(block)
        last = int(keys.bounds[keys.bounds.searchsorted(keys.own_rows, "right") - 1])
        found.append(block * series.block_rows + last if last else None)
    return found


def _tally_blocks(
    splits: int, slots: Sequence[str], imputed: Sequence[ImputedLabel], series: Series[GroupedMapping], out: Location
) -> _StartTally:
    total = _StartTally()

    def history() -> Iterator[Table]:
        for block in series.blocks:
            keys = series.keys(block, [label.flag for label in imputed])
            series.check_order(block, keys)
            total.extend(_tally_block(series, block, keys, splits, imputed))
            yield from series.read_history(block, keys, slots)

    total.history = stage(out, history())
    return total


def _tally_block(
    series: Series[GroupedMapping], block: int, keys: BlockKeys, splits: int, imputed: Sequence[ImputedLabel]
) -> _StartTally:
    starts = new_starts(series, block, keys)
    group_bounds = segment_bounds(series.op.new_groups(keys.table, keys.rows))
    new_rows = np.arange(keys.own_rows)
    if IS_HISTORY in series.marks:
        new_rows = np.flatnonzero(~keys.marks(IS_HISTORY)[: keys.own_rows])

    def groups_of(rows: Array) -> _GroupCount:
        return _GroupCount.of(np.flatnonzero(np.diff(rows.searchsorted(group_bounds))))

    tally = _StartTally(
        starts=[[len(starts)]],
        next_group=int(group_bounds[:-1].searchsorted(keys.own_rows, "right")) - 1,
        with_new_rows=groups_of(new_rows),
        with_starts=groups_of(starts),
    )
    for label in imputed:
        counts = (np.count_nonzero(keys.marks(label.flag)[starts + offset]) for offset in label.offsets)
        tally.imputed_labels[label.column] = int(sum(counts))
    if SPLIT in series.marks:
        tally.starts = [np.bincount(split_of(series, keys, starts), minlength=splits).tolist()]
        tally.stored_rows = [[int(is_stored_for(split, series, keys).sum()) for split in range(splits)]]
    return tally


def _warnings(op: GroupedMapping, tallies: Sequence[_StartTally], imputed: Sequence[ImputedLabel]) -> list[str]:
    messages = []
    groups = sum(tally.with_new_rows.count for tally in tallies)
    if left_out := groups - sum(tally.with_starts.count for tally in tallies):
        messages.append(op.left_out_message(left_out, groups))
    for label in imputed:
        if count := sum(tally.imputed_labels.get(label.column, 0) for tally in tallies):
            labels = sum(tally.rows for tally in tallies) * len(label.offsets)
            messages.append(
                f"{op.step}: {count:,} of {labels:,} labels are not real values of {quoted(label.column)}, but were "
                "filled in by impute. Copy the column with map before impute, make the copy the target, and leave the "
                "rows in which it is missing out with filter."
            )
    return messages
