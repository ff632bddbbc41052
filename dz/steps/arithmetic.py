"""clip and log1p, with their ops and inverses."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dz.core.arrays import Values
from dz.core.schema import Array, Field
from dz.core.table import plain
from dz.errors import StepError
from dz.steps.base import ColumnStep, StepArgumentError
from dz.steps.expressions import Slot
from dz.steps.op import ColumnOp, Inverse, Irreversible
from dz.steps.statistics import place
from dz.steps.view import Column, View


def _as_numbers(column: Column, target: Slot, inverses: tuple[Inverse, ...]) -> Column:
    """The column once it holds measurements, which are no longer codes if they were."""
    return replace(column, expr=target, role="value", categories=None, largest_code=None, inverses=inverses)


@dataclass(frozen=True)
class Clip(ColumnStep):
    min: float | None = None
    max: float | None = None
    kind = "clip"
    kinds = "iuf"

    def __post_init__(self) -> None:
        if self.min is None and self.max is None:
            raise StepArgumentError("clip: pass min=, max=, or both.")
        for name, bound in (("min", self.min), ("max", self.max)):
            if bound is not None and (type(bound) not in (int, float) or bound != bound):
                raise StepArgumentError(f"clip: {name} must be a number, not {bound!r}.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise StepArgumentError(f"clip: min={self.min} is above max={self.max}. Swap them.")

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        source = column.expr.type
        try:
            with np.errstate(over="ignore"):
                dtype = np.clip(np.zeros(1, source.dtype), self.min, self.max).dtype
        except OverflowError:
            problem = f"{place(self.kind, name)} is {source}, which holds no value within these bounds."
            raise StepError(f"{problem} Cast it to a wider type first.") from None
        target = view.new_slot(name, Field(dtype, source.shape))
        # A measurement keeps its units, as with `impute`. A clipped code stands for nothing.
        inverses = column.inverses if column.role == "value" else (Irreversible(self.kind),)
        return ClipOp(name, column.expr, target, self.min, self.max), _as_numbers(column, target, inverses)


@dataclass(frozen=True)
class ClipOp(ColumnOp, kind="clip", stored="column source target low high", since_format=2):
    low: float | None
    high: float | None

    @cached_property
    def _bounds(self) -> tuple[Array | None, Array | None]:
        """In the result's dtype. A bound beyond that type's range clips nothing."""
        dtype = self.target.field.dtype
        least, greatest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        with np.errstate(over="ignore"):
            low = None if self.low is None else np.array(max(self.low, least), dtype)
            high = None if self.high is None else np.array(min(self.high, greatest), dtype)
        return low, high

    def fusion_key(self) -> Hashable:
        return self.low, self.high

    def compute(self, values: Values) -> Values:
        numbers, dtype = plain(values), self.target.field.dtype
        low, high = self._bounds
        if low is not None:
            numbers = np.maximum(numbers, low)
        if high is not None:
            numbers = np.minimum(numbers, high)
        # Whole numbers are served as floats where `impute` has filled some in.
        return numbers if numbers.dtype == dtype else np.rint(numbers).astype(dtype)


@dataclass(frozen=True)
class Log1p(ColumnStep):
    kind = "log1p"

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        source = column.expr.type
        target = view.new_slot(name, Field(np.result_type(source.dtype, np.float32), source.shape))
        inverses = (Expm1(), *column.inverses) if column.role == "value" else (Irreversible(self.kind),)
        return Log1pOp(name, column.expr, target), _as_numbers(column, target, inverses)


@dataclass(frozen=True)
class Log1pOp(ColumnOp, kind="log1p", stored="column source target", since_format=2):
    @property
    def may_refuse(self) -> bool:
        return self.source.type.dtype.kind in "if"

    def fusion_key(self) -> Hashable:
        return ()

    def compute(self, values: Values) -> Values:
        numbers = plain(values).astype(self.target.field.dtype, copy=False)
        too_small = numbers <= -1
        if np.count_nonzero(too_small):
            why = "and log1p takes only numbers above -1. Raise them first, as with clip(…, min=0)."
            raise self.refuse("log1p", values, too_small, why)
        logarithms: Array = np.log1p(numbers)
        return logarithms


@dataclass(frozen=True)
class Expm1(Inverse, kind="expm1", since_format=2):
    def apply(self, values: Array, name: str) -> Array:
        return np.asarray(np.expm1(values))
