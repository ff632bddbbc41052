"""The stages that copy rows to scratch: for a function that must run only once, and for `filter` and `flat_map`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from dz.core import table as tables
from dz.core.rows import HIDDEN, IDENTITY, ORIGIN, Concat, Rows
from dz.core.schema import Schema
from dz.core.table import Table
from dz.execute import tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.derived import scan_sized, working_bytes
from dz.execute.flow import Flow
from dz.execute.origin import NumberedRows, locating_errors
from dz.steps.calls import Filter, FlatMap
from dz.steps.op import stream_ops
from dz.storage import Location
from dz.storage.scratch import Frame, count_rows, stage, staged

_FLAT_MAP_CALLS_A_TASK = 16


def materialize(runner: CheckpointedRunner, flow: Flow, slots: Sequence[str]) -> int:
    """If reading the splits calls a function, copy these slots of them. Returns the bytes that were copied."""
    if not flow.calls_function:
        return 0
    schema, spans = flow.inputs[0].project(slots), tasks.streamed_spans(flow.inputs)
    return _copy(runner, flow, "Running functions", partial(_copy_slots, slots), spans, schema)


def rewrite(runner: CheckpointedRunner, flow: Flow, op: Filter | FlatMap, slots: Sequence[str], salt: str) -> int:
    """Copy the rows that `op` leaves, and return their bytes. `salt` keeps an append's new identities apart."""
    flow.apply_pending()
    inputs, label = flow.inputs, f"Running {op.kind}"
    if isinstance(op, Filter):
        spans = tasks.streamed_spans(inputs)
        return _copy(runner, flow, label, partial(_filter, op, slots), spans, inputs[0].project(slots))
    task_rows = [min(tasks.streamed_rows(rows, op.rows), _FLAT_MAP_CALLS_A_TASK * op.rows) for rows in inputs]
    spans = tasks.spans([len(rows) for rows in inputs], task_rows)
    copied = _copy(runner, flow, label, partial(_flat_map, op), spans, op.writes() | {ORIGIN: HIDDEN[ORIGIN]})
    flow.replace(
        NumberedRows.of(rows, [f"flat_map {len(flow.ops)} {name} {salt}"], [len(rows)], [IDENTITY])
        for name, rows in flow.splits.items()
    )
    return copied


def _copy(
    runner: CheckpointedRunner,
    flow: Flow,
    label: str,
    make_tables: Callable[[Rows], Iterator[Table]],
    spans: Sequence[tasks.Span],
    schema: Schema,
) -> int:
    task, items = partial(_stage_tables, make_tables), tasks.slices(flow.inputs, spans)
    outputs = runner.run(label, task, items, count_rows, returns=list[Frame], output="replaces")
    parts: list[list[Rows]] = [[] for _ in flow.splits]
    for span, (out, frames) in zip(spans, outputs, strict=True):
        parts[span.input].append(staged(out, frames, schema))
    flow.replace((Concat(schema, each) for each in parts), copied=True)
    return sum(frames[-1].end for _, frames in outputs if frames)


def _stage_tables(make_tables: Callable[[Rows], Iterator[Table]], rows: Rows, out: Location) -> list[Frame]:
    return stage(out, make_tables(rows))


def _copy_slots(slots: Sequence[str], rows: Rows) -> Iterator[Table]:
    return rows.scan(0, len(rows), slots)


def _filter(op: Filter, slots: Sequence[str], rows: Rows) -> Iterator[Table]:
    columns = list(dict.fromkeys([*slots, *op.reads()]))
    for position, table in scan_sized(rows, 0, len(rows), columns, working_bytes(op)):
        with locating_errors(rows, position, tables.length(table)):
            (kept,) = stream_ops([op], table)
        yield {name: kept[name] for name in slots}


def _flat_map(op: FlatMap, rows: Rows) -> Iterator[Table]:
    for index, table in enumerate(tables.regroup(rows.scan(0, len(rows), [*op.reads(), ORIGIN]), op.rows)):
        with locating_errors(rows, index * op.rows, tables.length(table)):
            yield from stream_ops([op], table)
