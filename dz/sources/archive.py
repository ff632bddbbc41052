"""The zip archive around the members of an .npz file."""

import contextlib
import io
import lzma
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

from dz.errors import SourceError, printable
from dz.sources.npy_header import mislabelled

_DEFLATE_RATIO = 1032  # The most that deflate can reach.
_END = struct.Struct("<4s6xHIIH")
_ENTRY = struct.Struct("<4s4xHH4xIIIHHH8xI")
_LOCAL = struct.Struct("<4s22xHH")


@contextlib.contextmanager
def archive(stream: IO[bytes], place: object) -> Iterator[zipfile.ZipFile]:
    """An open .npz file. Damage that is met while it is open becomes a `SourceError`."""
    try:
        with zipfile.ZipFile(stream) as zipped:
            yield zipped
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, struct.error, EOFError, OSError, ValueError, RuntimeError,
            OverflowError) as error:  # fmt: skip
        stream.seek(0)
        if not (start := stream.read(32)).startswith(b"PK"):
            raise mislabelled(place, start, "an .npz file") from None
        raise SourceError(
            f"{place} is a truncated or damaged .npz file ({printable(error)}). Copy or save it again."
        ) from None


def entries(zipped: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """The arrays of an archive, by name."""
    return {
        info.filename[:-4]: info
        for info in zipped.infolist()
        if info.filename.endswith(".npy") and not info.filename.startswith("__MACOSX/")
    }


def entry_offset(stream: IO[bytes], info: zipfile.ZipInfo, size: int) -> int:
    """Where an entry's bytes begin in an archive of `size` bytes, which must be able to hold them."""
    stream.seek(info.header_offset)
    magic, name, extra = _LOCAL.unpack(stream.read(_LOCAL.size))
    offset: int = info.header_offset + _LOCAL.size + name + extra
    ratio = {zipfile.ZIP_STORED: 1, zipfile.ZIP_DEFLATED: _DEFLATE_RATIO}.get(info.compress_type)
    if (
        magic != b"PK\3\4"
        or offset + info.compress_size > size
        or info.file_size > (ratio or 1 << 20) * info.compress_size
    ):
        raise zipfile.BadZipFile(f"{info.filename} promises more than the file holds")
    return offset


def unpack(data: bytes, place: object) -> dict[str, bytes]:
    """The arrays of an archive in memory, by name, with their checksums compared."""
    try:
        return _unpack_plain(data)
    except (ValueError, struct.error, zlib.error):
        pass
    stream = io.BytesIO(data)
    with archive(stream, place) as zipped:
        for info in entries(zipped).values():
            entry_offset(stream, info, len(data))
        return {name: zipped.read(info) for name, info in entries(zipped).items()}


def _unpack_plain(data: bytes) -> dict[str, bytes]:
    """A sound archive as NumPy writes one. Anything else raises, and is left to `zipfile`, which is far slower."""
    end = len(data) - _END.size
    magic, count, length, at, comment = _END.unpack_from(data, end)
    if magic != b"PK\5\6" or comment or at + length != end:
        raise ValueError
    found = {}
    for _ in range(count):
        magic, flags, method, crc, packed, size, *lengths, offset = _ENTRY.unpack_from(data, at)
        name = data[at + _ENTRY.size : at + _ENTRY.size + lengths[0]]
        at += _ENTRY.size + sum(lengths)
        local, name_length, extra_length = _LOCAL.unpack_from(data, offset)
        offset += _LOCAL.size
        if (magic, local) != (b"PK\1\2", b"PK\3\4") or flags & 1 or data[offset : offset + name_length] != name:
            raise ValueError
        offset += name_length + extra_length
        member = data[offset : offset + packed]
        if method == zipfile.ZIP_DEFLATED:
            member = zlib.decompressobj(-zlib.MAX_WBITS).decompress(member, size + 1)
        if len(member) != size or zlib.crc32(member) != crc or not name.endswith(b".npy") or b"/" in name:
            raise ValueError
        found[name[:-4].decode("ascii")] = member
    if at != end:
        raise ValueError
    return found
