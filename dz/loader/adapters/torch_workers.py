"""How a `DataLoader`'s workers agree with their loader on the epoch."""

import os
import pickle

import torch

from dz.errors import ArgumentError
from dz.loader.sampler.cursor import UNFINISHED
from dz.loader.sampler.schedule import Position

_MAX_WORKERS = 1024
_NOTE_BYTES = 1 << 16


class SharedEpochs:
    """Keeps a `DataLoader`'s workers on one epoch, through shared memory, since each has only a copy of the loader.

    Each worker counts the passes that it has begun and ended, and no other process writes those counts. The note
    holds the number of one pass and the position at which that begins; later passes are the epochs after it.

    Pickles of a loader hold the names of this class and of its attributes.

    Attributes
    ----------
    owner
        The process whose workers these are. Ranks that inherit one loader must each make their own.
    dispatched
        Whether the workers that were started last read for all ranks.
    """

    owner: int | None = None
    dispatched = False

    def __init__(self, position: Position) -> None:
        self.owner = os.getpid()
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
