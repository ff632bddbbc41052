"""PyTorch."""

import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from dz.core.schema import Batch
from dz.errors import ArgumentError
from dz.loader.adapters.common import DEVICE_BATCHES, Choice, ahead
from dz.loader.cursor import UNFINISHED
from dz.loader.passes import Passes
from dz.loader.schedule import Position
from dz.steps.expand import Expansion

Tensors = dict[str, Any]

_MOST_WORKERS = 1024
_NOTE_BYTES = 1 << 16


class SharedEpochs:
    """Keeps a `DataLoader`'s workers on one epoch, through shared memory, since each has only a copy of the loader.

    Each worker counts the passes that it has begun and ended, and no other process writes those counts. The note
    says at which position the pass of a given number begins; later passes are the epochs after it.
    """

    def __init__(self, position: Position) -> None:
        self._counts = torch.zeros((2, _MOST_WORKERS), dtype=torch.int64).share_memory_()
        self._note = torch.zeros(_NOTE_BYTES, dtype=torch.uint8).share_memory_()
        self.publish(position)

    def publish(self, position: Position, number: int | None = None) -> None:
        data = pickle.dumps((int(self._counts.numpy()[0].max()) if number is None else number, position))
        self._note.numpy().data[: len(data)] = data

    def latest(self) -> tuple[int, Position] | None:
        begun, (first, position) = int(self._counts.numpy()[0].max()), pickle.loads(self._note.numpy().data)
        return (begun, _later(position, begun - 1 - first)) if begun > first else None

    def begin(self, worker: int, workers: int, guarded: bool, resumed: Position | None) -> Position:
        begun, ended = self._counts.numpy()
        number = int(begun[worker])
        if resumed:
            self.publish(resumed, number)  # Every worker writes the same bytes.
        first, position = (number, resumed) if resumed else pickle.loads(self._note.numpy().data)
        begun[worker] = number + 1
        if worker == 0:
            begun[workers:] = ended[workers:] = number + 1  # For a later DataLoader that has more workers.
        if guarded and number > first and ended[worker] != number:
            raise ArgumentError(UNFINISHED)
        return _later(position, number - first)

    def end(self, worker: int) -> None:
        begun, ended = self._counts.numpy()
        ended[worker] = begun[worker]


def _later(position: Position, passes: int) -> Position:
    return Position(position.epoch + passes) if passes > 0 else position


