"""encode, one_hot, bucketize and hash_encode."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np

from dz.core.column_types import code_dtype
from dz.core.schema import Field, Json
from dz.errors import StepError
from dz.steps import kernels
from dz.steps.base import ColumnStep, StepArgumentError, check_choice, whole_number
from dz.steps.expand import OneHot, Slot
from dz.steps.inverse import Decode, Hottest, Lost
from dz.steps.kernels import Kernel
from dz.steps.scaling import no_values
from dz.steps.statistics import Counts, Quantiles, Statistic, place
from dz.steps.view import Column, View

MAX_CATEGORIES = 10_000
MAX_BINS = 10_000
UNKNOWN = "<unknown>"


def _codes(view: View, name: str, column: Column) -> Slot:
    return view.new_slot(name, Field(np.dtype(np.int64), column.expr.type.shape))


def _categories(step: str, name: str, found: Json) -> tuple[Json, ...]:
    if any(isinstance(value, float) and math.isinf(value) for value in found):
        raise StepError(f"{place(step, name)} holds infinity, which is no category. Use bucketize for measurements.")
    return tuple(found)


@dataclass(frozen=True)
class Encode(ColumnStep):
    kind = "encode"
    kinds = "biufO"

    @property
    def fitted(self) -> bool:
        return True

    def statistic(self, name: str, column: Column) -> Statistic:
        return Counts(column.expr, place(self.kind, name), way_out="Use hash_encode.")

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        target, categories = _codes(view, name, column), _categories(self.kind, name, found)
        unknown = None if view.is_target(name) else len(categories)
        undo = (Decode(categories), *column.undo)
        result = replace(column, expr=target, role="code", categories=list(categories), undo=undo)
        return kernels.Encode(name, column.expr, target, "encode", categories, unknown), result


@dataclass(frozen=True)
class OneHotEncode(ColumnStep):
    max_categories: int | None = None
    min_count: int | None = None
    unknown: str = "zeros"
    kind = "one_hot"
    kinds = "biufO"

    def __post_init__(self) -> None:
        check_choice(self.kind, "unknown", self.unknown, ("zeros", "bucket", "error"))
        for name in ("max_categories", "min_count"):
            if getattr(self, name) is not None:
                whole_number(self.kind, name, getattr(self, name), 1)

    @property
    def fitted(self) -> bool:
        return True

    def statistic(self, name: str, column: Column) -> Statistic:
        way_out = "Pass max_categories= to keep the most frequent, use hash_encode, or drop it if it is an id."
        where = place(self.kind, name)
        return Counts(column.expr, where, self.max_categories, self.min_count or 1, MAX_CATEGORIES, way_out)

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        categories = _categories(self.kind, name, found)
        count, labels = len(categories), list(categories)
        if column.categories:
            labels = [[*column.categories, UNKNOWN][code] for code in categories]
        names = [f"{name}={label}" for label in labels + [UNKNOWN] * (self.unknown == "bucket")]
        target = view.new_slot(name, Field(code_dtype(count), column.expr.type.shape))
        unknown = {"zeros": -1, "bucket": count, "error": None}[self.unknown]
        undo = (Hottest(len(names), count), Decode(categories), *column.undo)
        expr = OneHot(target, len(names))
        result = replace(column, expr=expr, role="one_hot", names=names, categories=labels, undo=undo)
        return kernels.Encode(name, column.expr, target, "one_hot", categories, unknown), result


@dataclass(frozen=True)
class Bucketize(ColumnStep):
    bins: int | tuple[float, ...]
    kind = "bucketize"

    def __post_init__(self) -> None:
        if isinstance(self.bins, tuple):
            if not self.bins or not all(a < b for a, b in itertools.pairwise((-math.inf, *self.bins))):
                raise StepArgumentError(f"bucketize: the edges {list(self.bins)} must be numbers in rising order.")
        elif whole_number(self.kind, "bins", self.bins, 2) > MAX_BINS:
            raise StepArgumentError(f"bucketize: bins may be {MAX_BINS:,} at most, not {self.bins:,}.")

    @property
    def fitted(self) -> bool:
        return not isinstance(self.bins, tuple)

    def statistic(self, name: str, column: Column) -> Statistic | None:
        if isinstance(self.bins, tuple):
            return None
        return Quantiles(column.expr, place(self.kind, name), tuple(k / self.bins for k in range(1, self.bins)))

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        edges = self.bins if isinstance(self.bins, tuple) else found
        if edges is None:
            raise no_values(self.kind, name)
        target = _codes(view, name, column)
        result = replace(column, expr=target, role="code", categories=None, undo=(Lost(self.kind),))
        return kernels.Bucket(name, column.expr, target, tuple(edges)), result


@dataclass(frozen=True)
class HashEncode(ColumnStep):
    size: int
    kind = "hash_encode"
    kinds = "biufOMm"

    def __post_init__(self) -> None:
        if whole_number(self.kind, "size", self.size, 1) > 2**63:
            raise StepArgumentError("hash_encode: size may be 2**63 at most, since codes are int64.")

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        target = _codes(view, name, column)
        result = replace(column, expr=target, role="code", categories=None, undo=(Lost(self.kind),))
        return kernels.Hash(name, column.expr, target, int(self.size)), result
