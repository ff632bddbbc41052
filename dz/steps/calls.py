"""The ops that call users' functions, and check all that those return."""

import traceback
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.column_types import type_of
from dz.core.hashing import hash_text, mix
from dz.core.ragged import Ragged, SparseRows
from dz.core.rows import IDENTITY, ORIGIN
from dz.core.schema import Array, Batch, Field, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, listed, printable, quoted
from dz.steps.codec import Function
from dz.steps.expressions import Expr, Slot
from dz.steps.op import Effect, Op, RowOp


class FunctionError(StepError):
    """A user's function raised. The cause is its exception."""


@dataclass(frozen=True)
class Call(Op):
    """An op that calls a user's function with the columns `inputs`, and puts its result in the slots `outputs`.

    `outputs` is None while the function is being tried on the first rows, to learn them.
    """

    function: Function
    inputs: tuple[tuple[str, Expr], ...]
    outputs: tuple[tuple[str, Slot], ...] | None
    step: ClassVar[str]

    def reads(self) -> Iterable[str]:
        return {slot.name: None for _, expr in self.inputs for slot in expr.leaves()}

    def writes(self) -> Schema:
        return {slot.name: slot.field for _, slot in self.outputs or ()}

    def made_from(self, slot: str) -> Slot | None:
        column = next(name for name, output in self.outputs or () if output.name == slot)
        before = dict(self.inputs).get(column)
        return before if isinstance(before, Slot) else None

    def when_empty(self) -> str:
        return "Check the function's condition."

    @property
    def place(self) -> str:
        return f"{self.step} {quoted(self.function.name)}"

    def batch(self, table: Table) -> Batch:
        """The columns as copies, which the function may change."""
        return {name: plain(expr.evaluate(table)).copy() for name, expr in self.inputs}

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments)
        except Exception as error:
            raise FunctionError(f"{self.place} raised {type(error).__name__}.\n\n{_traceback(error)}") from error

    def call(self, *arguments: Any) -> Any:
        if self.function.call is None:
            raise StepError(
                f"{self.place} needs its function, and a store holds no code. Pass it by name: "
                f"preprocessor(functions={{{quoted(self.function.name)}: …}}).",
                hint={"functions": ...},
            )
        return self.guarded(self.function.call, *arguments)

    def blaming_row(self, action: Callable[[Table], Any], table: Table) -> Any:
        """`action(table)`; if the function raises, halve the rows until the one that makes it do so is found."""
        try:
            return action(table)
        except FunctionError as error:
            start, stop = 0, tables.length(table)
            while stop - start > 1:
                middle = (start + stop) // 2
                halves = ((start, middle), (middle, stop))
                failing = next((half for half in halves if _fails(action, tables.cut(table, *half))), None)
                if failing is None:
                    raise
                start, stop = failing
            raise BadRowError(str(error), start, hint=error.hint) from error.__cause__

    def columns(self, result: Any) -> Table:
        """What the function returned, as columns of one length."""
        if not (isinstance(result, Mapping) or hasattr(result, "columns")) or not len(result.keys()):
            found = "no columns" if isinstance(result, Mapping) else type(result).__name__
            raise StepError(f"{self.place} returned {found}. It must return a dict of arrays, by column name.")
        columns = {}
        for name, data in result.items():
            if not isinstance(name, str) or "\0" in name:
                raise StepError(f"{self.place} returned the name {name!r}. Columns' names must be text.")
            try:
                columns[name] = self._values(name, data)
            except TypeError as error:
                raise StepError(f"{self.place}: its column {quoted(name)} holds {error}.") from None
            if not columns[name].shape:
                raise StepError(f"{self.place}: its column {quoted(name)} is one value, not one for each row.")
        if len({len(values) for values in columns.values()}) > 1:
            lengths = ", ".join(f"{quoted(name)} has {len(values):,}" for name, values in columns.items())
            raise StepError(f"{self.place} returned columns with different numbers of rows: {lengths}.")
        return columns

    def _values(self, name: str, data: Any) -> Values:
        values = tables.as_values(data)
        if self.outputs is not None:
            expected = next((slot.field for column, slot in self.outputs if column == name), None)
            return tables.held_as(values, expected) if expected else values
        # The first rows of a list may all have one length, and the first of some bytes may all read as text.
        given = next((expr.type for column, expr in self.inputs if column == name), None)
        if given and given.is_list and values.shape[1:] and _is_row_by_row(data):
            values = tables.as_lists(values)
            return values if len(values.values) else tables.held_as(values, given)
        if (
            given
            and given.is_bytes
            and values.shape
            and _is_row_by_row(data)
            and isinstance(next(iter(data), ""), bytes)
        ):
            return tables.held_as(values, given)
        return values

    def slots(self, columns: Table) -> Table:
        """Columns under their slots' names, once they are seen to be what the function returned at first."""
        if self.outputs is None:
            return columns
        expected = dict(self.outputs)
        if columns.keys() != expected.keys():
            raise StepError(
                f"{self.place} returned the columns {listed(columns)}, but {listed(expected)} for the first rows. It "
                "must return the same ones every time."
            )
        for name, slot in expected.items():
            if (found := tables.field_of(columns[name])) != slot.field:
                remedy = "fix the dtype with astype"
                if found.shape[:1] != slot.field.shape[:1]:
                    remedy = "for rows of any length, return a dz.Ragged"
                raise StepError(
                    f"{self.place} returned column {quoted(name)} as {found}, but as {slot.field} for the first rows. "
                    f"It must return the same dtype and shape every time: {remedy}."
                )
        return {slot.name: columns[name] for name, slot in expected.items()}


