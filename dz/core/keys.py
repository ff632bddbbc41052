"""Grouping, sorting and looking up millions of keys, exactly, with whole-array arithmetic.

A key is a string of bytes. Hashes only bring equal keys together: every match is confirmed on the bytes. They are
never stored, so they may change between releases.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dz.core.kernels.calling import LEAST_BYTES
from dz.core.kernels.library import KernelLibrary
from dz.core.text import TextArray, offsets_of, run_indices

LIBRARY = KernelLibrary("dz.core.kernels.keys")
WORD = np.dtype("<u8")
_WORD_BYTES = 8
_ALL_BITS = 2**64 - 1
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(_WORD_BYTES + 1)], WORD)
SPREAD, FIRST_MIXER, SECOND_MIXER = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_SORTED_WORDS = 32  # Keys that agree for longer are few, and Python sorts them.
_HASHED_AT_A_TIME = 1 << 20
_NO_OFFSETS = np.empty(0, np.int64)


class Groups(NamedTuple):
    """Equal keys brought together, in the order of their hashes."""

    order: NDArray[np.intp]
    starts: NDArray[np.intp]  # Where in `order` each group begins.

    @property
    def representatives(self) -> NDArray[np.intp]:
        """The index of one key of each group."""
        return self.order.take(self.starts)

    @property
    def sizes(self) -> NDArray[np.intp]:
        return np.diff(self.starts, append=len(self.order))

    def numbers(self) -> NDArray[np.intp]:
        """For each key, the number of its group."""
        numbers = np.empty(len(self.order), np.intp)
        numbers[self.order] = np.repeat(np.arange(len(self.starts)), self.sizes)
        return numbers


class KeyArray:
    """Strings of bytes, each padded with zeros to whole 64-bit words, so that a short one is a single number.

    Attributes
    ----------
    words
        Those of all keys, end to end. An empty key has one too.
    lengths
        Of each key, in bytes.
    are_short
        Whether every key is one word.
    """

    def __init__(self, words: NDArray[np.uint64], lengths: NDArray[np.uint32]) -> None:
        self.words, self.lengths = words, lengths
        self.are_short = len(words) == len(lengths)

    @staticmethod
    def from_text(text: TextArray) -> "KeyArray":
        return KeyArray.from_spans(text.data, text.offsets[:-1], text.lengths)

    @staticmethod
    def from_spans(data: NDArray[np.uint8], starts: NDArray[np.int64], lengths: NDArray[np.int64]) -> "KeyArray":
        """The keys that lie at these places of `data`."""
        are_short = lengths.max(initial=0) <= _WORD_BYTES
        if (kernels := LIBRARY.loaded) and len(data) >= LEAST_BYTES:
            packed = np.empty(len(lengths) if are_short else _word_counts(lengths).sum(), np.int64)
            kernels["pack"](_plain(data), _plain(starts), _plain(lengths), packed)
            return KeyArray(packed.view(WORD), lengths.astype(np.uint32))
        padded = np.concatenate([data, np.zeros(_WORD_BYTES, np.uint8)])
        word_at = np.ndarray(len(data) + 1, WORD, padded, strides=(1,))
        if are_short:
            words = word_at[starts]
            words &= _LOW_BYTES.take(lengths)
        else:
            counts = _word_counts(lengths)
            words = word_at[run_indices(starts, counts, _WORD_BYTES)]
            words[np.cumsum(counts) - 1] &= _LOW_BYTES.take(lengths - _WORD_BYTES * (counts - 1))
        return KeyArray(words, lengths.astype(np.uint32))

    @staticmethod
    def from_integers(integers: NDArray[np.uint64]) -> "KeyArray":
        """Keys that sort as the integers do."""
        return KeyArray(integers.astype(">u8").view(WORD), np.full(len(integers), _WORD_BYTES, np.uint32))

    @staticmethod
    def concat(parts: Sequence["KeyArray"]) -> "KeyArray":
        words = np.concatenate([part.words for part in parts])
        return KeyArray(words, np.concatenate([part.lengths for part in parts]))

    def to_text(self) -> TextArray:
        if self.are_short:
            word_lengths = self.lengths
        else:
            word_lengths = np.full(len(self.words), _WORD_BYTES, np.uint32)
            word_lengths[self._offsets[1:] - 1] = self.lengths - _WORD_BYTES * (self._counts - 1)
        is_used = np.arange(_WORD_BYTES, dtype=np.uint32) < word_lengths[:, None]
        return TextArray(self.words.view(np.uint8)[is_used.reshape(-1)], offsets_of(self.lengths))

    def to_integers(self) -> NDArray[np.uint64]:
        return self.words.view(">u8").astype(np.uint64)

    def __reduce__(self) -> tuple[Any, ...]:
        return KeyArray, (self.words, self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.lengths.nbytes

    @property
    def _counts(self) -> NDArray[np.int64]:
        return _word_counts(self.lengths)

    @cached_property
    def _offsets(self) -> NDArray[np.int64]:
        return offsets_of(self._counts)

    def kernel_arguments(self) -> tuple[NDArray[Any], ...]:
        offsets = _NO_OFFSETS if self.are_short else self._offsets
        return _plain(self.words).view(np.int64), _plain(self.lengths), offsets

    def cut(self, start: int, stop: int) -> "KeyArray":
        """A range of the keys, without a copy."""
        stop = min(stop, len(self))
        first, last = (start, stop) if self.are_short else (self._offsets[start], self._offsets[stop])
        return KeyArray(self.words[first:last], self.lengths[start:stop])

    def take(self, indices: NDArray[Any]) -> "KeyArray":
        lengths = self.lengths.take(indices)
        if self.are_short:
            return KeyArray(self.words.take(indices), lengths)
        return KeyArray(self.words.take(run_indices(self._offsets.take(indices), _word_counts(lengths))), lengths)

    def key(self, index: int) -> bytes:
        length = self.lengths.item(index)
        if self.are_short:
            return int.to_bytes(self.words.item(index), length, "little")
        return self.words[self._offsets.item(index) : self._offsets.item(index + 1)].tobytes()[:length]

    def hashes(self) -> NDArray[np.uint64]:
        """Each word is scrambled with the number of bytes from it to its key's end, and the results are added up."""
        if len(self) > _HASHED_AT_A_TIME:
            starts = range(0, len(self), _HASHED_AT_A_TIME)
            return np.concatenate([self.cut(start, start + _HASHED_AT_A_TIME).hashes() for start in starts])
        bytes_left = self.lengths if self.are_short else run_indices(self.lengths, self._counts, -_WORD_BYTES)
        mixed = bytes_left.astype(np.uint64)
        mixed *= np.uint64(SPREAD)
        mixed ^= self.words
        mixed *= np.uint64(FIRST_MIXER)
        mixed ^= mixed >> np.uint64(32)
        mixed *= np.uint64(SECOND_MIXER)
        return mixed if self.are_short else np.add.reduceat(mixed, self._offsets[:-1])

    def equal(self, other: "KeyArray") -> NDArray[np.bool_]:
        """Whether each key equals the one at its place in `other`."""
        same: NDArray[np.bool_] = self.lengths == other.lengths
        if self.are_short and other.are_short:
            same &= self.words == other.words
        elif len(as_long := np.flatnonzero(same)):
            ours, theirs = (self, other) if len(as_long) == len(same) else (self.take(as_long), other.take(as_long))
            same[as_long] = np.logical_and.reduceat(ours.words == theirs.words, ours._offsets[:-1])
        return same

    def groups(self) -> Groups:
        hashes = self.hashes()
        order = hashes.argsort()
        ordered_hashes = hashes.take(order)
        is_first = np.ones(len(self), bool)
        is_first[1:] = ordered_hashes[1:] != ordered_hashes[:-1]
        repeats = np.flatnonzero(~is_first)
        if not self._equal_to_previous(order, repeats).all():  # Two keys have one hash.
            order = self.argsort()
            order = order.take(hashes.take(order).argsort(kind="stable"))
            is_first[repeats] = ~self._equal_to_previous(order, repeats)
        return Groups(order, np.flatnonzero(is_first))

    def totals(self, counts: NDArray[Any]) -> tuple["KeyArray", NDArray[np.int64]]:
        """Each key once, in the order of the hashes, and the sum of its `counts`."""
        counts = counts.astype(np.int64, copy=False)
        if kernels := LIBRARY.loaded:
            bits = max(1, len(self).bit_length() - 1)
            bucket_ends, entries = np.zeros(2**bits + 1, np.int32), np.empty((len(self), 3), np.int64)
            size = kernels["add_up"](
                *self.kernel_arguments(), _plain(counts), 64 - bits, bucket_ends, entries.reshape(-1)
            )
            return self.take(entries[:size, 1]), entries[:size, 2].copy()
        groups = self.groups()
        return self.take(groups.representatives), np.add.reduceat(counts.take(groups.order), groups.starts)

    def _equal_to_previous(self, order: NDArray[np.intp], places: NDArray[np.intp]) -> NDArray[np.bool_]:
        return self.take(order.take(places)).equal(self.take(order.take(places - 1)))

    def argsort(self) -> NDArray[np.intp]:
        """The order of the keys as Python sorts bytes: by the first word, and then the ties by each further one."""
        order, ties = _sorted_with_ties(self._sortable_words(np.arange(len(self)), 0))
        for depth in range(1, _SORTED_WORDS):
            if not len(ties.places):
                return order
            keys = order.take(ties.places)
            lengths = self.lengths.take(keys)
            # Once all have ended, ties differ only in the zero bytes at their ends, and the shorter comes first.
            have_ended = lengths.max() <= _WORD_BYTES * depth
            inner_order, inner_ties = _sorted_with_ties(
                lengths if have_ended else self._sortable_words(keys, depth), ties.runs
            )
            order[ties.places] = keys.take(inner_order)
            if have_ended:
                return order
            ties = _Ties(ties.places.take(inner_ties.places), inner_ties.runs)
        order[ties.places] = sorted(order.take(ties.places).tolist(), key=self.key)
        return order

    def _sortable_words(self, keys: NDArray[np.intp], depth: int) -> NDArray[np.uint64]:
        """That word of each of these keys, with its first byte highest; 0 for a key that has ended."""
        words = self.words.take(keys if self.are_short else self._offsets.take(keys) + depth, mode="clip")
        if depth:
            words[self.lengths.take(keys) <= _WORD_BYTES * depth] = 0
        return words.byteswap(inplace=True)


