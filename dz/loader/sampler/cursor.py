"""Which epoch comes next, how far the present one has come, and the saved form of both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from dz.core.arguments import check_int
from dz.errors import ArgumentError
from dz.loader.sampler.schedule import LAST_BATCH, Batching, Position

STATE_VERSION = 1

_DIFFERENCES = {
    "data": "other rows: another store, split or subset, or the store before an append",
    "seed": "another seed",
    "shuffle": "another value of shuffle",
    "draws": "other weights, balance or epoch_size",
}

UNFINISHED = (
    "The last epoch was left unfinished. If that was on this rank alone, as after a look at one batch, the ranks would "
    "now read different epochs and repeat each other's rows. Call set_epoch(epoch) on every rank before each epoch."
)


class WorkerLink(Protocol):
    """A line to processes that iterate over copies of a loader."""

    def publish(self, position: Position) -> None:
        """Say where their next pass begins."""

    def latest(self) -> tuple[int, Position] | None:
        """The number and the start of their last pass, if one has begun since `publish`."""


@dataclass
class EpochProgress:
    """One pass, which began at `start` with `batches` to go. `handed` is None if other processes make it."""

    start: Position
    batches: int
    handed: int | None = 0
    ended: bool = False


class Cursor:
    """A loader's place in its epochs.

    Attributes
    ----------
    identity
        What a state must share with the loader.
    guarded
        Whether ranks must stay in step, so that a pass may not follow an unfinished one unasked.
    pending
        Where the next pass was told to begin; None if it is the epoch after the present one.
    """

    def __init__(self, identity: dict[str, Any], epoch_size: int, batching: Batching, guarded: bool) -> None:
        self.identity, self.epoch_size, self.batching, self.guarded = identity, epoch_size, batching, guarded
        self.pending: Position | None = Position()
        self.progress = EpochProgress(Position(), 0)
        self.link: WorkerLink | None = None
        self._linked_pass = 0

    def upcoming(self) -> Position:
        """Where the next pass begins."""
        self._follow_link()
        return self.pending or Position(self.progress.start.epoch + 1)

    def batches_from(self, position: Position) -> int:
        schedule, step = position.resume(self.epoch_size, self.batching)
        return schedule.steps - step

    def begin(self) -> EpochProgress:
        start, last = self.upcoming(), self.progress
        if self.guarded and not self.pending and last.handed is not None and last.handed < last.batches:
            raise ArgumentError(UNFINISHED)
        self.progress, self.pending = EpochProgress(start, self.batches_from(start)), None
        if self.link:
            self.link.publish(Position(start.epoch + 1))
        return self.progress

    def move(self, position: Position) -> None:
        self._follow_link()
        self.pending = position
        if self.link:
            self.link.publish(position)

    def set_epoch(self, epoch: int) -> None:
        # A training loop that sets every epoch must not undo the state that it has just loaded.
        upcoming = self.upcoming()
        self.move(upcoming if upcoming.epoch == epoch else Position(epoch))

    def position(self, batches: int | None) -> Position:
        self._follow_link()
        start, handed = (self.pending, 0) if self.pending else (self.progress.start, self.progress.handed)
        if batches is not None:
            most = start.steps + (self.progress.batches if handed is None else handed)
            if batches > most:
                raise ArgumentError(
                    f"batches={batches:,}, but only {most:,} batches of epoch {start.epoch} were handed out. Count "
                    "from the start of the epoch."
                )
            return start.after(self.batching, most - start.steps).rewound(batches)
        if handed is None:
            raise ArgumentError(
                "A DataLoader's workers read this epoch, so the loader cannot tell how many batches were used. Pass "
                "that number as state_dict(batches=…), or use torchdata's StatefulDataLoader."
            )
        if not self.pending and self.progress.ended:
            return Position(start.epoch + 1)
        return start.after(self.batching, handed)

    def dump(self, position: Position) -> dict[str, Any]:
        steps = [[*batching, steps] for batching, steps in position.legs]
        return {"version": STATE_VERSION, **self.identity, "epoch": position.epoch, "steps": steps}

    def parse(self, state: Mapping[str, Any]) -> Position:
        """The position in a saved state, once it is known to be this loader's."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if isinstance(version, int) and version > STATE_VERSION:
            raise ArgumentError(
                f"The state has version {version}, and this release of dz reads up to {STATE_VERSION}. Upgrade dz."
            )
        try:
            found = {key: state[key] for key in ("version", *self.identity)}
            position = Position(check_int(state["epoch"], "epoch", 0), tuple(_leg(*leg) for leg in state["steps"]))
        except (TypeError, LookupError, ValueError):
            raise ArgumentError("This is not a loader's state. Pass what state_dict returned, unchanged.") from None
        for key, wanted in self.identity.items():
            if found[key] != wanted:
                values = f" ({found[key]!r}, where this loader has {wanted!r})" if key in ("seed", "shuffle") else ""
                raise ArgumentError(
                    f"The state was saved with {_DIFFERENCES[key]}{values}, so resuming would repeat some rows and "
                    f"miss others. Make the loader as it was, or start afresh with set_epoch({position.epoch + 1})."
                )
        self.batches_from(position)
        return position

    def _follow_link(self) -> None:
        latest = self.link.latest() if self.link else None
        if latest and latest[0] != self._linked_pass:
            self._linked_pass, start = latest
            self.progress, self.pending = EpochProgress(start, self.batches_from(start), None), None


def _leg(world_size: int, batch_size: int, last_batch: str, steps: int) -> tuple[Batching, int]:
    if last_batch not in LAST_BATCH:
        raise ValueError(last_batch)
    batching = Batching(check_int(world_size, "world_size", 1), check_int(batch_size, "batch_size", 1), last_batch)
    return batching, check_int(steps, "steps", 0)
