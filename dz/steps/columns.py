"""target, drop, rename and select, which arrange columns and touch no value."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.schema import Array, Field
from dz.errors import StepError, printable, quoted
from dz.steps.arithmetic import Expm1
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_kind, check_names, show
from dz.steps.expressions import FLOAT32, Concatenation
from dz.steps.float_losses import exact_limit
from dz.steps.op import Inverse, Irreversible, check_width, invert
from dz.steps.scaling import Unscale
from dz.steps.selectors import Cols, Stack, no_match, resolve, spelled_out
from dz.steps.view import Column, View

_MAX_NAMES = 1_000_000


@dataclass(frozen=True)
class Target(Step):
    names: tuple[str, ...]
    kind = "target"

    def __post_init__(self) -> None:
        check_names(self.kind, self.names or [None])

    def column_arguments(self) -> list[Cols]:
        return [self.names]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**reserved, **dict.fromkeys(self.names, "target")}

    def bind(self, view: View, found: Findings) -> Bound:
        marked = {name: replace(view.column(name, self.kind), target=True) for name in self.names}
        labels = view.labels | {column.source for column in marked.values() if column.source is not None}
        return Bound([], replace(view.updated(marked), labels=labels))


@dataclass(frozen=True)
class Drop(Step):
    cols: Cols
    kind = "drop"

    def column_arguments(self) -> list[Cols]:
        return [self.cols]

    def bind(self, view: View, found: Findings) -> Bound:
        dropped = set(resolve(self.cols, view, self.kind))
        if len(dropped) == len(view.columns):
            raise StepError("drop: no column would be left. Drop fewer.")
        return Bound([], replace(view, columns={n: c for n, c in view.columns.items() if n not in dropped}))


@dataclass(frozen=True)
class Rename(Step):
    mapping: dict[str, str]
    kind = "rename"

    def __post_init__(self) -> None:
        if not isinstance(self.mapping, dict):
            raise StepArgumentError(f'rename: expected a mapping such as {{"old": "new"}}, found {self.mapping!r}.')
        check_names(self.kind, [*self.mapping, *self.mapping.values()])

    def column_arguments(self) -> list[Cols]:
        return [list(self.mapping)]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        old = {new: name for name, new in self.mapping.items()}
        return {old.get(name, name): mark for name, mark in reserved.items()}

    def bind(self, view: View, found: Findings) -> Bound:
        for name in self.mapping:
            view.column(name, self.kind)
        names = [self.mapping.get(name, name) for name in view.columns]
        (name, count), *_ = Counter(names).most_common(1)
        if count > 1:
            raise StepError(f"rename: two columns would be called {quoted(name)}. Drop or rename the other too.")
        return Bound([], replace(view, columns=dict(zip(names, view.columns.values(), strict=True))))


@dataclass(frozen=True)
class Select(Step):
    fields: dict[str, Cols | Stack]
    kind = "select"
    keeps_other_columns = False

    def __post_init__(self) -> None:
        if not self.fields:
            raise StepArgumentError('select: name at least one field, as in select(x=dz.features(), y="label").')
        check_names(self.kind, self.fields)

    def column_arguments(self) -> list[Cols]:
        return list(self._cols.values())

    @property
    def _cols(self) -> dict[str, Cols]:
        return {field: cols.cols if isinstance(cols, Stack) else cols for field, cols in self.fields.items()}

    def describe(self) -> dict[str, str]:
        return {"step": self.kind, "fields": str(self)[len("select(") : -1]}

    def __str__(self) -> str:
        return printable(f"select({', '.join(f'{name}={show(cols)}' for name, cols in self.fields.items())})")

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        cols = self._cols
        return {old: mark for name, mark in reserved.items() for old in spelled_out(cols.get(name, ()))}

    def bind(self, view: View, found: Findings) -> Bound:
        columns = {}
        for field, cols in self._cols.items():
            names = resolve(cols, view, self.kind)
            self._check_overlap(field, set(names) - set(spelled_out(cols)))
            chosen, step = {name: view.columns[name] for name in names}, f"select({printable(field)}=…)"
            if isinstance(self.fields[field], Stack):
                columns[field] = concatenate(chosen, _common_dtype(chosen, step), step)[1]
            elif isinstance(cols, str):
                columns[field] = chosen[cols]
            else:
                columns[field] = concatenate(chosen, FLOAT32, step)[1]
        return Bound([], replace(view, columns=columns, retired={**view.retired, **view.columns}))

    def _check_overlap(self, field: str, matched: set[str]) -> None:
        for other, cols in self._cols.items():
            for name in spelled_out(cols):
                if other != field and name in matched:
                    raise StepError(
                        f"select: the selector of field {quoted(field)} matches column {quoted(name)}, which is also "
                        f"in field {quoted(other)}: a label would be fed to the model. Mark it with "
                        f".target({quoted(name)}), subtract it with - {quoted(name)}, or list it by name to keep it."
                    )


def _common_dtype(columns: Mapping[str, Column], step: str) -> np.dtype[Any]:
    """Columns that are not numbers are left for `join` to refuse."""
    dtypes = {column.expr.type.dtype: name for name, column in columns.items() if column.kind in "biuf"}
    common = np.result_type(np.bool_, *dtypes)
    if common.kind == "f" and all(dtype.kind != "f" for dtype in dtypes):
        raise StepError(
            f"{step}: column {quoted(dtypes[np.dtype(np.uint64)])} is uint64 and others are signed, and no type holds "
            'both exactly. Cast it to "int64" first.'
        )
    return common


def concatenate(columns: Mapping[str, Column], dtype: np.dtype[Any], step: str) -> tuple[Concatenation, Column]:
    """Columns side by side on the last axis."""
    if not columns:
        raise no_match(step)
    first = next(iter(columns))
    *first_axes, _ = _joined_shape(columns[first])
    width = 0
    names: list[str] = []
    cardinalities: list[int] = []
    scaled: list[tuple[int, int, tuple[Inverse, ...]]] = []
    for name, column in columns.items():
        check_kind(step, name, column, "biuf")
        _check_codes_fit(step, name, column, dtype)
        *own_axes, own_width = _joined_shape(column)
        if own_axes != first_axes:
            raise StepError(
                f"{step}: column {quoted(name)} has rows of shape {column.expr.type.shape} and {quoted(first)} of "
                f"{columns[first].expr.type.shape}, which do not join on the last axis. Give each a field of its own."
            )
        if width + own_width <= _MAX_NAMES:
            names += [name] if column.is_scalar else column.names or [f"{name}[{at}]" for at in range(own_width)]
            if sizes := column.cardinalities:
                cardinalities += sizes if len(sizes) == own_width else sizes * own_width
        if column.inverses and all(isinstance(inverse, Unscale | Expm1 | Unjoin) for inverse in column.inverses):
            scaled.append((width, width + own_width, column.inverses))
        width += own_width
    expr = Concatenation(tuple(column.expr for column in columns.values()), Field(dtype, (*first_axes, width)))
    is_target = any(column.target for column in columns.values())
    inverse: Inverse = Unjoin(width, tuple(scaled))
    # To give back a label in units that a function has hidden would look like an answer.
    hidden = [column.hidden_by for column in columns.values() if column.hidden_by]
    if hidden and (is_target or len(hidden) == len(columns)):
        inverse = Irreversible(hidden[0])
    holds_codes = dtype.kind in "iu" and len(cardinalities) == width > 0
    return expr, Column(
        expr,
        names=names if width <= _MAX_NAMES else None,
        role="code" if holds_codes else "value",
        largest_code=max(cardinalities) - 1 if holds_codes else None,
        part_cardinalities=cardinalities if holds_codes else None,
        target=is_target,
        holds_other_labels=any(column.holds_other_labels for column in columns.values()),
        window_axes=min(column.window_axes for column in columns.values()),
        inverses=(inverse,),
    )


def _joined_shape(column: Column) -> tuple[int, ...]:
    shape = column.expr.type.shape
    return (*shape, 1) if column.is_scalar else shape


def _check_codes_fit(step: str, name: str, column: Column, dtype: np.dtype[Any]) -> None:
    if dtype.kind == "f" and (column.largest_code or 0) > exact_limit(dtype):
        raise StepError(
            f"{step}: column {quoted(name)} holds codes up to {column.largest_code:,}, and {dtype} would change those "
            f"above {exact_limit(dtype):,}. Give it a field of its own, or join codes with dz.stack, which keeps their "
            "type: select(x=dz.features() - dz.codes(), ids=dz.stack(dz.codes()))."
        )


@dataclass(frozen=True)
class Unjoin(Inverse, kind="unjoin", stored="width parts"):
    """Undoes the scaling of each part of a joined field. Codes and one-hots stay, since the result is numbers."""

    width: int
    parts: tuple[tuple[int, int, tuple[Inverse, ...]], ...]  # Each with its first index and its end.

    def apply(self, values: Array, name: str) -> Array:
        check_width(values, self.width, name)
        out = values.astype(np.float64)
        for start, stop, inverses in self.parts:
            out[..., start:stop] = invert(inverses, out[..., start:stop], name)
        return out
