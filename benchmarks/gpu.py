"""Batches on their way to a GPU: whether the rows are right, how fast they come, and how long a model waits for them.

The baseline is a copy of the same dense bytes from pinned memory, which is all that the bus can carry. Without a GPU
the frameworks' CPU device stands in: the rows are checked as well, but the times then say nothing about a GPU.
At full size the stores need about 3 GB of disk.
"""

import contextlib
import functools
import importlib.util
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import zarr

import dz
from benchmarks import workloads
from benchmarks.harness import folder, isolated, main, report

WIDE_ROWS = 1_500_000
VOLUME_ROWS = 4_000
HIDDEN_UNITS = 3072
REPEATS = 3
BASELINE_BUFFERS = 8  # The baseline copies from these in turn, so that it does not read one buffer from a cache.

Epoch = Callable[[], Iterable[Any]]

_cleanup = contextlib.ExitStack()


class Stores(NamedTuple):
    dense: Path
    compact: Path
    volumes: Path


class Torch:
    """What the benchmark needs of PyTorch."""

    def __init__(self) -> None:
        import torch

        self.torch = torch
        self.on_gpu = torch.cuda.is_available()
        self.device = "cuda" if self.on_gpu else "cpu"
        self.name = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name() if self.on_gpu else 'the CPU'}"

    def batches(self, loader: dz.Loader) -> Iterable[Any]:
        return (x for (x,) in loader.torch("x", device=self.device))

    def pin(self, values: np.ndarray) -> Any:
        tensor = self.torch.tensor(values)
        return tensor.pin_memory() if self.on_gpu else tensor

    def copy(self, pinned: Any) -> Any:
        return pinned.to(self.device, non_blocking=True, copy=True)

    def wait(self, result: Any) -> None:
        if self.on_gpu:
            self.torch.cuda.synchronize()

    def checksums(self, x: Any) -> Any:
        words = x.reshape(len(x), -1).view(self.torch.int32)
        weights = self.torch.arange(1, 2 * words.shape[1], 2, dtype=words.dtype, device=x.device)
        return (words * weights).sum(1, dtype=words.dtype)

    def to_numpy(self, x: Any) -> np.ndarray:
        return x.cpu().numpy()

    def trainer(self, sizes: list[int]) -> Callable[[Any], Any]:
        torch = self.torch
        weights = [torch.randn(shape, device=self.device) / shape[0] for shape in itertools.pairwise(sizes)]
        optimizer = torch.optim.SGD([layer.requires_grad_() for layer in weights], 1e-3)

        def step(x: Any) -> Any:
            for layer in weights:
                x = torch.tanh(x @ layer)
            loss = x.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            return loss

        return step


class Jax:
    """What the benchmark needs of JAX."""

    def __init__(self) -> None:
        import jax

        self.jax = jax
        self.device = jax.devices()[0]
        self.on_gpu = self.device.platform != "cpu"
        self.name = f"JAX {jax.__version__} on {self.device.device_kind if self.on_gpu else 'the CPU'}"
        self.on_device = jax.sharding.SingleDeviceSharding(self.device, memory_kind="device" if self.on_gpu else None)

    def batches(self, loader: dz.Loader) -> Iterable[Any]:
        return (x for (x,) in loader.jax("x", device=self.device))

    def pin(self, values: np.ndarray) -> Any:
        return self.jax.device_put(values, self.on_device.with_memory_kind("pinned_host")) if self.on_gpu else values

    def copy(self, pinned: Any) -> Any:
        return self.jax.device_put(pinned if self.on_gpu else pinned.copy(), self.on_device)

    def wait(self, result: Any) -> None:
        self.jax.block_until_ready(result)

    def checksums(self, x: Any) -> Any:
        words = x.reshape(len(x), -1).view(np.int32)
        return (words * self.jax.numpy.arange(1, 2 * words.shape[1], 2, dtype=np.int32)).sum(1)

    def to_numpy(self, x: Any) -> np.ndarray:
        return np.asarray(x)

    def trainer(self, sizes: list[int]) -> Callable[[Any], Any]:
        jax, rng = self.jax, np.random.default_rng(0)
        weights = [self.copy(rng.standard_normal(shape, "f4") / shape[0]) for shape in itertools.pairwise(sizes)]

        def loss(weights: list[Any], x: Any) -> Any:
            for layer in weights:
                # In full float32, as PyTorch multiplies by default.
                x = jax.numpy.tanh(jax.numpy.matmul(x, layer, precision="highest"))
            return (x * x).mean()

        @jax.jit
        def update(weights: list[Any], x: Any) -> list[Any]:
            return [layer - 1e-3 * slope for layer, slope in zip(weights, jax.grad(loss)(weights, x), strict=True)]

        def step(x: Any) -> Any:
            weights[:] = update(weights, x)
            return weights

        return step


