"""lag, rolling and forward impute, which make a column from the rows up to each row of a series."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, quoted, warn
from dz.steps.base import Bound, Findings, StepArgumentError, check_choice, check_kind, check_step_int
from dz.steps.codec import Serializable
from dz.steps.expressions import Expr, Slot, slots_of
from dz.steps.op import Irreversible
from dz.steps.ordering import sort_order
from dz.steps.selectors import Cols, no_match, resolve
from dz.steps.series import GroupedOp, SeriesStep, overwritten, ranges_of, segment_bounds
from dz.steps.values import missing
from dz.steps.view import Column, View

STATS = ("mean", "sum", "min", "max", "std")
_WHOLE_STATS = ("sum", "min", "max")  # Of whole numbers, these are whole numbers, which must not be rounded.
MAX_LAGS = 10_000
MAX_REACH = 1_000_000  # A task holds this many earlier rows of a column.
_EXACT_IN_FLOAT64 = 2**53


@dataclass(frozen=True)
class SeriesColumn(Serializable, ABC):
    """Computes `target` from `source` in a row and the rows before it. `column` is the name that messages give."""

    column: str
    source: Expr
    target: Slot

    @property
    @abstractmethod
    def reach(self) -> int:
        """How many earlier rows it needs."""

    @abstractmethod
    def compute(self, values: Values, bounds: Array) -> Values:
        """`values` are sorted, and `bounds` are the `segment_bounds` of their groups."""

    def missing_at_starts(self, made: Values, bounds: Array) -> Values:
        """`made`, with a missing value in each row that has too few rows before it."""
        too_early = ranges_of(bounds[:-1], np.minimum(np.diff(bounds), self.reach))
        return overwritten(made, too_early, "NaT" if made.dtype.kind in "mM" else np.nan)

    def check_exact(self, step: str, numbers: Array) -> None:
        """Raise if a whole number would change as a float."""
        if numbers.dtype.kind not in "iu" or numbers.itemsize < 8 or not numbers.size:
            return
        if max(-int(numbers.min()), int(numbers.max())) > _EXACT_IN_FLOAT64:
            row = int(np.abs(numbers.astype(np.float64)).argmax()) // self.target.field.size
            raise BadRowError(
                f"{step}: column {quoted(self.column)} holds whole numbers beyond 2**53, which would change as floats."
                f' Put cast({quoted(self.column)}, "text") first if they are ids, and else cast them to "float64".',
                row,
            )


@dataclass(frozen=True)
class Lagged(SeriesColumn, kind="lagged", stored="column source target steps", since_format=2):
    steps: int

    @property
    def reach(self) -> int:
        return self.steps

    def compute(self, values: Values, bounds: Array) -> Values:
        rows = len(values)
        if self.target.field.is_text:
            return self.missing_at_starts(values.take(np.maximum(np.arange(rows) - self.steps, 0), 0), bounds)
        numbers = plain(values)
        self.check_exact("lag", numbers)
        shifted = np.empty(numbers.shape, self.target.field.dtype)
        shifted[self.steps :] = numbers[: max(0, rows - self.steps)]
        return self.missing_at_starts(shifted, bounds)


@dataclass(frozen=True)
class Rolled(SeriesColumn, kind="rolled", stored="column source target size stat", since_format=2):
    size: int
    stat: str

    @property
    def reach(self) -> int:
        return self.size - 1

    def compute(self, values: Values, bounds: Array) -> Values:
        if self.stat in _WHOLE_STATS:
            self.check_exact("rolling", plain(values))
        rolled = np.empty(values.shape, self.target.field.dtype)
        if len(values) >= self.size:
            with np.errstate(all="ignore"):
                rolled[self.reach :] = self._of_every_run(plain(values).astype(np.float64, copy=False))
        return self.missing_at_starts(rolled, bounds)

    def _of_every_run(self, numbers: Array) -> Array:
        if self.stat == "std":
            means_and_squares = np.stack([numbers, np.zeros_like(numbers)])
            return np.asarray(np.sqrt(_fold_runs(means_and_squares, self.size, _merge_moments)[1] / self.reach))
        combine: Callable[[Array, Array], Array] = {"min": np.minimum, "max": np.maximum}.get(self.stat, np.add)
        folded: Array = _fold_runs(numbers[None], self.size, lambda first, second, *_: combine(first, second))[0]
        return folded / self.size if self.stat == "mean" else folded


def _fold_runs(summaries: Array, size: int, merge: Callable[[Array, Array, int, int], Array]) -> Array:
    """From a summary of each row, along the second axis, to one of each run of `size` rows.

    Runs of 2, 4, 8, … rows are merged from their halves. Unlike with a running sum, the bits of a result depend on the
    rows of its run alone, so they are the same wherever a table begins.
    """
    rows = summaries.shape[1]
    folded, folded_rows = summaries, size & 1
    run_rows = 1
    while 2 * run_rows <= size:
        summaries = merge(summaries[:, :-run_rows], summaries[:, run_rows:], run_rows, run_rows)
        run_rows *= 2
        if not size & run_rows:
            continue
        if folded_rows:
            runs = rows - folded_rows - run_rows + 1
            folded = merge(folded[:, :runs], summaries[:, folded_rows:], folded_rows, run_rows)
        else:
            folded = summaries
        folded_rows += run_rows
    return folded


def _merge_moments(first: Array, second: Array, first_rows: int, second_rows: int) -> Array:
    """Each is a mean, and the sum of squared deviations from it."""
    delta = second[0] - first[0]
    shift = delta * (second_rows / (first_rows + second_rows))
    merged = np.empty_like(first)
    np.add(first[0], shift, out=merged[0])
    np.add(first[1], second[1], out=merged[1])
    merged[1] += delta * shift * first_rows
    return merged


@dataclass(frozen=True)
class LastKnown(SeriesColumn, kind="last_known", stored="column source target", since_format=2):
    """It needs only one earlier row, if that has been filled."""

    source: Slot

    @property
    def reach(self) -> int:
        return 1

    def compute(self, values: Values, bounds: Array) -> Values:
        absent = missing(values)
        if absent is None or not absent.any():
            return values
        absent[bounds[:-1]] = False
        rows = np.arange(len(values)).reshape(-1, *[1] * (absent.ndim - 1))
        known_at = np.maximum.accumulate(np.where(absent, 0, rows), axis=0)
        if absent.ndim == 1:
            return values.take(known_at, 0)
        return tables.as_values(np.take_along_axis(plain(values), known_at, 0))


@dataclass(frozen=True)
class SeriesColumnsOp(GroupedOp, kind="series", stored="step by order columns outputs", since_format=2):
    """Adds a slot for each of `outputs`, and keeps the rows. A build leaves them sorted; serving keeps their order."""

    step: str
    by: tuple[Slot, ...]
    order: Slot | None
    columns: tuple[str | None, ...]
    outputs: tuple[SeriesColumn, ...]
    stride = 1
    crosses_splits = True

    @property
    def span(self) -> int:  # type: ignore[override]
        return 1 + max((output.reach for output in self.outputs), default=0)

    @property
    def fills(self) -> list[LastKnown]:
        return [output for output in self.outputs if isinstance(output, LastKnown)]

    @property
    def filled(self) -> dict[str, str]:
        """For each slot in which it fills missing values: the filled slot."""
        return {output.source.name: output.target.name for output in self.fills}

    def reads(self) -> Iterable[str]:
        return dict.fromkeys([*self.keys, *self.sources(self.writes())])

    def writes(self) -> Schema:
        return {output.target.name: output.target.field for output in self.outputs}

    def sources(self, slots: Iterable[str]) -> list[str]:
        return slots_of(output.source for output in self.restricted(set(slots)).outputs)

    def made_from(self, slot: str) -> Slot | None:
        return next((each.source for each in self.fills if each.target.name == slot), None)

    def restricted(self, slots: Collection[str]) -> Self:
        return replace(self, outputs=tuple(output for output in self.outputs if output.target.name in slots))

    def for_available_slots(self, absent: Container[str], *, future: bool) -> Self:
        if any(key in absent for key in self.keys):
            return replace(self, by=(), order=None, outputs=())
        available = (output for output in self.outputs if not any(slot in absent for slot in output.source.slots()))
        return replace(self, outputs=tuple(available))

    def compute(self, table: Table, skipped: int = 0) -> Table:
        """Its slots for all but the first `skipped` of some sorted rows. The first row is taken to begin a group."""
        rows = tables.length(table)
        if not rows:
            return tables.empty(self.writes())
        bounds = segment_bounds(self.new_groups(table, rows))
        made = Table()
        for output in self.outputs:
            values = output.compute(output.source.evaluate(table), bounds)
            # A view of a few rows would keep all the skipped ones alive, for each of many lags.
            made[output.target.name] = (
                values.take(np.arange(skipped, rows), 0) if 2 * skipped > rows else values[skipped:]
            )
        return made

    def as_earlier_rows(self, table: Table, slots: Iterable[str]) -> Table:
        """These slots of rows that it has been run on, as later rows need them."""
        filled = self.filled
        return {slot: table[filled.get(slot, slot)] for slot in slots}

    def run(self, table: Table) -> Iterator[Table]:
        if not self.outputs:
            yield table
            return
        self.check_keys(table)
        order = sort_order([table[key] for key in self.keys]) if self.keys else np.arange(tables.length(table))
        ordered = tables.take({slot: table[slot] for slot in self.reads()}, order)
        made = self.compute(ordered)
        if len(order):
            self._warn_of_short_history(ordered, made)
        yield table | tables.take(made, order.argsort())

    def _warn_of_short_history(self, ordered: Table, made: Table) -> None:
        """It is a group's newest row that is served. The others are there for its sake."""
        bounds = segment_bounds(self.new_groups(ordered, tables.length(ordered)))
        if self.filled:
            newest = tables.take(made, bounds[1:] - 1)
            gaps = (absent for values in newest.values() if (absent := missing(values)) is not None)
            count = int(np.count_nonzero(sum(absent.reshape(len(absent), -1).any(1) for absent in gaps)))
            need = "a row in which it is known"
        else:
            count = int(np.count_nonzero(np.diff(bounds) < self.span))
            need = f"{self.span:,} rows"
        if count:
            where = f"{count:,} of {len(bounds) - 1:,} {self.groups_name}" if self.by else "the input"
            warn(
                f"{self.step}: the last row of {where} has a missing value, which needs {need}. Pass earlier rows too."
            )


