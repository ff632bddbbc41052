"""The stage of a `RowMapping`: sort the rows, count where new ones start, and keep what an append goes on from."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES, Concat, Rows, Zipped
from dz.core.schema import Array, Schema
from dz.core.table import Table
from dz.core.units import ceil_div
from dz.errors import BadRowError, quoted
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.origin import locating_errors
from dz.execute.series import BLOCK_ROWS, FLAG, IS_HISTORY, FlagRows, GatheredRows, Series
from dz.execute.shuffle import Exchange
from dz.sources.base import TaskOutput
from dz.steps.expand import Slot
from dz.steps.op import RowMapping
from dz.steps.scaling import IsMissingOp, fill_behind
from dz.storage import Location
from dz.storage.scratch import Frame, stage

_IS_IMPUTED = "\0imputed"  # Whether the column that labels are taken from was missing in this row.

# Gives the rows that the build before kept, from the op's position in the program, a split and the slots.
ReadHistory: TypeAlias = Callable[[int, str, Schema], Rows]


class MappingOutcome(NamedTuple):
    """`histories` are each split's staged rows for the next append, and `sorted_rows` those that the op was given."""

    histories: dict[str, list[TaskOutput[list[Frame]]]]
    sorted_rows: int
    copied_bytes: int
    warnings: list[str]


class _GroupCount(msgspec.Struct, frozen=True):
    """How many distinct groups some rows belong to, and the numbers of the first and the last."""

    count: int = 0
    first: int = 0
    last: int = 0

    @staticmethod
    def of(groups: Array) -> "_GroupCount":
        if not len(groups):
            return _GroupCount()
        return _GroupCount(int(np.count_nonzero(np.diff(groups))) + 1, int(groups[0]), int(groups[-1]))

    def followed_by(self, later: "_GroupCount", offset: int) -> "_GroupCount":
        """`later` numbers its groups from `offset`."""
        if not later.count:
            return self
        if not self.count:
            return _GroupCount(later.count, later.first + offset, later.last + offset)
        shared = self.last == later.first + offset
        return _GroupCount(self.count + later.count - shared, self.first, later.last + offset)


class _Tally(msgspec.Struct):
    """Of some neighbouring blocks. Groups are numbered from that of their first row, and `next_group` follows them."""

    starts: list[int] = []  # For each block.
    imputed_labels: int = 0
    next_group: int = 0
    with_new_rows: _GroupCount = _GroupCount()
    with_starts: _GroupCount = _GroupCount()
    history: list[Frame] = []

    def extend(self, later: "_Tally") -> None:
        self.starts += later.starts
        self.imputed_labels += later.imputed_labels
        self.with_new_rows = self.with_new_rows.followed_by(later.with_new_rows, self.next_group)
        self.with_starts = self.with_starts.followed_by(later.with_starts, self.next_group)
        self.next_group += later.next_group


def map_rows(runner: CheckpointedRunner, flow: Flow, op: RowMapping, history: ReadHistory | None) -> MappingOutcome:
    """`op` is the flow's last."""
    live = list(op.reads())
    fill = fill_behind(op.label_source, flow.ops[:-1]) if op.label_source else None
    if fill and flow.schema.keys() >= set(fill.reads()):
        flow.pending.append(IsMissingOp(fill.column, fill.source, Slot(_IS_IMPUTED, FLAG)))
        live.append(_IS_IMPUTED)
    if history:
        flow.apply_pending()
        schema = flow.inputs[0].project(list(op.reads()))
        flow.replace(_after(history(len(flow.ops) - 1, name, schema), rows) for name, rows in flow.splits.items())
        live.append(IS_HISTORY)
    exchange = Exchange(runner, flow, live, op.keys)
    if op.keys:
        exchange.sort(op)
    flow.apply_pending()
    varying_bytes = round(exchange.sizes.most_memory_bytes(SCAN_BYTES))
    all_series = [
        Series(rows, op, np.arange(ceil_div(len(rows), BLOCK_ROWS)) * BLOCK_ROWS, varying_bytes) for rows in flow.inputs
    ]
    tallies, histories = _find_starts(runner, all_series)
    flow.replace(map(GatheredRows, all_series, (np.cumsum([0, *tally.starts]) for tally in tallies)))
    return MappingOutcome(
        dict(zip(flow.splits, histories, strict=True)),
        sum(len(series.rows) for series in all_series),
        exchange.nbytes if op.keys else 0,
        _warnings(op, tallies, fill.column if fill else ""),
    )


def _after(history: Rows, new: Rows) -> Rows:
    old_part = Zipped([history, FlagRows({IS_HISTORY: True, _IS_IMPUTED: False}, len(history))])
    new_part = Zipped([new, FlagRows({IS_HISTORY: False}, len(new))])
    schema = {name: field for name, field in old_part.schema.items() if name in new_part.schema}
    return Concat(schema, [old_part, new_part])


