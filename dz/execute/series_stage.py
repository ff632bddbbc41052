"""The stage of a `SeriesOp`: sort the rows, with those that an append goes on from, and run the op's passes."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from dz.core.rows import SCAN_BYTES, Concat, Rows, Zipped
from dz.core.schema import Field, Schema
from dz.execute import measure
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import MappedRows, with_ops
from dz.execute.flow import Flow
from dz.execute.series import FLAG, IS_HISTORY, SPLIT, AssignByMarks, ConstantRows, Series
from dz.execute.series_columns import ExtendedRows, add_columns
from dz.execute.shuffle import Exchange
from dz.execute.split import SplitRows
from dz.execute.window_starts import ImputedLabel, find_starts
from dz.sources.base import TaskOutput
from dz.steps.expressions import Slot
from dz.steps.lags import LastKnown, SeriesColumnsOp
from dz.steps.op import Op, SeriesOp
from dz.steps.scaling import FillOp, IsMissingOp
from dz.steps.series import GroupedMapping, GroupedOp
from dz.steps.splits import SplitAtOp
from dz.storage.scratch import Frame

_log = logging.getLogger(__name__)

_SPLIT_SCHEMA: Schema = {SPLIT: Field(np.dtype(np.int16))}

# Gives the rows that the build before kept, from the op's position in the program, a split and the slots.
ReadHistory: TypeAlias = Callable[[int, str, Schema], Rows]


class StageOutcome(NamedTuple):
    """What the stage of a series op, or of a stratified split, leaves besides its rows.

    `histories` are each split's staged rows for the next append, and `sorted_rows` those that the op was given.
    """

    histories: dict[str, list[TaskOutput[list[Frame]]]]
    history_schema: Schema
    sorted_rows: int
    copied_bytes: int
    warnings: list[str]


def run_series_op(
    runner: CheckpointedRunner, flow: Flow, op: SeriesOp, history: ReadHistory | None, live: Sequence[str]
) -> StageOutcome:
    """`op` is the flow's last. `live` are the slots that are needed after it, besides those that it makes."""
    if not isinstance(op, GroupedMapping | SeriesColumnsOp):
        raise TypeError(f"{op.kind} has no stage")
    split_names, carried = list(flow.splits), list(op.reads())
    imputed: list[ImputedLabel] = []
    if isinstance(op, SeriesColumnsOp):
        # A later window counts the labels that were filled.
        filled = [fill.source.name for each in flow.ops if isinstance(each, SeriesColumnsOp) for fill in each.fills]
        others = [*live, *sorted(flow.schema.keys() & set(filled))]
    else:
        imputed = _flag_imputed_labels(flow, op)
        others = [label.flag for label in imputed]
    is_sorted = all(_is_sorted_for(op, rows) for rows in flow.inputs)
    marks: tuple[str, ...] = ()
    if op.crosses_splits and len(split_names) > 1 and any(isinstance(each, SplitAtOp) for each in flow.ops):
        together = _still_together(flow.inputs[0]) if is_sorted else None
        is_sorted = together is not None
        flow.splits = {split_names[0]: _end_to_end(flow.inputs) if together is None else together}
        marks += (SPLIT,)
        carried.append(SPLIT)
    if isinstance(op, GroupedMapping) and op.real:
        flow.replace(_with_constants(rows, op.real.slots(), {op.real.name: True}) for rows in flow.inputs)
        carried.append(op.real.name)
    if history:
        flow.apply_pending()
        schema = flow.inputs[0].project(carried)
        flow.replace(_after(history(len(flow.ops) - 1, name, schema), rows) for name, rows in flow.splits.items())
        marks += (IS_HISTORY,)
    if op.keys and (history is not None or not is_sorted):
        exchange = Exchange(runner, flow, list(dict.fromkeys([*carried, *marks, *others])), op.keys)
        exchange.sort(op)
        flow.apply_pending()
        sizes, copied_bytes = exchange.sizes, exchange.nbytes
    else:
        _log.info("The rows are in the order that %s needs, and are not sorted", op.step)
        flow.apply_pending()
        sizes, copied_bytes = measure.measure(runner, flow.inputs, op.sources(op.writes())), 0
    varying_bytes = round(sizes.most_memory_bytes(SCAN_BYTES))
    all_series: list[Series[Any]] = [Series.of(rows, op, marks, varying_bytes) for rows in flow.inputs]
    splits_in_each = len(split_names) // len(all_series)
    if isinstance(op, SeriesColumnsOp):
        result = add_columns(runner, all_series, splits_in_each, carried)
    else:
        result = find_starts(runner, all_series, splits_in_each, carried, imputed)
    histories = dict(zip(flow.splits, result.histories, strict=True))
    flow.splits = dict(zip(split_names, result.splits, strict=True))
    sorted_rows = sum(len(series.rows) for series in all_series)
    return StageOutcome(histories, all_series[0].rows.project(carried), sorted_rows, copied_bytes, result.warnings)


