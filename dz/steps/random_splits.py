"""split and kfold, which divide the rows among splits by a hash."""

import itertools
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dz.core.column_types import type_of
from dz.core.hashing import hash_text, mix
from dz.core.rows import IDENTITY
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import StepError, quoted
from dz.steps.base import Bound, Findings, StepArgumentError, check_step_int, key_slot
from dz.steps.expressions import Slot
from dz.steps.op import Effect
from dz.steps.selectors import Cols
from dz.steps.splits import AssignOp, SplitStep, check_split_names, split_numbers
from dz.steps.values import hash_values, require_present
from dz.steps.view import View

MAX_FOLDS = 1000
DRAW_BITS = 62  # A stratified split draws a number of so many bits for each row.


class RandomSplitStep(SplitStep):
    """A step that divides the rows by a hash: of the column `by`, or else of each row's identity."""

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
        check_split_names(self.kind, self.fractions, '{"train": 0.9, "val": 0.1}')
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
        return split_numbers(hashed, [_as_hash(bound) for bound in self.bounds])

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
        return split_numbers(self.draws(table), [least.take(classes) for least in self.cuts.draws])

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