class _AddingStep(SeriesStep):
    """A step that adds columns which are made from `cols`."""

    cols: Cols
    kinds: str

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.key_names]

    @abstractmethod
    def outputs(self, view: View, name: str, column: Column) -> Iterator[tuple[str, SeriesColumn, Column]]:
        """Each new column's name, how it is computed, and the column."""

    def bind(self, view: View, found: Findings) -> Bound:
        keys, view = self.keys(view), self.with_keys_marked(view)
        chosen = resolve(self.cols, view, self.kind)
        if not chosen:
            raise no_match(self.kind)
        self.warn_if_labels_leak(view, chosen)
        outputs, columns = [], {}
        for name in chosen:
            check_kind(self.kind, name, view.columns[name], self.kinds)
            for new_name, output, column in self.outputs(view, name, view.columns[name]):
                if new_name in view.columns:
                    raise StepError(f"{self.kind}: there is a column {quoted(new_name)} already. Rename it first.")
                outputs.append(output)
                columns[new_name] = column
        return Bound([SeriesColumnsOp(self.kind, *keys, tuple(outputs))], view.updated(columns))


def _new_column(view: View, name: str, column: Column, suffix: str, least: type = np.float32) -> tuple[Slot, Column]:
    """A column like `column` that can hold missing values, and its slot. Numbers become floats of `least` or wider."""
    source = column.expr.type
    dtype = np.result_type(source.dtype, least) if column.kind in "biuf" else source.dtype
    slot = view.new_slot(name + suffix, Field(dtype, source.shape))
    names = column.names and [label + suffix for label in column.names]
    return slot, Column(slot, names, window_axes=column.window_axes, made_by=column.made_by)


