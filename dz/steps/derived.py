"""polynomial, time_features and cast, with their ops."""

import itertools
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dz.core.arrays import Values
from dz.core.list_input import coerce_rows
from dz.core.parsing import ValueFormat, coerce
from dz.core.schema import TEXT, Array, Field
from dz.core.table import Table, plain
from dz.errors import StepError, quoted
from dz.steps.base import Bound, ColumnStep, Findings, Step, StepArgumentError, check_choice, check_step_int
from dz.steps.columns import concatenate
from dz.steps.expressions import FLOAT32, Products
from dz.steps.op import ColumnOp, Irreversible
from dz.steps.selectors import Cols, resolve
from dz.steps.times import local_times, zone_named
from dz.steps.values import missing
from dz.steps.view import Column, View

TIME_PARTS = ("hour", "weekday", "day", "month")
MAX_PRODUCTS = 1_000_000
_TYPE_NAMES = {"text": "O", "datetime": "M8[us]"}


@dataclass(frozen=True)
class Polynomial(Step):
    cols: Cols
    degree: int = 2
    kind = "polynomial"

    def __post_init__(self) -> None:
        check_step_int(self.kind, "degree", self.degree, 2)

    def column_arguments(self) -> list[Cols]:
        return [self.cols]

    def bind(self, view: View, found: Findings) -> Bound:
        if self.kind in view.columns:
            raise StepError('polynomial: there is a column "polynomial" already. Rename it first.')
        columns = {name: view.columns[name] for name in resolve(self.cols, view, self.kind)}
        dtype = np.result_type(FLOAT32, *(c.expr.type.dtype for c in columns.values() if c.kind in "biuf"))
        factors, joined = concatenate(columns, dtype, self.kind)
        expr = Products(factors, int(self.degree))
        if expr.type.shape[-1] > MAX_PRODUCTS or joined.names is None:
            raise StepError(
                f"polynomial: {factors.type.shape[-1]:,} factors make {expr.type.shape[-1]:,} products, and the limit "
                f"is {MAX_PRODUCTS:,}. Use fewer columns or a lower degree."
            )
        names = [
            "*".join(term)
            for degree in range(2, self.degree + 1)
            for term in itertools.combinations_with_replacement(joined.names, degree)
        ]
        return Bound([], view.updated({self.kind: replace(joined, expr=expr, names=names, inverses=())}))


@dataclass(frozen=True)
class TimeFeatures(ColumnStep):
    parts: tuple[str, ...] = TIME_PARTS
    zone: str | None = None
    kind = "time_features"
    kinds = "M"

    def __post_init__(self) -> None:
        for part in self.parts or [None]:
            check_choice(self.kind, "each of parts", part, TIME_PARTS)
        if self.zone is not None:
            zone_named(self.zone)

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        names = [f"{name}.{part}_{wave}" for part in self.parts for wave in ("sin", "cos")]
        target = view.new_slot(name, Field(FLOAT32, (*column.expr.type.shape, len(names))))
        result = replace(column, expr=target, names=names, inverses=(Irreversible(self.kind),))
        if self.zone is None:
            return TimeFeaturesOp(name, column.expr, target, self.parts), result
        if np.datetime_data(column.expr.type.dtype)[0] in ("Y", "M", "W", "D"):
            raise StepError(
                f"time_features: column {quoted(name)} holds dates with no time of day, which a zone would only move "
                "to the wrong day. Give it a time_features step without zone=."
            )
        return ZonedTimeFeaturesOp(name, column.expr, target, self.parts, self.zone), result


@dataclass(frozen=True)
class TimeFeaturesOp(ColumnOp, kind="cycles", stored="column source target parts"):
    """Sine and cosine of how far each time is through the day, week, month and year. NaT gives NaN."""

    parts: tuple[str, ...]

    def compute(self, values: Values) -> Values:
        absent = np.isnat(plain(values))
        times = np.where(absent, np.datetime64(0, "h"), plain(values).astype("M8[h]"))
        out = np.empty((len(times), *self.target.field.shape), self.target.field.dtype)
        for index, part in enumerate(self.parts):
            angle = 2 * np.pi * self._share(times, part)
            out[..., 2 * index], out[..., 2 * index + 1] = np.sin(angle), np.cos(angle)
        out[absent] = np.nan
        return out

    @staticmethod
    def _share(hours: Array, part: str) -> Array:
        if part == "hour":
            return hours.view(np.int64) % 24 / 24
        days, months = hours.astype("M8[D]"), hours.astype("M8[M]")
        if part == "weekday":
            return (days.view(np.int64) + 3) % 7 / 7  # 1970 began on a Thursday.
        if part == "month":
            return months.view(np.int64) % 12 / 12
        first = months.astype("M8[D]")
        return np.asarray((days - first) / ((months + np.timedelta64(1, "M")).astype("M8[D]") - first))


