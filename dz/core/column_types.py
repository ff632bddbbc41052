"""Column types: what can be done with each kind of `Values`, whatever they mean.

Code outside this module takes, slices, joins, measures and serialises columns through `ColumnType`, and does not ask
which type it has. A new type is a subclass here, and a line in `type_of` and in `Field.column_type`.
"""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from dz.core import ragged
from dz.core.arrays import Array, BytesArray, DictionaryArray, Values, code_dtype, objects
from dz.core.keys import KeyArray
from dz.core.ragged import Ragged, SparseRows
from dz.core.text import TextArray

# Zarr stores each string's length in front of it.
_LENGTH_PREFIX_BYTES = 4
# Finding the repeats among texts takes several times their size, so a larger dictionary keeps them.
_MOST_MERGED_BYTES = 8 << 20

V = TypeVar("V", bound=Values)


class ColumnType(ABC, Generic[V]):
    """One way to hold a column's values. It has no state, and its instances are the constants of this module."""

    fixed_size: ClassVar[bool]  # Whether every row has the same number of bytes, so that none need be measured.

    @abstractmethod
    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> V:
        """A column of no rows."""

    @abstractmethod
    def concat(self, parts: Sequence[V]) -> V:
        """Two or more columns, end to end."""

    @abstractmethod
    def detach(self, values: V) -> V:
        """The same rows, holding little of the column that they were cut from, so that they pickle small."""

    @abstractmethod
    def to_batch(self, values: V) -> Array:
        """The values as users see them. For a list or a sparse column, that is not a NumPy array."""

    @abstractmethod
    def from_batch(self, batch: Any) -> V:
        """The inverse of `to_batch`, for values that are known to be of this type."""

    def contents(self, values: V) -> list[Array]:
        """NumPy arrays that are equal for two columns of this type exactly if those are. The last holds the values."""
        return [self.to_batch(values)]

    @abstractmethod
    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        """Values as users see them, which are all the Zarr fill value."""

    @abstractmethod
    def row_bytes(self, values: V) -> Array:
        """The bytes that each row has in a decoded chunk."""

    @abstractmethod
    def map_values(self, values: V, function: Callable[[Array], Array]) -> Array:
        """The result of a function that treats each value by itself. It may see a repeated value only once."""

    @abstractmethod
    def map_rows(self, values: V, function: Callable[[Array], Array]) -> V:
        """The result of a function that only copies or arranges the values of an array, whatever its dtype."""

    @abstractmethod
    def to_buffers(self, values: V) -> list[Array]:
        """Contiguous arrays of numbers. The first has an entry for each row; the others serve all the rows."""

    @abstractmethod
    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> V:
        """Some rows of the first of `to_buffers`, and the bytes of the others, as a column of `dtype`."""


class DenseType(ColumnType[Array]):
    """Numbers, bools and times, in a NumPy array whose first axis is the rows."""

    fixed_size = True

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.empty((0, *shape), dtype)

    def concat(self, parts: Sequence[Array]) -> Array:
        return np.concatenate(parts)

    def detach(self, values: Array) -> Array:
        return values

    def to_batch(self, values: Array) -> Array:
        return values

    def from_batch(self, batch: Array) -> Array:
        return batch

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.zeros(shape, dtype)

    def row_bytes(self, values: Array) -> Array:
        return np.broadcast_to(np.int64(values[:1].nbytes), len(values))

    def map_values(self, values: Array, function: Callable[[Array], Array]) -> Array:
        return function(values)

    def map_rows(self, values: Array, function: Callable[[Array], Array]) -> Array:
        return function(values)

    def to_buffers(self, values: Array) -> list[Array]:
        return [np.ascontiguousarray(values)]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> Array:
        return per_row.astype(dtype, copy=False)


