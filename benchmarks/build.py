"""The `wide` build by itself: with a split and a shuffle, at ten times the size, and beside its limits."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow.csv

import dz
from benchmarks import harness, workloads
from benchmarks.harness import report
from benchmarks.peers.common import THREADS
from benchmarks.peers.runs import run
from dz.core.units import format_bytes
from dz.sources.csv import kernels
from dz.sources.csv.options import CsvOptions
from dz.sources.csv.segment import ParsedSegment
from dz.sources.csv.task import ParseJob
from dz.storage import Location
from dz.store import sparse
from dz.store.array import StoredArray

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


def parsing(source: Path) -> tuple[float, float]:
    """The seconds that dz's kernel and pyarrow each take for as many bytes, from memory, keeping nothing."""
    piece = Location.of(source).read(0, 8 << 20).rpartition(b"\n")[0]
    (file,) = dz.read_csv(source).source.list().parts[0].files
    job = ParseJob.of([file], CsvOptions(), None, 0, 0)
    rows, pieces = piece[job.layout.start :], range(round(source.stat().st_size / len(piece)))
    kernels.LIBRARY.load()
    arguments = rows, job.layout, job.options, job.names, job.layout.number_forms
    ours = on_every_core(lambda _: ParsedSegment(*arguments, use_kernel=True).rows, pieces)
    read = pyarrow.csv.ReadOptions(use_threads=False)
    convert = pyarrow.csv.ConvertOptions(auto_dict_encode=True, auto_dict_max_cardinality=1000)

    def parse(_: int) -> None:
        pyarrow.csv.read_csv(pyarrow.py_buffer(piece), read, convert_options=convert)

    return ours, on_every_core(parse, pieces)


def limits(scale: float) -> None:
    """What the libraries and the disk alone need for the same bytes, with every core busy."""
    rows = int(ROWS * scale)
    with harness.folder() as folder:
        workloads.write_csv("wide", source := folder / "wide.csv", rows)
        built = run("dz", source, builds=1, loads=3)
        parse, arrow = parsing(source)
        store = dz.open(folder / "wide-dz")
        array = StoredArray(store.location, store.manifest.layout, store.manifest.splits[0], 0)
        spec, chunks = array.spec, array.fetch(0, 16)
        shutil.rmtree(store.path)
        piece = Location.of(source).read(0, 8 << 20)
        disk = on_every_core(lambda n: Location.of(folder / str(n)).put(piece), range(store.nbytes // len(piece)))
    records = sparse.spread(chunks, spec.chunk_rows, spec.record_bytes).reshape(-1, spec.record_bytes)

    def batches(write) -> float:
        def work(count: int) -> None:
            out = np.empty((len(records), *spec.field.shape), spec.field.dtype)
            for _ in range(count):
                write(out)

        return rows / on_every_core(work, [rows // len(records) // THREADS] * THREADS) / 1e6

    limit = f"dz's parser alone takes {parse:.1f} s (`pyarrow.csv` {arrow:.1f} s), and the disk alone {disk:.1f} s"
    report("Build 1 GB of `wide`", f"{built.build:.1f} s; {limit}")
    decoded = batches(lambda out: sparse.inflate(records, np.arange(len(records)), out))
    filled = batches(lambda out: out.view(np.uint8).fill(0))
    limit = f"LZ4 alone decodes {decoded:.1f} M, and clearing a batch in the cache alone allows {filled:.0f} M"
    report("Shuffled epoch of that store", f"{built.load / 1e6:.2f} M rows/s; {limit}")


if __name__ == "__main__":
    harness.main(__doc__, {"limits": limits, "tenfold": tenfold})
