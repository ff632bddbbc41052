"""What the steps on series share: rows are told apart into groups by `by`, and sorted within each by `order`."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dz.core import table as tables
from dz.core.arrays import DictionaryArray, Values, code_dtype
from dz.core.schema import Array
from dz.core.table import Table, plain
from dz.core.text import TextArray
from dz.errors import BadRowError, listed, quoted, warn
from dz.steps.base import Step, StepArgumentError, check_names, key_slot
from dz.steps.expressions import Slot
from dz.steps.op import Effect, RowMapping, SeriesOp
from dz.steps.ordering import differs_from_previous
from dz.steps.values import require_present
from dz.steps.view import View

# Dates that do not sort as text: with the year last, or with a month or a day of one digit.
_UNSORTABLE_DATE = re.compile(r"(\d\d?[-/.]\d\d?[-/.]\d{4}|\d{4}[-/.](\d[-/.]\d\d?|\d\d[-/.]\d))([ T].*)?")
_CHECKED_TEXTS = 1000


class SeriesKeys(NamedTuple):
    """The first fields of a `GroupedOp`."""

    by: tuple[Slot, ...]
    order: Slot | None
    columns: tuple[str | None, ...]


class SeriesStep(Step):
    """A step that looks at a row's neighbours in its group. A subclass has the fields `by` and `order`."""

    by: tuple[str, ...]
    order: str | None

    def check_key_names(self) -> None:
        check_names(self.kind, self.by)
        if not isinstance(self.order, str | None):
            raise StepArgumentError(f"{self.kind}: order must be one column's name, not {self.order!r}.")

    @property
    def key_names(self) -> tuple[str, ...]:
        return self.by if self.order is None else (*self.by, self.order)

    def effects(self) -> list[Effect]:
        return [Effect.SERIES]

    def reserve(self, reserved: Mapping[str, str]) -> Mapping[str, str]:
        return {**dict.fromkeys(self.by, "key"), **reserved}

    def keys(self, view: View) -> SeriesKeys:
        by = tuple(key_slot(view, self.kind, name, "biufOMm") for name in self.by)
        order = None if self.order is None else key_slot(view, self.kind, self.order, "iufOMm")
        return SeriesKeys(by, order, (*self.by, self.order))

    def with_keys_marked(self, view: View) -> View:
        return view.updated({name: replace(view.column(name, self.kind), key=True) for name in self.by})

    def warn_if_labels_leak(self, view: View, inputs: Iterable[str]) -> None:
        """`inputs` are the columns whose values a row gets from its neighbours."""
        if encoded := [name for name in inputs if view.columns[name].holds_other_labels]:
            warn(
                f"{self.kind}: target_encode made {listed(encoded)} from other rows' labels, so a row's own label "
                f"leaks back to it through its neighbours. Leave that out of {self.kind}, and use a lag of the label."
            )


class GroupedOp(SeriesOp):
    """A `SeriesOp` as the executor knows it.

    Attributes
    ----------
    step
        The step's name, for messages.
    columns
        The names of `by` and `order`, for messages.
    span, stride
        A result is made of `span` rows of one segment, and there is one for every `stride` rows.
    crosses_splits
        Whether, after `split_at`, a span may begin in an earlier split.
    """

    step: str
    by: tuple[Slot, ...]
    order: Slot | None
    columns: tuple[str | None, ...]
    span: int
    stride: int
    crosses_splits: bool

    @property
    def keys(self) -> list[str]:
        return [slot.name for slot in (*self.by, self.order) if slot]

    @property
    def segment_slots(self) -> list[str]:
        """The slots that `new_segments` reads."""
        return [slot.name for slot in self.by]

    @property
    def groups_name(self) -> str:
        return f"groups of {listed(self.columns[: len(self.by)])}" if self.by else "groups"

    def check_keys(self, table: Table) -> None:
        for slot, column in zip(self.keys, self.columns, strict=False):
            require_present(table[slot], self.step, str(column))
        if self.order and self.order.field.is_text and self.columns:
            _check_sorts_as_text(table[self.order.name], f"{self.step}: the order column", str(self.columns[-1]))

    def new_groups(self, table: Table, rows: int) -> Array:
        """For each of the sorted rows but the first: whether it begins a group."""
        changed = np.zeros(max(0, rows - 1), bool)
        for slot in self.by:
            changed |= differs_from_previous(table[slot.name])
        return changed

    def new_segments(self, table: Table, rows: int) -> Array:
        """For each of the sorted rows but the first: whether it begins a segment."""
        return self.new_groups(table, rows)


