"""A step as the user declared it, and how it becomes ops."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, TypeAlias

from dz.core.arguments import check_int
from dz.errors import ArgumentError, StepError, printable, quoted
from dz.steps.codec import Functions
from dz.steps.expressions import Slot
from dz.steps.items import Items
from dz.steps.op import ColumnOp, Effect, Op
from dz.steps.selectors import Cols, Selector, resolve
from dz.steps.statistics import Statistic
from dz.steps.view import Column, View

# What a build found out for a step: the result of each of its `statistics` by column, or its function's `Trial`.
Findings: TypeAlias = Any

_CONVERTERS = {"O": "one_hot, encode or hash_encode", "M": "time_features", "L": "pad or map", "S": "map", "C": "map"}


class StepArgumentError(StepError, ArgumentError):
    """A step was given an argument that cannot work."""


class Bound(NamedTuple):
    """A step once it knows its columns: its ops, and the columns after it."""

    ops: list[Op]
    view: View


@dataclass(frozen=True)
class Step(ABC):
    """A step as the user wrote it.

    A build measures its `statistics`, or tries its function on the first rows, and hands the result to `bind`.
    """

    kind: ClassVar[str]
    keeps_other_columns: ClassVar[bool] = True  # Whether the columns that it does not name are still there after it.

    @property
    def fitted(self) -> bool:
        """Whether it learns from the rows."""
        return False

    def effects(self) -> list[Effect]:
        """What it asks of a build, in order."""
        return [Effect.FIT] if self.fitted else []

    def column_arguments(self) -> list[Cols]:
        """Its arguments that name or select columns."""
        return []

    def functions(self) -> Functions:
        """The user's functions that it calls, by name."""
        return {}

    def loaded(self) -> "Step":
        """The step with any input of its own read. Every run calls this first."""
        return self

    def statistics(self, view: View) -> dict[str, Statistic]:
        """What must be measured on the fitted split, by column."""
        return {}

    def fit_warnings(self, found: Findings) -> list[str]:
        """What the user should know of the results of its statistics. A fit on a sample keeps them to itself."""
        return []

    @abstractmethod
    def bind(self, view: View, found: Findings) -> Bound: ...

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        """From the names that become a "target" or a "key" after this step, those names as they are before it."""
        return reserved

    def arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if not _same(value, field.default)}

    def describe(self) -> dict[str, str]:
        """Equal for two steps exactly if they do the same. It is stored, and compared with by later releases."""
        return {"step": self.kind, **{name: show(value) for name, value in self.arguments().items()}}

    def __str__(self) -> str:
        return printable(f"{self.kind}({', '.join(f'{name}={show(v)}' for name, v in self.arguments().items())})")


def show(value: Any) -> str:
    """An argument as Python."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(show, value))}]"
    return repr(value) if isinstance(value, str | Selector) else str(value)


def _same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def check_step_int(step: str, name: str, value: Any, least: int | None = None) -> int:
    try:
        return check_int(value, name, least)
    except ArgumentError as error:
        raise StepArgumentError(f"{step}: {error}") from None


def check_names(step: str, names: Iterable[Any]) -> None:
    for name in names:
        if not isinstance(name, str) or "\0" in name:
            raise StepArgumentError(f"{step}: a column's name must be text with no NUL in it, not {name!r}.")


def check_choice(step: str, name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise StepArgumentError(f"{step}: {name} must be one of {', '.join(map(quoted, choices))}, not {value!r}.")


def check_kind(step: str, name: str, column: Column, kinds: str) -> None:
    """Refuse a column whose dtype is of none of NumPy's `kinds`."""
    if column.kind not in kinds:
        converters = _CONVERTERS.get(column.kind, "cast or map")
        raise StepError(
            f"{step}: column {quoted(name)} is {column.expr.type}, which {step} does not take. Leave it out, or "
            f"convert it first with {converters}."
        )


def key_slot(view: View, step: str, name: str, kinds: str) -> Slot:
    """The slot of a column that rows are split, grouped or sorted by."""
    column = view.column(name, step)
    check_kind(step, name, column, kinds)
    if not isinstance(column.expr, Slot) or column.expr.field.shape:
        raise StepError(
            f"{step}: column {quoted(name)} is {column.expr.type}, but a key is one value a row. Use another column, "
            f"such as a copy that map makes of this one, or put {step} ahead of the step that expands it."
        )
    return column.expr


def _as_items(column: Column) -> Column:
    return replace(column, expr=Items(column.expr)) if column.kind == "L" else column


@dataclass(frozen=True)
class ColumnStep(Step):
    """A step that replaces each of `cols` by the result of a `ColumnOp`."""

    cols: Cols
    kinds: ClassVar[str] = "biuf"  # NumPy's letters for the dtypes that it takes.
    takes_lists: ClassVar[bool] = False  # Whether it takes lists of those too, item by item.

    def column_arguments(self) -> list[Cols]:
        return [self.cols]

    def columns(self, view: View) -> dict[str, Column]:
        chosen = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        for name, column in chosen.items():
            check_kind(self.kind, name, _as_items(column) if self.takes_lists else column, self.kinds)
        return chosen

    def statistics(self, view: View) -> dict[str, Statistic]:
        wanted = {name: self.statistic(name, _as_items(column)) for name, column in self.columns(view).items()}
        return {name: statistic for name, statistic in wanted.items() if statistic}

    def statistic(self, name: str, column: Column) -> Statistic | None:
        return None

    @abstractmethod
    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        """The op, and what the column becomes. The column's `moments` are kept only if they are set anew."""

    def bind(self, view: View, found: Findings) -> Bound:
        ops: list[Op] = []
        changed = {}
        for name, column in self.columns(view).items():
            op, result = self.convert(view, name, column, found.get(name))
            ops.append(op)
            changed[name] = replace(result, moments=None) if result.moments is column.moments else result
        return Bound(ops, view.updated(changed))
