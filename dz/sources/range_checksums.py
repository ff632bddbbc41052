"""The CRC of a zip member that many tasks read a range each of, without downloading it a second time.

Each read leaves an empty object in scratch, whose name has the range and its CRC. The client joins those up at the end.
"""

import collections
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dz.storage import Location

_POLYNOMIAL = 0xEDB88320  # Of CRC-32, with the bits reversed: the highest is the constant term.
_ONE = 1 << 31


class RangeCrc(NamedTuple):
    start: int
    stop: int
    crc: int


def note_ranges(folder: Location, targets: Sequence[tuple[int, memoryview]]) -> None:
    """Leave a note in a member's own `folder` for each buffer, which was read from that offset."""
    for offset, buffer in targets:
        (folder / f"{offset}-{offset + len(buffer)}-{zlib.crc32(buffer)}").put(b"")


def noted_ranges(folder: Location) -> dict[str, list[RangeCrc]]:
    """The notes below `folder`, by the name of each member's own."""
    found = collections.defaultdict(list)
    for entry in folder.walk():
        member, name = entry.url.split("/")[-2:]
        if not name.startswith("."):  # A put that was cut short.
            found[member].append(RangeCrc(*map(int, name.split("-"))))
    return found


def joined_crc(ranges: Iterable[RangeCrc], size: int) -> int | None:
    """The CRC of all `size` bytes; None unless some of the ranges lie end to end over them."""
    crc_up_to = {0: 0}
    for start, stop, crc in sorted(ranges):
        if start in crc_up_to and stop not in crc_up_to:
            crc_up_to[stop] = _shifted(crc_up_to[start], stop - start) ^ crc
    return crc_up_to.get(size)


def _shifted(crc: int, count: int) -> int:
    """What a CRC contributes once `count` more bytes follow: its product with x to the power of their bits."""
    power = _ONE >> 8
    while count:
        if count & 1:
            crc = _product(crc, power)
        power, count = _product(power, power), count >> 1
    return crc


def _product(a: int, b: int) -> int:
    """Of two polynomials, modulo that of the CRC."""
    result = 0
    for degree in range(32):
        if a & (_ONE >> degree):
            result ^= b
        b = (b >> 1) ^ (_POLYNOMIAL if b & 1 else 0)
    return result
