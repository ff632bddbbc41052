"""One schema for all the rows of a source. A type is only ever widened, and never at the cost of a value."""

import collections
import logging
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import numpy as np

from dz.core import table as tables
from dz.core.arrays import Values, objects
from dz.core.matrix import as_matrix
from dz.core.ragged import Ragged, SparseRows
from dz.core.rows import Concat, InMemory, Rows
from dz.core.schema import TEXT, Array, Field, Schema, bare
from dz.core.table import Table
from dz.errors import DzWarning, SourceError, listed, quoted, warn
from dz.sources.base import OpenedSource, Part, Sample, SourceState
from dz.sources.columns import MAX_EXACT_INTEGER, InputTable, Missing, respell
from dz.sources.views import RenamedRows

_log = logging.getLogger(__name__)

SAMPLE_BYTES = 32 << 20

_MOST_WARNINGS = 3
_NANOSECONDS, _MICROSECONDS = np.dtype("datetime64[ns]"), np.dtype("datetime64[us]")
NANOSECOND_RANGE = np.array(["1677-09-21T00:12:44", "2262-04-11T23:47:16"], "datetime64[s]")


class Segment(NamedTuple):
    """Consecutive rows of one input, in types of their own.

    `place` names the input in messages, and `extreme` are its `extreme_columns`.
    """

    place: str
    rows: Rows
    missing: Mapping[str, Missing] = {}
    extreme: Sequence[str] = ()
    warnings: Sequence[DzWarning] = ()

    @staticmethod
    def of(read: InputTable, place: str) -> "Segment":
        return Segment(place, InMemory(read.table), read.missing, extreme_columns(read.table), read.warnings)

    def renamed(self, new_names: Mapping[str, str]) -> "Segment":
        return self._replace(
            rows=RenamedRows(self.rows, {new: old for old, new in new_names.items()}),
            missing={new_names[name]: how for name, how in self.missing.items()},
            extreme=[new_names[name] for name in self.extreme],
        )


class PartStart(NamedTuple):
    """The first segments of a part, which may be read lazily, and how many rows the whole part has."""

    segments: Iterable[Segment]
    total_rows: int


class UnifyNotes(TypedDict):
    """What a store keeps for appends, besides the schema."""

    digits: list[str]  # The columns of whole numbers that are kept as text.


def extreme_columns(table: Table) -> list[str]:
    """The columns that the usual wider type cannot hold: whole numbers beyond float64, times beyond nanoseconds."""
    items = {name: values.values if isinstance(values, Ragged) else values for name, values in table.items()}
    by_type: dict[tuple[np.dtype[Any], tuple[int, ...]], Table] = {}
    for name, values in items.items():
        if isinstance(values, np.ndarray) and values.dtype.kind in "iuM":
            by_type.setdefault((values.dtype, values.shape), {})[name] = values
    extreme = set()
    for (_, shape), alike in by_type.items():
        matrix = as_matrix(alike, list(alike)) if len(shape) == 1 else None
        if matrix is None or _is_extreme(matrix):
            extreme |= {name for name, values in alike.items() if _is_extreme(tables.plain(values))}
    return [name for name in table if name in extreme]


def _is_extreme(values: Array) -> bool:
    if values.dtype in (np.int64, np.uint64):
        least, most = -MAX_EXACT_INTEGER, MAX_EXACT_INTEGER
    elif values.dtype.kind == "M" and np.can_cast(values.dtype, _MICROSECONDS):
        least, most = NANOSECOND_RANGE
    else:
        return False
    return bool(values.size and (np.fmin.reduce(values, None) < least or np.fmax.reduce(values, None) > most))


def open_segments(
    parts: Sequence[Sequence[Segment]], state: SourceState | None, *, from_lists: bool = False
) -> OpenedSource:
    """The segments of each part as the rows of a source, by `unify`. Their warnings are issued."""
    rows, digits = unify([segment for segments in parts for segment in segments], state, from_lists=from_lists)
    counts = [sum(len(segment.rows) for segment in segments) for segments in parts]
    return OpenedSource(rows, counts, notes=state.notes if state else UnifyNotes(digits=digits))


