"""The same arithmetic for every peer that leaves it to the user, written for speed."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

THREADS = 2
CHECKED_ROWS = 200
# dz shuffles rows within windows of about 64 MB, drawn from chunks of 256 kB. Peers that can be told get the same.
WINDOW_BYTES = 64 << 20
CHUNK_BYTES = 256 << 10


def columns_of(path: Path) -> tuple[list[str], list[str]]:
    """The numeric and the categorical columns of a workload's CSV."""
    with open(path) as file:
        names = file.readline().replace('"', "").strip().split(",")
    return [name for name in names if name[0] == "n"], [name for name in names if name[0] == "c"]


def summarise(table: pa.Table) -> dict:
    summary = {}
    for name in table.column_names:
        column = table[name]
        if name[0] == "n":
            sums = pc.sum(column).as_py(), pc.sum(pc.multiply(column, column)).as_py()
            summary[name] = np.array([len(column), pc.count(column).as_py(), *sums])
        elif name[0] == "c":
            summary[name] = set(pc.unique(column).to_pylist())
    return summary


def fit(summaries: Iterable[dict]) -> dict:
    """Each number's mean and deviation once its gaps are filled, and each category's sorted values."""
    first, *rest = summaries
    fitted = {}
    for name, value in first.items():
        if name[0] == "c":
            fitted[name] = sorted(value.union(*(other[name] for other in rest)))
        else:
            rows, count, total, squares = value + sum(other[name] for other in rest)
            fitted[name] = total / count, float(np.sqrt((squares - total * total / count) / rows))
    return fitted


def width_of(fitted: dict) -> int:
    return sum(len(value) if name[0] == "c" else 1 for name, value in fitted.items())


def expand(table: pa.Table, fitted: dict) -> np.ndarray:
    x, at, rows = np.zeros((len(table), width_of(fitted)), np.float32), 0, np.arange(len(table))
    for name, value in fitted.items():
        if name[0] == "c":
            x[rows, at + pc.index_in(table[name], pa.array(value)).to_numpy()] = 1
            at += len(value)
        else:
            x[:, at] = (table[name].fill_null(value[0]).to_numpy() - value[0]) / value[1]
            at += 1
    return x


def as_lists(x: np.ndarray) -> pa.Array:
    return pa.FixedSizeListArray.from_arrays(x.reshape(-1), x[0].size)


def as_matrix(column: pa.ChunkedArray) -> np.ndarray:
    return column.combine_chunks().flatten().to_numpy().reshape(len(column), -1)


def mixed(windows: Iterable[tuple[np.ndarray, np.ndarray | None]], size: int) -> Iterator[tuple]:
    """Batches from windows of rows, each in a random order."""
    rng = np.random.default_rng()
    for x, y in windows:
        order = rng.permutation(len(x))
        for start in range(0, len(x), size):
            rows = order[start : start + size]
            yield x.take(rows, 0), None if y is None else y.take(rows)
