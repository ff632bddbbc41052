"""Each group's last rows, which a store with a `RowMapping` keeps so that an append can go on from them.

They are scratch frames, inside the folder of a split's first array, where other Zarr readers do not look.
"""

from collections.abc import Iterator, Sequence

import google_crc32c

from dz.errors import CorruptStoreError
from dz.storage import Location
from dz.storage.scratch import Frame
from dz.store.manifest import HistoryRecord

FOLDER = "tails"
_READ_BYTES = 16 << 20


def read_bytes(location: Location, frames: Sequence[Frame]) -> Iterator[bytes]:
    size = frames[-1].end
    for start in range(0, size, _READ_BYTES):
        yield location.read(start, min(start + _READ_BYTES, size))


def checksum(location: Location, frames: Sequence[Frame]) -> int:
    total = 0
    for data in read_bytes(location, frames):
        total = google_crc32c.extend(total, data)
    return int(total)


def verify(store: Location, history: HistoryRecord) -> None:
    try:
        sound = bool(history.frames) and checksum(store / history.path, history.frames) == history.checksum
    except FileNotFoundError:
        sound = False
    if not sound:
        raise CorruptStoreError(
            f"{store / history.path}, from which an append continues the windows, is missing or damaged. Restore it, "
            'or build the store again with mode="overwrite".',
            hint={"mode": "overwrite"},
        )
