"""New rows for a list, bytes or sparse column, in the type that a store was fitted on."""

from typing import Any, cast

import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.arrays import BytesArray, DictionaryArray, Values, objects
from dz.core.parsing import coerce
from dz.core.ragged import Ragged, SparseRows
from dz.core.schema import Field
from dz.errors import BadRowError, StepError

_ANY_DEPTH = 64  # That of a batch of empty lists.


def coerce_rows(data: Any, field: Field, place: str) -> Values:
    """A batch as `field`, which is a list, bytes or sparse. One row by itself is a batch of one."""
    if field.is_sparse:
        return _sparse_rows(data, field, place)
    if isinstance(data, DictionaryArray | BytesArray):
        data = tables.plain(data)
    if not field.is_list:
        items = np.asarray(bytes(data) if isinstance(data, bytearray | memoryview) else data, object)
        return _items(items[None] if items.shape == field.shape else items, field, place)
    rows = _lists(data, field, place)
    try:
        return rows.with_values(_items(rows.values, field.item, place))
    except BadRowError as error:
        raise BadRowError(str(error), ragged.row_of_item(rows, error.row)) from None


def _items(items: Any, field: Field, place: str) -> Values:
    if not len(items):
        empty: Values = field.column_type.empty(field.dtype, field.shape)
        return empty
    if items.shape[1:] != field.shape:
        expected = "bytes, such as a file's content" if field.is_bytes and not field.shape else field.shape
        raise StepError(f"{place} has values of the shape {items.shape[1:]}, but each must be {expected}.")
    if not field.is_bytes:
        return coerce(tables.plain(items) if isinstance(items, BytesArray) else items, field, place)
    values = tables.plain(items)
    for position, item in enumerate(values.reshape(-1).tolist()):
        if not isinstance(item, bytes | bytearray | memoryview | str | None):
            raise BadRowError(f"{place} holds {type(item).__name__}, but must be bytes.", position // field.size)
    return tables.as_bytes(values)


def _lists(data: Any, field: Field, place: str) -> Ragged:
    if isinstance(data, Ragged):
        return data
    rows = data.to_numpy() if hasattr(data, "to_numpy") else data
    if rows is not None and not _is_sequence(rows):
        raise StepError(f"{place} must be a list, or a list for each row, but is {type(data).__name__}.")
    # An array of objects has a row in each, even if it is empty or all of them are missing.
    is_batch = isinstance(rows, np.ndarray) and rows.dtype == object and all(map(_is_missing, rows.flat))
    if rows is None or (not is_batch and _depth(rows) <= len(field.shape)):
        rows = [rows]
    rows = [() if _is_missing(row) else row for row in rows]
    if not all(map(_is_sequence, rows)):
        raise StepError(f"{place} has lists in some rows and single values in others.")
    # Python's own values stay as they are: NumPy would turn [1, "a"] into text, and round large integers.
    filled = [row if isinstance(row, np.ndarray) else np.array(row, object) for row in rows if len(row)]
    if len({row.dtype for row in filled}) > 1:
        filled = [row.astype(object) for row in filled]
    try:
        return ragged.of_lengths(np.concatenate(filled or [objects([])]), [len(row) for row in rows])
    except ValueError:
        raise StepError(f"{place} has items of different shapes. Each must be {field.item.shape}.") from None


def _is_sequence(item: Any) -> bool:
    return isinstance(item, list | tuple) or (isinstance(item, np.ndarray) and item.ndim > 0)


def _is_missing(item: Any) -> bool:
    return item is None or type(item).__name__ == "NAType" or (isinstance(item, float) and item != item)


def _depth(item: Any) -> int:
    """How many axes it has, along its first item that has any values."""
    if isinstance(item, np.ndarray) and item.dtype != object:
        return item.ndim
    if not _is_sequence(item):
        return 0
    telling = (each for each in item if not _is_missing(each) and (not _is_sequence(each) or len(each)))
    first = next(telling, None)
    if first is None:
        return _ANY_DEPTH if any(map(_is_sequence, item)) else 1
    return 1 + _depth(first)


def _sparse_rows(data: Any, field: Field, place: str) -> SparseRows:
    if not isinstance(data, SparseRows):
        try:
            matrix = data if hasattr(data, "tocsr") else np.asarray(data)
            data = SparseRows.from_scipy(
                ragged.scipy_sparse().csr_array(matrix.reshape(1, -1) if matrix.ndim == 1 else matrix)
            )
        except (TypeError, ValueError):
            raise StepError(f"{place} must be a matrix of numbers, sparse or dense.") from None
    if data.shape[1:] != field.shape:
        raise StepError(f"{place} has the shape {data.shape}, but a row of it must be {field.shape}.")
    values = coerce_rows(data.values, Field(field.dtype, (None,)), place)
    return SparseRows(data.indices, cast(Ragged, values), data.width)
