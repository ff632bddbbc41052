"""A folder of what was fetched, which the processes of one machine share.

An epoch reads everything once, so evicting the oldest entry would evict each just before its next use. A full cache
therefore keeps what it has of the stores in use, and gives up only the entries of others. Entries are renamed into
place under a lock, and whoever reads one checks it, so a kill or a power cut costs a fetch at worst.
"""

import contextlib
import fcntl
import os
import re
import shutil
import threading
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from dz.core.hashing import digest
from dz.errors import ArgumentError, printable, warn
from dz.storage import Buffer, Location, PathLike

_FOLDER = "dz-cache-1"
_OWNER = re.compile(r"[0-9a-f]{32}")
_ENTRY = re.compile(r"[0-9a-f]{32}\.(block|partial)")
_COUNT_BYTES = 8


class DiskCache:
    """`owners` are the keys of the stores and sources in use. Without a `limit`, a tenth of the disk is left free."""

    def __init__(self, folder: PathLike, limit: int | None, owners: Iterable[str]) -> None:
        location = Location.of(folder)
        if not location.is_local:
            raise ArgumentError(f"cache: expected a local folder, found {location}.")
        self.root, self.owners = os.path.join(location.url, _FOLDER), {digest(owner) for owner in owners}
        self.fault: OSError | None = None
        self._warned = False
        self._lock = threading.Lock()
        try:
            with self._locked() as ledger:
                self._others, used = self._survey(self.owners)
                disk = shutil.disk_usage(self.root)
                self.limit = used + max(0, disk.free - disk.total // 10) if limit is None else limit
                if used > self.limit:
                    used = self._evict([*self._survey(set())[0]], used, self.limit, last=self.owners)
                _write_count(ledger, used)
        except OSError as error:
            raise ArgumentError(
                f"cache: cannot use {location}: {error.strerror or error}. Pass a folder that can be written to."
            ) from None

    def section(self, owner: str) -> "CacheSection":
        return CacheSection(self, os.path.join(self.root, digest(owner)))

    def has_room(self, size: int) -> bool:
        if self.fault:
            return False
        try:
            with open(os.path.join(self.root, "ledger"), "rb", buffering=0) as ledger:
                return bool(self._others) or _read_count(ledger.fileno()) + size <= self.limit
        except OSError:
            return True

    def put(self, path: str, data: Buffer) -> None:
        """Add or replace an entry if there is room. A disk that fails ends the adding, not the epoch."""
        partial = path.removesuffix("block") + "partial"
        try:
            with self._locked() as ledger:
                used = _read_count(ledger) - _remove(path)
                used = self._evict(self._others, used, self.limit - len(data))
                fits = used + len(data) <= self.limit
                # Counted first, so that a kill leaves the count too high, which the next survey mends.
                _write_count(ledger, used + len(data) if fits else used)
                if fits:
                    os.makedirs(os.path.dirname(path), exist_ok=True)
                    with open(partial, "wb") as file:
                        file.write(data)
                    os.replace(partial, path)
        except OSError as error:
            self.fault = error
            with contextlib.suppress(OSError):
                os.unlink(partial)

    def warn_of_fault(self) -> None:
        """Warn of a fault once, in the caller's thread."""
        if self.fault and not self._warned:
            self._warned = True
            problem = self.fault.strerror or self.fault
            warn(f"The cache in {printable(self.root)} takes no more: {problem}. Free some space, or set cache_size.")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        """The file that counts the bytes in use, held against every other thread and process."""
        with self._lock:
            os.makedirs(self.root, exist_ok=True)
            ledger = os.open(os.path.join(self.root, "ledger"), os.O_RDWR | os.O_CREAT, 0o666)
            try:
                fcntl.flock(ledger, fcntl.LOCK_EX)
                yield ledger
            finally:
                # A child forked meanwhile shares the descriptor, so closing it would not be enough.
                fcntl.flock(ledger, fcntl.LOCK_UN)
                os.close(ledger)

    def _survey(self, spared: set[str]) -> tuple[list[str], int]:
        """The entries of owners that are not spared, newest first; and the size of all. Sweeps what a kill left."""
        found, used = [], 0
        for folder in list(os.scandir(self.root)):
            if not _OWNER.fullmatch(folder.name) or not folder.is_dir(follow_symlinks=False):
                continue
            for entry in list(os.scandir(folder)):
                if not (match := _ENTRY.fullmatch(entry.name)) or not entry.is_file(follow_symlinks=False):
                    continue
                if match[1] == "partial":
                    _remove(entry.path)
                    continue
                used += entry.stat().st_size
                if folder.name not in spared:
                    found.append((entry.stat().st_mtime_ns, entry.path))
        return [path for _, path in sorted(found, reverse=True)], used

    @staticmethod
    def _evict(paths: list[str], used: int, wanted: int, last: set[str] | None = None) -> int:
        """Remove entries from the end of `paths`, those of the owners `last` last, until `used` is as wanted."""
        if last:
            paths.sort(key=lambda path: os.path.basename(os.path.dirname(path)) not in last)
        while used > wanted and paths:
            used -= _remove(paths.pop())
        return used


class CacheSection(NamedTuple):
    """The entries of one owner."""

    cache: DiskCache
    folder: str

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes | None:
        """A range of an entry, unchecked; None if there is no such entry."""
        try:
            with open(self._path(key), "rb", buffering=0) as file:
                if stop is None:
                    return file.readall()
                return os.pread(file.fileno(), min(stop - start, os.fstat(file.fileno()).st_size), start)
        except OSError:
            return None

    def put(self, key: str, data: Buffer) -> None:
        self.cache.put(self._path(key), data)

    def has_room(self, size: int) -> bool:
        return self.cache.has_room(size)

    def _path(self, key: str) -> str:
        return os.path.join(self.folder, f"{digest(key)}.block")


def _remove(path: str) -> int:
    try:
        size = os.stat(path).st_size
        os.unlink(path)
    except FileNotFoundError:
        return 0
    return size


def _read_count(ledger: int) -> int:
    return int.from_bytes(os.pread(ledger, _COUNT_BYTES, 0), "little")


def _write_count(ledger: int, count: int) -> None:
    os.pwrite(ledger, max(0, count).to_bytes(_COUNT_BYTES, "little"), 0)