class TorchBatches(torch.utils.data.IterableDataset):  # type: ignore[misc]
    """Batches of tensors. `state_dict` and `load_state_dict` serve torchdata's `StatefulDataLoader`."""

    def __init__(self, passes: Passes, fields: Sequence[str], device: Any) -> None:
        self._passes, self._choice = passes, Choice(passes, fields, "PyTorch")
        self._device = None if device is None else _usable(device)
        if self._device is not None:
            self._choice.packed = passes.expansions(self._choice.names)
        link = passes.cursor.link
        self._shared = link if isinstance(link, SharedEpochs) else SharedEpochs(passes.cursor.upcoming())
        passes.cursor.link = self._shared
        # In a worker: where its pass began, how many batches it has given, and whether that came from a state.
        self._start, self._given, self._resumed = Position(), 0, False

    def __len__(self) -> int:
        return len(self._passes)

    def __iter__(self) -> Iterator[Any]:
        worker = torch.utils.data.get_worker_info()
        if worker is None:
            return self._here()
        if self._device is not None and self._device.type != "cpu":
            raise ArgumentError(
                f"A DataLoader's workers cannot put batches on {self._device}. The loader has threads of its own: pass "
                "num_workers=0, or iterate over it with no DataLoader."
            )
        resumed, self._resumed = self._resumed, False
        guarded = self._passes.cursor.guarded
        self._start = self._shared.begin(worker.id, worker.num_workers, guarded, self._start if resumed else None)
        self._given = self._given if resumed else 0
        return self._in_worker(worker.id, worker.num_workers)

    def _here(self) -> Iterator[Any]:
        # Trainers make iterators that they never use, so the epoch begins only with its first batch.
        yield from self._passes.epoch(self._choice.names, self._tensors, self._choice.packed, self._deliver)

    def _in_worker(self, worker: int, workers: int) -> Iterator[Any]:
        # A DataLoader asks its workers in turn, so this gives the batches in the order that they have without it.
        steps = slice(worker + self._given * workers, None, workers)
        made = self._passes.read(self._start, steps, self._choice.names, self._tensors, self._choice.packed)
        left = len(range(self._passes.cursor.batches_from(self._start))[steps])
        try:
            for batch in self._deliver(made):
                self._given, left = self._given + 1, left - 1
                if not left:
                    self._shared.end(worker)
                yield batch
            self._shared.end(worker)
        finally:
            made.close()

    def set_epoch(self, epoch: int) -> None:
        """As the loader's, for trainers that look for it on the dataset."""
        self._passes.cursor.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        cursor = self._passes.cursor
        if torch.utils.data.get_worker_info() is None:
            return cursor.dump(cursor.position(None))
        return {**cursor.dump(self._start), "given": self._given}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = self._passes.cursor.parse(state)
        if torch.utils.data.get_worker_info() is None:
            self._passes.cursor.move(position)
        else:
            self._start, self._given, self._resumed = position, state.get("given", 0), True

    def _tensors(self, batch: Batch) -> Tensors:
        tensors = {name: torch.from_numpy(values) for name, values in self._choice.arrays(batch).items()}
        if self._device is None or self._device.type != "cuda":
            return tensors
        # PyTorch's pinned allocator does not hand a block out again until the copies from it have ended.
        with torch.cuda.device(self._device):
            return {name: tensor.pin_memory() for name, tensor in tensors.items()}

    def _deliver(self, batches: Iterator[Tensors]) -> Iterator[Any]:
        choice, device = self._choice, self._device
        if device is not None and device.type == "cuda":
            batches = _through_side_stream(batches, device)
        elif device is not None:
            batches = ({name: tensor.to(device) for name, tensor in batch.items()} for batch in batches)
        for batch in batches:
            for name, expansion in choice.packed.items():
                batch[name] = expand(expansion, choice.parts(name, batch))
            yield choice.arrange(batch)


def _usable(name: Any) -> Any:
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise ArgumentError(f'device={name!r} is not a PyTorch device. Pass one such as "cuda" or "cpu".') from None
    if device.type != "cuda":
        return device
    if not torch.cuda.is_available():
        raise ArgumentError(f'device={name!r}, but PyTorch finds no CUDA device here. Pass device="cpu".')
    # The current device belongs to this thread, and the loader's threads would each assume the first.
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _through_side_stream(batches: Iterator[Tensors], device: Any) -> Iterator[Tensors]:
    side = torch.cuda.Stream(device)

    def send(batch: Tensors) -> tuple[Tensors, Any]:
        with torch.cuda.stream(side):
            return {name: tensor.to(device, non_blocking=True) for name, tensor in batch.items()}, side.record_event()

    for batch, arrived in ahead(map(send, batches), DEVICE_BATCHES):
        main = torch.cuda.current_stream(device)
        main.wait_event(arrived)
        for tensor in batch.values():
            tensor.record_stream(main)  # Or the side stream could reuse its memory while the model still reads it.
        yield batch


def expand(expansion: Expansion, packed: Tensors) -> Any:
    """`Expansion.fill` on the tensors' device, with nothing that waits for it."""
    some = next(iter(packed.values()))
    dtype = getattr(torch, expansion.type.dtype.name)
    out = torch.zeros((len(some), expansion.depth, expansion.width), dtype=dtype, device=some.device)
    if expansion.hot:
        # An unknown category adds nothing, at the first index.
        out.scatter_add_(2, packed["hot"].clamp(min=0).long(), (packed["hot"] >= 0).to(dtype))
    for at, first, width in expansion.runs:
        out[:, :, at : at + width] = packed["dense"][:, :, first : first + width]
    for index, (products, at, _) in enumerate(expansion.products):
        previous = factors = packed[f"factors{index}"]
        for parents, last in products.levels:
            places = torch.tensor([parents.tolist(), last.tolist()]).to(some.device, non_blocking=True)
            previous = previous.index_select(2, places[0]) * factors.index_select(2, places[1])
            out[:, :, at : at + len(last)] = previous
            at += len(last)
    return out.reshape(len(some), *expansion.type.shape)
