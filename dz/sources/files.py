"""The source `read_files`: one row from each of many small files."""

import collections
import io
import itertools
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import msgspec
import numpy as np

from dz.core import ragged
from dz.core import table as tables
from dz.core.ragged import Ragged, SparseRows
from dz.core.rows import SCAN_BYTES, InMemory
from dz.core.schema import Array, Field, Schema
from dz.core.table import Table
from dz.errors import ArgumentError, SourceError, listed, printable, quoted
from dz.sources import listing, pickles
from dz.sources.archive import unpack
from dz.sources.base import Description, Listing, OpenedSource, Part, Sample, SourceState, StageRunner, TaskOutput
from dz.sources.columns import InputTable, by_column_name, name_items, respell, table_of
from dz.sources.members import Inside
from dz.sources.npy_header import read_header
from dz.sources.paths import FileSource
from dz.sources.staging import StagedTables, group_by_size, read_segments, stage_tables
from dz.sources.threads import map_ahead, reader_threads
from dz.sources.unify import SAMPLE_BYTES, Segment, UnifyNotes, check_same_columns, unify
from dz.sources.unpickle import load_all, load_array
from dz.steps.identity import identify
from dz.storage import File, Location

_log = logging.getLogger(__name__)

FILES_PER_TASK = 2_000
# The first so many readable files vote on the schema, so that an odd first file is the one that is named or skipped.
VOTERS = 15

_SUFFIXES = {"npy": (".npy",), "npz": (".npz",), "pickle": tuple(pickles.SUFFIXES)}
_READ_AHEAD_BYTES = 32 << 20
_FILES_PER_BURST = 256
_STORED_AS_THEY_ARE = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))

_Input = tuple[File, Mapping[str, str]]  # A file, and the text of its placeholders.
_Row = dict[str, Array]


@dataclass(frozen=True)
class RowDecoder:
    """From the bytes of one file to one row."""

    read: Callable[[BinaryIO], Any] | None = None
    format: str | None = None
    names: tuple[str, ...] | None = None
    squeeze: bool = False
    trusted: bool = False

    def __post_init__(self) -> None:
        if self.format not in (None, *_SUFFIXES):
            raise ArgumentError(f"format={self.format!r} is not known. Pass one of {listed(_SUFFIXES)}, or read=.")
        if self.read is not None and (self.format is not None or not callable(self.read)):
            raise ArgumentError("read= takes a function of a binary file, and takes the place of format=.")

    def row(self, file: File, data: bytes, labels: Mapping[str, str]) -> _Row:
        loaded = self._load(file, data)
        if isinstance(loaded, np.ndarray) and loaded.dtype.kind == "O" and not loaded.ndim:
            loaded = loaded[()]
        if isinstance(loaded, Mapping):
            items: Mapping[str, Any] | Sequence[Any] = by_column_name(loaded.items(), file)
        elif isinstance(loaded, tuple) or (isinstance(loaded, list) and self._is_several(loaded)):
            items = loaded
        else:
            items = [loaded]
        if loaded is None or not items:
            raise SourceError(f"{file} gives no values. Leave it out.")
        row = _arrays(name_items(items, self.names, file), file)
        if self.squeeze:
            row = {name: array[0, ...] if array.shape[:1] == (1,) else array for name, array in row.items()}
        for name, text in labels.items():
            if name in row:
                raise SourceError(f"{file} holds {quoted(name)}, which is also a placeholder. Rename the placeholder.")
            row[name] = np.array(text, object)
        return row

    def _is_several(self, items: list[Any]) -> bool:
        """Whether a list stands for a tuple, and not for one array."""
        if self.names:
            return len(self.names) > 1
        return len({isinstance(item, np.ndarray) for item in items}) > 1

    def _load(self, file: File, data: bytes) -> Any:
        if self.read is not None:
            stream = io.BytesIO(data)
            stream.name = file.location.public_url
            try:
                loaded = self.read(stream)
                # What NumPy gives for an .npz file is lazy, and may fail only now.
                return dict(loaded) if isinstance(loaded, Mapping) else loaded
            except Exception as error:
                raise SourceError(f"{file}: read= raised {type(error).__name__}: {printable(error)}.") from error
        kind = self.format or _format_of(file)
        if kind == "npy":
            return self._array(data, file)
        if kind == "npz":
            return {name: self._array(member, Inside(file, name)) for name, member in unpack(data, file).items()}
        objects = load_all(io.BytesIO(data), len(data), file, self.trusted)
        return objects[0] if len(objects) == 1 else tuple(objects)

    def _array(self, data: bytes, place: object) -> Array:
        header = read_header(lambda count: data[:count], len(data), place)
        if header.dtype.hasobject:
            return load_array(io.BytesIO(data[header.size :]), header, len(data), place, self.trusted)
        if extra := len(data) - header.size - header.nbytes:
            raise SourceError(
                f"{place} has {extra:,} bytes after its array. Save one array in each file, or pass read=."
            )
        return np.ndarray(header.shape, header.dtype, data, header.size, order="F" if header.fortran else "C")


