"""Google Cloud Storage.

gcsfs supplies the credentials, the endpoint and the session. The calls are made here, because its own cannot shorten
their retries, have the server check an upload, upload from a stream atomically, or tell a short read from a whole one.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple
from urllib.parse import quote

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import TransportError

from dz.storage.backend import Buffer, ChangedError, Entry, RefusedError
from dz.storage.pieces import Piece, cut_pieces
from dz.storage.secrets import scrub
from dz.storage.transport import TRANSIENT_STATUSES, TransientError, Transport, at_once, range_header, read_range

_BATCH = 100  # The most calls that GCS takes in one request.
_UPLOAD_SECONDS = 600  # For one piece. aiohttp has no time limit of its own for a write that is stuck.
_LOG_IN = (
    "Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass "
    'storage_options={"token": ...}; on a cluster, every worker needs credentials too'
)


class _Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsBackend(Transport):
    def connect(self) -> None:
        own = {"loop": self.loop, "asynchronous": False, "use_listings_cache": False, "skip_instance_cache": True}
        self.fs = GCSFileSystem(**{**self.options, **own})

    def is_transient(self, error: Exception, failures: int) -> bool:
        # gcsfs raises `HttpError` here only when it fails to refresh a token.
        refresh = isinstance(error, TransportError) or (isinstance(error, HttpError) and failures < 3)
        return refresh or super().is_transient(error, failures)

    def describe(self, error: Exception, url: str) -> str:
        if isinstance(error, HttpError):
            return f"the credentials have expired or were revoked (401). {_LOG_IN}"
        return super().describe(error, url)

    def stat(self, url: str) -> Entry | None:
        if not _split(url)[1]:
            return None
        try:
            about = json.loads(self.run(url, self._call(url, "GET", self._address(url))).body)
        except FileNotFoundError:
            return None
        entry = Entry(url, int(about["size"]), about["generation"])
        # Some tools mark a folder with an empty object of the same name.
        if not entry.size and self.run(url, self._page(f"{url}/", maxResults="1")).get("items"):
            return None
        return entry

    def walk(self, url: str, depth: int | None) -> Iterator[Entry]:
        root = f"gs://{_split(url)[0]}/"
        for item in self._below(url) if depth is None else self.run(url, self._levels(url, depth)):
            if int(item["size"]) or not item["name"].endswith(("/", "_$folder$")):
                yield Entry(root + item["name"], int(item["size"]), item["generation"])

    async def get(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        # Accepting gzip gets the stored bytes of a compressed object, which its size and any range refer to.
        headers = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        query = {"alt": "media", "ifGenerationMatch": version}
        async with self._open("GET", self._address(url, "/download"), query, headers, auto_decompress=False) as reply:
            if reply.status in (200, 206):
                if version is not None and reply.headers.get("X-Goog-Generation", version) != version:
                    raise ChangedError
                return await read_range(reply, start, stop)
            body = await reply.read()
            if reply.status == 416:
                return b""
            raise self._failure(url, reply.status, body)

    def put(self, url: str, parts: Iterable[Buffer], sync: bool) -> None:
        session = None
        try:
            for piece in cut_pieces(parts):
                if piece.is_whole:
                    self.run(url, self.retrying(self._upload, url, piece, None))
                    return
                session = session or self.run(url, self._begin_upload(url))
                self.run(url, self.retrying(self._continue_upload, url, session, piece))
        except Exception:
            if session:
                with contextlib.suppress(OSError):
                    self.run(url, self._request(url, "DELETE", session, {}, {}))
            raise

    def swap(self, url: str, data: bytes, version: str | None) -> str:
        (piece,) = cut_pieces([data])
        return self.run(url, self.retrying(self._upload, url, piece, version or "0"))

    def delete_version(self, url: str, version: str | None) -> None:
        with contextlib.suppress(FileNotFoundError, ChangedError):
            self.run(url, self._call(url, "DELETE", self._address(url), ifGenerationMatch=version))

    def delete(self, urls: Sequence[str]) -> None:
        if len(urls) == 1:
            self.delete_version(urls[0], None)
        elif urls:
            batches = [urls[at : at + _BATCH] for at in range(0, len(urls), _BATCH)]
            self.run(urls[0], at_once(lambda batch: self.retrying(self._delete_batch, batch[0], batch), batches))

    def delete_tree(self, url: str) -> None:
        self.delete([f"gs://{_split(url)[0]}/{item['name']}" for item in self._below(url)])

    def _below(self, url: str) -> Iterator[Mapping[str, Any]]:
        page = {"nextPageToken": None}
        while "nextPageToken" in page:
            page = self.run(url, self._page(url.rstrip("/") + "/", pageToken=page["nextPageToken"]))
            yield from page.get("items") or ()

    async def _levels(self, url: str, depth: int) -> list[Mapping[str, Any]]:
        """Folder by folder, so that what lies deeper costs nothing."""
        items: list[Mapping[str, Any]] = []
        folders = [url.rstrip("/") + "/"]

        async def scan(folder: str) -> None:
            page: Any = {"nextPageToken": None}
            while "nextPageToken" in page:
                page = await self._page(folder, delimiter="/", pageToken=page["nextPageToken"])
                items.extend(page.get("items", ()))
                folders.extend(f"gs://{_split(url)[0]}/{prefix}" for prefix in page.get("prefixes", ()))

        for _ in range(depth):
            level, folders = folders, []
            await at_once(scan, level)
        return items

    async def _page(self, url: str, **query: str | None) -> Any:
        bucket, prefix = _split(url)
        fields = "items(name,size,generation),prefixes,nextPageToken"
        with _bucket_must_exist(url):
            reply = await self._call(url, "GET", self._address(f"gs://{bucket}"), prefix=prefix, fields=fields, **query)
        return json.loads(reply.body)

    async def _upload(self, url: str, piece: Piece, version: str | None) -> str:
        bucket, name = _split(url)
        query = {"uploadType": "media", "name": name, "ifGenerationMatch": version}
        headers = {"X-Goog-Hash": f"crc32c={piece.crc32c}"}
        with _bucket_must_exist(url):
            address = self._address(f"gs://{bucket}", "/upload")
            reply = await self._request(url, "POST", address, query, headers, piece.data)
        return await self._confirm(url, reply, piece)

    async def _begin_upload(self, url: str) -> str:
        bucket, name = _split(url)
        with _bucket_must_exist(url):
            address = self._address(f"gs://{bucket}", "/upload")
            reply = await self._call(url, "POST", address, uploadType="resumable", name=name)
        return reply.headers["Location"]

    async def _continue_upload(self, url: str, session: str, piece: Piece) -> None:
        """A second attempt sends the piece from its start: GCS ignores the bytes that it has already."""
        at, stop = piece.start, piece.start + len(piece.data)
        while True:
            headers = {"Content-Range": f"bytes {at}-{stop - 1}/{stop if piece.is_last else '*'}"}
            if piece.is_last:
                headers["X-Goog-Hash"] = f"crc32c={piece.crc32c}"
            try:
                reply = await self._request(url, "POST", session, {}, headers, piece.data[at - piece.start :])
            except FileNotFoundError:
                raise _lost_upload() from None
            if reply.status != 308:
                await self._confirm(url, reply, piece)
                return
            kept = int(reply.headers.get("Range", "bytes=0--1").split("-", 1)[1]) + 1
            if kept >= stop and not piece.is_last:
                return
            if not at < kept < stop:
                raise TransientError("an upload that made no progress")
            at = kept

    async def _confirm(self, url: str, reply: _Reply, piece: Piece) -> str:
        """GCS refuses an upload that does not match its checksum; this also holds for a server that does not."""
        about = json.loads(reply.body)
        if (int(about["size"]), about["crc32c"]) != (piece.start + len(piece.data), piece.crc32c):
            with contextlib.suppress(FileNotFoundError, ChangedError):
                await self._call(url, "DELETE", self._address(url), ifGenerationMatch=about["generation"])
            raise TransientError("an upload that was damaged on its way") if piece.is_whole else _lost_upload()
        return str(about["generation"])

    async def _delete_batch(self, url: str, urls: Sequence[str]) -> None:
        query = "".join(f"?{key}={quote(value)}" for key, value in self.fs._get_params({}).items())
        calls = [
            f"--dz\r\nContent-Type: application/http\r\nContent-ID: <{index}>\r\n\r\n"
            f"DELETE {_path(each)}{query} HTTP/1.1\r\nContent-Length: 0\r\n\r\n\r\n"
            for index, each in enumerate(urls)
        ]
        headers, body = {"Content-Type": "multipart/mixed; boundary=dz"}, "".join([*calls, "--dz--\r\n"]).encode()
        with _bucket_must_exist(url):
            reply = await self._request(url, "POST", self.fs.batch_url_base, {}, headers, memoryview(body))
        statuses = [int(status) for status in re.findall(rb"^HTTP/[\d.]+ (\d+)", reply.body, re.MULTILINE)]
        for status in statuses:
            if status not in (200, 204, 404):
                raise self._failure(url, status, b"")
        if len(statuses) != len(urls):
            raise TransientError("a reply that was cut short")

    def _address(self, url: str, service: str = "") -> str:
        return f"{self.fs.base.removesuffix('/storage/v1/')}{service}{_path(url)}"

    async def _call(self, url: str, method: str, address: str, **query: str | None) -> _Reply:
        return await self.retrying(self._request, url, method, address, query, {})

    async def _request(
        self,
        url: str,
        method: str,
        address: str,
        query: Mapping[str, str | None],
        headers: Mapping[str, str],
        body: memoryview | None = None,
    ) -> _Reply:
        if body is not None:
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(body)), **headers}
        data = _slices(body) if body else None
        async with (
            asyncio.timeout(_UPLOAD_SECONDS),
            self._open(method, address, query, headers, data=data, allow_redirects=False) as reply,
        ):
            content = await reply.read()
        if reply.status >= 300 and reply.status not in (308, 499):
            raise self._failure(url, reply.status, content)
        return _Reply(reply.status, reply.headers, content)

    @contextlib.asynccontextmanager
    async def _open(
        self, method: str, address: str, query: Mapping[str, str | None], headers: Mapping[str, str], **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self.session = self.session or await self.fs._set_session()
        signed = dict(headers)
        self.fs.credentials.apply(signed)
        options.update(params=self.fs._get_params(query), headers=signed, timeout=self.fs.requests_timeout)
        async with self.session.request(method, address, **options) as reply:
            yield reply

    def _failure(self, url: str, status: int, body: bytes) -> Exception:
        message = body.decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(message)["error"]["message"])
        message = scrub(message, "", self.options)[:300].strip().rstrip(".")
        said = f"{status}: {message}" if message else str(status)
        anonymous = self.fs.credentials.credentials is None
        if status in TRANSIENT_STATUSES or (status == 400 and "crc32c" in message.lower()):
            return TransientError(f"status {said}")
        if status == 404:
            return _no_bucket(url) if "bucket does not exist" in message else FileNotFoundError()
        if status == 410:
            return _lost_upload()
        if status == 412:
            return ChangedError()
        if status in (401, 403) and anonymous:
            return RefusedError(f"access without credentials was refused ({said}). Check permissions. {_LOG_IN}")
        if status == 401:
            return RefusedError(f"the credentials were not accepted ({said}). {_LOG_IN}")
        if status == 403:
            return RefusedError(
                f"permission was denied ({said}). Check which account the credentials belong to, and that it has "
                "roles/storage.objectViewer on the bucket to read, or roles/storage.objectUser to write"
            )
        if "requester pays" in message.lower():
            return RefusedError('the reader pays for this bucket. Pass storage_options={"requester_pays": "PROJECT"}')
        return RefusedError(f"GCS refused the request ({said})")


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.partition("://")[2].partition("/")
    return bucket, name


def _path(url: str) -> str:
    """That of an object, or for a bucket that of its listing."""
    bucket, name = _split(url)
    return f"/storage/v1/b/{quote(bucket, safe='')}/o" + (f"/{quote(name, safe='')}" if name else "")


async def _slices(body: memoryview) -> AsyncIterator[bytes]:
    """A little at a time, so that the event loop never holds a copy of it all."""
    for at in range(0, len(body), 1 << 19):
        yield bytes(body[at : at + (1 << 19)])


@contextlib.contextmanager
def _bucket_must_exist(url: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise _no_bucket(url) from None


def _no_bucket(url: str) -> RefusedError:
    return RefusedError(f'the bucket "{_split(url)[0]}" does not exist. Check its name, or create it first')


def _lost_upload() -> RefusedError:
    return RefusedError("the upload was damaged on its way, or GCS gave it up. Run again; finished work is kept")
