"""Rows in flight: a `Table` is a batch whose text columns are dictionary coded.

A table's arrays may be read-only, and may be shared with other tables: never write into one.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dz.core.column_types import Array, DictionaryArray, Values, objects, type_of
from dz.core.schema import Batch, Field, Schema

Table: TypeAlias = dict[str, Values]


def as_values(data: Any) -> Values:
    """Bring an array from outside into one of the types that `Field` allows.

    Raises
    ------
    TypeError
        Its message completes the sentence "The column holds …", for the caller to place.
    """
    if isinstance(data, DictionaryArray):
        return data
    if isinstance(data, np.ma.MaskedArray) and np.ma.is_masked(data):
        raise TypeError("masked values; fill them first")
    try:
        array = np.asarray(data)
    except ValueError:
        raise TypeError("rows of different shapes") from None
    kind = array.dtype.kind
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


def _from_objects(array: Array) -> Values:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds <= {str}:
        return DictionaryArray.encode(array)
    present = [item for item in items if item is not None and not (isinstance(item, float) and item != item)]
    if present and all(isinstance(item, str | bytes) for item in present):
        try:
            strings = [s.decode() if isinstance(s, bytes) else str(s) if isinstance(s, str) else "" for s in items]
        except UnicodeDecodeError:
            raise TypeError("bytes that are not UTF-8 text; turn them into a uint8 array") from None
        return DictionaryArray.encode(objects(strings).reshape(array.shape))
    if all(isinstance(item, np.ndarray | list | tuple) for item in items):
        try:
            stacked = np.array(items)
        except ValueError:
            raise TypeError("arrays of different shapes") from None
        if stacked.dtype.kind != "O" or all(isinstance(item, str) for item in stacked.flat):
            return as_values(stacked.reshape(array.shape + stacked.shape[1:]))
    elif all(isinstance(item, int | float | complex | np.number | np.bool_) for item in present):
        numbers = np.array([np.nan if item is None else item for item in items]).reshape(array.shape)
        whole = [item for item in present if isinstance(item, int | np.integer)]
        if numbers.dtype.kind == "O" or (numbers.dtype.kind == "f" and any(int(float(i)) != i for i in whole)):
            raise TypeError("whole numbers too large to keep exactly; turn them into text")
        return numbers
    names = ", ".join(sorted(kind.__name__ for kind in kinds))
    raise TypeError(f"Python objects ({names}) that are not all text, all numbers, or all arrays of one shape")


def field_of(values: Values) -> Field:
    return Field(values.dtype, values.shape[1:])


def schema_of(table: Table) -> Schema:
    return {name: field_of(values) for name, values in table.items()}


def plain(values: Values) -> Array:
    """The array that users see."""
    return type_of(values).to_batch(values)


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
    sizes = [type_of(values).row_bytes(values) for values in table.values()]
    ends = np.cumsum(sum(sizes))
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
