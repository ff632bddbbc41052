"""The loader: its speed beside a gather from memory, its adapters, its memory, and how well it mixes.

The cases share their stores. At full size they need about 11 GB of disk at a time, and 4 GB of memory. `volumes`
compares with Hugging Face datasets where that is installed. `benchmarks.cloud epoch` reads from a bucket.
"""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.csv

import dz
from benchmarks import gil, workloads
from benchmarks.harness import folder, isolated, main, report
from dz.core.units import format_bytes
from dz.loader import kernels

BATCH = 1024
CLASSES = 10
REPEATS = 5

_shared = contextlib.ExitStack()


@functools.cache
def wide(scale: float, compact: bool = False) -> Path:
    """The store of 3 GB."""
    home = wide(scale).parent if compact else _shared.enter_context(folder())
    if not compact:
        workloads.write_csv("wide", str(home / "wide.csv"), int(750_000 * scale))
    workloads.wide_pipeline(str(home / "wide.csv")).write(path := home / f"compact-{compact}", compact=compact)
    return path


@functools.cache
def sorted_wide(rows: int) -> Path:
    """`wide` with a label of ten classes, in their order. One block of features repeats, which the order ignores."""
    home = _shared.enter_context(folder())
    block = workloads.wide_block(np.random.default_rng(0), min(rows, workloads.BLOCK_ROWS))
    with pyarrow.csv.CSVWriter(home / "sorted.csv", block.schema) as writer:
        for start in range(0, rows, len(block)):
            labels = np.arange(start, min(rows, start + len(block))) * CLASSES // rows
            writer.write(block[: len(labels)].drop_columns("label").append_column("label", pa.array(labels)))
    workloads.wide_pipeline(str(home / "sorted.csv")).write(home / "store")
    (home / "sorted.csv").unlink()
    return home / "store"


def train(path: Path) -> dz.Dataset:
    return dz.open(path)["train"]


def rate(batches: Iterable[Any]) -> float:
    """Rows a second over one epoch."""
    start = time.perf_counter()
    rows = sum(len(batch["x"] if isinstance(batch, dict) else batch[0]) for batch in batches)
    return rows / (time.perf_counter() - start)


def rates(*epochs: Callable[[], Iterable[Any]], repeats: int = REPEATS) -> list[float]:
    """The median of each, taking turns so that all meet the same noise. A first round warms up."""
    kernels.load()
    rounds = [[rate(epoch()) for epoch in epochs] for _ in range(repeats + 1)]
    return [statistics.median(each) for each in zip(*rounds[1:], strict=True)]


def gathers(matrix: np.ndarray, size: int) -> Iterator[tuple[np.ndarray]]:
    order = np.random.default_rng().permutation(len(matrix))
    return ((matrix.take(order[at : at + size], 0),) for at in range(0, len(order), size))


def require_same_rows(batches: Iterable[dict[str, np.ndarray]], matrix: np.ndarray) -> None:
    def digests(rows: np.ndarray) -> np.ndarray:
        words = rows.reshape(len(rows), -1).view("u4")
        return words @ np.arange(1, 2 * words.shape[1], 2, dtype="u4")

    if not np.array_equal(np.sort(np.concatenate([digests(b["x"]) for b in batches])), np.sort(digests(matrix))):
        raise SystemExit("The loader's rows are not the baseline's.")


def compare(what: str, ours: float, theirs: float, goal: float) -> None:
    unit, name = (1e6, "M rows/s") if ours > 1e5 else (1e3, "k rows/s")
    measured = f"{ours / theirs:.2f} times: {ours / unit:.2f} against {theirs / unit:.2f} {name}"
    report(what, measured, f"{goal} times", ours >= goal * theirs)


