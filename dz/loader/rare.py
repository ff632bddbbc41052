"""Keeping the rows of rare classes in memory. Otherwise each of their many cycles would decode the whole store."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from dz.core.schema import Array, Batch


class RareSplit(NamedTuple):
    """How a shuffle buffer gets some rows: it decodes `to_read`, and then `exchange` adds the others behind those.

    `places` says where each row that was asked for is then.
    """

    to_read: Array
    places: Array
    exchange: Callable[[Batch], None]


class RareRows:
    """Holds the rising `rows` in `arrays`, as a shuffle buffer does, from when each is first read."""

    def __init__(self, rows: Array, arrays: Batch) -> None:
        self._rows, self._arrays = rows, arrays
        self._planned = np.zeros(len(rows), bool)

    def split(self, rows: Array) -> RareSplit:
        """Plan the next buffer. The exchanges must run one after another, in the order in which they were planned."""
        homes = self._rows.searchsorted(rows).clip(max=len(self._rows) - 1)
        is_rare = self._rows[homes] == rows
        is_kept = is_rare & self._planned[homes]
        kept_homes, new_homes = homes[is_kept], homes[is_rare & ~is_kept]
        self._planned[new_homes] = True
        to_read = rows[~is_kept]
        places = np.where(is_kept, len(to_read) + np.cumsum(is_kept), np.cumsum(~is_kept)) - 1
        new_places = places[is_rare & ~is_kept]

        def exchange(buffer: Batch) -> None:
            for key, values in self._arrays.items():
                values[new_homes] = buffer[key][new_places]
                values.take(kept_homes, 0, buffer[key][len(to_read) :], "clip")

        return RareSplit(to_read, places, exchange)
