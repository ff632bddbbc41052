"""join, which adds to each row the columns of its *partner*: the row of a smaller table that has the same key."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.hashing import digest
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, listed, printable, quoted, warn
from dz.steps import codec
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_choice, check_names, key_slot, show
from dz.steps.expressions import Slot
from dz.steps.join_table import KeyTable, ValueColumn, comparable
from dz.steps.op import ColumnOp, Effect, Op, RowOp
from dz.steps.selectors import Cols
from dz.steps.view import Column, View

_KEY_KINDS = "biufOMm"
_WIDE_ROW_BYTES = 32
_OTHER = "join's other table"


class OtherRows(NamedTuple):
    """All rows of the other pipeline: its columns, and the slots that they are made from."""

    view: View
    table: Table


class JoinedColumn(NamedTuple):
    """A column that a join adds. Its `values` are in the order of the keys, and its expression is not yet bound."""

    column: Column
    field: Field
    values: ValueColumn


class JoinTable(NamedTuple):
    """The other table, ready to be looked up. In a left join each column ends with the value for no partner."""

    key_fields: tuple[Field, ...]
    keys: KeyTable
    columns: Mapping[str, JoinedColumn]


@dataclass(frozen=True)
class JoinStep(Step):
    """`read_other` is called at the start of each run, by `loaded`. `other` is that pipeline in words."""

    other: str
    read_other: Callable[[Sequence[str]], OtherRows]
    on: tuple[str, ...]
    how: str = "left"
    table: JoinTable | None = None
    kind = "join"

    def __post_init__(self) -> None:
        check_names(self.kind, self.on or [None])
        if len(set(self.on)) < len(self.on):
            raise StepArgumentError(f"join: on={list(self.on)} names a column twice.")
        check_choice(self.kind, "how", self.how, ("left", "inner"))

    def effects(self) -> list[Effect]:
        return [Effect.MATCH]

    def column_arguments(self) -> list[Cols]:
        return [self.on]

    def loaded(self) -> Self:
        return replace(self, table=self._table())

    def describe(self) -> dict[str, str]:
        """The other table counts by its content, so it may be moved, sorted or saved again."""
        table = self._table()
        columns = [[name, each.values, each.column.all_inverses()] for name, each in table.columns.items()]
        content = digest(codec.dump([table.keys, columns]))
        return {"step": self.kind, "on": show(self.on), "how": show(self.how), "table": content}

    def __str__(self) -> str:
        return printable(f"join({self.other}, on={show(self.on)}, how={show(self.how)})")

    def bind(self, view: View, found: Findings) -> Bound:
        table = self._table()
        if clashing := [name for name in table.columns if name in view.columns]:
            raise StepError(f"join: both sides have the column {listed(clashing)}. Drop or rename it on one of them.")
        keys = tuple(_key_slot(view, self.kind, name) for name in self.on)
        for name, ours, theirs in zip(self.on, keys, table.key_fields, strict=True):
            if not comparable(ours.field, theirs):
                raise StepError(
                    f"join: the key {quoted(name)} is {ours.field} here and {theirs} in the other table, so no row "
                    f"could match. Give both one type, with cast or with the types= of read_csv."
                )
        partner = view.new_slot("\0partner", Field(np.dtype(np.int32)))
        ops: list[Op] = [FindPartnerOp(keys, table.keys, partner), MatchOp(keys, partner, self.on, self.how)]
        added = {}
        for name, (column, field, values) in table.columns.items():
            slot = view.new_slot(name, field)
            is_wide = field.column_type.fixed_size and field.row_bytes >= _WIDE_ROW_BYTES
            ops.append((WidePartnerValuesOp if is_wide else PartnerValuesOp)(name, partner, slot, values))
            added[name] = replace(column, expr=slot)
        return Bound(ops, (view.with_other_rows() if self.how == "inner" else view).updated(added))

    def _table(self) -> JoinTable:
        if self.table is not None:
            return self.table
        view, table = self.read_other(self.on)
        key_slots = [_key_slot(view, _OTHER, name) for name in self.on]
        key_values = [table[slot.name] for slot in key_slots]
        keys, positions = KeyTable.distinct(key_values)
        rows = np.flatnonzero(positions >= 0)
        if len(keys) < len(rows):
            raise self._repeated(key_values, positions)
        if not len(keys):
            raise StepError(f"join: the other table has no row with a value of {listed(self.on)}. Check its input.")
        row_of_key = np.empty(len(keys), np.intp)
        row_of_key[positions[rows]] = rows
        columns = {
            name: self._joined_column(name, column, column.expr.evaluate(table).take(row_of_key, 0))
            for name, column in view.columns.items()
            if name not in self.on
        }
        return JoinTable(tuple(slot.field for slot in key_slots), keys, columns)

    def _repeated(self, key_values: Sequence[Values], positions: Array) -> StepError:
        counts = np.bincount(positions[positions >= 0])
        is_repeated = (positions >= 0) & (counts.take(positions) > 1)
        first, second = np.flatnonzero(positions == positions[is_repeated.argmax()])[:2].tolist()
        return StepError(
            f"join: the other table has {int((counts > 1).sum()):,} of its keys more than once, such as "
            f"{show_key(self.on, key_values, first)} in its rows {first:,} and {second:,} (rows count from 0). A row "
            "takes one partner: remove the repeats, or add the column that tells them apart to on=."
        )

    def _joined_column(self, name: str, column: Column, values: Values) -> JoinedColumn:
        if column.expr.type.is_bytes or column.expr.type.is_sparse:
            raise StepError(
                f"join: column {quoted(name)} of the other table is {column.expr.type}, which a join does not carry. "
                "Drop it, or join the text or the path that it is made from, and make it afterwards."
            )
        column = replace(column, key=False, moments=None, source=None)
        if self.how == "left":
            column, values = _with_no_partner(name, column, values)
        return JoinedColumn(column, tables.field_of(values), ValueColumn.of(values))


def _key_slot(view: View, step: str, name: str) -> Slot:
    slot = key_slot(view, step, name, _KEY_KINDS)
    if view.columns[name].inverses:
        raise StepError(
            f"{step}: the key {quoted(name)} has been scaled or encoded, so its values are no longer the source's. "
            f"Do that after the join, or leave the key out, as in dz.numeric() - {quoted(name)}."
        )
    return slot


def _with_no_partner(name: str, column: Column, values: Values) -> tuple[Column, Values]:
    """The values and then a missing one, in a type that has such a value."""
    if isinstance(values, Ragged):
        return column, ragged.of_lengths(values.values, np.append(values.lengths, 0))
    dtype, blank = values.dtype, np.zeros((1, *values.shape[1:]), values.dtype)
    if column.role == "code" and column.largest_code is not None:
        # `encode` has a code for the unknown already.
        unknown = column.largest_code + (column.categories is None)
        column, values = replace(column, largest_code=unknown), plain(values).astype(np.int64)
        blank = np.full(blank.shape, unknown)
    elif dtype.kind in "biu":
        values = _as_floats(name, plain(values))
        blank = np.full(blank.shape, np.nan, values.dtype)
    elif column.role != "one_hot":
        blank = np.full(blank.shape, {"O": "", "M": "NaT", "m": "NaT"}.get(dtype.kind, np.nan), dtype)
    return column, tables.concat_values([values, tables.as_values(blank)])


def _as_floats(name: str, whole: Array) -> Array:
    floats = whole.astype(np.promote_types(whole.dtype, np.float32))
    with np.errstate(invalid="ignore"):
        changed = floats.astype(whole.dtype) != whole
    if changed.any():
        raise StepError(
            f"join: column {quoted(name)} of the other table becomes {floats.dtype}, to hold NaN for rows with no "
            f'partner, and that would change {whole[changed][0]}. Cast it to "text" there, or pass how="inner".'
        )
    return floats


def show_key(names: Sequence[str], keys: Sequence[Values], row: int) -> str:
    """One row's key as it stands in a message."""
    values = [plain(column[row : row + 1])[0] for column in keys]
    return ", ".join(f"{printable(name)}={quoted(value)}" for name, value in zip(names, values, strict=True))


