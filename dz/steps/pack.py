"""pack: lists end to end, in rows of one length."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_kind, check_names
from dz.steps.expressions import Expr, Slot
from dz.steps.items import Items
from dz.steps.lists import check_length, check_lists, filler, with_filler
from dz.steps.op import Effect, Op
from dz.steps.selectors import Cols
from dz.steps.view import Column, View


@dataclass(frozen=True)
class Pack(Step):
    column: str
    length: int
    separator: Any = None
    kind = "pack"
    keeps_other_columns = False

    def __post_init__(self) -> None:
        check_names(self.kind, [self.column])
        check_length(self.kind, self.length)
        if not isinstance(self.separator, int | float | np.integer | np.floating | None):
            raise StepArgumentError(f"pack: separator must be a number, such as a token's id, not {self.separator!r}.")

    def effects(self) -> list[Effect]:
        return [Effect.REWRITE]

    def column_arguments(self) -> list[Cols]:
        return [self.column]

    def bind(self, view: View, found: Findings) -> Bound:
        name, column, length = self.column, view.column(self.column, self.kind), int(self.length)
        field = column.expr.type
        check_lists(self.kind, name, column)
        check_kind(self.kind, name, replace(column, expr=Items(column.expr)), "biuf")
        separator = None if self.separator is None else filler(self.kind, name, self.separator, field)
        target = view.new_slot(name, Field(field.dtype, (length, *field.shape[1:])))
        segment = view.new_slot(f"{name}_segment", Field(np.dtype(np.int32), (length,)))
        columns = {name: with_filler(column, target, separator), f"{name}_segment": Column(segment, key=True)}
        return Bound([PackOp(column.expr, target, segment, separator)], replace(view, columns=columns))


@dataclass(frozen=True)
class Stream:
    """Items end to end, and for each of them whether it begins a list."""

    items: Array
    begins: Array

    def __len__(self) -> int:
        return len(self.items)

    def cut(self, start: int, stop: int | None = None) -> "Stream":
        return Stream(self.items[start:stop], self.begins[start:stop])


@dataclass(frozen=True)
class PackOp(Op, kind="pack", stored="source target segment separator", since_format=2):
    """Cuts the items of all rows, each followed by `separator`, into rows of `target`. The rest is left out."""

    source: Expr
    target: Slot
    segment: Slot
    separator: Any
    effect = Effect.REWRITE

    @property
    def length(self) -> int:
        return self.segment.field.size

    def reads(self) -> Iterable[str]:
        return self.source.slots()

    def writes(self) -> Schema:
        return self.target.slots() | self.segment.slots()

    def when_empty(self) -> str:
        return f"Its lists have fewer than {self.length:,} items in all. Lower length, or give it more rows."

    def run(self, table: Table) -> Iterator[Table]:
        yield self.rows(self.stream(table))

    def counts(self, table: Table) -> Array:
        """How many items each row adds."""
        return self._lists(table).lengths + int(self.separator is not None)

    def stream(self, table: Table) -> Stream:
        lists, counts = self._lists(table), self.counts(table)
        items = lists.values
        if self.separator is not None:
            items = np.insert(items, lists.offsets[1:], self.separator, axis=0)
        begins = np.zeros(len(items), bool)
        begins[(counts.cumsum() - counts)[counts > 0]] = True
        return Stream(items, begins)

    def rows(self, stream: Stream) -> Table:
        """The whole rows at the start of a stream."""
        count = len(stream) // self.length
        whole = stream.cut(0, count * self.length)
        begins = whole.begins.reshape(count, self.length)
        segments = begins.cumsum(1, dtype=np.int32) - begins[:, :1]
        return {self.target.name: whole.items.reshape(count, *self.target.field.shape), self.segment.name: segments}

    def _lists(self, table: Table) -> Ragged:
        return tables.as_lists(self.source.evaluate(table))
