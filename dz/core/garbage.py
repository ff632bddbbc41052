"""Keeping Python's garbage collector and the C library's allocator from slowing a build."""

import contextlib
import functools
import gc
from collections.abc import Iterator

_LARGEST_REUSED_BYTES = 31 << 20  # Just below the most that glibc adapts to.


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For making many small objects that are no garbage: a listing, a wide table's ops, or what an import makes.

    Searching them for cycles, again and again, would take a third of the time. No user's code may run meanwhile.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@functools.cache
def reuse_freed_memory() -> None:
    """Have the memory of one table serve the next, and not go back to the system to be cleared page by page.

    glibc keeps freed blocks up to the size of the largest that it has given back so far. This one is never touched.
    """
    bytes(_LARGEST_REUSED_BYTES)