def epoch(scale: float) -> None:
    import zarr

    from benchmarks.peers import with_tensorstore

    matrix = np.asarray(zarr.open_array(wide(scale) / "train/x")[:])
    dense, compact = (train(path).loader(BATCH, shuffle=True) for path in (wide(scale), wide(scale, True)))
    for loader in (dense, compact):
        require_same_rows(loader, matrix)
    tensorstore = functools.partial(with_tensorstore.batches, wide(scale), BATCH)
    require_same_rows(({"x": x} for x, _ in tensorstore()), matrix)
    ours, packed, memory, peer = rates(lambda: dense, lambda: compact, lambda: gathers(matrix, BATCH), tensorstore)
    compare("Shuffled epoch of `wide`, against one thread gathering from RAM", ours, memory, 1.2)
    compare("The same from a compact store", packed, memory, 2)
    compare("The dense store, against TensorStore with the same mixing", ours, peer, 3.5)


def threads(scale: float) -> None:
    for name, compact in {"dense": False, "compact": True}.items():
        one, two = (train(wide(scale, compact)).loader(BATCH, shuffle=True, threads=count) for count in (1, 2))
        for alone, together in zip(one, two, strict=True):
            if not np.array_equal(alone["x"], together["x"]):
                raise SystemExit("Two threads do not give the batches of one.")
        compare(f"Two threads against one, {name}", *rates(two.__iter__, one.__iter__), 1.7)
        share = gil.held_share(lambda two=two: [rate(two) for _ in range(2 * REPEATS)])
        report(
            f"Share of the threads' working time that holds the GIL, {name}", f"{share:.1%}", "under 10%", share < 0.1
        )
    numbers = np.random.default_rng(0).random(2_000_000)
    works = lambda: sum(range(20_000_000)), lambda: [np.sort(numbers) for _ in range(20)]
    report("The same measure of a Python loop; of NumPy's sort", "; ".join(f"{gil.held_share(w):.0%}" for w in works))


def sparse(scale: float) -> None:
    dense, as_csr = (train(wide(scale, True)).loader(BATCH, shuffle=True, sparse=names) for names in ([], ["x"]))
    for expected, found in zip(dense, as_csr, strict=True):
        if not np.array_equal(found["x"].toarray(), expected["x"]):
            raise SystemExit("The sparse batches are not the dense ones.")
    ours, theirs = rates(lambda: ((batch["y"],) for batch in as_csr), lambda: dense)
    compare("`sparse=` from a compact `wide`, against its dense batches", ours, theirs, 3)


def _volumes_rates(home: Path) -> list[float]:
    """Of dz, of a memory map, and of Hugging Face datasets if it is installed."""
    mapped = np.load(home / "volumes.npy", mmap_mode="r")
    loader = dz.read_npy(home / "volumes.npy").write(home / "store")["train"].loader(32, shuffle=True)
    require_same_rows(loader, mapped)
    epochs = [lambda: loader, lambda: gathers(mapped, 32)]
    if importlib.util.find_spec("datasets"):
        os.environ.update(HF_HUB_OFFLINE="1", HF_DATASETS_OFFLINE="1", HF_HOME=str(home / "hub"))
        from benchmarks.peers import with_datasets

        with_datasets.build(home / "volumes.npy", home / "datasets")
        epochs.append(functools.partial(with_datasets.batches, home / "datasets", 32))
        require_same_rows(({"x": x} for x, _ in epochs[-1]()), mapped)
    os.sync()
    return rates(*epochs)


def volumes(scale: float) -> None:
    with folder() as home:
        workloads.write_volumes(str(home / "volumes.npy"), max(64, int(4000 * scale)))
        ours, mapped, *peer = isolated(_volumes_rates, home).result
    what = "Shuffled epoch of `volumes`, against Hugging Face datasets"
    if peer:
        compare(what, ours, peer[0], 0.8)
    else:
        report(what, "not installed")
    report("The same, against one thread gathering from a memory map", f"{ours / mapped:.2f} times")


