"""How the loader holds a list column between decoding and a batch: as an object array, with an object for each row.

Every stage then takes, places and mixes lists as it does text, and no row keeps its chunk alive. A row of numbers is
their `bytes`, which Python cuts and joins several times as fast as arrays; any other is an array. A sparse column is
two such lists.
"""

import io

import numpy as np

from dz.core import ragged
from dz.core.arrays import objects
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field

HELD = Field(np.dtype(object))
ROW_OVERHEAD_BYTES = 128  # The larger of those objects, without its items.


def held_field(field: Field) -> Field:
    """The type of the array that holds a stored slot."""
    return HELD if field.is_list else field


def split(rows: Ragged) -> Array:
    """A copy of each row."""
    items = rows.values
    if items.dtype.hasobject:
        return objects(row.copy() for row in rows)
    sizes = rows.lengths * items[:1].nbytes
    return np.fromiter(map(io.BytesIO(items.tobytes()).read, sizes.tolist()), object, len(rows))


def join(held: Array, item: Field) -> Ragged:
    """The rows end to end, in new memory."""
    rows = held.tolist()
    sizes = np.fromiter(map(len, rows), np.int64, len(rows))
    if item.dtype.hasobject:
        return ragged.of_lengths(np.concatenate([np.empty((0, *item.shape), object), *rows]), sizes)
    items = np.frombuffer(bytearray().join(rows), item.dtype).reshape(-1, *item.shape)
    return ragged.of_lengths(items, sizes // (item.dtype.itemsize * item.size))
