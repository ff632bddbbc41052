"""Arithmetic on arrays of row numbers."""

import itertools
from collections.abc import Iterator

import numpy as np

from dz.core.schema import Array


def expand(starts: Array, counts: Array) -> Array:
    """The ranges of `counts` numbers from each of `starts`, end to end."""
    rows: Array = np.repeat(starts - (np.cumsum(counts) - counts), counts)
    rows += np.arange(len(rows))
    return rows


def is_rising(rows: Array) -> bool:
    return bool((rows[1:] > rows[:-1]).all())


def is_range(rows: Array) -> bool:
    """Whether there are rows, and each follows the one before."""
    return bool(len(rows) and rows[-1] - rows[0] == len(rows) - 1 and is_rising(rows))


def groups(keys: Array) -> Iterator[tuple[int, int, int]]:
    """Each stretch of equal keys: the key, and where the stretch starts and stops."""
    if len(keys):
        edges = [0, *(np.flatnonzero(keys[1:] != keys[:-1]) + 1).tolist(), len(keys)]
        for key, (start, stop) in zip(keys[edges[:-1]].tolist(), itertools.pairwise(edges), strict=True):
            yield key, start, stop


def distinct(rows: Array) -> tuple[Array, Array]:
    """The different rows in rising order, and where each of `rows` is among them."""
    if is_rising(rows):
        return rows, np.arange(len(rows))
    order = np.argsort(rows, kind="stable")
    rising = rows[order]
    new = np.concatenate([[True], rising[1:] != rising[:-1]])
    places = np.empty(len(rows), np.int64)
    places[order] = np.cumsum(new) - 1
    return rising[new], places


def cover(starts: Array, span: int) -> tuple[Array, Array]:
    """The rows within `span` of each of `starts`, rising and once each, and where each start is among them."""
    starts, places = distinct(starts)
    counts = np.minimum(np.diff(starts, append=starts[-1:] + span), span)
    return expand(starts, counts), (np.cumsum(counts) - counts)[places]
