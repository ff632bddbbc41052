"""Rows that read nothing themselves."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Array
from dz.core.column_types import type_of
from dz.core.rows import RangeRows, Rows
from dz.core.table import Table


class RenamedRows(Rows):
    """Some columns of other rows, in the order of `names`, which maps each to its name there."""

    def __init__(self, inner: Rows, names: Mapping[str, str]) -> None:
        self.schema = {name: inner.schema[old] for name, old in names.items()}
        self.inner, self.names = inner, names

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        for table in self.inner.scan(start, stop, [self.names[name] for name in columns]):
            yield {name: table[self.names[name]] for name in columns}

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        table = self.inner.take(indices, [self.names[name] for name in columns])
        return {name: table[self.names[name]] for name in columns}

    def slice(self, start: int, stop: int) -> Rows:
        return RenamedRows(self.inner.slice(start, stop), self.names)


class RepeatedRows(RangeRows):
    """Each row of `table` many times over: its row `i` lasts until row `ends[i]`."""

    def __init__(self, table: Table, ends: Array) -> None:
        self.schema, self.table, self.ends = tables.schema_of(table), table, ends

    def __len__(self) -> int:
        return int(self.ends[-1])

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return self.take(np.arange(start, stop), columns)

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        return tables.take({name: self.table[name] for name in columns}, self.ends.searchsorted(indices, "right"))

    def slice(self, start: int, stop: int) -> Rows:
        first, last = self.ends.searchsorted([start, stop])
        table = {name: type_of(values).detach(values[first : last + 1]) for name, values in self.table.items()}
        return RepeatedRows(table, np.minimum(self.ends[first : last + 1], stop) - start)
