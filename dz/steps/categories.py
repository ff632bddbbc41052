"""encode, one_hot, bucketize and hash_encode, with their ops and inverses."""

import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from dz.core.arrays import DictionaryArray, Values, code_dtype
from dz.core.packed import PackedList
from dz.core.schema import TEXT, Array, Field, Labels, LazyList
from dz.core.table import plain
from dz.errors import StepError, listed, quoted
from dz.steps.base import ColumnStep, Findings, StepArgumentError, check_choice, check_step_int
from dz.steps.expressions import OneHot, Slot
from dz.steps.op import ColumnOp, Inverse, Irreversible, check_width
from dz.steps.scaling import no_values
from dz.steps.statistics import MAX_VOCABULARY, Counts, Quantiles, Statistic, place
from dz.steps.values import hash_values, missing
from dz.steps.view import Column, View

MAX_CATEGORIES = 10_000
MAX_BINS = 10_000
UNKNOWN = "<unknown>"
_FOR_FEWER_CODES = "Keep fewer with min_count= or max_categories=, or use hash_encode, which has no limit."

Categories: TypeAlias = tuple[Any, ...] | PackedList  # Sorted. Many of them are packed.


def _codes(view: View, name: str, column: Column) -> Slot:
    return view.new_slot(name, Field(np.dtype(np.int64), column.expr.type.shape))


def _as_codes(step: str, column: Column, codes: Slot, largest: int) -> Column:
    """The column once it holds codes from which its values cannot be told."""
    return replace(
        column,
        expr=codes,
        role="code",
        categories=None,
        largest_code=largest,
        part_cardinalities=None,
        inverses=(Irreversible(step),),
    )


def _categories(step: str, name: str, column: Column, found: Any) -> Categories:
    categories = found if isinstance(found, PackedList) else tuple(found)
    if column.kind == "f" and np.isinf(np.asarray(PackedList.of(categories, np.dtype(float)).items)).any():
        raise StepError(f"{place(step, name)} holds infinity, which is no category. Use bucketize for measurements.")
    return categories


def as_labels(categories: Categories) -> Labels:
    """The categories as a `Field` holds them."""
    return categories if isinstance(categories, PackedList) else list(categories)


@dataclass(frozen=True)
class _Counting(ColumnStep):
    """A step that learns which values of a column are its categories."""

    max_categories: int | None = None
    min_count: int | None = None
    kinds = "biufO"

    def __post_init__(self) -> None:
        for name in ("max_categories", "min_count"):
            if getattr(self, name) is not None:
                check_step_int(self.kind, name, getattr(self, name), 1)

    @property
    def fitted(self) -> bool:
        return True

    def fit_warnings(self, found: Findings) -> list[str]:
        emptied = [name for name, categories in found.items() if not len(categories)]
        if not emptied or (self.min_count or 1) == 1:
            return []
        return [
            f"{self.kind}: no value of {listed(emptied)} occurs {self.min_count:,} times in the train split, so "
            "every value there counts as unknown. Lower min_count=, use hash_encode, or drop the column."
        ]


@dataclass(frozen=True)
class Encode(_Counting):
    kind = "encode"
    takes_lists = True

    def statistic(self, name: str, column: Column) -> Statistic:
        where = place(self.kind, name)
        return Counts(column.expr, where, self.max_categories, self.min_count or 1, MAX_VOCABULARY, _FOR_FEWER_CODES)

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        target, categories = _codes(view, name, column), _categories(self.kind, name, column, found)
        keeps_all = self.max_categories is None and (self.min_count or 1) == 1
        unknown = None if view.is_target(name) and keeps_all else len(categories)
        inverses = (Decode(categories), *column.inverses)
        coded = _as_codes(self.kind, column, target, len(categories))
        result = replace(coded, categories=as_labels(categories), inverses=inverses)
        return EncodeOp(name, column.expr, target, "encode", categories, unknown), result


@dataclass(frozen=True)
class OneHotEncode(_Counting):
    unknown: str = "zeros"
    kind = "one_hot"

    def __post_init__(self) -> None:
        check_choice(self.kind, "unknown", self.unknown, ("zeros", "bucket", "error"))
        super().__post_init__()

    def statistic(self, name: str, column: Column) -> Statistic:
        advice = "Pass max_categories= to keep the most frequent, use hash_encode, or drop it if it is an id."
        where, hint = place(self.kind, name), {"max_categories": ..., "drop": name}
        limit = MAX_CATEGORIES if self.max_categories is None else MAX_VOCABULARY
        return Counts(column.expr, where, self.max_categories, self.min_count or 1, limit, advice, hint)

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        categories = _categories(self.kind, name, column, found)
        count, labels = len(categories), list(categories)
        if column.categories:
            meanings = column.categories.load() if isinstance(column.categories, LazyList) else column.categories
            labels = [UNKNOWN if code == len(meanings) else meanings[code] for code in categories]
        names = [f"{name}={label}" for label in labels + [UNKNOWN] * (self.unknown == "bucket")]
        target = view.new_slot(name, Field(code_dtype(count), column.expr.type.shape))
        unknown = {"zeros": -1, "bucket": count, "error": None}[self.unknown]
        inverses = (Argmax(len(names), count), Decode(categories), *column.inverses)
        expr = OneHot(target, len(names))
        result = replace(
            column, expr=expr, role="one_hot", names=names, categories=labels, largest_code=None, inverses=inverses
        )
        return EncodeOp(name, column.expr, target, "one_hot", categories, unknown), result


