"""One row from each of many small files."""

import collections
import io
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np

from dz.core import table as tables
from dz.core.rows import SCAN_BYTES, Concat
from dz.core.schema import Array, Field, Json, Schema, row_bytes
from dz.core.table import Table
from dz.errors import ArgumentError, SourceError, listed, printable, quoted
from dz.sources import listing, pickles
from dz.sources.archive import unpack
from dz.sources.base import Listing, OpenedSource, Part, Sample, Source, SourceState, StageRunner
from dz.sources.columns import by_name, named, table_of
from dz.sources.members import Inside
from dz.sources.npy_header import read_header
from dz.sources.settle import SAMPLE_BYTES, check_names
from dz.sources.staging import grouped, staged_rows
from dz.sources.threads import ahead, readers
from dz.sources.unpickle import load_all, load_array
from dz.steps.identity import identify
from dz.storage import File, Location
from dz.storage.scratch import stage, staged

FILES_PER_TASK = 2_000
# The first so many readable files vote on the schema, so that an odd first file is the one that is named or skipped.
VOTERS = 15

_SUFFIXES = {"npy": (".npy",), "npz": (".npz",), "pickle": tuple(pickles.SUFFIXES)}
_READ_AHEAD_BYTES = 32 << 20
_BURST = 256
_READY = frozenset(map(np.dtype, "?bBhHiIlLqQefd"))  # Types that are stored as they are.

# A file, and the text of its placeholders.
_Input = tuple[File, Mapping[str, str]]
_Row = dict[str, Array]


@dataclass(frozen=True)
class Reader:
    """From the bytes of one file to one row."""

    read: Callable[[BinaryIO], Any] | None = None
    format: str | None = None
    names: tuple[str, ...] | None = None
    squeeze: bool = False
    trusted: bool = False

    def __post_init__(self) -> None:
        if self.format is not None and self.format not in _SUFFIXES:
            raise ArgumentError(f"format={self.format!r} is not known. Pass one of {listed(_SUFFIXES)}, or read=.")
        if self.read is not None and (self.format is not None or not callable(self.read)):
            raise ArgumentError("read= takes a function of a binary file, and takes the place of format=.")

    def row(self, file: File, data: bytes, labels: Mapping[str, str]) -> _Row:
        loaded = self._load(file, data)
        if isinstance(loaded, np.ndarray) and loaded.dtype.kind == "O" and not loaded.ndim:
            loaded = loaded[()]
        if isinstance(loaded, Mapping):
            items: Mapping[str, Any] | Sequence[Any] = by_name(loaded.items(), file)
        elif isinstance(loaded, tuple) or (isinstance(loaded, list) and self._is_several(loaded)):
            items = loaded
        else:
            items = [loaded]
        if loaded is None or not items:
            raise SourceError(f"{file} gives no values. Leave it out.")
        row = _arrays(named(items, self.names, file), file)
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
    if all(type(array) is np.ndarray and array.dtype in _READY for _, array in items):
        return {"x" if name is None else name: array for name, array in items}
    return {name: np.asarray(tables.plain(values), values.dtype) for name, values in table_of(items, file).items()}


def _format_of(file: File) -> str:
    name = file.location.public_url.lower()
    for kind, suffixes in _SUFFIXES.items():
        if name.endswith(suffixes):
            return kind
    raise SourceError(
        f'{file}: its extension does not say what it holds. Pass format="npy", "npz" or "pickle", or read= a function '
        "of your own."
    )


