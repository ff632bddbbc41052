"""Each row's identity, and the way back from a fault to the source's rows."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np

from dz.core import table as tables
from dz.core.hashing import hash_text, mix
from dz.core.rows import HIDDEN, IDENTITY, ORIGIN, ORIGIN_BITS, Rows
from dz.core.schema import Array
from dz.core.table import Table
from dz.errors import BadRowError, StepError, printable

_HIDDEN_ROWS = 1 << 16


class NumberedRows(Rows):
    """Rows with `added` hidden columns. Part `i` begins at row `firsts[i]`, which is negative if it was cut."""

    def __init__(self, inner: Rows, added: Sequence[str], firsts: Array, salts: Array, part: int = 0) -> None:
        self.inner, self.added, self.firsts, self.salts, self.part = inner, added, firsts, salts, part
        self.schema = inner.schema | {name: HIDDEN[name] for name in added}

    @staticmethod
    def of(inner: Rows, keys: Sequence[str], counts: Sequence[int], added: Sequence[str] = tuple(HIDDEN)) -> Rows:
        salts = np.array([hash_text(key) for key in keys], np.uint64)
        return NumberedRows(inner, added, np.cumsum([0, *counts[:-1]], dtype=np.int64), salts)

    def __len__(self) -> int:
        return len(self.inner)

    def _hidden(self, positions: Array, columns: Sequence[str]) -> Table:
        first, last = self.firsts.searchsorted([positions.min(), positions.max()], "right") - 1
        parts = first if first == last else self.firsts.searchsorted(positions, "right") - 1
        numbers, table = positions - self.firsts[parts], Table()
        if ORIGIN in columns:
            table[ORIGIN] = numbers + ((parts + self.part) << ORIGIN_BITS)
        if IDENTITY in columns:
            table[IDENTITY] = mix(numbers.view(np.uint64) + self.salts[parts]).view(np.int64)
        return table

    def _partition(self, columns: Sequence[str]) -> tuple[list[str], list[str]]:
        """The columns that are added here, and those of `inner`."""
        return [name for name in columns if name in self.added], [name for name in columns if name not in self.added]

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        added, others = self._partition(columns)
        if not others:
            for first in range(start, stop, _HIDDEN_ROWS):
                yield self._hidden(np.arange(first, min(first + _HIDDEN_ROWS, stop)), added)
            return
        for table in self.inner.scan(start, stop, others):
            if rows := tables.length(table):
                yield table | self._hidden(np.arange(start, start + rows), added) if added else table
                start += rows

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        added, others = self._partition(columns)
        if not len(indices):
            return tables.empty(self.project(columns))
        return (self.inner.take(indices, others) if others else {}) | self._hidden(indices.astype(np.int64), added)

    def slice(self, start: int, stop: int) -> Rows:
        first, last = (self.firsts.searchsorted([start, max(start, stop - 1)], "right") - 1).tolist()
        firsts, salts = self.firsts[first : last + 1] - start, self.salts[first : last + 1]
        return NumberedRows(self.inner.slice(start, stop), self.added, firsts, salts, self.part + first)


class LocatedError(StepError):
    """A step's fault, with the origins of the first and last rows involved. Only the client has the parts' names."""

    def __str__(self) -> str:
        return str(self.args[0])

    def named(self, parts: Sequence[str]) -> StepError:
        message, first, last = self.args
        # `flat_map` cannot tell which row made which, so its rows carry the complement of their batch's first origin.
        made = first < 0 or last < 0
        places = sorted({divmod(~at if at < 0 else at, 1 << ORIGIN_BITS) for at in (first, last)})
        where = " to ".join(f"row {row:,} of {_part_name(parts, part)}" for part, row in places)
        where = f"rows that flat_map made from {where} onwards" if made else f"source {where}"
        head, _, rest = message.partition("\n\n")
        return StepError(
            f"{head} This was at {where} (rows count from 0)." + (f"\n\n{rest}" if rest else ""), hint=self.hint
        )


def source_row(origin: int, parts: Sequence[str]) -> tuple[str, int]:
    """The name of a row's part, and its number there. After `flat_map`, those of the first row of its batch."""
    part, row = divmod(max(origin, ~origin), 1 << ORIGIN_BITS)
    return _part_name(parts, part), row


def _part_name(parts: Sequence[str], part: int) -> str:
    name = parts[part] if part < len(parts) else "an earlier build"
    return "the data in memory" if name.startswith("memory:") and "://" not in name else printable(name)


@contextlib.contextmanager
def locating_errors(rows: Rows, start: int, count: int) -> Iterator[None]:
    """Add the source's rows to a fault in these rows. They are only looked up if there is one."""
    try:
        yield
    except StepError as error:
        if isinstance(error, LocatedError) or not count:
            raise
        if isinstance(error, BadRowError):
            start, count = start + error.row, 1
        origins = tables.plain(rows.read(start, start + count, [ORIGIN])[ORIGIN])
        raise LocatedError(str(error), int(origins.min()), int(origins.max()), hint=error.hint) from error.__cause__
