"""A file's bytes, decompressed and in an encoding whose delimiters and line ends are those of ASCII."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Generator
from typing import IO, Any

from dz.errors import SourceError, listed
from dz.sources.text_files.encoding import wide_encoding
from dz.sources.text_files.problems import Problem
from dz.storage import File

HEAD_BYTES = 64 << 10
COMPRESSED_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd", ".zip")

_MAGIC_BYTES = 4096
_COMPRESSIONS = {
    "gzip": rb"\x1f\x8b",
    "bzip2": rb"BZh[1-9](1AY&SY|\x17rE8P)",
    "xz": rb"\xfd7zXZ\0",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "zip": rb"PK(\x03\x04|\x05\x06)",
}
_VIA_PANDAS = "Load it with pandas.{}, and use dz.from_pandas"
_ONE_EACH = "Use dz.read_files with a read= function that decodes it"
_OTHER_FORMATS = {
    rb"PAR1\x15": "a Parquet file. Use dz.read_parquet",
    rb"\x93NUMPY": "a .npy file. Use dz.read_npy",
    rb"\x89HDF\r\n": "an HDF5 file. Use dz.read_hdf5",
    rb"\x80[\x02-\x05]": "a pickle. Use dz.read_pickle",
    rb"MATLAB 7\.3 MAT-file": "a MATLAB file of version 7.3, which is HDF5. Use dz.read_hdf5",
    rb"MATLAB \d\.\d MAT-file": "a MATLAB file. Load it with scipy.io.loadmat, and use dz.from_numpy",
    rb"ARROW1\0|FEA1\0\0": f"a Feather (Arrow) file. {_VIA_PANDAS.format('read_feather')}",
    rb"\xff\xff\xff\xff...\0": "an Arrow stream. Load it with pyarrow.ipc.open_stream, and save it as Parquet",
    rb"ORC[\0-\x08\x0a-\x1f].{0,200}\0": f"an ORC file. {_VIA_PANDAS.format('read_orc')}",
    rb"<stata_dta>|[\x71-\x73][\x01\x02]\x01\0": f"a Stata file. {_VIA_PANDAS.format('read_stata')}",
    rb"\$FL[23]@": f"an SPSS file. {_VIA_PANDAS.format('read_spss')}",
    rb"\0{12}\xc2\xea\x81\x60|HEADER RECORD\*{7}": f"a SAS file. {_VIA_PANDAS.format('read_sas')}",
    rb"SQLite format 3\0|.{8}DUCK.\0": "a database. Export the table as CSV or Parquet",
    rb"Obj\x01.{1,200}avro\.": "an Avro file. Convert it to Parquet first",
    rb"CDF[\x01\x02\x05]\0": "a classic NetCDF file. Convert it to Zarr with xarray, and use dz.read_zarr",
    rb"(RDX[23]\n)?X\n\0\0\0": "a data file of R. Export the table with write.csv",
    rb'.{4}\0{4}\{"': "a safetensors file. Load it with safetensors.numpy, and use dz.from_numpy",
    rb"\x89PNG\r\n": "a PNG image. Use dz.read_images",
    rb"\xff\xd8\xff": "a JPEG image. Use dz.read_images",
    rb"GIF8[79]a|II\*\0|MM\0\*|BM.{4}\0{4}|RIFF.{4}WEBP|.{128}DICM\x02\0": f"an image. {_ONE_EACH}",
    rb"RIFF.{4}(WAVE|AVI )|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0|\0.{3}ftyp": f"sound or video. {_ONE_EACH}",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook. Save the sheet as CSV",
    rb".{257}ustar[ \0]": "a tar archive. Unpack it first",
    rb"7z\xbc\xaf|Rar!\x1a|\x04\x22\x4d\x18": "a 7z, RAR or LZ4 archive. Unpack it first",
    rb"%PDF-": "a PDF document. Export the table as CSV",
    rb"\s*<(?i:!doctype html|html[ >]|\?xml )": "a web page or XML, as a failed download leaves. Fetch the file again",
    rb"version https://git-lfs": "a Git LFS pointer. Fetch the file with `git lfs pull`",
    rb'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:': "JSON. Use dz.read_json if it has one object on each line",
}
# In these, every byte of ASCII stands for itself, so a file can be cut at any line end.
_ASCII_SAFE = re.compile(r"utf-8|ascii|cp125\d|cp(437|850|852|866)|iso8859-\d+|mac-\w+|koi8-\w")


class FileContent:
    """The bytes of a file's text. With `whole`, the file is fetched by one request and held.

    Attributes
    ----------
    encoding
        The file's, if it was given or its first bytes show it.
    seekable
        Whether `read` works. If not, the text can only be streamed from its start.
    streamed_bytes
        How much of the file the last stream has used.
    """

    def __init__(self, file: File, encoding: str | None, *, whole: bool = False) -> None:
        self.file, self.encoding = file, encoding
        self.streamed_bytes = 0
        self.doubts: list[Problem] = []
        self._held = file.read(0, None if whole else HEAD_BYTES)
        self.compression = next((name for name, magic in _COMPRESSIONS.items() if re.match(magic, self._held)), None)
        if encoding in (None, "utf-16"):  # The second leaves the byte order open.
            self._identify(self._first_bytes())
        self._is_transcoded = self.encoding is not None and not _ASCII_SAFE.fullmatch(self.encoding)
        self.seekable = not self.compression and not self._is_transcoded

    def _first_bytes(self) -> bytes:
        if not self.compression:
            return self._held[:_MAGIC_BYTES]
        with contextlib.closing(self._decompressed(_MAGIC_BYTES)) as chunks:
            return next(chunks, b"")

    def _identify(self, first: bytes) -> None:
        """Refuse what is no text, and set an encoding that holds for the whole file."""
        for magic, what in _OTHER_FORMATS.items():
            if re.match(magic, first.removeprefix(codecs.BOM_UTF8), re.DOTALL):
                raise SourceError(f"{self.file} is {what}.")
        wide = wide_encoding(first) if first.strip(b"\0") else None
        if wide in ("utf-16-le", "utf-16-be") and not self.encoding:
            what = f"the file has no byte order mark, and was guessed to be {wide}."
            self.doubts.append(Problem.of(1, what, f'Pass encoding="{wide}" to confirm.', encoding=wide))
        self.encoding = wide or self.encoding or ("utf-8" if first.startswith(codecs.BOM_UTF8) else None)
        controls = len(re.findall(rb"[\x02-\x08\x0e-\x19]", first))
        is_noise = controls > len(first) // 32 and len(set(first)) > 128
        if not wide and (is_noise or set(first) == {0}):
            message = f"{self.file} is binary data. Check the path, or pass encoding= if it is text."
            raise SourceError(message, hint={"encoding": ...})

    @property
    def stream_encoding(self) -> str | None:
        """The encoding of what `read` and `stream` give."""
        return "utf-8" if self._is_transcoded else self.encoding

    def read(self, start: int, stop: int) -> bytes:
        is_held = min(stop, self.file.size) <= len(self._held)
        return self._held[start:stop] if is_held else self.file.read(start, stop)

    def head(self, size: int) -> bytes:
        """The first `size` bytes, or all if there are fewer."""
        if self.seekable:
            return self.read(0, size)
        data = bytearray()
        with contextlib.closing(self.stream(size)) as chunks:
            while len(data) < size and (chunk := next(chunks, None)) is not None:
                data += chunk
        return bytes(data[:size])

    def stream(self, size: int) -> Generator[bytes, None, None]:
        """All of the text, in steps of about `size`."""
        if not self._is_transcoded or self.encoding is None:
            yield from self._decompressed(size)
            return
        line = 1
        try:
            for text in codecs.iterdecode(self._decompressed(size), self.encoding):
                line += text.count("\n")
                yield text.encode()
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(error.encoding, "replace").count("\n")
            what = f"the bytes are not valid {self.encoding}."
            advice = "Check that the file is complete, or pass the right encoding=."
            raise Problem.of(line, what, advice, encoding=...).error(self.file) from None

    def _decompressed(self, size: int) -> Generator[bytes, None, None]:
        is_held = len(self._held) == self.file.size
        raw = io.BytesIO(self._held) if is_held else self.file.open(min(max(size // 4, HEAD_BYTES), 4 << 20))
        try:
            with raw, self._open(raw) as stream:
                while chunk := stream.read(size):
                    self.streamed_bytes = raw.tell()
                    yield chunk
        except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
            raise SourceError(
                f"{self.file} cannot be unpacked: the {self.compression} archive is cut short or damaged "
                f"({error!s:.200}). Copy or download it again."
            ) from None

    def _open(self, raw: IO[bytes]) -> Any:
        if self.compression == "zstd":
            import pyarrow as pa

            return pa.CompressedInputStream(raw, "zstd")
        if self.compression == "zip":
            return self._only_member(zipfile.ZipFile(raw))
        openers: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        return openers.get(self.compression, contextlib.nullcontext)(raw)

    def _only_member(self, archive: zipfile.ZipFile) -> IO[bytes]:
        names = [name for name in archive.namelist() if not re.search(r"(^|/)(\.[^./]|__MACOSX/)|/$", name)]
        if "[Content_Types].xml" in names or "content.xml" in names:
            raise SourceError(f"{self.file} is a spreadsheet workbook. Save the sheet as CSV.")
        if names and all(name.endswith(".npy") for name in names):
            raise SourceError(f"{self.file} is an .npz file. Use dz.read_npz.")
        if len(names) != 1:
            found = f"{len(names):,}: {listed(names)}" if names else "none"
            raise SourceError(f"{self.file}: expected a zip archive of one file, found {found}. Unpack it first.")
        if archive.getinfo(names[0]).flag_bits & 1:
            raise SourceError(f"{self.file} is protected by a password. Unpack it first.")
        return archive.open(names[0])