def sample_parts(
    parts: Sequence[Part], rows: int, read_start: Callable[[Part], PartStart], *, staged: bool, from_lists: bool = False
) -> Sample:
    """Up to `rows` first rows, and about `SAMPLE_BYTES` at most. No more is read than it takes to get them."""
    heads: list[Segment] = []
    counts: list[int] = []
    rows_left, bytes_left, rows_in_started_parts = rows, SAMPLE_BYTES, 0
    for part in parts:
        start, count = read_start(part), 0
        for segment in start.segments:
            head = _first_rows(segment.rows, rows_left, bytes_left)
            heads.append(segment._replace(rows=InMemory(head)))
            count += tables.length(head)
            rows_left -= tables.length(head)
            bytes_left -= tables.nbytes(head)
            if tables.length(head) < len(segment.rows):
                rows_left = 0
            if rows_left <= 0 or bytes_left <= 0:
                break
        counts.append(count)
        rows_in_started_parts += start.total_rows
        if rows_left <= 0 or bytes_left <= 0 or count < start.total_rows:
            break
    sizes = [max(1, sum(file.size for file in part.files)) for part in parts]
    estimate = rows_in_started_parts * sum(sizes) // sum(sizes[: len(counts)])
    joined, _ = unify(heads, None, from_lists=from_lists)
    return Sample(joined.read(0, len(joined), list(joined.schema)), estimate, staged, counts)


def _first_rows(rows: Rows, most_rows: int, most_bytes: int) -> Table:
    scanned = [tables.empty(rows.schema)]
    for table in rows.scan(0, min(most_rows, len(rows)), list(rows.schema)):
        scanned.append(next(tables.split_by_bytes(table, most_bytes)))
        most_bytes -= tables.nbytes(table)
        if most_bytes <= 0 or tables.length(scanned[-1]) < tables.length(table):
            break
    return tables.concat(scanned[1:] or scanned)


def unify(
    segments: Sequence[Segment], state: SourceState | None, *, from_lists: bool = False
) -> tuple[Rows, list[str]]:
    """The segments end to end in the schema that holds them all, which in an append must be the stored one.

    With `from_lists`, the input has no arrays but lists, so a first axis that differs between segments makes a list
    column. Returns those rows, and the columns of whole numbers that had to become text.
    """
    # A segment with no rows may have any types: an empty list has none.
    filled = [segment for segment in segments if len(segment.rows)]
    if state:
        expected, owner = state.schema, "the store"
    else:
        filled = filled or [segments[0]]
        expected, owner = filled[0].rows.schema, filled[0].place
    filled = [_with_names(segment, expected, owner) for segment in filled]
    schema = _unify_columns(list(expected), filled, state, from_lists)
    text_columns = [name for name, field in schema.items() if field.is_text]
    digits = [name for name in text_columns if any(_holds_integers(segment, name) for segment in filled)]
    if digits and not state:
        warn(
            f"{owner}: whole numbers that float64 would change stand among missing values or go beyond 64 bits, so dz "
            f"reads {listed(digits)} as text. Fill in any missing values to keep the numbers."
        )
    _issue_warnings(segments)
    if widened := [name for name in schema if schema[name] is not expected[name] and schema[name] != expected[name]]:
        _log.info("Widened the types of %s, to hold the rows of every input", listed(widened))
    cast = [segment.rows if segment.rows.schema == schema else CastRows.of(segment, schema) for segment in filled]
    return Concat(schema, cast), digits


def _issue_warnings(segments: Sequence[Segment]) -> None:
    """Warnings that differ only in the place that they start with become one."""
    alike: dict[str, dict[str, DzWarning]] = collections.defaultdict(dict)
    for segment in segments:
        for warning in segment.warnings:
            alike[str(warning).removeprefix(segment.place)][segment.place] = warning
    for by_place in list(alike.values())[:_MOST_WARNINGS]:
        first = next(iter(by_place.values()))
        message = str(first)
        if len(by_place) > 1:
            message += f" This holds for {len(by_place):,} inputs."
        if len(alike) > _MOST_WARNINGS:
            message += f" There are {len(alike):,} such warnings."
        warn(message, hint=first.hint)