def fields(scale: float) -> None:
    matrix = np.random.default_rng(0).random((int(1_000_000 * scale), 300), "f4")
    columns = {"x": matrix[:, 0], **{f"x{number}": matrix[:, number] for number in range(1, 300)}}
    with folder() as home:
        many = dz.from_numpy(columns).write(home / "many")["train"].loader(BATCH, shuffle=True)
        one = dz.from_numpy({"x": matrix}).write(home / "one")["train"].loader(BATCH, shuffle=True)
        kernels.load()
        require_same_rows(({"x": np.stack([batch[name] for name in columns], 1)} for batch in many), matrix)
        require_same_rows(one, matrix)
        os.sync()
        compare("300 scalar fields, against the same values in one", *rates(lambda: many, lambda: one), 0.3)


def _adapter_rates(path: Path, framework: str) -> list[float]:
    if framework == "keras":
        os.environ.setdefault("KERAS_BACKEND", next(filter(importlib.util.find_spec, ("jax", "torch", "tensorflow"))))
    loader = train(path).loader(BATCH, shuffle=True)
    batches = getattr(train(path).loader(BATCH, shuffle=True), framework)("x", "y")
    for expected, (x, y) in zip(loader, batches, strict=True):
        if not np.array_equal(x, expected["x"]) or not np.array_equal(y, expected["y"]):
            raise SystemExit(f"The {framework} adapter's batches are not the loader's.")
    return rates(lambda: batches, lambda: loader)


def adapters(scale: float) -> None:
    for framework, goal in {"torch": 0.9, "jax": 0.9, "tensorflow": 0.6, "keras": 0.6}.items():
        what = f"`loader.{framework}` against the bare loader"
        if importlib.util.find_spec(framework):
            compare(what, *isolated(_adapter_rates, wide(scale), framework).result, goal)
        else:
            report(what, "not installed")


def waiting(scale: float) -> None:
    loader, shares = train(wide(scale)).loader(BATCH, shuffle=True), []
    for _ in range(3):
        start, first, working = time.perf_counter(), 0.0, 0.0
        for _batch in loader:
            began = time.perf_counter()
            first = first or began
            time.sleep(0.002)
            working += time.perf_counter() - began
        shares.append([1 - working / (time.perf_counter() - since) for since in (first, start)])
    share, whole = np.median(shares, axis=0)
    measured = f"{share:.1%} from the first batch on; {whole:.1%} with the wait for that one, in an epoch of 1.6 s"
    report("Time waited by a consumer of 2 ms a batch", measured, "under 2%", share < 0.02)


def _peaks(path: Path, size: int, memory: int, pause: float) -> list[int]:
    """For each of five epochs, the most that the process held beyond what it did before the store was opened."""
    importlib.import_module("dz.api.store")
    me, peaks = psutil.Process(), []
    before = me.memory_info().rss
    loader = train(path).loader(size, shuffle=True, memory=memory)
    for number in range(5):
        peak = 0
        for step, _ in enumerate(loader):
            time.sleep(pause if number == 2 and step < 40 else 0)
            peak = max(peak, me.memory_info().rss - before)
        peaks.append(peak)
    return peaks


def resident(scale: float) -> None:
    with folder() as home:
        workloads.write_volumes(str(home / "volumes.npy"), max(64, int(2000 * scale)))
        dz.read_npy(home / "volumes.npy").write(home / "volumes")
        stores = {"`wide`": (wide(scale), BATCH), "`volumes`": (home / "volumes", 32)}
        for (name, (path, size)), memory in itertools.product(stores.items(), (512_000_000, 64_000_000)):
            peaks = isolated(_peaks, path, size, memory, 0.02).result
            what = f"Resident memory in each of 5 epochs of {name} (the third slowly), `memory` {format_bytes(memory)}"
            met = max(peaks) < memory + 150e6 and peaks[-1] < max(peaks[:3]) + 20e6
            report(what, ", ".join(map(format_bytes, peaks)), "flat, and within `memory` plus 150 MB", met)


