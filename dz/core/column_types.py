"""Column types: how the values of a column are held, and what can be done with them whatever they mean.

Code outside this module takes, slices, joins, measures and serialises columns through `ColumnType`, and does not ask
which type it has. A new type is a subclass here, and a line in `type_of` and in `Field.column_type`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]

# Text reaches users as object arrays of `str`. No other kind of object array exists inside dz.
TEXT: np.dtype[Any] = np.dtype(object)

# What Python spends on a `str` besides its characters, and the reference to it.
STRING_OVERHEAD_BYTES = 56
# Zarr stores each string's length in front of it.
_LENGTH_PREFIX_BYTES = 4


def objects(items: Iterable[Any]) -> Array:
    """A flat object array, whatever the items are."""
    return np.fromiter(items, object)


def code_dtype(count: int) -> np.dtype[Any]:
    """The smallest signed integer type that holds -1 to `count`."""
    return np.min_scalar_type(-count - 1)


class DictionaryArray:
    """Text as `values[codes]`, so that work is done once for each distinct value. Missing text is `""`.

    `values` is a flat object array of `str`. It may hold values that no code uses, and may repeat one.
    """

    __slots__ = ("codes", "values")
    dtype = TEXT

    def __init__(self, codes: Array, values: Array) -> None:
        self.codes = codes
        self.values = values

    @staticmethod
    def encode(strings: Array) -> "DictionaryArray":
        """Code an array of `str`, of any shape."""
        seen: dict[str, int] = {}
        codes = [seen.setdefault(string, len(seen)) for string in strings.ravel().tolist()]
        return DictionaryArray(np.array(codes, code_dtype(strings.size)).reshape(strings.shape), objects(seen))

    def decode(self) -> Array:
        return self.values.take(self.codes) if self.codes.size else np.empty(self.codes.shape, TEXT)

    def pruned(self) -> "DictionaryArray":
        """The same text without the values that no code uses."""
        used = np.zeros(len(self.values), bool)
        used[self.codes.ravel()] = True
        if used.all():
            return self
        new_codes = (np.cumsum(used) - 1).astype(self.codes.dtype)
        return DictionaryArray(new_codes.take(self.codes), self.values[used])

    def trimmed(self) -> "DictionaryArray":
        """`pruned`, where it surely pays: a few rows that were cut from many still hold the values of all."""
        return self.pruned() if len(self.values) > self.codes.size else self

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """What the rows weigh in memory."""
        values = self.trimmed().values
        return self.codes.nbytes + STRING_OVERHEAD_BYTES * len(values) + sum(map(len, values.tolist()))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "DictionaryArray":
        return DictionaryArray(self.codes[index], self.values)

    def take(self, indices: Array, axis: int = 0) -> "DictionaryArray":
        return DictionaryArray(self.codes.take(indices, axis), self.values)


# The values of one column. Every kind has `dtype`, `shape`, `nbytes`, `len`, slicing and `take`, as an array does.
Values: TypeAlias = Array | DictionaryArray
V = TypeVar("V", bound=Values)


class ColumnType(ABC, Generic[V]):
    """One way to hold a column's values. It has no state: there is one instance of each subclass."""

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
        """The values as users see them."""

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
        if all(part.values is parts[0].values for part in parts):
            return DictionaryArray(np.concatenate([part.codes for part in parts]), parts[0].values)
        parts = [part.trimmed() for part in parts]
        seen: dict[str, int] = {}
        lookups = [[seen.setdefault(value, len(seen)) for value in part.values.tolist()] for part in parts]
        dtype = code_dtype(len(seen))
        codes = [np.array(lookup, dtype).take(part.codes) for lookup, part in zip(lookups, parts, strict=True)]
        return DictionaryArray(np.concatenate(codes), objects(seen))

    def detach(self, values: DictionaryArray) -> DictionaryArray:
        return values.pruned()

    def to_batch(self, values: DictionaryArray) -> Array:
        return values.decode()

    def blank_batch(self, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
        return np.full(shape, "", dtype)

    def row_bytes(self, values: DictionaryArray) -> Array:
        def value_bytes(strings: Array) -> Array:
            return np.fromiter(map(len, strings.tolist()), np.int64, len(strings)) + _LENGTH_PREFIX_BYTES

        sizes = self.map_values(values, value_bytes)
        return np.asarray(sizes.sum(tuple(range(1, sizes.ndim))))

    def map_values(self, values: DictionaryArray, function: Callable[[Array], Array]) -> Array:
        values = values.trimmed()
        return function(values.values).take(values.codes)

    def map_rows(self, values: DictionaryArray, function: Callable[[Array], Array]) -> DictionaryArray:
        return DictionaryArray(function(values.codes), values.values)

    def to_buffers(self, values: DictionaryArray) -> list[Array]:
        """The codes, the offset of each distinct value, and those values in UTF-8."""
        values = values.pruned()
        encoded = [value.encode("utf-8", "surrogatepass") for value in values.values.tolist()]
        codes = np.ascontiguousarray(values.codes, code_dtype(len(encoded)))
        offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
        return [codes, offsets, np.frombuffer(b"".join(encoded), np.uint8)]

    def from_buffers(self, per_row: Array, shared: Sequence[memoryview], dtype: np.dtype[Any]) -> DictionaryArray:
        offsets, data = np.frombuffer(shared[0], np.int64), bytes(shared[1])
        starts, stops, codes = offsets[:-1], offsets[1:], per_row
        if len(starts) > codes.size:
            used, inverse = np.unique(codes, return_inverse=True)
            starts, stops, codes = starts[used], stops[used], inverse.reshape(codes.shape).astype(codes.dtype)
        spans = zip(starts.tolist(), stops.tolist(), strict=True)
        if data.isascii():
            text = data.decode()
            return DictionaryArray(codes, objects([text[start:stop] for start, stop in spans]))
        strings = [data[start:stop].decode("utf-8", "surrogatepass") for start, stop in spans]
        return DictionaryArray(codes, objects(strings))


DENSE: ColumnType[Any] = DenseType()
DICTIONARY: ColumnType[Any] = DictionaryType()


def type_of(values: Values) -> ColumnType[Any]:
    return DICTIONARY if isinstance(values, DictionaryArray) else DENSE
