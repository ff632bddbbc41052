"""Local disk, by plain system calls: they release the GIL, and `put` has to sync, which fsspec does not."""

import contextlib
import errno
import fcntl
import os
import shutil
import stat
import uuid
from collections.abc import Iterable, Iterator, Sequence

from dz.storage.backend import Buffer, Capabilities, ChangedError, Entry, StorageFailedError, Targets

PARTIAL = ".dz-partial"
_MAX_BUFFERS = 1024  # IOV_MAX on Linux and macOS.
_MAX_READ_BYTES = 1 << 30  # Of one system call. macOS refuses 2 GiB, where Linux gives less than was asked for.
# How SMB, FUSE and WSL mounts say that they do not open or sync a folder. A failing disk says EIO.
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}


class LocalBackend:
    """A `Backend` on local paths. The version of a file is its time of change."""

    capabilities = Capabilities()

    def stat(self, url: str) -> Entry | None:
        try:
            status = os.stat(url)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise StorageFailedError("it is a pipe or a device, which cannot be read twice. Save it to a file first")
        return Entry(url, status.st_size, str(status.st_mtime_ns))

    def walk(self, url: str, depth: int | None, above: tuple[str, ...] = ()) -> Iterator[Entry]:
        """`above` has the real paths of the folders that led here, so that links in a circle end."""
        real = os.path.realpath(url)
        if real in above or depth == 0:
            return
        try:
            entries = list(os.scandir(url))
        except (FileNotFoundError, NotADirectoryError):
            return
        for entry in entries:
            if entry.is_dir():
                yield from self.walk(entry.path, None if depth is None else depth - 1, (*above, real))
                continue
            try:
                status = entry.stat()
            except FileNotFoundError:
                if not entry.is_symlink():
                    continue
                # A broken link is listed, so that reading it fails instead of its rows being left out.
                status = entry.stat(follow_symlinks=False)
            yield Entry(entry.path, status.st_size, str(status.st_mtime_ns))

    def read(self, url: str, start: int, stop: int | None, version: str | None) -> bytes:
        with _reading(url, version) as fd:
            size = os.fstat(fd).st_size
            start = max(0, size + start) if start < 0 else start
            return pread(fd, start, size if stop is None else min(stop, size))

    def read_into(self, url: str, targets: Targets, version: str | None) -> None:
        with _reading(url, version) as fd:
            for offset, buffers in _adjoining(targets):
                _fill(fd, offset, buffers)

    def put(self, url: str, buffers: Iterable[Buffer], sync: bool) -> None:
        folder = os.path.dirname(url)
        make_folders(folder, sync)
        partial = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL}")
        try:
            with open(partial, "xb", buffering=1 << 18) as file:
                for buffer in buffers:
                    file.write(buffer)
                if sync:
                    file.flush()
                    _sync(file.fileno())
            os.replace(partial, url)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            raise
        if sync:
            _sync_folder(folder)

    def move(self, pairs: Sequence[tuple[str, str]]) -> None:
        for source, target in pairs:
            make_folders(os.path.dirname(target), sync=True)
            os.replace(source, target)
        for folder in {os.path.dirname(url) for pair in pairs for url in pair}:
            _sync_folder(folder)

    def delete(self, urls: Sequence[str]) -> None:
        folders = set()
        for url in urls:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(url)
                folders.add(os.path.dirname(url))
        for folder in folders:
            _sync_folder(folder)

    def delete_tree(self, url: str) -> None:
        # Tasks of a build that was stopped may still be adding and renaming files.
        for attempts_left in reversed(range(5)):
            try:
                shutil.rmtree(url)
                return
            except OSError as error:
                if not os.path.lexists(url):
                    return
                if not attempts_left or error.errno not in (errno.ENOENT, errno.ENOTEMPTY):
                    raise


@contextlib.contextmanager
def _reading(url: str, version: str | None) -> Iterator[int]:
    fd = os.open(url, os.O_RDONLY)
    try:
        yield fd
    finally:
        # Checked after the read, so that a change during it is seen too.
        changed = version is not None and str(os.fstat(fd).st_mtime_ns) != version
        os.close(fd)
        if changed:
            raise ChangedError(url)


def _adjoining(targets: Targets) -> list[tuple[int, list[memoryview]]]:
    """Targets that follow each other share a system call, since after each one the GIL must be won back."""
    calls: list[tuple[int, list[memoryview]]] = []
    end = -1
    for offset, buffer in targets:
        if offset != end or len(calls[-1][1]) == _MAX_BUFFERS:
            calls.append((offset, []))
        calls[-1][1].append(buffer)
        end = offset + len(buffer)
    return calls


def _fill(fd: int, offset: int, buffers: list[memoryview]) -> None:
    """Fill buffers that follow each other in the file, however little each system call gives."""
    count = 0
    while True:
        while buffers and count >= len(buffers[0]):
            count -= len(buffers.pop(0))
        if not buffers:
            return
        buffers[0] = buffers[0][count:]
        are_small = sum(map(len, buffers)) <= _MAX_READ_BYTES
        if not (count := os.preadv(fd, buffers if are_small else [buffers[0][:_MAX_READ_BYTES]], offset)):
            raise EOFError
        offset += count


def pread(fd: int, start: int, stop: int) -> bytes:
    """A range of an open file, short only at its end."""
    parts = []
    while start < stop and (part := os.pread(fd, min(stop - start, _MAX_READ_BYTES), start)):
        parts.append(part)
        start += len(part)
    return b"".join(parts)


def make_folders(folder: str, sync: bool) -> list[str]:
    """Make a folder and those above it, and return the ones that this call made."""
    if os.path.isdir(folder):
        return []
    parent = os.path.dirname(folder)
    made = make_folders(parent, sync)
    with contextlib.suppress(FileExistsError):
        os.mkdir(folder)
        made.append(folder)
    if sync:
        _sync_folder(parent)
    return made


def _sync(fd: int) -> None:
    """On macOS `fsync` leaves the data in the drive's own cache. Not every mount there has the call that does not."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        with contextlib.suppress(OSError):
            fcntl.fcntl(fd, full_sync)
            return
    os.fsync(fd)


def _sync_folder(folder: str) -> None:
    """Make the names in a folder survive a power cut, on the mounts that offer this."""
    try:
        fd = os.open(folder, os.O_RDONLY)
        try:
            _sync(fd)
        finally:
            os.close(fd)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
