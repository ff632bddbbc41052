"""cross, which gives one code to each combination of several columns' values."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from dz.core.hashing import mix
from dz.core.schema import Field, Schema
from dz.core.table import Table
from dz.errors import StepError, listed, quoted
from dz.steps.base import Bound, Findings, Step, check_kind, check_names
from dz.steps.categories import check_hash_size
from dz.steps.expressions import Expr, Slot, slots_of
from dz.steps.op import Irreversible, RowOp
from dz.steps.selectors import Cols, resolve
from dz.steps.values import hash_values
from dz.steps.view import Column, View


@dataclass(frozen=True)
class Cross(Step):
    cols: Cols
    size: int
    name: str | None = None
    kind = "cross"

    def __post_init__(self) -> None:
        check_hash_size(self.kind, self.size)
        if self.name is not None:
            check_names(self.kind, [self.name])

    def column_arguments(self) -> list[Cols]:
        return [self.cols]

    def bind(self, view: View, found: Findings) -> Bound:
        columns = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        if len(columns) < 2:
            raise StepError(
                f"cross takes two columns or more, and was given {listed(columns) or 'none'}. For one, use hash_encode."
            )
        first_name, first = next(iter(columns.items()))
        for name, column in columns.items():
            check_kind(self.kind, name, column, "biufOMm")
            if column.expr.type.shape != first.expr.type.shape:
                raise StepError(
                    f"cross: column {quoted(name)} is {column.expr.type} and {quoted(first_name)} is "
                    f"{first.expr.type}, but their rows must have one shape. Put cross ahead of the step that expands."
                )
        name = "*".join(columns) if self.name is None else self.name
        if name in view.columns:
            raise StepError(f"cross: there is a column {quoted(name)} already. Pass another name=.")
        size = int(self.size)
        target = view.new_slot(name, Field(np.dtype(np.int64), first.expr.type.shape))
        crossed = Column(
            target,
            role="code",
            # What is made from a label is a label, so that no selector feeds it to the model.
            target=any(map(view.is_target, columns)),
            holds_other_labels=any(column.holds_other_labels for column in columns.values()),
            window_axes=min(column.window_axes for column in columns.values()),
            largest_code=size - 1,
            inverses=(Irreversible(self.kind),),
        )
        op = CrossOp(tuple(column.expr for column in columns.values()), target, size)
        return Bound([op], view.updated({name: crossed}))


@dataclass(frozen=True)
class CrossOp(RowOp, kind="cross", stored="sources target size", since_format=2):
    """Each value is hashed as by `hash_encode`, and the hashes are chained in the order of `sources`."""

    sources: tuple[Expr, ...]
    target: Slot
    size: int

    def reads(self) -> Iterable[str]:
        return slots_of(self.sources)

    def writes(self) -> Schema:
        return self.target.slots()

    def apply(self, table: Table) -> Table:
        first, *others = (hash_values(source.evaluate(table)) for source in self.sources)
        combined = first
        for hashes in others:
            combined = mix(mix(combined) ^ hashes)
        return {self.target.name: (combined % np.uint64(self.size)).astype(np.int64)}
