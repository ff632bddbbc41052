"""What reading CSV costs beyond pyarrow's own parse.

python -m benchmarks.csv [detection] [narrow] [--scale 0.1]      narrow needs 3 GB of disk at full size
"""

import importlib
import shutil
import time
from pathlib import Path

import numpy as np

import dz
from benchmarks.harness import folder, isolated, main, report
from dz.core.units import format_bytes

REPEATS = 3
WIDE_ROWS = 750_000
NARROW_ROWS = 8_450_000  # 1 GB


def write_input(kind: str, path: Path, rows: int) -> None:
    """In a process of its own, and imported there, so that the timed ones start without pyarrow."""
    from benchmarks.workloads import write_csv

    write_csv(kind, str(path), rows)


def build_wide(source: Path, target: Path) -> None:
    from benchmarks.workloads import wide_pipeline

    wide_pipeline(str(source)).write(target, progress=False)


def detect_once(source: Path) -> float:
    """The seconds that a build spends on the head and the tail of its file, with no cache warm."""
    from dz.sources.csv import block_reader, options, task
    from dz.sources.text_files import blocks, content

    (file,) = dz.read_csv(source).source.list().parts[0].files
    start = time.perf_counter()
    job = task.ParseJob.of([file], options.CsvOptions(), None, blocks.SEGMENT_BYTES, blocks.SEGMENT_BYTES)
    whole = blocks.FileBlock(0, file, 0, file.size)
    block_reader.BlockReader(
        content.FileContent(file, None), job.layout, whole, job.options, job.block_bytes, job.segment_bytes
    )
    return time.perf_counter() - start


def detection(scale: float) -> None:
    with folder() as here:
        source, target = here / "wide.csv", here / "wide.zarr"
        isolated(write_input, "wide", source, round(WIDE_ROWS * scale))
        builds, detections = [], []
        for _ in range(REPEATS):
            builds.append(isolated(build_wide, source, target).seconds)
            detections.append(isolated(detect_once, source).result)
            shutil.rmtree(target)
        share = min(detections) / min(builds)
        report(
            f"Detection, in the `wide` build of {format_bytes(source.stat().st_size)}",
            f"{share:.1%}: {min(detections) * 1000:.0f} ms of {min(builds):.2f} s",
            "under 3%",
            share < 0.03,
        )


def build_narrow(source: Path, target: Path) -> None:
    dz.read_csv(source).target("label").select(x=dz.features(), y="label").write(target, progress=False)


def parse_narrow(source: Path) -> int:
    """On all cores, into memory."""
    return importlib.import_module("pyarrow.csv").read_csv(source).num_rows


def check_narrow(source: Path, target: Path) -> None:
    dataset, at = dz.open(target)["train"], 0
    for batch in importlib.import_module("pyarrow.csv").open_csv(source):
        *features, label = (column.to_numpy() for column in batch.columns)
        stored = dataset[at : at + len(label)]
        np.testing.assert_array_equal(stored["x"], np.stack(features, axis=1).astype(np.float32))
        np.testing.assert_array_equal(stored["y"], label)
        at += len(label)
    np.testing.assert_equal(at, len(dataset))


def narrow(scale: float) -> None:
    with folder() as here:
        source, target = here / "narrow.csv", here / "narrow.zarr"
        isolated(write_input, "narrow", source, round(NARROW_ROWS * scale))
        builds, parses = [], []
        for _ in range(REPEATS):
            shutil.rmtree(target, ignore_errors=True)
            parses.append(isolated(parse_narrow, source))
            builds.append(isolated(build_narrow, source, target))
        isolated(check_narrow, source, target)
        build, parse = min(builds), min(parses)
        report(
            f"Build of {format_bytes(source.stat().st_size)} of `narrow`, against `pyarrow.csv` only parsing it",
            f"{build.seconds / parse.seconds:.1f} times as long: {build.seconds:.2f} s in {format_bytes(build.peak)}, "
            f"against {parse.seconds:.2f} s in {format_bytes(parse.peak)}",
            "at most 3 times",
            build.seconds <= 3 * parse.seconds,
        )


if __name__ == "__main__":
    main(__doc__, {"detection": detection, "narrow": narrow})
