"""Which epoch comes next, how far the present one has come, and the saved form of both."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from dz.core.arguments import check_int
from dz.errors import ArgumentError
from dz.loader.sampler.ranks import Ranks
from dz.loader.sampler.schedule import LAST_BATCH, Batching, Position, RankShare
from dz.moved import renaming_attributes

STATE_VERSION = 1

_DIFFERENCES = {
    "data": "other rows: another store, split or subset, or the store before an append",
    "seed": "another seed",
    "shuffle": "another value of shuffle",
    "draws": "other weights, balance, epoch_size, virtual_ranks or bucket_by",
}

UNFINISHED = (
    "The last epoch was left unfinished. If that was on this rank alone, as after a look at one batch, the ranks would "
    "now read different epochs and repeat each other's rows. Call set_epoch(epoch) on every rank before each epoch."
)


class WorkerLink(Protocol):
    """A line to processes that iterate over copies of a loader."""

    dispatched: bool

    def publish(self, position: Position) -> None:
        """Say where their next pass begins."""

    def latest(self) -> tuple[int, Position] | None:
        """The number and the start of their last pass, if one has begun since `publish`."""


Link = TypeVar("Link", bound=WorkerLink)


@dataclass
class EpochProgress:
    """One pass, which began at `start` with `batches` to go.

    Attributes
    ----------
    handed, held_back
        The batches that were handed out, or None if other processes make them; and how many of the last of those
        a trainer is known to keep for later steps.
    batching
        How it is divided; None if as the next pass would be.
    """

    start: Position
    batches: int
    handed: int | None = 0
    ended: bool = False
    batching: Batching | None = None
    held_back: int = 0


class Cursor:
    """A loader's place in its epochs.

    Attributes
    ----------
    identity
        What a state must share with the loader.
    epochs_differ
        Whether ranks could fall out of step, so that a pass may not follow an unfinished one unasked.
    moved
        Whether `set_epoch` or a state has ever moved it. A loader that its user steers does not follow a trainer.
    pending
        Where the next pass was told to begin; None if it is the epoch after the present one.
    """

    moved = False
    _skipped = 0
    __setstate__ = renaming_attributes(guarded="epochs_differ", batching="released_batching")

    def __init__(self, identity: dict[str, Any], epoch_size: int, ranks: Ranks, epochs_differ: bool) -> None:
        self.identity, self.epoch_size, self.ranks, self.epochs_differ = identity, epoch_size, ranks, epochs_differ
        self.pending: Position | None = Position()
        self.progress = EpochProgress(Position(), 0)
        self.link: WorkerLink | None = None
        self._linked_pass = 0

    @property
    def batching(self) -> Batching:
        """How a pass that began now would be divided."""
        return self.ranks.share().batching

    def attach(self, make_link: Callable[[Position], Link]) -> Link:
        """Replace the line to workers with a new one, which is made from where the next pass begins."""
        link = make_link(self.upcoming())
        self.link, self._linked_pass = link, 0
        return link

    def upcoming(self) -> Position:
        """Where the next pass begins."""
        self._follow_link()
        return self.pending or Position(self.progress.start.epoch + 1)

    def batches_from(self, position: Position, batching: Batching | None = None) -> int:
        schedule, step = position.resume(self.epoch_size, batching or self.batching)
        return schedule.steps - step

    def guards(self, share: RankShare) -> bool:
        """Whether a pass may not follow an unfinished one unasked."""
        return self.epochs_differ and share.processes > 1

    def begin(self, share: RankShare, start: Position | None = None) -> EpochProgress:
        """Begin a pass: at `start` if a trainer says so, which then keeps the ranks in step too."""
        upcoming, last = self.upcoming(), self.progress
        unfinished = not self.pending and last.handed is not None and last.handed < last.batches
        if start is None and unfinished and self.guards(share):
            raise ArgumentError(UNFINISHED)
        start = start or upcoming
        self.progress = EpochProgress(start, self.batches_from(start, share.batching), batching=share.batching)
        self.pending = None
        if self.link:
            self.link.publish(Position(start.epoch + 1))
        return self.progress

    def move(self, position: Position) -> None:
        self._follow_link()
        self.pending, self.moved, self._skipped = position, True, 0
        if self.link:
            self.link.publish(position)

    def set_epoch(self, epoch: int) -> None:
        # A training loop that sets every epoch must not undo the state that it has just loaded.
        upcoming = self.upcoming()
        if self.pending and self._skipped:
            self.skip(self._skipped, epoch)
        else:
            self.move(upcoming if upcoming.epoch == epoch else Position(epoch))

    def skip(self, batches: int, epoch: int | None = None) -> None:
        """Begin the next pass after so many batches, whichever epoch it is then set to."""
        self.move(Position(self.upcoming().epoch if epoch is None else epoch).after(self.batching, batches))
        self._skipped = batches

    def position(self, batches: int | None, *, with_held_back: bool = False) -> Position:
        """After so many batches of the present epoch, or by default after those that were used."""
        self._follow_link()
        if self.pending and batches is None:
            return self.pending
        start, handed = (self.pending, 0) if self.pending else (self.progress.start, self.progress.handed)
        batching = self.progress.batching or self.batching
        if batches is not None:
            most = start.steps + (self.progress.batches if handed is None else handed)
            if batches > most:
                raise ArgumentError(
                    f"batches={batches:,}, but only {most:,} batches of epoch {start.epoch} were handed out. Count "
                    "from the start of the epoch."
                )
            return start.after(batching, most - start.steps).rewound(batches)
        if handed is None:
            raise ArgumentError(
                "A DataLoader's workers read this epoch, so the loader cannot tell how many batches were used. Pass "
                "that number as state_dict(batches=…), or use torchdata's StatefulDataLoader."
            )
        if self.progress.ended:
            return Position(start.epoch + 1)
        return start.after(batching, handed if with_held_back else max(0, handed - self.progress.held_back))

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
        if position.legs:
            last_batching, _ = position.legs[-1]
            self.batches_from(position, last_batching)  # It raises if there are more steps than the epoch has.
        return position

    def _follow_link(self) -> None:
        latest = self.link.latest() if self.link else None
        if self.link and latest and latest[0] != self._linked_pass:
            self._linked_pass, start = latest
            batching = self.ranks.share(of_all_ranks=self.link.dispatched).batching
            self.progress = EpochProgress(start, self.batches_from(start, batching), None, batching=batching)
            self.pending = None


def _leg(world_size: int, batch_size: int, last_batch: str, steps: int) -> tuple[Batching, int]:
    if last_batch not in LAST_BATCH:
        raise ValueError(last_batch)
    batching = Batching(check_int(world_size, "world_size", 1), check_int(batch_size, "batch_size", 1), last_batch)
    return batching, check_int(steps, "steps", 0)
