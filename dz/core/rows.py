"""Rows of known length: the one abstraction that sources, steps and the writer share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.column_types import type_of
from dz.core.schema import Array, Field, Schema, row_bytes
from dz.core.table import Table
from dz.core.units import ceil_div

# Two hidden int64 columns give each row an identity. No user's column starts with NUL.
ORIGIN = "\0origin"  # The source part's number, shifted by ORIGIN_BITS, plus the row's number in it.
IDENTITY = "\0identity"  # A hash of the part's name and the row's number; differs between copies of a row.
ORIGIN_BITS = 40
HIDDEN: Schema = dict.fromkeys((ORIGIN, IDENTITY), Field(np.dtype(np.int64)))

SCAN_BYTES = 8 << 20
# Each column of a table costs some microseconds, so a table of thousands of them may be larger.
_COLUMNS_PER_SCAN, _MOST_SCANS = 1024, 4


def table_bytes(columns: int) -> int:
    """The usual size of a table of so many columns."""
    return SCAN_BYTES * min(_MOST_SCANS, ceil_div(max(1, columns), _COLUMNS_PER_SCAN))


def rows_per_table(bytes_per_row: int, columns: int) -> int:
    """How many rows of that size make a table of the usual size."""
    return max(1, table_bytes(columns) // max(1, bytes_per_row))


class Rows(ABC):
    """A lazy, picklable sequence of rows. A task is sent a `slice`, and `scan`s it.

    A subclass sets `schema` and implements `__len__` and `scan`; most derive from `RangeRows` instead.
    `columns` is never empty, and a table holds exactly those columns.
    """

    schema: Schema

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        """The rows from `start` to `stop`, in order, in tables of about `SCAN_BYTES` at most (or of one row)."""

    def slice(self, start: int, stop: int) -> "Rows":
        """A range of rows. Whatever holds much (data, a list of files) overrides this to hold only its share."""
        return self if (start, stop) == (0, len(self)) else Sliced(self, start, stop)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        """The rows from `start` to `stop` as one table."""
        parts = list(self.scan(start, stop, columns))
        return tables.concat(parts) if parts else tables.empty(self.project(columns))

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        """Rows by number, in the order given, by one read for each run of neighbours."""
        if not len(indices):
            return tables.empty(self.project(columns))
        wanted, inverse = np.unique(indices, return_inverse=True)
        runs = np.split(wanted, np.flatnonzero(np.diff(wanted) > 1) + 1)
        table = tables.concat([self.read(int(run[0]), int(run[-1]) + 1, columns) for run in runs])
        return table if np.array_equal(wanted, indices) else tables.take(table, inverse)

    def band_rows(self) -> int:
        """The rows that are decoded together, so that reading fewer costs as much."""
        parts = getattr(self, "parts", None) or ([self.inner] if hasattr(self, "inner") else [])
        return max((part.band_rows() for part in parts), default=1)

    def project(self, columns: Sequence[str]) -> Schema:
        return {name: self.schema[name] for name in columns}

    def scan_rows(self, columns: Sequence[str]) -> int:
        """How many rows of these columns make a table of the usual size."""
        return rows_per_table(row_bytes(self.project(columns)), len(columns))


class RangeRows(Rows):
    """Rows of which any range can be read directly."""

    @abstractmethod
    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table: ...

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        step = self.scan_rows(columns)
        for at in range(start, stop, step):
            yield self.read(at, min(at + step, stop), columns)


class Sliced(Rows):
    """A range of other rows."""

    def __init__(self, inner: Rows, start: int, stop: int) -> None:
        self.schema, self.inner, self.start, self.stop = inner.schema, inner, start, stop

    def __len__(self) -> int:
        return self.stop - self.start

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        return self.inner.scan(self.start + start, self.start + stop, columns)

    def slice(self, start: int, stop: int) -> Rows:
        return Sliced(self.inner, self.start + start, self.start + stop)


class InMemory(RangeRows):
    """A table as rows."""

    def __init__(self, table: Table) -> None:
        self.schema, self.table = tables.schema_of(table), table

    def __len__(self) -> int:
        return tables.length(self.table)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return {name: self.table[name][start:stop] for name in columns}

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        measured = [name for name in columns if self.schema[name].kind in "LSC"]
        for table in super().scan(start, stop, columns):
            yield from tables.split_by_bytes(table, SCAN_BYTES) if measured else [table]

    def slice(self, start: int, stop: int) -> Rows:
        part = tables.cut(self.table, start, stop)
        return InMemory({name: type_of(values).detach(values) for name, values in part.items()})


class Concat(Rows):
    """Rows with one schema, end to end."""

    def __init__(self, schema: Schema, parts: Sequence[Rows]) -> None:
        self.schema = schema
        self.parts = [part for part in parts if len(part)]
        self.bounds = np.cumsum([0, *map(len, self.parts)])

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def _overlaps(self, start: int, stop: int) -> Iterator[tuple[Rows, int, int]]:
        for index in range(int(self.bounds.searchsorted(start, "right")) - 1, int(self.bounds.searchsorted(stop))):
            first, part = int(self.bounds[index]), self.parts[index]
            if start < stop:
                yield part, max(start - first, 0), min(stop - first, len(part))

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        for part, first, last in self._overlaps(start, stop):
            yield from part.scan(first, last, columns)

    def slice(self, start: int, stop: int) -> Rows:
        return Concat(self.schema, [part.slice(first, last) for part, first, last in self._overlaps(start, stop)])

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        if len(self.parts) == 1:
            return self.parts[0].take(indices, columns)
        if not len(indices):
            return tables.empty(self.project(columns))
        owners = self.bounds.searchsorted(indices, "right") - 1
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        taken = []
        for group in groups:
            owner = owners[group[0]]
            taken.append(self.parts[owner].take(indices[group] - self.bounds[owner], columns))
        table = tables.concat(taken)
        return table if np.all(order[1:] > order[:-1]) else tables.take(table, np.argsort(order))


class Zipped(Rows):
    """Rows of one length, side by side."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.schema = {name: field for part in parts for name, field in part.schema.items()}
        self.parts = list(parts)

    def __len__(self) -> int:
        return len(self.parts[0])

    def _columns_by_part(self, columns: Sequence[str]) -> list[tuple[Rows, list[str]]]:
        pairs = [(part, [name for name in columns if name in part.schema]) for part in self.parts]
        return [(part, names) for part, names in pairs if names]

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        streams = [part.scan(start, stop, names) for part, names in self._columns_by_part(columns)]
        held: list[Table] = [{} for _ in streams]
        while start < stop:
            for index, stream in enumerate(streams):
                while not held[index] or not tables.length(held[index]):
                    held[index] = next(stream)
            count = min(map(tables.length, held))
            yield {name: values[:count] for table in held for name, values in table.items()}
            held = [tables.cut(table, count, tables.length(table)) for table in held]
            start += count

    def slice(self, start: int, stop: int) -> Rows:
        return Zipped([part.slice(start, stop) for part in self.parts])

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        taken = (part.take(indices, names) for part, names in self._columns_by_part(columns))
        return {name: values for table in taken for name, values in table.items()}
