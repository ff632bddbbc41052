"""Google Cloud Storage, through gcsfs.

Most requests go by `GCSFileSystem.call`, because its other methods fall short: `cat_file` accepts a short reply, `info`
and `find` make a second request, `pipe_file` checks an upload only after it has replaced the old object, and `rm` takes
names for globs.
"""

import contextlib
import json
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

import aiohttp
from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import TransportError

from dz.storage.backend import Capabilities, ChangedError, Entry, StorageFailedError
from dz.storage.http import TRANSIENT_STATUSES, HttpService, checked_range, range_header
from dz.storage.secrets import scrub
from dz.storage.service import ListingPage, TransientError
from dz.storage.transfers import UploadSegment

_UPLOAD_SECONDS = 600  # For one segment. aiohttp has no time limit of its own for a write that is stuck.
_LOST_UPLOAD = "the upload was damaged on its way, or GCS gave it up. Run again; finished work is kept"
_REQUESTER_PAYS = 'storage_options={"requester_pays": "PROJECT"}'


class _NotLoggedInError(StorageFailedError):
    """GCS wants credentials, or other ones."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}. Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass "
            'storage_options={"token": ...}; on a cluster, every worker needs credentials too',
            hint={"storage_options": {"token": ...}},
        )


class _RefreshFailedError(_NotLoggedInError):
    """The credentials gave no new token: they were revoked, or what issues tokens is down for a moment."""


class _BypassError(Exception):
    """Carries a failure past gcsfs, whose own retries cannot be shortened, and which prints what it does not retry."""

    def __init__(self, error: Exception | None = None, status: int = 0, body: bytes = b"") -> None:
        self.error, self.status, self.body = error, status, body


async def _bypass_retries(request: Any, send: Callable[[Any], Awaitable[Any]]) -> Any:
    """An aiohttp middleware, through which gcsfs sees only the replies that succeeded."""
    try:
        reply = await send(request)
        body = await reply.read()
    except (aiohttp.ClientError, OSError) as error:
        raise _BypassError(error) from None
    is_read = request.method == "GET"
    if reply.status == 308 and not is_read:
        reply.status = 202  # GCS asks for the rest of an upload, which aiohttp would take for a redirect.
    if reply.status >= (400 if is_read else 300):
        raise _BypassError(status=reply.status, body=body)
    return reply


class GcsService(HttpService):
    """The buckets of GCS. The version of an object is its generation."""

    capabilities = Capabilities(concurrency=32, pinned_reads=True, conditional_puts=True, checksummed_uploads=True)
    deletes_per_request = 100

    def connect(self) -> None:
        session = dict(self.options.get("session_kwargs") or {})
        session.update(auto_decompress=False, middlewares=[_bypass_retries, *session.get("middlewares", ())])
        own = {"loop": self.loop, "asynchronous": False, "skip_instance_cache": True, "session_kwargs": session}
        filesystem = GCSFileSystem(**{**self.options, **own})
        if hasattr(self, "filesystem"):
            self.filesystem.credentials = filesystem.credentials  # Other threads are using its connections.
        else:
            self.filesystem = filesystem

    @property
    def session(self) -> Any:
        return self.filesystem.session

    def is_transient(self, error: Exception, failures: int) -> bool:
        if isinstance(error, _RefreshFailedError):
            return failures < 3
        return isinstance(error, TransportError) or super().is_transient(error, failures)

    def needs_reconnect(self, error: Exception) -> bool:
        return isinstance(error, _NotLoggedInError) and self.options.get("token") != "anon"

    def stat(self, url: str) -> Entry | None:
        bucket, name = _split(url)
        if not name:
            return None
        entry = _entry(bucket, json.loads(self._call(url, "GET", _object_path(url))[1]))
        # Some tools mark a folder with an empty object of the same name.
        is_folder = not entry.size and self.list_folder(url, None, None, maxResults=1).files
        return None if is_folder else entry

    def list_folder(self, url: str, depth: int | None, token: str | None, **query: Any) -> ListingPage:
        bucket, prefix = _split(url.rstrip("/") + "/")
        query.update(prefix=prefix, pageToken=token, fields="items(name,size,generation),prefixes,nextPageToken")
        if depth is not None:
            query["delimiter"] = "/"  # Folder by folder, so that what lies deeper costs nothing.
        page = json.loads(self._call(f"gs://{bucket}", "GET", _object_path(f"gs://{bucket}"), **query)[1])
        files = [_entry(bucket, item) for item in page.get("items", ())]
        return ListingPage(
            files, [f"gs://{bucket}/{name}" for name in page.get("prefixes", ())], page.get("nextPageToken")
        )

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        # Accepting gzip gets the stored bytes of a compressed object, which its size and any range refer to.
        wanted = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        path = f"/download{_object_path(url)}"
        try:
            headers, body = self._call(url, "GET", path, wanted, alt="media", ifGenerationMatch=version)
        except EOFError:
            return b""
        if version not in (None, headers.get("X-Goog-Generation", version)):
            raise ChangedError
        return checked_range(headers, body, start, stop)

    def put(self, url: str, segment: UploadSegment) -> None:
        self._upload(url, segment, None)

    def put_if(self, url: str, segment: UploadSegment, version: str | None) -> str:
        return self._upload(url, segment, version or "0")

    def begin_upload(self, url: str) -> str:
        return self._post_object(url, {}, uploadType="resumable")[0]["Location"]

    def continue_upload(self, url: str, upload: str, segment: UploadSegment) -> None:
        """A second attempt sends the segment from its start: GCS ignores the bytes that it has already."""
        start = segment.start
        while start < segment.stop:
            headers = {"Content-Range": f"bytes {start}-{segment.stop - 1}/{segment.stop if segment.is_last else '*'}"}
            if segment.is_last:
                headers["X-Goog-Hash"] = f"crc32c={segment.crc32c}"
            try:
                reply, body = self._call(url, "POST", upload, headers, segment.data[start - segment.start :])
            except FileNotFoundError:
                raise StorageFailedError(_LOST_UPLOAD) from None
            if segment.is_last and body.startswith(b"{"):
                self._confirm(url, segment, body)
                return
            received = int(reply.get("Range", "bytes=0--1").split("-", 1)[1]) + 1
            if received <= start or (segment.is_last and received >= segment.stop):
                raise TransientError("an upload that made no progress")
            start = received

    def cancel_upload(self, url: str, upload: str) -> None:
        self._call(url, "DELETE", upload)

    def copy(self, url: str, target: str) -> None:
        with self._calling_gcsfs(url):
            self.filesystem.cp_file(url, target)

    def delete_if(self, url: str, version: str) -> None:
        self._call(url, "DELETE", _object_path(url), ifGenerationMatch=version)

    def delete(self, url: str, *more_urls: str) -> None:
        if not more_urls:
            self._call(url, "DELETE", _object_path(url))
            return
        payer = self.filesystem.requester_pays
        query = "?" + urlencode({"userProject": self.filesystem.project if payer is True else payer}) if payer else ""
        calls = [
            f"--dz\r\nContent-Type: application/http\r\nContent-ID: <{index}>\r\n\r\n"
            f"DELETE {_object_path(each)}{query} HTTP/1.1\r\nContent-Length: 0\r\n\r\n\r\n"
            for index, each in enumerate([url, *more_urls])
        ]
        headers, batch = {"Content-Type": "multipart/mixed; boundary=dz"}, "".join([*calls, "--dz--\r\n"]).encode()
        body = self._call(f"gs://{_split(url)[0]}", "POST", "/batch/storage/v1", headers, memoryview(batch))[1]
        statuses = [int(status) for status in re.findall(rb"^HTTP/[\d.]+ (\d+)", body, re.MULTILINE)]
        for status in statuses:
            if status not in (200, 204, 404):
                raise self._failure(url, status, b"")
        if len(statuses) != len(calls):
            raise TransientError("a reply that was cut short")

    def _upload(self, url: str, segment: UploadSegment, generation: str | None) -> str:
        headers = {"X-Goog-Hash": f"crc32c={segment.crc32c}"}
        body = self._post_object(url, headers, segment.data, uploadType="media", ifGenerationMatch=generation)[1]
        return self._confirm(url, segment, body)

    def _confirm(self, url: str, last: UploadSegment, body: bytes) -> str:
        """The generation of an upload. GCS refuses a wrong checksum; this holds for a server that does not, too."""
        stored = json.loads(body)
        if (int(stored["size"]), stored["crc32c"]) != (last.stop, last.crc32c):
            with contextlib.suppress(FileNotFoundError, ChangedError):
                self.delete_if(url, stored["generation"])
            raise StorageFailedError(_LOST_UPLOAD) if last.start else TransientError("an upload that was damaged")
        return str(stored["generation"])

    def _post_object(
        self, url: str, headers: Mapping[str, str], data: memoryview | None = None, **query: Any
    ) -> tuple[Mapping[str, str], bytes]:
        bucket, name = _split(url)
        path = "/upload" + _object_path(f"gs://{bucket}")
        return self._call(f"gs://{bucket}", "POST", path, headers, data, name=name, **query)

    def _call(
        self,
        url: str,
        method: str,
        address: str,
        headers: Mapping[str, str] | None = None,
        data: memoryview | None = None,
        **query: Any,
    ) -> tuple[Mapping[str, str], bytes]:
        """The headers and body of one request about `url`, to a path on the endpoint or to a whole address."""
        if address.startswith("/"):
            address = self.filesystem.base.removesuffix("/storage/v1/") + address
        # gcsfs logs the address but not the query, and that of an upload is a secret.
        address, _, own_query = address.partition("?")
        query.update(parse_qsl(own_query))
        if data is not None:
            headers = {"Content-Type": "application/octet-stream", "Content-Length": str(len(data)), **(headers or {})}
            query.update(data=_stream(data) if data else None, timeout=_UPLOAD_SECONDS)
        with self._calling_gcsfs(url):
            reply: tuple[Mapping[str, str], bytes] = self.filesystem.call(method, address, headers=headers, **query)
        return reply

    @contextlib.contextmanager
    def _calling_gcsfs(self, url: str) -> Iterator[None]:
        """Refresh the token, here where that holds up no other request, and give failures their meaning."""
        try:
            self.filesystem.credentials.maybe_refresh()
            yield
        except HttpError:
            raise _RefreshFailedError("the credentials have expired or were revoked (401)") from None
        except _BypassError as bypass:
            raise bypass.error or self._failure(url, bypass.status, bypass.body) from None

    def _failure(self, url: str, status: int, body: bytes) -> Exception:
        message = body.decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(message)["error"]["message"])
        message = scrub(message, "", self.options)[:300].strip().rstrip(".")
        answer = f"{status}: {message}" if message else str(status)
        bucket, name = _split(url)
        if status in TRANSIENT_STATUSES or (status == 400 and "crc32c" in message.lower()):
            return TransientError(f"status {answer}")
        if status == 404 and (not name or "bucket does not exist" in message):
            return StorageFailedError(f'the bucket "{bucket}" does not exist. Check its name, or create it first')
        if status in (404, 410, 412, 416):
            return {404: FileNotFoundError(), 410: FileNotFoundError(), 412: ChangedError(), 416: EOFError()}[status]
        if status in (401, 403) and self.filesystem.credentials.credentials is None:
            return _NotLoggedInError(f"access without credentials was refused ({answer}). {self._why_anonymous()}")
        if status == 401:
            return _NotLoggedInError(f"the credentials were not accepted ({answer})")
        if status == 403:
            return StorageFailedError(
                f"permission was denied ({answer}). Check which account the credentials belong to, and that it has "
                "roles/storage.objectViewer on the bucket to read, or roles/storage.objectUser to write"
            )
        if "requester pays" in message.lower():
            hint = {"storage_options": {"requester_pays": "PROJECT"}}
            return StorageFailedError(f"the reader pays for this bucket. Pass {_REQUESTER_PAYS}", hint=hint)
        return StorageFailedError(f"GCS refused the request ({answer})")

    def _why_anonymous(self) -> str:
        if self.options.get("project") and self.options.get("token") is None:
            return (
                'gcsfs drops your credentials if "project" in storage_options is not their own project. Leave it out; '
                f"to name the project that pays, pass {_REQUESTER_PAYS}. Otherwise there are none"
            )
        return "Check permissions"


def _split(url: str) -> tuple[str, str]:
    bucket, _, name = url.removeprefix("gs://").partition("/")
    return bucket, name


def _object_path(url: str) -> str:
    """The path of an object in the JSON API; for a bucket, that of its listing."""
    bucket, name = _split(url)
    return f"/storage/v1/b/{quote(bucket, safe='')}/o" + (f"/{quote(name, safe='')}" if name else "")


def _entry(bucket: str, resource: Mapping[str, str]) -> Entry:
    return Entry(f"gs://{bucket}/{resource['name']}", int(resource["size"]), resource["generation"])


async def _stream(data: memoryview) -> AsyncIterator[bytes]:
    """A little at a time, so that the event loop never holds a copy of it all."""
    for start in range(0, len(data), 1 << 19):
        yield bytes(data[start : start + (1 << 19)])