class _Ties(NamedTuple):
    places: NDArray[np.intp]  # In the order so far.
    runs: NDArray[np.intp]  # A rising number for each, which is the same for those that tie.


def _sorted_with_ties(values: NDArray[Any], runs: NDArray[np.intp] | None = None) -> tuple[NDArray[np.intp], _Ties]:
    """The order of the values within each of the `runs`, and which of them tie."""
    order = values.argsort()
    if runs is not None and runs[0] != runs[-1]:
        order = order.take(runs.take(order).argsort(kind="stable"))
    values = values.take(order)
    repeats = np.zeros(len(values) + 1, bool)
    repeats[1:-1] = values[1:] == values[:-1]
    if runs is not None:
        repeats[1:-1] &= runs[1:] == runs[:-1]
    places = np.flatnonzero(repeats[:-1] | repeats[1:])
    return order, _Ties(places, np.cumsum(~repeats.take(places)))


def _plain(array: NDArray[Any]) -> NDArray[Any]:
    """Contiguous and aligned, as kernels take arrays."""
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy()


def _word_counts(lengths: NDArray[Any]) -> NDArray[np.int64]:
    counts: NDArray[np.int64] = (np.maximum(lengths, 1, dtype=np.int64) + (_WORD_BYTES - 1)) >> 3
    return counts


