"""The .npz reader gives the arrays that were saved. It may refuse only a damaged file."""

import contextlib
import io
import zipfile

import numpy as np

import dz
from tests.fuzz.arrays import HEADER_WORDS, columns_of, random_array, read_all, saved
from tests.fuzz.mutate import mutate, pick
from tests.support import assert_same_batch

SHORT_RUN_CASES = 80

_METHODS = [zipfile.ZIP_STORED] * 3 + [zipfile.ZIP_DEFLATED] * 3 + [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def _archive(rng, members):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        for name, data in members.items():
            info = zipfile.ZipInfo(f"{name}.npy")
            info.compress_type = pick(rng, _METHODS)
            with archive.open(info, "w", force_zip64=bool(rng.integers(2))) as member:
                member.write(data)
    return stream.getvalue()


def run_case(rng, folder):
    rows = int(rng.integers(1, 9))
    damage = pick(rng, [None, "member", "anywhere", "anywhere", "directory", "directory"])
    names = ["x", "é", "group/y"][: rng.integers(1, 4)]
    arrays = {name: random_array(rng, rows, objects=damage != "member") for name in names}
    members = {name: saved(array) for name, array in arrays.items()}
    if damage == "member":  # Before it is archived, so that its checksum holds.
        members["x"] = mutate(rng, members["x"], HEADER_WORDS, within=128)
    data = _archive(rng, members)
    start = data.index(b"PK\1\2") if damage == "directory" else 0
    if damage in ("anywhere", "directory"):
        data = data[:start] + mutate(rng, data[start:])
    path = folder / "a.npz"
    path.write_bytes(data)

    one_row = rng.random() < 0.3
    try:
        found = read_all(rng, dz.read_files(path) if one_row else dz.read_npz(path), folder)
    except dz.DzError:
        if damage:
            return
        raise
    if damage == "member":
        # dz may get past damage that NumPy refuses, if the values are those that were saved.
        with contextlib.suppress(Exception):
            arrays["x"] = np.load(io.BytesIO(members["x"]), max_header_size=1 << 20)
    wanted = {}
    for name, array in arrays.items():
        unnamed = len(arrays) == 1 and array.dtype.names and not one_row
        if one_row or array.ndim:
            wanted |= columns_of(array[None] if one_row else array, None if unnamed else name)
    assert_same_batch(found, wanted)
