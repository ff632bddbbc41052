"""How the loader holds a list column between decoding and a batch: as an object array, with an array for each row.

Every stage then takes, places and mixes lists as it does text, and each row's items are copied once, into its batch.
A sparse column is two such lists.
"""

import numpy as np

from dz.core import ragged
from dz.core.column_types import objects
from dz.core.ragged import Ragged
from dz.core.schema import Array, Field
from dz.loader import buffers

HELD = Field(np.dtype(object))
ROW_OVERHEAD_BYTES = 128  # A NumPy array without its items.


def held_field(field: Field) -> Field:
    """The type of the array that holds a stored slot."""
    return HELD if field.is_list else field


def split(rows: Ragged) -> Array:
    """Views of the rows. Any of them keeps all the items alive."""
    return objects(rows)


def detach(held: Array) -> None:
    """Replace views by copies, so that a few rows do not keep their whole chunk alive."""
    held[:] = objects([row.copy() for row in held.tolist()])


def join(held: Array, item: Field) -> Ragged:
    """The rows end to end, in new, aligned memory."""
    arrays = held.tolist()
    rows = ragged.of_lengths(None, list(map(len, arrays)))
    rows.values = buffers.empty((rows.offsets.item(-1), *item.shape), item.dtype)
    if arrays:
        np.concatenate(arrays, out=rows.values)
    return rows
