"""A loader as a PyTorch `IterableDataset`."""

import inspect
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from dz.core.schema import Batch
from dz.errors import ArgumentError, listed, warn
from dz.loader.adapters.common import FieldSelection
from dz.loader.adapters.torch_device import TensorExpander, Tensors, can_expand_on, pinned, resolve_device, to_device
from dz.loader.runner import EpochRunner
from dz.loader.sampler.cursor import UNFINISHED
from dz.loader.sampler.schedule import Position

logger = logging.getLogger(__name__)

_MAX_WORKERS = 1024
_NOTE_BYTES = 1 << 16


class SharedEpochs:
    """Keeps a `DataLoader`'s workers on one epoch, through shared memory, since each has only a copy of the loader.

    Each worker counts the passes that it has begun and ended, and no other process writes those counts. The note
    holds the number of one pass and the position at which that begins; later passes are the epochs after it.

    Pickles of a loader hold the names of this class and of its attributes.
    """

    def __init__(self, position: Position) -> None:
        self._counts = torch.zeros((2, _MAX_WORKERS), dtype=torch.int64, device="cpu").share_memory_()
        self._note = torch.zeros(_NOTE_BYTES, dtype=torch.uint8, device="cpu").share_memory_()
        self.publish(position)

    def publish(self, position: Position) -> None:
        """Say where the workers' next pass begins."""
        self._write_note(self._passes_begun(), position)

    def latest(self) -> tuple[int, Position] | None:
        """The number and the start of the workers' last pass, if one has begun since `publish`."""
        begun = self._passes_begun()
        noted_pass, position = self._read_note()
        if begun <= noted_pass:
            return None
        return begun, _epochs_later(position, begun - 1 - noted_pass)

    def begin(self, worker: int, workers: int, guarded: bool, resumed: Position | None) -> Position:
        """Count a worker's next pass, and return where it starts. If `guarded`, its last one must have ended."""
        begun, ended = self._counts.numpy()
        this_pass = int(begun[worker])
        if resumed:
            self._write_note(this_pass, resumed)  # Every worker writes the same bytes.
        noted_pass, position = (this_pass, resumed) if resumed else self._read_note()
        begun[worker] = this_pass + 1
        if worker == 0:
            begun[workers:] = ended[workers:] = this_pass + 1  # For a later DataLoader that has more workers.
        if guarded and this_pass > noted_pass and ended[worker] != this_pass:
            raise ArgumentError(UNFINISHED)
        return _epochs_later(position, this_pass - noted_pass)

    def end(self, worker: int) -> None:
        """Count a worker's present pass as ended."""
        begun, ended = self._counts.numpy()
        ended[worker] = begun[worker]

    def _passes_begun(self) -> int:
        begun, _ = self._counts.numpy()
        return int(begun.max())

    def _write_note(self, pass_number: int, position: Position) -> None:
        data = pickle.dumps((pass_number, position))
        self._note.numpy().data[: len(data)] = data

    def _read_note(self) -> tuple[int, Position]:
        pass_number, position = pickle.loads(self._note.numpy().data)
        return pass_number, position


def _epochs_later(position: Position, epochs: int) -> Position:
    return Position(position.epoch + epochs) if epochs > 0 else position


