"""Array files to Zarr: one large .npy, and many small .npz files.

python -m benchmarks.arrays [volumes] [small_files] [--scale 0.1]      volumes needs 40 GB of disk at full size
"""

import os
import shutil
import threading
import time
from pathlib import Path

import numpy as np

import dz
from benchmarks.harness import folder, isolated, main, report
from benchmarks.workloads import write_volumes
from dz.core.units import format_bytes

MEMORY_GOAL = 10**9


def convert(source: Path, target: Path, variant: str) -> None:
    pipeline = dz.read_npy(source)
    steps = {"plain": pipeline, "shuffle": pipeline.shuffle(seed=0), "standardize": pipeline.standardize("x")}
    steps[variant].write(target, progress=False)


def convert_with_dask(source: Path, target: Path) -> None:
    import dask.array as da

    # name=False spares Dask hashing the whole file.
    da.from_array(np.load(source, mmap_mode="r"), chunks=("auto", -1, -1, -1, -1), name=False).to_zarr(target)


def copy(source: Path, target: Path) -> None:
    """Synced, as a store is when `write` returns."""
    shutil.copyfile(source, target)
    with open(target, "rb") as file:
        os.fsync(file.fileno())


def check_volumes(source: Path, target: Path, variant: str) -> None:
    """Rows from all over the store against the file."""
    array, dataset = np.load(source, mmap_mode="r"), dz.open(target)["train"]
    np.testing.assert_equal(len(dataset), len(array))
    rows = np.linspace(0, len(array) - 1, 40).astype(int)
    found = dataset[rows]["x"]
    if variant == "shuffle":
        places = {values.tobytes(): row for row, values in enumerate(array[:, 0, 0, :4])}
        rows = [places[values[0, 0, :4].tobytes()] for values in found]
    if variant == "standardize":
        moments = np.mean([[row.mean(dtype="f8"), np.square(row, dtype="f8").mean()] for row in array], axis=0)
        wanted = (array[rows] - moments[0]) / np.sqrt(moments[1] - moments[0] ** 2)
        np.testing.assert_allclose(found, wanted, atol=1e-5)
    else:
        np.testing.assert_array_equal(found, array[rows])


def volumes(scale: float) -> None:
    import zarr

    with folder() as work:
        source, target = work / "volumes.npy", work / "out"
        write_volumes(str(source), max(2, int(20_000 * scale)))
        what = f"{format_bytes(source.stat().st_size)} `volumes` .npy to Zarr"
        copied = isolated(copy, source, target)
        target.unlink()
        peer = isolated(convert_with_dask, source, target)
        np.testing.assert_array_equal(zarr.open_array(target)[-1], np.load(source, mmap_mode="r")[-1])
        shutil.rmtree(target)
        for variant in ("plain", "shuffle", "standardize"):
            run = isolated(convert, source, target, variant)
            check_volumes(source, target, variant)
            shutil.rmtree(target)
            name = what if variant == "plain" else f"The same with `{variant}`"
            report(name, f"{run.seconds:.1f} s, {format_bytes(run.peak)}", "under 1 GB", run.peak < MEMORY_GOAL)
            if variant == "plain":
                ratio = peer.seconds / run.seconds
                measured = f"{ratio:.1f} times as fast ({peer.seconds:.1f} s)"
                report("Against `dask.array` over a memory map", measured, "at least 2", ratio >= 2)
                measured = f"{run.seconds / copied.seconds:.1f} times as long ({copied.seconds:.1f} s)"
                report("Against a synced copy of the file", measured)


def load_each(root: Path) -> float:
    total = 0.0
    for path in sorted(root.glob("*/*.npz")):
        with np.load(path) as archive:
            total += float(archive["x"][0, 0, 0, 0])
    return total


def build_from_files(root: Path, target: Path, scratch: Path) -> float:
    """Returns the seconds until the first task had begun to write, which is later than it started."""
    start, first, done = time.perf_counter(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.05) and not any(names for _, _, names in os.walk(scratch)):
            pass
        first.append(time.perf_counter() - start)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        dz.read_files(root / "{label}/*.npz", squeeze=True).write(target, scratch=scratch, progress=False)
    finally:
        done.set()
        watcher.join()
    return first[0]


def small_files(scale: float) -> None:
    count, rng = max(10, int(100_000 * scale)), np.random.default_rng(0)
    with folder() as work:
        root = work / "samples"
        for number in range(count):
            (root / f"class{number % 10}").mkdir(parents=True, exist_ok=True)
            np.savez(root / f"class{number % 10}" / f"{number}.npz", x=rng.random((1, 16, 16, 3), "f4"))
        loop = isolated(load_each, root)
        run = isolated(build_from_files, root, work / "out", work / "scratch")
        stored = dz.open(work / "out")["train"][:]["x"]
        np.testing.assert_allclose(stored[:, 0, 0, 0].sum(dtype="f8"), loop.result, rtol=1e-9)
        measured = f"{run.seconds:.1f} s, {format_bytes(run.peak)}; a loop of `np.load` takes {loop.seconds:.1f} s"
        report(f"{count:,} .npz files of 3 kB to Zarr", measured, "no slower", run.seconds <= loop.seconds)
        report("Until the first task", f"{run.result:.1f} s", "within 5 s", run.result <= 5)


if __name__ == "__main__":
    main(__doc__, {"volumes": volumes, "small_files": small_files})
