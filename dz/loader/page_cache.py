"""Asking the operating system whether a read of a local file would be a mere copy from memory."""

import ctypes
import errno
import mmap
import os

import numpy as np

_libc = ctypes.CDLL(None)


def is_in_page_cache(path: str, fraction: float) -> bool:
    """Whether the byte at this fraction of the file is in memory. False if that cannot be told."""
    try:
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            offset = int(status.st_size * fraction)
            if (found := _reads_at_once(file.fileno(), offset)) is not None:
                return found
            # Of a file that the caller could not write, Linux calls every page resident.
            is_truthful = status.st_uid == os.geteuid() or os.access(path, os.W_OK)
            return is_truthful and _is_resident(file.fileno(), offset)
    except (OSError, ValueError):
        return False


def _reads_at_once(descriptor: int, offset: int) -> bool | None:
    """None where the system will not say: on macOS, tmpfs, and most network filesystems."""
    if not hasattr(os, "RWF_NOWAIT"):
        return None
    try:
        return bool(os.preadv(descriptor, [bytearray(1)], offset, os.RWF_NOWAIT))
    except OSError as error:
        return False if error.errno == errno.EAGAIN else None


def _is_resident(descriptor: int, offset: int) -> bool:
    page_start = offset - offset % mmap.ALLOCATIONGRANULARITY
    flags = ctypes.c_ubyte()
    with mmap.mmap(descriptor, 1, access=mmap.ACCESS_READ, offset=page_start) as page:
        address = np.frombuffer(page, np.uint8).ctypes.data
        failed = _libc.mincore(ctypes.c_void_p(address), ctypes.c_size_t(1), ctypes.byref(flags))
    return not failed and bool(flags.value & 1)
