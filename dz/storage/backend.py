"""What dz needs of a filesystem."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeAlias, runtime_checkable

from dz.storage.secrets import public
from dz.storage.settings import Settings

Buffer: TypeAlias = bytes | bytearray | memoryview


class Entry(NamedTuple):
    """A file in a listing. `version` is its generation or its time of change."""

    url: str
    size: int
    version: str

    def __repr__(self) -> str:
        return f"Entry({public(self.url)!r}, {self.size}, {self.version!r})"


class RefusedError(OSError):
    """A request failed for good. The message holds no secret, and says what to check."""


class ChangedError(OSError):
    """A read was pinned to a version of a file that is no longer there."""


class Backend(Protocol):
    """Methods are thread-safe, and raise `OSError`: `FileNotFoundError` for what is absent."""

    def stat(self, url: str) -> Entry | None:
        """None if there is no file of that name, or only a folder."""

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        """The files below a folder, down to `depth` segments, in any order; nothing if it does not exist."""

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        """A range, short only at the end of the file. A negative `start` counts from the end."""

    def read_into(self, url: str, targets: Sequence[tuple[int, memoryview]], version: str | None) -> None:
        """Fill each flat byte buffer from its offset, or raise `EOFError`."""

    def put(self, url: str, parts: Iterable[Buffer], sync: bool) -> None:
        """Write a whole file or, if anything fails, nothing. A part is used up before the next is asked for."""

    def delete(self, urls: Sequence[str]) -> None:
        """Remove files; one that is absent is no error."""

    def delete_tree(self, url: str) -> None:
        """Remove a folder and all below it; one that is absent is no error."""


@runtime_checkable
class Conditional(Backend, Protocol):
    """A filesystem that can write an object only if it is still at a given version, as a lease needs."""

    settings: Settings

    def swap(self, url: str, data: bytes, version: str | None) -> str:
        """Replace `version`, or create the object if that is None. Return the new version, or raise `ChangedError`."""

    def delete_version(self, url: str, version: str) -> None:
        """Remove an object if it is still at `version`."""