Framework = Torch | Jax
FRAMEWORKS = {"torch": Torch, "jax": Jax}


@functools.cache
def build_stores(scale: float) -> Stores:
    home = _cleanup.enter_context(folder())
    stores = Stores(home / "dense", home / "compact", home / "volumes")
    workloads.write_csv("wide", str(home / "wide.csv"), int(WIDE_ROWS * scale))
    pipeline = workloads.wide_pipeline(str(home / "wide.csv"))
    pipeline.write(stores.dense)
    pipeline.write(stores.compact, compact=True)
    workloads.write_volumes(str(home / "volumes.npy"), max(1, int(VOLUME_ROWS * scale)))
    dz.from_numpy({"x": np.load(home / "volumes.npy", mmap_mode="r")}).write(stores.volumes)
    (home / "volumes.npy").unlink()
    return stores


def shuffled(store: Path, batch_size: int, **options: Any) -> dz.Loader:
    return dz.open(store)["train"].loader(batch_size, shuffle=True, fields="x", last_batch="drop", **options)


def checksums(x: np.ndarray) -> np.ndarray:
    """For each row, a weighted sum of its bits, which wraps around alike on every device."""
    words = x.reshape(len(x), -1).view(np.int32)
    return words @ np.arange(1, 2 * words.shape[1], 2, dtype=np.int32)


def stored_checksums(store: Path) -> np.ndarray:
    """The checksums of a dense store's rows as zarr-python reads them."""
    array = zarr.open_array(store / "train/x")
    step = array.shards[0]
    return np.concatenate([checksums(array[start : start + step]) for start in range(0, array.shape[0], step)])


def require_right_rows(
    framework: Framework, store: Path, batch_size: int, stored: np.ndarray, delay: Callable[[], Any]
) -> None:
    """Stop unless an epoch on the device has the `stored` rows once each, in the order of the loader on the host.

    `delay` keeps the device busy, so each batch is read there long after the host let go of it. Memory that is used
    again too early then shows.
    """
    found = []
    for x in framework.batches(dz.open(store)["train"].loader(batch_size, shuffle=True)):
        delay()
        found.append(framework.checksums(x))
    on_device = np.concatenate([framework.to_numpy(sums) for sums in found])
    on_host = [checksums(batch["x"]) for batch in dz.open(store)["train"].loader(batch_size, shuffle=True)]
    if not np.array_equal(on_device, np.concatenate(on_host)) or not np.array_equal(
        np.sort(on_device), np.sort(stored)
    ):
        raise SystemExit(f"{framework.name}: the batches of {batch_size:,} from {store.name} are not the stored rows.")


def epoch_seconds(framework: Framework, step: Callable[[Any], Any], *epochs: Epoch) -> list[float]:
    """The median time of each epoch, until the device is done. They take turns, and a first round warms up."""

    def seconds(epoch: Epoch) -> float:
        start = time.perf_counter()
        for x in epoch():
            result = step(x)
        framework.wait(result)
        return time.perf_counter() - start

    rounds = [[seconds(epoch) for epoch in epochs] for _ in range(REPEATS + 1)]
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def pinned_copies(framework: Framework, batch: np.ndarray, count: int) -> Epoch:
    buffers = [framework.pin(batch) for _ in range(BASELINE_BUFFERS)]
    return lambda: map(framework.copy, itertools.islice(itertools.cycle(buffers), count))