class DictionaryType(ColumnType[DictionaryArray]):
    """Text, in a `DictionaryArray`."""

    fixed_size = False

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> DictionaryArray:
        return DictionaryArray(np.empty((0, *shape), np.int8), objects([]))

    def concat(self, parts: Sequence[DictionaryArray]) -> DictionaryArray:
        if all(part.dictionary is parts[0].dictionary for part in parts):
            return DictionaryArray(np.concatenate([part.codes for part in parts]), parts[0].dictionary)
        parts = [part.trimmed() for part in parts]
        text = TextArray.concat([part.text for part in parts])
        new_codes = np.arange(len(text))
        if text.nbytes <= _MOST_MERGED_BYTES:
            groups = KeyArray.from_text(text).groups()
            new_codes, text = groups.numbers(), text.take(groups.representatives)
        ends = np.cumsum([len(part.dictionary) for part in parts[:-1]])
        lookups = np.split(new_codes.astype(code_dtype(len(text))), ends)
        codes = [lookup.take(part.codes) for lookup, part in zip(lookups, parts, strict=True)]
        return DictionaryArray(np.concatenate(codes), text)

    def detach(self, values: DictionaryArray) -> DictionaryArray:
        return values.pruned()

    def to_batch(self, values: DictionaryArray) -> Array:
        return values.decode()

    def from_batch(self, batch: Array) -> DictionaryArray:
        return DictionaryArray.encode(batch)

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.full(shape, "", dtype)

    def row_bytes(self, values: DictionaryArray) -> Array:
        values = values.trimmed()
        sizes = (values.text.lengths + _LENGTH_PREFIX_BYTES).take(values.codes)
        return np.asarray(sizes.sum(tuple(range(1, sizes.ndim))))

    def map_values(self, values: DictionaryArray, function: Callable[[Array], Array]) -> Array:
        values = values.trimmed()
        return function(values.values).take(values.codes)

    def map_rows(self, values: DictionaryArray, function: Callable[[Array], Array]) -> DictionaryArray:
        return DictionaryArray(function(values.codes), values.dictionary)

    def to_buffers(self, values: DictionaryArray) -> list[Array]:
        """The codes, the offset of each distinct value, and those values in UTF-8."""
        values = values.pruned()
        text = values.text
        return [np.ascontiguousarray(values.codes, code_dtype(len(text))), text.offsets, text.data]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> DictionaryArray:
        offsets = np.require(np.frombuffer(shared[0], np.int64), requirements="A")
        return DictionaryArray(per_row, TextArray(np.frombuffer(shared[1], np.uint8), offsets)).trimmed()


class BytesType(ColumnType[BytesArray]):
    """Binary values, in a `BytesArray`."""

    fixed_size = False

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> BytesArray:
        return BytesArray(np.empty((0, *shape), object))

    def concat(self, parts: Sequence[BytesArray]) -> BytesArray:
        return BytesArray(np.concatenate([part.items for part in parts]))

    def detach(self, values: BytesArray) -> BytesArray:
        return values

    def to_batch(self, values: BytesArray) -> Array:
        return values.items

    def from_batch(self, batch: Array) -> BytesArray:
        return BytesArray(batch)

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.full(shape, b"", object)

    def row_bytes(self, values: BytesArray) -> Array:
        sizes = values.lengths + _LENGTH_PREFIX_BYTES
        return np.asarray(sizes.sum(tuple(range(1, sizes.ndim))))

    def map_values(self, values: BytesArray, function: Callable[[Array], Array]) -> Array:
        return function(values.items.reshape(-1)).reshape(values.shape)

    def map_rows(self, values: BytesArray, function: Callable[[Array], Array]) -> BytesArray:
        return BytesArray(function(values.items))

    def to_buffers(self, values: BytesArray) -> list[Array]:
        """Where each value starts and ends, and all their bytes."""
        lengths = values.lengths
        stops = lengths.cumsum().reshape(lengths.shape)
        data = b"".join(values.items.ravel().tolist())
        return [np.stack([stops - lengths, stops], -1), np.frombuffer(data, np.uint8)]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> BytesArray:
        items = objects(bytes(shared[0][start:stop]) for start, stop in per_row.reshape(-1, 2).tolist())
        return BytesArray(items.reshape(per_row.shape[:-1]))


