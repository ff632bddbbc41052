"""The backend of every URL: retries, requests at once, uploads in segments, and errors that hold no secret."""

import contextlib
import importlib.util
import itertools
import logging
import os
import pickle
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from dz.storage import urls
from dz.storage.backend import ABSENT, Buffer, ChangedError, Entry, NoConditionsError, StorageFailedError, Targets
from dz.storage.secrets import public, scrub
from dz.storage.service import ArchiveService, ListingPage, Service, ThrottledError, TransientError
from dz.storage.settings import split_options
from dz.storage.throttle import Throttle
from dz.storage.transfers import CoalescedRange, coalesce, segments_of

Item = TypeVar("Item")
Result = TypeVar("Result")

_log = logging.getLogger(__name__)

_REQUESTS_PER_CALL = 16  # Each holds a reply in memory.
_REQUESTS_PER_PROCESS = 100  # As many as aiohttp keeps connections.
_MAX_DEPTH = 32  # Of folders that are listed one by one. Only links that lead in a circle get this far.
_MAX_CONFLICTS = 16
_DELETED_AT_A_TIME = 32_000
_FORGIVEN_PER_ATTEMPT = 8  # Refusals of a busy server that cost no attempt, as long as other requests get through.


def service_for(url: str) -> type[Service]:
    """The one place that knows which services can do more than any filesystem. Each is imported when first used."""
    if url.startswith("gs://"):
        from dz.storage.gcs import GcsService

        return GcsService
    is_in_archive = bool(urls.split_archive(url)[1])
    if url.startswith(("s3://", "s3a://")) and not is_in_archive:
        _check_installed("s3fs", extra="s3")
        from dz.storage.s3 import S3Service

        return S3Service
    if url.startswith(("az://", "abfs://", "abfss://")) and not is_in_archive:
        _check_installed("adlfs", extra="azure")
        from dz.storage.azure import AzureService

        return AzureService
    if url.startswith(("http://", "https://")):
        from dz.storage.web import WebService

        return WebService
    return ArchiveService if is_in_archive else Service


