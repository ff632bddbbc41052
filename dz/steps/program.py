"""A pipeline once it is fitted: all that is needed to treat more rows in the same way."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dz.core.rows import IDENTITY, ORIGIN
from dz.core.schema import Json, Schema, schema_from_json, schema_to_json
from dz.errors import StepError, listed, quoted
from dz.steps import codec
from dz.steps.calls import Augment, Copy, FlatMap, Map
from dz.steps.expand import Expr
from dz.steps.inverse import Undo
from dz.steps.kernels import Fill
from dz.steps.ops import Op, RowOp, Windows
from dz.steps.view import View


@dataclass(frozen=True)
class Program:
    """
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
    undo: dict[str, tuple[Undo, ...]]

    @staticmethod
    def of(schema: Schema, ops: Iterable[Op], view: View) -> "Program":
        return Program(
            schema,
            tuple(ops),
            {name: column.expr for name, column in view.columns.items()},
            tuple(sorted(view.labels)),
            tuple(name for name, column in view.columns.items() if column.target),
            {name: column.undo for name, column in {**view.retired, **view.columns}.items()},
        )

    def to_json(self) -> Json:
        return {
            "schema": schema_to_json(self.schema),
            "ops": codec.dump(self.ops),
            "exprs": codec.dump(list(self.exprs.items())),
            "labels": list(self.labels),
            "targets": list(self.targets),
            "undo": codec.dump(list(self.undo.items())),
        }

    @staticmethod
    def from_json(data: Json, functions: Mapping[str, Callable[..., Any]] | None = None) -> "Program":
        ops, exprs, labels, targets, undo = (
            codec.load(data[key], functions) for key in ("ops", "exprs", "labels", "targets", "undo")
        )
        return Program(schema_from_json(data["schema"]), ops, dict(exprs), labels, targets, dict(undo))

    def for_new_rows(self, present: Iterable[str], *, future: bool) -> "Program":
        """The part that serves rows which have these columns: no split, shuffle, filter or augment, and no field
        whose label is absent. Without `future`, windows end with the rows and so have no target."""
        ops, lacking = self._possible({name: {name} for name in self.schema.keys() - set(present)}, future)
        exprs = {}
        for name, expr in self.exprs.items():
            causes = set().union(*(lacking.get(slot, ()) for slot in expr.slots()))
            if not causes:
                exprs[name] = expr
            elif name not in self.targets:
                raise StepError(
                    f"The input has no column {listed(sorted(causes - {''}) or sorted(self.labels))}, which field "
                    f"{quoted(name)} is made from. Add it; a missing value can be None or NaN."
                )
        if not exprs:
            raise StepError(f"The input has none of the columns {listed(self.schema)}. Add them.")
        wanted = {slot for expr in exprs.values() for slot in expr.slots()}
        kept: list[Op] = []
        for op in reversed(ops):
            if isinstance(op, Windows):
                op = replace(op, gathers=tuple(g for g in op.gathers if g.target.name in {*wanted, ORIGIN, IDENTITY}))
            if not isinstance(op, RowOp) or wanted & op.writes().keys():
                kept.append(op)
                wanted.update(op.reads())
        schema = {name: field for name, field in self.schema.items() if name in wanted}
        return replace(self, schema=schema, ops=tuple(reversed(kept)), exprs=exprs)

    def _possible(self, lacking: dict[str, set[str]], future: bool) -> tuple[list[Op], dict[str, set[str]]]:
        """The ops that can run, and for each slot that cannot be made, the absent columns that are the cause."""

        def causes(slots: Iterable[str]) -> set[str]:
            return set().union(*(lacking.get(slot, ()) for slot in slots))

        ops: list[Op] = []
        for op in self._served():
            if isinstance(op, Windows):
                for gather in op.gathers:
                    ahead = {""} if gather.offset >= op.size and not future else set()
                    if found := causes([gather.source, *op.keys]) | ahead:
                        lacking[gather.target.name] = found
                gathers = tuple(gather for gather in op.gathers if gather.target.name not in lacking)
                complete = len(gathers) == len(op.gathers) or any(gather.offset >= op.size for gather in gathers)
                ops.append(replace(op, gathers=gathers, span=op.span if complete else op.size))
            elif not (found := causes(op.reads())):
                ops.append(op)
            elif isinstance(op, Map) and found <= {*self.labels, ""}:
                absent = tuple((name, expr.type) for name, expr in op.inputs if causes(expr.slots()))
                lacking |= {slot.name: found for name, slot in op.outputs or () if name in op.targets}
                inputs = tuple(pair for pair in op.inputs if pair[0] not in dict(absent))
                outputs = tuple(pair for pair in op.outputs or () if pair[0] not in op.targets)
                ops.append(replace(op, inputs=inputs, outputs=outputs, absent=absent))
            else:
                lacking |= dict.fromkeys(op.writes(), found)
        return ops, lacking

    def _served(self) -> Iterable[Op]:
        for op in self.ops:
            if isinstance(op, Augment):
                yield from (Copy((pair,)) for pair in op.unchanged().pairs)
            elif isinstance(op, RowOp | FlatMap | Windows):
                yield op

    def imputed(self) -> dict[str, str]:
        """The integer columns that nothing reads but `impute`, so that they may come with gaps, and its slots."""
        fills = {op.source.name: op for op in self.ops if isinstance(op, Fill) and hasattr(op.source, "name")}
        others = {slot for op in self.ops if not isinstance(op, Fill) for slot in op.reads()}
        others |= {slot for expr in self.exprs.values() for slot in expr.slots()}
        return {
            name: fills[name].target.name
            for name, field in self.schema.items()
            if field.dtype.kind in "iu" and name in fills and name not in others
        }