@dataclass(frozen=True)
class FilesSource(Source):
    locations: tuple[Location, ...]
    reader: Reader
    on_error: str = "raise"

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise ArgumentError(f'on_error={self.on_error!r} cannot work. Pass "raise" or "skip".')

    def describe(self) -> dict[str, Json]:
        reader = self.reader
        return {
            "kind": "read_files",
            "read": None if reader.read is None else identify(reader.read),
            "format": reader.format,
            "names": reader.names and [*reader.names],
            "squeeze": reader.squeeze,
            "on_error": self.on_error,
        }

    def __str__(self) -> str:
        return listing.call("read_files", self.locations)

    def list(self) -> Listing:
        # With format= or read=, the extension may be anything.
        known = self.reader.read is None and self.reader.format is None
        suffixes = sum(_SUFFIXES.values(), ()) if known else _SUFFIXES.get(self.reader.format or "", ())
        return listing.list_parts(self.locations, suffixes)

    def sample(self, parts: Sequence[Part], rows: int) -> Sample:
        job = self._job(parts, None)
        count = min(rows, max(1, SAMPLE_BYTES // row_bytes(job.schema)))
        found = [*itertools.islice(job.rows(_inputs(parts), []), count)]
        return Sample(_stacked(found, job.schema), len(parts), True)

    def open(self, parts: Sequence[Part], context: StageRunner, settled: SourceState | None = None) -> OpenedSource:
        job, inputs = self._job(parts, settled), _inputs(parts)
        groups = grouped((file.size for file, _ in inputs), FILES_PER_TASK)
        done = context.run(
            "Reading", _stage, [(job, inputs[group.start : group.stop]) for group in groups], staged_rows
        )
        counts, skipped = [1] * len(parts), []
        for group, (_, result) in zip(groups, done, strict=True):
            for number, reason in result["skipped"]:
                counts[group[number]] = 0
                skipped.append({"file": parts[group[number]].name, "reason": reason})
        rows = Concat(job.schema, [staged(out, result["frames"], job.schema) for out, result in done])
        return OpenedSource(rows, counts, skipped)

    def _job(self, parts: Sequence[Part], settled: SourceState | None) -> "_Job":
        skip = self.on_error == "skip"
        if settled:
            return _Job(self.reader, settled.schema, "the store", skip)
        votes: dict[frozenset[tuple[str, Field]], tuple[Schema, str]] = {}
        tally: collections.Counter[frozenset[tuple[str, Field]]] = collections.Counter()
        failure = None
        for part in parts:
            (file,) = part.files
            data = file.read()
            try:
                row = self.reader.row(file, data, part.tag or {})
            except SourceError as error:
                if not skip:
                    raise _with_hint(error) from error.__cause__
                failure = failure or error
                continue
            schema = {name: Field(array.dtype, array.shape) for name, array in row.items()}
            votes.setdefault(frozenset(schema.items()), (schema, str(file)))
            tally[frozenset(schema.items())] += 1
            if max(tally.values()) > VOTERS // 2 or tally.total() >= VOTERS:
                break
        if not tally:
            raise SourceError(f"None of the {len(parts):,} files can be read. The first: {failure}")
        return _Job(self.reader, *votes[tally.most_common(1)[0][0]], skip)


def _with_hint(error: SourceError) -> SourceError:
    return SourceError(f'{error} To leave such files out, pass on_error="skip".')


def _inputs(parts: Sequence[Part]) -> list[_Input]:
    return [(part.files[0], part.tag or {}) for part in parts]


@dataclass(frozen=True)
class _Job:
    """`schema` is what every file must give, and `owner` where it was seen."""

    reader: Reader
    schema: Schema
    owner: str
    skip: bool

    def rows(self, inputs: Sequence[_Input], skipped: list[tuple[int, str]]) -> Iterator[_Row]:
        files = [file for file, _ in inputs]
        # A failure to fetch a file says nothing about its content, so it is never skipped.
        for number, data in enumerate(_fetched(files)):
            file, labels = inputs[number]
            try:
                row = self._checked(self.reader.row(file, data, labels), file)
            except SourceError as error:
                if not self.skip:
                    raise _with_hint(error) from error.__cause__
                skipped.append((number, str(error)))
            else:
                yield row

    def _checked(self, row: _Row, file: File) -> _Row:
        if row.keys() != self.schema.keys():
            check_names(row, self.schema, file, self.owner)
        for name, field in self.schema.items():
            array = row[name]
            if array.shape != field.shape or array.dtype != field.dtype:
                raise SourceError(
                    f"{file}, column {quoted(name)}: expected {field}, as in {self.owner}, found "
                    f"{Field(array.dtype, array.shape)}. Save it like the others."
                )
        return row


def _fetched(files: Sequence[File]) -> Iterator[bytes]:
    room = max(1, _READ_AHEAD_BYTES // max(1, *(file.size for file in files)))
    if (threads := readers(files)) > 1:
        yield from ahead(File.read, files, min(threads, room))
        return
    # In bursts: between files, each system call would hand the GIL to another task, and wait to get it back.
    for start in range(0, len(files), burst := min(room, _BURST)):
        yield from [file.read() for file in files[start : start + burst]]


def _stacked(rows: Sequence[_Row], schema: Schema) -> Table:
    table = {}
    for name, field in schema.items():
        array = np.empty((len(rows), *field.shape), field.dtype)
        for number, row in enumerate(rows):
            array[number, ...] = row[name]
        table[name] = tables.as_values(array)
    return table


def _stage(item: tuple[_Job, Sequence[_Input]], out: Location) -> Json:
    job, inputs = item
    skipped: list[tuple[int, str]] = []
    rows = job.rows(inputs, skipped)
    step = max(1, SCAN_BYTES // 2 // row_bytes(job.schema))
    batches = iter(lambda: list(itertools.islice(rows, step)), [])
    frames = stage(out, (_stacked(batch, job.schema) for batch in batches))
    return {"rows": len(inputs) - len(skipped), "frames": frames, "skipped": skipped}
