"""A loader as a PyTorch `IterableDataset`."""

import contextlib
import itertools
import logging
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

from dz.core.arguments import check_int
from dz.core.schema import Batch
from dz.errors import ArgumentError, listed, warn
from dz.loader.adapters import trainers
from dz.loader.adapters.common import FieldSelection
from dz.loader.adapters.torch_device import (
    TensorExpander,
    Tensors,
    assemble,
    can_expand_on,
    resolve_device,
    to_device,
    to_tensors,
)
from dz.loader.adapters.torch_workers import SharedEpochs
from dz.loader.runner import EpochRunner
from dz.loader.sampler.schedule import Position

_log = logging.getLogger(__name__)

# PyTorch calls nothing on a dataset before it forks workers, so each of these is told of every fork.
_alive: "weakref.WeakSet[TorchBatches]" = weakref.WeakSet()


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
        self._selection = FieldSelection(runner, fields, "PyTorch", takes_lists=True)
        self._device = torch.device("cpu") if device is None else resolve_device(device)
        if device is not None:
            expansions = runner.expansions(self._selection.names).items()
            self._selection.packed = {name: each for name, each in expansions if can_expand_on(self._device, each)}
        if self._selection.packed:
            _log.info("PyTorch expands %s on %s.", listed(self._selection.packed), self._device)

        self._link()
        self._consumer = trainers.OWN_LOOP  # Of the workers that were started last.
        _alive.add(self)

        # In a worker: where its pass began, the worker whose turn came first, how many batches it has yielded, and
        # whether these came from a state.
        self._worker_start = Position()
        self._first_worker = 0
        self._worker_batches = 0
        self._worker_resumes = False

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        # accelerate takes one batch for each rank at each step.
        return len(self._runner) * (1 if trainers.calling_dispatcher() is None else self._world_size)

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
        self._begin_in_worker(worker.id, worker.num_workers)
        return self._iterate_in_worker(worker.id, worker.num_workers)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker cannot see who asks for its batches, and its DataLoader pickles this for it.
        self._warn_if_batched_again()
        self._before_workers()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_choice" in state:
            # A released pickle has other attributes, all of which follow from these three.
            state = TorchBatches(state["_passes"], state["_choice"].fields, state["_device"]).__dict__
        self.__dict__.update(state)
        _alive.add(self)

    def set_epoch(self, epoch: int) -> None:
        """Make the next `iter` begin this epoch, as `Loader.set_epoch` does. Trainers look for this on a dataset.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(5)}).dataset().loader(2, shuffle=True)
        >>> loader.torch().set_epoch(3)
        >>> loader.epoch
        3
        """
        if trainers.caller(trainers.ACCELERATE, "IterableDatasetShard") is not None and self._world_size > 1:
            raise ArgumentError(
                "The loader gives each rank its share, and with dispatch_batches=False accelerate would take only a "
                "share of that. Use loader.torch() as it is, with no DataLoader."
            )
        # accelerate sets a count of its own before each pass, which starts at 0 again when a run is resumed.
        if trainers.caller(trainers.ACCELERATE, "DataLoaderAdapter", "__iter__") is None:
            self._runner.cursor.set_epoch(check_int(epoch, "epoch", 0))

    def skip(self, batches: int) -> Self:
        """Make the next `iter` begin after so many batches of its epoch, which are not read. It returns `self`.

        It is for a trainer that saves a count of steps, and holds whether `set_epoch` comes before or after.

        Examples
        --------
        >>> batches = dz.from_numpy({"x": np.arange(5)}).dataset().loader(2).torch("x")
        >>> list(batches.skip(2))
        [(tensor([4]),)]
        """
        cursor = self._runner.cursor
        if check_int(batches, "batches", 0) > len(self._runner):
            raise ArgumentError(f"batches={batches:,}, but an epoch has only {len(self._runner):,}.")
        cursor.skip(batches)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands, or in a worker where that worker does. `StatefulDataLoader` calls this.

        Examples
        --------
        >>> loader = dz.from_numpy({"x": np.arange(5)}).dataset().loader(2)
        >>> loader.torch().state_dict() == loader.state_dict()
        True
        """
        cursor = self._runner.cursor
        if get_worker_info() is not None:
            return {**cursor.dump(self._worker_start), "given": self._worker_batches, "first": self._first_worker}
        # With one batch to a step, accelerate asks before it reads ahead, and keeps the answer for the next step.
        asks_early = trainers.calling_dispatcher() is not None and self._world_size == 1
        return cursor.dump(cursor.position(None, with_held_back=asks_early))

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
            self._first_worker = state.get("first", 0)
            self._worker_resumes = True

    @property
    def _world_size(self) -> int:
        return self._runner.ranks.place().world_size

    def _link(self) -> SharedEpochs:
        """The line between this loader and its workers, which no other rank has."""
        link = self._runner.cursor.link
        if isinstance(link, SharedEpochs) and (link.owner == os.getpid() or get_worker_info() is not None):
            return link
        return self._runner.cursor.attach(SharedEpochs)

    def _before_workers(self) -> None:
        """Note what workers need to know and cannot see, in case that some are about to be started."""
        data_loader = _calling_data_loader()
        if data_loader is not None and get_worker_info() is None:
            link, self._consumer = self._link(), trainers.find_consumer(self)
            if data_loader.dataset is self:
                link.dispatched = self._consumer.dispatches

    def _iterate(self) -> Iterator[Any]:
        # Trainers make iterators that they never use, so the epoch begins only with its first batch.
        consumer, selection = trainers.find_consumer(self), self._selection
        if consumer.dispatches:
            self._check_dispatch(self._runner.cursor.upcoming())
        batches = self._runner.epoch(selection.names, self._to_tensors, selection.packed, self._deliver, consumer)
        if not consumer.dispatches:
            yield from batches
            return
        # accelerate reads a step ahead. Given a loader of all rows, it makes each step of several batches.
        self._runner.cursor.progress.held_back = trainers.calling_dispatcher().state.num_processes // self._world_size
        with contextlib.closing(batches):
            yield from batches if self._world_size == 1 else _cut_for_ranks(batches, self._world_size)

    def _begin_in_worker(self, worker: int, workers: int) -> None:
        cursor, consumer = self._runner.cursor, self._consumer
        loaded = self._worker_start if self._worker_resumes else None
        if loaded and consumer.dispatches and self._world_size > 1:
            raise ArgumentError(
                "accelerate saves the state of a DataLoader's workers after they have read ahead, so resuming would "
                "miss rows. Pass num_workers=0, or use loader.torch() as it is, with no DataLoader."
            )
        start = loaded
        if not (loaded and consumer.fit and consumer.fit.steps):  # Else each worker's own state says best.
            start = trainers.trainer_start(consumer, cursor, loaded or cursor.pending) or loaded
        if loaded is None:
            self._worker_batches = self._first_worker = 0
        elif consumer.fit and start is not loaded:
            # Lightning has moved on to the next epoch, and StatefulDataLoader goes on asking its workers in turn.
            self._worker_batches = 0
            self._first_worker = (self._first_worker + consumer.fit.saved_steps - loaded.steps) % workers
        guarded = cursor.guards(self._runner.ranks.share()) and not consumer.keeps_ranks_in_step
        self._worker_start = self._link().begin(worker, workers, guarded, start)
        # A persistent worker hears no more of the trainer, and counts the later epochs itself.
        self._worker_resumes, self._consumer = False, consumer._replace(fit=None)

    def _iterate_in_worker(self, worker: int, workers: int) -> Iterator[Any]:
        # A DataLoader asks its workers in turn, so this gives the batches in the order that they have without it.
        turns = slice((worker - self._first_worker) % workers + self._worker_batches * workers, None, workers)
        start, selection = self._worker_start, self._selection
        parts = self._world_size if self._consumer.dispatches else 1
        if parts > 1 and worker == 0:
            self._check_dispatch(start)
        share = self._runner.ranks.share(of_all_ranks=parts > 1)
        remaining = len(range(self._runner.cursor.batches_from(start, share.batching) * parts)[turns])
        steps = turns if parts == 1 else slice(None)
        made = self._runner.read(start, steps, selection.names, self._to_tensors, selection.packed, share)
        batches = self._deliver(made)
        if parts > 1:
            batches = itertools.islice(_cut_for_ranks(batches, parts), turns.start, None, workers)
        with contextlib.closing(made):
            for batch in batches:
                self._worker_batches += 1
                remaining -= 1
                if not remaining:
                    self._link().end(worker)  # A loop that counts its batches does not ask again.
                yield batch
            self._link().end(worker)

    def _check_dispatch(self, start: Position) -> None:
        """accelerate cuts a step into equal shares: it fills up the last one of an epoch, and trims any other."""
        share, world_size = self._runner.ranks.share(of_all_ranks=True), self._world_size
        schedule, first_step = start.resume(self._runner.order.epoch_size, share.batching)
        hint = 'Use loader.torch() as it is, with no DataLoader, or make the loader with last_batch="pad" or "drop".'
        for step in range(max(first_step, schedule.full_steps), schedule.steps):
            rows = schedule.joined_rows(share.ranks, step)
            if self._runner.padded or not rows % world_size:
                continue
            if step < schedule.steps - 1:
                raise ArgumentError(
                    f"accelerate would lose rows of a step of {rows:,} among {world_size} ranks. {hint}"
                )
            warn(
                f"The epoch's last step has {rows:,} rows for {world_size} ranks, so accelerate fills it up with "
                f"{-rows % world_size} that were seen already. {hint}"
            )

    def _to_tensors(self, batch: Batch) -> Tensors:
        """Runs in the loader's threads."""
        return {name: to_tensors(values, self._device) for name, values in self._selection.select(batch).items()}

    def _deliver(self, batches: Iterator[Tensors]) -> Iterator[Any]:
        """Runs in the caller's thread."""
        selection = self._selection
        expanders = {name: TensorExpander(expansion, self._device) for name, expansion in selection.packed.items()}
        for batch in to_device(batches, self._device):
            for name, expander in expanders.items():
                batch[name] = expander(selection.packed_arrays(name, batch))
            yield selection.arrange({name: assemble(tensors) for name, tensors in batch.items()})

    def _warn_if_batched_again(self) -> None:
        data_loader = _calling_data_loader()
        if data_loader is None or data_loader.dataset is not self:
            return
        trainer = trainers.caller(("transformers.",), "Trainer")
        if data_loader.collate_fn is default_collate:
            hint = "Pass batch_size=None, or iterate with no DataLoader."
        elif trainer and str(getattr(trainer.data_collator, "__module__", "")).startswith("transformers."):
            hint = (
                "Subclass Trainer so that get_train_dataloader returns self.train_dataset, as docs/trainers.md shows. "
                "As eval_dataset, pass a dataset in place of its loader."
            )
        else:
            return
        warn(
            f"This DataLoader has batch_size={data_loader.batch_size}, but loader.torch() yields whole batches, so "
            f"each tensor gets an extra first axis. {hint}"
        )


def _calling_data_loader() -> Any:
    """The `DataLoader` that is making an iterator, if any. PyTorch does not tell a dataset how it is batched."""
    return trainers.caller(("torch.utils.data.", "torchdata."), "DataLoader")


def _cut_for_ranks(batches: Iterator[Any], world_size: int) -> Iterator[Any]:
    """Each batch in as many parts as there are ranks, which accelerate joins again to one step."""
    for batch in batches:
        tensors = batch.values() if isinstance(batch, dict) else batch
        if any(tensor.layout != torch.strided for tensor in tensors):
            raise ArgumentError(
                "accelerate cannot send nested or sparse tensors to other ranks. Use loader.torch() as it is, with no "
                "DataLoader, or make the loader with pad=0 and without sparse=."
            )
        for part in zip(*(tensor.tensor_split(world_size) for tensor in tensors), strict=True):
            yield dict(zip(batch, part, strict=True)) if isinstance(batch, dict) else part


def _before_fork() -> None:
    for batches in list(_alive):
        batches._before_workers()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork)
