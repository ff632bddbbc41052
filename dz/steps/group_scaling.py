"""standardize with `by`, which gives each group its own mean and variance."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values
from dz.core.parsing import coerce
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table, plain
from dz.errors import StepError, listed, quoted, warn
from dz.steps.base import Bound, Findings, StepArgumentError, check_names, key_slot
from dz.steps.codec import Serializable
from dz.steps.columns import Unjoin
from dz.steps.expressions import Slot
from dz.steps.join_table import KeyTable
from dz.steps.lookup import LookupColumn
from dz.steps.op import Inverse, Op, RowOp
from dz.steps.scaling import ScaleOp, Standardize, Unscale
from dz.steps.selectors import Cols
from dz.steps.statistics import PACKED, Statistic, place
from dz.steps.view import View

MAX_GROUP_STATISTICS = 5_000_000  # Groups times channels.
_BY_GROUP = "\0by group"


class _GroupSummary(NamedTuple):
    """Each array has a row for each row of `keys`, and a column for each channel."""

    keys: list[Values]
    counts: Array
    means: Array
    squared_deviations: Array


def _by_distinct_keys(parts: _GroupSummary) -> _GroupSummary:
    """One row for each key, in their order. A group's mean is exact if all its values are the same."""
    _, groups = KeyTable.distinct(parts.keys)
    rows = np.flatnonzero(groups >= 0)
    groups, channels = groups[rows], parts.counts.shape[1]
    examples = np.zeros(groups.max(initial=-1) + 1, np.intp)
    examples[groups] = rows
    cells = (groups[:, None] * channels + np.arange(channels)).reshape(-1)
    counts, means, squares = (array[rows].reshape(-1) for array in parts[1:])

    def sums(weights: Array) -> Array:
        return np.bincount(cells, weights, len(examples) * channels).astype(np.float64, copy=False)

    origins = np.zeros(len(examples) * channels)
    origins[cells[counts > 0]] = means[counts > 0]
    total_counts = sums(counts)
    total_means = origins + sums(counts * (means - origins[cells])) / np.maximum(total_counts, 1)
    total_squares = sums(squares + counts * (means - total_means[cells]) ** 2)
    totals = (array.reshape(-1, channels) for array in (total_counts, total_means, total_squares))
    return _GroupSummary([key.take(examples, 0) for key in parts.keys], *totals)


