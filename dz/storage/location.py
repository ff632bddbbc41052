"""A place that dz reads and writes: a store, a scratch folder, or an object in one."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from dz.errors import ArgumentError, StoreError, printable
from dz.storage.backend import Backend, Buffer, Entry
from dz.storage.local import LocalBackend

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_LOCAL = LocalBackend()


@dataclass(frozen=True)
class Location:
    """An absolute path or a URL, with the options that open it. It pickles, and `str` shows no secret.

    What is absent raises `FileNotFoundError`; any other failure is a `StoreError` that says what to check.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def of(path: PathLike, storage_options: StorageOptions = None) -> "Location":
        """From what a user passed."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"Expected a path or a URL, found {path!r}.")
        url = os.fspath(path).removeprefix("file://")
        if "://" in url:
            return Location(url.rstrip("/"), dict(storage_options or {}))
        return Location(os.path.abspath(os.path.expanduser(url)))

    def __truediv__(self, name: str) -> "Location":
        return Location(f"{self.url.rstrip('/')}/{name}", self.options)

    def __str__(self) -> str:
        return printable(self.public_url)

    @property
    def public_url(self) -> str:
        """The URL without any password or signature in it: the form that may be stored."""
        return self.url

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def backend(self) -> Backend:
        if self.is_local:
            return _LOCAL
        from dz.storage.remote import FsspecBackend

        return FsspecBackend(self.url, self.options)

    def stat(self) -> Entry | None:
        with self.failing("look up"):
            return self.backend.stat(self.url)

    def walk(self, depth: int | None = None) -> Iterator[Entry]:
        """The files below this folder, in any order. Each `url` starts with this one's."""
        with self.failing("list"):
            yield from self.backend.walk(self.url, depth)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """A range, short only at the end of the object. A negative `start` counts from the end."""
        with self.failing("read"):
            return self.backend.read(self.url, start, stop, None)

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Exactly these ranges, or `EOFError`."""
        with self.failing("read"):
            parts = self.backend.read_ranges(self.url, ranges, None)
        if any(len(part) != stop - start for part, (start, stop) in zip(parts, ranges, strict=True)):
            raise EOFError(str(self))
        return parts

    def put(self, data: Buffer | Iterable[Buffer], *, sync: bool = True) -> None:
        """Write the whole object or nothing. With `sync`, it survives a power cut once this returns."""
        with self.failing("write"):
            self.backend.put(self.url, [data] if isinstance(data, bytes | bytearray | memoryview) else data, sync)

    def delete(self, urls: Sequence[str] | None = None) -> None:
        """Remove this object, or the given ones below this folder."""
        with self.failing("delete"):
            self.backend.delete([self.url] if urls is None else urls)

    def delete_tree(self) -> None:
        with self.failing("delete"):
            self.backend.delete_tree(self.url)

    @contextlib.contextmanager
    def failing(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, FileNotFoundError | NotADirectoryError) and action == "read":
                raise FileNotFoundError(str(self)) from None
            raise StoreError(f"Cannot {action} {self}: {error.strerror or error}.") from error
