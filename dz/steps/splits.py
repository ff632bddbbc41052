"""split, kfold, split_at, split_by and shuffle, which decide where rows go and change no value."""

import itertools
import numbers
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dz.core.arrays import Values
from dz.core.column_types import type_of
from dz.core.hashing import hash_text, mix
from dz.core.parsing import parse_time
from dz.core.rows import IDENTITY
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import BadRowError, StepError, listed, quoted
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_names, check_step_int, key_slot
from dz.steps.expand import Slot
from dz.steps.op import Effect, Op
from dz.steps.ordering import sortable
from dz.steps.selectors import Cols
from dz.steps.statistics import Statistic, place
from dz.steps.values import hash_values, require_present
from dz.steps.view import View

MAX_SPLITS = 100
MAX_FOLDS = 1000
DRAW_BITS = 62  # A stratified split draws a number of so many bits for each row.


def _check_split_names(step: str, given: Any, example: str) -> None:
    if not isinstance(given, dict) or not given or not all(isinstance(name, str) and name for name in given):
        raise StepArgumentError(f"{step}: expected a mapping by the splits' names, such as {example}.")


def _count_reached(values: Array, bounds: Sequence[object]) -> Array:
    count = np.zeros(len(values), np.min_scalar_type(len(bounds)))
    for bound in bounds:
        count += values >= bound
    return count


class AssignOp(Op):
    """Gives each row to one of the splits `names`."""

    serves = False
    names: tuple[str, ...]

    @abstractmethod
    def assign(self, table: Table) -> Array:
        """An index into `names` for each row."""

    def check_later_steps(self, steps: Sequence[Step]) -> None:
        """Raise if the steps that follow need a split which there is not."""


class SplitStep(Step):
    """A step that divides the rows into splits."""


