"""What the trainer that asks for batches expects of them.

Lightning tells an iterable nothing of its epoch, accelerate does not tell it that one rank reads for all, and Keras
does not tell it that a pass is only a look. Each shows on the call stack, whatever `DataLoader` lies between. No
trainer is imported here.
"""

import inspect
import logging
import math
import sys
from collections.abc import Iterator, Sized
from types import FrameType
from typing import Any, NamedTuple

from dz.core.units import ceil_div
from dz.errors import warn
from dz.loader.sampler.cursor import Cursor
from dz.loader.sampler.schedule import Position

_log = logging.getLogger(__name__)

ACCELERATE = ("accelerate.",)
_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")


class FitProgress(NamedTuple):
    """Where Lightning's `fit` stands.

    Attributes
    ----------
    steps, epoch_steps
        The steps that are done of this epoch, and all of its steps.
    saved_steps
        `steps` as a checkpoint has them, before Lightning moves on from an epoch's last batch to the next epoch.
    resumed
        Whether it started from a checkpoint.
    takes_each_batch
        Whether each step takes one of the loader's batches. If code of the user's lies between, nobody can tell.
    """

    epoch: int
    steps: int
    epoch_steps: int
    saved_steps: int
    resumed: bool
    takes_each_batch: bool


class Consumer(NamedTuple):
    """Who asks for a pass.

    Attributes
    ----------
    keeps_ranks_in_step
        Whether it leaves a pass unfinished on all ranks or on none.
    dispatches
        Whether it reads on the first rank alone, and sends the others their shares.
    """

    keeps_ranks_in_step: bool = False
    fit: FitProgress | None = None
    dispatches: bool = False


OWN_LOOP = Consumer()


def find_consumer(batches: Sized) -> Consumer:
    """Who is asking `batches` for a pass, in this call."""
    if calling_dispatcher() is not None:
        return Consumer(keeps_ranks_in_step=True, dispatches=True)
    combined, trainer = caller(_LIGHTNING, "CombinedLoader"), caller(_LIGHTNING, "Trainer")
    if combined is None or trainer is None:
        return OWN_LOOP
    if not trainer.training or combined.iterables is not trainer.train_dataloader:
        return Consumer(keeps_ranks_in_step=True)
    takes_each_batch = any(
        each is batches or (getattr(each, "dataset", None) is batches and each.batch_size in (None, 1))
        for each in combined.flattened
    )
    return Consumer(keeps_ranks_in_step=True, fit=_fit_progress(trainer, len(batches), takes_each_batch))


def _fit_progress(trainer: Any, length: int, takes_each_batch: bool) -> FitProgress:
    epoch_steps, limit = trainer.num_training_batches, trainer.limit_train_batches
    if epoch_steps == math.inf:  # Lightning has yet to count them, or cannot.
        epoch_steps = min(length, limit) if isinstance(limit, int) else int(length * limit)
    epoch, steps = _fit_counters(trainer.fit_loop)
    counted = trainer.fit_loop.epoch_loop.batch_progress
    whole_epochs, odd_steps = divmod(counted.total.processed - steps, max(1, epoch_steps))
    if trainer.max_steps != -1 and not odd_steps:
        # A run with `max_steps` that is resumed at an epoch's end counts one more epoch, in which it takes no step.
        epoch = min(epoch, whole_epochs)
    resumed = trainer.ckpt_path is not None
    return FitProgress(epoch, steps, epoch_steps, counted.current.processed, resumed, takes_each_batch)


def _fit_counters(loop: Any) -> tuple[int, int]:
    """The epoch that Lightning trains next, and the steps that are done of it."""
    epochs, batches = loop.epoch_progress.current, loop.epoch_loop.batch_progress
    if not any(frame.f_code.co_name == "setup_data" for frame in _frames(_LIGHTNING)):
        return epochs.processed, batches.current.processed
    # A DataLoader's workers start before Lightning has brought the counters of a checkpoint up to date.
    if not loop.restarting:
        return epochs.processed, 0
    saved_at_last_batch = batches.is_last_batch and batches.total.completed < batches.total.processed
    if saved_at_last_batch and epochs.started > epochs.processed:
        return epochs.processed + 1, 0
    return epochs.processed, batches.current.processed


def trainer_start(consumer: Consumer, cursor: Cursor, loaded: Position | None) -> Position | None:
    """Where the trainer needs the next pass to begin; None if it is for the loader to say.

    Lightning saves the state of only some wrappers, and loads it after only some checkpoints, so its own counters
    decide. A `loaded` state that agrees with them is kept, since it knows of earlier batch sizes too.
    """
    fit = consumer.fit
    if fit is None or (cursor.moved and not fit.resumed):
        return None
    if not fit.takes_each_batch:
        return Position(fit.epoch) if loaded == Position() else None
    batching, length = cursor.batching, max(1, cursor.batches_from(Position()))
    if length < fit.epoch_steps:
        # Beside a longer loader, this one is passed over several times in each of Lightning's epochs.
        passes_done, steps = divmod(fit.steps, length)
        start = Position(fit.epoch * ceil_div(fit.epoch_steps, length) + passes_done).after(batching, steps)
    else:
        start = Position(fit.epoch).after(batching, min(fit.steps, length))
    if fit.steps and loaded and loaded.steps == fit.steps:
        start, batches_left = loaded, cursor.batches_from(loaded)
        if batches_left > length - fit.steps:
            warn(
                f"The checkpoint was saved with fewer rows in a step, so its epoch has {batches_left:,} batches "
                f"left, and Lightning takes only {max(0, length - fit.steps):,}. To see every row of it, keep "
                "batch_size times the number of ranks as it was."
            )
    _log.debug("Lightning is at step %d of epoch %d", fit.steps, fit.epoch)
    return start


def keras_is_probing() -> bool:
    """Whether Keras is taking a batch to build its model from, after which it starts over. It may be in any thread."""
    frames = (frame for innermost in sys._current_frames().values() for frame in _frames(("keras.",), innermost))
    return any(frame.f_code.co_name.endswith("symbolic_build") for frame in frames)


def calling_dispatcher() -> Any:
    """The `DataLoader` from `accelerator.prepare` that is on the stack, if any."""
    return caller(ACCELERATE, "DataLoaderDispatcher")


def caller(packages: tuple[str, ...], class_name: str, method: str | None = None) -> Any:
    """The innermost object of a class of these packages that has a method on the stack, or this method; or None."""
    for frame in _frames(packages):
        if method in (None, frame.f_code.co_name):
            instance = frame.f_locals.get("self")
            if any(base.__name__ == class_name for base in type(instance).__mro__):
                return instance
    return None


def _frames(packages: tuple[str, ...], innermost: FrameType | None = None) -> Iterator[FrameType]:
    frame = innermost or inspect.currentframe()
    while frame is not None:
        if str(frame.f_globals.get("__name__")).startswith(packages):
            yield frame
        frame = frame.f_back