@dataclass(frozen=True)
class FindPartnerOp(RowOp, kind="find_partner", stored="keys table partner", since_format=2):
    """Writes the position of each row's key in `table`, or -1."""

    keys: tuple[Slot, ...]
    table: KeyTable
    partner: Slot

    def reads(self) -> Iterable[str]:
        return [slot.name for slot in self.keys]

    def writes(self) -> Schema:
        return self.partner.slots()

    def apply(self, table: Table) -> Table:
        positions = self.table.find([table[slot.name] for slot in self.keys])
        return {self.partner.name: positions.astype(self.partner.field.dtype, copy=False)}


@dataclass(frozen=True)
class MatchOp(Op, kind="match", stored="keys partner columns how", since_format=2):
    """Tells of the rows that have no partner. A build counts them in a stage, and in an inner join leaves them out.

    Serving leaves out no row, since each result belongs to a row of the input. So there an inner join raises.
    """

    keys: tuple[Slot, ...]
    partner: Slot
    columns: tuple[str, ...]  # The names of `keys`.
    how: str
    effect = Effect.MATCH

    def reads(self) -> Iterable[str]:
        return [self.partner.name, *(slot.name for slot in self.keys)]

    def is_alone(self, table: Table) -> Array:
        """Whether each row has no partner."""
        return plain(table[self.partner.name]) < 0

    def key_of(self, table: Table, row: int) -> str:
        return show_key(self.columns, [table[slot.name] for slot in self.keys], row)

    def run(self, table: Table) -> Iterator[Table]:
        if len(alone := np.flatnonzero(self.is_alone(table))):
            example = self.key_of(table, int(alone[0]))
            if self.how == "inner":
                raise BadRowError(
                    f"join: row {alone[0]:,} has {example}, which the stored table lacks, and an inner join has no "
                    'values for such a row. Leave it out of the input, or build the store with how="left".',
                    int(alone[0]),
                )
            warn(self.warning(len(alone), tables.length(table), example))
        yield table

    def warning(self, alone: int, rows: int, example: str) -> str:
        outcome = {
            "left": 'have missing values in its columns. Add their keys there, or pass how="inner" to drop them',
            "inner": 'were dropped. Add their keys there, or pass how="left" to keep them',
        }[self.how]
        return (
            f"join: {alone:,} of {rows:,} rows, the first with {example}, have no partner in the other table, and "
            f"{outcome}."
        )

    def when_empty(self) -> str:
        return f"None of its rows has a partner. Check that both sides write {listed(self.columns)} in the same way."


@dataclass(frozen=True)
class PartnerValuesOp(ColumnOp, kind="partner_values", stored="column source target values", since_format=2):
    """One column of the other table, at the positions `source`. The position -1 is its last row."""

    values: ValueColumn

    def made_from(self, slot: str) -> Slot | None:
        return None

    def compute(self, values: Values) -> Values:
        return self.values.take(plain(values))


class WidePartnerValuesOp(
    PartnerValuesOp, kind="wide_partner_values", stored="column source target values", since_format=2
):
    """One whose rows are much larger than their positions, such as an embedding's."""

    expands = True
