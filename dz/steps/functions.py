"""map, flat_map, filter and augment: the steps that run users' own code. Their ops are in `calls`."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES
from dz.core.schema import field_named, row_bytes
from dz.core.table import Table
from dz.errors import StepError, printable, quoted, suggest
from dz.steps import calls
from dz.steps.base import Bound, Step, StepArgumentError, check_names, check_step_int
from dz.steps.codec import Function, Functions
from dz.steps.expressions import Expr, Slot
from dz.steps.identity import identify
from dz.steps.op import Effect, Irreversible
from dz.steps.trial import Trial, check_rows_are_independent, check_same_rows
from dz.steps.view import Column, View

TRIAL_ROWS = 256
_MOST_FLAT_MAP_ROWS = 16_384


class _Attempt(NamedTuple):
    """What a function made of some rows: all or the first of it, and the bytes of all."""

    columns: Table | None
    nbytes: int


@dataclass(frozen=True)
class FunctionStep(Step):
    """A step whose function is tried on the first rows, to learn what it returns and to check it."""

    fn: Callable[..., Any]
    name: str
    version: str | None

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise StepArgumentError(f"{self.kind}: expected a function, found {self.fn!r}.")

    def describe(self) -> dict[str, str]:
        described = {key: value for key, value in super().describe().items() if key not in ("fn", "version")}
        return {**described, **({"code": identify(self.fn)} if self.version is None else {"version": self.version})}

    def __str__(self) -> str:
        rest = [f"{key}={value}" for key, value in super().describe().items() if key in ("copies", "only", "seed")]
        return printable(f"{self.kind}({', '.join([self.name, *rest])})")

    def functions(self) -> Functions:
        return {self.name: self.fn}

    @property
    def place(self) -> str:
        return f"{self.kind} {quoted(self.name)}"

    def trial_rows(self, view: View) -> int:
        return max(1, min(TRIAL_ROWS, SCAN_BYTES // _row_bytes(view)))

    def try_on(self, view: View, table: Table) -> Trial | None:
        """What `bind` needs, or None if the function made no rows of these.

        It tries two rows, and then as many as those show to be safe: each may grow a thousand times.
        """
        rows = min(2, tables.length(table))
        columns, nbytes = self._attempt(view, tables.cut(table, 0, rows))
        safe_rows = min(tables.length(table), SCAN_BYTES * rows // max(1, nbytes))
        if safe_rows > rows:
            rows = safe_rows
            columns, nbytes = self._attempt(view, tables.cut(table, 0, rows))
        if not columns:
            return None
        given = tables.cut(table, 0, rows)
        inputs = {name: column.expr for name, column in view.columns.items() if name in columns}
        return Trial(
            columns=[(name, field.type_name, field.shape) for name, field in tables.schema_of(columns).items()],
            unchanged=[name for name, expr in inputs.items() if calls.same_values(columns[name], expr.evaluate(given))],
            row_bytes=_row_bytes(view) + nbytes // rows,
            warnings=self._check(view, given, _Attempt(columns, nbytes)),
        )

    @abstractmethod
    def _attempt(self, view: View, table: Table) -> _Attempt: ...

    def _check(self, view: View, table: Table, attempt: _Attempt) -> list[str]:
        """Raise, or return warnings, unless the function treats each row by itself."""

        def call(rows: Table) -> Table:
            return self._attempt(view, rows).columns or {}

        return check_rows_are_independent(self.place, call, table, attempt.columns or {})

    def _call(self, view: View) -> tuple[Function, tuple[tuple[str, Expr], ...]]:
        """The first two fields of its op."""
        return Function(self.name, self.fn), tuple((name, column.expr) for name, column in view.columns.items())

    def _outputs(self, view: View, trial: Trial, *, keeps_units: bool) -> tuple[tuple[tuple[str, Slot], ...], View]:
        """The op's outputs, and the view after it. A column that keeps its name stays a target or a key."""
        was_scaled = any(column.all_inverses() for column in view.columns.values())
        made_by = self.place if was_scaled else None
        outputs, columns = [], {}
        for name, type_name, shape in trial.columns:
            field = field_named(type_name, shape)
            slot, old = view.new_slot(name, field), view.columns.get(name)
            outputs.append((name, slot))
            if old is None:
                columns[name] = Column(slot, made_by=made_by)
            elif old.expr.type == field and (keeps_units or name in trial.unchanged):
                columns[name] = replace(old, expr=slot, moments=None)
            else:
                keeps_windows = shape[: old.window_axes] == old.field.shape[: old.window_axes]
                columns[name] = Column(
                    slot,
                    target=old.target,
                    key=old.key,
                    holds_other_labels=old.holds_other_labels,
                    window_axes=old.window_axes if keeps_windows else 0,
                    inverses=(Irreversible(self.place),) if old.inverses else (),
                    made_by=made_by,
                    source=old.source,
                )
        return tuple(outputs), replace(view, columns=columns)