def _is_row_by_row(data: Any) -> bool:
    """Whether a column is a Python object for each row, which leaves its type to be told from the values."""
    return isinstance(data, list | tuple) or (getattr(data, "dtype", None) == np.dtype(object) and len(data.shape) == 1)


def _traceback(error: Exception) -> str:
    """From the user's function down. One that was pickled to a worker knows its file only through its globals."""
    below = error.__traceback__ and error.__traceback__.tb_next
    report = traceback.TracebackException(type(error), error, below)
    for index, (frame, line) in enumerate(traceback.walk_tb(below)):
        if index < len(report.stack) and frame.f_code.co_filename.startswith("<") and "__file__" in frame.f_globals:
            report.stack[index] = traceback.FrameSummary(frame.f_globals["__file__"], line, frame.f_code.co_name)
    return "\n".join(map(printable, "".join(report.format()).splitlines()))


def _fails(action: Callable[[Table], Any], table: Table) -> bool:
    try:
        action(table)
    except StepError as error:
        return isinstance(error, FunctionError)
    return False


@dataclass(frozen=True)
class Map(Call, RowOp, kind="map", stored="function inputs outputs targets absent"):
    """`targets` are the outputs that are labels. `absent` are inputs that are labels, and missing from new data."""

    targets: tuple[str, ...] = ()
    absent: tuple[tuple[str, Field], ...] = ()
    step = "map"
    effect = Effect.CALL

    def apply(self, table: Table) -> Table:
        if not tables.length(table):
            return tables.empty(self.writes())
        columns: Table = self.blaming_row(self._with_stand_ins if self.absent else self._columns, table)
        if tables.length(columns) != tables.length(table):
            raise StepError(
                f"{self.place} returned {tables.length(columns):,} rows for {tables.length(table):,}. map keeps the "
                "rows as they are: use flat_map to make more or fewer, or filter to leave some out."
            )
        return self.slots(columns)

    def without_labels(self, absent_slots: Container[str]) -> "Map":
        """The op for data in which the labels that are made from `absent_slots` are missing."""
        absent = {name: expr.type for name, expr in self.inputs if any(slot in absent_slots for slot in expr.slots())}
        inputs = tuple((name, expr) for name, expr in self.inputs if name not in absent)
        outputs = tuple((name, slot) for name, slot in self.outputs or () if name not in self.targets)
        return replace(self, inputs=inputs, outputs=outputs, absent=tuple(absent.items()))

    def _columns(self, table: Table) -> Table:
        return self.columns(self.call(self.batch(table)))

    def _with_stand_ins(self, table: Table) -> Table:
        """Stand-ins for the labels serve a function that passes them on, provided that no feature depends on them."""
        results = []
        for filler in (0, 1):
            labels = {name: _stand_in(field, tables.length(table), filler) for name, field in self.absent}
            with np.errstate(all="ignore"):
                columns = self.columns(self.call(self.batch(table) | labels))
            results.append({name: values for name, values in columns.items() if name not in self.targets})
        for name in results[0]:
            if not same_values(results[0][name], results[1][name]):
                raise StepError(
                    f"{self.place} makes column {quoted(name)} from {listed(dict(self.absent))}, which is absent. "
                    "Pass it, or mark the new column with target if it is a label."
                )
        return results[0]


