"""One writer at a time: a lock on the store's folder, or in a bucket a lease."""

import contextlib
import errno
import fcntl
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Protocol

from dz.errors import StoreError, warn
from dz.storage.backend import NoConditionsError
from dz.storage.lease import Lease, renewed
from dz.storage.local import make_folders
from dz.storage.location import Location
from dz.storage.remote import RemoteBackend

_NO_LOCKS = {errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EBADF, errno.EINVAL}


class Hold(Protocol):
    """A writer's hold on a store."""

    def check(self) -> None:
        """Raise `StoreError` if the claim was lost. It makes no request while the claim is known to be good."""


@contextlib.contextmanager
def exclusive(
    store: Location, on_wait: Callable[[], None], is_needless: Callable[[], bool] = lambda: False
) -> Iterator[Hold | None]:
    """Wait until no other writer holds `store`, and hold it. `on_wait` is called once, if there is a wait.

    A lease changes hands slowly, so after a wait for one `is_needless` is asked. If it agrees, the hold is None.
    """
    on_wait = functools.cache(on_wait)
    with store.failing("lock"):
        backend = store.backend
    if store.is_local:
        with _locked_folder(store, on_wait) as folder:
            yield folder
        return
    holding: contextlib.AbstractContextManager[Hold | None] | None = None
    if isinstance(backend, RemoteBackend) and backend.capabilities.conditional_puts:
        lease = Lease(store, backend)
        with store.failing("lock"), contextlib.suppress(NoConditionsError):
            holding = renewed(lease) if lease.acquire(on_wait, is_needless) else contextlib.nullcontext()
    if holding is None:
        _warn_unguarded(store, "has no atomic create")
        holding = contextlib.nullcontext(_Unguarded())
    with holding as hold:
        yield hold


def _warn_unguarded(store: Location, reason: str) -> None:
    warn(f"The filesystem of {store} {reason}, so a second writer is not kept out. Run one build of it at a time.")


class _Unguarded:
    """The hold where no writer can be kept out."""

    def check(self) -> None:
        pass


# A forked child shares its parent's locks, and would keep them alive after the parent's death. It closes its copies.
_open_folders: set["_FolderLock"] = set()
_forking = threading.RLock()


class _FolderLock:
    """The kernel's lock on a local folder, which ends with its process."""

    def __init__(self, store: Location) -> None:
        self.store = store
        with _forking:
            self.fd = os.open(store.url, os.O_RDONLY | os.O_DIRECTORY)
            _open_folders.add(self)
        self.status = os.fstat(self.fd)

    def lock(self, on_wait: Callable[[], None]) -> None:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            on_wait()
            fcntl.flock(self.fd, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            _warn_unguarded(self.store, "has no locks")

    def is_in_place(self) -> bool:
        try:
            return os.path.samestat(os.stat(self.store.url), self.status)
        except (FileNotFoundError, NotADirectoryError):
            return False

    def check(self) -> None:
        if not self.is_in_place():
            raise StoreError(f"{self.store} was moved or deleted while it was being written. Run the build again.")

    def close(self) -> None:
        with _forking:
            if self in _open_folders:
                _open_folders.remove(self)
                os.close(self.fd)


def _close_in_child() -> None:
    for folder in list(_open_folders):
        folder.close()
    _forking.release()


os.register_at_fork(before=_forking.acquire, after_in_parent=_forking.release, after_in_child=_close_in_child)


@contextlib.contextmanager
def _locked_folder(store: Location, on_wait: Callable[[], None]) -> Iterator[_FolderLock]:
    made: list[str] = []
    misses = 0
    while True:
        with store.failing("lock"):
            if os.path.lexists(store.url) and not os.path.isdir(store.url):
                raise StoreError(f"{store} is a file, and a store is a folder. Choose another path.")
            try:
                made += make_folders(store.url, sync=True)
                folder = _FolderLock(store)
            except FileNotFoundError:
                # Another writer is removing the empty folders that it made, unless this keeps happening.
                misses += 1
                if misses > 10:
                    raise
                continue
        with contextlib.closing(folder):
            with store.failing("lock"):
                folder.lock(on_wait)
            # The writer that was waited for may have removed the folder, and with it the meaning of this lock.
            if not folder.is_in_place():
                continue
            try:
                yield folder
            finally:
                if folder in _open_folders and folder.is_in_place():
                    with contextlib.suppress(OSError):
                        for path in sorted(set(made), reverse=True):
                            os.rmdir(path)
            return