@dataclass(frozen=True)
class ZonedTimeFeaturesOp(
    TimeFeaturesOp, kind="zoned_cycles", stored="column source target parts zone", since_format=2
):
    """The same of what the clocks in `zone` show at each time, which is in UTC."""

    zone: str

    def compute(self, values: Values) -> Values:
        return super().compute(local_times(plain(values), zone_named(self.zone)))


def as_dtype(dtype: Any) -> np.dtype[Any]:
    """What `cast` takes: a NumPy dtype, or one of the names that `read_csv` has for types."""
    try:
        found: np.dtype[Any] = np.dtype(_TYPE_NAMES.get(dtype, dtype) if isinstance(dtype, str) else dtype)
    except (TypeError, ValueError, SyntaxError):
        found = np.dtype("V")
    if dtype is None or found.kind in "VS" or found.char in "gG":
        raise StepArgumentError(f'cast: {dtype!r} is no type that a store can hold. Pass one such as "float32".')
    if found.kind in "mM" and np.datetime_data(found)[0] == "generic":
        return np.dtype(f"{found.kind}8[us]")
    return TEXT if found.kind in "OUT" else found.newbyteorder("=")


@dataclass(frozen=True)
class Cast(ColumnStep):
    dtype: np.dtype[Any]
    kind = "cast"
    takes_lists = True
    kinds = "biufcOMm"

    def convert(self, view: View, name: str, column: Column, found: Any) -> tuple[ColumnOp, Column]:
        if column.kind == "c" and self.dtype.kind != "c":
            raise StepError(f"cast: column {name!r} is complex. Take its real part or its magnitude with map.")
        target = view.new_slot(name, Field(self.dtype, column.expr.type.shape))
        categories = column.categories if self.dtype.kind in "iu" else None
        # A cast to floats is the user's word that the codes may be rounded.
        largest = column.largest_code if self.dtype.kind in "iu" else None
        result = replace(column, expr=target, categories=categories, largest_code=largest)
        return CastOp(name, column.expr, target), result


@dataclass(frozen=True)
class CastOp(ColumnOp, kind="cast", stored="column source target"):
    """As `astype`, but a value that does not fit raises."""

    @property
    def may_refuse(self) -> bool:
        return True

    def fusion_key(self) -> Hashable | None:
        return ()

    def compute(self, values: Values) -> Values:
        field = self.target.field
        if self.source.type.is_text or field.is_text:
            return coerce(values, field, f"cast: column {quoted(self.column)}")
        values = plain(values)
        with np.errstate(invalid="ignore", over="ignore"):
            out = values.astype(field.dtype, copy=False)
            bad = self._unfit(values, out)
        if bad is not None and bad.any():
            why = f"which {field.dtype} cannot hold. Cast to a wider type, or impute or clip the values first."
            raise self.refuse("cast", values, bad, why)
        return out

    @staticmethod
    def _unfit(values: Array, out: Array) -> Array | None:
        kind = values.dtype.kind
        if values.dtype == out.dtype or kind == "b":
            return None
        if out.dtype.kind in "iu":
            limits = np.iinfo(out.dtype)
            if kind == "f":
                whole = np.trunc(values.astype(np.float64))
                return ~((whole >= float(limits.min)) & (whole < float(limits.max + 1)))
            numbers = values.view(np.int64) if kind in "mM" else values
            outside: Array = (numbers < limits.min) | (numbers > limits.max)
            return outside | np.isnat(values) if kind in "mM" else outside
        if kind in "mM" and out.dtype.kind == kind:
            finer = np.promote_types(values.dtype, out.dtype) == out.dtype
            return (out.astype(values.dtype) != values) & ~np.isnat(values) if finer else None
        if out.dtype.kind == "b" or kind in "mM":
            return missing(values)
        return np.isinf(out) & ~np.isinf(values) if out.dtype.kind in "fc" else None


@dataclass(frozen=True)
class ConformOp(ColumnOp, kind="conform", stored="column source target"):
    """Brings a new source's column to the type that another store was fitted on, losing nothing.

    `Program` stores `value_format` apart, where a release that does not know it passes over it.
    """

    value_format: ValueFormat | None = None

    def apply(self, table: Table) -> Table:
        if self.target.field.kind not in "LSC":
            return super().apply(table)
        place = f"apply: column {quoted(self.column)}"
        return {self.target.name: coerce_rows(self.source.evaluate(table), self.target.field, place)}

    def compute(self, values: Values) -> Values:
        return coerce(values, self.target.field, f"apply: column {quoted(self.column)}", value_format=self.value_format)
