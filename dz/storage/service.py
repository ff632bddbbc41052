"""The single requests that the remote backend makes of an fsspec filesystem.

`Service` makes them by the calls that every filesystem has. A service that can do more is a subclass, which states its
`capabilities`, overrides the requests that give them, and has a line in `remote.service_for`.
"""

import contextlib
import io
import posixpath
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dz.storage import urls
from dz.storage.backend import Capabilities, ChangedError, Entry, StorageFailedError
from dz.storage.transfers import UploadSegment

# Where filesystems put what tells one version of a file from the next: tags of its content first, then times.
_CONTENT_KEYS = ("generation", "ETag", "etag", "sha", "CRC")
_TIME_KEYS = ("mtime", "LastModified", "last_modified", "modify", "created")


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class ThrottledError(TransientError):
    """The server asks for fewer requests."""


class NotLoggedInError(StorageFailedError):
    """The service wants credentials, or other ones. They are looked for once more before this is final."""


class NoBucketError(StorageFailedError):
    """The bucket itself is missing, which must not pass for a missing object."""

    def __init__(self, bucket: str, noun: str = "bucket") -> None:
        super().__init__(f'the {noun} "{bucket}" does not exist. Check its name, or create it first')


class ListingPage(NamedTuple):
    """One reply of a listing: files (only the URL, where no more is known), folders to list, and how to go on."""

    files: Sequence[Entry | str]
    folders: Sequence[str] = ()
    next_token: str | None = None


class Service:
    """Any fsspec filesystem. Each request is one attempt, and can be repeated; its errors may quote a secret."""

    capabilities = Capabilities()
    deletes_per_request = 1
    may_ignore_conditions = False  # Whether other makers' servers speak its protocol, some without conditional puts.

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.url, self.options = url, options
        self.connect()

    def connect(self) -> None:
        """Open the filesystem, or open it again."""
        import fsspec

        self.filesystem = fsspec.url_to_fs(self.url, **self.options)[0]
        # Only the asynchronous filesystems are sure to gain from calls by several threads at once.
        if self.filesystem.async_impl:
            self.capabilities = Capabilities(concurrency=16)

    def is_transient(self, error: Exception, failures: int) -> bool:
        """Whether to repeat a request that has failed `failures` times, lastly with `error`."""
        return isinstance(error, TransientError | ConnectionError | TimeoutError)

    def needs_reconnect(self, error: Exception) -> bool:
        """Whether the request may succeed after `connect`."""
        return isinstance(error, NotLoggedInError)

    def stat(self, url: str) -> Entry | None:
        info = _info(self.filesystem, url)
        return None if info["type"] == "directory" else _entry(url, info)

    def list_folder(self, url: str, depth: int | None, token: str | None) -> ListingPage:
        """One page. A service gives the files down to `depth` levels itself, or gives the folders that hold them."""
        self.filesystem.invalidate_cache()
        path = _path(url)
        prefix = path.rstrip("/") + "/" if path else ""
        try:
            found = self.filesystem.find(path, maxdepth=depth, detail=True)
        except FileNotFoundError:
            return ListingPage([])
        names = [name for name in found if name.startswith(prefix)]
        return ListingPage([_entry(urls.join(url, name.removeprefix(prefix)), found[name]) for name in names])

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        """A range that is not empty, of `version` if one is given."""
        filesystem = self.filesystem  # The bytes and their version come from one, even if another thread reconnects.
        first = max(0, _info(filesystem, url)["size"] + start) if start < 0 else start
        data = bytes(filesystem.cat_file(_path(url), start=first, end=stop))
        if version is not None or stop is None or len(data) != stop - start:
            # Looked up after the read, so that a change during it is seen too.
            entry = _entry(url, _info(filesystem, url))
            if version not in (None, entry.version):
                raise ChangedError
            if len(data) != len(range(entry.size)[start:stop]):
                raise TransientError("a reply that was cut short")
        return data

    def put(self, url: str, segment: UploadSegment, replacing: str | None) -> str:
        """Write an object of one segment, and return its version.

        With `conditional_puts`, `replacing` may name the version that must be there, or `ABSENT`. Any other state of
        the object raises `ChangedError`.
        """
        return self._pipe(url, bytes(segment.data))

    def begin_upload(self, url: str, replacing: str | None) -> Any:
        """Begin an object of several segments, and return what the next two methods need to go on with it."""
        # In memory, because an fsspec file that is open for writing is committed even if its writer fails.
        return io.BytesIO()

    def continue_upload(self, url: str, upload: Any, segment: UploadSegment) -> None:
        """Add a segment. The object appears with the last."""
        upload.seek(segment.start)
        upload.write(segment.data)
        if segment.is_last:
            self._pipe(url, upload.getvalue())

    def cancel_upload(self, url: str, upload: Any) -> None:
        upload.close()

    def copy(self, url: str, target: str) -> None:
        """Copy an object within the service."""
        self._write(target, lambda path: self.filesystem.cp_file(_path(url), path))

    def delete(self, url: str, *more_urls: str) -> None:
        """Remove up to `deletes_per_request` objects."""
        self.filesystem.rm_file(_path(url))

    def delete_if(self, url: str, version: str) -> None:
        """For `conditional_puts`: remove `version` of an object, or raise `ChangedError`."""
        raise NotImplementedError

    def _pipe(self, url: str, data: bytes) -> str:
        self._write(url, lambda path: self.filesystem.pipe_file(path, data))
        entry = _entry(url, _info(self.filesystem, url))
        if entry.size != len(data):
            raise TransientError("an upload that was cut short")
        return entry.version

    def _write(self, url: str, write: Callable[[str], None]) -> None:
        """Folders are made only where they turn out to be needed: in a bucket that would cost requests."""
        path = _path(url)
        try:
            write(path)
        except FileNotFoundError:
            self.filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
            write(path)


class ArchiveService(Service):
    """The members of an archive. fsspec reads its directory once, so it is opened again wherever that may be stale."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        # Members share the archive's position, and only `zipfile` guards that itself.
        self.reading = contextlib.nullcontext() if url.startswith("zip://") else threading.Lock()

    def needs_reconnect(self, error: Exception) -> bool:
        return True

    def stat(self, url: str) -> Entry | None:
        self.connect()
        return super().stat(url)

    def list_folder(self, url: str, depth: int | None, token: str | None) -> ListingPage:
        self.connect()
        return super().list_folder(url, depth, token)

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        with self.reading:
            return super().read(url, start, stop, version)


def _path(url: str) -> str:
    """The name of `url` within its filesystem."""
    from fsspec.core import strip_protocol

    return str(strip_protocol(next(link for link in url.split("::") if "://" in link)))


def _info(filesystem: Any, url: str) -> Any:
    filesystem.invalidate_cache()
    return filesystem.info(_path(url))


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    version = next((info[key] for key in (*_CONTENT_KEYS, *_TIME_KEYS) if info.get(key)), "")
    # Some filesystems give a time as a datetime in one call and as a number in another.
    return Entry(url, int(info["size"]), str(version.timestamp() if hasattr(version, "timestamp") else version))
