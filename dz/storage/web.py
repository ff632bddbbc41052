"""Files on a web server, read only.

A server that cannot serve ranges of a known version is read whole, once in each process, into a temporary file.
"""

import asyncio
import contextlib
import hashlib
import html
import os
import re
import tempfile
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from typing import Any
from urllib.parse import urljoin, urlsplit

import aiohttp
from fsspec.implementations.http import HTTPFileSystem

from dz.storage.backend import Buffer, ChangedError, Entry, RefusedError
from dz.storage.local import pread
from dz.storage.transport import (
    TRANSIENT_STATUSES,
    TransientError,
    Transport,
    at_once,
    range_header,
    read_range,
    total_size,
)

_LINK = re.compile(r"""<a\s[^>]*?href=["']([^"'?#]+)["']""", re.IGNORECASE)
_BY_CONTENT = "sha256:"
_COPIES = 16
_SMALL = 1 << 16
_DEEPEST = 32  # Only a server whose folders link in a circle gets this far.


class _Copy:
    """A whole file, on local disk until nothing refers to it."""

    def __init__(self) -> None:
        self.fd, path = tempfile.mkstemp(prefix="dz-download-")
        os.unlink(path)
        weakref.finalize(self, os.close, self.fd)
        self.size, self.version = 0, ""

    async def download(self, reply: Any) -> "_Copy":
        digest = hashlib.sha256()
        async for data in reply.content.iter_any():
            digest.update(data)
            try:
                with open(self.fd, "ab", closefd=False) as file:
                    self.size += file.write(data)
            except OSError as error:
                raise RefusedError(
                    f"the server does not serve ranges, and a whole copy cannot be kept in {tempfile.gettempdir()} "
                    f"({error.strerror}). Set TMPDIR to a folder with room"
                ) from None
        self.version = _version(reply) or _BY_CONTENT + digest.hexdigest()
        return self

    def read(self, start: int, stop: int | None) -> bytes:
        wanted = range(self.size)[start:stop]
        return pread(self.fd, wanted.start, wanted.stop)


class WebBackend(Transport):
    def connect(self) -> None:
        own = {"loop": self.loop, "asynchronous": True, "skip_instance_cache": True}
        self.fs = HTTPFileSystem(**{**self.options, **own})
        self.copies: dict[tuple[str, str], _Copy] = {}
        self.copying: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self.has_answered = False

    def is_transient(self, error: Exception, failures: int) -> bool:
        # A server that has never answered is more likely mistyped than busy.
        return (self.has_answered or failures < 3) and super().is_transient(error, failures)

    def stat(self, url: str) -> Entry | None:
        return self.run(url, self.retrying(self._stat, url))

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        """Follows the links of index pages."""
        folders = [url.rstrip("/") + "/"]
        for _ in range(_DEEPEST if depth is None else depth):
            pages = self.run(url, at_once(lambda folder: self.retrying(self._links, folder), folders))
            folders = [link for page in pages for link in page if link.endswith("/")]
            files = [link for page in pages for link in page if not link.endswith("/")]
            entries = self.run(url, at_once(lambda file: self.retrying(self._stat, file), files))
            yield from filter(None, entries)

    async def get(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        if copy := self.copies.get((url, version or "")):
            return copy.read(start, stop)
        if not (version or "").startswith(_BY_CONTENT):
            async with self._open(url, range_header(start, stop)) as reply:
                if reply.status == 416:
                    return b""
                if version is not None and _version(reply) != version:
                    raise ChangedError
                size = total_size(reply)
                all_wanted = not start and (stop is None or (size is not None and stop >= size))
                if reply.status == 206 or all_wanted or (size is not None and size <= _SMALL):
                    return await read_range(reply, start, stop)
                if version is None:
                    return (await _Copy().download(reply)).read(start, stop)
        async with self.copying.setdefault(url, asyncio.Lock()):
            copy = self.copies.get((url, version or "")) or await self._copy(url)
        if copy.version != version:
            raise ChangedError
        return copy.read(start, stop)

    def put(self, url: str, parts: Iterable[Buffer], sync: bool) -> None:
        raise _read_only()

    def delete(self, urls: Sequence[str]) -> None:
        raise _read_only()

    def delete_tree(self, url: str) -> None:
        raise _read_only()

    async def _stat(self, url: str) -> Entry | None:
        """By a GET, since a URL that is signed for GET refuses HEAD."""
        try:
            async with self._open(url, range_header(0, 1)) as reply:
                if reply.content_type == "text/html" and reply.url.path.endswith("/"):
                    return None
                size, version = total_size(reply), _version(reply)
                if size is not None and version is not None:
                    return Entry(url, size, version)
            copy = await self._copy(url)
        except FileNotFoundError:
            if "=" in url.partition("?")[2]:
                raise RefusedError("the server has no such file (404). Check the URL") from None
            return None
        return Entry(url, copy.size, copy.version)

    async def _copy(self, url: str) -> _Copy:
        async with self._open(url, {}) as reply:
            copy = await _Copy().download(reply)
        self.copies[url, copy.version] = copy
        if len(self.copies) > _COPIES:
            del self.copies[next(iter(self.copies))]
        return copy

    async def _links(self, folder: str) -> list[str]:
        try:
            async with self._open(folder, {}) as reply:
                page = await reply.text(errors="replace") if reply.content_type == "text/html" else ""
        except FileNotFoundError:
            return []
        here = urlsplit(folder)
        links = (urlsplit(urljoin(folder, html.unescape(link))) for link in _LINK.findall(page))
        inside = (link.path for link in links if link.hostname == here.hostname and link.path.startswith(here.path))
        names = {path.removeprefix(here.path) for path in inside}
        return [folder + name for name in sorted(names) if name and "/" not in name[:-1]]

    @contextlib.asynccontextmanager
    async def _open(self, url: str, headers: dict[str, str]) -> AsyncIterator[aiohttp.ClientResponse]:
        self.session = self.session or await self.fs.set_session()
        options = {**self.fs.kwargs}
        options["headers"] = {**options.get("headers", {}), "Accept-Encoding": "identity", **headers}
        if "timeout" not in self.fs.client_kwargs:
            options.setdefault("timeout", aiohttp.ClientTimeout(sock_connect=30, sock_read=60))
        async with self.session.get(self.fs.encode_url(url), **options) as reply:
            self.has_answered = True
            if reply.status in TRANSIENT_STATUSES:
                raise TransientError(f"status {reply.status}")
            if reply.status in (404, 410):
                raise FileNotFoundError
            if reply.status in (401, 403):
                raise RefusedError(
                    f"the server refused access ({reply.status}). Check the credentials in the URL or in "
                    "storage_options, and that a signed URL has not expired"
                )
            if reply.status != 200 and not (headers and reply.status in (206, 416)):
                raise RefusedError(f"the server answered with status {reply.status}. Check the URL")
            yield reply


def _version(reply: Any) -> str | None:
    """None unless the reply names both the version and the size of the bytes that it decodes to."""
    tag, size = reply.headers.get("ETag") or reply.headers.get("Last-Modified"), total_size(reply)
    plain = reply.headers.get("Content-Encoding", "identity") == "identity"
    return f"{tag} {size}" if tag and size is not None and plain and reply.status != 416 else None


def _read_only() -> RefusedError:
    return RefusedError("a web server can only be read. Write to a local path or a bucket")