def _arrays(items: Sequence[tuple[str | None, Any]], file: File) -> _Row:
    if all(type(array) is np.ndarray and array.dtype in _STORED_AS_THEY_ARE for _, array in items):
        return {"x" if name is None else name: array for name, array in items}
    row = {}
    for name, values in table_of(items, file).items():
        if isinstance(values, Ragged | SparseRows):
            raise SourceError(
                f"{file}: {quoted(name)} is sparse, or holds lists of different lengths, but a row must be an array. "
                "Make it one with read=."
            )
        row[name] = np.asarray(tables.plain(values), values.dtype)
    return row


def _format_of(file: File) -> str:
    name = file.location.public_url.lower()
    for kind, suffixes in _SUFFIXES.items():
        if name.endswith(suffixes):
            return kind
    raise SourceError(
        f'{file}: its extension does not say what it holds. Pass format="npy", "npz" or "pickle", or read= a function '
        "of your own.",
        hint={"format": ...},
    )


class _StagedFiles(msgspec.Struct):
    tables: StagedTables
    skipped: list[tuple[int, str]]  # The number in the task of each file that was left out, and the reason.


@dataclass(frozen=True)
class RowPerFileSource(FileSource):
    locations: tuple[Location, ...]
    decoder: RowDecoder
    on_error: str = "raise"
    version: str | None = None

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ArgumentError(f'on_error={self.on_error!r} cannot work. Pass "raise" or "skip".')
        if self.version is not None and self.decoder.read is None:
            raise ArgumentError("version= stands for the code of read=. Pass both, or leave version= out.")

    def describe(self) -> Description:
        decoder = self.decoder
        code = {"read": decoder.read and identify(decoder.read)} if self.version is None else {"version": self.version}
        return {
            "kind": "read_files",
            **code,
            "format": decoder.format,
            "names": decoder.names and [*decoder.names],
            "squeeze": decoder.squeeze,
            "on_error": self.on_error,
        }

    def __str__(self) -> str:
        return listing.format_call("read_files", self.locations)  # Describing it would look through the function.

    def list(self) -> Listing:
        if self.decoder.read is not None:
            return listing.list_parts(self.locations)
        formats = [self.decoder.format] if self.decoder.format else _SUFFIXES
        return listing.list_parts(self.locations, [suffix for kind in formats for suffix in _SUFFIXES[kind]])

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        reader = self._reader(parts, None)
        skipped: dict[int, str] = {}
        first_rows = itertools.islice(reader.rows(_inputs(parts), skipped), rows)
        table = next(_stacked(first_rows, reader.schema, SAMPLE_BYTES), tables.empty(reader.schema))
        counts = [int(number not in skipped) for number in range(tables.length(table) + len(skipped))]
        return Sample(table, len(parts), True, counts)

    def open(self, parts: Sequence[Part], runner: StageRunner, state: SourceState | None = None) -> OpenedSource:
        reader, inputs = self._reader(parts, state), _inputs(parts)
        groups = group_by_size((file.size for file, _ in inputs), FILES_PER_TASK)
        _log.info("Reading %d files in %d tasks, with the types of %s", len(parts), len(groups), reader.owner)
        items = [(reader, inputs[group.start : group.stop]) for group in groups]
        outputs = runner.run("Reading", _stage, items, lambda result: result.tables.rows, returns=_StagedFiles)
        counts, skipped = [1] * len(parts), []
        for group, output in zip(groups, outputs, strict=True):
            for number, reason in output.result.skipped:
                counts[group[number]] = 0
                skipped.append({"file": parts[group[number]].name, "reason": reason})
        (segments,) = read_segments([TaskOutput(out, result.tables) for out, result in outputs], ["a later file"])
        segments.append(Segment(reader.owner, InMemory(tables.empty(reader.schema))))
        rows, _ = unify(segments, state and SourceState(state.schema, UnifyNotes(digits=[])))
        return OpenedSource(rows, counts, skipped)

    def _reader(self, parts: Sequence[Part], state: SourceState | None) -> "_RowReader":
        skip = self.on_error == "skip"
        if state:
            return _RowReader(self.decoder, state.schema, "the store", skip, lengths_may_differ=False)
        candidates: dict[frozenset[tuple[str, Field]], _RowReader] = {}
        votes: collections.Counter[frozenset[tuple[str, Field]]] = collections.Counter()
        first_error = None
        for part in parts:
            (file,) = part.files
            data = file.read()
            try:
                row = self.decoder.row(file, data, part.tag or {})
            except SourceError as error:
                if not skip:
                    raise _offering_skip(error) from error.__cause__
                first_error = first_error or error
                continue
            schema = {name: Field(array.dtype, array.shape) for name, array in row.items()}
            key = frozenset(schema.items())
            candidates.setdefault(key, _RowReader(self.decoder, schema, str(file), skip, lengths_may_differ=True))
            votes[key] += 1
            if votes[key] > VOTERS // 2 or votes.total() >= VOTERS:
                break
        if not votes:
            message = f"None of the {len(parts):,} files can be read. The first: {first_error}"
            raise SourceError(message, hint=first_error.hint if first_error else None)
        ((winner, count),) = votes.most_common(1)
        if 2 * count <= votes.total():
            # An empty list has no type of its own.
            winner = max(votes, key=lambda key: (all(field.size for _, field in key), votes[key]))
            return candidates[winner]
        # Where most files have one shape, the others are among the faults that were to be skipped.
        return replace(candidates[winner], lengths_may_differ=not skip)


