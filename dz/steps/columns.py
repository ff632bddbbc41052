"""target, drop, rename and select, which arrange columns and touch no value."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.schema import Field, Json
from dz.errors import StepError, printable, quoted
from dz.steps.base import Bound, Step, StepArgumentError, check_kind, show
from dz.steps.expand import FLOAT32, Join
from dz.steps.inverse import Undo, Unjoin, Unscale
from dz.steps.selectors import Cols, resolve, spelled_out
from dz.steps.view import Column, View

_MAX_NAMES = 1_000_000


def check_names(step: str, names: Any) -> None:
    for name in names:
        if not isinstance(name, str) or "\0" in name:
            raise StepArgumentError(f"{step}: a column's name must be text with no NUL in it, not {name!r}.")


@dataclass(frozen=True)
class Target(Step):
    names: tuple[str, ...]
    kind = "target"

    def __post_init__(self) -> None:
        check_names(self.kind, self.names or [None])

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**reserved, **dict.fromkeys(self.names, "target")}

    def bind(self, view: View, found: Json) -> Bound:
        marked = {name: replace(view.column(name, self.kind), target=True) for name in self.names}
        labels = view.labels | {column.source for column in marked.values() if column.source is not None}
        return Bound([], replace(view.updated(marked), labels=labels))


@dataclass(frozen=True)
class Drop(Step):
    cols: Cols
    kind = "drop"

    def bind(self, view: View, found: Json) -> Bound:
        dropped = set(resolve(self.cols, view, self.kind))
        if len(dropped) == len(view.columns):
            raise StepError("drop: no column would be left. Drop fewer.")
        return Bound([], replace(view, columns={n: c for n, c in view.columns.items() if n not in dropped}))


@dataclass(frozen=True)
class Rename(Step):
    mapping: dict[str, str]
    kind = "rename"

    def __post_init__(self) -> None:
        check_names(self.kind, [*self.mapping, *self.mapping.values()])

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        old = {new: name for name, new in self.mapping.items()}
        return {old.get(name, name): mark for name, mark in reserved.items()}

    def bind(self, view: View, found: Json) -> Bound:
        for name in self.mapping:
            view.column(name, self.kind)
        names = [self.mapping.get(name, name) for name in view.columns]
        (name, count), *_ = Counter(names).most_common(1)
        if count > 1:
            raise StepError(f"rename: two columns would be called {quoted(name)}. Drop or rename the other too.")
        return Bound([], replace(view, columns=dict(zip(names, view.columns.values(), strict=True))))


@dataclass(frozen=True)
class Select(Step):
    fields: dict[str, Cols]
    kind = "select"

    def __post_init__(self) -> None:
        if not self.fields:
            raise StepArgumentError('select: name at least one field, as in select(x=dz.features(), y="label").')
        check_names(self.kind, self.fields)

    def describe(self) -> Json:
        return {"step": self.kind, "fields": str(self)[len("select(") : -1]}

    def __str__(self) -> str:
        return printable(f"select({', '.join(f'{name}={show(cols)}' for name, cols in self.fields.items())})")

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {old: mark for name, mark in reserved.items() for old in spelled_out(self.fields.get(name, ()))}

    def bind(self, view: View, found: Json) -> Bound:
        columns = {}
        for field, cols in self.fields.items():
            names = resolve(cols, view, self.kind)
            self._check_overlap(field, set(names) - set(spelled_out(cols)))
            if isinstance(cols, str):
                columns[field] = view.columns[cols]
            else:
                columns[field] = join({n: view.columns[n] for n in names}, FLOAT32, f"select({printable(field)}=…)")[1]
        return Bound([], replace(view, columns=columns, retired={**view.retired, **view.columns}))

    def _check_overlap(self, field: str, matched: set[str]) -> None:
        for other, cols in self.fields.items():
            for name in spelled_out(cols):
                if other != field and name in matched:
                    raise StepError(
                        f"select: the selector of field {quoted(field)} matches column {quoted(name)}, which is also "
                        f"in field {quoted(other)}: a label would be fed to the model. Mark it with "
                        f".target({quoted(name)}), subtract it with - {quoted(name)}, or list it by name to keep it."
                    )


def join(columns: Mapping[str, Column], dtype: np.dtype[Any], step: str) -> tuple[Join, Column]:
    """Columns side by side on the last axis."""
    if not columns:
        raise StepError(f"{step}: no column matches. Selectors leave out targets and `by` keys; give those by name.")
    first, lead, width = "", None, 0
    names: list[str] = []
    undos: list[tuple[int, int, tuple[Undo, ...]]] = []
    for name, column in columns.items():
        check_kind(step, name, column, "biuf")
        shape = column.expr.type.shape
        scalar = len(shape) == column.window_axes
        *own_lead, own_width = (*shape, 1) if scalar else shape
        if lead is None:
            first, lead = name, own_lead
        if own_lead != lead:
            raise StepError(
                f"{step}: column {quoted(name)} has rows of shape {shape} and {quoted(first)} of "
                f"{columns[first].expr.type.shape}, which do not join on the last axis. Give each a field of its own."
            )
        if width + own_width <= _MAX_NAMES:
            names += [name] if scalar else column.names or [f"{name}[{index}]" for index in range(own_width)]
        if column.undo and all(isinstance(undo, Unscale | Unjoin) for undo in column.undo):
            undos.append((width, width + own_width, column.undo))
        width += own_width
    expr = Join(tuple(column.expr for column in columns.values()), Field(dtype, (*(lead or ()), width)))
    return expr, Column(
        expr,
        names=names if width <= _MAX_NAMES else None,
        target=any(column.target for column in columns.values()),
        window_axes=min(column.window_axes for column in columns.values()),
        undo=(Unjoin(width, tuple(undos)),),
    )
