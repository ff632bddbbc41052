"""Windows over sorted rows: finding where they begin, reading them, and keeping what an append goes on from."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES, RangeRows, Rows
from dz.core.schema import Array, Field, Json, row_bytes
from dz.core.table import Table
from dz.errors import BadRowError
from dz.execute import tasks
from dz.execute.derived import Thinned
from dz.execute.origin import placing
from dz.execute.receipts import Rounds
from dz.sources.base import TaskOutput
from dz.steps.ops import Windows
from dz.storage import Location
from dz.storage.scratch import stage
from dz.store.manifest import WINDOW_START

BLOCK = 16_384
OLD = "\0old"  # In an append: whether a row was carried over from the build before.
_FLAG = Field(np.dtype(bool))


class Flag(RangeRows):
    """One bool column that is the same in every row."""

    def __init__(self, name: str, value: bool, rows: int) -> None:
        self.schema, self.value, self.rows = {name: _FLAG}, value, rows

    def __len__(self) -> int:
        return self.rows

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        return {columns[0]: np.full(stop - start, self.value)}


@dataclass(frozen=True)
class Series:
    """Sorted rows in blocks. A *run* is rows with no change of group and no gap between them.

    `before[i]` is how many rows of the same run precede block `i`, which fixes where a stride falls in it. The rows
    go on past the last block, far enough for its windows and tails.
    """

    rows: Rows
    op: Windows
    before: Array

    def of_blocks(self, first: int, last: int) -> "Series":
        stop = min(last * BLOCK + self.op.span + self.op.stride, len(self.rows))
        return replace(self, rows=self.rows.slice(first * BLOCK, stop), before=self.before[first:last])

    def keys(self, block: int) -> tuple[Table, int, int]:
        """The keys from a block's first row to beyond its last, the block's rows, and how many were read."""
        start = block * BLOCK
        stop = min(start + BLOCK + self.op.span + self.op.stride, len(self.rows))
        names = self.op.keys + [OLD] * (OLD in self.rows.schema)
        return self.rows.read(start, stop, names) if names else {}, min(BLOCK, stop - start), stop - start

    def starts(self, block: int, keys: tuple[Table, int, int] | None = None) -> Array:
        """For each row of a block, whether a new window begins there."""
        table, own, read = keys or self.keys(block)
        starts = self.op.starts(self.op.breaks(table, read), int(self.before[block]))
        if OLD in table:
            last_is_old = tables.plain(table[OLD])[self.op.span - 1 :]
            starts[: len(last_is_old)] &= ~last_is_old
        return starts[:own]

    def tail(self, block: int, keys: tuple[Table, int, int]) -> Array:
        """The block's rows that later windows may need: each group's last, from where its stride falls."""
        table, own, read = keys
        rows, op = np.arange(read), self.op
        breaks, new_groups = op.breaks(table, read), op.new_groups(table, read)
        before = int(self.before[block])
        run_start = np.maximum.accumulate(np.concatenate([[-before], np.where(breaks, rows[1:], -before)]))
        run_ends = np.append(np.flatnonzero(breaks) + 1, read)
        run_end = run_ends[run_ends.searchsorted(rows, "right")]
        ends_group = np.append(new_groups, block * BLOCK + read == len(self.rows))[run_end - 1]
        length = run_end - run_start
        first = np.minimum(np.maximum(0, length - op.span + 1), length - 1) // op.stride * op.stride
        return np.flatnonzero((ends_group & (rows - run_start >= first))[:own])


class Windowed(Thinned):
    """A row for each window. It holds a window's rows at a time, never a group's."""

    def __init__(self, series: Series, ends: Array) -> None:
        self.schema, self.series, self.block, self.ends = series.op.writes(), series, BLOCK, ends

    def of_blocks(self, first: int, last: int) -> Thinned:
        return Windowed(self.series.of_blocks(first, last), self.ends[first : last + 1] - self.ends[first])

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        op, rows = self.series.op, self.series.rows
        sources, step = op.sources(columns), self.scan_rows(columns)
        reach = max(1, SCAN_BYTES // row_bytes(rows.project(sources)))
        for block in range(*self.blocks(start, stop)) if start < stop else ():
            first = int(self.ends[block])
            if self.ends[block + 1] == first:
                continue
            starts = np.flatnonzero(self.series.starts(block))[max(0, start - first) : stop - first] + block * BLOCK
            while len(starts):
                near, starts = np.split(starts, [starts.searchsorted(starts[0] + reach)])
                table = rows.read(int(near[0]), int(near[-1]) + op.span, sources)
                for at in range(0, len(near), step):
                    yield op.gather(table, near[at : at + step] - near[0], columns)


class Starts(RangeRows):
    """The `WINDOW_START` column of a compact store."""

    def __init__(self, series: Series) -> None:
        self.schema, self.series = {WINDOW_START: _FLAG}, series

    def __len__(self) -> int:
        return len(self.series.rows)

    def read(self, start: int, stop: int, columns: Sequence[str]) -> Table:
        first = start // BLOCK
        starts = np.concatenate([np.zeros(0, bool), *map(self.series.starts, range(first, -(-stop // BLOCK)))])
        return {WINDOW_START: starts[start - first * BLOCK : stop - first * BLOCK]}

    def slice(self, start: int, stop: int) -> Rows:
        first = start // BLOCK
        near = Starts(self.series.of_blocks(first, -(-stop // BLOCK)))
        return Rows.slice(near, start - first * BLOCK, stop - first * BLOCK)


def find(rounds: Rounds, inputs: Sequence[Rows], op: Windows) -> tuple[list[Windowed], list[list[TaskOutput[Json]]]]:
    """The windows of each sorted input, and the staged tails of each."""
    blocks = [-(-len(rows) // BLOCK) for rows in inputs]
    series = [Series(rows, op, np.arange(count) * BLOCK) for rows, count in zip(inputs, blocks, strict=True)]
    cuts = tasks.spans(blocks, [tasks.stream_share(rows, BLOCK) // BLOCK for rows in inputs])
    items = tasks.jobs(cuts, lambda span: series[span.input].of_blocks(span.start, span.stop))
    if op.keys:
        run_starts = [np.zeros(count + 1, np.int64) for count in blocks]
        for span, (_, found) in zip(cuts, rounds.run("Finding runs", _last_breaks, items), strict=True):
            last = np.array(found)
            run_starts[span.input][span.start + 1 : span.stop + 1] = np.where(last < 0, 0, last + span.start * BLOCK)
        for each, starts in zip(series, run_starts, strict=True):
            each.before[:] -= np.maximum.accumulate(starts)[:-1]
    done = rounds.run("Finding windows", partial(_count, list(op.reads())), items, lambda r: sum(r["windows"]))
    rounds.keep()
    counts: list[list[int]] = [[0] for _ in inputs]
    tails: list[list[TaskOutput[Json]]] = [[] for _ in inputs]
    for span, (out, result) in zip(cuts, done, strict=True):
        counts[span.input] += result["windows"]
        tails[span.input] += [TaskOutput(out, result["tail"])] if result["tail"] else []
    return [Windowed(each, np.cumsum(count)) for each, count in zip(series, counts, strict=True)], tails


def _last_breaks(series: Series, out: Location) -> Json:
    """For each block: the last row, up to the next block's first, that begins a run; or -1."""
    found = []
    for block in range(len(series.before)):
        table, own, read = series.keys(block)
        if OLD in table:
            old = tables.plain(table[OLD])
            late = old[1:] & ~old[:-1] & ~series.op.new_groups(table, read)
            with placing(series.rows, block * BLOCK, read):
                if late.any():
                    raise BadRowError(
                        "window: a new row comes before rows that the store holds of its group, so the stored windows "
                        'are wrong for it. Append only later rows, or build again with mode="overwrite".',
                        int(late.argmax()),
                    )
        breaks = np.flatnonzero(series.op.breaks(table, read)[:own])
        found.append(block * BLOCK + int(breaks[-1]) + 1 if len(breaks) else -1)
    return found


def _count(columns: Sequence[str], series: Series, out: Location) -> Json:
    counts = []

    def tails() -> Iterator[Table]:
        step = series.rows.scan_rows(columns)
        for block in range(len(series.before)):
            keys = series.keys(block)
            counts.append(int(series.starts(block, keys).sum()))
            kept = series.tail(block, keys) + block * BLOCK
            while len(kept):
                near, kept = np.split(kept, [kept.searchsorted(kept[0] + step)])
                yield tables.take(series.rows.read(int(near[0]), int(near[-1]) + 1, columns), near - near[0])

    frames = stage(out, tails())
    return {"windows": counts, "tail": frames}
