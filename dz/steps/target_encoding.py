"""target_encode, which gives each row the smoothed mean of a target over other rows with the same value."""

import math
import numbers
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.hashing import hash_text, mix
from dz.core.rows import HIDDEN, ORIGIN
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import StepError, quoted
from dz.steps.base import Bound, Findings, Step, StepArgumentError, check_step_int, key_slot
from dz.steps.expressions import Expr, Slot
from dz.steps.lookup import LookupColumn
from dz.steps.op import Op, RowOp
from dz.steps.selectors import Cols, resolve, spelled_out
from dz.steps.statistics import PACKED, Statistic, place
from dz.steps.view import Column, View

MAX_FOLDS = 100
MAX_MEANS = 25_000_000  # Distinct values times folds.
_FOLD_SALT = hash_text("target_encode")
_LEAST_GROUPED_ROWS = 1 << 18
_ADDED_AT_A_TIME = 1 << 16


@dataclass(frozen=True)
class TargetEncode(Step):
    cols: Cols
    target: str
    smoothing: float = 20
    folds: int = 5
    kind = "target_encode"

    def __post_init__(self) -> None:
        if not isinstance(self.target, str):
            raise StepArgumentError(f"target_encode: target must be one column's name, not {self.target!r}.")
        is_number = isinstance(self.smoothing, numbers.Real) and not isinstance(self.smoothing, bool)
        if not (is_number and 0 <= self.smoothing < math.inf):
            raise StepArgumentError(f"target_encode: smoothing must be a number from 0, not {self.smoothing!r}.")
        if check_step_int(self.kind, "folds", self.folds, 2) > MAX_FOLDS:
            raise StepArgumentError(f"target_encode: folds may be {MAX_FOLDS} at most, not {self.folds:,}.")
        if self.target in spelled_out(self.cols):
            raise StepArgumentError(
                f"target_encode: {quoted(self.target)} is the target, so its encoding would give the label away. Leave "
                "it out of cols."
            )

    @property
    def fitted(self) -> bool:
        return True

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.target]

    def statistics(self, view: View) -> dict[str, Statistic]:
        labels, smoothing, folds = self._labels(view), float(self.smoothing), int(self.folds)
        return {
            name: TargetMeans(keys, place(self.kind, name), labels, smoothing, folds)
            for name, keys in self._keys(view).items()
        }

    def bind(self, view: View, found: Findings) -> Bound:
        ops: list[Op] = []
        added = {}
        for name, keys in self._keys(view).items():
            result = view.new_slot(f"{name}_target", Field(np.dtype(np.float64)))
            ops.append(TargetEncodeOp(keys, result, *found[name]))
            added[f"{name}_target"] = Column(result, holds_other_labels=True)
        return Bound(ops, view.updated(added))

    def _keys(self, view: View) -> dict[str, Slot]:
        names = [name for name in resolve(self.cols, view, self.kind) if name != self.target]
        for name in names:
            if f"{name}_target" in view.columns:
                raise StepError(
                    f"target_encode: there is a column {quoted(f'{name}_target')} already. Rename it first."
                )
        return {name: key_slot(view, self.kind, name, "biufOMm") for name in names}

    def _labels(self, view: View) -> Expr:
        column = view.column(self.target, self.kind)
        where = f"target_encode: the target {quoted(self.target)}"
        if column.kind not in "biuf" or column.expr.type.shape:
            raise StepError(
                f"{where} is {column.expr.type}, but a mean needs one number or bool for each row. For two classes, "
                "encode it first; for more, make a bool column for each class with map."
            )
        if column.categories is not None and len(column.categories) > 2:
            raise StepError(
                f"{where} holds the codes of {len(column.categories):,} classes, whose mean says nothing. If they are "
                "numbers, such as ratings, put target_encode ahead of encode; else make a bool column for each class "
                "with map."
            )
        return column.expr


