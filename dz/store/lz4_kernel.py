"""`store.sparse.Encoder.encode` as one loop. That module explains the format."""

import numpy as np

from dz.core.kernels.intrinsics import ByteRows, Bytes, IntRows, Ints, Longs, address_of, copy_words, inlined, put_word
from dz.core.schema import Array

# The sequence of a lone 1.0: a token with 3 literals, those, the offset 1, and the start of a long match's length.
_LONE = int.from_bytes(bytes([3 << 4, 0x80, 0x3F, 0, 1, 0, 255, 255]), "little", signed=True)


@inlined
def _more(out: Array, at: int, length: int) -> int:
    """Carry on a length from 15 up."""
    while length >= 15 + 255:
        out[np.uint64(at)], at, length = 255, at + 1, length - 255
    out[np.uint64(at)] = max(length - 15, 0)
    return at + (length >= 15)


def encode(items: IntRows, hot: IntRows, dense: ByteRows, starts: Ints, out: Bytes, sizes: Longs) -> int:
    """Write a record for each row to `out`, and return their total size.

    Each of `items` is its first byte in a row, its length, and where it comes from: for a run, a place in `dense`;
    for a 1.0, a column of `hot` and the first byte of its line. `starts` is room for one number an item.
    """
    at, last = 0, len(items) - 1
    row, target = items[last, 0], address_of(out)
    for number in range(len(sizes)):
        for item in range(last + 1):
            index = hot[number, np.uint64(items[item, 2])] if items[item, 1] == 2 else -1
            starts[item] = items[item, 0] if index < 0 else 4 * index + items[item, 3]
        record, first, at = at, 0, at + 4
        for item in range(last + 1):
            stop, zeros = row, 4
            if item < last:
                stop = starts[item] + items[item, 1] + 1
                zeros = min(starts[item + 1], row - 5) - stop
                if stop > row - 12 or zeros < 4:
                    continue
                is_lone = (first == item) & (items[item, 1] == 2) & (zeros < 4 + 15 + 3 * 255)
                if is_lone and hot[number, np.uint64(items[item, 2])] >= 0:
                    more = (zeros - 4 + 240) // 255
                    put_word(target + at, _LONE | min(zeros - 4, 15))
                    out[np.uint64(at + 5 + more)] = zeros - 4 + 240 - 255 * more if more else 0
                    at, first = at + 6 + more, item + 1
                    continue
            begin = min(starts[np.uint64(first)], row - 5)
            out[np.uint64(at)] = min(stop - begin, 15) << 4 | min(zeros - 4, 15)
            at = _more(out, at + 1, stop - begin)
            cleared = at
            while cleared < at + stop - begin + 2:
                put_word(target + cleared, 0)
                cleared += 8
            for inner in range(first, item + 1):
                own = np.uint64(inner)
                place, length, source = at + starts[own] - begin, items[own, 1], items[own, 2]
                if length >= 8:
                    copy_words(address_of(dense) + number * dense.shape[1] + source, target + place, length)
                elif length != 2:
                    for byte in range(length):
                        out[np.uint64(place + byte)] = dense[number, np.uint64(source + byte)]
                elif hot[number, np.uint64(source)] >= 0:
                    out[np.uint64(place)], out[np.uint64(place + 1)] = 0x80, 0x3F
            at, first = at + stop - begin, item + 1
            if item < last:
                out[np.uint64(at)] = 1
                at = _more(out, at + 2, zeros - 4)
        for byte in range(4):
            out[np.uint64(record + byte)] = (at - record - 4) >> 8 * byte
        sizes[number] = at - record
    return at


KERNELS = (encode,)
