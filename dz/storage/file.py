"""An input file, pinned to the version that was listed."""

import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from dz.errors import SourceError
from dz.storage.backend import ChangedError, Targets
from dz.storage.location import Location, explain


@dataclass(frozen=True)
class File:
    """An input file, with the size and version that its listing gave.

    Every failure, and a change since the listing, is a `SourceError`. A read is never short but at the end.
    """

    location: Location
    size: int
    version: str

    def __str__(self) -> str:
        return str(self.location)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """The bytes from `start` to `stop`, or to the end of the file if that comes first."""
        stop = self.size if stop is None else min(stop, self.size)
        if start >= stop:
            return b""
        with self._failing():
            data = self.location.backend.read(self.location.url, start, stop, self.version)
            if len(data) != stop - start:
                raise EOFError
            return data

    def read_into(self, targets: Targets) -> None:
        """Fill each flat byte buffer from its offset; in a bucket, by requests made at once."""
        with self._failing():
            self.location.backend.read_into(self.location.url, targets, self.version)

    def open(self, buffer_size: int = 1 << 20) -> BinaryIO:
        """A seekable binary file that reads `buffer_size` bytes ahead."""
        return io.BufferedReader(_RawFileReader(self), max(1, min(buffer_size, self.size)))

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except (ChangedError, EOFError, FileNotFoundError):
            raise SourceError(
                f"{self} changed or went away while it was being read. Run again once nothing writes to it."
            ) from None
        except OSError as error:
            raise SourceError(f"Cannot read {self}: {explain(error)}.", hint=getattr(error, "hint", None)) from None


class _RawFileReader(io.RawIOBase):
    def __init__(self, file: File) -> None:
        self.file, self.position = file, 0
        self.name = file.location.public_url

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self.position, self.file.size)[whence]
        if position < 0:
            raise OSError("negative position")
        self.position = position
        return position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")[: max(0, self.file.size - self.position)]
        if len(view):
            self.file.read_into([(self.position, view)])
        self.position += len(view)
        return len(view)

    def readall(self) -> bytes:
        data = self.file.read(self.position)
        self.position += len(data)
        return data
