"""Hugging Face datasets, in Arrow format throughout. Its shuffle is a true one, over a memory map."""

import datasets
import numpy as np
import pyarrow as pa

from benchmarks.peers import common

datasets.disable_progress_bars()


def build(source, out):
    out.mkdir()
    if source.suffix == ".npy":
        rows = datasets.Dataset.from_dict({"row": np.arange(len(np.load(source, mmap_mode="r")))})

        def convert(table):
            return pa.table({"x": common.as_lists(np.load(source, mmap_mode="r")[table["row"].to_numpy()])})
    else:
        rows = datasets.Dataset.from_csv(str(source), cache_dir=str(out / "cache"), chunksize=100_000)
        fitted = common.fit([common.summarise(rows.data.table)])

        def convert(table):
            return pa.table({"x": common.as_lists(common.expand(table, fitted)), "y": table["label"]})

    rows.with_format("arrow").map(
        convert,
        batched=True,
        batch_size=32 if source.suffix == ".npy" else 4096,
        remove_columns=rows.column_names,
        num_proc=common.THREADS,
        cache_file_name=str(out / "rows.arrow"),
    )


def _open(out):
    parts = [datasets.Dataset.from_file(str(path)) for path in sorted(out.glob("rows*.arrow"))]
    return datasets.concatenate_datasets(parts).with_format("arrow")


def first_rows(out):
    rows = _open(out)
    return len(rows), common.as_matrix(rows[: common.CHECKED_ROWS]["x"])


def batches(out, size):
    for table in _open(out).shuffle(keep_in_memory=True).iter(size):
        yield common.as_matrix(table["x"]), table["y"].to_numpy() if "y" in table.column_names else None
