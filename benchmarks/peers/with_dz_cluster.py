import importlib

from benchmarks.peers import with_dask
from benchmarks.peers.with_dz import build, first_rows  # noqa: F401


def start():
    return with_dask.start(_import)


def _import():
    importlib.import_module("benchmarks.peers.with_dz")