def _stand_in(field: Field, rows: int, filler: int) -> Any:
    """Rows of `field` in which every value is `filler`."""
    if field.is_list:
        return Ragged(_stand_in(field.item, rows, filler), np.arange(rows + 1))
    if field.is_sparse:
        first_column = Ragged(np.zeros(rows, np.int32), np.arange(rows + 1))
        values = first_column.with_values(np.full(rows, filler, field.dtype))
        return SparseRows(first_column, values, field.size).to_scipy()
    value = str(filler).encode() if field.is_bytes else str(filler) if field.is_text else filler
    return np.full((rows, *field.shape), value).astype(field.dtype)


def same_values(a: Values, b: Values) -> bool:
    if tables.field_of(a) != tables.field_of(b):
        return False
    pairs = zip(tables.contents(a), tables.contents(b), strict=True)
    return all(np.array_equal(first, second, equal_nan=first.dtype.kind in "fcmM") for first, second in pairs)


@dataclass(frozen=True)
class Filter(Call, kind="filter", stored="function inputs outputs"):
    """Keeps the rows for which the function gives true."""

    step = "filter"
    effect = Effect.REWRITE
    serves = False

    def run(self, table: Table) -> Iterator[Table]:
        yield tables.take(table, np.flatnonzero(self.keep(table)))

    def keep(self, table: Table) -> Array:
        mask = np.asarray(self.blaming_row(lambda rows: self.call(self.batch(rows)), table))
        if mask.dtype != bool or mask.shape != (tables.length(table),):
            raise StepError(
                f"{self.place} returned {mask.dtype} of shape {mask.shape} for {tables.length(table):,} rows. It must "
                "return one bool for each row."
            )
        return mask


@dataclass(frozen=True)
class FlatMap(Call, kind="flat_map", stored="function inputs outputs rows"):
    """The function is given `rows` rows at a time, on a fixed grid, since its order may depend on where batches end."""

    rows: int = 1
    step = "flat_map"
    effect = Effect.REWRITE

    def run(self, table: Table) -> Iterator[Table]:
        """There is no telling which row made which, so each gets the complement of its batch's first origin."""
        made_any = False
        for given in tables.split_by_rows(table, self.rows):
            for made in self.expand(given):
                if ORIGIN in given:
                    origin = int(plain(given[ORIGIN])[0])
                    made[ORIGIN] = np.full(tables.length(made), min(origin, ~origin))
                made_any = True
                yield made
        if not made_any:
            yield tables.empty(self.writes())

    def expand(self, table: Table) -> Iterator[Table]:
        """The slots of each batch that the function gives, one at a time."""
        result = self.blaming_row(lambda rows: self.call(self.batch(rows)), table)
        single = isinstance(result, Mapping | np.ndarray) or hasattr(result, "columns")
        batches = iter([result] if single or not isinstance(result, Iterable) else result)
        end = object()
        while (batch := self.guarded(next, batches, end)) is not end:
            columns = self.columns(batch)
            if not single:  # A generator may write into the same arrays again.
                columns = {name: type_of(values).map_rows(values, np.copy) for name, values in columns.items()}
            if tables.length(columns):
                yield self.slots(columns)


