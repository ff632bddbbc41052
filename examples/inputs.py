"""The examples' arguments and made-up inputs. All are written in blocks, so any size fits in memory."""

import argparse
import contextlib

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.csv
from dask.utils import parse_bytes

CATEGORIES = [4, 8, 12, 24, 50, 60, 100, 160, 250, 320]
CSV_ROW_BYTES = 133
BLOCK_BYTES = 32 << 20


def parser(description, size, path="a folder for the input and the store"):
    arguments = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    arguments.add_argument("path", help=path)
    arguments.add_argument("--size", type=parse_bytes, default=size, help=f"of the input (default: {size})")
    arguments.add_argument("--epochs", type=int, default=2)
    return arguments


def folder(arguments, name):
    """A folder of the example's own below `path`, so that nothing else there is read or replaced."""
    path = f"{arguments.path.rstrip('/')}/{name}-{arguments.size}"
    if "://" not in path:
        fsspec.filesystem("file").makedirs(path, exist_ok=True)
    return path


def blocks(size, row_bytes):
    """The rows in each block of an input of `size` bytes."""
    rows, step = max(1, size // row_bytes), max(1, BLOCK_BYTES // row_bytes)
    return [min(step, rows - start) for start in range(0, rows, step)]


def write_table(path, size, labels_path=None):
    """12 numbers with gaps and 10 categories, which expand to 1,000 features, and a `label` that depends on both."""
    rng = np.random.default_rng(0)
    effects = [rng.normal(0, 1, count) for count in CATEGORIES]
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(name, "wb")) for name in (path, labels_path) if name]
        for rows in blocks(size, CSV_ROW_BYTES):
            numbers = rng.normal(0, 1, (12, rows))
            score = numbers[:6].sum(0) + rng.normal(0, 0.5, rows)
            columns = {
                f"n{i}": pa.array((10 * i + (1 + i) * values).round(3), mask=rng.random(rows) < 0.01)
                for i, values in enumerate(numbers)
            }
            for i, effect in enumerate(effects):
                codes = rng.integers(len(effect), size=rows)
                columns[f"c{i}"] = pa.array([f"{chr(97 + i)}{code:03}" for code in range(len(effect))]).take(codes)
                score += (effect - effect.mean())[codes] / (1 + i)
            labels = {"label": (score > 0).astype(np.int64)}
            for file, table in zip(files, [columns, labels] if labels_path else [columns | labels], strict=True):
                options = pyarrow.csv.WriteOptions(include_header=not file.tell(), quoting_style="none")
                pyarrow.csv.write_csv(pa.table(table), file, options)


def write_arrays(stem, size, shape, make):
    """Write `STEM.npy`, float32, and `STEM_labels.npy`, on disk or in a bucket. `make(rows)` gives a block of each."""
    counts, labels = blocks(size, 4 * int(np.prod(shape))), []
    with fsspec.open(f"{stem}.npy", "wb", block_size=BLOCK_BYTES) as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (sum(counts), *shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for rows in counts:
            x, y = make(rows)
            file.write(x.data.cast("B"))
            labels.append(y)
    with fsspec.open(f"{stem}_labels.npy", "wb") as file:
        np.lib.format.write_array(file, np.concatenate(labels))


STRIPES = {"across": (1, 0), "down": (0, 1), "slanted": (1, 1)}


def striped(kind, rng):
    """A noisy uint8 image of (32, 32, 3), with stripes in one of three directions."""
    rows, columns = np.indices((32, 32))
    wave = np.sin(0.8 * (STRIPES[kind][0] * rows + STRIPES[kind][1] * columns) + rng.uniform(0, 2 * np.pi))
    return (128 + 50 * wave[..., None] + rng.normal(0, 30, (32, 32, 3))).clip(0, 255).astype(np.uint8)
