"""Ray Data, to LZ4 Parquet. It loads shuffled files through a local shuffle buffer."""

import contextlib
import logging
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import ray
import ray.data

from benchmarks.peers import common


@contextlib.contextmanager
def start():
    ray.init(num_cpus=common.THREADS, include_dashboard=False, _node_ip_address="127.0.0.1", logging_level="ERROR")
    logging.getLogger("ray.data").setLevel(logging.ERROR)
    ray.data.DataContext.get_current().enable_progress_bars = False
    ray.data.range(8).map_batches(lambda batch: batch).materialize()
    try:
        yield
    finally:
        ray.shutdown()


def build(source, out):
    if source.suffix == ".npy":

        def read(table):
            return pa.table({"x": common.as_lists(np.load(source, mmap_mode="r")[table["id"].to_numpy()])})

        count = len(np.load(source, mmap_mode="r"))
        rows = ray.data.range(count, override_num_blocks=max(1, count // 64)).map_batches(
            read, batch_format="pyarrow", batch_size=64
        )
    else:
        raw = ray.data.read_csv(str(source)).materialize()

        def summarise(table):
            return pa.table({"summary": [pickle.dumps(common.summarise(table))]})

        summaries = raw.map_batches(summarise, batch_format="pyarrow", batch_size=None).take_all()
        fitted = common.fit(pickle.loads(row["summary"]) for row in summaries)

        def convert(table):
            return pa.table({"x": common.as_lists(common.expand(table, fitted)), "y": table["label"]})

        rows = raw.map_batches(convert, batch_format="pyarrow", batch_size=8192)
    rows.write_parquet(str(out), compression="lz4", use_dictionary=False, write_statistics=False)


def batches(out, size):
    width = pyarrow.parquet.read_schema(next(out.glob("*.parquet"))).field("x").type.list_size
    buffer = max(size, common.WINDOW_BYTES // (4 * width))
    rows = ray.data.read_parquet(str(out), shuffle="files")
    for table in rows.iter_batches(batch_size=size, batch_format="pyarrow", local_shuffle_buffer_size=buffer):
        yield common.as_matrix(table["x"]), table["y"].to_numpy() if "y" in table.column_names else None