@dataclass(frozen=True)
class GroupMoments(Statistic):
    """The groups, and the mean and the standard deviation of each channel in each; NaN where it has no values.

    A summary is a list of `_GroupSummary`s, which are brought together whenever it has doubled.
    """

    by: tuple[Slot, ...] = ()
    axis: int | None = None
    result_type = PACKED
    depends_on_cuts = True

    def slots(self) -> Schema:
        return self.expr.slots() | {slot.name: slot.field for slot in self.by}

    def summarise(self, values: Values) -> tuple[Array, Array, Array]:
        """The count, the mean and the squared deviations of each row's channels."""
        array = plain(values).astype(np.float64, copy=False)
        array = array[:, None] if self.axis is None else np.moveaxis(array, self.axis + 1, 1)
        array = array.reshape(*array.shape[:2], self.expr.type.size // array.shape[1])
        counts = np.count_nonzero(~np.isnan(array), 2)
        origins = np.where(counts, np.fmax.reduce(array, 2), 0.0)
        means = origins + np.nansum(array - origins[..., None], 2) / np.maximum(counts, 1)
        return counts, means, np.nansum((array - means[..., None]) ** 2, 2)

    def summarise_table(self, table: Table) -> list[_GroupSummary]:
        with np.errstate(invalid="ignore", over="ignore"):  # The statistic of all rows reports infinity.
            of_rows = _GroupSummary([table[slot.name] for slot in self.by], *self.summarise(self.expr.evaluate(table)))
        return [self._together([of_rows])]

    def merge(self, a: list[_GroupSummary], b: list[_GroupSummary]) -> list[_GroupSummary]:
        a += b
        return [self._together(a)] if sum(len(part.counts) for part in a) > 2 * len(a[0].counts) else a

    def _together(self, parts: Sequence[_GroupSummary]) -> _GroupSummary:
        keys, *arrays = zip(*parts, strict=True)
        joined_keys = [tables.concat_values(column) for column in zip(*keys, strict=True)]
        with np.errstate(invalid="ignore", over="ignore"):
            total = _by_distinct_keys(_GroupSummary(joined_keys, *map(np.concatenate, arrays)))
        if total.counts.size > MAX_GROUP_STATISTICS:
            raise StepError(
                f"{self.place} would have more than {MAX_GROUP_STATISTICS:,} means, one for each group and channel, "
                "which is the most that dz keeps. Use larger groups, or leave by= out."
            )
        return total

    def finalise(self, summary: list[_GroupSummary]) -> tuple[KeyTable, LookupColumn, LookupColumn]:
        keys, counts, means, squares = self._together(summary)
        deviations = np.sqrt(squares / np.maximum(counts, 1))
        means = np.where(counts > 0, means, np.nan)
        return KeyTable.distinct(keys)[0], LookupColumn.of(means), LookupColumn.of(deviations)


@dataclass(frozen=True)
class GroupScales(Serializable, kind="group_scales", stored="groups means deviations", since_format=2):
    """The result of `GroupMoments`."""

    groups: KeyTable
    means: LookupColumn
    deviations: LookupColumn

    def terms(self, groups: Array, overall: ScaleOp | Unscale, axes: int) -> tuple[Array, Array]:
        """The shift and the scale of each of `groups`, to broadcast over values that have `axes` axes.

        They are the `overall` ones for the group -1, and for a channel that had no values in its group.
        """
        channels, known = len(overall.shift), groups >= 0
        means, deviations = np.full((2, *groups.shape, channels), np.nan)
        means[known], deviations[known] = (plain(each.take(groups[known])) for each in (self.means, self.deviations))
        shift = np.where(np.isnan(means), overall.shift, means)
        scale = np.where(np.isnan(means), overall.scale, np.where(deviations > 0, deviations, 1.0))
        last_axes = (channels, *[1] * overall.trailing) if channels > 1 else ()
        shape = (*groups.shape, *[1] * (axes - groups.ndim - len(last_axes)), *last_axes)
        return shift.reshape(shape), scale.reshape(shape)


@dataclass(frozen=True)
class StandardizeGroups(Standardize):
    by: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        check_names(self.kind, self.by or [None])

    def column_arguments(self) -> list[Cols]:
        return [self.cols, self.by]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**dict.fromkeys(self.by, "key"), **reserved}

    def _keys(self, view: View) -> tuple[Slot, ...]:
        return tuple(key_slot(view, self.kind, name, "biufOMm") for name in self.by)

    def statistics(self, view: View) -> dict[str, Statistic]:
        wanted, keys = super().statistics(view), self._keys(view)
        for name, column in self.columns(view).items():
            wanted[name + _BY_GROUP] = GroupMoments(column.expr, place(self.kind, name), keys, self.axis(name, column))
        return wanted

    def bind(self, view: View, found: Findings) -> Bound:
        keys, ops = self._keys(view), list[Op]()
        columns = {name: replace(view.columns[name], key=True) for name in self.by}
        for name, column in self.columns(view).items():
            if name in self.by:
                raise StepError(f"standardize: {quoted(name)} is the group, in which it never varies. Leave it out.")
            overall, scaled = self.convert(view, name, column, found.get(name))
            scales = GroupScales(*found[name + _BY_GROUP])
            ops.append(GroupScaleOp(overall, keys, scales))
            inverse = GroupUnscale(
                overall.shift, overall.scale, overall.trailing, self.by, tuple(key.field for key in keys), scales
            )
            columns[name] = replace(scaled, inverses=(inverse, *column.inverses), moments=None)
        return Bound(ops, view.updated(columns))


