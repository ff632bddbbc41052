"""Rows in flight: a `Table` is a batch whose text columns are dictionary coded.

A table's arrays may be read-only, and may be shared with other tables: never write into one.
"""

import contextlib
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dz.core import ragged
from dz.core.arrays import Array, BytesArray, DictionaryArray, Values, objects
from dz.core.column_types import type_of
from dz.core.exact import TOO_LARGE, exact_array
from dz.core.ragged import Ragged, SparseRows
from dz.core.schema import Batch, Field, Schema

Table: TypeAlias = dict[str, Values]


def as_values(data: Any) -> Values:
    """Bring an array from outside into one of the types that `Field` allows.

    Raises
    ------
    TypeError
        Its message completes the sentence "The column holds …", for the caller to place.
    """
    try:
        return _as_values(data)
    except OverflowError:
        raise TypeError(TOO_LARGE) from None


def _as_values(data: Any) -> Values:
    if isinstance(data, DictionaryArray | BytesArray | SparseRows):
        return data
    if isinstance(data, Ragged):
        return data.with_values(_as_items(data.values))
    if hasattr(data, "tocsr"):
        return _from_scipy(data)
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise TypeError("masked values; fill them first")
    try:
        array = exact_array(data)
    except ValueError:
        return _from_rows(data)
    kind = array.dtype.kind
    if kind == "S" and isinstance(data, list | tuple):
        array = np.array(data, object)  # NumPy cuts NULs off the end of its own bytes.
    if kind in "biufcmM":
        if array.dtype.char in "gG":
            raise TypeError(f"{array.dtype}, which Zarr cannot store; cast it to float64")
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    if kind == "U" and array.nbytes:
        # NumPy turns a number that is no character into a broken `str`, without an error.
        code_points = np.ascontiguousarray(array, array.dtype.newbyteorder("=")).view(np.uint32)
        if code_points.max() > sys.maxunicode:
            raise TypeError("text with characters that are not Unicode; save it again")
    if kind in "UT":
        return DictionaryArray.encode(array)
    if kind in "SO":
        return _from_objects(array)
    raise TypeError(f"{array.dtype}, which is neither numbers, text nor times")


def _as_items(data: Any) -> Values:
    items = as_values(data)
    if isinstance(items, Ragged):
        raise TypeError("lists of lists that differ in length; flatten them, or pad the inner ones")
    if 0 in items.shape[1:]:
        raise TypeError(f"lists whose items have the shape {items.shape[1:]}, and so no values")
    return items


def _from_scipy(matrix: Any) -> SparseRows:
    if matrix.ndim != 2 or matrix.dtype.char in "gG":
        raise TypeError(
            f"a sparse {matrix.dtype} array of shape {matrix.shape}; it must have two axes, and 64 bits at most"
        )
    return SparseRows.from_scipy(matrix)


def _is_missing(item: Any) -> bool:
    return item is None or (isinstance(item, float) and item != item)


def _from_rows(data: Iterable[Any]) -> Ragged:
    """Lists or arrays of different lengths. A missing one is empty."""
    rows = [() if _is_missing(row) else row for row in data]
    if not all(isinstance(row, list | tuple) or (isinstance(row, np.ndarray) and row.ndim) for row in rows):
        raise TypeError("lists in some rows and single values in others")
    filled = [row for row in rows if len(row)] or [row for row in rows if isinstance(row, np.ndarray)][:1]
    if filled and all(isinstance(row, np.ndarray) and row.dtype == filled[0].dtype for row in filled):  # type: ignore[union-attr]
        if len({np.shape(row)[1:] for row in filled}) > 1:
            raise TypeError("arrays of different shapes, where only the first axis may differ")
        items = np.concatenate(filled)
    else:
        items = objects(itertools.chain.from_iterable(filled))
    return ragged.of_lengths(_as_items(items), [len(row) for row in rows])


def _from_objects(array: Array) -> Values:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds <= {str}:
        return DictionaryArray.encode(array)
    if kinds == {int} or kinds == {float}:
        with contextlib.suppress(OverflowError):
            return array.astype(kinds.copy().pop())
    present = [item for item in items if not _is_missing(item)]
    if present and all(isinstance(item, str | bytes) for item in present):
        try:
            strings = [s.decode() if isinstance(s, bytes) else str(s) if isinstance(s, str) else "" for s in items]
        except UnicodeDecodeError:
            if array.dtype.kind == "S":
                raise TypeError(
                    "bytes that are not UTF-8 text; turn them into a uint8 array, or an object array of bytes"
                ) from None
            return as_bytes(array)
        return DictionaryArray.encode(objects(strings).reshape(array.shape))
    if all(isinstance(item, np.ndarray | list | tuple) for item in items):
        try:
            stacked = exact_array(items)
        except ValueError:
            if array.ndim != 1:
                raise TypeError("arrays of different shapes") from None
            return _from_rows(items)
        if stacked.dtype.kind == "S" and not any(isinstance(item, np.ndarray) for item in items):
            stacked = np.array(items, object)
        if array.ndim == 1 and stacked.shape[1:] == (0,):
            return _from_rows(items)
        if stacked.dtype.kind != "O" or all(isinstance(item, str | bytes) for item in stacked.flat):
            return as_values(stacked.reshape(array.shape + stacked.shape[1:]))
        if array.ndim == 1:
            return _from_rows(items)
    elif present and array.ndim == 1 and all(isinstance(item, np.ndarray | list | tuple) for item in present):
        return _from_rows(items)
    elif all(isinstance(item, int | float | complex | np.number | np.bool_) for item in present):
        numbers = exact_array([np.nan if item is None else item for item in items]).reshape(array.shape)
        if numbers.dtype.kind == "O":
            raise TypeError(TOO_LARGE)
        return numbers
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"Python objects ({names}) that are not all text, all numbers, or all lists or arrays")