class ListType(ColumnType[Ragged]):
    """Rows of any length, in a `Ragged` whose values are of `item_type`."""

    fixed_size = False

    def __init__(self, item_type: ColumnType[Any]) -> None:
        self.item_type = item_type

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Ragged:
        return ragged.of_lengths(self.item_type.empty(dtype, shape[1:]), [])

    def concat(self, parts: Sequence[Ragged]) -> Ragged:
        items = self.item_type.concat([part.values for part in parts])
        return ragged.of_lengths(items, np.concatenate([part.lengths for part in parts]))

    def detach(self, values: Ragged) -> Ragged:
        return values.with_values(self.item_type.detach(values.values))

    def to_batch(self, values: Ragged) -> Any:
        return values.with_values(self.item_type.to_batch(values.values))

    def from_batch(self, batch: Ragged) -> Ragged:
        return batch.with_values(self.item_type.from_batch(batch.values))

    def contents(self, values: Ragged) -> list[Array]:
        return [values.lengths, *self.item_type.contents(values.values)]

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        return ragged.of_lengths(self.item_type.blank_batch(dtype, (0, *shape[2:])), np.zeros(shape[0]))

    def row_bytes(self, values: Ragged) -> Array:
        if self.item_type.fixed_size:
            return np.asarray(values.lengths * values.values[:1].nbytes + _LENGTH_PREFIX_BYTES)
        return ragged.row_sums(values, self.item_type.row_bytes(values.values)) + _LENGTH_PREFIX_BYTES

    def map_values(self, values: Ragged, function: Callable[[Array], Array]) -> Any:
        return values.with_values(self.item_type.map_values(values.values, function))

    def map_rows(self, values: Ragged, function: Callable[[Array], Array]) -> Ragged:
        return values.take(function(np.arange(len(values))))

    def to_buffers(self, values: Ragged) -> list[Array]:
        """Where each row starts and ends, the type of the first of the items' buffers as JSON, and those buffers."""
        entries, *others = self.item_type.to_buffers(values.values)
        description = json.dumps([entries.dtype.str, entries.shape]).encode()
        spans = np.stack([values.offsets[:-1], values.offsets[1:]], 1)
        return [spans, np.frombuffer(description, np.uint8), entries, *others]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> Ragged:
        entry_dtype, shape = json.loads(bytes(shared[0]))
        start, stop = (per_row[0, 0], per_row[-1, 1]) if len(per_row) else (0, 0)
        entries = np.frombuffer(shared[1], entry_dtype).reshape(shape)[start:stop]
        # A few rows must not keep the items of a whole frame alive.
        entries = entries.copy() if 2 * len(entries) < shape[0] else np.require(entries, requirements="A")
        items = self.item_type.from_buffers(entries, shared[2:], dtype)
        return ragged.of_lengths(items, per_row[:, 1] - per_row[:, 0])


class SparseType(ColumnType[SparseRows]):
    """Rows that are mostly zeros, in `SparseRows`."""

    fixed_size = False

    def __init__(self, lists: ColumnType[Ragged]) -> None:
        self.lists = lists

    def empty(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> SparseRows:
        (width,) = shape
        return SparseRows(self.lists.empty(ragged.index_dtype(width), (0,)), self.lists.empty(dtype, (0,)), width)

    def concat(self, parts: Sequence[SparseRows]) -> SparseRows:
        indices = self.lists.concat([part.indices for part in parts])
        values = indices.with_values(np.concatenate([part.values.values for part in parts]))
        return SparseRows(indices, values, parts[0].width)

    def detach(self, values: SparseRows) -> SparseRows:
        return values

    def to_batch(self, values: SparseRows) -> Any:
        return values.to_scipy()

    def from_batch(self, batch: Any) -> SparseRows:
        return SparseRows.from_scipy(batch)

    def contents(self, values: SparseRows) -> list[Array]:
        return [*self.lists.contents(values.indices), values.values.values]

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Any:
        return ragged.scipy_sparse().csr_array(shape, dtype=dtype)

    def row_bytes(self, values: SparseRows) -> Array:
        return np.asarray(self.lists.row_bytes(values.indices) + self.lists.row_bytes(values.values))

    def map_values(self, values: SparseRows, function: Callable[[Array], Array]) -> Any:
        """The function is not shown the zeros."""
        return SparseRows(values.indices, values.values.with_values(function(values.values.values)), values.width)

    def map_rows(self, values: SparseRows, function: Callable[[Array], Array]) -> SparseRows:
        return values.take(function(np.arange(len(values))))

    def to_buffers(self, values: SparseRows) -> list[Array]:
        """Where each row starts and ends, the width, and two buffers each for the indices and the values."""
        spans, *indices = self.lists.to_buffers(values.indices)
        return [spans, np.array([values.width], np.int64), *indices, *self.lists.to_buffers(values.values)[1:]]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> SparseRows:
        width = int(np.frombuffer(shared[0], np.int64)[0])
        indices = self.lists.from_buffers(per_row, shared[1:3], ragged.index_dtype(width))
        return SparseRows(indices, self.lists.from_buffers(per_row, shared[3:], dtype), width)


DENSE: ColumnType[Any] = DenseType()
DICTIONARY: ColumnType[Any] = DictionaryType()
BYTES: ColumnType[Any] = BytesType()
LIST_OF: dict[ColumnType[Any], ColumnType[Any]] = {item: ListType(item) for item in (DENSE, DICTIONARY, BYTES)}
SPARSE: ColumnType[Any] = SparseType(LIST_OF[DENSE])


def type_of(values: Values) -> ColumnType[Any]:
    if isinstance(values, np.ndarray):
        return DENSE
    if isinstance(values, Ragged):
        return LIST_OF[type_of(values.values)]
    if isinstance(values, BytesArray):
        return BYTES
    return SPARSE if isinstance(values, SparseRows) else DICTIONARY
