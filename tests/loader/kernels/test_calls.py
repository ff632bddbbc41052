"""Each kernel against its twin, or against the library that it stands in for."""

import google_crc32c
import numpy as np
import pytest
from numcodecs import blosc

from dz.core.schema import Field
from dz.loader.kernels.calls import address, chunk_table, coding_table
from dz.steps.expressions import Concatenation, OneHot, Slot
from dz.store import sparse
from dz.store.layout import ArraySpec

GUARD = 0xA5


def guarded(shape, dtype):
    """An array of leftovers, and a check that nothing around it was written."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    memory = np.full(size + 256, GUARD, "u1")
    return memory[128:-128].view(dtype).reshape(shape), lambda: set(memory[:128]) | set(memory[-128:]) == {GUARD}


@pytest.mark.parametrize("size", [0, 1, 7, 8, 1535, 1536, 1537, 3079, 100_003])
def test_a_chunk_passes_with_its_crc32c_and_fails_with_any_other_byte(compiled, size):
    rng = np.random.default_rng(size)
    checksum = google_crc32c.value(body := rng.bytes(size))
    data = np.frombuffer(b"pad" + body + checksum.to_bytes(4, "little"), "u1").copy()
    table = chunk_table(np.array([[3, size + 4]]), np.array([checksum]))
    assert compiled.check_chunks(data, table)
    assert not compiled.check_chunks(data[:-1], table)
    for at in [3, len(data) - 1, *rng.integers(3, len(data), 20)]:
        data[at] ^= 0x10
        assert not compiled.check_chunks(data, table)
        data[at] ^= 0x10


def samples(rng, count):
    yield rng.integers(0, 256, count, "u1")
    yield np.zeros(count, "u1")
    yield rng.integers(0, 256, count, "u1") * (rng.random(count) < 0.05)
    for period in (2, 7, 40):
        yield np.resize(rng.integers(0, 256, period, "u1"), count) + (rng.random(count) < 0.01)


@pytest.mark.parametrize("dtype", ["u1", "i2", "f4", "i8", "c16"])
@pytest.mark.parametrize("shuffle", [0, 1])
def test_blosc_frames_decode_as_blosc_does_and_damaged_ones_stay_in_bounds(compiled, dtype, shuffle):
    rng, item_bytes = np.random.default_rng(0), np.dtype(dtype).itemsize
    for rows, block_bytes in [(1, 0), (37, 0), (4096, 0), (70_001, 20_000)]:
        coding = coding_table([ArraySpec("x", "x", Field(np.dtype(dtype)), rows, "lz4")])
        for data in samples(rng, rows * item_bytes):
            chunk = bytearray(blosc.compress(data, b"lz4", 5, shuffle, block_bytes or len(data), item_bytes) + bytes(4))
            out, is_untouched_around = guarded(2 * len(data), "u1")
            assert compiled.decode_chunks([memoryview(chunk)] * 2, coding, out)
            assert out.tobytes() == 2 * data.tobytes()
            for _ in range(5):
                chunk[rng.integers(min(len(chunk), 60))] = rng.integers(256)
                compiled.decode_chunks([memoryview(chunk)] * 2, coding, out)
            assert is_untouched_around()


def random_expansion(rng, dtype, axes):
    """Plain runs and one-hots in any order, and a table for them in which some codes are unknown."""
    parts, table = [], {}
    for number in range(rng.integers(1, 7)):
        if number == 0 or rng.random() < 0.6:
            width = int(rng.choice([1, 3, 70, 700, 40_000], p=[0.2, 0.2, 0.2, 0.35, 0.05]))
            table[f"s{number}"] = rng.integers(-1, width, (32, *axes))
            parts.append(OneHot(Slot(f"s{number}", Field(np.dtype("i8"), axes)), width))
        else:
            shape = (*axes, int(rng.integers(1, 6)))
            table[f"s{number}"] = rng.normal(size=(32, *shape)).round(int(rng.integers(2)))
            parts.append(Slot(f"s{number}", Field(np.dtype("f8"), shape)))
    parts = [parts[place] for place in rng.permutation(len(parts))]
    width = sum(part.type.shape[-1] for part in parts)
    return Concatenation(tuple(parts), Field(np.dtype(dtype), (*axes, width))).expansion, table


@pytest.mark.parametrize("axes", [(), (3,)])
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1"])
def test_packed_rows_expand_as_in_numpy(compiled, dtype, axes):
    rng = np.random.default_rng(1)
    for _ in range(15):
        expansion, table = random_expansion(rng, dtype, axes)
        table = {slot: values.astype(dtype) if values.dtype.kind == "f" else values for slot, values in table.items()}
        expected, picks = np.empty((32, *expansion.type.shape), dtype), rng.integers(0, 32, 9)
        expansion.write(table, expected)
        out, is_untouched_around = guarded(expected[picks].shape, dtype)
        assert compiled.expand(expansion, expansion.pack(table), picks, out)
        assert out.tobytes() == expected[picks].tobytes() and is_untouched_around()
        assert not compiled.expand(expansion, expansion.pack(table), picks + 32, out)


@pytest.mark.parametrize("axes", [(), (3,)])
def test_records_inflate_to_the_rows_that_were_encoded(compiled, axes):
    rng, tried = np.random.default_rng(2), 0
    while tried < 25:
        expansion, table = random_expansion(rng, "f4", axes)
        if not (record_bytes := sparse.record_bytes(expansion)):
            continue
        tried += 1
        expected, picks = np.empty((32, *expansion.type.shape), "f4"), rng.permutation(32)
        expansion.write(table, expected)
        bodies = sparse.chunks(*sparse.Encoder(expansion).encode(expansion.pack(table)), 16, expansion.type.row_bytes)
        records = np.zeros((32, record_bytes), "u1")
        coding = coding_table([ArraySpec("x", "x", expansion.type, 16, "row-lz4", record_bytes)])
        assert compiled.decode_chunks([memoryview(body + bytes(4)) for body in bodies], coding, records)
        out, is_untouched_around = guarded(expected.shape, "f4")
        assert compiled.inflate(records, picks, out)
        assert out.tobytes() == expected[picks].tobytes()
        for _ in range(20):
            records[picks[0], rng.integers(4, 24)] = rng.choice([0, 15, 255, rng.integers(256)])
            compiled.inflate(records, picks[:1], out[-1:])
        assert is_untouched_around()


@pytest.mark.parametrize(
    ("dtype", "shape"), [("?", ()), ("i2", ()), ("f4", ()), ("M8[s]", ()), ("u1", (3,)), ("f4", (7, 50))]
)
def test_rows_are_gathered_and_placed_as_by_take(compiled, dtype, shape):
    rng = np.random.default_rng(3)
    values = rng.integers(0, 2 if dtype == "?" else 100, (200, *shape)).astype(dtype)
    rows = np.array([*range(5, 60), 190, 101, 101, 199])
    out, is_untouched_around = guarded(values[rows].shape, dtype)
    assert compiled.gather([(values, out)], rows) and np.array_equal(out, values[rows])
    assert not compiled.gather([(values, out)], rows + 1) and not compiled.gather([(values, out)], rows - 6)
    later = values[100:].copy()
    out[:] = out[0]
    compiled.place_rows([address(values), address(later) - later.nbytes], rows, [0, 55, 59], False, out)
    assert np.array_equal(out, values[rows]) and is_untouched_around()
