"""Zarr's `vlen-utf8` chunks, made and read without a Python object for each text.

A chunk is the number of texts, and then the length and the bytes of each. Numbers are 32 bits, low byte first.
"""

import numpy as np

from dz.core.keys import KeyArray
from dz.core.schema import Array
from dz.core.text import TextArray
from dz.storage import Buffer

_NUMBER = np.dtype("<u4")
_NUMBER_BYTES = 4


def has_surrogates(utf8: Array) -> bool:
    """Whether these bytes hold half of a UTF-16 pair, which Python's text can and Unicode's cannot."""
    leads = np.flatnonzero(utf8[:-1] == 0xED)
    return bool((utf8[leads + 1] >= 0xA0).any())


def encode(text: TextArray) -> Array:
    numbers = np.concatenate([[len(text)], text.lengths]).astype(_NUMBER)
    places = np.concatenate([[0], text.offsets[:-1]]) + _NUMBER_BYTES * np.arange(len(numbers))
    is_number = np.zeros(numbers.nbytes + len(text.data), bool)
    for byte in range(_NUMBER_BYTES):
        is_number[places + byte] = True
    chunk = np.empty(len(is_number), np.uint8)
    chunk[is_number] = numbers.view(np.uint8)
    chunk[~is_number] = text.data
    return chunk


def decode(chunk: Buffer, count: int) -> KeyArray:
    """The `count` texts of a chunk. Raises `ValueError` if it does not hold exactly that many."""
    data = np.frombuffer(chunk, np.uint8)[_NUMBER_BYTES:]
    number_at = np.ndarray(max(0, len(data) - _NUMBER_BYTES + 1), _NUMBER, data, strides=(1,))
    # A length ends in a zero byte, and text seldom has one. Following the lengths one by one is the last resort.
    starts = np.flatnonzero((data[_NUMBER_BYTES - 1 : -1] == 0) & (data[_NUMBER_BYTES:] != 0)) + _NUMBER_BYTES
    if not _are_starts(starts, number_at, count):
        starts = _follow_lengths(number_at, count)
        if not _are_starts(starts, number_at, count):
            raise ValueError("a chunk does not hold the texts that it should")
    return KeyArray.from_spans(data, starts, number_at[starts - _NUMBER_BYTES].astype(np.int64))


def _are_starts(starts: Array, number_at: Array, count: int) -> bool:
    """Whether the texts that would begin there fill the chunk, each after its length."""
    if len(starts) != count:
        return False
    ends = starts + number_at[starts - _NUMBER_BYTES]
    size = len(number_at) + _NUMBER_BYTES - 1
    return np.array_equal(np.concatenate([[0], ends]), np.concatenate([starts - _NUMBER_BYTES, [size]]))


def _follow_lengths(number_at: Array, count: int) -> Array:
    starts, place = np.empty(count, np.int64), 0
    for index in range(count):
        if place >= len(number_at):
            return starts[:index]
        starts[index] = place + _NUMBER_BYTES
        place += _NUMBER_BYTES + number_at.item(place)
    return starts
