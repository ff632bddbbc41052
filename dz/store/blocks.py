"""The framing of a list's shard, which dz reads by rows and Zarr reads by items.

A chunk of rows is a header, and then *blocks*: first the rows' lengths, and then their items, padded to whole blocks.
Each block of items is a chunk of the Zarr array. Zarr's index of them begins the shard, and dz's own index of its
chunks ends it as in any other array, so neither reader sees the other's bytes.

The header is the number of blocks, and the size and CRC32C of each. It repeats those checksums because a CRC32C over
blocks that each end in their own would not depend on their content.
"""

from collections.abc import Iterable, Sequence

import google_crc32c
import numpy as np

from dz.storage import Buffer

ABSENT = 2**64 - 1  # In an index: a slot with no chunk.
CHECKSUM_BYTES = 4


def join(bodies: Sequence[Buffer]) -> bytes:
    """A chunk of rows, less its checksum, from its compressed blocks."""
    parts = [bytes(body) for body in bodies]
    checksums = [google_crc32c.value(part) for part in parts]
    header = np.array([len(parts), *map(len, parts), *checksums], "<u4").tobytes()
    trailers = (checksum.to_bytes(CHECKSUM_BYTES, "little") for checksum in checksums)
    return b"".join([header, *(piece for pair in zip(parts, trailers, strict=True) for piece in pair)])


def ranges(body: Buffer) -> list[tuple[int, int]]:
    """The offset and the size, with its checksum, of each block. Raises `ValueError` if they do not fill `body`."""
    count = int.from_bytes(body[:4], "little")
    position, found = 4 + 8 * count, []
    for size in np.frombuffer(body, "<u4", count, 4).tolist():
        found.append((position, size + CHECKSUM_BYTES))
        position += size + CHECKSUM_BYTES
    if not count or position != len(body):
        raise ValueError("blocks of other sizes")
    return found


def split(body: Buffer) -> list[memoryview]:
    """What `join` was given."""
    view = memoryview(body)
    return [view[offset : offset + size - CHECKSUM_BYTES] for offset, size in ranges(view)]


def item_ranges(body: Buffer, position: int) -> list[tuple[int, int]]:
    """The entries in Zarr's index for a chunk of rows that lies at `position` in its shard."""
    return [(position + offset, size) for offset, size in ranges(body)[1:]]


def index_bytes(slots: int) -> int:
    """The length of Zarr's index, in a shard that has room for `slots` blocks."""
    return 16 * slots + CHECKSUM_BYTES


def index(entries: Iterable[tuple[int, int]], slots: int) -> bytes:
    """Zarr's index of these blocks."""
    table, used = np.full((slots, 2), ABSENT, "<u8"), np.array(list(entries), "<u8").reshape(-1, 2)
    table[: len(used)] = used
    data = table.tobytes()
    return data + int(google_crc32c.value(data)).to_bytes(CHECKSUM_BYTES, "little")
