"""annbatch reads dz's own store through the zarrs pipeline, with the same chunks and window as dz."""

import math

import annbatch
import zarr

from benchmarks.peers.common import WINDOW_BYTES

zarr.config.set({"codec_pipeline.path": "zarrs.ZarrsCodecPipeline"})


def batches(out, size):
    x, y = zarr.open_array(out / "train/x", mode="r"), zarr.open_array(out / "train/y", mode="r")[:]
    chunk = x.chunks[0]
    loader = annbatch.Loader(
        batch_size=size,
        chunk_size=chunk,
        preload_nchunks=1 << round(math.log2(WINDOW_BYTES / (4 * x.shape[1] * chunk))),
        shuffle=True,
        return_index=True,
        preload_to_gpu=False,
        to=None,
    )
    for batch in loader.add_dataset(x):
        yield batch["X"], y[batch["index"]]
