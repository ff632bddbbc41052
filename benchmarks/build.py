"""The `wide` build by itself: with a split and a shuffle, at ten times the size, and beside its limits."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.csv

import dz
from benchmarks import harness, workloads
from benchmarks.harness import report
from benchmarks.peers.common import THREADS
from benchmarks.peers.runs import run
from dz.store import shard
from dz.units import format_bytes

ROWS = 7_500_000


def tenfold(scale: float) -> None:
    results = []
    for times, builds in ((1, 3), (10, 1)):
        with harness.folder() as folder:
            workloads.write_csv("wide", folder / "wide.csv", int(ROWS * scale * times))
            results.append(result := run("dz", folder / "wide.csv", builds=builds, shuffle=True))
            store = dz.open(folder / "wide-dz")
            if sum(map(len, store.values())) != int(ROWS * scale * times):
                raise RuntimeError("Rows were lost.")
        what = f"Build {format_bytes(1e9 * scale * times)} of `wide` with `split` and `shuffle`"
        report(what, f"{result.build:.1f} s, {format_bytes(result.peak)}")
    slower, larger = results[1].build / results[0].build, results[1].peak / results[0].peak
    report("Ten times the size: time", f"{slower:.1f} times", "at most 12", slower <= 12)
    report("Ten times the size: memory", f"{larger:.2f} times", "at most 1.3", larger <= 1.3)


def on_every_core(work, items) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, items))
    return time.perf_counter() - start


def limits(scale: float) -> None:
    """What the libraries alone need for the same bytes, with every core busy."""
    rows = int(ROWS * scale)
    with harness.folder() as folder:
        workloads.write_csv("wide", source := folder / "wide.csv", rows)
        built = run("dz", source, builds=3, loads=3)
        start = time.perf_counter()
        pyarrow.csv.read_csv(
            source, convert_options=pyarrow.csv.ConvertOptions(auto_dict_encode=True, auto_dict_max_cardinality=1000)
        )
        parse = time.perf_counter() - start
        store = dz.open(folder / "wide-dz")
        spec = store.manifest.layout.arrays[0]
        chunks = [shard.flatten(chunk) for chunk in np.split(store["train"][: 16 * spec.chunk_rows]["x"], 16)]
        shutil.rmtree(store.path)
    each = [rows // spec.chunk_rows // THREADS] * THREADS
    packed = [bytes(shard.compress(chunk, spec.codec, spec.field)) + bytes(4) for chunk in chunks]

    def encode(count: int) -> None:
        for index in range(count):
            shard.compress(chunks[index % 16], spec.codec, spec.field)

    def decode(count: int) -> None:
        out = np.empty((spec.chunk_rows, *spec.field.shape), spec.field.dtype)
        for index in range(count):
            shard.decode(packed[index % 16], spec, out)

    def fill(count: int) -> None:
        batches = np.empty((8, 1024, *spec.field.shape), spec.field.dtype).view(np.uint8)
        for index in range(count * spec.chunk_rows // 1024):
            batches[index % 8].fill(0)

    codec = on_every_core(encode, each)
    report(
        "Build `wide`", f"{built.build:.1f} s, of which parsing alone needs {parse:.1f} s and LZ4 alone {codec:.1f} s"
    )
    decoded, filled = (rows / on_every_core(work, each) / 1e6 for work in (decode, fill))
    limit = f"LZ4 alone decodes {decoded:.1f} M, and clearing the batches' memory alone allows {filled:.1f} M"
    report("Shuffled epoch of it", f"{built.load / 1e6:.2f} M rows/s; {limit}")


if __name__ == "__main__":
    harness.main(__doc__, {"limits": limits, "tenfold": tenfold})