def _with_names(segment: Segment, expected: Schema, owner: str) -> Segment:
    if segment.rows.schema.keys() == expected.keys():
        return segment
    spelling = respell(segment.rows.schema, expected)
    check_same_columns(spelling.values(), expected, segment.place, owner)
    return segment.renamed(spelling)


def check_same_columns(found: Iterable[str], expected: Iterable[str], place: object, owner: object) -> None:
    have, want = dict.fromkeys(found), dict.fromkeys(expected)
    if have.keys() != want.keys():
        lacks, adds = [name for name in want if name not in have], [name for name in have if name not in want]
        problems = [f"{verb} {listed(names)}" for verb, names in (("lacks", lacks), ("adds", adds)) if names]
        raise SourceError(
            f"{place} has other columns than {owner}: it {' and '.join(problems)}. Leave it out, or read only the "
            "columns that they share."
        )


def _holds_integers(segment: Segment, name: str) -> bool:
    if name in segment.missing:
        return segment.missing[name] is Missing.AMONG_INTEGERS
    return segment.rows.schema[name].dtype.kind in "iu"


def _unify_columns(
    names: list[str], segments: Sequence[Segment], state: SourceState | None, from_lists: bool
) -> Schema:
    """Like columns share one `Field` in each segment. Those that are alike in all segments are unified once."""
    likeness: list[Hashable] = [None] * len(names)
    if state:
        digits = set(state.notes["digits"])
        likeness = [name if name in digits else state.schema[name] for name in names]
    for segment in segments:
        own_fields, extreme, numbers = segment.rows.schema, set(segment.extreme), dict[Hashable, int]()
        traits = (
            (so_far, id(own_fields[name]), segment.missing.get(name), name in extreme)
            for name, so_far in zip(names, likeness, strict=True)
        )
        likeness = [numbers.setdefault(each, len(numbers)) for each in traits]
    unified: dict[Hashable, Field] = {}
    for name, alike in zip(names, likeness, strict=True):
        if alike not in unified:
            unified[alike] = _unify_column(name, segments, state, from_lists)
    return dict(zip(names, map(unified.__getitem__, likeness), strict=True))


def _unify_column(name: str, segments: Sequence[Segment], state: SourceState | None, from_lists: bool) -> Field:
    present = [segment for segment in segments if segment.missing.get(name) is not Missing.ALL]
    has_missing = any(name in segment.missing for segment in segments)
    has_extreme = any(name in segment.extreme for segment in present)
    found_fields = [segment.rows.schema[name] for segment in present]
    if not state:
        is_uneven = len({found.shape[:1] for found in found_fields}) > 1 or len(present) < len(segments)
        is_list = any(found.is_list for found in found_fields) or (from_lists and is_uneven)
        is_bytes = any(found.is_bytes for found in found_fields)
    else:
        is_list, is_bytes = state.schema[name].is_list, state.schema[name].is_bytes
    if is_list and any(found.shape for found in found_fields):  # A missing list is empty, and changes no type.
        has_missing = any(name in segment.missing for segment in present)
    if state:
        field, owner = state.schema[name], "the store"
        needs_text = name in state.notes["digits"]
        has_extreme = field.dtype == _MICROSECONDS
    else:
        first = (present or segments)[0]
        field, owner = _held_as(first.rows.schema[name], is_list, is_bytes), first.place
        needs_text = has_missing and (has_extreme or any(segment.rows.schema[name].is_text for segment in present))
    as_text = needs_text and all(_holds_integers(segment, name) for segment in present)
    for segment in present:
        found = _held_as(segment.rows.schema[name], is_list, is_bytes)
        wider = TEXT if as_text else _wider(field.dtype, found.dtype)
        if wider == _NANOSECONDS and has_extreme:
            wider = _MICROSECONDS
        if replace(bare(found), dtype=field.dtype) != bare(field) or wider is None or (state and wider != field.dtype):
            raise _mismatch(segment, name, str(found), f"{field}, as in {owner}")
        if wider != field.dtype:
            field = replace(bare(field), dtype=wider)
    can_be_missing = field.is_list or (field.dtype.kind not in "biu" and not field.shape)
    if has_missing and not can_be_missing:
        if not state and not field.shape:
            return Field(np.dtype(np.float64))
        for segment in segments:
            if segment.missing.get(name) is Missing.ALL and (state or present):
                raise _mismatch(segment, name, "only missing values", f"{field}, as in {owner}")
    return field


