"""Which share of each step a process reads. It is looked up as an epoch begins, so a loader may precede its job."""

import os
import sys
from typing import NamedTuple

from dz.core.arguments import check_int
from dz.errors import ArgumentError
from dz.loader.sampler.schedule import Batching, RankShare


class JobPlace(NamedTuple):
    """One process among those that train together."""

    rank: int
    world_size: int


class RankUnknownError(ArgumentError):
    """The process cannot tell its share yet. It may once its job has started."""


class Ranks:
    """A loader's options that divide an epoch among processes. What they leave open, the running job says."""

    def __init__(
        self, rank: int | None, world_size: int | None, virtual_ranks: int | None, batch_size: int, last_batch: str
    ) -> None:
        self._rank = None if rank is None else check_int(rank, "rank", 0)
        self._world_size = None if world_size is None else check_int(world_size, "world_size", 1)
        self.virtual_ranks = None if virtual_ranks is None else check_int(virtual_ranks, "virtual_ranks", 1)
        self.batch_size, self.last_batch = batch_size, last_batch
        self._job: JobPlace | None = None

    def __getstate__(self) -> dict[str, object]:
        # A DataLoader's spawned worker is in no job, and reads for the process that sent it this.
        return {**vars(self), "_job": _framework_job() or self._job}

    def place(self) -> JobPlace:
        """What was given, and for the rest what the running job says."""
        return self._place() or JobPlace(0, 1)

    def share(self, *, of_all_ranks: bool = False) -> RankShare:
        """What this process reads. With `of_all_ranks`, it reads each step's batches of all processes, as one."""
        place = self._place()
        rank, world_size = place or (0, 1)
        virtual_ranks, batch_size = self.virtual_ranks, self.batch_size
        if virtual_ranks and (virtual_ranks % world_size or (batch_size * world_size) % virtual_ranks):
            raise (ArgumentError if place else RankUnknownError)(
                f"virtual_ranks={virtual_ranks} must be a multiple of world_size={world_size}, and must divide the "
                f"{batch_size * world_size:,} rows of a step (batch_size={batch_size:,} on each rank)."
            )
        if of_all_ranks:
            rank, world_size, batch_size = 0, 1, batch_size * world_size
        joined = virtual_ranks // world_size if virtual_ranks else 1
        batching = Batching(world_size * joined, batch_size // joined, self.last_batch)
        return RankShare(batching, range(rank * joined, (rank + 1) * joined))

    def _place(self) -> JobPlace | None:
        """None if no job is running, and nothing was given that needs one."""
        rank, world_size = self._rank, self._world_size
        if world_size == 1 and rank is None:
            return JobPlace(0, 1)
        if rank is None or world_size is None:
            self._job = _framework_job() or self._job
            job = self._job or _environment_job()
            if job is None and (world_size is not None or rank):
                raise RankUnknownError("Pass both rank and world_size: no distributed job is running that could say.")
            if job is None:
                return None
            rank = job.rank if rank is None else rank
            world_size = job.world_size if world_size is None else world_size
        if rank >= world_size:
            raise ArgumentError(f"rank={rank} is not below world_size={world_size}. Ranks count from 0.")
        return JobPlace(rank, world_size)


def _framework_job() -> JobPlace | None:
    # A framework that has not been imported runs no job, and importing it would take seconds.
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return JobPlace(torch.get_rank(), torch.get_world_size())
    if jax and hasattr(jax, "distributed") and jax.distributed.is_initialized():
        return JobPlace(jax.process_index(), jax.process_count())
    return None


def _environment_job() -> JobPlace | None:
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if world_size in (None, "", "1"):
        return None
    if rank and rank.isdecimal() and world_size and world_size.isdecimal():
        return JobPlace(int(rank), int(world_size))
    uses_lightning = "lightning" in sys.modules or "lightning_fabric" in sys.modules
    if rank is None and "LOCAL_RANK" in os.environ and uses_lightning:
        # Lightning runs the script again for each further rank. Up to `fit`, they must do as the first did, alone.
        return None
    raise RankUnknownError(
        f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}; expected two whole numbers. Set both, or "
        "pass rank and world_size."
    )
