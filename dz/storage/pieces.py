"""Cut a stream of buffers into the pieces of an upload, so that only one piece is ever in memory."""

import base64
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import google_crc32c
import numpy as np

from dz.storage.backend import Buffer

PIECE = 16 << 20  # GCS takes multiples of 256 KiB.


class Piece(NamedTuple):
    """`data` is valid until the next piece is asked for. `crc32c` covers this piece and all before it."""

    start: int
    data: memoryview
    is_last: bool
    crc32c: str

    @property
    def is_whole(self) -> bool:
        return self.is_last and not self.start


def cut_pieces(parts: Iterable[Buffer]) -> Iterator[Piece]:
    """At least one piece; only an empty stream gives an empty one."""
    # Pages that are never written take no memory, so a small object costs no more than its size.
    buffer = np.empty(PIECE, np.uint8)
    start = filled = crc = 0

    def piece(is_last: bool) -> Piece:
        nonlocal crc
        crc = google_crc32c.extend(crc, buffer[:filled])
        return Piece(start, buffer[:filled].data, is_last, base64.b64encode(crc.to_bytes(4, "big")).decode())

    for part in parts:
        rest = np.frombuffer(part, np.uint8)
        while len(rest):
            if filled == len(buffer):
                yield piece(is_last=False)
                start, filled = start + filled, 0
            count = min(len(rest), len(buffer) - filled)
            buffer[filled : filled + count] = rest[:count]
            filled, rest = filled + count, rest[count:]
        # The supplier may resize its buffer, which it cannot while a view of it exists.
        del rest, part
    yield piece(is_last=True)
