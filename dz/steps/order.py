"""split, split_at, shuffle and window, which decide where rows go."""

import datetime
import itertools
import math
import numbers
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.parsing import parse_time
from dz.core.rows import IDENTITY, ORIGIN
from dz.core.schema import Field, Json
from dz.errors import StepError, listed, quoted
from dz.steps.base import Bound, Step, StepArgumentError, check_kind, whole_number
from dz.steps.expand import Slot
from dz.steps.inverse import Unscale
from dz.steps.ops import Gather, Permute, SplitAtValues, SplitByHash, Windows
from dz.steps.selectors import Cols, resolve
from dz.steps.view import Column, View

_DURATION = re.compile(r"\s*(\d+\.?\d*)?\s*([a-z]+?)s?\s*", re.IGNORECASE)
_SECONDS = {"w week": 604800, "d day": 86400, "h hr hour": 3600, "m min minute": 60, "s sec second": 1}
_NANOSECONDS: dict[str, float] = {
    name: seconds * 10**9 for names, seconds in _SECONDS.items() for name in names.split()
}
_SMALL_UNITS = {"ms": 10**6, "us": 10**3, "ns": 1}


def _scalar(view: View, step: str, name: str, kinds: str) -> Slot:
    column = view.column(name, step)
    check_kind(step, name, column, kinds)
    if not isinstance(column.expr, Slot) or column.expr.field.shape:
        raise StepError(
            f"{step}: column {quoted(name)} is {column.expr.type}, but a key is one value a row. Use another column, "
            f"or put {step} ahead of the step that expands this one."
        )
    return column.expr


def _check_split_names(step: str, given: Any, example: str) -> None:
    if not isinstance(given, dict) or not given or not all(isinstance(name, str) and name for name in given):
        raise StepArgumentError(f"{step}: expected a mapping by the splits' names, such as {example}.")


@dataclass(frozen=True)
class Split(Step):
    fractions: dict[str, float]
    by: str | None = None
    seed: int = 0
    kind = "split"

    def __post_init__(self) -> None:
        _check_split_names(self.kind, self.fractions, '{"train": 0.9, "val": 0.1}')
        whole_number(self.kind, "seed", self.seed)
        shares = list(self.fractions.values())
        if not all(isinstance(share, numbers.Real) and share > 0 for share in shares) or abs(sum(shares) - 1) > 1e-6:
            raise StepArgumentError(f"split: the fractions must be above 0 and add up to 1, unlike {self.fractions}.")
        if not isinstance(self.by, str | None):
            raise StepArgumentError(f"split: by must be one column's name, not {self.by!r}. Join keys with map.")

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return reserved if self.by is None else {self.by: "key", **reserved}

    def bind(self, view: View, found: Json) -> Bound:
        by = None
        if self.by is not None:
            by = _scalar(view, self.kind, self.by, "biufOMm")
            view = view.updated({self.by: replace(view.columns[self.by], key=True)})
        names = tuple(self.fractions)
        bounds = tuple(itertools.accumulate(map(float, self.fractions.values())))[:-1]
        return Bound([SplitByHash(names, bounds, by, self.by, int(self.seed))], replace(view, splits=names))


@dataclass(frozen=True)
class SplitAt(Step):
    column: str
    starts: dict[str, Any]
    kind = "split_at"

    def __post_init__(self) -> None:
        _check_split_names(self.kind, self.starts, '{"val": "2026-01-12"}')
        if "train" in self.starts:
            raise StepArgumentError('split_at: "train" is the rows before the first start. Give only later splits.')

    def bind(self, view: View, found: Json) -> Bound:
        by = _scalar(view, self.kind, self.column, "iufM")
        starts = sorted((self._start(value, by), name) for name, value in self.starts.items())
        names = ("train", *(name for _, name in starts))
        bounds = tuple(str(start) if isinstance(start, np.datetime64) else start for start, _ in starts)
        return Bound([SplitAtValues(names, bounds, by, self.column)], replace(view, splits=names))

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
        raise StepError(
            f"split_at: column {quoted(self.column)} is {by.field}, so a start is {expected}, not {value!r}."
        )