class TorchBatches(IterableDataset):  # type: ignore[misc]
    """A loader's batches as tensors, made by `Loader.torch`. Each `iter` begins the next epoch.

    It needs no `DataLoader`. In one, pass `batch_size=None`.

    Examples
    --------
    >>> dataset = dz.from_numpy({"x": np.arange(5)}).dataset()
    >>> batches = dataset.loader(2).torch("x")
    >>> len(batches)
    3
    >>> [x for (x,) in batches]
    [tensor([0, 1]), tensor([2, 3]), tensor([4])]
    """

    def __init__(self, runner: EpochRunner, fields: Sequence[str], device: Any) -> None:
        self._runner = runner
        self._selection = FieldSelection(runner, fields, "PyTorch")
        self._device = torch.device("cpu") if device is None else resolve_device(device)
        if device is not None:
            expansions = runner.expansions(self._selection.names).items()
            self._selection.packed = {name: each for name, each in expansions if can_expand_on(self._device, each)}
        if self._selection.packed:
            logger.info("PyTorch expands %s on %s.", listed(self._selection.packed), self._device)

        link = runner.cursor.link
        self._shared_epochs = link if isinstance(link, SharedEpochs) else SharedEpochs(runner.cursor.upcoming())
        runner.cursor.link = self._shared_epochs

        # In a worker: where its pass began, how many batches it has yielded, and whether both came from a state.
        self._worker_start = Position()
        self._worker_batches = 0
        self._worker_resumes = False

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._runner)

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        if worker is None or worker.id == 0:
            self._warn_if_batched_again()
        if worker is None:
            return self._iterate()
        if self._device.type != "cpu":
            raise ArgumentError(
                f"A DataLoader's workers cannot put batches on {self._device}. The loader has threads of its own: pass "
                "num_workers=0, or iterate over it with no DataLoader."
            )
        resumed = self._worker_start if self._worker_resumes else None
        if not self._worker_resumes:
            self._worker_batches = 0
        self._worker_resumes = False
        guarded = self._runner.cursor.guarded
        self._worker_start = self._shared_epochs.begin(worker.id, worker.num_workers, guarded, resumed)
        return self._iterate_in_worker(worker.id, worker.num_workers)

    def __getstate__(self) -> dict[str, Any]:
        self._warn_if_batched_again()  # A spawned worker cannot see its DataLoader, which pickles this for it.
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_choice" in state:
            # A released pickle has other attributes, all of which follow from these three.
            state = TorchBatches(state["_passes"], state["_choice"].fields, state["_device"]).__dict__
        self.__dict__.update(state)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` begin this epoch, as `Loader.set_epoch` does. Trainers look for this on a dataset.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(5)}).dataset().loader(2, shuffle=True)
        >>> loader.torch().set_epoch(3)
        >>> loader.epoch
        3
        """
        self._runner.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, or in a worker where that worker does. `StatefulDataLoader` calls this.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(5)}).dataset().loader(2)
        >>> loader.torch().state_dict() == loader.state_dict()
        True
        """
        cursor = self._runner.cursor
        if get_worker_info() is None:
            return cursor.dump(cursor.position(None))
        return {**cursor.dump(self._worker_start), "given": self._worker_batches}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `iter` yield the rest of the epoch in which `state_dict` was called.

        Examples
        --------
        >>> dataset = dz.from_numpy({"x": np.arange(5)}).dataset()
        >>> first, second = dataset.loader(2).torch("x"), dataset.loader(2).torch("x")
        >>> next(iter(first))
        (tensor([0, 1]),)
        >>> second.load_state_dict(first.state_dict())
        >>> next(iter(second))
        (tensor([2, 3]),)
        """
        position = self._runner.cursor.parse(state)
        if get_worker_info() is None:
            self._runner.cursor.move(position)
        else:
            self._worker_start = position
            self._worker_batches = state.get("given", 0)
            self._worker_resumes = True

    def _iterate(self) -> Iterator[Any]:
        # Trainers make iterators that they never use, so the epoch begins only with its first batch.
        yield from self._runner.epoch(self._selection.names, self._to_tensors, self._selection.packed, self._deliver)

    def _iterate_in_worker(self, worker: int, workers: int) -> Iterator[Any]:
        # A DataLoader asks its workers in turn, so this gives the batches in the order that they have without it.
        steps = slice(worker + self._worker_batches * workers, None, workers)
        start, selection = self._worker_start, self._selection
        remaining = len(range(self._runner.cursor.batches_from(start))[steps])
        batches = self._runner.read(start, steps, selection.names, self._to_tensors, selection.packed)
        try:
            for batch in self._deliver(batches):
                self._worker_batches += 1
                remaining -= 1
                if not remaining:
                    self._shared_epochs.end(worker)  # A loop that counts its batches does not ask again.
                yield batch
            self._shared_epochs.end(worker)
        finally:
            batches.close()

    def _to_tensors(self, batch: Batch) -> Tensors:
        """Runs in the loader's threads."""
        arrays = self._selection.select(batch)
        if self._device.type == "cuda":
            return {name: pinned(values, self._device) for name, values in arrays.items()}
        return {name: torch.from_numpy(values) for name, values in arrays.items()}

    def _deliver(self, batches: Iterator[Tensors]) -> Iterator[Any]:
        """Runs in the caller's thread."""
        selection = self._selection
        expanders = {name: TensorExpander(expansion, self._device) for name, expansion in selection.packed.items()}
        for batch in to_device(batches, self._device):
            for name, expander in expanders.items():
                batch[name] = expander(selection.packed_arrays(name, batch))
            yield selection.arrange(batch)

    def _warn_if_batched_again(self) -> None:
        data_loader = _calling_data_loader()
        if data_loader is not None and data_loader.dataset is self and data_loader.collate_fn is default_collate:
            warn(
                f"This DataLoader has batch_size={data_loader.batch_size}, but loader.torch() yields whole batches, so "
                "each tensor gets an extra first axis. Pass batch_size=None, or iterate with no DataLoader."
            )


def _calling_data_loader() -> Any:
    """The `DataLoader` whose `__iter__` is on the stack, if any. PyTorch does not tell a dataset how it is batched."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "__iter__" and isinstance(frame.f_locals.get("self"), DataLoader):
            return frame.f_locals["self"]
        frame = frame.f_back
    return None
