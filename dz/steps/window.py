"""window, which makes a row of every few neighbouring rows of a series."""

import datetime
import math
import numbers
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.rows import HIDDEN
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import StepError, listed, quoted, warn
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_names, check_step_int, key_slot
from dz.steps.codec import Serializable
from dz.steps.expand import Slot
from dz.steps.op import Effect, RowMapping
from dz.steps.scaling import Unscale
from dz.steps.selectors import Cols, resolve
from dz.steps.values import ranks, require_present, sort_order
from dz.steps.view import Column, View

_DURATION = re.compile(r"\s*(\d+\.?\d*)?\s*([a-z]+?)s?\s*", re.IGNORECASE)
_SECONDS = {"w week": 604800, "d day": 86400, "h hr hour": 3600, "m min minute": 60, "s sec second": 1}
_NANOSECONDS: dict[str, float] = {
    name: seconds * 10**9 for names, seconds in _SECONDS.items() for name in names.split()
}
_SMALL_UNITS = {"ms": 10**6, "us": 10**3, "ns": 1}


@dataclass(frozen=True)
class Window(Step):
    cols: Cols
    size: int
    stride: int = 1
    by: tuple[str, ...] = ()
    order: str | None = None
    max_gap: Any = None
    target: str | None = None
    horizon: int = 1
    kind = "window"

    def __post_init__(self) -> None:
        for name, least in (("size", 1), ("stride", 1), ("horizon", 0)):
            check_step_int(self.kind, name, getattr(self, name), least)
        for name in ("order", "target"):
            if not isinstance(value := getattr(self, name), str | None):
                raise StepArgumentError(f"window: {name} must be one column's name, not {value!r}.")
        check_names(self.kind, self.by)
        if self.max_gap is not None and self.order is None:
            raise StepArgumentError("window: max_gap is a step in the order column, so it needs order= too.")

    def effects(self) -> list[Effect]:
        return [Effect.MAP_ROWS]

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.by, [name for name in (self.order, self.target) if name is not None]]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**dict.fromkeys(self.by, "key"), **reserved}

    def bind(self, view: View, found: Findings) -> Bound:
        by = tuple(key_slot(view, self.kind, name, "biufOMm") for name in self.by)
        order = None if self.order is None else key_slot(view, self.kind, self.order, "iufOMm")
        windowed, size = self._windowed_columns(view), int(self.size)
        gathers = {name: Gather(name, Slot(name, field), size - 1, False) for name, field in HIDDEN.items()}

        def gathered(column: Column, offset: int, *, whole: bool) -> Column:
            new_axes = (size,) if whole else ()
            suffix = f"\0{view.serial}" + ("all" if whole else f"at{offset}")

            def gather_slot(slot: Slot) -> Slot:
                target = Slot(slot.name + suffix, Field(slot.field.dtype, (*new_axes, *slot.field.shape)))
                gathers[target.name] = Gather(slot.name, target, offset, whole)
                return target

            expr = column.expr.rebased(gather_slot, new_axes)
            return replace(column, expr=expr, window_axes=column.window_axes + len(new_axes), moments=None)

        columns = {}
        for name, column in view.columns.items():
            column = replace(column, key=column.key or name in self.by)
            whole = name in windowed
            columns[name] = gathered(column, 0 if whole else size - 1, whole=whole)
        span, labels, label_slot = size, view.labels, None
        if self.target is not None:
            if "target" in columns and (self.target != "target" or "target" in windowed):
                raise StepError('window: there is a column "target" already, which it would replace. Rename it first.')
            span += int(self.horizon)
            label = view.column(self.target, self.kind)
            columns["target"] = replace(gathered(label, span - 1, whole=False), target=True, key=False)
            label_slot = next(label.expr.leaves()).name
            if label.source is not None:
                labels |= {label.source}
        key_names, max_gap = (*self.by, self.order), self._max_gap(view)
        op = WindowOp(by, order, size, span, int(self.stride), max_gap, (*gathers.values(),), key_names, label_slot)
        return Bound([op], replace(view, columns=columns, labels=labels))

    def _windowed_columns(self, view: View) -> set[str]:
        chosen = set(resolve(self.cols, view, self.kind))
        if not chosen:
            raise StepError("window: no column matches. Selectors leave out targets and `by` keys; give those by name.")
        if keys := chosen & set(self.by):
            raise StepError(
                f"window: {listed(keys)} is the group, which is the same all through a window. Leave it out."
            )
        return chosen

    def _max_gap(self, view: View) -> float | None:
        """`max_gap` in the units of the order column."""
        if self.max_gap is None or self.order is None:
            return None
        column = view.columns[self.order]
        where = f"window: the order column {quoted(self.order)}"
        if any(isinstance(inverse, Unscale) for inverse in column.inverses):
            raise StepError(
                f"{where} has been scaled, so max_gap no longer means what it says. Leave it out of the scaling, as in "
                f"dz.numeric() - {quoted(self.order)}."
            )
        is_number = isinstance(self.max_gap, numbers.Real) and not isinstance(self.max_gap, np.timedelta64)
        gap: float = math.nan
        if column.kind in "mM":
            unit = np.timedelta64(*reversed(np.datetime_data(column.expr.type.dtype)))
            gap = _nanoseconds(self.max_gap) / int(unit.astype("m8[ns]").astype(np.int64))
        elif column.kind != "O" and is_number:
            gap = float(self.max_gap)
        if not gap >= 0:
            expected = 'a duration such as "1h"' if column.kind in "mM" else "a number, on an order of numbers or times"
            raise StepArgumentError(
                f"{where} is {column.expr.type}, so max_gap must be {expected}, not {self.max_gap!r}."
            )
        return gap