def _find_starts(
    runner: CheckpointedRunner, all_series: Sequence[Series]
) -> tuple[list[_Tally], list[list[TaskOutput[list[Frame]]]]]:
    op = all_series[0].op
    task_blocks = [tasks.streamed_rows(series.rows, BLOCK_ROWS) // BLOCK_ROWS for series in all_series]
    spans = tasks.spans([len(series.blocks) for series in all_series], task_blocks)
    items = tasks.items(spans, lambda span: all_series[span.input].of_blocks(span.start, span.stop))
    if op.keys:
        # For each block, the last row that begins a segment, up to the block's own first.
        begun_at = [np.zeros(len(series.blocks) + 1, np.int64) for series in all_series]
        found = runner.run("Finding segments", _last_segment_starts, items, returns=list[int | None])
        for span, (_, rows) in zip(spans, found, strict=True):
            positions = [0 if row is None else row + span.start * BLOCK_ROWS for row in rows]
            begun_at[span.input][span.start + 1 : span.stop + 1] = positions
        for series, begun in zip(all_series, begun_at, strict=True):
            series.segment_rows_before[:] -= np.maximum.accumulate(begun)[:-1]
    task = partial(_tally_blocks, list(op.reads()))
    outputs = runner.run(f"Finding {op.kind}s", task, items, lambda t: sum(t.starts), returns=_Tally, output="stays")
    tallies = [_Tally() for _ in all_series]
    histories: list[list[TaskOutput[list[Frame]]]] = [[] for _ in all_series]
    for span, (out, tally) in zip(spans, outputs, strict=True):
        tallies[span.input].extend(tally)
        if tally.history:
            histories[span.input].append(TaskOutput(out, tally.history))
    return tallies, histories


def _last_segment_starts(series: Series, out: Location) -> list[int | None]:
    """For each block: the last row, up to the next block's first, that begins a segment."""
    found: list[int | None] = []
    for block in series.blocks:
        table, own_rows, rows = series.keys(block)
        if IS_HISTORY in table:
            with locating_errors(series.rows, block * BLOCK_ROWS, rows):
                _check_new_rows_come_last(series.op, table, rows)
        begins = np.flatnonzero(series.op.new_segments(table, rows)[:own_rows]) + 1
        found.append(block * BLOCK_ROWS + int(begins[-1]) if len(begins) else None)
    return found


def _check_new_rows_come_last(op: RowMapping, table: Table, rows: int) -> None:
    is_history = tables.plain(table[IS_HISTORY])
    too_early = is_history[1:] & ~is_history[:-1] & ~op.new_groups(table, rows)
    if too_early.any():
        raise BadRowError(
            f"{op.kind}: a new row comes before rows that the store holds of its group, so the stored {op.kind}s are "
            'wrong for it. Append only later rows, or build again with mode="overwrite".',
            int(too_early.argmax()),
            hint={"mode": "overwrite"},
        )


def _tally_blocks(slots: Sequence[str], series: Series, out: Location) -> _Tally:
    total = _Tally()

    def history() -> Iterator[Table]:
        for block in series.blocks:
            keys = series.keys(block, [_IS_IMPUTED])
            starts = np.flatnonzero(series.starts(block, keys))
            groups = np.concatenate([[0], np.cumsum(series.op.new_groups(keys.table, keys.rows))])
            flags = {name: np.zeros(keys.rows, bool) for name in (IS_HISTORY, _IS_IMPUTED)} | keys.table
            is_new = ~tables.plain(flags[IS_HISTORY])[: keys.own_rows]
            tally = _Tally(
                starts=[len(starts)],
                imputed_labels=int(tables.plain(flags[_IS_IMPUTED])[starts + series.op.span - 1].sum()),
                next_group=int(groups[min(keys.own_rows, keys.rows - 1)]),
                with_new_rows=_GroupCount.of(groups[: keys.own_rows][is_new]),
                with_starts=_GroupCount.of(groups[starts]),
            )
            total.extend(tally)
            for table, near in series.read_near(series.history(block, keys) + block * BLOCK_ROWS, 1, slots):
                yield tables.take(table, near)

    total.history = stage(out, history())
    return total


def _warnings(op: RowMapping, tallies: Sequence[_Tally], label_column: str) -> list[str]:
    messages = []
    groups = sum(tally.with_new_rows.count for tally in tallies)
    if left_out := groups - sum(tally.with_starts.count for tally in tallies):
        messages.append(op.left_out_message(left_out, groups))
    if imputed := sum(tally.imputed_labels for tally in tallies):
        rows = sum(sum(tally.starts) for tally in tallies)
        messages.append(
            f"{op.kind}: {imputed:,} of {rows:,} labels are not real values of {quoted(label_column)}, but were filled "
            "in by impute. Copy the column with map before impute, make the copy the target, and leave the rows in "
            "which it is missing out with filter."
        )
    return messages
