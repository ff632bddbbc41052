import numpy as np
import pytest

import dz
from dz.loader import kernels
from dz.loader.sampler import grid
from dz.store import layout
from tests.loader.stores import numbered


def shrink(patch):
    for name, value in {"CHUNK_BYTES": 2048, "SHARD_BYTES": 65536}.items():
        patch.setattr(layout, name, value)
    sizes = {
        "EXTENT_BYTES": 4096,
        "POOL_EXTENTS": 6,
        "BUFFER_CHUNKS": 16,
        "BUFFER_BYTES": 40_000,
        "SOURCE_CHUNK_BYTES": 2048,
    }
    for name, value in sizes.items():
        patch.setattr(grid, name, value)


@pytest.fixture
def small(monkeypatch):
    """Sizes at which a few thousand rows make many chunks, shards, extents, pools and shuffle buffers."""
    shrink(monkeypatch)


@pytest.fixture(scope="session")
def _numbers(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        shrink(patch)
        return numbered(tmp_path_factory.mktemp("loader") / "numbers.zarr", 3001)


@pytest.fixture
def numbers(_numbers, small):
    """3,001 rows of `stores.source`."""
    return _numbers


@pytest.fixture(autouse=True)
def _no_job(monkeypatch):
    for name in ("RANK", "WORLD_SIZE"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def noise(tmp_path):
    """24 MB at the real sizes, with a label."""
    x = np.random.default_rng(0).random((6000, 1000), "f4")
    dz.from_numpy({"x": x, "id": np.arange(6000)}).write(tmp_path / "noise")
    return tmp_path / "noise"


@pytest.fixture(scope="session")
def compiled():
    """The loader's kernels."""
    loaded = kernels.load()
    assert loaded
    return loaded


@pytest.fixture(params=["numpy", "kernels"])
def either_loops(request, monkeypatch):
    """Once with the NumPy twins alone, and once with the kernels."""
    chosen = request.getfixturevalue("compiled") if request.param == "kernels" else None
    monkeypatch.setattr(kernels, "loaded", lambda: chosen)
