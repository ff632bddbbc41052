"""TensorStore reads dz's own store: random chunks into a window, while the window before is being served."""

import numpy as np
import tensorstore

from benchmarks.peers.common import CHECKED_ROWS, WINDOW_BYTES, mixed


def _open(path, **options):
    return tensorstore.open({"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}, **options).result()


def build(source, out):
    x = np.load(source, mmap_mode="r")
    layout = tensorstore.ChunkLayout(read_chunk_shape=[1, *x.shape[1:]], write_chunk_shape=[64, *x.shape[1:]])
    target = _open(out / "train/x", create=True, dtype=x.dtype, shape=x.shape, chunk_layout=layout)
    target.write(x, can_reference_source_data_indefinitely=True).result()


def first_rows(out):
    x = _open(out / "train/x")
    return x.shape[0], x[: min(CHECKED_ROWS, x.shape[0])].read().result()


def batches(out, size):
    x = _open(out / "train/x")
    y = _open(out / "train/y").read().result() if (out / "train/y").exists() else None
    rows, chunk = x.shape[0], x.chunk_layout.read_chunk.shape[0]
    starts = np.random.default_rng().permutation(np.arange(0, rows, chunk)).tolist()
    step = max(1, WINDOW_BYTES // (4 * chunk * int(np.prod(x.shape[1:]))))

    def request(first):
        spans = [(start, min(start + chunk, rows)) for start in starts[first : first + step]]
        labels = None if y is None else np.concatenate([y[a:b] for a, b in spans])
        return tensorstore.concat([x[a:b].translate_to[0] for a, b in spans], 0).read(), labels

    def windows():
        ahead = request(0)
        for first in range(step, len(starts), step):
            ready, ahead = ahead, request(first)
            yield ready[0].result(), ready[1]
        yield ahead[0].result(), ahead[1]

    return mixed(windows(), size)
