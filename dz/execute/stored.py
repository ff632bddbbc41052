"""What goes into a store's arrays, and what is left to its reader."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dz.core import table as tables
from dz.core.rows import IDENTITY, ORIGIN, Rows, Zipped
from dz.core.schema import Schema, row_bytes
from dz.errors import StepError, quoted
from dz.execute import tasks
from dz.execute.flow import Flow
from dz.execute.receipts import Rounds
from dz.execute.windows import Starts, Windowed
from dz.steps.base import Step
from dz.steps.expand import Expanded, Expr, Join, Products, Slot
from dz.steps.functions import FunctionStep
from dz.steps.kernels import Encode, Kernel
from dz.steps.ops import needed
from dz.store import layout, shard, sparse
from dz.store.manifest import WINDOW_START, Reading

_LEAST_SAMPLE, _MOST_SAMPLE = 64 << 10, 2 << 20


@dataclass(frozen=True)
class Content:
    """`arrays` are expressions over each split's rows; `schema` and `names` describe them to other readers."""

    splits: dict[str, Rows]
    arrays: dict[str, Expr]
    schema: Schema
    names: dict[str, str]
    reading: Reading

    @property
    def joined(self) -> dict[str, str]:
        """The slots of floats that end up in a joined field, with the names of their columns."""
        dense = all(isinstance(expr, Slot) for expr in self.reading.exprs.values())
        exprs = (self.arrays if dense else self.reading.exprs).values()
        slots = [slot for expr in exprs if isinstance(expr, Join | Products) for slot in expr.leaves()]
        names = [slot.name for slot in slots if slot.field.dtype.kind == "f"]
        if self.reading.windows:
            names = self.reading.windows.sources(names)
        return {name: name.partition("\0")[0] for name in names}


def content(flow: Flow, fields: Schema, exprs: Mapping[str, Expr], *, compact: bool) -> Content:
    for name, field in fields.items():
        if not field.size:
            raise StepError(f"The field {quoted(name)} is {field}: it holds no values. Drop it, or check its steps.")
    splits = {name: flow.rows(name) for name in flow.splits}
    if not compact:
        slots: dict[str, Expr] = {name: Slot(name, expr.type) for name, expr in exprs.items()}
        return Content(splits, dict(exprs), fields, {name: name for name in fields}, Reading(None, (), slots))
    stored = list({name: None for expr in exprs.values() for name in expr.slots()})
    reading = Reading(None, (), dict(exprs))
    if deferred := _deferrable(flow):
        ops, gathered = needed(flow.pending, stored)
        op = deferred[0].series.op
        gathers = tuple(gather for gather in op.gathers if gather.target.name in gathered)
        reading = Reading(replace(op, by=(), order=None, max_gap=None, gathers=gathers), tuple(ops), dict(exprs))
        stored = [*op.sources(gathered), WINDOW_START]
        series = [rows.series for rows in deferred]
        splits = {name: Zipped([each.rows, Starts(each)]) for name, each in zip(splits, series, strict=True)}
    schema = next(iter(splits.values())).project(stored)
    arrays: dict[str, Expr] = {name: Slot(name, field) for name, field in schema.items()}
    names = {name: name.lstrip("\0").partition("\0")[0] for name in stored}
    for kernel in flow.ops:
        if isinstance(kernel, Encode) and kernel.target.name in schema:
            schema[kernel.target.name] = replace(kernel.target.field, categories=list(kernel.categories))
    whole = {expr.name: name for name, expr in exprs.items() if isinstance(expr, Slot) and expr.name in schema}
    # Arrays that are fields come first, so that they keep the fields' names if a column has the same.
    schema = {slot: fields[name] for slot, name in whole.items()} | {s: f for s, f in schema.items() if s not in whole}
    return Content(splits, arrays, schema, names | whole, reading)


def _deferrable(flow: Flow) -> list[Windowed]:
    """Each split's windows, if nothing has happened to them since that a reader should not do."""
    found = [rows for rows in flow.splits.values() if isinstance(rows, Windowed)]
    if len(found) < len(flow.splits):
        return []
    wide = {gather.target.name for gather in found[0].series.op.gathers if gather.whole} - {ORIGIN, IDENTITY}
    for op in flow.pending:
        if not isinstance(op, Kernel):
            return []
        if not wide.isdisjoint(op.reads()):
            if not (isinstance(op, Encode) and op.step == "one_hot"):
                return []
            wide.add(op.target.name)
    return found


def check_shuffle(flow: Flow, later: Sequence[Step]) -> None:
    if _deferrable(flow) and not any(isinstance(step, FunctionStep) or step.kind == "split" for step in later):
        raise StepError(
            "shuffle comes after a window that compact=True leaves to the reader, and would have to store every "
            "window whole. Remove it and use loader(shuffle=True), or pass compact=False."
        )


def check_deferred(rounds: Rounds, flow: Flow, reading: Reading) -> None:
    """Run the reader's ops that can refuse a value now, so that the build fails and not an epoch."""
    if slots := [op.target.name for op in reading.ops if isinstance(op, Kernel) and op.may_refuse]:
        inputs = [flow.rows(name) for name in flow.splits]
        cuts = tasks.spans(list(map(len, inputs)), [tasks.stream_share(rows) for rows in inputs])
        checked = rounds.map("Checking", partial(_scan, slots), tasks.slices(inputs, cuts), int)
        rounds.remember("checked", lambda: sum(checked))


def _scan(columns: Sequence[str], rows: Rows) -> int:
    return sum(map(tables.length, rows.scan(0, len(rows), columns)))


def weigh(rounds: Rounds, stored: Content) -> dict[str, layout.Weight]:
    """How each array compresses, from the first rows of the largest split."""
    rows = max(stored.splits.values(), key=len)
    # These rows are read twice, so they are a small share of the input.
    size = row_bytes(stored.schema)
    count = min(len(rows), 32_768, max(1, min(_MOST_SAMPLE, max(_LEAST_SAMPLE, len(rows) * size // 50)) // size))
    task = partial(_weigh, stored.arrays)
    (found,) = rounds.map("", task, [rows.slice(0, count)])
    return found


def _weigh(arrays: Mapping[str, Expr], rows: Rows) -> dict[str, layout.Weight]:
    columns = list({name: None for expr in arrays.values() for name in expr.slots()})
    table = rows.read(0, len(rows), columns)

    def weight(expr: Expr) -> layout.Weight:
        if isinstance(expr, Expanded) and (most := sparse.record_bytes(expr.expansion)):
            # A record takes about four fifths of its bound.
            return layout.Weight("row-lz4", expr.type.row_bytes, 0.8 * most, most)
        return shard.weigh(tables.plain(expr.evaluate(table)), expr.type)

    return {name: weight(expr) for name, expr in arrays.items()}
