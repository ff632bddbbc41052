"""A shard's index and chunks, damaged so that their own checksums still fit."""

import contextlib
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numcodecs import blosc

import dz
from dz.store.shard import DamageError, ShardEncoder, ShardIndex, crc, index_bytes


def encoded(bodies, slots):
    encoder = ShardEncoder(slots)
    return b"".join(body + encoder.add(body) for body in bodies), encoder.finish()


@given(st.lists(st.binary(max_size=9), min_size=1, max_size=4), st.data())
def test_no_change_to_a_shards_index_goes_unnoticed(bodies, data):
    body, tail = encoded(bodies, 5)
    sound = ShardIndex.parse(tail, 5)
    assert [bytes(chunk[:-4]) for chunk in sound.checked_chunks(body, 0, len(bodies))] == bodies
    at = data.draw(st.integers(0, len(tail) - 1))
    changed = tail[:at] + data.draw(st.binary(max_size=2).filter(lambda new: new != tail[at : at + 1])) + tail[at + 1 :]
    with contextlib.suppress(DamageError):
        assert ShardIndex.parse(changed, 5).digest(len(bodies)) != sound.digest(len(bodies))


@given(st.lists(st.sampled_from([0, 1, 4, 9, 2**40, 2**63, 2**64 - 1]), min_size=6, max_size=6), st.binary(max_size=30))
def test_an_index_of_nonsense_with_a_sound_checksum_gives_only_checked_chunks(numbers, body):
    index = np.array(numbers, "<u8").tobytes()
    data = bytes(12) + index + crc(index).to_bytes(4, "little")
    assert len(data) == index_bytes(3)
    with contextlib.suppress(DamageError):
        tail = ShardIndex.parse(data, 3)
        start, stop = tail.byte_range(0, 3)
        for chunk in tail.checked_chunks(body[start:stop], 0, 3):
            assert crc(chunk[:-4]) == int.from_bytes(chunk[-4:], "little")


def with_int32(offset, value):
    return lambda body: body[:offset] + struct.pack("<i", value) + body[offset + 4 :]


def recompressed(change):
    return lambda body: blosc.compress(change(blosc.decompress(body)), b"lz4", 5, 0)


NUMBERS = dz.from_numpy({"x": np.arange(50)})
TEXT = dz.from_numpy({"x": np.arange(50).astype(str)})
ONE_HOTS = dz.from_numpy({"x": np.arange(50).astype(str)}).one_hot("x")

FORGERIES = {
    "shorter than a header": (NUMBERS, lambda body: body[:9]),
    "shorter than its header says": (NUMBERS, lambda body: body[:40]),
    "fewer decoded bytes": (NUMBERS, recompressed(lambda data: data[:400])),
    "a block beyond its end": (NUMBERS, lambda body: with_int32(16, 2**30)(with_int32(12, 2**31 - 1)(body))),
    "gigabytes of text": (TEXT, with_int32(4, 2**31 - 99)),
    "a negative size": (TEXT, with_int32(4, -5)),
    "billions of strings": (TEXT, recompressed(with_int32(0, 2**31 - 1))),
    "a string of negative length": (TEXT, recompressed(with_int32(4, -7))),
    "one-hots that are not a block for each row": (ONE_HOTS, recompressed(lambda data: data)),
}


@pytest.mark.parametrize(("pipeline", "change"), FORGERIES.values(), ids=FORGERIES)
def test_a_forged_last_chunk_is_called_corrupt(tmp_path, pipeline, change):
    layout = pipeline.write(tmp_path / "s").manifest.layout
    slots = layout.shard_rows // layout.arrays[0].chunk_rows
    (path,) = (path for path in (tmp_path / "s/train/x/c").rglob("*") if path.is_file())
    body = path.read_bytes()[: -index_bytes(slots) - 4]
    path.write_bytes(b"".join(encoded([change(body)], slots)))
    store = dz.open(tmp_path / "s")
    for read in (store.verify, lambda: store["train"][3], lambda: list(store["train"].loader(8, shuffle=True))):
        with pytest.raises(dz.CorruptStoreError, match="shard 0"):
            read()
