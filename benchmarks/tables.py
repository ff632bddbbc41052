"""Builds from tables: `wide` and `narrow` against Polars, and a million cells in thousands of columns against 50.

python -m benchmarks.tables [wide] [narrow] [columns] [--scale 0.1]

Each tool builds up to three times in a process of its own, after its imports. The figure is the median. dz loads its
kernels in its first build, so that one is given too.
"""

import importlib
import shutil
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import dz
from benchmarks.harness import folder, isolated, main, report
from dz.core.units import format_bytes

REPEATS = 3
ENOUGH_SECONDS = 15  # After this much, a build is not repeated.
ROWS_IN_1_GB = {"wide": 7_500_000, "narrow": 8_450_000}
CHECKED_ROWS = 2000  # In each of five places.
CELLS = 1_000_000


def timed_builds(build: Callable[[], object], target: Path) -> list[float]:
    seconds: list[float] = []
    while len(seconds) < REPEATS and sum(seconds) < ENOUGH_SECONDS:
        shutil.rmtree(target, ignore_errors=True)
        start = time.perf_counter()
        build()
        seconds.append(time.perf_counter() - start)
    return seconds


def write_input(kind: str, path: Path, rows: int) -> None:
    importlib.import_module("benchmarks.workloads").write_csv(kind, str(path), rows)


def build_with_dz(kind: str, source: Path, target: Path) -> list[float]:
    importlib.import_module("benchmarks.peers.with_dz")
    pipeline = dz.read_csv(source).target("label").impute(dz.numeric()).standardize(dz.numeric())
    if kind == "wide":
        pipeline = pipeline.one_hot(dz.categorical())
    return timed_builds(lambda: pipeline.select(x=dz.features(), y="label").write(target, progress=False), target)


def build_with_polars(source: Path, target: Path) -> list[float]:
    peer = importlib.import_module("benchmarks.peers.with_polars")
    return timed_builds(lambda: peer.build(source, target), target)


def check_rows(ours: Path, theirs: Path) -> None:
    polars, dataset = importlib.import_module("polars"), dz.open(ours)["train"]
    frame = polars.scan_parquet(theirs / "all.parquet")
    np.testing.assert_equal(len(dataset), frame.select(polars.len()).collect().item())
    for start in np.linspace(0, max(0, len(dataset) - CHECKED_ROWS), 5, dtype=int).tolist():
        expected, found = frame.slice(start, CHECKED_ROWS).collect(), dataset[start : start + CHECKED_ROWS]
        np.testing.assert_allclose(found["x"], expected.drop("label").to_numpy(), atol=1e-5)
        np.testing.assert_array_equal(found["y"], expected["label"].to_numpy())


def against_polars(kind: str, gigabytes: float, goal: float) -> None:
    with folder() as here:
        source, ours, theirs = here / f"{kind}.csv", here / "dz", here / "polars"
        isolated(write_input, kind, source, round(ROWS_IN_1_GB[kind] * gigabytes))
        dz_run, polars_run = isolated(build_with_dz, kind, source, ours), isolated(build_with_polars, source, theirs)
        isolated(check_rows, ours, theirs)
        seconds, peer_seconds = statistics.median(dz_run.result), statistics.median(polars_run.result)
        report(
            f"Build of {format_bytes(source.stat().st_size)} of `{kind}`, against Polars",
            f"{peer_seconds / seconds:.2f} times as fast: {seconds:.2f} s in {format_bytes(dz_run.peak)}, against "
            f"{peer_seconds:.2f} s in {format_bytes(polars_run.peak)}; first builds "
            f"{polars_run.result[0] / dz_run.result[0]:.2f} times",
            f"{goal:g}",
            peer_seconds / seconds >= goal,
        )


def wide(scale: float) -> None:
    against_polars("wide", scale, 3.5)


def narrow(scale: float) -> None:
    against_polars("narrow", scale / 10, 1)
    against_polars("narrow", scale, 1.5)


def build_cells(kind: str, width: int, cells: int, here: Path) -> float:
    """The seconds that it takes to standardize and join as many random numbers, in `width` columns."""
    importlib.import_module("benchmarks.peers.with_dz")
    values = np.random.default_rng(0).normal(size=(max(4, cells // width), width)).round(4)
    frame = importlib.import_module("pandas").DataFrame(values, columns=[f"g{index}" for index in range(width)])
    source, target = here / f"{width}.{kind.lower()}", here / "store"
    if kind == "CSV":
        frame.to_csv(source, index=False)
    elif kind == "Parquet":
        frame.to_parquet(source)

    def build() -> None:
        pipeline = dz.from_pandas(frame) if kind == "pandas" else getattr(dz, f"read_{kind.lower()}")(source)
        pipeline.standardize(dz.numeric()).select(x=dz.features()).write(target, progress=False)

    seconds = statistics.median(timed_builds(build, target))
    expected = (values - values.mean(axis=0)) / values.std(axis=0)
    np.testing.assert_allclose(dz.open(target)["train"][:]["x"], expected, atol=1e-5)
    return seconds


def columns(scale: float) -> None:
    widths = [50, round(5000 * scale), round(20_000 * scale)]
    for kind in ("CSV", "Parquet", "pandas"):
        with folder() as here:
            few, many, most = (
                isolated(build_cells, kind, width, round(CELLS * scale), here).result for width in widths
            )
        what = f"{round(CELLS * scale):,} cells from {kind} in"
        measured = f"{many / few:.1f} times as long: {many:.2f} s against {few:.2f} s"
        report(f"{what} {widths[1]:,} columns, against 50", measured, "at most 4", many <= 4 * few)
        measured = f"{most / many:.1f} times as long: {most:.2f} s"
        report(f"{what} {widths[2]:,} columns, against {widths[1]:,}", measured, "at most 4", most <= 4 * many)


if __name__ == "__main__":
    main(__doc__, {"wide": wide, "narrow": narrow, "columns": columns})
