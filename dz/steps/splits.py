"""What all splits share, and split_at and split_by, which divide the rows by the values of a column."""

import numbers
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.arrays import Values
from dz.core.column_types import type_of
from dz.core.parsing import parse_time
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, listed, quoted
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_names, key_slot
from dz.steps.expressions import Slot
from dz.steps.op import Effect, Op
from dz.steps.ordering import sortable
from dz.steps.selectors import Cols
from dz.steps.statistics import Statistic, place
from dz.steps.values import require_present
from dz.steps.view import View

MAX_SPLITS = 100


def check_split_names(step: str, given: Any, example: str) -> None:
    if not isinstance(given, dict) or not given or not all(isinstance(name, str) and name for name in given):
        raise StepArgumentError(f"{step}: expected a mapping by the splits' names, such as {example}.")


def split_numbers(values: Array, bounds: Sequence[object]) -> Array:
    """For each value: how many of the `bounds`, at which the later splits begin, it has reached."""
    count = np.zeros(len(values), np.min_scalar_type(len(bounds)))
    for bound in bounds:
        count += values >= bound
    return count


class AssignOp(Op):
    """Gives each row to one of the splits `names`."""

    serves = False
    names: tuple[str, ...]

    @abstractmethod
    def assign(self, table: Table) -> Array:
        """An index into `names` for each row."""

    def check_later_steps(self, steps: Sequence[Step]) -> None:
        """Raise if the steps that follow need a split which there is not."""


class SplitStep(Step):
    """A step that divides the rows into splits."""


@dataclass(frozen=True)
class SplitAt(SplitStep):
    column: str
    starts: dict[str, Any]
    kind = "split_at"

    def __post_init__(self) -> None:
        check_names(self.kind, [self.column])
        check_split_names(self.kind, self.starts, '{"val": "2026-01-12"}')
        if "train" in self.starts:
            raise StepArgumentError('split_at: "train" is the rows before the first start. Give only later splits.')

    def effects(self) -> list[Effect]:
        return [Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [self.column]

    def bind(self, view: View, found: Findings) -> Bound:
        if view.column(self.column, self.kind).field.is_text:
            name = quoted(self.column)
            raise StepError(
                f"split_at: column {name} is text. If it holds dates, as a folder's name gives them, put "
                f'.cast({name}, "datetime") first; if numbers, .cast({name}, "int64").'
            )
        by = key_slot(view, self.kind, self.column, "iufM")
        starts = sorted((self._start(value, by), name) for name, value in self.starts.items())
        names = ("train", *(name for _, name in starts))
        bounds = tuple(str(start) if isinstance(start, np.datetime64) else start for start, _ in starts)
        return Bound([SplitAtOp(names, bounds, by, self.column)], replace(view.with_other_rows(), splits=names))

    def _start(self, value: Any, by: Slot) -> Any:
        try:
            if by.field.dtype.kind == "M":
                start: Any = parse_time(value)
            else:
                start = int(value) if isinstance(value, numbers.Integral) else float(value)
            if not np.isnan(start):
                return start
        except (TypeError, ValueError):
            pass
        expected = 'a time such as "2026-01-12"' if by.field.dtype.kind == "M" else "a number"
        raise StepArgumentError(
            f"split_at: column {quoted(self.column)} is {by.field}, so a start is {expected}, not {value!r}."
        )


@dataclass(frozen=True)
class SplitAtOp(AssignOp, kind="split_at", stored="names starts by column"):
    """By how many of `starts` the slot `by` has reached."""

    names: tuple[str, ...]
    starts: tuple[float | str, ...]  # Times are ISO text in UTC.
    by: Slot
    column: str

    def reads(self) -> Iterable[str]:
        return [self.by.name]

    def assign(self, table: Table) -> Array:
        values = plain(table[self.by.name])
        require_present(values, "split_at", self.column)
        starts = [np.datetime64(start) if isinstance(start, str) else start for start in self.starts]
        return split_numbers(values, starts)

    def when_empty(self) -> str:
        return "Choose starts within the column's values."


@dataclass(frozen=True)
class SplitNames(Statistic):
    """The distinct values of a text column, if they are few enough to be the names of splits."""

    result_type = list[str]

    def summarise(self, values: Values) -> set[str]:
        _, first_rows = np.unique(sortable(values), return_index=True)
        return self.merge(set(), set(plain(values.take(first_rows, 0)).tolist()) - {""})

    def merge(self, a: set[str], b: set[str]) -> set[str]:
        if len(a | b) > MAX_SPLITS:
            raise StepError(
                f"{self.place} has more than {MAX_SPLITS} distinct values, and each would be a split. To keep the "
                "rows of each value together in a few splits, use split with by=."
            )
        return a | b

    def finalise(self, summary: set[str]) -> list[str]:
        return sorted(summary, key=lambda name: (name != "train", name))


@dataclass(frozen=True)
class SplitBy(SplitStep):
    column: str
    kind = "split_by"

    def __post_init__(self) -> None:
        check_names(self.kind, [self.column])

    def effects(self) -> list[Effect]:
        return [Effect.FIT, Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [self.column]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {self.column: "key", **reserved}

    def statistics(self, view: View) -> dict[str, Statistic]:
        return {self.column: SplitNames(self._slot(view), place(self.kind, self.column))}

    def bind(self, view: View, found: Findings) -> Bound:
        others = {name: column for name, column in view.with_other_rows().columns.items() if name != self.column}
        if not others:
            raise StepError(f"split_by: it drops {quoted(self.column)}, and no other column would be left.")
        # If every value is missing, the op says so for the first row.
        op = SplitByOp(tuple(found[self.column]) or ("train",), self._slot(view), self.column)
        # A sample may hold no row of `train`, though later steps name it.
        return Bound([op], replace(view, columns=others, splits=tuple(dict.fromkeys(["train", *op.names]))))

    def _slot(self, view: View) -> Slot:
        column = view.column(self.column, self.kind)
        if not column.field.is_text:
            raise StepError(
                f"split_by: column {quoted(self.column)} is {column.expr.type}, but the names of splits are text, "
                'such as "train" and "val". Make those with map, or use split_at for ranges of values.'
            )
        return key_slot(view, self.kind, self.column, "O")


@dataclass(frozen=True)
class SplitByOp(AssignOp, kind="split_by", stored="names by column", since_format=2):
    """The text in the slot `by` is the split's name."""

    names: tuple[str, ...]
    by: Slot
    column: str

    def reads(self) -> Iterable[str]:
        return [self.by.name]

    def assign(self, table: Table) -> Array:
        values = table[self.by.name]
        require_present(values, "split_by", self.column)
        splits = type_of(values).map_values(values, self._positions)
        if (splits < 0).any():
            row = int(splits.argmin())
            raise BadRowError(
                f"split_by: column {quoted(self.column)} holds {quoted(plain(values)[row])}, but the store has the "
                f'splits {listed(self.names)}, and an append adds none. Build it again with mode="overwrite".',
                row,
                hint={"mode": "overwrite"},
            )
        return splits

    def _positions(self, names: Array) -> Array:
        positions = {name: position for position, name in enumerate(self.names)}
        return np.array([positions.get(name, -1) for name in names.tolist()], np.int8)

    def check_later_steps(self, steps: Sequence[Step]) -> None:
        if "train" in self.names:
            return
        for step in steps:
            if step.fitted or "train" in (getattr(step, "only", None) or ()):
                raise StepError(
                    f'{step.kind} works on the split "train", but the column {quoted(self.column)} of split_by holds '
                    f'only {listed(self.names)}. Make it say "train" for the training rows first, with map.'
                )
