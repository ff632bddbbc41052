"""The tables that fitted ops look values up in."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from dz.core.arrays import DictionaryArray, Values
from dz.core.keys import KeyArray
from dz.core.packed import PackedList
from dz.core.schema import Array, Field
from dz.core.table import field_of, plain
from dz.steps.codec import Serializable
from dz.steps.values import missing

_POSITION = np.dtype(np.int64)
_FOUND_AT_A_TIME = 1 << 17  # Finding takes some 50 bytes for each value.


def _storable(values: Array) -> Array:
    return values.view(np.int64) if values.dtype.kind in "mM" else values


@dataclass(frozen=True)
class LookupColumn(Serializable, kind="lookup_column", stored="field rows packed", since_format=2):
    """One column of such a table: numbers, times or text, in rows of one shape. A store keeps it in a side array."""

    field: Field
    rows: int
    packed: PackedList | tuple[Any, ...]  # The values of all rows, end to end. Times are their integers.

    @staticmethod
    def of(values: Values) -> "LookupColumn":
        if isinstance(values, DictionaryArray):
            packed = PackedList.of(KeyArray.from_text(values.text).take(values.codes.reshape(-1)))
        else:
            packed = PackedList.of(_storable(np.ascontiguousarray(plain(values)).reshape(-1)))
        return LookupColumn(field_of(values), len(values), packed)

    @staticmethod
    def distinct(values: Values) -> tuple["LookupColumn", Array]:
        """The distinct values that are not missing, in order; and each value's index among them, or -1."""
        if isinstance(values, DictionaryArray):
            values = values.pruned()
            keys = KeyArray.from_text(values.text)
            keys = keys.take(keys.groups().representatives)
            keys = keys.take(np.flatnonzero(keys.lengths))
            column = LookupColumn(Field(values.dtype), len(keys), PackedList.of(keys.take(keys.argsort())))
        else:
            flat = plain(values).reshape(-1)
            absent = missing(flat)
            # With counts, NumPy sorts. Without, it hashes whole numbers, which takes many times as long.
            distinct, _ = np.unique(flat if absent is None else flat[~absent], return_counts=True)
            column = LookupColumn.of(distinct)
            if len(values) > _FOUND_AT_A_TIME:
                starts = range(0, len(values), _FOUND_AT_A_TIME)
                return column, np.concatenate([column.find(values[at : at + _FOUND_AT_A_TIME]) for at in starts])
        return column, column.find(values)

    def __len__(self) -> int:
        return self.rows

    def __reduce__(self) -> tuple[Any, ...]:
        return LookupColumn, (self.field, self.rows, self.packed)

    @cached_property
    def _list(self) -> PackedList:
        dtype = self.field.dtype
        return PackedList.of(self.packed, np.dtype(np.int64) if dtype.kind in "mM" else dtype)

    @cached_property
    def values(self) -> Array | DictionaryArray:
        items, shape = self._list.items, (self.rows, *self.field.shape)
        if isinstance(items, KeyArray):
            return DictionaryArray(np.arange(len(items)).reshape(shape), items.to_text())
        is_time = self.field.dtype.kind in "mM"
        return (items.view(self.field.dtype) if is_time else items.astype(self.field.dtype, copy=False)).reshape(shape)

    def take(self, indices: Array) -> Array | DictionaryArray:
        """The rows at these indices, none of which is negative."""
        if not self.field.is_text:
            return self.values.take(indices, 0)
        size = self.field.size
        flat = indices[..., None] * size + np.arange(size)
        return self._list.take(flat.reshape(*indices.shape, *self.field.shape))

    def find(self, values: Values) -> Array:
        """Each value's index in a column that `distinct` made; -1 for one that is missing or not there."""
        if isinstance(values, DictionaryArray):
            return self._list.find(values, -1, _POSITION)
        numbers = plain(values)
        if numbers.dtype.kind not in "mM" or numbers.dtype == self.field.dtype:
            return self._list.find(_storable(numbers), -1, _POSITION)
        times = numbers.astype(self.field.dtype)
        return np.where(times.astype(numbers.dtype) == numbers, self.find(times), -1)