@dataclass(frozen=True)
class Shuffle(Step):
    seed: int = 0
    kind = "shuffle"

    def __post_init__(self) -> None:
        whole_number(self.kind, "seed", self.seed)

    def bind(self, view: View, found: Json) -> Bound:
        return Bound([Permute(int(self.seed))], view)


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
            whole_number(self.kind, name, getattr(self, name), least)
        if self.max_gap is not None and self.order is None:
            raise StepArgumentError("window: max_gap is a step in the order column, so it needs order= too.")

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**dict.fromkeys(self.by, "key"), **reserved}

    def bind(self, view: View, found: Json) -> Bound:
        by = tuple(_scalar(view, self.kind, name, "biufOMm") for name in self.by)
        order = None if self.order is None else _scalar(view, self.kind, self.order, "iufOMm")
        chosen, size = resolve(self.cols, view, self.kind), int(self.size)
        if not chosen:
            raise StepError("window: no column matches. Selectors leave out targets and `by` keys; give those by name.")
        if keys := set(chosen) & set(self.by):
            raise StepError(
                f"window: {listed(keys)} is the group, which is the same all through a window. Leave it out."
            )
        identity = Field(np.dtype(np.int64))
        gathers = {name: Gather(name, Slot(name, identity), size - 1, False) for name in (ORIGIN, IDENTITY)}

        def gathered(column: Column, offset: int, whole: bool) -> Column:
            lead = (size,) if whole else ()

            def move(slot: Slot) -> Slot:
                name = f"{slot.name}\0{view.serial}{'all' if whole else f'at{offset}'}"
                target = Slot(name, Field(slot.field.dtype, (*lead, *slot.field.shape)))
                gathers[name] = Gather(slot.name, target, offset, whole)
                return target

            expr = column.expr.rebased(move, lead)
            return replace(column, expr=expr, window_axes=column.window_axes + whole, moments=None)

        columns = {
            name: gathered(
                replace(column, key=column.key or name in self.by),
                *((0, True) if name in chosen else (size - 1, False)),
            )
            for name, column in view.columns.items()
        }
        span, labels = size, view.labels
        if self.target is not None:
            if "target" in columns and (self.target != "target" or "target" in chosen):
                raise StepError('window: there is a column "target" already, which it would replace. Rename it first.')
            span += int(self.horizon)
            label = view.column(self.target, self.kind)
            columns["target"] = replace(gathered(label, span - 1, False), target=True, key=False)
            labels |= {label.source} if label.source is not None else set()
        op = Windows(
            by, order, size, span, int(self.stride), self._gap(view), tuple(gathers.values()), (*self.by, self.order)
        )
        return Bound([op], replace(view, columns=columns, labels=labels))

    def _gap(self, view: View) -> float | None:
        """`max_gap` in the units of the order column."""
        if self.max_gap is None or self.order is None:
            return None
        column = view.columns[self.order]
        where = f"window: the order column {quoted(self.order)}"
        if any(isinstance(undo, Unscale) for undo in column.undo):
            raise StepError(
                f"{where} has been scaled, so max_gap no longer means what it says. Leave it out of the scaling, as in "
                f"dz.numeric() - {quoted(self.order)}."
            )
        gap: float = math.nan
        if column.kind in "mM":
            unit = np.timedelta64(*reversed(np.datetime_data(column.expr.type.dtype)))
            gap = _nanoseconds(self.max_gap) / int(unit.astype("m8[ns]").astype(np.int64))
        elif (
            column.kind != "O"
            and isinstance(self.max_gap, numbers.Real)
            and not isinstance(self.max_gap, np.timedelta64)
        ):
            gap = float(self.max_gap)
        if not gap >= 0:
            expected = 'a duration such as "1h"' if column.kind in "mM" else "a number, on an order of numbers or times"
            raise StepError(f"{where} is {column.expr.type}, so max_gap must be {expected}, not {self.max_gap!r}.")
        return gap


def _nanoseconds(duration: Any) -> float:
    if isinstance(duration, datetime.timedelta):
        duration = duration.to_timedelta64() if hasattr(duration, "to_timedelta64") else np.timedelta64(duration)
    if isinstance(duration, np.timedelta64):
        return int(duration.astype("m8[ns]").astype(np.int64))
    found = _DURATION.fullmatch(duration) if isinstance(duration, str) else None
    if not found or found[2] == "M":
        return math.nan
    unit = _SMALL_UNITS.get(duration.strip()[-2:].lower()) if len(found[2]) == 1 else None
    return float(found[1] or 1) * (unit or _NANOSECONDS.get(found[2].lower(), math.nan))
