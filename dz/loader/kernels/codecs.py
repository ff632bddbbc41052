"""Parts of kernels that check and decode one chunk. They stay within the sizes given, whatever the bytes say."""

from dz.core.kernels.intrinsics import apart, inlined, low_zeros
from dz.loader.kernels.instructions import (
    CRC_LANE_BYTES,
    JOINED_ITEMS,
    copy,
    crc_of_byte,
    crc_of_empty_lane,
    crc_of_word,
    fill,
    join_2_planes,
    join_4_planes,
    join_8_planes,
    load_8,
    load_16,
    load_32,
    load_64,
    store_8,
    store_16,
    store_32,
)
from dz.loader.kernels.records import DECLINED, DONE

_ALL_32 = 0xFFFF_FFFF
_HEADER_BYTES = 16
_SHUFFLED, _COPIED, _UNSPLIT, _LZ4 = 0x01, 0x02, 0x10, 0x20  # Blosc's flags.
# A token for three literals and a long match; the end of a 1.0 and a zero; and the offset 1.
_LONE_ONE, _LONE_ONE_BYTES = 0x0001_003F_803F, 6


@apart
def crc32c(data: int, count: int) -> int:
    """Three lanes at a time, since the instruction takes three cycles and a new one can start in each."""
    crc, end = _ALL_32, data + count
    while data + 3 * CRC_LANE_BYTES <= end:
        second = third = 0
        for at in range(data, data + CRC_LANE_BYTES, 8):
            crc = crc_of_word(crc, load_64(at))
            second = crc_of_word(second, load_64(at + CRC_LANE_BYTES))
            third = crc_of_word(third, load_64(at + 2 * CRC_LANE_BYTES))
        crc = crc_of_empty_lane(crc_of_empty_lane(crc) ^ second) ^ third
        data += 3 * CRC_LANE_BYTES
    while data + 8 <= end:
        crc = crc_of_word(crc, load_64(data))
        data += 8
    for at in range(data, end):
        crc = crc_of_byte(crc, load_8(at))
    return crc ^ _ALL_32


@inlined
def _length(nibble: int, source: int, source_end: int) -> tuple[int, int]:
    """A length of LZ4, which from 15 up goes on in the bytes at `source`; and the address after those."""
    length, byte = nibble, 255 if nibble == 15 else 0
    while byte == 255 and source < source_end:
        byte = load_8(source)
        length += byte
        source += 1
    return length, source


@inlined
def _copy_match(target: int, offset: int, count: int, room: int) -> None:
    """Repeat the `offset` bytes before `target`."""
    if offset >= 16 and count + 16 <= room:
        for at in range(target, target + count, 16):
            copy(at, at - offset, 16)
    elif offset == 1:
        fill(target, load_8(target - 1), count)
    else:
        source, end = target - offset, target + count
        while target < end:
            step = min(target - source, end - target)
            copy(target, source, step)
            target += step


@inlined
def decode_lz4(source: int, source_bytes: int, target: int, target_bytes: int, is_cleared: bool) -> int:
    """Decode one LZ4 block. With `is_cleared`, the target holds zeros, so runs of them are passed over."""
    source_end, first, end = source + source_bytes, target, target + target_bytes
    while source < source_end:
        if is_cleared and source + 14 <= source_end and target + 4 <= end:
            word, more = load_64(source), load_64(source + _LONE_ONE_BYTES)
            if word & 0xFFFF_FFFF_FFFF == _LONE_ONE and more != -1:
                # Most sequences of `row-lz4` are this one, and it needs no branch that depends on the data.
                full_bytes = low_zeros(~more) >> 3
                store_16(target, 0x3F80)
                target += 3 + 19 + 255 * full_bytes + ((more >> (8 * full_bytes)) & 255)
                source += _LONE_ONE_BYTES + full_bytes + 1
                continue
        token = load_8(source)
        literals, source = _length(token >> 4, source + 1, source_end)
        if source + literals > source_end or target + literals > end:
            return DECLINED
        if not is_cleared and literals <= 16 and source + 16 <= source_end and target + 16 <= end:
            copy(target, source, 16)
        else:
            copy(target, source, literals)
        source, target = source + literals, target + literals
        if source + 2 > source_end:
            break
        offset = load_16(source)
        count, source = _length(token & 15, source + 2, source_end)
        count += 4
        if not 0 < offset <= target - first or target + count > end:
            return DECLINED
        if not is_cleared:
            _copy_match(target, offset, count, end - target)
        elif offset != 1 or load_8(target - 1) != 0:
            _copy_match(target, offset, count, 0)
        target += count
    return DONE if source == source_end and target == end else DECLINED


