"""Any other fsspec filesystem, through the calls that all of them have."""

import contextlib
import io
import posixpath
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import fsspec

from dz.storage.backend import Buffer, ChangedError, Entry, RefusedError
from dz.storage.secrets import scrub
from dz.storage.settings import split_options
from dz.storage.spans import Span, plan_spans

T = TypeVar("T")

_VERSION_KEYS = (
    "generation",
    "ETag",
    "etag",
    "sha",
    "CRC",
    "mtime",
    "LastModified",
    "last_modified",
    "modify",
    "created",
)


class GenericBackend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.settings, self.options = split_options(options)
        self.fs = fsspec.url_to_fs(url, **self.options)[0]
        # Only the asynchronous filesystems are sure to take calls from several threads at once.
        self.threads = 16 if self.fs.async_impl else 1

    def stat(self, url: str) -> Entry | None:
        try:
            info = self._call(url, self._info)
        except FileNotFoundError:
            return None
        return None if info["type"] == "directory" else _entry(url, info)

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        def find(path: str) -> list[Entry]:
            self.fs.invalidate_cache()
            root = path.rstrip("/") + "/" if path else ""
            found = self.fs.find(path, maxdepth=depth, detail=True).items()
            files = ((name, info) for name, info in found if name.startswith(root) and not name.endswith("/"))
            head, chained, rest = url.partition("::") if "://" in url.partition("::")[0] else (url, "", "")
            return [_entry(f"{head}/{name[len(root) :]}{chained}{rest}", info) for name, info in files]

        with contextlib.suppress(FileNotFoundError):
            yield from self._call(url, find)

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        def attempt(path: str) -> bytes:
            wanted = range(self._info(path)["size"])[start:stop] if start < 0 else None
            first = start if wanted is None else wanted.start
            data = bytes(self.fs.cat_file(path, start=first, end=stop))
            if version is not None or stop is None or len(data) != stop - start:
                # Looked up after the read, so that a change during it is seen too.
                entry = _entry(url, self._info(path))
                if version not in (None, entry.version):
                    raise ChangedError
                if len(data) != len(range(entry.size)[start:stop]):
                    raise ConnectionError("a reply that was cut short")
            return data

        return b"" if stop is not None and stop <= start else self._call(url, attempt)

    def read_into(self, url: str, targets: Sequence[tuple[int, memoryview]], version: str | None) -> None:
        def fetch(span: Span) -> None:
            span.fill(self.read(url, span.start, span.stop, version))

        spans = plan_spans(targets)
        with ThreadPoolExecutor(self.threads) as pool:
            list((pool.map if min(self.threads, len(spans)) > 1 else map)(fetch, spans))

    def put(self, url: str, parts: Iterable[Buffer], sync: bool) -> None:
        """From memory, because a file that is open for writing is committed even if its writer fails."""
        joined = io.BytesIO()
        joined.writelines(parts)
        data = joined.getvalue()

        def attempt(path: str) -> None:
            try:
                self.fs.pipe_file(path, data)
            except FileNotFoundError:
                self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
                self.fs.pipe_file(path, data)
            if self._info(path)["size"] != len(data):
                raise ConnectionError("an upload that was cut short")

        self._call(url, attempt)

    def delete(self, urls: Sequence[str]) -> None:
        for url in urls:
            with contextlib.suppress(FileNotFoundError):
                self._call(url, self.fs.rm_file)

    def delete_tree(self, url: str) -> None:
        self.delete([entry.url for entry in self.walk(url, None)])

    def _info(self, path: str) -> Any:
        self.fs.invalidate_cache()
        return self.fs.info(path)

    def _call(self, url: str, work: Callable[[str], T]) -> T:
        """Call `work` on the path within the filesystem, with retries, and replace errors that may quote a secret."""
        named = next(link for link in url.split("::") if "://" in link)
        pauses = self.settings.pauses()
        while True:
            failure: OSError
            try:
                return work(self.fs._strip_protocol(named))
            except ChangedError:
                raise
            except FileNotFoundError:
                failure, pause = FileNotFoundError(), None
            except Exception as error:
                problem = scrub(f"{type(error).__name__}: {error}", url, self.options).rstrip(": .")
                advice = ". Check the credentials in storage_options" if isinstance(error, PermissionError) else ""
                failure = RefusedError(problem + advice)
                pause = next(pauses, None) if isinstance(error, ConnectionError | TimeoutError) else None
            if pause is None:
                raise failure
            time.sleep(pause)


def _entry(url: str, info: Mapping[str, Any]) -> Entry:
    version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
    # Some filesystems give a time as a datetime in one call and as a number in another.
    return Entry(url, int(info["size"]), str(version.timestamp() if hasattr(version, "timestamp") else version))
