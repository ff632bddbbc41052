"""Checks of a loader's arguments, and where it finds its rank."""

import math
import numbers
import os
import sys
from collections.abc import Iterable
from typing import Any

from dz.core.arguments import check_int
from dz.errors import ArgumentError, UnknownNameError, quoted, suggest


def check_weight(value: Any, argument: str) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ArgumentError(f"{argument}: expected weights of 0 or more, found {value!r}.")
    return float(value)


def check_fields(names: Iterable[Any], choices: Iterable[str]) -> None:
    choices = list(choices)
    for name in names:
        if not isinstance(name, str):
            raise ArgumentError(f"Expected the name of a field, found {name!r}.")
        if name not in choices:
            raise UnknownNameError(f"There is no field {quoted(name)}. {suggest(name, choices)}")


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """What was given, and for the rest what the running job says."""
    if world_size is not None and check_int(world_size, "world_size", 1) == 1 and rank is None:
        return 0, 1
    if rank is None or world_size is None:
        job = _running_job()
        if job is None and (world_size is not None or rank):
            raise ArgumentError("Pass both rank and world_size: no distributed job is running that could say.")
        rank = (job or (0, 1))[0] if rank is None else rank
        world_size = (job or (0, 1))[1] if world_size is None else world_size
    rank, world_size = check_int(rank, "rank", 0), check_int(world_size, "world_size", 1)
    if rank >= world_size:
        raise ArgumentError(f"rank={rank} is not below world_size={world_size}. Ranks count from 0.")
    return rank, world_size


def _running_job() -> tuple[int, int] | None:
    # A framework that has not been imported runs no job, and importing it would take seconds.
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized():
        return torch.get_rank(), torch.get_world_size()
    if jax and hasattr(jax, "distributed") and jax.distributed.is_initialized():
        return jax.process_index(), jax.process_count()
    rank, world_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
    if world_size in (None, "", "1"):
        return None
    if not (rank and rank.isdecimal() and world_size and world_size.isdecimal()):
        raise ArgumentError(
            f"The environment has RANK={rank!r} and WORLD_SIZE={world_size!r}; expected two whole numbers. Set both, "
            "or pass rank and world_size."
        )
    return int(rank), int(world_size)
