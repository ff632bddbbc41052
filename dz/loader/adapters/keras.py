"""A loader as a Keras `PyDataset`, on any backend."""

import contextlib
import threading
from collections.abc import Generator, Mapping
from typing import Any

import keras
import numpy as np

from dz.core.arguments import check_int
from dz.core.schema import Batch
from dz.errors import ArgumentError, listed
from dz.loader.adapters import trainers
from dz.loader.adapters.common import FieldSelection, cast_for_jax, is_sparse, refuse_keras_sharding
from dz.loader.runner import EpochRunner
from dz.loader.sampler.ranks import RankUnknownError
from dz.loader.sampler.schedule import Position


class KerasBatches(keras.utils.PyDataset):  # type: ignore[misc]
    """A loader's batches for `fit`, `evaluate` and `predict`, made by `Loader.keras`.

    Keras asks for batches by index, in an order of its own. A shuffled loader serves its next batch whatever the
    index; any other serves the batch asked for.

    Examples
    --------
    >>> dataset = dz.from_numpy({"x": np.arange(5), "y": np.arange(5) % 2}).dataset()
    >>> batches = dataset.loader(2).keras("x", "y")
    >>> len(batches)
    3
    >>> [values.tolist() for values in batches[1]]
    [[2, 3], [0, 1]]
    """

    # A *sweep* is one pass over the indices, and uses one epoch of the loader. Before the first real sweep, Keras
    # *probes* a few batches to learn their shapes, and neither of its hooks counts epochs. It shows that it will start
    # over by asking for `num_batches` and then ending the epoch, or by ending one that it never began. A sweep that
    # started since the last hook was then a probe, and the loader is put back to where that started.

    def __init__(self, runner: EpochRunner, x: Any, y: Any, sample_weight: Any) -> None:
        super().__init__()
        if x is None or (y is None and sample_weight is not None):
            raise ArgumentError("Keras takes x alone, x and y, or x, y and sample_weight. Name y too.")
        with contextlib.suppress(RankUnknownError):
            refuse_keras_sharding(runner.ranks.place().world_size)
        self._runner = runner
        self._data_structure = (x,) if y is None else (x, y)
        self._weight_structure = () if sample_weight is None else (sample_weight,)
        self._selection = FieldSelection(runner, _flatten(self._data_structure + self._weight_structure), "Keras")
        self._lock = threading.RLock()

        # The present sweep.
        self._start: Position | None = None
        self._length = 0
        self._served_indices: set[int] = set()
        self._stream: Generator[Any] | None = None
        self._streamed = 0

        # What Keras has done.
        self._in_epoch = False
        self._sweep_began_since_hook = False
        self._asked_length_since_batch = False
        self._served_in_epoch = False

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return len(self._runner)

    @property
    def num_batches(self) -> int:
        """The batches that Keras is to ask for: fewer than `len` in an epoch that is resumed."""
        with self._lock:
            self._asked_length_since_batch = True
            cursor = self._runner.cursor
            # Keras asks again as each epoch begins. Only then may it learn that a resumed one is shorter.
            if self._in_epoch and not self._served_in_epoch and cursor.pending:
                return cursor.batches_from(cursor.pending) or len(self)
            return len(self)

    def on_epoch_begin(self) -> None:
        """Called by Keras before an epoch."""
        with self._lock:
            self._in_epoch = True
            self._sweep_began_since_hook = False
            self._asked_length_since_batch = False
            self._served_in_epoch = False

    def on_epoch_end(self) -> None:
        """Called by Keras after an epoch, and after it has probed some batches."""
        with self._lock:
            finished = self._sweep_finished
            starts_over = not self._in_epoch or (self._asked_length_since_batch and not finished)
            if self._start and starts_over:
                if self._sweep_began_since_hook:
                    self._abandon_sweep(back_to=self._start)
                elif not finished:
                    self._abandon_sweep(back_to=None)
            self._in_epoch = False
            self._sweep_began_since_hook = False

    def __getitem__(self, index: int) -> Any:
        """One batch, as a tuple of `x` and, where they were named, `y` and `sample_weight`."""
        if not -len(self) <= check_int(index, "index") < len(self):
            raise IndexError(f"Batch {index:,} is out of range: an epoch has {len(self):,}.")
        index %= len(self)
        cursor = self._runner.cursor
        with self._lock:
            if index in self._served_indices and not self._sweep_finished and not cursor.pending:
                self._abandon_sweep(back_to=None)
            if self._start is None or self._sweep_finished or cursor.pending:
                self._begin_sweep()
            self._served_in_epoch = True
            self._asked_length_since_batch = False
            try:
                batch = self._read(index % self._length)
            except BaseException:
                self._abandon_sweep(back_to=self._start)
                raise
            self._served_indices.add(index)
            if self._sweep_finished:
                self._finish_sweep()
            return self._arrange(batch, index)

    @property
    def _sweep_finished(self) -> bool:
        return len(self._served_indices) == self._length

    def _begin_sweep(self) -> None:
        cursor = self._runner.cursor
        self._close_stream()
        refuse_keras_sharding(self._runner.ranks.place().world_size)
        if not cursor.batches_from(cursor.upcoming()):
            cursor.move(Position(cursor.upcoming().epoch + 1))
        self._stream = self._runner.epoch(self._selection.names, self._convert)
        self._streamed = 0
        self._start = cursor.progress.start
        self._length = cursor.progress.batches
        self._served_indices = set()
        self._sweep_began_since_hook = True

    def _read(self, index: int) -> Any:
        if self._stream and (self._runner.order.shuffle or index == self._streamed):
            self._streamed += 1
            return next(self._stream)
        start = self._start or Position()
        (batch,) = self._runner.read(start, slice(index, index + 1), self._selection.names, self._convert)
        return batch

    def _finish_sweep(self) -> None:
        if self._stream and self._streamed == self._length:
            next(self._stream, None)
        progress = self._runner.cursor.progress
        progress.handed = progress.batches
        progress.ended = True
        self._close_stream()

    def _abandon_sweep(self, back_to: Position | None) -> None:
        """Have the next sweep start at `back_to`, or else at the next epoch, unless the user has moved the loader."""
        cursor = self._runner.cursor
        self._close_stream()
        self._start = None
        self._length = 0
        self._served_indices = set()
        cursor.move(cursor.pending or back_to or cursor.upcoming())

    def _close_stream(self) -> None:
        if self._stream:
            self._stream.close()
        self._stream = None

    def _convert(self, batch: Batch) -> Batch:
        arrays = self._selection.select(batch)
        if keras.backend.backend() == "torch" and (sparse := [name for name in arrays if is_sparse(arrays[name])]):
            raise ArgumentError(
                f"Keras has no sparse tensors on PyTorch, and {listed(sparse)} is sparse. Leave out sparse=, or make "
                "it dense in a transform."
            )
        if keras.backend.backend() == "jax":
            import jax

            for name, values in arrays.items():
                arrays[name] = cast_for_jax(name, values, np.dtype(jax.dtypes.canonicalize_dtype(values.dtype)))
        elif keras.backend.backend() == "tensorflow":
            from dz.loader.adapters.tensorflow import as_tensor

            arrays = {name: as_tensor(values) for name, values in arrays.items()}
        return arrays

    def _arrange(self, arrays: Batch, index: int) -> tuple[Any, ...]:
        padded = [name for name in arrays if self._runner.form.is_padded(name) and arrays[name].ndim > 1]
        if padded and trainers.caller(("keras.",), "PyDatasetAdapter", "get_tf_dataset") is not None:
            # Keras takes a signature from two batches, which it then drops, and fixes any length that they share.
            for name in padded:
                more = (arrays[name].shape[1] + index) % 2
                arrays[name] = np.pad(arrays[name], [(0, 0), (0, more), *[(0, 0)] * (arrays[name].ndim - 2)])
        weights = {name: arrays[name].astype(keras.backend.floatx()) for name in _flatten(self._weight_structure)}
        return (*_unflatten(self._data_structure, arrays), *_unflatten(self._weight_structure, weights))


def _flatten(structure: Any) -> list[Any]:
    """The names of fields in nested dicts, lists and tuples."""
    if isinstance(structure, Mapping):
        structure = list(structure.values())
    if isinstance(structure, list | tuple):
        return [name for item in structure for name in _flatten(item)]
    return [structure]


def _unflatten(structure: Any, arrays: Batch) -> Any:
    """The same nesting, with each name replaced by its array and each list by a tuple."""
    if isinstance(structure, str):
        return arrays[structure]
    if isinstance(structure, Mapping):
        return {key: _unflatten(item, arrays) for key, item in structure.items()}
    return tuple(_unflatten(item, arrays) for item in structure)