def report_streaming(framework: Framework, workload: str, loaders: dict[str, dz.Loader]) -> None:
    """Time epochs with no model. The first loader is timed on the host too."""
    first = next(iter(loaders.values()))
    batch = next(iter(first))["x"]
    epochs = {
        "pinned copy": pinned_copies(framework, batch, len(first)),
        "the loader alone, with no copy": lambda: (batch["x"] for batch in first),
        **{name: functools.partial(framework.batches, loader) for name, loader in loaders.items()},
    }
    times = epoch_seconds(framework, lambda x: x, *epochs.values())
    for name, seconds in zip(epochs, times, strict=True):
        speed = f"{len(first) * batch.nbytes / seconds / 1e9:.1f} GB/s, {len(first) * len(batch) / seconds:,.0f} rows/s"
        report(f"{workload}: {name}", f"{speed}; {times[0] / seconds:.2f} times the pinned copy")


def report_waiting(
    framework: Framework, workload: str, loaders: dict[str, dz.Loader], step: Callable[[Any], Any]
) -> None:
    """Time epochs of training. What one takes beyond an epoch on a batch that is on the device already is waiting."""
    first = next(iter(loaders.values()))
    batch = next(iter(first))["x"]
    resident = framework.copy(framework.pin(batch))
    epochs = {
        "pinned copy": pinned_copies(framework, batch, len(first)),
        **{name: functools.partial(framework.batches, loader) for name, loader in loaders.items()},
    }
    busy, *times = epoch_seconds(framework, step, lambda: itertools.repeat(resident, len(first)), *epochs.values())
    for name, seconds in zip(epochs, times, strict=True):
        what = f"{workload}: time waited by a model of {busy / len(first) * 1e3:.1f} ms a step, {name}"
        report(what, f"{1 - busy / seconds:.1%}")


def _unchanged(batch: dict[str, np.ndarray], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """As a transform, this makes the loader expand on the host."""
    return batch


def _measure(name: str, stores: Stores, scale: float) -> None:
    framework = FRAMEWORKS[name]()
    shrink = min(1, math.sqrt(scale))  # A smaller run has both fewer batches and smaller ones.
    small, large, volumes, hidden = (math.ceil(size * shrink) for size in (1024, 16_384, 64, HIDDEN_UNITS))
    sample = dz.open(stores.dense)["train"][:small]["x"]
    step = framework.trainer([sample.shape[1], hidden, hidden, 1])

    delay = functools.partial(step, framework.copy(framework.pin(sample)))
    stored = stored_checksums(stores.dense)
    for store, batch_size in itertools.product((stores.dense, stores.compact), (small, large)):
        require_right_rows(framework, store, batch_size, stored, delay)
    require_right_rows(framework, stores.volumes, volumes, stored_checksums(stores.volumes), delay)
    report(f"**{framework.name}**", "every row is right")

    for batch_size in (small, large):
        workload = f"`wide`, batches of {batch_size:,}"
        loaders = {
            "dense store": shuffled(stores.dense, batch_size),
            "compact store, expanded on the device": shuffled(stores.compact, batch_size),
        }
        on_host = {"compact store, expanded on the host": shuffled(stores.compact, batch_size, transform=_unchanged)}
        report_streaming(framework, workload, loaders | on_host)
        if batch_size == small:
            report_waiting(framework, workload, loaders, step)
    report_streaming(framework, f"`volumes`, batches of {volumes}", {"dense store": shuffled(stores.volumes, volumes)})


def measure(name: str, scale: float) -> None:
    """Measure one framework, in a process of its own, since JAX takes most of a GPU's memory for itself."""
    if importlib.util.find_spec(name):
        isolated(_measure, name, build_stores(scale), scale)
    else:
        report(name, "not installed")


if __name__ == "__main__":
    with _cleanup:
        main(__doc__, {name: functools.partial(measure, name) for name in FRAMEWORKS})
