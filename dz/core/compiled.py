"""Loading Numba kernels, for jobs so large that they repay the half second which Numba takes to start.

A kernel stands in for general code, and gives exactly its result or declines. So which of the two runs is never seen.
"""

import functools
import importlib
import logging
import threading
from typing import Any

from dz.errors import warn

_log = logging.getLogger(__name__)
_loading = threading.Lock()
_loaded: dict[str, Any] = {}


@functools.cache
def _numba_works() -> bool:
    return _try_import("dz.core.intrinsics")


def _try_import(module: str) -> bool:
    try:
        importlib.import_module(module)
    except Exception as error:
        problem = f"Numba does not work here ({type(error).__name__}: {str(error)[:200]})"
        warn(f"{problem}. The result is the same without it, but takes longer. Reinstall numba.")
        return False
    return True


@functools.cache
def load(module: str) -> bool:
    """Import a module of kernels, and say whether that worked. The first time on a machine, this compiles them."""
    _log.info("Loading the compiled kernels of %s", module)
    works = _numba_works() and _try_import(module)
    if works:
        _loaded[module] = importlib.import_module(module)
    return works


def if_loaded(module: str) -> Any:
    """The module, if some large job has loaded it, and otherwise None."""
    return _loaded.get(module)


def ready(module: str) -> bool:
    """As `load`, but a thread that finds another one loading goes on without the kernels."""
    if not _loading.acquire(blocking=False):
        return False
    try:
        return load(module)
    finally:
        _loading.release()
