"""Kernels that Numba compiles, for jobs so large that they repay the half second which it takes to start.

Each stands in for general code, and gives exactly its result or declines. So which of the two runs is never seen.
"""

import functools
import importlib
import threading
import warnings

from dz.errors import DzWarning

_loading = threading.Lock()


@functools.cache
def load() -> bool:
    """Import the kernels, and say whether that worked. The first time on a machine, it compiles them."""
    try:
        for name in ("lz4", "table"):
            importlib.import_module(f"{__name__}.{name}")
    except Exception as error:
        problem = f"Numba does not work here ({type(error).__name__}: {str(error)[:200]})"
        warnings.warn(f"{problem}. The result is the same without it, but takes longer. Reinstall numba.", DzWarning, 2)
        return False
    return True


def ready() -> bool:
    """The same, but a thread that finds another one loading goes on without them."""
    if load.cache_info().currsize:
        return load()
    if not _loading.acquire(blocking=False):
        return False
    try:
        return load()
    finally:
        _loading.release()
