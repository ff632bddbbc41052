"""What goes into a store's arrays, and what is left to its reader."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from dz.core import table as tables
from dz.core.rows import Rows
from dz.core.schema import Schema
from dz.errors import StepError, quoted
from dz.execute import measure, tasks
from dz.execute.checkpoints import CheckpointedRunner
from dz.execute.flow import Flow
from dz.execute.series import GatheredRows
from dz.steps import float_losses
from dz.steps.base import Step
from dz.steps.categories import EncodeOp, as_labels
from dz.steps.csr import Csr, CsrPart
from dz.steps.expressions import Expanded, Expr, Slot, slots_of
from dz.steps.functions import FunctionStep
from dz.steps.op import ColumnOp, prune
from dz.store import layout, shard, sparse
from dz.store.layout import ROW_STARTS
from dz.store.manifest import Reading

_LEAST_SAMPLE_BYTES, _MOST_SAMPLE_BYTES, _MOST_SAMPLE_ROWS = 64 << 10, 2 << 20, 32_768


@dataclass(frozen=True)
class Content:
    """The arrays of a store.

    Attributes
    ----------
    arrays
        Each array, as an expression over a split's rows.
    schema, names
        The arrays as other readers are shown them.
    joined
        The slots of those rows that a field joins.
    """

    splits: dict[str, Rows]
    arrays: dict[str, Expr]
    schema: Schema
    names: dict[str, str]
    reading: Reading
    joined: list[float_losses.LossySlot]

    @property
    def slots(self) -> list[str]:
        return slots_of(self.arrays.values())

    @property
    def rows(self) -> int:
        return sum(map(len, self.splits.values()))


def content_of(flow: Flow, fields: Schema, exprs: Mapping[str, Expr], *, compact: bool) -> Content:
    return _with_sparse_as_lists(_content(flow, fields, exprs, compact))


def _with_sparse_as_lists(content: Content) -> Content:
    """Each sparse array as two lists, which the reader puts together."""
    arrays: dict[str, Expr] = {}
    schema, names, joined = {}, {}, {}
    for slot, field in content.schema.items():
        expr, name = content.arrays[slot], content.names[slot]
        if not field.is_sparse:
            arrays[slot], schema[slot], names[slot] = expr, field, name
            continue
        parts = []
        for part in (CsrPart(expr, "indices"), CsrPart(expr, "values")):
            key = f"{slot}\0{part.part}"
            arrays[key], schema[key], names[key] = part, part.type, f"{name}.{part.part}"
            parts.append(Slot(key, part.type))
        joined[slot] = Csr(parts[0], parts[1], field.size)
    exprs = {
        name: joined.get(expr.name, expr) if isinstance(expr, Slot) else expr
        for name, expr in content.reading.exprs.items()
    }
    return replace(content, arrays=arrays, schema=schema, names=names, reading=replace(content.reading, exprs=exprs))


def _content(flow: Flow, fields: Schema, exprs: Mapping[str, Expr], compact: bool) -> Content:
    for name, field in fields.items():
        if not field.size:
            raise StepError(
                f"The field {quoted(name)} is {field}: it holds no values. Drop it, or check its steps.",
                hint={"drop": name},
            )
    splits, joined = {name: flow.rows(name) for name in flow.splits}, float_losses.lossy_slots(exprs.values())
    if not compact:
        as_stored: dict[str, Expr] = {name: Slot(name, expr.type) for name, expr in exprs.items()}
        return Content(
            splits, dict(exprs), fields, {name: name for name in fields}, Reading(None, (), as_stored), joined
        )
    slots, reading = slots_of(exprs.values()), Reading(None, (), dict(exprs))
    if deferred := _deferrable(flow):
        ops, gathered = prune(flow.pending, slots)
        mapping = deferred[0].series.op.for_reader(gathered)
        reading = Reading(mapping, tuple(ops), dict(exprs))
        slots = [*mapping.sources(gathered), ROW_STARTS]
        joined = [slot._replace(name=source) for slot in joined for source in mapping.sources([slot.name])]
        splits = {name: rows.stored_rows() for name, rows in zip(splits, deferred, strict=True)}
    else:
        expanding, slots = prune(flow.expanding_ops(), slots)
        reading = Reading(None, tuple(expanding), dict(exprs))
        joined = [slot for slot in joined if slot.name in slots]
    schema = next(iter(splits.values())).project(slots)
    arrays: dict[str, Expr] = {name: Slot(name, field) for name, field in schema.items()}
    for op in flow.ops:
        if isinstance(op, EncodeOp) and op.target.name in schema:
            schema[op.target.name] = replace(op.target.field, categories=as_labels(op.categories))
    names = {slot: slot.lstrip("\0").partition("\0")[0] for slot in slots}
    as_fields = {expr.name: name for name, expr in exprs.items() if isinstance(expr, Slot) and expr.name in schema}
    # Arrays that are fields come first, so that they keep the fields' names if a column has the same.
    others = {slot: field for slot, field in schema.items() if slot not in as_fields}
    schema = {slot: fields[name] for slot, name in as_fields.items()} | others
    return Content(splits, arrays, schema, names | as_fields, reading, joined)


def _deferrable(flow: Flow) -> list[GatheredRows]:
    """The splits, if they come from a `RowMapping` and nothing has happened since that a reader should not do."""
    found = [rows for rows in flow.inputs if isinstance(rows, GatheredRows)]
    if len(found) < len(flow.splits):
        return []
    expanded = found[0].series.op.expanded_slots()
    for op in flow.pending:
        if not isinstance(op, ColumnOp) or op.effect:
            return []
        if not expanded.isdisjoint(op.reads()):
            if not (isinstance(op, EncodeOp) and op.step == "one_hot"):
                return []
            expanded.add(op.target.name)
    return found


def check_compact_shuffle(flow: Flow, later: Sequence[Step]) -> None:
    deferred = _deferrable(flow)
    if deferred and not any(isinstance(step, FunctionStep) or step.kind == "split" for step in later):
        kind = deferred[0].series.op.kind
        raise StepError(
            f"shuffle comes after a {kind} that compact=True leaves to the reader, and would have to store every "
            f"{kind} whole. Remove it and use loader(shuffle=True), or pass compact=False."
        )


def check_reader_ops(runner: CheckpointedRunner, flow: Flow, reading: Reading) -> float_losses.Losses:
    """Run the reader's ops that can refuse a value or give a bad one, so that the build tells and not an epoch."""
    made = {slot for op in reading.ops for slot in op.writes()}
    joined = [slot for slot in float_losses.lossy_slots(reading.exprs.values()) if slot.name in made]
    refusing = [op.target.name for op in reading.ops if isinstance(op, ColumnOp) and op.may_refuse]
    if not (joined or refusing):
        return Counter()

    def check_all() -> list[float_losses.LossCount]:
        inputs = [flow.rows(name) for name in flow.splits]
        items = tasks.slices(inputs, tasks.streamed_spans(inputs))
        return float_losses.as_list(sum(runner.map("Checking", partial(_check, refusing, joined), items), Counter()))

    return float_losses.from_list(runner.remember("checked", check_all, list[float_losses.LossCount]))


