"""One Parquet file as tables of a bounded size."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dz.core import table as tables
from dz.core.arrays import STRING_OVERHEAD_BYTES
from dz.core.rows import SCAN_BYTES, table_bytes
from dz.errors import SourceError, printable, quoted
from dz.sources.arrow import ConvertedColumn, is_number, to_input_table
from dz.sources.columns import InputTable, by_column_name, respell, select_names
from dz.sources.extensions import ExtensionReader, decoded_row_bytes
from dz.sources.npy_header import mislabelled
from dz.sources.unify import NANOSECOND_RANGE, extreme_columns
from dz.storage import File

_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_MOST_BATCH_ROWS = 1 << 18
_MANY_COLUMNS = 500
# Where the footer cannot bound a batch, this many rows are read at a time, and measured.
_MEASURED_BATCH_ROWS = 256


@dataclass(frozen=True)
class ParquetOptions:
    columns: tuple[str, ...] | None = None
    decode: bool = False
    unread: frozenset[str] = frozenset()  # The columns that no step needs, as any of the files spells them.


class _ColumnSize(NamedTuple):
    """What the footer says of a column, in the row group where it is largest."""

    row_bytes: float  # On average, once decoded.
    text_bytes: int  # Of text and binary, as encoded. One row may hold all of it.
    is_delta_encoded: bool
    is_int96: bool


_NUMBER_SIZE = _ColumnSize(8, 0, False, False)


class ParquetReader:
    """A file whose footer has been read. `folder_values` are the columns that its `key=value` folders give."""

    def __init__(self, file: File, folder_values: Mapping[str, Any], options: ParquetOptions) -> None:
        self.file, self.folder_values, self.options = file, folder_values, options
        with self._failing(), file.open(1) as stream:
            parquet = pq.ParquetFile(stream)
            self.metadata, self.schema = parquet.metadata, parquet.schema_arrow
            indexes = (self.schema.pandas_metadata or {}).get("index_columns", [])
            self.stored = _stored_names(self.schema, indexes, file)
            self.ranges = _range_indexes(indexes, self.metadata.num_rows)
        own = [*{**self.ranges, **self.stored, **folder_values}]
        own_names = {wanted: name for name, wanted in respell(own, options.columns or ()).items()}
        self.chosen = {name: own_names[name] for name in select_names(own_names, options.columns, file)}

    @functools.cached_property
    def empty(self) -> dict[str, Any]:
        return {field.name: pa.nulls(0, field.type) for field in self.schema}

    @functools.cached_property
    def _plain_numbers(self) -> dict[str, Any]:
        """The type of each chosen column that holds numbers and nothing else, as most in a wide table do."""
        kinds = {field.name: field.type for field in self.schema if is_number(field.type) and not _is_extended(field)}
        fields = {name: self.stored.get(own_name) for name, own_name in self.chosen.items()}
        return {name: kinds[field] for name, field in fields.items() if field in kinds}

    def column_types(self, is_dropped: Callable[[str], bool] = lambda name: False) -> dict[str, Any]:
        """The Arrow type of each column, also of those that are left unread.

        A struct or a map that `is_dropped` by its own name stays one column.
        """
        types: dict[str, Any] = {}
        with self._failing():
            for name, own_name in self.chosen.items():
                members = self._types_of(name)
                is_whole = name not in members and is_dropped(name)
                types |= {name: self.schema.field(self.stored[own_name]).type} if is_whole else members
        return types

    def _types_of(self, name: str) -> dict[str, Any]:
        """The columns that one of the file's gives: several for a struct."""
        if name in self._plain_numbers:
            return {name: self._plain_numbers[name]}
        return {member: array.type for member, array in self._arrays([name], self.empty, range(0), self._extensions())}

    def read(
        self, groups: Sequence[int] | None = None, *, first_rows: int | None = None, at_once: bool = False
    ) -> Iterator[InputTable]:
        """Some row groups, or those that hold the `first_rows`, or all.

        With `at_once` they are fetched in a few large reads, and otherwise a little of each column at a time.
        """
        group_rows = [self.metadata.row_group(number).num_rows for number in range(self.metadata.num_row_groups)]
        starts = [0, *itertools.accumulate(group_rows)]
        if groups is None:
            groups = [number for number in range(len(group_rows)) if not first_rows or starts[number] < first_rows]
        with self._failing(), contextlib.ExitStack() as stack:
            unread = self.options.unread
            names = [name for name in self.chosen if name not in unread and not unread.issuperset(self._types_of(name))]
            if not self.metadata.num_rows:
                yield self._table(names, self.empty, {}, range(0))
                return

            # To read thousands of short columns one by one costs more than to decode them.
            stored_bytes = sum(self.metadata.row_group(number).total_byte_size for number in groups)
            if len(names) >= _MANY_COLUMNS and stored_bytes <= 8 * SCAN_BYTES:
                at_once = True

            def batches(fields: Sequence[str], rows: int, **options: Any) -> Iterator[Any]:
                stream = stack.enter_context(self.file.open(1))
                options |= {
                    "buffer_size": max(1 << 14, min(1 << 20, 8 * SCAN_BYTES // max(1, len(fields)))),
                    "pre_buffer": at_once,
                    "page_checksum_verification": True,
                }
                parquet = pq.ParquetFile(stream, metadata=self.metadata, **options)
                yield from parquet.iter_batches(rows, groups, fields, use_threads=False)

            sizes = self._sizes({self.stored.get(self.chosen[name]) for name in names}, groups)
            coded, measured = self._divide_text(sizes)
            int96 = [field for field, size in sizes.items() if size.is_int96]
            row_bytes = sum(size.row_bytes for size in sizes.values())
            rows = min(first_rows or _MOST_BATCH_ROWS, max(1, int(table_bytes(len(sizes)) / max(1, row_bytes))))
            streams = [
                batches([field for field in sizes if field not in measured], rows, read_dictionary=coded),
                _joined(batches(measured, min(rows, _MEASURED_BATCH_ROWS)), rows) if measured else None,
                batches(int96, rows, coerce_int96_timestamp_unit="us") if int96 else None,
            ]
            start = starts[groups[0]]
            for count, (bounded, unbounded, microseconds) in _side_by_side(streams, self.options.decode):
                yield self._table(names, bounded | unbounded, microseconds, range(start, start + count))
                start += count
            if start != starts[groups[-1] + 1] or not starts[-1]:
                raise ValueError("it holds other rows than it promises")

    def _sizes(self, fields: Collection[str | None], groups: Sequence[int]) -> dict[str, _ColumnSize]:
        row_groups = [group for group in map(self.metadata.row_group, groups) if group.num_rows]
        sizes, first_leaf = {}, 0
        for field in self.schema:
            leaves = range(first_leaf, first_leaf + _leaf_count(field.type))
            first_leaf = leaves.stop
            if field.name in fields and is_number(field.type):
                sizes[field.name] = _NUMBER_SIZE
            elif field.name in fields:
                widths = {leaf: max(8, self.metadata.schema.column(leaf).length) for leaf in leaves}
                found = [_column_size(group, widths) for group in row_groups] or [_ColumnSize(0, 0, False, False)]
                sizes[field.name] = _ColumnSize(*map(max, zip(*found, strict=True)))
        return sizes

    def _divide_text(self, sizes: Mapping[str, _ColumnSize]) -> tuple[list[str], list[str]]:
        """The text columns that can stay dictionary coded, and those that must be measured as they are read.

        Arrow holds all of a row group's distinct values for a coded column, and cannot code delta-encoded text.
        """
        coded, measured, room = [], [], 8 * SCAN_BYTES
        for field, size in sorted(sizes.items(), key=lambda item: item[1].text_bytes):
            if not size.text_bytes or pa.types.is_dictionary(kind := self.schema.field(field).type):
                continue
            can_code = kind in (pa.string(), pa.large_string()) and not size.is_delta_encoded
            if can_code and size.text_bytes <= min(SCAN_BYTES, room):
                coded.append(field)
                room -= size.text_bytes
            else:
                measured.append(field)
        return coded, measured

    def _extensions(self) -> ExtensionReader:
        return ExtensionReader(str(self.file), self.options.decode)

    def _arrays(
        self, names: Iterable[str], stored: Mapping[str, Any], rows: range, extensions: ExtensionReader
    ) -> Iterator[tuple[str, Any]]:
        for name in names:
            own_name = self.chosen[name]
            if name in self._plain_numbers:
                yield name, stored[self.stored[own_name]]
            elif own_name in self.stored:
                field = self.schema.field(self.stored[own_name])
                yield from extensions.columns(name, field, stored[field.name])
            elif own_name in self.ranges:
                index = self.ranges[own_name][rows.start : rows.stop]
                yield name, pa.array(np.arange(index.start, index.stop, index.step))
            else:
                yield name, pa.repeat(self.folder_values[own_name], len(rows))

    def _table(
        self, names: Sequence[str], stored: Mapping[str, Any], microseconds: Mapping[str, Any], rows: range
    ) -> InputTable:
        extensions = self._extensions()

        def convert(names: Iterable[str], stored: Mapping[str, Any]) -> dict[str, ConvertedColumn]:
            arrays = by_column_name(self._arrays(names, stored, rows, extensions), self.file)
            return {
                name: extensions.convert(array, name)
                for name, array in arrays.items()
                if name not in self.options.unread
            }

        columns = convert(names, stored)
        # In nanoseconds, pyarrow wraps an INT96 time before 1677 or after 2262 around to a wrong one.
        int96 = [name for name in names if self.stored.get(self.chosen[name]) in microseconds]
        for name, coarse in convert(int96, microseconds).items():
            if coarse.values.dtype.kind == "M" and extreme_columns({name: coarse.values}):
                times, exact = tables.plain(coarse.values), tables.plain(columns[name].values)
                fits = (times >= NANOSECOND_RANGE[0]) & (times <= NANOSECOND_RANGE[1])
                if (times[fits] != exact[fits]).any():
                    raise SourceError(
                        f"{self.file}, column {quoted(name)}: no type holds both its nanoseconds and its times before "
                        "1677 or after 2262. Save it in microseconds, or leave it out."
                    )
                columns[name] = coarse
        return to_input_table(columns, extensions.warnings(columns), self.file)

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
            file, detail = self.file, printable(str(error).strip())
            start = file.read(0, 32)
            if not start.startswith((b"PAR1", b"PARE")):
                raise mislabelled(file, start, "a Parquet file") from None
            if file.read(file.size - 4) != start[:4]:
                raise SourceError(f"{file} is truncated ({detail}). Copy or save it again.") from None
            raise SourceError(
                f"{file} cannot be read by pyarrow {pa.__version__} ({detail}). Copy it again, or save it again with "
                "pyarrow's default options."
            ) from None


def _is_extended(field: Any) -> bool:
    return b"ARROW:extension:name" in (field.metadata or ())


def _leaf_count(kind: Any) -> int:
    """How many columns of the file make up a value of this type."""
    if is_number(kind):
        return 1
    kind = getattr(kind, "storage_type", kind)
    return sum(_leaf_count(kind.field(number).type) for number in range(kind.num_fields)) or 1


def _column_size(group: Any, leaf_widths: Mapping[int, int]) -> _ColumnSize:
    chunks = {leaf: group.column(leaf) for leaf in leaf_widths}
    text = [chunk for chunk in chunks.values() if chunk.physical_type == "BYTE_ARRAY"]
    text_bytes = sum(chunk.total_uncompressed_size for chunk in text)
    decoded_bytes = sum(chunk.num_values * leaf_widths[leaf] for leaf, chunk in chunks.items())
    # A string takes at least four bytes of the file, unless it repeats another and so shares its object.
    decoded_bytes += text_bytes + STRING_OVERHEAD_BYTES * min(sum(chunk.num_values for chunk in text), text_bytes // 4)
    return _ColumnSize(
        decoded_bytes / group.num_rows,
        text_bytes,
        any(encoding.startswith("DELTA") for chunk in text for encoding in chunk.encodings),
        any(chunk.physical_type == "INT96" for chunk in chunks.values()),
    )


def _joined(batches: Iterable[Any], most_rows: int) -> Iterator[Any]:
    """Small batches put together, until they have `most_rows` rows or measure `SCAN_BYTES`."""
    held, rows, size = [], 0, 0
    for batch in batches:
        held.append(batch)
        rows, size = rows + len(batch), size + batch.get_total_buffer_size()
        if rows >= most_rows or size >= SCAN_BYTES:
            yield from pa.Table.from_batches(held).combine_chunks().to_batches()
            held, rows, size = [], 0, 0
    if held:
        yield from pa.Table.from_batches(held).combine_chunks().to_batches()


def _side_by_side(streams: Sequence[Iterator[Any] | None], decode: bool) -> Iterator[tuple[int, list[dict[str, Any]]]]:
    """The same rows of each stream of batches: their count, and each stream's arrays by name."""
    held: dict[int, Any] = {number: () for number, stream in enumerate(streams) if stream}
    while True:
        for number, stream in enumerate(streams):
            while stream and not len(held[number]):
                held[number] = next(stream, None)
                if held[number] is None:
                    return
        count = min(map(len, held.values()))
        if decode:
            added_bytes = sum(decoded_row_bytes(array) for batch in held.values() for array in batch.columns)
            count = min(count, max(1, SCAN_BYTES // max(1, added_bytes)))
        arrays: list[dict[str, Any]] = [{} for _ in streams]
        for number, batch in held.items():
            arrays[number] = dict(zip(batch.schema.names, batch.slice(0, count).columns, strict=True))
            held[number] = batch.slice(count) if count < len(batch) else ()
        yield count, arrays


def _stored_names(schema: Any, indexes: Sequence[Any], file: File) -> dict[str, str]:
    """The name in the file of each column. As in `from_pandas`, an index comes first, unless it only numbers rows."""
    index = [name for name in indexes if isinstance(name, str) and name in schema.names]
    pairs = []
    for name in [*index, *(name for name in schema.names if name not in index)]:
        if not _UNNAMED_INDEX.fullmatch(name):
            pairs.append((name, name))
        elif not pa.types.is_integer(schema.field(name).type) and not pa.types.is_null(schema.field(name).type):
            pairs.append(("index" if len(index) == 1 and "index" not in schema.names else name.strip("_"), name))
    return by_column_name(pairs, file)


def _range_indexes(indexes: Sequence[Any], rows: int) -> dict[str, range]:
    """A named RangeIndex, which pandas describes and does not store."""
    described = [index for index in indexes if isinstance(index, dict) and index.get("name")]
    ranges = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in described}
    return {name: values for name, values in ranges.items() if len(values) == rows}