class RandomSplitStep(SplitStep):
    """One that divides them by a hash: of the column `by`, or else of each row's identity."""

    by: str | None
    seed: int

    def __post_init__(self) -> None:
        check_step_int(self.kind, "seed", self.seed)
        if not isinstance(self.by, str | None):
            raise StepArgumentError(f"{self.kind}: by must be one column's name, not {self.by!r}. Join keys with map.")

    def effects(self) -> list[Effect]:
        return [Effect.SPLIT_BY_IDENTITY if self.by is None else Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [] if self.by is None else [self.by]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return reserved if self.by is None else {self.by: "key", **reserved}

    def _key(self, view: View) -> Slot | None:
        return None if self.by is None else key_slot(view, self.kind, self.by, "biufOMm")

    def _bound(self, view: View, op: AssignOp) -> Bound:
        if self.by is not None:
            view = view.updated({self.by: replace(view.columns[self.by], key=True)})
        return Bound([op], replace(view.with_other_rows(), splits=op.names))


@dataclass(frozen=True)
class Split(RandomSplitStep):
    fractions: dict[str, float]
    by: str | None = None
    seed: int = 0
    stratify: str | None = None
    kind = "split"

    def __post_init__(self) -> None:
        _check_split_names(self.kind, self.fractions, '{"train": 0.9, "val": 0.1}')
        super().__post_init__()
        shares = list(self.fractions.values())
        if not all(isinstance(share, numbers.Real) and share > 0 for share in shares) or abs(sum(shares) - 1) > 1e-6:
            raise StepArgumentError(f"split: the fractions must be above 0 and add up to 1, unlike {self.fractions}.")
        if not isinstance(self.stratify, str | None):
            raise StepArgumentError(
                f"split: stratify must be one column's name, not {self.stratify!r}. Join several with map."
            )
        if self.by is not None and self.stratify is not None:
            raise StepArgumentError(
                "split: by keeps whole groups together, so it cannot also divide each class exactly, as stratify "
                "does. Pass one of the two."
            )

    def effects(self) -> list[Effect]:
        return super().effects() if self.stratify is None else [Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return super().column_arguments() if self.stratify is None else [self.stratify]

    def bind(self, view: View, found: Findings) -> Bound:
        names = tuple(self.fractions)
        bounds = tuple(itertools.accumulate(map(float, self.fractions.values())))[:-1]
        if self.stratify is None:
            return self._bound(view, SplitOp(names, bounds, self._key(view), self.by, int(self.seed)))
        labels = key_slot(view, self.kind, self.stratify, "biufOMm")
        return self._bound(view, StratifyOp(names, bounds, labels, self.stratify, int(self.seed)))


def _hash_rows(table: Table, by: Slot | None, step: str, column: str | None, seed: int) -> Array:
    """A uint64 for each row, from the slot `by` or else from the row's identity."""
    if by:
        require_present(table[by.name], step, str(column))
    keys = hash_values(table[by.name]) if by else plain(table[IDENTITY])
    return mix(keys, hash_text(f"{step} {seed}"))


def _as_hash(share: float) -> np.uint64:
    return np.uint64(min(int(share * 2**64), 2**64 - 1))


@dataclass(frozen=True)
class SplitOp(AssignOp, kind="split", stored="names bounds by column seed"):
    """By a hash of the slot `by`, or else of the row's identity."""

    names: tuple[str, ...]
    bounds: tuple[float, ...]  # Where each split after the first begins, from 0 to 1.
    by: Slot | None
    column: str | None
    seed: int

    def reads(self) -> Iterable[str]:
        return [self.by.name if self.by else IDENTITY]

    def assign(self, table: Table) -> Array:
        hashed = _hash_rows(table, self.by, "split", self.column, self.seed)
        return _count_reached(hashed, [_as_hash(bound) for bound in self.bounds])

    def when_empty(self) -> str:
        return "Give it a larger fraction, use another seed, or split by a column with more distinct values."


class ClassCuts(NamedTuple):
    """Where a stratified split cuts each class.

    Attributes
    ----------
    classes
        The keys of the classes, sorted.
    draws
        For each split after the first, and each class: the least draw that reaches that split.
    """

    classes: Array
    draws: Array


@dataclass(frozen=True)
class StratifyOp(AssignOp, kind="stratify", stored="names bounds labels column seed", since_format=2):
    """Each row draws a number, and the rows of each class are cut into splits in the order of their draws.

    The `cuts` depend on all the rows, so the split stage finds them, for each append anew.
    """

    names: tuple[str, ...]
    bounds: tuple[float, ...]  # As in `SplitOp`.
    labels: Slot
    column: str
    seed: int
    cuts: ClassCuts | None = None

    def reads(self) -> Iterable[str]:
        return [self.labels.name, IDENTITY]

    def draws(self, table: Table) -> Array:
        hashed = _hash_rows(table, None, "stratify", None, self.seed)
        return (hashed >> np.uint64(64 - DRAW_BITS)).view(np.int64)

    def class_keys(self, table: Table) -> Array:
        """A uint64 for each row that stands for its class. Missing labels are one class."""
        labels = table[self.labels.name]
        return type_of(labels).map_values(labels, _class_keys)

    def class_numbers(self, table: Table, classes: Array) -> Array:
        """The position of each row's class among the sorted keys `classes`."""
        labels = table[self.labels.name]
        return type_of(labels).map_values(labels, lambda values: classes.searchsorted(_class_keys(values)))

    def assign(self, table: Table) -> Array:
        if self.cuts is None:
            raise StepError("split: a stratified split needs a pass over all the rows. Build a store with write.")
        classes = self.class_numbers(table, self.cuts.classes)
        return _count_reached(self.draws(table), [least.take(classes) for least in self.cuts.draws])

    def when_empty(self) -> str:
        return (
            f"The classes of {quoted(self.column)} are too small to give it any. Give it a larger fraction, or put "
            "measurements into classes first, with bucketize and a list of edges."
        )


def _class_keys(labels: Array) -> Array:
    if labels.dtype.kind == "O":
        # `hash_values` would take "1" and "1.0" for one class.
        return np.array([hash_text(label) for label in labels.tolist()], np.uint64)
    return hash_values(labels)


@dataclass(frozen=True)
class KFold(RandomSplitStep):
    folds: int
    fold: int
    by: str | None = None
    seed: int = 0
    kind = "kfold"

    def __post_init__(self) -> None:
        super().__post_init__()
        if check_step_int(self.kind, "folds", self.folds, 2) > MAX_FOLDS:
            raise StepArgumentError(f"kfold: folds may be {MAX_FOLDS:,} at most, not {self.folds:,}.")
        if check_step_int(self.kind, "fold", self.fold, 0) >= self.folds:
            raise StepArgumentError(f"kfold: fold counts from 0, so it is {self.folds - 1} at most, not {self.fold}.")

    def bind(self, view: View, found: Findings) -> Bound:
        return self._bound(view, KFoldOp(int(self.folds), int(self.fold), self._key(view), self.by, int(self.seed)))


@dataclass(frozen=True)
class KFoldOp(AssignOp, kind="kfold", stored="folds fold by column seed", since_format=2):
    """Hashes the rows into `folds`, of which `fold` is `val`."""

    folds: int
    fold: int
    by: Slot | None
    column: str | None
    seed: int
    names = ("train", "val")

    def reads(self) -> Iterable[str]:
        return [self.by.name if self.by else IDENTITY]

    def assign(self, table: Table) -> Array:
        hashed = _hash_rows(table, self.by, "kfold", self.column, self.seed)
        is_val: Array = hashed % np.uint64(self.folds) == self.fold
        return is_val.view(np.uint8)

    def when_empty(self) -> str:
        return "Use fewer folds or another seed, or split by a column with more distinct values."


@dataclass(frozen=True)
class SplitAt(SplitStep):
    column: str
    starts: dict[str, Any]
    kind = "split_at"

    def __post_init__(self) -> None:
        check_names(self.kind, [self.column])
        _check_split_names(self.kind, self.starts, '{"val": "2026-01-12"}')
        if "train" in self.starts:
            raise StepArgumentError('split_at: "train" is the rows before the first start. Give only later splits.')

    def effects(self) -> list[Effect]:
        return [Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [self.column]

    def bind(self, view: View, found: Findings) -> Bound:
        if view.column(self.column, self.kind).field.is_text:
            name = quoted(self.column)
            raise StepError(
                f"split_at: column {name} is text. If it holds dates, as a folder's name gives them, put "
                f'.cast({name}, "datetime") first; if numbers, .cast({name}, "int64").'
            )
        by = key_slot(view, self.kind, self.column, "iufM")
        starts = sorted((self._start(value, by), name) for name, value in self.starts.items())
        names = ("train", *(name for _, name in starts))
        bounds = tuple(str(start) if isinstance(start, np.datetime64) else start for start, _ in starts)
        return Bound([SplitAtOp(names, bounds, by, self.column)], replace(view.with_other_rows(), splits=names))

    def _start(self, value: Any, by: Slot) -> Any:
        try:
            if by.field.dtype.kind == "M":
                start: Any = parse_time(value)
            else:
                start = int(value) if isinstance(value, numbers.Integral) else float(value)
            if not np.isnan(start):
                return start
        except (TypeError, ValueError):
            pass
        expected = 'a time such as "2026-01-12"' if by.field.dtype.kind == "M" else "a number"
        raise StepArgumentError(
            f"split_at: column {quoted(self.column)} is {by.field}, so a start is {expected}, not {value!r}."
        )


@dataclass(frozen=True)
class SplitAtOp(AssignOp, kind="split_at", stored="names starts by column"):
    """By how many of `starts` the slot `by` has reached."""

    names: tuple[str, ...]
    starts: tuple[float | str, ...]  # Times are ISO text in UTC.
    by: Slot
    column: str

    def reads(self) -> Iterable[str]:
        return [self.by.name]

    def assign(self, table: Table) -> Array:
        values = plain(table[self.by.name])
        require_present(values, "split_at", self.column)
        starts = [np.datetime64(start) if isinstance(start, str) else start for start in self.starts]
        return _count_reached(values, starts)

    def when_empty(self) -> str:
        return "Choose starts within the column's values."


@dataclass(frozen=True)
class SplitNames(Statistic):
    """The distinct values of a text column, if they are few enough to be the names of splits."""

    result_type = list[str]

    def summarise(self, values: Values) -> set[str]:
        _, first_rows = np.unique(sortable(values), return_index=True)
        return self.merge(set(), set(plain(values.take(first_rows, 0)).tolist()) - {""})

    def merge(self, a: set[str], b: set[str]) -> set[str]:
        if len(a | b) > MAX_SPLITS:
            raise StepError(
                f"{self.place} has more than {MAX_SPLITS} distinct values, and each would be a split. To keep the "
                "rows of each value together in a few splits, use split with by=."
            )
        return a | b

    def finalise(self, summary: set[str]) -> list[str]:
        return sorted(summary, key=lambda name: (name != "train", name))


@dataclass(frozen=True)
class SplitBy(SplitStep):
    column: str
    kind = "split_by"

    def __post_init__(self) -> None:
        check_names(self.kind, [self.column])

    def effects(self) -> list[Effect]:
        return [Effect.FIT, Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [self.column]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {self.column: "key", **reserved}

    def statistics(self, view: View) -> dict[str, Statistic]:
        return {self.column: SplitNames(self._slot(view), place(self.kind, self.column))}

    def bind(self, view: View, found: Findings) -> Bound:
        others = {name: column for name, column in view.with_other_rows().columns.items() if name != self.column}
        if not others:
            raise StepError(f"split_by: it drops {quoted(self.column)}, and no other column would be left.")
        # If every value is missing, the op says so for the first row.
        op = SplitByOp(tuple(found[self.column]) or ("train",), self._slot(view), self.column)
        # A sample may hold no row of `train`, though later steps name it.
        return Bound([op], replace(view, columns=others, splits=tuple(dict.fromkeys(["train", *op.names]))))

    def _slot(self, view: View) -> Slot:
        column = view.column(self.column, self.kind)
        if not column.field.is_text:
            raise StepError(
                f"split_by: column {quoted(self.column)} is {column.expr.type}, but the names of splits are text, "
                'such as "train" and "val". Make those with map, or use split_at for ranges of values.'
            )
        return key_slot(view, self.kind, self.column, "O")


@dataclass(frozen=True)
class SplitByOp(AssignOp, kind="split_by", stored="names by column", since_format=2):
    """The text in the slot `by` is the split's name."""

    names: tuple[str, ...]
    by: Slot
    column: str

    def reads(self) -> Iterable[str]:
        return [self.by.name]

    def assign(self, table: Table) -> Array:
        values = table[self.by.name]
        require_present(values, "split_by", self.column)
        splits = type_of(values).map_values(values, self._positions)
        if (splits < 0).any():
            row = int(splits.argmin())
            raise BadRowError(
                f"split_by: column {quoted(self.column)} holds {quoted(plain(values)[row])}, but the store has the "
                f'splits {listed(self.names)}, and an append adds none. Build it again with mode="overwrite".',
                row,
                hint={"mode": "overwrite"},
            )
        return splits

    def _positions(self, names: Array) -> Array:
        positions = {name: position for position, name in enumerate(self.names)}
        return np.array([positions.get(name, -1) for name in names.tolist()], np.int8)

    def check_later_steps(self, steps: Sequence[Step]) -> None:
        if "train" in self.names:
            return
        for step in steps:
            if step.fitted or "train" in (getattr(step, "only", None) or ()):
                raise StepError(
                    f'{step.kind} works on the split "train", but the column {quoted(self.column)} of split_by holds '
                    f'only {listed(self.names)}. Make it say "train" for the training rows first, with map.'
                )


@dataclass(frozen=True)
class Shuffle(Step):
    seed: int = 0
    kind = "shuffle"

    def __post_init__(self) -> None:
        check_step_int(self.kind, "seed", self.seed)

    def effects(self) -> list[Effect]:
        return [Effect.SHUFFLE]

    def bind(self, view: View, found: Findings) -> Bound:
        return Bound([ShuffleOp(int(self.seed))], view)


@dataclass(frozen=True)
class ShuffleOp(Op, kind="shuffle", stored="seed"):
    """Sorts rows by a hash of their identity, so that the order depends on nothing else."""

    seed: int
    serves = False

    def reads(self) -> Iterable[str]:
        return [IDENTITY]

    def keys(self, table: Table) -> Array:
        return mix(plain(table[IDENTITY]), hash_text(f"shuffle {self.seed}"))