@dataclass(frozen=True)
class Augment(Call, kind="augment", stored="function inputs outputs copies only seed"):
    """Replaces each row of the splits `only` by `copies` rows. `dz.execute` makes them as they are read."""

    copies: int = 1
    only: tuple[str, ...] = ()
    seed: int = 0
    step = "augment"
    effect = Effect.CALL

    def reads(self) -> Iterable[str]:
        return [*super().reads(), IDENTITY]

    def for_new_rows(self) -> Sequence[Op]:
        return [Copy((pair,)) for pair in self.unchanged().pairs]

    def make(self, table: Table, rows: Array, copies: Array) -> Table:
        """The slots of copy `copies[i]` of row `rows[i]`, for each `i`."""
        batch, identities = self.batch(table), plain(table[IDENTITY])
        salt = hash_text(f"augment {self.seed}")
        made: list[Table] = []
        for index, copy in zip(rows.tolist(), copies.tolist(), strict=True):
            row = {name: _one_row(values, index) for name, values in batch.items()}
            rng = np.random.Generator(np.random.PCG64([salt, int(identities[index]) % 2**64, copy]))
            try:
                made.append(self.slots(self._row(self.call(row, copy, rng), batch)))
            except StepError as error:
                raise BadRowError(str(error), index) from error.__cause__
        return tables.concat(made)

    @staticmethod
    def identities(table: Table, rows: Array, copies: Array) -> Array:
        return mix(mix(plain(table[IDENTITY])[rows]) + copies.astype(np.uint64)).view(np.int64)

    def _row(self, result: Any, batch: Batch) -> Table:
        if not isinstance(result, Mapping):
            raise StepError(f"{self.place} returned {type(result).__name__}. It must return the row, as a dict.")
        columns = self.columns({name: _as_batch(value) for name, value in result.items()})
        for name, values in columns.items():
            # Noise from `rng` and Python's own numbers are 64 bits wide, which should not widen a column.
            if name in batch and values.dtype != batch[name].dtype and values.dtype.kind in "iuf":
                dtype = batch[name].dtype
                is_python = type(result[name]) is int or (isinstance(values, Ragged) and type(result[name]) is list)
                cast = type_of(values).map_values(
                    values, partial(_cast, dtype if dtype.kind in "iuf" else values.dtype)
                )
                is_whole = dtype.kind in "iu" and is_python and values.dtype.kind == "i"
                if dtype.kind == "f" or (is_whole and (tables.contents(cast)[-1] == tables.contents(values)[-1]).all()):
                    columns[name] = cast
        return columns

    def unchanged(self) -> "Copy":
        """What other splits and new data get in its place."""
        inputs, outputs = dict(self.inputs), dict(self.outputs or ())
        for name, slot in outputs.items():
            if name not in inputs or inputs[name].type != slot.field:
                before = inputs[name].type if name in inputs else "absent"
                raise StepError(
                    f"{self.place} returned column {quoted(name)} as {slot.field}, but in rows that are not augmented "
                    f"it is {before}. Keep each column's dtype and shape, and change those with map or cast."
                )
        return Copy(tuple((inputs[name], slot) for name, slot in outputs.items()))


def _cast(dtype: np.dtype[Any], values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return values.astype(dtype)


def _one_row(values: Any, index: int) -> Any:
    """A row of a batch, which a function may change. That of a sparse column keeps its first axis."""
    if hasattr(values, "tocsr"):
        return values[[index]]
    return values[index].copy() if len(values.shape) > 1 else values[index]


def _as_batch(row: Any) -> Any:
    """One row's value as a batch of one."""
    if hasattr(row, "tocsr"):
        return row.reshape(1, -1)
    return [row]


@dataclass(frozen=True)
class Copy(RowOp, kind="copy", stored="pairs"):
    """Gives each expression's values a slot."""

    pairs: tuple[tuple[Expr, Slot], ...]

    def reads(self) -> Iterable[str]:
        return {slot.name: None for expr, _ in self.pairs for slot in expr.leaves()}

    def writes(self) -> Schema:
        return {slot.name: slot.field for _, slot in self.pairs}

    def apply(self, table: Table) -> Table:
        return {slot.name: expr.evaluate(table) for expr, slot in self.pairs}
