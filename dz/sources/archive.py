"""The zip archive around the members of an .npz file."""

import contextlib
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from dz.core.hashing import digest
from dz.errors import SourceError, printable
from dz.sources.npy_header import mislabelled
from dz.sources.range_checksums import RangeCrc, joined_crc, note_ranges
from dz.storage import File, Location

_DEFLATE_RATIO = 1032  # The most that deflate can reach.
_END_RECORD = struct.Struct("<4s6xHIIH")
_DIRECTORY_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, ValueError, OverflowError)


@contextlib.contextmanager
def open_archive(stream: IO[bytes], place: object) -> Iterator[zipfile.ZipFile]:
    """An open .npz file. Whatever `zipfile` raises while it is open becomes a `SourceError`."""
    try:
        with zipfile.ZipFile(stream) as zipped:
            yield zipped
    except RuntimeError as error:
        raise SourceError(
            f"{place} needs a password, or a method that Python's zipfile lacks ({printable(error)}). Unpack it, and "
            "read its .npy files."
        ) from None
    except _DAMAGE as error:
        stream.seek(0)
        if not (start := stream.read(32)).startswith(b"PK"):
            raise mislabelled(place, start, "an .npz file") from None
        raise _damaged(place, error) from None


def _damaged(place: object, reason: object) -> SourceError:
    return SourceError(f"{place} is a truncated or damaged .npz file ({printable(reason)}). Copy or save it again.")


def list_members(zipped: zipfile.ZipFile, stream: IO[bytes], size: int) -> dict[str, zipfile.ZipInfo]:
    """The arrays of an archive, by name. No checksum covers its directory, where damage could hide one."""
    entries = zipped.infolist()
    stream.seek(size - _END_RECORD.size - len(zipped.comment))
    magic, count, *_ = _END_RECORD.unpack(stream.read(_END_RECORD.size))
    if magic == b"PK\5\6" and count not in (len(entries) & 0xFFFF, 0xFFFF):
        raise zipfile.BadZipFile(f"it lists {len(entries):,} of its {count:,} members")
    members = {
        info.filename.removesuffix(".npy"): info
        for info in entries
        if info.filename.endswith(".npy") and not info.filename.startswith("__MACOSX/")
    }
    for info in set(entries).difference(members.values()):
        zipped.open(info).close()  # Compares its name with the copy before its data.
    return members


def data_offset(zipped: zipfile.ZipFile, stream: IO[bytes], info: zipfile.ZipInfo, size: int) -> int:
    """Where a member's bytes begin in an archive of `size` bytes, which must be able to hold them."""
    stream.seek(info.header_offset)
    _, name_length, extra_length = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    offset: int = info.header_offset + _LOCAL_HEADER.size + name_length + extra_length
    if offset + info.compress_size > size:
        raise zipfile.BadZipFile(f"{info.filename} promises more than the file holds")
    # bzip2 and LZMA do compress further, but nothing is allocated on such a promise alone.
    if info.file_size > info.compress_size * (1 if info.compress_type == zipfile.ZIP_STORED else _DEFLATE_RATIO):
        verify_member(zipped, info)
    return offset


def verify_member(zipped: zipfile.ZipFile, info: zipfile.ZipInfo) -> None:
    """Read a member to its end, where `zipfile` compares the checksum, but not the size."""
    with zipped.open(info) as member:
        if sum(map(len, iter(lambda: member.read(1 << 20), b""))) != info.file_size:
            raise zipfile.BadZipFile(f"{info.filename} ends early")


@dataclass(frozen=True)
class CompressedMember:
    """A member that can only be read from its start. `zipfile` compares the checksum at its end."""

    file: File
    name: str

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with self.file.open() as stream, open_archive(stream, self.file) as zipped, zipped.open(self.name) as member:
            yield member

    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None:
        with self.open() as member:
            for offset, buffer in targets:
                member.seek(offset)
                buffer[:] = member.read(len(buffer))


