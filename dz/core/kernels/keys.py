"""The loops of `dz.core.keys`, for jobs with millions of distinct values.

Keys are given as a `KeyArray`'s `words` and `lengths`. Where each key's words begin is given too, unless every key is
one word: then that array is empty.
"""

from typing import Annotated, TypeAlias

import numpy as np

from dz.core.kernels.calling import ArrayParameter
from dz.core.kernels.intrinsics import Data, Ints, Longs, address_of, inlined, shifted, word_at
from dz.core.keys import FIRST_MIXER, SECOND_MIXER, SPREAD
from dz.core.schema import Array

LongsIn: TypeAlias = Annotated[Array, ArrayParameter("int64", 1, is_written=False)]
Lengths: TypeAlias = Annotated[Array, ArrayParameter("uint32", 1, is_written=False)]

_SPREAD, _FIRST_MIXER, _SECOND_MIXER = (constant - 2**64 for constant in (SPREAD, FIRST_MIXER, SECOND_MIXER))
_SIGN = -(2**63)


@inlined
def _at(array: Array, index: int) -> int:
    """An item as int64. The index is unsigned, which spares Numba the test for a negative one."""
    return np.int64(array[np.uint64(index)])  # type: ignore[return-value]


@inlined
def _first_word(offsets: Array, index: int) -> int:
    return _at(offsets, index) if len(offsets) else index


@inlined
def _hash(words: Array, first: int, length: int) -> int:
    total = 0
    while True:
        mixed = (length * _SPREAD ^ _at(words, first)) * _FIRST_MIXER
        total += (mixed ^ shifted(mixed, 32)) * _SECOND_MIXER
        first, length = first + 1, length - 8
        if length <= 0:
            return total


@inlined
def _same_words(words: Array, first: int, other_words: Array, other_first: int, length: int) -> bool:
    while words[np.uint64(first)] == other_words[np.uint64(other_first)]:
        first, other_first, length = first + 1, other_first + 1, length - 8
        if length <= 0:
            return True
    return False


def pack(data: Data, starts: LongsIn, lengths: LongsIn, words: Longs) -> int:
    """Copy the keys that lie in `data`, which has `LEAST_BYTES` or more, into `words`."""
    origin, count = address_of(data), 0
    limit = origin + len(data)
    for index in range(len(starts)):
        at, left = origin + starts[index], lengths[index]
        while left > 8:
            words[np.uint64(count)] = word_at(at, limit)
            at, left, count = at + 8, left - 8, count + 1
        words[np.uint64(count)] = word_at(at, limit) & shifted(-1, 64 - 8 * left) if left else 0
        count += 1
    return count


def find(
    words: LongsIn,
    lengths: Lengths,
    offsets: LongsIn,
    slots: Ints,
    shift: int,
    wanted_words: LongsIn,
    wanted_lengths: Lengths,
    found: Ints,
) -> int:
    """`KeyIndex.find`, into `found`."""
    # The slots are read in a loop of their own, which has no branch to keep many of them from being fetched at once.
    first = 0
    for index in range(len(found)):
        length = _at(wanted_lengths, index)
        found[index] = slots[np.uint64(shifted(_hash(wanted_words, first, length), shift))]
        first += max(1, (length + 7) >> 3)
    first = 0
    for index in range(len(found)):
        length, position, slot = _at(wanted_lengths, index), _at(found, index), -1
        while position >= 0 and not (
            lengths[np.uint64(position)] == length
            and _same_words(words, _first_word(offsets, position), wanted_words, first, length)
        ):
            slot = (shifted(_hash(wanted_words, first, length), shift) if slot < 0 else slot) + 1
            position = _at(slots, slot)
        found[index] = position
        first += max(1, (length + 7) >> 3)
    return 0


def add_up(
    words: LongsIn, lengths: Lengths, offsets: LongsIn, counts: LongsIn, shift: int, ends: Ints, entries: Longs
) -> int:
    """`KeyArray.totals`. Returns the number of distinct keys, which are then the first of `entries`.

    Keys are dealt into buckets by the high bits of their hashes, and each is then put in its place among the few before
    it. An entry is three numbers: a hash with its sign bit flipped, so that it sorts; a key's index; and a count.
    `ends` holds a zero for each bucket, and one more.
    """
    for index in range(len(lengths)):
        key_hash = _hash(words, _first_word(offsets, index), _at(lengths, index))
        ends[np.uint64(shifted(key_hash, shift) + 1)] += 1
    for bucket in range(1, len(ends)):
        ends[bucket] += ends[bucket - 1]
    for index in range(len(lengths)):
        key_hash = _hash(words, _first_word(offsets, index), _at(lengths, index))
        bucket = shifted(key_hash, shift)
        place = 3 * _at(ends, bucket)
        ends[bucket] += 1
        entries[place], entries[place + 1], entries[place + 2] = key_hash ^ _SIGN, index, counts[index]
    size = 0
    for at in range(0, 3 * len(lengths), 3):
        key_hash, index, count = entries[at], entries[at + 1], entries[at + 2]
        place = size
        while place and entries[place - 3] > key_hash:
            place -= 3
        twin = place - 3
        while twin >= 0 and entries[twin] == key_hash:
            other, length = entries[twin + 1], _at(lengths, index)
            first, other_first = _first_word(offsets, index), _first_word(offsets, other)
            if lengths[other] == length and _same_words(words, first, words, other_first, length):
                break
            twin -= 3
        if twin >= 0 and entries[twin] == key_hash:
            entries[twin + 2] += count
            continue
        for moved in range(size - 1, place - 1, -1):
            entries[moved + 3] = entries[moved]
        entries[place], entries[place + 1], entries[place + 2] = key_hash, index, count
        size += 3
    return size // 3


KERNELS = (pack, find, add_up)
