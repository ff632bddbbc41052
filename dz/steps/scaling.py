"""impute, standardize and rescale, with their ops and inverses."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from dz.core.arrays import DictionaryArray, Values, objects
from dz.core.parsing import coerce
from dz.core.schema import Array, Field
from dz.core.table import plain
from dz.errors import StepError
from dz.steps.base import ColumnStep, StepArgumentError, check_choice, check_kind, check_step_int
from dz.steps.op import ColumnOp, Inverse
from dz.steps.statistics import (
    Counts,
    Extremes,
    Moment,
    Moments,
    Quantiles,
    Statistic,
    ValueRange,
    merge_moments,
    place,
)
from dz.steps.values import missing, with_blanks_filled
from dz.steps.view import Column, View


def no_values(step: str, name: str) -> StepError:
    return StepError(
        f"{place(step, name)} has no values in the train split, so there is nothing to fit. Drop it, or fill it with "
        'impute(strategy="constant", value=…).',
        hint={"drop": name},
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
        check_choice(self.kind, "strategy", self.strategy, ("mean", "median", "most_frequent", "constant", "forward"))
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

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        moments = None
        if self.strategy == "constant":
            value = self._constant(name, column)
        elif not found or (self.strategy == "mean" and not found[0].count_present):
            raise no_values(self.kind, name)
        elif self.strategy == "mean":
            (moment,) = found
            value = moment.mean
            if not math.isfinite(value):
                raise _not_finite(self.kind, name)
            # The filled column's moments follow from these, which saves `standardize` a pass.
            stored = float(column.expr.type.dtype.type(value)) if column.kind == "f" else value
            moments = [merge_moments(moment._replace(count_missing=0), Moment(moment.count_missing, stored, 0.0, 0))]
        else:
            value = found[0]
        target = view.new_slot(name, column.expr.type)
        op = FillOp(name, column.expr, target, round(value) if column.kind in "mM" else value)
        return op, replace(column, expr=target, moments=moments)

    def _constant(self, name: str, column: Column) -> Any:
        if column.kind == "b":  # It has no missing values, and comes with text in `dz.categorical()`.
            return False
        field = Field(np.dtype(float)) if column.kind in "iu" else column.expr.type
        try:
            (value,) = plain(coerce(objects([self.value]), field, ""))
        except StepError:
            problem = f"{place(self.kind, name)} is {column.expr.type}, unlike value={self.value!r}."
            raise StepArgumentError(problem) from None
        return value.astype(np.int64).item() if column.kind in "mM" else value


@dataclass(frozen=True)
class FillOp(ColumnOp, kind="fill", stored="column source target value"):
    """It keeps the dtype that it is given: an integer column may have missing values, as floats, when it is served."""

    value: Any  # A time is its integer.

    def compute(self, values: Values) -> Values:
        if isinstance(values, DictionaryArray):
            return with_blanks_filled(values, self.value)
        absent = missing(values)
        if absent is None or not absent.any():
            return values
        filled = plain(values).copy()
        filled.reshape(-1)[np.flatnonzero(absent)] = np.array(self.value).astype(values.dtype)
        return filled

    def fusion_key(self) -> Hashable | None:
        return () if self.source.type.dtype.kind == "f" else None

    def fused_compute(self, ops: Sequence[Self]) -> Callable[[Array], Array]:
        fills = np.array([[op.value] for op in ops], np.float64)
        return lambda matrix: np.where(np.isnan(matrix), fills.astype(matrix.dtype), matrix)


@dataclass(frozen=True)
class IsMissingOp(ColumnOp):
    """Whether each row has a missing value. Builds use it to count, and no store keeps it."""

    def compute(self, values: Values) -> Values:
        absent = missing(values)
        return np.zeros(len(values), bool) if absent is None else np.asarray(absent.reshape(len(values), -1).any(1))


@dataclass(frozen=True)
class _Scaling(ColumnStep):
    channel_axis: int | None = None

    def __post_init__(self) -> None:
        if self.channel_axis is not None:
            check_step_int(self.kind, "channel_axis", self.channel_axis)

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
    def terms(self, channel: Any) -> tuple[float, float] | None:
        """The shift and the scale; None if the channel has no values."""

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple["ScaleOp", Column]:
        terms = [self.terms(channel) for channel in found or column.moments or ()]
        if None in terms:
            raise no_values(self.kind, name)
        shift, scale = zip(*(pair for pair in terms if pair), strict=True)
        if not all(map(math.isfinite, shift + scale)):
            raise _not_finite(self.kind, name)
        scale = tuple(spread or 1.0 for spread in scale)
        source, axis = column.expr.type, self.axis(name, column)
        trailing = 0 if axis is None else len(source.shape) - axis - 1
        target = view.new_slot(name, Field(np.result_type(source.dtype, np.float32), source.shape))
        inverses = (Unscale(shift, scale, trailing), *column.inverses)
        result = replace(column, expr=target, role="value", categories=None, largest_code=None, inverses=inverses)
        return ScaleOp(name, column.expr, target, shift, scale, trailing), result


@dataclass(frozen=True)
class Standardize(_Scaling):
    kind = "standardize"

    def statistic(self, name: str, column: Column) -> Statistic | None:
        axis = self.axis(name, column)
        return None if axis is None and column.moments else Moments(column.expr, place(self.kind, name), axis)

    def terms(self, channel: Moment) -> tuple[float, float] | None:
        count = channel.count_present
        return (channel.mean, math.sqrt(channel.squared_deviations / count)) if count else None


@dataclass(frozen=True)
class Rescale(_Scaling):
    kind = "rescale"

    def statistic(self, name: str, column: Column) -> Statistic:
        return Extremes(column.expr, place(self.kind, name), self.axis(name, column))

    def terms(self, channel: ValueRange) -> tuple[float, float] | None:
        return None if math.isnan(channel.least) else (channel.least, channel.greatest - channel.least)


@dataclass(frozen=True)
class ScaleOp(ColumnOp, kind="scale", stored="column source target shift scale trailing"):
    """`(values - shift) / scale`, with one of each for the column, or for each channel."""

    shift: tuple[float, ...]
    scale: tuple[float, ...]
    trailing: int  # The axes after the channel axis.

    @cached_property
    def _scaler(self) -> "_Scaler":
        shape = (-1, *[1] * self.trailing) if len(self.shift) > 1 else ()
        return _Scaler(np.reshape(self.shift, shape), np.reshape(self.scale, shape), self.target.field.dtype, None)

    def compute(self, values: Values) -> Values:
        return self._scaler(plain(values))

    def fusion_key(self) -> Hashable | None:
        return ()

    def fused_compute(self, ops: Sequence[Self]) -> Callable[[Array], Array]:
        shift, scale = np.array([op.shift for op in ops]), np.array([op.scale for op in ops])
        return _Scaler(shift, scale, self.target.field.dtype, 1)


class _Scaler:
    """`(values - shift) / scale` in `dtype`. The terms of one column lie along `column_axis`, or else along all."""

    def __init__(self, shift: Array, scale: Array, dtype: np.dtype[Any], column_axis: int | None) -> None:
        self.shift, self.scale = shift.astype(dtype), scale.astype(dtype)
        # What float32 cannot hold of the shift is subtracted apart, where it would show in the result.
        rest = shift - self.shift
        shows = (np.abs(rest) > 1e-7 * scale).any(column_axis, keepdims=True)
        self.rest = np.where(shows, rest, 0).astype(dtype) if shows.any() else None

    def __call__(self, values: Array) -> Array:
        out: Array = np.subtract(values, self.shift, dtype=self.shift.dtype)
        if self.rest is not None:
            out -= self.rest
        out /= self.scale
        return out


@dataclass(frozen=True)
class Unscale(Inverse, kind="unscale", stored="shift scale trailing"):
    shift: tuple[float, ...]
    scale: tuple[float, ...]
    trailing: int  # The axes after the channel axis.

    def apply(self, values: Array, name: str) -> Array:
        shape = (-1, *[1] * self.trailing) if len(self.shift) > 1 else ()
        return np.asarray(values * np.reshape(self.scale, shape) + np.reshape(self.shift, shape))
