"""This checkout against another, job by job and in turns, each run in a new process. For Linux.

git worktree add ../released COMMIT && python -m benchmarks.regression ../released [WORD ...]
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.csv
import pyarrow.parquet

from benchmarks import harness, regression_jobs
from benchmarks.workloads import write_csv, write_volumes
from dz.core.units import format_bytes

HERE = Path(__file__).resolve().parent.parent


def run(checkout: Path, job: str, inputs: Path, out: Path) -> dict:
    os.sync()
    command = [sys.executable, "-P", regression_jobs.__file__, job, inputs, out]
    printed = subprocess.run(
        command, env={**os.environ, "PYTHONPATH": str(checkout)}, check=True, stdout=subprocess.PIPE
    )
    return json.loads(printed.stdout)


def write_inputs(inputs: Path, other: Path) -> None:
    rng = np.random.default_rng(0)
    for kind, name, rows in (("wide", "large", 7_500_000), ("wide", "wide", 750_000), ("narrow", "narrow", 850_000)):
        write_csv(kind, str(inputs / f"{name}.csv"), rows)
    pyarrow.parquet.write_table(pyarrow.csv.read_csv(inputs / "wide.csv"), inputs / "wide.parquet")
    write_volumes(str(inputs / "volumes.npy"), 2000)
    np.save(inputs / "seeds.npy", rng.random(200_000, np.float32))
    np.save(inputs / "values.npy", rng.normal(size=30_000_000))
    series = np.empty(2_000_000, [("group", "i8"), ("time", "i8"), ("x", "f4")])
    series["time"], series["group"] = np.divmod(np.arange(len(series)), 1000)
    series["x"] = rng.random(len(series))
    np.save(inputs / "series.npy", series)
    for number in range(20_000):
        (folder := inputs / f"samples/class{number % 10}").mkdir(parents=True, exist_ok=True)
        np.savez(folder / f"{number}.npz", x=rng.random((16, 16, 3), "f4"))
    for name in regression_jobs.STORES:
        run(other, name, inputs, inputs / f"{name}.zarr")


def compare(job: str, inputs: Path, other: Path, repeats: int) -> None:
    runs: dict[Path, list[dict]] = {other: [], HERE: []}
    for _ in range(repeats):
        for checkout, results in runs.items():
            results.append(run(checkout, job, inputs, inputs / "out"))
            shutil.rmtree(inputs / "out", ignore_errors=True)
    theirs, ours = (min(results, key=lambda result: result["seconds"]) for results in runs.values())
    np.testing.assert_allclose(ours["numbers"], theirs["numbers"], rtol=1e-6, err_msg=job)
    times = f"{ours['seconds']:.2f} s | {theirs['seconds']:.2f} s | {ours['seconds'] / theirs['seconds']:.2f}"
    print(f"| {job} | {times} | {format_bytes(ours['peak'])} | {format_bytes(theirs['peak'])} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("other", type=Path, help="the checkout to compare with")
    parser.add_argument("words", nargs="*", help="run only the jobs whose names hold one of these")
    parser.add_argument("--repeats", type=int, default=3, help="the best of these counts")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the inputs from run to run")
    arguments = parser.parse_args()
    with harness.folder() as temporary:
        inputs, other = arguments.inputs or temporary / "inputs", arguments.other.resolve()
        if not inputs.exists():
            inputs.mkdir()
            write_inputs(inputs, other)
        print("| Job | This | Other | Ratio | Memory | Other's |\n|---|--:|--:|--:|--:|--:|", flush=True)
        for job in [*regression_jobs.BUILDS, *regression_jobs.LOADERS]:
            if any(word in job for word in arguments.words or [""]):
                compare(job, inputs, other, arguments.repeats)


if __name__ == "__main__":
    main()
