"""Arrays in NumPy's format, alone in a .npy file or as members of an .npz file, and how each becomes rows."""

import contextlib
import dataclasses
import io
import math
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from dz.core.rows import SCAN_BYTES, Rows
from dz.core.schema import Json, Schema
from dz.core.table import Table
from dz.errors import quoted
from dz.sources import tiles
from dz.sources.archive import archive, entries, entry_offset
from dz.sources.base import StageRunner, TaskOutput
from dz.sources.columns import Block, table_of
from dz.sources.npy_header import Header, read_header
from dz.sources.raw import FortranRows, RawRows, Readable
from dz.sources.settle import SAMPLE_BYTES, Piece, piece_of
from dz.sources.staging import grouped, stage_blocks, staged_pieces, staged_rows
from dz.sources.unpickle import load_array
from dz.storage import File, Location
from dz.storage.scratch import LostScratchError

# In Fortran order a scan makes a read for each value of a row. Longer rows than this are staged.
FORTRAN_VALUES = {"local": 1024, "remote": 16}


@dataclass(frozen=True)
class Member:
    """An array of `size` bytes, its header included: at `offset` in the file, or else compressed under `entry`.

    `name` is that of its column, or None for the default.
    """

    file: File
    name: str | None
    place: str
    header: Header
    size: int
    offset: int = 0
    entry: str | None = None

    @property
    def is_plain(self) -> bool:
        """Whether rows can be read by range, as they lie."""
        return self.entry is None and not self.header.dtype.hasobject and not self.is_scattered

    @property
    def is_scattered(self) -> bool:
        limit = FORTRAN_VALUES["local" if self.file.location.is_local else "remote"]
        return self.header.fortran and self.header.nbytes > 0 and math.prod(self.header.shape[1:]) > limit

    @property
    def warnings(self) -> tuple[str, ...]:
        extra = 0 if self.header.dtype.hasobject else self.size - self.header.size - self.header.nbytes
        message = f"{self.place} has {extra:,} bytes after its array, which are left out. Save one array in each file."
        return (message,) if extra else ()

    def rows(self, data: Readable | None = None, at: int = 0) -> RawRows:
        """The array where it lies, or where its values were copied to."""
        file, at = (self.file, self.offset + self.header.size) if data is None else (data, at)
        kind = FortranRows if self.header.fortran else RawRows
        return kind(file, at, self.header.dtype, self.header.shape, self.name, self.place)

    @contextlib.contextmanager
    def values(self) -> Iterator[IO[bytes]]:
        """The bytes after the header, as a stream."""
        with self.file.open(SCAN_BYTES // 2) as stream:
            if self.entry is None:
                stream.seek(self.offset + self.header.size)
                yield stream
                return
            with archive(stream, self.file) as zipped, zipped.open(self.entry) as entry:
                entry.read(self.header.size)
                yield entry


class Inside(NamedTuple):
    """A member's place in a message. It is spelled out only if there is one, which matters for small files."""

    file: object
    name: str

    def __str__(self) -> str:
        return f"{self.file}, member {quoted(self.name)}"


def npy_member(file: File, name: str | None) -> Member:
    return Member(file, name, str(file), read_header(lambda count: file.read(0, count), file.size, file), file.size)


def npz_members(file: File, pick: Callable[[list[str]], list[str]]) -> dict[str, Member]:
    """The members that `pick` names, from their headers alone."""
    members = {}
    with file.open(4096) as stream, archive(stream, file) as zipped:
        found = entries(zipped)
        for key in pick(list(found)):
            info, place = found[key], str(Inside(file, key))
            offset = entry_offset(stream, info, file.size)

            def start(count: int, info: zipfile.ZipInfo = info) -> bytes:
                with zipped.open(info) as entry:
                    return entry.read(count)

            header = read_header(start, info.file_size, place)
            entry = None if info.compress_type == zipfile.ZIP_STORED else info.filename
            members[key] = Member(file, key, place, header, info.file_size, offset, entry)
    if len(members) == 1 and header.dtype.names:
        return {key: dataclasses.replace(members[key], name=None)}
    return members


def first_rows(member: Member, count: int, trusted: bool) -> Piece:
    """At least the first `count` rows, or as many as a sample may hold, without scratch."""
    header = member.header
    if header.dtype.hasobject:
        return piece_of(_unpickled(member, trusted), member.place)
    if member.entry is None:
        return Piece(member.place, member.rows())
    count = min(count, header.shape[0], max(1, SAMPLE_BYTES // max(1, member.rows().stride)))
    item, values = header.dtype.itemsize, math.prod(header.shape[1:])
    with member.values() as stream:
        if header.fortran:
            lines = []
            for _ in range(values):
                lines.append(stream.read(count * item))
                stream.seek((header.shape[0] - count) * item, io.SEEK_CUR)
            data = b"".join(lines)
        else:
            data = stream.read(count * item * values)
        array = np.frombuffer(data, header.dtype).reshape(
            (count, *header.shape[1:]), order="F" if header.fortran else "C"
        )
    return piece_of(Block(table_of([(member.name, array)], member.place)), member.place)


def open_members(members: Sequence[Member], context: StageRunner, trusted: bool) -> list[Rows]:
    """Each member as rows. What cannot be read by range goes through scratch, once."""
    rows: dict[int, Rows] = {}
    pickled = [n for n, member in enumerate(members) if member.header.dtype.hasobject]
    for group, done in _round(context, "Unpickling", _unpickle, members, pickled, trusted):
        for n, (piece,) in zip(group, staged_pieces([done], [""] * len(group)), strict=True):
            rows[n] = piece.rows
    deflated = [n for n, member in enumerate(members) if member.entry is not None and n not in rows]
    for group, (out, _) in _round(context, "Inflating", _inflate, members, deflated, trusted):
        at = 0
        for n in group:
            rows[n] = members[n].rows(_Scratch(out), at)
            at += members[n].header.nbytes
    found = [rows[n] if n in rows else member.rows() for n, member in enumerate(members)]
    grids = {n: _Lines(r) for n, r in enumerate(found) if isinstance(r, FortranRows) and members[n].is_scattered}
    for (n, grid), bands in zip(grids.items(), tiles.stage_grids(list(grids.values()), context), strict=True):
        found[n] = tiles.from_bands(grid.schema, bands, grid.rows.shape[1:])
    return found


def _round(
    context: StageRunner,
    label: str,
    task: Callable[[tuple[list[Member], bool], Location], Json],
    members: Sequence[Member],
    numbers: list[int],
    trusted: bool,
) -> Iterator[tuple[list[int], TaskOutput]]:
    groups = [[numbers[i] for i in group] for group in grouped((members[n].size for n in numbers), 256)]
    if groups:
        items = [([members[n] for n in group], trusted) for group in groups]
        yield from zip(groups, context.run(label, task, items, staged_rows), strict=True)


def _unpickled(member: Member, trusted: bool) -> Block:
    with member.values() as stream:
        array = load_array(stream, member.header, member.size - member.header.size, member.place, trusted)
    return Block(table_of([(member.name, array)], member.place))


def _unpickle(item: tuple[list[Member], bool], out: Location) -> Json:
    members, trusted = item
    return stage_blocks(out, ((n, _unpickled(member, trusted)) for n, member in enumerate(members)))


def _inflate(item: tuple[list[Member], bool], out: Location) -> Json:
    def buffers() -> Iterator[bytes]:
        for member in item[0]:
            with member.values() as stream:
                for left in range(member.header.nbytes, 0, -(1 << 20)):
                    data = stream.read(min(left, 1 << 20))
                    if len(data) < min(left, 1 << 20):
                        raise EOFError(f"{member.entry} ends early")
                    yield data
                # The checksum is compared at the end of the entry.
                stream.seek(0, io.SEEK_END)

    out.put(buffers(), sync=False)
    return {"rows": sum(member.header.shape[0] for member in item[0])}


@dataclass(frozen=True)
class _Scratch:
    location: Location

    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None:
        try:
            with self.location.failing("read"):
                self.location.backend.read_into(self.location.url, targets, None)
        except (FileNotFoundError, EOFError):
            raise LostScratchError(f"The inflated copy {self.location} is lost. Run the build again.") from None


@dataclass(frozen=True)
class _Lines:
    """An array in Fortran order as a grid of rows by values, in the file's order."""

    rows: FortranRows

    @property
    def schema(self) -> Schema:
        return self.rows.schema

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.rows), math.prod(self.rows.shape[1:])

    @property
    def chunks(self) -> tuple[int, ...]:
        return max(1, tiles.TILE_BYTES // (64 * self.rows.dtype.itemsize)), 1

    def read(self, box: tiles.Box) -> Table:
        lines = self.rows.read_lines(box[0].start, box[0].stop, box[1].start, box[1].stop)
        return self.rows.columns(lines, list(self.schema))
