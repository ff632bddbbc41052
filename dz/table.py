"""Rows in flight: a `Table` is a batch whose text columns are dictionary coded.

A table's arrays may be read-only, and may be shared with other tables: never write into one.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from dz.schema import TEXT, Array, Batch, Field, Schema


class Text:
    """Text as `values[codes]`, so that work is done once for each distinct value. Missing text is `""`.

    `values` is a flat object array of `str`. It may hold values that no code uses, and may repeat one.
    """

    __slots__ = ("codes", "values")
    dtype = TEXT

    def __init__(self, codes: Array, values: Array) -> None:
        self.codes = codes
        self.values = values

    @staticmethod
    def encode(strings: Array) -> "Text":
        """Code an array of `str`, of any shape."""
        seen: dict[str, int] = {}
        codes = np.array([seen.setdefault(s, len(seen)) for s in strings.ravel().tolist()], code_dtype(strings.size))
        return Text(codes.reshape(strings.shape), objects(seen))

    def decode(self) -> Array:
        return self.values.take(self.codes) if self.codes.size else np.empty(self.codes.shape, TEXT)

    def pruned(self) -> "Text":
        """The same text without the values that no code uses."""
        used = np.zeros(len(self.values), bool)
        used[self.codes.ravel()] = True
        if used.all():
            return self
        return Text((np.cumsum(used) - 1).astype(self.codes.dtype).take(self.codes), self.values[used])

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def nbytes(self) -> int:
        """About what the rows weigh in memory, judged from a few values."""
        some = self.values[:: max(1, len(self.values) // 32)]
        each = 56 + sum(map(len, some)) // max(1, len(some))
        return self.codes.nbytes + each * min(len(self.values), self.codes.size)

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: Any) -> "Text":
        return Text(self.codes[index], self.values)

    def take(self, indices: Array, axis: int = 0) -> "Text":
        return Text(self.codes.take(indices, axis), self.values)


Values: TypeAlias = Array | Text
Table: TypeAlias = dict[str, Values]


def objects(items: Iterable[Any]) -> Array:
    """A flat object array, whatever the items are."""
    return np.fromiter(items, object)


def code_dtype(count: int) -> np.dtype[Any]:
    """The smallest signed integer type that holds -1 to `count`."""
    return np.min_scalar_type(-count - 1)


def as_values(data: Any) -> Values:
    """Bring an array from outside into one of the types that `Field` allows.

    Raises
    ------
    TypeError
        Its message completes the sentence "The column holds …", for the caller to place.
    """
    if isinstance(data, Text):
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
    if kind in "UT":
        return Text.encode(array)
    if kind in "SO":
        return _from_objects(array)
    raise TypeError(f"{array.dtype}, which is neither numbers, text nor times")


def _from_objects(array: Array) -> Values:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds <= {str}:
        return Text.encode(array)
    present = [item for item in items if item is not None and not (isinstance(item, float) and item != item)]
    if present and all(isinstance(item, str | bytes) for item in present):
        try:
            strings = [s.decode() if isinstance(s, bytes) else str(s) if isinstance(s, str) else "" for s in items]
        except UnicodeDecodeError:
            raise TypeError("bytes that are not UTF-8 text; turn them into a uint8 array") from None
        return Text.encode(objects(strings).reshape(array.shape))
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
    return values.decode() if isinstance(values, Text) else values


def to_batch(table: Table) -> Batch:
    return {name: plain(values) for name, values in table.items()}


def empty(schema: Schema) -> Table:
    """A table of no rows."""
    return {name: as_values(np.empty((0, *field.shape), field.dtype)) for name, field in schema.items()}


def length(table: Mapping[str, Values]) -> int:
    return len(next(iter(table.values())))


def nbytes(table: Table) -> int:
    return sum(values.nbytes for values in table.values())


def cut(table: Table, start: int, stop: int) -> Table:
    """A range of rows, without a copy."""
    return {name: values[start:stop] for name, values in table.items()}


def take(table: Table, indices: Array) -> Table:
    return {name: values.take(indices, 0) for name, values in table.items()}


def pieces(table: Table, rows: int) -> Iterator[Table]:
    """The table in pieces of at most `rows` rows."""
    for start in range(0, length(table), rows):
        yield cut(table, start, start + rows)


def concat_values(parts: Sequence[Values]) -> Values:
    if len(parts) == 1:
        return parts[0]
    texts = [part for part in parts if isinstance(part, Text)]
    if not texts:
        return np.concatenate([plain(part) for part in parts])
    if all(text.values is texts[0].values for text in texts):
        return Text(np.concatenate([text.codes for text in texts]), texts[0].values)
    texts = [text.pruned() if len(text.values) > text.codes.size else text for text in texts]
    seen: dict[str, int] = {}
    lookups = [[seen.setdefault(value, len(seen)) for value in text.values.tolist()] for text in texts]
    dtype = code_dtype(len(seen))
    codes = [np.array(lookup, dtype).take(text.codes) for lookup, text in zip(lookups, texts, strict=True)]
    return Text(np.concatenate(codes), objects(seen))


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
