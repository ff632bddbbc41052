"""From the cells of a column of text to codes and distinct values.

The parser leaves a *key* for each cell, an int64 that holds a text of up to eight bytes whole. Its top byte tells how:
0xF8 plus the size for a shorter text, 0xF7 for the size and the place of a longer one, and otherwise it is the eighth
byte. Then each column is coded by itself, so that its hash table stays in the cache.
"""

import numpy as np

from dz.core.kernels.intrinsics import (
    Bytes,
    Data,
    IntRows,
    Ints,
    LongRows,
    Longs,
    address_of,
    apart,
    copy_words,
    inlined,
    low_zeros,
    put_word,
    shifted,
    whole_word_at,
)
from dz.core.schema import Array
from dz.sources.csv.kernels import LONG, MAX_BYTES, PLACE_BITS, SHORT

_MIXER = 0x2545F4914F6CDD1D


@inlined
def key_of(word: int, size: int, place: int) -> int:
    """The key of a cell whose first eight bytes are `word`."""
    short = (word & ((1 << (8 * size & 63)) - 1)) | ((SHORT + size) << 56)
    long = ((LONG - 256) << 56) | (size << PLACE_BITS) | place
    is_whole_word = (size == 8) & (shifted(word, 56) < LONG)
    return short if size < 8 else word if is_whole_word else long


@inlined
def _hash(start: int, size: int) -> int:
    """Of eight bytes or more. It is the key of no shorter text."""
    mixed = size
    for at in range(start, start + size - 8, 8):
        mixed = (mixed ^ whole_word_at(at)) * _MIXER
        mixed ^= shifted(mixed, 29)
    mixed = (mixed + whole_word_at(start + size - 8)) * _MIXER
    return shifted(mixed, 8) | ((LONG - 256) << 56)


@inlined
def _same(a: int, b: int, size: int) -> bool:
    """Of two texts of eight bytes or more."""
    differ = whole_word_at(a + size - 8) ^ whole_word_at(b + size - 8)
    for at in range(0, size - 8, 8):
        differ |= whole_word_at(a + at) ^ whole_word_at(b + at)
    return differ == 0


@apart
def _encode_line(source: int, keys: Array, codes: Array, target: int, offsets: Array, slots: Array) -> int:
    """Returns the number of distinct values. The keys of the rows that are done make way for the key of each code."""
    shift, count, end = 64 - low_zeros(len(slots)), 0, offsets[0]
    for row in range(len(codes)):
        key = keys[row]
        top = shifted(key, 56)
        start, size = 0, top - SHORT if top >= SHORT else 8
        if top == LONG:
            start, size = source + (key & (MAX_BYTES - 1)), (key >> PLACE_BITS) & (MAX_BYTES - 1)
            key = _hash(start, size)
        slot = shifted((key ^ shifted(key, 32)) * _MIXER, shift)
        while True:
            code = slots[np.uint64(slot)]
            if code < 0:
                if top == LONG:
                    copy_words(start, target + end, size)
                else:
                    put_word(target + end, key)
                codes[row] = slots[np.uint64(slot)] = count
                keys[np.uint64(count)] = key
                count, end = count + 1, end + size
                offsets[np.uint64(count)] = end
                break
            if keys[np.uint64(code)] == key and (
                top != LONG
                or (offsets[code + 1] - offsets[code] == size and _same(target + offsets[code], start, size))
            ):
                codes[row] = code
                break
            slot = (slot + 1) & (len(slots) - 1)
    return count


def encode(data: Data, keys: LongRows, codes: IntRows, text: Bytes, offsets: Longs, slots: Ints) -> int:
    """Code each line of `keys`, which are overwritten. Returns the number of distinct values.

    Parameters
    ----------
    codes
        Gets each line's codes, which count from 0 in the order in which the values first occur.
    text, offsets
        Get the distinct values of all lines, end to end. `text` has eight bytes more than `data`.
    slots
        Room for the hash table: a power of two that exceeds the length of a line of `codes`.
    """
    offsets[0] = total = 0
    for line in range(len(keys)):
        slots.fill(-1)
        total += _encode_line(address_of(data), keys[line], codes[line], address_of(text), offsets[total:], slots)
    return total


KERNELS = (encode,)
