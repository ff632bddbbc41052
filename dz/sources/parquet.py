"""Parquet files."""

import contextlib
import itertools
import re
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES
from dz.core.schema import Json
from dz.errors import SourceError, printable
from dz.sources import listing
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import Block, by_name, choose
from dz.sources.frames import from_arrow
from dz.sources.npy_header import mislabelled
from dz.sources.settle import Piece, opened, piece_of, sampled
from dz.sources.staging import TASK_INPUT_BYTES, grouped, stage_blocks, staged_pieces, staged_rows
from dz.sources.threads import ahead, readers
from dz.storage import File, Location

_SUFFIXES = (".parquet", ".parq", ".pq")
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
_WHOLE = re.compile(r"0|-?[1-9][0-9]{0,17}")
_FIRST_ROWS, _BATCH_ROWS = 64, 1 << 18
_CODED_GROUP_BYTES = 128 << 20
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"


class _Stretch(NamedTuple):
    """Row groups of one file, or None for all, with the values that its folders give."""

    number: int
    file: File
    folders: Mapping[str, Any]
    groups: Sequence[int] | None = None
    size: int = 0


@dataclass(frozen=True)
class ParquetSource(Source):
    locations: tuple[Location, ...]
    columns: tuple[str, ...] | None = None

    def describe(self) -> dict[str, Json]:
        return {"kind": "read_parquet", "columns": self.columns and [*self.columns]}

    def __str__(self) -> str:
        return listing.call("read_parquet", self.locations)

    def list(self) -> Listing:
        root, matches = listing.find(self.locations, _SUFFIXES)
        names = [match.file.location.public_url for match in matches]
        tags = _folder_values([name[len(root) :] for name in names])
        return Listing(root, [Part(n, (m.file,), tag or None) for n, m, tag in zip(names, matches, tags, strict=True)])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        count = size = 0

        def pieces() -> Iterator[Piece]:
            nonlocal count, size
            for stretch in _whole_files(parts):
                with _open(stretch.file) as parquet:
                    count, size = count + parquet.metadata.num_rows, size + stretch.file.size
                yield from (piece_of(block, str(stretch.file)) for block in _blocks(stretch, self.columns, rows))

        table = sampled(pieces(), rows)
        return Sample(table, count * sum(part.files[0].size for part in parts) // size, True)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        files = [part.files[0] for part in parts]
        stretches = [*itertools.chain.from_iterable(ahead(_divide, _whole_files(parts), readers(files)))]
        groups = grouped((stretch.size for stretch in stretches), 64)
        items = [(stretches[group.start : group.stop], self.columns) for group in groups]
        return opened(staged_pieces(context.run("Reading", _stage, items, staged_rows), [*map(str, files)]), settled)


def _folder_values(paths: Sequence[str]) -> list[dict[str, Any]]:
    """The values in `key=value` folders, which Spark, Hive and pandas leave out of the files themselves."""
    found: list[dict[str, Any]] = []
    for path in paths:
        pairs = (map(urllib.parse.unquote, folder.split("=", 1)) for folder in path.split("/")[:-1] if "=" in folder)
        found.append({key: None if value == _NO_VALUE else value for key, value in pairs})
    for key in {key for values in found for key in values}:
        present = [values for values in found if values.get(key) is not None]
        if all(_WHOLE.fullmatch(values[key]) for values in present):
            for values in present:
                values[key] = int(values[key])
    return found


def _whole_files(parts: Sequence[Part]) -> list[_Stretch]:
    return [_Stretch(n, part.files[0], part.tag or {}, None, part.files[0].size) for n, part in enumerate(parts)]


@contextlib.contextmanager
def _open(file: File, *, at_once: bool = False) -> Iterator[Any]:
    """With `at_once`, all that a scan needs is fetched in a few large reads; otherwise a little of each column."""
    with file.open(1) as stream:
        try:
            metadata = pq.read_metadata(stream)
            options = {"buffer_size": 1 << 20, "pre_buffer": at_once, "page_checksum_verification": True}
            yield pq.ParquetFile(stream, metadata=metadata, read_dictionary=_coded_columns(metadata), **options)
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
            if not (start := file.read(0, 32)).startswith(b"PAR1"):
                raise mislabelled(file, start, "a Parquet file") from None
            raise SourceError(
                f"{file} is truncated or damaged ({printable(str(error).strip())}). Copy or save it again."
            ) from None


def _coded_columns(metadata: Any) -> list[str]:
    """The text columns, if they can stay coded: Arrow then holds a row group's distinct values together."""
    if any(metadata.row_group(n).total_byte_size > _CODED_GROUP_BYTES for n in range(metadata.num_row_groups)):
        return []
    return [field.name for field in metadata.schema.to_arrow_schema() if field.type in (pa.string(), pa.large_string())]


def _divide(stretch: _Stretch) -> list[_Stretch]:
    if stretch.size <= TASK_INPUT_BYTES // 8:
        return [stretch]
    with _open(stretch.file) as parquet:
        sizes = [parquet.metadata.row_group(n).total_byte_size for n in range(parquet.num_row_groups)]
    shares = [stretch._replace(groups=g, size=sum(sizes[g.start : g.stop])) for g in grouped(sizes, len(sizes))]
    return shares or [stretch]


def _stage(item: tuple[Sequence[_Stretch], Sequence[str] | None], out: Location) -> Json:
    stretches, columns = item
    return stage_blocks(out, ((s.number, block) for s in stretches for block in _blocks(s, columns)))


def _blocks(stretch: _Stretch, columns: Sequence[str] | None, most: int | None = None) -> Iterator[Block]:
    file = stretch.file
    with _open(
        file, at_once=most is None and not file.location.is_local and stretch.size <= TASK_INPUT_BYTES
    ) as parquet:
        schema, metadata = parquet.schema_arrow, parquet.metadata
        stored = _stored_columns(schema, file)
        ranges = _range_indexes(schema, metadata.num_rows)
        names = choose({**ranges, **stored, **stretch.folders}, columns, file)
        wanted = [stored[name] for name in names if name in stored] or schema.names[:1]

        def block(batch: Any, start: int) -> Block:
            def array(name: str) -> Any:
                if name in stored:
                    return batch.column(stored[name])
                if name in ranges:
                    rows = ranges[name][start : start + len(batch)]
                    return pa.array(np.arange(rows.start, rows.stop, rows.step))
                return pa.repeat(stretch.folders[name], len(batch))

            return from_arrow(((name, array(name)) for name in names), file)

        if not metadata.num_rows:
            yield block(schema.empty_table(), 0)
            return
        groups = range(parquet.num_row_groups) if stretch.groups is None else stretch.groups
        start = sum(metadata.row_group(n).num_rows for n in range(groups[0]))
        for batch in parquet.iter_batches(min(most or _FIRST_ROWS, _FIRST_ROWS), groups, wanted, use_threads=False):
            found = block(batch, start)
            start += len(batch)
            # The file's own sizes are of encoded values, which may take less than a bit each.
            fitting = SCAN_BYTES * len(batch) // max(1, tables.nbytes(found.table))
            parquet.reader.set_batch_size(max(1, min(fitting, most or _BATCH_ROWS)))
            yield found
        if start != sum(metadata.row_group(n).num_rows for n in range(groups[-1] + 1)) or not (start or stretch.groups):
            raise ValueError("it holds other rows than it promises")


def _stored_columns(schema: Any, file: File) -> dict[str, str]:
    """The name in the file of each column. As in `from_pandas`, an index comes first, unless it only numbers rows."""
    index = [name for name in _pandas_indexes(schema) if isinstance(name, str) and name in schema.names]
    pairs = []
    for name in [*index, *(name for name in schema.names if name not in index)]:
        if not _UNNAMED_INDEX.fullmatch(name):
            pairs.append((name, name))
        elif not pa.types.is_integer(schema.field(name).type) and not pa.types.is_null(schema.field(name).type):
            pairs.append(("index" if len(index) == 1 and "index" not in schema.names else name.strip("_"), name))
    return by_name(pairs, file)


def _range_indexes(schema: Any, rows: int) -> dict[str, range]:
    """A named RangeIndex, which pandas describes and does not store."""
    described = [index for index in _pandas_indexes(schema) if isinstance(index, dict) and index.get("name")]
    ranges = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in described}
    return {name: values for name, values in ranges.items() if len(values) == rows}


def _pandas_indexes(schema: Any) -> list[Any]:
    return list((schema.pandas_metadata or {}).get("index_columns", []))
