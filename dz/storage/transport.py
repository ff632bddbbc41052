"""What GCS and web servers share: an event loop for their requests, retries, and ranged reads that are checked."""

import abc
import asyncio
import atexit
import contextlib
import os
import re
import selectors
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import aiohttp

from dz.storage.backend import ChangedError, RefusedError
from dz.storage.secrets import scrub
from dz.storage.settings import split_options
from dz.storage.spans import Span, plan_spans

T = TypeVar("T")
R = TypeVar("R")

TRANSIENT_STATUSES = frozenset({408, 429, 500, 502, 503, 504})
_AT_ONCE = 16
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+)")


class TransientError(Exception):
    """A failure that another attempt may not meet."""


class Transport(abc.ABC):
    """Its callers' threads wait while one thread of its own makes their requests."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.settings, self.options = split_options(options)
        self.session: Any = None
        # Unlike epoll, poll keeps no state in the kernel that a forked child could change under its parent.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        try:
            self.connect()
        except BaseException:
            self.loop.close()
            raise
        threading.Thread(target=self.loop.run_forever, name="dz-requests", daemon=True).start()
        atexit.register(self._close, os.getpid())

    @abc.abstractmethod
    def connect(self) -> None:
        """Make the fsspec filesystem that supplies the session, and any credentials."""

    @abc.abstractmethod
    async def get(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        """One attempt at a range that is not empty."""

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        if stop is not None and stop <= start:
            return b""
        return self.run(url, self.retrying(self.get, url, start, stop, version))

    def read_into(self, url: str, targets: Sequence[tuple[int, memoryview]], version: str | None) -> None:
        async def fetch(span: Span) -> None:
            span.fill(await self.retrying(self.get, url, span.start, span.stop, version))

        self.run(url, at_once(fetch, plan_spans(targets)))

    def run(self, url: str, work: Coroutine[Any, Any, T]) -> T:
        """Wait for `work`. Other libraries' errors, which may quote a secret, are replaced."""
        future = asyncio.run_coroutine_threadsafe(work, self.loop)
        try:
            return future.result()
        except (RefusedError, ChangedError, FileNotFoundError, EOFError):
            raise
        except Exception as error:
            problem = self.describe(error, url)
        except BaseException:
            future.cancel()
            raise
        raise RefusedError(problem)

    def describe(self, error: Exception, url: str) -> str:
        text = str(error) if isinstance(error, TransientError) else f"{type(error).__name__}: {error}".rstrip(": ")
        return scrub(text, url, self.options)

    def is_transient(self, error: Exception, failures: int) -> bool:
        if isinstance(error, aiohttp.ClientConnectorCertificateError | aiohttp.InvalidURL | aiohttp.TooManyRedirects):
            return False
        return isinstance(error, TransientError | aiohttp.ClientError | ConnectionError | TimeoutError)

    async def retrying(self, attempt: Callable[..., Awaitable[T]], url: str, *args: Any) -> T:
        pauses, failures = self.settings.pauses(), 0
        while True:
            try:
                return await attempt(url, *args)
            except Exception as error:
                failures += 1
                if not self.is_transient(error, failures):
                    raise
                problem = self.describe(error, url)
            pause = next(pauses, None)
            if pause is None:
                raise RefusedError(
                    f"{failures} attempts failed, the last with: {problem}. Check the connection, and run again"
                )
            await asyncio.sleep(pause)

    def _close(self, pid: int) -> None:
        if self.session is None:
            return
        if os.getpid() != pid:
            # The connections are the parent's to close, so aiohttp has nothing to complain of.
            self.loop.set_exception_handler(lambda loop, context: None)
            self.session.detach()
            return
        with contextlib.suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(self.session.close(), self.loop).result(1)


async def at_once(work: Callable[[T], Awaitable[R]], items: Iterable[T]) -> list[R]:
    """Several at a time, results in order. Nothing is still running when an error comes out."""
    queue, results = list(enumerate(items))[::-1], {}

    async def drain() -> None:
        while queue:
            index, item = queue.pop()
            results[index] = await work(item)

    tasks = [asyncio.ensure_future(drain()) for _ in range(min(_AT_ONCE, len(queue)))]
    try:
        await asyncio.gather(*tasks)
    except BaseException:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        raise
    return [results[index] for index in range(len(results))]


def range_header(start: int, stop: int | None) -> dict[str, str]:
    if start < 0:
        return {"Range": f"bytes={start}"}
    return {"Range": f"bytes={start}-{'' if stop is None else stop - 1}"} if start or stop is not None else {}


def total_size(reply: Any) -> int | None:
    """The size of the whole object, if a reply to a read tells it."""
    if reply.status != 206:
        return None if reply.content_length is None else int(reply.content_length)
    found = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    return int(found[3]) if found else None


async def read_range(reply: Any, start: int, stop: int | None) -> bytes:
    """The body of a reply with status 200 or 206, checked against the range that was asked for."""
    data: bytes = await reply.read()
    if reply.status != 206:
        if len(data) != int(reply.headers.get("X-Goog-Stored-Content-Length", len(data))):
            raise TransientError("a reply that was cut short")
        return data[start:stop]
    found = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    wanted = range(int(found[3]))[start:stop] if found else None
    if not found or not wanted or (int(found[1]), len(data)) != (wanted.start, len(wanted)):
        raise TransientError("a reply that was cut short, or held another range")
    return data
