"""Each group's last rows, which a store with a `window` step keeps so that an append can go on from them.

They lie inside the folder of a split's first array, where other Zarr readers do not look. The manifest lists them as
`[window op's number, split, key, checksum, frames]`.
"""

from collections.abc import Iterator

import google_crc32c

from dz.core.schema import Json
from dz.errors import CorruptStoreError
from dz.storage import Location

FOLDER = "tails"
_PIECE = 16 << 20


def pieces(location: Location, frames: Json) -> Iterator[bytes]:
    size = frames[-1][-1]
    for start in range(0, size, _PIECE):
        yield location.read(start, min(start + _PIECE, size))


def checksum(location: Location, frames: Json) -> int:
    total = 0
    for piece in pieces(location, frames):
        total = google_crc32c.extend(total, piece)
    return int(total)


def verify(store: Location, tail: Json) -> None:
    _, _, key, expected, frames = tail
    try:
        sound = checksum(store / key, frames) == expected
    except FileNotFoundError:
        sound = False
    if not sound:
        raise CorruptStoreError(
            f"{store / key}, from which an append continues the windows, is missing or damaged. Restore it, or build "
            'the store again with mode="overwrite".'
        )
