"""Local chunks by one kernel, against the general path."""

import numpy as np
import pytest

import dz
from dz.loader import kernels, local
from tests.support import assert_same_batch


@pytest.mark.parametrize("options", [{}, {"shuffle": True}, {"shuffle": True, "balance": "y"}])
def test_every_codec_gives_the_batches_of_the_general_path(small, build, compiled, monkeypatch, options):
    rng, count = np.random.default_rng(0), 1203
    columns = {
        "noise": rng.random((count, 100), "f4"),
        "repeats": np.repeat(rng.random((count, 2)), 32, 1),
        "counts": rng.integers(0, 200, (count, 64)),
        "kind": rng.integers(0, 150, count),
        "y": rng.integers(0, 3, count),
    }
    pipeline = dz.from_numpy(columns).one_hot("kind")
    store = build(pipeline)
    assert {spec.codec for spec in store.manifest.layout.arrays} == {"raw", "lz4", "shuffle-lz4", "row-lz4"}
    outcomes, read = [], local.LocalChunks.read
    monkeypatch.setattr(local.LocalChunks, "read", lambda *given: outcomes.append(read(*given)) or outcomes[-1])
    for dataset in (store["train"], store["train"].subset(range(0, count, 3))):
        epochs = []
        for loops in (None, compiled):
            monkeypatch.setattr(kernels, "loaded", lambda loops=loops: loops)
            epochs.append(list(dataset.loader(100, **options)))
        for general, by_kernels in zip(*epochs, strict=True):
            assert_same_batch(by_kernels, general)
    assert set(outcomes) == {True}