def fold_of(table: Table, folds: int) -> Array:
    """Each row's fold. Copies of a source row share one, and of `folds` neighbouring rows each has another."""
    origins = plain(table[ORIGIN]).astype(np.uint64)
    first_folds = mix(origins // np.uint64(folds), _FOLD_SALT) >> np.uint64(32)
    numbers: Array = (origins + first_folds) % np.uint64(folds)
    return numbers.view(np.int64)


class _Sums(NamedTuple):
    """Sums and counts of the target. A *cell* is `folds` times a position in `keys`, plus a fold.

    Until they are grouped, `keys` may repeat and be missing. After that, missing keys have the position `len(keys)`.
    """

    keys: Values
    cells: Array
    sums: Array
    counts: Array


@dataclass(frozen=True)
class TargetMeans(Statistic):
    """The distinct values of `expr`; the mean of `labels` for each; and for each fold, those from the other folds.

    The means have one more row, for any other value. A summary is a list of `_Sums`, which are grouped only once the
    later ones are as long as the first, so that a merge need not go through all the keys.
    """

    labels: Expr
    smoothing: float
    folds: int
    result_type = PACKED
    depends_on_cuts = True
    has_large_summaries = True

    def slots(self) -> Schema:
        return self.expr.slots() | self.labels.slots() | {ORIGIN: HIDDEN[ORIGIN]}

    def summarise_table(self, table: Table) -> list[_Sums]:
        if plain(table[ORIGIN]).min() < 0:
            raise StepError(
                "target_encode comes after flat_map, so a row could get the label of another that was made from the "
                "same source row. Put target_encode first."
            )
        labels = plain(self.labels.evaluate(table)).astype(np.float64)
        if np.isinf(labels).any():
            raise StepError(f"{self.place}: the target holds infinity. Leave such rows out with filter.")
        is_known = ~np.isnan(labels)
        cells = (np.arange(len(labels)) * self.folds + fold_of(table, self.folds)).astype(np.int32)
        return [_Sums(self.expr.evaluate(table), cells, np.where(is_known, labels, 0), is_known)]

    def merge(self, a: list[_Sums], b: list[_Sums]) -> list[_Sums]:
        first, *later = parts = a + b
        if sum(len(part.cells) for part in later) < max(_LEAST_GROUPED_ROWS, len(first.cells)):
            return parts
        keys, sums, counts = self._grouped(parts)
        counts = counts.astype(np.min_scalar_type(int(counts.max())))
        is_used = counts > 0
        return [_Sums(keys.values, np.arange(len(sums), dtype=np.int32)[is_used], sums[is_used], counts[is_used])]

    def _grouped(self, parts: Sequence[_Sums]) -> tuple[LookupColumn, Array, Array]:
        """The distinct keys, and the sum and the count of every cell."""
        keys, new_positions = LookupColumn.distinct(tables.concat_values([part.keys for part in parts]))
        if len(keys) * self.folds > MAX_MEANS:
            raise StepError(
                f"{self.place} has more than {MAX_MEANS // self.folds:,} distinct values, which is the most for "
                f"{self.folds} folds. Put hash_encode ahead of target_encode, or use fewer folds."
            )
        sums, counts = (np.zeros((len(keys) + 1) * self.folds) for _ in range(2))
        start = 0
        for part in parts:
            positions = np.append(new_positions[start : start + len(part.keys)], -1).astype(np.int64)
            start += len(part.keys)
            # Missing keys are at -1, which is the last row.
            moves = (positions - np.arange(len(positions))) * self.folds
            for first in range(0, len(part.cells), _ADDED_AT_A_TIME):
                some = slice(first, first + _ADDED_AT_A_TIME)
                cells = part.cells[some] + moves.take(part.cells[some] // self.folds)
                np.add.at(sums, cells, part.sums[some])
                np.add.at(counts, cells, part.counts[some].astype(np.float64))
        return keys, sums, counts

    def finalise(self, summary: list[_Sums]) -> tuple[LookupColumn, LookupColumn, LookupColumn]:
        keys, sums, counts = self._grouped(summary)
        # From here on, each fold is a row.
        sums = np.ascontiguousarray(sums.reshape(-1, self.folds).T)
        counts = np.ascontiguousarray(counts.reshape(-1, self.folds).T)
        if np.count_nonzero(counts.sum(1)) < 2:
            raise StepError(
                f"{self.place}: the train split has too few rows with a target ({counts.sum():,.0f}) to encode each "
                "from the other folds. Give it more."
            )
        by_fold = np.empty(sums.shape[::-1])
        for fold in range(self.folds):
            by_fold[:, fold] = self._means(_of_other_folds(sums, fold), _of_other_folds(counts, fold))
        return keys, LookupColumn.of(self._means(sums.sum(0), counts.sum(0))), LookupColumn.of(by_fold)

    def _means(self, sums: Array, counts: Array) -> Array:
        mean_of_all = sums.sum() / counts.sum()
        is_seen = counts > 0
        is_seen[-1] = False
        means: Array = np.full(len(sums), mean_of_all)
        np.divide(sums + self.smoothing * mean_of_all, counts + self.smoothing, out=means, where=is_seen)
        return means


def _of_other_folds(by_fold: Array, fold: int) -> Array:
    """To subtract the fold from the total would leave a trace of its labels in the rounding."""
    total: Array = by_fold[:fold].sum(0) + by_fold[fold + 1 :].sum(0)
    return total


@dataclass(frozen=True)
class TargetEncodeOp(RowOp, kind="target_encode", stored="source target keys means", since_format=2):
    """Looks up each value's mean. The last of the `means` is for a value that is missing or not among the `keys`.

    The rows that were fitted on get theirs from `means_by_fold`. No later row is one of them, so it is not stored.
    """

    source: Slot
    target: Slot
    keys: LookupColumn
    means: LookupColumn
    means_by_fold: LookupColumn | None = None

    def reads(self) -> Iterable[str]:
        return [self.source.name] if self.means_by_fold is None else [self.source.name, ORIGIN]

    def writes(self) -> Schema:
        return self.target.slots()

    def for_other_rows(self) -> Self:
        """The op for rows that it was not fitted on."""
        return replace(self, means_by_fold=None)

    def apply(self, table: Table) -> Table:
        positions = self.keys.find(table[self.source.name])
        if self.means_by_fold is None:
            return {self.target.name: plain(self.means.values).take(positions)}
        means = plain(self.means_by_fold.values)
        folds = means.shape[1]
        return {self.target.name: means.take(positions.astype(np.int64) * folds + fold_of(table, folds))}
