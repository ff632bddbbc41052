"""Values that are computed once and kept, for many threads."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Once(Generic[T]):
    """A value that the first thread to ask for it computes, while the others wait. A failure is not remembered."""

    __slots__ = ("_lock", "value")

    def __init__(self) -> None:
        self.value: T | None = None
        self._lock = threading.Lock()

    def get(self, compute: Callable[..., T], *args: object) -> T:
        with self._lock:
            if self.value is None:
                self.value = compute(*args)
            return self.value


class LruCache(Generic[T]):
    """The values that were used last, up to `limit` bytes, of which they take `used`."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> T | None:
        with self._lock:
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry[0]

    def setdefault(self, key: Hashable, value: T, nbytes: int) -> T:
        """The value that is held, or else `value`, which is added in place of the oldest."""
        with self._lock:
            if key in self._entries:
                return self._entries[key][0]
            self._entries[key] = value, nbytes
            self.used += nbytes
            while self.used > self.limit:
                self.used -= self._entries.popitem(last=False)[1][1]
            return value

    def discard(self, key: Hashable) -> None:
        with self._lock:
            if entry := self._entries.pop(key, None):
                self.used -= entry[1]
