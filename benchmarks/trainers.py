"""The loader inside Lightning, accelerate and the Hugging Face Trainer, against each on batches that are held in RAM.

The model's step takes 2 ms, which it sleeps, as a host does that waits for a GPU. Each case runs in a process of its
own, on one rank. At full size the batches take 3 GB of memory.
"""

import contextlib
import functools
import importlib.util
import logging
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import dz
from benchmarks import workloads
from benchmarks.harness import folder, isolated, main, report

BATCH = 1024
STEP_SECONDS = 0.002
REPEATS = 3
GOAL = 0.9

# Trains a model on some batches for one epoch. Its own files go into the folder.
Fit = Callable[[Any, Iterable[Any], Path], None]

_shared = contextlib.ExitStack()


@functools.cache
def wide(scale: float) -> Path:
    """The dense store of 3 GB."""
    home = _shared.enter_context(folder())
    workloads.write_csv("wide", str(home / "wide.csv"), int(750_000 * scale))
    workloads.wide_pipeline(str(home / "wide.csv")).write(home / "store")
    return home / "store"


def sleeping_model() -> Any:
    """A model whose `seen` has the first feature and the label of every row that it was given."""
    import torch

    class Sleeping(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

        def forward(self, x: Any, y: Any) -> dict[str, Any]:
            self.seen.append(torch.stack([x[:, 0], y.float()]))
            time.sleep(STEP_SECONDS)
            return {"loss": self.weight.square()}

    return Sleeping()


def fit_lightning(model: Any, batches: Iterable[Any], home: Path) -> None:
    import lightning
    import torch

    class Wrapper(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: dict[str, Any], index: int) -> Any:
            return self.model(**batch)["loss"]

        def configure_optimizers(self) -> Any:
            return torch.optim.SGD(self.parameters(), 0.01)

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(accelerator="cpu", max_epochs=1, default_root_dir=home, **quiet).fit(Wrapper(), batches)


def fit_accelerate(model: Any, batches: Iterable[Any], home: Path) -> None:
    import accelerate
    import torch

    accelerator = accelerate.Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), batches)
    for batch in batches:
        optimizer.zero_grad()
        accelerator.backward(model(**batch)["loss"])
        optimizer.step()


def fit_trainer(model: Any, batches: Iterable[Any], home: Path) -> None:
    import transformers

    class StreamingTrainer(transformers.Trainer):
        def get_train_dataloader(self) -> Any:
            return self.train_dataset

    quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": []}
    arguments = transformers.TrainingArguments(str(home), num_train_epochs=1, use_cpu=True, **quiet)
    trainer = StreamingTrainer(model, arguments, train_dataset=batches)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


class Held:
    """Batches in RAM. Lightning would take a list of them for one loader each."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches = list(batches)

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Any:
        return iter(self._batches)


def epoch_seconds(fit: Fit, path: Path) -> tuple[float, float]:
    """The median of an epoch from the loader, and from RAM. They take turns, after a round that warms up."""
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")
    warnings.simplefilter("ignore")
    import torch

    torch.set_num_threads(1)
    dataset = dz.open(path)["train"]
    held = Held(dataset.loader(BATCH, shuffle=True).torch())
    expected = torch.cat([torch.stack([batch["x"][:, 0], batch["y"].float()]) for batch in held], dim=1)

    def timed(batches: Iterable[Any]) -> float:
        model, start = sleeping_model(), time.perf_counter()
        fit(model, batches, path.parent)
        seconds = time.perf_counter() - start
        if expected.shape[1] != len(dataset) or not torch.equal(torch.cat(model.seen, dim=1), expected):
            raise SystemExit("The trainer did not get the loader's rows.")
        return seconds

    rounds = [(timed(dataset.loader(BATCH, shuffle=True).torch()), timed(held)) for _ in range(REPEATS + 1)]
    streamed, from_ram = map(statistics.median, zip(*rounds[1:], strict=True))
    return streamed, from_ram


def case(package: str, fit: Fit, title: str) -> Callable[[float], None]:
    def run(scale: float) -> None:
        what = f"Inside {title}, against batches held in RAM"
        if importlib.util.find_spec(package) is None:
            report(what, f"{package} is not installed")
            return
        streamed, from_ram = isolated(epoch_seconds, fit, wide(scale)).result
        measured = f"{from_ram / streamed:.2f} ({streamed:.2f} s an epoch, against {from_ram:.2f} s)"
        report(what, measured, str(GOAL), from_ram / streamed >= GOAL)

    return run


CASES = {
    "lightning": case("lightning", fit_lightning, "Lightning"),
    "accelerate": case("accelerate", fit_accelerate, "accelerate"),
    "trainer": case("transformers", fit_trainer, "the Hugging Face Trainer"),
}

if __name__ == "__main__":
    with _shared:
        main(__doc__, CASES)