@dataclass(frozen=True)
class FilterStep(FunctionStep):
    kind = "filter"

    def effects(self) -> list[Effect]:
        return [Effect.TRIAL, Effect.REWRITE]

    def _attempt(self, view: View, table: Table) -> _Attempt:
        mask = calls.Filter(*self._call(view), ()).keep(table)
        return _Attempt({"keep": mask}, mask.nbytes)

    def bind(self, view: View, found: Trial) -> Bound:
        return Bound([calls.Filter(*self._call(view), ())], view.with_other_rows())


@dataclass(frozen=True)
class MapStep(FunctionStep):
    kind = "map"

    def effects(self) -> list[Effect]:
        return [Effect.TRIAL, Effect.CALL]

    def _attempt(self, view: View, table: Table) -> _Attempt:
        columns = self._op(view, None).apply(table)
        return _Attempt(columns, tables.nbytes(columns))

    def bind(self, view: View, found: Trial) -> Bound:
        outputs, after = self._outputs(view, found, keeps_units=False)
        targets = tuple(name for name, _ in outputs if view.is_target(name))
        return Bound([self._op(view, outputs, targets)], after)

    def _op(self, view: View, outputs: tuple[tuple[str, Slot], ...] | None, targets: tuple[str, ...] = ()) -> calls.Map:
        return calls.Map(*self._call(view), outputs, targets)


@dataclass(frozen=True)
class FlatMapStep(FunctionStep):
    kind = "flat_map"

    def effects(self) -> list[Effect]:
        return [Effect.TRIAL, Effect.REWRITE]

    def _attempt(self, view: View, table: Table) -> _Attempt:
        first, nbytes = None, 0
        for batch in calls.FlatMap(*self._call(view), None).expand(table):
            first = first or batch
            # By the types alone: this decides where batches end, which the order of a store's rows may rest on.
            nbytes += row_bytes(tables.schema_of(batch)) * tables.length(batch)
        return _Attempt(first, nbytes)

    def _check(self, view: View, table: Table, attempt: _Attempt) -> list[str]:
        if attempt.nbytes > 2 * SCAN_BYTES:
            return []
        op = calls.FlatMap(*self._call(view), None)
        return check_same_rows(self.place, op.expand, table)

    def bind(self, view: View, found: Trial) -> Bound:
        outputs, after = self._outputs(view, found, keeps_units=True)
        rows = max(1, min(_MOST_FLAT_MAP_ROWS, SCAN_BYTES // found.row_bytes))
        return Bound([calls.FlatMap(*self._call(view), outputs, rows)], after)


@dataclass(frozen=True)
class AugmentStep(FunctionStep):
    copies: int
    only: tuple[str, ...] | None = ("train",)
    seed: int = 0
    kind = "augment"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_step_int(self.kind, "copies", self.copies, 1)
        check_step_int(self.kind, "seed", self.seed)
        check_names(self.kind, self.only or ())

    def effects(self) -> list[Effect]:
        return [Effect.TRIAL, Effect.CALL]

    def trial_rows(self, view: View) -> int:
        return 1

    def _attempt(self, view: View, table: Table) -> _Attempt:
        op = calls.Augment(*self._call(view), None, seed=int(self.seed))
        columns = op.make(table, np.zeros(1, np.intp), np.zeros(1, np.intp))
        return _Attempt(columns, tables.nbytes(columns))

    def bind(self, view: View, found: Trial) -> Bound:
        only = view.splits if self.only is None else self.only
        for name in only:
            if name not in view.splits:
                raise StepError(f"augment: only={quoted(name)} is not a split here. {suggest(name, view.splits)}")
        outputs, after = self._outputs(view, found, keeps_units=True)
        return Bound([calls.Augment(*self._call(view), outputs, int(self.copies), only, int(self.seed))], after)


def _row_bytes(view: View) -> int:
    return row_bytes({name: column.field for name, column in view.columns.items()})