def _check_reach(step: str, name: str, value: Any) -> None:
    if check_step_int(step, name, value, 1) > MAX_REACH:
        raise StepArgumentError(f"{step}: {name} may be {MAX_REACH:,} at most, not {value:,}.")


@dataclass(frozen=True)
class Lag(_AddingStep):
    cols: Cols
    steps: tuple[int, ...]
    by: tuple[str, ...] = ()
    order: str | None = None
    kind = "lag"
    kinds = "biufOMm"

    def __post_init__(self) -> None:
        self.check_key_names()
        if not 0 < len(self.steps) <= MAX_LAGS:
            raise StepArgumentError(f"lag: steps must be a number of rows, or 1 to {MAX_LAGS:,} such numbers.")
        for steps in self.steps:
            _check_reach(self.kind, "each of steps", steps)

    def outputs(self, view: View, name: str, column: Column) -> Iterator[tuple[str, SeriesColumn, Column]]:
        for steps in dict.fromkeys(map(int, self.steps)):
            slot, lagged = _new_column(view, name, column, f"_lag{steps}")
            # Codes with NaN among them are no longer codes, but they are still changed by a join into float32.
            inverses = column.inverses if column.role == "value" else (Irreversible(self.kind),)
            lagged = replace(lagged, inverses=inverses, largest_code=column.largest_code)
            yield f"{name}_lag{steps}", Lagged(name, column.expr, slot, steps), lagged