def _nanoseconds(duration: Any) -> float:
    """NaN for what is no duration."""
    if isinstance(duration, datetime.timedelta):
        duration = duration.to_timedelta64() if hasattr(duration, "to_timedelta64") else np.timedelta64(duration)
    if isinstance(duration, np.timedelta64):
        return int(duration.astype("m8[ns]").astype(np.int64))
    found = _DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if not found or found[2] == "M":
        return math.nan
    unit = _SMALL_UNITS.get(duration.strip()[-2:].lower()) if len(found[2]) == 1 else None
    return float(found[1] or 1) * (unit or _NANOSECONDS.get(found[2].lower(), math.nan))


@dataclass(frozen=True)
class Gather(Serializable, kind="gather", stored="source target offset whole"):
    """One slot of a window: the row at `offset` from the window's start, or with `whole` all the window's rows."""

    source: str
    target: Slot
    offset: int
    whole: bool


@dataclass(frozen=True)
class WindowOp(RowMapping, kind="window", stored="by order size span stride max_gap gathers columns"):
    """Turns sorted rows into windows. A segment ends with its group, or at a step in `order` above `max_gap`."""

    by: tuple[Slot, ...]
    order: Slot | None
    size: int
    span: int  # Rows from a window's first to its target, both included.
    stride: int
    max_gap: float | None  # In the units of `order`'s values.
    gathers: tuple[Gather, ...]
    columns: tuple[str | None, ...] = ()  # The names of `keys`, for messages.
    label: str | None = None  # The target's slot. A stored op shows it only by a gather beyond the window.

    @property
    def keys(self) -> list[str]:
        return [slot.name for slot in (*self.by, self.order) if slot]

    @property
    def label_source(self) -> str | None:
        return self.label or next((gather.source for gather in self.gathers if gather.offset >= self.size), None)

    def reads(self) -> Iterable[str]:
        return dict.fromkeys([*self.keys, *(gather.source for gather in self.gathers)])

    def writes(self) -> Schema:
        return {gather.target.name: gather.target.field for gather in self.gathers}

    def run(self, table: Table) -> Iterator[Table]:
        rows = tables.length(table)
        self.check_keys(table)
        if self.keys:
            table = tables.take(table, sort_order([table[key] for key in self.keys]))
        starts = np.flatnonzero(self.starts(self.new_segments(table, rows))[:rows])
        group_of_row = np.cumsum([0, *self.new_groups(table, rows)])
        groups, served = int(group_of_row[-1]) + 1, len(np.unique(group_of_row[starts]))
        if rows and served < groups:
            too_few = f"window: a window needs {self.span:,} rows, and the input has {rows:,}. Pass more of the series."
            warn(too_few if rows < self.span else self.left_out_message(groups - served, groups))
        yield self.gather(table, starts, self.writes())

    def restricted(self, slots: Collection[str]) -> Self:
        return replace(self, gathers=tuple(gather for gather in self.gathers if gather.target.name in slots))

    def for_reader(self, slots: Collection[str]) -> Self:
        return replace(self.restricted(slots), by=(), order=None, max_gap=None, label=None)

    def for_available_slots(self, absent: Container[str], *, future: bool) -> Self:
        gathers = tuple(
            gather for gather in self.gathers if gather.source not in absent and (future or gather.offset < self.size)
        )
        keeps_target = len(gathers) == len(self.gathers) or any(gather.offset >= self.size for gather in gathers)
        return replace(self, gathers=gathers, span=self.span if keeps_target else self.size, label=None)

    def expanded_slots(self) -> set[str]:
        return {gather.target.name for gather in self.gathers if gather.whole}

    def check_stored(self) -> None:
        lengths = [self.size, self.span, *(gather.offset + 1 for gather in self.gathers)]
        if not all(type(length) is int and 0 < length <= self.span < 2**31 for length in lengths):
            raise ValueError("a window does not lie within its span")

    def check_keys(self, table: Table) -> None:
        for slot, column in zip(self.keys, self.columns, strict=False):
            require_present(table[slot], "window", str(column))

    def sources(self, slots: Iterable[str]) -> list[str]:
        wanted = set(slots)
        return list(dict.fromkeys(gather.source for gather in self.gathers if gather.target.name in wanted))

    def gather(self, table: Table, starts: Array, slots: Iterable[str]) -> Table:
        wanted, gathered = set(slots), Table()
        for gather in self.gathers:
            if gather.target.name not in wanted:
                continue
            values = table[gather.source]
            if gather.whole:
                gathered[gather.target.name] = type_of(values).map_rows(values, partial(self._windows, starts))
            else:
                gathered[gather.target.name] = values[starts + gather.offset]
        return gathered

    def _windows(self, starts: Array, values: Array) -> Array:
        if not len(starts):
            return np.empty((0, self.size, *values.shape[1:]), values.dtype)
        shape = (len(values) - self.size + 1, self.size, *values.shape[1:])
        return np.lib.stride_tricks.as_strided(values, shape, (values.strides[0], *values.strides))[starts]

    def new_groups(self, table: Table, rows: int) -> Array:
        changed = np.zeros(max(0, rows - 1), bool)
        for slot in self.by:
            values = ranks(table[slot.name])
            changed |= values[1:] != values[:-1]
        return changed

    def new_segments(self, table: Table, rows: int) -> Array:
        broken = self.new_groups(table, rows)
        if self.order and self.max_gap is not None:
            order = plain(table[self.order.name])
            if order.dtype.kind == "f":
                # A step such as 0.1 is not exact, so allow for the rounding of the two values.
                broken |= np.diff(order) > self.max_gap + 2 * np.spacing(np.abs(order[1:]))
            else:
                broken |= np.greater(np.diff(order.astype(np.int64)), self.max_gap)
        return broken

    def when_empty(self) -> str:
        return f"No group in it has {self.span:,} rows without a gap. Use a smaller size, or give the split more rows."

    def left_out_message(self, groups: int, of: int) -> str:
        by = f" of {listed(self.columns[: len(self.by)])}" if self.by else ""
        unbroken = "" if self.max_gap is None else " without a gap"
        return (
            f"window: {groups:,} of {of:,} groups{by} gave no window, since they do not have {self.span:,} rows"
            f"{unbroken}. Use a smaller size, or leave such groups out with filter."
        )
