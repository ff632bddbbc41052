import importlib
import itertools
import os
import pkgutil
import signal

import pytest
from hypothesis import HealthCheck, settings

from tests.support import ROOT

# Set before gcsfs is imported here or in any child process: by default it contacts Google's hosts.
if "DZ_TEST_BUCKET" not in os.environ:
    os.environ.update(
        STORAGE_EMULATOR_HOST="http://127.0.0.1:9",
        NO_GCE_CHECK="true",
        GCSFS_NO_TELEMETRY="1",
        FETCH_RAW_TOKEN_EXPIRY="false",
        GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    )

# A shell's background job ignores Ctrl-C, and so would the processes that tests send it to.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest_plugins = ["tests.gcs"]

settings.register_profile("dz", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("dz")


@pytest.fixture(scope="session", autouse=True)
def _imported_before_any_patch():
    """A module that was first imported while a test had patched a constant would keep that value for good."""
    for package in ("dz.execute", "dz.loader", "dz.sources", "dz.sources.csv", "dz.sources.json_lines", "dz.steps"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            if not module.ispkg:
                importlib.import_module(module.name)


@pytest.fixture(scope="session")
def public():
    """The folder of real files that are kept outside the project."""
    folder = ROOT.parent / "shared" / "public"
    if not folder.is_dir():
        pytest.skip("the public files are not beside the checkout")
    return folder


@pytest.fixture
def build(tmp_path):
    """`build(pipeline, **options)` writes to a new folder and returns the store."""
    numbers = itertools.count()
    return lambda pipeline, **options: pipeline.write(tmp_path / f"store-{next(numbers)}.zarr", **options)


@pytest.fixture(scope="session")
def client():
    """Two worker processes. It is not the default client: pass it as `client=`."""
    from distributed import Client, LocalCluster

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture(params=[False, True], ids=["general", "compiled"])
def either_path(request, monkeypatch):
    """Once as small inputs are handled, and once with the kernels that large ones get."""
    from dz.sources.csv import kernels, source
    from dz.store import sparse

    if request.param:
        assert kernels.LIBRARY.load() and sparse.LIBRARY.load()
        monkeypatch.setattr(source, "COMPILED_BYTES", 0)
        monkeypatch.setattr(sparse, "COMPILED_ITEMS", 0)


@pytest.fixture
def small_shards(monkeypatch):
    """Chunks of 1 kB and shards of 16 kB, so that a small store has many of each."""
    from dz.store import layout

    monkeypatch.setattr(layout, "CHUNK_BYTES", 1024)
    monkeypatch.setattr(layout, "SHARD_BYTES", 16384)
