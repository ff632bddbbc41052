"""Carrying the rows of every split through a program's ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from dz.core import table as tables
from dz.core.rows import IDENTITY, ORIGIN, Concat, Rows, Zipped
from dz.core.schema import Json, Schema, row_bytes
from dz.core.table import Table
from dz.errors import StepError, quoted
from dz.execute import exchange, tasks, windows
from dz.execute.derived import Augmented, Picked, in_pieces, mapped, working_bytes
from dz.execute.origin import HIDDEN, Numbered, placing
from dz.execute.receipts import Rounds
from dz.sources.base import TaskOutput
from dz.steps.calls import Augment, Filter, FlatMap
from dz.steps.ops import Assign, Op, Permute, RowOp, Windows, needed
from dz.storage import Location
from dz.storage.scratch import stage, staged


class Flow:
    """Each split's rows, and the row-preserving ops that are still to be applied to them.

    Those ops wait for as long as they can, so that an exchange moves the rows while they are small.

    Parameters
    ----------
    strict
        Whether an empty split is an error, as it is in a first build.
    carried
        In an append: gives the tails that the build before left, from a window op's number, a split and a schema.
    salt
        Keeps the identities that an append makes apart from earlier ones.
    """

    def __init__(
        self,
        rounds: Rounds,
        rows: Rows,
        *,
        strict: bool,
        carried: Callable[[int, str, Schema], Rows] | None = None,
        salt: str = "",
    ) -> None:
        self.rounds, self.strict, self.carried, self.salt = rounds, strict, carried, salt
        self.splits: dict[str, Rows] = {"train": rows}
        self.pending: list[RowOp] = []
        self.ops: list[Op] = []
        self.tails: dict[int, dict[str, list[TaskOutput[Json]]]] = {}
        self.moved: list[int] = []  # About the bytes of each copy that was made in scratch.
        self.series_rows = 0  # The rows that went into the last window op.

    def rows(self, split: str) -> Rows:
        return mapped(self.splits[split], self.pending)

    def fitted_rows(self) -> Rows:
        """The rows that steps learn from. A sample may have none in that split, and then another stands in."""
        names = sorted(self.splits, key=lambda name: (not len(self.splits[name]), name != "train"))
        if not len(self.splits[names[0]]):
            raise StepError("No rows are left to fit the steps on. Check the filter and window steps.")
        return self.rows(names[0])

    def apply(self, op: Op, live: Iterable[str]) -> None:
        """`live` are the slots that later ops and the fields may read."""
        self.ops.append(op)
        if isinstance(op, RowOp):
            self.pending.append(op)
            return
        columns = list(dict.fromkeys([*live, *HIDDEN]))
        if isinstance(op, Assign):
            self._split(op)
        elif isinstance(op, Permute):
            inputs, columns = self._narrowest(columns, [])
            self._replace(exchange.shuffle(self.rounds, inputs, columns, self._weigh(inputs, columns), op))
        elif isinstance(op, Windows):
            self._window(op)
        elif isinstance(op, Augment):
            inputs = self._settled()
            self._replace(
                Augmented(rows, op) if name in op.only else mapped(rows, [op.unchanged()])
                for name, rows in zip(self.splits, inputs, strict=True)
            )
        elif isinstance(op, Filter | FlatMap):
            self._stage(op, columns)
        empty = [name for name, rows in self.splits.items() if not len(rows)]
        if empty and self.strict:
            raise StepError(f"{op.kind}: the split {quoted(empty[0])} has no rows. {_way_out(op)}")

    def _replace(self, rows: Iterable[Rows]) -> None:
        self.splits = dict(zip(list(self.splits), list(rows), strict=True))

    def _settled(self) -> list[Rows]:
        """The splits with every pending op applied."""
        inputs = [self.rows(name) for name in self.splits]
        self.pending = []
        return inputs

    def _narrowest(self, live: Sequence[str], keys: Sequence[str]) -> tuple[list[Rows], list[str]]:
        """The splits with as many pending ops applied as leave the rows smallest, and the slots to move."""
        schema = self.rows(next(iter(self.splits))).schema
        wanted = {name: schema[name] for name in live}
        size = least = row_bytes(wanted)
        cut = len(self.pending)
        for index in reversed(range(len(self.pending))):
            op = self.pending[index]
            if not op.writes().keys().isdisjoint(keys):
                break
            if made := [wanted.pop(name).row_bytes for name in op.writes() if name in wanted]:
                new = {name: schema[name] for name in op.reads() if name not in wanted}
                wanted |= new
                size += sum(field.row_bytes for field in new.values()) - sum(made)
            if size < least:
                least, cut = size, index
        inputs = [mapped(rows, self.pending[:cut]) for rows in self.splits.values()]
        self.pending, columns = needed(self.pending[cut:], live)
        return inputs, columns

    def _weigh(self, inputs: Sequence[Rows], columns: Sequence[str]) -> float:
        weight = exchange.weigh(self.rounds, f"weight-{len(self.ops)}", inputs, columns)
        self.moved += [int((weight - exchange.SORT_BYTES) * sum(map(len, inputs)))] * 2
        return weight

    def _split(self, op: Assign) -> None:
        (base,) = self.splits.values()
        rows = mapped(base, self.pending)
        block = min(16_384, max(64, (4 << 20) // row_bytes(base.schema)))
        cuts = tasks.spans([len(rows)], [tasks.stream_share(rows, block)])
        task = partial(_count_splits, op, block)
        done = self.rounds.run("Splitting", task, tasks.slices([rows], cuts), lambda counts: sum(map(sum, counts)))
        ends = np.cumsum([[0] * len(op.names), *(counts for _, result in done for counts in result)], axis=0)
        self.splits = {
            name: Picked(base, self.pending, op, index, block, ends[:, index]) for index, name in enumerate(op.names)
        }

    def _stage(self, op: Filter | FlatMap, columns: Sequence[str]) -> None:
        inputs = self._settled()
        if isinstance(op, Filter):
            schema, task = inputs[0].project(columns), partial(_filter, op, columns)
            shares = [tasks.stream_share(rows) for rows in inputs]
        else:
            schema, task = op.writes() | {ORIGIN: HIDDEN[ORIGIN]}, partial(_flat_map, op)
            shares = [min(tasks.stream_share(rows, op.rows), 16 * op.rows) for rows in inputs]
        cuts = tasks.spans(list(map(len, inputs)), shares)
        label = f"Running {op.kind}"
        done = self.rounds.run(label, task, tasks.slices(inputs, cuts), lambda frames: sum(f[0] for f in frames))
        self.rounds.release()
        parts: list[list[Rows]] = [[] for _ in inputs]
        for span, (out, frames) in zip(cuts, done, strict=True):
            parts[span.input].append(staged(out, frames, schema))
        self.moved.append(sum(frames[-1][-1] for _, frames in done if frames))
        self._replace(Concat(schema, each) for each in parts)
        if isinstance(op, FlatMap):
            self._replace(
                Numbered.of(rows, [f"flat_map {len(self.ops)} {name} {self.salt}"], [len(rows)], [IDENTITY])
                for name, rows in self.splits.items()
            )

    def _window(self, op: Windows) -> None:
        number, live = len(self.ops) - 1, list(op.reads())
        if self.carried is not None:
            inputs = self._settled()
            tails = [self.carried(number, name, inputs[0].project(live)) for name in self.splits]
            self._replace(map(_continued, tails, inputs))
            live.append(windows.OLD)
        if op.keys:
            inputs, columns = self._narrowest(live, op.keys)
            self._replace(exchange.sort(self.rounds, inputs, columns, self._weigh(inputs, columns), op))
        found, tails_left = windows.find(self.rounds, self._settled(), op)
        self.tails[number] = dict(zip(self.splits, tails_left, strict=True))
        self.series_rows = sum(len(each.series.rows) for each in found)
        self._replace(found)


def _continued(tail: Rows, new: Rows) -> Rows:
    parts = [Zipped([rows, windows.Flag(windows.OLD, rows is tail, len(rows))]) for rows in (tail, new)]
    return Concat(parts[0].schema, parts)


def _way_out(op: Op) -> str:
    if isinstance(op, Windows):
        return f"No group in it has {op.span:,} rows without a gap. Use a smaller size, or give the split more rows."
    if op.kind == "split":
        return "Give it a larger fraction, use another seed, or split by a column with more distinct values."
    return "Choose starts within the column's values." if isinstance(op, Assign) else "Check the function's condition."


def _count_splits(op: Assign, block: int, rows: Rows, out: Location) -> Json:
    """The rows of each split in each block."""

    def assigned() -> Iterator[Table]:
        for at, table in in_pieces(rows, 0, len(rows), list(op.reads()), 64):
            with placing(rows, at, tables.length(table)):
                splits = op.assign(table)
            yield {"split": splits}

    blocks = tables.regroup(assigned(), block)
    return [np.bincount(tables.plain(each["split"]), minlength=len(op.names)).tolist() for each in blocks]


def _filter(op: Filter, columns: Sequence[str], rows: Rows, out: Location) -> Json:
    def kept() -> Iterator[Table]:
        for at, table in in_pieces(rows, 0, len(rows), list({*columns, *op.reads()}), working_bytes(op)):
            with placing(rows, at, tables.length(table)):
                chosen = np.flatnonzero(op.keep(table))
            yield {name: table[name].take(chosen, 0) for name in columns}

    return stage(out, kept())


def _flat_map(op: FlatMap, rows: Rows, out: Location) -> Json:
    def made() -> Iterator[Table]:
        for index, table in enumerate(tables.regroup(rows.scan(0, len(rows), [*op.reads(), ORIGIN]), op.rows)):
            origin = int(tables.plain(table[ORIGIN])[0])
            with placing(rows, index * op.rows, tables.length(table)):
                for batch in op.expand(table):
                    yield batch | {ORIGIN: np.full(tables.length(batch), min(origin, ~origin))}

    return stage(out, made())
