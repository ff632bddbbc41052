"""A file's bytes, unpacked and in an encoding whose delimiters and line ends are those of ASCII."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator, Iterator
from typing import IO, Any

from dz.errors import SourceError, listed
from dz.storage import File

HEAD_BYTES = 64 << 10
PACKED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")

_PACKINGS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_OTHER_FORMATS = {
    rb"PAR1\x15": "a Parquet file. Use dz.read_parquet",
    rb"\x93NUMPY": "a .npy file. Use dz.read_npy",
    rb"\x89HDF\r\n": "an HDF5 file. Use dz.read_hdf5",
    rb"\x80[\x02-\x05]": "a pickle. Use dz.read_pickle",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb"(?s:.{257})ustar[ \0]": "a tar archive. Unpack it first",
    rb"%PDF-": "a PDF document. Export the table as CSV",
    rb"\s*<(?i:!doctype html|html[ >]|\?xml )": "a web page or XML, as a failed download leaves. Fetch the file again",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:': "JSON. Convert it to CSV or Parquet first",
}
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}
_CUTTABLE = re.compile(r"utf-8|ascii|cp125\d|cp(437|850|852|866)|iso8859-\d+|mac-\w+|koi8-\w")


class Content:
    """The bytes of a file's text. With `whole`, the file is fetched by one request and held.

    Attributes
    ----------
    encoding
        The file's, if it was given or its first bytes show it.
    seekable
        Whether `read` works. If not, the text can only be streamed from its start.
    """

    def __init__(self, file: File, encoding: str | None, *, whole: bool = False) -> None:
        self.file = file
        self.consumed = 0  # The bytes of the file that the last stream has used.
        self._held = file.read(0, None if whole else HEAD_BYTES)
        self.packing = next((name for name, magic in _PACKINGS.items() if re.match(magic, self._held)), None)
        first = self._held[:4096]
        if self.packing:
            with contextlib.closing(self._unpacked(4096)) as chunks:
                first = next(chunks, b"")
        self.encoding = _encoding_of(first, encoding, file)
        self.transcoded = self.encoding is not None and not _CUTTABLE.fullmatch(self.encoding)
        self.seekable = not self.packing and not self.transcoded

    @property
    def stream_encoding(self) -> str | None:
        """The encoding of what `read` and `chunks` give."""
        return "utf-8" if self.transcoded else self.encoding

    def read(self, start: int, stop: int) -> bytes:
        held = min(stop, self.file.size) <= len(self._held)
        return self._held[start:stop] if held else self.file.read(start, stop)

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or all if there are fewer."""
        if self.seekable:
            return self.read(0, size)
        data = bytearray()
        with contextlib.closing(self.chunks(size)) as chunks:
            while len(data) < size and (chunk := next(chunks, None)) is not None:
                data += chunk
        return bytes(data[:size])

    def between(self, start: int, stop: int, size: int) -> Iterator[bytes]:
        """A range, in even steps of about `size`."""
        count = max(1, round((stop - start) / size))
        step = max(1, -((start - stop) // count))
        return (self.read(at, min(at + step, stop)) for at in range(start, stop, step))

    def chunks(self, size: int) -> Generator[bytes, None, None]:
        """All of the text, in steps of about `size`."""
        if not self.transcoded or self.encoding is None:
            yield from self._unpacked(size)
            return
        decoder = codecs.getincrementaldecoder(self.encoding)()
        lines = 1
        try:
            for chunk in self._unpacked(size):
                text = decoder.decode(chunk)
                lines += text.count("\n")
                yield text.encode()
            yield decoder.decode(b"", final=True).encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                lines += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            raise SourceError(
                f"{self.file}, line {lines:,}: the bytes are not valid {self.encoding}. Check that the file is "
                "complete, or pass the right encoding=."
            ) from None

    def _unpacked(self, size: int) -> Generator[bytes, None, None]:
        held = len(self._held) == self.file.size
        raw = io.BytesIO(self._held) if held else self.file.open(min(max(size // 4, HEAD_BYTES), 4 << 20))
        try:
            with raw, self._unpacking(raw) as stream:
                while chunk := stream.read(size):
                    self.consumed = raw.tell()
                    yield chunk
        except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise SourceError(
                f"{self.file} cannot be unpacked: the {self.packing} archive is cut short or damaged ({error!s:.200}). "
                "Copy or download it again."
            ) from None

    def _unpacking(self, raw: IO[bytes]) -> Any:
        if self.packing == "zstd":
            import pyarrow as pa

            return pa.CompressedInputStream(raw, "zstd")
        if self.packing == "zip":
            return self._member(zipfile.ZipFile(raw))
        openers: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        return openers.get(self.packing, contextlib.nullcontext)(raw)

    def _member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^./]|__MACOSX/)|/$", name)]
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise SourceError(f"{self.file} is not CSV but a spreadsheet workbook. Save the sheet as CSV.")
        if len(names) != 1:
            found = f"{len(names):,}: {listed(names)}" if names else "none"
            raise SourceError(f"{self.file}: expected a zip archive of one file, found {found}. Unpack it first.")
        if archive.getinfo(names[0]).flag_bits & 1:
            raise SourceError(f"{self.file} is protected by a password. Unpack it first.")
        return archive.open(names[0])


def _encoding_of(first: bytes, given: str | None, file: File) -> str | None:
    marked = next((name for mark, name in _BOMS.items() if first.startswith(mark)), None)
    if marked == "utf-8" and given is None:
        first = first[len(codecs.BOM_UTF8) :]
    elif given is not None and not (marked is None and given == "utf-16"):
        return given
    elif marked:
        return marked
    for magic, what in _OTHER_FORMATS.items():
        if re.match(magic, first):
            raise SourceError(f"{file} is not CSV but {what}.")
    even, odd = first[0::2].count(0), first[1::2].count(0)
    if max(even, odd) > len(first) // 8 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    controls = len(re.findall(rb"[\x01-\x08\x0e-\x19]", first))
    if (first and not first.strip(b"\0")) or (controls > len(first) // 32 and len(set(first)) > 128):
        raise SourceError(f"{file} is not CSV but binary data. Check the path, or pass encoding= if it is text.")
    return marked or given
