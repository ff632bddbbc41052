"""A place that dz reads and writes: a store, a scratch folder, or an object in one."""

import contextlib
import errno
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dz.errors import ArgumentError, StoreError, printable
from dz.storage import urls
from dz.storage.backend import Backend, Buffer, Capabilities, ChangedError, Entry, Targets
from dz.storage.local import LocalBackend
from dz.storage.remote import RemoteBackend, backend_for
from dz.storage.secrets import public

PathLike: TypeAlias = str | os.PathLike[str]
StorageOptions: TypeAlias = Mapping[str, Any] | None

_LOCAL = LocalBackend()
_SCHEME = re.compile(r"^[a-zA-Z][\w+.-]*(://|::)")
_ALIASES = {"file://": "", "local://": "", "gcs://": "gs://"}
_RESUME = ", then run the same build again: it resumes, and keeps the finished shards"
_ADVICE: dict[int | None, str] = {
    errno.ENOSPC: f". The disk is full. Free some space{_RESUME}",
    errno.EDQUOT: f". Your share of the disk is full. Free some space{_RESUME}",
    errno.EFBIG: f". The disk is full, or limits a file's size. Free some space or lift the limit{_RESUME}",
    errno.EACCES: ". Check its owner and permissions, and those of the folders above it",
    errno.EROFS: ". Choose a path on a disk that can be written",
    errno.EMFILE: ". Raise the limit with `ulimit -n`",
}


