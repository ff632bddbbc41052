"""Google Cloud Storage, through gcsfs.

gcsfs supplies the credentials, the endpoint and the session. The requests are made here, because its methods fall
short: `cat_file` accepts a short reply, `info` and `find` make a second request, `pipe_file` checks an upload only
after it has replaced the old object, `rm` takes names for globs, and their retries cannot be shortened.
"""

import asyncio
import contextlib
import json
import re
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple, NoReturn
from urllib.parse import quote, urlencode

from gcsfs.core import GCSFileSystem
from gcsfs.retry import HttpError
from google.auth.exceptions import TransportError

from dz.storage.backend import ABSENT, Capabilities, ChangedError, Entry, StorageFailedError
from dz.storage.http import TRANSIENT_STATUSES, HttpService, checked_range, range_header, transient_failure
from dz.storage.secrets import scrub
from dz.storage.service import ListingPage, NoBucketError, NotLoggedInError, TransientError
from dz.storage.transfers import UploadSegment

_UPLOAD_SECONDS = 600  # For one segment. aiohttp has no time limit of its own for a write that is stuck.
_LOST_UPLOAD = "the upload was damaged on its way, or GCS gave it up. Run again; finished work is kept"
_REQUESTER_PAYS = 'storage_options={"requester_pays": "PROJECT"}'


class _NoGoogleLoginError(NotLoggedInError):
    """GCS wants credentials, or other ones."""

    def __init__(self, problem: str) -> None:
        super().__init__(
            f"{problem}. Run `gcloud auth application-default login`, set GOOGLE_APPLICATION_CREDENTIALS, or pass "
            'storage_options={"token": ...}; on a cluster, every worker needs credentials too',
            hint={"storage_options": {"token": ...}},
        )


class _RefreshFailedError(_NoGoogleLoginError):
    """The credentials gave no new token: they were revoked, or what issues tokens is down for a moment."""


class _NotSentError(Exception):
    """Ends the one call of gcsfs, whose only purpose is to make it open its session."""


async def _send_nothing(request: Any, send: Any) -> NoReturn:
    raise _NotSentError