@dataclass(frozen=True)
class Rolling(_AddingStep):
    cols: Cols
    size: int
    stat: str = "mean"
    by: tuple[str, ...] = ()
    order: str | None = None
    kind = "rolling"
    kinds = "biuf"

    def __post_init__(self) -> None:
        self.check_key_names()
        _check_reach(self.kind, "size", self.size)
        check_choice(self.kind, "stat", self.stat, STATS)

    def outputs(self, view: View, name: str, column: Column) -> Iterator[tuple[str, SeriesColumn, Column]]:
        suffix = f"_{self.stat}{self.size}"
        may_outgrow_float32 = self.stat == "sum" and column.kind in "iu"
        slot, rolled = _new_column(view, name, column, suffix, np.float64 if may_outgrow_float32 else np.float32)
        keeps_units = column.role == "value" and self.stat in ("mean", "min", "max")
        inverses = column.inverses if keeps_units or not column.inverses else (Irreversible(self.kind),)
        # It holds the row's own value, so what is made of a label is a label.
        rolled = replace(rolled, inverses=inverses, target=view.is_target(name))
        yield name + suffix, Rolled(name, column.expr, slot, int(self.size), self.stat), rolled


@dataclass(frozen=True)
class ImputeForward(SeriesStep):
    cols: Cols
    strategy: str
    by: tuple[str, ...] = ()
    order: str | None = None
    kind = "impute"

    def __post_init__(self) -> None:
        self.check_key_names()

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.key_names]

    def bind(self, view: View, found: Findings) -> Bound:
        keys, view = self.keys(view), self.with_keys_marked(view)
        outputs: dict[Slot, LastKnown] = {}

        def filled(name: str, slot: Slot) -> Slot:
            if slot.field.dtype.kind in "biu" or slot in (*keys.by, keys.order):
                return slot  # It has no missing values.
            if slot not in outputs:
                target = Slot(f"{slot.name}\0{view.serial}", slot.field)
                outputs[slot] = LastKnown(name, slot, target)
            return outputs[slot].target

        columns = {}
        for name in resolve(self.cols, view, self.kind):
            column = view.columns[name]
            check_kind(self.kind, name, column, "biufOMm")
            columns[name] = replace(column, expr=column.expr.rebased(partial(filled, name)), moments=None)
        return Bound([SeriesColumnsOp(self.kind, *keys, tuple(outputs.values()))], view.updated(columns))
