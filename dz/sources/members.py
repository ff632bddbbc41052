"""An array in NumPy's format, alone in a .npy file or as a member of an .npz file."""

import dataclasses
import functools
import io
import math
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np

from dz.core.rows import InMemory, Rows
from dz.core.table import Table
from dz.errors import DzWarning, quoted
from dz.sources import archive, tiles
from dz.sources.columns import select_names, table_of
from dz.sources.npy_header import NpyHeader, read_header
from dz.sources.raw import FortranRows, RangeReader, RawRows
from dz.sources.unify import SAMPLE_BYTES
from dz.sources.unpickle import load_array
from dz.storage import File, Location

# In Fortran order a scan makes a read for each value of a row. Rows with more values than this are staged.
_MOST_LOCAL_LINES, _MOST_REMOTE_LINES = 1024, 16
_LEAST_LINES_IN_TILE = 64
# Checking an .npz file up to this size, while it is open for its headers, costs less than opening it again.
SMALL_NPZ_BYTES = 64 << 10


@dataclass(frozen=True)
class NpyArray(tiles.InputArray):
    """An array of `size` bytes, its header included, which `reader` counts from 0.

    `name` is that of its column, or None for the default.
    """

    file: File
    reader: RangeReader
    size: int
    header: NpyHeader
    name: str | None
    place: str
    trusted: bool

    def __len__(self) -> int:
        return self.header.shape[0]

    @property
    def extra_bytes(self) -> int:
        return 0 if self.header.dtype.hasobject else self.size - self.header.size - self.header.nbytes

    @property
    def warnings(self) -> list[DzWarning]:
        extra = self.extra_bytes
        message = f"{self.place} has {extra:,} bytes after its array, which are left out. Save one array in each file."
        return [DzWarning(message)] if extra else []

    def tile_copies(self) -> Sequence[tiles.TileCopy]:
        dtype, shape, fortran, _ = self.header
        if dtype.hasobject:
            return [tiles.TileCopy(self._unpickle, [(slice(0, len(self)),)], self.size)]
        if not self.header.nbytes:
            return []
        axes = range(len(shape))
        if isinstance(self.reader, archive.CompressedMember):
            boxes = tiles.tile_boxes(shape, [1] * len(shape), dtype.itemsize, axes if fortran else axes[::-1])
            return [tiles.TileCopy(functools.partial(self._decompress, self.reader), boxes, self.size)]
        most_lines = _MOST_LOCAL_LINES if self.file.location.is_local else _MOST_REMOTE_LINES
        if math.prod(shape[1:]) > most_lines and isinstance(rows := self._raw_rows(), FortranRows):
            tile_rows = max(1, tiles.TILE_BYTES // (_LEAST_LINES_IN_TILE * dtype.itemsize))
            boxes = tiles.tile_boxes(shape, [tile_rows, *[1] * len(shape[1:])], dtype.itemsize, [*axes[1:], 0])
            return tiles.copy_each(rows.read_box, boxes)
        return []

    def rows_in_place(self, count: int) -> Rows:
        if self.header.dtype.hasobject:
            return InMemory(*self._unpickle(()))
        rows = self._raw_rows()
        if isinstance(self.reader, archive.CompressedMember):
            # In one read, since each decompresses from the start.
            count = min(count, len(rows), max(1, SAMPLE_BYTES // max(1, rows.stride)))
            return InMemory(rows.read(0, count, [*rows.schema]))
        return rows

    def _raw_rows(self) -> RawRows:
        dtype, shape, fortran, offset = self.header
        return (FortranRows if fortran else RawRows)(self.reader, offset, dtype, shape, self.name, self.place)

    def _unpickle(self, boxes: Sequence[tiles.Box]) -> list[Table]:
        array = load_array(self._read_values(), self.header, self.size, self.place, self.trusted)
        return [table_of([(self.name, array)], self.place)]

    def _read_values(self) -> IO[bytes]:
        buffer = np.empty(self.size - self.header.size, np.uint8).data
        self.reader.read_into([(self.header.size, buffer)])
        return io.BytesIO(buffer)

    def _decompress(self, member: archive.CompressedMember, boxes: Sequence[tiles.Box]) -> Iterator[Table]:
        """The boxes must follow one another in the file."""
        rows = self._raw_rows()
        with member.open() as stream:
            stream.seek(self.header.size)
            for box in boxes:
                sides = [side.stop - side.start for side in box]
                values = np.frombuffer(stream.read(math.prod(sides) * rows.dtype.itemsize), rows.dtype)
                yield rows.to_table(values.reshape(sides, order="F" if self.header.fortran else "C"), [*rows.schema])


class Inside(NamedTuple):
    """A member's place in a message. It is spelled out only if there is one, which matters for small files."""

    file: object
    name: str

    def __str__(self) -> str:
        return f"{self.file}, member {quoted(self.name)}"


def npy_array(file: File, name: str | None, trusted: bool) -> NpyArray:
    header = read_header(lambda count: file.read(0, count), file.size, file)
    return NpyArray(file, file, file.size, header, name, str(file), trusted)


def npz_arrays(
    file: File, keys: Sequence[str] | None, trusted: bool, verified: bool, notes: Location | None
) -> dict[str, NpyArray]:
    """Members by their headers alone. Uncompressed ones check themselves as they are read, unless `verified`.

    In that case those of a small file are checked here, and the caller has checked the others.
    """
    arrays = {}
    verify_here = verified and file.size <= SMALL_NPZ_BYTES
    with (
        io.BytesIO(file.read()) if verify_here else file.open(4096) as stream,
        archive.open_archive(stream, file) as zipped,
    ):
        members = archive.list_members(zipped, stream, file.size)
        for key in select_names(members, keys, file):
            info, place = members[key], str(Inside(file, key))
            offset = archive.data_offset(zipped, stream, info, file.size)
            if verify_here and info.compress_type == zipfile.ZIP_STORED:
                archive.verify_member(zipped, info)
            with zipped.open(info) as member:
                read_start = functools.partial(_read_start, member)
                header = read_header(read_start, info.file_size, place)
                reader: RangeReader = archive.CompressedMember(file, info.filename)
                if info.compress_type == zipfile.ZIP_STORED:
                    start = None if verified else read_start(header.size)
                    reader = archive.StoredMember(file, info, offset, start, notes)
            arrays[key] = NpyArray(file, reader, info.file_size, header, key, place, trusted)
            # Damage to a shape leaves bytes over, so that no read of the rows would reach the checksum.
            if arrays[key].extra_bytes:
                archive.verify_member(zipped, info)
    if len(arrays) == 1 and header.dtype.names:
        return {key: dataclasses.replace(arrays[key], name=None)}
    return arrays


def verify_stored_members(file: File, keys: Sequence[str] | None) -> None:
    """Compare the checksums of the uncompressed members."""
    with file.open() as stream, archive.open_archive(stream, file) as zipped:
        members = archive.list_members(zipped, stream, file.size)
        for key in select_names(members, keys, file):
            if members[key].compress_type == zipfile.ZIP_STORED:
                archive.verify_member(zipped, members[key])


def _read_start(member: IO[bytes], count: int) -> bytes:
    member.seek(0)
    return member.read(count)
