"""The fitted arithmetic of the built-in steps. Builds, compact readers and serving all run these."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from dz.core.column_types import DictionaryArray, Values
from dz.core.parsing import coerce
from dz.core.schema import Array, Schema
from dz.core.table import Table, plain
from dz.errors import BadRowError, quoted
from dz.steps.expand import Expr, Slot
from dz.steps.ops import RowOp
from dz.steps.values import hash_values, missing

TIME_PARTS = ("hour", "weekday", "day", "month")


@dataclass(frozen=True)
class Kernel(RowOp):
    """Computes `target` from `source`, each row by itself."""

    column: str
    source: Expr
    target: Slot

    def reads(self) -> Iterable[str]:
        return self.source.slots()

    def writes(self) -> Schema:
        return self.target.slots()

    def apply(self, table: Table) -> Table:
        return {self.target.name: self.compute(self.source.evaluate(table))}

    @abstractmethod
    def compute(self, values: Values) -> Values: ...

    @property
    def may_refuse(self) -> bool:
        """Whether some value would make it raise."""
        return False

    def refuse(self, step: str, values: Values, bad: Array, why: str) -> BadRowError:
        where = np.unravel_index(int(bad.argmax()), bad.shape)
        found = quoted(plain(values)[where])
        return BadRowError(f"{step}: column {quoted(self.column)} holds {found}, {why}", int(where[0]))


@dataclass(frozen=True)
class Fill(Kernel, kind="fill"):
    """It keeps the dtype that it is given: an integer column may come with gaps, as floats, when it is served."""

    value: Any  # A time is its integer.

    def compute(self, values: Values) -> Values:
        if isinstance(values, DictionaryArray):
            return DictionaryArray(values.codes, np.where(values.values == "", self.value, values.values))
        absent = missing(values)
        if absent is None or not absent.any():
            return values
        filled = values.copy()
        np.copyto(filled, np.array(self.value).astype(values.dtype), where=absent)
        return filled


@dataclass(frozen=True)
class Scale(Kernel, kind="scale"):
    """`(values - shift) / scale`, with one of each for the column, or for each channel."""

    shift: tuple[float, ...]
    scale: tuple[float, ...]
    trailing: int  # The axes after the channel axis.

    @cached_property
    def _terms(self) -> tuple[Array, Array | None, Array]:
        dtype, shape = self.target.field.dtype, (-1, *[1] * self.trailing) if len(self.shift) > 1 else ()
        shift, scale = np.reshape(self.shift, shape), np.reshape(self.scale, shape)
        # What float32 cannot hold of the shift is subtracted apart, where it would show in the result.
        rest = shift - shift.astype(dtype)
        shows = (np.abs(rest) > 1e-7 * scale).any()
        return shift.astype(dtype), np.asarray(rest, dtype) if shows else None, scale.astype(dtype)

    def compute(self, values: Values) -> Values:
        shift, rest, scale = self._terms
        out: Array = np.subtract(plain(values), shift, dtype=shift.dtype)
        if rest is not None:
            out -= rest
        out /= scale
        return out


@dataclass(frozen=True)
class Encode(Kernel, kind="encode"):
    """Each value's index in `categories`. Any other value gets `unknown`, or raises if that is None."""

    step: Literal["encode", "one_hot"]
    categories: tuple[Any, ...]
    unknown: int | None

    @property
    def may_refuse(self) -> bool:
        return self.unknown is None

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {category: code for code, category in enumerate(self.categories)}

    @cached_property
    def _sorted(self) -> Array:
        return np.array(self.categories, self.source.type.dtype)

    def compute(self, values: Values) -> Values:
        dtype, other = self.target.field.dtype, -1 if self.unknown is None else self.unknown
        if isinstance(values, DictionaryArray):
            text = values.pruned() if len(values.values) > values.codes.size else values
            find = self._codes.get
            codes = np.array([find(value, other) for value in text.values.tolist()], dtype).take(text.codes)
        elif not self.categories:
            codes = np.full(values.shape, other, dtype)
        else:
            index = np.minimum(self._sorted.searchsorted(values), len(self._sorted) - 1)
            codes = np.where(self._sorted[index] == values, index, other).astype(dtype)
        if self.unknown is None and codes.size and codes.min() < 0:
            way = 'pass unknown="zeros" or "bucket"' if self.step == "one_hot" else "split so that it has every class"
            why = f"which is not among the categories of the train split. Leave such rows out with filter, or {way}."
            raise self.refuse(self.step, values, codes < 0, why)
        return codes


@dataclass(frozen=True)
class Bucket(Kernel, kind="bucket"):
    """How many of `edges` each value has reached. NaN gets the code after the last bucket."""

    edges: tuple[float, ...]

    def compute(self, values: Values) -> Values:
        numbers = plain(values)
        codes = np.searchsorted(np.array(self.edges, np.float64), numbers, "right").astype(np.int64, copy=False)
        if (absent := missing(numbers)) is not None:
            codes[absent] = len(self.edges) + 1
        return codes


@dataclass(frozen=True)
class Hash(Kernel, kind="hash"):
    size: int

    def compute(self, values: Values) -> Values:
        return (hash_values(values) % np.uint64(self.size)).astype(np.int64)


@dataclass(frozen=True)
class Cycles(Kernel, kind="cycles"):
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
class Cast(Kernel, kind="cast"):
    """As `astype`, but a value that does not fit raises."""

    @property
    def may_refuse(self) -> bool:
        return True

    def compute(self, values: Values) -> Values:
        field = self.target.field
        if isinstance(values, DictionaryArray) or field.is_text:
            return coerce(values, field, f"cast: column {quoted(self.column)}")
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
class Conform(Kernel, kind="conform"):
    """Brings a new source's column to the type that another store was fitted on, losing nothing."""

    def compute(self, values: Values) -> Values:
        return coerce(values, self.target.field, f"apply: column {quoted(self.column)}")
