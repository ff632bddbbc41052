"""Batches belong to the caller, though their memory is used again."""

import numpy as np
import pytest

import dz
from dz.loader.sampler import grid
from dz.store import layout
from tests.loader.stores import ids


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.usefixtures("either_loops")
def test_the_caller_owns_its_batches(tmp_path, shuffle):
    x = np.arange(4000 * 512, dtype="f4").reshape(4000, 512)
    dataset = dz.from_numpy({"id": np.arange(4000), "x": x}).write(tmp_path / "s")["train"]
    kept = []
    for number, batch in enumerate(dataset.loader(500, shuffle=shuffle, memory="16MB")):
        assert all(v.flags.writeable and v.flags.c_contiguous and v.ctypes.data % 64 == 0 for v in batch.values())
        np.testing.assert_array_equal(batch["x"], x[batch["id"]])
        if number % 2:
            batch["x"][:] = -1
        else:
            kept.append((batch["id"][3:5], batch["x"].T[:, 3:5].T))
    for rows, view in kept:
        np.testing.assert_array_equal(view, x[rows])


@pytest.mark.parametrize("size", [100, 257])
@pytest.mark.parametrize("noise", [False, True])
def test_batches_that_are_kept_outlive_their_shuffle_buffers(build, monkeypatch, size, noise):
    monkeypatch.setattr(grid, "BUFFER_BYTES", 3 << 20)
    monkeypatch.setattr(layout, "CHUNK_BYTES", 1 << 15)
    x = np.random.default_rng(0).random((20_000, 333), "f4")
    x[x < (0 if noise else 0.98)] = 0
    dataset = build(dz.from_numpy({"id": np.arange(len(x)), "x": x, "text": np.arange(len(x)).astype(str)}))["train"]
    loader = dataset.loader(size, shuffle=True, memory="30MB")
    kept, seen = [], []
    for number, batch in enumerate(loader):
        assert batch["x"].ctypes.data % 64 == 0 and batch["text"].astype(int).tolist() == ids([batch])
        np.testing.assert_array_equal(batch["x"], x[batch["id"]])
        seen += ids([batch])
        if number % 23 == 1:
            kept.append((batch["id"][1:], batch["x"][1:]))
    assert seen == ids(dataset.loader(size, shuffle=True, fields="id"))
    for rows, view in kept:
        np.testing.assert_array_equal(view, x[rows])
