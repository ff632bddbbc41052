"""Damages one shard of a small store. Every way of reading it must give the right rows or a `DzError`."""

import contextlib
import functools
import json
import pathlib
import tempfile
from unittest import mock

import google_crc32c
import numpy as np
from numcodecs import blosc

import dz
from dz.store import layout

ROWS = 333
ABSENT = 2**64 - 1
EDGES = [0, 1, 3, 4, 5, 15, 16, 2**31 - 1, 2**31, 2**32, 2**39, 2**40 - 1, 2**62, 2**63, ABSENT - 1, ABSENT]


@functools.cache
def sound_store(kind):
    """The files of a store, and its rows. Between them the kinds have every codec, text, and windows."""
    rng = np.random.default_rng(0)
    columns = {
        "id": np.arange(ROWS),
        "noise": rng.random((ROWS, 4)),
        "zeros": np.zeros((ROWS, 24), "i4"),
        "text": np.array([f"é{n}" * (n % 4) for n in range(ROWS)], object),
    }
    pipeline = dz.from_numpy(columns)
    if kind == "one_hot":
        pipeline = pipeline.one_hot("text", max_categories=100).select(id="id", x=["text"])
    elif kind == "windows":
        pipeline = pipeline.drop("text").window(["noise"], 5, order="id")
    sizes = mock.patch.multiple(layout, CHUNK_BYTES=2048, SHARD_BYTES=32768)
    with tempfile.TemporaryDirectory() as folder, sizes:
        rows = pipeline.write(folder, compact=kind == "windows", progress=False)["train"][:]
        files = (path for path in pathlib.Path(folder).rglob("*") if path.is_file())
        return {str(path.relative_to(folder)): path.read_bytes() for path in files}, rows


def crc(data):
    return google_crc32c.value(bytes(data)).to_bytes(4, "little")


def scramble(rng, data):
    """Bytes with a few changed, cut out, or put in."""
    data = bytearray(data)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(min(len(data), rng.choice([24, 1 << 20])) + 1))
        at = len(data) - at if rng.random() < 0.3 else at
        removed = int(rng.choice([1, 1, 4, 0, len(data)]))
        data[at : at + removed] = rng.bytes(removed if removed < 5 and rng.random() < 0.7 else rng.integers(6))
    return bytes(data)


def forge(rng, shard, slots, compressed):
    """A shard with another chunk or index, whose checksums all fit. Only the manifest can tell."""
    index = np.frombuffer(shard[-16 * slots - 4 : -4], "<u8").reshape(slots, 2).copy()
    chunks = [shard[offset : offset + length] for offset, length in index.tolist() if offset != ABSENT]
    # The last chunk is the likeliest to get through: if it is not full, the manifest has only a checksum of its rows.
    slot = len(chunks) - 1 if rng.random() < 0.6 else rng.integers(len(chunks))
    change = rng.integers(5)
    if change < 2:
        body = scramble(rng, chunks[slot][:-4])
        chunks[slot] = body + crc(body)
    elif change == 2:
        chunks[slot] = chunks[rng.integers(len(chunks))]
    elif change == 4 and compressed:
        body = blosc.compress(blosc.decompress(chunks[slot][:-4]), b"lz4", int(rng.integers(10)), 0)
        chunks[slot] = body + crc(body)
    lengths = np.array([len(chunk) for chunk in chunks])
    index[: len(chunks)] = np.stack([lengths.cumsum() - lengths, lengths], axis=1)
    if change == 3:
        slot, column = rng.choice([slot, rng.integers(slots)]), rng.integers(2)
        near = (int(index[slot, column]) + int(rng.integers(-8, 9))) % 2**64
        index[slot, column] = EDGES[rng.integers(len(EDGES))] if rng.random() < 0.7 else near
    checksums = b"".join(chunk[-4:] for chunk in chunks).ljust(4 * slots, b"\0")
    return b"".join([*chunks, checksums, index.tobytes(), crc(index.tobytes())])


def slots_in_shard(files, name):
    array = json.loads(files[name.partition("/c/")[0] + "/zarr.json"])
    shard_rows = array["chunk_grid"]["configuration"]["chunk_shape"][0]
    return shard_rows // array["codecs"][0]["configuration"]["chunk_shape"][0]


def check(batch, rows, wanted):
    for name, values in rows.items():
        np.testing.assert_array_equal(batch[name], values[wanted], err_msg=name, strict=True)


def run_case(rng: np.random.Generator, folder: pathlib.Path) -> None:
    files, rows = sound_store(["plain", "one_hot", "windows"][rng.integers(3)])
    array = rng.choice(sorted({name.partition("/c/")[0] for name in files if "/c/" in name}))
    names = sorted((name for name in files if name.startswith(f"{array}/c/")), key=lambda name: (len(name), name))
    name = names[-1 if rng.random() < 0.6 else rng.integers(len(names))]
    if rng.random() < 0.75:
        damaged = forge(rng, files[name], slots_in_shard(files, name), b"blosc" in files[f"{array}/zarr.json"])
    else:
        damaged = scramble(rng, files[name])
    for path, data in {**files, name: damaged}.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)

    count, place = len(rows["id"]), {number: row for row, number in enumerate(rows["id"].tolist())}
    readable = False
    with contextlib.suppress(dz.DzError):
        check(dz.open(folder)["train"][:], rows, slice(None))
        readable = True
    with contextlib.suppress(dz.DzError):
        wanted = rng.integers(count, size=5)
        check(dz.open(folder)["train"][wanted], rows, wanted)
    with contextlib.suppress(dz.DzError):
        options = {"shuffle": bool(rng.integers(2)), "cache": folder / "cache" if rng.random() < 0.2 else None}
        seen = []
        for batch in dz.open(folder)["train"].loader(100, threads=1, **options):
            wanted = [place[number] for number in batch["id"].tolist()]
            check(batch, rows, wanted)
            seen += wanted
        assert sorted(seen) == list(range(count))
    with contextlib.suppress(dz.DzError):
        dz.open(folder).verify()
        assert readable, "verify passed a store that cannot be read"