def hash_key(key: bytes) -> int:
    """What `KeyArray.hashes` gives for one key."""
    total = 0
    for start in range(0, len(key), _WORD_BYTES):
        word = int.from_bytes(key[start : start + _WORD_BYTES], "little")
        mixed = (((len(key) - start) * SPREAD ^ word) * FIRST_MIXER) & _ALL_BITS
        total += (mixed ^ (mixed >> 32)) * SECOND_MIXER
    return total & _ALL_BITS


class KeyIndex:
    """A hash table, with linear probing, that finds the position of each of some distinct keys."""

    def __init__(self, keys: KeyArray) -> None:
        self.keys = keys
        # Probes are short where slots are many, and small tables can afford that.
        slots_per_key = 8 if len(keys) <= 1 << 18 else 2
        bits = max(1, (slots_per_key * len(keys) - 1).bit_length())
        self._shift = 64 - bits
        # Each key as its home slot, with its position in the low bits, so that a plain sort orders both.
        places = keys.hashes()
        places >>= np.uint64(self._shift)
        places <<= np.uint64(31)
        ranks = np.arange(len(keys), dtype=np.uint32)
        places |= ranks
        places.sort()
        positions = places.astype(np.int32) & np.int32(2**31 - 1)
        places >>= np.uint64(31)
        # In that order, a key lands in its home slot or just after the key before it.
        slots = places.view(np.int64)
        slots -= ranks
        np.maximum.accumulate(slots, out=slots)
        slots += ranks
        # Probes do not wrap around: the table ends with an empty slot.
        self._slots = np.full(max(2**bits, int(slots.max(initial=0)) + 1) + 1, -1, np.int32)
        self._slots[slots] = positions

    def find(self, wanted: KeyArray) -> NDArray[np.int32]:
        """The position of each key, or -1."""
        if kernels := LIBRARY.loaded:
            positions = np.empty(len(wanted), np.int32)
            words, lengths, _ = wanted.kernel_arguments()
            kernels["find"](*self.keys.kernel_arguments(), self._slots, self._shift, words, lengths, positions)
            return positions
        slots = (wanted.hashes() >> np.uint64(self._shift)).view(np.int64)
        found = self._slots.take(slots)
        open_keys = np.flatnonzero(found >= 0)
        while len(open_keys):
            is_match = self.keys.take(found.take(open_keys)).equal(wanted.take(open_keys))
            open_keys = open_keys[~is_match]
            slots[open_keys] += 1
            found[open_keys] = candidates = self._slots.take(slots.take(open_keys))
            open_keys = open_keys[candidates >= 0]
        return found

    def find_one(self, key: bytes, absent: int = -1) -> int:
        """As `find`, without the fixed cost of whole-array arithmetic."""
        slot, keys = hash_key(key) >> self._shift, self.keys
        while (position := self._slots.item(slot)) >= 0 and keys.key(position) != key:
            slot += 1
        return absent if position < 0 else int(position)
