"""What the benchmarks share: a folder that is deleted, a clean process for each run, and one table format."""

import argparse
import contextlib
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import psutil


class Run(NamedTuple):
    seconds: float
    peak: int  # Resident bytes of the process and its children together.
    result: Any


@contextlib.contextmanager
def folder() -> Iterator[Path]:
    """A new folder under `TMPDIR`."""
    with tempfile.TemporaryDirectory(prefix="dz-benchmark-") as name:
        yield Path(name)


def isolated(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Run:
    """Time a module-level function in a new process. Imports inside the function count."""
    os.sync()
    with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, function, args, kwargs).result()


def measure(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Run:
    """Time a call in this process."""
    me, peak, done = psutil.Process(), 0, threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.2):
            with contextlib.suppress(psutil.Error):
                peak = max(peak, sum(p.memory_info().rss for p in [me, *me.children(recursive=True)]))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    seconds = time.perf_counter() - start
    done.set()
    return Run(seconds, max(peak, _own_peak()), result)


def _own_peak() -> int:
    """On Linux `ru_maxrss` starts from the parent's size, so the kernel's own mark is read instead."""
    status = Path("/proc/self/status")
    if status.exists():
        return next(int(line.split()[1]) for line in status.read_text().splitlines() if "VmHWM" in line) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compile_kernels() -> None:
    """On a new machine they would otherwise be compiled beside the runs. Each run still loads them, in its own time."""
    subprocess.run([sys.executable, "-c", "import dz; dz.compile_kernels()"], check=True)


def report(what: str, measured: str, goal: str = "", met: bool | None = None) -> None:
    """Print one row of the Markdown table."""
    print(f"| {what} | {measured} | {goal}{'' if met is None or met else ' (missed)'} |", flush=True)


def main(description: str | None, cases: dict[str, Callable[[float], object]]) -> float:
    """Run the named cases, or all. Each takes a scale, of which 1 is the size of its goal; that is returned."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(cases))
    parser.add_argument("--scale", type=float, default=1.0, help="a share of the full size, for a quick look")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(cases):
        parser.error(f"no such case: {', '.join(unknown)}")
    compile_kernels()
    print("| What | Measured | Goal |\n|---|---|---|", flush=True)
    for name in arguments.cases or cases:
        cases[name](arguments.scale)
    return arguments.scale
