"""What the services share whose filesystems speak HTTP through aiohttp: an event loop, and ranges that are checked."""

import asyncio
import atexit
import contextlib
import os
import re
import selectors
import threading
from collections.abc import Coroutine, Mapping
from typing import Any, TypeVar

import aiohttp

from dz.storage.service import Service, ThrottledError, TransientError

Result = TypeVar("Result")

TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_CONTENT_RANGE = re.compile(r"bytes (\d+)-\d+/(\d+)")


class HttpService(Service):
    """A service whose filesystem runs on `loop`, which a forked child cannot disturb."""

    session: Any = None

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        # fsspec's own loop uses epoll, whose state in the kernel a forked child would change under its parent.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        try:
            super().__init__(url, options)
        except BaseException:
            self.loop.close()
            raise
        threading.Thread(target=self.loop.run_forever, name="dz-requests", daemon=True).start()
        atexit.register(self._at_exit, os.getpid())

    def is_transient(self, error: Exception, failures: int) -> bool:
        if isinstance(error, aiohttp.ClientConnectorCertificateError | aiohttp.InvalidURL | aiohttp.TooManyRedirects):
            return False
        return isinstance(error, aiohttp.ClientError) or super().is_transient(error, failures)

    def run(self, request: Coroutine[Any, Any, Result]) -> Result:
        """Wait for a request on the loop."""
        future = asyncio.run_coroutine_threadsafe(request, self.loop)
        try:
            return future.result()
        except KeyboardInterrupt:
            future.cancel()
            raise

    async def close(self) -> None:
        if self.session is not None:
            await self.session.close()

    def _at_exit(self, owner_pid: int) -> None:
        if os.getpid() == owner_pid:
            with contextlib.suppress(TimeoutError):
                asyncio.run_coroutine_threadsafe(self.close(), self.loop).result(1)
        else:
            # The connections are the parent's to close, so aiohttp has nothing to complain of.
            self.loop.set_exception_handler(lambda loop, context: None)
            if self.session is not None:
                self.session.detach()


def transient_failure(status: int, answer: str) -> TransientError:
    """The error for one of `TRANSIENT_STATUSES`."""
    return (ThrottledError if status in (429, 503) else TransientError)(f"status {answer}")


def range_header(start: int, stop: int | None) -> dict[str, str]:
    """The header that asks for a range; none for the whole object."""
    if start < 0:
        return {"Range": f"bytes={start}"}
    if stop is not None:
        return {"Range": f"bytes={start}-{stop - 1}"}
    return {"Range": f"bytes={start}-"} if start else {}


def object_size(headers: Mapping[str, str]) -> int | None:
    """The size of the whole object, if the reply to a read tells it."""
    if "Content-Range" in headers:
        found = _CONTENT_RANGE.fullmatch(headers["Content-Range"])
        return int(found[2]) if found else None
    size = headers.get("X-Goog-Stored-Content-Length") or headers.get("Content-Length")
    return None if size is None else int(size)


def checked_range(headers: Mapping[str, str], body: bytes, start: int, stop: int | None) -> bytes:
    """The range that was asked for, out of a reply that holds just that or the whole object."""
    if "Content-Range" not in headers:
        if object_size(headers) in (None, len(body)):
            return body[start:stop]
    elif found := _CONTENT_RANGE.fullmatch(headers["Content-Range"]):
        wanted = range(int(found[2]))[start:stop]
        if wanted and (int(found[1]), len(body)) == (wanted.start, len(wanted)):
            return body
    raise TransientError("a reply that was cut short, or held another range")


def quoted_etag(etag: str) -> str:
    """An ETag in the one form that stores keep. Listings and headers differ in whether they quote it."""
    return '"' + etag.strip('"') + '"'
