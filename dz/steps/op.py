"""Ops: what steps become once they are bound to slots and fitted, and the one interpreter that runs them.

A list of ops is a program, which a store keeps as JSON. Builds, appends, compact stores, `dataset()` and serving all
find the ops that they need with `prune`, and run them with `run_ops` or `stream_ops`.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self, TypeVar

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.ragged import Ragged
from dz.core.schema import Array, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, Hint, StepError, quoted
from dz.steps.codec import Serializable
from dz.steps.expressions import Expr, Slot
from dz.steps.items import item_by_item


class Effect(enum.Enum):
    """What a step asks of a build, besides arithmetic on each row. The planner turns these into stages."""

    TRIAL = enum.auto()  # Its function is tried on the first rows.
    FIT = enum.auto()  # It learns from all rows of the train split.
    CALL = enum.auto()  # It calls a user's function whenever its rows are read.
    SPLIT_BY_IDENTITY = enum.auto()
    SPLIT_BY_VALUE = enum.auto()
    MATCH = enum.auto()  # Its rows that find no partner in another table are counted, and may be left out.
    SHUFFLE = enum.auto()
    REWRITE = enum.auto()  # The number of its rows is known only once it has run.
    SERIES = enum.auto()  # It has a `SeriesOp`.


class Op(Serializable, ABC):
    """One operation on tables of slots."""

    effect: ClassVar[Effect | None] = None
    serves: ClassVar[bool] = True  # Whether it applies to new data too, and not only to the training data.

    @abstractmethod
    def reads(self) -> Iterable[str]:
        """The slots that it needs."""

    def writes(self) -> Schema:
        """The slots that it adds."""
        return {}

    def run(self, table: Table) -> Iterator[Table]:
        """The rows after this op, given all the rows before it. An op that only sends rows elsewhere leaves them."""
        yield table

    def restricted(self, slots: Collection[str]) -> Self:
        """An op that writes at least those of its slots that are among `slots`, and may read less than this one."""
        return self

    def for_new_rows(self) -> Sequence["Op"]:
        """What serving runs in its place."""
        return [self] if self.serves else []

    def made_from(self, slot: str) -> Slot | None:
        """The slot that holds the same column as one that it writes, as that column was before this op."""
        return None

    def when_empty(self) -> str:
        """What to do if it leaves a split without rows."""
        return "Check the steps before it."


class RowOp(Op):
    """An op that keeps the rows as they are, and adds slots."""

    @abstractmethod
    def apply(self, table: Table) -> Table:
        """The new slots."""

    def run(self, table: Table) -> Iterator[Table]:
        yield table | self.apply(table)


@dataclass(frozen=True)
class ColumnOp(RowOp):
    """Computes `target` from `source`, each row by itself. `column` is the name that messages give.

    From a list to a list, `compute` is given the items.
    """

    column: str
    source: Expr
    target: Slot
    # Whether its result is so much larger than its source that a compact store leaves it to the reader.
    expands: ClassVar[bool] = False

    def reads(self) -> Iterable[str]:
        return self.source.slots()

    def writes(self) -> Schema:
        return self.target.slots()

    def apply(self, table: Table) -> Table:
        values = self.source.evaluate(table)
        if isinstance(values, Ragged) and self.target.field.is_list:
            return {self.target.name: item_by_item(self.compute, values)}
        return {self.target.name: self.compute(values)}

    def made_from(self, slot: str) -> Slot | None:
        return self.source if isinstance(self.source, Slot) else None

    @abstractmethod
    def compute(self, values: Values) -> Values: ...

    def fusion_key(self) -> Hashable | None:
        """Equal for ops of this class that can run as one, on a matrix with a line for each; None if it cannot."""
        return None

    def fused_compute(self, ops: Sequence[Self]) -> Callable[[Array], Any]:
        """What computes that matrix for `ops`, of which it is the first. It may overwrite the matrix."""
        return self.compute

    @property
    def may_refuse(self) -> bool:
        """Whether some value would make it raise."""
        return False

    def refuse(self, step: str, values: Values, bad: Array, why: str, hint: Hint | None = None) -> BadRowError:
        """The error for the first of the values that are `bad`."""
        where = np.unravel_index(int(bad.argmax()), bad.shape)
        found = quoted(plain(values)[where])
        return BadRowError(f"{step}: column {quoted(self.column)} holds {found}, {why}", int(where[0]), hint=hint)


class SeriesOp(Op):
    """An op that makes each result from `span` neighbouring rows, once those are sorted by `keys`.

    The rows that it is given form *groups*, and a group forms *segments*, which no span leaves. `dz.steps.series` has
    the two kinds: one adds columns to the rows, and a `RowMapping` replaces the rows.
    """

    effect = Effect.SERIES

    @property
    @abstractmethod
    def keys(self) -> list[str]:
        """The slots to sort by."""

    @abstractmethod
    def check_keys(self, table: Table) -> None:
        """Raise `BadRowError` for a row that has no place in the order."""

    @abstractmethod
    def sources(self, slots: Iterable[str]) -> list[str]:
        """The slots that these slots of its own are made from."""

    @abstractmethod
    def for_available_slots(self, absent: Container[str], *, future: bool) -> Self:
        """The op for data that lacks the slots `absent`; without `future`, also any row after the present one."""


class RowMapping(SeriesOp):
    """A `SeriesOp` whose results are new rows, each of which *starts* at one of the rows that it is given.

    A compact store may leave it to the reader. The store and the loader know no more of it than this.
    """

    span: int
    stride: int

    @abstractmethod
    def gather(self, table: Table, starts: Array, slots: Iterable[str]) -> Table:
        """These slots of the rows that start at the positions `starts` of `table`."""

    @abstractmethod
    def expanded_slots(self) -> set[str]:
        """Those of its slots that hold values from more than one row."""

    @abstractmethod
    def for_reader(self, slots: Collection[str]) -> Self:
        """What a compact store keeps: an op that is only asked to `gather` these slots."""

    @abstractmethod
    def check_stored(self) -> None:
        """Raise `ValueError` if an op that came from a store would gather beyond its span."""


AnyOp = TypeVar("AnyOp", bound=Op)


def prune(ops: Sequence[AnyOp], slots: Iterable[str], *, restrict: bool = False) -> tuple[list[AnyOp], list[str]]:
    """The ops that `slots` depend on, and the slots that must be there before the first of them.

    With `restrict`, an op may be replaced by one that writes only what is wanted of it.
    """
    wanted = dict.fromkeys(slots)
    kept = []
    for op in reversed(ops):
        made = [name for name in op.writes() if name in wanted]
        if isinstance(op, RowOp) and not made:
            continue
        if restrict:
            op = op.restricted(set(made))
        for name in made:
            del wanted[name]
        wanted.update(dict.fromkeys(op.reads()))
        kept.append(op)
    return kept[::-1], list(wanted)


def stream_ops(ops: Sequence[Op], table: Table) -> Iterator[Table]:
    """The rows after all of `ops`, one table at a time, however many an op makes."""
    table = dict(table)
    for index, op in enumerate(ops):
        if not isinstance(op, RowOp):
            for made in op.run(table):
                yield from stream_ops(ops[index + 1 :], made)
            return
        table.update(op.apply(table))
    yield table


def run_ops(ops: Sequence[Op], table: Table) -> Table:
    """The rows after all of `ops`, as one table."""
    made = list(stream_ops(ops, table))
    return made[0] if len(made) == 1 else tables.concat(made)


class Inverse(Serializable, ABC):
    """Undoes one op, to read a model's output in the source's terms."""

    @abstractmethod
    def apply(self, values: Array, name: str) -> Array:
        """`name` is the field or column that the user asked for."""


@dataclass(frozen=True)
class Irreversible(Inverse, kind="lost", stored="step"):
    """Stands for a step that cannot be undone."""

    step: str

    def apply(self, values: Array, name: str) -> Array:
        raise StepError(f"inverse: {quoted(name)} went through {self.step}, which cannot be undone.")


def invert(inverses: Iterable[Inverse], values: Array, name: str) -> Array:
    for inverse in inverses:
        values = inverse.apply(values, name)
    return values


def check_width(values: Array, width: int, name: str) -> None:
    if values.shape[-1:] != (width,):
        raise StepError(f"inverse: {quoted(name)} needs a last axis of {width}, but the shape is {values.shape}.")
