"""window, which makes a row of every few neighbouring rows of a series."""

import math
import numbers
from collections.abc import Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dz.core import table as tables
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import StepError, listed, quoted, warn
from dz.steps.base import Bound, Findings, StepArgumentError, check_kind, check_names, check_step_int
from dz.steps.columns import concatenate
from dz.steps.expressions import Slot
from dz.steps.gathers import Gather, GatherCollector
from dz.steps.ordering import sort_order
from dz.steps.scaling import Unscale
from dz.steps.selectors import Cols, no_match, resolve
from dz.steps.series import GroupedMapping, SeriesStep, segment_bounds
from dz.steps.times import nanoseconds
from dz.steps.view import Column, View

MASK = "window_mask"
MAX_HORIZONS = 100_000


@dataclass(frozen=True)
class Window(SeriesStep):
    cols: Cols
    size: int
    stride: int = 1
    by: tuple[str, ...] = ()
    order: str | None = None
    max_gap: Any = None
    target: str | tuple[str, ...] | None = None
    horizon: int | tuple[int, ...] = 1
    pad: bool = False
    lookback: bool = False
    kind = "window"

    def __post_init__(self) -> None:
        self.check_key_names()
        for name in ("size", "stride"):
            check_step_int(self.kind, name, getattr(self, name), 1)
        if not 0 < len(self._horizons) <= MAX_HORIZONS:
            raise StepArgumentError(f"window: horizon must be a number of rows, or 1 to {MAX_HORIZONS:,} such numbers.")
        for horizon in self._horizons:
            check_step_int(self.kind, "horizon", horizon, 0)
        check_names(self.kind, self._targets)
        if self.target is not None and not 0 < len(self._targets) == len(set(self._targets)):
            raise StepArgumentError(f"window: target must name each of its columns once, unlike {list(self.target)}.")
        if isinstance(self.horizon, tuple) and self.target is None:
            raise StepArgumentError("window: horizon says where the labels are, so it needs target= too.")
        for name in ("pad", "lookback"):
            if not isinstance(value := getattr(self, name), bool | np.bool_):
                raise StepArgumentError(f"window: {name} must be True or False, not {value!r}.")
        if self.max_gap is not None and self.order is None:
            raise StepArgumentError("window: max_gap is a step in the order column, so it needs order= too.")

    @property
    def _targets(self) -> tuple[str, ...]:
        return () if self.target is None else self.target if isinstance(self.target, tuple) else (self.target,)

    @property
    def _horizons(self) -> tuple[int, ...]:
        return self.horizon if isinstance(self.horizon, tuple) else (self.horizon,)

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.key_names, self._targets]

    def bind(self, view: View, found: Findings) -> Bound:
        keys, view = self.keys(view), self.with_keys_marked(view)
        windowed, size = self._windowed_columns(view), int(self.size)
        self.warn_if_labels_leak(view, sorted(windowed))
        real = Slot(f"{MASK}\0{view.serial}real", Field(np.dtype(bool))) if self.pad else None
        gathers = GatherCollector(view.serial, size, real)
        columns = {
            name: gathers.whole(name, column) if name in windowed else gathers.at(column, size - 1)
            for name, column in view.columns.items()
        }
        if real:
            if MASK in columns:
                raise StepError(f"window: there is a column {quoted(MASK)} already. Rename it first.")
            columns[MASK] = gathers.whole(MASK, Column(real, key=True))
        span, labels = size, {name: view.column(name, self.kind) for name in self._targets}
        if labels:
            if "target" in columns and ("target" not in labels or "target" in windowed):
                raise StepError('window: there is a column "target" already, which it would replace. Rename it first.')
            if 0 in self._horizons and (given_away := [name for name in labels if name in windowed]):
                warn(
                    f"window: horizon 0 is the window's own last row, so the label {listed(given_away)} is among the "
                    "inputs. Count from 1: the next 24 rows are horizon=range(1, 25)."
                )
            span += int(max(self._horizons))
            columns["target"] = replace(self._target_column(labels, gathers), target=True, key=False)
        label_slots = tuple(next(label.expr.leaves()).name for label in labels.values())
        shared = keys.by, keys.order, size, span, int(self.stride), self._max_gap(view), gathers.all(), keys.columns
        if self.pad or self.lookback:
            op: WindowOp = ExtendedWindowOp(*shared, label_slots, real, bool(self.lookback))
        else:
            op = WindowOp(*shared, label_slots)
        sources = {label.source for label in labels.values() if label.source is not None}
        return Bound([op], replace(view, columns=columns, labels=view.labels | sources))

    def _target_column(self, labels: dict[str, Column], gathers: GatherCollector) -> Column:
        offsets = tuple(int(self.size) - 1 + int(horizon) for horizon in self._horizons)
        made = {
            name: gathers.several(name, label, offsets)
            if isinstance(self.horizon, tuple)
            else gathers.at(label, *offsets)
            for name, label in labels.items()
        }
        if isinstance(self.target, str):
            return made[self.target]
        for name, label in labels.items():
            check_kind(self.kind, name, label, "biuf")
        dtype = np.result_type(*(label.expr.type.dtype for label in labels.values()))
        return concatenate(made, dtype, "window(target=…)")[1]

    def _windowed_columns(self, view: View) -> set[str]:
        chosen = set(resolve(self.cols, view, self.kind))
        if not chosen:
            raise no_match(self.kind)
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
        if column.kind == "O":
            name = quoted(self.order)
            raise StepArgumentError(
                f"{where} is text, in which max_gap measures nothing. If it holds dates, as a folder's name gives "
                f'them, put cast({name}, "datetime") first; if numbers, cast({name}, "int64").'
            )
        is_number = isinstance(self.max_gap, numbers.Real) and not isinstance(self.max_gap, np.timedelta64)
        gap: float = math.nan
        if column.kind in "mM":
            unit = np.timedelta64(*reversed(np.datetime_data(column.expr.type.dtype)))
            gap = nanoseconds(self.max_gap) / int(unit.astype("m8[ns]").astype(np.int64))
        elif is_number:
            gap = float(self.max_gap)
        if not gap >= 0:
            expected = 'a duration such as "1h"' if column.kind in "mM" else "a number"
            raise StepArgumentError(
                f"{where} is {column.expr.type}, so max_gap must be {expected}, not {self.max_gap!r}."
            )
        return gap


