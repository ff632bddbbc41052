"""Damage of every kind raises, in `verify`, in indexing and in the loader. Zarr alone reads most of it as zeros."""

import json

import numpy as np
import pytest

import dz
from tests.support import everything

SHARD = "s/train/x/c/1/0"

pytestmark = pytest.mark.usefixtures("small_shards")


def write(place, name="s", seed=0, rows=900, **options):
    """Noise is stored raw and zeros are compressed, so both kinds of chunk are there."""
    columns = {"x": np.random.default_rng(seed).random((rows, 4)), "y": np.zeros(rows, "i8")}
    return dz.from_numpy(columns).write(place / name, storage_options=place.options, **options)


def reopen(place):
    return dz.open(place / "s", storage_options=place.options)


def flip(data, at):
    data = bytearray(data)
    data[at] ^= 4
    return bytes(data)


def make_stale(place):
    old = place.get(SHARD)
    write(place, seed=1, mode="overwrite")
    place.put(SHARD, old)


def take_from_another_store(place):
    write(place, "t", seed=1)
    place.put(SHARD, place.get("t" + SHARD[1:]))


def splice_in_a_valid_chunk(place):
    """The index and this chunk's own checksum are both sound."""
    write(place, "t", seed=1)
    ours, theirs = place.get(SHARD), place.get("t" + SHARD[1:])
    codec = json.loads(place.get("s/train/x/zarr.json"))["codecs"][0]["configuration"]
    length = codec["chunk_shape"][0] * 4 * 8 + 4
    place.put(SHARD, theirs[:length] + ours[length:])


DAMAGE = {
    "flipped bit in a chunk": lambda place: place.put(SHARD, flip(place.get(SHARD), 100)),
    "flipped bit in the index": lambda place: place.put(SHARD, flip(place.get(SHARD), -10)),
    "lost": lambda place: place.delete(SHARD),
    "empty": lambda place: place.put(SHARD, b""),
    "cut at the end": lambda place: place.put(SHARD, place.get(SHARD)[:-1]),
    "cut at the start": lambda place: place.put(SHARD, place.get(SHARD)[1:]),
    "padded": lambda place: place.put(SHARD, place.get(SHARD) + b"\0"),
    "zeroed": lambda place: place.put(SHARD, bytes(len(place.get(SHARD)))),
    "swapped with its neighbour": lambda place: place.put(SHARD, place.get("s/train/x/c/0/0")),
    "of another field": lambda place: place.put(SHARD, place.get("s/train/y/c/1")),
    "stale": make_stale,
    "of another store": take_from_another_store,
    "with a chunk of another store": splice_in_a_valid_chunk,
}
READERS = {
    "verify": lambda store: store.verify(),
    "slice": lambda store: everything(store["train"]),
    "loader": lambda store: list(store["train"].loader(64)),
    "shuffled loader": lambda store: list(store["train"].loader(64, shuffle=True)),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_shard_is_named_by_every_reader(place, damage):
    write(place).verify()
    DAMAGE[damage](place)
    for read in READERS.values():
        with pytest.raises(dz.CorruptStoreError, match=r'field "x".*shard 1'):
            read(reopen(place))


def test_verify_notices_a_flip_in_any_byte_of_a_shard(tmp_path):
    dz.from_numpy({"x": np.arange(600, dtype="i2") // 50}).write(tmp_path / "s")
    path = tmp_path / "s/train/x/c/0"
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(flip(sound, at))
        with pytest.raises(dz.CorruptStoreError):
            dz.open(tmp_path / "s").verify()


def test_a_store_of_less_than_one_chunk_is_told_from_another(place):
    write(place, rows=3)
    write(place, "t", seed=1, rows=3)
    place.put("s/train/x/c/0/0", place.get("t/train/x/c/0/0"))
    for read in READERS.values():
        with pytest.raises(dz.CorruptStoreError, match=r'field "x".*shard 0'):
            read(reopen(place))


def test_a_last_shard_from_before_an_append_is_stale(place, tmp_path):
    def append(number):
        np.save(tmp_path / f"{number}.npy", np.arange(10) + number)
        dz.read_npy(tmp_path / "*.npy").write(place / "s", mode="append", storage_options=place.options)

    append(1)
    old = place.get("s/train/x/c/0")
    append(2)
    place.put("s/train/x/c/0", old)
    for read in READERS.values():
        with pytest.raises(dz.CorruptStoreError, match=r'field "x".*shard 0'):
            read(reopen(place))


def test_a_store_that_is_overwritten_while_open_never_gives_the_new_rows(place):
    dataset = write(place)["train"]
    dataset[0]
    write(place, seed=1, mode="overwrite")
    for read in (lambda: everything(dataset), lambda: list(dataset.loader(64, shuffle=True))):
        with pytest.raises(dz.CorruptStoreError, match="overwritten"):
            read()


@pytest.mark.parametrize("change", [lambda text: text[:-9], lambda text: text.replace(b"900", b"899")])
def test_a_damaged_manifest_is_refused(place, change):
    write(place)
    place.put("s/zarr.json", change(place.get("s/zarr.json")))
    with pytest.raises(dz.CorruptStoreError, match=r"zarr\.json"):
        reopen(place)
    write(place, mode="overwrite").verify()


@pytest.mark.parametrize("name", ["s/train/x/zarr.json", "s/train/zarr.json"])
def test_verify_notices_that_other_readers_have_lost_their_metadata(place, name):
    write(place)
    place.delete(name)
    with pytest.raises(dz.CorruptStoreError, match=r"zarr\.json"):
        reopen(place).verify()


@pytest.mark.parametrize("mode", [None, "create", "append"])
def test_a_newer_format_says_to_upgrade(place, mode):
    write(place)
    root = json.loads(place.get("s/zarr.json"))
    root["attributes"]["dz"]["format"] = 3
    place.put("s/zarr.json", json.dumps(root).encode())
    with pytest.raises(dz.StoreError, match="Upgrade dz"):
        write(place, mode=mode) if mode else reopen(place)
