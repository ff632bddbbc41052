"""How each slot of a window is taken from the rows of its span."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dz.core.arrays import Values
from dz.core.column_types import type_of
from dz.core.rows import HIDDEN
from dz.core.schema import Array, bare
from dz.core.table import Table, plain
from dz.steps.base import check_kind
from dz.steps.codec import Serializable
from dz.steps.expressions import Concatenation, Expr, OneHot, Products, Slot
from dz.steps.series import overwritten
from dz.steps.view import Column

_STACKABLE = "biufcOMm"  # The kinds of columns that can gain an axis.


@dataclass(frozen=True)
class Gather(Serializable, kind="gather", stored="source target offset whole"):
    """One slot of a window: the row at `offset` from the window's start, or with `whole` all the window's rows."""

    source: str
    target: Slot
    offset: int
    whole: bool

    def reads(self) -> list[str]:
        return [self.source]

    def rows(self) -> tuple[int, ...]:
        """The offsets of its rows, unless it is `whole`."""
        return (self.offset,)

    def take(self, table: Table, starts: Array) -> Values:
        values = table[self.source]
        if self.whole:
            windows: Values = type_of(values).map_rows(values, partial(_runs, starts, self.target.field.shape[0]))
            return windows
        return values.take(starts + self.offset, 0)


@dataclass(frozen=True)
class SeveralGather(Gather, kind="gather_several", stored="source target offset whole offsets", since_format=2):
    """The rows at `offsets`, along a new first axis. `offset` is the largest of them."""

    offsets: tuple[int, ...]

    def rows(self) -> tuple[int, ...]:
        return self.offsets

    def take(self, table: Table, starts: Array) -> Values:
        return table[self.source].take(np.add.outer(starts, self.offsets), 0)


@dataclass(frozen=True)
class PaddedGather(Gather, kind="gather_padded", stored="source target offset whole real fill", since_format=2):
    """All the window's rows, with `fill` in those that are not `real`."""

    real: Slot
    fill: int

    def reads(self) -> list[str]:
        return [self.source, self.real.name]

    def take(self, table: Table, starts: Array) -> Values:
        is_real = _runs(starts, self.target.field.shape[0], plain(table[self.real.name]))
        return overwritten(super().take(table, starts), ~is_real, self.fill)


def _runs(starts: Array, size: int, values: Array) -> Array:
    """A copy of `size` rows from each of `starts`."""
    if not len(starts):
        return np.empty((0, size, *values.shape[1:]), values.dtype)
    shape = (len(values) - size + 1, size, *values.shape[1:])
    return np.lib.stride_tricks.as_strided(values, shape, (values.strides[0], *values.strides))[starts]


class GatherCollector:
    """Turns columns into columns of windows, and collects the gathers that those need."""

    def __init__(self, serial: int, size: int, real: Slot | None) -> None:
        self._serial, self._size, self._real = serial, size, real
        self._by_target = {name: Gather(name, Slot(name, field), size - 1, False) for name, field in HIDDEN.items()}

    def all(self) -> tuple[Gather, ...]:
        return tuple(self._by_target.values())

    def at(self, column: Column, offset: int) -> Column:
        return self._column(column, f"at{offset}", (), lambda source, target: Gather(source, target, offset, False))

    def several(self, name: str, column: Column, offsets: tuple[int, ...]) -> Column:
        check_kind("window", name, column, _STACKABLE)
        make = partial(SeveralGather, offset=max(offsets), whole=False, offsets=offsets)
        return self._column(column, "ahead", (len(offsets),), make)

    def whole(self, name: str, column: Column) -> Column:
        check_kind("window", name, column, _STACKABLE)
        codes = set(_one_hot_codes(column.expr))

        def make(source: str, target: Slot) -> Gather:
            if self._real is None or source == self._real.name:
                return Gather(source, target, 0, True)
            return PaddedGather(source, target, 0, True, self._real, -1 if source in codes else 0)

        return self._column(column, "all", (self._size,), make)

    def _column(self, column: Column, tag: str, axes: tuple[int, ...], make: Callable[[str, Slot], Gather]) -> Column:
        def gathered(slot: Slot) -> Slot:
            field = replace(bare(slot.field), shape=(*axes, *slot.field.shape))
            target = Slot(f"{slot.name}\0{self._serial}{tag}", field)
            self._by_target[target.name] = make(slot.name, target)
            return target

        expr = column.expr.rebased(gathered, axes)
        return replace(column, expr=expr, window_axes=column.window_axes + len(axes), moments=None)


def _one_hot_codes(expr: Expr) -> Iterator[str]:
    """The slots in which it takes -1 to give zeros."""
    if isinstance(expr, OneHot):
        yield expr.codes.name
    elif isinstance(expr, Products):
        yield from _one_hot_codes(expr.factors)
    elif isinstance(expr, Concatenation):
        for part in expr.parts:
            yield from _one_hot_codes(part)