def _offering_skip(error: SourceError) -> SourceError:
    message = f'{error} To leave such files out, pass on_error="skip".'
    return SourceError(message, hint={**error.hint, "on_error": "skip"})


def _inputs(parts: Sequence[Part]) -> list[_Input]:
    return [(part.files[0], part.tag or {}) for part in parts]


@dataclass(frozen=True)
class _RowReader:
    """Reads files that must give `schema`, as seen in `owner`; with `lengths_may_differ`, but for first axes."""

    decoder: RowDecoder
    schema: Schema
    owner: str
    skip: bool
    lengths_may_differ: bool

    def rows(self, inputs: Sequence[_Input], skipped: dict[int, str]) -> Iterator[_Row]:
        # A failure to fetch a file says nothing about its content, so it is never skipped.
        for number, data in enumerate(_fetched([file for file, _ in inputs])):
            file, labels = inputs[number]
            try:
                row = self._checked(self.decoder.row(file, data, labels), file)
            except SourceError as error:
                if not self.skip:
                    raise _offering_skip(error) from error.__cause__
                skipped[number] = str(error)
            else:
                yield row

    def _checked(self, row: _Row, file: File) -> _Row:
        if row.keys() != self.schema.keys():
            row = {spelled: row[name] for name, spelled in respell(row, self.schema).items()}
            check_same_columns(row, self.schema, file, self.owner)
        for name, field in self.schema.items():
            array = row[name]
            if array.shape == field.shape and array.dtype == field.dtype:
                continue
            may_differ = field.is_list or (self.lengths_may_differ and field.shape)
            if may_differ and array.shape == (0,):
                row[name] = np.empty((0, *field.shape[1:]), field.dtype)
            elif not (may_differ and array.ndim and array.shape[1:] == field.shape[1:] and array.dtype == field.dtype):
                raise SourceError(
                    f"{file}, column {quoted(name)}: expected {field}, as in {self.owner}, found "
                    f"{Field(array.dtype, array.shape)}. Save it like the others."
                )
        return row


def _fetched(files: Sequence[File]) -> Iterator[bytes]:
    most_files = max(1, _READ_AHEAD_BYTES // max(1, *(file.size for file in files)))
    if (threads := reader_threads(files)) > 1:
        yield from map_ahead(File.read, files, min(threads, most_files))
        return
    # In bursts: between files, each system call would hand the GIL to another task, and wait to get it back.
    burst = min(most_files, _FILES_PER_BURST)
    for start in range(0, len(files), burst):
        yield from [file.read() for file in files[start : start + burst]]


def _stacked(rows: Iterable[_Row], schema: Schema, table_bytes: int) -> Iterator[Table]:
    """Rows as tables that measure about `table_bytes` each."""
    of_objects = [name for name, field in schema.items() if field.dtype.hasobject]
    held, size = [], 0
    for row in rows:
        held.append(row)
        size += sum(array.nbytes for array in row.values())
        size += sum(sys.getsizeof(item) for name in of_objects for item in row[name].flat)
        if size >= table_bytes:
            yield _table_of_rows(held, schema)
            held, size = [], 0
    if held:
        yield _table_of_rows(held, schema)


def _table_of_rows(rows: Sequence[_Row], schema: Schema) -> Table:
    table = {}
    for name, field in schema.items():
        if field.shape[:1] == (0,) or any(row[name].shape != field.shape for row in rows):
            lengths = [len(row[name]) for row in rows]
            table[name] = tables.as_values(ragged.of_lengths(np.concatenate([row[name] for row in rows]), lengths))
            continue
        array = np.empty((len(rows), *field.shape), field.dtype)
        for number, row in enumerate(rows):
            array[number, ...] = row[name]
        table[name] = tables.as_values(array)
    return table


def _stage(item: tuple[_RowReader, Sequence[_Input]], out: Location) -> _StagedFiles:
    reader, inputs = item
    skipped: dict[int, str] = {}
    stacked = _stacked(reader.rows(inputs, skipped), reader.schema, SCAN_BYTES // 2)
    staged = stage_tables(out, ((0, InputTable(table)) for table in stacked))
    return _StagedFiles(staged, [*skipped.items()])
