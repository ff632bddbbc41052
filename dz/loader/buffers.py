"""Arrays that frameworks take without a copy, whose memory is used again once nothing refers to them.

Fresh memory costs a page fault and a page of zeros before every first write, which is as slow as decoding.
"""

import contextlib
import itertools
import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from dz.core.kernels.calling import address
from dz.core.schema import Array, Batch, Schema
from dz.core.units import ceil_div

ALIGNMENT = 64
_WORTH_KEEPING = 16 << 10
_HUGE_PAGE = 2 << 20

NewArray: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """A new aligned array."""
    if dtype.hasobject:
        return np.empty(shape, dtype)
    spare = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, spare, -address(spare) % ALIGNMENT)


def allocate(schema: Schema, rows: int, new_array: NewArray = empty) -> Batch:
    """Room for some rows of each field."""
    return {key: new_array((rows, *field.shape), field.dtype) for key, field in schema.items()}


def allocate_together(schema: Schema, rows: int, new_array: NewArray) -> Batch:
    """As `allocate`, in one block, which huge pages can serve. Any of the arrays keeps all of it alive."""
    sizes = [0 if field.dtype.hasobject else ceil_div(rows * field.row_bytes, ALIGNMENT) for field in schema.values()]
    *starts, total = (ALIGNMENT * lines for lines in itertools.accumulate(sizes, initial=0))
    block, arrays = new_array((total,), np.dtype(np.uint8)), {}
    for (key, field), start in zip(schema.items(), starts, strict=True):
        shape = rows, *field.shape
        arrays[key] = (
            empty(shape, field.dtype) if field.dtype.hasobject else np.ndarray(shape, field.dtype, block, start)
        )
    return arrays


def aligned(array: Array, dtype: np.dtype[Any] | None = None) -> Array:
    """The array itself if it is aligned, contiguous, writable and of `dtype` (by default its own); else such a copy."""
    dtype = array.dtype.newbyteorder("=") if dtype is None else dtype
    if array.dtype == dtype and array.flags.carray and (dtype.hasobject or not address(array) % ALIGNMENT):
        return array
    out = empty(array.shape, dtype)
    out[...] = array
    return out


def _new_memory(size: int) -> memoryview:
    if size < _HUGE_PAGE:
        return empty((size,), np.dtype(np.uint8)).data
    # A map goes back to the system as soon as it is dropped, where the allocator would keep it for one thread.
    memory = mmap.mmap(-1, ceil_div(size, _HUGE_PAGE) * _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with contextlib.suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _size_class(nbytes: int) -> int:
    """Rounded up, by an eighth at most, so that arrays of nearly one size can use each other's memory."""
    step = 1 << max(0, nbytes.bit_length() - 4)
    return ceil_div(nbytes, step) * step


class BufferPool:
    """Keeps at most `limit` bytes that are not in use. Safe to share between threads."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._free: dict[int, list[memoryview]] = {}  # By size class, with the class that was freed last at the end.
        self._idle_bytes = 0
        self._lent: dict[int, tuple[weakref.ref[Array], int, memoryview]] = {}
        # An array may die in any thread, even while that thread holds the lock, so it only leaves a note.
        self._dead: deque[weakref.ref[Array]] = deque()
        self._lock = threading.Lock()

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        count = math.prod(shape)
        if dtype.hasobject or count * dtype.itemsize < _WORTH_KEEPING:
            return empty(shape, dtype)
        size = _size_class(count * dtype.itemsize)
        with self._lock:
            memory = self._take(size)
            # NumPy makes this array the base of every view of it, so it lives as long as any of them.
            flat = np.frombuffer(memory, dtype, count)
            watch = weakref.ref(flat, self._dead.append)
            self._lent[id(watch)] = watch, size, memory
        return flat.reshape(shape)

    def clear(self) -> None:
        with self._lock:
            self._free, self._idle_bytes, self._lent = {}, 0, {}
            self._dead = deque()

    def _take(self, size: int) -> memoryview:
        while self._dead:
            _, freed_size, freed = self._lent.pop(id(self._dead.popleft()))
            self._free[freed_size] = stack = self._free.pop(freed_size, [])
            stack.append(freed)
            self._idle_bytes += freed_size
        # The one that was freed last is the likeliest to be in the processor's cache.
        memory = self._pop(size, -1) if size in self._free else None
        # New memory takes the place of what lies idle, so that odd sizes do not pile up.
        room = min(self.limit, self._idle_bytes - size if memory is None else self._idle_bytes)
        while self._free and self._idle_bytes > room:
            self._pop(next(iter(self._free)), 0)
        return _new_memory(size) if memory is None else memory

    def _pop(self, size: int, place: int) -> memoryview:
        memory = self._free[size].pop(place)
        self._idle_bytes -= size
        if not self._free[size]:
            del self._free[size]
        return memory