def as_bytes(array: Array) -> BytesArray:
    """An object array of `bytes`, text (which becomes its UTF-8) and missing values."""

    def encoded(item: Any) -> bytes:
        if isinstance(item, str):
            return item.encode("utf-8", "surrogatepass")
        return b"" if _is_missing(item) else bytes(item)

    return BytesArray(objects(map(encoded, array.ravel().tolist())).reshape(array.shape))


def as_lists(values: Values) -> Ragged:
    """Rows that have a first axis, as lists."""
    if isinstance(values, Ragged):
        return values
    rows, length, *item_shape = values.shape
    items = type_of(values).map_rows(values, lambda array: array.reshape(rows * length, *item_shape))
    return ragged.of_lengths(items, np.full(rows, length))


def held_as(values: Values, field: Field) -> Values:
    """The same rows in the column type of `field`, where it is only by chance that they have another.

    Some rows of a list column may have one length or no items at all, and some of a bytes column may read as text.
    """
    if field.is_list and len(values.shape) > 1 and not isinstance(values, SparseRows):
        rows = as_lists(values)
        if not len(rows.values):
            return rows.with_values(field.item.column_type.empty(field.dtype, field.item.shape))
        return rows.with_values(held_as(rows.values, field.item))
    if field.is_bytes and field_of(values).kind == "O":
        return as_bytes(plain(values))
    return values


def field_of(values: Values) -> Field:
    is_bytes = isinstance(values.values if isinstance(values, Ragged) else values, BytesArray)
    return _shared_field(values.dtype, values.shape[1:], is_bytes, isinstance(values, SparseRows))


@functools.lru_cache(1024)
def _shared_field(dtype: np.dtype[Any], shape: tuple[Any, ...], is_bytes: bool, is_sparse: bool) -> Field:
    """One object for like columns, of which a table may have thousands: it is made, compared and unified once."""
    return Field(dtype, shape, is_bytes=is_bytes, is_sparse=is_sparse)


def schema_of(table: Table) -> Schema:
    return {name: field_of(values) for name, values in table.items()}


def plain(values: Values) -> Array:
    """What users see: an array, or for a list a `Ragged`, or for a sparse column a `csr_array`."""
    return type_of(values).to_batch(values)


def contents(values: Values) -> list[Array]:
    """NumPy arrays by which to compare or hash a column of any type."""
    return type_of(values).contents(values)


def to_batch(table: Table) -> Batch:
    return {name: plain(values) for name, values in table.items()}


def empty(schema: Schema) -> Table:
    """A table of no rows."""
    return {name: field.column_type.empty(field.dtype, field.shape) for name, field in schema.items()}


def length(table: Mapping[str, Values]) -> int:
    return len(next(iter(table.values())))


def nbytes(table: Table) -> int:
    return sum(values.nbytes for values in table.values())


def cut(table: Table, start: int, stop: int) -> Table:
    """A range of rows, without a copy."""
    return {name: values[start:stop] for name, values in table.items()}


def take(table: Table, indices: Array) -> Table:
    return {name: values.take(indices, 0) for name, values in table.items()}


def split_by_rows(table: Table, rows: int) -> Iterator[Table]:
    """The table in tables of at most `rows` rows."""
    for start in range(0, length(table), rows):
        yield cut(table, start, start + rows)


def split_by_bytes(table: Table, most_bytes: int) -> Iterator[Table]:
    """The table in tables whose measured size is about `most_bytes` at most, or else one row."""
    fixed_bytes = sum(values[:1].nbytes for values in table.values() if isinstance(values, np.ndarray))
    sizes = (type_of(values).row_bytes(values) for values in table.values() if not isinstance(values, np.ndarray))
    ends = np.cumsum(sum(sizes, np.full(length(table), fixed_bytes)))
    start = 0
    while start < len(ends):
        before = int(ends[start - 1]) if start else 0
        stop = max(start + 1, int(ends.searchsorted(before + most_bytes, "right")))
        yield cut(table, start, stop)
        start = stop


def concat_values(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    joined: Values = type_of(parts[0]).concat(parts)
    return joined


def concat(tables: Sequence[Table]) -> Table:
    """One or more tables with the same columns, end to end."""
    return {name: concat_values([table[name] for table in tables]) for name in tables[0]}


def regroup(tables: Iterable[Table], rows: int) -> Iterator[Table]:
    """The same rows in tables of exactly `rows` rows, and a shorter last one."""
    held: list[Table] = []
    count = 0
    for table in tables:
        start, total = 0, length(table)
        while count + total - start >= rows:
            stop = start + rows - count
            yield concat([*held, cut(table, start, stop)])
            held, count, start = [], 0, stop
        if start < total:
            held.append(cut(table, start, total))
            count += total - start
    if held:
        yield concat(held)
