"""Ops: steps once they are bound to slots and fitted. A list of them is a program, which a store keeps as JSON."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from dz.core.column_types import DictionaryArray, Values
from dz.core.hashing import hash_text, mix
from dz.core.rows import IDENTITY
from dz.core.schema import Array, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, quoted
from dz.steps.codec import Stored
from dz.steps.expand import Slot
from dz.steps.values import hash_values, missing


class Op(Stored, ABC):
    @abstractmethod
    def reads(self) -> Iterable[str]:
        """The slots that it needs."""

    def writes(self) -> Schema:
        """The slots that it adds."""
        return {}


class RowOp(Op):
    """An op that keeps the rows as they are, and adds slots."""

    @abstractmethod
    def apply(self, table: Table) -> Table:
        """The new slots."""


def needed(ops: Sequence[RowOp], slots: Iterable[str]) -> tuple[list[RowOp], list[str]]:
    """The ops that `slots` depend on, and the slots that must be there before them."""
    wanted = dict.fromkeys(slots)
    kept = []
    for op in reversed(ops):
        if made := [name for name in op.writes() if name in wanted]:
            for name in made:
                del wanted[name]
            wanted.update(dict.fromkeys(op.reads()))
            kept.append(op)
    return kept[::-1], list(wanted)


def run(ops: Iterable[RowOp], table: Table) -> Table:
    """The table with the slots of all `ops` added."""
    table = dict(table)
    for op in ops:
        table.update(op.apply(table))
    return table


def require(values: Values, step: str, column: str) -> None:
    """Refuse a key that is missing: its row has no right place."""
    absent = missing(values)
    if absent is not None and absent.any():
        raise BadRowError(
            f"{step}: column {quoted(column)} has a missing value, so its row belongs nowhere. Fill it, or leave such "
            "rows out with filter.",
            int(absent.argmax()),
        )


class Assign(Op):
    """Gives each row to one of the splits `names`."""

    names: tuple[str, ...]

    @abstractmethod
    def assign(self, table: Table) -> Array:
        """An index into `names` for each row."""


@dataclass(frozen=True)
class SplitByHash(Assign, kind="split"):
    names: tuple[str, ...]
    bounds: tuple[float, ...]  # Where each split after the first begins, from 0 to 1.
    by: Slot | None
    column: str | None
    seed: int

    def reads(self) -> Iterable[str]:
        return [self.by.name if self.by else IDENTITY]

    def assign(self, table: Table) -> Array:
        if self.by:
            require(table[self.by.name], "split", str(self.column))
        keys = hash_values(table[self.by.name]) if self.by else plain(table[IDENTITY])
        hashed = mix(keys, hash_text(f"split {self.seed}"))
        return _count_passed(hashed, [np.uint64(min(int(bound * 2**64), 2**64 - 1)) for bound in self.bounds])


@dataclass(frozen=True)
class SplitAtValues(Assign, kind="split_at"):
    names: tuple[str, ...]
    starts: tuple[float | str, ...]  # Times are ISO text in UTC.
    by: Slot
    column: str

    def reads(self) -> Iterable[str]:
        return [self.by.name]

    def assign(self, table: Table) -> Array:
        values = plain(table[self.by.name])
        require(values, "split_at", self.column)
        return _count_passed(values, [np.datetime64(s) if isinstance(s, str) else s for s in self.starts])


def _count_passed(values: Array, bounds: Sequence[object]) -> Array:
    count = np.zeros(len(values), np.min_scalar_type(len(bounds)))
    for bound in bounds:
        count += values >= bound
    return count


@dataclass(frozen=True)
class Permute(Op, kind="shuffle"):
    """Sorts rows by a hash of their identity, so that the order depends on nothing else."""

    seed: int

    def reads(self) -> Iterable[str]:
        return [IDENTITY]

    def keys(self, table: Table) -> Array:
        return mix(plain(table[IDENTITY]), hash_text(f"shuffle {self.seed}"))


@dataclass(frozen=True)
class Gather(Stored, kind="gather"):
    """One slot of a window: the row at `offset` from the window's start, or with `whole` all the window's rows."""

    source: str
    target: Slot
    offset: int
    whole: bool


@dataclass(frozen=True)
class Windows(Op, kind="window"):
    """Turns rows that are sorted by `keys` into windows. Only the gathered slots exist after it."""

    by: tuple[Slot, ...]
    order: Slot | None
    size: int
    span: int  # Rows from a window's first to its target, both included.
    stride: int
    max_gap: float | None  # In the units of `order`'s values.
    gathers: tuple[Gather, ...]
    columns: tuple[str | None, ...] = ()  # The names of `keys`, for messages.

    @property
    def keys(self) -> list[str]:
        return [slot.name for slot in (*self.by, self.order) if slot]

    def reads(self) -> Iterable[str]:
        return dict.fromkeys([*self.keys, *(gather.source for gather in self.gathers)])

    def writes(self) -> Schema:
        return {gather.target.name: gather.target.field for gather in self.gathers}

    def check_keys(self, table: Table) -> None:
        for slot, column in zip(self.keys, self.columns, strict=False):
            require(table[slot], "window", str(column))

    def sources(self, slots: Iterable[str]) -> list[str]:
        """The slots that these slots of a window are gathered from."""
        wanted = set(slots)
        return list(dict.fromkeys(gather.source for gather in self.gathers if gather.target.name in wanted))

    def gather(self, table: Table, starts: Array, slots: Iterable[str]) -> Table:
        """These slots of the windows that begin at the rows `starts` of `table`."""
        wanted = set(slots)
        return {
            g.target.name: self._whole(table[g.source], starts) if g.whole else table[g.source][starts + g.offset]
            for g in self.gathers
            if g.target.name in wanted
        }

    def _whole(self, values: Values, starts: Array) -> Values:
        if isinstance(values, DictionaryArray):
            return DictionaryArray(plain(self._whole(values.codes, starts)), values.values)
        if not len(starts):
            return np.empty((0, self.size, *values.shape[1:]), values.dtype)
        shape = (len(values) - self.size + 1, self.size, *values.shape[1:])
        return np.lib.stride_tricks.as_strided(values, shape, (values.strides[0], *values.strides))[starts]

    def new_groups(self, table: Table, rows: int) -> Array:
        """For each row but the first: whether its group differs from that of the row before."""
        changed = np.zeros(max(0, rows - 1), bool)
        for slot in self.by:
            values = table[slot.name]
            if isinstance(values, DictionaryArray):
                values = DictionaryArray.encode(values.values).codes.take(values.codes)
            changed |= values[1:] != values[:-1]
        return changed

    def breaks(self, table: Table, rows: int) -> Array:
        """For each row but the first: whether no window may hold both it and the row before."""
        broken = self.new_groups(table, rows)
        if self.order and self.max_gap is not None:
            order = plain(table[self.order.name])
            if order.dtype.kind == "f":
                # A step such as 0.1 is not exact, so allow for the rounding of the two values.
                broken |= np.diff(order) > self.max_gap + 2 * np.spacing(np.abs(order[1:]))
            else:
                broken |= np.greater(np.diff(order.astype(np.int64)), self.max_gap)
        return broken

    def starts(self, breaks: Array, before: int = 0) -> Array:
        """Whether each row begins a window that ends within these rows; `before` rows of its run precede the first."""
        rows = np.arange(len(breaks) + 1)
        run_start = np.maximum.accumulate(np.concatenate([[-before], np.where(breaks, rows[1:], -before)]))
        whole = np.zeros(len(rows), bool)
        count = max(0, len(rows) - self.span + 1)
        whole[:count] = run_start[:count] == run_start[self.span - 1 :]
        return whole if self.stride == 1 else whole & ((rows - run_start) % self.stride == 0)