def _with_constants(rows: Rows, schema: Schema, values: dict[str, int]) -> Rows:
    return Zipped([rows, ConstantRows(schema, values, len(rows))])


def _is_sorted_for(op: GroupedOp, rows: Rows) -> bool:
    """Whether they are still as a step with the same keys left them."""
    if isinstance(rows, ExtendedRows):
        return rows.op.keys == op.keys
    return isinstance(rows, MappedRows | SplitRows) and _is_sorted_for(op, rows.inner)


def _still_together(rows: Rows) -> Rows | None:
    """Given one split: all of them, as the step before sorted them together. None if it did not."""
    if isinstance(rows, SplitRows):
        return rows.inner if rows.assign == AssignByMarks((SPLIT,)) else None
    if isinstance(rows, MappedRows) and (inner := _still_together(rows.inner)) is not None:
        return with_ops(inner, rows.ops)
    return None


def _end_to_end(splits: Sequence[Rows]) -> Rows:
    marked = [_with_constants(rows, _SPLIT_SCHEMA, {SPLIT: index}) for index, rows in enumerate(splits)]
    schema = {name: field for name, field in marked[0].schema.items() if all(name in rows.schema for rows in marked)}
    return Concat(schema, marked)


def _after(history: Rows, new: Rows) -> Rows:
    """The history has only what the op reads. Its rows are blank in other slots, and never reach the result."""
    new = _with_constants(new, {IS_HISTORY: FLAG}, {IS_HISTORY: False})
    others = {name: field for name, field in new.schema.items() if name not in history.schema}
    return Concat(new.schema, [_with_constants(history, others, {IS_HISTORY: True}), new])


def _flag_imputed_labels(flow: Flow, op: GroupedMapping) -> list[ImputedLabel]:
    labels: list[ImputedLabel] = []
    for slot, offsets in op.labels.items():
        if fill := _first_fill_behind(slot, flow.ops[:-1], flow.schema):
            flag = Slot(f"\0imputed{len(labels)}", FLAG)
            flow.pending.append(IsMissingOp(fill.column, fill.source, flag))
            labels.append(ImputedLabel(fill.column, flag.name, offsets))
    return labels


def _first_fill_behind(slot: str, ops: Sequence[Op], present: Schema) -> FillOp | LastKnown | None:
    """What first imputed the column that `slot` now holds, of those whose input is still `present`."""
    first = None
    for op in reversed(ops):
        if slot not in op.writes():
            continue
        fills = op.fills if isinstance(op, SeriesColumnsOp) else [op] if isinstance(op, FillOp) else []
        for fill in fills:
            if fill.target.name == slot and present.keys() >= fill.source.slots().keys():
                first = fill
        if (earlier := op.made_from(slot)) is None:
            break
        slot = earlier.name
    return first
