"""What fitted steps measure. Each statistic summarises a block, merges two summaries, and finalises one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dz.core.arrays import DictionaryArray, Values
from dz.core.keys import KeyArray
from dz.core.packed import PackedList, as_list
from dz.core.schema import Array, Schema
from dz.core.table import Table, plain
from dz.errors import Hint, StepError, quoted
from dz.steps.expressions import Expr
from dz.steps.tally import Tally, from_sortable, sorted_values, to_sortable
from dz.steps.values import missing

MAX_VOCABULARY = 100_000_000  # Every worker holds each vocabulary, so this is a matter of memory.
_MOST_LISTED_VALUES = 1000
_MOST_TALLIES = 32

# The `result_type` of a statistic whose result is anything that `codec.dump` takes, with `PackedList`s in it.
PACKED = object()


@dataclass(frozen=True)
class Statistic(ABC):
    """Of one column's values that are not missing. Equal statistics are measured once."""

    expr: Expr
    place: str = field(compare=False)  # The step and the column, for messages.

    result_type: ClassVar[Any]  # What `finalise` gives, which a checkpoint keeps.
    depends_on_cuts: ClassVar[bool] = False  # Whether its last bits depend on where tables end.
    has_large_summaries: ClassVar[bool] = False  # Then they wait for their merge in scratch, however few they are.

    def slots(self) -> Schema:
        """The slots that `summarise_table` reads."""
        return self.expr.slots()

    def summarise_table(self, table: Table) -> Any:
        """A statistic of more than one column overrides this, and `slots`."""
        return self.summarise(self.expr.evaluate(table))

    def summarise(self, values: Values) -> Any:
        raise NotImplementedError("A statistic overrides either this or `summarise_table`.")

    @abstractmethod
    def merge(self, a: Any, b: Any) -> Any:
        """May change `a`."""

    @abstractmethod
    def finalise(self, summary: Any) -> Any:
        """The result, or a statistic for one more pass."""


def place(step: str, column: str) -> str:
    return f"{step}: column {quoted(column)}"


def _present(values: Values) -> Array:
    """The values that are not missing, flat; times as integers."""
    flat = plain(values).reshape(-1)
    absent = missing(flat)
    if absent is not None and absent.any():
        flat = flat[~absent]
    return flat.view(np.int64) if flat.dtype.kind in "mM" else flat


def _channels(values: Values, axis: int | None) -> Array:
    """One row for each channel."""
    array = plain(values)
    return array.reshape(1, -1) if axis is None else np.moveaxis(array, axis + 1, 0).reshape(array.shape[axis + 1], -1)


class Moment(NamedTuple):
    """Of one channel's values."""

    count_present: int
    mean: float
    squared_deviations: float
    count_missing: int


def merge_moments(a: Moment, b: Moment) -> Moment:
    count, count_missing = a.count_present + b.count_present, a.count_missing + b.count_missing
    if not (a.count_present and b.count_present):
        return (a if a.count_present else b)._replace(count_missing=count_missing)
    delta = b.mean - a.mean
    between = delta * delta * a.count_present * b.count_present / count
    mean = a.mean + delta * b.count_present / count
    return Moment(count, mean, a.squared_deviations + b.squared_deviations + between, count_missing)


@dataclass(frozen=True)
class Moments(Statistic):
    """A `Moment` for each channel. A constant has exactly its own value as the mean, and no deviation."""

    axis: int | None = None
    result_type = list[Moment]
    depends_on_cuts = True

    def summarise(self, values: Values) -> list[Moment]:
        moments = []
        for channel in _channels(values, self.axis):
            total = Moment(0, 0.0, 0.0, 0)
            for start in range(0, len(channel), 1 << 17):
                total = merge_moments(total, self._moment(channel[start : start + (1 << 17)]))
            moments.append(total)
        return moments

    def summarise_matrix(self, matrix: Array) -> list[list[Moment]]:
        """What `summarise` gives for each line."""
        absent = matrix != matrix
        counts_missing = np.count_nonzero(absent, 1)
        counts = matrix.shape[1] - counts_missing
        origins = matrix[np.arange(len(matrix)), absent.argmin(1)].astype(np.float64)
        with np.errstate(invalid="ignore", over="ignore"):
            deviations = np.subtract(matrix, origins[:, None], dtype=np.float64)
            np.copyto(deviations, 0.0, where=absent)
            totals, squares = deviations.sum(1), np.einsum("ij,ij->i", deviations, deviations)
            means = np.where(counts, origins + totals / counts, 0.0)
            spreads = np.where(counts, np.maximum(squares - totals * totals / counts, 0.0), 0.0)
        terms = zip(counts.tolist(), means.tolist(), spreads.tolist(), counts_missing.tolist(), strict=True)
        return [[Moment(*each)] for each in terms]

    @staticmethod
    def _moment(values: Array) -> Moment:
        absent = missing(values)
        count_missing = 0 if absent is None else int(np.count_nonzero(absent))
        count = len(values) - count_missing
        if not count:
            return Moment(0, 0.0, 0.0, count_missing)
        values = values.view(np.int64) if values.dtype.kind in "mM" else values
        # Deviations from one of the values keep their digits however far the values are from zero.
        origin = float(values[0 if absent is None else absent.argmin()])
        with np.errstate(invalid="ignore", over="ignore"):
            deviations = np.subtract(values, origin, dtype=np.float64)
            if count_missing:
                np.copyto(deviations, 0.0, where=absent)
            total, squares = float(deviations.sum()), float(np.einsum("i,i->", deviations, deviations))
        return Moment(count, origin + total / count, max(squares - total * total / count, 0.0), count_missing)

    def merge(self, a: list[Moment], b: list[Moment]) -> list[Moment]:
        return list(map(merge_moments, a, b))

    def finalise(self, summary: list[Moment]) -> list[Moment]:
        return summary