class GroupedMapping(GroupedOp, RowMapping):
    """A `RowMapping` as the executor knows it.

    Attributes
    ----------
    padding, real
        Before it runs, each segment's first row is repeated `padding` more times, and the slot `real` tells which rows
        are no such copies.
    """

    padding: int
    real: Slot | None

    @property
    @abstractmethod
    def labels(self) -> dict[str, tuple[int, ...]]:
        """For each slot that labels are taken from: from which rows of a span."""

    @abstractmethod
    def left_out_message(self, groups: int, of: int) -> str:
        """The warning for groups that gave no row."""

    def start_rows(self, bounds: Array, rows_before: int = 0) -> Array:
        """Where its rows start, given the `segment_bounds`. `rows_before` rows of the first segment came earlier."""
        firsts = bounds[:-1].copy()
        firsts[0] += -rows_before % self.stride
        counts = np.maximum(0, (bounds[1:] - self.span - firsts) // self.stride + 1)
        return ranges_of(firsts, counts, self.stride)

    def padded(self, table: Table, ends: Array, positions: Array) -> Table:
        """Some rows of a table whose row `i`, with its copies before it, ends at position `ends[i]`."""
        originals = ends.searchsorted(positions, "right")
        made = tables.take(table, originals)
        if self.real:
            is_original = positions == ends[originals] - 1
            made[self.real.name] = is_original & plain(made.get(self.real.name, is_original))
        return made


def _check_sorts_as_text(values: Values, place: str, column: str) -> None:
    """A folder's name gives text, in which "10" comes before "9". Rows from all over the table are looked at."""
    rows = np.unique(np.linspace(0, len(values) - 1, min(len(values), _CHECKED_TEXTS)).astype(np.intp))
    texts: list[str] = plain(values.take(rows, 0)).tolist()
    distinct = sorted(set(texts))
    if odd := next((text for text in distinct if _UNSORTABLE_DATE.fullmatch(text)), None):
        way = "Write dates as 2024-01-09, or make times of them with map"
    elif odd := _first_misplaced_number(distinct):
        way = f'Put cast({quoted(column)}, "int64") first'
    else:
        return
    raise BadRowError(
        f"{place} {quoted(column)} is text, and as text {quoted(odd)} does not sort where it belongs. {way}.",
        int(rows[texts.index(odd)]),
    )


def _first_misplaced_number(ordered: Sequence[str]) -> str | None:
    if not all(text.isascii() and text.isdigit() and len(text) < 19 for text in ordered):
        return None
    return next((text for text, before in zip(ordered[1:], ordered, strict=False) if int(text) < int(before)), None)


def segment_bounds(new_segments: Array) -> Array:
    """The first row of each segment, and then the number of rows."""
    return np.concatenate([[0], np.flatnonzero(new_segments) + 1, [len(new_segments) + 1]])


def ranges_of(firsts: Array, counts: Array, step: int = 1) -> Array:
    """`count` numbers from each of `firsts`, `step` apart, end to end."""
    before = np.cumsum(counts) - counts
    return np.asarray(np.arange(0, step * counts.sum(), step) + np.repeat(firsts - step * before, counts))


def overwritten(values: Values, where: Array, number: Any) -> Values:
    """`values`, which it may change, with `number` in some places; or there with `""`, if they are text."""
    if isinstance(values, DictionaryArray):
        values = values.trimmed()
        text = TextArray.concat([values.text, TextArray.from_strings([""])])
        codes = values.codes.astype(code_dtype(len(text)), copy=False)
        codes[where] = len(text) - 1
        return DictionaryArray(codes, text)
    array = plain(values)
    array[where] = "" if array.dtype.hasobject else np.array(number).astype(array.dtype)
    return array
