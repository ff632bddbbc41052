"""Kernels that fill a shuffle buffer: they read chunks, check them, decode them, and place their rows.

`rows` is the address of row numbers. They are cut into `stretches`, each within one chunk or one reply, and `edges`
is the address of the places where those start, and where the last one stops. `rising` says that the rows do.
"""

from dz.core.kernels.intrinsics import apart, inlined
from dz.loader.kernels.codecs import crc32c, decode_blosc, spread_records
from dz.loader.kernels.collating import take_rows
from dz.loader.kernels.instructions import (
    chunk_at,
    close_file,
    coding_at,
    copy,
    load_32,
    load_64,
    open_file,
    read_file,
    store_64,
)
from dz.loader.kernels.records import BLOSC, DECLINED, DONE, RAW, SLACK_BYTES, ChunkCoding, ChunkPlace

_CHECKSUM_BYTES = 4


@inlined
def _is_range(rows: int, count: int, rising: int) -> bool:
    return count == 1 or (rising != 0 and load_64(rows + 8 * (count - 1)) - load_64(rows) == count - 1)


@apart
def _place_rows(origin: int, rows: int, count: int, is_range: bool, target: int, row_bytes: int) -> None:
    """Copy some rows of an array whose row 0 would lie at `origin`."""
    if is_range:
        copy(target, origin + load_64(rows) * row_bytes, count * row_bytes)
    else:
        take_rows(origin, rows, count, target, row_bytes)


@inlined
def _is_sound(body: int, trailer: int, chunk: ChunkPlace) -> bool:
    return load_32(trailer) == chunk.checksum and crc32c(body, chunk.length - _CHECKSUM_BYTES) == chunk.checksum


@inlined
def _decode(body: int, count: int, coding: ChunkCoding, target: int, scratch: int) -> int:
    decoded_bytes = coding.chunk_rows * coding.row_bytes
    if coding.codec == RAW:
        if count != decoded_bytes:
            return DECLINED
        copy(target, body, count)
        return DONE
    if coding.codec == BLOSC:
        return decode_blosc(body, count, target, decoded_bytes, scratch)
    return spread_records(body, count, target, coding.chunk_rows, coding.row_bytes)


@inlined
def _read_chunk(
    descriptor: int, chunk: ChunkPlace, coding: ChunkCoding, target: int, scratch: int, part_bytes: int
) -> int:
    """Read, check and decode a whole chunk. `scratch` is two parts of `part_bytes`, and then `SLACK_BYTES`."""
    count = chunk.length - _CHECKSUM_BYTES
    if not 0 <= count <= part_bytes or (coding.codec == RAW and count != coding.chunk_rows * coding.row_bytes):
        return DECLINED
    body = target if coding.codec == RAW else scratch
    buffers = scratch + 2 * part_bytes
    trailer = buffers + SLACK_BYTES // 2
    store_64(buffers, body)
    store_64(buffers + 8, count)
    store_64(buffers + 16, trailer)
    store_64(buffers + 24, _CHECKSUM_BYTES)
    if read_file(descriptor, buffers, 2, chunk.offset) != chunk.length or not _is_sound(body, trailer, chunk):
        return DECLINED
    return DONE if coding.codec == RAW else _decode(body, count, coding, target, scratch + part_bytes)


def read_rows(
    coding_table: int,
    targets: int,
    arrays: int,
    chunk_tables: int,
    rows: int,
    edges: int,
    stretches: int,
    rising: int,
    scratch: int,
    part_bytes: int,
) -> int:
    """Write rows of some arrays from their files to `targets`, an address for each. Return the bytes that were read.

    For each stretch, `chunk_tables` has the address of a `ChunkPlace` for each array. `scratch` is three parts of
    `part_bytes`, which hold any chunk as stored or as decoded, and then `SLACK_BYTES`.
    """
    total = 0
    for array in range(arrays):
        coding, path, descriptor, status = coding_at(coding_table, array), 0, -1, DONE
        for stretch in range(stretches):
            chunk = chunk_at(load_64(chunk_tables + 8 * stretch), array)
            if chunk.path != path:
                if descriptor >= 0:
                    close_file(descriptor)
                path, descriptor = chunk.path, open_file(chunk.path)
            start = load_64(edges + 8 * stretch)
            wanted, count = rows + 8 * start, load_64(edges + 8 * stretch + 8) - start
            target = load_64(targets + 8 * array) + start * coding.row_bytes
            is_range = _is_range(wanted, count, rising)
            is_whole = is_range and count == coding.chunk_rows
            decoded = target if is_whole else scratch
            status = _read_chunk(descriptor, chunk, coding, decoded, scratch + part_bytes, part_bytes)
            if status != DONE:
                break
            if not is_whole:
                first_row = load_64(wanted) // coding.chunk_rows * coding.chunk_rows
                _place_rows(decoded - first_row * coding.row_bytes, wanted, count, is_range, target, coding.row_bytes)
            total += chunk.length
        if descriptor >= 0:
            close_file(descriptor)
        if status != DONE:
            return DECLINED
    return total


def check_chunks(data: int, data_bytes: int, chunk_table: int, count: int) -> int:
    """Check some chunks of `data`, which a table of `ChunkPlace` lists."""
    for number in range(count):
        chunk = chunk_at(chunk_table, number)
        if not (0 <= chunk.offset <= data_bytes and _CHECKSUM_BYTES <= chunk.length <= data_bytes - chunk.offset):
            return DECLINED
        body = data + chunk.offset
        if not _is_sound(body, body + chunk.length - _CHECKSUM_BYTES, chunk):
            return DECLINED
    return DONE


def decode_chunks(data: int, lengths: int, count: int, coding_table: int, target: int, scratch: int) -> int:
    """Decode `count` checked chunks that lie end to end. `scratch` has room for a decoded one."""
    coding = coding_at(coding_table, 0)
    for chunk in range(count):
        length = load_64(lengths + 8 * chunk)
        if _decode(data, length - _CHECKSUM_BYTES, coding, target, scratch) != DONE:
            return DECLINED
        data += length
        target += coding.chunk_rows * coding.row_bytes
    return DONE


def place_rows(origins: int, rows: int, edges: int, stretches: int, rising: int, target: int, row_bytes: int) -> int:
    """Copy rows from decoded replies. For each stretch, `origins` has the address at which row 0 would lie."""
    for stretch in range(stretches):
        start = load_64(edges + 8 * stretch)
        wanted, count = rows + 8 * start, load_64(edges + 8 * stretch + 8) - start
        is_range = _is_range(wanted, count, rising)
        _place_rows(load_64(origins + 8 * stretch), wanted, count, is_range, target + start * row_bytes, row_bytes)
    return DONE


KERNELS = (read_rows, check_chunks, decode_chunks, place_rows)