class ValueRange(NamedTuple):
    least: float
    greatest: float


@dataclass(frozen=True)
class Extremes(Statistic):
    """The least and the greatest value of each channel; NaN if it has none."""

    axis: int | None = None
    result_type = list[ValueRange]

    def summarise(self, values: Values) -> Array:
        channels = _channels(values, self.axis)
        return np.array([np.fmin.reduce(channels, 1), np.fmax.reduce(channels, 1)], np.float64)

    def summarise_matrix(self, matrix: Array) -> list[Array]:
        """What `summarise` gives for each line."""
        return list(np.stack([np.fmin.reduce(matrix, 1), np.fmax.reduce(matrix, 1)], 1, dtype=np.float64)[..., None])

    def merge(self, a: Array, b: Array) -> Array:
        return np.array([np.fmin(a[0], b[0]), np.fmax(a[1], b[1])])

    def finalise(self, summary: Array) -> list[ValueRange]:
        return [ValueRange(*channel) for channel in summary.T.tolist()]


@dataclass
class Counted:
    """The summary of `Counts`: tallies in memory, and others that the executor has moved to scratch."""

    tallies: list[Tally]
    runs: list[Any] = field(default_factory=list)
    is_compact: bool = False  # Whether there is one tally at most, and that is merged.

    @property
    def nbytes(self) -> int:
        return sum(tally.nbytes for tally in self.tallies)


@dataclass(frozen=True)
class Counts(Statistic):
    """The distinct values, sorted, that occur `least` times or more; with `top`, only the most frequent of them.

    The result is a list or a tuple if it is short, and otherwise a `PackedList`.
    """

    top: int | None = None
    least: int = 1
    limit: int = MAX_VOCABULARY  # The most values that the result may have.
    advice: str = field(default="", compare=False)  # What to do if there are more, and the same as a hint.
    hint: Hint | None = field(default=None, compare=False)
    result_type = PACKED

    def summarise(self, values: Values) -> Counted:
        if isinstance(values, DictionaryArray):
            return Counted([Tally.of_text(values)])
        return Counted([Tally.of_numbers(_present(values))])

    def merge(self, a: Counted, b: Counted) -> Counted:
        """Tallies wait, since merging many at once costs little more than merging two."""
        a.tallies += b.tallies
        a.runs += b.runs
        a.is_compact = False
        if len(a.tallies) > _MOST_TALLIES:
            self.compact(a)
        return a

    def compact(self, summary: Counted) -> None:
        if summary.tallies and not summary.is_compact:
            summary.tallies = [Tally.concat(summary.tallies).merged()]
            self.check_count(len(summary.tallies[0].keys))
        summary.is_compact = True

    def check_count(self, distinct: int, *, are_frequent_enough: bool = False) -> None:
        """Refuse as soon as some distinct values show that the result will pass the limit."""
        if min(distinct, self.top or distinct) <= self.limit or not (are_frequent_enough or self.least == 1):
            return
        which = f" that occur {self.least:,} times or more" if self.least > 1 else ""
        raise StepError(
            f"{self.place} has more than {self.limit:,} distinct values{which}. {self.advice}", hint=self.hint
        )

    def frequent_enough(self, tally: Tally) -> Tally:
        """Those of some keys that may be in the result, given their whole counts."""
        tally = tally.where(tally.counts >= self.least)
        if self.top is None or len(tally.keys) <= self.top:
            return tally
        return tally.most_frequent(self.top).merged()

    def kept_values(self, tallies: Iterable[Tally]) -> list[Any] | PackedList:
        """The result, from merged tallies that have no key in common."""
        kept: list[Tally] = []
        for tally in tallies:
            kept.append(self.frequent_enough(tally))
            if self.top is not None and sum(len(each.keys) for each in kept) > 2 * self.top:
                kept = [Tally.concat(kept).most_frequent(self.top)]
        if self.top is not None and kept:
            kept = [Tally.concat(kept).most_frequent(self.top)]
        count = sum(len(each.keys) for each in kept)
        self.check_count(count, are_frequent_enough=True)
        if not count:
            return []
        keys = KeyArray.concat([each.keys for each in kept])
        kept.clear()
        values = sorted_values(keys, self.expr.type.dtype)
        return as_list(values) if count <= _MOST_LISTED_VALUES else PackedList.of(values)

    def finalise(self, summary: Counted) -> list[Any] | PackedList:
        """For a summary with no runs."""
        self.compact(summary)
        return self.kept_values(summary.tallies)


