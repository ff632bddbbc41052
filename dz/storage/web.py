"""Files on a web server, read only, through the session of fsspec's HTTP filesystem.

Its own methods fall short: they log a URL with its secrets, take a whole file for the range that was asked for, and
take any failure of `info` for a missing file.
"""

import asyncio
import contextlib
import hashlib
import html
import os
import re
import tempfile
import weakref
from collections.abc import AsyncIterator
from typing import Any, NoReturn
from urllib.parse import urljoin, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from dz.storage.backend import Capabilities, ChangedError, Entry, StorageFailedError
from dz.storage.http import TRANSIENT_STATUSES, HttpService, checked_range, object_size, range_header, transient_failure
from dz.storage.local import pread
from dz.storage.service import ListingPage

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_BY_CONTENT = "sha256:"
_MAX_DOWNLOADS = 16
_SMALL_BYTES = 1 << 16


class _Download:
    """A whole file from a server that gives no ranges of a known version. It is on disk while anything refers to it."""

    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="dz-download-")
        os.unlink(path)
        weakref.finalize(self, os.close, self.descriptor)
        self.size, self.version = 0, ""

    async def receive(self, reply: Any) -> "_Download":
        digest = hashlib.sha256()
        async for data in reply.content.iter_any():
            digest.update(data)
            try:
                with open(self.descriptor, "ab", closefd=False) as file:
                    self.size += file.write(data)
            except OSError as error:
                raise StorageFailedError(
                    f"the server does not serve ranges, and a whole copy cannot be kept in {tempfile.gettempdir()} "
                    f"({error.strerror}). Set TMPDIR to a folder with room"
                ) from None
        self.version = _version(reply) or _BY_CONTENT + digest.hexdigest()
        return self

    def read(self, start: int, stop: int | None) -> bytes:
        wanted = range(self.size)[start:stop]
        return pread(self.descriptor, wanted.start, wanted.stop)


class WebService(HttpService):
    """One web server. The version of a file is its ETag or time of change with its size, or else its content's hash."""

    capabilities = Capabilities(concurrency=16, pinned_reads=True)

    def connect(self) -> None:
        own = {"loop": self.loop, "asynchronous": True, "skip_instance_cache": True}
        self.filesystem = HTTPFileSystem(**{**self.options, **own})
        self.downloads: dict[tuple[str, str | None], _Download] = {}  # By URL and version, oldest first.
        self.downloading: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self.has_answered = False

    def is_transient(self, error: Exception, failures: int) -> bool:
        # A server that has never answered is more likely mistyped than busy.
        return (self.has_answered or failures < 3) and super().is_transient(error, failures)

    def stat(self, url: str) -> Entry | None:
        try:
            return self.run(self._stat(url))
        except FileNotFoundError:
            if "=" in url.partition("?")[2]:
                raise StorageFailedError("the server has no such file (404). Check the URL") from None
            raise

    def list_folder(self, url: str, depth: int | None, token: str | None) -> ListingPage:
        """What the folder's index page links to."""
        folder = url.rstrip("/") + "/"
        here = urlsplit(folder)
        page = self.run(self._index_page(folder))
        links = (urlsplit(urljoin(folder, html.unescape(link))) for link in _LINK.findall(page))
        paths = {link.path for link in links if link.hostname == here.hostname and link.path.startswith(here.path)}
        names = sorted(path.removeprefix(here.path) for path in paths)
        files = [folder + name for name in names if re.fullmatch("[^/]+", name)]
        return ListingPage(files, [folder + name for name in names if re.fullmatch("[^/]+/", name)])

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        found = self.downloads.get((url, version)) or self.run(self._read(url, start, stop, version))
        return found.read(start, stop) if isinstance(found, _Download) else found

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise StorageFailedError("a web server can only be read. Write to a local path or a bucket")

    put = begin_upload = copy = delete = _refuse

    async def _stat(self, url: str) -> Entry | None:
        """By a GET, since a URL that is signed for GET refuses HEAD."""
        async with self._get(url, range_header(0, 1)) as reply:
            if reply.content_type == "text/html" and reply.url.path.endswith("/"):
                return None
            size, version = object_size(reply.headers), _version(reply)
            if size is not None and version is not None:
                return Entry(url, size, version)
        download = await self._download(url)
        return Entry(url, download.size, download.version)

    async def _read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes | _Download:
        if not (version or "").startswith(_BY_CONTENT):
            async with self._get(url, range_header(start, stop)) as reply:
                if reply.status == 416:
                    return b""
                if version not in (None, _version(reply)):
                    raise ChangedError
                size = object_size(reply.headers)
                is_cheap = size is not None and (size <= _SMALL_BYTES or len(range(size)[start:stop]) == size)
                if reply.status == 206 or (is_cheap and _is_plain(reply)):
                    return checked_range(reply.headers, await reply.read(), start, stop)
                if version is None:
                    return await _Download().receive(reply)
        async with self.downloading.setdefault(url, asyncio.Lock()):
            download = self.downloads.get((url, version)) or await self._download(url)
        if download.version != version:
            raise ChangedError
        return download

    async def _download(self, url: str) -> _Download:
        async with self._get(url, {}) as reply:
            download = await _Download().receive(reply)
        self.downloads[url, download.version] = download
        if len(self.downloads) > _MAX_DOWNLOADS:
            del self.downloads[next(iter(self.downloads))]
        return download

    async def _index_page(self, folder: str) -> str:
        with contextlib.suppress(FileNotFoundError):
            async with self._get(folder, {}) as reply:
                if reply.content_type == "text/html":
                    return str(await reply.text(errors="replace"))
        return ""

    @contextlib.asynccontextmanager
    async def _get(self, url: str, headers: dict[str, str]) -> AsyncIterator[Any]:
        self.session = await self.filesystem.set_session()
        options = dict(self.filesystem.kwargs)
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        if "timeout" not in self.filesystem.client_kwargs:
            options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=30, sock_read=60))
        async with self.session.get(self.filesystem.encode_url(url), **options) as reply:
            self.has_answered = True
            if reply.status in TRANSIENT_STATUSES:
                raise transient_failure(reply.status, str(reply.status))
            if reply.status in (404, 410):
                raise FileNotFoundError
            if reply.status in (401, 403):
                raise StorageFailedError(
                    f"the server refused access ({reply.status}). Check the credentials in the URL or in "
                    "storage_options, and that a signed URL has not expired"
                )
            is_partial = reply.status == 416 or (reply.status == 206 and "Content-Range" in reply.headers)
            if reply.status != 200 and not (headers and is_partial):
                raise StorageFailedError(f"the server answered with status {reply.status}. Check the URL")
            yield reply


def _is_plain(reply: Any) -> bool:
    """Whether the size in a reply's headers is that of the bytes that it decodes to."""
    return bool(reply.headers.get("Content-Encoding", "identity") == "identity")


def _version(reply: Any) -> str | None:
    """The version of the file in a reply, if that names both a tag and the file's size."""
    tag, size = reply.headers.get("ETag") or reply.headers.get("Last-Modified"), object_size(reply.headers)
    return f"{tag} {size}" if tag and size is not None and _is_plain(reply) and reply.status != 416 else None
