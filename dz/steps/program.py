"""A pipeline once it is fitted: all that is needed to treat more rows in the same way."""

import dataclasses
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from typing import Any, NotRequired, TypedDict

from dz.core import records
from dz.core.parsing import ValueFormat
from dz.core.rows import HIDDEN
from dz.core.schema import Schema, SchemaRecord, schema_from_json, schema_to_json
from dz.errors import StepError, listed, quoted
from dz.steps import codec
from dz.steps.calls import Call, Map
from dz.steps.derived import ConformOp
from dz.steps.expressions import Expr, Slot, slots_of
from dz.steps.op import Inverse, Op, SeriesOp, prune
from dz.steps.scaling import FillOp
from dz.steps.view import View

# Among the absent columns that a slot waits for: rows that come after the last one.
_FUTURE = ""


class ProgramRecord(TypedDict):
    """A `Program` as a store keeps it. `value_formats` are those of its `ConformOp`s, by the slot that each writes."""

    schema: SchemaRecord
    ops: list[Any]
    exprs: list[Any]
    labels: list[str]
    targets: list[str]
    undo: list[Any]
    value_formats: NotRequired[dict[str, Any]]


@dataclass(frozen=True)
class Program:
    """The ops of a fitted pipeline, and the fields that they make.

    Attributes
    ----------
    schema
        The source's columns, whose names are the first slots.
    exprs
        The fields, over the slots that exist after `ops`.
    labels
        The source's columns that became targets, which new data may lack.
    targets
        The fields that are targets.
    undo
        For each field, and each column from before `select`: how to get the source's values back.
    """

    schema: Schema
    ops: tuple[Op, ...]
    exprs: dict[str, Expr]
    labels: tuple[str, ...]
    targets: tuple[str, ...]
    undo: dict[str, tuple[Inverse, ...]]

    @staticmethod
    def of(schema: Schema, ops: Iterable[Op], view: View) -> "Program":
        return Program(
            schema,
            tuple(ops),
            {name: column.expr for name, column in view.columns.items()},
            tuple(sorted(view.labels)),
            tuple(name for name, column in view.columns.items() if column.target),
            {name: column.all_inverses() for name, column in {**view.retired, **view.columns}.items()},
        )

    def to_json(self) -> ProgramRecord:
        record = ProgramRecord(
            schema=schema_to_json(self.schema),
            ops=codec.dump(self.ops),
            exprs=codec.dump(list(self.exprs.items())),
            labels=list(self.labels),
            targets=list(self.targets),
            undo=codec.dump(list(self.undo.items())),
        )
        if formats := {slot: dataclasses.asdict(each) for slot, each in value_formats_of(self.ops).items()}:
            record["value_formats"] = formats
        return record

    @staticmethod
    def from_json(record: ProgramRecord, functions: codec.Functions | None = None) -> "Program":
        formats = records.from_plain(record.get("value_formats", {}), dict[str, ValueFormat])
        return Program(
            schema_from_json(record["schema"]),
            with_value_formats(codec.load(record["ops"], functions), formats),
            dict(codec.load(record["exprs"])),
            tuple(record["labels"]),
            tuple(record["targets"]),
            dict(codec.load(record["undo"])),
        )

    @property
    def oldest_format(self) -> int:
        return codec.oldest_format([self.ops, *self.schema.values(), *self.exprs.values(), *self.undo.values()])

    @property
    def functions(self) -> list[codec.Function]:
        return [op.function for op in self.ops if isinstance(op, Call)]

    def for_new_rows(self, present: Iterable[str], *, in_build: bool) -> "Program":
        """The part that serves rows which have the columns `present`.

        It has no split, shuffle, filter or augment, and no field whose label is absent. Outside a build, the last row
        is the present, so windows have no target; and rows have no hidden columns.
        """
        ops, waiting = self._runnable(self.schema.keys() - set(present), future=in_build)
        exprs = {}
        for name, expr in self.exprs.items():
            absent = _absent_columns(waiting, expr.slots())
            if not absent:
                exprs[name] = expr
            elif name not in self.targets:
                raise StepError(
                    f"The input has no column {listed(sorted(absent - {_FUTURE}) or sorted(self.labels))}, which field "
                    f"{quoted(name)} is made from. Add it; a missing value can be None or NaN."
                )
        if not exprs:
            raise StepError(f"The input has none of the columns {listed(self.schema)}. Add them.")
        slots = slots_of(exprs.values())
        kept, inputs = prune(ops, [*slots, *HIDDEN] if in_build else slots, restrict=True)
        needed = set(inputs)
        schema = {name: field for name, field in self.schema.items() if name in needed}
        return replace(self, schema=schema, ops=tuple(kept), exprs=exprs)

    def _runnable(self, absent_columns: Collection[str], future: bool) -> tuple[list[Op], dict[str, set[str]]]:
        """The ops that can run, and for each slot that cannot be made, the absent columns that it waits for."""
        waiting = {name: {name} for name in absent_columns}
        ops: list[Op] = []
        for op in (served for fitted in self.ops for served in fitted.for_new_rows()):
            absent = _absent_columns(waiting, op.reads())
            if isinstance(op, SeriesOp):
                smaller = op.for_available_slots(
                    set(op.reads()) if _absent_columns(waiting, op.keys) else waiting, future=future
                )
                for slot in op.writes().keys() - smaller.writes().keys():
                    waiting[slot] = _absent_columns(waiting, [*op.sources([slot]), *op.keys]) or {_FUTURE}
                ops.append(smaller)
            elif not absent:
                ops.append(op)
            elif isinstance(op, Map) and absent <= {*self.labels, _FUTURE}:
                smaller_map = op.without_labels(waiting)
                waiting |= dict.fromkeys(op.writes().keys() - smaller_map.writes().keys(), absent)
                ops.append(smaller_map)
            else:
                waiting |= dict.fromkeys(op.writes(), absent)
        return ops, waiting

    def imputed(self) -> dict[str, str]:
        """The integer columns that nothing reads but `impute`, so that values may be missing, and the filled slots."""
        fills = {op.source.name: op for op in self.ops if isinstance(op, FillOp) and isinstance(op.source, Slot)}
        others = {slot for op in self.ops if not isinstance(op, FillOp) for slot in op.reads()}
        others |= {slot for expr in self.exprs.values() for slot in expr.slots()}
        return {
            name: fills[name].target.name
            for name, field in self.schema.items()
            if field.dtype.kind in "iu" and name in fills and name not in others
        }


def _absent_columns(waiting: dict[str, set[str]], slots: Iterable[str]) -> set[str]:
    return set().union(*(waiting.get(slot, ()) for slot in slots))


def value_formats_of(ops: Iterable[Op]) -> dict[str, ValueFormat]:
    return {op.target.name: op.value_format for op in ops if isinstance(op, ConformOp) and op.value_format}


def with_value_formats(ops: Iterable[Op], formats: dict[str, ValueFormat]) -> tuple[Op, ...]:
    return tuple(
        replace(op, value_format=formats.get(op.target.name)) if isinstance(op, ConformOp) else op for op in ops
    )
