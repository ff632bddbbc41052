"""Runs fuzz targets in a child process, so that a crash or a hang is a find like any other.

A target is a module `NAME_target.py` in this folder, with

    def run_case(rng: numpy.random.Generator, folder: pathlib.Path) -> None

which makes one input from `rng` alone, in the empty `folder`, and raises unless the outcome is the right result or a
`DzError`. So it catches the `DzError`s that it allows: whatever it lets out is a find. Warnings are ignored. It may set

    SHORT_RUN_CASES      how many cases the test suite runs, which should take a few seconds
    MEMORY_LIMIT_BYTES   what one case may allocate
"""

import faulthandler
import importlib
import itertools
import multiprocessing
import resource
import signal
import sys
import tempfile
import time
import traceback
import tracemalloc
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

SHORT_RUN_CASES = 100
# Twice the largest limit that the manual states for a small input, which is that on a pickle's expansion.
MEMORY_LIMIT_BYTES = 512 << 20
# Of processor time, and long enough for a case to compile a kernel. A case that only waits gets five times as long.
HANG_SECONDS = 90
MOST_FINDS = 10

_HANG_SIGNALS = (signal.SIGPROF, signal.SIGALRM)


class Find(NamedTuple):
    """A case that failed, and the seed that makes it again."""

    seed: int
    problem: str


@dataclass
class FuzzResult:
    cases: int = 0
    finds: list[Find] = field(default_factory=list)


def find_targets():
    """Each target's module name, by the target's name."""
    paths = sorted(Path(__file__).parent.glob("*_target.py"))
    return {path.stem.removesuffix("_target"): f"{__package__}.{path.stem}" for path in paths}


def short_run_cases(module_name):
    return getattr(importlib.import_module(module_name), "SHORT_RUN_CASES", SHORT_RUN_CASES)


def fuzz(module_name, first_seed=0, *, cases=sys.maxsize, seconds=float("inf"), hang_seconds=HANG_SECONDS):
    """Run a target's cases, with seeds that count up, until there were `cases` or `seconds` have passed."""
    result = FuzzResult()
    deadline = time.monotonic() + seconds

    def goes_on():
        return result.cases < cases and len(result.finds) < MOST_FINDS and time.monotonic() < deadline

    context = multiprocessing.get_context("spawn")
    while goes_on():
        connection, childs_end = context.Pipe()
        with tempfile.TemporaryDirectory(prefix="dz-fuzz-") as folder, connection:
            child = context.Process(target=_serve, args=(module_name, childs_end, folder, hang_seconds))
            child.start()
            childs_end.close()
            try:
                connection.recv()  # Raises if the target cannot be imported.
                for seed in itertools.count(first_seed + result.cases):
                    problem = _outcome(child, connection, seed)
                    result.cases += 1
                    if problem:
                        result.finds.append(Find(seed, problem))
                    # After a find, the next case gets a new process: this one's state and peak memory are spoilt.
                    if problem or not goes_on():
                        break
            finally:
                child.kill()
                child.join()
    return result


def _outcome(child, connection, seed):
    connection.send(seed)
    try:
        return connection.recv()
    except EOFError:
        child.join()
    if -child.exitcode in _HANG_SIGNALS:
        return "It hangs. Its stack was printed to stderr."
    return f"The process died with the exit code {child.exitcode}."


def _serve(module_name, connection, folder, hang_seconds):
    """In the child: run a case for each seed that arrives, and answer with what went wrong, or None."""
    target = importlib.import_module(module_name)
    faulthandler.enable()
    for number in _HANG_SIGNALS:
        # The default action ends the process even inside compiled code, where a Python handler would never run.
        signal.signal(number, signal.SIG_DFL)
        faulthandler.register(number, chain=True)
    warnings.simplefilter("ignore")
    tracemalloc.start()
    connection.send("ready")
    while True:
        seed = connection.recv()
        signal.setitimer(signal.ITIMER_PROF, hang_seconds)
        signal.setitimer(signal.ITIMER_REAL, 5 * hang_seconds)
        with tempfile.TemporaryDirectory(dir=folder) as case_folder:
            connection.send(_run_case(target, seed, Path(case_folder)))


def _run_case(target, seed, folder):
    tracemalloc.reset_peak()
    traced_before, resident_before = tracemalloc.get_traced_memory()[0], _peak_resident_bytes()
    try:
        target.run_case(np.random.default_rng(seed), folder)
    except BaseException:  # pytest's own failures are no `Exception`.
        return traceback.format_exc()
    # tracemalloc sees what Python and NumPy reserve, even untouched. The resident size sees the other libraries.
    allocated = max(tracemalloc.get_traced_memory()[1] - traced_before, _peak_resident_bytes() - resident_before)
    limit = getattr(target, "MEMORY_LIMIT_BYTES", MEMORY_LIMIT_BYTES)
    return f"It allocated {allocated:,} bytes, past the limit of {limit:,}." if allocated > limit else None


def _peak_resident_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