class StoredMember:
    """An uncompressed member, read by range. Its checksum is compared once reads have covered it from the start.

    Parameters
    ----------
    start
        Its first bytes, which will not be read again, or None if it is checked already.
    notes
        In a build: the folder of `range_checksums`, for reads that cover only a part of it.
    """

    notes: Location | None = None  # Pickles of release 0.1 have none.

    def __init__(
        self, file: File, info: zipfile.ZipInfo, offset: int, start: bytes | None, notes: Location | None = None
    ) -> None:
        self.file, self.offset = file, offset
        self.name, self.size, self.expected_crc = info.filename, info.file_size, info.CRC
        # How many of the first bytes were seen, and their CRC. It is one attribute, since threads share it.
        self.seen = (self.size, info.CRC) if start is None else (len(start), zlib.crc32(start))
        self.header = RangeCrc(0, *self.seen)
        self.notes = notes and notes / digest([file.location.url, offset])

    def read_into(self, targets: Sequence[tuple[int, memoryview]]) -> None:
        self.file.read_into([(self.offset + offset, buffer) for offset, buffer in targets])
        if self.notes and sum(len(buffer) for _, buffer in targets) < self.size - self.header.stop:
            note_ranges(self.notes, targets)
            return
        count, crc = self.seen
        for offset, buffer in targets:
            if offset <= count < offset + len(buffer):
                count, crc = offset + len(buffer), zlib.crc32(buffer[count - offset :], crc)
                if count == self.size:
                    self._compare(crc)
                self.seen = count, crc

    def check_noted(self, noted: Mapping[str, list[RangeCrc]]) -> None:
        """Once a build has read its rows. Where the reads do not lie end to end, it is downloaded again."""
        ranges = self.notes and noted.get(self.notes.url.rpartition("/")[2])
        if not ranges:
            return
        if (crc := joined_crc([self.header, *ranges], self.size)) is not None:
            return self._compare(crc)
        with self.file.open() as stream, open_archive(stream, self.file) as zipped:
            verify_member(zipped, zipped.getinfo(self.name))

    def _compare(self, crc: int) -> None:
        if crc != self.expected_crc:
            raise _damaged(self.file, f"Bad CRC-32 for file {self.name!r}")


def unpack(data: bytes, place: object) -> dict[str, bytes]:
    """The arrays of an archive in memory, by name, with their checksums compared."""
    with contextlib.suppress(ValueError, struct.error, zlib.error):
        return _unpack_plain(data)
    stream = io.BytesIO(data)
    with open_archive(stream, place) as zipped:
        members = list_members(zipped, stream, len(data))
        for info in members.values():
            data_offset(zipped, stream, info, len(data))
        return {name: zipped.read(info) for name, info in members.items()}


def _unpack_plain(data: bytes) -> dict[str, bytes]:
    """A sound archive as NumPy writes one. Anything else raises, and is left to `zipfile`, which is far slower."""
    end = len(data) - _END_RECORD.size
    magic, count, directory_size, position, comment_length = _END_RECORD.unpack_from(data, end)
    if magic != b"PK\5\6" or comment_length or position + directory_size != end:
        raise ValueError
    members = {}
    for _ in range(count):
        magic, flags, method, crc, packed_size, size, *lengths, offset = _DIRECTORY_ENTRY.unpack_from(data, position)
        position += _DIRECTORY_ENTRY.size
        name = data[position : position + lengths[0]]
        position += sum(lengths)
        local_magic, name_length, extra_length = _LOCAL_HEADER.unpack_from(data, offset)
        offset += _LOCAL_HEADER.size
        if (magic, local_magic) != (b"PK\1\2", b"PK\3\4") or flags & 1 or data[offset : offset + name_length] != name:
            raise ValueError
        offset += name_length + extra_length
        member = data[offset : offset + packed_size]
        if method == zipfile.ZIP_DEFLATED:
            member = zlib.decompressobj(-zlib.MAX_WBITS).decompress(member, size + 1)
        if len(member) != size or zlib.crc32(member) != crc or not name.endswith(b".npy") or b"/" in name:
            raise ValueError
        members[name[:-4].decode("ascii")] = member
    if position != end:
        raise ValueError
    return members