def draws(scale: float) -> None:
    data = train(wide(scale))
    with folder() as home:
        workloads.write_csv("wide", str(home / "more.csv"), len(data) // 2)
        other = dz.read_csv(home / "more.csv").apply(dz.open(wide(scale)).preprocessor()).write(home / "more")["train"]
        half = np.random.default_rng(0).random(len(data)) < 0.5
        loaders = {
            "`balance` over even classes": data.loader(BATCH, shuffle=True, balance="y"),
            "`mix` of two stores": dz.mix([data, other]).loader(BATCH, shuffle=True, epoch_size=len(data)),
            "`subset` of half the rows": data.subset(half).loader(BATCH, shuffle=True),
        }
        plain = data.loader(BATCH, shuffle=True)
        *found, base = rates(*(functools.partial(iter, loader) for loader in (*loaders.values(), plain)), repeats=3)
    for what, ours in zip(loaders, found, strict=True):
        compare(f"{what}, against the plain loader", ours, base, 0.3)


def _first_batch(path: Path, resumed: bool) -> float:
    importlib.import_module("dz.api.store")
    earlier = train(path).loader(BATCH, shuffle=True)
    state = {**earlier.state_dict(), "epoch": 7, "steps": [[1, BATCH, "keep", len(earlier) * 9 // 10]]}
    start = time.perf_counter()
    loader = train(path).loader(BATCH, shuffle=True)
    if resumed:
        loader.load_state_dict(state)
    next(batches := iter(loader))
    seconds = time.perf_counter() - start
    batches.close()
    return seconds


def _first_epoch(path: Path, cache: Path) -> tuple[float, float]:
    """Seconds to the first batch and to the last, with this folder for the kernels."""
    os.environ.update(NUMBA_CACHE_DIR=str(cache), XDG_CACHE_HOME=str(cache))
    importlib.import_module("dz.api.store")
    start = time.perf_counter()
    arrivals = [time.perf_counter() - start for _ in train(path).loader(BATCH, shuffle=True)]
    if not kernels.load():
        raise SystemExit("The kernels do not work here.")
    return arrivals[0], arrivals[-1]


def _kernel_bytes() -> int:
    importlib.import_module("dz.api.store")
    before = psutil.Process().memory_info().rss
    kernels.load()
    return psutil.Process().memory_info().rss - before


def new_machine(scale: float) -> None:
    with folder() as cache:
        for when in ("have never been compiled", "are in the cache"):
            first, last = isolated(_first_epoch, wide(scale), cache).result
            measured = f"{first:.3f} s; the epoch takes {last:.2f} s"
            report(f"First batch in a new process, where the kernels {when}", measured, "under 0.5 s", first < 0.5)
    added = isolated(_kernel_bytes).result
    report("Resident memory that the kernels add", format_bytes(added), "under 100 MB", added < 100e6)


def first_batch(scale: float) -> None:
    for resumed in (False, True):
        seconds = isolated(_first_batch, sorted_wide(int(7_500_000 * scale)), resumed).result
        what = f"From `dz.open` to the first batch of the 30 GB store, {'resumed at 90%' if resumed else 'fresh'}"
        report(what, f"{seconds:.3f} s", "under 0.5 s", seconds < 0.5)


def mixing(scale: float) -> None:
    def spread(labels: np.ndarray) -> float:
        batches = labels[: len(labels) // 256 * 256].reshape(-1, 256)
        return float(np.mean([(batches == label).mean(axis=1).std() for label in range(CLASSES)]))

    for rows, goal in [(100_000, 1.6), (int(7_500_000 * scale), 2.2)]:
        loader = train(sorted_wide(rows)).loader(256, shuffle=True, fields="y")
        labels = np.concatenate([batch["y"] for batch in loader])
        ratio = spread(labels) / spread(np.random.default_rng(0).permutation(labels))
        what = f"Spread of class shares in batches of 256 from {rows:,} sorted rows, against a true shuffle"
        report(what, f"{ratio:.2f} times", f"at most {goal} times", ratio <= goal)


def accuracy(scale: float) -> None:
    rng, rows = np.random.default_rng(0), max(20_000, int(100_000 * scale))
    centres = 0.08 * rng.standard_normal((CLASSES, 1000), "f4")
    y, held_y = np.arange(rows) * CLASSES // rows, np.arange(5000) % CLASSES
    x, held_x = (centres[labels] + rng.standard_normal((len(labels), 1000), "f4") for labels in (y, held_y))

    def score(batches: Iterable[dict[str, np.ndarray]]) -> float:
        weights, bias = np.zeros((1000, CLASSES), "f4"), np.zeros(CLASSES, "f4")
        for batch in batches:
            logits = batch["x"] @ weights + bias
            slope = np.exp(logits - logits.max(1, keepdims=True))
            slope = (slope / slope.sum(1, keepdims=True) - np.eye(CLASSES, dtype="f4")[batch["y"]]) / len(slope)
            weights, bias = 0.97 * weights - 0.3 * batch["x"].T @ slope, bias - 0.3 * slope.sum(0)
        return float(((held_x @ weights + bias).argmax(1) == held_y).mean())

    def truly(seed: int) -> Iterator[dict[str, np.ndarray]]:
        order = np.random.default_rng(seed).permutation(rows)
        return ({"x": x[order[at : at + 256]], "y": y[order[at : at + 256]]} for at in range(0, rows, 256))

    with folder() as home:
        data = dz.from_numpy({"x": x, "y": y}).write(home / "sorted")["train"]
        ours = [score(data.loader(256, shuffle=True, seed=seed)) for seed in range(5)]
        true, unshuffled = [score(truly(seed)) for seed in range(5)], score(data.loader(256))
    shown = [f"{statistics.mean(scores):.1%} ± {statistics.stdev(scores):.1%}" for scores in (ours, true)]
    noise = 2 * np.sqrt((statistics.variance(ours) + statistics.variance(true)) / 5)
    measured = f"{shown[0]}; true shuffle {shown[1]}; unshuffled {unshuffled:.1%}"
    met = bool(statistics.mean(ours) >= statistics.mean(true) - noise)
    report("Validation accuracy after an epoch of a sorted store, 5 seeds", measured, "within noise", met)


def ranks(scale: float) -> None:
    noise = np.random.default_rng(0).random((4099, 1000), "f4")
    with folder() as home:
        numbers = dz.from_numpy({"id": np.arange(int(2_500_000 * scale))})
        data = numbers.map(lambda batch: {**batch, "x": noise[batch["id"] % len(noise)]}).write(home / "noise")["train"]
        stored = sum(path.stat().st_size for path in (home / "noise").rglob("*") if path.is_file())
        loaders = [train(home / "noise").loader(BATCH, shuffle=True, rank=rank, world_size=8) for rank in range(8)]
        seen = np.concatenate([batch["id"] for loader in loaders for batch in loader])
        if not np.array_equal(np.sort(seen), np.arange(len(data))):
            raise SystemExit("The ranks did not see each row once.")
    ratio = sum(loader.stats.bytes for loader in loaders) / stored
    what = f"Bytes read by 8 ranks together from {format_bytes(stored)} of noise"
    report(what, f"{ratio:.3f} times the store", "at most 1.2 times", ratio <= 1.2)


def direct(scale: float) -> None:
    with folder() as home:
        workloads.write_volumes(str(home / "volumes.npy"), max(64, int(20_000 * scale)))
        os.sync()
        mapped = np.load(home / "volumes.npy", mmap_mode="r")
        loader = dz.read_npy(home / "volumes.npy").dataset().loader(32, shuffle=True)
        require_same_rows(loader, mapped)
        ours, theirs = rates(lambda: loader, lambda: gathers(mapped, 32), repeats=3)
    compare("Shuffled epoch of `read_npy(...).dataset()` on `volumes`, against a memory map", ours, theirs, 0.8)


if __name__ == "__main__":
    speed = (epoch, threads, sparse, volumes, fields, new_machine, first_batch, adapters, waiting, draws, direct)
    cases = (*speed, resident, mixing, accuracy, ranks)
    with _shared:
        main(__doc__, {case.__name__: case for case in cases})
