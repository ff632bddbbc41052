"""A writer's claim on a store in a bucket: one small object that is rewritten for as long as its writer lives.

No two clocks are compared. A waiter takes over once the object's version has stood still for a whole lease by its own
clock. A holder trusts its claim for half a lease from when it began its last renewal. Every write names the version
that it replaces, so of two writers only one can succeed.
"""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from dz.errors import StoreError
from dz.storage.backend import ABSENT, ChangedError, NoConditionsError
from dz.storage.location import Location
from dz.storage.remote import RemoteBackend

LEASE_NAME = ".dz/lock"
_NO_SUCH_VERSION = '"0123456789abcdef0123456789abcdef"'


class _LeaseRecord(NamedTuple):
    """The lease's object as it was read: its version, who holds it, and for how long after each renewal."""

    version: str
    writer: str
    seconds: float


@contextlib.contextmanager
def renewed(lease: "Lease") -> Iterator["Lease"]:
    """Renew a lease that is held, in a thread, and release it when the block ends."""
    pid, done = os.getpid(), threading.Event()
    heartbeat = threading.Thread(target=lease.renew_until, args=(done,), name="dz-lease", daemon=True)
    try:
        heartbeat.start()
        yield lease
    finally:
        if os.getpid() == pid:
            done.set()
            lease.release()


class Lease:
    """One writer's side of the lease. It is a `Hold`."""

    def __init__(self, store: Location, backend: RemoteBackend) -> None:
        self.store, self.backend, self.url = store, backend, (store / LEASE_NAME).url
        self.writer, self.seconds = uuid.uuid4().hex, backend.settings.lease_seconds
        self.version: str | None = None  # None while the lease is not held.
        self.renewed = (0.0, 0.0)  # When the last renewal began, by the monotonic and the wall clock.
        self.writing = threading.Lock()

    def acquire(self, on_wait: Callable[[], None], is_needless: Callable[[], bool]) -> bool:
        """False if `is_needless()` once another writer has let go. It may raise `NoConditionsError`."""
        watched, since = None, 0.0
        held = self._write(ABSENT)
        while not held:
            asked = time.monotonic()
            claim = self._read()
            if claim is None:
                if is_needless():
                    return False
                held = self._write(ABSENT)
            elif claim.version == watched and asked - since >= claim.seconds:
                held = self._write(claim.version)
            else:
                if claim.version != watched:
                    watched, since = claim.version, time.monotonic()
                on_wait()
                time.sleep(min(1.0, self.seconds / 10))
        if self.backend.service.may_ignore_conditions:
            self._check_conditions_count()
        return True

    def _check_conditions_count(self) -> None:
        """Try the two writes that a second writer would make, and that a server must refuse."""
        for replacing in (ABSENT, _NO_SUCH_VERSION):
            with contextlib.suppress(ChangedError):
                self.backend.put_if(self.url, self._record(), replacing)
                self.backend.delete([self.url])
                raise NoConditionsError

    def renew_until(self, done: threading.Event) -> None:
        while not done.wait(self.seconds / 6):
            # A failure here is not yet a loss; `check` reports it if it lasts.
            with contextlib.suppress(OSError), self.writing:
                self._renew()

    def check(self) -> None:
        if not self._is_fresh():
            with self.writing, self.store.failing("renew the lock on"):
                if not self._is_fresh():
                    self._renew()
        if self.version is None:
            raise StoreError(
                f"Another writer took over {self.store}, or its lock was deleted, so this build stopped. "
                "Run it again: it waits for the other writer and keeps what is finished."
            )

    def release(self) -> None:
        # A lease that cannot be deleted lapses, and must not hide the build's own result.
        with contextlib.suppress(OSError), self.writing:
            if not self._is_fresh():
                self._renew()  # Some servers that honour conditional puts delete whatever version is there.
            version, self.version = self.version, None
            if version is not None:
                self.backend.delete_if(self.url, version)

    def _is_fresh(self) -> bool:
        # The monotonic clock stands still while a machine sleeps, and the wall clock can be set back.
        monotonic, wall = self.renewed
        return max(time.monotonic() - monotonic, time.time() - wall) < self.seconds / 2

    def _renew(self) -> None:
        if self.version is not None and not self._write(self.version):
            self.version = None

    def _record(self) -> bytes:
        # On S3 a version is a hash of the content, so every renewal must differ from the last.
        return json.dumps({"writer": self.writer, "seconds": self.seconds, "renewal": uuid.uuid4().hex}).encode()

    def _write(self, replacing: str) -> bool:
        began = time.monotonic(), time.time()
        try:
            self.version = self.backend.put_if(self.url, self._record(), replacing)
        except ChangedError:
            # After a lost reply, the write that is in the way is this writer's own, of an unknown age.
            claim = self._read()
            return claim is not None and claim.writer == self.writer and self._write(claim.version)
        self.renewed = began
        return True

    def _read(self) -> _LeaseRecord | None:
        while entry := self.backend.stat(self.url):
            try:
                record = json.loads(self.backend.read(self.url, 0, 1024, entry.version))
                return _LeaseRecord(entry.version, str(record["writer"]), float(record["seconds"]))
            except (ChangedError, FileNotFoundError):
                continue
            except (ValueError, KeyError, TypeError):
                return _LeaseRecord(entry.version, "", self.seconds)
        return None
