"""The inputs that dz's speed goals are stated on.

python -m benchmarks.workloads wide OUT.csv [ROWS]      7,500,000 rows are 1 GB, and 30 GB as features
python -m benchmarks.workloads narrow OUT.csv [ROWS]    16 numbers and a label, which do not expand
python -m benchmarks.workloads volumes OUT.npy [ROWS]   float32 noise of (50, 50, 50, 1); 20,000 rows are 10 GB
"""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv

import dz

CARDINALITIES = [4, 8, 12, 24, 50, 60, 100, 160, 250, 320]
BLOCK_ROWS = 500_000


def wide_block(rng: np.random.Generator, n: int) -> pa.Table:
    """Twelve numbers (1% missing), ten skewed categories and a label."""
    columns = {f"n{i}": pa.array(rng.normal(10 * i, 1 + i, n).round(3), mask=rng.random(n) < 0.01) for i in range(12)}
    for i, size in enumerate(CARDINALITIES):
        weights = np.arange(1, size + 1) ** -0.7
        categories = pa.array([f"{chr(97 + i)}{j:03d}" for j in range(size)])
        columns[f"c{i}"] = categories.take(rng.choice(size, n, p=weights / weights.sum()))
    return pa.table({**columns, "label": rng.integers(0, 2, n)})


def narrow_block(rng: np.random.Generator, n: int) -> pa.Table:
    columns = {f"n{i}": rng.normal(i, 1, n).round(4) for i in range(16)}
    return pa.table({**columns, "label": rng.integers(0, 2, n)})


def write_csv(kind: str, path: str, rows: int) -> None:
    block = {"wide": wide_block, "narrow": narrow_block}[kind]
    rng = np.random.default_rng(0)
    with open(path, "wb") as file:
        for start in range(0, rows, BLOCK_ROWS):
            options = pyarrow.csv.WriteOptions(include_header=start == 0, quoting_style="none")
            pyarrow.csv.write_csv(block(rng, min(BLOCK_ROWS, rows - start)), file, options)


def write_volumes(path: str, rows: int) -> None:
    rng = np.random.default_rng(0)
    shape = (50, 50, 50, 1)
    with open(path, "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (rows, *shape)})
        for _ in range(rows):
            file.write(rng.random(shape, dtype="f4").tobytes())


def wide_pipeline(path: str, *, shuffle: bool = False, storage_options: dict | None = None) -> "dz.Pipeline":
    """The recipe that turns `wide` into 1,000 float32 features a row; with `shuffle`, split and shuffled too."""
    pipeline = dz.read_csv(path, storage_options=storage_options).target("label")
    if shuffle:
        pipeline = pipeline.split({"train": 0.9, "val": 0.1})
    pipeline = pipeline.impute(dz.numeric()).standardize(dz.numeric()).one_hot(dz.categorical())
    if shuffle:
        pipeline = pipeline.shuffle(seed=0)
    return pipeline.select(x=dz.features(), y="label")


if __name__ == "__main__":
    kind, path, *count = sys.argv[1:]
    if kind == "volumes":
        write_volumes(path, int(count[0]) if count else 2_000)
    else:
        write_csv(kind, path, int(count[0]) if count else 750_000)
