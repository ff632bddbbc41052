"""How much of a program's processor time holds the GIL, by sampling. Other load on the machine does not change it.

The profiling timer interrupts whichever thread is running, and a compiled handler asks whether that thread has the GIL.
"""

import ctypes
import signal
from collections.abc import Callable

import numba
import numpy as np

_libc = ctypes.CDLL(None)
_libc.signal.argtypes, _libc.signal.restype = [ctypes.c_int, ctypes.c_void_p], ctypes.c_void_p
# As a plain C function, or Numba would take the GIL to call it.
_has_gil = ctypes.cast(ctypes.pythonapi.PyGILState_Check, ctypes.CFUNCTYPE(ctypes.c_int))


def held_share(work: Callable[[], object]) -> float:
    """Over all threads, during a call. It takes a few seconds of work to be good to one point in a hundred."""
    counts = np.zeros(2, np.int64)
    find_counts = ctypes.cast(_libc.labs, ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_int64), ctypes.c_int64))
    address = counts.ctypes.data

    @numba.cfunc("void(int32)")
    def sample(number: int) -> None:
        find_counts(address)[_has_gil()] += 1  # `labs` gives the number back, which is thereby a pointer.

    _libc.signal(signal.SIGPROF, sample.address)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        work()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, signal.SIG_IGN)
    return float(counts[1] / counts.sum())