@apart
def _decode_stream(source: int, source_bytes: int, target: int, target_bytes: int) -> int:
    if source_bytes == target_bytes:
        copy(target, source, target_bytes)
        return DONE
    return decode_lz4(source, source_bytes, target, target_bytes, False)


@apart
def _unshuffle(source: int, target: int, count: int, item_bytes: int) -> None:
    """Undo Blosc's shuffle, which puts the first byte of every item first, then the second, and so on."""
    items, joined = count // item_bytes, 0
    while joined + JOINED_ITEMS <= items:
        if item_bytes == 2:
            join_2_planes(target + 2 * joined, source + joined, items)
        elif item_bytes == 4:
            join_4_planes(target + 4 * joined, source + joined, items)
        elif item_bytes == 8:
            join_8_planes(target + 8 * joined, source + joined, items)
        else:
            break
        joined += JOINED_ITEMS
    for item in range(joined, items):
        for plane in range(item_bytes):
            store_8(target + item * item_bytes + plane, load_8(source + plane * items + item))
    whole = items * item_bytes
    copy(target + whole, source + whole, count - whole)


@apart
def decode_blosc(frame: int, frame_bytes: int, target: int, target_bytes: int, scratch: int) -> int:
    """Decode a Blosc frame of LZ4 blocks. `scratch` has room for `target_bytes`."""
    if frame_bytes < _HEADER_BYTES or load_8(frame) != 2 or load_32(frame + 4) != target_bytes:
        return DECLINED
    flags, item_bytes, block_bytes = load_8(frame + 2), load_8(frame + 3), load_32(frame + 8)
    if flags & ~(_SHUFFLED | _COPIED | _UNSPLIT) != _LZ4 or not item_bytes or not block_bytes:
        return DECLINED
    if flags & _COPIED:
        if frame_bytes != _HEADER_BYTES + target_bytes:
            return DECLINED
        copy(target, frame + _HEADER_BYTES, target_bytes)
        return DONE
    blocks = (target_bytes + block_bytes - 1) // block_bytes
    if _HEADER_BYTES + 4 * blocks > frame_bytes:
        return DECLINED
    is_shuffled = flags & _SHUFFLED and item_bytes > 1
    for block in range(blocks):
        at, block_target = load_32(frame + _HEADER_BYTES + 4 * block), target + block * block_bytes
        count = min(block_bytes, target_bytes - block * block_bytes)
        is_split = not flags & _UNSPLIT and count == block_bytes and item_bytes <= 16 and count // item_bytes >= 128
        streams = item_bytes if is_split else 1
        if count % streams:
            return DECLINED
        for stream in range(streams):
            if at + 4 > frame_bytes or at + 4 + load_32(frame + at) > frame_bytes:
                return DECLINED
            stream_bytes = load_32(frame + at)
            stream_target = (scratch if is_shuffled else block_target) + stream * (count // streams)
            if _decode_stream(frame + at + 4, stream_bytes, stream_target, count // streams) != DONE:
                return DECLINED
            at += 4 + stream_bytes
        if is_shuffled:
            _unshuffle(scratch, block_target, count, item_bytes)
    return DONE


@apart
def spread_records(frame: int, frame_bytes: int, target: int, rows: int, record_bytes: int) -> int:
    """Copy each record of a frame in `row-lz4` to a row of its own, as `store.sparse.spread` does."""
    if _HEADER_BYTES + 4 * rows > frame_bytes:
        return DECLINED
    for row in range(rows):
        at = load_32(frame + _HEADER_BYTES + 4 * row)
        if at + 4 > frame_bytes:
            return DECLINED
        count = load_32(frame + at)
        if 4 + count > min(record_bytes, frame_bytes - at):
            return DECLINED
        store_32(target + row * record_bytes, count)
        copy(target + row * record_bytes + 4, frame + at + 4, count)
    return DONE
