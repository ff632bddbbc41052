"""A simulation of the client of a 10 TB build on 1,000 workers, with the default settings. No such build has run.

The client is real: `Pipeline.write` on the `wide` recipe, split and shuffled, with its planner, its bookkeeping, the
runner that batches and pickles tasks, and the remote backend. The bucket and the workers are another process, in which
the tasks' reading and writing is stood in for: see `simulated_cluster.py`. Left out are Dask's own work for each task,
and HTTP for the client's own requests. Both are counted.
"""

import resource
import sys
import time
import warnings

import dz
from benchmarks import simulated_cluster, workloads
from benchmarks.harness import isolated, main, report

FILES = 10_000  # Of 1 GB each.
GOAL_BYTES, GOAL_SECONDS = 2e9, 360


def build(files: int, workers: int) -> tuple[float, int, int, simulated_cluster.Totals]:
    """The client's processor time and peak memory, the rows that it stored, and what the cluster counted."""
    warnings.simplefilter("error", dz.DzWarning)
    with simulated_cluster.started(files, workers) as cluster:
        start = time.process_time()
        pipeline = workloads.wide_pipeline(simulated_cluster.SOURCE, shuffle=True)
        store = pipeline.write(simulated_cluster.STORE, client=cluster, progress=False)
        seconds = time.process_time() - start
        # This process is new, and its parent is small. macOS counts bytes, and Linux kB.
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return seconds, peak, sum(map(len, store.values())), cluster.ask("totals")


def ten_terabytes(scale: float) -> None:
    files, workers = max(1, round(FILES * scale)), max(1, round(1000 * scale))
    seconds, peak, rows, totals = isolated(build, files, workers).result
    if not rows == totals.parsed_rows == totals.written_rows:
        raise SystemExit("The rows that were parsed, written and stored differ, so the figures would mean nothing.")
    what = f"Simulated: {files / 1000:g} TB of CSV, {rows / 1e9:.1f} billion rows, {workers:,} workers"
    report(f"{what}: the client's memory", f"{peak / 1e9:.2f} GB", "2 GB", peak < GOAL_BYTES)
    report("Its processor time", f"{seconds:.0f} s", "360 s, a tenth of an hour", seconds < GOAL_SECONDS)
    report("Dask tasks, and the shards that they write", f"{totals.tasks:,} and {totals.shards:,}")
    report("Requests by workers", f"{totals.reads:,} reads and {totals.writes:,} writes")
    report("Requests by the client", f"{totals.client_requests:,}")
    report("Scratch, at most", f"{totals.most_scratch_bytes / 1e12:.2f} TB")


if __name__ == "__main__":
    main(__doc__, {"ten_terabytes": ten_terabytes})
