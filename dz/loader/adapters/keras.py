"""Keras, on any back end."""

import threading
from collections.abc import Generator, Mapping
from typing import Any

import keras
import numpy as np

from dz.core.schema import Batch
from dz.errors import ArgumentError
from dz.loader import options
from dz.loader.adapters.common import Choice, narrowed
from dz.loader.passes import Passes
from dz.loader.schedule import Position


class KerasBatches(keras.utils.PyDataset):  # type: ignore[misc]
    """Keras asks for batches by index, in an order of its own, and first looks at a few to learn their shapes.

    A shuffled loader serves its next batch whatever the index; any other serves the batch asked for. A *sweep* is
    one pass over the indices. Keras says that it will begin anew by asking for the length and then ending the epoch,
    or by ending one that it never began. A sweep that only started since the last such hook was a probe, and is undone.
    """

    def __init__(self, passes: Passes, x: Any, y: Any, sample_weight: Any) -> None:
        super().__init__()
        if x is None or (y is None and sample_weight is not None):
            raise ArgumentError("Keras takes x alone, x and y, or x, y and sample_weight. Name y too.")
        distribution = keras.distribution.distribution()
        if passes.cursor.batching.world_size > 1 and getattr(distribution, "auto_shard_dataset", False):
            raise ArgumentError(
                "The loader gives each rank its share, and Keras would take only a share of that. Make the "
                "distribution with auto_shard_dataset=False."
            )
        self._layout = tuple(names for names in (x, y, sample_weight) if names is not None)
        self._passes, self._choice = passes, Choice(passes, _names(self._layout), "Keras")
        self._weights = set(_names(sample_weight or ()))
        self._narrows = keras.backend.backend() == "jax"
        self._lock = threading.RLock()
        self._stream: Generator[Any] | None = None
        self._start: Position | None = None  # Of the present sweep.
        self._seen: set[int] = set()
        self._next = self._count = 0
        self._in_epoch = self._fresh = self._asked_length = self._served = False

    def __len__(self) -> int:
        return len(self._passes)

    @property
    def num_batches(self) -> int:
        with self._lock:
            self._asked_length = True
            # Keras asks again as each epoch begins. Only then may it learn that a resumed one is shorter.
            if self._in_epoch and not self._served and (pending := self._passes.cursor.pending):
                return self._passes.cursor.batches_from(pending) or len(self)
            return len(self)

    def on_epoch_begin(self) -> None:
        with self._lock:
            self._in_epoch, self._fresh, self._asked_length, self._served = True, False, False, False

    def on_epoch_end(self) -> None:
        with self._lock:
            finished = len(self._seen) == self._count
            anew = not self._in_epoch or (self._asked_length and not finished)
            if self._start and anew and (self._fresh or not finished):
                self._abandon(self._start if self._fresh else None)
            self._in_epoch = self._fresh = False

    def __getitem__(self, index: int) -> Any:
        if not -len(self) <= options.whole(index, "index", None) < len(self):
            raise IndexError(f"Batch {index:,} is out of range: an epoch has {len(self):,}.")
        index %= len(self)
        with self._lock:
            if index in self._seen and len(self._seen) < self._count and not self._passes.cursor.pending:
                self._abandon(None)
            if self._start is None or len(self._seen) == self._count or self._passes.cursor.pending:
                self._begin()
            self._served, self._asked_length = True, False
            try:
                batch = self._batch(index)
            except BaseException:
                self._abandon(self._start)
                raise
            self._seen.add(index)
            if len(self._seen) == self._count:
                self._finish()
            return batch

    def _begin(self) -> None:
        cursor = self._passes.cursor
        self._close()
        if not cursor.batches_from(cursor.upcoming()):
            cursor.move(Position(cursor.upcoming().epoch + 1))
        self._stream = self._passes.epoch(self._choice.names, self._arrange)
        self._start, self._count = cursor.progress.start, cursor.progress.batches
        self._seen, self._next, self._fresh = set(), 0, True

    def _batch(self, index: int) -> Any:
        passes, index = self._passes, index % self._count
        if self._stream and (passes.order.shuffle or index == self._next):
            self._next += 1
            return next(self._stream)
        (batch,) = passes.read(self._start or Position(), slice(index, index + 1), self._choice.names, self._arrange)
        return batch

    def _finish(self) -> None:
        if self._stream and self._next == self._count:
            next(self._stream, None)
        progress = self._passes.cursor.progress
        progress.handed, progress.ended = progress.batches, True
        self._close()

    def _abandon(self, back_to: Position | None) -> None:
        cursor = self._passes.cursor
        self._close()
        self._start, self._seen, self._count = None, set(), 0
        cursor.move(cursor.pending or back_to or cursor.upcoming())

    def _close(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _arrange(self, batch: Batch) -> tuple[Any, ...]:
        arrays = self._choice.arrays(batch)
        if self._narrows:
            import jax

            arrays = {n: narrowed(n, v, np.dtype(jax.dtypes.canonicalize_dtype(v.dtype))) for n, v in arrays.items()}
        inputs = [_fill(names, arrays) for names in self._layout[:2]]
        weights = {name: arrays[name].astype(keras.backend.floatx()) for name in self._weights}
        return (*inputs, *(_fill(names, weights) for names in self._layout[2:]))


def _names(layout: Any) -> list[Any]:
    if isinstance(layout, Mapping | list | tuple):
        return [name for item in (layout.values() if isinstance(layout, Mapping) else layout) for name in _names(item)]
    return [layout]


def _fill(layout: Any, arrays: Batch) -> Any:
    if isinstance(layout, Mapping):
        return {key: _fill(item, arrays) for key, item in layout.items()}
    return arrays[layout] if isinstance(layout, str) else tuple(_fill(item, arrays) for item in layout)
