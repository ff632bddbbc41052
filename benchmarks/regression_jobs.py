"""The jobs of `benchmarks.regression`. They use the public interface alone, so that any release can run them.

python -P regression_jobs.py JOB INPUTS OUT   prints the seconds, the peak memory and a few of the rows, as JSON
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

import dz


def tabular(source, shuffle=False):
    pipeline = source.target("label")
    if shuffle:
        pipeline = pipeline.split({"train": 0.9, "val": 0.1})
    pipeline = pipeline.impute(dz.numeric()).standardize(dz.numeric()).one_hot(dz.categorical())
    return (pipeline.shuffle() if shuffle else pipeline).select(x=dz.features(), y="label")


def grow(batch):
    return {"x": batch["x"][:, None] * np.arange(1000, dtype=np.float32)}


def windows(inputs):
    return (
        dz.read_npy(inputs / "series.npy")
        .window("x", 96, by="group", order="time", target="x")
        .select(x="x", y="target")
    )


BUILDS = {
    "build wide, 1 GB": lambda inputs, out: tabular(dz.read_csv(inputs / "large.csv")).write(out),
    "build wide, 100 MB": lambda inputs, out: tabular(dz.read_csv(inputs / "wide.csv")).write(out),
    "build wide, compact": lambda inputs, out: tabular(dz.read_csv(inputs / "wide.csv")).write(out, compact=True),
    "build wide, shuffled": lambda inputs, out: tabular(dz.read_csv(inputs / "wide.csv"), shuffle=True).write(out),
    "build wide from Parquet": lambda inputs, out: tabular(dz.read_parquet(inputs / "wide.parquet")).write(out),
    "build wide as it is": lambda inputs, out: dz.read_csv(inputs / "wide.csv").write(out),
    "build narrow": lambda inputs, out: tabular(dz.read_csv(inputs / "narrow.csv")).write(out),
    "build volumes": lambda inputs, out: dz.read_npy(inputs / "volumes.npy").write(out),
    "build volumes, shuffled": lambda inputs, out: dz.read_npy(inputs / "volumes.npy").shuffle().write(out),
    "build small files": lambda inputs, out: dz.read_files(inputs / "samples/{label}/*.npz").write(out),
    "build an expanding map": lambda inputs, out: dz.read_npy(inputs / "seeds.npy").map(grow).write(out),
    "build windows": lambda inputs, out: windows(inputs).write(out),
    "build a median": lambda inputs, out: dz.read_npy(inputs / "values.npy").impute("x", "median").write(out),
}
# The stores that these read are built once, by the release that is compared with.
STORES = {
    "dense": BUILDS["build wide, 100 MB"],
    "compact": BUILDS["build wide, compact"],
    "narrow": BUILDS["build narrow"],
    "volumes": BUILDS["build volumes"],
    "windows": lambda inputs, out: windows(inputs).write(out, compact=True),
}


def train(inputs, name):
    return dz.open(inputs / f"{name}.zarr")["train"]


LOADERS = {
    "load wide": lambda inputs: train(inputs, "dense").loader(1024, shuffle=True),
    "load wide in order": lambda inputs: train(inputs, "dense").loader(1024),
    "load wide, compact": lambda inputs: train(inputs, "compact").loader(1024, shuffle=True),
    "load wide, balanced": lambda inputs: train(inputs, "dense").loader(1024, shuffle=True, balance="y"),
    "load half of wide": lambda inputs: train(inputs, "dense").subset(slice(0, None, 2)).loader(1024, shuffle=True),
    "load a mix": lambda inputs: dz.mix([train(inputs, "dense"), train(inputs, "compact")]).loader(1024, shuffle=True),
    "load narrow": lambda inputs: train(inputs, "narrow").loader(1024, shuffle=True),
    "load volumes": lambda inputs: train(inputs, "volumes").loader(32, shuffle=True),
    "load volumes from .npy": lambda inputs: dz.read_npy(inputs / "volumes.npy").dataset().loader(32, shuffle=True),
    "load compact windows": lambda inputs: train(inputs, "windows").loader(1024, shuffle=True),
    "load rows by number": lambda inputs: RandomRows(train(inputs, "dense")),
    "serve single rows": lambda inputs: ServedRows(inputs),
}
EPOCHS = 3


class RandomRows:
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return (self.dataset[rows] for rows in np.random.default_rng(0).integers(len(self.dataset), size=(40, 32)))


class ServedRows:
    def __init__(self, inputs):
        self.serve = dz.open(inputs / "dense.zarr").preprocessor()
        self.row = {name: "a001" if field.is_text else 1 for name, field in self.serve.columns.items()}

    def __iter__(self):
        return (self.serve(self.row) for _ in range(300))


def numbers_in(batch):
    return [float(np.nansum(values, dtype=float)) for values in batch.values() if values.dtype.kind in "iuf"]


def run(job, inputs, out):
    """A build is timed once, imports included, and a loader by its best epoch."""
    if job in LOADERS:
        loader, times = LOADERS[job](inputs), []
        for _ in range(EPOCHS):
            start = time.perf_counter()
            for batch in loader:  # noqa: B007
                pass
            times.append(time.perf_counter() - start)
        return min(times), numbers_in(batch)
    start = time.perf_counter()
    dataset = (BUILDS | STORES)[job](inputs, out)["train"]
    return time.perf_counter() - start, [len(dataset), *numbers_in(dataset[-20:])]


if __name__ == "__main__":
    seconds, numbers = run(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    (peak,) = (line.split()[1] for line in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in line)
    print(json.dumps({"seconds": seconds, "peak": int(peak) * 1024, "numbers": numbers}))
