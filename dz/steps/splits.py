"""split, split_at and shuffle, which decide where rows go and change no value."""

import itertools
import numbers
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.hashing import hash_text, mix
from dz.core.parsing import parse_time
from dz.core.rows import IDENTITY
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.errors import quoted
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_names, check_step_int, key_slot
from dz.steps.expand import Slot
from dz.steps.op import Effect, Op
from dz.steps.selectors import Cols
from dz.steps.values import hash_values, require_present
from dz.steps.view import View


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


@dataclass(frozen=True)
class Split(Step):
    fractions: dict[str, float]
    by: str | None = None
    seed: int = 0
    kind = "split"

    def __post_init__(self) -> None:
        _check_split_names(self.kind, self.fractions, '{"train": 0.9, "val": 0.1}')
        check_step_int(self.kind, "seed", self.seed)
        shares = list(self.fractions.values())
        if not all(isinstance(share, numbers.Real) and share > 0 for share in shares) or abs(sum(shares) - 1) > 1e-6:
            raise StepArgumentError(f"split: the fractions must be above 0 and add up to 1, unlike {self.fractions}.")
        if not isinstance(self.by, str | None):
            raise StepArgumentError(f"split: by must be one column's name, not {self.by!r}. Join keys with map.")

    def effects(self) -> list[Effect]:
        return [Effect.SPLIT_BY_IDENTITY if self.by is None else Effect.SPLIT_BY_VALUE]

    def column_arguments(self) -> list[Cols]:
        return [] if self.by is None else [self.by]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return reserved if self.by is None else {self.by: "key", **reserved}

    def bind(self, view: View, found: Findings) -> Bound:
        by = None
        if self.by is not None:
            by = key_slot(view, self.kind, self.by, "biufOMm")
            view = view.updated({self.by: replace(view.columns[self.by], key=True)})
        names = tuple(self.fractions)
        bounds = tuple(itertools.accumulate(map(float, self.fractions.values())))[:-1]
        op = SplitOp(names, bounds, by, self.by, int(self.seed))
        return Bound([op], replace(view.with_other_rows(), splits=names))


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
        if self.by:
            require_present(table[self.by.name], "split", str(self.column))
        keys = hash_values(table[self.by.name]) if self.by else plain(table[IDENTITY])
        hashed = mix(keys, hash_text(f"split {self.seed}"))
        return _count_reached(hashed, [np.uint64(min(int(bound * 2**64), 2**64 - 1)) for bound in self.bounds])

    def when_empty(self) -> str:
        return "Give it a larger fraction, use another seed, or split by a column with more distinct values."


@dataclass(frozen=True)
class SplitAt(Step):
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