@dataclass(frozen=True)
class GroupScaleOp(RowOp, kind="group_scale", stored="overall by scales", since_format=2):
    """As `overall`, but with the shift and the scale of each row's group, if the train split had it."""

    overall: ScaleOp
    by: tuple[Slot, ...]
    scales: GroupScales

    def reads(self) -> Iterable[str]:
        return dict.fromkeys([*self.overall.reads(), *(slot.name for slot in self.by)])

    def writes(self) -> Schema:
        return self.overall.writes()

    def made_from(self, slot: str) -> Slot | None:
        return self.overall.made_from(slot)

    def apply(self, table: Table) -> Table:
        values, target = plain(self.overall.source.evaluate(table)), self.overall.target
        groups = self.scales.groups.find([table[slot.name] for slot in self.by])
        shift, scale = self.scales.terms(groups, self.overall, values.ndim)
        return {target.name: ((values - shift) / scale).astype(target.field.dtype, copy=False)}


@dataclass(frozen=True)
class GroupUnscale(Unscale, kind="group_unscale", stored="shift scale trailing by key_fields scales", since_format=2):
    """`groups` are those of the values that it is about to be applied to. `with_groups` sets them."""

    by: tuple[str, ...]
    key_fields: tuple[Field, ...]
    scales: GroupScales
    groups: Array | None = None

    def apply(self, values: Array, name: str) -> Array:
        if self.groups is None:
            raise StepArgumentError(
                f"inverse: {quoted(name)} was standardized for each {listed(self.by)}, so it needs the key of each "
                f"row, as in inverse({quoted(name)}, values, by=keys)."
            )
        if values.shape[: self.groups.ndim] != self.groups.shape:
            raise StepArgumentError(
                f"inverse: by has the shape {self.groups.shape}, and the values of {quoted(name)} {values.shape}. Pass "
                "one key for each row, or one for all."
            )
        shift, scale = self.scales.terms(self.groups, self, values.ndim)
        return np.asarray(values * scale + shift)

    def find_groups(self, by: Any) -> Array:
        if isinstance(by, Mapping) or hasattr(by, "columns"):
            given = [by[name] for name in self.by if name in by]
        else:
            given = [by]
        # Python's own values stay as they are: NumPy would turn [1, "a"] into text.
        arrays = [np.asarray(key, object if isinstance(key, list | tuple | str) else None) for key in given]
        if len(arrays) != len(self.by) or len({array.shape for array in arrays}) > 1:
            raise StepArgumentError(f"inverse: by must be a dict with as many keys under each of {listed(self.by)}.")
        keys = [
            coerce(array.reshape(-1), field, f"inverse: the key {quoted(name)}")
            for name, field, array in zip(self.by, self.key_fields, arrays, strict=True)
        ]
        return self.scales.groups.find(keys).reshape(arrays[0].shape)


def with_groups(inverses: Iterable[Inverse], by: Any, undo: Mapping[str, Sequence[Inverse]]) -> tuple[Inverse, ...]:
    """The inverses, for values whose rows have the keys `by`. `undo` are those of all the program's columns."""

    def for_keys(inverse: Inverse) -> Inverse:
        if isinstance(inverse, Unjoin):
            parts = tuple((start, stop, with_groups(inner, by, undo)) for start, stop, inner in inverse.parts)
            return replace(inverse, parts=parts)
        if not isinstance(inverse, GroupUnscale):
            return inverse
        groups = inverse.find_groups(by)
        changed_keys = [name for name in inverse.by if undo.get(name)]
        if changed_keys and (unseen := np.count_nonzero(groups < 0)):
            warn(
                f"inverse: {unseen:,} of {groups.size:,} keys are no groups of the train split. Other steps change "
                f"{listed(changed_keys)} too, so check that by= has its values as standardize saw them."
            )
        return replace(inverse, groups=groups)

    return tuple(inverses) if by is None else tuple(map(for_keys, inverses))
