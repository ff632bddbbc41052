"""A step as the user declared it, and how it becomes ops."""

import dataclasses
import operator
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from dz.core.schema import Json
from dz.errors import StepError, printable, quoted
from dz.steps.kernels import Kernel
from dz.steps.ops import Op
from dz.steps.selectors import Cols, Selector, resolve
from dz.steps.statistics import Statistic
from dz.steps.view import Column, View


class StepArgumentError(StepError, ValueError):
    """A step was given an argument that cannot work."""


class Bound(NamedTuple):
    ops: list[Op]
    view: View


@dataclass(frozen=True)
class Step(ABC):
    """A build measures its `statistics`, or tries its function on the first rows, and hands the result to `bind`."""

    kind: ClassVar[str]

    @property
    def fitted(self) -> bool:
        """Whether it learns from the rows."""
        return False

    def statistics(self, view: View) -> dict[str, Statistic]:
        """What must be measured on the fitted split, by column."""
        return {}

    @abstractmethod
    def bind(self, view: View, found: Json) -> Bound: ...

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        """From the names that become a "target" or a "key" after this step, those names as they are before it."""
        return reserved

    def arguments(self) -> dict[str, Any]:
        """The arguments that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: v for field, v in values if not (type(v) is type(field.default) and v == field.default)}

    def describe(self) -> Json:
        """Equal for two steps exactly if they do the same. It is stored, and compared with by later releases."""
        return {"step": self.kind, **{name: show(value) for name, value in self.arguments().items()}}

    def __str__(self) -> str:
        return printable(f"{self.kind}({', '.join(f'{name}={show(v)}' for name, v in self.arguments().items())})")


def show(value: Any) -> str:
    """An argument as Python."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(map(show, value))}]"
    return repr(value) if isinstance(value, str | Selector) else str(value)


def whole_number(step: str, name: str, value: Any, least: int | None = None) -> int:
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None or (least is not None and number < least):
        bound = "" if least is None else f" of {least} or more"
        raise StepArgumentError(f"{step}: {name} must be a whole number{bound}, not {value!r}.")
    return number


def check_choice(step: str, name: str, value: Any, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise StepArgumentError(f"{step}: {name} must be one of {', '.join(map(quoted, choices))}, not {value!r}.")


def check_kind(step: str, name: str, column: Column, kinds: str) -> None:
    """Refuse a column whose dtype is of none of NumPy's `kinds`."""
    if column.kind not in kinds:
        ways = {"O": "one_hot, encode or hash_encode", "M": "time_features"}
        way = f"Leave it out, or convert it first with {ways.get(column.kind, 'cast or map')}."
        raise StepError(f"{step}: column {quoted(name)} is {column.expr.type}, which {step} does not take. {way}")


@dataclass(frozen=True)
class ColumnStep(Step):
    """A step that replaces each of `cols` by the result of a kernel."""

    cols: Cols
    kinds: ClassVar[str] = "biuf"

    def columns(self, view: View) -> dict[str, Column]:
        chosen = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        for name, column in chosen.items():
            check_kind(self.kind, name, column, self.kinds)
        return chosen

    def statistics(self, view: View) -> dict[str, Statistic]:
        wanted = {name: self.statistic(name, column) for name, column in self.columns(view).items()}
        return {name: statistic for name, statistic in wanted.items() if statistic}

    def statistic(self, name: str, column: Column) -> Statistic | None:
        return None

    @abstractmethod
    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        """The kernel, and what the column becomes. The column's `moments` are kept only if they are set anew."""

    def bind(self, view: View, found: Json) -> Bound:
        ops: list[Op] = []
        changed = {}
        for name, column in self.columns(view).items():
            kernel, result = self.convert(view, name, column, found.get(name))
            ops.append(kernel)
            changed[name] = replace(result, moments=None) if result.moments is column.moments else result
        return Bound(ops, view.updated(changed))
