"""map, flat_map, filter and augment: the steps that run users' own code."""

import itertools
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES
from dz.core.schema import Json, row_bytes, schema_from_json, schema_to_json
from dz.core.table import Table
from dz.errors import StepError, printable, quoted, suggest
from dz.steps import calls
from dz.steps.base import Bound, Step, StepArgumentError, whole_number
from dz.steps.codec import Function
from dz.steps.expand import Expr, Slot
from dz.steps.identity import identify
from dz.steps.inverse import Lost
from dz.steps.view import Column, View

PROBE_ROWS = 256
_MOST_ROWS = 16_384


@dataclass(frozen=True)
class FunctionStep(Step):
    fn: Callable[..., Any]
    name: str
    version: str | None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise StepArgumentError(f"{self.kind}: expected a function, found {self.fn!r}.")

    def describe(self) -> Json:
        described = {key: value for key, value in super().describe().items() if key not in ("fn", "version")}
        return {**described, **({"code": identify(self.fn)} if self.version is None else {"version": self.version})}

    def __str__(self) -> str:
        rest = [f"{key}={value}" for key, value in super().describe().items() if key in ("copies", "only", "seed")]
        return printable(f"{self.kind}({', '.join([self.name, *rest])})")

    def head(self, view: View) -> tuple[Function, tuple[tuple[str, Expr], ...]]:
        """The first two fields of its op."""
        return Function(self.name, self.fn), tuple((name, column.expr) for name, column in view.columns.items())


@dataclass(frozen=True)
class FilterStep(FunctionStep):
    kind = "filter"

    def bind(self, view: View, found: Json) -> Bound:
        return Bound([calls.Filter(*self.head(view), ())], view.with_other_rows())


@dataclass(frozen=True)
class ProducingStep(FunctionStep):
    """A step whose columns are only known once its function has run."""

    @abstractmethod
    def attempt(self, view: View, table: Table) -> tuple[Table | None, int]:
        """Some of the columns that the function makes of these rows, and the bytes of them all."""

    def probe_rows(self, view: View) -> int:
        return max(1, min(PROBE_ROWS, SCAN_BYTES // _weight(view)))

    def probe(self, view: View, table: Table) -> Json:
        """What `bind` needs, or None if the function made no rows of these.

        It tries two rows, and then as many as those show to be safe: each may grow a thousand times.
        """
        rows = min(2, tables.length(table))
        columns, size = self.attempt(view, tables.cut(table, 0, rows))
        more = min(tables.length(table), SCAN_BYTES * rows // max(1, size))
        if more > rows:
            rows = more
            columns, size = self.attempt(view, tables.cut(table, 0, rows))
        if not columns:
            return None
        given = tables.cut(table, 0, rows)
        old = {name: column.expr for name, column in view.columns.items() if name in columns}
        kept = [name for name, expr in old.items() if calls.same_values(columns[name], expr.evaluate(given))]
        schema = schema_to_json(tables.schema_of(columns))
        return {"schema": schema, "kept": kept, "weight": _weight(view) + size // rows}

    def produced(self, view: View, found: Json, *, same_values: bool) -> tuple[tuple[tuple[str, Slot], ...], View]:
        """The op's outputs, and the view after it. A column that keeps its name keeps its marks."""
        outputs, columns = [], {}
        for name, field in schema_from_json(found["schema"]).items():
            slot, old = view.new_slot(name, field), view.columns.get(name)
            outputs.append((name, slot))
            if old is None:
                columns[name] = Column(slot)
            elif old.expr.type == field and (same_values or name in found["kept"]):
                columns[name] = replace(old, expr=slot, moments=None)
            else:
                axes = old.window_axes if field.shape[: old.window_axes] == old.field.shape[: old.window_axes] else 0
                undo = (Lost(f"{self.kind} {quoted(self.name)}"),) if old.undo else ()
                columns[name] = Column(
                    slot, target=old.target, key=old.key, window_axes=axes, undo=undo, source=old.source
                )
        return tuple(outputs), replace(view, columns=columns)


@dataclass(frozen=True)
class MapStep(ProducingStep):
    kind = "map"

    def attempt(self, view: View, table: Table) -> tuple[Table | None, int]:
        columns = calls.Map(*self.head(view), None).apply(table)
        return columns, tables.nbytes(columns)

    def bind(self, view: View, found: Json) -> Bound:
        outputs, after = self.produced(view, found, same_values=False)
        targets = tuple(name for name, _ in outputs if view.is_target(name))
        return Bound([calls.Map(*self.head(view), outputs, targets)], after)


@dataclass(frozen=True)
class FlatMapStep(ProducingStep):
    kind = "flat_map"

    def attempt(self, view: View, table: Table) -> tuple[Table | None, int]:
        batches = calls.FlatMap(*self.head(view), None).expand(table)
        first = next(batches, None)
        if first is None:
            return None, 0
        return first, sum(row_bytes(tables.schema_of(b)) * tables.length(b) for b in itertools.chain([first], batches))

    def bind(self, view: View, found: Json) -> Bound:
        outputs, after = self.produced(view, found, same_values=True)
        rows = max(1, min(_MOST_ROWS, SCAN_BYTES // found["weight"]))
        return Bound([calls.FlatMap(*self.head(view), outputs, rows)], after)


@dataclass(frozen=True)
class AugmentStep(ProducingStep):
    copies: int
    only: tuple[str, ...] | None = ("train",)
    seed: int = 0
    kind = "augment"

    def __post_init__(self) -> None:
        super().__post_init__()
        whole_number(self.kind, "copies", self.copies, 1)
        whole_number(self.kind, "seed", self.seed)

    def attempt(self, view: View, table: Table) -> tuple[Table | None, int]:
        op = calls.Augment(*self.head(view), None, seed=int(self.seed))
        columns = op.make(table, np.zeros(1, np.intp), np.zeros(1, np.intp))
        return columns, SCAN_BYTES * tables.length(table)

    def bind(self, view: View, found: Json) -> Bound:
        only = view.splits if self.only is None else self.only
        for name in only:
            if name not in view.splits:
                raise StepError(f"augment: only={quoted(name)} is not a split here. {suggest(name, view.splits)}")
        outputs, after = self.produced(view, found, same_values=True)
        return Bound([calls.Augment(*self.head(view), outputs, int(self.copies), only, int(self.seed))], after)


def _weight(view: View) -> int:
    return row_bytes({name: column.field for name, column in view.columns.items()})
