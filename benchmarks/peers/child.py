"""One tool's runs, in an interpreter and a network namespace of their own. Imports and start-up are not timed."""

import contextlib
import importlib
import json
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.harness import measure

ENOUGH_SECONDS = 20  # After this much, a slow tool's build or epoch is not repeated.


def signatures(batches):
    """A number for each row that depends on all of its values, sorted, so that any order of the rows gives the same."""
    found, weights = [], None
    for x, y in batches:
        x = np.asarray(x).reshape(len(x), -1)
        weights = np.sin(np.arange(1, x.shape[1] + 1)).astype(np.float32) if weights is None else weights
        found.append(x @ weights + (0 if y is None else y))
    return np.sort(np.concatenate(found))


def main():
    job = json.loads(sys.argv[1])
    tool = importlib.import_module(f"benchmarks.peers.with_{job['tool']}")
    source, out, found = Path(job["source"]), Path(job["out"]), {"build": [], "load": []}
    with getattr(tool, "start", contextlib.nullcontext)():
        for _ in range(job["builds"]):
            shutil.rmtree(out, ignore_errors=True)
            os.sync()
            run = measure(tool.build, (source, out), job["options"])
            found["build"].append(run.seconds)
            if "peak" not in found:
                found |= {"peak": run.peak, "sync": measure(os.sync, (), {}).seconds}
            if sum(found["build"]) > ENOUGH_SECONDS:
                break
        if job["builds"] and hasattr(tool, "first_rows"):
            found["rows"], first = tool.first_rows(out)
            np.save(job["first"], np.asarray(first).reshape(len(first), -1))
        if job["loads"]:
            if hasattr(tool, "prepare"):
                shutil.rmtree(out, ignore_errors=True)
                tool.prepare(source, out)
            else:
                out = Path(job["store"] or out)
            os.sync()
            np.save(job["signatures"], signatures(tool.batches(out, job["batch"])))
        for _ in range(job["loads"]):
            start = time.perf_counter()
            rows = sum(len(x) for x, _ in tool.batches(out, job["batch"]))
            found["load"].append(rows / (time.perf_counter() - start))
            if sum(rows / rate for rate in found["load"]) > ENOUGH_SECONDS:
                break
    Path(job["result"]).write_text(json.dumps(found))


if __name__ == "__main__":
    main()