@dataclass(frozen=True)
class Location:
    """An absolute path or a URL, with the options that open it. It pickles, and `str` shows no secret.

    What is absent raises `FileNotFoundError`; any other failure is a `StoreError` that says what to check.
    """

    url: str
    options: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)

    @staticmethod
    def of(path: PathLike, storage_options: StorageOptions = None) -> "Location":
        """The location of a path or URL that a user passed, in its one spelling."""
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"Expected a path or a URL, found {path!r}.")
        url = os.fsdecode(path)
        if "\0" in url:
            raise ArgumentError(f"The path {printable(public(url))} holds a NUL character, which no path can.")
        if "://" in url:
            url = _SCHEME.sub(lambda found: _ALIASES.get(found[0].lower(), found[0].lower()), url)
        if "://" not in url or not _SCHEME.match(url):
            return Location(os.path.abspath(os.path.expanduser(url)))
        if not isinstance(storage_options, Mapping | None):
            raise ArgumentError(f"storage_options: expected a dict, found a {type(storage_options).__name__}.")
        rest = url.partition("://")[2]
        if not rest.strip("/"):
            raise ArgumentError(f"The URL {printable(url)} names no bucket, host or path.")
        ends_in_query = "=" in rest.partition("?")[2]
        return Location(url if ends_in_query else url.rstrip("/"), dict(storage_options or {}))

    def __truediv__(self, name: str) -> "Location":
        return Location(urls.join(self.url, name), self.options)

    def __repr__(self) -> str:
        return f"Location({self.public_url!r})"

    def __str__(self) -> str:
        return printable(self.public_url)

    @property
    def public_url(self) -> str:
        """The URL without any password or signature in it: the form that may be stored."""
        return public(self.url)

    @property
    def path(self) -> str:
        """The URL without the archive that holds it: `zip://d/*.csv` for `zip://d/*.csv::all.zip`."""
        return urls.split_archive(self.url)[0]

    def with_path(self, path: str) -> "Location":
        """Another path with the same options, and in the same archive if there is one."""
        archive = urls.split_archive(self.url)[1]
        is_root = archive and path.endswith(":/")
        return Location(f"{path}/{archive}" if is_root else path + archive, self.options)

    def name_of(self, url: str) -> str:
        """The name below this folder of a file that `walk` gave."""
        folder = urls.split_archive(urls.join(self.url, ""))[0]
        return urls.split_archive(url)[0][len(folder) :]

    @property
    def is_local(self) -> bool:
        return self.url.startswith("/") or "://" not in self.url

    @property
    def backend(self) -> Backend:
        if self.is_local:
            return _LOCAL
        return backend_for(self.url, self.options)

    @property
    def capabilities(self) -> Capabilities:
        """What the filesystem can do. Asking makes no request."""
        with self.failing("open"):
            return self.backend.capabilities

    @property
    def concurrency(self) -> int:
        """How many requests at once suit the filesystem; 1 where there is no latency to hide."""
        return self.capabilities.concurrency

    def stat(self) -> Entry | None:
        """The file here; None if there is none, or only a folder."""
        with self.failing("look up"):
            return self.backend.stat(self.url)

    def walk(self, depth: int | None = None) -> Iterator[Entry]:
        """The files below this folder, in any order. `name_of` gives their names."""
        with self.failing("list"):
            yield from self.backend.walk(self.url, depth)

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """A range, short only at the end of the object. A negative `start` counts from the end."""
        try:
            return self.backend.read(self.url, start, stop, None)
        except OSError as error:
            raise self._failure("read", error) from None

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[memoryview]:
        """Exactly these ranges, or `EOFError`; in a bucket, by few requests made at once."""
        targets = [(start, np.empty(stop - start, np.uint8).data) for start, stop in ranges]
        self.read_into(targets)
        return [buffer for _, buffer in targets]

    def read_into(self, targets: Targets) -> None:
        """Fill each flat byte buffer from its offset, or raise `EOFError`."""
        try:
            self.backend.read_into(self.url, targets, None)
        except OSError as error:
            raise self._failure("read", error) from None

    def put(
        self, data: Buffer | Iterable[Buffer], *, sync: bool = True, check_fence: Callable[[], None] | None = None
    ) -> None:
        """Write the whole object or nothing. With `sync`, it survives a power cut once this returns.

        What the iterator `data` raises comes out as it is. `check_fence` is a `Fence.check`; with it, all of the
        buffers must stay valid until this returns.
        """
        raised: list[OSError] = []

        def buffers() -> Iterator[Buffer]:
            try:
                yield from [data] if isinstance(data, bytes | bytearray | memoryview) else data
            except OSError as error:
                raised.append(error)
                raise
            if check_fence and self.is_local:
                # The partial file exists by now, so a later build deletes it before it can take the object's name.
                check_fence()

        try:
            backend = self.backend
            if check_fence and isinstance(backend, RemoteBackend):
                backend.put_fenced(self.url, list(buffers()), check_fence)
            else:
                backend.put(self.url, buffers(), sync)
        except OSError as error:
            if error in raised:
                raise
            raise self._failure("write", error) from None

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        """Move objects below this folder, each from the first URL of a pair to the second.

        Each target is replaced at once. After a failure a source may still be there beside its target.
        """
        with self.failing("move files in"):
            self.backend.move(pairs)

    def delete(self, urls: Sequence[str] | None = None) -> None:
        """Remove this object, or the given ones below this folder."""
        with self.failing("delete"):
            self.backend.delete([self.url] if urls is None else urls)

    def delete_tree(self) -> None:
        """Remove this folder and all below it."""
        with self.failing("delete"):
            self.backend.delete_tree(self.url)

    @contextlib.contextmanager
    def failing(self, action: str) -> Iterator[None]:
        """Turn a backend's errors into those that this class promises."""
        try:
            yield
        except OSError as error:
            raise self._failure(action, error) from None

    def _failure(self, action: str, error: OSError) -> Exception:
        if action == "read" and isinstance(error, FileNotFoundError | NotADirectoryError):
            return FileNotFoundError(str(self))
        return StoreError(f"Cannot {action} {self}: {explain(error)}.", hint=getattr(error, "hint", None))


def explain(error: OSError) -> str:
    """What went wrong and what to do about it, as the end of a sentence."""
    if isinstance(error, ChangedError):
        return "it changed while it was being read. Run again once nothing writes to it"
    return printable(error.strerror or str(error) or type(error).__name__) + _ADVICE.get(error.errno, "")
