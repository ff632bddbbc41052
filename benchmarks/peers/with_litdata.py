"""LitData. A sample is one flat float32 array with the label at its end, which it serialises fastest."""

from functools import partial

import litdata
import numpy as np
import pyarrow.csv

from benchmarks.peers import common


def _samples(fitted, table):
    for start in range(0, len(table), 4096):
        piece = table.slice(start, 4096)
        yield from np.column_stack([common.expand(piece, fitted), piece["label"].to_numpy().astype(np.float32)])


def _volumes(source, rows):
    for row in np.load(source, mmap_mode="r")[rows.start : rows.stop]:
        yield np.append(row, np.float32(0))


def build(source, out):
    if source.suffix == ".npy":
        count = len(np.load(source, mmap_mode="r"))
        make, inputs = partial(_volumes, source), [range(at, min(at + 100, count)) for at in range(0, count, 100)]
    else:
        table = pyarrow.csv.read_csv(source)
        make = partial(_samples, common.fit([common.summarise(table)]))
        inputs = [table.take(rows) for rows in np.array_split(np.arange(len(table)), 8)]
    litdata.optimize(make, inputs, str(out), chunk_bytes="64MB", num_workers=common.THREADS, verbose=False)


def batches(out, size):
    rows = litdata.StreamingDataset(str(out), shuffle=True, drop_last=False)
    for batch in litdata.StreamingDataLoader(rows, batch_size=size, num_workers=common.THREADS, collate_fn=np.stack):
        yield batch[:, :-1], batch[:, -1]
