"""What people write by hand: `dask.dataframe`, `get_dummies` and `to_zarr` on a `LocalCluster`."""

import contextlib
import importlib

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import zarr
from distributed import Client, LocalCluster

from benchmarks.peers.common import CHECKED_ROWS, THREADS, columns_of


def _import():
    importlib.import_module(__name__)


@contextlib.contextmanager
def start(imports=_import):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=THREADS, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        client.run(imports)
        yield


def build(source, out):
    numbers, texts = columns_of(source)
    frame = dd.read_csv(source, blocksize="4MB", dtype=dict.fromkeys(numbers, "float64"))
    values = frame[numbers]
    lengths, mean, variance, count, *categories = dask.compute(
        frame.map_partitions(len),
        values.mean(),
        values.var(ddof=0),
        values.count(),
        *(frame[c].unique() for c in texts),
    )
    deviation = np.sqrt(variance * count / lengths.sum())
    types = {name: pd.CategoricalDtype(sorted(found)) for name, found in zip(texts, categories, strict=True)}

    def expand(part):
        scaled = ((part[numbers].fillna(mean) - mean) / deviation).astype("float32")
        return pd.concat([scaled, pd.get_dummies(part[texts].astype(types), dtype="float32")], axis=1)

    x = frame.map_partitions(expand).to_dask_array(lengths=tuple(lengths))
    y = frame["label"].to_dask_array(lengths=tuple(lengths))
    dask.compute(
        x.rechunk((16_384, -1)).to_zarr(f"{out}/x", compute=False),
        y.rechunk(1 << 20).to_zarr(f"{out}/y", compute=False),
    )


def first_rows(out):
    x = zarr.open_array(f"{out}/x", mode="r")
    return x.shape[0], x[:CHECKED_ROWS]