def _check_installed(package: str, extra: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise StorageFailedError(
            f"that takes {package}, which the extra `{extra}` of dz installs. Run `pip install {package}`; on a "
            "cluster, every worker needs it too"
        )


class RemoteBackend:
    """A `Backend` on an fsspec filesystem, which it reaches through a `Service`."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self.settings, self.options = split_options(options)
        service, problem = service_for(url), None
        try:
            self.service = service(url, self.options)
        except Exception as error:
            problem = self._describe(error, url)
        if problem:
            raise StorageFailedError(
                f"its filesystem does not open ({problem}). Check the URL, the credentials and storage_options"
            )
        self.capabilities = self.service.capabilities
        self.throttle = Throttle(self.settings.retry_delay)
        self._connecting, self._connections = threading.Lock(), 1
        self.threads = ThreadPoolExecutor(_REQUESTS_PER_PROCESS, thread_name_prefix="dz-storage")
        _log.debug("Opened the filesystem of %s: %s", public(url), self.capabilities)

    def stat(self, url: str) -> Entry | None:
        try:
            return self._request(self.service.stat, url)
        except FileNotFoundError:
            return None

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        for entry in self._objects(url, depth):
            is_folder_marker = not entry.size and urls.split_archive(entry.url)[0].endswith(("/", "_$folder$"))
            if not is_folder_marker:
                yield entry

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        return self._request(self.service.read, url, start, stop, version)

    def read_into(self, url: str, targets: Targets, version: str | None) -> None:
        def fetch(wanted: CoalescedRange) -> None:
            wanted.fill(self.read(url, wanted.start, wanted.stop, version))

        self._concurrently(fetch, coalesce(targets))

    def put(self, url: str, buffers: Iterable[Buffer], sync: bool) -> None:
        self._upload(url, buffers, None)

    def put_fenced(self, url: str, buffers: Sequence[Buffer], check_fence: Callable[[], None]) -> None:
        """Write an object, but never over one that was written after `check_fence` began to raise.

        Creating an object replaces nothing. Otherwise the write names a version that was seen before the check passed.
        """
        with contextlib.suppress(NoConditionsError):
            if self.capabilities.conditional_puts:
                self._replace_seen_version(url, buffers, check_fence)
                return
        check_fence()
        self._upload(url, buffers, None)

    def _replace_seen_version(self, url: str, buffers: Sequence[Buffer], check_fence: Callable[[], None]) -> None:
        replacing = ABSENT
        for _ in range(_MAX_CONFLICTS):
            with contextlib.suppress(ChangedError):
                self._upload(url, buffers, replacing)
                return
            entry = self.stat(url)
            replacing = entry.version if entry else ABSENT
            check_fence()
        raise StorageFailedError("something else keeps writing to it. Stop that, and run again")

    def _upload(self, url: str, buffers: Iterable[Buffer], replacing: str | None) -> None:
        segments = segments_of(buffers)
        first = next(segments)
        if first.is_last:
            self._request(self.service.put, url, first, replacing)
            return
        upload = self._request(self.service.begin_upload, url, replacing)
        try:
            for segment in itertools.chain([first], segments):
                self._request(self.service.continue_upload, url, upload, segment)
        except Exception:
            with contextlib.suppress(Exception):
                self.service.cancel_upload(url, upload)
            raise

    def put_if(self, url: str, data: bytes, replacing: str) -> str:
        """Write a lease over that version or `ABSENT`, and return the new version, or raise `ChangedError`.

        It does not queue for the throttle, where the lease could lapse.
        """
        (segment,) = segments_of([data])
        return self._request(self.service.put, url, segment, replacing, is_urgent=True)

    def delete_if(self, url: str, version: str) -> None:
        """Remove an object if it is still at `version`."""
        with contextlib.suppress(FileNotFoundError, ChangedError):
            self._request(self.service.delete_if, url, version)

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        # A copy can be repeated after a lost reply, and a rename cannot.
        self._concurrently(lambda pair: self._request(self.service.copy, *pair), pairs)
        self.delete([source for source, _ in pairs])

    def delete(self, urls: Sequence[str]) -> None:
        def delete_batch(start: int) -> None:
            with contextlib.suppress(FileNotFoundError):
                self._request(self.service.delete, *urls[start : start + batch_size])

        batch_size = self.service.deletes_per_request
        self._concurrently(delete_batch, range(0, len(urls), batch_size))

    def delete_tree(self, url: str) -> None:
        remaining = (entry.url for entry in self._objects(url, None))  # The names are never held all at once.
        while some := list(itertools.islice(remaining, _DELETED_AT_A_TIME)):
            self.delete(some)

    def _objects(self, url: str, depth: int | None) -> Iterator[Entry]:
        """All that is below a folder, one level after another, and no more pages than the caller takes."""

        def list_page(request: tuple[str, str | None]) -> ListingPage:
            folder, token = request
            return self._request(self.service.list_folder, folder, depth, token)

        folders = [url]
        for _ in range(_MAX_DEPTH if depth is None else depth):
            requests: list[tuple[str, str | None]] = [(folder, None) for folder in folders]
            folders = []
            while requests:
                pages = self._concurrently(list_page, requests)
                files = [file for page in pages for file in page.files]
                yield from (file for file in files if isinstance(file, Entry))
                yield from filter(None, self._concurrently(self.stat, [url for url in files if isinstance(url, str)]))
                folders += [folder for page in pages for folder in page.folders]
                listed = zip(requests, pages, strict=True)
                requests = [(folder, page.next_token) for (folder, _), page in listed if page.next_token]

    def _request(self, request: Callable[..., Result], url: str, *arguments: Any, is_urgent: bool = False) -> Result:
        """Make a request of the service, again and again while its failures may pass."""
        failures = attempts = 0
        successes = self.throttle.successes
        refused_connection, has_reconnected = 0, False
        while True:
            began = time.monotonic() if is_urgent else self.throttle.wait()
            connection = self._connections
            try:
                if refused_connection:
                    has_reconnected = True
                    self._reconnect(refused_connection)
                result = request(url, *arguments)
            except Exception as caught:
                # What is raised outside this block does not carry the original, which may quote a secret.
                error = caught
            else:
                self.throttle.speed_up()
                return result
            refused_connection = connection if not has_reconnected and self.service.needs_reconnect(error) else 0
            if refused_connection:
                _log.debug("Connecting again for %s", public(url))
                continue
            failures += 1
            if not self.service.is_transient(error, failures):
                raise self._without_secrets(error, url)
            problem = self._describe(error, url)
            is_forgiven = False
            if isinstance(error, ThrottledError):
                self.throttle.slow_down(began)
                is_forgiven = failures > 1 and self.throttle.successes > successes
                successes = self.throttle.successes
            if not is_forgiven or failures > _FORGIVEN_PER_ATTEMPT * self.settings.retry_attempts:
                attempts += 1
            if attempts >= self.settings.retry_attempts:
                raise StorageFailedError(
                    f"{failures} attempts failed, the last with: {problem}. Check the connection, and run again"
                )
            pause = self.settings.pause(failures)
            _log.debug("Trying %s again in %.1f s, after %s", public(url), pause, problem)
            time.sleep(pause)

    def _reconnect(self, refused_connection: int) -> None:
        """Once for all the threads that were refused together."""
        with self._connecting:
            if self._connections == refused_connection:
                self.service.connect()
                self._connections += 1

    def _without_secrets(self, error: Exception, url: str) -> OSError:
        if isinstance(error, ChangedError | NoConditionsError):
            return type(error)()
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError()
        if isinstance(error, StorageFailedError):
            return StorageFailedError(str(error), hint=error.hint)
        advice = ". Check the credentials in storage_options" if isinstance(error, PermissionError) else ""
        return StorageFailedError(self._describe(error, url) + advice)

    def _describe(self, error: Exception, url: str) -> str:
        text = str(error) if isinstance(error, TransientError) else f"{type(error).__name__}: {error}"
        return scrub(text, url, self.options).rstrip(": .")

    def _concurrently(self, work: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
        """`work` on several items at a time. None begins after a failure, and none runs when that comes out."""
        thread_count = min(len(items), self.capabilities.concurrency, _REQUESTS_PER_CALL)
        if thread_count <= 1:
            return [work(item) for item in items]
        results: dict[int, Result] = {}
        queue, stopped = enumerate(items), threading.Event()

        def drain() -> None:
            try:
                for index, item in queue:
                    results[index] = work(item)
                    if stopped.is_set():
                        break
            finally:
                stopped.set()

        try:
            futures = [self.threads.submit(drain) for _ in range(thread_count)]
            wait(futures)
        finally:
            stopped.set()
        for future in futures:
            future.result()
        return [results[index] for index in range(len(items))]


_backends: dict[Hashable, RemoteBackend] = {}
_opening = threading.Lock()
# A forked child never uses its parent's connections, and keeps them so that no finaliser closes them.
_inherited: list[RemoteBackend] = []


def backend_for(url: str, options: Mapping[str, Any]) -> RemoteBackend:
    """The backend of a URL. A process has one for each filesystem and set of options."""
    from fsspec.config import conf

    protocol, _, rest = url.partition("://")
    if conf:
        options = {**conf.get(protocol, {}), **(conf.get("gcs", {}) if protocol == "gs" else {}), **options}
    # One connection to GCS serves every bucket. Other filesystems take their host, login or archive from the URL.
    archive = urls.split_archive(url)[1]
    origin = "" if protocol == "gs" else archive or rest.partition("/")[0]
    key = protocol, origin, *((name, _hashable(value)) for name, value in options.items())
    if backend := _backends.get(key):
        return backend
    with _opening:
        if key not in _backends:
            _backends[key] = RemoteBackend(url, options)
        return _backends[key]


def _hashable(value: object) -> Hashable:
    """An option by its content, since every task on a worker brings a copy of its own."""
    if value is None or isinstance(value, str | int | float):
        return value
    try:
        return pickle.dumps(value)
    except Exception:
        return id(value), repr(value)


def _forget_backends() -> None:
    global _opening
    _opening = threading.Lock()
    _inherited.extend(_backends.values())
    _backends.clear()


os.register_at_fork(after_in_child=_forget_backends)
