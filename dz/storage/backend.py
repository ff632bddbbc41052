"""What dz needs of a filesystem."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeAlias

from dz.errors import Hint
from dz.storage.secrets import public

Buffer: TypeAlias = bytes | bytearray | memoryview
# Flat byte buffers to fill, each with its offset in the file.
Targets: TypeAlias = Sequence[tuple[int, memoryview]]

ABSENT = "absent"  # The version that a conditional write names if the object must not exist yet.


class Entry(NamedTuple):
    """A file in a listing. `version` is its generation, its ETag or its time of change."""

    url: str
    size: int
    version: str

    def __repr__(self) -> str:
        return f"Entry({public(self.url)!r}, {self.size}, {self.version!r})"


@dataclass(frozen=True)
class Capabilities:
    """What a filesystem can do beyond reading and writing.

    Attributes
    ----------
    concurrency
        How many requests at once suit it. It is 1 where there is no latency to hide.
    pinned_reads
        A read itself proves which version it gave. Without this, the version is looked up after each read.
    conditional_puts
        A write can be made to depend on the version that it replaces, which a writer's lease needs.
    checksummed_uploads
        An upload that was damaged on its way is refused.
    """

    concurrency: int = 1
    pinned_reads: bool = False
    conditional_puts: bool = False
    checksummed_uploads: bool = False


class StorageFailedError(OSError):
    """An operation failed for good. The message holds no secret, and says what to check."""

    def __init__(self, message: str, *, hint: Hint | None = None) -> None:
        super().__init__(message)
        self.hint = hint


class ChangedError(OSError):
    """A request named a version of a file that is no longer there."""


class NoConditionsError(OSError):
    """The server refuses every write that depends on a version."""


class Backend(Protocol):
    """A filesystem. Its methods are thread-safe, and raise `OSError`: `FileNotFoundError` for what is absent."""

    @property
    def capabilities(self) -> Capabilities:
        """What this filesystem can do."""

    def stat(self, url: str) -> Entry | None:
        """The file of that name; None if there is none, or only a folder."""

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        """The files below a folder, down to `depth` levels, in any order; nothing if it does not exist."""

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        """A range, short only at the end of the file. A negative `start` counts from the end."""

    def read_into(self, url: str, targets: Targets, version: str | None) -> None:
        """Fill each buffer from its offset, or raise `EOFError`."""

    def put(self, url: str, buffers: Iterable[Buffer], sync: bool) -> None:
        """Write a whole file or, if anything fails, nothing. A buffer is used up before the next is asked for."""

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Give each file its second name. A target is replaced at once, and its source goes only after that."""

    def delete(self, urls: Sequence[str]) -> None:
        """Remove files; one that is absent is no error."""

    def delete_tree(self, url: str) -> None:
        """Remove a folder and all below it; one that is absent is no error."""
