"""A tour with no framework: make a CSV, build a store on a LocalCluster, and train a NumPy model from it."""

import argparse
import tempfile
import time

import numpy as np
from distributed import Client, LocalCluster
from inputs import parse_bytes, write_table

import dz


def build(csv, path):
    pipeline = (
        dz.read_csv(csv)
        .target("label")
        .split({"train": 0.9, "val": 0.1})
        .impute(dz.numeric())
        .standardize(dz.numeric())
        .one_hot(dz.categorical())
        .shuffle(seed=0)
        .select(x=dz.features(), y="label")
    )
    print(pipeline, pipeline.plan(), "Building on a LocalCluster of two workers", sep="\n\n", flush=True)
    cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0")
    with cluster, Client(cluster):
        start = time.perf_counter()
        store = pipeline.write(path)
        print(f"Built in {time.perf_counter() - start:.1f} s\n\n{store}\n")
    return store


def train(store, epochs):
    """Logistic regression, by stochastic gradient descent."""
    weights = np.zeros(store.fields["x"].shape, np.float32)

    def scores(x):
        # einsum stays on one thread. For products this small, BLAS's threads would only take cores from the loader.
        return np.einsum("ij,j", x, weights)

    def accuracy():
        right = sum(((scores(batch["x"]) > 0) == batch["y"]).sum() for batch in store["val"].loader(1024))
        return right / len(store["val"])

    print(f"before training: {accuracy():.3f} right, which is chance")
    loader = store["train"].loader(1024, shuffle=True)
    for epoch in range(1, epochs + 1):
        start = time.perf_counter()
        for batch in loader:
            x, y = batch["x"], batch["y"].astype(np.float32)
            errors = 0.5 + 0.5 * np.tanh(scores(x) / 2) - y
            weights -= np.einsum("i,ij", errors, x) / len(x)
        speed = len(store["train"]) / (time.perf_counter() - start)
        print(f"epoch {epoch}: validation accuracy {accuracy():.3f}, at {speed:,.0f} rows/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", help="where the temporary folder goes")
    parser.add_argument("--size", type=parse_bytes, default="40MB", help="of the CSV (default: 40MB)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="dz-demo-", dir=arguments.path) as folder:
        write_table(f"{folder}/data.csv", arguments.size)
        train(build(f"{folder}/data.csv", f"{folder}/data.zarr"), epochs=3)
