"""Pausing Python's search for reference cycles."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    """For making many small objects with no cycles, such as a listing or a wide table's ops.

    Searching them for some, again and again, would take a third of the time. No user's code may run meanwhile.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