class Histogram(NamedTuple):
    dropped_bits: int  # How many low bits were dropped from the keys.
    keys: Array  # Distinct, and in order.
    counts: Array


@dataclass(frozen=True)
class Quantiles(Statistic):
    """Exact quantiles, interpolated as `numpy.quantile` does, in bounded memory; None if there are no values.

    Values become integer keys in the same order. A pass counts keys, dropping as few low bits as it must to keep the
    histogram small. The next looks only into the bins that hold a wanted rank, until no bit is dropped.
    """

    shares: tuple[float, ...] = (0.5,)
    count: int | None = None
    shift: int = 0
    bins: tuple[int, ...] = ()
    ranks: tuple[int, ...] = ()  # Counted among the keys in `bins` alone.
    result_type = list[int | float] | None

    def summarise(self, values: Values) -> Histogram:
        keys = to_sortable(_present(values))
        if self.bins:
            bins, coarse = np.array(self.bins, np.uint64), keys >> np.uint64(self.shift)
            near = (coarse >= bins[0]) & (coarse <= bins[-1])
            keys, coarse = keys[near], coarse[near]
            keys = keys[bins[bins.searchsorted(coarse)] == coarse]
        keys.sort()
        return self._coarsened(0, keys, None)

    def merge(self, a: Histogram, b: Histogram) -> Histogram:
        shift = max(a.dropped_bits, b.dropped_bits)
        keys = np.concatenate([each.keys >> np.uint64(shift - each.dropped_bits) for each in (a, b)])
        order = keys.argsort(kind="stable")
        return self._coarsened(shift, keys[order], np.concatenate([a.counts, b.counts])[order])

    def _coarsened(self, shift: int, keys: Array, counts: Array | None) -> Histogram:
        if not len(keys):
            return Histogram(shift, keys, np.zeros(0, np.int64))
        room = max(1 << 14, 256 * len(self.shares))
        changes = keys[1:] ^ keys[:-1]
        drop = int(np.partition(changes, -room)[-room]).bit_length() if len(changes) > room else 0
        starts = np.concatenate([[0], np.flatnonzero(changes >> np.uint64(drop)) + 1])
        totals = np.diff(starts, append=len(keys)) if counts is None else np.add.reduceat(counts, starts)
        return Histogram(shift + drop, keys[starts] >> np.uint64(drop), totals)

    def finalise(self, summary: Histogram) -> Any:
        shift, keys, counts = summary
        count = int(counts.sum()) if self.count is None else self.count
        if not count:
            return None
        positions = [share * (count - 1) for share in self.shares]
        ranks = np.array(self.ranks or [way(at) for at in positions for way in (math.floor, math.ceil)])
        ends = np.cumsum(counts)
        holders = ends.searchsorted(ranks, "right")
        if shift:
            kept, index = np.unique(holders, return_inverse=True)
            within = ranks - (ends - counts)[holders] + (np.cumsum(counts[kept]) - counts[kept])[index]
            bins = tuple(keys[kept].tolist())
            return replace(self, count=count, shift=shift, bins=bins, ranks=tuple(within.tolist()))
        values = from_sortable(keys[holders], self.expr.type.dtype.kind).tolist()
        return [_between(values[2 * i], values[2 * i + 1], at - math.floor(at)) for i, at in enumerate(positions)]


def _between(low: float, high: float, share: float) -> float:
    if low == high or math.isinf(low) or math.isinf(high):
        return high if math.isinf(high) else low
    return low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)
