import dask.threaded  # noqa: F401

import dz
import dz.execute.job
import dz.loader.loader
import dz.sources.csv.source
from benchmarks.peers.common import CHECKED_ROWS
from benchmarks.workloads import wide_pipeline


def build(source, out, compact=False, shuffle=False):
    pipeline = dz.read_npy(source) if source.suffix == ".npy" else wide_pipeline(source, shuffle=shuffle)
    pipeline.write(out, compact=compact)


def first_rows(out):
    dataset = dz.open(out)["train"]
    return len(dataset), dataset[:CHECKED_ROWS]["x"]


def batches(out, size):
    for batch in dz.open(out)["train"].loader(size, shuffle=True):
        yield batch["x"], batch.get("y")
