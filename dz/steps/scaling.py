"""impute, standardize and rescale."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.column_types import objects
from dz.core.parsing import coerce
from dz.core.schema import Field, Json
from dz.core.table import plain
from dz.errors import StepError
from dz.steps.base import ColumnStep, StepArgumentError, check_choice, check_kind, whole_number
from dz.steps.inverse import Unscale
from dz.steps.kernels import Fill, Kernel, Scale
from dz.steps.statistics import Counts, Extremes, Moments, Quantiles, Statistic, merge_moments, place
from dz.steps.view import Column, View


def no_values(step: str, name: str) -> StepError:
    return StepError(
        f"{place(step, name)} has no values in the train split, so there is nothing to fit. Drop it, or fill it with "
        'impute(strategy="constant", value=…).'
    )


def _not_finite(step: str, name: str) -> StepError:
    return StepError(
        f"{place(step, name)} holds infinity, or numbers too large to add up. Replace them with map, or leave their "
        "rows out with filter."
    )


@dataclass(frozen=True)
class Impute(ColumnStep):
    strategy: str = "mean"
    value: Any = None
    kind = "impute"
    kinds = "biufOMm"

    def __post_init__(self) -> None:
        check_choice(self.kind, "strategy", self.strategy, ("mean", "median", "most_frequent", "constant"))
        if (self.strategy == "constant") != (self.value is not None):
            raise StepArgumentError('impute: pass strategy="constant" and value= together, or neither.')

    @property
    def fitted(self) -> bool:
        return self.strategy != "constant"

    def statistic(self, name: str, column: Column) -> Statistic | None:
        where = place(self.kind, name)
        if self.strategy == "constant":
            return None
        if self.strategy == "most_frequent":
            return Counts(column.expr, where, top=1)
        if column.kind == "O":
            raise StepError(f'{where} is text, which has no {self.strategy}. Use "most_frequent" or "constant".')
        return Moments(column.expr, where) if self.strategy == "mean" else Quantiles(column.expr, where)

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        moments = None
        if self.strategy == "constant":
            value = self._constant(name, column)
        elif not found or (self.strategy == "mean" and not found[0][0]):
            raise no_values(self.kind, name)
        elif self.strategy == "mean":
            count, value, squares, gaps = found[0]
            if not math.isfinite(value):
                raise _not_finite(self.kind, name)
            # The filled column's moments follow from these, which saves `standardize` a pass.
            stored = float(column.expr.type.dtype.type(value)) if column.kind == "f" else value
            moments = [merge_moments((count, value, squares, 0), (gaps, stored, 0.0, 0))]
        else:
            value = found[0]
        target = view.new_slot(name, column.expr.type)
        kernel = Fill(name, column.expr, target, round(value) if column.kind in "mM" else value)
        return kernel, replace(column, expr=target, moments=moments)

    def _constant(self, name: str, column: Column) -> Any:
        if column.kind == "b":  # It has no gaps, and comes with text in `dz.categorical()`.
            return False
        field = Field(np.dtype(float)) if column.kind in "iu" else column.expr.type
        try:
            (value,) = plain(coerce(objects([self.value]), field, ""))
        except StepError:
            raise StepError(f"{place(self.kind, name)} is {column.expr.type}, unlike value={self.value!r}.") from None
        return value.astype(np.int64).item() if column.kind in "mM" else value


@dataclass(frozen=True)
class _Scaling(ColumnStep):
    channel_axis: int | None = None

    def __post_init__(self) -> None:
        if self.channel_axis is not None:
            whole_number(self.kind, "channel_axis", self.channel_axis)

    @property
    def fitted(self) -> bool:
        return True

    def axis(self, name: str, column: Column) -> int | None:
        check_kind(self.kind, name, column, self.kinds)
        shape = column.expr.type.shape
        if self.channel_axis is None or not shape:
            return None
        if not -len(shape) <= self.channel_axis < len(shape):
            raise StepError(
                f"{place(self.kind, name)} has rows of shape {shape}, so it has no channel_axis {self.channel_axis}. "
                "Axes count within one row, from 0."
            )
        return self.channel_axis % len(shape)

    @abstractmethod
    def terms(self, channel: Json) -> tuple[float, float] | None:
        """The shift and the scale; None if the channel has no values."""

    def convert(self, view: View, name: str, column: Column, found: Json) -> tuple[Kernel, Column]:
        terms = [self.terms(channel) for channel in found or column.moments]
        if None in terms:
            raise no_values(self.kind, name)
        shift, scale = zip(*(pair for pair in terms if pair), strict=True)
        if not all(map(math.isfinite, shift + scale)):
            raise _not_finite(self.kind, name)
        scale = tuple(spread or 1.0 for spread in scale)
        source, axis = column.expr.type, self.axis(name, column)
        trailing = 0 if axis is None else len(source.shape) - axis - 1
        target = view.new_slot(name, Field(np.result_type(source.dtype, np.float32), source.shape))
        undo = (Unscale(shift, scale, trailing), *column.undo)
        result = replace(column, expr=target, role="value", categories=None, undo=undo)
        return Scale(name, column.expr, target, shift, scale, trailing), result


@dataclass(frozen=True)
class Standardize(_Scaling):
    kind = "standardize"

    def statistic(self, name: str, column: Column) -> Statistic | None:
        axis = self.axis(name, column)
        return None if axis is None and column.moments else Moments(column.expr, place(self.kind, name), axis)

    def terms(self, channel: Json) -> tuple[float, float] | None:
        count, mean, squares, _ = channel
        return (mean, math.sqrt(squares / count)) if count else None


@dataclass(frozen=True)
class Rescale(_Scaling):
    kind = "rescale"

    def statistic(self, name: str, column: Column) -> Statistic:
        return Extremes(column.expr, place(self.kind, name), self.axis(name, column))

    def terms(self, channel: Json) -> tuple[float, float] | None:
        least, greatest = channel
        return None if math.isnan(least) else (least, greatest - least)