@dataclass(frozen=True)
class EncodeOp(ColumnOp, kind="encode", stored="column source target step categories unknown"):
    """Each value's index in `categories`. Any other value gets `unknown`, or raises if that is None."""

    step: Literal["encode", "one_hot"]
    categories: Categories
    unknown: int | None

    @property
    def may_refuse(self) -> bool:
        return self.unknown is None

    @cached_property
    def _vocabulary(self) -> PackedList:
        return PackedList.of(self.categories, self.source.type.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.stored}

    def compute(self, values: Values) -> Values:
        wanted = values if isinstance(values, DictionaryArray) else plain(values)
        codes = self._vocabulary.find(wanted, -1 if self.unknown is None else self.unknown, self.target.field.dtype)
        if self.unknown is None and codes.size and codes.min() < 0:
            way = 'pass unknown="zeros" or "bucket"' if self.step == "one_hot" else "split so that it has every class"
            why = f"which is not among the categories of the train split. Leave such rows out with filter, or {way}."
            raise self.refuse(self.step, values, codes < 0, why, {"skip_label": ..., "seed": ...})
        return codes


@dataclass(frozen=True)
class Decode(Inverse, kind="decode", stored="categories"):
    """The code for what was unseen or missing gives `""` among text and None among anything else."""

    categories: Categories

    @cached_property
    def _vocabulary(self) -> PackedList:
        return PackedList.of(self.categories, None if self.categories else TEXT)

    def __getstate__(self) -> dict[str, Any]:
        return {"categories": self.categories}

    def apply(self, values: Array, name: str) -> Array:
        count = len(self.categories)
        if values.dtype.kind not in "biuf" or ((values != np.round(values)) | (values < 0) | (values > count)).any():
            raise StepError(f"inverse: {quoted(name)} takes whole codes from 0 to {count}. Pass the argmax of scores.")
        codes = values.astype(np.intp)
        is_known = codes < count
        known = plain(self._vocabulary.take(codes[is_known]))
        if known.dtype != object and is_known.all():
            return np.asarray(known).reshape(codes.shape)
        decoded = np.full(codes.shape, "" if known.dtype == object else None, object)
        decoded[is_known] = known
        return decoded


@dataclass(frozen=True)
class Argmax(Inverse, kind="hottest", stored="width count"):
    """From a one-hot, or a model's scores, to codes. A row of zeros gives the code `count`."""

    width: int
    count: int

    def apply(self, values: Array, name: str) -> Array:
        check_width(values, self.width, name)
        return np.where(values.any(-1), values.argmax(-1), self.count)


@dataclass(frozen=True)
class Bucketize(ColumnStep):
    bins: int | tuple[float, ...]
    kind = "bucketize"

    def __post_init__(self) -> None:
        if isinstance(self.bins, tuple):
            if not self.bins or not all(low < high for low, high in itertools.pairwise((-math.inf, *self.bins))):
                raise StepArgumentError(f"bucketize: the edges {list(self.bins)} must be numbers in rising order.")
        elif check_step_int(self.kind, "bins", self.bins, 2) > MAX_BINS:
            raise StepArgumentError(f"bucketize: bins may be {MAX_BINS:,} at most, not {self.bins:,}.")

    @property
    def fitted(self) -> bool:
        return not isinstance(self.bins, tuple)

    def statistic(self, name: str, column: Column) -> Statistic | None:
        if isinstance(self.bins, tuple):
            return None
        return Quantiles(column.expr, place(self.kind, name), tuple(k / self.bins for k in range(1, self.bins)))

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        edges = self.bins if isinstance(self.bins, tuple) else found
        if edges is None:
            raise no_values(self.kind, name)
        target = _codes(view, name, column)
        return BucketizeOp(name, column.expr, target, tuple(edges)), _as_codes(
            self.kind, column, target, len(edges) + 1
        )


@dataclass(frozen=True)
class BucketizeOp(ColumnOp, kind="bucket", stored="column source target edges"):
    """How many of `edges` each value has reached. NaN gets the code after the last bucket."""

    edges: tuple[float, ...]

    def compute(self, values: Values) -> Values:
        numbers = plain(values)
        codes = np.searchsorted(np.array(self.edges, np.float64), numbers, "right").astype(np.int64, copy=False)
        if (absent := missing(numbers)) is not None:
            codes[absent] = len(self.edges) + 1
        return codes


def check_hash_size(step: str, size: Any) -> None:
    if check_step_int(step, "size", size, 1) > 2**63:
        raise StepArgumentError(f"{step}: size may be 2**63 at most, since codes are int64.")


@dataclass(frozen=True)
class HashEncode(ColumnStep):
    size: int
    kind = "hash_encode"
    kinds = "biufOMm"
    takes_lists = True

    def __post_init__(self) -> None:
        check_hash_size(self.kind, self.size)

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        target = _codes(view, name, column)
        size = int(self.size)
        return HashOp(name, column.expr, target, size), _as_codes(self.kind, column, target, size - 1)


@dataclass(frozen=True)
class HashOp(ColumnOp, kind="hash", stored="column source target size"):
    size: int

    def compute(self, values: Values) -> Values:
        return (hash_values(values) % np.uint64(self.size)).astype(np.int64)