def _held_as(field: Field, is_list: bool, is_bytes: bool) -> Field:
    """The type of a segment whose lists have one length, or whose bytes read as text, though others' do not."""
    if is_list and field.shape and not field.is_sparse:
        field = replace(field, shape=(None, *field.shape[1:]))
    return replace(field, is_bytes=True) if is_bytes and field.is_text else field


def _wider(first: np.dtype[Any], second: np.dtype[Any]) -> np.dtype[Any] | None:
    if first == second:
        return first
    if first.kind != second.kind and not {first.kind, second.kind} <= set("biufc"):
        return None
    try:
        return np.promote_types(first, second)
    except (TypeError, OverflowError):
        return None


def _mismatch(segment: Segment, name: str, found: str, expected: str) -> SourceError:
    return SourceError(
        f"{segment.place}, column {quoted(name)}: expected {expected}, found {found}. Save it like the others, or "
        "leave it out."
    )


def missing_values(field: Field, count: int) -> Values:
    """A column of floats, times, text, bytes or lists in which every value is missing."""
    if field.is_list or field.is_bytes:
        blank: Values = field.column_type.from_batch(field.column_type.blank_batch(field.dtype, (count, *field.shape)))
        return blank
    value = "" if field.is_text else "NaT" if field.dtype.kind in "mM" else np.nan
    return tables.as_values(np.full(count, value, field.dtype))


class CastRows(Rows):
    """A segment's rows in the unified schema."""

    all_missing: Collection[str] = ()  # Released pickles lack it.

    def __init__(self, inner: Rows, schema: Schema, place: str, all_missing: Collection[str]) -> None:
        self.schema, self.inner, self.place, self.all_missing = schema, inner, place, all_missing

    @staticmethod
    def of(segment: Segment, schema: Schema) -> "CastRows":
        all_missing = {name for name, how in segment.missing.items() if how is Missing.ALL}
        return CastRows(segment.rows, schema, segment.place, all_missing)

    def __len__(self) -> int:
        return len(self.inner)

    def scan(self, start: int, stop: int, columns: Sequence[str]) -> Iterator[Table]:
        # The wider types make a table larger than the one that was scanned.
        most_rows = self.scan_rows(columns)
        for table in self.inner.scan(start, stop, columns):
            yield from map(self._cast_table, tables.split_by_rows(table, most_rows))

    def take(self, indices: Array, columns: Sequence[str]) -> Table:
        return self._cast_table(self.inner.take(indices, columns))

    def slice(self, start: int, stop: int) -> Rows:
        return CastRows(self.inner.slice(start, stop), self.schema, self.place, self.all_missing)

    def _cast_table(self, table: Table) -> Table:
        return {name: self._cast(name, values) for name, values in table.items()}

    def _cast(self, name: str, values: Values) -> Values:
        field = self.schema[name]
        if name in self.all_missing:
            return missing_values(field, len(values))
        values = tables.held_as(values, field)
        if values.dtype == field.dtype:
            return values
        if isinstance(values, SparseRows):
            items = self._cast_items(name, values.values.values, field)
            return SparseRows(values.indices, values.values.with_values(items), values.width)
        if isinstance(values, Ragged):
            return values.with_values(self._cast_items(name, values.values, field))
        return self._cast_items(name, values, field)

    def _cast_items(self, name: str, values: Values, field: Field) -> Values:
        numbers = tables.plain(values)
        if field.is_text:
            digits = [str(int(number)) if number == number else "" for number in numbers.ravel().tolist()]
            return tables.as_values(objects(digits).reshape(numbers.shape))
        cast = numbers.astype(field.dtype)
        if numbers.dtype.kind in "iumM":
            with np.errstate(invalid="ignore"):
                changed = (cast.real.astype(numbers.dtype) != numbers) & (numbers == numbers)
            if changed.any():
                raise SourceError(
                    f"{self.place}, column {quoted(name)}: other rows make it {field.dtype}, which cannot hold "
                    f"{numbers[changed][0]} exactly. Save all of the input with one type."
                )
        return cast