def _check(refusing: Sequence[str], joined: Sequence[float_losses.LossySlot], rows: Rows) -> float_losses.Losses:
    slots = list(dict.fromkeys([*refusing, *(slot.name for slot in joined)]))
    return sum((float_losses.count_losses(joined, table) for table in rows.scan(0, len(rows), slots)), Counter())


def estimate_weights(runner: CheckpointedRunner, content: Content, sizes: measure.RowSizes) -> dict[str, layout.Weight]:
    """Each array's codec and the average bytes of its rows.

    How it compresses is judged from a sample: where rows are largest, or else from the start of the largest split.
    """
    inputs, densest = list(content.splits.values()), sizes.densest(layout.VARYING_BYTES)
    rows = inputs[densest.input] if densest.factor > 1 else max(inputs, key=len)
    row_bytes = max(1.0, measure.fixed_row_bytes(content.schema) + sum(sizes.decoded_bytes.values()) * densest.factor)
    # These rows are read twice, so they are a small share of the input.
    sample_bytes = min(_MOST_SAMPLE_BYTES, max(_LEAST_SAMPLE_BYTES, len(rows) * row_bytes // 50))
    sample_rows = min(len(rows) - densest.start, _MOST_SAMPLE_ROWS, max(1, int(sample_bytes // row_bytes)))
    sample = rows.slice(densest.start, densest.start + sample_rows)
    (weights,) = runner.map("", partial(_sample_weights, content.arrays), [sample])
    for name in measure.varying(content.schema):
        expr = content.arrays[name]
        measured = sum(sizes.decoded_bytes[slot] for slot in expr.slots())
        measured *= expr.share if isinstance(expr, CsrPart) else 1
        weights[name] = weights[name].scaled(measured / max(1e-9, weights[name].decoded))
    return weights


def _sample_weights(arrays: Mapping[str, Expr], rows: Rows) -> dict[str, layout.Weight]:
    table = rows.read(0, len(rows), slots_of(arrays.values()))

    def weight(expr: Expr) -> layout.Weight:
        if isinstance(expr, Expanded) and (most := sparse.record_bytes(expr.expansion)):
            # A record takes about four fifths of its bound.
            return layout.Weight("row-lz4", expr.type.row_bytes, 0.8 * most, most)
        return shard.choose_codec(tables.plain(expr.evaluate(table)), expr.type)

    return {name: weight(expr) for name, expr in arrays.items()}


def choose_layout(content: Content, weights: Mapping[str, layout.Weight], sizes: measure.RowSizes) -> layout.Layout:
    factor = sizes.densest(layout.VARYING_BYTES).factor
    largest = {name: weights[name].scaled(factor) for name in measure.varying(content.schema)}
    return layout.choose(content.schema, content.names, {**weights, **largest})