@dataclass(frozen=True)
class WindowOp(GroupedMapping, kind="window", stored="by order size span stride max_gap gathers columns"):
    """Turns sorted rows into windows. A segment ends with its group, or at a step in `order` above `max_gap`."""

    by: tuple[Slot, ...]
    order: Slot | None
    size: int
    span: int  # Rows from a window's first to its last target, both included.
    stride: int
    max_gap: float | None  # In the units of `order`'s values.
    gathers: tuple[Gather, ...]
    columns: tuple[str | None, ...] = ()
    label_slots: tuple[str, ...] = ()  # A stored op shows them only by their gathers beyond the window.
    real: Slot | None = None
    crosses_splits: bool = False
    step = "window"

    @property
    def padding(self) -> int:  # type: ignore[override]
        return self.size - 1 if self.real else 0

    @property
    def labels(self) -> dict[str, tuple[int, ...]]:
        ahead = {gather.source: gather.rows() for gather in self.gathers if gather.offset >= self.size}
        return ahead or dict.fromkeys(self.label_slots, (self.span - 1,))

    def reads(self) -> Iterable[str]:
        slots = dict.fromkeys([*self.keys, *self.sources(self.writes())])
        return [slot for slot in slots if self.real is None or slot != self.real.name]

    def writes(self) -> Schema:
        return {gather.target.name: gather.target.field for gather in self.gathers}

    def run(self, table: Table) -> Iterator[Table]:
        rows = tables.length(table)
        self.check_keys(table)
        if self.keys:
            table = tables.take(table, sort_order([table[key] for key in self.keys]))
        if self.real:
            ends = np.cumsum(1 + self.padding * np.append(True, self.new_segments(table, rows))[:rows])
            table = self.padded(table, ends, np.arange(ends.max(initial=0)))
            rows = tables.length(table)
        starts = self.start_rows(segment_bounds(self.new_segments(table, rows)))[:rows]
        group_of_row = np.cumsum(np.append(0, self.new_groups(table, rows)))
        groups, served = int(group_of_row[-1]) + 1, len(np.unique(group_of_row[starts]))
        if rows and served < groups:
            too_few = f"window: a window needs {self.span:,} rows, and the input has {rows:,}. Pass more of the series."
            warn(too_few if rows < self.span else self.left_out_message(groups - served, groups))
        yield self.gather(table, starts, self.writes())

    def restricted(self, slots: Collection[str]) -> Self:
        return replace(self, gathers=tuple(gather for gather in self.gathers if gather.target.name in slots))

    def for_reader(self, slots: Collection[str]) -> Self:
        return replace(self.restricted(slots), by=(), order=None, max_gap=None, label_slots=())

    def for_available_slots(self, absent: Container[str], *, future: bool) -> Self:
        gathers = tuple(
            gather for gather in self.gathers if gather.source not in absent and (future or gather.offset < self.size)
        )
        keeps_target = len(gathers) == len(self.gathers) or any(gather.offset >= self.size for gather in gathers)
        return replace(self, gathers=gathers, span=self.span if keeps_target else self.size, label_slots=())

    def expanded_slots(self) -> set[str]:
        return {gather.target.name for gather in self.gathers if gather.whole or len(gather.rows()) > 1}

    def check_stored(self) -> None:
        lengths = [self.size, self.span, *(offset + 1 for gather in self.gathers for offset in gather.rows())]
        is_sound = all(type(length) is int and 0 < length <= self.span < 2**31 for length in lengths)
        if not is_sound or any(each.whole and each.target.field.shape[:1] != (self.size,) for each in self.gathers):
            raise ValueError("a window does not lie within its span")

    def sources(self, slots: Iterable[str]) -> list[str]:
        wanted = set(slots)
        return list({slot: None for gather in self.gathers if gather.target.name in wanted for slot in gather.reads()})

    def gather(self, table: Table, starts: Array, slots: Iterable[str]) -> Table:
        wanted = set(slots)
        return {each.target.name: each.take(table, starts) for each in self.gathers if each.target.name in wanted}

    @property
    def segment_slots(self) -> list[str]:
        return super().segment_slots if self.max_gap is None else self.keys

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
        rows = self.span - self.padding
        return f"No group in it has {rows:,} rows without a gap. Use a smaller size, or give the split more rows."

    def left_out_message(self, groups: int, of: int) -> str:
        unbroken = "" if self.max_gap is None else " without a gap"
        return (
            f"window: {groups:,} of {of:,} {self.groups_name} gave no window, since they do not have "
            f"{self.span - self.padding:,} rows{unbroken}. Use a smaller size, or leave such groups out with filter."
        )


@dataclass(frozen=True)
class ExtendedWindowOp(
    WindowOp,
    kind="extended window",
    stored="by order size span stride max_gap gathers columns real crosses_splits",
    since_format=2,
):
    """Windows that may begin before their group does, or before their split does."""
