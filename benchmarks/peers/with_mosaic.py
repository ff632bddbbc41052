"""Mosaic's streaming, as a loader. A sample is one flat float32 array with the label at its end."""

import numpy as np
import pyarrow.csv
import streaming
from streaming.base.util import clean_stale_shared_memory
from torch.utils.data import DataLoader

from benchmarks.peers import common


def _samples(source):
    if source.suffix == ".npy":
        yield from (np.append(row, np.float32(0)) for row in np.load(source, mmap_mode="r"))
        return
    table = pyarrow.csv.read_csv(source)
    fitted = common.fit([common.summarise(table)])
    for start in range(0, len(table), 4096):
        piece = table.slice(start, 4096)
        yield from np.column_stack([common.expand(piece, fitted), piece["label"].to_numpy().astype(np.float32)])


def prepare(source, out):
    with streaming.MDSWriter(out=str(out), columns={"row": "bytes"}, size_limit="64mb") as writer:
        for row in _samples(source):
            writer.write({"row": row.tobytes()})


def _collate(samples):
    return np.frombuffer(b"".join(sample["row"] for sample in samples), np.float32).reshape(len(samples), -1)


def batches(out, size):
    clean_stale_shared_memory()
    rows = streaming.StreamingDataset(local=str(out), shuffle=True, batch_size=size)
    for batch in DataLoader(rows, size, num_workers=common.THREADS, collate_fn=_collate):
        yield batch[:, :-1], batch[:, -1]
