"""A store's fitted steps on new rows, by the ops that built the store."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.column_types import Values
from dz.core.hashing import digest
from dz.core.parsing import coerce
from dz.core.rows import IDENTITY, ORIGIN
from dz.core.schema import Array, Batch, Field, Json, Schema
from dz.core.table import Table
from dz.errors import StepError, listed, quoted, suggest
from dz.steps import codec
from dz.steps.base import Bound, Step
from dz.steps.calls import Call, FlatMap
from dz.steps.expand import OneHot, Slot
from dz.steps.identity import identify
from dz.steps.inverse import undo_all
from dz.steps.kernels import Conform
from dz.steps.ops import Op, RowOp, Windows
from dz.steps.program import Program
from dz.steps.values import sort_order
from dz.steps.view import Column, View


class Preprocessor:
    """The steps of a store, as they were fitted. Get one from `Store.preprocessor`. It pickles.

    Attributes
    ----------
    fields
        What it returns.
    columns
        The source's columns and their types, which it coerces its input to.
    """

    def __init__(self, program: Program, fields: Schema) -> None:
        self.program, self.fields, self.columns = program, fields, program.schema
        self._plans: dict[frozenset[str], tuple[Program, dict[str, str]]] = {}

    def __repr__(self) -> str:
        return f"<dz.Preprocessor from {listed(self.columns)} to {listed(self.fields)}>"

    def __call__(self, data: Any) -> Batch:
        """The stored fields of a batch, a DataFrame, or one row as a dict.

        Fields whose target is absent are left out. `split`, `shuffle`, `filter` and `augment` are skipped. With a
        `window` step the result is every complete window, up to the last row, and so has no `target` from beyond it.
        """
        if not (isinstance(data, Mapping) or hasattr(data, "columns")):
            raise StepError(f"A preprocessor takes a dict by column name or a DataFrame, not {type(data).__name__}.")
        keys = {str(key): key for key in data}
        present = frozenset(self.columns.keys() & keys.keys())
        if present not in self._plans:
            plan = self.program.for_new_rows(present, future=False)
            self._plans[present] = plan, plan.imputed()
        plan, imputed = self._plans[present]
        table = {name: _column(name, data[keys[name]], field, name in imputed) for name, field in plan.schema.items()}
        if len({len(values) for values in table.values()}) > 1:
            lengths = ", ".join(f"{quoted(name)} has {len(values):,}" for name, values in table.items())
            raise StepError(f"The input's columns have different numbers of rows: {lengths}.")
        for op in plan.ops:
            table = _run(op, table)
        return {name: _stored(expr.evaluate(table), expr.type) for name, expr in plan.exprs.items()}

    def inverse(self, name: str, values: Any) -> Array:
        """Undo the scaling and encoding of a field, or of a column that was joined into one."""
        if name not in self.program.undo:
            raise StepError(f"inverse: there is no field or column {quoted(name)}. {suggest(name, self.program.undo)}")
        return undo_all(self.program.undo[name], np.asarray(values), name)


def _column(name: str, data: Any, field: Field, gaps: bool) -> Values:
    place = f"Column {quoted(name)}"
    try:
        # Python's own values stay as they are, since NumPy would turn [1, "a"] into text and round large integers.
        values = np.asarray(data, object if isinstance(data, list | tuple | str) and not field.shape else None)
        if values.dtype == object and field.shape and values.ndim == 1:
            values = np.array(values.tolist())
    except ValueError:
        raise StepError(f"{place} has rows of different shapes. Each must be {field.shape}.") from None
    if values.shape == field.shape:
        values = values[None]
    if values.shape[1:] != field.shape or not values.ndim:
        raise StepError(f"{place} has the shape {values.shape}, but a row of it must be {field.shape}.")
    return coerce(values, field, place, gaps=gaps)


def _stored(values: Values, field: Field) -> Array:
    array = tables.plain(values)
    return np.array(array) if array.dtype == field.dtype else np.rint(array).astype(field.dtype)


def _run(op: Op, table: Table) -> Table:
    if isinstance(op, RowOp):
        table.update(op.apply(table))
    elif isinstance(op, FlatMap):
        made = [batch for piece in tables.pieces(table, op.rows) for batch in op.expand(piece)]
        table = tables.concat(made) if made else tables.empty(op.writes())
    elif isinstance(op, Windows):
        rows = tables.length(table)
        op.check_keys(table)
        if op.keys:
            table = tables.take(table, sort_order([table[key] for key in op.keys]))
        starts = np.flatnonzero(op.starts(op.breaks(table, rows))[:rows])
        table = op.gather(table, starts, op.writes().keys() - {ORIGIN, IDENTITY})
    return table


@dataclass(frozen=True)
class Apply(Step):
    preprocessor: Preprocessor
    kind = "apply"

    def describe(self) -> Json:
        code = [identify(op.function.call) for op in self.preprocessor.program.ops if isinstance(op, Call)]
        return {"step": self.kind, "fit": digest([self.preprocessor.program.to_json(), code])}

    def __str__(self) -> str:
        return f"apply({self.preprocessor!r})"

    def bind(self, view: View, found: Json) -> Bound:
        plan = self.preprocessor.program.for_new_rows(view.columns, future=True)
        # An imputed integer column that now has gaps stays float64, so that the fitted value is not cut to a whole one.
        gapped = {name: slot for name, slot in plan.imputed().items() if view.columns[name].kind == "f"}
        floats = {*gapped, *gapped.values()}

        def moved(data: Json) -> Json:
            """With slots renamed, so that they do not meet this pipeline's own."""
            if isinstance(data, list):
                return [moved(item) for item in data]
            if not isinstance(data, dict):
                return data
            key = {"slot": "name", "gather": "source"}.get(data.get("kind", ""))
            data = {name: moved(value) for name, value in data.items()}
            if key and data[key] not in (ORIGIN, IDENTITY):
                if key == "name" and data[key] in floats:
                    data["field"]["field"]["dtype"] = "float64"
                data[key] += f"\0applied{view.serial}"
            return data

        functions = {op.function.name: op.function.call for op in plan.ops if isinstance(op, Call) and op.function.call}
        inputs = [Slot(name, field) for name, field in plan.schema.items()]
        inputs, ops, exprs = codec.load(moved(codec.dump([inputs, plan.ops, list(plan.exprs.values())])), functions)
        conform: list[Op] = []
        for name, slot in zip(plan.schema, inputs, strict=True):
            source = view.columns[name].expr
            if source.type.shape != slot.field.shape:
                raise StepError(f"apply: column {quoted(name)} is {source.type}, but was {slot.field} when fitted.")
            conform.append(Conform(name, source, slot))
        columns = {}
        for name, expr in zip(plan.exprs, exprs, strict=True):
            field = self.preprocessor.fields[name]
            column = Column(expr, field.names, field.categories, target=name in plan.targets, undo=plan.undo[name])
            columns[name] = replace(
                column, role="one_hot" if isinstance(expr, OneHot) else "code" if field.categories else "value"
            )
        labels = {label for name in plan.labels if name in view.columns and (label := view.columns[name].source)}
        return Bound([*conform, *ops], replace(view, columns=columns, labels=view.labels | labels))
