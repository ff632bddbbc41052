"""How reads and uploads are divided into requests."""

import base64
import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import google_crc32c
import numpy as np

from dz.storage.backend import Buffer, Targets

MAX_GAP_BYTES = 64 << 10  # Downloading this much in vain costs less than another request.
_MAX_WIDE_GAP_BYTES = 256 << 10  # After a range that is at least as long, where it adds little to the download.
MAX_RANGE_BYTES = 8 << 20  # Beyond this, several connections are faster than one.
SEGMENT_BYTES = 16 << 20  # GCS takes multiples of 256 KiB.


@dataclass
class CoalescedRange:
    """The range of one request, and the buffers that it fills, each with its offset in the object."""

    start: int
    stop: int
    targets: list[tuple[int, memoryview]]

    def reaches(self, start: int, stop: int) -> bool:
        """Whether these later bytes are better had by this request than by another."""
        widest_gap = min(max(MAX_GAP_BYTES, self.stop - self.start), _MAX_WIDE_GAP_BYTES)
        return start - self.stop <= widest_gap and stop - self.start <= MAX_RANGE_BYTES

    def fill(self, data: bytes) -> None:
        if len(data) != self.stop - self.start:
            raise EOFError
        view = memoryview(data)
        for offset, buffer in self.targets:
            position = offset - self.start
            buffer[:] = view[position : position + len(buffer)]


def coalesce(targets: Targets) -> list[CoalescedRange]:
    """Join targets that lie close together, and split large ones. They may overlap and come in any order."""
    bounded = [
        (offset + position, buffer[position : position + MAX_RANGE_BYTES])
        for offset, buffer in targets
        for position in range(0, len(buffer), MAX_RANGE_BYTES)
    ]
    ranges: list[CoalescedRange] = []
    for start, buffer in sorted(bounded, key=lambda target: target[0]):
        stop = start + len(buffer)
        if ranges and ranges[-1].reaches(start, stop):
            ranges[-1].stop = max(ranges[-1].stop, stop)
            ranges[-1].targets.append((start, buffer))
        else:
            ranges.append(CoalescedRange(start, stop, [(start, buffer)]))
    return ranges


@dataclass(frozen=True)
class UploadSegment:
    """The bytes of one request of an upload. `crc32c`, in base64, covers this segment and all before it."""

    start: int
    data: memoryview
    is_last: bool
    crc32c: str

    @property
    def stop(self) -> int:
        return self.start + len(self.data)

    def md5(self) -> str:
        """Of this segment alone, in base64: the one checksum that every server of S3's protocol knows."""
        return base64.b64encode(hashlib.md5(self.data, usedforsecurity=False).digest()).decode()


def segments_of(buffers: Iterable[Buffer]) -> Iterator[UploadSegment]:
    """Cut a stream into at least one segment. They share their memory: each is valid until the next is asked for."""
    # Pages that are never written take no memory, so a small object costs no more than its size.
    memory = np.empty(SEGMENT_BYTES, np.uint8)
    start = filled = checksum = 0

    def segment(is_last: bool) -> UploadSegment:
        nonlocal checksum
        checksum = google_crc32c.extend(checksum, memory[:filled])
        return UploadSegment(start, memory[:filled].data, is_last, base64.b64encode(checksum.to_bytes(4)).decode())

    for buffer in buffers:
        rest = np.frombuffer(buffer, np.uint8)
        while len(rest):
            if filled == len(memory):
                yield segment(is_last=False)
                start, filled = start + filled, 0
            count = min(len(rest), len(memory) - filled)
            memory[filled : filled + count] = rest[:count]
            filled, rest = filled + count, rest[count:]
        # The supplier may resize its buffer, which it cannot while a view of it exists.
        del rest, buffer
    yield segment(is_last=True)