class _HttpResponse(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class GcsService(HttpService):
    """The buckets of GCS. The version of an object is its generation."""

    capabilities = Capabilities(concurrency=32, pinned_reads=True, conditional_puts=True, checksummed_uploads=True)
    deletes_per_request = 100

    def connect(self) -> None:
        session = dict(self.options.get("session_kwargs") or {})
        self.middlewares = session.get("middlewares", ())
        session.update(auto_decompress=False, middlewares=[_send_nothing])
        own = {"loop": self.loop, "asynchronous": False, "skip_instance_cache": True, "session_kwargs": session}
        filesystem = GCSFileSystem(**{**self.options, **own})
        if hasattr(self, "filesystem"):
            self.filesystem.credentials = filesystem.credentials  # Other threads are using its connections.
        else:
            self.filesystem = filesystem

    def is_transient(self, error: Exception, failures: int) -> bool:
        if isinstance(error, _RefreshFailedError):
            return failures < 3
        return isinstance(error, TransportError) or super().is_transient(error, failures)

    def needs_reconnect(self, error: Exception) -> bool:
        return super().needs_reconnect(error) and self.options.get("token") != "anon"

    def stat(self, url: str) -> Entry | None:
        bucket, name = _split(url)
        if not name:
            return None
        entry = _entry(bucket, json.loads(self._call(url, "GET", _object_path(url)).body))
        # Some tools mark a folder with an empty object of the same name.
        is_folder = not entry.size and self.list_folder(url, None, None, maxResults=1).files
        return None if is_folder else entry

    def list_folder(self, url: str, depth: int | None, token: str | None, **query: Any) -> ListingPage:
        bucket, prefix = _split(url.rstrip("/") + "/")
        query.update(prefix=prefix, pageToken=token, fields="items(name,size,generation),prefixes,nextPageToken")
        if depth is not None:
            query["delimiter"] = "/"  # Folder by folder, so that what lies deeper costs nothing.
        page = json.loads(self._call(f"gs://{bucket}", "GET", _object_path(f"gs://{bucket}"), **query).body)
        files = [_entry(bucket, item) for item in page.get("items", ())]
        return ListingPage(
            files, [f"gs://{bucket}/{name}" for name in page.get("prefixes", ())], page.get("nextPageToken")
        )

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        # Accepting gzip gets the stored bytes of a compressed object, which its size and any range refer to.
        wanted = {"Accept-Encoding": "gzip", **range_header(start, stop)}
        path = f"/download{_object_path(url)}"
        try:
            _, headers, body = self._call(url, "GET", path, wanted, alt="media", ifGenerationMatch=version)
        except EOFError:
            return b""
        if version not in (None, headers.get("X-Goog-Generation", version)):
            raise ChangedError
        return checked_range(headers, body, start, stop)

    def put(self, url: str, segment: UploadSegment, replacing: str | None) -> str:
        headers = {"X-Goog-Hash": f"crc32c={segment.crc32c}"}
        return self._confirm(url, segment, self._post_object(url, "media", replacing, headers, segment.data).body)

    def begin_upload(self, url: str, replacing: str | None) -> str:
        return self._post_object(url, "resumable", replacing, {}).headers["Location"]

    def continue_upload(self, url: str, upload: str, segment: UploadSegment) -> None:
        """A second attempt sends the segment from its start: GCS ignores the bytes that it has already."""
        start = segment.start
        while start < segment.stop:
            headers = {"Content-Range": f"bytes {start}-{segment.stop - 1}/{segment.stop if segment.is_last else '*'}"}
            if segment.is_last:
                headers["X-Goog-Hash"] = f"crc32c={segment.crc32c}"
            try:
                reply = self._call(url, "POST", upload, headers, segment.data[start - segment.start :])
            except FileNotFoundError:
                raise StorageFailedError(_LOST_UPLOAD) from None
            if reply.status != 308:
                self._confirm(url, segment, reply.body)
                return
            received = int(reply.headers.get("Range", "bytes=0--1").split("-", 1)[1]) + 1
            if received <= start or (segment.is_last and received >= segment.stop):
                raise TransientError("an upload that made no progress")
            start = received

    def cancel_upload(self, url: str, upload: str) -> None:
        self._call(url, "DELETE", upload)

    def copy(self, url: str, target: str) -> None:
        path = f"{_object_path(url)}/rewriteTo{_object_path(target).removeprefix('/storage/v1')}"
        progress: dict[str, Any] = {}
        while not progress.get("done"):
            progress = json.loads(self._call(url, "POST", path, rewriteToken=progress.get("rewriteToken")).body)

    def delete_if(self, url: str, version: str) -> None:
        self._call(url, "DELETE", _object_path(url), ifGenerationMatch=version)

    def delete(self, url: str, *more_urls: str) -> None:
        if not more_urls:
            self._call(url, "DELETE", _object_path(url))
            return
        query = "?" + urlencode({"userProject": self._payer}) if self._payer else ""
        calls = [
            f"--dz\r\nContent-Type: application/http\r\nContent-ID: <{index}>\r\n\r\n"
            f"DELETE {_object_path(each)}{query} HTTP/1.1\r\nContent-Length: 0\r\n\r\n\r\n"
            for index, each in enumerate([url, *more_urls])
        ]
        headers, batch = {"Content-Type": "multipart/mixed; boundary=dz"}, "".join([*calls, "--dz--\r\n"]).encode()
        body = self._call(f"gs://{_split(url)[0]}", "POST", "/batch/storage/v1", headers, memoryview(batch)).body
        statuses = [int(status) for status in re.findall(rb"^HTTP/[\d.]+ (\d+)", body, re.MULTILINE)]
        for status in statuses:
            if status not in (200, 204, 404):
                raise self._failure(url, status, b"")
        if len(statuses) != len(calls):
            raise TransientError("a reply that was cut short")

    @property
    def _payer(self) -> str | None:
        """The project that pays, in a bucket whose readers do."""
        payer = self.filesystem.requester_pays
        return (self.filesystem.project if payer is True else payer) or None

    def _confirm(self, url: str, last: UploadSegment, body: bytes) -> str:
        """The generation of an upload. GCS refuses a wrong checksum; this holds for a server that does not, too."""
        stored = json.loads(body)
        if (int(stored["size"]), stored["crc32c"]) != (last.stop, last.crc32c):
            with contextlib.suppress(FileNotFoundError, ChangedError):
                self.delete_if(url, stored["generation"])
            raise StorageFailedError(_LOST_UPLOAD) if last.start else TransientError("an upload that was damaged")
        return str(stored["generation"])

    def _post_object(
        self, url: str, kind: str, replacing: str | None, headers: Mapping[str, str], data: memoryview | None = None
    ) -> _HttpResponse:
        bucket, name = _split(url)
        query = {"name": name, "uploadType": kind, "ifGenerationMatch": "0" if replacing == ABSENT else replacing}
        return self._call(f"gs://{bucket}", "POST", "/upload" + _object_path(f"gs://{bucket}"), headers, data, **query)

    def _call(
        self,
        url: str,
        method: str,
        address: str,
        headers: Mapping[str, str] | None = None,
        data: memoryview | None = None,
        **query: Any,
    ) -> _HttpResponse:
        """One request about `url`, to a path on the endpoint or to a whole address."""
        if address.startswith("/"):
            address = self.filesystem.base.removesuffix("/storage/v1/") + address
        query = {name: value for name, value in {**query, "userProject": self._payer}.items() if value is not None}
        signed = dict(headers or {})
        try:
            # This may refresh the token, here where that holds up no other request.
            self.filesystem.credentials.apply(signed)
        except HttpError:
            raise _RefreshFailedError("the credentials have expired or were revoked (401)") from None
        if self.session is None:
            with contextlib.suppress(_NotSentError):
                self.filesystem.call("GET", "")
            self.session = self.filesystem.session
        if data is None:
            reply = self.run(self._send(method, address, params=query, headers=signed))
        else:
            signed = {"Content-Type": "application/octet-stream", "Content-Length": str(len(data)), **signed}
            sending = self._send(method, address, params=query, headers=signed, data=_stream(data) if data else None)
            reply = self.run(asyncio.wait_for(sending, _UPLOAD_SECONDS))
        # With 308 GCS asks for the rest of an upload, and with 499 it confirms that one is cancelled.
        if reply.status >= 300 and reply.status not in (308, 499):
            raise self._failure(url, reply.status, reply.body)
        return reply

    async def _send(self, method: str, address: str, **options: Any) -> _HttpResponse:
        options.update(
            timeout=self.filesystem.requests_timeout, middlewares=self.middlewares, allow_redirects=method == "GET"
        )
        async with self.session.request(method, address, **options) as reply:
            return _HttpResponse(reply.status, reply.headers, await reply.read())

    def _failure(self, url: str, status: int, body: bytes) -> Exception:
        message = body.decode(errors="replace")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            message = str(json.loads(message)["error"]["message"])
        message = scrub(message, "", self.options)[:300].strip().rstrip(".")
        answer = f"{status}: {message}" if message else str(status)
        bucket, name = _split(url)
        if status in TRANSIENT_STATUSES or (status == 400 and "crc32c" in message.lower()):
            return transient_failure(status, answer)
        if status == 404 and (not name or "bucket does not exist" in message):
            return NoBucketError(bucket)
        if status in (404, 410, 412, 416):
            return {404: FileNotFoundError(), 410: FileNotFoundError(), 412: ChangedError(), 416: EOFError()}[status]
        if status in (401, 403) and self.filesystem.credentials.credentials is None:
            return _NoGoogleLoginError(f"access without credentials was refused ({answer}). {self._why_anonymous()}")
        if status == 401:
            return _NoGoogleLoginError(f"the credentials were not accepted ({answer})")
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
