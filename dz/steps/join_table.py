"""A table that rows are looked up in, as a store keeps it: its keys, of one or more columns, and its values."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values, code_dtype
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field
from dz.core.table import plain
from dz.core.text import run_indices
from dz.steps.codec import Serializable
from dz.steps.lookup import LookupColumn

_NUMBERS = "biuf"
_SMALL_DICTIONARY = 1 << 14


def comparable(first: Field, second: Field) -> bool:
    """Whether values of the two types can be equal: both are text, numbers, times or durations."""
    return first.kind == second.kind or (first.kind in _NUMBERS and second.kind in _NUMBERS)


@dataclass(frozen=True)
class KeyTable(Serializable, kind="key_table", stored="columns combinations", since_format=2):
    """Distinct keys in sorted order, each known by its position.

    Attributes
    ----------
    columns
        The distinct values of each column of the key.
    combinations
        For each column after the first: the distinct pairs of a position among the columns before it and one in it.
    """

    columns: tuple[LookupColumn, ...]
    combinations: tuple[LookupColumn, ...]

    @staticmethod
    def distinct(key: Sequence[Values]) -> tuple["KeyTable", Array]:
        """The table, and the position of each row's key in it; -1 where any part of the key is missing."""
        first, positions = LookupColumn.distinct(key[0])
        columns, combinations = [first], []
        for values in key[1:]:
            column, in_column = LookupColumn.distinct(values)
            positions = _paired(positions, in_column, len(column))
            is_whole = positions >= 0
            pairs, positions[is_whole] = LookupColumn.distinct(positions[is_whole])
            columns.append(column)
            combinations.append(pairs)
        return KeyTable(tuple(columns), tuple(combinations)), positions

    def __len__(self) -> int:
        return len((self.combinations or self.columns)[-1])

    def find(self, key: Sequence[Values]) -> Array:
        """The position of each row's key, or -1. The columns must be `comparable` with the table's."""
        positions = self.columns[0].find(key[0])
        for column, pairs, values in zip(self.columns[1:], self.combinations, key[1:], strict=True):
            positions = pairs.find(_paired(positions, column.find(values), len(column)))
        return positions


def _paired(first: Array, second: Array, second_count: int) -> Array:
    return np.where((first < 0) | (second < 0), -1, first.astype(np.int64) * second_count + second)


@dataclass(frozen=True)
class ValueColumn(Serializable, kind="value_column", stored="items codes offsets", since_format=2):
    """A column with a row for each key.

    Attributes
    ----------
    items
        Its values, or those of its lists end to end. Of text, only the distinct ones.
    codes
        For text: the position in `items` of each value.
    offsets
        For lists: where each row's values begin, and where the last one's end.
    """

    items: LookupColumn
    codes: LookupColumn | None
    offsets: LookupColumn | None

    @staticmethod
    def of(values: Values) -> "ValueColumn":
        if isinstance(values, Ragged):
            return replace(ValueColumn.of(values.values), offsets=LookupColumn.of(values.offsets))
        if not isinstance(values, DictionaryArray):
            return ValueColumn(LookupColumn.of(values), None, None)
        texts, positions = LookupColumn.distinct(values)
        with_empty = tables.concat_values([tables.as_values([""]), texts.values])
        codes = (positions + 1).astype(code_dtype(len(with_empty)))
        return ValueColumn(LookupColumn.of(with_empty), LookupColumn.of(codes), None)

    def take(self, rows: Array) -> Values:
        """The row -1 is the last."""
        if self.offsets is None:
            return self._items(rows)
        offsets = plain(self.offsets.values)
        starts = offsets[:-1].take(rows)
        lengths = offsets[1:].take(rows) - starts
        return ragged.of_lengths(self._items(run_indices(starts, lengths)), lengths)

    def _items(self, positions: Array) -> Values:
        if self.codes is None:
            return self.items.values.take(positions, 0)
        codes = plain(self.codes.values).take(positions, 0)
        # A large dictionary is not passed on whole, since later ops go through all of it for every table.
        return self.items.values.take(codes, 0) if len(self.items) <= _SMALL_DICTIONARY else self.items.take(codes)
